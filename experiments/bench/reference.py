"""A fixed workload for the engine's benchmarks, so that their figures stay comparable when a default changes."""

from collections.abc import Mapping
from typing import Any

from magellax.experiments.config import RunConfig
from magellax.experiments.config.releases import EARLIER
from magellax.experiments.config.resolve import resolve


def reference_run(overrides: Mapping[str, Any] | None = None, preset: str = "default") -> RunConfig:
    """A preset as 0.1.0 had it: by default the model `small` under `frontier`, for 100,000 episodes."""
    return resolve(preset, None, {"backbone.dtype": "auto", **(overrides or {})}, EARLIER[0])
