"""The goal distribution, computed from the agent's plan and the user's bounds."""

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import Context, Distribution, GoalTools, normalized
from magellax.engine.curricula.groups import listed
from magellax.engine.curricula.regulated.knowledge import balanced
from magellax.engine.curricula.regulated.planners import DOUBT_POWER, planner_of
from magellax.engine.curricula.regulated.settings import RegulationSettings
from magellax.engine.curricula.regulated.state import MASTERED, PROBE, RETEST, SYLLABUS, RegulatedState, autonomy
from magellax.models.device import dot

ALP_FLOOR, GOAL_SHARE = 0.05, 0.1  # counterparts of `Frontier`'s settings
REVIEW_FLOOR, REVIEW_GAIN = 0.1, 5  # review uses 10% of its share with no loss of competence, and all at a loss of 0.18


def tools_of(context: Context) -> GoalTools:
    if context.tools is None:
        raise ValueError(
            "the curriculum self-regulated must drive a training run; it cannot watch one, or serve a trainer"
        )
    return context.tools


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

    alp = abs(scored.competence - scored.earlier)
    explore, progress = planner_of(settings).explore(state), trust * normalized(scored.real * alp * (alp >= ALP_FLOOR))

    doubt = solved.doubt**DOUBT_POWER
    follow_up = normalized(doubt) * jnp.minimum(1, GOAL_SHARE * doubt.sum())
    once_mastered = (solved.doubt > 0) & (best > MASTERED)
    lost = jnp.maximum(best - (1 - solved.doubt), 0)
    review = balanced(once_mastered, skill, settings.skills + 1) * (REVIEW_GAIN * lost + REVIEW_FLOOR)
    review /= jnp.maximum(review.sum(), 1)

    on_scored = jnp.pad(jnp.stack([explore, progress, uniform]), [(0, 0), (0, len(doubt))])
    on_reached = jnp.pad(jnp.stack([follow_up, review]), [(0, 0), (len(uniform), 0)])
    return jnp.concatenate([on_scored[:2], on_reached]), on_scored[2]


def given_shares(
    settings: RegulationSettings, state: RegulatedState, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each strategy's share of the practice draws, and the total that the bounds allow.

    Unused shares go to `explore`, up to `max_explore`.
    """
    shares = planner_of(settings).shares(state)
    unused = dot(shares[1:], 1 - weights[1:].sum(axis=1))
    return shares.at[0].add(jnp.clip(settings.max_explore - shares[0], 0, unused)), shares.sum()


def drawn_shares(settings: RegulationSettings, state: RegulatedState) -> jax.Array:
    """float32[strategies]: the shares of practice actually drawn. Uniform draws count as `explore`."""
    weights, _ = strategies(settings, state)
    shares, allowed = given_shares(settings, state, weights)
    others = shares[1:] * weights[1:].sum(axis=1)
    return jnp.concatenate([jnp.maximum(allowed - others.sum(keepdims=True), 0), others])


def draw_table(settings: RegulationSettings, state: RegulatedState) -> tuple[Distribution, jax.Array]:
    """Return the distribution and each entry's `Draws.source`. `uniform` is 0, to exclude forbidden goals."""
    index, competence, skill = known_goals(state)
    weights, uniform = strategies(settings, state)
    shares, allowed = given_shares(settings, state, weights)
    # Unused probability is uniform over the pool. Probability cut by the bounds goes to the syllabus.
    practice = planner_of(settings).tagged(
        shares, weights, jnp.maximum(allowed - dot(shares, weights).sum(), 0) * uniform
    )

    solved, best, _ = state.reached
    retested = jnp.pad((solved.doubt > 0) & (best > MASTERED), (len(state.scored.index), 0))
    retests = 0.5 * balanced(retested, skill, settings.skills + 1)
    probes = (1 - retests.sum()) * balanced(uniform > 0, skill, settings.skills + 1)

    probing = jnp.minimum(settings.probe_share, settings.autonomy_cap)
    practising = jnp.maximum(autonomy(settings, state) - probing, 0)
    kinds = {kind: practising * part for kind, part in practice.items()}
    for kind, part in planner_of(settings).unearned(weights).items():
        kinds[kind] += (settings.autonomy_cap - probing - practising) * part
    kinds |= {PROBE: probing * probes, RETEST: probing * retests}
    own = jnp.concatenate(list(kinds.values()))
    left, persons = jnp.maximum(1 - own.sum(), 0), len(state.person)
    distribution = Distribution(
        index=jnp.concatenate([jnp.tile(index, len(kinds)), state.person]),
        probability=jnp.concatenate([own, jnp.full(persons, left / persons)]),
        competence=jnp.pad(jnp.tile(competence, len(kinds)), (0, persons)),
        uniform=jnp.zeros(()),
    )
    tags = settings.skills + 1
    sources = [kind * tags + skill for kind in kinds]
    return distribution, jnp.concatenate([*sources, jnp.full(persons, SYLLABUS * tags + settings.skills)])
