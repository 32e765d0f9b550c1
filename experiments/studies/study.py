"""What a study is: a table of arms, what to keep of each run, and an analysis of what was kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from magellax.experiments.config import make_config
from magellax.experiments.config.values import typed_value
from magellax.experiments.pages.parts import Section
from magellax.experiments.storage.metrics import MASTERY_EPISODES
from magellax.experiments.studies.findings import Claim, Results
from magellax.experiments.studies.records import Finished, Record

Settings = Mapping[str, Any]

FIRST_SEED = 201  # lower seeds served to choose the defaults

BALANCED_RUN: dict[str, Any] = {"preset": "balanced", "model": "tiny"}
LONG_RUN: dict[str, Any] = {"preset": "mastery", "model": "tiny"}
MASTERY: dict[str, Any] = {"evaluation.train": MASTERY_EPISODES}  # smaller evaluations cannot judge it
HELD_OUT: dict[str, Any] = {"evaluation.held_out": 1}

QUICK_LENGTHS: dict[str, Any] = {
    "episodes": 120,
    "rollout.envs": 16,
    "estimator.batch_size": 8,
    "estimator.refresh_every": 16,
    "evaluation.every": 40,
    "evaluation.train": 8,
    "evaluation.held_out": 4,
}
QUICK: dict[str, Any] = {**QUICK_LENGTHS, "learner.batch_size": 16, "learner.replay_size": 1024}


class Arm(NamedTuple):
    """One condition of a study, which is run once for each seed."""

    label: str
    settings: Settings  # in a study's table, those that differ from its base or from the parent
    seeds: Sequence[int] = range(3)  # in a study's table, counted from the first seed
    parent: str | None = None  # the arm whose run, of the same seed, it branches from
    stretch: int | None = None  # train this many episodes at a time, and stop once every category is mastered
    spare_seeds: int = 0  # further seeds, however many the user asks for


@dataclass(frozen=True)
class Options:
    """What the user asks of a study."""

    given: Settings = field(default_factory=dict)  # for every run
    seeds: int | None = None
    first_seed: int = FIRST_SEED
    quick: bool = False
    curriculum: str | None = None  # the user's own. Any `curriculum.*` of `given` are then for its runs alone

    def __post_init__(self) -> None:
        if self.seeds is not None and self.seeds < 1:
            raise ValueError(f"seeds must be at least 1, but got {self.seeds}")
        if (self.seeds or 0) > 1000 or not 0 <= self.first_seed < 2**31:
            raise ValueError("a study takes up to 1,000 seeds, and the first must be between 0 and 2**31 - 1")

    @property
    def settings(self) -> Settings:
        """All that the user gave."""
        return self.given if self.curriculum is None else {**self.given, "curriculum": self.curriculum}

    def seeds_of(self, arm: Arm) -> list[int]:
        count = (self.seeds or 2) if self.quick else (self.seeds or len(arm.seeds)) + arm.spare_seeds
        return list(range(self.first_seed, self.first_seed + count))


@dataclass(frozen=True)
class Study:
    """A question, the arms that answer it, and their analysis."""

    question: str
    base: Settings  # of every arm that has no parent, under the user's settings
    arms: Sequence[Arm] | Callable[[Settings], Iterable[Arm]]  # or a function of that base. Parents come first
    record: Callable[[Finished], Record] | None
    analyse: Callable[[Results], Iterable[Claim | Section]]
    fixed: Sequence[str] = ()  # settings that the user may not change, besides those that the arms set
    needs: Settings = field(default_factory=dict)  # the least that the user may give some settings
    quick: Settings = field(default_factory=QUICK.copy)  # the settings of the quick form
    quick_arms: Sequence[str] = ()  # by default the first two
    timed: bool = False  # it reports speed, so none of its runs may share a vmap
    rival: str = ""  # the arms named for this curriculum are repeated under a user's, which otherwise joins the base
    no_curriculum: str = ""  # why it takes no user's curriculum
    baselines: Path | None = None  # a results.json, whose runs need no training if an arm has their settings
    trial: Callable[[Settings, int], Record] | None = None
    """In place of a run and `record`, for a study that trains no model: from an arm's settings and a seed."""

    def arms_under(self, options: Options) -> list[Arm]:
        """The arms with all their settings and their seeds. Options that the study cannot use raise ValueError."""
        own = curriculum_settings(options.settings) if self.rival and options.curriculum is not None else {}
        given = {name: value for name, value in options.settings.items() if name not in own}
        self._check(given, options)
        quick = {name: value for name, value in self.quick.items() if options.quick and name not in given}
        base = {name: value for name, value in self.base.items() if name != "model" or "preset" not in given}
        base |= {**quick, **given}  # a preset brings its own model
        arms = list(self.arms(base) if callable(self.arms) else self.arms)
        for name in given.keys() - {"model", "episodes", *self.fixed}:  # arms that compare those keep their own
            if any(arm.settings.get(name, given[name]) != given[name] for arm in arms if arm.parent is None):
                raise ValueError(f"this study sets {name} itself, for each arm; leave it out")
        rivals = self._rivals(arms, own) if own else {}
        added = list(rivals.values())
        if options.quick:
            arms = [arm for arm in arms if arm.label in self.quick_arms] or arms[:2]
            can_start = [arm for arm in added if arm.parent in (None, *(one.label for one in arms))]
            added = [rivals[arm.label] for arm in arms if arm.label in rivals] or can_start
        return [
            arm._replace(
                settings=arm.settings if arm.parent else {**base, **arm.settings, **quick}, seeds=options.seeds_of(arm)
            )
            for arm in (*arms, *added)
        ]

    def _rivals(self, arms: Sequence[Arm], own: Settings) -> dict[str, Arm]:
        """For each arm of `rival`, its copy under the user's curriculum, labelled by that name or class."""
        make_config(overrides=own)  # a branch's settings would be checked only once its parent has trained
        copied = [arm for arm in arms if self.rival in arm.label and arm.settings.get("curriculum") == self.rival]
        name = own["curriculum"].rpartition(":")[2]
        if {arm.label.replace(self.rival, name) for arm in copied} & {arm.label for arm in arms}:
            name += " (yours)"
        return {
            arm.label: arm._replace(label=arm.label.replace(self.rival, name), settings={**arm.settings, **own})
            for arm in copied
        }

    def _check(self, given: Settings, options: Options) -> None:
        if options.curriculum is not None and self.no_curriculum:
            raise ValueError(f"this study takes no other curriculum, as {self.no_curriculum}; leave --curriculum out")
        for name, value in given.items():
            if self.trial or (name in self.fixed and value != self.base.get(name)):
                raise ValueError(f"this study cannot take another {name}; leave it out")
        if options.given.get("curriculum.stop_on"):
            raise ValueError("a study's runs must reach their end; leave curriculum.stop_on out")
        for name, least in {"episodes": 1, "evaluation.every": 1, "evaluation.train": 1, **self.needs}.items():
            if typed_value(name, given.get(name, least), int) < least:
                raise ValueError(f"in this study {name} must be at least {least}, but got {given[name]}")


def curriculum_settings(settings: Settings) -> dict[str, Any]:
    """The curriculum and its own settings."""
    return {name: value for name, value in settings.items() if name.partition(".")[0] == "curriculum"}
