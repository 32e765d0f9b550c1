"""The self-regulated agent's memory, all of fixed size."""

from typing import NamedTuple

import jax

from magellax.engine.curricula.frontier import Solved
from magellax.engine.curricula.regulated.bandit import Bandit
from magellax.engine.curricula.regulated.failures import Measured, Monitor
from magellax.engine.curricula.regulated.knowledge import Inventory, Outcomes
from magellax.engine.curricula.regulated.proposals import Proposals

PERSON, PRACTICE, PROBE, RETEST = range(4)
"""Why a goal was drawn. `Draws.source` holds this times (skills + 1), plus the goal's skill, or `skills` for none."""

MASTERED = 0.8  # competence
NO_DOUBT = 1e-6  # the least that a reached goal has, as 0 marks an empty slot
RECENT = 256  # proposals that are scored at every reflection, as a uniform pool would seldom hold them
PERSONS_GOALS = 4096  # sampled for the draws that are not the agent's


class Scored(NamedTuple):
    """The pool and then the latest proposals, as of the last reflection. Each array is [pool_size + RECENT]."""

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


class Evidence(NamedTuple):
    """What `observe` gathers for the next reflection."""

    bins: Outcomes  # by prediction. Half of it is kept at each reflection
    skills: Outcomes  # by skill, kept likewise
    sources: Outcomes  # by why the goal was drawn, in this period alone
    reward: jax.Array  # of all steps in this period


class Plan(NamedTuple):
    """What the last reflection decided."""

    choice: jax.Array  # int32[decisions]
    earned: jax.Array  # autonomy, before the person's floor and cap
    trust: jax.Array  # in the estimator
    ignores_reward: jax.Array  # from a proxy alarm on, the learner is rewarded for success alone


class RegulatedState(NamedTuple):
    episodes: jax.Array
    person: jax.Array  # int32[PERSONS_GOALS]
    scored: Scored
    reached: Reached
    recent: jax.Array  # int32[RECENT]: the latest proposals, newest first, or -1
    added: jax.Array  # how many of the listed goals are its own
    proposals: Proposals  # of the last reflection
    inventory: Inventory
    evidence: Evidence
    measured: Measured
    surprise: jax.Array  # a running mean of the probes' outcome minus prediction
    bandit: Bandit
    monitor: Monitor
    plan: Plan
