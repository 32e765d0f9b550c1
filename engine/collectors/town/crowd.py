"""Batched town agents: perception, action (System 1), reflection and introspection (System 2).

A `TownState` has a leading [worlds] axis. Other arrays have [lives], which is [worlds, people] flattened.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.collectors.town import memory
from magellax.engine.collectors.town.memory import Memory, Stream
from magellax.engine.collectors.town.model import Decision, MindModel
from magellax.engine.collectors.town.settings import MindSettings
from magellax.engine.collectors.town.thinkers import Thinker, Thought, make_thinker
from magellax.envs.town import Town
from magellax.envs.town.rules import TownState

_EVENTS = np.array([memory.PLACE, memory.DECISION, memory.SIGHTING, memory.HEARSAY])  # in `Town.events` order


class Minds(NamedTuple):
    stream: Stream
    question: jax.Array  # int32[lives, slots]: the latest question from introspection
    strategy: jax.Array  # int32[lives, slots]: the latest answer
    news: jax.Array  # the phrase that the talk action would say, or 0
    heading: jax.Array  # the destination at the last observation
    attention: jax.Array  # float32[lives, width]: the retrieval query, a sum of the observation's embeddings


class Introspection(NamedTuple):
    prompt: jax.Array  # the prompt of the self-score
    score: jax.Array  # from 1 to 5, or 0 for the dead
    question: Thought
    answer: Thought
    changed: jax.Array  # bool: the answer replaced another strategy


class Crowd(NamedTuple):
    town: Town
    settings: MindSettings
    model: MindModel
    thinker: Thinker
    embeddings: jax.Array  # float32[phrases, width], under the current policy weights

    @classmethod
    def of(cls, town: Town, settings: MindSettings, model: MindModel) -> "Crowd":
        phrases = jnp.arange(len(town.phrases))[:, None]
        embeddings = model.embed(phrases) if settings.memory else jnp.zeros((len(phrases), 1))
        return cls(town, settings, model, make_thinker(settings, model, town.words, embeddings), embeddings)

    def newborn(self, worlds: TownState) -> Minds:
        slots, width = self.settings.slots, self.embeddings.shape[1]
        blank, stream = jnp.zeros(slots, jnp.int32), Stream.empty(self.settings.capacity, slots, width)
        one = Minds(stream, blank, blank, jnp.int32(0), jnp.int32(len(self.town.layout.places)), jnp.zeros(width))
        return self.notice(jax.tree.map(lambda x: jnp.broadcast_to(x, (worlds.alive.size, *x.shape)), one), worlds)

    def notice(self, minds: Minds, worlds: TownState) -> Minds:
        view = by_life(jax.vmap(self.town.perceive)(worlds))
        events = self.town.events(view, minds.heading)
        seen, heard = events[2:]
        news = jnp.where(seen != 0, seen, jnp.where(heard != 0, heard, minds.news * self.settings.memory))
        minds = minds._replace(news=news, heading=view.heading)
        if not self.settings.memory:
            return minds

        def store(minds: Minds, event: tuple[jax.Array, jax.Array]) -> tuple[Minds, None]:
            return self._remember_phrase(minds, worlds, *event), None

        minds, _ = jax.lax.scan(store, minds, (jnp.stack(events), jnp.asarray(_EVENTS)))
        place, heading = jnp.asarray(self.town.words.place), jnp.asarray(self.town.words.heading)
        perceived = jnp.stack([place[view.place], heading[view.heading], seen, heard])
        return minds._replace(attention=self.embeddings[perceived].sum(axis=0))

    def act(self, minds: Minds, worlds: TownState, noise: jax.Array) -> tuple[Minds, Decision]:
        words = self.town.words
        minds, prompt = self._prompt(minds, worlds, minds.attention, worlds.alive.ravel(), words.action_cue)
        return minds, self.model.choose(prompt, jnp.asarray(words.actions), noise)

    def reflect(self, minds: Minds, worlds: TownState, noise: jax.Array) -> tuple[Minds, Thought]:
        """Where accumulated importance exceeds `reflect_after`, retrieve related memories and store an insight."""
        words, stream = self.town.words, minds.stream
        due = worlds.alive.ravel() & (stream.unreflected > self.settings.reflect_after)
        minds, prompt = self._prompt(minds, worlds, stream.gist, due, words.insight_cue)
        insight = self.thinker.think(prompt, words.insights, noise)
        stream = self._remember(minds, worlds, insight.text, insight.embedding, memory.INSIGHT).stream
        stream = stream._replace(unreflected=stream.unreflected * ~due, gist=stream.gist * ~due[:, None])
        return minds._replace(stream=stream), insight

    def introspect(self, minds: Minds, worlds: TownState, noise: jax.Array) -> tuple[Minds, Introspection]:
        """Score progress toward the goal. If it is low, ask a question, and answer it with a new strategy."""
        words, alive, meta = self.town.words, worlds.alive.ravel(), memory.META_THOUGHT
        goal = jnp.broadcast_to(self.embeddings[words.goal], minds.attention.shape)
        minds, scored = self._prompt(minds, worlds, goal, alive, words.score_cue)
        score = alive * self.thinker.score(scored, noise[0])
        minds = self._remember_phrase(minds, worlds, alive * jnp.asarray(words.scores.sentences)[score - 1], meta)

        low = alive & (score <= self.settings.low_score)
        prompt = scored.at[:, -1].set(words.question_cue) * low[:, None]
        question = self.thinker.think(prompt, words.questions, noise[1])
        minds = minds._replace(question=jnp.where(low[:, None], question.text, minds.question))
        minds, prompt = self._prompt(minds, worlds, question.embedding, low, words.answer_cue)
        answer = self.thinker.think(prompt, words.answers, noise[2])

        for thought in (question, answer):
            minds = self._remember(minds, worlds, thought.text, thought.embedding, meta)
        revised = answer.text.any(axis=-1)  # a free thought may be empty
        changed = revised & minds.strategy.any(axis=-1) & (answer.text != minds.strategy).any(axis=-1)
        minds = minds._replace(strategy=jnp.where(revised[:, None], answer.text, minds.strategy))
        return minds, Introspection(scored, score, question, answer, changed)

    def _prompt(
        self, minds: Minds, worlds: TownState, query: jax.Array, wanted: jax.Array, cue: int
    ) -> tuple[Minds, jax.Array]:
        """Build prompts with the memories that `query` retrieves. Rows not `wanted` get a blank prompt."""
        town, stream = self.town, minds.stream
        recalled = jnp.zeros((len(wanted), town.recalled, self.settings.slots), jnp.int32)
        if self.settings.memory:
            after, recalled = jax.vmap(memory.retrieve, (0, 0, None, None))(
                stream, query, worlds.steps[0], town.recalled
            )
            stream = stream._replace(accessed=jnp.where(wanted[:, None], after.accessed, stream.accessed))
        texts = (text.reshape(*worlds.alive.shape, -1) for text in (recalled, minds.question, minds.strategy))
        prompt = by_life(jax.vmap(lambda *own: town.prompt(*own, cue))(worlds, *texts))  # type: ignore[call-arg]
        return minds._replace(stream=stream), prompt * wanted[:, None]

    def _remember_phrase(self, minds: Minds, worlds: TownState, phrase: jax.Array, kind: jax.Array | int) -> Minds:
        text = jnp.pad(phrase[:, None], [(0, 0), (0, self.settings.slots - 1)])
        return self._remember(minds, worlds, text, self.embeddings[phrase], kind)

    def _remember(
        self, minds: Minds, worlds: TownState, text: jax.Array, embedding: jax.Array, kind: jax.Array | int
    ) -> Minds:
        new = Memory(text, jnp.full(len(text), kind, jnp.int32), embedding)
        return minds._replace(stream=jax.vmap(memory.remember, (0, 0, None))(minds.stream, new, worlds.steps[0]))


def by_life(tree: Any) -> Any:
    """[worlds, people, ...] as [lives, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
