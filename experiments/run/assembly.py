"""Building the engine and the goals from a config."""

import dataclasses
import math
import string
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from magellax.engine import Engine
from magellax.engine.batching import MODEL, make_mesh
from magellax.engine.collectors import Episodic, TownCollector, Writing, acting
from magellax.engine.conversation import CUE, THINK
from magellax.engine.curricula import SelfRegulated
from magellax.engine.evaluation import places
from magellax.engine.goal_change import shifted
from magellax.engine.hosted import needs_host
from magellax.engine.learners import GRPO, SimulatedLearner
from magellax.engine.learners.grpo import NO_EXAMPLES
from magellax.envs import Environment, GoalList, GoalSpace
from magellax.envs.core import splits_of
from magellax.envs.gym_games import GymGames
from magellax.envs.listed import ListedTexts
from magellax.envs.mixture import Mixture
from magellax.envs.problems import PROMPT, Problems
from magellax.envs.written import Demonstrates, asks_once
from magellax.experiments.config import RunConfig
from magellax.experiments.config.choices import environment, is_builtin, is_pretrained
from magellax.experiments.config.stored import read_config
from magellax.experiments.goals import TextSettings, examples
from magellax.experiments.goals.sources import GENERATED
from magellax.experiments.goals.tokens import check_positions, warn_of_unknown_tokens
from magellax.experiments.run.audit import Audit
from magellax.experiments.run.cautions import cautions
from magellax.experiments.run.compiler import DETERMINISTIC
from magellax.experiments.run.diagnostics import EpisodicHook
from magellax.experiments.run.games import OpeningsHook, game_environment
from magellax.experiments.run.goal_files import GoalCopyHook, file_environment, home_of
from magellax.experiments.run.hooks import RunHook
from magellax.experiments.run.town import TownHook
from magellax.experiments.run.written import WritingHook
from magellax.experiments.runtime import start_runtime
from magellax.experiments.scenarios import FROM_FILE, SIMULATED, is_game
from magellax.experiments.storage.folder import CONFIG, RunFolder, warn
from magellax.models import Backbone, BackboneLoader
from magellax.models.backbone import Weights
from magellax.models.builtin import DECODERS, SIZES, BuiltinSettings, DecoderSettings, load_builtin, load_decoder
from magellax.models.builtin.backbone import load_builtin_for_text
from magellax.models.device import Device
from magellax.models.pretrained import PretrainedSettings, describe_pretrained, load_pretrained

# Hooks of built-in classes, which cannot set `run_hook` as the engine must not import `experiments`.
_HOOKS: dict[type, type[RunHook]] = {
    Episodic: EpisodicHook,
    TownCollector: TownHook,
    SelfRegulated: Audit,
    Writing: WritingHook,
    ListedTexts: GoalCopyHook,
    GymGames: OpeningsHook,
}

_FILE_ENVS = "a file needs --env problems to train on it, or --env simulated"


class RunPlan(NamedTuple):
    """A run before its weights are read: a pretrained model's `engine.agent.frozen` holds only shapes."""

    engine: Engine
    goals: list[GoalSpace]  # at the start, then after each goal change


def plan_run(
    config: RunConfig,
    batch: int = 1,
    *,
    folder: Path | None = None,
    training: bool = True,
    target: Device | None = None,
) -> RunPlan:
    """Start JAX, run the cheap checks and build the engine. Call `load_weights` before using it.

    For a `batch` of runs, devices are split across runs first, as runs never communicate. A resumed simulation reads
    its goals from `folder`. With a `target`, the engine is tuned for that device instead of the local one.
    """
    devices = start_runtime(config.devices, builtin=is_builtin(config.model), kind=config.platform)
    shards = config.frozen_shards or 1
    if len(devices) % shards:
        raise ValueError(f"frozen_shards is {shards}, and must divide the {len(devices)} devices; change it or devices")
    env = _environment(config, folder, training=training)
    goals = goal_stages(env, config)
    check_curricula(config, goals[0])
    device = target or Device.of()
    if config.deterministic:  # cuDNN's gradient is nondeterministic
        device = dataclasses.replace(device, cudnn=False, compiler_options=tuple(DETERMINISTIC.items()))
    backbone, frozen = _describe(config, env, device, folder)
    engine = Engine.build(
        env,
        backbone,
        frozen,
        agent=config.agent,
        rollout=config.rollout,
        learner=config.learner,
        estimator=config.estimator,
        curriculum=config.curriculum,
        watchers=config.watch,
        collector=TownCollector(config.mind) if config.mind else None,
        devices=make_mesh(devices, runs=math.gcd(batch, len(devices) // shards), model=shards),
        goals=goals[0],
        runs=batch,
        tuned_for=device,
    )
    if batch > 1 and needs_host(engine):
        raise ValueError("a run whose rewards come from Python cannot share a program with others; use a batch of 1")
    if not (folder and RunFolder(folder).has(CONFIG)):  # a stored run keeps its text, whatever its length
        check_positions(engine, config.text)
        asked = config.evaluation.held_out and config.origin and "evaluation.held_out" in config.origin.given
        if asked and len(splits_of(env)) == 1:
            warn(f"evaluation.held_out has no effect, as {config.env} holds no goals out")
    if training:
        if getattr(config.learner, "supervised_steps", 0) and not (config.supervised or isinstance(env, Demonstrates)):
            raise ValueError(NO_EXAMPLES)
        warn_of_unknown_tokens(backbone.tokenizer, engine.agent.lexicon.tokens, warn)
        for stage in goals:
            engine.check(stage)
        for caution in cautions(engine):
            warn(caution)
    return RunPlan(engine, goals)


def worked_examples(config: RunConfig, folder: Path | None, *, training: bool = True) -> list[examples.Example]:
    """Those of the run's supervised start, if a file has them."""
    if config.supervised is None:
        return []
    model, home = config.model if is_pretrained(config.model) else None, home_of(examples.COPY, config, folder)
    return examples.run_examples(config.supervised, config.text, model, home, training=training)


def hook_classes(engine: Engine) -> list[type[RunHook]]:
    return hooks_of(engine.env, engine.collector, engine.learner, engine.curriculum)


def hooks_of(*parts: object) -> list[type[RunHook]]:
    ours = [hook for kind, hook in _HOOKS.items() if any(isinstance(part, kind) for part in parts)]
    return ours + [part.run_hook for part in parts if hasattr(part, "run_hook")]


def check_curricula(config: RunConfig, goals: GoalSpace) -> None:
    config.curriculum.check(goals)
    for name, watcher in config.watch.items():
        try:
            watcher.check(goals)
        except ValueError as error:
            raise ValueError(f"the watcher {name}: {error}".replace("curriculum.", f"watch.{name}.")) from None


def load_weights(engine: Engine, config: RunConfig) -> Engine:
    if not isinstance(config.backbone, PretrainedSettings):
        return engine
    # Load sharded weights on the CPU, as they may not fit on one accelerator.
    sharded, device = engine.agent.batching.size(MODEL) > 1, engine.agent.batching.device
    with jax.default_device(jax.local_devices(backend="cpu")[0] if sharded else None):
        frozen = load_pretrained(config.model, config.backbone, device)[1]
    return _with_frozen(engine, frozen)


def with_settings(engine: Engine, config: RunConfig) -> Engine:
    """Return the engine with this config's settings, keeping its environment, model and devices."""
    parts = {name: getattr(config, name) for name in ("rollout", "learner", "estimator", "curriculum")}
    return engine.replace(**parts, watchers=config.watch)


def goal_stages(env: Environment, config: RunConfig) -> list[GoalSpace]:
    """The goals at the start and after each change. All have one capacity, so that no change recompiles the step."""
    try:
        first = env.goal_space(config.goals)
    except ValueError as error:
        is_source = config.goals in GENERATED or {".", "/"} & set(config.goals or "")
        if config.env in FROM_FILE or isinstance(env, Mixture) or not is_source:
            raise
        raise ValueError(f"{config.env} has no goal set {config.goals}; {_FILE_ENVS}") from error
    can_grow = getattr(env, "mutate", None) and isinstance(first, GoalList)
    room = config.curriculum.goal_room() if can_grow else 0
    if not config.changes and not room:
        return [first]
    stages = [_listed(first, config.goals)]
    for _, kind, name in config.changes:
        rows = shifted(env, stages[-1], name) if kind == "shift" else _listed(env.goal_space(name), name)
        if kind == "extend":
            new = rows[places(GoalList.of(stages[-1]), rows) < 0]
            if not len(new):
                raise ValueError(f"the run has every goal of {name} by then; extend it with another set")
            rows = np.concatenate([stages[-1], new])
        stages.append(rows)
    return [GoalList.of(rows, max(map(len, stages)) + room) for rows in stages]


def _listed(goals: GoalSpace, name: str | None) -> np.ndarray:
    if not isinstance(goals, GoalList):
        raise ValueError(f"goal_changes needs listed goal sets, and {name} is not one; branch a new run onto it")
    return np.asarray(goals.rows)[: int(goals.size)]


def _environment(config: RunConfig, folder: Path | None, *, training: bool) -> Environment:
    if (config.env == SIMULATED) != isinstance(config.learner, SimulatedLearner):
        raise ValueError(f"the environment {SIMULATED} and the learner {SIMULATED} only work together; choose both")
    if config.env in FROM_FILE:
        return file_environment(config, folder, training=training)
    if config.text != TextSettings():
        raise ValueError(f"the text.* settings are for a file of goals, which {config.env} does not read; {_FILE_ENVS}")
    return game_environment(config, folder) if is_game(config.env) else environment(config.env)


def _describe(config: RunConfig, env: Environment, device: Device, folder: Path | None) -> tuple[Backbone, Weights]:
    if isinstance(config.backbone, BackboneLoader):
        return _load_own(config.model, config.backbone, env)
    if isinstance(config.backbone, DecoderSettings):
        # It must also have the words of the answers.
        cells = (
            str(cell)
            for row in (env.rows if isinstance(env, Problems) else ())
            for name, cell in row.items()
            if name != PROMPT
        )
        taught = (text for one in worked_examples(config, folder, training=False) for text in one[1:])
        texts = [*env.phrases, *cells, *_spoken(config, env), *taught]
        return load_decoder(config.model, config.backbone, texts, device)
    if isinstance(config.backbone, BuiltinSettings):
        words = _base_words(config, folder)
        if isinstance(env, ListedTexts | GymGames):
            return load_builtin_for_text(config.model, config.backbone, env.phrases, device, words)
        return load_builtin(config.model, config.backbone, env.phrases, env.longest_text, device, words)
    try:
        return describe_pretrained(config.model, config.backbone, device)
    except ValueError as error:
        if "/" in config.model:
            raise
        raise ValueError(f"{error}. The built-in models are {', '.join([*SIZES, *DECODERS])}") from error


def _base_words(config: RunConfig, folder: Path | None) -> int | None:
    """Adapters only fit the random base that they were trained on, so it passes on with them."""
    if home := home_of(CONFIG, config, folder):
        return RunFolder(home).read_record().get("base_words")
    if config.init_from is None:
        return None
    source = read_config(RunFolder(home := Path(config.init_from)))
    backbone: Any = _describe(source, _environment(source, home, training=False), Device(), home)[0]
    return backbone.base_words


def _spoken(config: RunConfig, env: Environment) -> list[str]:
    """The words that conversations add. A Python game's later text is unknown, so it gets every digit and symbol."""
    if asks_once(env) or not isinstance(config.learner, GRPO):
        return []
    return [
        *acting.WORDS,
        THINK,
        CUE,
        getattr(env, "instructions", ""),
        *(string.printable if isinstance(env, GymGames) else ()),
    ]


def _load_own(name: str, loader: BackboneLoader, env: Environment) -> tuple[Backbone, Weights]:
    loaded = loader.load(env.phrases)
    if not (isinstance(loaded, tuple) and len(loaded) == 2):
        raise ValueError(f"the load method of {name} must return a backbone and its frozen weights")
    if missing := [member for member in vars(Backbone) if member[0] != "_" and not hasattr(loaded[0], member)]:
        raise ValueError(f"the backbone of {name} lacks {', '.join(missing)}, of magellax.models.Backbone")
    return loaded


def _with_frozen(engine: Engine, frozen: Weights) -> Engine:
    return engine.replace(agent=engine.agent.replace(frozen=engine.agent.batching.place_frozen(frozen)))
