"""The files of a sweep. A run's state is read from these and from its own folder, and is stored nowhere else."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from magellax.experiments.scenarios import MAX_PEOPLE
from magellax.experiments.storage import migration
from magellax.experiments.storage.budget import STEPS, Budget
from magellax.experiments.storage.folder import CONFIG, SUMMARY, Folder, RunFolder
from magellax.experiments.storage.metrics import MASTERY_EPISODES, Line, mastered_at, read_lines

FORMAT = 2
MANIFEST, RESULTS, RUNS, LOGS, FAILURES, SLURM = "sweep.json", "results.csv", "runs", "logs", "failures", "slurm"
STUDY_RESULTS, STUDY_SWEEP = "results.json", "sweep"  # a study's own file, and the folder of its sweep
BEST, CONFIRMATION = "best.toml", "confirm"  # the best variant's settings, and the sweep that tries it on fresh seeds
BEST_OF_EACH = "best"  # a folder that takes the place of best.toml where there are several environments
_JOBS = f"{SLURM}/jobs.json"
_READ_SETTINGS = ("env", "episodes", "evaluation.every", "evaluation.train", "rollout.envs", "branch_from")

RankBy = Literal["mean", "final"]
"""What the runs maximise, on the train split: over training, or at the end."""

ENVIRONMENT = ("env", "goals", "goal_changes", "reward", "text.groups", "text.answer_column")
"""The settings that decide what a result measures. Variants are ranked and paired only where these agree."""


class Base(NamedTuple):
    """Every setting under one choice of preset, model and so on, as sweep.json keeps them for later launches."""

    preset: str
    settings: Mapping[str, Any]
    chosen: Sequence[str]  # the settings that the sweep's file gave. The others were defaults
    labels: Sequence[str] = ()  # of its variants, only if `chosen` is a guess

    def chosen_for(self, names: Iterable[str], labels: Set[str]) -> set[str]:
        """The settings that the file gave, as far as points with these labels, which give `names` now, can tell."""
        if not self.labels:
            return set(self.chosen)
        return {*names, *self.chosen} if labels.isdisjoint(self.labels) else set(names)


class Failure(NamedTuple):
    cause: str
    diverged: bool = False  # it failed by its settings, so trying again would not help


class Variant(NamedTuple):
    """One combination of settings, which is run once for each seed."""

    name: str  # it follows from the settings alone, so a run keeps its name when the axes grow
    label: str
    group: int  # variants of one group share a compiled program
    preset: str
    base: Mapping[str, Any]  # every setting, and shared by many variants
    changes: Mapping[str, Any]
    seeds: Sequence[int] | None = None  # None takes the plan's. Only studies set it
    stopped: bool = False  # by halving, at the length that it has here
    chosen: Sequence[str] = ()  # as in `Base`

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.base, **self.changes}

    @property
    def budget(self) -> Budget:
        return Budget.of(self.value)

    @property
    def environment(self) -> str:
        """A key that is equal for variants whose results can be compared."""
        return json.dumps(list(map(self.value, ENVIRONMENT)))

    def run_name(self, seed: int) -> str:
        return f"{self.name}-s{seed}"

    def value(self, name: str) -> Any:
        """A setting or the preset. None also if the variant's curriculum, say, has no such setting."""
        return self.preset if name == "preset" else self.changes.get(name, self.base.get(name))

    def lasting(self, length: int) -> "Variant":
        return self._replace(changes={**self.changes, self.budget.clock: length})

    def mastered_at(self, lines: Sequence[Line], categories: Sequence[str]) -> dict[str, int | None]:
        size, every = self.value("evaluation.train"), self.value("evaluation.every")
        return mastered_at(lines, categories, size, every, self.budget.clock)


class Task(NamedTuple):
    """One run to train, as plain data."""

    name: str
    folder: str
    group: int
    settings: dict[str, Any]
    peers: int = 0  # runs of its group that are done or elsewhere. They count when batches are sized
    goal_folder: str | None = None  # a run folder with a copy of its goals


@dataclass(frozen=True)
class Plan:
    """The variants and seeds to train, as sweep.json stores them."""

    axes: Sequence[str]  # the settings that vary
    seeds: Sequence[int]
    variants: Sequence[Variant]
    remarks: Sequence[str] = ()  # from planning, such as which points repeat others
    rank_by: RankBy = "mean"
    rounds_left: int = 0  # of halving, after this one

    def runs(self) -> Iterator[tuple[str, Variant, int]]:
        """Each run's name, variant and seed."""
        return ((one.run_name(seed), one, seed) for one in self.variants for seed in one.seeds or self.seeds)

    def notes(self) -> list[str]:
        """Warnings to print with the plan."""
        if any(variant.value("evaluation.train") < MASTERY_EPISODES for variant in self.variants):
            return [*self.remarks, f"mastery is judged only where evaluation.train is {MASTERY_EPISODES} or more"]
        return list(self.remarks)


def is_done(run: Path, setting: Callable[[str], Any]) -> bool:
    """Whether a run has spent its budget. A longer run counts too, if it was evaluated at that length."""
    folder, (clock, wanted) = RunFolder(run), Budget.of(setting)
    max_per_env = setting("rollout.steps") or setting("rollout.group_size") or MAX_PEOPLE

    def ends(line: Line) -> bool:
        update = line[STEPS] / line["updates"] if clock == STEPS else setting("rollout.envs") * max_per_env
        return 0 <= line[clock] - wanted < update

    try:
        if (summary := Folder(run).read_json(SUMMARY)) and ends(summary):
            return True
        # A curriculum's extra episodes may carry a run far past its end, or past an evaluation, in one update.
        if folder.read_json(CONFIG)["settings"][clock] <= wanted:
            return summary[clock] >= wanted
        scheduled = clock == STEPS and wanted % setting("evaluation.every") == 0
        return any(ends(line) or (scheduled and line[clock] >= wanted) for line in read_lines(folder))
    except (ValueError, KeyError, TypeError, AttributeError):  # training writes a missing or damaged summary again
        return False


class SweepFolder(Folder):
    def check_usable(self) -> None:
        if self.has(MANIFEST):
            self.read_versioned(MANIFEST)
        elif self.path.is_file() or not self.is_blank():
            raise ValueError(f"{self.path} is not empty and is not a sweep; give a new or empty folder as --out")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.check_usable()
        with self.locked("running the sweep", MANIFEST):
            yield

    def write_plan(self, plan: Plan, store: str) -> None:
        """`store` is where the runs' folders are, relative to this one. Earlier bases stay, for points that return."""
        bases = {id(one.base): Base(one.preset, one.base, one.chosen) for one in plan.variants}
        numbers, labels = {key: number for number, key in enumerate(bases)}, {one.label for one in plan.variants}
        current, stored = set(map(json.dumps, bases.values())), self.read_bases() if self.has(MANIFEST) else []
        earlier = [base for base in stored if json.dumps(base) not in current and labels.isdisjoint(base.labels)]
        content = {
            "store": store,
            "axes": plan.axes,
            "seeds": plan.seeds,
            "rank_by": plan.rank_by,
            "rounds_left": plan.rounds_left,
            "bases": [base._asdict() for base in (*bases.values(), *earlier)],
            "variants": [one._asdict() | {"base": numbers[id(one.base)]} for one in plan.variants],
        }
        self.write_versioned(MANIFEST, content)

    def read_plan(self) -> tuple[Plan, Path]:
        """The plan of the latest launch, and the folder of its runs."""
        with self._manifest() as stored:
            bases = [Base(**base).settings for base in stored["bases"]]
            for base in bases:
                self.require(MANIFEST, base, _READ_SETTINGS)
            variants = [Variant(**entry | {"base": bases[entry["base"]]}) for entry in stored["variants"]]
            plan = Plan(stored["axes"], stored["seeds"], variants, (), stored["rank_by"], stored["rounds_left"])
            return plan, self.path / stored["store"]

    def read_bases(self) -> list[Base]:
        """The bases of all launches, the latest first."""
        with self._manifest() as stored:
            return [Base(**base) for base in stored["bases"]]

    @contextmanager
    def _manifest(self) -> Iterator[Any]:
        if (stored := self.read_versioned(MANIFEST)) is None:
            raise ValueError(f"{self.path} is not a sweep; give a folder that `magellax sweep` made")
        with self._explained_damage(MANIFEST):
            yield stored

    @contextmanager
    def _explained_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.path / name} is damaged ({error!r}); restore it from a copy") from error

    def log(self, run: str) -> Path:
        return self.path / LOGS / f"{run}.log"

    def record_failure(self, run: str, cause: str, *, diverged: bool = False) -> None:
        self.write_versioned(f"{FAILURES}/{run}.json", Failure(cause, diverged)._asdict())

    def failures(self) -> dict[str, Failure]:
        failures = {}
        for path in (self.path / FAILURES).glob("*.json"):
            try:
                stored = self.read_versioned(f"{FAILURES}/{path.name}", *Failure._fields)
                failures[path.stem] = Failure(stored["cause"], stored["diverged"])
            except (ValueError, TypeError):
                failures[path.stem] = Failure(f"the record of its cause is damaged; see {self.log(path.stem)}")
        return failures

    def jobs(self) -> dict[str, str]:
        """The Slurm job that each run was last given to."""
        return (self.read_versioned(_JOBS, "jobs") or {"jobs": {}})["jobs"]

    def record_jobs(self, jobs: Mapping[str, str]) -> None:
        self.write_versioned(_JOBS, {"jobs": self.jobs() | dict(jobs)})

    def forget_attempts(self, runs: set[str]) -> None:
        """Clear the recorded failures and Slurm jobs of these runs."""
        for run in runs & self.failures().keys():
            (self.path / FAILURES / f"{run}.json").unlink(missing_ok=True)
        if jobs := self.jobs():
            self.write_versioned(_JOBS, {"jobs": {run: job for run, job in jobs.items() if run not in runs}})

    def write_versioned(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(name, json.dumps({"format": FORMAT, **content}) + "\n")

    def read_versioned(self, name: str, *keys: str) -> Any:
        """The migrated content of a JSON file that must have these keys, or None if it is missing."""
        if (content := self.read_json(name)) is None:
            return None
        if not (isinstance(content, dict) and content.get("format") in range(1, FORMAT + 1)):
            raise ValueError(f"{self.path / name} is not in format {FORMAT}; use the version of magellax that wrote it")
        with self._explained_damage(name):
            content = migration.sweep_file(content)
        self.require(name, content, keys)
        return content
