"""How a conversation lies in tokens: an opening message, and then for each turn a reply and the message after it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models import PAD, Sampling
from magellax.models.lexicon import compact
from magellax.models.writing import Frame, Targets


class Reading(NamedTuple):
    """What training reads after the opening: one sequence for an episode or, under a window, one for each turn."""

    tokens: jax.Array  # int32[..., sequences, slots]
    place: jax.Array  # int32[..., sequences, turns in each, reply slots]: the tokens that came before each written one
    options: jax.Array | None  # int32[..., sequences, turns in each, options, action slots], if they limited decoding


@dataclass(frozen=True)
class Script:
    """A reply is any thought and then an action. Each has a fixed number of slots, as a message has.

    The token that stops a thought or an action is trained, and is not read: the cue or the template's own follows.
    """

    frame: Frame
    turns: int
    window: int | None  # the earlier turns that the model sees after the opening. None is all
    opening: int  # slots
    message: int
    thought: Sampling | None
    cue: tuple[int, ...]  # between a thought and its action
    action: Sampling
    constrained: bool
    budget: int | None = None  # the most tokens in a sequence, if whoever gives the messages sees to it

    @property
    def thinking(self) -> int:
        return self.thought.max_tokens if self.thought else 0

    @property
    def reply(self) -> int:
        return self.thinking + self.action.max_tokens

    @property
    def sequences(self) -> int:
        return self.turns if self.window else 1

    @property
    def unread(self) -> int:
        """The most tokens that the model reads at the start of a turn."""
        return min(self.window * self._block, self.length) if self.window else self._action + self.message

    @property
    def length(self) -> int:
        """The most tokens in a sequence."""
        longest = ((self.window or self.turns - 1) + 1) * self._block - self.message
        return min(longest, self.budget or longest)

    def blocks(self, replies: jax.Array, messages: jax.Array) -> jax.Array:
        """What is read of each turn, with `PAD` in between: the thought, the cue, the action and the next message."""
        thought, action = jnp.split(replies, [self.thinking], axis=-1)
        cue = jnp.where(replies[..., :1] == PAD, PAD, np.array(self.cue, np.int32))
        return jnp.concatenate([_read(thought, self.thought), cue, _read(action, self.action), messages], axis=-1)

    def reading(self, replies: jax.Array, messages: jax.Array, options: jax.Array | None) -> Reading:
        """Lay out replies[prompts, group, turns, slots] with the messages that followed them, and their options."""
        blocks, episodes = self.blocks(replies, messages), replies.shape[:2]
        written = np.r_[: self.thinking, self.thinking + len(self.cue) + np.arange(self.action.max_tokens)]
        if self.window:
            padded = jnp.pad(blocks, ((0, 0), (0, 0), (self.window, 0), (0, 0)), constant_values=PAD)
            seen = padded[:, :, np.arange(self.turns)[:, None] + np.arange(self.window + 1)]
            grid, turns = jnp.where(replies[..., :1, None] == PAD, PAD, seen), np.array([self.window])
        else:
            grid, turns = blocks[:, :, None], np.arange(self.turns)
        grid = grid.reshape(*episodes, self.sequences, -1)[..., : -self.message]
        place = (jnp.cumsum(grid != PAD, axis=-1) - (grid != PAD))[..., turns[:, None] * blocks.shape[-1] + written]
        options = None if options is None else options.reshape(*place.shape[:4], *options.shape[3:])
        return Reading(compact(grid, self.length), place, options)

    def targets(self, written: jax.Array, reading: Reading) -> list[Targets]:
        """The thoughts, if any, and then the actions, among the written tokens [prompts, sequences, slots]."""
        tokens, split = written.reshape(reading.place.shape), self.thinking
        thoughts = Targets(tokens[..., :split], reading.place[..., :split], None)
        return [thoughts] * bool(split) + [Targets(tokens[..., split:], reading.place[..., split:], reading.options)]

    @property
    def _action(self) -> int:
        return self.action.max_tokens - self.constrained  # an option always ends with a stop

    @property
    def _block(self) -> int:
        return self.thinking + len(self.cue) + self._action + self.message


def _read(tokens: jax.Array, sampling: Sampling | None) -> jax.Array:
    return jnp.where(jnp.isin(tokens, np.array(sampling.stops if sampling else (), np.int32)), PAD, tokens)
