"""The self-regulated curriculum's state, in fixed-size arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.progress import ProgressState
from magellax.engine.curricula.regulated.alarms import Change, Measured, Monitor
from magellax.engine.curricula.regulated.knowledge import Inventory, Outcomes
from magellax.engine.curricula.regulated.proposals import Proposals

SYLLABUS, PRACTICE, PROBE, RETEST = KINDS_OF_DRAW = range(4)
"""`Draws.source` is kind * (skills + 1) + skill, with `skills` for none."""

MASTERED = 0.8  # competence
SYLLABUS_GOALS = 4096  # goals sampled for the syllabus's draws


class Watched(NamedTuple):
    """Goals as of the last reflection. Each array is [watched]."""

    index: jax.Array  # type: ignore[assignment]
    real: jax.Array  # bool: the slot is in use
    competence: jax.Array
    skill: jax.Array

    @classmethod
    def none(cls, slots: int) -> "Watched":
        return cls(*(jnp.zeros(slots, dtype) for dtype in (jnp.int32, bool, float, jnp.int32)))


class Evidence(NamedTuple):
    """What `observe` gathers for the next reflection."""

    bins: Outcomes  # by bin of predicted competence; halved at each reflection
    skills: Outcomes  # by skill; halved likewise
    sources: Outcomes  # by kind of draw, for this period only
    reward: jax.Array  # summed over this period


class Plan(NamedTuple):
    """What the last reflection decided."""

    earned: jax.Array  # autonomy, before its floor and cap
    ignores_reward: jax.Array  # after a proxy alarm, success replaces the reward
    explore: jax.Array  # the strategy's weight, before its bounds
    review: jax.Array
    updates: jax.Array  # when it was made


class RegulatedState(NamedTuple):
    episodes: jax.Array
    person: jax.Array  # int32[SYLLABUS_GOALS]: a sample of the syllabus's current stage
    chooser: ProgressState
    sample: Watched  # of what the chooser draws, so a rare skill is well represented
    mastered: Watched  # a sample of the goals that have at some time been above MASTERED
    added: jax.Array  # the number of proposals added to the goal list
    proposals: Proposals  # of the last reflection
    inventory: Inventory
    evidence: Evidence
    measured: Measured
    surprise: jax.Array  # a running mean of the probes' outcome minus prediction
    monitor: Monitor
    change: Change
    plan: Plan

    @property
    def failing(self) -> jax.Array:
        """bool[failures]: the active alarms."""
        return jnp.append(self.monitor.failing, self.change.found)
