"""The self-regulated curriculum's settings, including the user's bounds on it."""

import re
from typing import ClassVar, Literal, get_args

import jax
import jax.numpy as jnp

from magellax.engine.curricula.balanced import Balanced
from magellax.engine.curricula.base import Curriculum
from magellax.engine.settings import static, traced

Failure = Literal["miscalibration", "stagnation", "forgetting", "proxy", "change"]
Strategy = Literal["explore", "progress", "follow_up", "review"]
FAILURES: tuple[Failure, ...] = get_args(Failure)
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
EXPLORE, PROGRESS, FOLLOW_UP, REVIEW = range(len(STRATEGIES))

BOUNDS = (
    "syllabus",
    "forbid",
    "autonomy_cap",
    "autonomy_floor",
    "may_choose",
    *(f"max_{name}" for name in STRATEGIES),
    "rate_low",
    "rate_high",
    "rehearsal_low",
    "rehearsal_high",
    "stop_on",
    "earn_error",
    "alarm_error",
    "patience",
    "change_evidence",
)
"""The settings that may change when a run resumes. No state shape depends on them."""


class RegulationSettings(Curriculum):
    regulates: ClassVar[bool] = True

    syllabus: tuple[str, ...] = static(())
    """Stages EPISODES:DESCRIPTION, for the draws that the agent does not choose."""
    forbid: tuple[str, ...] = static(())
    """Goals never to draw or propose: a goal, or words of its text, as in "Grow lion" or "Grow & wolf"."""
    autonomy_cap: float = traced(1.0, high=1)
    """The largest share of the draws, probes included, that the agent may choose."""
    autonomy_floor: float = traced(0.0, high=1)
    """The minimum share of draws that the agent chooses, however poor its calibration."""
    may_choose: tuple[Strategy, ...] = static(STRATEGIES)
    """The strategies that the agent may focus on. The others keep their base share."""
    max_explore: float = traced(1.0, high=1)
    """The maximum share of the agent's draws, probes aside, that explore hard goals. 0 disables it."""
    max_progress: float = traced(1.0, high=1)
    """The same limit for sampling by ALP."""
    max_follow_up: float = traced(1.0, high=1)
    """The same limit for retrying solved goals of low competence."""
    max_review: float = traced(1.0, high=1)
    """The same limit for reviewing mastered goals."""
    rate_low: float = traced(0.7, low=1e-6, high=1)
    """The agent may multiply the learning rate by a factor from this to rate_high."""
    rate_high: float = traced(1.0, low=1)
    """See rate_low."""
    rehearsal_low: float = traced(0.7, low=1e-6, high=1)
    """It may multiply the learner's rehearsal_share by a factor from this to rehearsal_high."""
    rehearsal_high: float = traced(1.7, low=1)
    """See rehearsal_low."""
    stop_on: tuple[Failure, ...] = static(())
    """Alarms at which the run saves and stops."""

    reflection: bool = static(True)
    """Credit the strategies with progress, and raise alarms. If off, the strategies keep their base shares."""
    probe_share: float = traced(0.05, high=1)
    """The share of draws that are probes: goals spread evenly over skills, to check the predictions."""
    focus: float = traced(0.25, high=1)
    """The share of the agent's practice that goes to the strategies that have earned it."""
    worth_decay: float = traced(0.92, high=1)
    """The weight that a strategy's earlier episodes keep in its worth at each reflection."""
    earn_error: float = traced(0.15, high=1)
    """Below this calibration error, the agent's share of draws grows by autonomy_step per reflection."""
    alarm_error: float = traced(0.3, high=1)
    """Above this calibration error, autonomy resets to its floor, and an alarm lowers trust in the estimator."""
    autonomy_step: float = traced(0.5, high=1)
    """See earn_error."""
    patience: float = traced(10.0, low=1)
    """Reflections without progress, while solved goals stay unmastered, before a stagnation alarm.
    It is also the time that the estimator has to become calibrated, and the wait before the factors go low."""
    proposal_share: float = traced(0.25, high=1)
    """The maximum share of mutated goals that a reflection adds to the set. 0 adds none."""
    variations: int = static(128, high=4096)
    """Mutated goals scored per reflection."""
    proposal_room: int = static(8192, low=0, high=2**20)
    """The maximum number of goals that the agent may add."""
    skills: int = static(8, low=2, high=64)
    """The number of k-means clusters of goal embeddings."""
    pool_size: int = static(2048)
    """Goals sampled and scored at each reflection."""
    solved_size: int = static(512)
    """Goals kept for follow-up and review."""
    change_evidence: float = traced(10.0, low=1e-6)
    """The log-likelihood ratio, from confident predictions that failed, that raises the change alarm."""

    @property
    def stages(self) -> list[tuple[int, str]]:
        """The syllabus, as (first episode, description) pairs."""
        stages = []
        for stage in self.syllabus:
            if not (match := re.fullmatch(r"(\d+(?:_\d+)*):(.+)", stage, re.DOTALL)):
                raise ValueError(f'curriculum.syllabus has {stage!r}, which is not EPISODES:DESCRIPTION, as "0:Grasp"')
            stages.append((int(match[1]), match[2]))
        starts = [start for start, _ in stages]
        if starts != sorted(set(starts)) or max(starts, default=0) >= 2**31:
            raise ValueError("the stages of curriculum.syllabus must begin at rising numbers of episodes")
        return stages

    @property
    def max_shares(self) -> jax.Array:
        """float32[strategies]"""
        return jnp.array([getattr(self, f"max_{name}") for name in STRATEGIES])

    @property
    def choosable(self) -> jax.Array:
        """bool[strategies]: those that the bounds let it focus on."""
        return jnp.array([name in self.may_choose for name in STRATEGIES]) & (self.max_shares > 0)

    @property
    def explorer(self) -> Balanced:
        """The strategy `explore`, which also chooses the pool that a reflection scores."""
        return Balanced(pool_size=self.pool_size, kept_size=-(-self.pool_size // 4))
