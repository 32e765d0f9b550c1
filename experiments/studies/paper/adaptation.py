"""Q4: one MAGELLAN run is branched at several points onto unseen goals, and each curriculum takes over."""

from collections.abc import Iterator

import numpy as np

from magellax.experiments.config import make_config
from magellax.experiments.pages.parts import Cell, Chart, Section, section
from magellax.experiments.statistics import RATE_GAPS, Estimate, estimate, gap, mean_success
from magellax.experiments.studies.findings import Claim, Results, Test, mean_curve
from magellax.experiments.studies.paper.curricula import PAPER_CURRICULA
from magellax.experiments.studies.records import Finished, Record, entry
from magellax.experiments.studies.study import HELD_OUT, LONG_RUN, MASTERY, Arm, Settings, Study

SPACING = 50_000  # episodes between branch points, and in each branch
WINDOWS = 5  # the score is taken over one to five fifths of a branch


def arms(base: Settings) -> Iterator[Arm]:
    """Three swaps, or as many as fit in the episodes or the preset that the user gives."""
    swaps = 3 if base["preset"] == LONG_RUN["preset"] else max(1, make_config(base["preset"]).budget.length // SPACING)
    episodes = base.get("episodes", swaps * SPACING)
    spacing = min(SPACING, episodes)
    if episodes % spacing:
        raise ValueError(f"the study adaptation branches every {spacing:,} episodes; ask for a multiple of that")
    # The trunk is evaluated only where it branches. Its success on unseen objects is the success at the swap.
    root = {"curriculum": "magellan", "watch": ["ek-online-alp"], "evaluation.every": spacing}
    swap = {"goals": "unseen-objects", "watch": [], "evaluation.held_out": 0}
    swap["evaluation.every"] = base.get("evaluation.every", 5_000)
    parent = None
    for point in range(spacing, episodes + 1, spacing):
        trunk = f"trunk to {point:,}"
        yield Arm(trunk, {"episodes": point} | ({} if parent else root), parent=parent)
        for name in PAPER_CURRICULA:
            yield Arm(f"{name} from {point:,}", {"curriculum": name, "episodes": point + spacing, **swap}, parent=trunk)
        parent = trunk


def record(run: Finished) -> Record:
    if run.run.label.startswith("trunk"):
        return {"at_swap": mean_success(run.lines[-1], "unseen_objects")}
    return run.grid() | {"success": run.values(mean_success)}


def gain(at_swap: float, success: list[float], share: float = 1) -> float:
    """The paper's score over the first `share` of a branch: the integral of success minus success at the swap.

    It is divided by the window's length, so that it reads as a mean gain. `success` is at evenly spaced evaluations.
    """
    times, fine = np.linspace(0, 1, len(success) + 1), np.linspace(0, share, 100 * WINDOWS * len(success) + 1)
    return float(np.trapezoid(np.interp(fine, times, [at_swap, *success]) - at_swap, fine) / share)


def analyse(results: Results) -> Iterator[Claim | Section]:
    points = [settings["episodes"] for label, settings in results.settings.items() if label.startswith("trunk")]
    branches = [label.rpartition(" from ")[0] for label in results.settings if " from " in label]
    curricula = list(dict.fromkeys([*PAPER_CURRICULA, *branches]))

    def from_swap(curriculum: str, point: int) -> dict[int, list[float]]:
        """By seed, the success at the swap and at each evaluation of the branch."""
        at_swap = results.each(f"trunk to {point:,}", entry("at_swap"))
        after = results.each(f"{curriculum} from {point:,}", entry("success"))
        return {seed: [at_swap[seed], *after[seed]] for seed in after if seed in at_swap}

    def scores(curriculum: str, share: float = 1) -> dict[int, float]:
        """The mean gain over the branch points, for the seeds that have them all."""
        curves = [from_swap(curriculum, point) for point in points]
        seeds = set.intersection(*map(set, curves))
        return {seed: float(np.mean([gain(own[seed][0], own[seed][1:], share) for own in curves])) for seed in seeds}

    def score(curriculum: str, share: float = 1) -> Estimate:
        return estimate(scores(curriculum, share), "+.3f", RATE_GAPS)

    def row(name: str) -> dict[str, Cell]:
        shares = np.arange(1, WINDOWS + 1) / WINDOWS
        return {"curriculum": name} | {f"first {share * points[0]:,.0f}": score(name, share) for share in shares}

    def chart(point: int) -> Chart:
        curves = {name: from_swap(name, point) for name in curricula}
        count = max((len(own) for by_seed in curves.values() for own in by_seed.values()), default=0)
        series = [mean_curve(name, np.linspace(point, point + points[0], count), curves[name]) for name in curves]
        return Chart(
            f"swapped at {point:,}", series, "success on the new goals", x=(point, point + points[0]), y=(0, 1)
        )

    gains = [Test(f"gain of {name}", score(name), above=0) for name in PAPER_CURRICULA if name != "uniform"]
    loses = Test("gain of uniform", score("uniform"), below=0)
    advantage = Test("gain of magellan minus that of uniform", gap(scores("magellan"), scores("uniform")), above=0)
    yield Claim("Every curriculum that follows progress gains after the swap", "paper: positive scores", gains)
    yield Claim("Uniform alone loses", "paper: the only negative score", [loses])
    yield Claim("MAGELLAN adapts better than Uniform", "paper: follows from those signs", [advantage])
    about = f"Success minus success at the swap: the mean over a branch's first episodes, and {len(points)} swaps."
    yield section("Gain after the swap", about, map(row, curricula), map(chart, points))


STUDY = Study(
    "How quickly does each curriculum adapt when all goals are replaced by unseen ones?",
    LONG_RUN | MASTERY | {"evaluation.held_out": 256},
    arms,
    record,
    analyse,
    fixed=["env"],
    needs=HELD_OUT,
    rival="uniform",
)
