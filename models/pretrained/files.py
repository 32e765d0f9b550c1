"""Finds a model's files in a folder or on the Hugging Face hub."""

import contextlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
_MARKERS = ("config.json", ADAPTER_CONFIG, "tokenizer.json")  # a model, an adapter or word vectors have one of these
_SECONDS_TO_LIST = 30


def fetch(model: str, name: str) -> Path:
    """Returns the local path of one of a model's files, downloaded if need be."""
    path = _find(model, name)
    if path is None:
        raise ValueError(f"{model} has no {name}; use a complete model, as transformers' save_pretrained writes it")
    return path


def has(model: str, name: str) -> bool:
    """Says whether a model has a file that it may lack. It raises if neither the hub nor its cache can tell."""
    return Path(model, name).is_file() if Path(model).is_dir() else _hub_has(model, name)


@cache  # each question is a request to the hub
def _hub_has(model: str, name: str) -> bool:
    return _find(model, name) is not None


def base_of(model: str) -> str:
    """Returns the model that has the config and the weights: this one or, for a PEFT adapter alone, its base."""
    complete = has(model, "config.json")
    if not has(model, ADAPTER_CONFIG) or (complete and (has(model, _WEIGHTS) or has(model, _INDEX))):
        return model  # if it is neither, reading it says what is missing
    config = read_json(model, ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not base or not isinstance(base, str):
        raise ValueError(f"{model} holds only an adapter; name its base as base_model_name_or_path in {ADAPTER_CONFIG}")
    base = f"{base}@{revision}" if revision and not Path(base).is_dir() else base
    try:
        fetch(base, "config.json")
    except ValueError as error:
        raise ValueError(f"the adapter {model} needs its base, which {ADAPTER_CONFIG} names: {error}") from error
    return base


def home_of(model: str, name: str) -> str:
    """Returns the model to read a file from. An adapter may bring its own tokenizer or template."""
    return model if has(model, name) else base_of(model)


def optional_json(model: str, name: str) -> dict[str, Any]:
    home = home_of(model, name)
    return read_json(home, name) if has(home, name) else {}


def hub_revision(model: str) -> str | None:
    """Returns the commit that a Hugging Face id resolves to, which `id@commit` pins. None for a folder."""
    if Path(model).is_dir():
        return None
    return fetch(model, next((name for name in _MARKERS if has(model, name)), _MARKERS[0])).parent.name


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
    # A cached index is enough, as the cache may not know offline that there is no single file.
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
        if _known_absent(repository, revision or None, name):
            return None
        config = huggingface_hub.try_to_load_from_cache(repository, "config.json", revision=revision or None)
        folder = f", such as {Path(config).parent} if that is all of it" if isinstance(config, str) else ""
        raise ValueError(
            f"{model} is not a folder, the Hugging Face cache has no record of its {name}, and the hub is unreachable "
            "or refused it; check the name and the network, unset HF_HUB_OFFLINE for one run, or give a folder that "
            f"holds the model{folder}"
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


def _known_absent(repository: str, revision: str | None, name: str) -> bool:
    """Says whether the hub's list of a model's files lacks this one, now or as the cache recorded it."""
    if huggingface_hub.try_to_load_from_cache(repository, name, revision=revision) is huggingface_hub._CACHED_NO_EXIST:
        return True
    if hasattr(huggingface_hub, "get_cached_repo_tree"):  # in the versions whose `hf download` keeps the list
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return all(
                file.path != name for file in huggingface_hub.get_cached_repo_tree(repository, revision=revision)
            )
    # A mirror may answer with a bare 404, as a broken proxy would, and huggingface_hub records nothing of that.
    try:
        listed = huggingface_hub.model_info(repository, revision=revision, timeout=_SECONDS_TO_LIST)
    except (OSError, errors.HTTPError):
        return False
    if not listed.sha or not listed.siblings or any(file.rfilename == name for file in listed.siblings):
        return False
    cached = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
    with contextlib.suppress(OSError):  # a shared cache may be read-only
        (records := cached / ".no_exist" / Path(listed.sha).name).mkdir(parents=True, exist_ok=True)
        (records / name).touch()
    return True
