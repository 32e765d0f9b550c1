"""Three published samplers for GRPO. None reads a prompt's text."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from magellax.experiments.goal_sampler.chooser import Chooser, Setting
from magellax.experiments.goal_sampler.outcomes import partial_credit


class MoPPS(Chooser):
    """Model predictive prompt selection: Thompson draws from a Beta posterior for each prompt, nearest to 0.5."""

    predicts = False
    SETTINGS: ClassVar[dict[str, Setting]] = {
        "candidates": Setting(16, 1, 1e9),  # prompts considered for each one that is drawn
        "decay": Setting(0.5, 0, 1),  # a prompt's earlier counts are multiplied by this at each new group
    }
    RECORDS: ClassVar[dict[str, float]] = {"successes": 0, "failures": 0, "partial_credit": 0}

    def chances(self) -> np.ndarray:
        """Approximate: each posterior's density at 0.5, which is exact for one draw among many candidates."""
        from scipy.stats import beta

        density = beta.pdf(0.5, *self._posterior(slice(None))) + 1e-300
        return density / density.sum()

    def draw(self, generator: np.random.Generator, count: int, distinct: bool) -> np.ndarray:
        """A batch repeats a prompt only if it is larger than the set."""
        goals = len(self.texts)
        candidates = generator.choice(goals, min(round(self.settings["candidates"] * count), goals), replace=False)
        drawn = generator.beta(*self._posterior(candidates))
        return np.resize(candidates[np.argsort(np.abs(drawn - 0.5))], count)

    def learn(self, numbers: Sequence[int], groups: Sequence[Sequence[float]]) -> None:
        for number, outcomes in zip(numbers, groups, strict=True):
            counts = sum(outcomes), len(outcomes) - sum(outcomes), partial_credit(outcomes)
            for name, count in zip(self.RECORDS, counts, strict=True):
                self.arrays[name][number] = self.settings["decay"] * self.arrays[name][number] + count

    def competence(self, texts: Sequence[str], numbers: np.ndarray) -> np.ndarray:
        successes, failures = (1 + self.arrays[name][numbers] for name in ("successes", "failures"))
        return np.where(numbers < 0, 0.5, successes / (successes + failures))

    def _posterior(self, numbers: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """The Betas' parameters. Graded rewards count as the successes and failures that have their variance."""
        successes, failures, partial = (self.arrays[name][numbers] for name in self.RECORDS)
        lead = successes - failures
        wider = np.copysign(np.hypot(lead, 2 * np.sqrt(partial * (successes + failures))), lead)
        moved = (wider - lead) / 2
        return 1 + successes + moved, 1 + failures - moved


class GRESO(Chooser):
    """Skips the prompts whose latest groups had no signal."""

    predicts = False
    SETTINGS: ClassVar[dict[str, Setting]] = {
        "keep": Setting(0.1, 0, 1),  # a prompt's chance of being kept shrinks by this at each such group in a row
        "floor": Setting(0.01, 1e-9, 1),  # the least chance of being kept
    }
    RECORDS: ClassVar[dict[str, float]] = {"streak": 0, "latest": 0.5}

    def chances(self) -> np.ndarray:
        kept = np.maximum(self.settings["keep"] ** self.arrays["streak"], self.settings["floor"])
        return kept / kept.sum()

    def learn(self, numbers: Sequence[int], groups: Sequence[Sequence[float]]) -> None:
        for number, outcomes in zip(numbers, groups, strict=True):
            self.arrays["streak"][number] = (self.arrays["streak"][number] + 1) * (min(outcomes) == max(outcomes))
            self.arrays["latest"][number] = np.mean(outcomes)

    def competence(self, texts: Sequence[str], numbers: np.ndarray) -> np.ndarray:
        return np.where(numbers < 0, 0.5, self.arrays["latest"][numbers])


class SEC(Chooser):
    """The self-evolving curriculum: a bandit over given groups of prompts, so it has knowledge that the others lack."""

    predicts, uses_groups = False, True
    SETTINGS: ClassVar[dict[str, Setting]] = {
        "rate": Setting(0.5, 1e-6, 1),  # how far an update moves a group's value to its mean absolute advantage
        "temperature": Setting(0.1, 1e-3, 1e3),  # groups are drawn by the softmax of their values over this
    }

    def start(self, groups: Sequence[str | None], fresh: bool) -> dict[str, np.ndarray]:
        self._names = {name: arm for arm, name in enumerate(dict.fromkeys(groups))}
        self._arm = np.array([self._names[name] for name in groups])
        return {"value": np.zeros(len(self._names)), "success": np.full(len(self._names), 0.5)}

    def chances(self) -> np.ndarray:
        weights = np.exp((self.arrays["value"] - self.arrays["value"].max()) / self.settings["temperature"])
        return (weights / weights.sum() / np.bincount(self._arm))[self._arm]

    def learn(self, numbers: Sequence[int], groups: Sequence[Sequence[float]]) -> None:
        arms = self._arm[list(numbers)]
        advantages = [np.abs(one - np.mean(one)).mean() / (np.std(one) + 1e-6) for one in map(np.array, groups)]
        for name, observed in (("value", np.array(advantages)), ("success", np.array(list(map(np.mean, groups))))):
            for arm in np.unique(arms):
                self.arrays[name][arm] += self.settings["rate"] * (
                    observed[arms == arm].mean() - self.arrays[name][arm]
                )

    def competence(self, texts: Sequence[str], numbers: np.ndarray) -> np.ndarray:
        return np.where(numbers < 0, 0.5, self.arrays["success"][self._arm[numbers]])

    def add(self, texts: Sequence[str], groups: Sequence[str | None]) -> None:
        super().add(texts, groups)
        self._arm = np.append(self._arm, [self._names[name] for name in groups])
