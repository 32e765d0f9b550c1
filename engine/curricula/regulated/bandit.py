"""A discounted Thompson-sampling bandit for three decisions: the strategy, the learning rate and rehearsal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

WHAT, RATE, REHEARSAL = range(3)
OPTIONS = 4  # the number of strategies. The other two decisions use the first three: low, unchanged and high
UNCHANGED = 1
TRACE = 0.5  # the eligibility trace's decay per period, as progress shows up late


class Bandit(NamedTuple):
    """The bandit's statistics. The arrays are [decisions, options]."""

    claim: jax.Array  # the eligibility trace: each option's share of the credit for this period's progress
    evidence: jax.Array  # the discounted sum of past claims
    credit: jax.Array  # the same sum, with each claim weighted by the progress that followed
    spread: jax.Array  # scalar: a running mean of the squared progress

    @classmethod
    def new(cls) -> "Bandit":
        claim, evidence, credit = jnp.zeros((3, 3, OPTIONS))
        return cls(claim, evidence, credit, jnp.float32(0.02**2))

    @property
    def worth(self) -> jax.Array:
        """Each option's estimated progress per period, shrunk toward its decision's mean when evidence is scarce."""
        mean = self.credit.sum(axis=1, keepdims=True) / jnp.maximum(self.evidence.sum(axis=1, keepdims=True), 1e-9)
        return (self.credit + mean) / (self.evidence + 1)

    def credited(self, progress: jax.Array, discount: jax.Array | float) -> "Bandit":
        return self._replace(
            evidence=discount * self.evidence + self.claim,
            credit=discount * self.credit + self.claim * progress,
            spread=discount * self.spread + (1 - discount) * progress**2,
        )

    def choose(self, allowed: jax.Array, key: jax.Array) -> jax.Array:
        """Sample int32[decisions] options. The noise is half a standard error, as a run has only tens of periods."""
        error = 0.5 * jnp.sqrt((self.spread + 1e-8) / (self.evidence + 1))
        return jnp.where(allowed, self.worth + error * jax.random.normal(key, error.shape), -jnp.inf).argmax(axis=1)

    def following(self, choice: jax.Array, control: jax.Array) -> "Bandit":
        """Add `choice` to the eligibility trace, scaled by the agent's `control`."""
        return self._replace(claim=TRACE * self.claim + (1 - TRACE) * control * jax.nn.one_hot(choice, OPTIONS))

    def forgetful(self, forget: jax.Array) -> "Bandit":
        return self._replace(evidence=self.evidence * ~forget, credit=self.credit * ~forget)


def strategy_shares(chosen: jax.Array, focus: jax.Array | float, max_shares: jax.Array) -> jax.Array:
    """Return float32[strategies] shares, capped at `max_shares`. The others' excess goes to the chosen strategy."""
    is_chosen = jnp.arange(len(max_shares)) == chosen
    others = jnp.where(is_chosen, 0, jnp.minimum((1 - focus) / (len(max_shares) - 1), max_shares))
    return others + is_chosen * jnp.minimum(1 - others.sum(), max_shares)


def allowed_options(focus: jax.Array | float, max_shares: jax.Array, choosable: jax.Array) -> jax.Array:
    """Return a bool[decisions, options] mask. It bars a strategy whose share cannot rise, unless no share can."""
    max_shares = jnp.where(choosable, max_shares, -1)
    can_grow = max_shares > (1 - focus) / (len(max_shares) - 1) + 1e-6
    levels = jnp.arange(OPTIONS) < 3
    return jnp.stack([jnp.where(can_grow.any(), can_grow, max_shares == max_shares.max()), levels, levels])
