"""Several attempts at each goal, as plain data."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from magellax.engine import Engine, Network
from magellax.engine.collectors import Writing
from magellax.engine.completions import writer
from magellax.engine.state import on_all_devices
from magellax.envs.problems import Problems
from magellax.envs.written import JudgesAnswers
from magellax.experiments.goals.answers import final_answer
from magellax.experiments.run.stored import Run
from magellax.models import PAD

Done = Callable[[int], None]  # is told of so many more goals
_PLAYED_AT_ONCE = 1024


class Attempt(NamedTuple):
    completion: Any  # a text, or the steps of an episode
    success: bool | None  # None where a reward function gave nothing
    reward: float | None = None
    answer: str | None = None  # the final answer that it votes for, if it gives one
    tokens: int | None = None
    cut_off: bool | None = None


def written(
    engine: Engine, policy: Network, rows: np.ndarray, samples: int, seed: int, done: Done, *, greedy: bool = False
) -> list[list[Attempt]]:
    """Answers to a task that asks once. The keys depend on the seed alone, so two policies share their luck."""
    agent, env = writer(engine.agent), engine.env
    if greedy:
        engine = engine.replace(agent=agent.replace(sampling=dataclasses.replace(agent.sampling, temperature=0)))
    split, found = agent.sampling_split(samples), []
    at_once = max(split.batching.micro_batch * split.batching.mesh.size // split.parts, 1)
    for number, (some, count) in enumerate(_in_parts(rows, at_once)):
        key = jax.random.fold_in(jax.random.key(seed), number)
        tokens, rewards = (np.array(x)[:count] for x in _write(engine, policy, some, jax.random.key_data(key), samples))
        texts = [agent.text_of(one) for group in tokens for one in group]
        goals, tokens = np.repeat(some[:count], samples, axis=0), np.concatenate(tokens)
        if isinstance(env, JudgesAnswers):
            rewards = env.judge(goals, texts, [one[one != PAD].tolist() for one in tokens])
        for goal, text, own, reward in zip(goals, texts, tokens, rewards.ravel().tolist(), strict=True):
            scored = not np.isnan(reward)
            answer = final_answer(env, goal[0], text) if isinstance(env, Problems) else "".join(text.split())
            facts = Attempt(text, None, None, answer or None, int((own != PAD).sum()), bool(agent.cut_off(own)))
            success = reward >= np.float32(agent.success_reward).item()
            found.append(facts._replace(success=success, reward=reward) if scored else facts)
        done(count)
    return _by_goal(found, samples)


def played(run: Run, goals: Sequence[str], samples: int, seed: int, done: Done) -> list[list[Attempt]]:
    """Episodes in any other environment."""
    found = []
    for number, (some, count) in enumerate(_in_parts(np.array(goals, object), max(_PLAYED_AT_ONCE // samples, 1))):
        own = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        episodes = run.play(np.repeat(some, samples).tolist(), own)[: count * samples]
        found += [Attempt(episode["steps"], episode["success"]) for episode in episodes]
        done(count)
    return _by_goal(found, samples)


@partial(jax.jit, static_argnames="samples")
def _write(engine: Engine, policy: Network, rows: jax.Array, key: jax.Array, samples: int) -> Any:
    @on_all_devices
    def write(engine: Engine, policy: Network, rows: jax.Array, key: jax.Array) -> Any:
        actor = engine.actor(policy, policy)
        found = cast(Writing, engine.collector).write(actor, rows, jax.random.wrap_key_data(key), samples)
        return found[0].tokens, found[1]

    return write(engine, policy, rows, key)


def _in_parts(rows: np.ndarray, most: int) -> list[tuple[np.ndarray, int]]:
    """Parts of one shape, so that one program serves, each with the count of its rows that are no filling."""
    size = -(-len(rows) // -(-len(rows) // most))
    starts = range(0, len(rows), size)
    return [(rows[(start + np.arange(size)) % len(rows)], min(size, len(rows) - start)) for start in starts]


def _by_goal(attempts: list[Attempt], samples: int) -> list[list[Attempt]]:
    return [attempts[start : start + samples] for start in range(0, len(attempts), samples)]
