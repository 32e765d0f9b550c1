"""Online-ALP: learning progress read from the outcomes of training episodes."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Context, Episodes
from magellax.engine.curricula.recorded import RecordedALP, RecordedState, Records, labels_of
from magellax.engine.settings import static


class Windows(NamedTuple):
    """A ring buffer of outcomes per record: outcome n is in slot n % window."""

    outcomes: jax.Array  # bool[records, window]
    seen: jax.Array  # int32[records]


def append(windows: Windows, record: jax.Array, success: jax.Array) -> Windows:
    """Append each outcome to its record, in order. Out-of-range records are ignored."""
    records, window = windows.outcomes.shape
    record, success = jax.lax.sort((record, success), num_keys=1, is_stable=True)
    position = jnp.arange(len(record))
    before = position - jax.lax.cummax(jnp.where(record != jnp.roll(record, 1), position, 0))  # in the same record
    number = windows.seen[record] + before
    seen = windows.seen.at[record].add(1, mode="drop")
    # Outcomes that this same call would push out are skipped, so that no slot is written twice.
    row = jnp.where(seen[record] - number <= window, record, records)
    return Windows(windows.outcomes.at[row, number % window].set(success, mode="drop"), seen)


def half_means(windows: Windows) -> tuple[jax.Array, jax.Array]:
    """Return each record's mean over its older n // 2 outcomes, and over the rest. Both are 0 if n < 2."""
    window = windows.outcomes.shape[1]
    held = jnp.minimum(windows.seen, window)
    older, newer = held // 2, held - held // 2
    age = (windows.seen[:, None] - 1 - jnp.arange(window)) % window
    recent = (windows.outcomes & (age < newer[:, None])).sum(axis=1)
    earlier = windows.outcomes.sum(axis=1) - recent
    return earlier / jnp.maximum(older, 1), (held >= 2) * recent / jnp.maximum(newer, 1)


class OnlineALP(RecordedALP):
    """ALP is the absolute difference in success between the halves of a window. Competence is the newer half's."""

    window: int = static(100, low=2, high=10_000)
    """The latest outcomes kept for each goal or group."""

    def no_evidence(self, records: int) -> Windows:
        return Windows(jnp.zeros((records, self.window), bool), jnp.zeros(records, jnp.int32))

    def observe(self, state: RecordedState, context: Context, episodes: Episodes) -> RecordedState:
        competence, alp, windows = state.records
        record = episodes.index if state.groups is None else labels_of(context).of(context.goals.at(episodes.index))
        record = jnp.where(episodes.ended, record, len(alp))
        windows = append(windows, record, episodes.success)
        # Recompute only the changed records, unless recomputing all is cheaper.
        touched = record if len(record) < len(alp) else jnp.arange(len(alp))
        older, newer = half_means(jax.tree.map(lambda x: x[touched], windows))
        competence = competence.at[touched].set(newer, mode="drop")
        alp = alp.at[touched].set(jnp.abs(newer - older), mode="drop")
        return state._replace(records=Records(competence, alp, windows))


class EKOnlineALP(OnlineALP):
    """Online-ALP per category."""

    expert_knowledge: ClassVar[bool] = True
