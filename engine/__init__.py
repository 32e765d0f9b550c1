"""The compiled training step and its parts."""

from magellax.engine.agent import AgentSettings
from magellax.engine.estimator import Estimator
from magellax.engine.rollout import RolloutSettings
from magellax.engine.state import Engine, TrainState
from magellax.engine.step import advance, check_health, init_state

__all__ = [
    "AgentSettings",
    "Engine",
    "Estimator",
    "RolloutSettings",
    "TrainState",
    "advance",
    "check_health",
    "init_state",
]
