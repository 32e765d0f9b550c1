"""The settings of a run."""

from magellax.experiments.config.resolve import branch_config, make_config
from magellax.experiments.config.schema import EvaluationSettings, RunConfig

__all__ = ["EvaluationSettings", "RunConfig", "branch_config", "make_config"]
