"""The default curriculum: it sorts goals into kinds without labels, and sets apart those that seem within reach."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import (
    Context,
    Curriculum,
    Distribution,
    Draws,
    Episodes,
    normalized,
    with_uniform_rest,
)
from magellax.engine.settings import static, traced
from magellax.envs import GoalSpace
from magellax.envs.draws import mix
from magellax.models import PAD
from magellax.models.device import bounded_loop

AXES = {"length": 32, "rarity": 4, "competence": 6, "value": 8}
"""What tells kinds apart, with the number of bins of each. The first two need only the text."""
LEADS = "progress", "news"
"""The signs that one goal is within reach. The goals of a kind that show either are a kind of their own."""
KINDS = 2 * math.prod(AXES.values())
TEXT_KINDS = AXES["length"] * AXES["rarity"]
CELLS_PER_TEXT = AXES["competence"] * AXES["value"]
LENGTH_BIN, RARITY_BIN = 0.1, 1.5  # widths, in logarithms
CHANCES = 1e-3, 0.97  # the range that the bins of competence and value divide evenly, in log-odds
ENOUGH_VALUE = 0.05  # a higher value would only favour short episodes
BUCKETS = 16_384  # of hashed tokens
SCANS = 64  # a refresh reads the text of this many times the goals that it scores
EARLY_REFRESHES = 1, 4, 8, 16  # updates, so that a rare kind is found at once
SMALL_KIND = 2  # a kind of this many goals gets half the share of a large one
CAUGHT_UP = 0.5  # the competence from which a win is no longer ahead of the head
FAMILIAR = 50  # the sightings after which a word is no longer news
KEPT = 0.25  # the most of a pool that stays for the next
PRIOR = 0.3  # episodes of each outcome, which make an untried kind look worth trying
NO_KIND = KINDS  # of a uniform draw

Candidates = Callable[[jax.Array, int], jax.Array]  # (key, count) to a sample of goals, int32[count]


class ProgressState(NamedTuple):
    index: jax.Array  # type: ignore[assignment]  # int32[pool]: each goal has one slot that it can be in
    filled: jax.Array  # bool[pool]
    cell: jax.Array  # int32[pool]: the goal's bins on `AXES`, as one number
    competence: jax.Array  # float32[pool]
    value: jax.Array  # float32[pool]
    ahead: jax.Array  # bool[pool]: the goal has been won, and the head still expects it to fail
    rarest: jax.Array  # int32[pool]: the goal's least frequent token
    recent: jax.Array  # float32[KINDS, 3]: decayed sums of episodes, successes and predicted successes
    frequency: jax.Array  # float32[BUCKETS]: how often each token occurs in a goal
    practice: jax.Array  # float32[BUCKETS]: how often each token has occurred in the goal of an episode
    sightings: jax.Array  # float32[BUCKETS]: how often each token has been in a step's news


class Progress(Curriculum):
    """Gives a rare kind of goal as much as a common one. Goals that seem within reach form kinds of their own."""

    pool_size: int = static(2048, high=32_768)
    """Goals that the model scores at each refresh."""
    kinds_by: tuple[str, ...] = static(tuple(AXES))
    """What sorts goals into kinds: the prompt's length, the rarity of its words, the competence, the critic's value."""
    leads_by: tuple[str, ...] = static(LEADS)
    """What sets a goal apart from its kind: a win that the head did not expect, a word that play has just turned up."""
    half_life: float = traced(10.0, low=1e-3)
    """The updates after which an outcome counts half."""
    hope: float = traced(0.01, low=1e-6, high=1)
    """This is added to a kind's success, so that one that always fails keeps some draws."""
    review: float = traced(0.1, low=1e-6)
    """This is added to a kind's (1 - success) ** 1.5, so that a mastered one keeps some draws."""
    promise: float = traced(0.6, high=4)
    """Unless a goal is a lead, its weight is multiplied by the critic's value to this power, to starve the hopeless."""

    def check(self, goals: GoalSpace) -> None:
        for setting, known in (("kinds_by", AXES), ("leads_by", LEADS)):
            for name in set(getattr(self, setting)).difference(known):
                raise ValueError(
                    f"curriculum.{setting} has {name!r}; choose among {', '.join(known)}, parted by spaces"
                )

    def init(self, context: Context, key: jax.Array) -> ProgressState:
        slots, zeros, no = (jnp.zeros(self.pool_size, dtype) for dtype in (jnp.int32, float, bool))
        words = jnp.zeros(BUCKETS)
        return ProgressState(slots, no, slots, zeros, zeros, no, slots, jnp.zeros((KINDS, 3)), words, words, words)

    def leads(self, state: ProgressState) -> jax.Array:
        """bool[pool]: the goals that show a sign of being within reach."""
        sightings = state.sightings.at[state.rarest].get(mode="fill", fill_value=0)
        news = (sightings > 0) & (sightings < FAMILIAR)
        return ("progress" in self.leads_by) & state.ahead | ("news" in self.leads_by) & news

    def kinds(self, state: ProgressState) -> jax.Array:
        """int32[pool]"""
        return jnp.where(state.filled, 2 * state.cell + self.leads(state), NO_KIND)

    def scores(self, recent: jax.Array) -> jax.Array:
        """float32[...]: what a kind is worth, from its `recent` sums [..., 3]."""
        success = (recent[..., 1] + PRIOR) / (recent[..., 0] + 2 * PRIOR)
        return jnp.sqrt(success + self.hope) * (jnp.maximum(1 - success, 0) ** 1.5 + self.review)

    def distribution(self, state: ProgressState, context: Context) -> Distribution:
        kind, text_kind = self.kinds(state), state.cell // CELLS_PER_TEXT
        even = state.filled / (jnp.zeros(KINDS).at[kind].add(1, mode="drop")[kind] + SMALL_KIND)
        even /= jnp.zeros(TEXT_KINDS).at[text_kind].add(even)[text_kind] + 1  # kinds of like text split one share
        value = jnp.where(self.leads(state), ENOUGH_VALUE, jnp.clip(state.value, 0, ENOUGH_VALUE))
        weight = even * (value + CHANCES[0]) ** self.promise * self.scores(state.recent[kind])
        return with_uniform_rest(state.index, normalized(weight), state.competence)

    def draw(self, state: ProgressState, context: Context, key: jax.Array, count: int) -> Draws:
        slot_key, uniform_key = jax.random.split(key)
        slot = weighted_draw(slot_key, self.distribution(state, context).probability, count)
        anywhere = jax.random.randint(uniform_key, (count,), 0, context.goals.size)
        index = jnp.where(state.filled.any(), state.index[slot], anywhere)
        return Draws(index, state.competence[slot], self.kinds(state)[slot])

    def observe(self, state: ProgressState, context: Context, episodes: Episodes) -> ProgressState:
        ended, kind, slot = episodes.ended[:, None], episodes.source, self._slot(episodes.index)
        pooled = state.filled[slot] & (state.index[slot] == episodes.index)
        if kind is None:  # another drew the goals, so only those in the pool have a kind
            kind = jnp.where(pooled, self.kinds(state)[slot], NO_KIND)
        outcomes = ended * jnp.stack([jnp.ones(len(ended)), episodes.success, episodes.expected], axis=1)
        won = state.ahead.at[slot].max(pooled & episodes.ended & episodes.success)
        practised = _words(context, context.goals.at(episodes.index))
        if episodes.news is not None:
            state = state._replace(sightings=state.sightings.at[_buckets(episodes.news)].add(1, mode="drop"))
        return state._replace(
            ahead=won & (state.competence < CAUGHT_UP),
            recent=(state.recent * 0.5 ** (1 / self.half_life)).at[kind].add(outcomes, mode="drop"),
            practice=state.practice.at[practised].add(1.0 * ended, mode="drop"),
        )

    def refresh(
        self, state: ProgressState, context: Context, key: jax.Array, candidates: Candidates | None = None
    ) -> ProgressState:
        """The pool is filled from `candidates`, by default all goals."""
        candidates = candidates or (lambda key, count: jax.random.randint(key, (count,), 0, context.goals.size))
        due = context.refresh_due | jnp.isin(context.updates, jnp.array(EARLY_REFRESHES))
        return jax.lax.cond(due, lambda: self._rescored(state, context, key, candidates), lambda: state)

    def uncertainty(self, state: ProgressState, context: Context, rows: jax.Array) -> jax.Array:
        """The head knows nothing of unpractised words, and cannot be sure while it still moves or misses."""
        # Words count by their information, so that a long template does not hide a new one.
        words, information = _words(context, rows), 1e-3 - jnp.log(jnp.clip(state.frequency, 1e-5, 1))
        unpractised = _mean_over_words(information / (1 + state.practice), words)
        novelty = unpractised / jnp.maximum(_mean_over_words(information, words), 1e-9)
        competence = context.predict(rows, False)
        drift = competence - context.predict(rows, True)
        return jnp.minimum(jnp.sqrt(novelty + drift**2 + self.misses(state.recent, competence) ** 2), 0.5)

    def misses(self, recent: jax.Array, competence: jax.Array) -> jax.Array:
        """float32[goals]: how far the kinds that were given about this competence have lately been from it."""
        episodes, successes, predicted = jnp.unstack(recent.reshape(TEXT_KINDS, AXES["competence"], -1, 3), axis=-1)
        miss = abs(successes - predicted).sum(axis=(0, 2)) / (episodes.sum(axis=(0, 2)) + 2 * PRIOR)
        return miss[("competence" in self.kinds_by) * _chance_bin(competence, AXES["competence"])]

    def goals_changed(self, state: ProgressState, context: Context, kept: jax.Array, key: jax.Array) -> ProgressState:
        fresh = self.init(context, key)._replace(practice=state.practice, sightings=state.sightings)
        return jax.tree.map(partial(jnp.where, kept > 0), state, fresh)

    def goals_scored(self, goals: GoalSpace) -> int:
        return 2 * self.pool_size

    def _slot(self, index: jax.Array) -> jax.Array:
        """Each pool's worth of goals is rotated by a hash, or a column of a grid could share a few slots."""
        lap, place = jnp.divmod(index.astype(jnp.uint32), self.pool_size)
        return ((place + mix(lap) % self.pool_size) % self.pool_size).astype(jnp.int32)

    def _rescored(self, state: ProgressState, context: Context, key: jax.Array, sample: Candidates) -> ProgressState:
        scan_key, keep_key = jax.random.split(key)
        index_key, race_key = jax.random.split(scan_key)
        index = sample(index_key, SCANS * self.pool_size).reshape(SCANS, -1)
        index, text_kind, found, frequency = self._search(index, state.frequency, context, race_key)
        stays = self.distribution(state, context).probability * KEPT * self.pool_size
        stays = jax.random.uniform(keep_key, stays.shape) < jnp.where(found, stays, state.filled)
        index, cell = jnp.where(stays, state.index, index), jnp.where(stays, state.cell // CELLS_PER_TEXT, text_kind)

        rows = context.goals.at(index)
        competence, words = context.predict(rows, False), _words(context, rows)
        value = context.value(rows) if context.value else jnp.ones_like(competence)
        for name, chance in (("competence", competence), ("value", value)):
            cell = cell * AXES[name] + (name in self.kinds_by) * _chance_bin(chance, AXES[name])
        place = frequency.at[words].get(mode="fill", fill_value=jnp.inf).argmin(axis=1)
        return state._replace(
            index=index,
            filled=found | stays,
            cell=cell,
            competence=competence,
            value=value,
            ahead=state.ahead & (index == state.index) & (competence < CAUGHT_UP),
            rarest=words[jnp.arange(self.pool_size), place],
            frequency=frequency,
        )

    def _search(
        self, index: jax.Array, frequency: jax.Array, context: Context, key: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Read many goals' text, which costs far less than scoring it, and pick one for each slot, rare kinds first.

        Returns each slot's goal, its text's kind and whether it has one, and then the new frequency of each token.
        """
        surprise = 1 / (frequency + 1 / index.size)

        def read(counts: jax.Array, index: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            words = _words(context, context.goals.at(index))
            measures = jnp.maximum((words < BUCKETS).sum(axis=1), 1), _mean_over_words(surprise, words)
            return counts.at[words].add(1, mode="drop"), measures

        with bounded_loop(SCANS):
            counts, measures = jax.lax.scan(read, jnp.zeros(BUCKETS, jnp.int32), index)
        index, length, rarity = index.ravel(), jnp.log(measures[0].ravel()), jnp.log(measures[1].ravel() + 1e-9)
        length = jnp.round(length / LENGTH_BIN).astype(jnp.int32) % AXES["length"]
        rarity = jnp.clip(jnp.round((rarity - rarity.mean()) / RARITY_BIN), 0, AXES["rarity"] - 1).astype(jnp.int32)
        kind = ("length" in self.kinds_by) * length * AXES["rarity"] + ("rarity" in self.kinds_by) * rarity

        # An exponential race: a goal wins its slot in inverse proportion to the size of its kind.
        time = jax.random.exponential(key, index.shape) * jnp.bincount(kind, length=TEXT_KINDS)[kind]
        slot = self._slot(index)
        first = time == jnp.full(self.pool_size, jnp.inf).at[slot].min(time)[slot]
        winner = jnp.full(self.pool_size, -1).at[slot].max(jnp.where(first, jnp.arange(len(index)), -1))
        return index[winner], kind[winner], winner >= 0, counts / len(index)


def familiarity(known: jax.Array, context: Context, rows: jax.Array) -> jax.Array:
    """float32[goals]: the share of each goal's tokens that are among `known`, which is bool[BUCKETS]."""
    return _mean_over_words(known, _words(context, rows))


def _words(context: Context, rows: jax.Array) -> jax.Array:
    """int32[goals, length]: the bucket of each token of the goals' prompts, filled with BUCKETS."""
    return _buckets(context.tokens(rows) if context.tokens else jnp.zeros((len(rows), 1), jnp.int32))


def _buckets(tokens: jax.Array) -> jax.Array:
    return jnp.where(tokens == PAD, BUCKETS, tokens % BUCKETS)


def _mean_over_words(table: jax.Array, words: jax.Array) -> jax.Array:
    total = table.at[words].get(mode="fill", fill_value=0).sum(axis=1)
    return total / jnp.maximum((words < BUCKETS).sum(axis=1), 1)


def _chance_bin(chance: jax.Array, bins: int) -> jax.Array:
    low, high = (math.log(bound / (1 - bound)) for bound in CHANCES)
    place = (jax.scipy.special.logit(jnp.clip(chance, *CHANCES)) - low) / (high - low)
    return jnp.round(jnp.nan_to_num(place) * (bins - 1)).astype(jnp.int32)
