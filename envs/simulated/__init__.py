"""Goals as free text, for a simulated learner whose true competence is known."""

from magellax.envs.simulated.env import Simulated
from magellax.envs.simulated.missions import babyai_goals

__all__ = ["Simulated", "babyai_goals"]
