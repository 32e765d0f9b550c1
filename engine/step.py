"""The training step, and the compiled loop around it."""

from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Network
from magellax.engine.collectors.base import Experience, assert_experience
from magellax.engine.curricula import Curriculum, Episodes
from magellax.engine.estimator import REFRESH, EstimatorState
from magellax.engine.state import Engine, Metrics, Start, TrainState, on_all_devices
from magellax.engine.tallies import Sample, Tokens
from magellax.envs import GoalSpace

PHASES = COLLECT, LEARN, ESTIMATE, CHOOSE = "collect", "learner", "estimator", "curriculum"
"""The named scopes of the step's parts, as a profile shows them."""
_BLANK = Start()


def step(engine: Engine, state: TrainState) -> TrainState:
    """Collect experience on drawn goals, update the policy, update the estimator, and refresh the curriculum."""
    key, collect_key, learn_key, estimate_key, refresh_key = jax.random.split(jax.random.wrap_key_data(state.key), 5)

    actor, source = engine.actor(state.policy, state.estimator.network), engine.goal_source(state)
    with jax.named_scope(COLLECT):
        collector, experience = engine.collector.collect(state.collector, actor, source, collect_key)
    assert_experience(experience)
    rollout, episodes = experience.rollout, experience.episodes

    steered, outcome = engine.curriculum.steer(state.curriculum, engine.learner, rollout.outcome)
    with jax.named_scope(LEARN):
        learner, policy, scalars = steered.update(
            state.learner, engine.agent, state.policy, rollout._replace(outcome=outcome), state.updates, learn_key
        )
    chex.assert_trees_all_equal_shapes_and_dtypes(policy, state.policy)
    updates, period = state.updates + 1, engine.estimator.refresh_every
    with jax.named_scope(ESTIMATE):
        estimator, policy, loss = _update_estimator(
            engine, state.estimator, policy, experience, estimate_key, refresh_key
        )
        estimator = engine.estimator.enqueue(estimator, updates % period == 0, updates == period)

    scalars = {**scalars, "loss/competence": loss}
    categories = jax.vmap(engine.env.category)(state.goals.at(episodes.index))
    metrics = _accumulate(state.metrics, categories, episodes, scalars)
    if metrics.sample is not None:
        read, lot_key = experience.episodes_to_read, jax.random.fold_in(learn_key, 1)
        metrics = metrics._replace(sample=metrics.sample.offered(read, read[1].reward, lot_key))
    state = state.replace(
        policy=policy,
        learner=learner,
        estimator=estimator,
        collector=collector,
        key=jax.random.key_data(key),
        updates=updates,
        episodes=state.episodes + episodes.ended.sum(),
        metrics=metrics,
        tokens=state.tokens.counted(engine.agent.lexicon, rollout),
        finite=state.finite & jnp.isfinite(sum(scalars.values())),
        text_fits=state.text_fits & engine.agent.lexicon.fits(*rollout.text),
    )

    @jax.named_scope(CHOOSE)
    def update_curriculum(curriculum: Curriculum, memory: Any, episodes: Episodes) -> Any:
        context = engine.context(state, curriculum)
        memory = curriculum.observe(memory, context, episodes)
        with jax.named_scope(REFRESH):
            return curriculum.refresh(memory, context, refresh_key)

    curriculum = update_curriculum(engine.curriculum, state.curriculum, episodes)
    watched = episodes._replace(source=None)  # the tags mean nothing to another curriculum
    return state.replace(
        curriculum=curriculum,
        goals=engine.curriculum.grown(curriculum, state.goals),
        watchers={name: update_curriculum(one, state.watchers[name], watched) for name, one in engine.watchers.items()},
    )


@partial(jax.jit, donate_argnames="state")
@on_all_devices
def advance(engine: Engine, state: TrainState, episodes: int, max_updates: int) -> TrainState:
    """Step until `episodes` have ended in all, for at most `max_updates` steps. `state` is consumed.

    It also stops at a fault (see `check_health`). How a run is cut into calls never changes its result.
    """
    last, engine = state.updates + max_updates, engine.replace(agent=engine.agent.prepared())

    def unfinished(state: TrainState) -> jax.Array:
        return (state.episodes < episodes) & (state.updates < last) & state.finite & state.text_fits

    return jax.lax.while_loop(unfinished, partial(step, engine), state)


def check_health(state: TrainState) -> None:
    """Raise if the run has met a fault. Such a state is not worth saving."""
    if not state.text_fits:
        raise ValueError("the environment wrote more text than its longest_text allows; correct that bound")
    if not state.finite:
        broken = ", ".join(name for name, total in state.metrics.scalars.items() if not jnp.isfinite(total))
        raise FloatingPointError(
            f"{broken or 'a loss'} stopped being finite at update {int(state.updates):,}; try a lower learning rate"
        )


def init_state(engine: Engine, goals: GoalSpace, seed: int) -> TrainState:
    """The state before the first step."""
    if not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be between 0 and 2**32 - 1, but got {seed}")
    engine.check(goals)
    place = engine.agent.batching.place
    return place(initial_state(engine, *place((goals, np.uint32(seed)))))


@jax.jit
def initial_state(engine: Engine, goals: GoalSpace, seed: jax.Array, start: Start = _BLANK) -> TrainState:
    """`init_state` without its checks, for a traced seed."""
    state = untaught_state(engine, goals, seed, start)
    if not hasattr(engine.learner, "start"):
        return state
    key = jax.random.fold_in(jax.random.key(seed), 5)  # past the keys of the state's parts
    examples = {"examples": start.examples} if start.examples else {}
    policy = engine.learner.start(engine.agent, engine.env, state.policy, key, **examples)
    rollout = engine.collector.spec(engine.env, engine.agent, engine.rollout, goals).rollout
    return state.replace(policy=policy, learner=engine.learner.init(policy, rollout))


@jax.jit
def untaught_state(engine: Engine, goals: GoalSpace, seed: jax.Array, start: Start = _BLANK) -> TrainState:
    """A first state before any supervised start, which changes no shape."""
    state = state_without_losses(engine, goals, seed, start)
    rollout = engine.collector.spec(engine.env, engine.agent, engine.rollout, goals).rollout
    logged = jax.eval_shape(
        engine.learner.update, state.learner, engine.agent, state.policy, rollout, state.updates, jax.random.key(0)
    )[2]
    scalars = {name: jnp.zeros(()) for name in [*logged, "loss/competence"]}
    return state.replace(metrics=state.metrics._replace(scalars=scalars))


def state_without_losses(engine: Engine, goals: GoalSpace, seed: jax.Array, start: Start = _BLANK) -> TrainState:
    """A first state with no `Metrics.scalars`, as finding their names traces the model. It suffices for sizing one."""
    agent, spec = engine.agent, engine.collector.spec(engine.env, engine.agent, engine.rollout, goals)
    key, policy_key, estimator_key, curriculum_key, collector_key = jax.random.split(jax.random.key(seed), 5)
    policy = start.policy or agent.init_network(agent.critic_head, policy_key)
    prompt = jnp.zeros(spec.prompt.shape, spec.prompt.dtype)
    counts = jnp.zeros(len(engine.env.categories), jnp.int32)
    state = TrainState(
        policy=policy,
        learner=engine.learner.init(policy, spec.rollout),
        estimator=engine.estimator.init(agent, policy, prompt, estimator_key, start.estimator),
        curriculum=None,  # this and the next two read the rest of the state, and are filled in below
        watchers={},
        collector=None,
        goals=goals,
        key=jax.random.key_data(key),
        updates=jnp.int32(0),
        episodes=jnp.int32(0),
        metrics=Metrics(
            jnp.int32(0), counts, counts, {}, spec.episodes_to_read and Sample.empty(spec.episodes_to_read)
        ),
        tokens=Tokens.none(),
        finite=jnp.bool(True),
        text_fits=jnp.bool(True),
    )

    def init(curriculum: Curriculum) -> Any:
        return curriculum.init(engine.context(state, curriculum), curriculum_key)

    watchers = {name: init(watcher) for name, watcher in engine.watchers.items()}
    return reset_collector(engine, state.replace(curriculum=init(engine.curriculum), watchers=watchers), collector_key)


def reset_collector(engine: Engine, state: TrainState, key: jax.Array) -> TrainState:
    """Drop whatever the collector has in progress."""
    actor = engine.actor(state.policy, state.estimator.network)
    return state.replace(collector=engine.collector.init(actor, engine.goal_source(state), key))


def _update_estimator(
    engine: Engine,
    state: EstimatorState,
    policy: Network,
    experience: Experience,
    key: jax.Array,
    shuffle_key: jax.Array,
) -> tuple[EstimatorState, Network, jax.Array]:
    """Take one gradient step for attempts [n], and several for attempts [steps, n]."""
    attempts, valid = experience.attempts, experience.valid
    if valid.ndim == 1:
        return engine.estimator.update(state, engine.agent, policy, attempts, valid, key)
    # The estimator favours its newest attempts, so without a shuffle it would mostly see the last rows.
    order = jax.random.permutation(shuffle_key, valid.size).reshape(valid.shape)
    attempts, valid = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], (attempts, valid))
    return engine.estimator.update_often(state, engine.agent, policy, attempts, valid, key)


def _accumulate(metrics: Metrics, category: jax.Array, episodes: Episodes, scalars: dict[str, jax.Array]) -> Metrics:
    ended = (category[:, None] == jnp.arange(len(metrics.episodes))) & episodes.ended[:, None]  # [entries, categories]
    succeeded = ended & episodes.success[:, None]
    added = Metrics(jnp.int32(1), ended.sum(axis=0), succeeded.sum(axis=0), scalars)
    return jax.tree.map(jnp.add, metrics._replace(sample=None), added)._replace(sample=metrics.sample)
