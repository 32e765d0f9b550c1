"""`magellax study --dry-run`: a study's arms, and how many of their runs are left to train."""

from collections.abc import Sequence
from pathlib import Path

from magellax.experiments.studies.catalogue import find_study
from magellax.experiments.studies.folder import StudyFolder
from magellax.experiments.studies.launch import check_labels
from magellax.experiments.studies.page import arm_words
from magellax.experiments.studies.protocol import Arm, Options
from magellax.experiments.studies.staging import stage
from magellax.experiments.sweep.launch import store_of


def dry_run_lines(name: str, options: Options, out: Path, store: Path | None, only: Sequence[str] = ()) -> list[str]:
    """A line for each arm. This checks the folder and the settings, but a branch's only once its parent is done."""
    folder = StudyFolder(out)
    arms = find_study(name).arms(options)
    check_labels(name, arms, only)
    stored = folder.continued(name, arms, quick=options.quick)
    staged = stage(stored, folder.sweep, store_of(folder.sweep, store))
    left = set(stored.missing) - {(run.label, run.seed) for run in staged if run.is_final and run.state == "done"}
    left = {(label, seed) for label, seed in left if not only or label in only}

    def line(arm: Arm) -> str:
        count = sum((arm.label, seed) in left for seed in arm.seeds)
        return f"{arm.label}: {count} of {len(arm.seeds)} to train; {arm_words(arm)}"

    summary = f"{out}: {len(left)} of {stored.total} runs to train. Arms that coincide share theirs"
    return [*map(line, stored.arms), summary]
