"""A parser for the HLO text of a compiled XLA program: its computations, instructions and result shapes."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{$")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<shape>\(.*?\)|\S+) (?P<opcode>[a-z][a-z-]*)"
    r"\((?P<operands>.*?)\)(?:, (?P<rest>.*))?$"
)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_NAME = re.compile(r"%([^\s,{}]+)")


class Array(NamedTuple):
    dtype: str  # such as bf16 or pred
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.match(r"[a-z]+(\d+)", self.dtype)
        return math.prod(self.shape) * (max(int(bits[1]) // 8, 1) if bits else 1)


@dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    arrays: tuple[Array, ...]  # the result, which may be a tuple
    operands: tuple["Instruction", ...]
    attributes: str = ""

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def source(self) -> str:
        """The named scopes and the operation that it was traced from, joined by slashes."""
        return "".join(re.findall(r'op_name="([^"]*)"', self.attributes)[:1])

    def called(self, attribute: str) -> list[str]:
        """List the computations named by the attributes that match the pattern `attribute`."""
        values = re.findall(rf"\b(?:{attribute})=(\{{.*?\}}|\S+)", self.attributes)
        return _NAME.findall(" ".join(values))


class Program(NamedTuple):
    computations: dict[str, list[Instruction]]  # each in execution order, so its result comes last
    entry: str


def parse_program(text: str) -> Program:
    computations: dict[str, list[Instruction]] = {}
    named: dict[str, Instruction] = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current, named = computations.setdefault(header["name"], []), {}
            entry = header["name"] if header["entry"] else entry
        elif computations and (match := _INSTRUCTION.match(line)):
            arrays = (
                Array(dtype, tuple(int(size) for size in sizes.split(",") if size))
                for dtype, sizes in _ARRAY.findall(match["shape"])
            )
            operands = (named[name] for name in _NAME.findall(match["operands"]))
            named[match["name"]] = Instruction(match["opcode"], tuple(arrays), tuple(operands), match["rest"] or "")
            current.append(named[match["name"]])
    if not entry:
        raise ValueError("the text is not a compiled XLA program")
    return Program(computations, entry)
