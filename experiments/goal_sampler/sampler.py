"""`GoalSampler`: strings and floats in, strings and floats out."""

import inspect
import os
import traceback
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.checkpoint import state_digest
from magellax.engine.curricula.optional import ChecksGoals, UsesLabels, as_protocol, implements
from magellax.envs import GoalList
from magellax.experiments.goal_sampler import steps
from magellax.experiments.goal_sampler.archive import filled, read_archive, write_archive
from magellax.experiments.goal_sampler.setup import (
    OUTCOMES_AN_UPDATE,
    checked_outcomes,
    checked_texts,
    configure,
    load_agent,
    stored_settings,
)
from magellax.experiments.goal_sampler.tokens import Tokens, capacity_for
from magellax.experiments.goals.entries import Entry, clean, quoted
from magellax.experiments.goals.reading import distinct, warn_of_unknown_tokens, within_length
from magellax.experiments.parsing import local_path

_ASKED_AT_ONCE = 1024


class GoalSampler:
    """Chooses which goals to practise, and learns from the outcomes how likely each is to succeed.

    Args:
        goals: The texts to choose among. They come back exactly as they were given.
        sampler: A sampler's name, as in `magellax train --sampler`, or `module:Class`.
        model: What reads the texts: a built-in size, a Hugging Face id or a folder.
        groups: Each goal's group. Only a sampler with expert knowledge, such as ek-online-alp, takes them.
        seed: The same seed and the same calls give the same draws.
        settings: Finer settings under their dotted names, such as `{"curriculum.epsilon_end": 0.1}`.

    Bad input is a ValueError, and changes nothing. Call it from one thread at a time.
    """

    _pending: list[tuple[int, float]]  # goal numbers and outcomes, too few for an update

    def __init__(
        self,
        goals: Iterable[str],
        sampler: str = "magellan",
        *,
        model: str | os.PathLike[str] = "tiny",
        groups: Iterable[str] | None = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        texts = checked_texts(goals, "goals")
        if not texts:
            raise ValueError("there are no goals; give one or more")
        self._config = configure(sampler, os.fspath(model), seed, settings or {}, len(texts))
        entries = self._checked(texts, groups, known=())
        self._build(entries, fitted=len(entries))
        self._state = steps.start(self._parts, np.uint32(self._config.seed))

    @property
    def goals(self) -> tuple[str, ...]:
        """Every goal, in the order in which they came."""
        return tuple(self._numbers)

    def sample(self, count: int = 1, *, distinct: bool = False) -> list[str]:
        """Goals to practise next. With `distinct`, none comes twice."""
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
            raise ValueError(f"count must be a whole number, 0 or more, but got {count!r}")
        if distinct and count > len(self._entries):
            raise ValueError(f"{count:,} distinct goals are more than the {len(self._entries):,} there are")
        chances, generator = self._chances(), np.random.default_rng([self._config.seed, self._draws])
        self._draws += 1
        if distinct:  # the Gumbel trick. Goals with no chance come last, and fill up a batch that needs them.
            chosen = np.argsort(-np.log(chances + 1e-300) - generator.gumbel(size=len(chances)))[:count]
        else:
            chosen = generator.choice(len(chances), count, p=chances)
        return [self._entries[number].text for number in chosen]

    def update(self, goals: Iterable[str], outcomes: Iterable[float | Iterable[float]]) -> None:
        """Report each goal's outcome between 0 and 1, or a list of them, such as the rewards of a GRPO group.

        Outcomes may come late, in any order, and for goals that were never sampled. It learns from every 16, so how
        they are divided among calls changes nothing.
        """
        texts = checked_texts(goals, "goals")
        if unknown := [text for text in texts if text not in self._numbers]:
            raise ValueError(f"{quoted(unknown[0])} is not a goal; give it as `sample` did, or `add` it first")
        rows = zip(texts, checked_outcomes(outcomes, len(texts)), strict=True)
        pending = self._pending + [(self._numbers[text], outcome) for text, row in rows for outcome in row]
        state, used = self._state, len(pending) - len(pending) % OUTCOMES_AN_UPDATE
        for batch in np.reshape(pending[:used], (-1, OUTCOMES_AN_UPDATE, 2)):
            state, loss = steps.learn(self._parts, state, batch[:, 0].astype(np.int32), batch[:, 1].astype(np.float32))
            if not np.isfinite(loss):
                raise FloatingPointError("the estimator's loss is not finite; try a lower estimator.learning_rate")
        self._state, self._pending = state, pending[used:]

    def competence(self, texts: Iterable[str]) -> list[float]:
        """The estimator's expected outcome for each text, a goal or not."""
        entries = [Entry("texts, item", *item) for item in enumerate(checked_texts(texts, "texts"))]
        entries, agent, estimates = list(within_length(entries, self._config.text, _warn)), self._parts.agent, []
        for first in range(0, len(entries), _ASKED_AT_ONCE):
            asked = entries[first : first + _ASKED_AT_ONCE]
            lexicon = self._tokenized(asked).lexicon(agent.backbone.tokenizer, capacity_for(len(asked)))
            found = steps.estimate(agent.replace(lexicon=lexicon), self._state.estimator)
            estimates += np.asarray(found)[: len(asked)].tolist()
        return estimates

    def probabilities(self) -> list[float]:
        """Each goal's chance of being the next draw, in the order of `goals`."""
        return self._chances().tolist()

    def add(self, goals: Iterable[str], groups: Iterable[str] | None = None) -> None:
        """More goals to choose among. All that has been learned stays."""
        entries = self._checked(checked_texts(goals, "goals"), groups, known=self._entries)
        if not entries:
            return
        tokens, entries = self._tokens.then(self._tokenized(entries)), self._entries + entries
        parts = self._parts_for(entries, tokens)
        self._state = steps.follow_goals(parts, self._state, np.int32(len(self._entries)))
        self._hold(entries, tokens, parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file, from which `load` continues exactly."""
        config = self._config
        record = {
            "sampler": config.sampler,
            "model": config.model,
            "seed": config.seed,
            "settings": stored_settings(config),
            "goals": [[entry.text, entry.group] for entry in self._entries],
            "fitted": self._fitted,
            "draws": self._draws,
            "pending": self._pending,
            "fingerprint": self._fingerprint(),
        }
        write_archive(local_path(path), record, self._state)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "GoalSampler":
        record, arrays = read_archive(local_path(path))
        loaded = cls.__new__(cls)
        loaded._config = configure(record["sampler"], record["model"], record["seed"], record["settings"], goals=0)
        loaded._build([Entry("goal", number, *goal) for number, goal in enumerate(record["goals"])], record["fitted"])
        if loaded._fingerprint() != record["fingerprint"]:
            raise ValueError(f"{path} was made with other weights or tokens; use the model and version that wrote it")
        loaded._state = filled(jax.eval_shape(steps.start, loaded._parts, np.uint32(0)), arrays, Path(path))
        loaded._draws, loaded._pending = record["draws"], [tuple(outcome) for outcome in record["pending"]]
        return loaded

    def _build(self, entries: list[Entry], fitted: int) -> None:
        """The first `fitted` goals are those that the sampler began with, and that gave the model its vocabulary."""
        self._agent = load_agent(self._config, map(self._read, entries[:fitted]))
        self._fitted, self._draws = fitted, 0
        self._pending = []
        tokens = self._tokenized(entries)
        self._hold(entries, tokens, self._parts_for(entries, tokens))

    def _hold(self, entries: list[Entry], tokens: Tokens, parts: steps.Parts) -> None:
        self._entries, self._tokens, self._parts = entries, tokens, parts
        self._numbers = {entry.text: number for number, entry in enumerate(entries)}

    def _checked(self, texts: list[str], groups: Iterable[str] | None, known: Iterable[Entry]) -> list[Entry]:
        """The entries that are new."""
        config, held = self._config, list(known)
        if implements(config.curriculum, UsesLabels) != (groups is not None):
            need = "needs each goal's group" if groups is None else "uses no groups; leave them out"
            raise ValueError(f"the sampler {config.sampler} {need}")
        names = [None] * len(texts) if groups is None else checked_texts(groups, "groups")
        if len(names) != len(texts):
            raise ValueError(f"there are {len(texts):,} goals and {len(names):,} groups; give each goal's group")
        if held and (new := set(names) - {entry.group for entry in held}):
            raise ValueError(f"there is no group {new.pop()!r}; a sampler keeps the groups that it began with")
        source = "added goal" if held else "goal"
        entries = [Entry(source, number, *goal) for number, goal in enumerate(zip(texts, names, strict=True))]
        return list(within_length(list(distinct(held + entries, _warn))[len(held) :], config.text, _warn))

    def _read(self, entry: Entry) -> str:
        """What the model sees of a text."""
        return clean(entry.text)[: self._config.text.longest].encode(errors="replace").decode()

    def _tokenized(self, entries: list[Entry]) -> Tokens:
        texts = list(map(self._read, entries))
        if "" in texts:
            raise ValueError(f"{entries[texts.index('')].place} has no visible text; fill it in, or remove it")
        tokens = Tokens.of(self._agent.backbone.tokenizer, texts)
        warn_of_unknown_tokens(self._agent.backbone.tokenizer, tokens.flat, _warn)
        return tokens

    def _parts_for(self, entries: list[Entry], tokens: Tokens) -> steps.Parts:
        config, capacity = self._config, capacity_for(len(entries))
        goals = GoalList.of(np.arange(len(entries))[:, None], capacity)
        as_protocol(config.curriculum, ChecksGoals).check(goals)
        names: dict[Any, int] = {}
        groups = np.zeros(capacity, np.int32)
        groups[: len(entries)] = [names.setdefault(entry.group, len(names)) for entry in entries]
        agent = self._agent.replace(lexicon=tokens.lexicon(self._agent.backbone.tokenizer, capacity))
        known = tuple(names) if implements(config.curriculum, UsesLabels) else ()
        return steps.Parts(agent, config.estimator, config.curriculum, goals, jnp.asarray(groups), known)

    def _chances(self) -> np.ndarray:
        index, probability, _, uniform = jax.device_get(steps.distribution(self._parts, self._state))
        count = len(self._entries)
        chances = np.bincount(index, probability, count)[:count] + float(uniform) / count
        return chances / chances.sum()

    def _fingerprint(self) -> str:
        # Rounded as a run's is, so that a sampler may move between a CPU and an accelerator.
        def rounded(leaf: jax.Array) -> np.ndarray:
            return np.asarray(leaf).astype(jnp.bfloat16 if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.dtype)

        return state_digest((jax.tree.map(rounded, self._agent.frozen), self._tokens))


def _warn(message: str) -> None:
    """At the first line outside this package, which is the user's call."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    warnings.warn(
        message, stacklevel=next((n for n, name in enumerate(modules, 1) if not name.startswith("magellax.")), 1)
    )
