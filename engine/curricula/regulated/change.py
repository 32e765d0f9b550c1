"""Detection of a change of world, from confident predictions that stop coming true (Page's CUSUM test)."""

import jax
import jax.numpy as jnp

CONFIDENT = 0.6  # a prediction from which an episode counts
USUAL, CHANGED = 0.97, 0.7  # the chance of success as a share of the prediction, before and after a change


def accumulate(evidence: jax.Array, ended: jax.Array, expected: jax.Array, success: jax.Array) -> jax.Array:
    """Add these episodes' log-likelihood ratio for a change. The sum stays above 0, so a long calm hides nothing."""
    ratio = jnp.where(success, CHANGED / USUAL, (1 - CHANGED * expected) / (1 - USUAL * expected))
    return jnp.maximum(evidence + jnp.sum(jnp.log(ratio), where=ended & (expected >= CONFIDENT)), 0)
