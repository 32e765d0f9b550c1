"""Python that needs a traced value is named by its line."""

from dataclasses import dataclass

import numpy as np
import pytest

from magellax.envs import LittleZoo
from magellax.envs.testing import check_environment
from magellax.experiments.cli import main


@dataclass(frozen=True)
class Careless(LittleZoo):
    fault: str = "if"

    def step(self, state, action, key):
        if self.fault == "if" and action == 0:
            return state
        if self.fault == "int":
            action = int(action)
        if self.fault == "list":
            action = [1, 0][action]
        if self.fault == "numpy":
            action = np.arange(8)[action]
        if self.fault == "dict":
            action = {0: 1}[action]
        return super().step(state, action, key)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("if", r"line 18, in step: at `if self.fault == .* jnp.where\(test, a, b\)"),
        ("int", r"line 21, in step: at `action = int\(action\)`.* value.astype"),
        ("list", r"line 23, .* jnp.array\(items\)"),
        ("numpy", r"line 25, .* jnp instead of np"),
        ("dict", r"line 27, .* a dict or a set"),
    ],
)
def test_the_contract_names_the_line_and_the_mend(fault, words):
    with pytest.raises(AssertionError, match=rf"test_tracing.py, {words}"):
        check_environment(Careless(fault), "grasp", episodes=2)


@pytest.mark.parametrize("command", [["train"], ["train", "--dry-run"]])
def test_so_does_a_command_with_no_traceback(command, tmp_path, capsys):
    assert main([*command, "--env", f"{__name__}:Careless", "--goals", "grasp", "--out", str(tmp_path / "run")]) == 2
    assert "test_tracing.py, line 18, in step" in capsys.readouterr().err
