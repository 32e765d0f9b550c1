"""Settings as pytrees. A traced setting is a leaf: changing it costs no compile, and `vmap` can map over it."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

import jax
from flax import struct

__all__ = ["Settings", "static", "traced"]


class Settings(struct.PyTreeNode):
    """The base of curricula and learners: a `PyTreeNode` whose tree structure is unique to its class.

    In JAX 0.10, two registered dataclasses with the same layout of fields have equal tree structures, so `jit` can
    run the program that it compiled for the other. A subclass that overrides only methods is just such a pair.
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


def traced(default: float | None, low: float = 0.0, high: float = math.inf) -> Any:
    """Declare a float setting that is a traced input of the compiled step. None switches it off, and recompiles."""
    return struct.field(default=default, metadata={"bounds": (low, high)})


def static(default: Any = dataclasses.MISSING, low: float = 1, high: float = 2**31 - 1) -> Any:
    """Declare a setting whose change recompiles the step. Bounds apply to a number, or to each number of a tuple."""
    return struct.field(pytree_node=False, default=default, metadata={"bounds": (low, high)})


def check_settings(group: str, settings: Any) -> None:
    """Raise a ValueError for a value out of bounds. Not a `__post_init__`, as JAX rebuilds pytrees with tracers."""
    for field in dataclasses.fields(settings):
        value, name = getattr(settings, field.name), f"{group}.{field.name}"
        if get_origin(field.type) is Literal and value not in get_args(field.type):
            raise ValueError(f"{name} must be one of {', '.join(get_args(field.type))}, but got {value!r}")
        if "bounds" not in field.metadata:
            continue
        low, high = field.metadata["bounds"]
        for number in value if isinstance(value, tuple) else (value,):
            if type(number) in (int, float) and not (math.isfinite(number) and low <= number <= high):
                allowed = f"finite and at least {low:g}" if high == math.inf else f"between {low:g} and {high:,}"
                raise ValueError(f"{name} must be {allowed}, but got {number}")
