"""Reports of runs, sweeps and studies, made from stored files: one HTML page, and files for a paper."""

import os
from collections.abc import Sequence
from pathlib import Path

from magellax.experiments.pages.document import document
from magellax.experiments.pages.parts import Page
from magellax.experiments.pages.run import run_page
from magellax.experiments.parsing import local_path
from magellax.experiments.report.comparison import comparison_page
from magellax.experiments.storage.budget import AXES, STEPS
from magellax.experiments.storage.folder import CONFIG, REPORT, Folder, RunFolder
from magellax.experiments.sweep.folder import MANIFEST, STUDY_RESULTS, SweepFolder
from magellax.experiments.sweep.page import View, sweep_page

__all__ = ["write_report"]

_Path = str | os.PathLike[str]


def write_report(
    run: _Path,
    baseline: str | None = None,
    *,
    others: Sequence[_Path] = (),
    out: _Path | None = None,
    figures: _Path | None = None,
    against: str | None = None,
    success: Sequence[float] = (),
) -> Path:
    """Write the report of a run, a sweep or a study from its results so far, by default as its report.html.

    With `others`, it compares them all, and needs `out`. `baseline` is the label of the variant that the rest are
    compared with; None is the first. The folder `figures` gets every chart and table as files for a paper.
    Curves are plotted `against` episodes, steps, tokens, flops or seconds; None is each run's own clock. Where models
    differ in size, FLOPs are fitted at each level of `success`, by default at every tenth.
    """
    if isinstance(others, str | os.PathLike):
        raise ValueError("others must be a list of folders")
    if others and out is None:
        raise ValueError("a comparison belongs to no folder; name its page, as in --out comparison.html")
    file = local_path(run) / REPORT if out is None else local_path(out)
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise ValueError(f"{file} is not the name of a page; give --out a file that ends in .html")
    if figures is not None and local_path(figures).is_file():
        raise ValueError(f"{figures} is a file; give --figures a folder")

    if (against := STEPS if against == "steps" else against) not in (None, *AXES):
        raise ValueError(f"a report is plotted against episodes, steps, tokens, flops or seconds, and not {against}")
    if not all(0 < level <= 1 for level in success):
        raise ValueError(f"each level of success must be above 0 and at most 1, but got {list(success)}")

    place, view = file.parent.resolve(), View(against, success)
    if others:
        page = comparison_page([local_path(path) for path in (run, *others)], baseline, place, view)
    else:
        page = _own_page(RunFolder(Path(run)), baseline, place, view)
    place.mkdir(parents=True, exist_ok=True)
    Folder(place).write(file.name, document(page))
    if figures is not None:
        from magellax.experiments.pages.publish import publish  # it loads Matplotlib

        publish(page, Path(figures))
    return file


def _own_page(folder: RunFolder, baseline: str | None, place: Path, view: View) -> Page:
    if folder.has(MANIFEST):
        return sweep_page(SweepFolder(folder.path), baseline, place, view)
    if folder.has(STUDY_RESULTS) and not folder.has(CONFIG):
        if (
            given := "baseline"
            if baseline is not None
            else "against"
            if view.against
            else "success" * bool(view.levels)
        ):
            raise ValueError(f"{folder.path} is a study, which has its own comparisons; leave --{given} out")
        from magellax.experiments.studies.launch import refresh_study  # it loads JAX

        return refresh_study(folder.path)
    folder.read_record()
    if given := "baseline" if baseline is not None else "success" * bool(view.levels):
        raise ValueError(f"{folder.path} is one run, and has nothing to compare; leave --{given} out")
    return run_page(folder, view.against)
