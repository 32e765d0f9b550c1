"""Detection of miscalibration, stagnation, forgetting, a proxy reward and a change of world."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Episodes
from magellax.engine.curricula.solved import Solved

MISCALIBRATION, STAGNATION, FORGETTING, PROXY = range(4)  # in `Monitor.failing`. A change of world has its own test

MIN_GAIN = 0.04  # cumulative progress must beat its best by this to reset the stagnation count
MIN_UNMASTERED = 0.25  # stagnation needs at least this fraction of solved goals to be unmastered
MIN_RETESTS, RETAINED = 20, 0.6  # forgetting needs this many retests, with a success rate below RETAINED
MIN_RISE = 0.1  # the rise of the training return over its running mean that can signal a proxy reward
MEMORY = 0.9  # the decay of `Monitor.usual`
CONFIDENT = 0.6  # the prediction from which an episode is evidence for or against a change
USUAL, CHANGED = 0.97, 0.7  # the chance of success as a share of the prediction, before and after a change
TRIES = 16  # the failures after which a retrial gives a goal up. At a chance of 0.2, 97% of goals pass


class Measured(NamedTuple):
    """Measurements of one period between reflections, as float32 scalars."""

    calibration_error: jax.Array
    progress: jax.Array
    unmastered: jax.Array  # the fraction of solved goals with competence below 0.5
    retests: jax.Array
    retest_success: jax.Array
    probes: jax.Array
    probe_success: jax.Array  # on goals from the pool
    training_return: jax.Array
    training_success: jax.Array


class Monitor(NamedTuple):
    periods: jax.Array
    calibrated_once: jax.Array  # calibration error has been below `earn_error` at least once
    pace: jax.Array  # a running mean of progress, as one period is too noisy
    behind_best: jax.Array  # cumulative pace minus its best so far
    stalled: jax.Array  # periods since that best
    usual: jax.Array  # float32[3]: running means of the training return, the training success and the probes' success
    rise: jax.Array  # float32[3]: the latest values minus the previous means
    failing: jax.Array  # bool[4]

    @classmethod
    def new(cls) -> "Monitor":
        never, (pace, behind) = jnp.int32(0), jnp.zeros(2)
        return cls(never, jnp.bool(False), pace, behind, never, jnp.zeros(3), jnp.zeros(3), jnp.zeros(4, bool))


def detect(monitor: Monitor, now: Measured, earn_error: float, alarm_error: float, patience: float) -> Monitor:
    """Test one period's measurements for the first four failures."""
    pace = 0.7 * monitor.pace + 0.3 * now.progress
    behind = monitor.behind_best + pace
    advanced = behind > MIN_GAIN
    excused = (now.unmastered < MIN_UNMASTERED) | ~monitor.calibrated_once  # progress is not measured before that
    stalled = jnp.where(advanced | excused, 0, monitor.stalled + 1)
    stalled = jnp.where(monitor.failing[STAGNATION], 0, stalled)  # restart the count after an alarm

    levels = jnp.stack([now.training_return, now.training_success, now.probe_success])
    usual = jnp.where(monitor.periods == 0, levels, monitor.usual)
    returns, successes, probes = rise = levels - usual
    # Easier goals raise both return and success. A proxy reward raises only the return.
    proxy = (returns > MIN_RISE) & (returns - successes > MIN_RISE) & (now.probes > 0) & (probes < MIN_RISE / 2)

    overdue = (monitor.periods >= patience) & (now.probes > 0)  # an estimator that never learns has failed too
    failing = [
        (monitor.calibrated_once | overdue) & (now.calibration_error > alarm_error),
        stalled >= patience,
        (now.retests >= MIN_RETESTS) & (now.retest_success < RETAINED),
        proxy,
    ]
    return Monitor(
        periods=monitor.periods + 1,
        calibrated_once=monitor.calibrated_once | (now.calibration_error < earn_error),
        pace=pace,
        # The deficit is capped, so that recovering from a large drop counts as progress.
        behind_best=jnp.where(advanced, 0, jnp.maximum(behind, -MIN_GAIN)),
        stalled=stalled,
        usual=usual + (1 - MEMORY) * rise,
        rise=rise,
        failing=jnp.stack(failing),
    )


def change_evidence(evidence: jax.Array, episodes: Episodes) -> jax.Array:
    """Page's CUSUM: add the episodes' log-likelihood ratio for a change of world, and never fall below 0."""
    expected = episodes.expected
    ratio = jnp.where(episodes.success, CHANGED / USUAL, (1 - CHANGED * expected) / (1 - USUAL * expected))
    return jnp.maximum(evidence + jnp.sum(jnp.log(ratio), where=episodes.ended & (expected >= CONFIDENT)), 0)


class Retrial(NamedTuple):
    """After a change of world, each solved goal must be solved again, as it may have become impossible.

    Follow-up and review favour low competence, so such goals would otherwise take most of their draws for good.
    """

    goal: jax.Array  # int32[slots of `Solved`]: the goal that has yet to be solved again, or -1
    failures: jax.Array

    @classmethod
    def none(cls, slots: int) -> "Retrial":
        return cls(jnp.full(slots, -1, jnp.int32), jnp.zeros(slots, jnp.int32))

    def opened(self, solved: Solved, changed: jax.Array) -> "Retrial":
        """If the world has changed, put every solved goal on trial. One that already is keeps its count."""
        goal = jnp.where(changed & (solved.doubt > 0), solved.index, self.goal)
        return Retrial(goal, self.failures * (goal == self.goal))

    def observed(self, episodes: Episodes) -> "Retrial":
        slot = episodes.index % len(self.goal)
        tried = episodes.ended & (self.goal[slot] == episodes.index)
        passed = jnp.zeros(len(self.goal), bool).at[slot].max(tried & episodes.success)
        return Retrial(jnp.where(passed, -1, self.goal), self.failures.at[slot].add(tried & ~episodes.success))

    def failed(self, solved: Solved) -> jax.Array:
        """bool[slots]: the goals to give up. A later success admits one again."""
        return (self.goal == solved.index) & (self.failures >= TRIES)
