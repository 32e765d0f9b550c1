"""The learner interface."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from magellax.engine.agent import Agent, Network
from magellax.engine.rollout import Rollout, RolloutSettings
from magellax.envs import Environment

TRAINED = "trained"
"""A scalar to log: 1 if the update had data, else 0. Its losses, KL and gradient norm are means over those that had."""


class Passes(NamedTuple):
    """How many states one update sends through the model, for counting FLOPs and memory."""

    forward: int  # with no gradient
    backward: int  # with one


@runtime_checkable
class Learner(Protocol):
    """An RL algorithm. A learner is a pytree of its settings; its state is a pytree of arrays."""

    def init(self, policy: Network, rollout: Rollout) -> Any:
        """Return the initial state. `rollout` gives only shapes and dtypes."""

    def q_values(self, critic: jax.Array) -> jax.Array:
        """Convert the critic head's raw outputs to Q-values."""

    def update(
        self, state: Any, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[Any, Network, dict[str, jax.Array]]:
        """Learn from one rollout, after `updates` earlier ones. The dict holds scalars to log, such as losses."""

    def passes(self, rollout: RolloutSettings) -> Passes:
        """Count the model passes of one `update`."""


@runtime_checkable
class WrapsAgent(Protocol):
    """Optional, for a learner whose policy is not the model's."""

    def wrap_agent(self, agent: Agent, env: Environment) -> Agent:
        """Return the agent to use instead of `agent`."""


@runtime_checkable
class StartsPolicy(Protocol):
    """Optional, for a learner that trains the policy before any goal is drawn."""

    def start(self, agent: Agent, env: Environment, policy: Network, key: jax.Array) -> Network:
        """Return the policy for the first step. `Learner.init` is then given it."""
