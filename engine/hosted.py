"""Training whose rewards come from the host: each update is a compiled proposal, Python, and the compiled step."""

from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from magellax.engine.collectors import HostScored
from magellax.engine.state import Engine, TrainState, on_all_devices


def needs_host(engine: Engine) -> bool:
    """Whether each update must follow a call of `with_rewards`."""
    return isinstance(engine.collector, HostScored)


@jax.jit
@on_all_devices
def propose(engine: Engine, state: TrainState) -> Any:
    """What the host must score before the next step. It leaves the state as it is, so a failure there loses nothing."""
    actor, source = engine.actor(state.policy, state.estimator.network), engine.goal_source(state)
    collect_key = jax.random.fold_in(jax.random.wrap_key_data(state.key), 1)
    return cast(HostScored, engine.collector).propose(actor, source, collect_key)


def with_rewards(engine: Engine, state: TrainState, compiled: Callable[..., Any] = propose) -> TrainState:
    """The state to `advance` by one update, under the collector `HostScored`."""
    scored = cast(HostScored, engine.collector).score(engine.env, engine.agent, compiled(engine, state))
    return state.replace(collector=scored)


def judge(engine: Engine, rows: np.ndarray, played: Any) -> tuple[Any, np.ndarray]:
    """Complete the result of a collector's `evaluate` on the host. Also return bool[goals]: those that have a score."""
    if not needs_host(engine):
        return played, np.ones(len(rows), bool)
    return cast(HostScored, engine.collector).judge(engine.env, engine.agent, rows, played)
