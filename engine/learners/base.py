"""The learner interface."""

from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax

from magellax.engine.agent import Agent, Network
from magellax.engine.rollout import Rollout, RolloutSettings

TRAINED = "trained"
"""A scalar to log: 1 if the update had data, else 0. Its losses, KL and gradient norm are means over those that had."""


class Passes(NamedTuple):
    """How many states one update sends through the model, for counting FLOPs and memory."""

    forward: int  # with no gradient
    backward: int  # with one
    pair_gradient: Literal["all", "taken", "none"] = "all"
    """The pairs that a pair critic's gradient takes through the backbone: all, along with the actor's pass, or else,
    in a pass of its own, the action taken or none."""


@runtime_checkable
class Learner(Protocol):
    """An RL algorithm. A learner is a pytree of its settings; its state is a pytree of arrays.

    Two more methods are optional. `wrap_agent(agent, env)` returns the agent to use, if the policy does not choose
    among candidates. `start(agent, env, policy, key)` trains the policy before any goal is drawn.
    """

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
