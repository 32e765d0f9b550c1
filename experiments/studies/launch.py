"""`run_study`: train what a study lacks, stage by stage, and keep its results and its report up to date."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from magellax.experiments.pages.document import document
from magellax.experiments.pages.parts import Page
from magellax.experiments.runtime import quick_compiles
from magellax.experiments.storage.folder import REPORT
from magellax.experiments.studies.catalogue import find_study
from magellax.experiments.studies.findings import Findings
from magellax.experiments.studies.folder import StudyFolder, StudyState
from magellax.experiments.studies.page import draw_page, verdict_lines
from magellax.experiments.studies.protocol import FIRST_SEED, Arm, Options
from magellax.experiments.studies.records import Finished, Record, rounded
from magellax.experiments.studies.staging import Staged, plan_of, stage
from magellax.experiments.suggestions import suggest
from magellax.experiments.sweep.description import Sweep, make_sweep
from magellax.experiments.sweep.folder import MANIFEST, STUDY_RESULTS
from magellax.experiments.sweep.launch import Launch, Launcher, run_plan, store_of


def run_study(
    name: str,
    out: str | os.PathLike[str],
    *,
    model: str | None = None,
    seeds: int | None = None,
    episodes: int | None = None,
    preset: str | None = None,
    first_seed: int = FIRST_SEED,
    quick: bool = False,
    settings: Mapping[str, Any] | None = None,
    launcher: Launcher = "local",
    workers: int | None = None,
    batch: int | None = None,
    wait: bool = True,
    store: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    only: Sequence[str] = (),
) -> dict[str, Any]:
    """Train the runs that the study in `out` lacks, and return the content of its results.json.

    `settings` has the tables `base` and `slurm` of a sweep's file. A run that fails raises nothing, and counts in
    "missing_runs". Without `wait`, the runs that can start now are left in Slurm's queue. `only` names the arms to
    train; the others stay missing.
    """
    study, given = find_study(name), read_settings(settings)
    folder = StudyFolder(Path(out))
    arms = study.arms(Options(model, seeds, episodes, preset, first_seed, quick, given.base))
    check_labels(name, arms, only)
    if study.trial and (launcher != "local" or workers or batch):
        raise ValueError(f"the study {name} runs in this process; leave launcher, workers and batch out")
    if study.timed and (batch or 1) > 1:
        raise ValueError(f"the study {name} times each run alone; leave batch out")
    launch = Launch(launcher, workers, 1 if study.timed and batch is None else batch, wait, given.slurm, quiet)

    folder.continued(name, arms, quick=quick)  # a wrong folder is refused before a lock is put in it
    with folder.locked("running the study", STUDY_RESULTS), quick_compiles() if quick else nullcontext():
        stored, runs_at = folder.continued(name, arms, quick=quick), store_of(folder.sweep, store)
        _publish(folder, stored, stage(stored, folder.sweep, runs_at))
        try:
            if study.trial is None:
                _train(folder, stored, runs_at, launch, only)
            else:
                _run_trials(study.trial, stored, launch, only)
        finally:
            findings, _ = _publish(folder, stored, stage(stored, folder.sweep, runs_at))
    launch.note("\n".join([*verdict_lines(findings), stored.status, f"report: {folder.path / REPORT}"]))
    return json.loads((folder.path / STUDY_RESULTS).read_bytes())


def check_labels(name: str, arms: Sequence[Arm], only: Sequence[str]) -> None:
    labels = [arm.label for arm in arms]
    for label in (label for label in only if label not in labels):
        raise ValueError(f"the study {name} has no arm {label!r}; {suggest(label, labels)}")


def read_settings(settings: Mapping[str, Any] | None) -> Sweep:
    for key in (settings or {}).keys() - {"base", "slurm"}:
        raise ValueError(f"a study's settings have only the tables [base] and [slurm]; leave {key} out")
    return make_sweep(settings or {})


def refresh_study(path: Path) -> Page:
    """Record any runs that have finished since the last launch, and rewrite results.json and the report."""
    folder = StudyFolder(path)
    stored = folder.read()
    staged = stage(stored, folder.sweep, store_of(folder.sweep, None)) if folder.sweep.has(MANIFEST) else []
    return _publish(folder, stored, staged)[1]


def _train(folder: StudyFolder, stored: StudyState, store: Path, launch: Launch, only: Sequence[str]) -> None:
    """Launch stage after stage, until no run is left to try or jobs are left in Slurm's queue."""
    tried: set[tuple[Path, int]] = set()
    while True:
        staged = stage(stored, folder.sweep, store)
        if tried:
            _publish(folder, stored, staged)
        staged = [run for run in staged if not only or run.label in only]
        wanted = {(run.folder, run.variant.value("episodes")) for run in staged if run.state != "done"}
        if wanted <= tried:
            return
        tried |= wanted
        plan = plan_of(staged)
        if any(run.job for run in run_plan(plan, folder.sweep, store, launch)):
            return


def _run_trials(trial: Callable[..., Record], stored: StudyState, launch: Launch, only: Sequence[str]) -> None:
    """Each takes seconds, so they run here, one after another."""
    for arm in (arm for arm in stored.arms if not only or arm.label in only):
        for seed in (seed for seed in arm.seeds if not stored.has(arm.label, seed)):
            stored.records.setdefault(arm.label, {})[seed] = rounded(trial(arm.settings, seed), 4)
        launch.note(f"done {arm.label}")


def _publish(folder: StudyFolder, stored: StudyState, staged: list[Staged]) -> tuple[Findings, Page]:
    """Record the finished runs, analyse all records, and write results.json, the figures and the report."""
    study = find_study(stored.study)
    for run in staged:
        if study.record and run.is_final and run.state == "done" and not stored.has(run.label, run.seed):
            finished = Finished(run)
            stored.records.setdefault(run.label, {})[run.seed] = rounded(study.record(finished))
            record = finished.folder.read_record()
            if (machine := {"versions": record["versions"], "devices": record["devices"]}) not in stored.machines:
                stored.machines.append(machine)
    try:
        findings = study.analyse(stored.results) if stored.results.labels else Findings()
        findings = findings.undecided() if stored.quick else findings
        page, files = draw_page(stored, study.question, findings)
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        if not folder.has(STUDY_RESULTS):
            raise
        raise ValueError(f"a record in {folder.path / STUDY_RESULTS} cannot be read ({error!r}); restore it") from error
    folder.write_results(stored, study.question, findings)
    for name, text in (files | {REPORT: document(page)}).items():
        folder.write(name, text)
    return findings, page
