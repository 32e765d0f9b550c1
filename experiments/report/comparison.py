"""One page for any runs and sweeps."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from magellax.experiments.formatting import counted
from magellax.experiments.pages.parts import Page
from magellax.experiments.presets import EXECUTION
from magellax.experiments.storage.folder import CONFIG, RunFolder
from magellax.experiments.sweep.folder import MANIFEST, STUDY_RESULTS, SweepFolder, Variant, is_done
from magellax.experiments.sweep.page import View, find_baseline, variant_sections
from magellax.experiments.sweep.results import check_metrics
from magellax.experiments.sweep.status import SweepRun, count_states, finished, read_states
from magellax.experiments.sweep.tables import common_settings
from magellax.experiments.sweep.variants import VariantRuns, by_variant, rankings


def comparison_page(paths: Sequence[Path], baseline: str | None, place: Path, view: View) -> Page:
    """The page for the folder `place`. Runs that differ only in their seeds count as one variant."""
    labels = dict(map(_split_label, paths))
    folders, root = list(labels), os.path.commonpath([folder.parent for folder in labels])
    names = [label or str(folder.relative_to(root)) for folder, label in labels.items()]
    variants: list[VariantRuns] = []
    for name, folder in zip(names, folders, strict=True):
        if (folder / MANIFEST).exists():
            variants += _sweep(name, SweepFolder(folder))
        else:
            _add_run(variants, _run(name, RunFolder(folder)))

    each = [one.variant.settings for one in variants]
    same = {"seed", *common_settings(each)}
    varied = list(dict.fromkeys(name for own in each for name in own if name not in same))
    runs = [run for one in variants for run in one.runs]
    title = f"{counted(len(folders), 'folder')} compared"
    about = f"{', '.join(names)}. {counted(len(variants), 'variant')}: {count_states(runs)}."
    parts = variant_sections(
        variants, rankings(variants, "mean"), find_baseline(variants, baseline), varied, place, view
    )
    return Page("comparison", title, about, parts)


def _split_label(path: Path) -> tuple[Path, str]:
    """A folder may be given as LABEL=PATH."""
    label, _, rest = str(path).partition("=")
    return (Path(rest).resolve(), label) if rest and not path.exists() else (path.resolve(), "")


def _sweep(name: str, folder: SweepFolder) -> list[VariantRuns]:
    runs = map(check_metrics, read_states(folder, *folder.read_plan()))
    return [_labelled(one, f"{name}: {one.label}") for one in by_variant(list(runs))]


def _run(name: str, folder: RunFolder) -> SweepRun:
    if folder.has(STUDY_RESULTS) and not folder.has(CONFIG):
        raise ValueError(f"{folder.path} is a study, which has its own report; to compare its runs, name their folders")
    settings = folder.read_full_record()["settings"]
    variant = Variant(name, name, 0, "", settings, {})
    run = SweepRun(name, variant, settings["seed"], folder.path, "running" if folder.is_claimed() else "pending")
    return check_metrics(finished(run) if is_done(folder.path, variant.value) else run)


def _add_run(variants: list[VariantRuns], run: SweepRun) -> None:
    def unseeded(variant: Variant) -> str:
        return json.dumps(variant.settings | dict.fromkeys(("seed", *EXECUTION)), sort_keys=True)

    for number, one in enumerate(variants):
        from_sweep = bool(one.variant.preset)
        if not from_sweep and unseeded(one.variant) == unseeded(run.variant) and run.seed not in one.lines:
            runs = [*one.runs, run]
            label = f"{runs[0].name} and {counted(len(runs) - 1, 'more seed')}"
            label = run.name if run.name == one.label else label  # the user gave them one label
            variants[number] = _labelled(VariantRuns(one.variant, runs), label)
            return
    variants.append(VariantRuns(run.variant, [run]))


def _labelled(one: VariantRuns, label: str) -> VariantRuns:
    variant = one.variant._replace(label=label)
    return VariantRuns(variant, [replace(run, variant=variant) for run in one.runs])
