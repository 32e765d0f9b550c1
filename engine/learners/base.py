"""The learner interface."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from magellax.engine.agent import Agent, Network
from magellax.engine.rollout import Rollout, RolloutSettings
from magellax.envs import Environment


class Passes(NamedTuple):
    """How many states one update sends through the model, for counting FLOPs and memory."""

    forward: int  # with no gradient
    backward: int  # with one


@runtime_checkable
class Learner(Protocol):
    """Transitions in, a new policy out. A learner is a pytree of its settings; its state is a pytree of arrays."""

    def init(self, policy: Network, rollout: Rollout) -> Any:
        """The first state. `rollout` gives only shapes and dtypes."""

    def q_values(self, critic: jax.Array) -> jax.Array:
        """The expected return that each raw output of the critic head stands for."""

    def update(
        self, state: Any, agent: Agent, policy: Network, rollout: Rollout, updates: jax.Array, key: jax.Array
    ) -> tuple[Any, Network, dict[str, jax.Array]]:
        """Learn from one rollout, after `updates` earlier ones. The dict holds scalars to log, such as losses."""

    def passes(self, rollout: RolloutSettings) -> Passes:
        """The model passes of one `update`, on a rollout of this shape."""


@runtime_checkable
class WrapsAgent(Protocol):
    """Optional, for a learner whose policy is not the model's."""

    def wrap_agent(self, agent: Agent, env: Environment) -> Agent:
        """The agent that acts in its place."""
