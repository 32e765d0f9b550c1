"""Goals as free text, for a simulated learner whose true competence is known."""

from magellax.envs.simulated.env import Simulated

__all__ = ["Simulated"]
