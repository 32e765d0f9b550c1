"""Evaluation on fixed goals and keys. It reads a state and never changes it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Network
from magellax.engine.curricula import Curriculum
from magellax.engine.episodes import Played, play
from magellax.engine.learners.simulated import SimulatedAgent
from magellax.engine.minds.census import Census, take_census
from magellax.engine.minds.faculties import Faculties
from magellax.engine.rollout import goal_prompts
from magellax.engine.state import Engine, TrainState, on_all_devices
from magellax.envs import Environment, GoalList, GoalSpace
from magellax.envs.town import Town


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


class Estimates(NamedTuple):
    """Each is float32[goals]."""

    competence: jax.Array  # according to the curriculum that drives the run
    alp: jax.Array  # the estimator's |competence now - under its oldest weights|, with no floor
    watchers: dict[str, jax.Array]  # competence according to each watcher
    truth: jax.Array | None = None  # known only for a simulated learner
    uncertainty: jax.Array | None = None  # of `competence`, from a curriculum that has one


def build_suite(env: Environment, goals: GoalSpace, counts: Mapping[str, int]) -> Suite:
    """`counts[split]` goals of each category. They depend on the training goals and not on the run's seed."""
    splits = env.evaluation_goals(goals, {split: count for split, count in counts.items() if count > 0})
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


@jax.jit
@on_all_devices
def play_goals(engine: Engine, policy: Network, rows: jax.Array, seed: int = 0) -> Played:
    """One episode of the sampled policy on each goal. The keys come from `seed` alone, never from training."""
    return play(engine.env, engine.agent, policy, rows, jax.random.key(seed))


@partial(jax.jit, static_argnames="worlds")
def census_of(engine: Engine, policy: Network, estimator: Network, seed: int = 0, *, worlds: int) -> Census:
    """`play_goals` for a town. A seed gives every run the same worlds."""

    @on_all_devices
    def take(engine: Engine, policy: Network, estimator: Network, seed: int) -> Census:
        assert isinstance(engine.env, Town) and engine.mind is not None
        faculties = Faculties(engine.agent, policy, estimator, engine.learner.q_values)
        return take_census(engine.env, engine.mind, faculties, worlds, jax.random.key(seed))

    return take(engine, policy, estimator, seed)


@jax.jit
@on_all_devices
def estimate_goals(engine: Engine, state: TrainState, rows: jax.Array, place: jax.Array) -> Estimates:
    """What the run believes about goal rows [goals, width], whose indices in its goal space are `place`."""
    predict = engine.context(state, engine.curriculum).predict
    now, earlier = jax.lax.map(lambda old: predict(rows, old), jnp.array([False, True]))

    def predict_once(asked: jax.Array, old: jax.Array | bool) -> jax.Array:
        return jnp.where(old, earlier, now) if asked is rows else predict(asked, old)

    def believed(curriculum: Curriculum, memory: object) -> jax.Array:
        return curriculum.competence(
            memory, engine.context(state, curriculum)._replace(predict=predict_once), rows, place
        )

    watchers = {name: believed(watcher, state.watchers[name]) for name, watcher in engine.watchers.items()}
    agent, truth = engine.agent, None
    if isinstance(agent, SimulatedAgent):
        truth = agent.true_competence(state.policy, goal_prompts(engine.env, rows))
    unsure = engine.curriculum.uncertainty(state.curriculum, engine.context(state, engine.curriculum), rows)
    return Estimates(believed(engine.curriculum, state.curriculum), jnp.abs(now - earlier), watchers, truth, unsure)


@jax.jit
@on_all_devices
def embed_goals(engine: Engine, estimator: Network, rows: jax.Array) -> jax.Array:
    """float32[goals, width]: the vectors that the competence head reads."""
    agent = engine.agent
    return agent.batching.map(lambda prompts: agent.embed(estimator, prompts), goal_prompts(engine.env, rows))


def summarize(suite: Suite, played: Played, estimates: Estimates) -> dict[str, float]:
    """Means for each split and category, under the names of a metrics line."""
    columns = {"success": played.success, "competence": estimates.competence, "alp": estimates.alp}
    columns |= {f"watch/{name}/competence": values for name, values in estimates.watchers.items()}
    if estimates.uncertainty is not None:
        columns["uncertainty"] = estimates.uncertainty
    if (truth := estimates.truth) is not None:
        columns |= {"true_competence": truth, "true_error": abs(estimates.competence - truth)}
        columns |= {f"watch/{name}/true_error": abs(values - truth) for name, values in estimates.watchers.items()}
    return {
        f"{name}/{group}": float(values[members].mean())
        for name, values in jax.device_get(columns).items()
        for group, members in suite.groups()
    }


def read_tally(engine: Engine, state: TrainState) -> tuple[TrainState, dict[str, float]]:
    """What training did since the tally was last read, and the state with the tally cleared."""
    tally = jax.device_get(state.tally)
    metrics = {name: float(total / max(tally.updates, 1)) for name, total in tally.scalars.items()}
    for name, episodes, successes in zip(engine.env.categories, tally.episodes, tally.successes, strict=True):
        metrics[f"share/{name}"] = float(episodes / max(tally.episodes.sum(), 1))
        if episodes:
            metrics[f"practice_success/{name}"] = float(successes / episodes)
    metrics["evaluation_episodes"] = int(engine.curriculum.evaluation_episodes(state.curriculum))
    for name, watcher in engine.watchers.items():
        metrics[f"watch/{name}/evaluation_episodes"] = int(watcher.evaluation_episodes(state.watchers[name]))
    cleared = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), state.tally)
    return state.replace(tally=cleared), metrics
