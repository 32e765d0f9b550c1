import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from magellax.envs import GoalList, LittleZoo
from magellax.envs.testing import check_environment
from magellax.envs.town import Party
from tests.envs.corridor import Corridor


@pytest.mark.parametrize(
    "env", [LittleZoo(), Corridor(), Party(steps=8, zombies=1)], ids=lambda env: type(env).__name__
)
def test_sound_environments_pass(env):
    check_environment(env)


def changed(method, change):
    """The corridor's method, with `change` applied to what it returns."""
    return {method: lambda *args: change(getattr(Corridor, method)(*args))}


def outcome_with(**fields):
    return changed("step", lambda r: (r[0], r[1]._replace(**{name: f(r[1]) for name, f in fields.items()})))


def split_with(**doors):
    return changed("evaluation_goals", lambda splits: splits | {k: np.int32(v)[:, None] for k, v in doors.items()})


traces = itertools.count()
BROKEN = {
    "hashable": {"__hash__": None},
    "the empty phrase": {"phrases": Corridor.phrases[1:]},
    "cut before whitespace": {"phrases": ("", "Door ", "ahead", " wait", " walk")},
    "unknown name": {"goal_space": lambda self, name=None, seed=0: Corridor().goal_space()},
    "must be distinct": changed("goal_space", lambda _: GoalList.of(np.array([[1], [1], [4]]))),
    "index into categories": changed("category", lambda category: category + 1),
    "count asked": split_with(unseen_scenes=[3]),
    "must not share": split_with(unseen_scenes=[1] * 8),
    "no training goal": split_with(unseen_scenes=[2] * 8),
    "scene id of a training goal": {"scene_ids": lambda self, rows: rows[:, 0] // 2},
    "only training goals": split_with(train=[7] * 8),
    "cover every category": split_with(train=[1] * 8),
    "invert format_goal": changed("parse_goal", lambda row: row + 1),
    "work under jit": changed("reset", lambda state: state if state[0] else -state),
    "keep the structure": changed("step", lambda result: (result[0] * 1.0, result[1])),
    "float32 reward": outcome_with(reward=lambda o: o.success),
    "Text of integers": changed("render", lambda text: text._replace(candidates=text.candidates[:, 0])),
    "must be pure": outcome_with(reward=lambda o: o.reward / (1 + next(traces))),
    "within max_steps": {"max_steps": 2},
    "both terminate and truncate": outcome_with(truncated=lambda o: o.done),
    "success must terminate": outcome_with(terminated=lambda o: jnp.bool(False), truncated=lambda o: o.done),
    "between 0 and 1": outcome_with(reward=lambda o: o.reward * 2),
    "'impossible' was reached": changed("category", lambda category: 1 - category),
    "at least one candidate": changed("render", lambda text: text._replace(candidates=text.candidates * 0)),
    "phrase ids": changed("render", lambda text: text._replace(prompt=text.prompt * 3)),
    "start with whitespace": {"phrases": ("", "Door", " ahead", "wait", " walk")},
    "bounds a prompt": changed("longest_text", lambda bounds: (bounds[0] - 1, bounds[1])),
    "bounds a candidate": {"longest_text": lambda self, lengths: (lengths.sum(), lengths[3])},
}


@pytest.mark.parametrize("clause", BROKEN)
def test_a_broken_environment_fails_with_its_clause(clause):
    with pytest.raises(AssertionError, match=clause):
        check_environment(type("Broken", (Corridor,), BROKEN[clause])())


def test_missing_members_are_named():
    with pytest.raises(AssertionError, match=r"lacks version, phrases.*format_goal"):
        check_environment(object())
