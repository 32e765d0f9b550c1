"""What a run keeps of its experience for its records: a count of its tokens, and a sample of what it wrote."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.buffers import wide_add
from magellax.engine.completions import Groups
from magellax.models import PAD, Lexicon

KINDS, EACH = ("best", "worst", "random"), 8  # of sampled episodes


class Tokens(NamedTuple):
    """Each is uint32[2], the low and the high word of a count."""

    updates: jax.Array  # that were counted, which are fewer than the run's if a checkpoint had no count
    prompts: jax.Array
    following: jax.Array  # the candidates that were scored, or all that came after a written episode's prompt

    @classmethod
    def none(cls) -> "Tokens":
        return cls(*jnp.zeros((3, 2), jnp.uint32))

    def counted(self, lexicon: Lexicon, rollout: Any) -> "Tokens":
        """Add one update's."""
        return Tokens(*map(wide_add, self, (jnp.int32(1), *_in_rollout(lexicon, rollout))))

    def per_update(self) -> tuple[float, float]:
        """The mean of `prompts` and of `following`, on the host."""
        updates, prompts, following = (low + (high << 32) for low, high in np.asarray(self).tolist())
        return prompts / max(updates, 1), following / max(updates, 1)


def _in_rollout(lexicon: Lexicon, rollout: Any) -> tuple[jax.Array, jax.Array]:
    if isinstance(rollout, Groups) and rollout.turns:
        return (rollout.turns.opening != PAD).sum(), (rollout.turns.reading.tokens != PAD).sum()
    prompt, candidates = rollout.text
    special = (prompt != 0).any(axis=-1).sum() * lexicon.lengths[-2:].sum()  # a blank row is padding
    following = (rollout.action != PAD) if isinstance(rollout, Groups) else lexicon.lengths[candidates]
    return lexicon.lengths[prompt].sum() + special, following.sum()


class Sample(NamedTuple):
    """Written episodes of each of `KINDS`. Every array starts with [kinds, EACH], and all zeros is an empty sample."""

    episodes: Any  # from `Experience.episodes_to_read`
    reward: jax.Array
    lot: jax.Array  # float32 in (0, 1], which breaks ties; 0 in an empty place

    @classmethod
    def empty(cls, episodes: Any) -> "Sample":
        zeros = jnp.zeros((len(KINDS), EACH))
        return cls(jax.tree.map(lambda x: jnp.zeros((*zeros.shape, *x.shape[1:]), x.dtype), episodes), zeros, zeros)

    def offered(self, episodes: Any, reward: jax.Array, key: jax.Array) -> "Sample":
        """Keep whichever of these episodes outrank the sample's. One whose reward is NaN is left out."""

        def kept(old: Sample, sign: jax.Array, lot: jax.Array) -> Sample:
            new = Sample(episodes, jnp.nan_to_num(reward), ~jnp.isnan(reward) * lot)
            both = jax.tree.map(lambda *parts: jnp.concatenate(parts), old, new)
            order = jnp.lexsort((-both.lot, jnp.where(both.lot > 0, sign * both.reward, jnp.inf)))
            return jax.tree.map(lambda x: x[order[:EACH]], both)

        return jax.vmap(kept)(self, jnp.array([-1, 1, 0]), 1 - jax.random.uniform(key, (len(KINDS), len(reward))))
