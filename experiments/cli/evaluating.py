"""`magellax eval`. Like the other commands, it loads JAX only once its arguments are known to be sound."""

import json as json_module
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import FlagConversionOff, Positional, arg

from magellax.experiments.cli.commands import Checkpoint, Model, open_run
from magellax.experiments.parsing import local_path
from magellax.experiments.scenarios import PROBLEMS
from magellax.experiments.storage.folder import is_run

if TYPE_CHECKING:
    from magellax.experiments.run.stored import Run


def _text(name: str) -> Any:
    return arg(name=f"text.{name}", help="As for train. None is the run's own, or else the default.")


def evaluate(
    run: Positional[str],
    episodes: int | None = None,
    seed: int | None = None,
    json: bool = False,
    model: Model = None,
    checkpoint: Checkpoint = None,
    env: str | None = None,
    goals: str | None = None,
    samples: int | None = None,
    max_tokens: Annotated[int | None, arg(aliases=["--learner.max-tokens"])] = None,
    temperature: Annotated[float | None, arg(aliases=["--learner.temperature"])] = None,
    top_p: float | None = None,
    top_k: int | None = None,
    stop: tuple[str, ...] | None = None,
    reward: str | None = None,
    success_reward: float | None = None,
    completions: Path | None = None,
    column: Annotated[str | None, _text("column")] = None,
    answer_column: Annotated[str | None, _text("answer-column")] = None,
    group_column: Annotated[str | None, _text("group-column")] = None,
    prompt_template: Annotated[str | None, _text("prompt-template")] = None,
    chat_template: Annotated[bool | None, FlagConversionOff, _text("chat-template")] = None,
    template_arguments: Annotated[tuple[str, ...] | None, _text("template-arguments")] = None,
    encoding: Annotated[str | None, _text("encoding")] = None,
    longest: Annotated[int | None, _text("longest")] = None,
    overlong: Annotated[Literal["refuse", "drop"] | None, _text("overlong")] = None,
) -> None:
    """Evaluate a run on its splits or in another environment, or score a run or a model on a file.

    Args:
        run: A run's folder or, with --goals, a model: a Hugging Face id, or a folder with a model or an adapter.
        episodes: Without --goals, episodes for each category of each split. None uses the run's own counts.
        seed: Decides the goals, the worlds and what is sampled. None is the run's own, as in training, or 0 on a file.
        json: Print JSON.
        env: Evaluate the run's weights in this environment, with no training.
        goals: A file of problems with their answers or, for a run on no such file, of goals in its notation.
        samples: Attempts at each goal of the file. None is 4.
        max_tokens: A completion is cut off at this length. None is the run's own, or 256.
        temperature: Of the samples. None is the run's own, or 1. The greedy completion is always scored too.
        top_p: As learner.top_p.
        top_k: As learner.top_k.
        stop: As learner.stop.
        reward: module:function. None is the run's own, or else matches each problem's answer.
        success_reward: The reward from which a completion is a success.
        completions: A new file for every completion and its reward, as JSON Lines.
    """
    given = locals()
    sampling = ("max_tokens", "temperature", "top_p", "top_k", "stop", "success_reward")
    reading = ("column", "answer_column", "group_column", "prompt_template", "chat_template", "template_arguments")
    names = {name: f"learner.{name}" for name in sampling} | {"reward": "reward"}
    names |= {name: f"text.{name}" for name in (*reading, "encoding", "longest", "overlong")}
    settings = {names[name]: given[name] for name in names if given[name] is not None}

    def refuse(flags: list[str], reason: str) -> None:
        for name in (name for name in flags if given[name] is not None):
            raise ValueError(f"--{names.get(name, name).removeprefix('learner.').replace('_', '-')} {reason}")

    if goals is None:
        refuse([*names, "samples", "completions"], "is for scoring a file; give one as --goals, or leave it out")
    else:
        refuse(["episodes"], "is for a run's own splits; give the attempts at each goal of a file as --samples")
    if temperature == 0:
        raise ValueError("the greedy completion is always scored too; leave --temperature out, or raise it above 0")
    if _is_model(run, has_goals=goals is not None):
        refuse(["model", "checkpoint"], f"is for a run, and {run} is none; leave it out")
        if goals is None or env not in (None, PROBLEMS):
            raise ValueError(f"{run} is a model, and no run; give a file of problems as --goals, and no --env")
        return _score(run, goals, samples, seed, completions, settings, as_json=json)

    stored = open_run(Path(run), model, checkpoint)
    if env is not None and env != stored.config.env:
        from magellax.experiments.run.transfer import elsewhere

        of_file = {"goals": goals, "text.held_out": 0, **settings} if env == PROBLEMS else {}
        stored = elsewhere(stored, {"env": env, **of_file})
    if goals is not None:
        return _score(stored, goals, samples, seed, completions, settings, as_json=json)

    from magellax.experiments.run.display import results_table

    line = stored.evaluate(episodes, seed)
    title = f"{run} after {line['episodes']:,} episodes" + f", in {env}" * (env is not None)
    return _show(line, title, None if json else results_table(line))


def _is_model(name: str, *, has_goals: bool) -> bool:
    """A path that does not exist is taken for a mistyped run, unless it could be a model's id."""
    path = local_path(name)
    if path.is_dir():
        return not is_run(path) and any((path / file).exists() for file in ("tokenizer.json", "adapter_config.json"))
    return has_goals and not path.is_absolute() and not Path(path.parts[0]).exists()


def _score(
    model: "Run | str",
    goals: str,
    samples: int | None,
    seed: int | None,
    completions: Path | None,
    settings: dict[str, Any],
    *,
    as_json: bool,
) -> None:
    from magellax.experiments.scoring.score import SAMPLES, score
    from magellax.experiments.scoring.table import scores_table

    found = score(
        model,
        goals,
        samples=SAMPLES if samples is None else samples,
        seed=seed or 0,
        completions=completions,
        settings=settings,
        note=lambda message: print(message, file=sys.stderr),
    )
    name = model if isinstance(model, str) else f"{model.folder} after {int(model.state.episodes):,} episodes"
    _show(found, f"{name}, on {goals}", None if as_json else scores_table(found))


def _show(found: dict[str, Any], title: str, table: Any) -> None:
    from magellax.experiments.run.display import plain_console

    if table is None:
        print(json_module.dumps(found, indent=2))
        return
    with (console := plain_console()).capture() as text:  # unlike progress, a result must not be dropped silently
        console.print(title, table)
    print(text.get(), end="")
