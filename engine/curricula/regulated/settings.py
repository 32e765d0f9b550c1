"""The self-regulated curriculum's settings, including the user's bounds on it."""

import re
from typing import ClassVar, Literal, get_args

from magellax.engine.curricula.base import Curriculum
from magellax.engine.curricula.progress import Progress
from magellax.engine.settings import static, traced

Failure = Literal["miscalibration", "stagnation", "forgetting", "proxy", "change"]
FAILURES: tuple[Failure, ...] = get_args(Failure)

BOUNDS = (
    "syllabus",
    "forbid",
    "autonomy_cap",
    "autonomy_floor",
    "max_explore",
    "max_review",
    "rate_low",
    "rate_high",
    "entropy_high",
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
    """The largest share of the draws, probes included, that the agent may choose. It also scales its strategies."""
    autonomy_floor: float = traced(0.0, high=1)
    """The minimum share of draws that the agent chooses, however poor its calibration."""
    max_explore: float = traced(1.0, high=1)
    """The largest weight of the strategy explore, which answers a change or stagnation. 0 disables it."""
    max_review: float = traced(1.0, high=1)
    """The same for the strategy review, which answers forgetting."""
    rate_low: float = traced(0.7, low=1e-6, high=1)
    """Review multiplies the learning rate by this."""
    rate_high: float = traced(10.0, low=1)
    """Explore raises a decayed learning rate to its peak, and any target_rate to 1, by at most this factor."""
    entropy_high: float = traced(2.0, low=1)
    """Explore multiplies the learner's entropy_weight by this."""
    rehearsal_low: float = traced(0.7, low=1e-6, high=1)
    """Explore multiplies the learner's rehearsal_share by this."""
    rehearsal_high: float = traced(1.4, low=1)
    """Review multiplies it by this."""
    stop_on: tuple[Failure, ...] = static(())
    """Alarms at which the run saves and stops."""

    reflection: bool = static(True)
    """Raise alarms, and answer them. If off, the agent keeps to the strategy progress."""
    probe_share: float = traced(0.05, high=1)
    """The share of draws that are probes: goals spread evenly over skills, to check the predictions."""
    earn_error: float = traced(0.15, high=1)
    """Below this calibration error, the agent's share of draws grows by autonomy_step per reflection."""
    alarm_error: float = traced(0.3, high=1)
    """Above this calibration error, autonomy resets to its floor, and an alarm is raised."""
    autonomy_step: float = traced(0.5, high=1)
    """See earn_error."""
    patience: float = traced(10.0, low=1)
    """Reflections without progress, while goals that it has won stay unmastered, before a stagnation alarm.
    It is also the time that the estimator has to become calibrated."""
    proposal_share: float = traced(0.25, high=1)
    """The maximum share of mutated goals that a reflection adds to the set. 0 adds none."""
    variations: int = static(128, high=4096)
    """Mutated goals scored per reflection."""
    proposal_room: int = static(8192, low=0, high=2**20)
    """The maximum number of goals that the agent may add."""
    skills: int = static(8, low=2, high=64)
    """The number of k-means clusters of goal embeddings."""
    pool_size: int = static(2048, high=32_768)
    """Goals scored at each reflection, from which the agent chooses."""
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
    def chooser(self) -> Progress:
        """The default curriculum, which chooses what the agent practises."""
        return Progress(pool_size=self.pool_size)

    @property
    def watched(self) -> int:
        """How many goals of the pool a reflection sorts into skills, and how many mastered ones are kept."""
        return min(self.pool_size, 256)
