import jax
import numpy as np
import pytest

from magellax.engine import Estimator, RolloutSettings, advance
from magellax.engine.curricula import EKOnlineALP, OnlineALP, Progress
from magellax.engine.goal_change import branch_state, extend_goals, replace_goals
from magellax.envs import GoalList, GoalProduct, LittleZoo
from tests.engine.toy import GOALS, KNOWN, PLAIN, UNSEEN, WATCHED, run, same, trained


def listed(state):
    return np.asarray(state.goals.rows)[: int(state.goals.size)].tolist()


def seen(memory):
    return np.asarray(memory.records.evidence.seen)


def test_extending_keeps_what_is_known_and_adds_each_goal_once():
    before = trained()
    compiled = advance._cache_size()
    state = extend_goals(WATCHED, before, np.concatenate([UNSEEN[[3, 2, 3]], KNOWN[:9]]))
    assert listed(state) == [*KNOWN.tolist(), *UNSEEN[[3, 2]].tolist()]
    assert same((state.collector, state.learner), (before.collector, before.learner))
    assert same(state.watchers["online-alp"], before.watchers["online-alp"])
    state = run(WATCHED, 30, state)
    assert seen(state.watchers["online-alp"])[12:14].all() and not seen(state.watchers["online-alp"])[14:].any()
    assert advance._cache_size() == compiled


def test_extending_by_known_goals_changes_nothing():
    assert same(extend_goals(WATCHED, trained(), KNOWN[:3]), trained())


def test_replacing_restarts_episodes_and_forgets_goals_but_not_groups():
    before = trained()
    compiled = advance._cache_size()
    state = replace_goals(WATCHED, before, UNSEEN[[0, 2, 4, 2]])
    assert listed(state) == UNSEEN[[0, 2, 4]].tolist()
    assert same(state.collector.states, np.c_[UNSEEN[[0, 2, 4]][state.collector.draws.index], np.zeros(8)])
    assert same((state.policy, state.estimator), (before.policy, before.estimator))
    assert not seen(state.watchers["online-alp"]).any() and not state.curriculum.real.any()
    assert same(state.watchers["ek-online-alp"].records, before.watchers["ek-online-alp"].records)
    assert same(state.watchers["ek-eval-alp"].counters, before.watchers["ek-eval-alp"].counters)

    state = run(WATCHED, 10, state)
    assert seen(state.watchers["online-alp"])[:3].sum() == state.episodes - before.episodes > 0
    assert advance._cache_size() == compiled


def test_a_dropped_episode_is_not_credited_with_the_next_ones_reward():
    before = jax.device_get(trained().learner.waiting)
    after = jax.device_get(replace_goals(WATCHED, trained(), UNSEEN).learner.waiting)
    finished = np.stack([before.outcome.done.any(axis=0), before.outcome.done[1]])
    assert finished.any() and not finished.all()
    assert same(after.text.offered.any(axis=-1), finished)
    assert same(*jax.tree.map(lambda x: x[finished], (before, after)))


@pytest.mark.parametrize(
    ("change", "rows", "message"),
    [
        (extend_goals, UNSEEN, r"18 goals do not fit in this run's capacity of 16 \(it holds 12 now\)"),
        (replace_goals, np.concatenate([KNOWN, UNSEEN]), "18 goals do not fit"),
        (replace_goals, UNSEEN[:0], "at least one row"),
        (replace_goals, UNSEEN[0], r"shape \[goals, 2\]"),
        (extend_goals, UNSEEN / 2, "must be integers"),
        (extend_goals, [[1, 9]], "not a goal of Doors"),
    ],
)
def test_bad_goals_are_refused(change, rows, message):
    with pytest.raises(ValueError, match=message):
        change(WATCHED, trained(), rows)


@pytest.mark.parametrize("change", [replace_goals, extend_goals])
def test_a_space_that_is_not_listed_cannot_change(change):
    with pytest.raises(ValueError, match=r"not listed.*branch_state"):
        change(WATCHED, trained().replace(goals=GoalProduct((3, 4))), UNSEEN)


@pytest.mark.slow
def test_a_branch_with_the_same_sampler_and_goals_is_the_run_itself():
    branch = branch_state(PLAIN, trained(), GOALS, parent=WATCHED)
    assert same(run(PLAIN, 10, branch), run(PLAIN, 160))
    assert trained().updates == 150  # consuming the branch has left its parent whole


def test_a_branch_to_or_from_a_curriculum_that_tags_its_draws_restarts_the_episodes():
    tagging = PLAIN.replace(curriculum=Progress(pool_size=8))
    there = branch_state(tagging, trained(), parent=WATCHED)
    back = branch_state(PLAIN, there, parent=tagging)
    assert there.collector.draws.source is not None and back.collector.draws.source is None
    assert trained().collector.steps.any() and not there.collector.steps.any() and same(back.policy, trained().policy)


def test_a_watcher_takes_over_with_its_memory_and_a_newcomer_has_none():
    """The paper's Q4, on a list of another capacity."""
    engine = PLAIN.replace(
        curriculum=EKOnlineALP(epsilon_end=0.1), watchers={"same": OnlineALP(), "other": OnlineALP(window=7)}
    )
    before = trained()
    state = branch_state(engine, before, GoalList.of(UNSEEN), parent=WATCHED)
    assert same(state.curriculum.records, before.watchers["ek-online-alp"].records)
    assert state.curriculum.groups.sizes.tolist() == [2, 2, 2]
    assert seen(state.watchers["same"]).tolist() == seen(state.watchers["other"]).tolist() == [0] * 6
    assert (state.collector.states[:, 1] >= 4).all()
    for part in ("policy", "estimator", "key", "updates", "episodes"):
        assert same(getattr(state, part), getattr(before, part))
    assert same(state.learner.replay, before.learner.replay)


def test_a_branch_onto_a_longer_list_keeps_each_goals_record():
    engine = PLAIN.replace(curriculum=OnlineALP(), watchers={"other": OnlineALP(window=7)})
    state = branch_state(engine, trained(), GoalList.of(np.concatenate([KNOWN, UNSEEN])), parent=WATCHED)
    assert seen(state.curriculum).tolist() == [*seen(trained().watchers["online-alp"]), 0, 0]
    assert not seen(state.watchers["other"]).any() and same(state.collector, trained().collector)


@pytest.mark.parametrize(
    ("parts", "goals", "message"),
    [
        ({"env": LittleZoo()}, None, "keep its parent's environment"),
        ({"rollout": RolloutSettings(envs=4)}, None, "the same rollout settings"),
        ({"estimator": Estimator(memory=9)}, None, "the same estimator settings"),
        ({}, GoalProduct((3, 10**6)), "keeps a record for every goal"),
    ],
)
def test_a_branch_that_cannot_carry_the_state_is_refused(parts, goals, message):
    with pytest.raises(ValueError, match=message):
        branch_state(PLAIN.replace(**parts), trained(), goals, parent=WATCHED)
