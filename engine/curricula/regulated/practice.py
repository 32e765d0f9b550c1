"""What to learn: the goal distribution, from the agent's plan and the user's bounds."""

import jax
import jax.numpy as jnp

from magellax.engine.buffers import weighted_draw
from magellax.engine.curricula.base import Context, Distribution, GoalTools
from magellax.engine.curricula.pool import listed
from magellax.engine.curricula.regulated import strategies
from magellax.engine.curricula.regulated.knowledge import even_over_skills
from magellax.engine.curricula.regulated.settings import RegulationSettings
from magellax.engine.curricula.regulated.state import PRACTICE, PROBE, RETEST, SYLLABUS, RegulatedState

REVIEWED = 0.25  # the share of practice that the strategy review gives to mastered goals


def tools_of(context: Context) -> GoalTools:
    assert context.tools is not None
    return context.tools


def autonomy(settings: RegulationSettings, state: RegulatedState) -> jax.Array:
    """The share of draws that the agent has earned."""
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


def draw_table(settings: RegulationSettings, state: RegulatedState, context: Context) -> tuple[Distribution, jax.Array]:
    """Return the distribution and each entry's `Draws.source`. `uniform` is 0, to exclude forbidden goals."""
    sample, mastered, tags = state.sample, state.mastered, settings.skills + 1
    probes, retests = (even_over_skills(one.real, one.skill, tags) for one in (sample, mastered))
    chosen = settings.chooser.distribution(state.chooser, context)

    # With no syllabus to fall back on, uniform draws would waste the share that it has yet to earn.
    control = autonomy(settings, state) if settings.syllabus else settings.autonomy_cap
    probing = jnp.minimum(settings.probe_share, settings.autonomy_cap)
    practising = jnp.maximum(control - probing, 0)
    reviewing = REVIEWED * strategies.weights(settings, state.plan)["review"] * retests.sum()
    drawn = practising * (1 - reviewing) * chosen.probability
    probed, retested = probing * (1 - retests.sum() / 2) * probes, (probing / 2 + practising * reviewing) * retests
    left = jnp.maximum(1 - (drawn.sum() + probed.sum() + retested.sum()), 0) / len(state.person)
    columns = [
        jnp.broadcast_arrays(chosen.index, drawn, chosen.competence, PRACTICE * tags + settings.skills),
        jnp.broadcast_arrays(sample.index, probed, sample.competence, PROBE * tags + sample.skill),
        jnp.broadcast_arrays(mastered.index, retested, mastered.competence, RETEST * tags + mastered.skill),
        jnp.broadcast_arrays(state.person, left, 0.0, SYLLABUS * tags + settings.skills),
    ]
    index, probability, competence, source = map(jnp.concatenate, zip(*columns, strict=True))
    return Distribution(index, probability, competence, jnp.zeros(())), source
