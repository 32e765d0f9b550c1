"""A user's reward function, and a run's record of its code, so that an edit is never mixed in unnoticed."""

import ast
import asyncio
import contextlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from magellax.envs import RewardError
from magellax.envs.problems import Problems
from magellax.experiments.config.choices import reward_function
from magellax.experiments.goals.reading import print_warning
from magellax.experiments.storage.folder import RunFolder

RECORD = "reward.json"

_RUNNER = asyncio.Runner()  # one loop for all calls, as a client or a semaphore is bound to its first
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class OwnReward:
    """Calls `module:function`. It is imported on first use, so that a run can be exported without it."""

    def __init__(self, name: str) -> None:
        self.name, self.code = name, reward_code(name)
        self._folder: RunFolder | None = None
        self._failed: bool | None = None

    def __call__(self, /, **arguments: Any) -> Any:
        rewards = reward_function(self.name)(**arguments)
        return _RUNNER.run(rewards) if inspect.iscoroutine(rewards) else rewards

    def check(self, home: Path, *, training: bool = True) -> None:
        """If the code has changed since the run in `home` used it, raise when `training`, or else warn."""
        record = RunFolder(home).read_json(RECORD)
        if record is not None and not (isinstance(record, dict) and record.keys() >= {"name", "code", "failed"}):
            raise ValueError(f"{home / RECORD} is not a record of a reward's code; restore it, or delete it")
        if record is None or record["name"] != self.name or not self.code or record["code"] == self.code:
            return
        found = f"the reward {self.name} has changed since the run in {home} used it"
        if not training:
            print_warning(f"{found}; completions are scored by the new code")
        elif record["failed"]:
            print_warning(f"{found}; as the old code failed, the run goes on with the new")
        else:
            raise ValueError(
                f"{found}; give another --out for the new code, or restore the old, which is in {home / RECORD}. "
                f"If the edit changes no reward that was given, delete that file, or in a sweep each run's {RECORD}"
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


def reward_code(name: str) -> list[str]:
    """The lines of a function and of whatever it uses in the user's own modules, without comments or layout."""
    module, _, function = name.partition(":")
    if (tree := _parse(module, installed=True)) is not None:
        return "\n".join(dict.fromkeys(_used_code(module, tree, {function}, set()))).splitlines()
    with contextlib.suppress(OSError, TypeError, ValueError):  # a notebook's cell is in no file
        return inspect.getsource(reward_function(name)).splitlines()
    return []


def _used_code(module: str, tree: ast.Module, names: set[str], seen: set[Any]) -> Iterator[str]:
    """Yield the top-level statements that `names` depend on, then those of the modules that these import."""
    statements = [one for one in tree.body if not (isinstance(one, ast.If) and "__name__" in _mentioned(one.test))]
    chosen: list[ast.stmt] = []
    while more := [one for one in statements if one not in chosen and _bound(one) & (names | {"*"})]:
        chosen += more
        names = names.union(*(_mentioned(one) for one in more))
    imports = ast.Import | ast.ImportFrom
    yield from (ast.unparse(one) for one in statements if one in chosen and not isinstance(one, imports))
    for node in (node for one in chosen for node in ast.walk(one) if isinstance(node, imports)):
        wanted = names | {alias.name for alias in node.names if (alias.asname or alias.name) in names}
        for other in _imported(module, node):
            if (other, *sorted(wanted)) not in seen and (inner := _parse(other)) is not None:
                seen.add((other, *sorted(wanted)))
                yield from _used_code(other, inner, wanted, seen)


def _bound(statement: ast.stmt) -> set[str]:
    """The names that a statement defines or may change, as `weights.update(...)` does."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        return _mentioned(call.func.value) if isinstance(call.func, ast.Attribute) else set()
    nodes = list(ast.walk(statement))
    stored = (_mentioned(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    return imported.union({node.name for node in nodes if isinstance(node, _DEFINITIONS)}, *stored)


def _mentioned(tree: ast.AST) -> set[str]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in nodes}


def _imported(module: str, node: ast.Import | ast.ImportFrom) -> list[str]:
    """The modules that an import may name."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    package = module if (path := _path(module)) and path.stem == "__init__" else module.rpartition(".")[0]
    if node.level > len(package.split(".")) or (node.level and not package):
        return []
    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
    return [base, *(f"{base}.{alias.name}" for alias in node.names)]


def _parse(module: str, *, installed: bool = False) -> ast.Module | None:
    """Parse a module that is the user's own or, with `installed`, any."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    top = _path(module.partition(".")[0])
    if not installed and (module.startswith("magellax.") or (top and any(map(top.is_relative_to, libraries)))):
        return None
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it gives the message
        return ast.parse(path.read_bytes()) if (path := _path(module)) else None
    return None


def _path(module: str) -> Path | None:
    origin = getattr(sys.modules.get(module), "__file__", None)
    with contextlib.suppress(Exception):  # finding a module imports its package, which may raise anything
        origin = origin or getattr(importlib.util.find_spec(module), "origin", None)
    return Path(origin) if origin else None
