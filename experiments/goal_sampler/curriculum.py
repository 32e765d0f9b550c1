"""Any of the engine's curricula as a chooser, with a language model as its competence estimator."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.checkpoint import state_digest
from magellax.engine.curricula import Spread
from magellax.envs import GoalList
from magellax.experiments.goal_sampler import steps
from magellax.experiments.goal_sampler.chooser import Chooser, Saved
from magellax.experiments.goal_sampler.configuration import OUTCOMES_AN_UPDATE, configure, load_agent, stored_settings
from magellax.experiments.goal_sampler.informative import Informative, InformativeSettings
from magellax.experiments.goal_sampler.outcomes import grouped, partial_credit
from magellax.experiments.goal_sampler.tokens import Tokens, capacity_for
from magellax.experiments.goals.entries import Entry, clean
from magellax.experiments.goals.reading import warn_of_unknown_tokens, within_length

_ASKED_AT_ONCE = 1024
_GRADED = "graded/"  # the prefix of the saved arrays of `_graded`
_STARTED_IN: list[int] = []  # the process in which a chooser first used JAX


class CurriculumChooser(Chooser):
    reads_singly = True

    _graded: Informative | None = None  # the spread of rewards, once any is graded. The estimator has only their mean
    _texts: list[str]
    _groups: list[str | None]
    _tokens: Tokens
    _parts: steps.Parts

    def __init__(
        self,
        sampler: str,
        model: str,
        seed: int,
        settings: Mapping[str, Any],
        device: str,
        warn: Callable[[str], None],
        goals: int,
    ) -> None:
        """Checks the settings. Call `start` or `restore` next."""
        self._config, self._warn = configure(sampler, model, seed, settings, goals), warn
        self.uses_groups = self._config.curriculum.expert_knowledge
        self._kind, self._pending = device, list[tuple[int, float]]()  # goals and outcomes, too few for an update

    def start(self, texts: Sequence[str], groups: Sequence[str | None]) -> None:
        read = self._read(texts, "goal")
        with self._on_device():
            self._build(read, groups, fitted=len(texts))
            warn_of_unknown_tokens(self._agent.backbone.tokenizer, self._tokens.flat, self._warn)
            self._state = steps.start(self._parts, np.uint32(self._config.seed))

    def restore(self, texts: Sequence[str], groups: Sequence[str | None], saved: Saved) -> None:
        with self._on_device():
            self._build(list(map(self._visible, texts)), groups, saved.record["fitted"])
            if self._fingerprint() != saved.record["fingerprint"]:
                raise ValueError("it was made with other weights or tokens; use the model and version that wrote it")
            template = jax.eval_shape(steps.start, self._parts, np.uint32(0))
            wanted, arrays = _named(template), {k: x for k, x in saved.arrays.items() if not k.startswith(_GRADED)}
            if _shapes(wanted) != _shapes(arrays):
                raise ValueError("it does not fit its own settings here; use the version of magellax that wrote it")
            self._state = jax.tree.unflatten(jax.tree.structure(template), [jnp.asarray(arrays[x]) for x in wanted])
        self._pending = [tuple(outcome) for outcome in saved.record["pending"]]
        if graded := {name.removeprefix(_GRADED): x for name, x in saved.arrays.items() if name not in arrays}:
            self._graded = self._spread_model(Saved({}, graded))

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
        pending = self._pending + [
            (number, one) for number, group in zip(numbers, groups, strict=True) for one in group
        ]
        state, used = self._state, len(pending) - len(pending) % OUTCOMES_AN_UPDATE
        with self._on_device():
            for batch in np.reshape(pending[:used], (-1, OUTCOMES_AN_UPDATE, 2)):
                index, outcome = batch[:, 0].astype(np.int32), batch[:, 1].astype(np.float32)
                state, loss = steps.learn(self._parts, state, index, outcome)
                if not np.isfinite(loss):
                    raise FloatingPointError("the estimator's loss is not finite; try a lower estimator.learning_rate")
        self._state, self._pending = state, pending[used:]
        if not self._graded and any(map(partial_credit, groups)):
            self._graded = self._spread_model(None)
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
        self._texts += read
        if self._graded:
            self._graded.add(read, groups[-len(read) :])

    def saved(self) -> Saved:
        with self._on_device():
            record = {"model": self._config.model, "settings": stored_settings(self._config), "fitted": self._fitted}
            record |= {"pending": self._pending, "fingerprint": self._fingerprint()}
            graded = {_GRADED + name: x for name, x in self._graded.arrays.items()} if self._graded else {}
            return Saved(record, jax.device_get(_named(self._state)) | graded)

    def _spread_model(self, saved: Saved | None) -> Informative:
        return Informative(self._texts, self._groups, self._config.seed, InformativeSettings(), saved)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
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
            yield

    def _build(self, texts: Sequence[str], groups: Sequence[str | None], fitted: int) -> None:
        """The first `fitted` goals are those that the sampler began with, and that gave the model its vocabulary."""
        self._agent = load_agent(self._config, texts[:fitted], jax.local_devices(backend=self._kind)[0])
        self._fitted, self._texts, self._groups = fitted, list(texts), list(groups)
        self._tokens = Tokens.of(self._agent.backbone.tokenizer, texts)
        self._parts = self._parts_for(groups, self._tokens)

    def _read(self, texts: Sequence[str], source: str) -> list[str]:
        entries = list(
            within_length((Entry(source, *item) for item in enumerate(texts)), self._config.text, self._warn)
        )
        read = [self._visible(entry.text) for entry in entries]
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


def _named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _shapes(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: (leaf.shape, leaf.dtype) for name, leaf in named.items()}
