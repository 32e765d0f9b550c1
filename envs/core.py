"""The environment interface: rules over integer state, and text as phrase ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from magellax.envs.goals import GoalSpace

SPLITS = ("train", "unseen_scenes", "unseen_objects")  # of an environment that names none


class Text(NamedTuple):
    """The prompt and candidate actions, as ids into `Environment.phrases`. Id 0 is empty and may occur anywhere."""

    prompt: jax.Array  # int[..., prompt slots]
    candidates: jax.Array  # int[..., candidates, candidate slots]

    @property
    def offered(self) -> jax.Array:
        """Mask the real candidates: bool[..., candidates]. A row of id 0 is padding, and may lie between real rows."""
        return (self.candidates != 0).any(axis=-1)


class Outcome(NamedTuple):
    """The result of one action. At most one of `terminated` and `truncated` is set."""

    reward: jax.Array  # float32; an episode's rewards sum to between 0 and 1
    success: jax.Array  # bool: the goal was reached, which also terminates
    terminated: jax.Array  # bool: the rules ended the episode
    truncated: jax.Array  # bool: the step limit ended it

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


@runtime_checkable
class Environment(Protocol):
    """A goal-conditioned text environment. It must be hashable, as it is a static argument of the compiled step.

    `reset`, `step`, `render` and `category` are pure JAX functions of one episode; callers add `vmap`.
    The other methods run on the host, when a run is built.

    An environment with long episodes and a `reset` much costlier than its `step` may set `costly_reset = True`.
    `step_and_reset` then resets only the finished episodes of a batch, instead of all of them at every step.

    These members are optional:

    - `splits` names its splits, beginning with "train".
    - `ladders`, for the oracle curriculum, lists sequences of the categories that are worth practising. Each category
      builds on those before it. By default there is one, of all that can be reached.
    - `instructions` is a text that explains the game, which an agent that writes is told at the start.
    - `captions` maps a split's name to a few words on its goals, for reports.
    - `mutate(goal, key)`, in pure JAX, returns a similar goal for the self-regulated agent to propose. It must use
      neither categories nor held-out objects.
    - `shift(rows, name)` returns the same goals under the distribution shift `name`.
    - `scene_ids(rows)` returns an integer for each goal, the same for goals too alike to hold one out from the other.
    """

    @property
    def version(self) -> int:
        """The behaviour version. Increase it when rules or text change, so that no run resumes under other rules."""

    @property
    def phrases(self) -> tuple[str, ...]:
        """The table of phrases, starting with "". Phrases are split before whitespace, with punctuation attached."""

    @property
    def categories(self) -> tuple[str, ...]:
        """The names of the goal categories. One named "impossible" holds the goals that cannot be reached."""

    @property
    def max_steps(self) -> int:
        """The length of the longest episode."""

    def reset(self, goal: jax.Array, key: jax.Array) -> Any:
        """Return the first state of an episode, for a goal given as a row of integers."""

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> tuple[Any, Outcome]:
        """Take the candidate in row `action` of `render(state).candidates`."""

    def render(self, state: Any) -> Text:
        """Return the prompt and the candidate actions. The space after the prompt belongs to each candidate."""

    def category(self, goal: jax.Array) -> jax.Array:
        """Return the goal's index into `categories`. Only evaluation and the expert-knowledge baselines may use it."""

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        """Return upper bounds on the summed `phrase_lengths` of any prompt and of any candidate."""

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        """Return the named or default set of training goals. An unknown name raises a ValueError listing the names."""

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        """Draw `counts[split]` goals of each category that `goals` has, as int32[n, goal width] for each split.

        Split "train" is drawn from `goals`, and any other from outside them. A split with no goals is left out.
        """

    def parse_goal(self, text: str) -> np.ndarray:
        """Parse a goal as a user writes it into a row. Bad text raises a ValueError that names the cause."""

    def format_goal(self, goal: np.ndarray) -> str:
        """Write a goal as text that `parse_goal` reads back."""


def spell(phrases: Sequence[str], ids: Iterable[int] | jax.Array) -> str:
    """Join a row of phrase ids into the exact string."""
    return "".join(phrases[i] for i in np.asarray(ids).tolist())


def splits_of(env: Environment) -> tuple[str, ...]:
    return getattr(env, "splits", SPLITS)


def ladders_of(env: Environment) -> tuple[tuple[str, ...], ...]:
    return getattr(env, "ladders", (tuple(name for name in env.categories if name != "impossible"),))
