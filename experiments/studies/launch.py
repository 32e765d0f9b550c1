"""`run_study`: train what a study lacks, stage by stage, and keep its results and its report up to date."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from magellax.experiments.formatting import slug
from magellax.experiments.pages.document import document
from magellax.experiments.pages.parts import Page, Row, Section, contents
from magellax.experiments.run.reward_code import own_code
from magellax.experiments.runtime import quick_compiles
from magellax.experiments.storage.folder import REPORT, Folder
from magellax.experiments.studies.catalogue import find_study
from magellax.experiments.studies.findings import Claim
from magellax.experiments.studies.folder import StudyFolder, StudyState
from magellax.experiments.studies.page import arm_words, study_page
from magellax.experiments.studies.records import Finished, rounded
from magellax.experiments.studies.staging import Staged, Stager, plan_of
from magellax.experiments.studies.study import FIRST_SEED, Options
from magellax.experiments.suggestions import suggest
from magellax.experiments.sweep.description import make_sweep
from magellax.experiments.sweep.folder import MANIFEST, STUDY_RESULTS
from magellax.experiments.sweep.launch import Launch, Launcher, run_plan, store_of


def run_study(
    name: str,
    out: str | os.PathLike[str],
    *,
    curriculum: str | None = None,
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
    dry_run: bool = False,
    retrain: bool = False,
) -> dict[str, Any]:
    """Train the runs that the study in `out` lacks, and return the content of its results.json.

    `settings` has the tables `base` and `slurm` of a sweep's file. A run that fails raises nothing, and counts in
    "missing_runs". Without `wait`, the runs that can start now are left in Slurm's queue. `only` names the arms to
    train; the others stay missing. A dry run prints what is left to train, writes nothing, and returns {}.

    `curriculum` is a name or `module:Class`. A study that compares curricula adds its arms, which alone get the
    `curriculum.*` of `base`. Any other runs under it, or says why it cannot. `retrain` leaves out the results
    of baselines that come with the study.
    """
    study, folder = find_study(name), StudyFolder(Path(out))
    for key in (settings or {}).keys() - {"base", "slurm"}:
        raise ValueError(f"a study's settings have only the tables [base] and [slurm]; leave {key} out")
    if study.trial and (launcher != "local" or workers or batch):
        raise ValueError(f"the study {name} runs in this process; leave launcher, workers and batch out")
    if retrain and not study.baselines:
        raise ValueError(f"the study {name} comes with no results, and trains all its runs; leave retrain out")
    if study.timed and (batch or 1) > 1:
        raise ValueError(f"the study {name} times each run alone; leave batch out")
    tables, flags = make_sweep(settings or {}), {"preset": preset, "model": model, "episodes": episodes}
    given = {**tables.base, **{flag: value for flag, value in flags.items() if value is not None}}
    launch = Launch(launcher, workers, 1 if study.timed and batch is None else batch, wait, tables.slurm, quiet)

    if not folder.has(STUDY_RESULTS) and (folder.path.is_file() or not folder.is_blank()):
        raise ValueError(f"{folder.path} is not empty and is not a study; give a new or empty folder as --out")
    with nullcontext() if dry_run else folder.locked("running the study", STUDY_RESULTS):
        stored = folder.continued(name, Options(given, seeds, first_seed, quick, curriculum))
        if study.baselines:
            stored.take_baselines(study.baselines, retrain=retrain)
        chosen = _chosen(stored, only)
        stager = Stager(stored, folder.sweep, store_of(folder.sweep, store))
        staged = stager.stage()
        code = _unedited_code(staged, stager.store)
        for line in stager.known.notes():
            launch.note(line)
        if dry_run:
            launch.note(_runs_left(stored, staged, chosen))
            return {}
        _publish(folder, stored, staged)
        try:
            with quick_compiles() if quick else nullcontext():
                _run_trials(stored, launch, chosen)
                _train(folder, stager, launch, chosen)
        finally:
            for name in code if stager.store.exists() else ():
                Folder(stager.store).write_json(name, code[name])
            claims, page = _publish(folder, stored, stager.stage())
        _draw_figures(folder, page)
    verdicts = [f"{claim.verdict}: {claim.text}" for claim in claims]
    launch.note("\n".join([*verdicts, stored.status, f"report: {folder.path / REPORT}"]))
    return folder.read_json(STUDY_RESULTS)


def refresh_study(path: Path) -> Page:
    """Record any runs that have finished since the last launch, and rewrite the study's files."""
    folder = StudyFolder(path)
    stored = folder.read()
    staged = Stager(stored, folder.sweep, store_of(folder.sweep, None)).stage() if folder.sweep.has(MANIFEST) else []
    _, page = _publish(folder, stored, staged)
    _draw_figures(folder, page)
    return page


def _chosen(stored: StudyState, only: Sequence[str]) -> list[str]:
    """The labels that `only` names, each in full or by its part before ": ". With none, all."""
    names = {arm.label: {arm.label, arm.label.partition(": ")[0]} for arm in stored.arms}
    for name in set(only).difference(*names.values()):
        raise ValueError(f"the study {stored.study} has no arm {name!r}; {suggest(name, names)}")
    return [label for label in names if not only or names[label] & set(only)]


def _unedited_code(staged: Sequence[Staged], store: Path) -> dict[str, dict[str, str]]:
    """Hash each user's curriculum, by the file of the store that keeps it. Refuse runs that other code has trained."""
    found, code_of = {}, cache(own_code)
    for run in staged:
        if ":" in (curriculum := run.variant.value("curriculum")):
            hashes = found[name := f"code/{run.name}.json"] = code_of(curriculum)
            if run.episodes and Folder(store).read_json(name) not in (None, hashes):
                raise ValueError(
                    f"{curriculum} has been edited since it trained {run.folder}; give a new --out. If the edit "
                    f"changes no draw, delete {store / 'code'}"
                )
    return found


def _runs_left(stored: StudyState, staged: Sequence[Staged], chosen: Sequence[str]) -> str:
    done = {(run.label, run.seed) for run in staged if run.is_final and run.state == "done"}
    left = [label for label, _ in stored.missing - done if label in chosen]
    lines = [
        f"{arm.label}: {left.count(arm.label)} of {len(arm.seeds)} to train; {arm_words(arm)}" for arm in stored.arms
    ]
    return "\n".join([*lines, f"{len(left)} of {stored.total} runs to train. Arms that coincide share theirs"])


def _train(folder: StudyFolder, stager: Stager, launch: Launch, chosen: Sequence[str]) -> None:
    """Launch stage after stage, until no run is left to try or jobs are left in Slurm's queue."""
    tried: set[tuple[Path, int]] = set()
    staged = stager.stage()
    while wanted := {run.goal for run in staged if run.label in chosen and run.state != "done"} - tried:
        tried |= wanted
        if any(run.job for run in run_plan(plan_of(staged, chosen), folder.sweep, stager.store, launch)):
            return
        _publish(folder, stager.stored, staged := stager.stage())


def _run_trials(stored: StudyState, launch: Launch, chosen: Sequence[str]) -> None:
    """Each takes seconds, so they run here, one after another."""
    trial, missing = find_study(stored.study).trial, stored.missing
    for arm in stored.arms:
        if trial and arm.label in chosen:
            for seed in (seed for seed in arm.seeds if (arm.label, seed) in missing):
                stored.records.setdefault(arm.label, {})[seed] = rounded(trial(arm.settings, seed), 4)
            launch.note(f"done {arm.label}")


def _publish(folder: StudyFolder, stored: StudyState, staged: Sequence[Staged]) -> tuple[list[Claim], Page]:
    """Record the finished runs, analyse all records, and write results.json and the report."""
    study, missing = find_study(stored.study), stored.missing
    for run in staged:
        if study.record and run.is_final and run.state == "done" and (run.label, run.seed) in missing:
            finished = Finished(run)
            stored.records.setdefault(run.label, {})[run.seed] = rounded(study.record(finished) | finished.tested())
            record = finished.folder.read_record()
            if (machine := {"versions": record["versions"], "devices": record["devices"]}) not in stored.machines:
                stored.machines.append(machine)
    try:
        findings = list(study.analyse(stored.results)) if stored.results.labels else []
        claims = [one for one in findings if isinstance(one, Claim)]
        if stored.quick:
            claims = [one._replace(tests=[test._replace(min_seeds=math.inf) for test in one.tests]) for one in claims]
        sections = [one for one in findings if isinstance(one, Section) and one.parts]
        html = document(page := study_page(stored, study.question, claims, sections))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        if not folder.has(STUDY_RESULTS):
            raise
        raise ValueError(f"a record in {folder.path / STUDY_RESULTS} cannot be read ({error!r}); restore it") from error
    folder.write_results(stored, claims, sections)
    folder.write(REPORT, html)
    return claims, page


def _draw_figures(folder: StudyFolder, page: Page) -> None:
    from magellax.experiments.pages.plotting import draw  # it loads Matplotlib

    for titles, part in contents(page.parts):
        if isinstance(part, Row):
            folder.write(f"figures/{slug(titles[-1])}.svg", draw(part.charts, part.colors, ["svg"])["svg"])
