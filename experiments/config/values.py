"""Checking plain values, as JSON and TOML give them, against the types of settings."""

import numbers
import os
import types
from typing import Any, Literal, Union, get_args, get_origin

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "None"}


def typed_value(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or a ValueError that names the setting."""
    try:
        return _convert(value, kind)
    except (TypeError, OverflowError):
        raise ValueError(f"{name} must be {_describe(kind)}, but got {value!r}") from None


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if origin in (Union, types.UnionType):
        for part in parts:
            try:
                return _convert(value, part)
            except TypeError:
                continue
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple:
        if number or isinstance(value, list | tuple):
            return tuple(_convert(item, parts[0]) for item in ([value] if number else value))
    elif kind is float and number:
        return float(value)
    elif kind is int and number and float(value).is_integer():  # files often write 5e5
        return int(value)
    elif kind is bool and value in (0, 1):
        return bool(value)
    elif kind is str and isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    elif type(value) is kind:
        return value
    raise TypeError


def _describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(map(str, parts))}"
    if origin is tuple:
        return f"a list, each item {_describe(parts[0])}"
    return " or ".join(map(_describe, parts)) if parts else _WORDS.get(kind, str(kind))
