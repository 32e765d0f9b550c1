"""The exploration schedule that MAGELLAN and its baselines share."""

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Curriculum
from magellax.engine.settings import traced


class Exploring(Curriculum):
    epsilon_start: float = traced(1.0, high=1)
    """The initial probability of a uniform draw."""
    epsilon_end: float = traced(0.2, high=1)
    """The value that epsilon decays to."""
    epsilon_decay: float = traced(320.0, low=1e-6)
    """The decay's time constant, in updates."""

    def epsilon(self, updates: jax.Array) -> jax.Array:
        return self.epsilon_end + (self.epsilon_start - self.epsilon_end) * jnp.exp(-updates / self.epsilon_decay)
