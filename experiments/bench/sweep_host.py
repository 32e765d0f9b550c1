"""Host overhead for a batch of 128 reference runs on an accelerator, measured on a CPU.

The host code is real, from `train_batch` down to the files. The device is a mock: its step only counts episodes,
its evaluation is random, and it sleeps for each update's modelled time. Replay buffers are shrunk so that 128
states fit in memory, and a full-size save is timed separately.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import Agent, Engine, TrainState, batched_runs
from magellax.engine.checkpoint import Checkpoints
from magellax.engine.episodes import Played
from magellax.engine.evaluation import Estimates, Evaluation, counters
from magellax.experiments.bench.measure import Result, note
from magellax.experiments.bench.reference import reference_run
from magellax.experiments.config import RunConfig
from magellax.experiments.run import costs, programs
from magellax.experiments.run.batch import train_batch
from magellax.experiments.run.compiled_run import CompiledRun

UPDATE_SECONDS = 0.011
"""The modelled time of one update of 128 reference runs on an H100, from `magellax compile`. It is not measured."""

RUNS = 128
_SMALL = {"learner.replay_size": 1024, "learner.recent_size": 1024}
_EPISODE_STEPS = 4.5, 6.5  # mean episode lengths vary, so that runs are evaluated at different updates


def host_share() -> list[Result]:
    configs = [reference_run(_SMALL | {"seed": seed, "platform": "cpu", "devices": 1}) for seed in range(RUNS)]
    with tempfile.TemporaryDirectory() as scratch:
        results = [*time_batch(configs, Path(scratch)), _time_full_save(Path(scratch, "whole"))]
    note(
        f"modelled: the device's time, at {1000 * UPDATE_SECONDS:g} ms an update and none for its evaluations\n"
        "measured, in wall time: the host between the first step and the last (on-path), before them (opening, with "
        "first states made on this CPU) and after them (closing)\n"
        "measured, in CPU time: the thread that drives the device (on-path.cpu), all other threads (off-path), and "
        "one save with the whole replay (save)\n"
        "left out: transfers from the device, and compiling"
    )
    return results


def time_batch(configs: Sequence[RunConfig], folder: Path) -> list[Result]:
    """Train these runs as one batch on the mock device, each in a folder named after its seed."""
    compiled_run, device = CompiledRun(configs[0], len(configs)), _Device()
    with _mock_device(), compiled_run.compiling(note) as compiled:
        _warm_up(compiled_run, compiled)
        device.program, _ = compiled.advance.result(), compiled.step_bytes
    compiled.advance = Future()
    compiled.advance.set_result(device.advance)

    note(f"training {len(configs)} runs on a stand-in for the device")
    started, others = time.perf_counter(), time.process_time() - time.thread_time()
    for run, error in train_batch(
        compiled_run, [(config, folder / str(config.seed)) for config in configs], quiet=True
    ):
        if error is not None:
            raise OSError(f"the run in {run} failed: {error}") from error
    ended, off_path = time.perf_counter(), time.process_time() - time.thread_time() - others

    modelled, on_path = device.updates * UPDATE_SECONDS, device.last_step - device.first_step - device.busy
    return [
        Result("sweep.host", 100 * on_path / modelled, "% of modelled"),
        Result("sweep.host.device", modelled, "s, modelled"),
        Result("sweep.host.on-path", on_path, "s"),
        Result("sweep.host.on-path.cpu", device.last_cpu - device.first_cpu, "CPU s"),
        Result("sweep.host.opening", device.first_step - started, "s"),
        Result("sweep.host.closing", ended - device.last_step, "s"),
        Result("sweep.host.off-path", off_path, "CPU s"),
    ]


@dataclass
class _Device:
    """Calls the mock step, then sleeps until the modelled device would finish."""

    program: Any = None
    updates: int = 0
    busy: float = 0.0  # seconds from dispatch to the end of each chunk, summed
    first_step: float = 0.0
    last_step: float = 0.0
    first_cpu: float = 0.0  # the calling thread's CPU time at those two moments
    last_cpu: float = 0.0

    def advance(self, *arguments: Any) -> Any:
        if not self.updates:
            self.first_step, self.first_cpu = time.perf_counter(), time.thread_time()
        states, snapshots = self.program(*arguments)
        dispatched, before = time.perf_counter(), self.updates
        self.updates = int(np.max(np.asarray(states.updates)))
        # A late wake-up, as when a writer holds the GIL, counts as host time.
        ready = time.perf_counter()
        end = max(ready, dispatched + (self.updates - before) * UPDATE_SECONDS)
        time.sleep(end - ready)
        self.busy += end - dispatched
        self.last_step, self.last_cpu = time.perf_counter(), time.thread_time()
        return states, snapshots


@contextmanager
def _mock_device() -> Iterator[None]:
    with (
        mock.patch.object(batched_runs, "step", _count_episodes),
        mock.patch.object(programs, "advance_with_snapshots", _advance),
        mock.patch.object(programs, "evaluate_stack", _evaluate),
    ):
        yield


def _warm_up(compiled_run: CompiledRun, compiled: programs.Programs) -> None:
    """Compile the small programs that `jit` would otherwise compile in mid-run."""
    engine = compiled_run.engine(compiled_run.config)
    batching, state = engine.agent.batching, compiled.first_state(engine, 0)
    states, snapshots = map(batched_runs.zeros, compiled.slot_shapes)
    batched_runs.put_snapshot(
        batching, snapshots, 0, batched_runs.take(batching, batched_runs.put(batching, states, 0, state), 0)
    )


@partial(jax.jit, donate_argnames=("states", "snapshots"), keep_unused=True)
def _advance(agent: Agent, engines: Engine, states: TrainState, snapshots: batched_runs.Snapshots, *limits: Any) -> Any:
    """Run the real loop on the counters only. Other arrays pass through, to keep the dispatch cost realistic."""

    def counts(state: TrainState) -> TrainState:
        parts = dict.fromkeys(("policy", "learner", "curriculum", "watchers", "goals", "collector"))
        return state.replace(**parts, estimator=jax.tree.map(lambda _: None, state.estimator))

    def merged(whole: TrainState, counted: TrainState) -> TrainState:
        return whole.replace(episodes=counted.episodes, updates=counted.updates, metrics=counted.metrics)

    light = snapshots._replace(states=counts(snapshots.states).replace(key=states.key))
    counted, taken = batched_runs.advance_with_snapshots(agent, engines, counts(states), light, *limits)
    return merged(states, counted), taken._replace(states=merged(snapshots.states, taken.states))


def _count_episodes(engine: Engine, state: TrainState) -> TrainState:
    length = jnp.interp(state.key[0] / np.float32(2**32), jnp.array([0.0, 1.0]), jnp.array(_EPISODE_STEPS))
    episodes = ((state.updates + 1) * engine.env_steps / length).astype(jnp.int32)
    metrics = jax.tree.map(lambda x: x + 1, state.metrics)
    return state.replace(updates=state.updates + 1, episodes=episodes, metrics=metrics)


@partial(jax.jit, keep_unused=True)
def _evaluate(agent: Agent, engines: Engine, snapshots: TrainState, *inputs: jax.Array) -> Evaluation:
    """Return random results of the real shapes, the same for every run."""
    _, place, embedded, _ = inputs
    random, (runs, goals) = np.random.default_rng(0), place.shape
    chance = jnp.array(random.random(goals, np.float32))
    played = Played(chance > random.random(goals), jnp.zeros((goals, engines.env.max_steps), jnp.int16))
    estimates = Estimates(chance, chance, dict.fromkeys(engines.watchers, chance))
    arrays = played, estimates, random.random((embedded.shape[1], agent.backbone.width), np.float32)
    played, estimates, vectors = jax.tree.map(lambda x: jnp.broadcast_to(x, (runs, *x.shape)), arrays)
    return Evaluation(played, estimates, vectors, counters(engines, snapshots))


def _time_full_save(folder: Path) -> Result:
    """Time the save of a full-size reference state, filled at random as zeros compress faster."""
    engine, goals = CompiledRun(reference_run({"platform": "cpu", "devices": 1})).plan
    random = np.random.default_rng(0)
    state = jax.tree.map(
        lambda x: random.integers(0, 64, x.shape).astype(x.dtype), costs.state_shapes(engine, goals[0])
    )
    started = time.process_time()
    Checkpoints(folder, {}).save(state, {})
    return Result("sweep.host.save", time.process_time() - started, "CPU s")
