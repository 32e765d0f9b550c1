"""Learners: transitions in, a new policy out."""

from magellax.engine.learners.base import Learner, Passes
from magellax.engine.learners.ppo import PPO
from magellax.engine.learners.rehearsal import Rehearsal
from magellax.engine.learners.sac import SAC

LEARNERS: dict[str, type[Learner]] = {"rehearsal": Rehearsal, "sac": SAC, "ppo": PPO}

__all__ = ["LEARNERS", "PPO", "SAC", "Learner", "Passes", "Rehearsal"]
