"""A roofline model of one iteration of a compiled loop on a GPU: kernels, host waits, FLOPs, bytes and time.

The counts are read from the program. The time is modelled: a kernel takes the longest of a fixed minimum, its memory
traffic and its matmuls, each at a fixed rate. The model ignores caches, overlap, autotuning and badly shaped matmuls.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from magellax.experiments.compile.hlo import Instruction, Program
from magellax.experiments.compile.targets import Rates
from magellax.models.device import TURNS

_NO_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"),
    *("fusion-done", "async-done", "copy-done"),
}
_READS_ITS_RESULT = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}  # these write in place, and only that operand's size


class Event(NamedTuple):
    """A kernel, or a host sync on a predicate."""

    kind: Literal["kernel", "conditional", "bounded", "loop"]  # the last two are loops, with a stated bound and without
    source: str
    times: float  # occurrences per iteration of the outermost loop
    seconds: float  # this and the fields below are per occurrence
    flops: float = 0
    bytes: float = 0


def outer_loop_events(program: Program, rates: Rates, frequency: Callable[[str], float]) -> list[Event]:
    """List the events in the body of the program's largest loop, or in the whole program if it has no loop.

    A conditional counts as its costlier branch, at the `frequency` of its source. A loop whose length depends on
    data counts at its bound (see `bounded_loop`), or as one iteration if it states none.
    The outermost loop's own condition is left out.
    """

    def walk(name: str, times: float) -> Iterator[Event]:
        for op in program.computations[name]:
            if op.opcode == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)"', op.attributes)
                bound = re.search(rf"\b{TURNS}(\d+)\)*/while$", op.source)
                turns = int(found[1]) if (found := known or bound) else 1
                if not known:  # its condition runs before each iteration, and after the last
                    yield Event("bounded" if bound else "loop", op.source, (turns + 1) * times, rates.wait_seconds)
                for part in op.called("body" if known else "body|condition"):
                    yield from walk(part, times * turns)
            elif op.opcode == "conditional":
                yield Event("conditional", op.source, times, rates.wait_seconds)
                branches = (list(walk(part, 1)) for part in op.called(r"\w+_computations?"))
                taken = times * frequency(op.source)
                yield from (event._replace(times=event.times * taken) for event in max(branches, key=total_seconds))
            elif op.opcode == "call":
                yield from walk(op.called("to_apply")[0], times)
            elif op.opcode not in _NO_KERNEL:
                yield _kernel(program, op, rates, times)

    loops = [op.called("body")[0] for op in program.computations[program.entry] if op.opcode == "while"]
    return max((list(walk(name, 1)) for name in loops or [program.entry]), key=len)


def total_seconds(events: Sequence[Event]) -> float:
    return sum(event.times * event.seconds for event in events)


def _kernel(program: Program, op: Instruction, rates: Rates, times: float) -> Event:
    if fused := op.called("calls"):
        body = program.computations[fused[0]]
        inputs = [part for part in body if part.opcode == "parameter"]
    else:
        body, inputs = [op], list(dict.fromkeys(op.operands))
    moved, matmuls = _bytes_moved(body, inputs), list(_matmuls(program, body))
    arithmetic = sum(n / (rates.bfloat16_flops if dtype == "bf16" else rates.float32_flops) for dtype, n in matmuls)
    seconds = max(rates.kernel_seconds, moved / rates.bytes, arithmetic)
    return Event("kernel", op.source, times, seconds, sum(n for _, n in matmuls), moved)


def _matmuls(program: Program, body: Sequence[Instruction]) -> Iterator[tuple[str, int]]:
    """Yield each matmul's input dtype and FLOPs. cuDNN's attention is memory-bound, and counts as none."""
    for op in body:
        if op.opcode == "fusion":
            yield from _matmuls(program, program.computations[op.called("calls")[0]])
        elif op.opcode == "dot" or "cublas" in op.attributes:
            left = op.operands[0].arrays[0]
            axes = re.findall(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)', op.attributes)[0]
            depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
            yield left.dtype, 2 * depth * math.prod(op.arrays[0].shape)


def _bytes_moved(body: Sequence[Instruction], inputs: Sequence[Instruction]) -> float:
    """Count the bytes that a kernel reads and writes. A slice or an in-place update touches only its own part."""
    users = defaultdict(list)
    for op in body:
        for operand in dict.fromkeys(op.operands):
            users[operand].append(op)

    def read(value: Instruction) -> float:
        def read_by(user: Instruction) -> float:
            if user.opcode == "bitcast":
                return read(user)
            if user.operands[0] is value and user.opcode in _READS_ITS_RESULT:
                return user.bytes
            return 0 if user.operands[0] is value and user.opcode in _UPDATE_OPERAND else math.inf

        return min(value.bytes, sum(map(read_by, users[value])) if users[value] else math.inf)

    def written(value: Instruction) -> float:
        if value.opcode in ("tuple", "bitcast"):
            return sum(map(written, value.operands))
        return (value.operands[_UPDATE_OPERAND[value.opcode]] if value.opcode in _UPDATE_OPERAND else value).bytes

    return sum(map(read, inputs)) + written(body[-1])
