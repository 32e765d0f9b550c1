"""The error of a competence estimate, as the paper measures it: by category first, and then over training."""

from collections.abc import Mapping

import numpy as np

from magellax.experiments.studies.findings import Panel, Series
from magellax.experiments.studies.records import BySeed, Finished, Results, episodes_of

EQUIVALENCE_MARGIN = 0.05
"""Errors that differ by less count as equal. It is about the spread of the paper's own errors."""

ESTIMATORS = ("magellan", "online-alp", "ek-online-alp")


def category_errors(run: Finished, estimated: str, reference: str, split: str = "train") -> np.ndarray:
    """float[categories, evaluations]: the gap between two metrics that end in /<split>/<category>."""
    groups = [f"{split}/{name}" for name in run.categories(split)]
    return np.array([abs(run.values(f"{estimated}/{one}") - run.values(f"{reference}/{one}")) for one in groups])


def error_curves(run: Finished, metrics: Mapping[str, str], reference: str) -> dict[str, np.ndarray]:
    return {name: category_errors(run, metric, reference).mean(axis=0) for name, metric in metrics.items()}


def mean_error(results: Results, label: str, estimator: str) -> BySeed:
    """Each seed's mean of the curve from `error_curves`. It is empty if that estimator was not among the watchers."""
    found = results.each(label, lambda record: record["error"].get(estimator))
    return {seed: float(np.mean(errors)) for seed, errors in found.items() if errors is not None}


def error_panel(results: Results, label: str) -> Panel:
    first, records = results.first(label), results.records[label].values()
    series = [Series(name, episodes_of(first), [one["error"][name] for one in records]) for name in first["error"]]
    return Panel(label, series, y_label="error", kind="lines")
