"""A run or a sweep keeps to one version of its reward function."""

import contextlib
import dataclasses
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from magellax.envs import RewardError
from magellax.experiments.run.goal_copy import GoalCopyHook
from magellax.experiments.run.problems import problems_environment
from magellax.experiments.run.reward_code import reward_code
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.inputs import goal_folders
from magellax.experiments.sweep.status import read_states
from tests.experiments.test_problems import problems
from tests.experiments.test_sweep_plan import plan

FILES = {
    "own_rewards": """
from own_helpers import bonus as extra
WEIGHTS = {"a": 1}
WEIGHTS.update(b=2)
def scale(x): return x * WEIGHTS["a"] * 3
def other(): return 4
def score(completions, **_):
    return [scale(5) + extra() for _ in completions]  # six
if __name__ == "__main__":
    x = 7
""",
    "own_helpers": "def bonus(): return 8\ndef unused(): return 9\n",
}
NAME = "own_rewards:score"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes `FILES` with one replacement, as a new process would find them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(old="", new=""):
        for module, code in FILES.items():
            (tmp_path / f"{module}.py").write_text(code.replace(old, new))
            sys.modules.pop(module, None)

    edit()
    yield edit
    edit()


def begin(config, folder):
    """Starts or resumes a run as far as its first rewards."""
    env = problems_environment(config, folder, training=True)
    GoalCopyHook(SimpleNamespace(env=env), RunFolder(folder), {})
    return env.judge(np.zeros((1, 1), int), [""], [[]])[0]


@pytest.mark.parametrize(
    ("old", "counts"), [*((old, True) for old in "12358"), *((old, False) for old in ("4", "six", "7", "9"))]
)
def test_only_an_edit_of_what_the_function_uses_counts(edit, old, counts):
    before = reward_code(NAME)
    edit(old, "0")
    assert (reward_code(NAME) != before) == counts


def test_an_edited_reward_is_not_mixed_into_a_run_or_its_branch(edit, tmp_path, capsys):
    config, run = problems(tmp_path, [{"question": "a"}], reward=NAME), tmp_path / "run"
    assert begin(config, run) == begin(config, run) == 23
    edit("8", "0")
    for resumed, folder in ((config, run), (dataclasses.replace(config, branch_from=str(run)), tmp_path / "branch")):
        with pytest.raises(ValueError, match=r"has changed since the run .* restore the old"):
            begin(resumed, folder)
    problems_environment(config, run, training=False)
    assert "scored by the new code" in capsys.readouterr().err
    (run / "reward.json").unlink()
    assert begin(config, run) == 15


@pytest.mark.parametrize("fault", ["1 / 0", "'text'", "None"])
def test_a_reward_that_failed_may_be_mended_once(edit, tmp_path, fault):
    config, run = problems(tmp_path, [{"question": "a"}], reward=NAME), tmp_path / "run"
    edit("scale(5) + extra()", fault)
    with contextlib.suppress(RewardError):
        begin(config, run)
    edit()
    assert begin(config, run) == 23
    edit("8", "0")
    with pytest.raises(ValueError, match="has changed since"):
        begin(config, run)


def test_a_sweep_pools_no_seeds_of_two_rewards(edit, tmp_path):
    config = problems(tmp_path, [{"question": "a"}], reward=NAME)
    base = {"goals": config.goals, "reward": NAME, "model": config.model}
    runs = read_states(SweepFolder(tmp_path / "out"), plan(seeds=3, base=base), tmp_path)
    begin(config, runs[1].folder)
    assert set(goal_folders(runs).values()) == {runs[1].folder}
    edit("8", "0")
    with pytest.raises(ValueError, match="has changed since"):
        goal_folders(runs)
