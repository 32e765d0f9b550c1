"""The summary that `magellax compile` prints, as JSON and as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax

from magellax.engine.batching import MODEL
from magellax.engine.estimator import REFRESH
from magellax.engine.overflow import OVERFLOW
from magellax.experiments.compile.hlo import parse_program
from magellax.experiments.compile.roofline import Event, outer_loop_events, total_seconds
from magellax.experiments.compile.step import Compiled
from magellax.experiments.compile.targets import Target
from magellax.experiments.formatting import size_words
from magellax.models.pretrained.transformer import LAYERS


def summarize(compiled: Compiled, target: Target, runs: int) -> dict[str, Any]:
    """Summarize one update on one device, with refreshes amortized and no overflow of the packed buffers."""
    engine, planned = compiled.estimate.engine, int(compiled.estimate.memory.total)
    frequency = partial(_frequency, refresh_every=engine.estimator.refresh_every)
    events = outer_loop_events(parse_program(compiled.text), target.rates, frequency)
    kernels, waits = ([event for event in events if (event.kind == "kernel") == wanted] for wanted in (True, False))
    memory, limit = compiled.argument_bytes + compiled.working_bytes, target.device.memory or 0
    backbone, batching = engine.agent.backbone, engine.agent.batching
    return {
        "target": target.name,
        "jax": jax.__version__,
        "devices": batching.mesh.size,
        "frozen_shards": batching.size(MODEL),
        "runs": runs,
        "dtype": getattr(backbone, "dtype", None),
        "attention": getattr(backbone, "kernel", "plain"),
        "micro_batch": compiled.estimate.micro_batch,
        "fits": max(memory, planned) <= limit,
        "memory_bytes": memory,
        "argument_bytes": compiled.argument_bytes,
        "working_bytes": compiled.working_bytes,
        "planned_bytes": planned,
        "available_bytes": limit,
        "kernels": round(_times(kernels)),
        "host_waits": round(_times(waits), 2),
        "host_waits_by_cause": _by_cause(waits),
        "loops_of_unknown_length": sum(event.kind == "loop" and event.times > 0 for event in waits),
        "flops": round(sum(event.times * event.flops for event in kernels)),
        "bytes": round(sum(event.times * event.bytes for event in kernels)),
        "modelled_ms": round(1e3 * total_seconds(events), 3),
    }


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    details = f", {summary['runs']:,} runs in one program" * (summary["runs"] > 1)
    details += f", the frozen weights split {summary['frozen_shards']} ways" * (summary["frozen_shards"] > 1)
    yield f"compiled for {summary['devices']} x {summary['target']}{details}, with jax {summary['jax']}"
    yield f"{summary['dtype']}, {summary['attention']} attention, micro-batch {summary['micro_batch']:,}"
    memory, arguments, working, planned, available = (
        size_words(summary[f"{name}_bytes"]) for name in ("memory", "argument", "working", "planned", "available")
    )
    yield f"\n{'it fits' if summary['fits'] else 'it does NOT fit'}: {memory} of the {available} that JAX takes"
    yield f"  weights, tables and state {arguments}; working memory {working}. `train` plans for {planned}"
    if not summary["fits"]:
        yield "  lower --agent.micro-batch, --learner.replay-size or --runs, or raise --devices and --frozen-shards"
    causes = ", ".join(f"{cause} {times:g}" for cause, times in summary["host_waits_by_cause"].items())
    yield "\nfor each update, on each device:"
    yield f"  kernels        {summary['kernels']:,}"
    yield f"  host waits     {summary['host_waits']:g}" + f" ({causes})" * bool(causes)
    yield f"  arithmetic     {summary['flops'] / 1e9:,.1f} GFLOP"
    yield f"  bytes moved    {size_words(summary['bytes'])}"
    yield f"  modelled time  {summary['modelled_ms']:,.2f} ms (a model, not a measurement)"
    if OVERFLOW in summary["host_waits_by_cause"]:
        yield "\nthese figures are for text that fits its bins. A batch that overflows them takes a second pass"
    if loops := summary["loops_of_unknown_length"]:
        yield f"\nloops with no bound: {loops}. Each counts at one turn, so more turns would add to these figures"


def _frequency(source: str, refresh_every: int) -> float:
    """Return the fraction of its executions in which a conditional takes its costlier branch."""
    innermost = source.rpartition("branch_")[2]  # a nested conditional does not inherit the outer one's scope
    return {REFRESH: 1 / refresh_every, OVERFLOW: 0.0}.get(_scope(innermost), 1.0)


def _scope(source: str) -> str:
    return next((name for name in (LAYERS, OVERFLOW, REFRESH) if name in source), "other")


def _by_cause(waits: Sequence[Event]) -> dict[str, float]:
    causes: dict[str, float] = defaultdict(float)
    for event in waits:
        causes[_scope(event.source)] += event.times
    return {cause: round(times, 2) for cause, times in sorted(causes.items()) if times}


def _times(events: Sequence[Event]) -> float:
    return sum(event.times for event in events)
