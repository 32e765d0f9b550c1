"""Matching of goals against a user's description of their text, on the device and for any environment.

A description is one goal in the environment's notation, or a sequence of consecutive words in a goal's first prompt.
`&` joins sequences that must all occur, and `|` joins alternatives.
"""

import functools
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.curricula.pool import listed
from magellax.engine.text import goal_prompts
from magellax.envs import Environment, GoalSpace

_NO_WORD, _ANY_WORD = -1, -2


def matches(env: Environment, rows: jax.Array, descriptions: Sequence[str]) -> jax.Array:
    """Return bool[n]: whether each goal row [n, width] matches any description. A bad description raises ValueError."""
    parsed = [parse_description(env, description) for description in descriptions]
    goals = [item for item in parsed if isinstance(item, np.ndarray)]
    alternatives = [runs for item in parsed if isinstance(item, list) for runs in item]
    prompts, mask = goal_prompts(env, rows), jnp.zeros(len(rows), bool)
    if goals:
        named = goal_prompts(env, jnp.array(goals))
        mask = jax.lax.scan(lambda mask, item: (mask | (prompts == item).all(axis=1), None), mask, named)[0]
    if not alternatives:
        return mask

    max_words = max(len(run) for runs in alternatives for run in runs)
    patterns = np.full((len(alternatives), max(map(len, alternatives)), max_words), _ANY_WORD, np.int32)
    for number, runs in enumerate(alternatives):
        for place, run in enumerate(runs):
            patterns[number, place, : len(run)] = run
    words = _words(env, prompts, max_words)
    starts = words.shape[1] - max_words

    def has(run: jax.Array) -> jax.Array:
        hits = [(words[:, i : i + starts] == run[i]) | (run[i] == _ANY_WORD) for i in range(max_words)]
        return functools.reduce(jnp.logical_and, hits).any(axis=1)

    def or_all(mask: jax.Array, runs: jax.Array) -> tuple[jax.Array, None]:
        return mask | jax.vmap(has)(runs).all(axis=0), None

    return jax.lax.scan(or_all, mask, jnp.asarray(patterns))[0]


@functools.partial(jax.jit, static_argnames=("env", "descriptions", "barred"))
def count_matches(
    env: Environment, goals: GoalSpace, descriptions: tuple[str, ...], barred: tuple[str, ...] = ()
) -> jax.Array:
    """Count the goals that match any of `descriptions` and none of `barred`."""
    index = listed(goals)
    rows = goals.at(index)
    return (matches(env, rows, descriptions) & ~matches(env, rows, barred) & (index < goals.size)).sum()


def _split(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


@functools.lru_cache(maxsize=8)
def _vocabulary(texts: tuple[str, ...]) -> tuple[dict[str, int], np.ndarray]:
    """Return each word's id, and each phrase's word ids as int32[phrases, max words]."""
    phrases = list(map(_split, texts))
    ids = {word: number for number, word in enumerate(dict.fromkeys(word for phrase in phrases for word in phrase))}
    table = np.full((len(phrases), max(map(len, phrases))), _NO_WORD, np.int32)
    for row, words in zip(table, phrases, strict=True):
        row[: len(words)] = [ids[word] for word in words]
    return ids, table


def _words(env: Environment, prompts: jax.Array, padding: int) -> jax.Array:
    """Return int32[n, width]: each prompt's word ids with no gaps, then at least `padding` of _NO_WORD."""
    table = _vocabulary(env.phrases)[1]
    width = int(env.longest_text((table != _NO_WORD).sum(axis=1))[0]) + padding
    gapped = jnp.asarray(table)[prompts].reshape(len(prompts), -1)
    place = jnp.where(gapped != _NO_WORD, jnp.cumsum(gapped != _NO_WORD, axis=1) - 1, width)
    words = jnp.full((len(prompts), width), _NO_WORD)
    return words.at[jnp.arange(len(prompts))[:, None], place].set(gapped, mode="drop")


def parse_description(env: Environment, description: str) -> np.ndarray | list[list[list[int]]]:
    """Parse a description into a goal's row, or into alternatives, each a list of word-id sequences."""
    try:
        return env.parse_goal(description)
    except ValueError as error:
        if ":" in description and "," in description:  # meant as a goal: as words it would match nothing
            raise ValueError(f"the description {description!r} is not a goal: {error}") from None
    ids = _vocabulary(env.phrases)[0]
    alternatives = [[_split(run) for run in alternative.split("&")] for alternative in description.split("|")]
    for run in (run for runs in alternatives for run in runs):
        if not run:
            raise ValueError(f'the description {description!r} has a part with no words; write it as "Grow & wolf"')
        if unknown := [word for word in run if word not in ids]:
            raise ValueError(f"the description {description!r} has the word {unknown[0]!r}, which no goal's text has")
    return [[[ids[word] for word in run] for run in runs] for runs in alternatives]
