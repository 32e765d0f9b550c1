"""The goal distribution, computed from the agent's plan and the user's bounds."""

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import Context, Distribution, GoalTools, normalized
from magellax.engine.curricula.pool import absolute_learning_progress, listed
from magellax.engine.curricula.regulated.alarms import FORGETTING, STAGNATION
from magellax.engine.curricula.regulated.knowledge import even_over_skills
from magellax.engine.curricula.regulated.settings import EXPLORE, REVIEW, STRATEGIES, RegulationSettings
from magellax.engine.curricula.regulated.state import BY_STRATEGY, PROBE, RETEST, SYLLABUS, RegulatedState
from magellax.models.device import dot

BASE_SHARES = (0.7, 0.1, 0.1, 0.1)  # of the practice that does not follow worth
PRIOR_EPISODES = 50  # of no progress, which shrink the worth of a strategy that has drawn little
ALP_FLOOR, GOAL_SHARE, DOUBT_POWER = 0.05, 0.1, 2.5  # counterparts of `Frontier`'s settings
REVIEW_FLOOR, REVIEW_GAIN = 0.1, 5  # review uses 10% of its share with no loss of competence, and all at a loss of 0.18


def tools_of(context: Context) -> GoalTools:
    assert context.tools is not None
    return context.tools


def autonomy(settings: RegulationSettings, state: RegulatedState) -> jax.Array:
    """The share of draws that the agent chooses."""
    return jnp.clip(state.plan.earned, settings.autonomy_floor, settings.autonomy_cap)


def permitted(settings: RegulationSettings, context: Context, rows: jax.Array) -> jax.Array:
    """bool[n]: whether each goal row [n, width] is not forbidden."""
    return ~tools_of(context).matches(rows, settings.forbid) if settings.forbid else jnp.ones(len(rows), bool)


def sample_permitted(
    settings: RegulationSettings, context: Context, key: jax.Array, count: int, episodes: jax.Array | None = None
) -> jax.Array:
    """Sample int32[count] permitted goals uniformly. With `episodes`, from that syllabus stage, unless it is empty."""
    goals, stages = context.goals, [] if episodes is None else settings.stages
    if not settings.forbid and not stages:
        return jax.random.randint(key, (count,), 0, goals.size)
    index = listed(goals)
    rows = goals.at(index)
    allowed = wanted = (index < goals.size) & permitted(settings, context, rows)
    for start, description in stages:
        wanted = jnp.where(episodes >= start, allowed & tools_of(context).matches(rows, (description,)), wanted)  # type: ignore[operator]
    return index[weighted_draw(key, jnp.where(wanted.any(), wanted, allowed).astype(jnp.float32), count)]


def known_goals(state: RegulatedState) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the index, competence and skill of the scored goals, then the solved ones."""
    scored, (solved, _, skill) = state.scored, state.reached
    columns = (scored.index, solved.index), (scored.competence, 1 - solved.doubt), (scored.skill, skill)
    index, competence, skills = map(jnp.concatenate, columns)
    return index, competence, skills


def strategies(settings: RegulationSettings, state: RegulatedState) -> tuple[jax.Array, jax.Array]:
    """Return weights over `known_goals`: [strategies, goals], and uniform on the pool. Each sums to at most 1."""
    scored, (solved, best, skill), trust = state.scored, state.reached, state.plan.trust
    uniform = normalized(scored.real & (jnp.arange(len(scored.real)) < settings.pool_size))

    found = state.portfolio.finder.weight
    explore = trust * normalized(scored.real * jnp.pad(found, (0, len(uniform) - len(found))))
    alp = absolute_learning_progress(scored.competence, scored.earlier, ALP_FLOOR)
    progress = trust * normalized(scored.real * alp)

    doubt = solved.doubt**DOUBT_POWER
    follow_up = normalized(doubt) * jnp.minimum(1, GOAL_SHARE * doubt.sum())
    lost = jnp.maximum(best - (1 - solved.doubt), 0)
    review = even_over_skills(state.reached.mastered, skill, settings.skills + 1) * (REVIEW_GAIN * lost + REVIEW_FLOOR)
    review /= jnp.maximum(review.sum(), 1)

    on_scored = jnp.pad(jnp.stack([explore, progress, uniform]), [(0, 0), (0, len(doubt))])
    on_reached = jnp.pad(jnp.stack([follow_up, review]), [(0, 0), (len(uniform), 0)])
    return jnp.concatenate([on_scored[:2], on_reached]), on_scored[2]


def worth(state: RegulatedState) -> jax.Array:
    """float32[strategies]: how far the outcomes of each one's own episodes were from their predictions."""
    count, predicted, reached = state.portfolio.outcomes
    return abs(reached - predicted) / (count + PRIOR_EPISODES)


def planned_shares(settings: RegulationSettings, state: RegulatedState) -> jax.Array:
    """float32[strategies]: their shares of practice, within the bounds. `focus` follows worth, or answers an alarm."""
    choosable, base = settings.choosable, jnp.array(BASE_SHARES)
    earned = normalized(choosable * (worth(state) + 1e-6 * base))
    for failure, response in ((STAGNATION, EXPLORE), (FORGETTING, REVIEW)):
        responds = state.monitor.failing[failure] & choosable[response]
        earned = jnp.where(responds, jnp.arange(len(STRATEGIES)) == response, earned)
    shares = jnp.minimum(settings.focus * earned + (1 - settings.focus) * base, settings.max_shares)
    return shares.at[EXPLORE].set(jnp.minimum(1 - shares[1:].sum(), settings.max_explore))


def practice_table(settings: RegulationSettings, state: RegulatedState) -> jax.Array:
    """float32[strategies, known goals]: the probabilities of practice. What the bounds cut is missing from the sum.

    What a strategy leaves unused goes to `explore`, up to `max_explore`, and is then uniform over the pool.
    """
    (weights, uniform), planned = strategies(settings, state), planned_shares(settings, state)
    unused = dot(planned[1:], 1 - weights[1:].sum(axis=1))
    shares = planned.at[EXPLORE].add(jnp.clip(settings.max_explore - planned[EXPLORE], 0, unused))
    rest = jnp.maximum(planned.sum() - dot(shares, weights).sum(), 0)
    return (shares[:, None] * weights).at[EXPLORE].add(rest * uniform)


def draw_table(settings: RegulationSettings, state: RegulatedState) -> tuple[Distribution, jax.Array]:
    """Return the distribution and each entry's `Draws.source`. `uniform` is 0, to exclude forbidden goals."""
    (index, competence, skill), (weights, uniform) = known_goals(state), strategies(settings, state)
    tags = settings.skills + 1
    retests = 0.5 * even_over_skills(jnp.pad(state.reached.mastered, (len(state.scored.index), 0)), skill, tags)
    probes = (1 - retests.sum()) * even_over_skills(uniform > 0, skill, tags)

    probing = jnp.minimum(settings.probe_share, settings.autonomy_cap)
    practising = jnp.maximum(autonomy(settings, state) - probing, 0)
    kinds = dict(enumerate(practising * practice_table(settings, state), BY_STRATEGY))
    if not settings.syllabus:
        # The draws that it has yet to earn explore, as the default curriculum would. Uniform ones would waste them.
        unearned = settings.autonomy_cap - probing - practising
        kinds[BY_STRATEGY + EXPLORE] += unearned * (settings.max_explore * weights[EXPLORE])
    kinds |= {PROBE: probing * probes, RETEST: probing * retests}

    own = jnp.concatenate(list(kinds.values()))
    left, count = jnp.maximum(1 - own.sum(), 0), len(state.person)  # for the syllabus
    distribution = Distribution(
        index=jnp.concatenate([jnp.tile(index, len(kinds)), state.person]),
        probability=jnp.concatenate([own, jnp.full(count, left / count)]),
        competence=jnp.pad(jnp.tile(competence, len(kinds)), (0, count)),
        uniform=jnp.zeros(()),
    )
    sources = [kind * tags + skill for kind in kinds]
    return distribution, jnp.concatenate([*sources, jnp.full(count, SYLLABUS * tags + settings.skills)])
