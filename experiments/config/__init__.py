"""The settings of a run."""

from magellax.experiments.config.resolve import branch_config, check_branch, default_folder, make_config
from magellax.experiments.config.schema import RESUMABLE, EvaluationSettings, GoalChange, RunConfig, differences

__all__ = [
    "RESUMABLE",
    "EvaluationSettings",
    "GoalChange",
    "RunConfig",
    "branch_config",
    "check_branch",
    "default_folder",
    "differences",
    "make_config",
]
