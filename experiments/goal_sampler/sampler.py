"""`GoalSampler`: prompts and rewards in, prompts out. Only the engine's curricula make it import JAX."""

import dataclasses
import inspect
import os
import threading
import traceback
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from magellax.experiments.formatting import counted, quoted
from magellax.experiments.goal_sampler.archive import Saved, unpacked
from magellax.experiments.goal_sampler.chooser import Chooser
from magellax.experiments.goal_sampler.informative import Informative
from magellax.experiments.goal_sampler.monitor import Monitor
from magellax.experiments.goal_sampler.outcomes import checked_outcomes, checked_range, grouped
from magellax.experiments.goal_sampler.prompts import Prompt, checked_prompts, key_of, shared_openings, text_of
from magellax.experiments.goal_sampler.rivals import GRESO, SEC, MoPPS
from magellax.experiments.parsing import local_path
from magellax.experiments.storage.folder import Folder
from magellax.experiments.suggestions import suggest

DeviceKind = Literal["cpu", "gpu", "tpu"]

DEFAULT = "informative"
CHOOSERS: dict[str, type[Chooser]] = {DEFAULT: Informative, "mopps": MoPPS, "greso": GRESO, "sec": SEC}

_PROBED = 128  # goals, for each of the diagnostics' means

# One lock serves all samplers. A fork waits for it, so that no child inherits half an update or a lock that is held.
_LOCK = threading.RLock()
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


class GoalSampler:
    """Chooses which prompts to train on, and learns from their rewards how likely each is to succeed.

    Args:
        goals: The prompts, as strings or as lists of chat messages. They come back exactly as they were given.
        sampler: informative (the default), mopps, greso, sec, a curriculum of `magellax train`, or `module:Class`.
        model: What reads the texts for a curriculum: a built-in size, a Hugging Face id or a folder. None is tiny.
        groups: Each goal's group. Only sec and a curriculum with expert knowledge take them.
        seed: The same seed and the same calls give the same draws.
        settings: Finer settings under their dotted names, such as `{"sampler.power": 2}`.
        reward_range: The lowest and the highest reward.
        device: Where a curriculum's model runs.

    Bad input is a ValueError, and changes nothing. Any thread may call it.
    """

    def __init__(
        self,
        goals: Iterable[Prompt],
        sampler: str | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
        groups: Iterable[str] | None = None,
        seed: int = 0,
        settings: Mapping[str, Any] | None = None,
        reward_range: tuple[float, float] = (0.0, 1.0),
        device: DeviceKind = "cpu",
    ) -> None:
        prompts, settings = checked_prompts(goals, "goals"), settings or {}
        if not prompts:
            raise ValueError("there are no goals; give one or more")
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
            raise ValueError(f"seed must be between 0 and 2**32 - 1, but got {seed!r}")
        for_a_model = any(name.partition(".")[0] not in (name, "sampler") for name in settings)
        if (sampler or DEFAULT) in CHOOSERS and (model is not None or device != "cpu" or for_a_model):
            raise ValueError(
                f"the sampler {sampler or DEFAULT} has no model, and takes no model, device or a model's settings; "
                'leave them out, or name a sampler that has one, such as sampler="magellan"'
            )
        self._name, self._seed, self._draws = sampler or DEFAULT, int(seed), 0
        self._range, self._device, self._monitor = checked_range(reward_range), device, Monitor()
        self._prompts, self._groups, self._numbers = list[Prompt](), list[str | None](), dict[Hashable, int]()
        self._openings = shared_openings(prompts)
        self._hold(*self._new(prompts, groups))
        self._chooser = self._make_chooser(None if model is None else os.fspath(model), settings, None)

    @property
    def goals(self) -> tuple[Any, ...]:
        """Every goal, in the order in which they came."""
        return tuple(self._prompts)

    def sample(self, count: int = 1, *, distinct: bool = False) -> list[Any]:
        """Goals to practise next. With `distinct`, none comes twice."""
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
            raise ValueError(f"count must be a whole number, 0 or more, but got {count!r}")
        with _LOCK:
            if distinct and count > len(self._prompts):
                raise ValueError(f"{count:,} distinct goals are more than the {len(self._prompts):,} there are")
            chosen = self._chooser.draw(np.random.default_rng([self._seed, self._draws]), count, distinct)
            self._draws += 1
            return [self._prompts[number] for number in chosen]

    def update(self, goals: Iterable[Prompt], outcomes: Iterable[Any]) -> None:
        """Report each goal's reward, or the list of its group's rewards. None and NaN are skipped.

        Single rewards of the same goal in one call make a group. They may come late, in any order, and
        for goals that were never sampled.
        """
        prompts = checked_prompts(goals, "goals")
        rows = checked_outcomes(outcomes, len(prompts), self._range)
        with _LOCK:
            numbers = self._find(prompts)
            if (numbers < 0).any():
                unknown = quoted(text_of(prompts[numbers.argmin()]))
                raise ValueError(f"{unknown} is not a goal; give it as `sample` did, or `add` it first")
            scored, groups = grouped(numbers.tolist(), rows)
            if not groups:
                return
            predicted = self._chooser.competence(self._texts(scored), np.array(scored))
            self._chooser.learn(*((numbers.tolist(), rows) if self._chooser.reads_singly else (scored, groups)))
            self._monitor.record(scored, predicted, groups)
            if self._monitor.wants_level:
                self._monitor.record_level(self._mean_competence())

    def competence(self, texts: Iterable[Prompt]) -> list[float]:
        """The expected outcome of each prompt, a goal or not, from 0 for the lowest reward to 1 for the highest."""
        prompts = checked_prompts(texts, "texts")
        with _LOCK:
            read = [text_of(prompt, self._openings) for prompt in prompts]
            return self._chooser.competence(read, self._find(prompts)).tolist()

    def probabilities(self) -> list[float]:
        """Each goal's chance of being the next draw, in the order of `goals`."""
        with _LOCK:
            return self._chooser.chances().tolist()

    def diagnostics(self) -> dict[str, float]:
        """coverage, competence and, where known, signal, expected_signal, calibration_error and progress."""
        with _LOCK:
            found = self._monitor.report(len(self._prompts), self._mean_competence())
            if self._chooser.predicts:
                drawn = self._chooser.likely(np.random.default_rng([self._seed, 0, 3]), min(len(self._prompts), 32))
                chances = self._chooser.signal(self._texts(drawn), drawn, self._monitor.completions)
                found["expected_signal"] = float(chances.mean())
            return found

    def add(self, goals: Iterable[Prompt], groups: Iterable[str] | None = None) -> None:
        """More goals to choose among. All that has been learned stays."""
        prompts = checked_prompts(goals, "goals")
        with _LOCK:
            self._check_groups(self._chooser.uses_groups, groups is not None)
            prompts, names, numbers = self._new(prompts, groups)
            if new := set(names) - set(self._groups):
                raise ValueError(f"there is no group {new.pop()!r}; a sampler keeps the groups that it began with")
            if prompts:
                self._chooser.add([text_of(prompt, self._openings) for prompt in prompts], names)
                self._hold(prompts, names, numbers)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything to one file, from which `load` continues exactly."""
        (path := local_path(path)).parent.mkdir(parents=True, exist_ok=True)
        with _LOCK:
            Folder(path.parent).write(path.name, self.state_dict()["archive"])

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: DeviceKind = "cpu") -> Self:
        loaded = cls.__new__(cls)
        loaded._restore(local_path(path).read_bytes(), path, device)
        return loaded

    def state_dict(self) -> dict[str, Any]:
        """What `save` writes, as bytes in a dict, for a trainer's own checkpoint."""
        with _LOCK:
            own, arrays = self._chooser.saved()
            record = {"sampler": self._name, "seed": self._seed, "draws": self._draws, "reward_range": self._range}
            record |= {"goals": list(zip(self._prompts, self._groups, strict=True)), "openings": self._openings}
            return {"archive": Saved(record | own | {"monitor": dataclasses.asdict(self._monitor)}, arrays).packed()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Become the sampler that `state` came from, with its goals and settings."""
        if not isinstance(state, Mapping) or not isinstance(state.get("archive"), bytes):
            raise ValueError("this is not the state_dict of a GoalSampler")
        loaded = type(self).__new__(type(self))
        loaded._restore(state["archive"], "the state", self._device)
        with _LOCK:
            vars(self).update(vars(loaded))

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict() | {"device": self._device}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._restore(state["archive"], "the pickled sampler", state["device"])

    def _restore(self, content: bytes, source: object, device: DeviceKind) -> None:
        saved = unpacked(content, source)
        record = saved.record
        self._name, self._seed, self._draws = record["sampler"], record["seed"], record["draws"]
        self._range, self._device = checked_range(record["reward_range"]), device
        self._openings, self._monitor = record["openings"], Monitor(**record["monitor"])
        self._prompts, self._groups = map(list, zip(*record["goals"], strict=True))
        self._numbers = {key_of(prompt): number for number, prompt in enumerate(self._prompts)}
        try:
            self._chooser = self._make_chooser(record.get("model"), record["settings"], saved)
        except ValueError as error:
            raise ValueError(f"{source} cannot be loaded: {error}") from error

    def _make_chooser(self, model: str | None, settings: Mapping[str, Any], saved: Saved | None) -> Chooser:
        texts, has_groups = self._texts(range(len(self._prompts))), self._groups[0] is not None
        if kind := CHOOSERS.get(self._name):
            self._check_groups(kind.uses_groups, has_groups)
            return kind(texts, self._groups, self._seed, settings, saved)

        from magellax.engine.curricula import CURRICULA
        from magellax.experiments.config.stored import stored_config
        from magellax.experiments.goal_sampler.curriculum import CurriculumChooser, configure

        if self._name not in CURRICULA and ":" not in self._name:
            raise ValueError(f"unknown sampler {self._name!r}; {suggest(self._name, [*CHOOSERS, *CURRICULA])}")
        if saved is None:
            config = configure(self._name, model or "tiny", self._seed, settings, len(texts))
        else:
            config = stored_config({"curriculum": self._name, "model": model, "seed": self._seed, **settings})
        self._check_groups(config.curriculum.expert_knowledge, has_groups)
        return CurriculumChooser(texts, self._groups, config, self._device, _warn, saved)

    def _check_groups(self, needed: bool, given: bool) -> None:
        if needed != given:
            need = "needs each goal's group" if needed else "uses no groups; leave them out"
            raise ValueError(f"the sampler {self._name} {need}")

    def _new(
        self, prompts: list[Prompt], groups: Iterable[str] | None
    ) -> tuple[list[Prompt], list[str | None], dict[Hashable, int]]:
        """The prompts that are not goals yet, with their groups, and their numbers by key."""
        names: list[Any] = [None] * len(prompts) if groups is None else list(groups)
        if groups is not None and (isinstance(groups, str) or not all(isinstance(name, str) for name in names)):
            raise ValueError("groups must be a list of strings, one for each goal")
        if len(names) != len(prompts):
            raise ValueError(f"there are {len(prompts):,} goals and {len(names):,} groups; give each goal's group")
        held, source = len(self._prompts), "added goal" if self._prompts else "goal"
        numbers, kept, repeats = dict[Hashable, int](), list[int](), list[str]()
        for item, prompt in enumerate(prompts):
            if not text_of(prompt).strip():
                raise ValueError(f"{source} {item}: the goal's text is empty; fill it in, or remove it")
            key = key_of(prompt)
            earlier = self._numbers[key] if key in self._numbers else numbers.setdefault(key, held + len(kept))
            if earlier == held + len(kept):
                kept.append(item)
                continue
            first = f"goal {earlier}" if earlier < held else f"{source} {kept[earlier - held]}"
            if names[item] != (self._groups[earlier] if earlier < held else names[kept[earlier - held]]):
                raise ValueError(f"{source} {item} repeats {first} in another group; remove one of them")
            repeats.append(f"{source} {item} repeats {first}")
        if repeats:
            _warn(f"{repeats[0]}; each goal is kept once, which leaves out {counted(len(repeats), 'repeat')}")
        return [prompts[item] for item in kept], [names[item] for item in kept], numbers

    def _hold(self, prompts: list[Prompt], groups: list[str | None], numbers: dict[Hashable, int]) -> None:
        self._prompts += prompts
        self._groups += groups
        self._numbers |= numbers

    def _find(self, prompts: Sequence[Prompt]) -> np.ndarray:
        return np.array([self._numbers.get(key_of(prompt), -1) for prompt in prompts], int)

    def _texts(self, numbers: Iterable[int]) -> list[str]:
        return [text_of(self._prompts[number], self._openings) for number in numbers]

    def _mean_competence(self) -> float:
        """Over a fixed sample of the goals."""
        goals = len(self._prompts)
        probed = np.random.default_rng([self._seed, 0, 4]).choice(goals, min(goals, _PROBED), replace=False)
        return float(self._chooser.competence(self._texts(probed), probed).mean())


def _warn(message: str) -> None:
    """At the first line outside this package, which is the user's call."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    warnings.warn(
        message, stacklevel=next((n for n, name in enumerate(modules, 1) if not name.startswith("magellax.")), 1)
    )
