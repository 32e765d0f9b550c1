"""Eval-ALP: learning progress measured in extra evaluation episodes."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.buffers import wide_add
from magellax.engine.curricula.base import Context, Episodes
from magellax.engine.curricula.recorded import RecordedALP, RecordedState, Records
from magellax.engine.settings import static
from magellax.models.device import bounded_loop

BLOCK = 4096  # goals per block, so that a list's unused capacity is mostly skipped


class Counters(NamedTuple):
    since: jax.Array  # training episodes since the last evaluation was due
    measured: jax.Array  # uint32[2]: the number of records evaluated, as low and high words


class EvalALP(RecordedALP):
    """A goal's competence is its success in the latest evaluation, and its ALP the change since the one before.

    The first evaluation follows the first step. A record has no ALP until its second.
    """

    evaluate_every: int = static(1000, high=2**30)
    """Training episodes between evaluations."""
    evaluation_size: int = static(2)
    """Episodes per goal in one evaluation. The paper estimates the cost with 2,048, but does not run it."""

    def no_evidence(self, records: int) -> jax.Array:
        return jnp.zeros(records, bool)  # whether each record has been evaluated

    def init(self, context: Context, key: jax.Array) -> RecordedState:
        counters = Counters(jnp.int32(self.evaluate_every), jnp.zeros(2, jnp.uint32))
        return super().init(context, key)._replace(counters=counters)

    def observe(self, state: RecordedState, context: Context, episodes: Episodes) -> RecordedState:
        return state._replace(counters=state.counters._replace(since=state.counters.since + episodes.ended.sum()))

    def refresh(self, state: RecordedState, context: Context, key: jax.Array) -> RecordedState:
        since, total = state.counters

        def evaluated() -> tuple[Records, Counters]:
            success, measured = self.measure(state, context, key)
            alp = jnp.where(measured & state.records.evidence, jnp.abs(success - state.records.competence), 0)
            counters = Counters(since % self.evaluate_every, wide_add(total, measured.sum()))
            return Records(success, alp, measured), counters

        due = since >= self.evaluate_every
        records, counters = jax.lax.cond(due, evaluated, lambda: (state.records, state.counters))
        return RecordedState(records, state.groups, counters)

    def measure(self, state: RecordedState, context: Context, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each record's success rate, and whether it was evaluated."""
        goals = context.goals
        block = min(BLOCK, goals.capacity)

        def play_block(number: jax.Array, successes: jax.Array) -> jax.Array:
            index = number * block + jnp.arange(block)
            rows, block_key = goals.at(index % goals.size), jax.random.fold_in(key, number)

            def once(repeat: jax.Array, wins: jax.Array) -> jax.Array:
                return wins + context.play(rows, jax.random.fold_in(block_key, repeat))

            wins = jax.lax.fori_loop(0, self.evaluation_size, once, jnp.zeros(block, jnp.int32))
            return successes.at[index].set(wins, mode="drop")

        with bounded_loop(-(-goals.capacity // block)):
            successes = jax.lax.fori_loop(0, -(-goals.size // block), play_block, jnp.zeros(goals.capacity, jnp.int32))
        real = jnp.arange(goals.capacity) < goals.size
        return real * successes / self.evaluation_size, real

    def evaluation_episodes(self, state: RecordedState) -> int:
        # A Python int: with the paper's settings, this exceeds 2**31 within 50,000 training episodes.
        low, high = map(int, jax.device_get(state.counters.measured))
        return (low + (high << 32)) * self.evaluation_size

    def evaluation_rate(self, goals: int, categories: int) -> float:
        return (categories if self.expert_knowledge else goals) * self.evaluation_size / self.evaluate_every


class EKEvalALP(EvalALP):
    """Eval-ALP per category. Impossible goals are not evaluated."""

    expert_knowledge: ClassVar[bool] = True

    evaluation_size: int = static(2048, high=2**20)
    """Episodes per category in one evaluation, on random goals."""

    def measure(self, state: RecordedState, context: Context, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        groups = state.groups
        assert groups is not None
        wanted = groups.feasible(context)

        def success(group: jax.Array) -> jax.Array:
            member_key, play_key = jax.random.split(jax.random.fold_in(key, group))
            members = groups.draw_members(jnp.full(self.evaluation_size, group), member_key)
            return context.play(context.goals.at(members), play_key).mean()

        def if_wanted(group: jax.Array) -> jax.Array:
            return jax.lax.cond(wanted[group], success, lambda _: jnp.zeros(()), group)

        return jax.lax.map(if_wanted, jnp.arange(len(wanted))), wanted
