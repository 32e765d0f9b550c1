"""Q3: whether predicted competence carries over to goals that training never drew."""

from collections.abc import Mapping

import numpy as np

from magellax.experiments.storage.folder import FIRST_EMBEDDINGS, LAST_EVALUATION
from magellax.experiments.studies.findings import (
    Cell,
    Claim,
    Figure,
    Findings,
    Panel,
    Series,
    Table,
    Test,
    gap,
    rate,
)
from magellax.experiments.studies.paper.curricula import curriculum_arms
from magellax.experiments.studies.paper.errors import EQUIVALENCE_MARGIN, ESTIMATORS, category_errors
from magellax.experiments.studies.protocol import Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results, rounded

SPLITS = {"unseen_objects": "unseen objects", "unseen_scenes": "unseen scenes"}
_MOMENTS = ("before", "after")


def arms(options: Options) -> list[Arm]:
    options.require_env("little-zoo")
    return curriculum_arms(options, ESTIMATORS[:2] if options.quick else (*ESTIMATORS, "frontier"), 5)


def record(run: Finished) -> Record:
    errors = {
        split: dict(
            zip(run.categories(split), category_errors(run, "competence", "success", split).mean(1), strict=True)
        )
        for split in SPLITS
    }
    last = run.folder.read_json(LAST_EVALUATION) if run.run.label == "magellan" else None
    first = run.folder.read_json(FIRST_EMBEDDINGS)
    # A run that another study took further has only the embeddings of that later time.
    if first is None or last is None or last["episodes"] > run.lines[-1]["episodes"]:
        return {"error": errors}
    projections = first, last["embeddings"]
    points = {moment: projection["points"] for moment, projection in zip(_MOMENTS, projections, strict=True)}
    return {
        "error": errors,
        "purity": {moment: purity(points[moment]) for moment in points},
        "points": rounded(points, 2),
    }


def purity(points: Mapping[str, list[list[float]]]) -> float:
    """The share of points whose nearest neighbour is of their own category. Repeats of a point count once."""
    distinct = {name: np.unique(own, axis=0) for name, own in points.items()}
    category, places = (
        np.repeat(list(distinct), list(map(len, distinct.values()))),
        np.concatenate([*distinct.values()]),
    )
    distance = np.linalg.norm(places[:, None] - places, axis=-1)
    np.fill_diagonal(distance, np.inf)
    return float(np.mean(category[distance.argmin(axis=1)] == category))


def analyse(results: Results) -> Findings:
    def error(label: str, split: str, category: str | None = None) -> BySeed:
        by_category = results.each(label, lambda record: record["error"][split])
        return {seed: own[category] if category else np.mean([*own.values()]) for seed, own in by_category.items()}

    def against(other: str, split: str, bound: float) -> list[Test]:
        return [Test(f"error, magellan minus {other}", gap(error("magellan", split), error(other, split)), below=bound)]

    def table(split: str) -> Table:
        categories = list(results.first()["error"][split])
        rows: list[list[Cell]] = [
            [label, *(rate(error(label, split, name), ".2f") for name in [*categories, None])]
            for label in results.labels
        ]
        about = "The gap between observed and predicted competence in each curriculum's own runs, over training."
        return Table(f"Error on {SPLITS[split]}", about, ["curriculum", *categories, "mean"], rows)

    claims = []
    for split, words in SPLITS.items():
        source = "paper" if split == "unseen_objects" else "paper, on unseen objects"
        better, alike = against("online-alp", split, 0), against("ek-online-alp", split, EQUIVALENCE_MARGIN)
        claims.append(Claim(f"On {words}, MAGELLAN predicts better than Online-ALP", f"{source}: .11 and .53", better))
        claims.append(Claim(f"On {words}, it does as well as EK-Online-ALP", f"{source}: .11 and .09", alike))
    embedded = {seed: own for seed, own in sorted(results.records.get("magellan", {}).items()) if "purity" in own}
    before, after = ({seed: own["purity"][at] for seed, own in embedded.items()} for at in _MOMENTS)
    clusters = Test("share of goals nearest to one of their own category, after minus before", gap(after, before), 0)
    claims.append(Claim("Training gathers the embeddings into categories", "paper: its plots", [clusters]))
    return Findings(
        claims, [table(split) for split in SPLITS], [_embeddings(embedded[min(embedded)])] if embedded else []
    )


def _embeddings(first: Record) -> Figure:
    panels = [
        Panel(
            f"{moment} training: purity {first['purity'][moment]:.2f}",
            [Series(name, np.array(own)[:, 0], [np.array(own)[:, 1]]) for name, own in first["points"][moment].items()],
            "first component",
            "second component",
            "points",
        )
        for moment in _MOMENTS
    ]
    about = "The vectors that MAGELLAN's competence head reads, for the same training goals, in the first seed."
    return Figure("embeddings", "Goal embeddings", about, panels)


STUDY = Study("Does predicted competence carry over to goals that training never drew?", arms, record, analyse)
