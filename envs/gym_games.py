"""Python games with text in and out, by Gymnasium's interface. A goal is a game and the seed of its reset."""

import ast
import contextlib
import copy
import importlib
import math
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from magellax.envs.draws import draw_splits, grouped, shuffled, stream
from magellax.envs.goals import GoalList, GoalSpace, rows_of
from magellax.envs.written import RewardError, WrittenTask

PREFIX = "gym:"
SEEDS, MAX_SEEDS = 1000, 100_000
TURNS = 10  # of a game that states no limit
_HELD_OUT = 5  # one more seed is held out for every so many that train
_FIXED_PHRASES = ("", " ?")


class Step(NamedTuple):
    observation: str
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]

    def is_success(self, total: float, success_reward: float) -> bool:
        """Whether the episode that ends here, with this `total` reward, was won. A sum of shares may round down."""
        return bool(self.info.get("is_success", max(total, self.reward * self.terminated) >= success_reward - 1e-5))


class Game:
    """One instance of `gym:[MODULE:]ID[,setting=value]`. Whatever goes wrong in it raises a `RewardError`."""

    def __init__(self, name: str) -> None:
        self.name, self.seed = name, 0
        base, *terms = map(str.strip, name.removeprefix(PREFIX).split(","))
        module, _, rest = base.partition(":")
        if not base or not all("=" in term for term in terms):
            raise ValueError(f"{name!r} is no game; write gym:ID or gym:MODULE:ID, with any setting=value after commas")
        settings = {key.strip(): _literal(value) for key, value in (term.split("=", 1) for term in terms)}
        self.seeds = settings.pop("seeds", SEEDS)
        if type(self.seeds) is not int or not 1 <= self.seeds <= MAX_SEEDS:
            raise ValueError(f"seeds must be a whole number from 1 to {MAX_SEEDS:,}, but got {self.seeds!r}")
        with self._explained("could not be made:"):
            # A library such as GEM has its own registry. Any other module registers its games as it is imported.
            make = getattr(importlib.import_module(module), "make", None) if rest else None
            if make and make.__module__.partition(".")[0] != "gymnasium":
                self.env = make(rest, **settings)
            else:
                self.env = importlib.import_module("gymnasium").make(base, disable_env_checker=True, **settings)

    @property
    def turns(self) -> int:
        limit = getattr(getattr(self.env, "spec", None), "max_episode_steps", None)
        return limit or getattr(getattr(self.env, "unwrapped", self.env), "max_turns", None) or TURNS

    def reset(self, seed: int) -> str:
        self.seed = seed
        with self._explained(f"was reset to seed {seed}, and raised"):
            observation, info = _fields(self.env.reset(seed=seed), "reset", "observation", "info")
        return self._text(observation, info)

    def step(self, action: str) -> Step:
        with self._explained(f"was given {action[:200]!r} under seed {self.seed}, and raised"):
            observation, reward, terminated, truncated, info = _fields(self.env.step(action), "step", *Step._fields)
            step = Step(observation, float(reward), bool(terminated), bool(truncated), dict(info or {}))
        if not math.isfinite(step.reward):
            raise RewardError(f"the game {self.name} gave the reward {step.reward}; it must be finite")
        ended = step.terminated or step.truncated
        return step._replace(observation=self._text(observation or "", {}) if ended else self._text(observation, info))

    def copy_of(self, other: "Game") -> None:
        with self._explained("starts differently under one seed, and cannot be copied:"):
            self.env = copy.deepcopy(other.env)

    def _text(self, observation: Any, info: Any) -> str:
        if not isinstance(observation, str):
            raise RewardError(f"the game {self.name} gave {type(observation).__name__} as its observation, not text")
        suffix = info.get("suffix") if isinstance(info, Mapping) else None  # where GEM's games show their board
        return f"{observation.strip()}\n{suffix}".strip() if isinstance(suffix, str) else observation.strip()

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the user's own code ran, and may have raised anything
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f" (at {frame.filename}, line {frame.lineno})" * (frame.filename != __file__)
            place = "; install it or set PYTHONPATH" if isinstance(error, ImportError) else place
            raise RewardError(f"the game {self.name} {what} {type(error).__name__}: {error}{place}") from error


@dataclass(frozen=True)
class GymGames(WrittenTask):
    """A goal is the row (game, seed). Its prompt, from which competence is estimated, is its first observation."""

    names: tuple[str, ...]
    seeds: tuple[int, ...]  # that train, for each game. The next few are the split test
    openings: tuple[tuple[str, ...], ...] = field(repr=False)  # by game and seed
    max_steps: int = TURNS

    version = 1
    splits = ("train", "test")

    @classmethod
    def make(cls, names: Sequence[str], openings: Sequence[Sequence[str]] = (), max_steps: int | None = None) -> Self:
        """Reset each game under each of its seeds, unless the `openings` are given."""
        if len(set(names)) < len(names):
            raise ValueError(f"{'+'.join(names)} names a game twice; name each once")
        games = list(map(Game, names))
        openings = openings or [
            list(map(game.reset, range(game.seeds + -(-game.seeds // _HELD_OUT)))) for game in games
        ]
        seeds, turns = zip(*((game.seeds, game.turns) for game in games), strict=True)
        return cls(tuple(names), seeds, tuple(map(tuple, openings)), max_steps or max(turns))

    def start(self, goals: np.ndarray, group: int) -> tuple[list[Game], list[str]]:
        """Reset `group` games for each goal, to one start. Also return each goal's first observation."""
        games: list[Game] = []
        openings, unused = [], {number: iter(made[:]) for number, made in self._made.items()}
        for number, seed in goals.tolist():
            own = [next(unused.get(number, iter(())), None) or self._another(number) for _ in range(group)]
            first, *others = (game.reset(seed) for game in own)
            for game, opening in zip(own[1:], others, strict=True):
                if opening != first:  # it ignores its seed
                    game.copy_of(own[0])
            games += own
            openings.append(first)
        return games, openings

    @cached_property
    def phrases(self) -> tuple[str, ...]:
        return (*_FIXED_PHRASES, *(text or "?" for own in self.openings for text in own))

    @cached_property
    def categories(self) -> tuple[str, ...]:
        # A slash would split the name in those of the metrics.
        return tuple(name.removeprefix(PREFIX).replace("/", "\N{DIVISION SLASH}") for name in self.names)

    def prompt(self, goal: jax.Array) -> jax.Array:
        before = (np.arange(len(self.names)) < goal[0]) * np.array(list(map(len, self.openings)))
        return (len(_FIXED_PHRASES) + before.sum() + goal[1])[None]

    def category(self, goal: jax.Array) -> jax.Array:
        return goal[0]

    def longest_text(self, phrase_lengths: np.ndarray) -> tuple[int, int]:
        return int(phrase_lengths[len(_FIXED_PHRASES) :].max()), int(phrase_lengths[1])

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        if name is not None:
            raise ValueError(f"a game has no goal set {name!r}; set its number of seeds as in gym:ID,seeds=100")
        return GoalList.of(np.array([(game, one) for game, count in enumerate(self.seeds) for one in range(count)]))

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        held = [(game, one) for game, own in enumerate(self.openings) for one in range(self.seeds[game], len(own))]

        def by_game(split: str, count: int) -> list[np.ndarray]:
            rows = shuffled(rows_of(goals) if split == "train" else np.array(held), stream(seed, split))
            return grouped(rows, rows[:, 0])

        return draw_splits(counts, by_game, self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        name, _, seed = text.strip().rpartition("seed ")
        name = name.strip() or self.categories[0]
        if name in self.categories and seed.isdecimal() and int(seed) < len(self.openings[self.categories.index(name)]):
            return np.array([self.categories.index(name), int(seed)], np.int32)
        last = self.format_goal(np.array([0, len(self.openings[0]) - 1]))
        raise ValueError(f"{text[:60]!r} is not a goal of this run; give a game and a seed, up to {last!r}")

    def format_goal(self, goal: np.ndarray) -> str:
        return f"{self.categories[goal[0]]} seed {goal[1]}"

    @cached_property
    def _made(self) -> dict[int, list[Game]]:
        """The instances so far, which are used again: making one may load a dictionary."""
        return defaultdict(list)

    def _another(self, number: int) -> Game:
        self._made[number].append(game := Game(self.names[number]))
        return game


def _fields(returned: Any, method: str, *names: str) -> Any:
    if not isinstance(returned, tuple | list) or len(returned) != len(names):
        raise TypeError(f"{method} must return {', '.join(names)}")
    return returned


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text.strip()
