"""The public names of `magellax.experiments.statistics`."""

from magellax.experiments.statistics import (
    Comparison,
    Interval,
    curve,
    interval,
    iqm,
    mean_success,
    median_episodes,
    paired,
)

__all__ = ["Comparison", "Interval", "curve", "interval", "iqm", "mean_success", "median_episodes", "paired"]
