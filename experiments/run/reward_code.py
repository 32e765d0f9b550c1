"""A user's reward function, and a run's record of its code, so that an edit is never mixed in unnoticed."""

import ast
import asyncio
import contextlib
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from magellax.envs import RewardError
from magellax.envs.problems import Problems
from magellax.experiments.config.choices import reward_function
from magellax.experiments.storage.folder import RunFolder, warn

RECORD = "reward.json"

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_RUNNER = asyncio.Runner()  # one loop for all calls, as a client or a semaphore is bound to its first


class OwnReward:
    """Calls `module:function`. It is imported on first use, so that a run can be exported without it."""

    def __init__(self, name: str) -> None:
        self.name, self.code = name, own_code(name)
        self._folder: RunFolder | None = None
        self._failed: bool | None = None

    def __call__(self, /, **arguments: Any) -> Any:
        rewards = reward_function(self.name)(**arguments)
        return _RUNNER.run(rewards) if inspect.iscoroutine(rewards) else rewards

    def check(self, home: Path, *, training: bool = True) -> None:
        """If the code has changed since the run in `home` used it, raise when `training`, or else warn."""
        record = RunFolder(home).read_json(RECORD)
        if record is None:
            return
        if not isinstance(record, dict) or not isinstance(record.get("code"), dict):
            raise ValueError(f"{home / RECORD} is not a record of a reward's code; restore it, or delete it")
        edited = [module for module, code in self.code.items() if record["code"].get(module, code) != code]
        if record.get("name") != self.name or not edited:
            return
        found = f"the reward {self.name} has changed since the run in {home} used it, by an edit of {', '.join(edited)}"
        if not training:
            warn(f"{found}; completions are scored by the new code")
        elif record.get("failed"):
            warn(f"{found}; as the old code failed, the run goes on with the new")
        else:
            raise ValueError(
                f"{found}; give another --out for the new code, or restore the old. If the edit changes no reward that "
                f"was given, delete {home / RECORD}, or in a sweep each run's {RECORD}"
            )

    def keep(self, folder: RunFolder) -> None:
        """Record the code as that of the run in `folder`, which is about to train."""
        self._folder, self._failed = folder, None
        self.note(failed=False)

    def note(self, *, failed: bool) -> None:
        """Record whether the last call failed, as the code may then be mended."""
        if self._folder is not None and failed != self._failed:
            self._folder.write_json(RECORD, {"name": self.name, "failed": failed, "code": self.code})
            self._failed = failed


class OwnProblems(Problems):
    """Problems that an `OwnReward` scores."""

    reward: OwnReward

    def judge(self, goals: np.ndarray, answers: Sequence[str], tokens: Sequence[list[int]]) -> np.ndarray:
        try:
            rewards = super().judge(goals, answers, tokens)
        except RewardError:
            self.reward.note(failed=True)
            raise
        self.reward.note(failed=bool(np.isnan(rewards).all()))
        return rewards


def own_code(name: str) -> dict[str, str]:
    """Hash the module of `module:name`, and each of the user's own modules that it imports, however indirectly."""
    home = name.partition(":")[0]
    hashes: dict[str, str] = {}
    waiting = [home]
    while waiting:
        for module in accumulate(waiting.pop().split("."), "{}.{}".format):  # an import runs each package above it
            if module not in hashes and (path := _own_file(module, home)):
                hashes[module], tree = _hashed(path.read_bytes())
                waiting += _imported(tree, module if path.stem == "__init__" else module.rpartition(".")[0])
    if not hashes and home in sys.modules and not home.startswith("magellax."):  # a notebook's cell is in no file
        with contextlib.suppress(OSError, TypeError, ValueError):
            hashes[name], _ = _hashed(inspect.getsource(reward_function(name)).encode())
    return hashes


def _hashed(source: bytes) -> tuple[str, ast.AST]:
    """Return the hash of code without its comments, docstrings and layout, and its syntax tree."""
    tree = ast.parse("")
    with contextlib.suppress(SyntaxError, ValueError):  # broken or compiled code is hashed as it is
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [one for one in body if not isinstance(one, ast.Expr) or type(one.value) is not ast.Constant]
        source = ast.unparse(tree).encode()
    return hashlib.sha256(source).hexdigest(), tree


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield each name that is imported, in full. Some are modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import outside a package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _own_file(module: str, home: str) -> Path | None:
    """Find a module without running it, unless it is a library's. The package of `home` counts even if installed."""
    top, *parts = module.split(".")
    if top == "magellax":
        return None
    origin = getattr(sys.modules.get(module), "__file__", None)
    with contextlib.suppress(ImportError, ValueError):
        spec = None if origin else importlib.util.find_spec(top)
        for part in parts:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        origin = spec.origin if spec and spec.has_location else origin
    if not origin or not (path := Path(origin)).is_file():
        return None
    installed = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(_STANDARD_LIBRARY)
    return None if installed and top != home.partition(".")[0] else path
