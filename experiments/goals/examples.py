"""The worked examples of a supervised start: a file of prompts and completions, and a run's own copy of it."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from magellax.engine.completions import WritingAgent
from magellax.experiments.chat import is_chat, message_text
from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goals.layouts import Problem, lay_out
from magellax.experiments.goals.overlap import form_of
from magellax.experiments.goals.posing import Poser
from magellax.experiments.goals.reading import within_length
from magellax.experiments.goals.rows import find_columns
from magellax.experiments.goals.settings import TextSettings
from magellax.experiments.goals.sources import is_local, source_rows
from magellax.experiments.goals.tokens import warn_of_unknown_tokens
from magellax.experiments.storage.folder import Folder, warn
from magellax.models import PAD

COPY = "examples.json"
_COMPLETIONS = ("completion", "response", "output", "solution", "target", "answer")  # the first that a row has


class Example(NamedTuple):
    form: str  # by which a test problem is known; see `overlap`
    prompt: str  # as the model reads it
    completion: str


def run_examples(
    source: str, settings: TextSettings, model: str | None, home: Path | None, *, training: bool
) -> list[Example]:
    """Reads the source or, with a `home`, the copy there. A source that has changed since is refused for `training`."""
    if home is None:
        return read_examples(source, settings, model)
    try:
        stored = [Example(*row) for row in Folder(home).read_json(COPY)]
    except TypeError:
        raise ValueError(f"{home / COPY} is not a copy of worked examples; restore it") from None
    if training and is_local(source) and Path(source).exists():
        found = read_examples(source, settings, model)
        if [one[::2] for one in found] != [one[::2] for one in stored]:  # a chat template may write today's date
            raise ValueError(
                f"{source} has changed since the run in {home} began; give another --out for the new examples, or "
                "move the file away to go on with the old"
            )
    return stored


def read_examples(source: str, settings: TextSettings, model: str | None) -> list[Example]:
    """The prompts are posed as the run's problems are. `model` is None unless it is pretrained.

    A file that lacks the column or the template's field that `settings` name has its prompts in the usual columns.
    """
    settings, pose = replace(settings, group_column="", groups=(), answer_column=None), Poser(model, settings)
    usual = replace(settings, column=None, prompt_template=None)
    with contextlib.suppress(ValueError, StopIteration):  # the file's own columns may be unusual too
        first = next(source_rows(source, usual, lambda message: None, whole=True))
        settings = settings if find_columns(list(first.cells), *settings.text_columns) else usual
    rows = lay_out(source_rows(source, settings, warn, whole=True), settings, whole=True)
    problems: list[Any] = within_length(rows, settings, warn)
    if not problems:
        raise ValueError(f"{source} has no examples; give a file with one or more")
    return [Example(form_of(problem), pose.problem(problem), _completion(problem)) for problem in problems]


def without_tested(examples: Sequence[Example], tested: Collection[str]) -> list[Example]:
    kept = [example for example in examples if example.form not in tested]
    if not kept:
        raise ValueError("every example of --supervised is a test problem; give examples of other problems")
    if len(kept) < len(examples):
        warn(f"the supervised start leaves out {counted(len(examples) - len(kept), 'example')} of test problems")
    return kept


def as_tokens(examples: Sequence[Example], agent: WritingAgent, *, templated: bool) -> tuple[np.ndarray, np.ndarray]:
    """int32[examples, tokens]: the prompts, and the completions with a stop. A chat template adds special tokens."""
    tokenizer: Any = agent.backbone.tokenizer
    prompts = [
        tokenizer.encode_whole(one) if templated else [*tokenizer.prefix, *tokenizer.encode(one), *tokenizer.suffix]
        for _, one, _ in examples
    ]
    completions = [[*tokenizer.encode(example.completion), agent.sampling.stops[0]] for example in examples]
    longest, room = max(map(len, completions)), agent.sampling.max_tokens
    if longest > room:
        example = examples[list(map(len, completions)).index(longest)]
        raise ValueError(
            f"the completion {quoted(example.completion)} has {longest:,} tokens with its end, and the model may write "
            f"only {room:,}; raise learner.max_tokens, or leave such examples out"
        )
    limit = getattr(getattr(agent.backbone, "architecture", None), "positions", None)
    if limit is not None and (needed := max(map(len, prompts)) + longest) > limit:
        raise ValueError(f"the examples need {needed:,} positions, and the model has {limit:,}; leave long ones out")
    tokens = _padded(prompts), _padded(completions)
    warn_of_unknown_tokens(tokenizer, np.hstack(tokens), warn)
    return tokens


def _completion(problem: Problem) -> str:
    names = find_columns([name for name in problem.row if name not in problem.used], *_COMPLETIONS)
    cells = (problem.reply, *(problem.row[name] for name in names))
    for text in (message_text(cell[-1]) if is_chat(cell) else str(cell) for cell in cells if cell not in (None, [])):
        if text.strip():
            return text
    raise ValueError(
        f"{problem.place}: {quoted(problem.text)} has no completion; put one under {' or '.join(_COMPLETIONS)}, "
        "or end its messages with the assistant's"
    )


def _padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([[*row, *[PAD] * (width - len(row))] for row in rows], np.int32)
