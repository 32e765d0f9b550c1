"""Little-Zoo behind the `Environment` interface."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from magellax.envs.core import Outcome
from magellax.envs.little_zoo import goal_sets, notation, rules, sampling, text
from magellax.envs.little_zoo.objects import TRAIN_OBJECTS
from magellax.envs.little_zoo.rules import SLOTS

_OTHER_VERB, _OTHER_TARGET, _OTHER_OBJECT, _OTHER_OBJECT_AS_TARGET, _OTHER_ORDER = range(5)


@dataclass(frozen=True)
class Zoo:
    """What Little-Zoo shares with its variants. A goal starts with (verb, target, four objects)."""

    targets: str = field(default="scene", kw_only=True)
    """Where `mutate` finds a new target. "scene" gives away that only what is there can be reached; "any" does not."""

    version = 1
    categories = rules.CATEGORIES
    captions = goal_sets.CAPTIONS
    max_steps = int(rules.STEP_LIMIT.max())

    def __post_init__(self) -> None:
        if self.targets not in ("scene", "any"):
            raise ValueError(f"targets must be scene or any, but got {self.targets!r}")

    def mutate(self, goal: jax.Array, key: jax.Array) -> jax.Array:
        """Apply one of five changes, chosen uniformly and never by category. Any new object is a training object."""
        change, slot, new_object = jax.random.randint(key, (3,), 0, jnp.array([5, SLOTS, TRAIN_OBJECTS]))
        verb, target, objects, rest = goal[0], goal[1], goal[2 : 2 + SLOTS], goal[2 + SLOTS :]
        replaces = (change == _OTHER_OBJECT) | (change == _OTHER_OBJECT_AS_TARGET)
        objects = jnp.where(replaces & (jnp.arange(SLOTS) == slot), new_object, objects)
        if self.targets == "scene":
            other = objects[slot]
        else:
            other = jax.random.randint(jax.random.fold_in(key, 1), (), 0, TRAIN_OBJECTS)
        target = jnp.where((change == _OTHER_TARGET) | (change == _OTHER_OBJECT_AS_TARGET), other, target)
        objects = jnp.where(change == _OTHER_ORDER, jnp.roll(objects, 1 + slot % (SLOTS - 1)), objects)
        return jnp.hstack([jnp.where(change == _OTHER_VERB, 1 - verb, verb), target, objects, rest])


@dataclass(frozen=True)
class LittleZoo(Zoo):
    """Little-Zoo. A goal fixes the episode, so PRNG keys are unused."""

    phrases = text.PHRASES
    render = staticmethod(text.render)
    longest_text = staticmethod(text.longest_text)
    category = staticmethod(rules.category)
    goal_space = staticmethod(goal_sets.goal_space)
    evaluation_goals = staticmethod(goal_sets.evaluation_goals)
    scene_ids = staticmethod(sampling.scene_ids)
    parse_goal = staticmethod(notation.parse_goal)
    format_goal = staticmethod(notation.format_goal)

    def reset(self, goal: jax.Array, key: jax.Array) -> rules.State:
        return rules.reset(goal)

    def step(self, state: rules.State, action: jax.Array, key: jax.Array) -> tuple[rules.State, Outcome]:
        return rules.step(state, action)
