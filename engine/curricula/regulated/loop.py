"""The self-regulated curriculum."""

from typing import Any

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import Context, Distribution, Draws, Episodes
from magellax.engine.curricula.descriptions import check_description, count_matches
from magellax.engine.curricula.frontier import Solved, admit
from magellax.engine.curricula.regulated import knowledge, practice
from magellax.engine.curricula.regulated.bandit import UNCHANGED, WHAT, Bandit
from magellax.engine.curricula.regulated.failures import Measured, Monitor
from magellax.engine.curricula.regulated.knowledge import BINS, EXAMPLES, Inventory, Outcomes
from magellax.engine.curricula.regulated.planners import planner_of
from magellax.engine.curricula.regulated.proposals import Proposals, with_proposals
from magellax.engine.curricula.regulated.reflection import reflect
from magellax.engine.curricula.regulated.settings import BOUNDS, RegulationSettings
from magellax.engine.curricula.regulated.state import (
    NO_DOUBT,
    RECENT,
    RETEST,
    SYLLABUS,
    SYLLABUS_GOALS,
    Evidence,
    Plan,
    Reached,
    RegulatedState,
    Scored,
    autonomy,
)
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
        if "change" in self.stop_on and self.planner == "bandits":
            raise ValueError("the planner bandits has no change alarm; leave it out of curriculum.stop_on")
        if not self.may_choose:
            raise ValueError("curriculum.may_choose names no strategy; name one, or set autonomy_cap to 0")

    def check_filters(self, env: Environment, goals: GoalSpace) -> None:
        for _, description in self.stages:
            check_description(env, description)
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
        skills, zero = self.skills, jnp.zeros(())

        def whole(count: int, value: int = 0) -> jax.Array:
            return jnp.full(count, value, jnp.int32)

        portfolio = planner_of(self).init(context, key)
        scored, reached = planner_of(self).pool_size + RECENT, self.solved_size
        now, earlier, unsure = jnp.zeros((3, scored))
        strategy = self.options[WHAT].argmax()
        return RegulatedState(
            episodes=jnp.int32(0),
            person=practice.sample_permitted(self, context, key, SYLLABUS_GOALS, jnp.int32(0)),
            scored=Scored(whole(scored), jnp.zeros(scored, bool), now, earlier, unsure, whole(scored)),
            reached=Reached(Solved(whole(reached), jnp.zeros(reached)), jnp.zeros(reached), whole(reached)),
            recent=whole(RECENT, -1),
            added=jnp.int32(0),
            proposals=Proposals(jnp.tile(row, (self.variations, 1)), whole(self.variations, -1)),
            inventory=Inventory(
                jnp.zeros((skills, width)),
                whole(skills * EXAMPLES, -1).reshape(skills, EXAMPLES),
                whole(skills),
                *jnp.zeros((2, skills)),
            ),
            evidence=Evidence(Outcomes.none(BINS), Outcomes.none(skills), Outcomes.none(RETEST + 1), zero),
            measured=Measured(*jnp.zeros(len(Measured._fields))),
            surprise=zero,
            bandit=Bandit.new(),
            monitor=Monitor.new(),
            plan=Plan(whole(3, UNCHANGED).at[WHAT].set(strategy), zero, jnp.ones(()), jnp.bool(False)),
            portfolio=portfolio,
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
        source, skill = jnp.divmod(episodes.source, self.skills + 1)
        state, source = planner_of(self).observe(state, episodes, source)
        predicted = ended & (skill < self.skills)  # only goals that a reflection has scored have a skill
        bins, skills, sources, reward = state.evidence
        evidence = Evidence(
            bins.add(knowledge.bin_of(expected), predicted, expected, success),
            skills.add(skill, predicted, expected, success),
            sources.add(source, ended, expected, success),
            reward + episodes.reward.sum(),
        )
        # An episode may have begun before its goal was forbidden.
        won = ended & success & practice.permitted(self, context, context.goals.at(episodes.index))
        old, best, known_skill = state.reached
        # Syllabus goals have no prediction, so they get the minimum doubt and fill only empty slots.
        solved = admit(old, episodes.index, won * jnp.where(source == SYLLABUS, NO_DOUBT, 1 - expected))
        same = (solved.index == old.index) & (old.doubt > 0)
        return state._replace(
            episodes=state.episodes + ended.sum(),
            evidence=evidence,
            reached=Reached(solved, best * same, jnp.where(same, known_skill, self.skills)),
        )

    def refresh(self, state: RegulatedState, context: Context, key: jax.Array) -> RegulatedState:
        state = state._replace(proposals=state.proposals._replace(place=jnp.full_like(state.proposals.place, -1)))
        return jax.lax.cond(context.refresh_due, lambda: reflect(self, state, context, key), lambda: state)

    def grown(self, state: RegulatedState, goals: GoalSpace) -> GoalSpace:
        return with_proposals(goals, state.proposals) if isinstance(goals, GoalList) else goals

    def goal_room(self) -> int:
        return self.proposal_room

    def factors(self, state: RegulatedState) -> dict[str, jax.Array]:
        """Return the multipliers of the learner's settings: a bound, to the power of its level times autonomy."""
        bounds = {
            "learning_rate": (self.rate_low, self.rate_high),
            "rehearsal_share": (self.rehearsal_low, self.rehearsal_high),
        }
        return {
            name: jnp.where(level < 0, low, high) ** (abs(level) * autonomy(self, state))
            for (name, (low, high)), level in zip(bounds.items(), planner_of(self).levels(state), strict=True)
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
        state = planner_of(self).goals_changed(state, context, kept, key)
        return state._replace(
            person=practice.sample_permitted(self, context, key, SYLLABUS_GOALS, state.episodes),
            scored=scored._replace(index=scored.index * real, real=real),
            reached=state.reached.only(stays(state.reached.solved.index)),
            recent=jnp.where(state.recent < kept, state.recent, -1),
            added=state.added * (kept > 0),
            inventory=state.inventory._replace(examples=jnp.where(examples < kept, examples, -1)),
        )

    def goals_scored(self, goals: GoalSpace) -> int:
        planner = planner_of(self)
        described = planner.pool_size + RECENT + self.solved_size + self.skills * EXAMPLES + self.variations
        return 2 * described + planner.goals_scored(goals)
