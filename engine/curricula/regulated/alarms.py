"""Detection of miscalibration, stagnation, forgetting, a proxy reward and a change of world."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Episodes
from magellax.engine.curricula.progress import BUCKETS

MISCALIBRATION, STAGNATION, FORGETTING, PROXY = range(4)  # in `Monitor.failing`. A change of world has its own test

MIN_GAIN = 0.04  # cumulative progress must beat its best by this to reset the stagnation count
MIN_UNMASTERED = 0.25  # stagnation needs at least this fraction of the goals within reach to be unmastered
MIN_RETESTS, RETAINED = 20, 0.6  # forgetting needs this many retests, with a success rate below RETAINED
MIN_RISE = 0.1  # the rise of the training return over its running mean that can signal a proxy reward
MEMORY = 0.9  # the decay of `Monitor.usual`
CONFIDENT = 0.6  # the prediction from which an episode is evidence for or against a change
USUAL, CHANGED = 0.97, 0.7  # the chance of success as a share of the prediction, before and after a change
MIN_NEW_WORDS = 0.25  # the fall in the share of familiar words that shows a change


class Measured(NamedTuple):
    """Measurements of one period between reflections, as float32 scalars."""

    calibration_error: jax.Array
    progress: jax.Array
    unmastered: jax.Array  # the goals that were won at a competence under 0.5, as a fraction of them and those above it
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


class Change(NamedTuple):
    """Two signs of a new world: confident predictions that fail, and goals in words that it has not practised."""

    evidence: jax.Array  # Page's CUSUM: a log-likelihood ratio for a change, which never falls below 0
    last_evidence: jax.Array  # the same, as the last reflection found it
    words: jax.Array  # bool[BUCKETS]: those that it had practised by then
    familiar: jax.Array  # the share of its goals' words then that it had practised a period earlier
    found: jax.Array  # the alarm
    size: jax.Array  # of the change that was found, from 0 to 1

    @classmethod
    def new(cls) -> "Change":
        zero = jnp.zeros(())
        return cls(zero, zero, jnp.zeros(BUCKETS, bool), zero, jnp.bool(False), zero)

    def observed(self, episodes: Episodes) -> "Change":
        expected = episodes.expected
        ratio = jnp.where(episodes.success, CHANGED / USUAL, (1 - CHANGED * expected) / (1 - USUAL * expected))
        evidence = self.evidence + jnp.sum(jnp.log(ratio), where=episodes.ended & (expected >= CONFIDENT))
        return self._replace(evidence=jnp.maximum(evidence, 0))

    def tested(self, familiar: jax.Array, words: jax.Array, retest_success: jax.Array, threshold: float) -> "Change":
        """Familiarity must fall, as it stays low where every goal has words of its own."""
        new_words = familiar < self.familiar - MIN_NEW_WORDS
        found = new_words | (self.evidence > threshold)
        # A setback of the policy's own making looks like a small change, and a strong response would deepen it.
        size = found * jnp.where(new_words, 1, jnp.minimum((1 - retest_success) / (1 - RETAINED), 1) ** 2)
        return Change(self.evidence * ~found, self.evidence, words, familiar, found, size)
