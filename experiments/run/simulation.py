"""A run of a simulated learner: its settings, its environment, and its own copy of the goals."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from magellax.engine import Engine
from magellax.engine.curricula.optional import UsesLabels, implements
from magellax.engine.learners.simulated import SimulatedLearner
from magellax.envs import Environment
from magellax.envs.simulated import Simulated
from magellax.envs.simulated.env import MAX_GROUPS
from magellax.experiments.config import RunConfig
from magellax.experiments.goals.entries import Entry, Warn, counted, quoted
from magellax.experiments.goals.reading import print_warning, read_goals, within_length
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.sources import is_local
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.writer import Writer
from magellax.experiments.scenarios import SIMULATED
from magellax.experiments.storage.folder import RunFolder
from magellax.models import Lexicon

COPY, COPY_FORMAT = "goals.json", 1

_DEFAULT_GOALS, _ONLY_GROUP = "babyai", "all"

Groups = dict[str, list[str]]


def simulated_environment(config: RunConfig, folder: Path | None, *, training: bool) -> Simulated | None:
    """Build the simulated environment, or None for other runs. A resumed run or a branch reads the stored goals.

    If the goal file has since changed, this raises when `training`, and otherwise warns.
    """
    if (config.env == SIMULATED) != isinstance(config.learner, SimulatedLearner):
        raise ValueError(f"the environment {SIMULATED} and the learner {SIMULATED} only work together; choose both")
    if config.env != SIMULATED:
        if config.text != TextSettings():
            raise ValueError(f"the text.* settings are for a file of goals, which {config.env} does not read")
        return None
    source = config.goals or _DEFAULT_GOALS
    homes = [Path(home) for home in (folder, config.branch_from) if home is not None and Path(home, COPY).exists()]
    if homes:
        groups = _read_copy(homes[0], source)
        _compare(groups, source, config.text, homes[0], training)
    else:
        groups = _read_groups(source, config.text, print_warning)
    assert isinstance(config.learner, SimulatedLearner)
    config.learner.check(tuple(groups))
    if training:
        _warn_of_ineffective_settings(config, config.learner, groups)
    return Simulated.of(groups, name=source, held_out=config.text.held_out, longest=config.text.longest)


def check_copy(config: RunConfig, home: Path) -> None:
    """Refuse to train on if the file of goals has changed since the run in `home` stored them."""
    source = config.goals or _DEFAULT_GOALS
    _compare(_read_copy(home, source), source, config.text, home, training=True)


class SimulationHook(RunHook):
    def __init__(
        self, engine: Engine, folder: RunFolder | None, notes: dict[str, Any], writer: Writer | None = None
    ) -> None:
        super().__init__(engine, folder, notes, writer)
        if folder is not None:
            keep_goals(engine.env, folder)


def keep_goals(env: Environment, folder: RunFolder) -> None:
    """Copy a simulation's goals into the run folder, so that the run no longer depends on their source."""
    if not isinstance(env, Simulated):
        return
    groups, start = {}, 0
    for name, size in zip(env.group_names, env.sizes, strict=True):
        groups[name], start = list(env.texts[start : start + size]), start + size
    if not folder.has(COPY):
        folder.write_json(COPY, {"format": COPY_FORMAT, "source": env.name, "groups": groups}, indent=0)
    elif list(_read_copy(folder.path, env.name).items()) != list(groups.items()):  # runs may share one environment
        raise ValueError(f"{env.name} has changed since the run in {folder.path} began; give another --out")


def knowing(engine: Engine, texts: Sequence[str], settings: TextSettings) -> Engine:
    """Extend a simulation's engine so that it can estimate competence on new `texts`."""
    if not isinstance(engine.env, Simulated):
        return engine
    env, agent = engine.env.including(texts), engine.agent
    unseen = env.texts[len(engine.env.texts) :]
    if not unseen:
        return engine
    list(within_length((Entry("goal", *goal) for goal in enumerate(texts, 1)), asking(settings), print_warning))
    if implements(engine.curriculum, UsesLabels):
        raise ValueError(
            f"this run's sampler estimates by group, and {quoted(unseen[0])} is not among its goals, so it has none; "
            "ask about the run's own goals, or use a run of another sampler"
        )
    lexicon = agent.batching.place(Lexicon.build(agent.backbone.tokenizer, env.phrases, env.longest_text))
    return engine.replace(env=env, agent=agent.replace(lexicon=lexicon, env=env))


def asking(settings: TextSettings, column: str | None = None) -> TextSettings:
    """Return the text settings for query goals: no groups, and long goals are cut rather than dropped."""
    overlong = "cut" if settings.overlong == "drop" else settings.overlong
    return TextSettings(column, group_column="", longest=settings.longest, overlong=overlong)


def _warn_of_ineffective_settings(config: RunConfig, learner: SimulatedLearner, groups: Groups) -> None:
    if late := [
        name for name, onset in zip(groups, learner.onsets(len(groups)), strict=True) if onset >= config.episodes
    ]:
        print_warning(
            f"the run ends before the onset of {counted(len(late), 'group')}, from {late[0]!r}; see learner.onset"
        )
    if config.text.held_out and (small := [name for name in groups if config.text.held_out * len(groups[name]) < 1]):
        print_warning(
            f"text.held_out is too small to hold out a goal of {counted(len(small), 'group')}, from {small[0]!r}"
        )


def _read_groups(source: str, settings: TextSettings, warn: Warn) -> Groups:
    texts, names = read_goals(source, settings, warn)
    groups: Groups = {name: [] for name in settings.groups}
    for text, name in zip(texts, names or [_ONLY_GROUP] * len(texts), strict=True):
        groups.setdefault(name, []).append(text)
    if len(groups) > MAX_GROUPS:
        raise ValueError(
            f"{source} has {len(groups):,} groups, and a simulation at most {MAX_GROUPS}; choose some with "
            "--text.groups, or another column with --text.group-column"
        )
    if empty := [name for name, members in groups.items() if not members]:
        raise ValueError(f"every goal of the group {empty[0]!r} is too long; raise text.longest")
    return groups


def _read_copy(home: Path, source: str | None) -> Groups:
    copy = RunFolder(home).read_json(COPY)
    if not isinstance(copy, dict) or copy.get("format") != COPY_FORMAT or not isinstance(copy.get("groups"), dict):
        raise ValueError(f"{home / COPY} is not a copy of goals in format {COPY_FORMAT}; restore it")
    if copy.get("source") != source:
        raise ValueError(f"{home} has the goals of {copy.get('source')}, and a branch keeps them; leave --goals out")
    return copy["groups"]


def _compare(groups: Groups, source: str, settings: TextSettings, home: Path, training: bool) -> None:
    """Warn or raise if a local file's goals differ from the stored ones. Other sources are not reread."""
    if not is_local(source):
        return
    if not Path(source).exists():
        if training:
            print_warning(f"{source} has gone; continuing with the copy of its goals in {home}")
        return
    try:
        now = _read_groups(source, settings, lambda message: None)
        if list(now.items()) == list(groups.items()):
            return
        old, new = ({text for members in one.values() for text in members} for one in (groups, now))
        change = f"goals added: {len(new - old):,}, removed: {len(old - new):,}" if old != new else "order or groups"
    except ValueError as error:
        change = str(error)
    found = f"{source} has changed since the run in {home} began ({change})"
    if training:
        raise ValueError(f"{found}; give another --out for the new goals, or move the file away to go on with the old")
    print_warning(f"{found}; the run uses its own copy of the old goals")
