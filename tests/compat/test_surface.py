"""Every name, argument, setting, preset and flag of every release is still there. More may be added."""

import ast
import json
import re
from pathlib import Path

import pytest

from magellax.engine.aliases import RENAMED
from magellax.experiments import RunConfig
from magellax.experiments.cli.entry import COMMANDS
from magellax.experiments.cli.train_flags import parse_train
from magellax.experiments.config.releases import EARLIER
from magellax.experiments.config.resolve import resolve
from tests.compat import record_surface
from tests.experiments.tiny import flags


@pytest.fixture(scope="module", params=EARLIER[:1], ids=lambda release: release.version)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def surface(release):
    return json.loads((Path(__file__).parent / release.version / "surface.json").read_bytes())


def parsed(parameters):
    """The names by position, those by keyword, those that are required, and whether *args and **kwargs are taken."""
    found = ast.parse(f"lambda {parameters.replace('=', '=0')}: 0", mode="eval").body.args
    ordered = [one.arg for one in (*found.posonlyargs, *found.args)]
    required = {*ordered[: len(ordered) - len(found.defaults)]}
    required |= {one.arg for one, default in zip(found.kwonlyargs, found.kw_defaults, strict=True) if default is None}
    return ordered, {one.arg for one in (*found.args, *found.kwonlyargs)}, required, (found.vararg, found.kwarg)


def takes_every_call(old, new):
    if old is None or new is None:
        return old is None
    (ordered, named, required, rest), (now_ordered, now_named, now_required, now_rest) = parsed(old), parsed(new)
    kept_rest = all(now or not before for before, now in zip(rest, now_rest, strict=True))
    return now_ordered[: len(ordered)] == ordered and named <= now_named and now_required <= required and kept_rest


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("a, b=, c=, *, d=, e=, **more", True),
        ("a=, b=, d=, **more", True),
        ("a, c=, b=, *, d=, **more", False),
        ("a, b, *, d=, **more", False),
        ("a, b=, *, d=, e, **more", False),
        ("a, b=, *, e=, **more", False),
        ("a, *, b=, d=, **more", False),
        ("a, /, b=, *, d=, **more", False),
        ("a, b=, *, d=", False),
        (None, False),
    ],
)
def test_only_additions_count_as_compatible(new, allowed):
    assert takes_every_call("a, b=, *, d=, **more", new) == allowed


def renamed(name, parameters):
    """Released parameters under their present names. test_aliases.py checks that the old ones are still taken."""
    names = {old: new for owner in name.split(".")[2:] for old, new in RENAMED.get(owner, {}).items()}
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), parameters)


def test_every_name_takes_its_arguments(surface):
    present, released = record_surface.names(), dict(surface["names"])
    assert [name for name in released if name not in present] == []
    changed = {name: (old, present[name]) for name, old in released.items() if not takes_every_call(old, present[name])}
    assert {name: pair for name, pair in changed.items() if not takes_every_call(renamed(name, pair[0]), pair[1])} == {}


def test_every_command_has_its_flags(surface):
    for name, released, parameters in surface["commands"]:
        present = record_surface.flags(name)
        if name == "train":  # naming a flag of the first default curriculum brings all of them
            present += record_surface.flags(name, "--curriculum.alp-floor=0.1")
        assert set(released) - set(present) == set(), name
        assert takes_every_call(parameters, record_surface.parameters(COMMANDS[name])), name


def test_every_preset_is_read_as_its_release_read_it(release, surface):
    for config in surface["configs"]:
        found = json.loads(resolve(config["preset"], None, config["overrides"], release).to_json())
        assert {name: found.get(name, "gone") for name in config["settings"]} == config["settings"]


def test_every_setting_has_its_flag_and_its_choices(surface, tmp_path):
    seen = set()
    for config in surface["configs"]:
        settings = RunConfig.from_settings(config["settings"]).settings()
        present = record_surface.choices(settings)
        assert [name for name, values in config["choices"].items() if not {*values} <= {*present[name]}] == []
        if not seen >= config["settings"].keys():
            seen |= config["settings"].keys()
            given = {name: settings[name] for name in config["settings"] if name != "branch_from"}  # not with a preset
            found, *_ = parse_train(config["preset"], [*flags(given), "--out", str(tmp_path)])
            assert {name: found.settings()[name] for name in given} == given


def test_every_study_has_its_arms(release, surface):
    """A stored study refuses to go on under other arms, so those that it has must keep their settings."""
    for name, quick, released in surface["studies"]:
        present = record_surface.arms(name, quick=quick, release=release.number)
        assert [arm for arm in released if arm not in present] == [], name
