"""A reflection: rescore goals and skills, measure the last period, and plan the next."""

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import Context
from magellax.engine.curricula.regulated import knowledge, practice
from magellax.engine.curricula.regulated.alarms import MISCALIBRATION, PROXY, STAGNATION, Measured, detect
from magellax.engine.curricula.regulated.knowledge import Outcomes
from magellax.engine.curricula.regulated.proposals import keep_learnable
from magellax.engine.curricula.regulated.settings import FOLLOW_UP, PROGRESS, RegulationSettings
from magellax.engine.curricula.regulated.state import (
    NO_DOUBT,
    PROBE,
    RECENT,
    RETEST,
    SYLLABUS_GOALS,
    Control,
    Evidence,
    Reached,
    RegulatedState,
    Scored,
)
from magellax.engine.curricula.solved import Solved
from magellax.envs import GoalList

LOW_TRUST = 0.25
CALMING = 0.8  # the share of its distance from rest that the urgency keeps at a reflection
_DECAY = 0.5  # the weight that calibration statistics keep at each reflection


def reflect(settings: RegulationSettings, state: RegulatedState, context: Context, key: jax.Array) -> RegulatedState:
    score_key, _, syllabus_key = jax.random.split(key, 3)
    state, predicted_gain = _rescore_and_propose(settings, state, context, score_key)
    state = replan(settings, _raise_alarms(settings, _measure(state, predicted_gain)))
    bins, skills, sources, _ = state.evidence
    return state._replace(
        evidence=Evidence(bins.faded(_DECAY), skills.faded(_DECAY), Outcomes.none(len(sources.count)), jnp.zeros(())),
        person=practice.sample_permitted(settings, context, syllabus_key, SYLLABUS_GOALS, state.episodes),
    )


def _rescore_and_propose(
    settings: RegulationSettings, state: RegulatedState, context: Context, key: jax.Array
) -> tuple[RegulatedState, jax.Array]:
    """Score a new pool and the stored goals, recluster and propose goals. Also return the competence gain."""
    pool_key, variation_key = jax.random.split(key)
    goals, (solved, best, _), examples = context.goals, state.reached, state.inventory.examples
    fresh = practice.sample_permitted(settings, context, pool_key, settings.pool_size)
    finder = settings.explorer.rescored(state.portfolio.finder, context, fresh)
    pool = jnp.where((finder.weight > 0) | (jnp.arange(len(finder.index)) < len(fresh)), finder.index, -1)
    index = jnp.concatenate([pool, state.recent, jnp.where(solved.doubt > 0, solved.index, -1)])
    known, scored = len(index), len(pool) + RECENT

    # One batch, so that the compiled step contains the model once here, not four times.
    variations = _variations(settings, state, context, variation_key)
    rows = jnp.concatenate([goals.at(jnp.maximum(jnp.concatenate([index, examples.ravel()]), 0)), variations])
    describe = practice.tools_of(context).describe
    (now, earlier), (vectors, _) = jax.lax.map(lambda old: describe(rows, old), jnp.array([False, True]))
    allowed = practice.permitted(settings, context, rows)
    real, index = (index >= 0) & allowed[:known], jnp.maximum(index, 0)

    # Weight by competence, or impossible goals would take nearly every cluster.
    weight = real * (0.02 + jnp.where(jnp.arange(known) < scored, now[:known], 1))
    anchors = vectors[known : known + examples.size].reshape(*examples.shape, -1) * (examples >= 0)[..., None]
    anchored = (examples >= 0).sum(axis=1)
    centres = knowledge.cluster(
        vectors[:known], weight, anchors.sum(axis=1) / jnp.maximum(anchored, 1)[:, None], anchored > 0
    )
    inventory, skill = knowledge.take_inventory(centres, index, real, vectors[:known], now[:known], earlier[:known])

    doubt = jnp.where(real[scored:], jnp.maximum(1 - now[scored:known], NO_DOUBT), 0)
    best = jnp.maximum(best, now[scored:known]) * (doubt > 0)
    state = state._replace(
        scored=Scored(index[:scored], real[:scored], now[:scored], earlier[:scored], skill[:scored]),
        reached=Reached(Solved(solved.index, doubt), best, skill[scored:]),
        inventory=inventory,
        portfolio=state.portfolio._replace(finder=finder),
    )
    if len(variations):
        assert isinstance(goals, GoalList)
        share = settings.proposal_share * practice.autonomy(settings, state) * state.plan.trust
        max_new = jnp.minimum(jnp.round(share * len(variations)), settings.proposal_room - state.added)
        proposals = keep_learnable(goals, variations, now[-len(variations) :], allowed[-len(variations) :], max_new)
        newest = jnp.sort(jnp.concatenate([proposals.place, state.recent]), descending=True)[:RECENT]
        state = state._replace(proposals=proposals, recent=newest, added=state.added + (proposals.place >= 0).sum())
    gain = jnp.sum(inventory.trend) / jnp.maximum((inventory.goals > 0).sum(), 1) / (context.queue_length - 1)
    return state, gain


def _variations(settings: RegulationSettings, state: RegulatedState, context: Context, key: jax.Array) -> jax.Array:
    """Mutate goals that have high ALP, or that were solved despite low competence."""
    mutate = practice.tools_of(context).mutate
    if mutate is None or not settings.proposal_room or not isinstance(context.goals, GoalList):
        return state.proposals.rows[:0]
    parent_key, mutation_key = jax.random.split(key)
    weights, uniform = practice.strategies(settings, state)
    entries = weighted_draw(parent_key, weights[PROGRESS] + weights[FOLLOW_UP] + 0.05 * uniform, settings.variations)
    parents = context.goals.at(practice.known_goals(state)[0][entries])
    return jax.vmap(mutate)(parents, jax.random.split(mutation_key, settings.variations))


def _measure(state: RegulatedState, predicted_gain: jax.Array) -> RegulatedState:
    """Measure the period. Progress is the predicted gain plus the change in the probes' prediction error."""
    sources, solved = state.evidence.sources, state.reached.solved
    probes = jnp.stack(sources)[:, PROBE] + jnp.stack(sources)[:, RETEST]
    # Smooth the error: its raw change between periods has six times the variance, and hides the gain.
    surprise = jnp.where(probes[0] > 0, (Outcomes(*probes).bias + state.surprise) / 2, state.surprise)
    episodes, reached = jnp.maximum(sources.count.sum(), 1), solved.doubt > 0
    measured = Measured(
        calibration_error=knowledge.calibration_error(state.evidence.bins),
        progress=jnp.where(state.monitor.calibrated_once, predicted_gain + surprise - state.surprise, 0),
        unmastered=(solved.doubt > 0.5).sum() / jnp.maximum(reached.sum(), 1),
        retests=sources.count[RETEST],
        retest_success=sources.success[RETEST],
        probes=sources.count[PROBE],
        probe_success=sources.success[PROBE],
        training_return=state.evidence.reward / episodes,
        training_success=sources.reached.sum() / episodes,
    )
    return state._replace(measured=measured, surprise=surprise)


def _raise_alarms(settings: RegulationSettings, state: RegulatedState) -> RegulatedState:
    """Detect failures, and grant or withdraw control."""
    plan, error = state.plan, state.measured.calibration_error
    monitor = detect(state.monitor, state.measured, settings.earn_error, settings.alarm_error, settings.patience)
    failing = monitor.failing & settings.reflection
    earned = jnp.minimum(plan.earned + settings.autonomy_step * (error < settings.earn_error), 1)
    plan = Control(
        earned=jnp.where((error > settings.alarm_error) | failing[PROXY], 0, earned),
        trust=jnp.where(failing[MISCALIBRATION], LOW_TRUST, jnp.minimum(2 * plan.trust, 1)),
        ignores_reward=plan.ignores_reward | failing[PROXY],
    )
    return state._replace(monitor=monitor._replace(failing=failing), plan=plan)


def replan(settings: RegulationSettings, state: RegulatedState) -> RegulatedState:
    """Respond to any change of world, fade the strategies' worth, and move the urgency that steers the learner."""
    old = state.portfolio
    changed = settings.reflection & (old.evidence > settings.change_evidence)
    reached = state.reached.only(~old.retrial.failed(state.reached.solved))
    # Measured progress cannot say that nothing is being learned: its noise hides that of a rare skill.
    quiet = jnp.where((state.measured.unmastered == 0) & reached.solved.doubt.any() & ~changed, old.quiet + 1, 0)
    rest = -1.0 * (settings.reflection & (quiet >= settings.patience))
    # What a strategy was worth in another world, or before a dead end, is no guide.
    outdated = (changed & ~old.changed) | state.monitor.failing[STAGNATION]
    portfolio = old._replace(
        outcomes=old.outcomes.faded(settings.worth_decay * ~outdated),
        evidence=old.evidence * ~changed,
        last_evidence=old.evidence,
        changed=changed,
        urgency=jnp.where(changed, 1, rest + CALMING * (old.urgency - rest)),
        quiet=quiet,
        retrial=old.retrial.opened(reached.solved, changed),
    )
    return state._replace(reached=reached, portfolio=portfolio)
