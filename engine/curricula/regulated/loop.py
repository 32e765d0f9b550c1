"""The self-regulated curriculum."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import Context, Distribution, Draws, Episodes
from magellax.engine.curricula.descriptions import count_matches, parse_description
from magellax.engine.curricula.regulated import knowledge, practice, strategies
from magellax.engine.curricula.regulated.alarms import Change, Measured, Monitor
from magellax.engine.curricula.regulated.knowledge import BINS, EXAMPLES, Inventory, Outcomes
from magellax.engine.curricula.regulated.proposals import Proposals, with_proposals
from magellax.engine.curricula.regulated.reflection import reflect
from magellax.engine.curricula.regulated.settings import BOUNDS, RegulationSettings
from magellax.engine.curricula.regulated.state import (
    KINDS_OF_DRAW,
    MASTERED,
    PRACTICE,
    RETEST,
    SYLLABUS,
    SYLLABUS_GOALS,
    Evidence,
    Plan,
    RegulatedState,
    Watched,
)
from magellax.envs import Environment, GoalList, GoalSpace, Outcome


class SelfRegulated(RegulationSettings):
    """Practises as the default does, and also checks its calibration, proposes goals and chooses how to learn."""

    def check(self, goals: GoalSpace) -> None:
        self.stages  # noqa: B018  # parsing validates the syllabus
        if self.autonomy_floor > self.autonomy_cap or self.earn_error > self.alarm_error:
            raise ValueError("autonomy_floor must not be above autonomy_cap, nor earn_error above alarm_error")
        if self.stop_on and not self.reflection:
            raise ValueError("with curriculum.reflection off there are no alarms; leave curriculum.stop_on empty")
        if self.stop_on and min(self.probe_share, self.autonomy_cap) == 0:
            raise ValueError("alarms rest on probes; for stop_on, raise probe_share and autonomy_cap above 0")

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
        row = context.goals.at(jnp.zeros(1, jnp.int32))
        width = jax.eval_shape(practice.tools_of(context).describe, row, False)[1].shape[1]
        zero, none = jnp.zeros(()), jnp.int32(0)
        return RegulatedState(
            episodes=none,
            person=practice.sample_permitted(self, context, key, SYLLABUS_GOALS, none),
            chooser=self.chooser.init(context, key),
            sample=Watched.none(self.watched),
            mastered=Watched.none(self.watched),
            added=none,
            proposals=Proposals(jnp.tile(row, (self.variations, 1)), jnp.full(self.variations, -1, jnp.int32)),
            inventory=Inventory.empty(self.skills, width),
            evidence=Evidence(Outcomes.none(BINS), Outcomes.none(self.skills), Outcomes.none(len(KINDS_OF_DRAW)), zero),
            measured=Measured(*jnp.zeros(len(Measured._fields))),
            surprise=zero,
            monitor=Monitor.new(),
            change=Change.new(),
            plan=Plan(earned=zero, ignores_reward=jnp.bool(False), explore=zero, review=zero, updates=none),
        )

    def distribution(self, state: RegulatedState, context: Context) -> Distribution:
        return practice.draw_table(self, state, context)[0]

    def draw(self, state: RegulatedState, context: Context, key: jax.Array, count: int) -> Draws:
        table, source = practice.draw_table(self, state, context)
        entry = weighted_draw(key, table.probability, count)
        return Draws(table.index[entry], table.competence[entry], source[entry])

    def observe(self, state: RegulatedState, context: Context, episodes: Episodes) -> RegulatedState:
        assert episodes.source is not None and episodes.reward is not None
        ended, expected, success = episodes.ended, episodes.expected, episodes.success
        kind, skill = jnp.divmod(episodes.source, self.skills + 1)
        # Any practice of a goal that it believes mastered is a retest, so few episodes need be spent on probes.
        kind = jnp.where((kind == PRACTICE) & (expected > MASTERED), RETEST, kind)
        bins, skills, sources, reward = state.evidence
        evidence = Evidence(
            bins.add(knowledge.bin_of(expected), ended & (kind != SYLLABUS), expected, success),
            skills.add(skill, ended, expected, success),
            sources.add(kind, ended, expected, success),
            reward + episodes.reward.sum(),
        )
        return state._replace(
            episodes=state.episodes + ended.sum(),
            chooser=self.chooser.observe(state.chooser, context, episodes._replace(source=None)),
            evidence=evidence,
            change=state.change.observed(episodes),
        )

    def refresh(self, state: RegulatedState, context: Context, key: jax.Array) -> RegulatedState:
        chooser_key, reflection_key = jax.random.split(key)
        candidates = partial(practice.sample_permitted, self, context)
        state = state._replace(
            chooser=self.chooser.refresh(state.chooser, context, chooser_key, candidates),
            proposals=state.proposals._replace(place=jnp.full_like(state.proposals.place, -1)),
        )
        return jax.lax.cond(context.refresh_due, lambda: reflect(self, state, context, reflection_key), lambda: state)

    def grown(self, state: RegulatedState, goals: GoalSpace) -> GoalSpace:
        return with_proposals(goals, state.proposals) if isinstance(goals, GoalList) else goals

    def goal_room(self) -> int:
        return self.proposal_room

    def steer(self, state: RegulatedState, learner: Any, outcome: Outcome) -> tuple[Any, Outcome]:
        factors = strategies.factors(self, state.plan, learner)
        learner = learner.replace(**{name: getattr(learner, name) * factor for name, factor in factors.items()})
        return learner, outcome._replace(reward=jnp.where(state.plan.ignores_reward, outcome.success, outcome.reward))

    def uncertainty(self, state: RegulatedState, context: Context, rows: jax.Array) -> jax.Array:
        """The larger of its skill's and, once it has practised, the chooser's, which knows of new words."""
        describe = practice.tools_of(context).describe
        (now, earlier), (vectors, _) = jax.lax.map(lambda old: describe(rows, old), jnp.array([False, True]))
        skill = knowledge.distances(vectors, state.inventory.centres).argmin(axis=1)
        of_words = state.chooser.practice.any() * self.chooser.uncertainty(state.chooser, context, rows)
        return jnp.maximum(knowledge.uncertainty(now, earlier, skill, state.evidence.skills), of_words)

    def goals_changed(self, state: RegulatedState, context: Context, kept: jax.Array, key: jax.Array) -> RegulatedState:
        """Drop removed and forbidden goals, and nothing else: it must notice a new world for itself."""

        def staying(index: jax.Array, real: jax.Array) -> tuple[jax.Array, jax.Array]:
            there = real & (index < kept)
            there &= practice.permitted(self, context, context.goals.at(index * there))
            return index * there, there

        pool, examples = self.chooser.goals_changed(state.chooser, context, kept, key), state.inventory.examples
        index, filled = staying(pool.index, pool.filled)
        sample, mastered = (Watched(*staying(*one[:2]), *one[2:]) for one in (state.sample, state.mastered))
        return state._replace(
            person=practice.sample_permitted(self, context, key, SYLLABUS_GOALS, state.episodes),
            chooser=pool._replace(index=index, filled=filled),
            sample=sample,
            mastered=mastered,
            added=state.added * (kept > 0),
            inventory=state.inventory._replace(examples=jnp.where(examples < kept, examples, -1)),
        )

    def goals_scored(self, goals: GoalSpace) -> int:
        return 2 * (2 * self.watched + self.skills * EXAMPLES + self.variations) + self.chooser.goals_scored(goals)
