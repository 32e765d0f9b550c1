"""A collector of the kind a user writes, with a hook, and an environment that brings it along."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import Rollout
from magellax.engine.collectors import Attempt, Episodic, Experience
from magellax.engine.curricula import Episodes
from magellax.engine.settings import Settings, static
from magellax.experiments import RunHook
from tests.experiments.doors import Doors


class GroupResult(NamedTuple):
    success: jax.Array  # [goals, size]


class GroupHook(RunHook):
    review_every = 5

    def review(self, state):
        self.notes["lines"] = self.notes.get("lines", 0) + 1  # the host loop has a counter of that name too
        self.folder.append("groups.txt", f"{self.notes['lines']}:{int(state.collector)}\n")

    def metrics(self, evaluated):
        success = evaluated.played.success[evaluated.selection.episodes]
        return {"groups/pass_at_k": np.mean(success.any(axis=1), dtype=np.float32)}

    def details(self, evaluated):
        return {"charts": {"Pass <at> k": ["groups/pass_at_k"]}}


class Groups(Settings):
    """Plays each drawn goal `size` times, each to its end. Its state counts the groups."""

    size: int = static(4)
    run_hook: ClassVar = GroupHook

    def spec(self, env, agent, rollout, goals):
        return Episodic().spec(env, agent, rollout.replace(steps=env.max_steps), goals)

    def init(self, actor, source, key):
        return jnp.int32(0)

    def collect(self, state, actor, source, key):
        draw_key, play_key = jax.random.split(key)
        groups = actor.rollout.envs // self.size
        index, expected, _ = jax.tree.map(lambda x: x.repeat(self.size), source.draw(draw_key, groups))
        rollout = self._play(actor, source.goals.at(index), play_key)
        success, ended = rollout.outcome.success.any(axis=0), jnp.ones(len(index), bool)
        episodes = Episodes(ended, index, expected, success, None)
        return state + groups, Experience(rollout, episodes, Attempt(rollout.text.prompt[0], success), ended)

    def evaluate(self, actor, rows, key):
        rollout = self._play(actor, rows.repeat(self.size, axis=0), key)
        return GroupResult(rollout.outcome.success.any(axis=0).reshape(-1, self.size))

    def _play(self, actor, rows, key):
        env = actor.env

        def render(states):
            return jax.tree.map(jnp.uint8, jax.vmap(env.render)(states))

        def step(carry, key):
            states, playing = carry
            log_policy, critic = actor.agent.policy_and_q(actor.policy, render(states))
            action, q = jax.random.categorical(key, log_policy), actor.q_values(critic)
            after, outcome = jax.vmap(env.step, (0, 0, None))(states, action, key)
            taken = jnp.arange(len(rows)), action
            numbers = log_policy[taken], q[taken], jnp.sum(jnp.exp(log_policy) * q, axis=-1)
            transition = Rollout(render(states), action, *numbers, outcome, render(after))
            blanked = jax.tree.map(lambda x: jax.vmap(jnp.where)(playing, x, jnp.zeros_like(x)), transition)
            return (after, playing & ~outcome.done), blanked

        start = jax.vmap(env.reset, (0, None))(rows, key), jnp.ones(len(rows), bool)
        return jax.lax.scan(step, start, jax.random.split(key, env.max_steps))[1]


class GroupedDoors(Doors):
    collector = Groups()
