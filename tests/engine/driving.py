"""Driving a curriculum by hand, on goals whose rows are their own numbers."""

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.curricula import Context, Episodes, Labels
from magellax.engine.testing import probabilities
from magellax.envs import GoalList

KEY = jax.random.key(0)


def numbered(size, capacity=None, first=0):
    return GoalList.of(np.arange(first, first + size)[:, None], capacity)


def call(method, curriculum, labels, queue_length, state, world, *arguments):
    goals, updates, due, now, old, wins = world
    names, groups, ladders = labels
    context = Context(
        goals,
        updates,
        due,
        queue_length,
        lambda rows, oldest: jnp.where(oldest, old, now)[rows[:, 0]],
        lambda rows, key: jax.random.bernoulli(key, wins[rows[:, 0]]),
        Labels(names, lambda rows: jnp.array(groups)[rows[:, 0]], ladders) if groups else None,
    )
    return getattr(curriculum, method)(*(() if method == "init" else (state,)), context, *arguments)


# The curriculum is an argument, so drivers that differ only in traced settings share their programs.
compiled, compiled_draw = (jax.jit(call, static_argnums=(0, 2, 3, *count)) for count in ((), (7,)))


class Driver:
    """Holds a curriculum's state. `now`, `old` and `wins` are tables by goal number, and so is `groups`."""

    def __init__(self, curriculum, goals, groups=(), names=("impossible", "easy", "hard"), queue_length=4, ladders=()):
        self.goals, self.updates, self.due = goals, 0, True
        self.now = self.old = self.wins = np.zeros(32)
        self.curriculum, self._fixed = curriculum, ((names, tuple(groups), ladders), queue_length)
        self.state = None
        self.state = self.ask("init", KEY)

    def _world(self):
        tables = [np.pad(np.float32(table), (0, 32 - len(table))) for table in (self.now, self.old, self.wins)]
        return self.goals, self.updates, self.due, *tables

    def ask(self, method, *arguments):
        return compiled(method, self.curriculum, *self._fixed, self.state, self._world(), *arguments)

    def observe(self, index, success=0, ended=1, advantage=0):
        index, success, ended, advantage = np.broadcast_arrays(index, success, ended, advantage)
        expected = np.zeros(len(index), np.float32)
        episodes = Episodes(ended > 0, np.int32(index), expected, success > 0, np.float32(advantage))
        self.state = self.ask("observe", episodes)

    def refresh(self, key=KEY):
        self.state = self.ask("refresh", key)

    def change(self, goals, kept):
        self.goals = goals
        self.state = self.ask("goals_changed", kept, KEY)

    def draw(self, count):
        return compiled_draw("draw", self.curriculum, *self._fixed, self.state, self._world(), KEY, count).index

    def chances(self):
        return probabilities(self.ask("distribution"), self.goals)

    def competence(self, numbers, index=None):
        return np.asarray(self.ask("competence", np.int32(numbers)[:, None], np.int32(index or numbers)))

    def cost(self):
        return self.curriculum.evaluation_episodes(self.state)
