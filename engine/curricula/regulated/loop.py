"""The self-regulated curriculum."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import Context, Distribution, Draws, Episodes
from magellax.engine.curricula.descriptions import count_matches, parse_description
from magellax.engine.curricula.regulated import knowledge, practice
from magellax.engine.curricula.regulated.alarms import Measured, Monitor, Retrial, change_evidence
from magellax.engine.curricula.regulated.knowledge import BINS, EXAMPLES, Inventory, Outcomes
from magellax.engine.curricula.regulated.proposals import Proposals, with_proposals
from magellax.engine.curricula.regulated.reflection import reflect
from magellax.engine.curricula.regulated.settings import BOUNDS, STRATEGIES, RegulationSettings
from magellax.engine.curricula.regulated.state import (
    BY_STRATEGY,
    MASTERED,
    NO_DOUBT,
    PRACTICE,
    RECENT,
    RETEST,
    SYLLABUS,
    SYLLABUS_GOALS,
    Control,
    Evidence,
    Portfolio,
    Reached,
    RegulatedState,
    Scored,
)
from magellax.engine.curricula.solved import Solved
from magellax.envs import Environment, GoalList, GoalSpace, Outcome


class SelfRegulated(RegulationSettings):
    """Checks its calibration, proposes goals and tunes the learner. It replans (reflects) at every refresh."""

    def check(self, goals: GoalSpace) -> None:
        self.stages  # noqa: B018  # parsing validates the syllabus
        if self.autonomy_floor > self.autonomy_cap or self.earn_error > self.alarm_error:
            raise ValueError("autonomy_floor must not be above autonomy_cap, nor earn_error above alarm_error")
        if self.stop_on and not self.reflection:
            raise ValueError("with curriculum.reflection off there are no alarms; leave curriculum.stop_on empty")
        if self.stop_on and min(self.probe_share, self.autonomy_cap) == 0:
            raise ValueError("alarms rest on probes; for stop_on, raise probe_share and autonomy_cap above 0")
        if not self.may_choose:
            raise ValueError("curriculum.may_choose names no strategy; name one, or set autonomy_cap to 0")

    def check_filters(self, env: Environment, goals: GoalSpace) -> None:
        for _, description in self.stages:
            parse_description(env, description)
        if self.forbid and count_matches(env, goals, self.forbid) == goals.size:
            raise ValueError(f"curriculum.forbid leaves none of the {int(goals.size):,} goals; forbid fewer")

    def resumable_settings(self) -> tuple[str, ...]:
        return BOUNDS

    def excludes_goals(self) -> bool:
        return bool(self.forbid)

    def init(self, context: Context, key: jax.Array) -> RegulatedState:
        """Until the first reflection, every draw follows the syllabus, or is uniform."""
        row = context.goals.at(jnp.zeros(1, jnp.int32))
        width = jax.eval_shape(practice.tools_of(context).describe, row, False)[1].shape[1]
        slots, scored, zero, no = self.solved_size, self.explorer.entries + RECENT, jnp.zeros(()), jnp.bool(False)

        def whole(count: int, value: int = 0) -> jax.Array:
            return jnp.full(count, value, jnp.int32)

        finder, outcomes = self.explorer.init(context, key), Outcomes.none(len(STRATEGIES))
        return RegulatedState(
            episodes=jnp.int32(0),
            person=practice.sample_permitted(self, context, key, SYLLABUS_GOALS, jnp.int32(0)),
            scored=Scored(whole(scored), jnp.zeros(scored, bool), jnp.zeros(scored), jnp.zeros(scored), whole(scored)),
            reached=Reached(Solved.empty(slots), jnp.zeros(slots), whole(slots)),
            recent=whole(RECENT, -1),
            added=jnp.int32(0),
            proposals=Proposals(jnp.tile(row, (self.variations, 1)), whole(self.variations, -1)),
            inventory=Inventory.empty(self.skills, width),
            evidence=Evidence(Outcomes.none(BINS), Outcomes.none(self.skills), Outcomes.none(BY_STRATEGY), zero),
            measured=Measured(*jnp.zeros(len(Measured._fields))),
            surprise=zero,
            monitor=Monitor.new(),
            plan=Control(earned=zero, trust=jnp.ones(()), ignores_reward=no),
            portfolio=Portfolio(finder, outcomes, zero, zero, no, zero, jnp.int32(0), Retrial.none(slots)),
        )

    def distribution(self, state: RegulatedState, context: Context) -> Distribution:
        return practice.draw_table(self, state)[0]

    def draw(self, state: RegulatedState, context: Context, key: jax.Array, count: int) -> Draws:
        table, source = practice.draw_table(self, state)
        entry = weighted_draw(key, table.probability, count)
        return Draws(table.index[entry], table.competence[entry], source[entry])

    def observe(self, state: RegulatedState, context: Context, episodes: Episodes) -> RegulatedState:
        assert episodes.source is not None and episodes.reward is not None
        ended, expected, success = episodes.ended, episodes.expected, episodes.success
        kind, skill = jnp.divmod(episodes.source, self.skills + 1)
        # A syllabus goal has no prediction, so its success is a surprise only while no goal has one.
        telling = ended & ((kind != SYLLABUS) | ~state.scored.real.any())
        portfolio = state.portfolio._replace(
            finder=self.explorer.observe(state.portfolio.finder, context, episodes._replace(ended=telling)),
            outcomes=state.portfolio.outcomes.add(kind - BY_STRATEGY, ended & self.reflection, expected, success),
            evidence=change_evidence(state.portfolio.evidence, episodes),
            retrial=state.portfolio.retrial.observed(episodes),
        )
        # Any practice of a goal that it believes mastered is a retest, so few episodes need be spent on probes.
        kind = jnp.where(kind < BY_STRATEGY, kind, jnp.where(expected > MASTERED, RETEST, PRACTICE))
        predicted = ended & (skill < self.skills)  # only goals that a reflection has scored have a skill
        bins, skills, sources, reward = state.evidence
        evidence = Evidence(
            bins.add(knowledge.bin_of(expected), predicted, expected, success),
            skills.add(skill, predicted, expected, success),
            sources.add(kind, ended, expected, success),
            reward + episodes.reward.sum(),
        )
        # An episode may have begun before its goal was forbidden.
        won = ended & success & practice.permitted(self, context, context.goals.at(episodes.index))
        old, best, known_skill = state.reached
        # Syllabus goals have no prediction, so they get the minimum doubt and fill only empty slots.
        solved = old.admit(episodes.index, won * jnp.where(kind == SYLLABUS, NO_DOUBT, 1 - expected))
        same = (solved.index == old.index) & (old.doubt > 0)
        return state._replace(
            episodes=state.episodes + ended.sum(),
            evidence=evidence,
            reached=Reached(solved, best * same, jnp.where(same, known_skill, self.skills)),
            portfolio=portfolio,
        )

    def refresh(self, state: RegulatedState, context: Context, key: jax.Array) -> RegulatedState:
        state = state._replace(proposals=state.proposals._replace(place=jnp.full_like(state.proposals.place, -1)))
        return jax.lax.cond(context.refresh_due, lambda: reflect(self, state, context, key), lambda: state)

    def grown(self, state: RegulatedState, goals: GoalSpace) -> GoalSpace:
        return with_proposals(goals, state.proposals) if isinstance(goals, GoalList) else goals

    def goal_room(self) -> int:
        return self.proposal_room

    def factors(self, state: RegulatedState) -> dict[str, jax.Array]:
        """Return the multipliers of the learner's settings: a bound, to the power of urgency times autonomy."""
        urgency = state.portfolio.urgency
        power = abs(urgency) * practice.autonomy(self, state)
        return {
            "learning_rate": jnp.where(urgency < 0, self.rate_low, self.rate_high) ** power,
            "rehearsal_share": jnp.where(urgency < 0, self.rehearsal_low, self.rehearsal_high) ** power,
        }

    def steer(self, state: RegulatedState, learner: Any, outcome: Outcome) -> tuple[Any, Outcome]:
        factors = {name: factor for name, factor in self.factors(state).items() if hasattr(learner, name)}
        learner = learner.replace(**{name: getattr(learner, name) * factor for name, factor in factors.items()})
        return learner, outcome._replace(reward=jnp.where(state.plan.ignores_reward, outcome.success, outcome.reward))

    def uncertainty(self, state: RegulatedState, context: Context, rows: jax.Array) -> jax.Array:
        describe = practice.tools_of(context).describe
        (now, earlier), (vectors, _) = jax.lax.map(lambda old: describe(rows, old), jnp.array([False, True]))
        skill = knowledge.distances(vectors, state.inventory.centres).argmin(axis=1)
        return knowledge.uncertainty(now, earlier, skill, state.evidence.skills)

    def goals_changed(self, state: RegulatedState, context: Context, kept: jax.Array, key: jax.Array) -> RegulatedState:
        """Drop removed and forbidden goals, and keep the rest of the state. Also called when the bounds change."""

        def stays(index: jax.Array) -> jax.Array:
            there = (index >= 0) & (index < kept)
            return there & practice.permitted(self, context, context.goals.at(jnp.where(there, index, 0)))

        scored, examples = state.scored, state.inventory.examples
        real = scored.real & stays(scored.index)
        finder = jax.tree.map(partial(jnp.where, kept > 0), state.portfolio.finder, self.explorer.init(context, key))
        return state._replace(
            person=practice.sample_permitted(self, context, key, SYLLABUS_GOALS, state.episodes),
            scored=scored._replace(index=scored.index * real, real=real),
            reached=state.reached.only(stays(state.reached.solved.index)),
            recent=jnp.where(state.recent < kept, state.recent, -1),
            added=state.added * (kept > 0),
            inventory=state.inventory._replace(examples=jnp.where(examples < kept, examples, -1)),
            portfolio=state.portfolio._replace(finder=finder),
        )

    def goals_scored(self, goals: GoalSpace) -> int:
        described = self.explorer.entries + RECENT + self.solved_size + self.skills * EXAMPLES + self.variations
        return 2 * described + self.explorer.goals_scored(goals)
