"""How to learn: the agent's three strategies, their weights, and what they do to the learner."""

from typing import Any

import jax
import jax.numpy as jnp

from magellax.engine.curricula.regulated.alarms import FORGETTING, STAGNATION
from magellax.engine.curricula.regulated.settings import RegulationSettings
from magellax.engine.curricula.regulated.state import Plan, RegulatedState
from magellax.engine.optimizer import OptimizerSettings

FADING = 0.9  # the share of its weight that a strategy keeps at a reflection with no alarm for it


def answered(state: RegulatedState) -> Plan:
    """Give weight to the strategy of each active alarm, and let the others fade."""
    plan, failing = state.plan, state.monitor.failing
    explore = jnp.where(failing[STAGNATION], 1, jnp.maximum(state.change.size, FADING * plan.explore))
    return plan._replace(explore=explore, review=jnp.where(failing[FORGETTING], 1, FADING * plan.review))


def weights(settings: RegulationSettings, plan: Plan) -> dict[str, jax.Array]:
    """Each strategy's weight within the bounds. They sum to 1, and exploring comes before review."""
    explore = settings.autonomy_cap * jnp.minimum(plan.explore, settings.max_explore)
    review = jnp.minimum(settings.autonomy_cap * jnp.minimum(plan.review, settings.max_review), 1 - explore)
    return {"progress": 1 - explore - review, "explore": explore, "review": review}


def factors(settings: RegulationSettings, plan: Plan, learner: Any) -> dict[str, jax.Array]:
    """Multipliers of those settings that the learner has: each strategy's own, to the power of its weight."""

    def rise(now: Any, most: Any) -> jax.Array:
        return jnp.clip(most / jnp.maximum(now, 1e-12), 1, settings.rate_high)

    # A schedule that suits one world leaves the learner too slow for the next. Its peak is known to be safe.
    to_peak: Any = 1
    if isinstance(learner, OptimizerSettings):  # a rate that is still warming up would rise past the peak
        to_peak = rise(learner.rate(jnp.maximum(plan.updates, learner.warmup_updates)), learner.learning_rate)
    exploring_and_reviewing = {
        "learning_rate": (to_peak, settings.rate_low),
        "target_rate": (rise(getattr(learner, "target_rate", 1), 1), 1),
        "entropy_weight": (settings.entropy_high, 1),
        "rehearsal_share": (settings.rehearsal_low, settings.rehearsal_high),
    }
    weight = weights(settings, plan)
    return {
        name: explore ** weight["explore"] * review ** weight["review"]
        for name, (explore, review) in exploring_and_reviewing.items()
        if getattr(learner, name, None) is not None
    }
