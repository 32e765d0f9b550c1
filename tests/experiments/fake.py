"""`Programs` whose step is plain arithmetic, for tests of folders, signals and sweeps. No model is traced or compiled.

Use them with `doors_config`. An update ends 7 episodes, or 8 or 9 with other seeds, and the policy is a number that
depends on the order of everything done to it. An `estimator.learning_rate` of 1e30 diverges at the third update.
The state of a curriculum that `plays_episodes` is the count of updates.
"""

import contextlib
import sys
from functools import cached_property
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import TrainState, advance, batched_runs, goal_change
from magellax.engine.episodes import Played
from magellax.engine.estimator import EstimatorState
from magellax.engine.evaluation import Counters, Estimates, Evaluation
from magellax.engine.state import Metrics
from magellax.engine.tallies import Tokens
from magellax.experiments.cli import main
from magellax.experiments.run import stored, training
from magellax.experiments.run.programs import Programs

FAKE_MAGELLAX = [sys.executable, "-m", "tests.experiments.fake"]  # the command line, under `faked`
QUARTERS = (1, 3, 1, 2, 1, 1)  # success from 0, 200, 400... episodes on, in quarters
_PLANS = {}


def initial(engine, goals, seed, start=None):
    zero, counts = np.int32(0), np.zeros(len(engine.env.categories), np.int32)
    metrics = Metrics(zero, counts, counts, {"loss/competence": np.float32(0), "value": np.float32(0)})
    parts = {"learner": None, "curriculum": zero if engine.curriculum.plays_episodes else None, "collector": None}
    estimator, seed, true = EstimatorState(*[None] * len(EstimatorState._fields)), np.asarray(seed), np.True_
    numbers = {"policy": seed, "key": seed, "updates": zero, "episodes": zero, "finite": true, "text_fits": true}
    state = TrainState(
        estimator=estimator, goals=goals, metrics=metrics, watchers={}, tokens=Tokens.none(), **numbers, **parts
    )
    return engine.agent.batching.place(jax.tree.map(np.array, state))


def step(engine, state):
    ended, finite = 7 + jnp.int32(state.key % 3), (engine.estimator.learning_rate < 1e30) | (state.updates < 2)
    scalars = {"loss/competence": jnp.where(finite, 0.5, jnp.nan), "value": jnp.float32(state.policy % 1000)}
    return state.replace(
        policy=31 * state.policy + 1,
        updates=state.updates + 1,
        curriculum=jax.tree.map(lambda updates: updates + 1, state.curriculum),
        episodes=state.episodes + ended,
        metrics=jax.tree.map(jnp.add, state.metrics, Metrics(1, ended, 1, scalars)),
        finite=state.finite & finite,
    )


@jax.jit
def evaluate(engine, state, inputs):
    order = jnp.arange(len(inputs.rows))
    success = order % 4 < jnp.array(QUARTERS)[jnp.minimum(state.episodes // 200, len(QUARTERS) - 1)]
    played = Played(success, jnp.zeros((len(order), engine.env.max_steps), jnp.int16))
    competence = jnp.full(len(order), state.policy % 1000 / 1000, jnp.float32)
    counters = Counters(state.episodes, state.updates, state.metrics, {"": state.curriculum}, state.tokens)
    return Evaluation(played, Estimates(competence, competence, {}), jnp.float32(inputs.embedded), counters)


@jax.jit
def evaluate_stack(agent, engines, snapshots, inputs):
    return jax.vmap(evaluate)(engines, snapshots, inputs)


class FakePrograms(Programs):
    step_bytes = 1

    @cached_property
    def fitted(self):
        key = self.config.env, self.config.goal_changes, self.config.devices, self.batch
        key += (self.config.curriculum.plays_episodes,)
        if key not in _PLANS:
            _PLANS[key] = super().fitted
        return _PLANS[key]

    @property
    def plan(self):
        return self.fitted[0]

    @cached_property
    def template(self):
        return initial(self.plan.engine, self.plan.goals[0], np.uint32(0))

    def compiling(self, note, *, starting=True):
        return contextlib.nullcontext()

    def program(self, name):
        evaluator = evaluate if self.batch == 1 else evaluate_stack
        return {"initial": initial, "advance": self.advance, "evaluate": evaluator}[name]

    def advance(self, *arguments):
        """The real loop around the fake step. JAX keeps it apart from real runs, as their states have another form."""
        loop = advance if self.batch == 1 else batched_runs.advance_stack
        with mock.patch.object(sys.modules[loop.__module__], "step", step):
            return loop(*arguments)

    def evaluate_once(self, state, inputs):
        return jax.device_get(evaluate(self.plan.engine, state, inputs))


@contextlib.contextmanager
def faked(programs=FakePrograms):
    """Make `train`, `load_run` and the command line use the fake in this process, with its goal changes."""
    with (
        mock.patch.object(training, "Programs", programs),
        mock.patch.object(stored, "Programs", programs),
        mock.patch.object(goal_change, "_rebuild", lambda _, state, *__, **___: state.replace(policy=2 * state.policy)),
    ):
        yield


def sharing(programs):
    """Make `train` and the command line use these real programs, which saves tracing them again."""
    return mock.patch.object(training, "Programs", return_value=programs)


def train_with(programs, config, folder, **options):
    with sharing(programs):
        return training.train(config, folder, **options)


if __name__ == "__main__":
    with faked():
        sys.exit(main())
