"""A model of your own: a GRU in Flax, which reads the prompt once and then each action.

PYTHONPATH=examples magellax train --env paint_shop:PaintShop --model recurrent:Recurrent --backbone.width 32
"""

from collections.abc import Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp

from magellax.models import PAD, Cost, Scored


@dataclass(frozen=True)
class Words:
    """A token for each word of the environment, and the token 0 for any other."""

    known: tuple[str, ...]
    prefix = suffix = ()

    def encode(self, text: str) -> list[int]:
        return [self.known.index(word) + 1 if word in self.known else 0 for word in text.split()]


class Reader(nn.Module):
    """Everything that trains."""

    width: int

    def setup(self) -> None:
        self.cell, self.head = nn.GRUCell(self.width), nn.Dense(1)

    def read(self, table: jax.Array, state: jax.Array, tokens: jax.Array) -> jax.Array:
        """The state [..., width] after tokens [..., length]. Padding leaves it as it is."""

        def step(cell: nn.GRUCell, state: jax.Array, token: jax.Array) -> tuple[jax.Array, None]:
            return jnp.where(token[..., None] == PAD, state, cell(state, table[token])[0]), None

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(self.cell, state, jnp.moveaxis(tokens, -1, 0))[0]

    def embed(self, table: jax.Array, prompt: jax.Array) -> jax.Array:
        return self.read(table, jnp.zeros((len(prompt), self.width)), prompt)

    def __call__(self, table: jax.Array, prompt: jax.Array, candidates: jax.Array) -> Scored:
        start = jnp.repeat(self.embed(table, prompt)[:, None], candidates.shape[1], axis=1)
        hidden = self.read(table, start, candidates)  # [batch, candidates, width]
        return Scored(self.head(hidden)[..., 0], hidden)


@dataclass(frozen=True)
class RecurrentBackbone:
    """The structure, with no weights. `frozen` is the table of word vectors, and `adapters` the reader's parameters."""

    width: int
    tokenizer: Words

    def init_adapters(self, frozen: jax.Array, key: jax.Array) -> dict:
        return dict(Reader(self.width).init(key, frozen, jnp.zeros((1, 1), int), jnp.zeros((1, 1, 1), int)))

    def score(self, frozen: jax.Array, adapters: dict, prompt: jax.Array, candidates: jax.Array) -> Scored:
        return Reader(self.width).apply(adapters, frozen, prompt, candidates)

    def embed(self, frozen: jax.Array, adapters: dict, prompt: jax.Array) -> jax.Array:
        return Reader(self.width).apply(adapters, frozen, prompt, method="embed")

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        tokens = prompt_tokens + candidates * candidate_tokens
        flops = tokens * 12 * self.width**2  # a GRU has six square matrices
        return Cost(flops, 2 * flops, tokens * 8 * self.width * 4)


@dataclass(frozen=True)
class Recurrent:
    """What `--model` names. Each field is a flag."""

    width: int = 48
    """The size of the GRU's state."""

    def load(self, phrases: Sequence[str]) -> tuple[RecurrentBackbone, jax.Array]:
        words = Words(tuple(sorted({word for phrase in phrases for word in phrase.split()})))
        vectors = jax.random.normal(jax.random.key(0), (len(words.known) + 1, self.width))  # the same in every run
        return RecurrentBackbone(self.width, words), vectors
