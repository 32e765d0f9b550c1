"""A reflection: rescore goals and skills, measure the last period, and plan the next."""

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw, where_rows
from magellax.engine.curricula.base import Context
from magellax.engine.curricula.progress import CAUGHT_UP, familiarity
from magellax.engine.curricula.regulated import knowledge, practice, strategies
from magellax.engine.curricula.regulated.alarms import PROXY, Measured, detect
from magellax.engine.curricula.regulated.knowledge import Outcomes
from magellax.engine.curricula.regulated.proposals import keep_learnable
from magellax.engine.curricula.regulated.settings import RegulationSettings
from magellax.engine.curricula.regulated.state import (
    MASTERED,
    PROBE,
    RETEST,
    SYLLABUS_GOALS,
    Evidence,
    RegulatedState,
    Watched,
)
from magellax.envs import GoalList

_DECAY = 0.5  # the weight that calibration statistics keep at each reflection
_TURNOVER = 0.1  # the chance that a mastered goal gives its slot to a newer one


def reflect(settings: RegulationSettings, state: RegulatedState, context: Context, key: jax.Array) -> RegulatedState:
    """The chooser has just rescored its pool."""
    score_key, syllabus_key = jax.random.split(key)
    state, predicted_gain = _rescore_and_propose(settings, state, context, score_key)
    state = _replan(settings, _measure(state, predicted_gain), context)
    bins, skills, sources, _ = state.evidence
    return state._replace(
        evidence=Evidence(bins.faded(_DECAY), skills.faded(_DECAY), Outcomes.none(len(sources.count)), jnp.zeros(())),
        person=practice.sample_permitted(settings, context, syllabus_key, SYLLABUS_GOALS, state.episodes),
    )


def _rescore_and_propose(
    settings: RegulationSettings, state: RegulatedState, context: Context, key: jax.Array
) -> tuple[RegulatedState, jax.Array]:
    """Score a new sample and the mastered goals, recluster and propose goals. Also return the competence gain."""
    sample_key, variation_key, turnover_key = jax.random.split(key, 3)
    goals, pool, examples = context.goals, state.chooser, state.inventory.examples
    slots = weighted_draw(sample_key, settings.chooser.distribution(pool, context).probability, settings.watched)
    index = jnp.concatenate([pool.index[slots], state.mastered.index])
    real, known = jnp.concatenate([pool.filled[slots], state.mastered.real]), len(index)

    # One batch, so that the compiled step contains the model once here, not three times.
    variations = _variations(settings, state, context, variation_key)
    rows = jnp.concatenate([goals.at(jnp.concatenate([index, jnp.maximum(examples.ravel(), 0)])), variations])
    describe = practice.tools_of(context).describe
    (now, earlier), (vectors, _) = jax.lax.map(lambda old: describe(rows, old), jnp.array([False, True]))

    # Weight by competence, or impossible goals would take nearly every cluster.
    anchors = vectors[known : known + examples.size].reshape(*examples.shape, -1) * (examples >= 0)[..., None]
    anchored = (examples >= 0).sum(axis=1)
    centres = anchors.sum(axis=1) / jnp.maximum(anchored, 1)[:, None]
    centres = knowledge.cluster(vectors[:known], real * (0.02 + now[:known]), centres, anchored > 0)
    inventory, skill = knowledge.take_inventory(centres, index, real, vectors[:known], now[:known], earlier[:known])

    columns = [column.reshape(2, -1) for column in (index, real, now[:known], skill)]
    sample, mastered = map(Watched._make, zip(*columns, strict=True))
    free = ~mastered.real | (jax.random.uniform(turnover_key, slots.shape) < _TURNOVER)
    mastered = where_rows(free & sample.real & (sample.competence > MASTERED), sample, mastered)
    state = state._replace(sample=sample, mastered=mastered, inventory=inventory)
    if len(variations):
        assert isinstance(goals, GoalList)
        share = settings.proposal_share * practice.autonomy(settings, state)
        max_new = jnp.minimum(jnp.round(share * len(variations)), settings.proposal_room - state.added)
        allowed = practice.permitted(settings, context, variations)
        proposals = keep_learnable(goals, variations, now[-len(variations) :], allowed, max_new)
        state = state._replace(proposals=proposals, added=state.added + (proposals.place >= 0).sum())
    gain = jnp.sum(inventory.trend) / jnp.maximum((inventory.goals > 0).sum(), 1) / (context.queue_length - 1)
    return state, gain


def _variations(settings: RegulationSettings, state: RegulatedState, context: Context, key: jax.Array) -> jax.Array:
    """Mutate the goals that it practises, and most of all those that are neither hopeless nor mastered."""
    mutate, pool = practice.tools_of(context).mutate, state.chooser
    if mutate is None or not settings.proposal_room or not isinstance(context.goals, GoalList):
        return state.proposals.rows[:0]
    parent_key, mutation_key = jax.random.split(key)
    promising = jnp.where(pool.ahead, 0.25, pool.competence * (1 - pool.competence) + 0.01)
    weight = settings.chooser.distribution(pool, context).probability * promising
    parents = context.goals.at(pool.index[weighted_draw(parent_key, weight, settings.variations)])
    return jax.vmap(mutate)(parents, jax.random.split(mutation_key, settings.variations))


def _measure(state: RegulatedState, predicted_gain: jax.Array) -> RegulatedState:
    """Measure the period. Progress is the predicted gain plus the change in the probes' prediction error."""
    sources, pool = state.evidence.sources, state.chooser
    probes = jnp.stack(sources)[:, PROBE] + jnp.stack(sources)[:, RETEST]
    # Smooth the error: its raw change between periods has six times the variance, and hides the gain.
    surprise = jnp.where(probes[0] > 0, (Outcomes(*probes).bias + state.surprise) / 2, state.surprise)
    episodes, within_reach = jnp.maximum(sources.count.sum(), 1), pool.ahead | (pool.competence >= CAUGHT_UP)
    measured = Measured(
        calibration_error=knowledge.calibration_error(state.evidence.bins),
        progress=jnp.where(state.monitor.calibrated_once, predicted_gain + surprise - state.surprise, 0),
        unmastered=jnp.sum(pool.filled & pool.ahead) / jnp.maximum(jnp.sum(pool.filled & within_reach), 1),
        retests=sources.count[RETEST],
        retest_success=sources.success[RETEST],
        probes=sources.count[PROBE],
        probe_success=sources.success[PROBE],
        training_return=state.evidence.reward / episodes,
        training_success=sources.reached.sum() / episodes,
    )
    return state._replace(measured=measured, surprise=surprise)


def _replan(settings: RegulationSettings, state: RegulatedState, context: Context) -> RegulatedState:
    """Detect failures, choose the strategies, and grant or withdraw control."""
    error = state.measured.calibration_error
    monitor = detect(state.monitor, state.measured, settings.earn_error, settings.alarm_error, settings.patience)
    familiar = familiarity(state.change.words, context, context.goals.at(state.sample.index)).mean()
    threshold = settings.change_evidence
    change = state.change.tested(familiar, state.chooser.practice > 0, state.measured.retest_success, threshold)
    state = state._replace(
        monitor=monitor._replace(failing=monitor.failing & settings.reflection),
        change=change._replace(found=change.found & settings.reflection, size=change.size * settings.reflection),
    )
    proxy = state.monitor.failing[PROXY]
    earned = jnp.minimum(state.plan.earned + settings.autonomy_step * (error < settings.earn_error), 1)
    plan = strategies.answered(state)._replace(
        earned=jnp.where((error > settings.alarm_error) | proxy, 0, earned),
        ignores_reward=state.plan.ignores_reward | proxy,
        updates=context.updates,
    )
    # In another world, a goal that was mastered may be impossible, and would be retested and reviewed for good.
    kept = state.mastered.real & ~(state.change.found & (state.mastered.competence < CAUGHT_UP))
    return state._replace(plan=plan, mastered=state.mastered._replace(real=kept))
