import ast
import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.experiments.tiny import TINY, flags

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "envs": set(),
    "models": set(),
    "engine": {"envs", "models"},
    "experiments": {"envs", "models", "engine"},
}
# The parts of experiments/, lowest first. Its __init__.py exports from all of them, so none may import from that.
LAYERS = [
    *(
        "formatting",
        "chat",
        "parsing",
        "suggestions",
        "scenarios",
        "presets",
        "runtime",
        "storage",
        "statistics",
        "aggregates",
        "goals",
    ),
    *("config", "pages", "run", "scoring", "goal_sampler", "trl", "sweep", "compile", "studies", "report"),
    *("bench", "cli"),
    *("__main__", "__init__"),
]


@functools.cache
def imported_modules(path):
    """Every import as a list of names, also those inside functions and under TYPE_CHECKING."""
    package, found = ["magellax", *path.relative_to(ROOT).parts[:-1]], []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            found += [[*base, *(node.module.split(".") if node.module else []), alias.name] for alias in node.names]
    return found


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    modules = [(path, module) for path in (ROOT / package).rglob("*.py") for module in imported_modules(path)]
    assert modules
    for path, (top, *rest) in modules:
        assert top not in {*MAY_IMPORT, "tests", "torch"}, f"{path} imports {top}"
        if top == "magellax" and rest:
            assert rest[0] in {package, *MAY_IMPORT[package]}, f"{path} imports magellax.{rest[0]}"


def test_a_part_of_experiments_imports_only_those_below_it():
    paths = {path: path.relative_to(ROOT).parts[1].removesuffix(".py") for path in ROOT.glob("experiments/**/*.py")}
    assert set(paths.values()) == set(LAYERS), "give every module and subpackage of experiments/ a place in LAYERS"
    upward = [
        f"{path.relative_to(ROOT)} imports {'.'.join(module)}"
        for path, layer in paths.items()
        for module in imported_modules(path)
        if module[:2] == ["magellax", "experiments"]
        and [*module, "__init__"][2] not in LAYERS[: LAYERS.index(layer) + 1]
    ]
    assert not upward


def test_the_report_modules_import_without_jax_or_scipys_statistics():
    script = (
        "import sys, magellax.experiments.report; assert 'jax' not in sys.modules;"
        "assert not {'scipy.stats', 'matplotlib'} & sys.modules.keys()"
    )
    call(sys.executable, "-c", script)


def call(*arguments, **options):
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_install_trains_beside_a_users_own_models_and_envs(tmp_path, route):
    uv = os.environ.get("UV") or shutil.which("uv")
    assert uv, "this test builds with uv; run `pip install uv`"
    source, venv, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    # Only what git would carry, so that a file which is ignored by mistake is missed here too.
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    if route == "wheel":
        call(uv, "build", "--out-dir", tmp_path / "dist", source)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
            call("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(uv, "pip", "install", "--no-deps", "--python", venv / "bin" / "python", requirement)
    # The dependencies are borrowed. A path file does not run that folder's own, so the editable install stays out.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    work.mkdir()
    for name in MAY_IMPORT:
        (work / f"{name}.py").write_text("raise SystemExit('the user\\'s own module was imported')")
    environment = os.environ | {"PYTHONPATH": str(work)}
    call(venv / "bin" / "magellax", "train", *flags(TINY), cwd=work, env=environment)
    (folder,) = (work / "runs").iterdir()
    assert json.loads((folder / "summary.json").read_text())["episodes"] >= TINY["episodes"]
    assert "--series-0:" in (folder / "report.html").read_text()
    script = "import magellax.envs as envs; print(envs.__file__)"
    where = call(venv / "bin" / "python", "-c", script, cwd=work, env=environment)
    assert Path(where.strip()).is_relative_to(packages)
