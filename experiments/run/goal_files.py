"""The environment of a run on a file of goals: a user's problems, or the goals of a simulated learner."""

import contextlib
import inspect
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from magellax.engine import Engine
from magellax.engine.learners.simulated import SimulatedLearner
from magellax.envs.listed import ListedTexts
from magellax.envs.problems import Problems
from magellax.envs.simulated import Simulated
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_pretrained, reward_function
from magellax.experiments.formatting import counted
from magellax.experiments.goals.answers import check_repeats, matching_reward, prepare_matching
from magellax.experiments.goals.goal_set import COPY, GoalSet, keep_copy, read_copy, read_goal_set
from magellax.experiments.goals.layouts import Problem
from magellax.experiments.goals.matching.formulas import require_verifier
from magellax.experiments.goals.posing import Poser
from magellax.experiments.goals.rows import Warn
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.reward_code import OwnProblems, OwnReward
from magellax.experiments.run.writer import Writer
from magellax.experiments.scenarios import PROBLEMS
from magellax.experiments.storage.folder import RunFolder, warn

_DEFAULT_GOALS = "babyai"


class GoalCopyHook(RunHook):
    """Keeps the goals, and the record of a user's reward function, in the run's folder."""

    def __init__(
        self, engine: Engine, folder: RunFolder | None, notes: dict[str, Any], writer: Writer | None = None
    ) -> None:
        super().__init__(engine, folder, notes, writer)
        if folder is not None and isinstance(engine.env, ListedTexts):
            keep_copy(engine.env, folder)
            if isinstance(engine.env, OwnProblems):
                engine.env.reward.keep(folder)


def file_environment(config: RunConfig, folder: Path | None = None, *, training: bool = True) -> Problems | Simulated:
    """Builds the environment. A resumed run reads the copy of its goals in `folder`, and a branch its parent's."""
    return (_problems if config.env == PROBLEMS else _simulated)(
        config, home_of(COPY, config, folder), training=training
    )


def home_of(copy: str, config: RunConfig, folder: Path | None) -> Path | None:
    """The folder that has the file `copy`: the run's own or, until that is written, its parent's."""
    return next((Path(home) for home in (folder, config.branch_from) if home and Path(home, copy).exists()), None)


def run_goals(config: RunConfig, home: Path | None, *, training: bool = True) -> GoalSet:
    """Reads the run's source or, with a `home`, the copy there, which it compares with the source."""
    source, report = config.goals or _DEFAULT_GOALS, warn if home is None else lambda message: None
    prepare = partial(_prepare, config, report) if config.env == PROBLEMS else None
    if home is None:
        return read_goal_set(source, config.text, warn, prepare, config.test_goals)
    return read_copy(home, source, config.text, prepare, config.test_goals, training=training)


def _prepare(config: RunConfig, warn: Warn, problems: Sequence[Problem]) -> None:
    if config.text.verbatim:
        return
    if config.reward is None:
        prepare_matching(problems, config.text, warn)
        return
    parameters: list[str] = []
    with contextlib.suppress(ValueError):  # a run can be exported without its reward function
        parameters += inspect.signature(reward_function(config.reward)).parameters
    check_repeats(problems, parameters)


def _problems(config: RunConfig, home: Path | None, *, training: bool) -> Problems:
    text = config.text
    if config.goals is None:
        raise ValueError("give the problems as --goals: a file, a folder or a data set's id")
    if text.overlong == "cut":
        raise ValueError("a problem that is cut has another answer; set text.overlong to drop, or raise text.longest")
    if config.reward is not None and text.answer_column is not None:
        raise ValueError("a reward function is given every column; leave text.answer_column out")
    if config.reward is None and not 0 < getattr(config.learner, "success_reward", 1) <= 1:
        raise ValueError("a matched answer earns 0 or 1, so learner.success_reward must be above 0 and at most 1")
    if training and config.reward is not None:
        reward_function(config.reward)  # so that a broken module is refused now
    elif training:
        require_verifier()
    goals = run_goals(config, home, training=training)
    pose = Poser(config.model if is_pretrained(config.model) else None, text)
    if training and text.chat_template and pose.model and pose.template is None:
        warn(f"{config.model} has no chat template, so it reads each problem as plain text")
    prompts = tuple(goals.prompts or map(pose.problem, goals.problems))
    if config.reward is None:
        kind, reward = Problems, matching_reward(goals.rows, goals.texts, text.answer_column)
    else:
        kind, reward = OwnProblems, OwnReward(config.reward)
        if home:
            reward.check(home, training=training)
    listed = Problems.listed(goals.groups, config.goals, text.held_out)
    more: dict[str, Any] = {"verbatim": text.verbatim, "tested": tuple(goals.tested)}
    return kind(*listed, goals.rows, prompts, reward, pose, whole_prompts=bool(pose.template), **more)


def _simulated(config: RunConfig, home: Path | None, *, training: bool) -> Simulated:
    text, learner = config.text, config.learner
    assert isinstance(learner, SimulatedLearner)
    if text.answer_column is not None or not text.chat_template or text.template_arguments:
        raise ValueError("an answer column and a chat template are for problems; give --env problems, or drop them")
    groups = (goals := run_goals(config, home, training=training)).groups
    learner.check(tuple(groups))
    end = config.budget.length  # an episode is one step
    late = [name for name, onset in zip(groups, learner.onsets(len(groups)), strict=True) if onset >= end]
    if training and late:
        warn(f"the run ends before the onset of {counted(len(late), 'group')}, from {late[0]!r}; see learner.onset")
    if training and (small := [name for name in groups if 0 < text.held_out * len(groups[name]) < 1]):
        warn(f"text.held_out is too small to hold out a goal of {counted(len(small), 'group')}, from {small[0]!r}")
    listed = Simulated.listed(groups, config.goals or _DEFAULT_GOALS, text.held_out)
    return Simulated(*listed, text.longest, verbatim=text.verbatim, tested=tuple(goals.tested))
