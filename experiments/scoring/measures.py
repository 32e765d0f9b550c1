"""pass@k, majority vote and the like: first for each goal, and then over goals with intervals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from magellax.experiments.scoring.attempts import Attempt
from magellax.experiments.statistics import RATE_GAPS, Estimate, estimate, gap, rate, t_interval

ByGoal = dict[str, np.ndarray]  # float[goals] for each measure; NaN where a goal has too few rewards for it
Same = Callable[[str, str], bool]


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k) if k <= samples else math.nan


def majority(attempts: Sequence[Attempt], same: Same) -> float:
    """The success of the commonest final answer, or the mean of those that tie. An attempt with none abstains."""
    votes: dict[str, list[bool]] = {}
    for attempt in attempts:
        if (answer := attempt.answer) is not None:
            known = answer if answer in votes else next((other for other in votes if same(other, answer)), answer)
            votes.setdefault(known, []).append(bool(attempt.success))
    most = max(map(len, votes.values()), default=0)
    return float(np.mean([own for own in votes.values() if len(own) == most] or 0)) if attempts else math.nan


def by_goal(sampled: Sequence[Sequence[Attempt]], greedy: Sequence[Sequence[Attempt]], same: Same) -> ByGoal:
    samples = len(sampled[0])
    scored = [[one for one in own if one.success is not None] for own in sampled]
    found = {
        f"pass@{k}": [pass_at(k, len(own), sum(bool(one.success) for one in own)) for own in scored]
        for k in sorted({*(2**power for power in range(samples.bit_length())), samples})
    }
    if greedy:
        found |= {f"majority@{samples}": [majority(own, same) for own in scored]} if samples > 2 else {}
        found["greedy"] = [math.nan if one.success is None else one.success for (one,) in greedy]
        found["reward"] = [float(np.mean([one.reward or 0 for one in own] or math.nan)) for own in scored]
        found["cut_off"] = [float(np.mean([bool(one.cut_off) for one in own])) for own in sampled]
    return {name: np.array(values, float) for name, values in found.items()}


def over_goals(found: ByGoal) -> dict[str, Any]:
    """Each measure's mean, and under "intervals" its 95% interval."""
    return _plain({name: (estimate if name == "reward" else rate)(_known(own)) for name, own in found.items()})


def gains(found: ByGoal, start: ByGoal) -> dict[str, Any]:
    """Likewise for the differences, paired by goal."""
    return _plain({name: _gain(own, start[name]) for name, own in found.items()})


def _gain(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """The spread of rates counts a made-up win and loss, or a few goals that all agree would seem to be certain."""
    found, gaps = gap(_known(ours), _known(theirs)), list(_known(ours - theirs).values())
    if found.seeds < 2 or np.any((np.r_[ours, theirs] < 0) | (np.r_[ours, theirs] > 1)):
        return found
    padded = t_interval([*gaps, -1, 1], limits=RATE_GAPS)
    return found._replace(low=min(float(padded.low), found.mean), high=max(float(padded.high), found.mean))


def _known(values: np.ndarray) -> dict[int, float]:
    return {goal: value for goal, value in enumerate(values.tolist()) if not math.isnan(value)}


def _plain(found: dict[str, Estimate]) -> dict[str, Any]:
    means = {name: one.mean if one.seeds else None for name, one in found.items()}
    return means | {"intervals": {name: [one.low, one.high] if one.seeds > 1 else None for name, one in found.items()}}
