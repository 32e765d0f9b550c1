"""Choosing how to learn: Thompson sampling on discounted evidence, for three decisions at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

WHAT, RATE, REHEARSAL = range(3)
OPTIONS = 4  # the strategies. The other two decisions use the first three, for low, unchanged and high
UNCHANGED = 1
TRACE = 0.5  # what a choice keeps of its claim on the next period's progress, as learning shows late


class Bandit(NamedTuple):
    """The arrays are [decisions, options]."""

    claim: jax.Array  # on the progress of the period under way
    evidence: jax.Array  # the discounted sum of past claims
    credit: jax.Array  # the same, each times the progress that followed
    spread: jax.Array  # scalar: a running mean of the squared progress

    @classmethod
    def new(cls) -> "Bandit":
        claim, evidence, credit = jnp.zeros((3, 3, OPTIONS))
        return cls(claim, evidence, credit, jnp.float32(0.02**2))

    @property
    def worth(self) -> jax.Array:
        """Progress in a period. With little evidence, an option is taken to be like the others."""
        usual = self.credit.sum(axis=1, keepdims=True) / jnp.maximum(self.evidence.sum(axis=1, keepdims=True), 1e-9)
        return (self.credit + usual) / (self.evidence + 1)

    def credited(self, progress: jax.Array, discount: jax.Array | float) -> "Bandit":
        return self._replace(
            evidence=discount * self.evidence + self.claim,
            credit=discount * self.credit + self.claim * progress,
            spread=discount * self.spread + (1 - discount) * progress**2,
        )

    def choose(self, allowed: jax.Array, key: jax.Array) -> jax.Array:
        """int32[decisions]. The noise is half of a standard error, as there are only tens of periods to learn in."""
        error = 0.5 * jnp.sqrt((self.spread + 1e-8) / (self.evidence + 1))
        return jnp.where(allowed, self.worth + error * jax.random.normal(key, error.shape), -jnp.inf).argmax(axis=1)

    def following(self, choice: jax.Array, control: jax.Array) -> "Bandit":
        """A choice claims as much of what follows as the agent has `control`."""
        return self._replace(claim=TRACE * self.claim + (1 - TRACE) * control * jax.nn.one_hot(choice, OPTIONS))

    def forgetful(self, forget: jax.Array) -> "Bandit":
        return self._replace(evidence=self.evidence * ~forget, credit=self.credit * ~forget)


def strategy_shares(chosen: jax.Array, focus: jax.Array | float, most: jax.Array) -> jax.Array:
    """float32[strategies], within the bounds. What those take from the others goes to the chosen one, if it may."""
    is_chosen = jnp.arange(len(most)) == chosen
    others = jnp.where(is_chosen, 0, jnp.minimum((1 - focus) / (len(most) - 1), most))
    return others + is_chosen * jnp.minimum(1 - others.sum(), most)


def allowed_options(focus: jax.Array | float, most: jax.Array, choosable: jax.Array) -> jax.Array:
    """bool[decisions, options]. Choosing a strategy must be able to raise its share, unless that holds for none."""
    most = jnp.where(choosable, most, -1)
    roomy = most > (1 - focus) / (len(most) - 1) + 1e-6
    levels = jnp.arange(OPTIONS) < 3
    return jnp.stack([jnp.where(roomy.any(), roomy, most == most.max()), levels, levels])
