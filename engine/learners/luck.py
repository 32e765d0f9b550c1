"""Finds the steps that chance decides: those where the same action on the same text has had two different results."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.rollout import Rollout
from magellax.envs.draws import mix

SLOTS = 65_536


class Results(NamedTuple):
    """A hash table from a step's mark to its first result. A new step takes the slot of an old one."""

    tag: jax.Array  # uint32[SLOTS]
    result: jax.Array  # uint32[SLOTS]
    varies: jax.Array  # bool[SLOTS]

    @classmethod
    def empty(cls) -> "Results":
        return cls(jnp.zeros(SLOTS, jnp.uint32), jnp.zeros(SLOTS, jnp.uint32), jnp.zeros(SLOTS, bool))

    def recorded(self, rollout: Rollout) -> "Results":
        slot, tag = jnp.unstack(marks(rollout).reshape(-1, 2), axis=1)
        # Only whether there was a reward counts, as its size may fall with time that the text does not show.
        result = _hashed(2, rollout.next_text, rollout.outcome.terminated, rollout.outcome.reward > 0).ravel()
        order = jnp.where(self.tag[slot] == tag, -1, jnp.arange(len(slot)))
        wins = (order >= 0) & (jnp.full(SLOTS, -1).at[slot].max(order)[slot] == order)  # one writer for each slot
        taken = jnp.where(wins, slot, SLOTS)
        table = jax.tree.map(lambda old, new: old.at[taken].set(new, mode="drop"), self, Results(tag, result, ~wins))
        differs = (table.tag[slot] == tag) & (table.result[slot] != result)
        return table._replace(varies=table.varies.at[slot].max(differs))

    def lucky(self, marks: jax.Array) -> jax.Array:
        """bool[...]: whether chance decides any of the steps, given as marks [..., steps, 2]."""
        slot, tag = jnp.unstack(marks, axis=-1)
        return (self.varies[slot] & (self.tag[slot] == tag)).any(axis=-1)


def marks(rollout: Rollout) -> jax.Array:
    """uint32[time, envs, 2]: the slot and the tag of each step's text and action."""
    slot, tag = (_hashed(salt, rollout.text, rollout.action) for salt in range(2))
    return jnp.stack([slot % SLOTS, tag], axis=-1)


def n_step_marks(window: Rollout, starts: int, steps: int) -> jax.Array:
    """uint32[starts * envs, steps, 2]: the marks of each transition's steps, and zeros after its episode's end."""
    each, done = (
        jnp.stack([x[ahead : ahead + starts] for ahead in range(steps)], axis=2)
        for x in (marks(window), window.outcome.done)
    )
    return jnp.where((jnp.cumsum(done, axis=2) > done)[..., None], 0, each).reshape(-1, steps, 2)


def _hashed(salt: int, *parts: object) -> jax.Array:
    """uint32[time, envs], from trees of arrays [time, envs, ...]."""
    words = jnp.concatenate([x.reshape(*x.shape[:2], -1).astype(jnp.uint32) for x in jax.tree.leaves(parts)], axis=-1)
    places = mix(3 * jnp.arange(words.shape[-1], dtype=jnp.uint32) + salt + 1)
    return mix(words ^ places).sum(axis=-1)
