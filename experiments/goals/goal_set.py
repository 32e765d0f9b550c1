"""A run's goals, and its own copy of them, by which it no longer depends on their source."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from magellax.envs.listed import MAX_GROUPS, ListedTexts
from magellax.envs.problems import Problems
from magellax.experiments.formatting import counted
from magellax.experiments.goals.layouts import Problem
from magellax.experiments.goals.overlap import form_of
from magellax.experiments.goals.reading import Prepare, select_goals
from magellax.experiments.goals.rows import Warn
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.sources import is_local
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import RunFolder, warn

COPY, COPY_FORMAT = "goals.json", 2


class GoalSet(NamedTuple):
    """Each group's texts. The next three fields are only for problems, in the order of those texts."""

    groups: dict[str, list[str]]
    rows: list[dict[str, Any]]
    prompts: Sequence[str] = ()  # as the model first read them. A chat template may write today's date
    problems: Sequence[Problem] = ()  # from the source, and not yet posed
    tested: Sequence[int] = ()  # the places, among any goals, of those from a test file

    @property
    def texts(self) -> list[str]:
        return [text for members in self.groups.values() for text in members]

    def changes(self, old: "GoalSet") -> str:
        """Says how these goals differ from `old`, or nothing if they do not."""
        if all(list(ours) == list(theirs) for ours, theirs in zip(*map(_compared, (self, old)), strict=True)):
            return ""
        added, removed = set(self.texts) - set(old.texts), set(old.texts) - set(self.texts)
        return f"goals added: {len(added):,}, removed: {len(removed):,}" if added or removed else "order or other cells"


def _compared(goals: GoalSet) -> tuple[Iterable[Any], ...]:
    return goals.groups.items(), goals.rows, goals.tested


def read_goal_set(
    source: str, settings: TextSettings, warn: Warn, prepare: Prepare | None = None, test_source: str | None = None
) -> GoalSet:
    """With `prepare`, the goals are problems; see `select_goals`. None of `test_source` stays a training goal."""
    members: dict[str, list[Any]] = {name: [] for name in settings.groups}
    goals, tests = select_goals(source, settings, warn, prepare), []
    if test_source is not None:
        tests = select_goals(test_source, settings, warn, prepare)
        forms, count = {form_of(goal) for goal in tests}, len(goals)
        if not (goals := [goal for goal in goals if form_of(goal) not in forms]):
            raise ValueError(f"every goal of {source} is in {test_source} too; test on other goals")
        if len(goals) < count:
            warn(f"{test_source} has {counted(count - len(goals), 'goal')} of {source}; training leaves those out")
    for goal in (*goals, *tests):
        members.setdefault(goal.group or "all", []).append(goal)
    if len(members) > MAX_GROUPS:
        raise ValueError(
            f"{source} has {len(members):,} groups, and a run at most {MAX_GROUPS}; choose some with "
            "--text.groups, or another column with --text.group-column"
        )
    if empty := [name for name, group in members.items() if not group]:
        raise ValueError(f"every goal of the group {empty[0]!r} is too long; raise text.longest")
    problems = [problem for group in members.values() for problem in group] if prepare else []
    # Through JSON now, so that a reward function sees the same values before and after resuming.
    rows = json.loads(json.dumps([problem.row for problem in problems], default=str), parse_constant=lambda _: None)
    found = GoalSet({name: [goal.text for goal in group] for name, group in members.items()}, rows, problems=problems)
    tested = {goal.text for goal in tests}
    return found._replace(tested=[number for number, text in enumerate(found.texts) if text in tested])


def keep_copy(env: ListedTexts, folder: RunFolder) -> None:
    """Writes the copy, or checks that the one in `folder` has the goals of `env`, which several runs may share."""
    goals = GoalSet(env.groups, [], tested=env.tested)
    if isinstance(env, Problems):
        goals = goals._replace(rows=list(map(dict, env.rows)), prompts=env.prompts)
    if not folder.has(COPY):
        content = {name: value for name, value in goals._asdict().items() if value}
        folder.write_json(COPY, {"format": COPY_FORMAT, "source": env.name, **content}, indent=0)
    elif goals.changes(_stored(folder.path, env.name)[0]):
        raise ValueError(f"{env.name} has changed since the run in {folder.path} began; give another --out")


def read_copy(
    home: Path, source: str, settings: TextSettings, prepare: Prepare | None, test_source: str | None, *, training: bool
) -> GoalSet:
    """Returns the copy in `home`. If a local source has changed since, that raises when `training`, or else warns."""
    stored, ungrouped = _stored(home, source)
    sources = [source, *filter(None, [test_source])]
    if not all(map(is_local, sources)):
        return stored
    if gone := [one for one in sources if not Path(one).exists()]:
        if training:
            warn(f"{gone[0]} has gone; continuing with the copy of its goals in {home}")
        return stored
    settings = replace(settings, group_column="") if ungrouped and not settings.groups else settings
    try:
        changes = read_goal_set(source, settings, lambda message: None, prepare, test_source).changes(stored)
    except ValueError as error:
        changes = str(error)
    found = f"{' or '.join(sources)} has changed since the run in {home} began ({changes})"
    if changes and training:
        raise ValueError(f"{found}; give another --out for the new goals, or move the file away to go on with the old")
    if changes:
        warn(f"{found}; the run uses its own copy of the old goals")
    return stored


def _stored(home: Path, source: str | None) -> tuple[GoalSet, bool]:
    """Returns the copy, and whether it was made without reading groups."""
    copy = migration.goal_copy(RunFolder(home).read_json(COPY))
    if not isinstance(copy, dict) or copy.get("format") != COPY_FORMAT or not isinstance(copy.get("groups"), dict):
        raise ValueError(f"{home / COPY} is not a copy of goals in format {COPY_FORMAT}; restore it")
    if copy.get("source") != source:
        raise ValueError(f"{home} has the goals of {copy.get('source')}, and a branch keeps them; leave --goals out")
    goals = GoalSet(copy["groups"], copy.get("rows", []), copy.get("prompts", ()), tested=copy.get("tested", ()))
    return goals, copy.get("ungrouped", False)
