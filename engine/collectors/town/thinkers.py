"""The ways to generate thoughts, behind one interface. Every array has a leading [lives] axis."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from magellax.engine.collectors.town.model import Decision, MindModel
from magellax.engine.collectors.town.settings import MindSettings
from magellax.envs.town.words import SCORES, Choices, Words


class Thought(NamedTuple):
    text: jax.Array  # int32[lives, slots], blank where the prompt is blank
    embedding: jax.Array
    decision: Decision  # the choice that the learner may train on


class Thinker(Protocol):
    """Generates thoughts. `noise` is Gumbel noise [lives, choices], so samples depend on neither batch nor devices."""

    def score(self, prompt: jax.Array, noise: jax.Array) -> jax.Array:
        """Rate progress from 1 to 5, as int32[lives]."""

    def think(self, prompt: jax.Array, choices: Choices, noise: jax.Array) -> Thought:
        """Generate an insight, a question or an answer. `choices` are the scenario's phrases for it."""


def score_of(chance: jax.Array) -> jax.Array:
    """Map a success probability to a score. Each point halves the risk: 2 starts at 1/2, 3 at 3/4, and 5 at 15/16.

    With equal bins, an agent that survives half its episodes would never score low, as the probability only rises.
    """
    return 1 + (1 - chance[:, None] <= 0.5 ** jnp.arange(1, SCORES)).sum(axis=1)


class Composed(NamedTuple):
    """The policy picks a phrase as it picks an action. The score comes from the competence head's prediction."""

    model: MindModel
    embeddings: jax.Array  # [phrases, width]

    def score(self, prompt: jax.Array, noise: jax.Array) -> jax.Array:
        return score_of(self.model.success_probability(prompt))

    def think(self, prompt: jax.Array, choices: Choices, noise: jax.Array) -> Thought:
        decision = self.model.choose(prompt, jnp.asarray(choices.candidates), noise)
        sentence = jnp.asarray(choices.sentences)[decision.action] * prompt.any(axis=-1)
        return Thought(sentence[:, None], self.embeddings[sentence], decision)


class Random(NamedTuple):
    """The control: it draws the same phrases and scores uniformly, ignoring the prompt."""

    embeddings: jax.Array

    def score(self, prompt: jax.Array, noise: jax.Array) -> jax.Array:
        return 1 + noise[:, :SCORES].argmax(axis=-1)

    def think(self, prompt: jax.Array, choices: Choices, noise: jax.Array) -> Thought:
        drawn = noise[:, : len(choices.sentences)].argmax(axis=-1)
        sentence = jnp.asarray(choices.sentences)[drawn] * prompt.any(axis=-1)
        return Thought(sentence[:, None], self.embeddings[sentence], Decision.none(prompt, choices.candidates))


class Free(NamedTuple):
    """A pretrained model writes free text, and scores with its likeliest digit. Neither is trained."""

    model: MindModel
    words: Words
    tokens: int

    def score(self, prompt: jax.Array, noise: jax.Array) -> jax.Array:
        return 1 + self.model.choose(prompt, jnp.asarray(self.words.scores.candidates), 0 * noise).action

    def think(self, prompt: jax.Array, choices: Choices, noise: jax.Array) -> Thought:
        text = self.model.write(prompt, self.tokens, len(self.words.phrases))
        return Thought(text, self.model.embed(text), Decision.none(prompt, choices.candidates))


def make_thinker(settings: MindSettings, model: MindModel, words: Words, embeddings: jax.Array) -> Thinker:
    if settings.thoughts == "free":
        return Free(model, words, settings.thought_tokens)
    return Random(embeddings) if settings.thoughts == "random" else Composed(model, embeddings)
