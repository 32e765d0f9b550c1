"""When System 1 need not ask the model: an action goes on out of habit, or the strategy leaves only one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.envs.town import Town
from magellax.envs.town.rules import TALK, View


class Habit(NamedTuple):
    """Every field has a leading [lives] axis."""

    action: jax.Array  # the latest
    steps_left: jax.Array  # for which it may go on
    situation: jax.Array  # int32[lives, 6]: what was last seen, and last heard
    company: jax.Array  # the number of people within earshot
    shared: jax.Array  # the phrase last said or heard among them

    @classmethod
    def none(cls) -> "Habit":
        zero = jnp.int32(0)
        return cls(zero, zero, jnp.zeros(6, jnp.int32), zero, zero)

    def noticing(self, town: Town, view: View, now: jax.Array, close: int) -> "Habit":
        """Anything new ends the habit. Silence after speech is not new."""
        heard = jnp.where(view.heard != 0, view.heard, self.situation[:, -1])
        situation, joined = jnp.column_stack([town.situation(view, now, close), heard]), view.company > self.company
        same = (situation == self.situation).all(axis=-1) & ~joined
        shared = jnp.where(view.heard != 0, view.heard, self.shared * ~joined)
        return Habit(self.action, self.steps_left * same, situation, view.company, shared)

    def after(self, action: jax.Array, chosen: jax.Array, speech: jax.Array, length: int) -> "Habit":
        """An action that is `chosen` afresh lasts `length` steps, but something is said only once."""
        left, talks = jnp.where(chosen, length, self.steps_left) - 1, action == TALK
        shared = jnp.where(talks, speech, self.shared)
        return self._replace(action=action, steps_left=jnp.maximum(left, 0) * ~talks, shared=shared)


def open_actions(town: Town, strategy: jax.Array, view: View, unsaid: jax.Array, close: int) -> jax.Array:
    """bool[lives, actions]: what each strategy [lives] leaves to System 1. With none, or in free text, that is all.

    It may flee from a close zombie, tell others what is `unsaid`, or walk toward the place that the strategy names.
    Left free to stand still, it learns to wait in the street before it can tell which place is safe, and stays so.
    """
    sentences = town.words.answers.sentences
    named = strategy[:, None] == sentences[: len(town.layout.places)]
    stay, flee, talk = jnp.zeros_like(unsaid), view.zombie_distance <= close, unsaid & (view.company > 0)
    go = named | ~named.any(axis=1, keepdims=True)
    return jnp.column_stack([stay, flee, talk, go]) | ~jnp.isin(strategy, sentences)[:, None]
