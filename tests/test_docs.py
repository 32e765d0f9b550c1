"""The manual's links, code and flags, checked against the repository."""

import ast
import re
from pathlib import Path

from magellax.engine.curricula import CURRICULA
from magellax.engine.learners import LEARNERS
from magellax.experiments.config.schema import group_classes, read_choices, setting_types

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


def test_python_blocks_parse():
    blocks = [
        (page, code) for page, text in PAGES.items() for kind, code in CODE_BLOCK.findall(text) if kind == "python"
    ]
    assert blocks
    for page, code in blocks:
        ast.parse(code, page)


def test_the_flags_of_train_exist():
    choices = [{"env": "zombies"}, {"model": "google/flan-t5-small"}]
    choices += [{"curriculum": name} for name in CURRICULA] + [{"learner": name} for name in LEARNERS]
    known = {"out", "hosts", "host_id", "coordinator", "branch_from", "help"}  # flags that are not settings
    known |= {"config", "dry_run", "profile", "backbone.width"}  # the last is the example model's
    for chosen in choices:
        known |= setting_types(group_classes(read_choices(chosen))).keys()

    text = "\n".join(PAGES.values()).replace("\\\n", "")
    in_commands = re.findall(r"--([\w.-]+)", " ".join(re.findall(r"magellax train[^`\n]*", text)))
    grouped = re.findall(r"--((?!watch\.)[a-z]+\.[a-z][a-z-]*[a-z])(?![\w*-])", text)
    assert in_commands and grouped
    assert {flag.replace("-", "_") for flag in in_commands + grouped} <= known
