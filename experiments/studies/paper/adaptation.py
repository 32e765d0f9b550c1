"""Q4: one MAGELLAN run is branched at several points onto unseen goals, and each curriculum takes over."""

import numpy as np

from magellax.experiments.config import make_config
from magellax.experiments.statistics import mean_success
from magellax.experiments.studies.findings import (
    Cell,
    Claim,
    Figure,
    Findings,
    Panel,
    Series,
    Table,
    Test,
    change,
    gap,
)
from magellax.experiments.studies.paper.curricula import PAPER_CURRICULA
from magellax.experiments.studies.protocol import QUICK, Arm, Options, Study
from magellax.experiments.studies.records import BySeed, Finished, Record, Results, episodes_of

SPACING, QUICK_SPACING = 50_000, QUICK["episodes"]
"""Episodes between branch points, and in each branch."""
WINDOWS = 5  # the score is taken over one to five fifths of a branch


def arms(options: Options) -> list[Arm]:
    options.require_env("little-zoo")
    spacing = QUICK_SPACING if options.quick else SPACING
    swaps = 3 if options.preset is None else max(1, make_config(options.preset).episodes // SPACING)
    common = options.with_defaults({"episodes": swaps * SPACING, "evaluation.train": 256, "evaluation.held_out": 256})
    if common["episodes"] % spacing:
        raise ValueError(f"the study adaptation branches every {spacing:,} episodes; ask for a multiple of that")
    every = common.get("evaluation.every", 5_000)
    # The trunk is evaluated only where it branches. Its success on unseen objects is the success at the swap.
    trunk = {"curriculum": "magellan", "watch": ["ek-online-alp"], "evaluation.every": spacing}
    (first,) = options.arms(common | {"episodes": spacing}, {_trunk(spacing): trunk})
    swap = {"goals": "unseen-objects", "watch": [], "evaluation.every": every, "evaluation.held_out": 0}
    found = [first]
    for point in range(spacing, common["episodes"] + 1, spacing):
        if point > spacing:
            found.append(Arm(_trunk(point), {"episodes": point}, first.seeds, _trunk(point - spacing)))
        found += [
            Arm(
                _branch(name, point),
                {"curriculum": name, "episodes": point + spacing, **swap},
                first.seeds,
                _trunk(point),
            )
            for name in (PAPER_CURRICULA[:1] if options.quick else PAPER_CURRICULA)
        ]
    return found


def _trunk(point: int) -> str:
    return f"trunk to {point:,}"


def _branch(curriculum: str, point: int) -> str:
    return f"{curriculum} from {point:,}"


def record(run: Finished) -> Record:
    if run.run.label.startswith("trunk"):
        return {"at_swap": mean_success(run.lines[-1], "unseen_objects")}
    return run.grid() | {"success": run.curve(mean_success)}


def gain(at_swap: float, success: list[float], share: float = 1) -> float:
    """The paper's score over the first `share` of a branch: the integral of success minus success at the swap.

    It is divided by the window's length, so that it reads as a mean gain. `success` is at evenly spaced evaluations.
    """
    times, fine = np.linspace(0, 1, len(success) + 1), np.linspace(0, share, 100 * WINDOWS * len(success) + 1)
    return float(np.trapezoid(np.interp(fine, times, [at_swap, *success]) - at_swap, fine) / share)


def analyse(results: Results) -> Findings:
    points = [settings["episodes"] for label, settings in results.settings.items() if label.startswith("trunk")]
    curricula = [name for name in PAPER_CURRICULA if _branch(name, points[0]) in results.settings]

    def from_swap(curriculum: str, point: int) -> dict[int, list[float]]:
        """By seed, the success at the swap and at each evaluation of the branch."""
        at_swap = results.each(_trunk(point), lambda record: record["at_swap"])
        after = results.each(_branch(curriculum, point), lambda record: record["success"])
        return {seed: [at_swap[seed], *after[seed]] for seed in after if seed in at_swap}

    def score(curriculum: str, share: float = 1) -> BySeed:
        """The mean over the branch points, for the seeds that have them all."""
        gains = [
            {seed: gain(own[0], own[1:], share) for seed, own in from_swap(curriculum, at).items()} for at in points
        ]
        return {
            seed: float(np.mean([one[seed] for one in gains])) for seed in gains[0] if all(seed in g for g in gains)
        }

    def scored(curriculum: str, **bounds: float) -> Test:
        return Test(f"gain of {curriculum}", change(score(curriculum)), **bounds)

    def panel(point: int) -> Panel:
        lines = [
            Series(name, [point, *episodes_of(results.first(_branch(name, point)))], list(curves.values()))
            for name in curricula
            if (curves := from_swap(name, point))
        ]
        return Panel(f"swapped at {point:,}", lines, y_label="success on the new goals")

    by_progress = [name for name in PAPER_CURRICULA if name != "uniform"]
    advantage = Test("gain of magellan minus that of uniform", gap(score("magellan"), score("uniform")), above=0)
    claims = [
        Claim(
            "Every curriculum that follows progress gains after the swap",
            "paper: positive scores",
            [scored(name, above=0) for name in by_progress],
        ),
        Claim("Uniform alone loses", "paper: the only negative score", [scored("uniform", below=0)]),
        Claim("MAGELLAN adapts better than Uniform", "paper: follows from those signs", [advantage]),
    ]
    shares = [window / WINDOWS for window in range(1, WINDOWS + 1)]
    rows: list[list[Cell]] = [[name, *(change(score(name, share)) for share in shares)] for name in curricula]
    header = ["curriculum", *(f"first {share * points[0]:,.0f}" for share in shares)]
    about = f"Success minus success at the swap: the mean over a branch's first episodes, and {len(points)} swaps."
    figure = Figure("success", "After the swap", "The mean of the four categories.", [panel(at) for at in points])
    return Findings(claims, [Table("Gain after the swap", about, header, rows)], [figure])


STUDY = Study(
    "How quickly does each curriculum adapt when all goals are replaced by unseen ones?", arms, record, analyse
)
