"""The manual's links, commands and code, checked against the product."""

import ast
import functools
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from magellax.engine.curricula import CURRICULA
from magellax.engine.learners import LEARNERS
from magellax.experiments import make_config, make_sweep
from magellax.experiments.bench.runner import BENCHMARKS
from magellax.experiments.cli import entry, main, train_flags
from magellax.experiments.config.choices import environment
from magellax.experiments.config.schema import group_classes, read_choices, setting_types
from magellax.experiments.presets import PRESETS
from magellax.experiments.run.assembly import goal_stages
from magellax.experiments.scenarios import FROM_FILE
from magellax.experiments.storage.folder import RunFolder
from magellax.experiments.studies.catalogue import find_study
from magellax.experiments.sweep.planning import plan_sweep

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def anchors(text):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links():
    """Each relative link, as its page, its target and its anchor."""
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", text)):
            yield page, (page.parent / path).resolve() if path else page, anchor


def test_links_and_anchors_resolve():
    broken = [
        (page, target, anchor)
        for page, target, anchor in links()
        if not target.exists() or (anchor and anchor not in anchors(PAGES[target]))
    ]
    assert not broken


def test_every_page_of_the_manual_is_linked_to():
    linked = {target for page, target, _ in links() if target != page}
    assert set(ROOT.glob("docs/**/*.md")) <= linked


def blocks(kind):
    found = [(page, code) for page, text in PAGES.items() for own, code in CODE_BLOCK.findall(text) if own == kind]
    return [pytest.param(code, id=f"{page.stem}-{number}") for number, (page, code) in enumerate(found)]


def commands():
    """The words of each command that stands on a line of its own, outside the changelog."""
    text = "\n".join(text for page, text in PAGES.items() if page.stem != "CHANGELOG").replace("\\\n", "")
    lines = re.findall(r"^ *(?:\w+=\S+ |pip install uv && |uv run )*magellax ([a-z]+\b.*)", text, re.MULTILINE)
    found = {tuple(shlex.split(line, comments=True)) for line in lines if not re.match("is|needs", line)}
    return [pytest.param(list(words), id=" ".join(words)[:60]) for words in sorted(found)]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with the files and modules that the manual's commands name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(train_flags, "join_hosts", lambda *_: None)
    Path("my_tasks.py").write_text("from magellax.envs.reasoning import Reasoning as Spelling")
    Path("my_games.py").write_text(CODE_BLOCK.search(PAGES[ROOT / "docs/how-to/multi-turn.md"])[2])
    Path("runs/search").mkdir(parents=True)
    Path("runs/first").mkdir()
    RunFolder(Path("runs/first")).write_record({"settings": make_config("smoke").settings(), "preset": "smoke"})
    for name in ("my.toml", "runs/search/best.toml"):
        Path(name).write_text('preset = "smoke"')


@pytest.mark.parametrize("words", commands())
def test_a_command_is_accepted(words, workspace, monkeypatch):
    """It runs up to the point where it would load a model or read a user's file."""
    (name, *rest), called = words, []
    if name in ("train", "compile"):
        preset = rest.pop(0) if rest and rest[0] in PRESETS else None
        config = (train_flags.parse_train if name == "train" else train_flags.parse_compile)(preset, rest)[0]
        if config.env not in FROM_FILE:
            for goals in goal_stages(environment(config.env), config):
                config.curriculum.check(goals)
        return
    record = functools.wraps(entry.COMMANDS[name])(lambda *given, **named: called.append([*given, *named.values()]))
    monkeypatch.setitem(entry.COMMANDS, name, record)
    assert main(words) == 0 and called
    assert name != "study" or find_study(rest[0])
    assert name != "bench" or not rest or rest[0] in (*BENCHMARKS, "accelerator", "NAME")


@pytest.mark.parametrize("code", blocks("python"))
def test_python_code_parses_and_its_imports_run(code, workspace):
    for node in ast.parse(code).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "magellax" in ast.unparse(node):
            exec(ast.unparse(node), {})


@pytest.mark.parametrize("code", blocks("toml"))
def test_a_file_of_settings_is_accepted(code, workspace):
    content = tomllib.loads(code)
    if content.keys() & {"seeds", "base", "grid", "random", "list", "zip", "slurm", "halving"}:
        Path("jars.py").write_text("from counting import Counting")
        assert plan_sweep(make_sweep(content)).variants
    else:
        Path("my.toml").write_text(code)
        assert train_flags.parse_train(None, ["--config", "my.toml"])


def test_the_settings_that_the_text_names_exist():
    choices = [{"env": "zombies"}, {"model": "google/flan-t5-small"}, {"model": "decoder-tiny"}]
    choices += [{"curriculum": name} for name in CURRICULA] + [{"learner": name} for name in LEARNERS]
    known = set()
    for chosen in choices:
        known |= setting_types(group_classes(read_choices(chosen))).keys()
    text = "\n".join(text for page, text in PAGES.items() if page.stem != "CHANGELOG")
    grouped = re.findall(r"--((?!watch\.)[a-z]+\.[a-z][a-z-]*[a-z])(?![\w*-])", text)
    assert grouped and {flag.replace("-", "_") for flag in grouped} <= known
