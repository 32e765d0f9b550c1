"""The settings that a run takes from the one whose weights it starts with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from magellax.experiments.config.choices import may_be_same_model
from magellax.experiments.config.stored import read_config
from magellax.experiments.storage.folder import RunFolder

_FREE = ("backbone.dtype", "backbone.remat", "backbone.scoring")  # they leave the weights' meaning as it is


def model_settings(source: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The model and its settings. One that is `given` another value is refused, unless the weights would still fit."""
    config = read_config(RunFolder(source))
    theirs = {name: x for name, x in config.settings().items() if name.partition(".")[0] in ("model", "backbone")}
    if may_be_same_model(config.model, str(given.get("model", config.model))):
        theirs["model"] = given.get("model", config.model)
    for name in given.keys() & theirs.keys() - set(_FREE):
        if (tuple(given[name]) if isinstance(given[name], list) else given[name]) != theirs[name]:
            raise ValueError(
                f"--init-from keeps a run's model, and in {source} {name} is {theirs[name]}, not {given[name]}; "
                "leave that setting out"
            )
    return theirs
