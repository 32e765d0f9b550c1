"""Rollouts of whole worlds. A *cycle* is an optional round of thoughts, then `think_every` steps."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.batching import Batching
from magellax.engine.buffers import flattened
from magellax.engine.collectors.base import Actor
from magellax.engine.collectors.town.crowd import Crowd, Minds
from magellax.engine.collectors.town.model import Decision
from magellax.engine.collectors.town.settings import MindSettings
from magellax.envs import Outcome, Text
from magellax.envs.town import Town
from magellax.envs.town.rules import TownState
from magellax.models import Lexicon

_CPU_PASS = 16  # lives in one pass. At any step few of them decide, and a CPU pays for each row of padding
_WORLD, _ACTION, _THOUGHT = range(3)  # PRNG streams, separate so that the mind's settings do not alter the world's


class Steps(NamedTuple):
    """Each action and the state before it, as [worlds, steps, people or zombies]."""

    people: jax.Array
    alive: jax.Array
    heard: jax.Array
    action: jax.Array
    zombies: jax.Array


class Cycles(NamedTuple):
    """Thoughts, as [worlds, cycles, people, ...]. A missing text or score is 0."""

    insight: jax.Array
    score: jax.Array
    question: jax.Array
    answer: jax.Array
    changed: jax.Array  # bool: the answer replaced another strategy
    calls: jax.Array  # model calls, for actions and thoughts


class Story(NamedTuple):
    steps: Steps
    cycles: Cycles
    end: TownState  # [worlds]
    success: jax.Array  # bool[worlds, people]


class Lived(NamedTuple):
    """The trajectory and the training data. Under `jit`, unused fields are not computed."""

    story: Story
    decisions: Decision  # [worlds, decisions, people]: in each cycle its thoughts, then its actions
    outcome: Outcome  # likewise
    is_thought: jax.Array  # likewise
    scored: jax.Array  # [worlds, cycles, people, slots]: the prompts of the self-scores, or else of the first actions


def world_keys(key: jax.Array, numbers: jax.Array) -> jax.Array:
    """Return one key per world number, as raw key data."""
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, numbers))


def max_choices(town: Town) -> int:
    words = town.words
    thoughts = words.scores, words.questions, words.answers, words.insights
    return max(len(words.actions), *(len(one.sentences) for one in thoughts))


def candidate_slots(town: Town, settings: MindSettings) -> int:
    return town.words.actions.shape[1] + (settings.introspection and settings.weighing)


def live(actor: Actor, settings: MindSettings, keys: jax.Array) -> Lived:
    """Play one world per key. Worlds are sharded over devices, which communicate only at the end."""

    def own_share(batching: Batching, keys: jax.Array) -> Lived:
        if settings.skips_steps and not batching.device.is_accelerator:
            batching = replace(batching, micro_batch=min(batching.micro_batch, max(_CPU_PASS, len(keys) // 2)))
        own = actor._replace(agent=actor.agent.replace(batching=batching))
        return _live(Crowd.of(own, settings), jax.random.wrap_key_data(keys))

    return actor.agent.batching.share(own_share, keys, min_size=1)


def _live(crowd: Crowd, keys: jax.Array) -> Lived:
    town, settings, choices = crowd.town, crowd.settings, max_choices(crowd.town)
    shape = len(keys), town.people

    def step_keys(stream: int, step: jax.Array | int) -> jax.Array:
        return jax.vmap(lambda key: jax.random.fold_in(jax.random.fold_in(key, stream), step))(keys)

    def gumbel(stream: int, step: jax.Array, *draws: int) -> jax.Array:
        """[lives, *draws, choices]"""
        each = town.people, *draws, choices
        return flattened(jax.vmap(lambda key: jax.random.gumbel(key, each))(step_keys(stream, step)))

    def widened(decision: Decision) -> Decision:
        prompt, candidates = decision.text
        spare = [(0, 0), (0, choices - candidates.shape[1]), (0, candidate_slots(town, settings) - candidates.shape[2])]
        text = Text(prompt, jnp.pad(candidates, spare))
        return decision._replace(text=jax.tree.map(lambda ids: ids.astype(id_type(crowd.actor.agent.lexicon)), text))

    def step(carry: tuple[Minds, TownState], drawn: tuple[jax.Array, jax.Array]) -> tuple[tuple[Minds, TownState], Any]:
        (minds, worlds), (noise, step_key) = carry, drawn
        minds, decision = crowd.act(minds, worlds, noise)
        action, news = minds.habit.action.reshape(shape), minds.news.reshape(shape)
        after, outcome = jax.vmap(town.advance)(worlds, action, news, step_key)
        seen = Steps(worlds.people, worlds.alive, worlds.heard, action, worlds.zombies)
        outcome = flattened(outcome)
        if settings.informing and settings.memory:
            bonus = settings.informing * crowd.informed(minds, worlds, after)
            outcome = outcome._replace(reward=outcome.reward + bonus)
        return (crowd.notice(minds, after), after), (seen, widened(decision), outcome)

    def cycle(carry: tuple[Minds, TownState], drawn: tuple[jax.Array, Any]) -> tuple[tuple[Minds, TownState], Any]:
        (minds, worlds), (noise, for_steps) = carry, drawn
        blank, none = jnp.zeros_like(minds.strategy), jnp.zeros_like(minds.news)
        log, thoughts, scored = Cycles(blank, none, blank, blank, none > 0, none), [], None
        if settings.reflection:
            minds, insight = crowd.reflect(minds, worlds, noise[0])
            log, thoughts = log._replace(insight=insight.text), [insight]
        if settings.introspection:
            minds, (scored, score, question, answer, changed) = crowd.introspect(minds, worlds, noise[1:])
            log = log._replace(score=score, question=question.text, answer=answer.text, changed=changed)
            thoughts += [question, answer]
        carry, (seen, acted, outcome) = jax.lax.scan(step, (minds, worlds), for_steps)

        thinking = (log.score > 0) + sum(one.text.any(axis=-1).astype(jnp.int32) for one in thoughts)
        acting = acted.text.offered.any(axis=-1).sum(axis=0)
        log = log._replace(calls=acting + thinking * (settings.thoughts != "random"))
        thought = [jax.tree.map(lambda x: x[None], widened(one.decision)) for one in thoughts]
        decisions = jax.tree.map(lambda *parts: jnp.concatenate(parts), *thought, acted)
        outcome = jax.tree.map(lambda x: jnp.pad(x, [(len(thoughts), 0), (0, 0)]), outcome)
        scored = acted.text.prompt[0] if scored is None else scored.astype(acted.text.prompt.dtype)
        is_thought = jnp.zeros_like(outcome.success).at[: len(thoughts)].set(True)
        return carry, (seen, log, (decisions, outcome, is_thought), scored)

    def by_world(x: jax.Array) -> jax.Array:
        """[time, lives, ...] as [worlds, time, people, ...]."""
        return x.reshape(len(x), *shape, *x.shape[2:]).swapaxes(0, 1)

    def draw(steps: jax.Array) -> tuple[jax.Array, Any]:
        """The randomness of a cycle's thoughts, and of its steps."""
        for_steps = jax.vmap(lambda now: (gumbel(_ACTION, now), step_keys(_WORLD, now + 1)))(steps)
        return gumbel(_THOUGHT, steps[0], 4).swapaxes(0, 1), for_steps

    # Drawn before the loop, as on a CPU each small draw is a loop of its own.
    drawn = jax.vmap(draw)(jnp.arange(town.steps).reshape(-1, settings.think_every))
    worlds = jax.vmap(town.begin)(step_keys(_WORLD, 0))
    (_, end), (seen, log, rows, scored) = jax.lax.scan(cycle, (crowd.newborn(worlds), worlds), drawn)
    decisions, outcome, is_thought = jax.tree.map(by_world, flattened(rows))
    steps = jax.tree.map(lambda x: x.swapaxes(0, 1), flattened(seen))
    story = Story(steps, jax.tree.map(by_world, log), end, outcome.success.any(axis=1))
    return Lived(story, decisions, outcome, is_thought, by_world(scored))


def id_type(lexicon: Lexicon) -> np.dtype:
    """Return the smallest dtype that holds any phrase or token id."""
    return np.min_scalar_type(len(lexicon.lengths))
