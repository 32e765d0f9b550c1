"""The self-regulated curriculum's state, in fixed-size arrays."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.engine.curricula.balanced import BalancedState
from magellax.engine.curricula.frontier import Solved
from magellax.engine.curricula.regulated.bandit import Bandit
from magellax.engine.curricula.regulated.failures import Measured, Monitor
from magellax.engine.curricula.regulated.knowledge import Inventory, Outcomes
from magellax.engine.curricula.regulated.proposals import Proposals
from magellax.engine.curricula.regulated.retrial import Retrial
from magellax.engine.curricula.regulated.settings import RegulationSettings

SYLLABUS, PRACTICE, PROBE, RETEST, BY_STRATEGY = range(5)
"""Kinds of draw, where BY_STRATEGY + n is practice drawn by strategy n.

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
    uncertainty: jax.Array
    skill: jax.Array


class Reached(NamedTuple):
    """Goals that have been reached. Each array is [solved_size]."""

    solved: Solved
    best: jax.Array  # its highest competence at any reflection
    skill: jax.Array

    def only(self, kept: jax.Array) -> "Reached":
        """Empty the slots that are not `kept`."""
        return Reached(Solved(self.solved.index * kept, self.solved.doubt * kept), self.best * kept, self.skill)


class Evidence(NamedTuple):
    """What `observe` gathers for the next reflection."""

    bins: Outcomes  # by bin of predicted competence; halved at each reflection
    skills: Outcomes  # by skill; halved likewise
    sources: Outcomes  # by kind of draw, for this period only
    reward: jax.Array  # summed over this period


class Plan(NamedTuple):
    """What the last reflection decided."""

    choice: jax.Array  # int32[decisions]
    earned: jax.Array  # autonomy, before its floor and cap
    trust: jax.Array  # scales the draws and proposals that rely on the estimator
    ignores_reward: jax.Array  # after a proxy alarm, success replaces the reward


class Portfolio(NamedTuple):
    """The state of the planner `side-by-side`."""

    finder: BalancedState  # of the default curriculum, which is its way to explore
    outcomes: Outcomes  # by strategy, discounted at each reflection
    evidence: jax.Array  # for a change of world
    last_evidence: jax.Array  # the same, as the last reflection found it
    changed: jax.Array  # the alarm
    urgency: jax.Array  # 1 just after a change, and -1 when there has long been nothing to learn
    quiet: jax.Array  # the reflections for which no solved goal has been unmastered
    retrial: Retrial


class RegulatedState(NamedTuple):
    episodes: jax.Array
    person: jax.Array  # int32[SYLLABUS_GOALS]
    scored: Scored
    reached: Reached
    recent: jax.Array  # int32[RECENT]: the latest proposals, newest first, or -1
    added: jax.Array  # the number of proposals added to the goal list
    proposals: Proposals  # of the last reflection
    inventory: Inventory
    evidence: Evidence
    measured: Measured
    surprise: jax.Array  # a running mean of the probes' outcome minus prediction
    bandit: Bandit
    monitor: Monitor
    plan: Plan
    portfolio: Portfolio | None = None

    @property
    def failing(self) -> jax.Array:
        """bool[failures]: the active alarms."""
        return jnp.append(self.monitor.failing, self.portfolio is not None and self.portfolio.changed)


def autonomy(settings: RegulationSettings, state: RegulatedState) -> jax.Array:
    return jnp.minimum(jnp.maximum(state.plan.earned, settings.autonomy_floor), settings.autonomy_cap)
