"""Finds a model's files in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def fetch(model: str, name: str) -> Path:
    """Returns the local path of one of a model's files, downloaded if need be."""
    path = _find(model, name)
    if path is None:
        raise ValueError(f"{model} has no {name}; use a complete model, as transformers' save_pretrained writes it")
    return path


def hub_revision(model: str) -> str | None:
    """Returns the commit that a Hugging Face id resolves to, which `id@commit` pins. None for a folder."""
    return None if Path(model).is_dir() else fetch(model, "config.json").parent.name


def read_json(model: str, name: str) -> dict[str, Any]:
    path = fetch(model, name)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as JSON ({error}); restore it or download it again") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object; restore it or download it again")
    return content


def weight_files(model: str) -> list[Path]:
    """Returns the one safetensors file, or all the shards."""
    repository, _, revision = model.partition("@")
    # Offline, an absent file looks like one not yet downloaded, so a cached index must be tried before giving up.
    index_is_cached = not Path(model).is_dir() and isinstance(
        huggingface_hub.try_to_load_from_cache(repository, _INDEX, revision=revision or None), str
    )
    if not index_is_cached and (whole := _find(model, _WEIGHTS)):
        return [whole]
    if _find(model, _INDEX) is None:
        raise ValueError(
            f"{model} has neither {_WEIGHTS} nor {_INDEX}; convert its weights with transformers' save_pretrained"
        )
    shards = read_json(model, _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{_INDEX} of {model} has no weight_map; restore it or download it again")
    return [fetch(model, name) for name in sorted({str(name) for name in shards.values()})]


def _find(model: str, name: str) -> Path | None:
    if Path(model).is_dir():
        path = Path(model, name)
        return path if path.is_file() else None
    repository, _, revision = model.partition("@")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
    except errors.HFValidationError as error:
        raise ValueError(
            f"{model!r} is neither a folder nor a Hugging Face id; with --model, give a model's folder or an id "
            "such as google/flan-t5-small"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise ValueError(
            f"{model} is not a folder, its {name} is not in the Hugging Face cache, and the hub is unreachable or "
            "refused it; check the name and the network, unset HF_HUB_OFFLINE, or give a folder that holds the model"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.RepositoryNotFoundError as error:
        raise ValueError(
            f"{model} is not a folder, and the Hugging Face hub has no such model open to you; check the name, or "
            "run `hf auth login` if it is gated or private"
        ) from error
    except OSError as error:
        raise ValueError(
            f"{name} of {model} could not be downloaded ({error}); try again, or give a folder that holds the model"
        ) from error
