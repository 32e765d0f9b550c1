"""The method behind a `GoalSampler`."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from magellax.experiments.goal_sampler.archive import Saved
from magellax.experiments.suggestions import suggest


class Setting(NamedTuple):
    default: float
    low: float
    high: float


class Chooser:
    """Goals are numbered in the order in which they came. A method that raises must leave it unchanged.

    One that runs in NumPy keeps its whole state in `arrays`, and so needs only `chances`, `learn` and `competence`.
    """

    SETTINGS: ClassVar[dict[str, Setting]] = {}  # each is given as sampler.NAME
    RECORDS: ClassVar[dict[str, float]] = {}  # the arrays that have an entry for each goal, with its first value

    uses_groups: bool = False
    reads_singly: bool = False  # whether it takes outcomes one by one, in their order, whatever their groups
    predicts: bool = True  # whether its competence is good for a prompt with no record

    def __init__(
        self, texts: Sequence[str], groups: Sequence[Any], seed: int, settings: Mapping[str, Any], saved: Saved | None
    ) -> None:
        self.settings, self.seed, self.texts = self._checked(settings), seed, list(texts)
        self.arrays = self._blank(len(texts)) | self.start(groups, saved is None)
        if saved is not None:
            added = saved.record.get("added", ())
            arrays = {name: x for name, x in self.arrays.items() if name.startswith(added)} | saved.arrays
            if arrays.keys() != self.arrays.keys() or any(len(arrays[x]) != len(texts) for x in self.RECORDS):
                raise ValueError("the saved sampler does not fit its own goals; restore it")
            self.arrays = arrays

    def start(self, groups: Sequence[str | None], fresh: bool) -> dict[str, np.ndarray]:
        """The arrays other than `RECORDS`. Unless `fresh`, only their names matter."""
        return {}

    def chances(self) -> np.ndarray:
        """float64[goals]: each one's chance of being the next draw."""
        raise NotImplementedError

    def draw(self, generator: np.random.Generator, count: int, distinct: bool) -> np.ndarray:
        return weighted_draw(self.chances(), generator, count, distinct)

    def likely(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Goals like the next draws. It changes nothing."""
        return self.draw(generator, count, True)

    def learn(self, numbers: Sequence[int], groups: Sequence[Sequence[float]]) -> None:
        """Take a group of one or more outcomes, between 0 and 1, for each of these goals."""
        raise NotImplementedError

    def competence(self, texts: Sequence[str], numbers: np.ndarray) -> np.ndarray:
        """The expected outcome of each text. Its number is -1 if it is no goal."""
        raise NotImplementedError

    def signal(self, texts: Sequence[str], numbers: np.ndarray, completions: int) -> np.ndarray:
        """The chance that a group of so many completions has rewards that differ."""
        return mixed(self.competence(texts, numbers), completions)

    def add(self, texts: Sequence[str], groups: Sequence[str | None]) -> None:
        self.texts += texts
        self.arrays |= {name: np.append(self.arrays[name], more) for name, more in self._blank(len(texts)).items()}

    def saved(self) -> Saved:
        return Saved({"settings": {f"sampler.{name}": x for name, x in self.settings.items()}}, self.arrays)

    def _checked(self, given: Mapping[str, Any]) -> dict[str, float]:
        known = {f"sampler.{name}": setting for name, setting in self.SETTINGS.items()}
        for name, value in given.items():
            if name not in known:
                raise ValueError(f"this sampler has no setting {name}; {suggest(name, known)}")
            _, low, high = known[name]
            if not isinstance(value, Real) or not low <= float(value) <= high:
                raise ValueError(f"{name} must be between {low:g} and {high:g}, but got {value!r}")
        return {name: float(given.get(f"sampler.{name}", setting.default)) for name, setting in self.SETTINGS.items()}

    def _blank(self, count: int) -> dict[str, np.ndarray]:
        return {name: np.full(count, value, float) for name, value in self.RECORDS.items()}


def mixed(chance: np.ndarray, completions: int) -> np.ndarray:
    return 1 - chance**completions - (1 - chance) ** completions


def weighted_draw(chances: np.ndarray, generator: np.random.Generator, count: int, distinct: bool) -> np.ndarray:
    if distinct:  # the Gumbel trick. Goals with no chance come last, and fill up a batch that needs them.
        return np.argsort(-np.log(chances + 1e-300) - generator.gumbel(size=len(chances)))[:count]
    return generator.choice(len(chances), count, p=chances)
