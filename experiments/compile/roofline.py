"""What one turn of a compiled loop does on a GPU: kernels, waits for the host, arithmetic, bytes and a modelled time.

The counts are read from the program. The time is a model: a kernel takes the longest of a fixed minimum, its bytes at
one rate and its products at another. It knows nothing of caches, overlap, autotuning or badly shaped products.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from magellax.experiments.compile.hlo import Instruction, Program
from magellax.experiments.compile.targets import Rates

_NO_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"),
    *("fusion-done", "async-done", "copy-done"),
}
_READS_ITS_RESULT = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}  # these write in place, and only that operand's size


class Event(NamedTuple):
    """A kernel, or a point at which the GPU stops while the host reads a flag."""

    kind: Literal["kernel", "conditional", "loop"]  # a loop whose length the compiler does not know
    source: str
    times: float  # in one turn of the outermost loop
    seconds: float  # this and the rest are for one time
    flops: float = 0
    bytes: float = 0


def outer_loop_events(program: Program, rates: Rates, frequency: Callable[[str], float]) -> list[Event]:
    """The events in the body of the program's largest loop, or in the whole program if it has no loop.

    A conditional counts with its costlier branch, at the `frequency` of its source. A loop of unknown length counts at
    one turn. The outermost loop's own test of whether to go on is left out.
    """

    def walk(name: str, times: float) -> Iterator[Event]:
        for one in program.computations[name]:
            if one.opcode == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)"', one.attributes)
                if not known:  # its test runs before the turn and after it
                    yield Event("loop", one.source, 2 * times, rates.wait_seconds)
                for part in one.called("body" if known else "body|condition"):
                    yield from walk(part, times * (int(known[1]) if known else 1))
            elif one.opcode == "conditional":
                yield Event("conditional", one.source, times, rates.wait_seconds)
                branches = (list(walk(part, 1)) for part in one.called(r"\w+_computations?"))
                taken = times * frequency(one.source)
                yield from (event._replace(times=event.times * taken) for event in max(branches, key=total_seconds))
            elif one.opcode == "call":
                yield from walk(one.called("to_apply")[0], times)
            elif one.opcode not in _NO_KERNEL:
                yield _kernel(program, one, rates, times)

    loops = [one.called("body")[0] for one in program.computations[program.entry] if one.opcode == "while"]
    return max((list(walk(name, 1)) for name in loops or [program.entry]), key=len)


def total_seconds(events: Sequence[Event]) -> float:
    return sum(event.times * event.seconds for event in events)


def _kernel(program: Program, one: Instruction, rates: Rates, times: float) -> Event:
    if fused := one.called("calls"):
        body = program.computations[fused[0]]
        inputs = [part for part in body if part.opcode == "parameter"]
    else:
        body, inputs = [one], list(dict.fromkeys(one.operands))
    moved, products = _bytes_moved(body, inputs), list(_products(program, body))
    arithmetic = sum(n / (rates.bfloat16_flops if dtype == "bf16" else rates.float32_flops) for dtype, n in products)
    seconds = max(rates.kernel_seconds, moved / rates.bytes, arithmetic)
    return Event("kernel", one.source, times, seconds, sum(n for _, n in products), moved)


def _products(program: Program, body: Sequence[Instruction]) -> Iterator[tuple[str, int]]:
    """The input type and the FLOPs of each matrix product. cuDNN's attention is bound by its bytes, and has none."""
    for one in body:
        if one.opcode == "fusion":
            yield from _products(program, program.computations[one.called("calls")[0]])
        elif one.opcode == "dot" or "cublas" in one.attributes:
            left = one.operands[0].arrays[0]
            axes = re.findall(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)', one.attributes)[0]
            depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes))
            yield left.dtype, 2 * depth * math.prod(one.arrays[0].shape)


def _bytes_moved(body: Sequence[Instruction], inputs: Sequence[Instruction]) -> float:
    """What a kernel reads and writes. A slice reads only its part, and an update in place writes only its part."""
    users = defaultdict(list)
    for one in body:
        for operand in dict.fromkeys(one.operands):
            users[operand].append(one)

    def read(value: Instruction) -> float:
        def by(user: Instruction) -> float:
            if user.opcode == "bitcast":
                return read(user)
            if user.operands[0] is value and user.opcode in _READS_ITS_RESULT:
                return user.bytes
            return 0 if user.operands[0] is value and user.opcode in _UPDATE_OPERAND else math.inf

        return min(value.bytes, sum(map(by, users[value])) if users[value] else math.inf)

    def written(value: Instruction) -> float:
        if value.opcode in ("tuple", "bitcast"):
            return sum(map(written, value.operands))
        return (value.operands[_UPDATE_OPERAND[value.opcode]] if value.opcode in _UPDATE_OPERAND else value).bytes

    return sum(map(read, inputs)) + written(body[-1])
