"""A fixed workload for the engine's benchmarks, so that their figures stay comparable when a default changes."""

from collections.abc import Mapping
from typing import Any

from magellax.experiments.config import RunConfig, make_config


def reference_run(overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """The model `small` under `frontier`, for 100,000 episodes."""
    return make_config("mastery", {"curriculum": "frontier", "episodes": 100_000, **(overrides or {})})
