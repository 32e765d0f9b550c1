"""The compiled training step and its parts."""

from magellax.engine.agent import Agent, AgentSettings, Network
from magellax.engine.collectors.town.settings import MindSettings, WorldSettings
from magellax.engine.completions import GroupSettings
from magellax.engine.estimator import Estimator
from magellax.engine.hosted import with_rewards
from magellax.engine.rollout import Rollout, RolloutSettings
from magellax.engine.state import Engine, TrainState
from magellax.engine.step import advance, check_health, init_state

__all__ = [
    "Agent",
    "AgentSettings",
    "Engine",
    "Estimator",
    "GroupSettings",
    "MindSettings",
    "Network",
    "Rollout",
    "RolloutSettings",
    "TrainState",
    "WorldSettings",
    "advance",
    "check_health",
    "init_state",
    "with_rewards",
]
