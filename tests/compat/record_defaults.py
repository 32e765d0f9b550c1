"""Add the installed release's defaults to releases.json: `python tests/compat/record_defaults.py COMMIT`."""

import dataclasses
import json
import sys
from pathlib import Path

from magellax.engine.curricula import SAMPLERS
from magellax.engine.learners import LEARNERS
from magellax.experiments import make_config
from magellax.experiments.config.schema import CHOICES, PLAIN, RESUMABLE, RunConfig
from magellax.experiments.presets import PRESETS, PRETRAINED_LIMITS, WIDTH_EXPONENTS

RECORD = Path(__file__).parents[2] / "experiments" / "config" / "releases.json"


def settings_classes():
    """Every class of a group of settings, with the bases that a user's own class may inherit from."""
    groups = {type(group) for preset in PRESETS for group in make_config(preset).groups().values()}
    kinds = {base for kind in (*groups, *SAMPLERS.values(), *LEARNERS.values()) for base in kind.__mro__}
    ours = [kind for kind in kinds if kind.__module__.startswith("magellax.") and dataclasses.is_dataclass(kind)]
    return sorted(ours, key=lambda kind: kind.__name__)


def class_defaults():
    plain = RunConfig().settings()
    defaults = {"RunConfig": {name: plain[name] for name in (*PLAIN, *CHOICES)}}
    for kind in settings_classes():
        defaults[kind.__name__] = {field.name: field.default for field in dataclasses.fields(kind)}
    return defaults


if __name__ == "__main__":
    release = {"version": sys.argv[1], "classes": class_defaults(), "presets": PRESETS}
    release |= {"limits": PRETRAINED_LIMITS, "resumable": sorted(RESUMABLE), "width_exponents": WIDTH_EXPONENTS}
    earlier = json.loads(RECORD.read_bytes()) if RECORD.exists() else []
    if release["version"] in [one["version"] for one in earlier]:
        raise SystemExit(f"{RECORD.name} has the defaults of {release['version']} already")
    draft = RECORD.with_suffix(".draft")
    draft.write_text(json.dumps([*earlier, release], indent=1) + "\n")
    draft.replace(RECORD)
