"""Adam with a traced learning rate."""

from typing import TypeAlias

import jax
import optax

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
