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
from magellax.engine.curricula.base import Context, Episodes
from magellax.engine.curricula.regulated import practice
from magellax.engine.curricula.regulated.alarms import TRIES
from magellax.engine.curricula.regulated.knowledge import Outcomes
from magellax.engine.curricula.regulated.reflection import replan
from magellax.engine.curricula.regulated.settings import FAILURES
from magellax.engine.curricula.regulated.state import BY_STRATEGY, PROBE, RETEST, SYLLABUS
from magellax.engine.goal_change import shift_goals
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
    focus=0.55,
    pool_size=64,
    solved_size=32,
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


planned_shares = jax.jit(practice.planned_shares)


@jax.jit
def table(engine, state):
    return practice.draw_table(engine.curriculum, state.curriculum)


def test_a_healthy_agent_earns_control_grows_its_goals_and_settles_with_no_alarm():
    first, last = healthy()[0], healthy()[-1]
    assert (first.curriculum.plan.earned, last.curriculum.plan.earned) == (0, 1)
    assert int(first.goals.size) == 9 < int(last.goals.size) == len(np.unique(last.goals.rows, axis=0))
    assert last.curriculum.measured.retest_success > 0.9
    assert raised(healthy()) <= {"change"} and not raised(healthy()[15:])  # a setback in learning looks like a change


@settings(max_examples=8)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.0, 0.5, 1.0]), st.sampled_from([0.0, 1.0]))
def test_a_forbidden_goal_is_never_drawn_or_proposed(seed, floor, explore):
    engine = changed(autonomy_floor=floor, max_explore=explore, proposal_share=1.0)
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
    assert set(map(float, engine.curriculum.factors(states[-1].curriculum).values())) == {1}


@pytest.mark.parametrize("cap", [0.25, 0.6, 1.0])
def test_the_agents_draws_and_its_probes_stay_within_the_cap(cap):
    distribution, source = table(changed(autonomy_cap=cap), resumed())
    shares = np.bincount(source // (AGENT.skills + 1), distribution.probability)
    assert shares[SYLLABUS] == pytest.approx(1 - cap, abs=1e-4)
    assert shares[PROBE] + shares[RETEST] == pytest.approx(min(cap, 0.4), abs=1e-4)


def test_control_that_it_has_yet_to_earn_is_the_syllabuss_or_else_the_default_curriculums():
    def explored(agent):
        distribution, source = jax.jit(practice.draw_table)(agent, healthy()[0].curriculum)
        return distribution.probability[source // (AGENT.skills + 1) == BY_STRATEGY].sum()

    assert explored(AGENT) == 0
    assert explored(AGENT.replace(syllabus=(), autonomy_cap=0.9)) == pytest.approx(0.9 - AGENT.probe_share, abs=1e-4)
    assert explored(AGENT.replace(syllabus=(), max_explore=0.0)) == 0


def test_probes_are_episodes_of_the_budget():
    state = advance(ENGINE, resumed(), 10**9, PERIOD - 1)
    counts = state.curriculum.evidence.sources.count
    assert counts.sum() == state.episodes - healthy()[-1].episodes and counts[PROBE] > 0


def test_a_banned_strategy_is_never_chosen():
    engine = changed(max_explore=0.0, max_review=0.0)
    for state in periods(engine, resumed(), 4):
        distribution, source = table(engine, state)
        shares = np.bincount(source // (AGENT.skills + 1), distribution.probability)[BY_STRATEGY:]
        assert shares[3] == 0 == planned_shares(engine.curriculum, state.curriculum)[0]


def test_each_strategy_is_credited_with_its_own_episodes_and_earns_its_share():
    state = advance(ENGINE, resumed(), 10**9, PERIOD - 1)
    drawn = state.curriculum.portfolio.outcomes.count - healthy()[-1].curriculum.portfolio.outcomes.count
    assert drawn.sum() / (state.episodes - healthy()[-1].episodes) == pytest.approx(1 - AGENT.probe_share, abs=0.1)

    # With the prior of 50 episodes, the worths are 0, 30/150, 0 and 10/100: a loss calls for practice as a gain does.
    outcomes = Outcomes(*np.float32([[900, 100, 0, 50], [90, 20, 0, 45], [90, 50, 0, 35]]))
    memory = state.curriculum._replace(portfolio=state.curriculum.portfolio._replace(outcomes=outcomes))

    def shares(**bounds):
        return planned_shares(AGENT.replace(focus=0.6, **bounds), memory)

    assert shares() == pytest.approx([0.4 * 0.7, 0.04 + 0.4, 0.04, 0.04 + 0.2], abs=1e-4)
    assert shares(max_progress=0.1)[:2] == pytest.approx([0.62, 0.1], abs=1e-4)
    assert shares(may_choose=("follow_up",))[2] == pytest.approx(0.64)


def test_it_proposes_no_more_than_its_room():
    fresh, added = init_state(ENGINE, GOALS, 0), jnp.int32(AGENT.proposal_room - 1)
    state = ENGINE.agent.batching.place(fresh.replace(curriculum=fresh.curriculum._replace(added=added)))
    assert periods(ENGINE, state, 30)[-1].goals.size == 9 + 1 < healthy()[-1].goals.size


def test_a_strategy_with_nothing_to_draw_is_logged_with_no_share():
    memory = healthy()[0].curriculum  # nothing is mastered yet
    shares = jax.jit(practice.practice_table)(AGENT.replace(may_choose=("review",)), memory).sum(axis=1)
    assert shares[3] == 0 and shares[0] > 0.7 - 1e-6 and shares.sum() == pytest.approx(1)


def test_its_choice_of_rate_reaches_the_learner():
    def after(urgency, **bounds):
        state = resumed()
        memory = state.curriculum._replace(portfolio=state.curriculum.portfolio._replace(urgency=jnp.float32(urgency)))
        return advance(
            changed(rehearsal_low=1.0, rehearsal_high=1.0, **bounds),
            ENGINE.agent.batching.place(state.replace(curriculum=memory)),
            10**9,
            1,
        ).policy

    assert same(after(1, rate_high=2.0), after(0, learning_rate=0.06))
    assert same(after(-1, rate_low=0.5), after(0, learning_rate=0.015))
    assert not same(after(1, rate_high=2.0), after(0))


def test_the_factors_go_low_only_after_every_solved_goal_has_long_been_mastered():
    def urgency(*unmastered):
        memory = healthy()[-1].curriculum
        memory = memory._replace(portfolio=memory.portfolio._replace(urgency=0.0, quiet=0, evidence=0.0))
        for share in unmastered:
            measured = memory.measured._replace(unmastered=np.float32(share))
            memory = jax.jit(replan)(AGENT, memory._replace(measured=measured))
        return float(memory.portfolio.urgency)

    assert urgency(*[0] * 9, 0.01, *[0] * 9) == 0
    assert urgency(*[0] * 11) == pytest.approx(-0.2 - 0.8 * 0.2)


def test_a_goal_that_has_failed_its_retrial_is_neither_followed_up_nor_reviewed():
    memory = healthy()[-1].curriculum
    slot = memory.reached.best.argmax()
    retrial = memory.portfolio.retrial.opened(memory.reached.solved, True)
    retrial = retrial._replace(failures=TRIES * (np.arange(AGENT.solved_size) == slot))
    after = jax.jit(replan)(AGENT, memory._replace(portfolio=memory.portfolio._replace(retrial=retrial)))
    weights = [
        jax.jit(practice.strategies)(AGENT, one)[0][:, len(memory.scored.index) + slot] for one in (memory, after)
    ]
    assert weights[0].sum() > 0 == weights[1].sum()
    assert np.count_nonzero(after.reached.solved.doubt) == np.count_nonzero(memory.reached.solved.doubt) - 1


def test_an_episode_from_before_a_reflection_does_not_bring_its_old_prediction_back():
    memory, agent = healthy()[-1].curriculum, AGENT.replace(forbid=())
    solved = memory.reached.solved
    held, new = solved.index[memory.reached.best.argmax()], np.flatnonzero(solved.doubt == 0)[0]
    yes, source = np.ones(2, bool), np.full(2, BY_STRATEGY * (AGENT.skills + 1))
    episodes = Episodes(yes, np.int32([held, new]), np.float32([0.01, 0.01]), yes, None, np.ones(2), source)
    context = Context(**dict.fromkeys(Context._fields) | {"goals": GOALS})
    after = jax.jit(lambda memory: agent.observe(memory, context, episodes))(memory).reached.solved
    assert after.doubt[held] == solved.doubt[held] < 0.2 and after.doubt[new] == pytest.approx(0.99)


def test_a_silent_change_of_rules_costs_it_trust_and_control_until_it_has_relearned():
    states = periods(ENGINE, shift_goals(ENGINE, resumed(), "mirrored"), 40)
    assert raised(states[:3]) == {"miscalibration", "forgetting", "change"}
    assert states[0].curriculum.portfolio.urgency == 1 > states[-1].curriculum.portfolio.urgency
    plans = [state.curriculum.plan for state in states]
    leading = [planned_shares(AGENT, state.curriculum).argmax() for state in states[:3]]
    assert (0, 0.25, 3) in [(plan.earned, plan.trust, one) for plan, one in zip(plans, leading, strict=False)]
    assert (plans[-1].earned, plans[-1].trust) == (1, 1)


def test_a_learner_that_cannot_learn_is_found_to_stagnate():
    engine = changed(learning_rate=0.0)
    states = periods(engine, shift_goals(engine, resumed(), "mirrored"), 25)
    stalled = next(state.curriculum for state in states if "stagnation" in raised([state]))
    assert not stalled.portfolio.outcomes.count.any()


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
        ({"may_choose": ()}, "names no strategy"),
    ],
)
def test_bounds_that_make_no_sense_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        init_state(changed(**bounds), GOALS, 0)
