"""The goals, computed from their indices. A goal is the row (family, size, number, target).

The `size` digits of `number`, leading zeros included, are the list that the question is about.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from magellax.envs.draws import mix

FAMILIES = ("reversal", "sorting", "arithmetic", "countdown")
REVERSAL, SORTING, ARITHMETIC, COUNTDOWN = range(len(FAMILIES))
LEVELS = 5
EASIEST_SIZES = (2, 3, 4)  # of the first level. Each further level has one more digit
MAX_SIZE = EASIEST_SIZES[-1] + LEVELS - 1
PER_LEVEL = 9 * 10 ** (MAX_SIZE - 1)  # the training problems of the largest size
RARE_COUNTS = 320 * 5 ** np.arange(LEVELS)  # under a million in all, so that any curriculum can keep a record of each
_STRIDE = 1999  # a prime, which scatters numbers with no overflow


class ReasoningGoals(struct.PyTreeNode):
    """Every level of every family has the same number of indices, so an easy level's problems have many each.

    With `rare`, the levels have `RARE_COUNTS` problems instead, and an index does not tell its level.
    """

    families: tuple[int, ...] = struct.field(pytree_node=False)
    rare: bool = struct.field(pytree_node=False, default=False)

    @property
    def size(self) -> jax.Array:
        return jnp.int32(self.capacity)

    @property
    def capacity(self) -> int:
        return len(self.families) * (int(RARE_COUNTS.sum()) if self.rare else LEVELS * PER_LEVEL)

    def at(self, index: jax.Array) -> jax.Array:
        if not self.rare:
            return self.problem(*jnp.divmod(index, PER_LEVEL))
        firsts, place = np.cumsum([0, *np.tile(RARE_COUNTS, len(self.families))]), index * _STRIDE % self.capacity
        cell = jnp.sum(place[..., None] >= firsts[1:], axis=-1)
        return self.problem(cell, place - jnp.asarray(firsts)[cell])

    def problem(self, cell: jax.Array, place: jax.Array, *, held_out: bool = False) -> jax.Array:
        """Return a problem of the level and family that `cell` counts.

        Of each ten numbers that differ only in their last digit, a hash holds one out of training.
        """
        family, level = jnp.array(self.families)[cell // LEVELS], cell % LEVELS
        if self.rare:
            place = place % jnp.asarray(RARE_COUNTS)[level] * _STRIDE % PER_LEVEL
        easy = len(EASIEST_SIZES)
        size = jnp.where(level == 0, EASIEST_SIZES[0] + place % easy, EASIEST_SIZES[-1] + level)
        place = jnp.where(level == 0, place // easy, place)
        head = place // 9 % 10 ** (size - 1)
        last = _hash(head * len(FAMILIES) + family) % 10 + (0 if held_out else 1 + place % 9)
        number = 10 * head + last % 10
        return jnp.stack([family, size, number, jnp.where(family == COUNTDOWN, planted(size, number)[0], 0)], axis=-1)


def level_of(size: jax.Array) -> jax.Array:
    return jnp.maximum(size - EASIEST_SIZES[-1], 0)


def digits_of(size: jax.Array, number: jax.Array) -> jax.Array:
    """Return int32[..., MAX_SIZE], filled with -1."""
    power = size[..., None] - 1 - np.arange(MAX_SIZE)
    return jnp.where(power >= 0, number[..., None] // jnp.array(10 ** np.arange(MAX_SIZE))[power] % 10, -1)


def planted(size: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return Countdown's target, and bool[..., MAX_SIZE] for the digits that one solution subtracts."""
    digits, coins = jnp.maximum(digits_of(size, number), 0), _hash(number)
    total, subtracted = digits[..., 0], [jnp.zeros(number.shape, bool)]
    for place in range(1, MAX_SIZE):
        digit = digits[..., place]
        subtracted.append((coins >> place & 1 == 1) & (digit <= total))  # a target is never negative
        total += jnp.where(subtracted[-1], -digit, digit)
    return total, jnp.stack(subtracted, axis=-1)


def _hash(value: jax.Array) -> jax.Array:
    """Hash to an int32 of at least 0."""
    return (mix(value.astype(jnp.uint32) + np.uint32(0x9E3779B9)) >> 1).astype(jnp.int32)
