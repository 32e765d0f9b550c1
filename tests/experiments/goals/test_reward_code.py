"""A run or a sweep keeps to one version of its reward function."""

import contextlib
import dataclasses
import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from magellax.envs import RewardError
from magellax.experiments.run.goal_files import GoalCopyHook, file_environment
from magellax.experiments.run.reward_code import own_code
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.sweep.folder import SweepFolder
from magellax.experiments.sweep.status import read_states
from magellax.experiments.sweep.tasks import goal_folders
from tests.experiments.goals.files import problems
from tests.experiments.test_sweep_plan import plan

FILES = {
    "own_rewards": """
"The rewards."
from math import floor as rounded
import numpy
from own_helpers.extras import bonus
WEIGHTS, TERMS = {}, []
def setup(): WEIGHTS["a"] = 1
setup()
for term in (0, 2): TERMS.append(term)
@TERMS.append
def registered(): return 4
def scale(x): return rounded(x * WEIGHTS["a"] * 3)
def score(completions, **_):
    "Scores them."
    return [scale(5) + bonus() for _ in completions]  # a comment
def unused(): from own_script import main
""",
    "own_helpers/__init__": "SIZE = 6",
    "own_helpers/extras": "from .inner import base\ndef bonus(): return base.BONUS",
    "own_helpers/inner/base": "import own_rewards\nBONUS = 8",
    "own_script": "raise SystemExit(7)",
    "own_other": "SIZE = 9",
}
NAME = "own_rewards:score"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes `FILES` with one replacement, as a new process would find them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(old="", new=""):
        (tmp_path / "own_helpers" / "inner").mkdir(parents=True, exist_ok=True)
        for module, code in FILES.items():
            (tmp_path / f"{module}.py").write_text(code.replace(old, new))
        for module in [module for module in sys.modules if module.startswith("own_")]:
            del sys.modules[module]

    edit()
    yield edit
    edit()


def begin(config, folder):
    """Starts or resumes a run as far as its first rewards."""
    env = file_environment(config, folder)
    GoalCopyHook(SimpleNamespace(env=env), RunFolder(folder), {})
    return env.judge(np.zeros((1, 1), int), [""], [[]])[0]


@pytest.mark.parametrize(("old", "new"), [*((old, "0") for old in "12345678"), ("floor", "ceil"), ("= 6", "= (")])
def test_any_edit_of_the_code_that_a_reward_imports_counts(edit, old, new):
    before = own_code(NAME)
    edit(old, new)
    assert own_code(NAME) != before


@pytest.mark.parametrize(
    ("old", "new"), [("The", "A"), ('"Scores them."', ""), ("comment", "note"), ("(0, 2)", "(0,\n2)"), ("9", "0")]
)
def test_docstrings_comments_layout_and_other_modules_do_not_count(edit, old, new):
    before = own_code(NAME)
    edit(old, new)
    assert own_code(NAME) == before


def test_only_the_users_modules_are_hashed_whether_imported_yet_or_not(edit):
    before = own_code(NAME)
    assert {module.partition(".")[0] for module in before} == {"own_rewards", "own_helpers", "own_script"}
    importlib.import_module("own_rewards")
    assert own_code(NAME) == before
    assert own_code("magellax.experiments.bench.grpo:checksum") == {}


def test_an_edited_reward_is_not_mixed_into_a_run_or_its_branch(edit, tmp_path, capsys):
    config, run = problems(tmp_path, [{"question": "a"}], reward=NAME), tmp_path / "run"
    assert begin(config, run) == begin(config, run) == 23
    edit("8", "0")
    for resumed, folder in ((config, run), (dataclasses.replace(config, branch_from=str(run)), tmp_path / "branch")):
        with pytest.raises(
            ValueError, match=r"has changed since the run .* own_helpers.inner.base; .* restore the old"
        ):
            begin(resumed, folder)
    file_environment(config, run, training=False)
    assert "scored by the new code" in capsys.readouterr().err
    (run / "reward.json").unlink()
    assert begin(config, run) == 15


@pytest.mark.parametrize("fault", ["1 / 0", "'text'", "None"])
def test_a_reward_that_failed_may_be_mended_once(edit, tmp_path, fault):
    config, run = problems(tmp_path, [{"question": "a"}], reward=NAME), tmp_path / "run"
    edit("scale(5) + bonus()", fault)
    with contextlib.suppress(RewardError):
        begin(config, run)
    edit()
    assert begin(config, run) == 23
    edit("8", "0")
    with pytest.raises(ValueError, match="has changed since"):
        begin(config, run)


def test_a_sweep_pools_no_seeds_of_two_rewards(edit, tmp_path):
    config = problems(tmp_path, [{"question": "a"}], reward=NAME)
    base = {"env": "problems", "goals": config.goals, "reward": NAME, "model": config.model}
    runs = read_states(SweepFolder(tmp_path / "out"), plan(seeds=3, base=base), tmp_path)
    begin(config, runs[1].folder)
    assert set(goal_folders(runs).values()) == {runs[1].folder}
    edit("8", "0")
    with pytest.raises(ValueError, match="has changed since"):
        goal_folders(runs)
