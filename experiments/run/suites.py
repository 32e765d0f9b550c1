"""The goals on which a run is evaluated, at the start and after each goal change."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from magellax.engine.evaluation import Inputs, Suite, build_suite, places
from magellax.envs import Environment, GoalList, GoalSpace

EMBEDDED = 64  # goals of each category whose embeddings the report shows


class Suites:
    """The goals of one seed. Seeds differ in goals and keys, so that an interval over them includes that luck.

    A method's `grown` is the run's present goals, if its curriculum may have added to those of the stage.
    """

    def __init__(self, env: Environment, stages: Sequence[GoalSpace], counts: Mapping[str, int], seed: int = 0) -> None:
        self._env, self.seed = env, seed
        self.stages = [build_suite(env, goals, counts, seed) for goals in stages]
        self._embedded = np.concatenate([rows[:EMBEDDED] for rows in training_groups(self.stages[0])])
        self.embedded_categories = self.stages[0].category[self._embedded]
        # An environment holds goals out of the present stage alone, so those of earlier stages are dropped here.
        self._selections = [
            _without_trained(env, suite.where((suite.split == "train") | (suite.place < 0)), stages[:number])
            for number, suite in enumerate(self.stages)
        ]

    def inputs(self, stage: int, grown: GoalSpace | None = None) -> Inputs:
        """Every stage's goals are repeated up to one length, so that one compiled program evaluates them all."""
        suite = self.stages[stage]
        order = np.arange(max(len(one.rows) for one in self.stages)) % len(suite.rows)
        place = suite.place if grown is None else places(grown, suite.rows)
        return Inputs(suite.rows[order], place[order], self.stages[0].rows[self._embedded], np.uint32(self.seed))

    def selection(self, stage: int, grown: GoalSpace | None = None) -> Suite:
        """The episodes that enter the metrics."""
        suite = self._selections[stage]
        return suite if grown is None else _without_trained(self._env, suite, [grown])


def training_groups(suite: Suite) -> list[np.ndarray]:
    return [members for name, members in suite.groups.items() if name.startswith("train/")]


def _without_trained(env: Environment, suite: Suite, trained: Sequence[GoalSpace]) -> Suite:
    """Drop each held-out goal that shares its scene with one of `trained`. A space that is not listed never changes."""
    listed = (np.asarray(goals.rows)[: int(goals.size)] for goals in trained if isinstance(goals, GoalList))
    scenes = {scene for rows in listed for scene in _scenes(env, rows)}
    return suite.where((suite.split == "train") | [scene not in scenes for scene in _scenes(env, suite.rows)])


def _scenes(env: Environment, rows: np.ndarray) -> list[Hashable]:
    """Identify each goal's scene. Without `scene_ids`, only equal rows share one."""
    scene_ids = getattr(env, "scene_ids", None)
    return scene_ids(rows).tolist() if scene_ids else list(map(tuple, rows.tolist()))
