"""The RL algorithms that update the policy."""

from magellax.engine.learners.base import Learner, Passes
from magellax.engine.learners.grpo import GRPO
from magellax.engine.learners.ppo import PPO
from magellax.engine.learners.rehearsal import Rehearsal
from magellax.engine.learners.sac import SAC
from magellax.engine.learners.sil import SIL
from magellax.engine.learners.simulated import SimulatedLearner

LEARNERS: dict[str, type[Learner]] = {
    "sil": SIL,
    "rehearsal": Rehearsal,
    "sac": SAC,
    "ppo": PPO,
    "grpo": GRPO,
    "simulated": SimulatedLearner,
}

__all__ = ["GRPO", "LEARNERS", "PPO", "SAC", "SIL", "Learner", "Passes", "Rehearsal", "SimulatedLearner"]
