"""Which held-out goals count, once a run's goals have changed or grown."""

import numpy as np

from magellax.envs import GoalList, LittleZoo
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
    assert np.array_equal(kept.suite.rows, suite.rows[kept.episodes])
    assert len(kept.episodes) <= len(suite.rows) - 20 and len(suites.selection(0, goals).episodes) == len(suite.rows)


def test_the_scenes_of_replaced_goals_stay_out():
    stages = [ENV.goal_space(name) for name in ("25k", "unseen-objects", "500")]
    suites, trained = Suites(ENV, stages, COUNTS), set(scenes(stages[0].rows))
    for stage in (1, 2):
        suite = suites.stages[stage]
        repeated = np.array([scene in trained for scene in scenes(suite.rows)]) & (suite.split == "unseen_scenes")
        assert repeated.any()
        for grown in (None, stages[stage]):
            assert np.array_equal(suites.selection(stage, grown).episodes, np.flatnonzero(~repeated))


def test_without_scene_ids_only_the_same_goal_leaves_and_an_empty_category_goes():
    env = Corridor()
    suites = Suites(env, [env.goal_space()], {"train": 2, "unseen_scenes": 2})
    kept = suites.selection(0, GoalList.of(np.array([[1], [2], [4], [5], [3]])))
    assert list(kept.groups) == ["train/near", "train/impossible", "unseen_scenes/impossible"]
