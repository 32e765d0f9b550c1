"""Learners: transitions in, a new policy out."""

from magellax.engine.learners.base import Learner, Passes
from magellax.engine.learners.rehearsal import Rehearsal
from magellax.engine.learners.sac import SAC
from magellax.engine.learners.simulated import SimulatedLearner

LEARNERS: dict[str, type[Learner]] = {"rehearsal": Rehearsal, "sac": SAC, "simulated": SimulatedLearner}

__all__ = ["LEARNERS", "SAC", "Learner", "Passes", "Rehearsal", "SimulatedLearner"]
