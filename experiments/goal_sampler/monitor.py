"""How a sampler is doing, from its predictions and the outcomes that followed them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

WINDOW = 512  # groups
_BINS = 10


@dataclass
class Monitor:
    """Plain lists, so that it saves as JSON."""

    seen: list[int] = field(default_factory=list)  # the goals that have had an outcome
    latest: list[list[float]] = field(default_factory=list)  # each group's prediction, mean, signal and size
    levels: list[list[float]] = field(default_factory=list)  # now and then, the groups so far and the mean competence
    groups: int = 0

    def __post_init__(self) -> None:
        self._seen = set(self.seen)

    @property
    def completions(self) -> int:
        """The size of the latest group."""
        return int(self.latest[-1][3]) if self.latest else 8

    @property
    def wants_level(self) -> bool:
        """The first comes after some groups, as the move away from a prior is no progress of the policy."""
        return self.groups >= (self.levels[-1][0] if self.levels else 0) + WINDOW // 4

    def record(self, numbers: Sequence[int], predicted: np.ndarray, groups: Sequence[Sequence[float]]) -> None:
        self.seen += [number for number in dict.fromkeys(numbers) if number not in self._seen]
        self._seen.update(numbers)
        for prediction, one in zip(predicted.tolist(), groups, strict=True):
            self.latest.append([prediction, sum(one) / len(one), float(min(one) < max(one)), len(one)])
        del self.latest[:-WINDOW]
        self.groups += len(groups)

    def record_level(self, competence: float) -> None:
        self.levels = [*self.levels[-4:], [self.groups, competence]]

    def report(self, goals: int, competence: float) -> dict[str, float]:
        found = {"coverage": len(self.seen) / goals, "competence": competence}
        if self.levels:
            found["progress"] = competence - self.levels[0][1]
        if self.latest:
            predicted, observed, signal, _ = np.array(self.latest).T
            gaps = np.bincount(np.minimum(predicted * _BINS, _BINS - 1).astype(int), predicted - observed)
            found |= {"calibration_error": float(np.abs(gaps).sum() / len(predicted)), "signal": float(signal.mean())}
        return found
