"""The default sampler: a Bayesian logistic regression of success on a prompt's text, plus an effect of its own.

A prompt's log-odds are w . features + u. The weights w drift as the policy learns, and are tracked by a Kalman filter
that matches moments after each group. The effect u is why a group is one observation: its completions share it.

Rewards r between 0 and 1 with the mean p have the variance d p(1 - p). The dispersion d is 1 for right or wrong, and 0
for a prompt that always earns the same. From the first such reward on, a second regression of the same form learns d,
and a third the chance that a group's rewards differ.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from magellax.experiments.goal_sampler.chooser import Chooser, Setting, mixed, weighted_draw
from magellax.experiments.goal_sampler.features import KINDS, SIZES, TOPICS, Features, expanded
from magellax.experiments.goal_sampler.outcomes import partial_credit

MAX_SCORED = 6144  # a larger set is scored in part, at each draw:
FRESH, RECENT = 768, 2048  # a new sample, and the prompts of the latest groups

_ROUND = 96  # draws from one such sample
_FITTED = 2048  # prompts that the features are fitted on
_AT_ONCE = 2048
_LEVEL = 1 + KINDS  # the first weights, which hold how good the policy is at each kind
_PRIOR = np.repeat([2.0, 12.0, 4.0, 0.3, 0.3], [1, KINDS, TOPICS - KINDS, SIZES, KINDS * SIZES])  # variances
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)
_GRID = np.linspace(-6, 6, 241)  # in standard deviations. A likelihood may be too sharp for the few nodes above

_MEAN, _DISPERSION, _SIGNAL = "", "dispersion.", "signal."  # the regressions, by the prefix of their arrays
_OWN = {"effect": 0, "effect_variance": np.nan, "seen_at": -1}  # what each has for a prompt, at first
_SHARED = {"weights": np.zeros(len(_PRIOR)), "covariance": np.diag(_PRIOR), "own_variance": 1.0, "groups": 0}


class Informative(Chooser):
    SETTINGS: ClassVar[dict[str, Setting]] = {
        # A prompt's weight is its expected p(1 - p), times its dispersion's root, to this power. 0 draws uniformly.
        "power": Setting(4.0, 0, 64),
        # The share of draws that ignore the weights.
        "epsilon": Setting(0.02, 0, 1),
        # How fast the policy is assumed to change: the share of the prior variance that returns with each group.
        "drift": Setting(3e-4, 0, 1),
    }
    RECORDS: ClassVar[dict[str, float]] = {
        prefix + name: first for prefix in (_MEAN, _DISPERSION, _SIGNAL) for name, first in _OWN.items()
    }

    def start(self, groups: Sequence[str | None], fresh: bool) -> dict[str, np.ndarray]:
        generator = np.random.default_rng([self.seed, 0, 1])
        sample = generator.choice(len(self.texts), min(len(self.texts), _FITTED if fresh else 1), replace=False)
        features = Features.fit([self.texts[number] for number in sample], generator)
        self._known: dict[int, np.ndarray] = {}  # features, by number
        self._scored: tuple[np.ndarray, np.ndarray] | None = None  # until the next change
        shared = {
            prefix + name: np.array(_SHARED[name]) for prefix in (_MEAN, _DISPERSION, _SIGNAL) for name in _SHARED
        }
        return features._asdict() | shared | {"drawn": np.zeros((), int), "recent": np.full(RECENT, -1)}

    def chances(self) -> np.ndarray:
        pool, weights = self._pool()
        epsilon, count = self.settings["epsilon"], len(self.texts)
        return (1 - epsilon) * np.bincount(pool, weights, count) + epsilon / count

    def draw(self, generator: np.random.Generator, count: int, distinct: bool) -> np.ndarray:
        if len(self.texts) <= MAX_SCORED:
            return super().draw(generator, count, distinct)
        # A sample of the set serves only so many draws, or its few best prompts would be drawn again and again.
        drawn: list[int] = []
        for size in np.diff([*range(0, count, _ROUND), count]).tolist():
            drawn += self.likely(generator, size, distinct).tolist()
            self.arrays["drawn"] += size
            if self.arrays["drawn"] % _ROUND < size:
                self._scored = None
        if not distinct:
            return np.array(drawn, int)
        anywhere = generator.choice(len(self.texts), count, replace=False).tolist()  # in place of any repeats
        return np.array(list(dict.fromkeys(drawn + anywhere))[:count], int)

    def likely(self, generator: np.random.Generator, count: int, distinct: bool = True) -> np.ndarray:
        """It draws by `chances`, with no array as long as the set."""
        if len(self.texts) <= MAX_SCORED:
            return super().draw(generator, count, distinct)
        pool, weights = self._pool()
        weighted = np.resize(pool[weighted_draw(weights, generator, count, distinct)], count)
        anywhere = generator.integers(len(self.texts), size=count)
        return np.where(generator.random(count) < self.settings["epsilon"], anywhere, weighted)

    def learn(self, numbers: Sequence[int], groups: Sequence[Sequence[float]]) -> None:
        for number, outcomes, row in zip(numbers, groups, self._rows(np.array(numbers)).astype(float), strict=True):
            if self._graded or partial_credit(outcomes):
                self._observe_spread(number, row, outcomes)
            self.arrays["recent"][self.arrays["groups"] % RECENT] = number
            self._observe(_MEAN, number, row, sum(outcomes), len(outcomes))
        self._scored = None

    def competence(self, texts: Sequence[str], numbers: np.ndarray) -> np.ndarray:
        return _expected(self._posterior(_MEAN, numbers, self._rows(numbers, texts)))

    def dispersion(self, numbers: np.ndarray) -> np.ndarray:
        """The variance of each goal's rewards, as a share of p(1 - p)."""
        return _expected(self._posterior(_DISPERSION, numbers, self._rows(numbers)))

    def signal(self, texts: Sequence[str], numbers: np.ndarray, completions: int) -> np.ndarray:
        rows = self._rows(numbers, texts)
        if self._graded:
            return _expected(self._posterior(_SIGNAL, numbers, rows))
        return _expected(mixed(self._posterior(_MEAN, numbers, rows), completions))

    def add(self, texts: Sequence[str], groups: Sequence[str | None]) -> None:
        super().add(texts, groups)
        self._scored = None

    @property
    def _graded(self) -> bool:
        return bool(self.arrays[_DISPERSION + "groups"])

    def _regression(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays of one regression, to be changed in place."""
        return {name: self.arrays[prefix + name] for name in (*_OWN, *_SHARED)}

    def _observe_spread(self, number: int, row: np.ndarray, outcomes: Sequence[float]) -> None:
        """p(1 - p) is the variance plus the mean of r(1 - r), and the dispersion is the variance's share of it."""
        centre = np.mean(outcomes)
        if len(outcomes) == 1:  # it can differ only from what was expected
            centre = _expected(self._posterior(_MEAN, np.array([number]), row[None]))[0]
        squares = np.square(np.subtract(outcomes, centre)).sum()
        # A reward's variance is at most a quarter, which counts as one trial.
        if trials := 4 * (squares + partial_credit(outcomes)):
            self._observe(_DISPERSION, number, row, 4 * squares, trials)
        self._observe(_SIGNAL, number, row, min(outcomes) < max(outcomes), 1)

    def _observe(self, prefix: str, number: int, row: np.ndarray, successes: float, trials: float) -> None:
        state, level = self._regression(prefix), np.arange(_LEVEL)
        learned = np.maximum(_PRIOR[level] - state["covariance"][level, level], 0)
        state["covariance"][level, level] += self.settings["drift"] * learned
        towards, own = state["covariance"] @ row, self._own_variances(state, np.array([number]))[0]
        variance = row @ towards + own
        slope, curvature = _evidence(row @ state["weights"] + state["effect"][number], variance, successes, trials)
        state["weights"] += slope * towards
        state["covariance"] -= np.outer(max(curvature, 0) * towards, towards)
        if state["seen_at"][number] < 0:
            # Empirical Bayes: how much prompts differ beyond their text, by the gradient of a first group's likelihood.
            step = max(1 / (state["groups"] + 10), 0.01) * np.clip(own * (slope**2 - curvature), -1, 3)
            state["own_variance"][...] = np.clip(own * np.exp(5 * step), 0.05, 9)
        state["effect"][number] += slope * own
        state["effect_variance"][number] = own - max(curvature, 0) * own**2
        state["seen_at"][number] = state["groups"]
        state["groups"] += 1

    def _own_variances(self, state: dict[str, np.ndarray], numbers: np.ndarray) -> np.ndarray:
        """What is known of a prompt's effect fades as the policy changes."""
        seen_at = np.where(numbers < 0, -1, state["seen_at"][numbers])
        faded = state["effect_variance"][numbers] + self.settings["drift"] * (state["groups"] - seen_at)
        return np.where(seen_at < 0, state["own_variance"], np.minimum(faded, state["own_variance"]))

    def _pool(self) -> tuple[np.ndarray, np.ndarray]:
        """The prompts that are scored, and their weights."""
        if self._scored is None:
            pool, stands_for = self._candidates()
            rows = self._rows(pool)
            chance = self._posterior(_MEAN, pool, rows)
            dispersion = _expected(self._posterior(_DISPERSION, pool, rows)) if self._graded else 1
            # The root, or a kind of prompt whose first groups all tied would be written off before it could be learned.
            score = _expected(chance * (1 - chance)) * dispersion**0.5 + 1e-12
            weights = stands_for * (score / score.max()) ** self.settings["power"]
            self._scored = pool, weights / weights.sum()
        return self._scored

    def _candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """The prompts to score, and how many of the set each stands for."""
        state, goals = self.arrays, len(self.texts)
        if goals <= MAX_SCORED:
            return np.arange(goals), np.ones(goals)
        generator = np.random.default_rng([self.seed, int(state["groups"]), int(state["drawn"]) // _ROUND, 2])
        recent = np.unique(state["recent"][state["recent"] >= 0])
        fresh = np.setdiff1d(generator.choice(goals, FRESH, replace=False), recent)
        self._known = {number: self._known[number] for number in recent.tolist() if number in self._known}
        shares = 1, (goals - len(recent)) / max(len(fresh), 1)
        return np.concatenate([recent, fresh]), np.repeat(shares, [len(recent), len(fresh)])

    def _posterior(self, prefix: str, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """[prompts, nodes]: a regression's posterior for each, between 0 and 1, at the nodes of `_expected`."""
        state = self._regression(prefix)
        mean = rows @ state["weights"].astype(np.float32) + np.where(numbers < 0, 0, state["effect"][numbers])
        variance = np.einsum("ij,ij->i", rows @ state["covariance"].astype(np.float32), rows).clip(0)
        return _sigmoid(mean[:, None] + np.sqrt(variance + self._own_variances(state, numbers))[:, None] * _NODES)

    def _rows(self, numbers: np.ndarray, texts: Sequence[str] = ()) -> np.ndarray:
        features, listed = Features(*(self.arrays[name] for name in Features._fields)), numbers.tolist()
        found = [self._known.get(number) for number in listed]
        if len(self._known) > 4 * MAX_SCORED:
            self._known.clear()
        missing = [place for place, one in enumerate(found) if one is None]
        for first in range(0, len(missing), _AT_ONCE):
            places = missing[first : first + _AT_ONCE]
            read = features([texts[place] if listed[place] < 0 else self.texts[listed[place]] for place in places])
            for place, row in zip(places, read, strict=True):
                found[place] = self._known[listed[place]] = row.copy()
        self._known.pop(-1, None)
        return expanded(np.array(found, np.float32).reshape(len(found), TOPICS + SIZES))


def _evidence(mean: float, variance: float, successes: float, trials: float) -> tuple[float, float]:
    """The slope of a group's log-likelihood in the mean of its Gaussian log-odds, and minus its second derivative."""
    logit = mean + variance**0.5 * _GRID
    log_posterior = successes * logit - trials * np.logaddexp(0, logit) - _GRID**2 / 2
    posterior = np.exp(log_posterior - log_posterior.max())
    posterior /= posterior.sum()
    shift = posterior @ _GRID
    left = max(posterior @ (_GRID - shift) ** 2, 1e-3)  # the share of the variance that remains
    return shift / variance**0.5, (1 - left) / variance


def _expected(values: np.ndarray) -> np.ndarray:
    return values @ (_WEIGHTS / _WEIGHTS.sum())


def _sigmoid(logit: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logit / 2)) / 2
