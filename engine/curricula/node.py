"""Settings as a pytree whose class is part of its structure."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
from flax import struct


class ClassAwareNode(struct.PyTreeNode):
    """A `PyTreeNode` that `jit` never mistakes for one of another class.

    In JAX 0.10, two registered dataclasses with the same layout of fields have equal tree structures, so `jit` now and
    then runs the program that it compiled for the other. A subclass that overrides only methods is just such a pair.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        fields = dataclasses.fields(cls)
        traced = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        static = [field.name for field in fields if field.name not in traced]

        def flatten(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            leaves = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in traced]
            return leaves, tuple(getattr(node, name) for name in static)

        def unflatten(values: tuple[Any, ...], leaves: Iterable[Any]) -> Any:
            return cls(**dict(zip([*static, *traced], [*values, *leaves], strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
