"""Goal mutation. It uses the form of a goal, and no knowledge of which goals can be reached."""

import jax
import jax.numpy as jnp

from magellax.envs.little_zoo.objects import TRAIN_OBJECTS
from magellax.envs.little_zoo.rules import SLOTS

_OTHER_VERB, _OTHER_TARGET, _OTHER_OBJECT, _OTHER_OBJECT_AS_TARGET, _OTHER_ORDER = range(5)


def mutate(goal: jax.Array, key: jax.Array) -> jax.Array:
    """Apply one of five changes, chosen uniformly. Any new object is one of the training objects."""
    change, slot, new_object = jax.random.randint(key, (3,), 0, jnp.array([5, SLOTS, TRAIN_OBJECTS]))
    verb, target, objects = goal[0], goal[1], goal[2:]
    replaces = (change == _OTHER_OBJECT) | (change == _OTHER_OBJECT_AS_TARGET)
    objects = jnp.where(replaces & (jnp.arange(SLOTS) == slot), new_object, objects)
    target = jnp.where((change == _OTHER_TARGET) | (change == _OTHER_OBJECT_AS_TARGET), objects[slot], target)
    objects = jnp.where(change == _OTHER_ORDER, jnp.roll(objects, 1 + slot % (SLOTS - 1)), objects)
    return jnp.hstack([jnp.where(change == _OTHER_VERB, 1 - verb, verb), target, objects])
