"""The self-regulated curriculum's state, in fixed-size arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.balanced import BalancedState
from magellax.engine.curricula.regulated.alarms import Measured, Monitor, Retrial
from magellax.engine.curricula.regulated.knowledge import Inventory, Outcomes
from magellax.engine.curricula.regulated.proposals import Proposals
from magellax.engine.curricula.solved import Solved

SYLLABUS, PRACTICE, PROBE, RETEST, BY_STRATEGY = range(5)
"""Kinds of draw. BY_STRATEGY + n is drawn by strategy n, and counts in `Evidence` as PRACTICE or RETEST.

`Draws.source` is kind * (skills + 1) + skill, with `skills` for none.
"""

MASTERED = 0.8  # competence
NO_DOUBT = 1e-6  # the minimum doubt of a solved goal, as 0 marks an empty slot
RECENT = 256  # the newest proposals, always scored, as a uniform pool would seldom include them
SYLLABUS_GOALS = 4096  # goals sampled for the syllabus's draws


class Scored(NamedTuple):
    """The pool and then the latest proposals, as of the last reflection. Each array is [pool + RECENT]."""

    index: jax.Array  # type: ignore[assignment]
    real: jax.Array
    competence: jax.Array
    earlier: jax.Array
    skill: jax.Array


class Reached(NamedTuple):
    """Goals that have been reached. Each array is [solved_size]."""

    solved: Solved
    best: jax.Array  # its highest competence at any reflection
    skill: jax.Array

    @property
    def mastered(self) -> jax.Array:
        """Whether each has ever been mastered."""
        return (self.solved.doubt > 0) & (self.best > MASTERED)

    def only(self, kept: jax.Array) -> "Reached":
        """Empty the slots that are not `kept`."""
        return Reached(Solved(self.solved.index * kept, self.solved.doubt * kept), self.best * kept, self.skill)


class Evidence(NamedTuple):
    """What `observe` gathers for the next reflection."""

    bins: Outcomes  # by bin of predicted competence; halved at each reflection
    skills: Outcomes  # by skill; halved likewise
    sources: Outcomes  # by kind of draw, for this period only
    reward: jax.Array  # summed over this period


class Control(NamedTuple):
    """How far the agent is in control, as the last reflection decided."""

    earned: jax.Array  # autonomy, before its floor and cap
    trust: jax.Array  # scales the draws and proposals that rely on the estimator
    ignores_reward: jax.Array  # after a proxy alarm, success replaces the reward


class Portfolio(NamedTuple):
    """What the strategies have earned, and the response to a change of world."""

    finder: BalancedState  # of the strategy `explore`
    outcomes: Outcomes  # by strategy, discounted at each reflection
    evidence: jax.Array  # for a change of world
    last_evidence: jax.Array  # the same, as the last reflection found it
    changed: jax.Array  # the alarm
    urgency: jax.Array  # 1 just after a change, and -1 when there has long been nothing to learn
    quiet: jax.Array  # the reflections for which no solved goal has been unmastered
    retrial: Retrial


class RegulatedState(NamedTuple):
    episodes: jax.Array
    person: jax.Array  # int32[SYLLABUS_GOALS]: a sample of the syllabus's current stage
    scored: Scored
    reached: Reached
    recent: jax.Array  # int32[RECENT]: the latest proposals, newest first, or -1
    added: jax.Array  # the number of proposals added to the goal list
    proposals: Proposals  # of the last reflection
    inventory: Inventory
    evidence: Evidence
    measured: Measured
    surprise: jax.Array  # a running mean of the probes' outcome minus prediction
    monitor: Monitor
    plan: Control
    portfolio: Portfolio

    @property
    def failing(self) -> jax.Array:
        """bool[failures]: the active alarms."""
        return jnp.append(self.monitor.failing, self.portfolio.changed)
