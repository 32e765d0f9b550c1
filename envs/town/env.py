"""The town's two scenarios. As an `Environment`, each controls person 0, and the other people are scripted."""

import functools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.envs.core import Outcome, Text
from magellax.envs.draws import draw_splits
from magellax.envs.goals import GoalList, GoalSpace
from magellax.envs.town import rules, scripted
from magellax.envs.town.maps import FAR, MAPS, Layout, parse_map, read_map
from magellax.envs.town.rules import CLOSE, TownState, View, look_up
from magellax.envs.town.words import PHASES, Words

_RULES_VERSION = 1
_LIMITS = {"people": (1, 64), "zombies": (0, 64), "steps": (4, 4096), "recalled": (1, 64)}
PARTY_SHARE = 4  # the party takes the last quarter of the steps


class State(NamedTuple):
    world: TownState
    notes: scripted.Notes


@dataclass(frozen=True)
class Town:
    """A multi-agent town. Methods that take a `TownState` cover all its people, and return a leading [people] axis."""

    map: str = "town"  # a built-in map's name, or a file
    people: int = 6
    zombies: int = 5
    steps: int = 100
    recalled: int = 8  # the maximum number of memories in a prompt

    goal: ClassVar[str]
    questions: ClassVar[tuple[str, ...]]
    hosted: ClassVar[bool]  # the first person gives a party in the haven, and is the only one to know where

    splits = ("train",)

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must be between {low} and {high:,}, but got {getattr(self, name)}")
        self.layout  # noqa: B018  # parsing validates the map

    @functools.cached_property
    def layout(self) -> Layout:
        return parse_map(read_map(self.map))

    @functools.cached_property
    def words(self) -> Words:
        return Words(self.layout.places, self.goal, self.questions)

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Town) and self._identity() == other._identity()

    def _identity(self) -> tuple[object, ...]:
        """Return the key for hashing and equality. It has the map's contents, as a file may change under one name."""
        return type(self), self.layout.rows, self.layout.places, self.people, self.zombies, self.steps, self.recalled

    def begin(self, key: jax.Array) -> TownState:
        return rules.begin(self.layout, self.people, self.zombies, key)

    def perceive(self, world: TownState) -> View:
        return rules.perceive(self.layout, world)

    def hosting(self, world: TownState) -> jax.Array:
        """Return the place where each person hosts a party, or the number of places for none."""
        return jnp.where(self.hosted & (jnp.arange(self.people) == 0), world.haven, len(self.layout.places))

    def speech(self, world: TownState, news: jax.Array) -> jax.Array:
        """Return what each person would say: a host's invitation, or else their news."""
        invitation = look_up(self.words.invitation, self.hosting(world))
        return jnp.where(invitation != 0, invitation, news)

    def advance(
        self, world: TownState, actions: jax.Array, says: jax.Array, key: jax.Array
    ) -> tuple[TownState, Outcome]:
        """Step all people. An episode ends at death or at the last step. The dead terminate again, with no reward."""
        world = rules.advance(self.layout, world, actions, self.speech(world, says), key)
        on_goal, last_step = world.alive, world.steps >= self.steps
        reward = on_goal / self.steps
        if self.hosted:  # the reward grows with attendance, so everyone gains from spreading the word
            on_goal &= look_up(self.layout.place, world.people) == world.haven
            length = self.steps // PARTY_SHARE
            reward = world.alive * (world.steps > self.steps - length) * (on_goal + on_goal.mean()) / (2 * length)
        return world, Outcome(
            reward.astype(jnp.float32), on_goal & last_step, last_step | ~world.alive, jnp.zeros_like(on_goal)
        )

    def events(self, view: View, before: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Return phrases to remember, or 0: a quiet place, a new heading since `before`, a sighting, and hearsay."""
        words = self.words
        quiet = look_up(words.quiet, view.place) * (view.infested != view.place)
        set_off = look_up(words.set_off, view.heading) * (view.heading != before)
        return quiet, set_off, look_up(words.infested, view.infested), view.heard

    def situation(self, view: View, steps: jax.Array, close: int) -> jax.Array:
        """int32[people, 5]: all that a prompt shows of the surroundings, apart from what is heard."""
        phase = jnp.broadcast_to(self._phase(steps), view.place.shape)
        seen = view.place, _nearness(view, close), view.infested, jnp.minimum(view.company, 1)
        return jnp.stack([*seen, phase], axis=-1)

    def _phase(self, steps: jax.Array) -> jax.Array:
        return jnp.minimum(steps * len(PHASES) // self.steps, len(PHASES) - 1)

    def prompt(
        self,
        world: TownState,
        memories: jax.Array,
        question: jax.Array,
        strategy: jax.Array,
        cue: int,
        close: int = CLOSE,
    ) -> jax.Array:
        """Build int32[people, slots] prompts that include three texts [people, any slots]. Empty lines are left out."""
        words, view = self.words, self.perceive(world)
        nearness, phase = _nearness(view, close), self._phase(world.steps)

        def columns(*ids: jax.Array | int) -> jax.Array:
            return jnp.column_stack([jnp.broadcast_to(column, self.people) for column in ids])

        lines = {
            words.goal_label: columns(words.goal, look_up(words.hosting, self.hosting(world))),
            words.in_label: columns(look_up(words.place, view.place)),
            words.heading_label: columns(look_up(words.heading, view.heading)),
            words.see_label: columns(
                look_up(words.zombie, nearness),
                look_up(words.infested, view.infested),
                look_up(words.company, jnp.minimum(view.company, 1)),
            ),
            words.hear_label: columns(view.heard),
            words.time_label: columns(look_up(words.time, phase)),
            words.memory_label: memories,
            words.question_label: question,
            words.strategy_label: strategy,
        }
        parts = [part for label, text in lines.items() for part in (label * text.any(axis=1, keepdims=True), text)]
        return jnp.concatenate([*parts, columns(cue)], axis=1).astype(jnp.int32)

    def scripted_step(
        self, state: State, policy: str, key: jax.Array, first: jax.Array | None = None
    ) -> tuple[State, Outcome]:
        """Step with everyone on one of `scripted.POLICIES`. If `first` is given, it is person 0's action."""
        town, notes = state
        view, (notes_key, town_key) = self.perceive(town), jax.random.split(key)
        if policy in ("adaptive", "oracle"):
            known_place = jnp.full(self.people, town.haven) if policy == "oracle" else self.hosting(town)
            notes = scripted.revise(self.words, notes, view, known_place, self.hosted, notes_key)
        actions = jnp.full(self.people, rules.STAY) if policy == "idle" else scripted.act(notes, view, town.steps)
        town, outcome = self.advance(town, actions if first is None else actions.at[0].set(first), notes.news, town_key)
        return State(town, notes), outcome

    def scripted_success(self, policy: str, worlds: int = 1024, seed: int = 0) -> float:
        """Measure the success rate when everyone follows the script idle, stubborn, adaptive or oracle."""
        if policy not in scripted.POLICIES:
            raise ValueError(f"unknown policy {policy!r}; choose from {', '.join(scripted.POLICIES)}")

        def play(key: jax.Array) -> jax.Array:
            keys = jax.random.split(key, self.steps + 1)
            start = self.reset(jnp.zeros(1, jnp.int32), keys[0])
            _, outcomes = jax.lax.scan(lambda state, key: self.scripted_step(state, policy, key), start, keys[1:])
            return outcomes.success[-1]

        return float(jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(seed), worlds)).mean())

    @property
    def version(self) -> int:
        """The rules' version, plus a checksum of a map from a file, so that a run refuses to resume on another map."""
        checksum = zlib.crc32(repr((self.layout.rows, self.layout.places)).encode())
        return _RULES_VERSION + (0 if self.map in MAPS else 1000 * checksum)

    @property
    def phrases(self) -> tuple[str, ...]:
        return self.words.phrases

    @property
    def categories(self) -> tuple[str, ...]:
        return (self.goal.partition(" ")[0],)

    @property
    def max_steps(self) -> int:
        return self.steps

    def reset(self, goal: jax.Array, key: jax.Array) -> State:
        town_key, notes_key = jax.random.split(key)
        return State(self.begin(town_key), scripted.first_notes(self.people, len(self.layout.places), notes_key))

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        state, outcome = self.scripted_step(state, "adaptive", key, action)
        return state, jax.tree.map(lambda x: x[0], outcome)

    def render(self, state: State) -> Text:
        empty = jnp.zeros((self.people, 0), jnp.int32)
        prompts = self.prompt(state.world, empty, empty, empty, self.words.action_cue)
        return Text(prompts[0], jnp.asarray(self.words.actions))

    def category(self, goal: jax.Array) -> jax.Array:
        return jnp.int32(0)

    def longest_text(self, phrase_lengths: np.ndarray, thought: int = 0, weighing: bool = False) -> tuple[int, int]:
        """Bound the text's length. A memory, question or strategy is a phrase, or free text of `thought` tokens."""
        words, lengths = self.words, np.asarray(phrase_lengths)
        thoughts = words.scores, words.questions, words.answers, words.insights
        news = np.concatenate([words.infested, words.invitation])
        remembered = np.concatenate([news, words.quiet, words.set_off, *(choices.sentences for choices in thoughts)])
        labels = [value for name, value in vars(words).items() if name.endswith("_label")]
        cues = [value for name, value in vars(words).items() if name.endswith("_cue")]
        seen = [words.hosting * self.hosted, words.place, words.heading, words.zombie, words.infested, words.company]
        varying = sum(lengths[ids].max() for ids in (*seen, news, words.time, cues))
        fixed = lengths[[*labels, words.goal]].sum() + varying
        candidates = np.concatenate([words.actions, *(choices.candidates for choices in thoughts)])
        longest = max(thought, lengths[remembered].max())
        beside = weighing * lengths[words.facts_about].max()
        return int(fixed + (self.recalled + 2) * longest), int(lengths[candidates].sum(axis=1).max() + beside)

    def goal_space(self, name: str | None = None, seed: int = 0) -> GoalSpace:
        if name is not None:
            raise ValueError(f"this scenario has one goal, {self.goal}, and no set {name!r}; leave goals out")
        return GoalList.of(np.zeros((1, 1), np.int32))

    def evaluation_goals(self, goals: GoalSpace, counts: Mapping[str, int], seed: int = 0) -> dict[str, np.ndarray]:
        """Return the train split only. Every reset draws a new town, so nothing is held out."""
        return draw_splits(counts, lambda split, _: [np.zeros((1, 1))], self.splits)

    def parse_goal(self, text: str) -> np.ndarray:
        if text.casefold().split() not in (self.goal.split(), list(self.categories)):
            raise ValueError(f"this scenario's only goal is {self.goal!r}, not {text!r}")
        return np.zeros(1, np.int32)

    def format_goal(self, goal: np.ndarray) -> str:
        return self.goal


def _nearness(view: View, close: int) -> jax.Array:
    return (view.zombie_distance > 1).astype(int) + (view.zombie_distance > close) + (view.zombie_distance == FAR)


@dataclass(frozen=True, eq=False)
class Zombies(Town):
    """The scenario whose goal is to be alive at the end."""

    goal = "survive"
    questions = ("Where is it safe?", "Where are the zombies?", "Whom can I warn?")
    hosted = False


@dataclass(frozen=True, eq=False)
class Party(Town):
    """The scenario whose goal is to be at the party at the end."""

    people: int = 5
    zombies: int = 0

    goal = "attend the party"
    questions = ("Where is the party?", "Who has not heard?", "Where is everybody?")
    hosted = True
