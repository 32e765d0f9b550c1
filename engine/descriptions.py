"""Finding goals from a person's description of their text, on the device and for any environment.

A description is one goal in the environment's notation, or words that a goal's first prompt has in that order.
`&` joins several such runs of words that must all be there, and `|` joins alternatives.
"""

import functools
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.curricula.groups import listed
from magellax.engine.rollout import goal_prompts
from magellax.envs import Environment, GoalSpace

_NO_WORD, _ANY_WORD = -1, -2


def matches(env: Environment, rows: jax.Array, descriptions: Sequence[str]) -> jax.Array:
    """bool[n]: whether each of the goal rows [n, width] fits any description. A bad one is a ValueError."""
    parsed = [_parse(env, description) for description in descriptions]
    goals = [one for one in parsed if isinstance(one, np.ndarray)]
    alternatives = [runs for one in parsed if isinstance(one, list) for runs in one]
    prompts, found = goal_prompts(env, rows), jnp.zeros(len(rows), bool)
    if goals:
        named = goal_prompts(env, jnp.array(goals))
        found = jax.lax.scan(lambda found, one: (found | (prompts == one).all(axis=1), None), found, named)[0]
    if not alternatives:
        return found

    longest = max(len(run) for runs in alternatives for run in runs)
    wanted = np.full((len(alternatives), max(map(len, alternatives)), longest), _ANY_WORD, np.int32)
    for number, runs in enumerate(alternatives):
        for place, run in enumerate(runs):
            wanted[number, place, : len(run)] = run
    words = _words(env, prompts, longest)
    starts = words.shape[1] - longest

    def has(run: jax.Array) -> jax.Array:
        each = [
            (words[:, ahead : ahead + starts] == run[ahead]) | (run[ahead] == _ANY_WORD) for ahead in range(longest)
        ]
        return functools.reduce(jnp.logical_and, each).any(axis=1)

    def or_all(found: jax.Array, runs: jax.Array) -> tuple[jax.Array, None]:
        return found | jax.vmap(has)(runs).all(axis=0), None

    return jax.lax.scan(or_all, found, jnp.asarray(wanted))[0]


@functools.partial(jax.jit, static_argnames=("env", "descriptions", "barred"))
def count_matches(
    env: Environment, goals: GoalSpace, descriptions: tuple[str, ...], barred: tuple[str, ...] = ()
) -> jax.Array:
    """How many goals fit any of the descriptions, and none of the barred ones."""
    index = listed(goals)
    rows = goals.at(index)
    return (matches(env, rows, descriptions) & ~matches(env, rows, barred) & (index < goals.size)).sum()


def check_description(env: Environment, description: str) -> None:
    _parse(env, description)


def _split(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


@functools.lru_cache(maxsize=8)
def _vocabulary(texts: tuple[str, ...]) -> tuple[dict[str, int], np.ndarray]:
    """A number for each word, and each phrase's words as int32[phrases, most words]."""
    phrases = list(map(_split, texts))
    numbers = {word: number for number, word in enumerate(dict.fromkeys(word for one in phrases for word in one))}
    table = np.full((len(phrases), max(map(len, phrases))), _NO_WORD, np.int32)
    for row, words in zip(table, phrases, strict=True):
        row[: len(words)] = [numbers[word] for word in words]
    return numbers, table


def _words(env: Environment, prompts: jax.Array, spare: int) -> jax.Array:
    """int32[n, room]: each prompt's words with no gaps, then at least `spare` of _NO_WORD."""
    table = _vocabulary(env.phrases)[1]
    room = int(env.longest_text((table != _NO_WORD).sum(axis=1))[0]) + spare
    spread = jnp.asarray(table)[prompts].reshape(len(prompts), -1)
    place = jnp.where(spread != _NO_WORD, jnp.cumsum(spread != _NO_WORD, axis=1) - 1, room)
    words = jnp.full((len(prompts), room), _NO_WORD)
    return words.at[jnp.arange(len(prompts))[:, None], place].set(spread, mode="drop")


def _parse(env: Environment, description: str) -> np.ndarray | list[list[list[int]]]:
    """A goal's row, or alternatives of runs of word numbers."""
    try:
        return env.parse_goal(description)
    except ValueError as error:
        if ":" in description and "," in description:  # surely meant as a goal, and as words it would match none
            raise ValueError(f"the description {description!r} is not a goal: {error}") from None
    numbers = _vocabulary(env.phrases)[0]
    alternatives = [[_split(run) for run in alternative.split("&")] for alternative in description.split("|")]
    for run in (run for runs in alternatives for run in runs):
        if not run:
            raise ValueError(f'the description {description!r} has a part with no words; write it as "Grow & wolf"')
        if unknown := [word for word in run if word not in numbers]:
            raise ValueError(f"the description {description!r} has the word {unknown[0]!r}, which no goal's text has")
    return [[[numbers[word] for word in run] for run in runs] for runs in alternatives]
