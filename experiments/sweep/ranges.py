"""The table [random] of a sweep: ranges of settings, and the points drawn from them."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from magellax.experiments.config.files import flat_settings
from magellax.experiments.config.values import typed_value
from magellax.experiments.storage.migration import first_name

_KINDS = ("uniform", "log", "choice")
_DIGITS = 3  # of a range's width, so that labels are short and no machine's last bit changes a run's name


class Range(NamedTuple):
    kind: str
    values: list[Any]  # the two ends, or the choices
    whole: bool

    def at(self, share: float) -> Any:
        """The value with this share of the distribution below it."""
        if self.kind == "choice":
            return self.values[int(share * len(self.values))]
        low, high = self.values
        top = high + self.whole  # each whole number takes the stretch up to the next
        value = low * (top / low) ** share if self.kind == "log" else low + share * (top - low)
        if self.whole:
            return int(min(math.floor(value), high))
        scale = min(value, high - low) if self.kind == "log" else high - low
        return min(max(round(value, _DIGITS - math.ceil(math.log10(scale))), low), high)


def random_points(table: Any, is_whole: Callable[[str], bool], max_count: int) -> list[dict[str, Any]]:
    """The settings of each point. `is_whole` says whether a setting takes only whole numbers.

    Each value has a generator of its own, so that more points or another range change no value that was drawn.
    Python keeps `random()` the same across its versions, which NumPy and SciPy do not promise.
    """
    flat = flat_settings("random", table)
    if "count" not in flat:
        raise ValueError("[random] needs a count, the number of points to draw, as in count = 20")
    count, seed = (typed_value(f"random.{name}", flat.pop(name, 0), int) for name in ("count", "seed"))
    if not 1 <= count <= max_count:
        raise ValueError(f"random.count must be between 1 and {max_count:,}, but got {count}")
    ranges = _ranges(flat, is_whole)
    return [
        {name: one.at(random.Random(f"{seed} {first_name(name)} {number}").random()) for name, one in ranges.items()}
        for number in range(count)
    ]


def _ranges(flat: Mapping[str, Any], is_whole: Callable[[str], bool]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for key, values in flat.items():
        name, _, kind = key.rpartition(".")
        name, kind = (name, kind) if kind in _KINDS else (key, "")
        (name,) = flat_settings("random", {name: None})  # as config.json spells it
        if not kind or not isinstance(values, list | tuple) or not values:
            raise ValueError(
                f"{name} in [random] must be {{uniform = [LOW, HIGH]}}, {{log = [LOW, HIGH]}} or "
                f"{{choice = [A, B, ...]}}, but got {values!r}"
            )
        if name in ranges:
            raise ValueError(f"[random] gives {name} two ranges; give it one")
        ranges[name] = Range(kind, list(values), False) if kind == "choice" else _between(name, kind, values, is_whole)
    if not ranges:
        raise ValueError("[random] has no range; add one, such as learner.learning_rate = {log = [1e-4, 1e-2]}")
    return ranges


def _between(name: str, kind: str, values: Any, is_whole: Callable[[str], bool]) -> Range:
    whole = is_whole(name)
    ends = typed_value(f"the range of {name}", values, tuple[int, ...] if whole else tuple[float, ...])
    if len(ends) != 2 or not (0 if kind == "log" else -math.inf) < ends[0] < ends[1] < math.inf:
        raise ValueError(
            f"the range of {name} must be two rising numbers{' above 0' * (kind == 'log')}; got {values!r}"
        )
    return Range(kind, list(ends), whole)
