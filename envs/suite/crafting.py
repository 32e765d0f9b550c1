"""A tech tree with counts, after OMNI's Crafter without its grid. Nine goals in ten are impossible near misses."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome
from magellax.envs.suite.base import ListedTask, outcome, spaced

TIERS, CAPACITY = 4, 3  # a tier has a material and the tool that is made of it. No more of an item can be held
ITEMS = 2 * TIERS
VERBS = ("collect", "make", "place")  # the first suits a material, the second a tool, and the third nothing
_MATERIALS = ("wood", "stone", "coal", "iron", "copper", "clay", "sand", "silver", "gold", "flint")
_TOOLS = ("axe", "pickaxe", "hammer", "shovel", "furnace", "anvil", "chisel", "drill", "saw", "sword")


class State(NamedTuple):
    goal: jax.Array
    held: jax.Array  # int32[ITEMS]
    steps: jax.Array


class Tree(NamedTuple):
    names: list[str]  # materials and tools in turn. Only the first ITEMS exist
    needs: np.ndarray  # int[ITEMS, ITEMS]: what must be held to get an item. Making a tool uses that up
    goals: np.ndarray  # int[goals, 3]: verb, count and item


class Crafting(ListedTask):
    """Hold some of an item. A material takes the tool of the tier below, and a tool is made of materials."""

    categories = ("impossible", *(f"tier-{tier + 1}" for tier in range(TIERS)))

    @cached_property
    def tree(self) -> Tree:
        generator = self.generator()
        names = np.column_stack([generator.permutation(_MATERIALS), generator.permutation(_TOOLS)]).ravel().tolist()
        needs = np.eye(ITEMS, k=-1, dtype=int)
        tier = generator.randint(1, TIERS)  # its tool also takes a material from below
        needs[2 * tier + 1, 2 * generator.randint(tier)] = 1
        goals = list(itertools.product(range(len(VERBS)), range(1, CAPACITY + 2), range(len(names))))
        return Tree(names, needs, generator.permutation(goals))

    @cached_property
    def goal_names(self) -> list[str]:
        return [f"{VERBS[verb]} {count} {self.tree.names[item]}" for verb, count, item in self.tree.goals]

    @property
    def labels(self) -> np.ndarray:
        verb, count, item = self.tree.goals.T
        return np.where((verb == item % 2) & (count <= CAPACITY) & (item < ITEMS), 1 + item // 2, 0)

    def shortest(self, count: int, item: int) -> int:
        """The fewest steps in which one can hold so many of an item."""
        wanted = count * np.eye(ITEMS, dtype=int)[item]
        for later in reversed(range(ITEMS)):
            wanted += self.tree.needs[later] * (wanted[later] if later % 2 else wanted[later] > 0)
        return int(wanted.sum())

    @cached_property
    def limits(self) -> np.ndarray:
        """int[goals]: half as many steps again as the shortest way. An impossible goal has those of a possible one."""
        return np.array([3 * self.shortest(min(n, CAPACITY), item % ITEMS) // 2 + 1 for _, n, item in self.tree.goals])

    @property
    def max_steps(self) -> int:
        return int(self.limits.max())

    @property
    def actions(self) -> list[str]:
        return [f" {VERBS[item % 2]} {name}" for item, name in enumerate(self.tree.names[:ITEMS])]

    @property
    def slots(self) -> list[list[str]]:
        goal = [spaced(VERBS), spaced(range(CAPACITY + 2)), spaced(self.tree.names)]
        held = [["", *(f" {count + 1} {name}," for count in range(CAPACITY))] for name in self.tree.names[:ITEMS]]
        return [["Goal:"], *goal, ["\nYou have:"], *held, ["\nAction:"]]

    def choices(self, state: State) -> list[Any]:
        return [0, *jnp.asarray(self.tree.goals)[state.goal], 0, *state.held, 0]

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        return State(goal[0], jnp.zeros(ITEMS, jnp.int32), jnp.int32(0))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        needed = jnp.asarray(self.tree.needs)[action]
        after = state.held + (jnp.arange(ITEMS) == action) - needed * (action % 2)
        held = jnp.where(jnp.all((state.held >= needed) & (after <= CAPACITY)), after, state.held)
        verb, count, item = jnp.asarray(self.tree.goals)[state.goal]
        success = (verb == item % 2) & jnp.any((jnp.arange(ITEMS) == item) & (held >= count))
        timeout = state.steps + 1 >= jnp.asarray(self.limits)[state.goal]
        return State(state.goal, held, state.steps + 1), outcome(success=success, timeout=timeout)
