"""A study's page: its verdicts, the sections of its analysis, and its runs."""

import math
from collections.abc import Container, Sequence

from magellax.experiments.pages.parts import Cell, Fold, Page, Section, Table, Tally
from magellax.experiments.storage.metrics import TESTED_TITLE
from magellax.experiments.studies.findings import MIN_SEEDS, Claim, Test
from magellax.experiments.studies.folder import StudyState
from magellax.experiments.studies.study import Arm, Settings
from magellax.experiments.sweep.tables import common_settings

_RULE = (
    "A claim is reproduced if every interval lies where it says, and not reproduced if any lies wholly elsewhere. "
    f"Otherwise, and with under {MIN_SEEDS} seeds, it is undecided. Differences are paired by seed. Rates have Korn "
    "and Graubard's interval, and the rest Student's t. Curves have a band wherever their seeds differ."
)


def study_page(stored: StudyState, question: str, claims: Sequence[Claim], sections: Sequence[Section]) -> Page:
    about = f"{question} {stored.status} Figures are means over seeds, with 95% intervals."
    verdicts = [Section("Claims", _RULE, list(map(_claim, claims)))] if claims else []
    return Page("study", stored.study, about, [*verdicts, *sections, _runs(stored)])


def arm_words(arm: Arm, common: Container[str] = ()) -> str:
    """A branch's parent and settings, or another arm's settings apart from those in `common`."""
    if arm.parent:
        return _words({"branch of": arm.parent, **arm.settings})
    return _words({name: value for name, value in arm.settings.items() if name not in common})


def _words(settings: Settings) -> str:
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def _claim(claim: Claim) -> Fold:
    def row(test: Test) -> list[Cell]:
        bounds = {"over": test.above, "under": test.below}
        wanted = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
        return [test.quantity, test.found, test.found.seeds, wanted, test.verdict]

    tests = Table(["quantity", "ours", "seeds", "the claim needs", "verdict"], list(map(row, claim.tests)))
    return Fold(claim.text, [tests], open=True, badge=claim.verdict, note=claim.source)


def _runs(stored: StudyState) -> Section:
    common, records = (
        common_settings([arm.settings for arm in stored.arms if arm.parent is None]),
        stored.results.records,
    )

    def rests_on(arm: Arm) -> str:
        splits: Settings = next((one["tested"] for one in records[arm.label].values() if "tested" in one), {})
        return "; ".join(f"{split} {counts}" for split, counts in splits.items()) or "-"

    arms = Table(
        ["arm", "finished", "first seed", f"{TESTED_TITLE} in an evaluation", "its own settings"],
        [
            [
                arm.label,
                Tally(len(records[arm.label]), len(arm.seeds)),
                arm.seeds[0],
                rests_on(arm),
                arm_words(arm, common),
            ]
            for arm in stored.arms
        ],
    )
    machines = [[", ".join(one["devices"]), _words(one["versions"])] for one in stored.machines]
    return Section("Runs", f"In common: {_words(common)}.", [arms, Table(["devices", "versions"], machines)])
