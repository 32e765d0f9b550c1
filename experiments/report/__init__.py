"""The report of a run, a sweep or a study: one HTML file with nothing to fetch, made from stored files."""

import os
from pathlib import Path

from magellax.experiments.pages.run import write_run_report
from magellax.experiments.storage.folder import CONFIG, RunFolder
from magellax.experiments.sweep.folder import MANIFEST, STUDY_RESULTS, SweepFolder
from magellax.experiments.sweep.page import write_sweep_report

__all__ = ["write_report"]


def write_report(run: str | os.PathLike[str], baseline: str | None = None) -> Path:
    """Write report.html in the folder of a run, a sweep or a study, from the results so far.

    `baseline` is the label of the variant that a sweep's others are compared with. None is its first.
    A sweep also gets its results.csv, and a study its results.json.
    """
    folder = RunFolder(Path(run))
    if folder.has(MANIFEST):
        return write_sweep_report(SweepFolder(folder.path), baseline)
    if folder.has(STUDY_RESULTS) and not folder.has(CONFIG):
        if baseline is not None:
            raise ValueError(f"{folder.path} is a study, which has its own comparisons; leave --baseline out")
        from magellax.experiments.studies.launch import write_study_report  # it loads JAX and Matplotlib

        return write_study_report(folder.path)
    folder.read_record()
    if baseline is not None:
        raise ValueError(f"{folder.path} is one run, and has nothing to compare; leave --baseline out")
    return write_run_report(folder)
