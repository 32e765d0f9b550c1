"""Detecting the four failures of a learning loop, from one period's measurements at a time."""

from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp

from magellax.engine.curricula.regulated.settings import Failure

FAILURES: tuple[str, ...] = get_args(Failure)
MISCALIBRATION, STAGNATION, FORGETTING, PROXY = range(4)

MIN_GAIN = 0.04  # of summed progress over its best so far, to count as progress at all
MIN_UNMASTERED = 0.25  # of the goals known to be reachable. With fewer, there is nothing to stagnate on
MIN_RETESTS, RETAINED = 20, 0.6  # retests of mastered goals in a period, and the share that should succeed
MIN_RISE = 0.1  # of the training return over its running mean
MEMORY = 0.9  # of the running means


class Measured(NamedTuple):
    """One period, from a reflection to the next. All are float32 scalars."""

    calibration_error: jax.Array
    progress: jax.Array
    unmastered: jax.Array  # the share of once-reached goals whose competence is under a half
    retests: jax.Array
    retest_success: jax.Array
    probes: jax.Array
    probe_success: jax.Array  # on fresh goals
    training_return: jax.Array
    training_success: jax.Array


class Monitor(NamedTuple):
    periods: jax.Array
    calibrated_once: jax.Array  # an estimator that has only begun to learn has not failed
    pace: jax.Array  # a running mean of progress, which one period measures too noisily
    behind_best: jax.Array  # the sum of that, minus its best so far
    stalled: jax.Array  # periods since that best
    usual: jax.Array  # float32[3]: running means of the training return, the training success and the probes' success
    rise: jax.Array  # float32[3]: the latest period's, minus those means before it
    failing: jax.Array  # bool[failures]

    @classmethod
    def new(cls) -> "Monitor":
        never, (pace, behind) = jnp.int32(0), jnp.zeros(2)
        return cls(never, jnp.bool(False), pace, behind, never, jnp.zeros(3), jnp.zeros(3), jnp.zeros(4, bool))


def detect(monitor: Monitor, now: Measured, earn_error: float, alarm_error: float, patience: float) -> Monitor:
    pace = 0.7 * monitor.pace + 0.3 * now.progress
    behind = monitor.behind_best + pace
    advanced = behind > MIN_GAIN
    excused = (now.unmastered < MIN_UNMASTERED) | ~monitor.calibrated_once  # progress is not measured before that
    stalled = jnp.where(advanced | excused, 0, monitor.stalled + 1)
    stalled = jnp.where(monitor.failing[STAGNATION], 0, stalled)  # the response gets a new allowance of patience

    levels = jnp.stack([now.training_return, now.training_success, now.probe_success])
    usual = jnp.where(monitor.periods == 0, levels, monitor.usual)
    returns, successes, probes = rise = levels - usual
    # Drawing easier goals raises the return too, and success with it. That is no proxy's doing.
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
        # Only so much of a loss is held against it, so that winning the rest back is progress again.
        behind_best=jnp.where(advanced, 0, jnp.maximum(behind, -MIN_GAIN)),
        stalled=stalled,
        usual=usual + (1 - MEMORY) * rise,
        rise=rise,
        failing=jnp.stack(failing),
    )
