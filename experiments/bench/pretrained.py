"""Times a pretrained model's scoring and training, beside transformers + PEFT on the same states."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine import Engine
from magellax.engine.agent import Agent, Network
from magellax.engine.estimator import Attempt, predict
from magellax.engine.rollout import Rollout
from magellax.envs import Outcome, Text
from magellax.experiments.bench.measure import Result, compiled, note, on_accelerator, seconds
from magellax.experiments.bench.peers import run_peer
from magellax.experiments.bench.states import sample_states, strings
from magellax.experiments.bench.training import Stepper
from magellax.experiments.config import make_config
from magellax.experiments.run.assembly import plan_run
from magellax.experiments.runtime import start_runtime
from magellax.models.pretrained import load_pretrained, random_weights

# States per cycle (one update of the paper's run): acting, training, and 1/32 of a refresh.
ENV_STEPS, UPDATE, REFRESHED = 64, 256, 25_000 / 32


class _Setup(NamedTuple):
    """A benchmark's inputs. Both sides warm up on one batch, then keep the best of `repeats` rounds over all."""

    model: str
    batches: list[Text]
    repeats: int
    engine: Engine
    real_weights: bool


def score_speed(name: str, model: str) -> list[Result]:
    setup = _set_up(model)
    each, compiling = _time_scoring(setup, setup.engine.agent)
    return [Result(name, 1 / each, "states/s", _peer("score", setup)), Result(f"{name}.compile", compiling, "s")]


def cycle_speed(name: str, model: str) -> list[Result]:
    """Times 64 env steps, a SAC and a competence update of 256, and 1/32 of a refresh, each scaled from batches."""
    setup = _set_up(model)
    agent, estimator = setup.engine.agent, setup.engine.estimator
    policy = _network(agent, agent.critic_head)
    memory = estimator.init(agent, policy, setup.batches[0].prompt[0], jax.random.key(0))

    def estimate(agent: Agent, memory: Any, policy: Network, text: Text) -> Any:
        ended = jnp.ones(len(text.prompt), bool)
        return estimator.update(memory, agent, policy, Attempt(text.prompt, ~ended), ended, jax.random.key(0))[0]

    shared = [
        (ENV_STEPS, _time_scoring(setup, agent)),
        (UPDATE, _time(setup, estimate, agent, memory, policy)),
        (REFRESHED, _time(setup, lambda agent, now, text: predict(agent, now, text.prompt), agent, memory.network)),
    ]
    peer, results = _peer("cycle", setup), []
    for suffix, critic in (("", "candidate"), (".paper-critic", "pair")):
        parts = [*shared, (UPDATE, _time_sac(setup, agent.replace(settings=agent.settings.replace(critic=critic))))]
        cycle = sum(states * each for states, (each, _) in parts)
        results += [
            Result(f"{name}{suffix}", ENV_STEPS / cycle, "env steps/s", peer),
            Result(f"{name}{suffix}.compile", sum(compiling for _, (_, compiling) in parts), "s"),
        ]
    return results


def paper_speed() -> list[Result]:
    """Times the whole step of the `paper` preset, over one refresh period, once the actor has begun to train."""
    if not on_accelerator():
        raise ValueError("step.paper needs an accelerator; on a CPU, `magellax train paper` estimates its time")
    config = make_config("paper")
    run = Stepper(config, lambda engine: _with_weights(engine, config.model)[0])
    run.advance(run.engine.learner.actor_start)  # type: ignore[attr-defined]
    rate = run.env_steps / run.seconds_per_step()
    return [Result("step.paper", rate, "env steps/s"), Result("step.paper.compile", run.compile_seconds, "s")]


def _set_up(model: str) -> _Setup:
    start_runtime(builtin=False)
    batch, batches, repeats = (256, 4, 5) if on_accelerator() else (32, 2, 2)
    sized = ("agent.micro_batch", "learner.batch_size", "learner.replay_size", "estimator.batch_size")
    changes = {"model": model, "learner.n_step": 1, "estimator.memory": batch}
    config = make_config("paper", changes | dict.fromkeys(sized, batch))
    engine, real = _with_weights(plan_run(config).engine, model)
    states = sample_states(batch * batches)
    cut = [Text(*parts) for parts in zip(*(np.split(x, batches) for x in states), strict=True)]
    return _Setup(model, cut, repeats, engine, real)


def _with_weights(engine: Engine, model: str) -> tuple[Engine, bool]:
    """Loads the model's weights into the engine, or random ones if that fails. Also says whether they are real."""
    try:
        frozen, real = load_pretrained(model)[1], True
    except ValueError as error:
        note(f"timing random weights of the same shapes: {error}")
        frozen, real = random_weights(engine.agent.frozen), False
    return engine.replace(agent=engine.agent.replace(frozen=engine.agent.batching.place(frozen))), real


def _network(agent: Agent, head: Any) -> Network:
    return jax.jit(lambda agent: agent.init_network(head, jax.random.key(0)))(agent)


def _time(setup: _Setup, function: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Returns the seconds per state of `function(*arguments, batch)`, and its compile time."""
    batches = jax.device_put(setup.batches)
    program, compiling = compiled(jax.jit(function), *arguments, batches[0])
    jax.block_until_ready(program(*arguments, batches[0]))
    best = min(sum(seconds(partial(program, *arguments, batch)) for batch in batches) for _ in range(setup.repeats))
    return best / sum(len(batch.prompt) for batch in batches), compiling


def _time_scoring(setup: _Setup, agent: Agent) -> tuple[float, float]:
    def score(agent: Agent, policy: Network, text: Text) -> jax.Array:
        return agent.map(lambda agent, rows: agent.log_policy(policy, rows), text)

    return _time(setup, score, agent, _network(agent, agent.critic_head))


def _time_sac(setup: _Setup, agent: Agent) -> tuple[float, float]:
    """Times the learner's update, late enough to train the actor, with the batch's states as all of its replay."""
    learner, policy = setup.engine.learner, _network(agent, agent.critic_head)

    def as_rollout(text: Text) -> Rollout:
        action = jnp.arange(len(text.prompt)) % text.offered.sum(axis=-1)
        zero, no = jnp.zeros(len(action)), jnp.zeros(len(action), bool)
        step = Rollout(text, action, zero, zero, zero, Outcome(zero, no, no, no), text)
        return jax.tree.map(lambda x: x[None], step)

    def update(agent: Agent, state: Any, policy: Network, text: Text) -> Any:
        return learner.update(state, agent, policy, as_rollout(text), jnp.int32(1000), jax.random.key(0))

    state = jax.jit(lambda policy, text: learner.init(policy, as_rollout(text)))(policy, setup.batches[0])
    return _time(setup, update, agent, state, policy)


def _peer(benchmark: str, setup: _Setup) -> float | None:
    states, batch = jax.tree.map(lambda *parts: np.concatenate(parts), *setup.batches), len(setup.batches[0].prompt)
    return peer_speed(benchmark, setup.model, states, batch, setup.repeats, real_weights=setup.real_weights)


def peer_speed(
    benchmark: str, model: str, states: Text, batch: int, repeats: int, *, real_weights: bool = False
) -> float | None:
    """Runs the benchmark in transformers with PEFT. Returns None if they are not installed."""
    if benchmark == "cycle":
        note("the peer scores every goal twice at a refresh, as the paper does; we remember the older scores")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "states.json")
        path.write_text(json.dumps([strings(Text(*state)) for state in zip(*states, strict=True)]), encoding="utf-8")
        sizes = ["--batch", str(batch), "--repeats", str(repeats)]
        return run_peer(
            "torch_peer.py", benchmark, model, str(path), *sizes, *["--random-weights"] * (not real_weights)
        )
