"""The default learner and curriculum with the built-in model on Little-Zoo. One engine, as it is slow to compile."""

import numpy as np
import pytest

from magellax.engine import Engine, RolloutSettings, advance, check_health, init_state
from magellax.engine.evaluation import read_metrics
from magellax.engine.learners import Rehearsal
from magellax.envs import LittleZoo
from magellax.models.builtin import BuiltinSettings, load_builtin
from tests.engine.toy import host_calls, same

ENV = LittleZoo()


def load():
    return load_builtin("tiny", BuiltinSettings(), ENV.phrases, ENV.longest_text)


pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]


@pytest.fixture(scope="module")
def run():
    """The engine, its last state, and the success of its training episodes at the start and at the end."""
    engine = Engine.build(ENV, *load(), rollout=RolloutSettings(envs=64), learner=Rehearsal(batch_size=128))
    state, success = init_state(engine, ENV.goal_space("grasp"), seed=0), []
    for updates in [10] + [30] * 15:
        state, metrics = read_metrics(engine, advance(engine, state, 10**9, updates))
        success.append(metrics["practice_success/grasp"])
        if success[-1] > 0.7:
            break
    check_health(state)
    return engine, state, success


def test_a_short_run_learns_to_grasp(run):
    success = run[2]
    assert success[0] < 0.2 and success[-1] > 0.7  # chance is 0.08


def test_the_frozen_base_never_changes_and_is_not_in_the_state(run):
    engine, state, _ = run
    assert same(engine.agent.frozen, load()[1])
    kernels = {name: weight for name, weight in engine.agent.frozen["weights"].items() if name.endswith("kernel")}
    for network in (state.policy, state.estimator.network):
        assert kernels and all(set(network.adapters[name]) == {"down", "up"} for name in kernels)
        assert all(np.any(network.adapters[name]["up"]) for name in kernels)


def test_the_step_lowers_for_accelerators_with_no_host_callback(run):
    assert not host_calls(advance, *run[:2], 1, 1)
