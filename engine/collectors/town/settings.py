"""The settings of a town's collector."""

from typing import Literal

from magellax.engine.settings import Settings, static
from magellax.envs import Environment


class WorldSettings(Settings):
    """The worlds of a town that are played between updates."""

    envs: int = static(128)
    """Worlds, each played to its end."""

    def env_steps(self, env: Environment) -> int:
        return self.envs * env.max_steps


class MindSettings(Settings):
    """Memory, reflection and introspection of a town's people."""

    memory: bool = static(True)
    """Keep a memory stream, and recall from it before each decision. Reflection and introspection need it."""
    reflection: bool = static(True)
    """Turn accumulated memories into insights."""
    introspection: bool = static(True)
    """System 2: score progress and, when that is low, ask a question and revise the strategy."""
    thoughts: Literal["composed", "random", "free"] = static("composed")
    """composed: the policy picks fixed phrases. random: uniform phrases. free: a pretrained model writes text."""
    capacity: int = static(32, high=4096)
    """The number of memories kept. A new one replaces the least important and recent."""
    think_every: int = static(2, high=4096)
    """Steps between opportunities to reflect and introspect."""
    reflect_after: int = static(50)
    """The importance that must accumulate between reflections."""
    low_score: int = static(2, high=5)
    """The highest self-score, from 1 to 5, at which the strategy is revised."""
    judged: Literal["strategy", "life"] = static("strategy")
    """What a composed score predicts: success with no further change of strategy, or success by any means."""
    trigger: Literal["score", "news", "random", "coin"] = static("score")
    """When System 2 revises. score: on a low score. news: on any new fact too, unless patience is None.
    Two controls revise by chance, whatever the score: random at any opportunity, coin only when a score is given."""
    random_rate: float | None = static(None, low=0, high=1)
    """The chance of revising, which the triggers random and coin need."""
    close: int = static(2, high=5)
    """The most moves at which a zombie is seen as close. The scripts flee at 2."""
    thought_tokens: int = static(12, high=256)
    """The maximum number of tokens in a free thought."""
    habit: int = static(8, high=4096)
    """The most steps for which an action goes on, with no model call, while nothing new is seen or heard."""
    thoughts_apart: bool = static(True)
    """Keep thoughts out of the memory stream, where they displace facts. A prompt then has only the latest."""
    steering: bool = static(True)
    """Under a strategy, System 1 may only flee a close zombie, tell news, or walk toward the place that it names."""
    weighing: bool = static(True)
    """System 2 reads each possible answer beside the most important memory that names its place."""
    patience: int | None = static(16, high=4096)
    """System 2 scores on news, and otherwise after this many steps. None scores at every opportunity."""
    informing: float = static(0.03, low=0, high=1)
    """What a speaker is trained to gain for each listener who learns something. The town pays only the listener."""

    @property
    def slots(self) -> int:
        """The number of ids in one memory: one phrase, or the tokens of a free thought."""
        return self.thought_tokens if self.thoughts == "free" else 1

    @property
    def skips_steps(self) -> bool:
        """Whether a step may pass with no decision."""
        return self.habit > 1 or self.steering

    @property
    def thoughts_a_cycle(self) -> int:
        """The number of thoughts per cycle: an insight if reflecting, and a question and an answer if introspecting."""
        return self.reflection + 2 * self.introspection

    def check(self, steps: int, recalled: int) -> None:
        """Validate against a town with `steps` steps per episode and `recalled` memories per prompt."""
        if self.thoughts_a_cycle and not self.memory:
            raise ValueError("with mind.memory off, turn mind.reflection and mind.introspection off too")
        if self.thoughts != "composed" and not self.thoughts_a_cycle:
            raise ValueError(
                f"mind.thoughts is {self.thoughts}, but without reflection or introspection there are none"
            )
        if (self.trigger in ("random", "coin")) != (self.random_rate is not None):
            raise ValueError("mind.random_rate goes with mind.trigger random or coin; give both, or neither")
        if self.random_rate is not None and not self.introspection:
            raise ValueError(f"mind.trigger is {self.trigger}, but without introspection there is nothing to trigger")
        if steps % self.think_every:
            raise ValueError(f"mind.think_every must divide the world's {steps} steps, but got {self.think_every}")
        if self.capacity < recalled:
            raise ValueError(f"mind.capacity must be at least the {recalled} memories that are recalled at once")
