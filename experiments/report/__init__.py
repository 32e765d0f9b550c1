"""The report of a run or a sweep: one HTML file with nothing to fetch, made from stored files and no model."""

from magellax.experiments.report.page import write_report

__all__ = ["write_report"]
