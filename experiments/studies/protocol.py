"""What a study is: arms to train, what to keep of each run, and an analysis of what was kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from magellax.experiments.config.values import typed_value
from magellax.experiments.storage.metrics import MASTERY_EPISODES
from magellax.experiments.studies.findings import Findings
from magellax.experiments.studies.records import Finished, Record, Results

FIRST_SEED = 201  # lower seeds served to choose the defaults

QUICK: dict[str, Any] = {
    "episodes": 120,
    "rollout.envs": 16,
    "estimator.batch_size": 8,
    "estimator.refresh_every": 16,
    "evaluation.every": 40,
    "evaluation.train": 8,
    "evaluation.held_out": 4,
}
QUICK_LEARNER: dict[str, Any] = {"learner.batch_size": 16, "learner.replay_size": 1024}


class Arm(NamedTuple):
    """One condition of a study, which is run once for each seed."""

    label: str
    settings: Mapping[str, Any]  # as in a sweep's [base]
    seeds: Sequence[int]
    parent: str | None = None  # the arm whose run, of the same seed, it branches from
    stretch: int | None = None  # train this many episodes at a time, and stop once every category is mastered


@dataclass(frozen=True)
class Options:
    """The user's options for a study. None takes the study's default."""

    model: str | None = None
    seeds: int | None = None
    episodes: int | None = None
    preset: str | None = None
    first_seed: int = FIRST_SEED
    quick: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # for every run

    def __post_init__(self) -> None:
        for name, value in (("seeds", self.seeds), ("episodes", self.episodes)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, but got {value}")
        if (self.seeds or 0) > 1000 or not 0 <= self.first_seed < 2**31:
            raise ValueError("a study takes up to 1,000 seeds, and the first must be between 0 and 2**31 - 1")
        for name in self.settings.keys() & {"episodes", "evaluation.every", "evaluation.train"}:  # studies read these
            if typed_value(name, self.settings[name], int) < 1:
                raise ValueError(f"{name} must be at least 1, but got {self.settings[name]}")
        if self.settings.get("curriculum.stop_on"):
            raise ValueError("a study's runs must reach their end; leave curriculum.stop_on out")

    def require_env(self, env: str) -> None:
        """Refuse settings that leave `env` or drop the held-out goals, before any training."""
        if self.settings.get("evaluation.held_out") == 0:
            raise ValueError("this study needs held-out goals; raise evaluation.held_out above 0")
        if self.settings.get("env", env) != env:
            raise ValueError(f"this study runs in {env}; leave env out of [base]")

    def require_mastery(self) -> None:
        """Refuse evaluations too small to judge mastery, as every run would count as one that mastered nothing."""
        if not self.quick and self.settings.get("evaluation.train", MASTERY_EPISODES) < MASTERY_EPISODES:
            raise ValueError(f"this study judges mastery; raise evaluation.train to {MASTERY_EPISODES} or more")

    def seed_list(self, default: int = 3) -> tuple[int, ...]:
        return tuple(range(self.first_seed, self.first_seed + (self.seeds or (2 if self.quick else default))))

    def with_defaults(
        self, default: Mapping[str, Any], quick: Mapping[str, Any] = QUICK | QUICK_LEARNER
    ) -> dict[str, Any]:
        """A study's default settings, overridden by the user's. A named preset brings its own model."""
        settings = {"preset": "mastery", "model": "tiny", **default, **(quick if self.quick else {})}
        if self.preset is not None:
            del settings["model"]
        named = {"preset": self.preset, "model": self.model, "episodes": self.episodes}
        return settings | dict(self.settings) | {name: value for name, value in named.items() if value is not None}

    def with_default_run(self) -> dict[str, Any]:
        """`with_defaults` for a study of the default run, where the others use the preset `mastery`."""
        return self.with_defaults({"preset": "default", "evaluation.train": MASTERY_EPISODES})

    def arms(
        self,
        common: Mapping[str, Any],
        each: Mapping[str, Mapping[str, Any]],
        seeds: int = 3,
        stretch: int | None = None,
    ) -> list[Arm]:
        """Make an arm for each label. The user may not set what differs between the arms."""
        for name in self.settings.keys() & {name for own in each.values() for name in own}:
            raise ValueError(f"this study sets {name} itself, for each arm; leave it out of [base]")
        return [Arm(label, {**common, **own}, self.seed_list(seeds), None, stretch) for label, own in each.items()]


class Study(NamedTuple):
    """A question, with functions that make the arms, summarise a run and analyse the summaries."""

    question: str
    arms: Callable[[Options], list[Arm]]  # a parent comes before its branches
    record: Callable[[Finished], Record] | None
    analyse: Callable[[Results], Findings]
    timed: bool = False  # it reports speed, so none of its runs may share a vmap
    trial: Callable[[Mapping[str, Any], int], Record] | None = None
    """In place of a run and `record`, for a study that trains no model: from an arm's settings and a seed."""
