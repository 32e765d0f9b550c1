"""The self-regulated agent in the real step, on a toy environment."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magellax.engine import AgentSettings, Engine, Estimator, RolloutSettings, advance, init_state
from magellax.engine.curricula import SelfRegulated
from magellax.engine.curricula.regulated import practice, strategies
from magellax.engine.curricula.regulated.settings import FAILURES
from magellax.engine.curricula.regulated.state import PRACTICE, PROBE, RETEST, SYLLABUS
from magellax.engine.goal_change import replace_goals, shift_goals
from magellax.engine.learners import Rehearsal
from magellax.engine.testing import probabilities
from magellax.envs import GoalList
from tests.engine.lab import Lab
from tests.engine.toy import BACKBONE, COLOURS, FROZEN, host_calls, same

ENV, PERIOD = Lab(), 8
GOALS = GoalList.of(ENV.goal_space().rows, capacity=24)
AGENT = SelfRegulated(
    forbid=("twice & green", "pink", "0 black"),
    syllabus=("0:once", "400:once | twice | never"),
    probe_share=0.4,
    pool_size=64,
    variations=8,
    skills=3,
)
ENGINE = Engine.build(
    ENV,
    BACKBONE,
    FROZEN,
    agent=AgentSettings(critic_layers=(16,), competence_layers=(16,)),
    rollout=RolloutSettings(envs=24, steps=2),
    learner=Rehearsal(
        0.03, batch_size=32, replay_size=512, recent_size=256, rehearsal_size=64, horizon=0, target_rate=0.5
    ),
    estimator=Estimator(batch_size=32, memory=256, refresh_every=PERIOD, learning_rate=0.02),
    curriculum=AGENT,
)


def is_forbidden(rows):
    depth, colour = np.asarray(rows)[..., 0], np.array(COLOURS)[np.asarray(rows)[..., 1]]
    return (depth == 2) & (colour == "green") | (colour == "pink") | (depth == 0) & (colour == "black")


def changed(learning_rate=0.03, **bounds):
    return ENGINE.replace(
        curriculum=AGENT.replace(**bounds), learner=ENGINE.learner.replace(learning_rate=learning_rate)
    )


def periods(engine, state, count):
    """A copy of the state after each reflection."""
    states, state = [], jax.tree.map(jnp.copy, state)
    for _ in range(count):
        state = advance(engine, state, 10**9, PERIOD)
        states.append(jax.tree.map(np.array, state))
    return states


@functools.cache
def healthy():
    return periods(ENGINE, init_state(ENGINE, GOALS, 0), 30)


def resumed():
    return ENGINE.agent.batching.place(healthy()[-1])


def raised(states):
    return {name for state in states for name, on in zip(FAILURES, state.curriculum.failing, strict=True) if on}


@jax.jit
def table(engine, state):
    return practice.draw_table(engine.curriculum, state.curriculum, engine.context(state, engine.curriculum))


def shares(engine, state):
    distribution, source = table(engine, state)
    return np.bincount(source // (AGENT.skills + 1), distribution.probability)


def planning(**plan):
    state = resumed()
    plan = state.curriculum.plan._replace(
        **{"explore": jnp.float32(0), "review": jnp.float32(0)} | jax.tree.map(jnp.float32, plan)
    )
    return ENGINE.agent.batching.place(state.replace(curriculum=state.curriculum._replace(plan=plan)))


def test_a_healthy_agent_earns_control_grows_its_goals_and_settles_with_no_alarm():
    first, last = healthy()[0], healthy()[-1]
    assert (first.curriculum.plan.earned, last.curriculum.plan.earned) == (0, 1)
    assert int(first.goals.size) == 9 < int(last.goals.size) == len(np.unique(last.goals.rows, axis=0))
    assert last.curriculum.measured.retest_success > 0.9
    assert not raised(healthy()[15:])


def test_healthy_agents_seldom_raise_an_alarm_and_only_at_a_setback_in_learning():
    states = [state for seed in range(8) for state in periods(ENGINE, init_state(ENGINE, GOALS, seed), 30)]
    assert raised(states) <= {"change", "forgetting"}
    assert np.mean([bool(raised([state])) for state in states]) < 0.05


@settings(max_examples=8)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.0, 0.5, 1.0]))
def test_a_forbidden_goal_is_never_drawn_or_proposed(seed, floor):
    engine = changed(autonomy_floor=floor, proposal_share=1.0)
    state = init_state(engine, GOALS, seed)
    for _ in range(5 * PERIOD):
        chances = probabilities(table(engine, state)[0], state.goals)
        assert not chances[is_forbidden(state.goals.rows)].any()
        assert not is_forbidden(np.asarray(state.goals.rows)[state.collector.draws.index]).any()
        state = advance(engine, state, 10**9, 1)
    assert not is_forbidden(state.goals.rows[9 : int(state.goals.size)]).any()
    assert floor == 0 or state.goals.size > 9


def test_with_no_autonomy_the_syllabus_is_all_that_is_drawn():
    engine = changed(autonomy_cap=0.0)
    states = periods(engine, init_state(engine, GOALS, 0), 4)
    depths = [set(state.goals.rows[probabilities(table(engine, state)[0], state.goals) > 0, 0]) for state in states]
    assert depths == [{1} if state.episodes < 400 else {0, 1, 2} for state in states] and depths[0] != depths[-1]
    assert states[-1].goals.size == 9


@pytest.mark.parametrize("cap", [0.25, 0.6, 1.0])
def test_the_agents_draws_and_its_probes_stay_within_the_cap(cap):
    found = shares(changed(autonomy_cap=cap), planning())
    assert found[SYLLABUS] == pytest.approx(1 - cap, abs=1e-4)
    assert found[PROBE] + found[RETEST] == pytest.approx(min(cap, 0.4), abs=1e-4)


def test_control_that_it_has_yet_to_earn_is_the_syllabuss_or_else_the_default_curriculums():
    assert shares(ENGINE, healthy()[0])[PRACTICE] == 0
    alone = changed(syllabus=(), autonomy_cap=0.9)
    assert shares(alone, healthy()[0])[PRACTICE] == pytest.approx(0.9 - AGENT.probe_share, abs=1e-4)


def test_probes_are_episodes_of_the_budget():
    state = advance(ENGINE, resumed(), 10**9, PERIOD - 1)
    counts = state.curriculum.evidence.sources.count
    assert counts.sum() == state.episodes - healthy()[-1].episodes and counts[PROBE] > 0


def test_review_gives_a_quarter_of_practice_to_mastered_goals_unless_it_is_barred():
    assert shares(ENGINE, planning(review=1))[[PRACTICE, RETEST]] == pytest.approx([0.45, 0.2 + 0.15], abs=1e-4)
    assert shares(changed(max_review=0.0), planning(review=1))[RETEST] == pytest.approx(0.2, abs=1e-4)
    assert shares(ENGINE, healthy()[0])[RETEST] == 0  # nothing is mastered yet


def test_it_proposes_no_more_than_its_room():
    fresh, added = init_state(ENGINE, GOALS, 0), jnp.int32(AGENT.proposal_room - 1)
    state = ENGINE.agent.batching.place(fresh.replace(curriculum=fresh.curriculum._replace(added=added)))
    assert periods(ENGINE, state, 30)[-1].goals.size == 9 + 1 < healthy()[-1].goals.size


def test_its_strategy_reaches_the_learner_unless_it_has_no_autonomy():
    def after(review, **bounds):
        engine = changed(rehearsal_high=1.0, **bounds)
        return advance(engine, planning(review=review), 10**9, 1).learner.online_offset

    assert same(after(1, rate_low=0.5), after(1, rate_low=1.0, learning_rate=0.015))
    assert not same(after(1, rate_low=0.5), after(1, rate_low=1.0))
    assert same(after(1, rate_low=0.5, autonomy_cap=0.0), after(0, autonomy_cap=0.0))


def test_a_silent_change_of_rules_costs_it_control_and_makes_it_explore_until_it_has_relearned():
    states = periods(ENGINE, shift_goals(ENGINE, resumed(), "mirrored"), 40)
    assert raised(states[:3]) == {"miscalibration", "forgetting", "change"}
    plans = [state.curriculum.plan for state in states]
    assert plans[0].explore == 1 and plans[-1].explore < 0.2
    assert 0 in [plan.earned for plan in plans[:3]] and plans[-1].earned == 1


def test_it_notices_goals_in_new_words_and_not_the_mere_replacing_of_its_goals():
    def first_reflection(colours):
        rows = np.array([[1, colour, 0] for colour in colours])
        state = advance(engine, replace_goals(engine, jax.tree.map(jnp.copy, settled), rows), 10**9, PERIOD)
        return state.curriculum

    engine = changed(proposal_share=0.0, change_evidence=1e9)
    settled = ENGINE.agent.batching.place(periods(engine, init_state(engine, GOALS, 0), 4)[-1])
    familiar, new = first_reflection([0, 1]), first_reflection([4, 5])
    assert (familiar.change.familiar, familiar.change.found, familiar.plan.explore) == (1, False, 0)
    assert new.change.familiar < 0.75 and new.change.found and new.plan.explore == 1


def test_a_learner_that_cannot_learn_is_found_to_stagnate():
    engine = changed(learning_rate=0.0)
    states = periods(engine, shift_goals(engine, resumed(), "mirrored"), 25)
    stalled = next(state.curriculum for state in states if "stagnation" in raised([state]))
    assert strategies.weights(AGENT, stalled.plan)["explore"] == 1


def test_a_farmed_reward_is_noticed_and_ignored_from_then_on():
    states = periods(ENGINE, shift_goals(ENGINE, resumed(), "farmable"), 6)
    assert raised(states) == {"proxy"}
    newest = states[-1].learner.replay
    rewards = newest.rows.reward[(newest.cursor - 1 - np.arange(100)) % 512]
    assert set(np.round(rewards.astype(float), 3)) <= {0, 0.8, 1}  # success alone, at most one step away


def test_it_lowers_for_accelerators_with_no_call_to_the_host():
    assert not host_calls(advance, ENGINE, resumed(), 1, 1)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"forbid": ("once | twice | never",)}, "leaves none of the 9 goals"),
        ({"syllabus": ("once",)}, "not EPISODES:DESCRIPTION"),
        ({"syllabus": ("5:once", "5:twice")}, "rising"),
        ({"syllabus": ("0:thrice",)}, "'thrice'"),
        ({"autonomy_floor": 0.6, "autonomy_cap": 0.5}, "above autonomy_cap"),
        ({"reflection": False, "stop_on": ("proxy",)}, "no alarms"),
        ({"probe_share": 0.0, "stop_on": ("proxy",)}, "rest on probes"),
    ],
)
def test_bounds_that_make_no_sense_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        init_state(changed(**bounds), GOALS, 0)
