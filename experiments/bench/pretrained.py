"""Times a pretrained model's scoring and training, beside transformers + PEFT on the same states."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Agent, Network
from magellax.engine.estimator import Attempt, predict
from magellax.engine.rollout import Rollout
from magellax.envs import Outcome, Text
from magellax.experiments.bench.measure import Result, compiled, note, on_accelerator, seconds
from magellax.experiments.bench.states import peer_speed, sample_states
from magellax.experiments.config import make_config
from magellax.experiments.run.assembly import load_weights, plan_run
from magellax.experiments.runtime import start_runtime

# States per cycle (one update of the paper's run): acting, training, and 1/32 of a refresh.
ENV_STEPS, UPDATE, REFRESHED = 64, 256, 25_000 / 32


class _Timing(NamedTuple):
    state_seconds: float
    compile_seconds: float


class _Workload:
    """The paper's parts on batches of states. Both sides warm up on one, then keep their best round over all."""

    def __init__(self, model: str) -> None:
        start_runtime(builtin=False)
        self.batch, batches, self.repeats = (256, 4, 5) if on_accelerator() else (32, 2, 2)
        sized = "agent.micro_batch", "learner.batch_size", "learner.replay_size", "estimator.batch_size"
        changes = {"model": model, "learner.n_step": 1, "estimator.memory": self.batch}
        config = make_config("paper", changes | dict.fromkeys(sized, self.batch))
        self.model, self.engine = model, load_weights(plan_run(config).engine, config)
        self.policy = jax.jit(lambda agent: agent.init_network(agent.critic_head, jax.random.key(0)))(self.engine.agent)
        self.states = sample_states(self.batch * batches)
        parts = zip(*(np.split(x, batches) for x in self.states), strict=True)
        self.batches = [jax.device_put(Text(*part)) for part in parts]

    def time(self, function: Callable[..., Any], *arguments: Any) -> _Timing:
        """Time `function(*arguments, batch)`."""
        program, compile_seconds = compiled(jax.jit(function), *arguments, self.batches[0])
        seconds(program, *arguments, self.batches[0])
        best = min(sum(seconds(program, *arguments, batch) for batch in self.batches) for _ in range(self.repeats))
        return _Timing(best / len(self.states.prompt), compile_seconds)

    def time_scoring(self) -> _Timing:
        def score(agent: Agent, policy: Network, text: Text) -> jax.Array:
            return agent.map(lambda agent, rows: agent.log_policy(policy, rows), text)

        return self.time(score, self.engine.agent, self.policy)

    def time_sac(self, critic: str) -> _Timing:
        """Time an update that is late enough to train the actor, with the batch's states as all of its replay."""
        learner, agent = self.engine.learner, self.engine.agent

        def as_rollout(text: Text) -> Rollout:
            action = jnp.arange(len(text.prompt)) % text.offered.sum(axis=-1)
            zero, no = jnp.zeros(len(action)), jnp.zeros(len(action), bool)
            step = Rollout(text, action, zero, zero, zero, Outcome(zero, no, no, no), text)
            return jax.tree.map(lambda x: x[None], step)

        def update(agent: Agent, state: Any, policy: Network, text: Text) -> Any:
            return learner.update(state, agent, policy, as_rollout(text), jnp.int32(1000), jax.random.key(0))

        state = jax.jit(lambda policy, text: learner.init(policy, as_rollout(text)))(self.policy, self.batches[0])
        return self.time(update, agent.replace(settings=agent.settings.replace(critic=critic)), state, self.policy)

    def peer(self, benchmark: str) -> float | None:
        return peer_speed(benchmark, self.model, self.states, f"--batch={self.batch}", f"--repeats={self.repeats}")


def score_speed(name: str, model: str) -> Iterator[Result]:
    work = _Workload(model)
    timing = work.time_scoring()
    yield Result(name, 1 / timing.state_seconds, "states/s", work.peer("score"), timing.compile_seconds)


def cycle_speed(name: str, model: str) -> Iterator[Result]:
    """Time 64 env steps, a SAC and a competence update of 256, and 1/32 of a refresh, each scaled from batches."""
    work = _Workload(model)
    agent, estimator = work.engine.agent, work.engine.estimator
    memory = estimator.init(agent, work.policy, work.batches[0].prompt[0], jax.random.key(0))

    def estimate(agent: Agent, memory: Any, policy: Network, text: Text) -> Any:
        ended = jnp.ones(len(text.prompt), bool)
        return estimator.update(memory, agent, policy, Attempt(text.prompt, ~ended), ended, jax.random.key(0))[0]

    shared = [
        (ENV_STEPS, work.time_scoring()),
        (UPDATE, work.time(estimate, agent, memory, work.policy)),
        (REFRESHED, work.time(lambda agent, now, text: predict(agent, now, text.prompt), agent, memory.network)),
    ]
    note("the peer scores every goal twice at a refresh, as the paper does; we remember the older scores")
    peer = work.peer("cycle")
    for suffix, critic in (("", "candidate"), (".paper-critic", "pair")):
        parts = [*shared, (UPDATE, work.time_sac(critic))]
        cycle = sum(states * timing.state_seconds for states, timing in parts)
        compile_seconds = sum(timing.compile_seconds for _, timing in parts)
        yield Result(name + suffix, ENV_STEPS / cycle, "env steps/s", peer, compile_seconds)
