"""The goals on which a run is evaluated, at the start and after each goal change."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from magellax.engine.evaluation import Suite, build_suite, places
from magellax.envs import Environment, GoalList, GoalSpace

EMBEDDED = 64  # goals of each category whose embeddings the report shows


class Selection(NamedTuple):
    """The episodes of a padded suite that enter the metrics, grouped by split and category."""

    episodes: np.ndarray  # indices into the padded suite
    suite: Suite  # only those episodes
    groups: dict[str, np.ndarray]  # indices into `suite`, for each "<split>/<category>"
    splits: dict[str, np.ndarray]


class Suites:
    """The goals of one seed. Seeds differ in goals and keys, so that an interval over them includes that luck."""

    def __init__(self, env: Environment, stages: Sequence[GoalSpace], counts: Mapping[str, int], seed: int = 0) -> None:
        self.seed = np.uint32(seed)
        self.stages = [build_suite(env, goals, counts, seed) for goals in stages]
        # Pad each stage's rows and goal indices to one length, by repetition. Episodes are independent.
        order = np.arange(max(len(suite.rows) for suite in self.stages))
        self.padded = [(one.rows[order % len(one.rows)], one.place[order % len(one.rows)]) for one in self.stages]
        first = self.stages[0]
        embedded = np.concatenate([rows[:EMBEDDED] for rows in training_groups(first.episodes_by_group())])
        self.embedded_rows, self.embedded_categories = first.rows[embedded], first.category[embedded]
        self._env, self._selections = env, []
        earlier: set[Hashable] = set()
        for stage, suite in enumerate(self.stages):
            earlier |= trained_scenes(env, stages[stage - 1]) if stage else set()
            self._selections.append(select(env, suite, earlier))

    def inputs(self, stage: int = 0, grown: GoalSpace | None = None) -> tuple[Any, ...]:
        """Return the padded rows, their goal indices, the rows to embed and the seed.

        Pass `grown` if the curriculum has added goals.
        """
        rows, place = self.padded[stage]
        return rows, place if grown is None else places(grown, rows), self.embedded_rows, self.seed

    def selection(self, stage: int, grown: GoalSpace | None) -> Selection:
        """Return the episodes that count. A held-out goal leaves once the curriculum has added one with its scene."""
        if grown is None:
            return self._selections[stage]
        episodes, suite, *_ = self._selections[stage]
        added = _among(self._env, suite.rows, trained_scenes(self._env, grown))
        return _selection(self.stages[stage], episodes[(suite.split == "train") | ~added])


def select(env: Environment, suite: Suite, earlier: set[Hashable]) -> Selection:
    """Keep the train split, and the held-out goals that are not trained on now.

    The environment knows only the present goals, so the scenes of `earlier` goals leave it here.
    """
    repeated = _among(env, suite.rows, earlier)
    return _selection(suite, np.flatnonzero((suite.split == "train") | ((suite.place < 0) & ~repeated)))


def narrowed(selection: Selection, kept: np.ndarray) -> Selection:
    """Keep the episodes that bool[episodes] marks."""
    return _selection(selection.suite, np.flatnonzero(kept))._replace(episodes=selection.episodes[kept])


def trained_scenes(env: Environment, *stages: GoalSpace) -> set[Hashable]:
    """Collect the scenes of these goal spaces. One that is not listed never changes or grows, and adds none."""
    listed = (np.asarray(goals.rows)[: int(goals.size)] for goals in stages if isinstance(goals, GoalList))
    return {scene for rows in listed for scene in _scenes(env, rows)}


def _scenes(env: Environment, rows: np.ndarray) -> list[Hashable]:
    """Identify each goal's scene. Without `scene_ids`, only equal rows share one."""
    scene_ids = getattr(env, "scene_ids", None)
    return scene_ids(rows).tolist() if scene_ids else list(map(tuple, rows.tolist()))


def _among(env: Environment, rows: np.ndarray, scenes: set[Hashable]) -> np.ndarray:
    return np.array([scene in scenes for scene in _scenes(env, rows)], bool)


def _selection(suite: Suite, episodes: np.ndarray) -> Selection:
    kept = Suite(*(column[episodes] for column in suite))
    splits = {str(split): np.flatnonzero(kept.split == split) for split in dict.fromkeys(kept.split)}
    return Selection(episodes, kept, kept.episodes_by_group(), splits)


def training_groups(groups: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [episodes for name, episodes in groups.items() if name.startswith("train/")]
