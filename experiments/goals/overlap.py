"""Whether a test problem is among those that were trained on. Case, spacing and a system message do not hide one."""

from typing import Any, NamedTuple

from magellax.envs.goals import rows_of
from magellax.envs.listed import ListedTexts, loose_form
from magellax.envs.problems import PROMPT, Problems
from magellax.experiments.chat import chat_text, is_chat
from magellax.experiments.goals.layouts import Goal, Problem


class Forms(NamedTuple):
    trained: set[str]
    tested: set[str]


def form_of(goal: Goal) -> str:
    return _form(goal.row[PROMPT] if isinstance(goal, Problem) else goal.text)


def forms_in(env: object) -> Forms:
    """Those of each split of a run on a file. Any other has none."""
    if not isinstance(env, ListedTexts):
        return Forms(set(), set())
    prompts = [row[PROMPT] for row in env.rows] if isinstance(env, Problems) else env.texts
    trained = set(rows_of(env.goal_space())[:, 0].tolist())
    tested = set(range(len(prompts))) - trained
    return Forms(*({_form(prompts[number]) for number in numbers} for numbers in (trained, tested)))


def _form(prompt: Any) -> str:
    if is_chat(prompt):
        prompt = chat_text([turn for turn in prompt if turn.get("role") != "system"] or prompt)
    return loose_form(prompt)
