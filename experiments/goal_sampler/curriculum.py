"""Any of the engine's curricula as a chooser, with a language model as its competence estimator."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.agent import Agent
from magellax.engine.batching import Batching, make_mesh
from magellax.engine.checkpoint import state_digest
from magellax.engine.curricula import Spread
from magellax.envs import GoalList
from magellax.experiments.config import RunConfig, make_config
from magellax.experiments.goal_sampler import steps
from magellax.experiments.goal_sampler.archive import Saved
from magellax.experiments.goal_sampler.chooser import Chooser
from magellax.experiments.goal_sampler.informative import Informative
from magellax.experiments.goal_sampler.outcomes import grouped, partial_credit
from magellax.experiments.goal_sampler.tokens import Tokens, capacity_for
from magellax.experiments.goals.layouts import Goal
from magellax.experiments.goals.reading import within_length
from magellax.experiments.goals.rows import clean
from magellax.experiments.goals.tokens import warn_of_unknown_tokens
from magellax.experiments.runtime import enable_compilation_cache
from magellax.models import BackboneLoader
from magellax.models.builtin import BuiltinSettings, DecoderSettings, load_decoder
from magellax.models.builtin.backbone import load_builtin_for_text
from magellax.models.device import Device
from magellax.models.pretrained import load_pretrained

OUTCOMES_AN_UPDATE = 16

_GROUPS = ("curriculum.", "estimator.", "backbone.")
_SETTABLE = (*_GROUPS, "agent.competence_layers", "agent.micro_batch", "text.longest", "text.overlong")
# Prompts may be added at any time and be hundreds of tokens long, so the size cannot be chosen from the device.
_MICRO_BATCH = 32
_MAX_SCORED = 4096  # goals at a refresh of `magellan`, unless the settings say otherwise
_ASKED_AT_ONCE = 1024
_GRADED = "graded/"  # the prefix of the saved arrays of `_graded`
_STARTED_IN: list[int] = []  # the process in which a chooser first used JAX


def configure(sampler: str, model: str, seed: int, settings: Mapping[str, Any], goals: int) -> RunConfig:
    """A run's config, of which only the curriculum's and the estimator's parts are used."""
    for name in settings:
        if not name.replace("-", "_").startswith(_SETTABLE):
            known = ", ".join(f"{prefix}*" if prefix.endswith(".") else prefix for prefix in _SETTABLE)
            raise ValueError(f"the sampler {sampler} has no setting {name}; it has {known}")
    defaults: dict[str, Any] = {"agent.micro_batch": _MICRO_BATCH}
    if sampler == "magellan" and goals > _MAX_SCORED:
        defaults["curriculum.pool_size"] = _MAX_SCORED // 2  # a pool is scored twice
    config = make_config("balanced", {"curriculum": sampler, "model": model, "seed": seed, **defaults, **settings})
    if config.curriculum.plays_episodes:
        raise ValueError(f"{sampler} plays extra episodes, which only your trainer could run; choose another sampler")
    if config.curriculum.regulates:
        raise ValueError(f"{sampler} steers a learner, and yours is out of its reach; choose another sampler")
    if config.estimator.adapters in ("shared", "policy"):
        raise ValueError("a GoalSampler has no policy to share with; set estimator.adapters to separate or frozen")
    if config.text.overlong == "drop":
        raise ValueError("a GoalSampler keeps every goal; set text.overlong to cut, or leave the long goals out")
    return config


class CurriculumChooser(Chooser):
    """Its state is that of `steps`, on a device. Once a reward is graded, an `Informative` learns their spread."""

    reads_singly = True

    def __init__(
        self,
        texts: Sequence[str],
        groups: Sequence[str | None],
        config: RunConfig,
        device: str,
        warn: Callable[[str], None],
        saved: Saved | None,
    ) -> None:
        self._config, self._kind, self._warn, self._groups = config, device, warn, list(groups)
        self.uses_groups = config.curriculum.expert_knowledge
        self.texts = list(map(self._visible, texts)) if saved else self._read(texts, "goal")
        self._fitted = saved.record["fitted"] if saved else len(texts)  # the first goals, which gave the vocabulary
        self._pending = list(saved.record["pending"]) if saved else []  # goals and outcomes, too few for an update
        self._graded: Informative | None = None
        with self._on_device() as found:
            self._agent = _load_agent(config, self.texts[: self._fitted], found)
            self._tokens = Tokens.of(self._agent.backbone.tokenizer, self.texts)
            self._parts = self._parts_for(groups, self._tokens)
            if saved:
                self._restore(saved)
            else:
                warn_of_unknown_tokens(self._agent.backbone.tokenizer, self._tokens.flat, warn)
                self._state = steps.start(self._parts, np.uint32(config.seed))

    def chances(self) -> np.ndarray:
        with self._on_device():
            index, probability, _, uniform = jax.device_get(steps.distribution(self._parts, self._state))
        count, curriculum = len(self._groups), self._config.curriculum
        if self._graded and isinstance(curriculum, Spread) and probability.any():
            weights = probability * self._graded.dispersion(index) ** curriculum.power
            probability = probability.sum() * weights / weights.sum()
        chances = np.bincount(index, probability, count)[:count] + float(uniform) / count
        return chances / chances.sum()

    def learn(self, numbers: Sequence[int], groups: Sequence[Sequence[float]]) -> None:
        pending = self._pending + [(goal, one) for goal, group in zip(numbers, groups, strict=True) for one in group]
        state, used = self._state, len(pending) - len(pending) % OUTCOMES_AN_UPDATE
        with self._on_device():
            for batch in np.reshape(pending[:used], (-1, OUTCOMES_AN_UPDATE, 2)):
                index, outcome = batch[:, 0].astype(np.int32), batch[:, 1].astype(np.float32)
                state, loss = steps.learn(self._parts, state, index, outcome)
                if not np.isfinite(loss):
                    raise FloatingPointError("the estimator's loss is not finite; try a lower estimator.learning_rate")
        self._state, self._pending = state, pending[used:]
        if not self._graded and any(map(partial_credit, groups)):
            self._graded = Informative(self.texts, self._groups, self._config.seed, {}, None)
        if self._graded:
            self._graded.learn(*grouped(numbers, groups))

    def competence(self, texts: Sequence[str], numbers: np.ndarray) -> np.ndarray:
        if (numbers >= 0).all():  # their tokens are on the device, and one shape serves every call
            rows = np.resize(numbers, -(-len(numbers) // OUTCOMES_AN_UPDATE) * OUTCOMES_AN_UPDATE).astype(np.int32)
            with self._on_device():
                batches = rows.reshape(-1, OUTCOMES_AN_UPDATE)
                found = [steps.estimate(self._parts.agent, self._state.estimator, batch) for batch in batches]
            return np.array(found).ravel()[: len(numbers)]
        read, agent, estimates = self._read(texts, "texts, item"), self._parts.agent, []
        with self._on_device():
            for first in range(0, len(read), _ASKED_AT_ONCE):
                asked = read[first : first + _ASKED_AT_ONCE]
                room = capacity_for(len(asked))
                lexicon = Tokens.of(agent.backbone.tokenizer, asked).lexicon(agent.backbone.tokenizer, room)
                every = steps.estimate(agent.replace(lexicon=lexicon), self._state.estimator, np.arange(room))
                estimates += np.asarray(every)[: len(asked)].tolist()
        return np.array(estimates)

    def signal(self, texts: Sequence[str], numbers: np.ndarray, completions: int) -> np.ndarray:
        return (self._graded.signal if self._graded else super().signal)(texts, numbers, completions)

    def add(self, texts: Sequence[str], groups: Sequence[str | None]) -> None:
        read = self._read(texts, "added goal")
        added = Tokens.of(self._agent.backbone.tokenizer, read)
        warn_of_unknown_tokens(self._agent.backbone.tokenizer, added.flat, self._warn)
        tokens, groups = self._tokens.then(added), [*self._groups, *groups]
        with self._on_device():
            parts = self._parts_for(groups, tokens)
            self._state = steps.follow_goals(parts, self._state, np.int32(len(self._groups)))
        self._groups, self._tokens, self._parts = groups, tokens, parts
        self.texts += read
        if self._graded:
            self._graded.add(read, groups[-len(read) :])

    def saved(self) -> Saved:
        # Every default is written out, so that a saved sampler outlasts a change of defaults.
        settings = {name: value for name, value in self._config.settings().items() if name.startswith(_SETTABLE)}
        record = {"model": self._config.model, "settings": settings, "fitted": self._fitted, "pending": self._pending}
        graded = {_GRADED + name: x for name, x in self._graded.arrays.items()} if self._graded else {}
        with self._on_device():
            return Saved(record | {"fingerprint": self._fingerprint()}, jax.device_get(_named(self._state)) | graded)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[jax.Device]:
        if not _STARTED_IN:
            _STARTED_IN.append(os.getpid())
            if self._kind == "cpu" and "torch" in sys.modules and not jax.config.jax_platforms:  # type: ignore[attr-defined]
                jax.config.update("jax_platforms", "cpu")  # even an unused GPU would lose memory to JAX's context
        if _STARTED_IN[0] != os.getpid():
            raise RuntimeError(
                "this sampler runs on JAX, which hangs in a forked process; call it from the "
                "main process (num_workers=0), start workers with spawn, or use the default sampler"
            )
        try:
            device = jax.local_devices(backend=self._kind)[0]
        except RuntimeError as error:
            raise ValueError(f"JAX finds no {self._kind} ({error}); leave device out") from error
        with jax.default_device(device):
            yield device

    def _restore(self, saved: Saved) -> None:
        if self._fingerprint() != saved.record["fingerprint"]:
            raise ValueError("it was made with other weights or tokens; use the model and version that wrote it")
        template = jax.eval_shape(steps.start, self._parts, np.uint32(0))
        wanted, arrays = _named(template), {name: x for name, x in saved.arrays.items() if not name.startswith(_GRADED)}
        if _shapes(wanted) != _shapes(arrays):
            raise ValueError("it does not fit its own settings here; use the version of magellax that wrote it")
        self._state = jax.tree.unflatten(jax.tree.structure(template), [jnp.asarray(arrays[name]) for name in wanted])
        if graded := {name.removeprefix(_GRADED): x for name, x in saved.arrays.items() if name not in arrays}:
            self._graded = Informative(self.texts, self._groups, self._config.seed, {}, Saved({}, graded))

    def _read(self, texts: Sequence[str], source: str) -> list[str]:
        entries = [Goal(source, *item) for item in enumerate(texts)]
        read = [self._visible(entry.text) for entry in within_length(entries, self._config.text, self._warn)]
        if "" in read:
            raise ValueError(f"{entries[read.index('')].place} has no visible text; fill it in, or remove it")
        return read

    def _visible(self, text: str) -> str:
        return clean(text)[: self._config.text.longest].encode(errors="replace").decode()

    def _parts_for(self, groups: Sequence[str | None], tokens: Tokens) -> steps.Parts:
        config, capacity = self._config, capacity_for(len(groups))
        goals = GoalList.of(np.arange(len(groups))[:, None], capacity)
        config.curriculum.check(goals)
        names: dict[Any, int] = {}
        labels = np.zeros(capacity, np.int32)
        labels[: len(groups)] = [names.setdefault(group, len(names)) for group in groups]
        agent = self._agent.replace(lexicon=tokens.lexicon(self._agent.backbone.tokenizer, capacity))
        known = tuple(names) if self.uses_groups else ()
        return steps.Parts(agent, config.estimator, config.curriculum, goals, jnp.asarray(labels), known)

    def _fingerprint(self) -> str:
        # Rounded as a run's is, so that a sampler may move between a CPU and an accelerator.
        def rounded(leaf: jax.Array) -> np.ndarray:
            return np.asarray(leaf).astype(jnp.bfloat16 if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.dtype)

        return state_digest((jax.tree.map(rounded, self._agent.frozen), self._tokens))


def _load_agent(config: RunConfig, texts: Sequence[str], device: jax.Device) -> Agent:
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


def _named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _shapes(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: (leaf.shape, leaf.dtype) for name, leaf in named.items()}
