"""Runs batched with vmap, against the same runs alone."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from magellax.engine import RolloutSettings, init_state
from magellax.engine.batched_runs import IDLE, Snapshots, advance_stack, put, repeat, stack_settings, take
from magellax.engine.evaluation import snapshot
from tests.engine.toy import GOALS, PLAIN, build, run, same

FAR = 10**9


def with_rate(engine, rate):
    return engine.replace(learner=engine.learner.replace(learning_rate=rate))


def stacked(engines):
    """Run number n has seed n."""
    states = [init_state(engine, GOALS, seed) for seed, engine in enumerate(engines)]
    batching = engines[0].agent.batching
    slots, snapshots = repeat(batching, states[0], len(engines))
    for slot, state in enumerate(states):
        slots = put(batching, slots, slot, state)
    never = np.full(len(engines), IDLE, np.int32)
    return engines[0].agent, stack_settings(engines), slots, Snapshots(snapshots, never, -never, never > 0)


def assert_close(ours, theirs):
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_allclose(one, other, atol=0 if one.dtype != np.float32 else 1e-3)


def test_a_batched_run_draws_the_same_goals_as_alone_and_matches_it_to_rounding():
    engines = [PLAIN, with_rate(PLAIN, 0.005), PLAIN.replace(curriculum=PLAIN.curriculum.replace(epsilon_decay=1.0))]
    states, _ = advance_stack(*stacked(engines), np.full(3, FAR), 0, 6)  # past a refresh
    for slot, engine in enumerate(engines):
        assert_close(take(PLAIN.agent.batching, states, slot), run(engine, 6, seed=slot))


def test_the_batch_stops_when_any_run_has_its_episodes():
    states, _ = advance_stack(*stacked([PLAIN] * 3), np.array([FAR, 30, IDLE]), 0, 100)
    updates = int(states.updates[1])
    assert run(PLAIN, updates - 1, seed=1).episodes < 30 <= states.episodes[1]


def test_a_diverged_run_stops_the_batch_once_and_spoils_no_other():
    agent, settings, states, slots = stacked([PLAIN, with_rate(PLAIN, 1e30), PLAIN])
    states, slots = advance_stack(agent, settings, states, slots, np.full(3, FAR), 0, 20)
    updates = int(states.updates[0])
    assert updates < 5 and states.finite.tolist() == [True, False, True]
    states, slots = advance_stack(agent, settings, states, slots, np.array([FAR, IDLE, FAR]), updates, 20 - updates)
    healthy, _ = advance_stack(*stacked([PLAIN] * 3), np.full(3, FAR), 0, 20)
    assert same(take(agent.batching, states, 2), take(agent.batching, healthy, 2))


def test_a_run_that_is_due_leaves_a_snapshot_and_stops_the_batch_only_when_it_is_due_again():
    agent, settings, states, slots = stacked([PLAIN] * 3)
    every, far = np.int32([30, 45, 30]), np.full(3, FAR)
    slots = Snapshots(slots.states, np.int32([30, 45, IDLE]), every, np.zeros(3, bool))
    states, slots = advance_stack(agent, settings, states, slots, far, 0, 100)
    updates = int(states.updates[0])
    assert slots.full.tolist() == [True, True, False]
    assert run(PLAIN, updates - 1).episodes < 60 <= states.episodes[0]
    for slot in (0, 1):
        taken, then = take(agent.batching, slots.states, slot), int(slots.states.updates[slot])
        assert run(PLAIN, then - 1, seed=slot).episodes < every[slot] <= taken.episodes
        assert_close(taken, snapshot(run(PLAIN, then, seed=slot)))
        assert states.metrics.updates[slot] == updates - then
    assert states.metrics.updates[2] == updates

    emptied = Snapshots(slots.states, np.int32([60, 90, IDLE]), every, np.zeros(3, bool))
    states, slots = advance_stack(agent, settings, states, emptied, far, updates, 1)
    assert (slots.states.updates[0], states.updates[0], states.metrics.updates[0]) == (updates, updates + 1, 1)


def test_the_refresh_stays_a_branch_under_vmap():
    batched = advance_stack.trace(*stacked([PLAIN] * 3), np.full(3, FAR), 0, 6).jaxpr
    assert str(batched).count(" cond[") >= 2  # the queue and the pool; a mapped predicate would leave none


def test_runs_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match="traced settings"):
        stack_settings([PLAIN, build(rollout=RolloutSettings(envs=4))])
