"""What the agent knows of itself: how far its predictions hold, and which skills its goals fall into."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

BINS = 5
ENOUGH = 200  # outcomes in a bin. More add no weight, or the many impossible goals would hide every error.
EXAMPLES = 3  # of each skill
_ROUNDS = 3  # of k-means at each reflection


class Outcomes(NamedTuple):
    """Sums over episodes, in groups. Each prediction was made before its episode began."""

    count: jax.Array  # type: ignore[assignment]
    predicted: jax.Array
    reached: jax.Array

    @classmethod
    def none(cls, groups: int) -> "Outcomes":
        return cls(*jnp.zeros((3, groups)))

    def add(self, group: jax.Array, counted: jax.Array, predicted: jax.Array, reached: jax.Array) -> "Outcomes":
        member = ((group[:, None] == jnp.arange(len(self.count))) & counted[:, None]).astype(jnp.float32)
        sums = jnp.stack([jnp.ones_like(predicted), predicted, reached]) @ member
        return Outcomes(*(jnp.stack(self) + sums))

    def faded(self, kept: float) -> "Outcomes":
        return Outcomes(*(kept * jnp.stack(self)))

    @property
    def bias(self) -> jax.Array:
        """How much more often goals were reached than predicted."""
        return (self.reached - self.predicted) / jnp.maximum(self.count, 1)

    @property
    def success(self) -> jax.Array:
        return self.reached / jnp.maximum(self.count, 1)


def bin_of(predicted: jax.Array) -> jax.Array:
    return jnp.minimum((predicted * BINS).astype(jnp.int32), BINS - 1)


def calibration_error(bins: Outcomes) -> jax.Array:
    """The gap between prediction and outcome, averaged over the bins of prediction. With no outcomes it is 1."""
    weight = jnp.minimum(bins.count, ENOUGH)
    return jnp.where(weight.sum() > 0, jnp.sum(weight * abs(bins.bias)) / jnp.maximum(weight.sum(), 1e-9), 1.0)


def uncertainty(now: jax.Array, earlier: jax.Array, skill: jax.Array, by_skill: Outcomes) -> jax.Array:
    """A standard error for competence: from its drift, its skill's bias, and how few outcomes measured that."""
    variance = ((now - earlier) / 2) ** 2 + by_skill.bias[skill] ** 2 + now * (1 - now) / (1 + by_skill.count[skill])
    return jnp.sqrt(variance)


def distances(vectors: jax.Array, centres: jax.Array) -> jax.Array:
    """Squared, as [vectors, centres]."""
    return jnp.maximum((vectors**2).sum(-1)[:, None] - 2 * vectors @ centres.T + (centres**2).sum(-1), 0)


def cluster(vectors: jax.Array, weight: jax.Array, centres: jax.Array, alive: jax.Array) -> jax.Array:
    """Weighted k-means from these centres, which keep their numbers. One that is not `alive`, or whose members weigh
    next to nothing, starts again at the vector that the others explain worst."""

    def reseed(number: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        centres, alive = found
        gap = jnp.where(alive, distances(vectors, centres), 1e9).min(axis=1)
        centre = jnp.where(alive[number], centres[number], vectors[jnp.argmax(weight * gap)])
        return centres.at[number].set(centre), alive.at[number].set(True)

    def members(centres: jax.Array) -> jax.Array:
        return jax.nn.one_hot(distances(vectors, centres).argmin(axis=1), len(centres)) * weight[:, None]

    def move(_: jax.Array, centres: jax.Array) -> jax.Array:
        member = members(centres)
        mass = member.sum(axis=0)[:, None]
        return jnp.where(mass > 0, member.T @ vectors / jnp.maximum(mass, 1e-9), centres)

    alive &= members(centres).sum(axis=0) > 0.002 * weight.sum()
    centres, _ = jax.lax.fori_loop(0, len(centres), reseed, (centres, alive))
    return jax.lax.fori_loop(0, _ROUNDS, move, centres)


class Inventory(NamedTuple):
    """Every array starts with [skills]."""

    centres: jax.Array  # [skills, width]. Embeddings move as the estimator trains, so the examples are what lasts
    examples: jax.Array  # int32[skills, EXAMPLES]: the goals nearest the centre, or -1
    goals: jax.Array  # how many of the scored goals belong to it
    competence: jax.Array
    trend: jax.Array  # competence now, minus under the oldest weights


def take_inventory(
    centres: jax.Array, index: jax.Array, real: jax.Array, vectors: jax.Array, now: jax.Array, earlier: jax.Array
) -> tuple[Inventory, jax.Array]:
    """And the skill of each of these goals."""
    gaps = distances(vectors, centres)
    skill = gaps.argmin(axis=1)
    member = (skill == jnp.arange(len(centres))[:, None]) & real  # [skills, goals]
    goals = member.sum(axis=1)
    competence, trend = jnp.stack([now, now - earlier]) @ member.T / jnp.maximum(goals, 1)
    left, examples = jnp.where(member, gaps.T, jnp.inf), []
    for _ in range(EXAMPLES):  # a pool may hold one goal several times
        examples.append(jnp.where(jnp.isfinite(left.min(axis=1)), index[left.argmin(axis=1)], -1))
        left = jnp.where(index == examples[-1][:, None], jnp.inf, left)
    return Inventory(centres, jnp.stack(examples, axis=1), goals, competence, trend), skill


def balanced(chosen: jax.Array, skill: jax.Array, skills: int) -> jax.Array:
    """Weights for the chosen goals that sum to 1, or to 0 for none, and give each skill among them the same."""
    member = (skill[:, None] == jnp.arange(skills)) & chosen[:, None]
    sizes = member.sum(axis=0)
    return member @ (1 / jnp.maximum(sizes, 1)) / jnp.maximum((sizes > 0).sum(), 1)
