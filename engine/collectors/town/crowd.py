"""Batched town agents: perception, action (System 1), reflection and introspection (System 2).

A `TownState` has a leading [worlds] axis. Other arrays have [lives], which is [worlds, people] flattened.
A `noise` is Gumbel noise [lives, choices], so that samples depend on neither the batch nor the devices.
"""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from magellax.engine.buffers import flattened
from magellax.engine.collectors.base import Actor
from magellax.engine.collectors.town import memory, model
from magellax.engine.collectors.town.habits import Habit, open_actions
from magellax.engine.collectors.town.memory import Memory, Stream
from magellax.engine.collectors.town.model import Decision
from magellax.engine.collectors.town.settings import MindSettings
from magellax.envs.town import Town
from magellax.envs.town.rules import EARSHOT, TALK, TownState, look_up
from magellax.envs.town.words import SCORES, Choices

_EVENTS = np.array([memory.PLACE, memory.DECISION, memory.SIGHTING, memory.HEARSAY])  # in `Town.events` order


class Minds(NamedTuple):
    stream: Stream
    question: jax.Array  # int32[lives, slots]: the latest question from introspection
    strategy: jax.Array  # int32[lives, slots]: the latest answer
    news: jax.Array  # the phrase that the talk action would say, or 0
    heading: jax.Array  # the destination at the last observation
    attention: jax.Array  # float32[lives, width]: the retrieval query, a sum of the observation's embeddings
    insight: jax.Array  # int32[lives, slots]: the latest, if thoughts are kept apart
    habit: Habit
    patience: jax.Array  # the steps until System 2 is due, or -1 after news


class Thought(NamedTuple):
    text: jax.Array  # int32[lives, slots], blank where the prompt is blank
    embedding: jax.Array
    decision: Decision  # the choice that the learner may train on


class Introspection(NamedTuple):
    prompt: jax.Array  # the prompt of the self-score
    score: jax.Array  # from 1 to 5, or 0 for none
    question: Thought
    answer: Thought
    changed: jax.Array  # bool: the answer replaced another strategy


class Crowd(NamedTuple):
    town: Town
    settings: MindSettings
    actor: Actor
    embeddings: jax.Array  # float32[phrases, width], under the current policy weights

    @classmethod
    def of(cls, actor: Actor, settings: MindSettings) -> "Crowd":
        phrases = jnp.arange(len(actor.env.phrases))[:, None]
        embeddings = model.embed(actor, phrases) if settings.memory else jnp.zeros((len(phrases), 1))
        return cls(cast(Town, actor.env), settings, actor, embeddings)

    def newborn(self, worlds: TownState) -> Minds:
        slots, width = self.settings.slots, self.embeddings.shape[1]
        blank, stream = jnp.zeros(slots, jnp.int32), Stream.empty(self.settings.capacity, slots, width)
        zero, nowhere = jnp.int32(0), jnp.int32(len(self.town.layout.places))
        one = Minds(stream, blank, blank, zero, nowhere, jnp.zeros(width), blank, Habit.none(), zero)
        return self.notice(jax.tree.map(lambda x: jnp.broadcast_to(x, (worlds.alive.size, *x.shape)), one), worlds)

    def notice(self, minds: Minds, worlds: TownState) -> Minds:
        view = flattened(jax.vmap(self.town.perceive)(worlds))
        events = self.town.events(view, minds.heading)
        seen, heard = events[2:]
        news = jnp.where(seen != 0, seen, jnp.where(heard != 0, heard, minds.news * self.settings.memory))
        habit = minds.habit.noticing(self.town, view, worlds.steps[0], self.settings.close)
        minds = minds._replace(news=news, heading=view.heading, habit=habit)
        if not self.settings.memory:
            return minds
        learned = [jax.vmap(memory.is_new)(minds.stream, self._as_text(phrase)) for phrase in (seen, heard)]
        minds = minds._replace(patience=jnp.where(learned[0] | learned[1], -1, minds.patience - (minds.patience > 0)))

        def store(minds: Minds, event: tuple[jax.Array, jax.Array]) -> tuple[Minds, None]:
            return self._remember_phrase(minds, worlds, *event), None

        minds, _ = jax.lax.scan(store, minds, (jnp.stack(events), jnp.asarray(_EVENTS)))
        place, heading = jnp.asarray(self.town.words.place), jnp.asarray(self.town.words.heading)
        perceived = jnp.stack([place[view.place], heading[view.heading], seen, heard])
        return minds._replace(attention=self.embeddings[perceived].sum(axis=0))

    def informed(self, minds: Minds, before: TownState, after: TownState) -> jax.Array:
        """float32[lives]: the listeners for whom each one's talk in this step was new. Speakers nearby share one."""
        shape = before.alive.shape
        talked = before.alive & (minds.habit.action.reshape(shape) == TALK)
        said = talked * self._speech(minds, before)
        new = jax.vmap(memory.is_new)(minds.stream, self._as_text(after.heard.ravel())).reshape(shape)
        near = look_up(self.town.layout.distance, before.people[..., None], before.people[:, None]) <= EARSHOT
        told = near & new[:, None] & (said[..., None] == after.heard[:, None])  # [worlds, speakers, listeners]
        return (told / jnp.maximum(told.sum(axis=1, keepdims=True), 1)).sum(axis=-1).ravel()

    def act(self, minds: Minds, worlds: TownState, noise: jax.Array) -> tuple[Minds, Decision]:
        """Set `Habit.action`. The model decides unless a habit carries the last one on, or there is no choice."""
        words, habit, alive = self.town.words, minds.habit, worlds.alive.ravel()
        speech, candidates = self._speech(minds, worlds).ravel(), jnp.asarray(words.actions)
        choosing = deciding = alive & (habit.steps_left == 0)
        action = habit.action * alive
        if self.settings.steering:
            view, unsaid = flattened(jax.vmap(self.town.perceive)(worlds)), (speech != 0) & (speech != habit.shared)
            offered = open_actions(self.town, minds.strategy[:, 0], view, unsaid, self.settings.close)
            deciding &= (offered.sum(axis=1) > 1) | (worlds.steps[0] == 0)  # a life's rewards need a first decision
            action, candidates = jnp.where(choosing, offered.argmax(axis=1), action), candidates * offered[..., None]
        minds, prompt = self._prompt(minds, worlds, minds.attention, deciding, words.action_cue)
        decision = model.choose(self.actor, prompt, candidates, noise)
        action = jnp.where(deciding, decision.action, action)
        return minds._replace(habit=habit.after(action, choosing, speech, self.settings.habit)), decision

    def reflect(self, minds: Minds, worlds: TownState, noise: jax.Array) -> tuple[Minds, Thought]:
        """Where accumulated importance exceeds `reflect_after`, retrieve related memories and store an insight."""
        words, stream = self.town.words, minds.stream
        due = worlds.alive.ravel() & (stream.unreflected > self.settings.reflect_after)
        minds, prompt = self._prompt(minds, worlds, stream.gist, due, words.insight_cue)
        insight = self._think(prompt, words.insights, noise)
        if self.settings.thoughts_apart:
            minds = minds._replace(insight=jnp.where(due[:, None], insight.text, minds.insight))
        else:
            minds = self._remember(minds, worlds, insight.text, insight.embedding, memory.INSIGHT)
        stream = minds.stream
        stream = stream._replace(unreflected=stream.unreflected * ~due, gist=stream.gist * ~due[:, None])
        return minds._replace(stream=stream), insight

    def introspect(self, minds: Minds, worlds: TownState, noise: jax.Array) -> tuple[Minds, Introspection]:
        """Score progress toward the goal. When the `trigger` fires, ask a question and answer with a strategy."""
        words, settings, alive = self.town.words, self.settings, worlds.alive.ravel()
        due, has_news = alive & (minds.patience <= 0), (minds.patience < 0) & (settings.patience is not None)
        aimless = ~minds.strategy.any(axis=-1) & (settings.steering or settings.judged == "strategy")
        minds = minds._replace(patience=jnp.where(due, settings.patience or 0, minds.patience))
        goal = jnp.broadcast_to(self.embeddings[words.goal], minds.attention.shape)
        minds, scored = self._prompt(minds, worlds, goal, due, words.score_cue)
        judges = due & ~(aimless & (settings.judged == "strategy"))
        score = judges * self._score(scored * judges[:, None], noise[0])
        if not settings.thoughts_apart:
            sentence = judges * jnp.asarray(words.scores.sentences)[score - 1]
            minds = self._remember_phrase(minds, worlds, sentence, memory.META_THOUGHT)

        if settings.random_rate is not None:
            lucky = jnp.exp(-jnp.exp(-noise[0, :, -1])) < settings.random_rate  # Gumbel's CDF
            low = (due if settings.trigger == "coin" else alive) & (aimless | lucky)
            minds, prompt = self._prompt(minds, worlds, goal, low, words.question_cue)
        else:
            low = due & ((score <= settings.low_score) | aimless | (has_news & (settings.trigger == "news")))
            prompt = scored.at[:, -1].set(words.question_cue) * low[:, None]
        question = self._think(prompt, words.questions, noise[1])
        minds = minds._replace(question=jnp.where(low[:, None], question.text, minds.question))
        minds, prompt = self._prompt(minds, worlds, question.embedding, low, words.answer_cue)
        answer = self._think(prompt, self._answers(minds, worlds), noise[2])

        for thought in () if settings.thoughts_apart else (question, answer):
            minds = self._remember(minds, worlds, thought.text, thought.embedding, memory.META_THOUGHT)
        revised = answer.text.any(axis=-1)  # a free thought may be empty
        changed = revised & minds.strategy.any(axis=-1) & (answer.text != minds.strategy).any(axis=-1)
        strategy = jnp.where(revised[:, None], answer.text, minds.strategy)
        habit = minds.habit._replace(steps_left=minds.habit.steps_left * (strategy == minds.strategy).all(axis=-1))
        minds = minds._replace(strategy=strategy, habit=habit)
        return minds, Introspection(scored, score, question, answer, changed)

    def _score(self, prompt: jax.Array, noise: jax.Array) -> jax.Array:
        """Rate progress from 1 to 5, as int32[lives]."""
        if self.settings.thoughts == "random":
            return 1 + noise[:, :SCORES].argmax(axis=-1)
        if self.settings.thoughts == "free":  # the model's likeliest digit
            return 1 + model.choose(self.actor, prompt, self.town.words.scores.candidates, 0 * noise).action
        return model.score_of(model.success_probability(self.actor, prompt), self.settings.judged)

    def _think(self, prompt: jax.Array, choices: Choices, noise: jax.Array) -> Thought:
        """Form an insight, a question or an answer. Only one that is chosen among the scenario's phrases is trained."""
        decision = Decision.none(prompt, choices.candidates)
        if self.settings.thoughts == "free":
            text = model.write(self.actor, prompt, self.settings.thought_tokens)
            return Thought(text, model.embed(self.actor, text), decision)
        if self.settings.thoughts == "random":
            choice = noise[:, : len(choices.sentences)].argmax(axis=-1)
        else:
            decision = model.choose(self.actor, prompt, choices.candidates, noise)
            choice = decision.action
        sentence = jnp.asarray(choices.sentences)[choice] * prompt.any(axis=-1)
        return Thought(sentence[:, None], self.embeddings[sentence], decision)

    def _answers(self, minds: Minds, worlds: TownState) -> Choices:
        """The possible strategies, each after the weightiest fact about its place if System 2 is `weighing`."""
        words = self.town.words
        if not self.settings.weighing:
            return words.answers
        facts = jax.vmap(memory.best_of, (0, None, None))(minds.stream, words.facts_about, worlds.steps[0])
        hosting = jax.vmap(self.town.hosting)(worlds).reshape(-1, 1)  # a host knows of the party without having heard
        invitation = jnp.asarray(words.invitation)[hosting]
        facts = jnp.where((invitation != 0) & (hosting == jnp.arange(facts.shape[1])), invitation, facts)
        options = jnp.broadcast_to(words.answers.candidates, (len(facts), *words.answers.candidates.shape))
        by_person: Any = jnp.concatenate([facts[..., None], options], axis=-1)  # [lives, answers, slots]
        return words.answers._replace(candidates=by_person)

    def _speech(self, minds: Minds, worlds: TownState) -> jax.Array:
        return jax.vmap(self.town.speech)(worlds, minds.news.reshape(worlds.alive.shape))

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
        question = minds.question
        if self.settings.thoughts_apart:  # the question while it is being answered, and otherwise the insight
            answering = cue == town.words.answer_cue
            recalled = jnp.concatenate([recalled, minds.insight[:, None] * (not answering)], axis=1)
            question *= answering
        texts = (text.reshape(*worlds.alive.shape, -1) for text in (recalled, question, minds.strategy))
        prompt = flattened(jax.vmap(partial(town.prompt, cue=cue, close=self.settings.close))(worlds, *texts))
        return minds._replace(stream=stream), prompt * wanted[:, None]

    def _remember_phrase(self, minds: Minds, worlds: TownState, phrase: jax.Array, kind: jax.Array | int) -> Minds:
        return self._remember(minds, worlds, self._as_text(phrase), self.embeddings[phrase], kind)

    def _as_text(self, phrase: jax.Array) -> jax.Array:
        return jnp.pad(phrase[:, None], [(0, 0), (0, self.settings.slots - 1)])

    def _remember(
        self, minds: Minds, worlds: TownState, text: jax.Array, embedding: jax.Array, kind: jax.Array | int
    ) -> Minds:
        new = Memory(text, jnp.full(len(text), kind, jnp.int32), embedding)
        return minds._replace(stream=jax.vmap(memory.remember, (0, 0, None))(minds.stream, new, worlds.steps[0]))
