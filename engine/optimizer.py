"""The optimizer of every learner and of the estimator: AdamW with gradient clipping, warm-up and a decay schedule."""

from typing import Any, Literal, TypeAlias

import chex
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from magellax.engine.settings import Settings, static, traced
from magellax.models.backbone import Weights

AdamState: TypeAlias = optax.ScaleByAdamState
Schedule: TypeAlias = Literal["constant", "linear", "cosine", "inverse-sqrt"]

_ADAM = optax.scale_by_adam()
# Each maps updates / decay_updates to a factor of the rate. Optax needs concrete lengths, and decay_updates is traced.
_DECAYS: dict[Schedule, optax.Schedule] = {
    "constant": optax.constant_schedule(1.0),
    "linear": optax.linear_schedule(1.0, 0.0, transition_steps=1),
    "cosine": optax.cosine_decay_schedule(1.0, decay_steps=1),
    "inverse-sqrt": lambda progress: jax.lax.rsqrt(1.0 + progress),
}


class OptimizerSettings(Settings):
    """Computes what `optax.adamw` does after `optax.clip_by_global_norm`. An option that is off adds no operation."""

    learning_rate: float = traced(1e-3)
    """Adam's peak rate."""
    max_gradient_norm: float | None = traced(None, low=1e-9)
    """Larger gradients are scaled down to this norm."""
    weight_decay: float | None = traced(None)
    """AdamW's decay: each step shrinks the trained weights by this times the learning rate. None is plain Adam."""
    schedule: Schedule = static("constant")
    """How the learning rate decays after the warm-up."""
    warmup_updates: int = static(0, low=0)
    """Updates over which the learning rate rises linearly from 0."""
    decay_updates: float = traced(600.0, low=1)
    """Updates after the warm-up at which linear and cosine reach 0. inverse-sqrt is 1 / sqrt(1 + updates / this)."""

    def rate(self, updates: chex.Numeric) -> chex.Numeric:
        """Give the learning rate after `updates` earlier updates."""

        def decay(updates: chex.Numeric) -> chex.Numeric:
            return self.learning_rate * _DECAYS[self.schedule](updates / self.decay_updates)

        if not self.warmup_updates:
            return decay(updates)
        warmup = optax.linear_schedule(0.0, self.learning_rate, self.warmup_updates)
        return optax.join_schedules([warmup, decay], [self.warmup_updates])(updates)

    def descend(
        self, weights: Weights, state: AdamState, gradient: Weights, updates: chex.Numeric
    ) -> tuple[Weights, AdamState]:
        """Take one step at the rate for `updates`."""
        chex.assert_trees_all_equal_shapes(weights, gradient, state.mu)
        if (max_norm := self.max_gradient_norm) is not None:
            norm = global_norm(gradient)
            gradient = jax.tree.map(lambda leaf: jnp.where(norm < max_norm, leaf, leaf / norm * max_norm), gradient)
        rate = self.rate(updates)
        if (weight_decay := self.weight_decay) is not None:
            weights = jax.tree.map(lambda weight: weight * (1 - rate * weight_decay), weights)
        direction, state = _ADAM.update(gradient, state)
        return jax.tree.map(lambda weight, step: weight - rate * step, weights, direction), state


def rate_is_spent(settings: Any, updates: int) -> bool:
    """Whether a learner's or an estimator's schedule has reached 0. A user's own learner may have no schedule."""
    if not isinstance(settings, OptimizerSettings):
        return False
    return settings.schedule in ("linear", "cosine") and updates > settings.warmup_updates + settings.decay_updates


def adam_init(weights: Weights) -> AdamState:
    return _ADAM.init(weights)


def global_norm(gradient: Weights) -> jax.Array:
    """As `optax.global_norm`, with one sum over all the leaves instead of a kernel for each."""
    return jnp.linalg.norm(ravel_pytree(gradient)[0])
