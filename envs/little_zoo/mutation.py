"""Goal mutation. It uses the form of a goal, and never its category."""

import jax
import jax.numpy as jnp

from magellax.envs.little_zoo.objects import TRAIN_OBJECTS
from magellax.envs.little_zoo.rules import SLOTS

_OTHER_VERB, _OTHER_TARGET, _OTHER_OBJECT, _OTHER_OBJECT_AS_TARGET, _OTHER_ORDER = range(5)


def check_targets(targets: str) -> None:
    if targets not in ("scene", "any"):
        raise ValueError(f"targets must be scene or any, but got {targets!r}")


def mutate(goal: jax.Array, key: jax.Array, targets: str = "scene") -> jax.Array:
    """Apply one of five changes, chosen uniformly. Any new object is one of the training objects.

    A new target is from the "scene", which gives away that only what is there can be reached, or else "any" object.
    """
    change, slot, new_object = jax.random.randint(key, (3,), 0, jnp.array([5, SLOTS, TRAIN_OBJECTS]))
    verb, target, objects = goal[0], goal[1], goal[2:]
    replaces = (change == _OTHER_OBJECT) | (change == _OTHER_OBJECT_AS_TARGET)
    objects = jnp.where(replaces & (jnp.arange(SLOTS) == slot), new_object, objects)
    other = (
        objects[slot] if targets == "scene" else jax.random.randint(jax.random.fold_in(key, 1), (), 0, TRAIN_OBJECTS)
    )
    target = jnp.where((change == _OTHER_TARGET) | (change == _OTHER_OBJECT_AS_TARGET), other, target)
    objects = jnp.where(change == _OTHER_ORDER, jnp.roll(objects, 1 + slot % (SLOTS - 1)), objects)
    return jnp.hstack([jnp.where(change == _OTHER_VERB, 1 - verb, verb), target, objects])
