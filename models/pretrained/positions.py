"""Position encodings: T5's relative position buckets, and rotary embeddings. Tables are built on the host."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


class Buckets(NamedTuple):
    """T5's relative position buckets: one for each short distance, then logarithmic up to `max_distance`."""

    number: int
    max_distance: int

    def classify(self, positions: np.ndarray, *, causal: bool) -> np.ndarray:
        """Returns the buckets int[query, key] for slots at positions[slots]."""
        ahead = positions[None, :] - positions[:, None]
        number = self.number if causal else self.number // 2
        distance = np.maximum(-ahead, 0) if causal else np.abs(ahead)
        exact = number // 2
        # float32, as in training: some distances fall exactly on the edge of a bucket.
        ratio = np.maximum(distance, exact).astype(np.float32) / exact
        wide = exact + (np.log(ratio) / math.log(self.max_distance / exact) * (number - exact)).astype(int)
        bucket = np.where(distance < exact, distance, np.minimum(wide, number - 1))
        return bucket if causal else bucket + number * (ahead > 0)


class Rotary(NamedTuple):
    """Rotary embedding: features i and i + head_width / 2 of a head rotate together."""

    frequencies: tuple[float, ...]  # radians a position, for each pair
    amplitude: float

    def angles(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the cosines and sines, float32[..., pairs], for positions[...]."""
        angles = positions[..., None] * jnp.array(self.frequencies, jnp.float32)
        return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


def rotate(x: jax.Array, angles: tuple[jax.Array, jax.Array] | None) -> jax.Array:
    """Rotates every head of x[rows, heads * head_width] by its row's cosines and sines [rows, pairs], if given."""
    if angles is None:
        return x
    cos, sin = (table[:, None, None] for table in angles)
    halves = x.reshape(len(x), -1, 2, cos.shape[-1])
    # Swapping the halves fuses with what comes next, where joining two would be a kernel of its own.
    rotated = halves * cos + halves[:, :, ::-1] * (sin * np.array([[-1], [1]], np.float32))
    return rotated.reshape(x.shape).astype(x.dtype)


def build_rotary(kind: str, head_width: int, rope: Mapping[str, Any]) -> Rotary:
    """Reads a config's rope parameters. Scaling divides the lowest frequencies by `factor`, to extend the context."""
    pairs = np.arange(head_width // 2)
    frequencies = float(rope["rope_theta"]) ** (-2 * pairs / head_width)
    if kind == "default":
        return Rotary(tuple(frequencies.tolist()), 1.0)

    factor, context, amplitude = rope["factor"], rope["original_max_position_embeddings"], 1.0
    ramp = np.ones_like(frequencies)  # for each pair, the share of the scaling that applies
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        ramp = (high - context * frequencies / math.tau) / (high - low)
    elif kind == "yarn":
        # The pairs that turn beta_fast and beta_slow times over the original context bound the ramp.
        low, high = (
            len(pairs) * math.log(context / (turns * math.tau), rope["rope_theta"])
            for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
        )
        if rope.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_width - 1)
        ramp = (pairs - low) / (high - low or 1e-3)
        amplitude = rope.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    ramp = np.clip(ramp, 0, 1)
    return Rotary(tuple((frequencies * (1 - ramp + ramp / factor)).tolist()), float(amplitude))
