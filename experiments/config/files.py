"""Settings in files: TOML, and a run's config.json."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from magellax.experiments.config.stored import stored_config
from magellax.experiments.parsing import local_path
from magellax.experiments.storage import migration
from magellax.experiments.storage.folder import CONFIG, Folder


def read_settings_file(path: Path) -> dict[str, Any]:
    """The settings of a TOML file, which may name a `preset`, or all those of a run, by its config.json or folder."""
    path = path / CONFIG if local_path(path).is_dir() else path
    if path.suffix.lower() != ".json":
        content = read_toml(path)
        for table in content.keys() & {"base", "grid", "zip", "list", "random", "seeds"}:
            raise ValueError(f"{path} has {table}, as a sweep does; give it to `magellax sweep`")
        flat = {name: None if value == "None" else value for name, value in flat_settings(str(path), content).items()}
        return stored_config(migration.settings(flat)).settings() if migration.is_outdated(flat) else flat
    record = Folder(path.parent).read_json(path.name)
    if not (isinstance(record, dict) and isinstance(record.get("settings"), dict)):
        raise ValueError(f"{path} {'has no settings' if path.exists() else 'does not exist'}; give a run's {CONFIG}")
    return stored_config(migration.settings(record["settings"])).settings()


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(local_path(path).read_bytes().decode("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}); give a TOML file") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as that") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        clash = "overwrite" in str(error) or "mutate" in str(error)
        hint = '; give each key once, and beside curriculum or learner, quote such names as "learner.gamma"' * clash
        raise ValueError(f"{path} is not valid TOML: {error}{hint}") from error


def flat_settings(where: str, table: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten a TOML table into dotted setting names, spelled as in config.json."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{where} must be a table of settings, but got {table!r}")
    flat: dict[str, Any] = {}
    for key, value in table.items():
        group, dot, last = (prefix + key).rpartition(".")
        if isinstance(value, Mapping) and value:
            found = flat_settings(where, value, f"{prefix}{key}.")
        else:
            found = {group + dot + last.replace("-", "_"): value}
        if repeated := found.keys() & flat.keys():
            raise ValueError(f"{where} gives {repeated.pop()} twice; give it once")
        flat |= found
    return flat
