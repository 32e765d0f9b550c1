"""A run on a user's problems: their prompts in the model's chat template, and their reward function."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from magellax.envs.problems import Problems
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import is_pretrained, reward_function
from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.answers import ANSWER_NAMES, answer_column, answers_in, match_answers
from magellax.experiments.goals.entries import Problem
from magellax.experiments.goals.matching import require_verifier
from magellax.experiments.goals.reading import print_warning
from magellax.experiments.run.goal_copy import GoalFile, goal_file, home_of_copy
from magellax.experiments.run.posing import Poser
from magellax.experiments.run.reward_code import OwnProblems, OwnReward
from magellax.models.pretrained.chat import chat_template


def problems_environment(config: RunConfig, folder: Path | None, *, training: bool) -> Problems:
    if config.goals is None:
        raise ValueError("give the problems as --goals: a file, a folder or a data set's id")
    if config.text.overlong == "cut":
        raise ValueError("a problem that is cut has another answer; set text.overlong to drop, or raise text.longest")
    arguments, verbatim = _template_arguments(config.text.template_arguments), config.text.verbatim
    file = goal_file(config, folder, training=training)
    found = chat_template(config.model) if config.text.chat_template and is_pretrained(config.model) else None
    if training and found is None and config.text.chat_template and is_pretrained(config.model):
        print_warning(f"{config.model} has no chat template, so it reads each problem as plain text")
    if arguments and found is None:
        raise ValueError("text.template_arguments are for a chat template, and this run uses none; leave them out")
    pose = Poser(config.model if is_pretrained(config.model) else None, found, arguments, verbatim=verbatim)
    prompts = file.prompts or [_prompt(text, one, pose) for text, one in zip(file.texts, file.problems, strict=True)]
    listed = Problems.listed(file.groups, config.goals, config.text.held_out)
    if config.reward is None:
        kind, reward = Problems, _matching(config, file, training=training)
    else:
        kind, reward = OwnProblems, _own(config, folder, training=training)
    return kind(*listed, file.rows, tuple(prompts), reward, pose, whole_prompts=found is not None, verbatim=verbatim)


def _prompt(text: str, problem: Problem, pose: Poser) -> str:
    try:
        return pose(problem.chat, problem.tools)
    except ValueError as error:
        raise ValueError(f"the problem {quoted(text)} cannot be posed: {error}") from error


def _template_arguments(given: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {name: json.loads(value) for name, value in (one.split("=", 1) for one in given)}
    except ValueError:
        raise ValueError("each of text.template_arguments must be NAME=JSON, as in enable_thinking=false") from None


def _own(config: RunConfig, folder: Path | None, *, training: bool) -> OwnReward:
    if config.text.answer_column is not None:
        raise ValueError("a reward function is given every column; leave text.answer_column out")
    if training:
        reward_function(str(config.reward))
    reward = OwnReward(str(config.reward))
    if home := home_of_copy(config, folder):
        reward.check(home, training=training)
    return reward


def _matching(config: RunConfig, file: GoalFile, *, training: bool) -> Callable[..., Any]:
    if not 0 < getattr(config.learner, "success_reward", 1) <= 1:
        raise ValueError("a matched answer earns 0 or 1, so learner.success_reward must be above 0 and at most 1")
    path = answer_column(file.rows, config.text.answer_column)
    if path is None:
        raise ValueError(
            f"{config.goals} has no answers under {config.text.answer_column or ' or '.join(ANSWER_NAMES)}; "
            "name theirs with --text.answer-column, or score completions with --reward module:function"
        )
    if missing := [text for text, row in zip(file.texts, file.rows, strict=True) if not answers_in(row, path)]:
        raise ValueError(
            f"{quoted(missing[0])} is the first of {counted(len(missing), 'problem')} with no {'.'.join(path)}; "
            "fill those in, or remove them"
        )
    if training:
        require_verifier()
    return partial(match_answers, path)
