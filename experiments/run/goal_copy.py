"""A run's own copy of a file of goals, so that it no longer depends on their source."""

import contextlib
import inspect
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from magellax.engine import Engine
from magellax.envs.listed import MAX_GROUPS, ListedTexts
from magellax.envs.problems import Problems
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import reward_function
from magellax.experiments.goals.entries import Entry, Problem, Warn
from magellax.experiments.goals.grading import check_repeats, prepare_matching
from magellax.experiments.goals.reading import print_warning, read_entries
from magellax.experiments.goals.sources import is_local
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.reward_code import OwnProblems
from magellax.experiments.run.writer import Writer
from magellax.experiments.scenarios import PROBLEMS
from magellax.experiments.storage.folder import RunFolder

COPY, COPY_FORMAT = "goals.json", 1

_DEFAULT_GOALS, _ONLY_GROUP = "babyai", "all"


class GoalFile(NamedTuple):
    """The last three are only for problems, in the order of the groups' texts."""

    groups: dict[str, list[str]]
    rows: list[dict[str, Any]]
    prompts: list[str]  # as the model first read them. A chat template may write today's date
    problems: Sequence[Problem] = ()  # from the source, and not yet posed

    @property
    def texts(self) -> list[str]:
        return [text for members in self.groups.values() for text in members]

    def same_goals(self, other: "GoalFile") -> bool:
        return list(self.groups.items()) == list(other.groups.items()) and self.rows == other.rows


def source_of(config: RunConfig) -> str:
    return config.goals or _DEFAULT_GOALS


def home_of_copy(config: RunConfig, folder: Path | None) -> Path | None:
    """The folder whose goals a resumed run or a branch reads."""
    return next((Path(home) for home in (folder, config.branch_from) if home and Path(home, COPY).exists()), None)


def goal_file(config: RunConfig, folder: Path | None, *, training: bool) -> GoalFile:
    """Read the copy if there is one. If the file has changed since, that raises when `training`, or else warns."""
    home = home_of_copy(config, folder)
    return _read_source(config, print_warning) if home is None else check_copy(config, home, training=training)


def check_copy(config: RunConfig, home: Path, *, training: bool = True) -> GoalFile:
    """Return the copy in `home`, having compared it with a local file. Other sources are not read again."""
    source = source_of(config)
    stored = _read_copy(home, source)
    if not is_local(source):
        return stored
    if not Path(source).exists():
        if training:
            print_warning(f"{source} has gone; continuing with the copy of its goals in {home}")
        return stored
    try:
        # An earlier release knew fewer names of group columns.
        now = _read_source(config, lambda message: None, ungrouped=list(stored.groups) == [_ONLY_GROUP])
        if now.same_goals(stored):
            return stored
        old, new = set(stored.texts), set(now.texts)
        change = "order or groups" if now.rows == stored.rows else "order, groups or other columns"
        change = f"goals added: {len(new - old):,}, removed: {len(old - new):,}" if old != new else change
    except ValueError as error:
        change = str(error)
    found = f"{source} has changed since the run in {home} began ({change})"
    if training:
        raise ValueError(f"{found}; give another --out for the new goals, or move the file away to go on with the old")
    print_warning(f"{found}; the run uses its own copy of the old goals")
    return stored


class GoalCopyHook(RunHook):
    def __init__(
        self, engine: Engine, folder: RunFolder | None, notes: dict[str, Any], writer: Writer | None = None
    ) -> None:
        super().__init__(engine, folder, notes, writer)
        if folder is not None and isinstance(engine.env, ListedTexts):
            keep_goals(engine.env, folder)
            if isinstance(engine.env, OwnProblems):
                engine.env.reward.keep(folder)


def keep_goals(env: ListedTexts, folder: RunFolder) -> None:
    own = GoalFile(env.groups, [], [])
    if isinstance(env, Problems):
        own = GoalFile(env.groups, list(map(dict, env.rows)), list(env.prompts))
    if not folder.has(COPY):
        content = {name: value for name, value in own._asdict().items() if value}
        folder.write_json(COPY, {"format": COPY_FORMAT, "source": env.name, **content}, indent=0)
    elif not own.same_goals(_read_copy(folder.path, env.name)):  # runs may share one environment
        raise ValueError(f"{env.name} has changed since the run in {folder.path} began; give another --out")


def _read_source(config: RunConfig, warn: Warn, *, ungrouped: bool = False) -> GoalFile:
    source, whole = source_of(config), config.env == PROBLEMS
    entries = read_entries(source, config.text, warn, partial(_prepare, config, warn) if whole else None)
    members: dict[str, list[Any]] = {name: [] for name in config.text.groups}
    for entry in entries:
        members.setdefault(_ONLY_GROUP if ungrouped and entry.by_source else entry.group or _ONLY_GROUP, []).append(
            entry
        )
    if len(members) > MAX_GROUPS:
        raise ValueError(
            f"{source} has {len(members):,} groups, and a run at most {MAX_GROUPS}; choose some with "
            "--text.groups, or another column with --text.group-column"
        )
    if empty := [name for name, group in members.items() if not group]:
        raise ValueError(f"every goal of the group {empty[0]!r} is too long; raise text.longest")
    kept = (entry for group in members.values() for entry in group if whole)
    problems = [entry.problem or Problem({"prompt": entry.text}, entry.text) for entry in kept]
    # Through JSON now, so that a reward function sees the same values before and after resuming.
    rows = json.loads(json.dumps([problem.row for problem in problems], default=str), parse_constant=lambda _: None)
    return GoalFile({name: [entry.text for entry in group] for name, group in members.items()}, rows, [], problems)


def _prepare(config: RunConfig, warn: Warn, entries: Sequence[Entry]) -> None:
    if config.text.verbatim:
        return
    if config.reward is None:
        prepare_matching(entries, config.text, warn)
        return
    parameters: list[str] = []
    with contextlib.suppress(ValueError):  # a run can be exported without its reward function
        parameters += inspect.signature(reward_function(config.reward)).parameters
    check_repeats(entries, parameters)


def _read_copy(home: Path, source: str | None) -> GoalFile:
    copy = RunFolder(home).read_json(COPY)
    if not isinstance(copy, dict) or copy.get("format") != COPY_FORMAT or not isinstance(copy.get("groups"), dict):
        raise ValueError(f"{home / COPY} is not a copy of goals in format {COPY_FORMAT}; restore it")
    if copy.get("source") != source:
        raise ValueError(f"{home} has the goals of {copy.get('source')}, and a branch keeps them; leave --goals out")
    return GoalFile(copy["groups"], copy.get("rows", []), copy.get("prompts", []))
