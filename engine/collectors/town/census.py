"""Evaluating a town: how its lives ended, how they were thought about, and one world's whole story."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.collectors.town.faculties import Faculties
from magellax.engine.collectors.town.lives import Story, live, world_keys
from magellax.engine.collectors.town.settings import MindSettings
from magellax.envs.town import Town
from magellax.envs.town.words import SCORES

AT_ONCE = 4  # times the micro-batch, in worlds. More would only hold more memory streams


class Census(NamedTuple):
    """All but `first` start with [worlds], and are sums over each world's people."""

    successes: jax.Array
    calls: jax.Array
    insights: jax.Array
    revisions: jax.Array  # low scores that were answered
    changes: jax.Array  # those that replaced another strategy
    scores: jax.Array  # [worlds, 2, cycles, SCORES]: how often each was given in a life that ended badly, and well
    first: Story  # of world 0, with no leading axis


def take_census(town: Town, settings: MindSettings, faculties: Faculties, count: int, key: jax.Array) -> Census:
    def count_up(numbers: jax.Array) -> Census:
        story = live(town, settings, faculties, world_keys(key, numbers)).story
        cycles, ended_well = story.cycles, story.success[:, None, :, None]
        given = cycles.score[..., None] == 1 + jnp.arange(SCORES)
        thought = cycles.calls, cycles.insight.any(axis=-1), cycles.answer.any(axis=-1), cycles.changed
        calls, insights, revisions, changes = (x.sum(axis=(1, 2)) for x in thought)
        scores = jnp.stack([(given & (ended_well == well)).sum(axis=2) for well in (False, True)], axis=1)
        first = jax.tree.map(lambda x: x[0], story)
        return Census(story.success.sum(axis=1), calls, insights, revisions, changes, scores, first)

    rounds = -(-count // (AT_ONCE * faculties.agent.batching.micro_batch))
    *sums, first = jax.lax.map(count_up, jnp.arange(rounds * -(-count // rounds)).reshape(rounds, -1))
    return Census(*(x.reshape(-1, *x.shape[2:])[:count] for x in sums), jax.tree.map(lambda x: x[0], first))  # type: ignore[call-arg]


def summarize_census(census: Census, people: int) -> dict[str, float]:
    """Under the names of a metrics line. Counts are for one life."""
    counts = {name: getattr(census, name) for name in ("calls", "insights", "revisions", "changes")}
    line = {f"mind/{name}": float(np.mean(values) / people) for name, values in counts.items()}
    by_cycle = np.asarray(census.scores, float).sum(axis=0)
    badly, well = by_cycle.sum(axis=1)
    for score in np.flatnonzero(badly + well):
        line[f"mind/share_of_scores/{score + 1}"] = (badly + well)[score] / (badly + well).sum()
        line[f"mind/success_after_score/{score + 1}"] = well[score] / (badly + well)[score]
    if badly.any() and well.any():
        line["mind/score_auc"] = area_under_roc(*by_cycle)
    return {name: float(value) for name, value in line.items()}


def area_under_roc(badly: np.ndarray, well: np.ndarray) -> float:
    """The chance that a score from a life that ended well is above one from a life that did not. A tie counts half.

    Each is counts [cycles, SCORES]. Only scores of one cycle are compared: the dead give no late scores, so across
    cycles a score that merely told the time would seem to predict.
    """
    wins = well * (np.cumsum(badly, axis=1) - badly / 2)
    return float(wins.sum() / (well.sum(axis=1) @ badly.sum(axis=1)))
