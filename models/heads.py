"""Heads that turn a backbone's hidden vector into one number."""

from itertools import pairwise
from typing import Literal

import flax.linen as nn
import jax


class Head(nn.Module):
    """An MLP with one output: [..., width] to [...]."""

    layers: tuple[int, ...]
    activation: Literal["relu", "tanh"]

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        x = hidden.reshape(-1, hidden.shape[-1])
        for features in self.layers:
            x = getattr(nn, self.activation)(nn.Dense(features, precision="highest")(x))
        # Starting from a constant keeps the first predictions, and the first ALP, free of the random weights' noise.
        return nn.Dense(1, precision="highest", kernel_init=nn.initializers.zeros)(x).reshape(hidden.shape[:-1])

    def flops(self, width: int) -> int:
        """Counts the FLOPs for one hidden vector, 2 for a multiply-add."""
        return 2 * sum(inputs * outputs for inputs, outputs in pairwise((width, *self.layers, 1)))
