"""Which held-out goals count, once a run's goals have changed or grown."""

import numpy as np
import pytest

from magellax.envs import BabyAIText, GoalList, LittleZoo
from magellax.envs.little_zoo import TaskZoo
from magellax.envs.reasoning import Reasoning
from magellax.experiments.run.suites import Suites
from tests.envs.corridor import Corridor
from tests.envs.test_unseen_scenes import scenes

ENV, COUNTS = LittleZoo(), {"train": 4, "unseen_scenes": 32, "unseen_objects": 4}


def test_a_goal_that_the_agent_adds_takes_its_scene_out_in_any_order():
    goals = ENV.goal_space("500")
    suites = Suites(ENV, [goals], COUNTS)
    suite = suites.stages[0]
    added = suite.rows[suite.split == "unseen_scenes"][::8, [0, 1, 3, 4, 5, 2]]
    kept = suites.selection(0, GoalList.of(np.concatenate([goals.rows, added]), capacity=600))
    assert kept.episodes.tolist() == [i for i, scene in enumerate(scenes(suite.rows)) if scene not in scenes(added)]
    assert np.array_equal(kept.rows, suite.rows[kept.episodes])
    assert len(kept.episodes) <= len(suite.rows) - 20 and len(suites.selection(0, goals).episodes) == len(suite.rows)


def test_the_scenes_of_replaced_goals_stay_out():
    stages = [ENV.goal_space(name) for name in ("25k", "unseen-objects", "500")]
    suites = Suites(ENV, stages, COUNTS)
    for stage in (1, 2):
        suite, trained = suites.stages[stage], {scene for goals in stages[:stage] for scene in scenes(goals.rows)}
        repeated = np.array([scene in trained for scene in scenes(suite.rows)]) & (suite.split != "train")
        assert repeated.any()
        for grown in (None, stages[stage]):
            assert np.array_equal(suites.selection(stage, grown).episodes, np.flatnonzero(~repeated))


def test_without_scene_ids_only_the_same_goal_leaves_and_an_empty_category_goes():
    env = Corridor()
    suites = Suites(env, [env.goal_space()], {"train": 2, "unseen_scenes": 2})
    kept = suites.selection(0, GoalList.of(np.array([[1], [2], [4], [5], [3]])))
    assert list(kept.groups) == ["train/near", "train/impossible", "unseen_scenes/impossible"]


@pytest.mark.parametrize(
    ("env", "name"), [(ENV, "500"), (TaskZoo(), "grasp_door"), (BabyAIText(), "goto,levels=50"), (Reasoning(), None)]
)
def test_each_seed_has_its_own_goals_in_one_shape(env, name):
    goals, counts = [env.goal_space(name)], dict(zip(getattr(env, "splits", COUNTS), COUNTS.values(), strict=False))
    first, again, other = (Suites(env, goals, counts, seed).stages[0] for seed in (1, 1, 2**32 - 1))
    assert np.array_equal(first.rows, again.rows) and np.array_equal(first.category, other.category)
    for split in list(counts)[:2]:
        assert not np.array_equal(first.rows[first.split == split], other.rows[other.split == split])


def test_seeds_do_not_share_their_held_out_levels():
    env = BabyAIText()
    found = (env.evaluation_goals(env.goal_space("goto,levels=50"), COUNTS, seed) for seed in (0, 1))
    first, second = ({*splits["unseen_scenes"][:, -1]} for splits in found)
    assert len(first | second) == 2 * COUNTS["unseen_scenes"] and min(first | second) > 50


def test_no_seed_holds_out_a_scene_of_a_task_that_is_yet_to_come():
    env = TaskZoo()
    held_out = env.evaluation_goals(env.goal_space("grasp_door"), COUNTS, 7)["unseen_scenes"]
    assert not np.isin(env.scene_ids(held_out), env.scene_ids(np.asarray(env.goal_space("all").rows))).any()
