"""Q3: whether predicted competence carries over to goals that training never drew."""

from collections.abc import Iterator, Mapping

import numpy as np

from magellax.experiments.pages.parts import Cell, Section, section
from magellax.experiments.pages.sections import scatter
from magellax.experiments.statistics import gap
from magellax.experiments.storage.folder import FIRST_EMBEDDINGS, LAST_EVALUATION
from magellax.experiments.studies.findings import Claim, Results, Test
from magellax.experiments.studies.paper.estimation import EQUIVALENCE_MARGIN, ESTIMATORS
from magellax.experiments.studies.records import Finished, Record, entry, rounded
from magellax.experiments.studies.study import HELD_OUT, LONG_RUN, MASTERY, Arm, Study

SOURCES = {"unseen_objects": "paper", "unseen_scenes": "paper, on unseen objects"}


def record(run: Finished) -> Record:
    errors = {
        split: dict(zip(run.categories(split), run.errors("competence", "success", split).mean(axis=1), strict=True))
        for split in SOURCES
    }
    last = run.folder.read_json(LAST_EVALUATION) if run.run.label == "magellan" else None
    first = run.folder.read_json(FIRST_EMBEDDINGS)
    # A run that another study took further has only the embeddings of that later time.
    if first is None or last is None or last["episodes"] > run.lines[-1]["episodes"]:
        return {"error": errors}
    points = {"before": first["points"], "after": last["embeddings"]["points"]}
    return {"error": errors, "purity": {when: purity(points[when]) for when in points}, "points": rounded(points, 2)}


def purity(points: Mapping[str, list[list[float]]]) -> float:
    """The share of points whose nearest neighbour is of their own category. Repeats of a point count once."""
    distinct = {name: np.unique(own, axis=0) for name, own in points.items()}
    category = np.repeat(list(distinct), list(map(len, distinct.values())))
    places = np.concatenate([*distinct.values()])
    distance = np.linalg.norm(places[:, None] - places, axis=-1)
    np.fill_diagonal(distance, np.inf)
    return float(np.mean(category[distance.argmin(axis=1)] == category))


def analyse(results: Results) -> Iterator[Claim | Section]:
    for split in SOURCES:
        yield from _on_split(results, split)
    before, after = (results.each("magellan", entry("purity", when)) for when in ("before", "after"))
    clusters = Test("share of goals nearest to one of their own category, after minus before", gap(after, before), 0)
    yield Claim("Training gathers the embeddings into categories", "paper: its plots", [clusters])
    if after:
        first = results.records["magellan"][min(after)]
        charts = [
            scatter(f"{when} training", first["points"][when], f"purity {x:.2f}") for when, x in first["purity"].items()
        ]
        about = "The vectors that MAGELLAN's competence head reads, for the same training goals, in the first seed."
        yield section("Goal embeddings", about, charts=charts)


def _on_split(results: Results, split: str) -> Iterator[Claim | Section]:
    def error(record: Record) -> float | None:
        return np.mean([*record["error"][split].values()]) if split in record["error"] else None

    def against(other: str, below: float) -> list[Test]:
        return [Test(f"error, magellan minus {other}", results.gap("magellan", other, error), below=below)]

    def row(label: str) -> dict[str, Cell]:
        categories = results.first(label)["error"].get(split, ())
        errors = {name: results.rate(label, entry("error", split, name), ".2f") for name in categories}
        return {"curriculum": label, **errors, "mean": results.rate(label, error, ".2f")}

    words, source = split.replace("_", " "), SOURCES[split]
    better, alike = against("online-alp", 0), against("ek-online-alp", EQUIVALENCE_MARGIN)
    yield Claim(f"On {words}, MAGELLAN predicts better than Online-ALP", f"{source}: .11 and .53", better)
    yield Claim(f"On {words}, it does as well as EK-Online-ALP", f"{source}: .11 and .09", alike)
    about = "The gap between observed and predicted competence in each curriculum's own runs, over training."
    yield section(f"Error on {words}", about, [row(label) for label in results.labels if results.each(label, error)])


STUDY = Study(
    "Does predicted competence carry over to goals that training never drew?",
    LONG_RUN | MASTERY,
    [Arm(name, {"curriculum": name}, range(5)) for name in ESTIMATORS],
    record,
    analyse,
    fixed=["env"],
    needs=HELD_OUT,
    rival="online-alp",
)
