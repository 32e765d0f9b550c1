"""The training step, and the compiled loop around it."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.collectors.town import practice as town
from magellax.engine.collectors.town.faculties import Faculties
from magellax.engine.collectors.town.lives import Lived, live, world_keys
from magellax.engine.curricula import Curriculum, Draws, Episodes
from magellax.engine.estimator import REFRESH, Attempt
from magellax.engine.rollout import EnvBatch, Rollout, blank_rollout, goal_prompts, roll_out, start_players
from magellax.engine.state import Engine, Metrics, TrainState, on_all_devices
from magellax.envs import GoalSpace
from magellax.envs.town import Town


class _Practice(NamedTuple):
    players: EnvBatch
    rollout: Rollout
    episodes: Episodes
    lived: Lived | None = None  # in a town


def step(engine: Engine, state: TrainState) -> TrainState:
    """Draw goals, roll out, update the policy, update competence, refresh the curriculum."""
    env, agent = engine.env, engine.agent
    key, play_key, learn_key, estimate_key, refresh_key = jax.random.split(jax.random.wrap_key_data(state.key), 5)

    players, rollout, episodes, lived = (_practise if engine.mind is None else _live)(engine, state, play_key)
    steered, outcome = engine.curriculum.steer(state.curriculum, engine.learner, rollout.outcome)
    learner, policy, scalars = steered.update(
        state.learner, agent, state.policy, rollout._replace(outcome=outcome), state.updates, learn_key
    )
    rows = state.goals.at(episodes.index)
    if lived is None:
        learn, attempts = engine.estimator.update, (Attempt(goal_prompts(env, rows), episodes.success), episodes.ended)
    else:
        learn, attempts = engine.estimator.update_often, town.as_attempts(lived, refresh_key)
    estimator, policy, loss = learn(state.estimator, agent, policy, *attempts, estimate_key)
    scalars = {**scalars, "loss/competence": loss}
    updates = state.updates + 1
    state = state.replace(
        policy=policy,
        learner=learner,
        estimator=engine.estimator.enqueue(estimator, updates % engine.estimator.refresh_every == 0),
        collector=players,
        key=jax.random.key_data(key),
        updates=updates,
        episodes=state.episodes + episodes.ended.sum(),
        metrics=_count(state.metrics, jax.vmap(env.category)(rows), episodes, scalars),
        finite=state.finite & jnp.isfinite(sum(scalars.values())),
        text_fits=state.text_fits & agent.lexicon.fits(*rollout.text),
    )

    def follow(curriculum: Curriculum, memory: Any) -> Any:
        context = engine.context(state, curriculum)
        memory = curriculum.observe(memory, context, episodes)
        with jax.named_scope(REFRESH):
            return curriculum.refresh(memory, context, refresh_key)

    curriculum = follow(engine.curriculum, state.curriculum)
    return state.replace(
        curriculum=curriculum,
        goals=engine.curriculum.grown(curriculum, state.goals),
        watchers={name: follow(watcher, state.watchers[name]) for name, watcher in engine.watchers.items()},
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
def initial_state(engine: Engine, goals: GoalSpace, seed: jax.Array) -> TrainState:
    """`init_state` without its checks, for a traced seed."""
    state = state_without_losses(engine, goals, seed)
    rollout = _blank_rollout(engine, state)
    logged = jax.eval_shape(
        engine.learner.update, state.learner, engine.agent, state.policy, rollout, state.updates, jax.random.key(0)
    )[2]
    scalars = {name: jnp.zeros(()) for name in [*logged, "loss/competence"]}
    return state.replace(metrics=state.metrics._replace(scalars=scalars))


def state_without_losses(engine: Engine, goals: GoalSpace, seed: jax.Array) -> TrainState:
    """All of a first state but the sums of the losses, whose names are slow to find. It suffices for sizing one."""
    env, agent = engine.env, engine.agent
    key, policy_key, estimator_key, curriculum_key, play_key = jax.random.split(jax.random.key(seed), 5)
    policy = agent.init_network(agent.critic_head, policy_key)
    prompt = goal_prompts(env, goals.at(jnp.zeros(1, jnp.int32)))[0]
    if engine.mind is not None:
        prompt = town.blank_prompt(cast(Town, env), engine.mind, agent)
    counts = jnp.zeros(len(env.categories), jnp.int32)
    state = TrainState(
        policy=policy,
        learner=None,
        estimator=engine.estimator.init(agent, policy, prompt, estimator_key),
        curriculum=None,
        watchers={},
        goals=goals,
        collector=None,  # these parts are filled in below, as each needs those before it
        key=jax.random.key_data(key),
        updates=jnp.int32(0),
        episodes=jnp.int32(0),
        metrics=Metrics(jnp.int32(0), counts, counts, {}),
        finite=jnp.bool(True),
        text_fits=jnp.bool(True),
    )

    def start(curriculum: Curriculum) -> Any:
        return curriculum.init(engine.context(state, curriculum), curriculum_key)

    state = state.replace(
        curriculum=start(engine.curriculum),
        watchers={name: start(watcher) for name, watcher in engine.watchers.items()},
    )
    state = state.replace(collector=fresh_players(engine, state, play_key))
    return state.replace(learner=engine.learner.init(policy, _blank_rollout(engine, state)))


def fresh_players(engine: Engine, state: TrainState, key: jax.Array) -> EnvBatch:
    """A new episode in every environment. A town has none, as its worlds begin and end within one step."""
    if engine.mind is not None:
        return EnvBatch(None, Draws(none := jnp.zeros(0), none), none, none)
    draw_key, reset_key = jax.random.split(key)
    return start_players(engine.env, state.goals, _draw(engine, state, draw_key, engine.rollout.envs), reset_key)


def _blank_rollout(engine: Engine, state: TrainState) -> Rollout:
    if engine.mind is None:
        return blank_rollout(engine.env, state.collector, engine.rollout.steps)
    return town.blank_rollout(cast(Town, engine.env), engine.mind, engine.agent, engine.rollout.envs)


def _draw(engine: Engine, state: TrainState, key: jax.Array, count: int) -> Draws:
    return engine.curriculum.draw(state.curriculum, engine.context(state, engine.curriculum), key, count)


def _practise(engine: Engine, state: TrainState, key: jax.Array) -> _Practice:
    draw_key, roll_key = jax.random.split(key)
    steps, envs = engine.rollout.steps, engine.rollout.envs
    draws = jax.tree.map(lambda x: x.reshape(steps, envs), _draw(engine, state, draw_key, steps * envs))
    to_q = engine.learner.q_values
    players, rollout, episodes = roll_out(
        engine.env, engine.agent, state.policy, to_q, state.collector, state.goals, draws, roll_key
    )
    if any(curriculum.reads_advantage for curriculum in (engine.curriculum, *engine.watchers.values())):
        return _Practice(players, rollout, episodes)
    # If the learner needs no Q while acting either, the compiler now drops the critic's passes from the rollout.
    return _Practice(players._replace(advantage=jnp.zeros(envs)), rollout, episodes._replace(advantage=None))


def _live(engine: Engine, state: TrainState, key: jax.Array) -> _Practice:
    """`_practise` in a town: each environment is a whole world, and each life in it an episode."""
    assert isinstance(engine.env, Town) and engine.mind is not None
    faculties = Faculties(engine.agent, state.policy, state.estimator.network, engine.learner.q_values)
    lived = live(engine.env, engine.mind, faculties, world_keys(key, jnp.arange(engine.rollout.envs)))
    success = lived.story.success.ravel()
    episodes = Episodes(jnp.ones_like(success), jnp.zeros(len(success), int), jnp.zeros(len(success)), success, None)
    return _Practice(state.collector, town.as_rollout(lived), episodes, lived)


def _count(metrics: Metrics, category: jax.Array, episodes: Episodes, scalars: dict[str, jax.Array]) -> Metrics:
    ended = (category[:, None] == jnp.arange(len(metrics.episodes))) & episodes.ended[:, None]  # [entries, categories]
    succeeded = ended & episodes.success[:, None]
    return jax.tree.map(jnp.add, metrics, Metrics(jnp.int32(1), ended.sum(axis=0), succeeded.sum(axis=0), scalars))
