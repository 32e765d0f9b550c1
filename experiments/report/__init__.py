"""A run's report: one HTML file with nothing to fetch, made from the run's stored files and no model."""

from magellax.experiments.report.page import write_report

__all__ = ["write_report"]
