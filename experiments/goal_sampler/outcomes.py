"""Checks the rewards that a trainer reports, and scales them to between 0 and 1."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Real
from typing import Any


def checked_range(reward_range: Sequence[float]) -> tuple[float, float]:
    ends = tuple(reward_range) if isinstance(reward_range, Iterable) else ()
    if len(ends) != 2 or not all(isinstance(end, Real) for end in ends) or not -math.inf < ends[0] < ends[1] < math.inf:
        raise ValueError(f"reward_range must be (lowest, highest), finite and in that order, but got {reward_range!r}")
    return float(ends[0]), float(ends[1])


def checked_outcomes(
    outcomes: Iterable[Any], goals: int, reward_range: tuple[float, float] = (0, 1)
) -> list[list[float]]:
    """For each goal, its outcomes between 0 and 1. None and NaN are left out."""
    if isinstance(outcomes, Mapping | Set):
        raise ValueError(f"outcomes must be a list in the order of the goals, but got a {type(outcomes).__name__}")
    try:
        rows = list(map(_numbers, outcomes))
    except TypeError as error:
        raise ValueError("outcomes must be a list with a number, or a list of numbers, for each goal") from error
    if len(rows) != goals:
        raise ValueError(f"there are {goals:,} goals and {len(rows):,} outcomes; give a number or a list for each")
    low, high = reward_range
    slack = 1e-6 * (high - low)  # for a sum of rewards in float32
    for place, row in enumerate(rows):
        if bad := [reward for reward in row if not low - slack <= reward <= high + slack]:
            raise ValueError(
                f"outcomes must be between {low:g} and {high:g}, but item {place} has {bad[0]}; give the sampler "
                "your rewards' own reward_range"
            )
    return [[min(max((reward - low) / (high - low), 0.0), 1.0) for reward in row] for row in rows]


def grouped(numbers: Sequence[int], rows: Sequence[Sequence[float]]) -> tuple[list[int], list[list[float]]]:
    """Join the single outcomes of each goal into one group, as a trainer may list its completions one by one."""
    groups: dict[tuple[int, int], list[float]] = {}
    for place, (number, row) in enumerate(zip(numbers, rows, strict=True)):
        groups.setdefault((number, -1 if len(row) == 1 else place), []).extend(row)
    kept = [(number, group) for (number, _), group in groups.items() if group]
    return [number for number, _ in kept], [group for _, group in kept]


def partial_credit(outcomes: Iterable[float]) -> float:
    """The sum of r(1 - r). It is 0 only if every outcome is 0 or 1."""
    return sum(outcome * (1 - outcome) for outcome in outcomes)


def _numbers(value: Any) -> list[float]:
    # `tolist` reads an array of any library, on any device, without our importing that library.
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Real):
        return [] if math.isnan(value) else [float(value)]
    if isinstance(value, str | bytes | Mapping):
        raise TypeError(value)
    return [] if value is None else [number for one in value for number in _numbers(one)]
