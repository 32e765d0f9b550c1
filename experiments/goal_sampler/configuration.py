"""From a sampler's arguments to a curriculum's checked settings and its model."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from magellax.engine.agent import Agent
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.curricula import CURRICULA, EvalALP
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.config.stored import stored_config
from magellax.experiments.runtime import enable_compilation_cache
from magellax.experiments.storage import migration
from magellax.experiments.suggestions import suggest
from magellax.models import BackboneLoader
from magellax.models.builtin import BuiltinSettings, DecoderSettings, load_decoder
from magellax.models.builtin.backbone import load_builtin_for_text
from magellax.models.device import Device
from magellax.models.pretrained import load_pretrained

OUTCOMES_AN_UPDATE = 16

_SETTABLE = (
    "curriculum.",
    "estimator.",
    "backbone.",
    "agent.competence_layers",
    "agent.micro_batch",
    "text.longest",
    "text.overlong",
)
# Prompts may be added at any time and be hundreds of tokens long, so the size cannot be chosen from the device.
_MICRO_BATCH = 32
_MAX_SCORED = 4096  # goals at a refresh of `magellan`, unless the settings say otherwise


def configure(sampler: str, model: str, seed: int, settings: Mapping[str, Any], goals: int) -> RunConfig:
    """A run's config, of which only the sampler's and the estimator's parts are used."""
    for name in settings:
        if not name.replace("-", "_").startswith(_SETTABLE):
            known = ", ".join(f"{prefix}*" if prefix.endswith(".") else prefix for prefix in _SETTABLE)
            raise ValueError(f"a GoalSampler has no setting {name}; it has {known}")
    defaults: dict[str, Any] = {"agent.micro_batch": _MICRO_BATCH}
    if sampler == "magellan" and goals > _MAX_SCORED:
        defaults["curriculum.pool_size"] = _MAX_SCORED // 2  # a pool is scored twice
    config = make_config("default", {"curriculum": sampler, "model": model, "seed": seed, **defaults, **settings})
    if isinstance(config.curriculum, EvalALP):
        raise ValueError(f"{sampler} plays extra episodes, which only your trainer could run; choose another sampler")
    if config.curriculum.regulates:
        raise ValueError(f"{sampler} steers a learner, and yours is out of its reach; choose another sampler")
    if config.estimator.adapters in ("shared", "policy"):
        raise ValueError("a GoalSampler has no policy to share with; set estimator.adapters to separate or frozen")
    if config.text.overlong == "drop":
        raise ValueError("a GoalSampler keeps every goal; set text.overlong to cut, or leave the long goals out")
    return config


def stored_settings(config: RunConfig) -> dict[str, Any]:
    """With every default written out, so that a saved sampler outlasts a change of defaults."""
    return {name: value for name, value in config.settings().items() if name.startswith(_SETTABLE)}


def as_stored(sampler: str, model: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A saved sampler's settings, with the old behaviour for any that were added since."""
    return stored_settings(stored_config({"curriculum": sampler, "model": model, **migration.settings(settings)}))


def check_name(sampler: str, others: Iterable[str]) -> None:
    if sampler not in CURRICULA and ":" not in sampler:
        raise ValueError(f"unknown sampler {sampler!r}; {suggest(sampler, [*others, *CURRICULA])}")


def load_agent(config: RunConfig, texts: Iterable[str], device: jax.Device) -> Agent:
    """The model, with no lexicon yet. A built-in one takes its vocabulary from `texts`."""
    enable_compilation_cache()
    backbone: Any
    if isinstance(config.backbone, BuiltinSettings):
        backbone, frozen = load_builtin_for_text(config.model, config.backbone, texts, Device.of(device))
    elif isinstance(config.backbone, DecoderSettings):
        backbone, frozen = load_decoder(config.model, config.backbone, texts, Device.of(device))
    elif isinstance(config.backbone, BackboneLoader):
        backbone, frozen = config.backbone.load(tuple(texts))
    else:
        backbone, frozen = load_pretrained(config.model, config.backbone, Device.of(device))
    batching = Batching(config.agent.micro_batch or _MICRO_BATCH, make_mesh([device]))
    return Agent(frozen, None, config.agent, backbone, batching)  # type: ignore[arg-type]
