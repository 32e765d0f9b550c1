"""The two ways to share practice among the strategies and to steer the learner."""

from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from magellax.engine.curricula.balanced import SURPRISES, Balanced
from magellax.engine.curricula.base import Context, Episodes, normalized
from magellax.engine.curricula.frontier import insert, surprise_of
from magellax.engine.curricula.regulated import change
from magellax.engine.curricula.regulated.bandit import RATE, REHEARSAL, UNCHANGED, WHAT, strategy_shares
from magellax.engine.curricula.regulated.failures import FORGETTING, STAGNATION
from magellax.engine.curricula.regulated.knowledge import Outcomes, calibration_error
from magellax.engine.curricula.regulated.retrial import Retrial
from magellax.engine.curricula.regulated.settings import (
    EXPLORE,
    REVIEW,
    STRATEGIES,
    RegulationSettings,
)
from magellax.engine.curricula.regulated.state import (
    BY_STRATEGY,
    MASTERED,
    PRACTICE,
    RETEST,
    SYLLABUS,
    Portfolio,
    RegulatedState,
    autonomy,
)
from magellax.envs import GoalSpace
from magellax.models.device import dot

# Counterparts of `Frontier`'s settings.
DOUBT_POWER, LONG_SHOT_POWER = 2.5, 0.45
UNIFORM_SHARE = 0.2  # of the long shots

BASE_SHARES = (0.7, 0.1, 0.1, 0.1)  # of the practice that does not follow credit
PRIOR_EPISODES = 50  # of no progress, which shrink the worth of a strategy that has drawn little
CALMING = 0.8  # the share of its distance from rest that the urgency keeps at a reflection


class Planner(Protocol):
    @property
    def pool_size(self) -> int:
        """The length of `pool`."""

    @property
    def allowed(self) -> jax.Array:
        """bool[strategies]: those that the bounds let it focus on."""

    def goals_scored(self, goals: GoalSpace) -> int:
        """The model passes that `pool` itself makes."""

    def goals_changed(self, state: RegulatedState, context: Context, kept: jax.Array, key: jax.Array) -> RegulatedState:
        """Drop its own references to goals from `kept` on."""

    def init(self, context: Context, key: jax.Array) -> Portfolio | None:
        """The planner's own part of the state."""

    def pool(self, state: RegulatedState, context: Context, fresh: jax.Array) -> tuple[RegulatedState, jax.Array]:
        """The goals for a reflection to score, or -1. They start with `fresh`."""

    def calibration_error(self, bins: Outcomes) -> jax.Array:
        """The error on which its autonomy rests."""

    def explore(self, state: RegulatedState) -> jax.Array:
        """The weights of the strategy `explore` over the scored goals. They sum to at most 1."""

    def shares(self, state: RegulatedState) -> jax.Array:
        """float32[strategies]: their shares of practice, within the bounds."""

    def tagged(self, shares: jax.Array, weights: jax.Array, rest: jax.Array) -> dict[int, jax.Array]:
        """The mixture of `weights` [strategies, goals] plus `rest`, split by kind of draw."""

    def unearned(self, weights: jax.Array) -> dict[int, jax.Array]:
        """What to draw, by kind, with the share that the agent has yet to earn. The rest of it is the syllabus's."""

    def observe(self, state: RegulatedState, episodes: Episodes, kind: jax.Array) -> tuple[RegulatedState, jax.Array]:
        """Record the episodes, and return the kind that each counts as in `Evidence.sources`."""

    def plan(self, state: RegulatedState, key: jax.Array) -> RegulatedState:
        """Credit the last period and choose for the next, once the alarms and the autonomy are known."""

    def levels(self, state: RegulatedState) -> jax.Array:
        """float32[2], for the learning rate and the rehearsal share: -1 is the low bound, 0 unchanged and 1 high."""

    def worth(self, state: RegulatedState) -> jax.Array:
        """float32[decisions, options]: the estimated progress under each, for the strategies and any other choices."""


class SideBySide(NamedTuple):
    """Every strategy draws in every period, and earns its share by how far its own episodes beat their predictions."""

    settings: RegulationSettings

    @property
    def finder(self) -> Balanced:
        return Balanced(pool_size=self.settings.pool_size, kept_size=-(-self.settings.pool_size // 4))

    @property
    def pool_size(self) -> int:
        return self.finder.pool_size + self.finder.kept_size + SURPRISES

    @property
    def allowed(self) -> jax.Array:
        return jnp.array([name in self.settings.may_choose for name in STRATEGIES]) & (self.settings.max_shares > 0)

    def goals_scored(self, goals: GoalSpace) -> int:
        return self.finder.goals_scored(goals)

    def goals_changed(self, state: RegulatedState, context: Context, kept: jax.Array, key: jax.Array) -> RegulatedState:
        old = _own(state).finder
        fresh = self.finder.goals_changed(old, context, kept, key)
        return _with(state, finder=jax.tree.map(partial(jnp.where, kept > 0), old, fresh))

    def init(self, context: Context, key: jax.Array) -> Portfolio:
        zero = jnp.zeros(())
        return Portfolio(
            finder=self.finder.init(context, key),
            outcomes=Outcomes.none(len(STRATEGIES)),
            evidence=zero,
            last_evidence=zero,
            changed=zero > 0,
            urgency=zero,
            quiet=jnp.int32(0),
            retrial=Retrial.none(self.settings.solved_size),
        )

    def pool(self, state: RegulatedState, context: Context, fresh: jax.Array) -> tuple[RegulatedState, jax.Array]:
        finder = self.finder.rescored(_own(state).finder, context, fresh)
        counted = (finder.weight > 0) | (jnp.arange(len(finder.index)) < len(fresh))
        return _with(state, finder=finder), jnp.where(counted, finder.index, -1)

    def calibration_error(self, bins: Outcomes) -> jax.Array:
        # To beat its predictions is to learn. Counted as error, that would end its autonomy whenever it did well.
        return calibration_error(bins._replace(reached=jnp.minimum(bins.reached, bins.predicted)))

    def explore(self, state: RegulatedState) -> jax.Array:
        weight, real = _own(state).finder.weight, state.scored.real
        return state.plan.trust * normalized(real * jnp.pad(weight, (0, len(real) - len(weight))))

    def shares(self, state: RegulatedState) -> jax.Array:
        settings, failing = self.settings, state.monitor.failing
        allowed, strategy = self.allowed, jnp.arange(len(STRATEGIES))
        earned = normalized(allowed * (self.worth(state)[WHAT] + 1e-6 * jnp.array(BASE_SHARES)))
        for failure, response in ((STAGNATION, EXPLORE), (FORGETTING, REVIEW)):
            earned = jnp.where(failing[failure] & allowed[response], strategy == response, earned)
        others = jnp.minimum(
            settings.focus * earned + (1 - settings.focus) * jnp.array(BASE_SHARES), settings.max_shares
        )
        return others.at[EXPLORE].set(jnp.minimum(1 - others[1:].sum(), settings.max_explore))

    def tagged(self, shares: jax.Array, weights: jax.Array, rest: jax.Array) -> dict[int, jax.Array]:
        return dict(enumerate((shares[:, None] * weights).at[EXPLORE].add(rest), BY_STRATEGY))

    def unearned(self, weights: jax.Array) -> dict[int, jax.Array]:
        # With no syllabus, a run would have had the default curriculum. Uniform draws would lose thousands of episodes.
        return {} if self.settings.syllabus else {BY_STRATEGY + EXPLORE: self.settings.max_explore * weights[EXPLORE]}

    def observe(self, state: RegulatedState, episodes: Episodes, kind: jax.Array) -> tuple[RegulatedState, jax.Array]:
        own, outcomes = _own(state), (episodes.ended, episodes.expected, episodes.success)
        # A syllabus goal has no prediction, so its success is a surprise only while nothing has one.
        telling = episodes.ended & ((kind != SYLLABUS) | ~state.scored.real.any())
        evidence = change.accumulate(own.evidence, *outcomes)
        state = _with(
            state,
            finder=own.finder._replace(
                surprises=insert(own.finder.surprises, episodes.index, telling * surprise_of(episodes))
            ),
            outcomes=own.outcomes.add(kind - BY_STRATEGY, episodes.ended & self.settings.reflection, *outcomes[1:]),
            evidence=evidence,
            retrial=own.retrial.observed(episodes),
        )
        # Any practice of a goal that it believes mastered is a retest, so few episodes need be spent on probes.
        return state, jnp.where(kind < BY_STRATEGY, kind, jnp.where(episodes.expected > MASTERED, RETEST, PRACTICE))

    def plan(self, state: RegulatedState, key: jax.Array) -> RegulatedState:
        settings, own, monitor = self.settings, _own(state), state.monitor
        changed = settings.reflection & (own.evidence > settings.change_evidence)
        reached = state.reached.only(~own.retrial.failed(state.reached.solved))
        # Measured progress cannot say that nothing is being learned: its noise hides that of a rare skill.
        quiet = jnp.where((state.measured.unmastered == 0) & reached.solved.doubt.any() & ~changed, own.quiet + 1, 0)
        rest = -1.0 * (settings.reflection & (quiet >= settings.patience))
        # What a strategy was worth in another world, or before a dead end, is no guide.
        outdated = (changed & ~own.changed) | monitor.failing[STAGNATION]
        state = _with(
            state._replace(reached=reached),
            outcomes=own.outcomes.faded(settings.bandit_discount * ~outdated),
            evidence=own.evidence * ~changed,
            last_evidence=own.evidence,
            changed=changed,
            urgency=jnp.where(changed, 1, rest + CALMING * (own.urgency - rest)),
            quiet=quiet,
            retrial=own.retrial.opened(reached.solved, changed),
        )
        choice = state.plan.choice.at[WHAT].set(self.shares(state).argmax())
        return state._replace(plan=state.plan._replace(choice=choice))

    def levels(self, state: RegulatedState) -> jax.Array:
        return jnp.full(2, _own(state).urgency)

    def worth(self, state: RegulatedState) -> jax.Array:
        count, predicted, reached = _own(state).outcomes
        return (abs(reached - predicted) / (count + PRIOR_EPISODES))[None]


class Bandits(NamedTuple):
    """One strategy has the focus for a period. Three bandits choose it and the factors, from the period's progress."""

    settings: RegulationSettings

    @property
    def pool_size(self) -> int:
        return self.settings.pool_size

    @property
    def allowed(self) -> jax.Array:
        return self.settings.options[WHAT]

    def goals_scored(self, goals: GoalSpace) -> int:
        return 0

    def goals_changed(self, state: RegulatedState, context: Context, kept: jax.Array, key: jax.Array) -> RegulatedState:
        return state

    def init(self, context: Context, key: jax.Array) -> None:
        return None

    def pool(self, state: RegulatedState, context: Context, fresh: jax.Array) -> tuple[RegulatedState, jax.Array]:
        return state, fresh

    def calibration_error(self, bins: Outcomes) -> jax.Array:
        return calibration_error(bins)

    def explore(self, state: RegulatedState) -> jax.Array:
        scored = state.scored
        hope = jnp.minimum(scored.competence + scored.uncertainty / 2, 1)
        long_shots = normalized(scored.real * hope**LONG_SHOT_POWER * (1 - scored.competence) ** DOUBT_POWER)
        return state.plan.trust * (1 - UNIFORM_SHARE) * long_shots

    def shares(self, state: RegulatedState) -> jax.Array:
        return strategy_shares(state.plan.choice[WHAT], self.settings.focus, self.settings.max_shares)

    def tagged(self, shares: jax.Array, weights: jax.Array, rest: jax.Array) -> dict[int, jax.Array]:
        return {PRACTICE: dot(shares, weights) + rest}

    def unearned(self, weights: jax.Array) -> dict[int, jax.Array]:
        return {}

    def observe(self, state: RegulatedState, episodes: Episodes, kind: jax.Array) -> tuple[RegulatedState, jax.Array]:
        return state, kind

    def plan(self, state: RegulatedState, key: jax.Array) -> RegulatedState:
        settings, bandit, failing = self.settings, state.bandit, state.monitor.failing
        if settings.reflection:
            bandit = bandit.credited(state.measured.progress, settings.bandit_discount).forgetful(failing[STAGNATION])
        allowed = settings.options
        choice = bandit.choose(allowed, key)
        for failure, response in ((STAGNATION, EXPLORE), (FORGETTING, REVIEW)):
            choice = choice.at[WHAT].set(jnp.where(failing[failure] & allowed[WHAT, response], response, choice[WHAT]))
        bandit = bandit.following(choice, autonomy(settings, state))
        return state._replace(plan=state.plan._replace(choice=choice), bandit=bandit)

    def levels(self, state: RegulatedState) -> jax.Array:
        return jnp.float32(jnp.asarray(state.plan.choice)[RATE : REHEARSAL + 1] - UNCHANGED)

    def worth(self, state: RegulatedState) -> jax.Array:
        return state.bandit.worth


def planner_of(settings: RegulationSettings) -> Planner:
    return Bandits(settings) if settings.planner == "bandits" else SideBySide(settings)


def _own(state: RegulatedState) -> Portfolio:
    assert state.portfolio is not None
    return state.portfolio


def _with(state: RegulatedState, **fields: object) -> RegulatedState:
    return state._replace(portfolio=_own(state)._replace(**fields))  # type: ignore[arg-type]
