"""The self-regulated agent's settings: how it works, and the bounds that a person puts on it."""

import re
from typing import ClassVar, Literal, get_args

import jax
import jax.numpy as jnp

from magellax.engine.curricula.base import Curriculum
from magellax.engine.curricula.regulated.bandit import allowed_options
from magellax.engine.settings import static, traced

Failure = Literal["miscalibration", "stagnation", "forgetting", "proxy"]
Strategy = Literal["explore", "progress", "follow_up", "review"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)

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
)
"""The settings that are a person's to change when a run resumes. The state's shapes depend on none of them."""


class RegulationSettings(Curriculum):
    regulates: ClassVar[bool] = True

    syllabus: tuple[str, ...] = static(())
    """A fixed curriculum, as stages EPISODES:DESCRIPTION, for the draws that are not the agent's. Empty is uniform."""
    forbid: tuple[str, ...] = static(())
    """Goals never to draw or propose: a goal, or words of its text, as in "Grow lion" or "Grow & wolf"."""
    autonomy_cap: float = traced(1.0, high=1)
    """The largest share of the draws, probes included, that the agent may choose."""
    autonomy_floor: float = traced(0.0, high=1)
    """The share that it has without earning it."""
    may_choose: tuple[Strategy, ...] = static(STRATEGIES)
    """The strategies that it may focus on. The others keep their background share."""
    max_explore: float = traced(1.0, high=1)
    """The largest share of the agent's practice that goes to long shots. 0 bans the strategy."""
    max_progress: float = traced(1.0, high=1)
    """The same for following ALP."""
    max_follow_up: float = traced(1.0, high=1)
    """The same for following up surprising successes."""
    max_review: float = traced(1.0, high=1)
    """The same for reviewing old skills."""
    rate_low: float = traced(0.7, low=1e-6, high=1)
    """The agent may multiply the learner's rate by this, by 1 or by rate_high."""
    rate_high: float = traced(1.4, low=1)
    """See rate_low."""
    rehearsal_low: float = traced(0.7, low=1e-6, high=1)
    """It may multiply the learner's rehearsal_share by this, by 1 or by rehearsal_high."""
    rehearsal_high: float = traced(1.4, low=1)
    """See rehearsal_low."""
    stop_on: tuple[Failure, ...] = static(())
    """Alarms at which the run saves and stops."""

    reflection: bool = static(True)
    """Credit progress to strategies, and detect failures and respond. Without it, strategies are drawn at random."""
    probe_share: float = traced(0.1, high=1)
    """The share of training episodes that are probes, spread evenly over the skills."""
    focus: float = traced(0.55, low=0.25, high=1)
    """The chosen strategy's share of the agent's practice. The other three split the rest."""
    bandit_discount: float = traced(0.92, high=1)
    """What remains, at each reflection, of the evidence about a strategy."""
    earn_error: float = traced(0.15, high=1)
    """Under this calibration error, autonomy grows by autonomy_step at each reflection."""
    alarm_error: float = traced(0.3, high=1)
    """Over this calibration error, the estimator is trusted less and control returns to the person."""
    autonomy_step: float = traced(0.34, high=1)
    """See earn_error."""
    patience: float = traced(10.0, low=1)
    """Reflections with no progress, while reachable goals stay unmastered, that count as stagnation.
    An estimator also has this many to become calibrated at first."""
    proposal_share: float = traced(0.25, high=1)
    """The largest share of a reflection's variations that are kept as new goals. 0 proposes none."""
    variations: int = static(128, high=4096)
    """Variations of frontier goals scored at each reflection."""
    proposal_room: int = static(8192, low=0, high=2**20)
    """The most goals that the agent may add to its set."""
    skills: int = static(8, low=2, high=64)
    """Clusters of goal embeddings in the inventory."""
    pool_size: int = static(1280)
    """Goals sampled and scored at each reflection."""
    solved_size: int = static(512)
    """Goals kept for follow-up and review."""

    @property
    def stages(self) -> list[tuple[int, str]]:
        """The syllabus, as the episodes at which each stage begins and its description."""
        found = [re.fullmatch(r"(\d+(?:_\d+)*):(.+)", stage, re.DOTALL) for stage in self.syllabus]
        for stage, match in zip(self.syllabus, found, strict=True):
            if not match:
                raise ValueError(
                    f'the stage {stage!r} of curriculum.syllabus is not EPISODES:DESCRIPTION, as "0:Grasp"'
                )
        stages = [(int(match[1]), match[2]) for match in found if match]
        starts = [start for start, _ in stages]
        if starts != sorted(set(starts)) or max(starts, default=0) >= 2**31:
            raise ValueError("the stages of curriculum.syllabus must begin at rising numbers of episodes")
        return stages

    @property
    def max_shares(self) -> jax.Array:
        """float32[strategies]"""
        return jnp.array([getattr(self, f"max_{name}") for name in STRATEGIES])

    @property
    def options(self) -> jax.Array:
        """bool[decisions, options]: what the bounds leave it to choose from."""
        return allowed_options(self.focus, self.max_shares, jnp.array([name in self.may_choose for name in STRATEGIES]))
