"""Evaluation on goals and keys that a seed decides. It reads a state and never changes it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Network
from magellax.engine.curricula import Context, Curriculum
from magellax.engine.learners.base import TRAINED
from magellax.engine.state import Engine, Metrics, TrainState, on_all_devices
from magellax.engine.tallies import Tokens
from magellax.engine.text import goal_prompts
from magellax.envs import Environment, GoalList, GoalSpace


@dataclass(frozen=True)
class Suite:
    """Goals to evaluate on, with one episode each."""

    rows: np.ndarray  # int32[episodes, goal width]
    place: np.ndarray  # int32[episodes]: each goal's index in a listed training set, or -1
    split: np.ndarray  # str[episodes]
    category: np.ndarray  # str[episodes]
    episodes: np.ndarray  # int[episodes]: each goal's index in the results of the evaluation

    def where(self, kept: np.ndarray) -> "Suite":
        """Keep the episodes that bool[episodes] marks."""
        return Suite(*(getattr(self, column.name)[kept] for column in fields(self)))

    @cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """The indices in this suite of each split's goals."""
        return {str(split): np.flatnonzero(self.split == split) for split in dict.fromkeys(self.split)}

    @cached_property
    def groups(self) -> dict[str, np.ndarray]:
        """The indices in this suite of the goals of each "<split>/<category>"."""
        return {
            f"{split}/{category}": np.flatnonzero((self.split == split) & (self.category == category))
            for split, category in dict.fromkeys(zip(self.split, self.category, strict=True))
        }


class Inputs(NamedTuple):
    """What `evaluate` takes besides the run."""

    rows: Any  # int32[goals, width]: the goals to play
    place: Any  # int32[goals]: their indices in the state's goals, or -1
    embedded: Any  # int32[other goals, width]: the goals to embed
    seed: Any  # uint32


class Estimates(NamedTuple):
    """Each is float32[goals]."""

    competence: jax.Array  # according to the curriculum that drives the run
    alp: jax.Array  # the estimator's |competence now - under its oldest weights|, with no floor
    watchers: dict[str, jax.Array]  # competence according to each watcher
    truth: jax.Array | None = None  # from an agent whose true competence is known
    uncertainty: jax.Array | None = None  # of `competence`, from a curriculum that has one


class Counters(NamedTuple):
    """The counts of training that a metrics line reports."""

    episodes: jax.Array
    updates: jax.Array
    metrics: Metrics
    memories: dict[str, Any]  # by `_curricula`'s keys, the state of each curriculum that `plays_episodes`
    tokens: Tokens


class Evaluation(NamedTuple):
    """All that the device computes for one metrics line and its diagnostics."""

    played: Any  # from the collector's `evaluate`
    estimates: Estimates
    vectors: jax.Array  # float32[goals, width]: what the competence head reads
    counters: Counters


def build_suite(env: Environment, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> Suite:
    """Draw `counts[split]` goals of each category. They depend only on the training goals and the seed."""
    splits = env.evaluation_goals(goals, {split: count for split, count in counts.items() if count > 0}, seed)
    rows = np.concatenate(list(splits.values()))
    split = np.repeat(list(splits), [len(rows) for rows in splits.values()])
    padded = np.resize(rows, (1 << (len(rows) - 1).bit_length(), rows.shape[1]))  # few shapes to compile
    category = np.array(env.categories)[np.asarray(_categories(env, padded))[: len(rows)]]
    return Suite(rows, places(goals, rows), split, category, np.arange(len(rows)))


@partial(jax.jit, static_argnames="env")
def _categories(env: Environment, rows: jax.Array) -> jax.Array:
    return jax.vmap(env.category)(rows)


def places(goals: GoalSpace, rows: np.ndarray) -> np.ndarray:
    """Each row's index in `goals`, or -1 if it is not there or the goals are not listed."""
    listed = np.asarray(goals.rows)[: int(goals.size)] if isinstance(goals, GoalList) else rows[:0]
    index = {row.tobytes(): place for place, row in enumerate(listed)}
    return np.array([index.get(row.tobytes(), -1) for row in np.asarray(rows, np.int32)], np.int32)


def snapshot(state: TrainState) -> TrainState:
    """The part of a state that `evaluate` reads. It leaves out the replay and the optimizers, which are most of it."""
    oldest = jax.tree.map(lambda queue: queue[:1], state.estimator.queue)
    estimator = state.estimator._replace(adam=None, attempts=None, queue=oldest)  # type: ignore[arg-type]
    return state.replace(learner=None, collector=None, estimator=estimator)


def evaluate(engine: Engine, state: TrainState, inputs: Inputs) -> Evaluation:
    """Play, estimate and embed goals. `state` may be a `snapshot`."""
    agent, estimator = engine.agent, state.estimator.network
    played = engine.collector.evaluate(engine.actor(state.policy, estimator), inputs.rows, jax.random.key(inputs.seed))
    vectors = agent.batching.map(partial(agent.embed, estimator), goal_prompts(engine.env, inputs.embedded))
    return Evaluation(played, estimate(engine, state, inputs.rows, inputs.place), vectors, _counters(engine, state))


@jax.jit
@on_all_devices
def play_goals(engine: Engine, policy: Network, rows: jax.Array, seed: int = 0, estimator: Any = None) -> Any:
    """The collector's `evaluate`, with keys from `seed` alone. Only some collectors read the `estimator` network."""
    return engine.collector.evaluate(engine.actor(policy, estimator), rows, jax.random.key(seed))


def estimate(engine: Engine, state: TrainState, rows: Any, place: Any) -> Estimates:
    """The run's estimates for goal rows [goals, width], whose indices in its goal space are `place`."""
    predict = engine.context(state, engine.curriculum).predict
    now, earlier = jax.lax.map(lambda old: predict(rows, old), jnp.array([False, True]))

    def predict_once(asked: jax.Array, old: jax.Array | bool) -> jax.Array:
        return jnp.where(old, earlier, now) if asked is rows else predict(asked, old)

    def context(curriculum: Curriculum) -> Context:
        return engine.context(state, curriculum)._replace(predict=predict_once)

    def competence(curriculum: Curriculum, memory: object) -> jax.Array:
        return curriculum.competence(memory, context(curriculum), rows, place)

    watchers = {name: competence(watcher, state.watchers[name]) for name, watcher in engine.watchers.items()}
    agent, truth = engine.agent, None
    if hasattr(agent, "true_competence"):
        truth = agent.true_competence(state.policy, goal_prompts(engine.env, rows))
    error = engine.curriculum.uncertainty(state.curriculum, context(engine.curriculum), rows)
    return Estimates(competence(engine.curriculum, state.curriculum), jnp.abs(now - earlier), watchers, truth, error)


evaluate_run = jax.jit(on_all_devices(evaluate))
estimate_goals = jax.jit(on_all_devices(estimate))


def summarize(suite: Suite, played: Any, estimates: Estimates) -> dict[str, float]:
    """Means for each split and category, and how much they rest on, under the names of a metrics line."""
    success = np.asarray(played.success).reshape(len(played.success), -1)  # [goals, attempts]
    sizes = {f"tested_goals/{name}": len(np.unique(suite.rows[own], axis=0)) for name, own in suite.groups.items()}
    sizes |= {f"tested_episodes/{name}": len(own) * success.shape[1] for name, own in suite.groups.items()}
    columns = {"success": success.mean(axis=1), "competence": estimates.competence, "alp": estimates.alp}
    columns |= {f"watch/{name}/competence": values for name, values in estimates.watchers.items()}
    if estimates.uncertainty is not None:
        columns["uncertainty"] = estimates.uncertainty
    if (truth := estimates.truth) is not None:
        columns |= {"true_competence": truth, "true_error": abs(estimates.competence - truth)}
        columns |= {f"watch/{name}/true_error": abs(values - truth) for name, values in estimates.watchers.items()}
    return {
        f"{name}/{group}": float(np.asarray(column)[suite.episodes[members]].mean())
        for name, column in sorted(columns.items())
        for group, members in suite.groups.items()
    } | sizes


def _curricula(curriculum: Any, watchers: Mapping[str, Any]) -> dict[str, Any]:
    """Key a run's curricula, or their states, by the prefix of their metrics."""
    return {"": curriculum} | {f"watch/{name}/": watcher for name, watcher in watchers.items()}


def _counters(engine: Engine, state: TrainState) -> Counters:
    curricula, memories = _curricula(engine.curriculum, engine.watchers), _curricula(state.curriculum, state.watchers)
    kept = {prefix: memories[prefix] for prefix, curriculum in curricula.items() if curriculum.plays_episodes}
    return Counters(state.episodes, state.updates, state.metrics, kept, state.tokens)


def summarize_counters(engine: Engine, counted: Counters) -> dict[str, float]:
    """What training did since the metrics were last cleared, under the names of a metrics line."""
    sums = jax.tree.map(np.asarray, counted.metrics._replace(sample=None))
    updates, ended = max(sums.updates, 1), max(sums.episodes.sum(), 1)
    trained = max(np.nan_to_num(sums.scalars.get(TRAINED, updates), nan=updates), 1)
    metrics = {
        name: float(total / (trained if _needs_data(name) else updates))
        for name, total in sums.scalars.items()
        if not np.isnan(total)
    }
    for name, episodes, successes in zip(engine.env.categories, sums.episodes, sums.successes, strict=True):
        metrics[f"share/{name}"] = float(episodes / ended)
        if episodes:
            metrics[f"practice_success/{name}"] = float(successes / episodes)
    for prefix, curriculum in _curricula(engine.curriculum, engine.watchers).items():
        metrics[f"{prefix}evaluation_episodes"] = int(curriculum.evaluation_episodes(counted.memories.get(prefix)))
    return metrics


def _needs_data(name: str) -> bool:
    return name in ("gradient_norm", "kl") or (name.startswith("loss/") and name != "loss/competence")


def clear_metrics(state: TrainState) -> TrainState:
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.metrics)
    return state.replace(metrics=jax.device_put(zeros, jax.tree.map(lambda x: x.sharding, state.metrics)))


def read_metrics(engine: Engine, state: TrainState) -> tuple[TrainState, dict[str, float]]:
    """The state with its metrics cleared, and what training did since they were last read."""
    return clear_metrics(state), summarize_counters(engine, _counters(engine, state))
