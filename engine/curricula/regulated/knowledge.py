"""The agent's self-knowledge: the calibration of its predictions, and the clustering of its goals into skills."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from magellax.models.device import dot

BINS = 5
ENOUGH = 200  # the cap on a bin's weight, in outcomes. Without it the many impossible goals would hide every error
EXAMPLES = 3  # example goals kept per skill
_KMEANS_STEPS = 3  # k-means iterations per reflection


class Outcomes(NamedTuple):
    """Episode counts and sums of predictions and successes, by group. Each prediction precedes its episode."""

    count: jax.Array  # type: ignore[assignment]
    predicted: jax.Array
    reached: jax.Array

    @classmethod
    def none(cls, groups: int) -> "Outcomes":
        return cls(*jnp.zeros((3, groups)))

    def add(self, group: jax.Array, counted: jax.Array, predicted: jax.Array, reached: jax.Array) -> "Outcomes":
        member = ((group[:, None] == jnp.arange(len(self.count))) & counted[:, None]).astype(jnp.float32)
        sums = dot(jnp.stack([jnp.ones_like(predicted), predicted, reached]), member)
        return Outcomes(*(jnp.stack(self) + sums))

    def faded(self, kept: jax.Array | float) -> "Outcomes":
        return Outcomes(*(kept * jnp.stack(self)))

    @property
    def bias(self) -> jax.Array:
        """The observed success rate minus the predicted one."""
        return (self.reached - self.predicted) / jnp.maximum(self.count, 1)

    @property
    def success(self) -> jax.Array:
        return self.reached / jnp.maximum(self.count, 1)


def bin_of(predicted: jax.Array) -> jax.Array:
    return jnp.minimum((predicted * BINS).astype(jnp.int32), BINS - 1)


def calibration_error(bins: Outcomes) -> jax.Array:
    """Return how far outcomes fall short of predictions, averaged over prediction bins. With no outcomes it is 1.

    An agent that beats its predictions is learning. Counted as error, that would end its autonomy whenever it did well.
    """
    weight, shortfall = jnp.minimum(bins.count, ENOUGH), jnp.maximum(-bins.bias, 0)
    return jnp.where(weight.sum() > 0, jnp.sum(weight * shortfall) / jnp.maximum(weight.sum(), 1e-9), 1.0)


def uncertainty(now: jax.Array, earlier: jax.Array, skill: jax.Array, by_skill: Outcomes) -> jax.Array:
    """Estimate the standard error of competence from its drift, its skill's bias and that skill's sample size."""
    variance = ((now - earlier) / 2) ** 2 + by_skill.bias[skill] ** 2 + now * (1 - now) / (1 + by_skill.count[skill])
    return jnp.sqrt(variance)


def distances(vectors: jax.Array, centres: jax.Array) -> jax.Array:
    """Return squared Euclidean distances, as [vectors, centres]."""
    return jnp.maximum((vectors**2).sum(-1)[:, None] - dot(2 * vectors, centres.T) + (centres**2).sum(-1), 0)


def cluster(vectors: jax.Array, weight: jax.Array, centres: jax.Array, alive: jax.Array) -> jax.Array:
    """Run weighted k-means, keeping the centres' order. A dead or near-empty one restarts at the worst-fit vector."""

    def reseed(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        centres, alive = carry
        gap = jnp.where(alive, distances(vectors, centres), 1e9).min(axis=1)
        centre = jnp.where(alive[i], centres[i], vectors[jnp.argmax(weight * gap)])
        return centres.at[i].set(centre), alive.at[i].set(True)

    def members(centres: jax.Array) -> jax.Array:
        return jax.nn.one_hot(distances(vectors, centres).argmin(axis=1), len(centres)) * weight[:, None]

    def move(_: jax.Array, centres: jax.Array) -> jax.Array:
        member = members(centres)
        mass = member.sum(axis=0)[:, None]
        return jnp.where(mass > 0, dot(member.T, vectors) / jnp.maximum(mass, 1e-9), centres)

    alive &= members(centres).sum(axis=0) > 0.002 * weight.sum()
    centres, _ = jax.lax.fori_loop(0, len(centres), reseed, (centres, alive))
    return jax.lax.fori_loop(0, _KMEANS_STEPS, move, centres)


class Inventory(NamedTuple):
    """A summary of each skill. Every array has a leading [skills] axis."""

    centres: jax.Array  # [skills, width]. Embeddings drift as the estimator trains, so the examples identify a skill
    examples: jax.Array  # int32[skills, EXAMPLES]: the goals nearest the centre, or -1
    goals: jax.Array  # the number of scored goals in the skill
    competence: jax.Array
    trend: jax.Array  # current competence minus that under the oldest weights

    @classmethod
    def empty(cls, skills: int, width: int) -> "Inventory":
        examples, zeros = jnp.full((skills, EXAMPLES), -1, jnp.int32), jnp.zeros(skills)
        return cls(jnp.zeros((skills, width)), examples, zeros.astype(jnp.int32), zeros, zeros)


def take_inventory(
    centres: jax.Array, index: jax.Array, real: jax.Array, vectors: jax.Array, now: jax.Array, earlier: jax.Array
) -> tuple[Inventory, jax.Array]:
    """Summarize the skills, and also return the skill of each goal."""
    gaps = distances(vectors, centres)
    skill = gaps.argmin(axis=1)
    member = (skill == jnp.arange(len(centres))[:, None]) & real  # [skills, goals]
    goals = member.sum(axis=1)
    competence, trend = dot(jnp.stack([now, now - earlier]), member.T) / jnp.maximum(goals, 1)
    remaining, examples = jnp.where(member, gaps.T, jnp.inf), []
    for _ in range(EXAMPLES):  # a pool may hold one goal several times
        examples.append(jnp.where(jnp.isfinite(remaining.min(axis=1)), index[remaining.argmin(axis=1)], -1))
        remaining = jnp.where(index == examples[-1][:, None], jnp.inf, remaining)
    return Inventory(centres, jnp.stack(examples, axis=1), goals, competence, trend), skill


def even_over_skills(chosen: jax.Array, skill: jax.Array, skills: int) -> jax.Array:
    """Weight the chosen goals to give each skill among them an equal share. The sum is 1, or 0 if none is chosen."""
    member = (skill[:, None] == jnp.arange(skills)) & chosen[:, None]
    sizes = member.sum(axis=0)
    return dot(member, 1 / jnp.maximum(sizes, 1)) / jnp.maximum((sizes > 0).sum(), 1)
