"""Evaluation on goals and keys that a seed decides. It reads a state and never changes it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Network
from magellax.engine.curricula import Curriculum
from magellax.engine.learners.base import TRAINED
from magellax.engine.state import Engine, Metrics, TrainState, on_all_devices
from magellax.engine.text import goal_prompts
from magellax.envs import Environment, GoalList, GoalSpace


@runtime_checkable
class KnowsCompetence(Protocol):
    """An agent whose true probability of success is known."""

    def true_competence(self, policy: Network, prompt: jax.Array) -> jax.Array:
        """float32[batch]"""


class Suite(NamedTuple):
    """The goals of every split, one episode each."""

    rows: np.ndarray  # int32[episodes, goal width]
    place: np.ndarray  # int32[episodes]: each goal's index in a listed training set, or -1
    split: np.ndarray  # str[episodes]
    category: np.ndarray  # str[episodes]

    def groups(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each "<split>/<category>" that has goals, with a mask of its episodes."""
        for split, category in dict.fromkeys(zip(self.split, self.category, strict=True)):
            yield f"{split}/{category}", (self.split == split) & (self.category == category)

    def episodes_by_group(self) -> dict[str, np.ndarray]:
        return {name: np.flatnonzero(members) for name, members in self.groups()}


class Estimates(NamedTuple):
    """Each is float32[goals]."""

    competence: jax.Array  # according to the curriculum that drives the run
    alp: jax.Array  # the estimator's |competence now - under its oldest weights|, with no floor
    watchers: dict[str, jax.Array]  # competence according to each watcher
    truth: jax.Array | None = None  # from an agent that `KnowsCompetence`
    uncertainty: jax.Array | None = None  # of `competence`, from a curriculum that has one


class Counters(NamedTuple):
    """The counts of training that a metrics line reports."""

    episodes: jax.Array
    updates: jax.Array
    metrics: Metrics
    curriculum: Any  # its state if it `plays_episodes`, and otherwise None
    watchers: dict[str, Any]  # likewise


class Evaluation(NamedTuple):
    """All that the device computes for one metrics line and its diagnostics."""

    played: Any  # from the collector's `evaluate`
    estimates: Estimates
    vectors: jax.Array  # see `embed_goals`
    counters: Counters


def build_suite(env: Environment, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> Suite:
    """Draw `counts[split]` goals of each category. They depend only on the training goals and the seed."""
    splits = env.evaluation_goals(goals, {split: count for split, count in counts.items() if count > 0}, seed)
    rows = np.concatenate(list(splits.values()))
    split = np.repeat(list(splits), [len(rows) for rows in splits.values()])
    padded = np.resize(rows, (1 << (len(rows) - 1).bit_length(), rows.shape[1]))  # few shapes to compile
    category = np.array(env.categories)[np.asarray(_categories(env, padded))[: len(rows)]]
    return Suite(rows, places(goals, rows), split, category)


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


def evaluate(
    engine: Engine, state: TrainState, rows: jax.Array, place: jax.Array, embedded: jax.Array, seed: jax.Array
) -> Evaluation:
    """The passes below as one function to `vmap` over runs. `state` may be a `snapshot`."""
    estimator = state.estimator.network
    played = engine.collector.evaluate(engine.actor(state.policy, estimator), rows, jax.random.key(seed))
    estimates, vectors = _estimate(engine, state, rows, place), _embed(engine, estimator, embedded)
    return Evaluation(played, estimates, vectors, counters(engine, state))


@jax.jit
@on_all_devices
def play_goals(engine: Engine, policy: Network, rows: jax.Array, seed: int = 0, estimator: Any = None) -> Any:
    """The collector's `evaluate`, with keys from `seed` alone. Only some collectors read the `estimator` network."""
    return engine.collector.evaluate(engine.actor(policy, estimator), rows, jax.random.key(seed))


@jax.jit
@on_all_devices
def estimate_goals(engine: Engine, state: TrainState, rows: jax.Array, place: jax.Array) -> Estimates:
    """The run's estimates for goal rows [goals, width], whose indices in its goal space are `place`."""
    return _estimate(engine, state, rows, place)


@jax.jit
@on_all_devices
def embed_goals(engine: Engine, estimator: Network, rows: jax.Array) -> jax.Array:
    """float32[goals, width]: the vectors that the competence head reads."""
    return _embed(engine, estimator, rows)


def _estimate(engine: Engine, state: TrainState, rows: jax.Array, place: jax.Array) -> Estimates:
    predict = engine.context(state, engine.curriculum).predict
    now, earlier = jax.lax.map(lambda old: predict(rows, old), jnp.array([False, True]))

    def predict_once(asked: jax.Array, old: jax.Array | bool) -> jax.Array:
        return jnp.where(old, earlier, now) if asked is rows else predict(asked, old)

    def competence(curriculum: Curriculum, memory: object) -> jax.Array:
        context = engine.context(state, curriculum)._replace(predict=predict_once)
        return curriculum.competence(memory, context, rows, place)

    watchers = {name: competence(watcher, state.watchers[name]) for name, watcher in engine.watchers.items()}
    agent, context, truth = engine.agent, engine.context(state, engine.curriculum), None
    if isinstance(agent, KnowsCompetence):
        truth = agent.true_competence(state.policy, goal_prompts(engine.env, rows))
    error = engine.curriculum.uncertainty(state.curriculum, context, rows)
    return Estimates(competence(engine.curriculum, state.curriculum), jnp.abs(now - earlier), watchers, truth, error)


def _embed(engine: Engine, estimator: Network, rows: jax.Array) -> jax.Array:
    agent = engine.agent
    return agent.batching.map(lambda prompts: agent.embed(estimator, prompts), goal_prompts(engine.env, rows))


def summarize(suite: Suite, played: Any, estimates: Estimates) -> dict[str, float]:
    """Means for each split and category, under the names of a metrics line."""
    return group_means(suite.episodes_by_group(), played.success, estimates)


def group_means(groups: Mapping[str, np.ndarray], success: Any, estimates: Estimates) -> dict[str, float]:
    """`summarize`, for a caller that keeps `Suite.episodes_by_group`, which is slow to find."""
    success = np.asarray(success).reshape(len(success), -1).mean(axis=1)  # a goal may have several attempts
    columns = {"success": success, "competence": estimates.competence, "alp": estimates.alp}
    columns |= {f"watch/{name}/competence": values for name, values in estimates.watchers.items()}
    if estimates.uncertainty is not None:
        columns["uncertainty"] = estimates.uncertainty
    if (truth := estimates.truth) is not None:
        columns |= {"true_competence": truth, "true_error": abs(estimates.competence - truth)}
        columns |= {f"watch/{name}/true_error": abs(values - truth) for name, values in estimates.watchers.items()}
    return {
        f"{name}/{group}": float(np.add.reduce(values[members]) / len(members))  # `mean`, at a third of the cost
        for name, column in sorted(columns.items())
        for values in [np.asarray(column)]
        for group, members in groups.items()
    }


def counters(engine: Engine, state: TrainState) -> Counters:
    def kept(curriculum: Curriculum, memory: Any) -> Any:
        return memory if curriculum.plays_episodes else None

    watchers = {name: kept(watcher, state.watchers[name]) for name, watcher in engine.watchers.items()}
    return Counters(state.episodes, state.updates, state.metrics, kept(engine.curriculum, state.curriculum), watchers)


def summarize_counters(engine: Engine, counted: Counters) -> dict[str, float]:
    """What training did since the metrics were last cleared, under the names of a metrics line."""

    sums = jax.tree.map(np.asarray, counted.metrics)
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
    metrics["evaluation_episodes"] = int(engine.curriculum.evaluation_episodes(counted.curriculum))
    for name, watcher in engine.watchers.items():
        metrics[f"watch/{name}/evaluation_episodes"] = int(watcher.evaluation_episodes(counted.watchers[name]))
    return metrics


def _needs_data(name: str) -> bool:
    return name in ("gradient_norm", "kl") or (name.startswith("loss/") and name != "loss/competence")


def clear_metrics(state: TrainState) -> TrainState:
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.metrics)
    return state.replace(metrics=jax.device_put(zeros, jax.tree.map(lambda x: x.sharding, state.metrics)))


def read_metrics(engine: Engine, state: TrainState) -> tuple[TrainState, dict[str, float]]:
    """The state with its metrics cleared, and what training did since they were last read."""
    return clear_metrics(state), summarize_counters(engine, counters(engine, state))
