"""How every command parses whole numbers and paths."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from magellax.experiments.parsing import local_path, whole_number

FLAG_TYPES = ConstructorRegistry()
_PARSERS: dict[Any, Callable[[str], Any]] = {int: whole_number, Path: local_path}


@FLAG_TYPES.primitive_rule
def _rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    kind: Any = info.type
    if kind not in (int, Path):
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=kind.__name__.upper(),
        instance_from_str=lambda words: _PARSERS[kind](words[0]),
        is_instance=lambda value: isinstance(value, kind),
        str_from_instance=lambda value: [str(value)],
    )
