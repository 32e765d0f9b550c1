"""The goals on which a run is evaluated, at the start and after each goal change."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from magellax.engine.evaluation import Suite, build_suite, places
from magellax.envs import Environment, GoalSpace

EMBEDDED = 64  # goals of each category whose embeddings the report shows


class Selection(NamedTuple):
    """The episodes of a padded suite that enter the metrics, grouped by split and category."""

    episodes: np.ndarray  # indices into the padded suite
    suite: Suite  # only those episodes
    groups: dict[str, np.ndarray]  # indices into `suite`, for each "<split>/<category>"
    splits: dict[str, np.ndarray]


class Suites:
    def __init__(self, env: Environment, stages: Sequence[GoalSpace], counts: Mapping[str, int]) -> None:
        self.stages = [build_suite(env, goals, counts) for goals in stages]
        # Pad each stage's rows and goal indices to one length, by repetition. Episodes are independent.
        order = np.arange(max(len(suite.rows) for suite in self.stages))
        self.padded = [(one.rows[order % len(one.rows)], one.place[order % len(one.rows)]) for one in self.stages]
        first = self.stages[0]
        embedded = np.concatenate([rows[:EMBEDDED] for rows in training_groups(first.episodes_by_group())])
        self.embedded_rows, self.embedded_categories = first.rows[embedded], first.category[embedded]
        self._selections = [select(suite, suite.place) for suite in self.stages]

    def inputs(self, stage: int, grown: GoalSpace | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the padded rows and their goal indices. Pass `grown` if the curriculum has added goals."""
        rows, place = self.padded[stage]
        return rows, place if grown is None else places(grown, rows)

    def selection(self, stage: int, place: np.ndarray) -> Selection:
        return self._selections[stage] if place is self.padded[stage][1] else select(self.stages[stage], place)


def select(suite: Suite, place: np.ndarray) -> Selection:
    # Drop held-out goals that the curriculum has since added to training. The train split is always kept.
    episodes = np.flatnonzero((suite.split == "train") | (place[: len(suite.rows)] < 0))
    kept = Suite(*(column[episodes] for column in suite))
    splits = {str(split): np.flatnonzero(kept.split == split) for split in dict.fromkeys(kept.split)}
    return Selection(episodes, kept, kept.episodes_by_group(), splits)


def training_groups(groups: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [episodes for name, episodes in groups.items() if name.startswith("train/")]
