"""Evaluating a town: success, counts of thoughts, self-scores, and the trajectory of one world."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.collectors.base import Actor
from magellax.engine.collectors.town.lives import Story, live, world_keys
from magellax.engine.collectors.town.settings import MindSettings
from magellax.envs.town.words import SCORES

WORLDS_PER_BATCH = 4  # worlds per batch, as a multiple of the micro-batch. More would only cost memory


class TownEvaluation(NamedTuple):
    """All but `first` have a leading [worlds] axis. Counts are summed over people."""

    success: jax.Array  # bool[worlds, people]
    calls: jax.Array
    insights: jax.Array
    revisions: jax.Array  # answers that were adopted as a strategy
    changes: jax.Array  # revisions that replaced a different strategy
    scores: jax.Array  # [worlds, 2, cycles, SCORES]: score counts in failed (0) and successful (1) lives
    first: Story  # of world 0, with no leading axis


def evaluate_worlds(actor: Actor, settings: MindSettings, count: int, key: jax.Array) -> TownEvaluation:
    def count_up(numbers: jax.Array) -> TownEvaluation:
        story = live(actor, settings, world_keys(key, numbers)).story
        cycles, success = story.cycles, story.success[:, None, :, None]
        given = cycles.score[..., None] == 1 + jnp.arange(SCORES)
        thought = cycles.calls, cycles.insight.any(axis=-1), cycles.answer.any(axis=-1), cycles.changed
        calls, insights, revisions, changes = (x.sum(axis=(1, 2)) for x in thought)
        scores = jnp.stack([(given & (success == succeeded)).sum(axis=2) for succeeded in (False, True)], axis=1)
        first = jax.tree.map(lambda x: x[0], story)
        return TownEvaluation(story.success, calls, insights, revisions, changes, scores, first)

    rounds = -(-count // (WORLDS_PER_BATCH * actor.agent.batching.micro_batch))
    *sums, first = jax.lax.map(count_up, jnp.arange(rounds * -(-count // rounds)).reshape(rounds, -1))
    return TownEvaluation(*(x.reshape(-1, *x.shape[2:])[:count] for x in sums), jax.tree.map(lambda x: x[0], first))  # type: ignore[call-arg]


def mind_metrics(evaluation: TownEvaluation) -> dict[str, float]:
    """Return the `mind/*` metrics. Counts are means per life."""
    people = evaluation.success.shape[1]
    counts = {name: getattr(evaluation, name) for name in ("calls", "insights", "revisions", "changes")}
    line = {f"mind/{name}": float(np.mean(values) / people) for name, values in counts.items()}
    by_cycle = np.asarray(evaluation.scores, float).sum(axis=0)
    failed, succeeded = by_cycle.sum(axis=1)
    for score in np.flatnonzero(failed + succeeded):
        line[f"mind/share_of_scores/{score + 1}"] = (failed + succeeded)[score] / (failed + succeeded).sum()
        line[f"mind/success_after_score/{score + 1}"] = succeeded[score] / (failed + succeeded)[score]
    if failed.any() and succeeded.any():
        line["mind/score_auc"] = area_under_roc(*by_cycle)
    return {name: float(value) for name, value in line.items()}


def area_under_roc(failed: np.ndarray, succeeded: np.ndarray) -> float:
    """The chance that a score from a successful life is above one from a failed life. A tie counts half.

    Both are counts [cycles, SCORES]. Scores are compared within a cycle: the dead give no late scores, so across
    cycles a score that only rose with time would look predictive.
    """
    wins = succeeded * (np.cumsum(failed, axis=1) - failed / 2)
    return float(wins.sum() / (succeeded.sum(axis=1) @ failed.sum(axis=1)))
