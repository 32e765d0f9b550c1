"""Adam with a traced learning rate, and gradient clipping."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from magellax.models.backbone import Weights

_ADAM = optax.scale_by_adam()

AdamState: TypeAlias = optax.ScaleByAdamState


def adam_init(weights: Weights) -> AdamState:
    return _ADAM.init(weights)


def adam_step(
    weights: Weights, state: AdamState, gradient: Weights, rate: jax.Array | float
) -> tuple[Weights, AdamState]:
    direction, state = _ADAM.update(gradient, state)
    return jax.tree.map(lambda weight, step: weight - rate * step, weights, direction), state


def clip_by_norm(gradient: Weights, max_norm: jax.Array | float) -> Weights:
    """As `optax.clip_by_global_norm`, with one sum over all the leaves instead of a kernel for each."""
    norm = jnp.linalg.norm(ravel_pytree(gradient)[0])
    return jax.tree.map(lambda leaf: jnp.where(norm < max_norm, leaf, leaf / norm * max_norm), gradient)
