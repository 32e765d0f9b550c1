"""Questions about lists of digits, whose written answers are verified in JAX."""

from magellax.envs.reasoning.env import Reasoning

__all__ = ["Reasoning"]
