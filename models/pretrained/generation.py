"""A transformer that writes: it samples completions, and gives their log-probabilities for training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.backbone import Cost, Weights, check_tokens
from magellax.models.device import Device, Kernel
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.branches import attention_weights, read_tree
from magellax.models.pretrained.cache import Cache, Stem, read_next
from magellax.models.pretrained.cost import AttentionWeights
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing, dense
from magellax.models.pretrained.sampling import write
from magellax.models.pretrained.transformer import Inputs, Transformer
from magellax.models.pretrained.vocabulary import masked_logits
from magellax.models.writing import Completions, Sampling, draw_tokens

_KEYS_APART = 2**16  # between the completions of a group, which each fold their slots into the prompt's key


class Generator:
    """Implements `Writes` for a backbone that is a `Transformer`."""

    architecture: Architecture
    device: Device
    dtype: str
    kernel: Kernel = "plain"
    tokenizer: Any

    def bind(self, frozen: Weights, adapters: Weights) -> Transformer:
        raise NotImplementedError

    def text_cost(self, prompt_tokens: int, tokens: int, weights: AttentionWeights) -> Cost:
        """Estimates the cost of the log-probabilities of so many tokens after a prompt."""
        raise NotImplementedError

    def packing(self, stem: jax.Array, branches: jax.Array, *, causal: bool = True) -> Packing:
        """Gives rows to stem[batch, slots] and then branches[batch, group, slots].

        Branches that start alike may share rows, and so may stems if they are `causal`: read from their start alone.
        """
        return dense(jnp.concatenate([stem, branches.reshape(len(stem), -1)], axis=1) != PAD)

    def log_normalisers(self, rows: jax.Array, head: jax.Array, packing: Packing) -> jax.Array:
        """Returns float32[rows], the log-sum-exp of each row's logits."""
        return jax.nn.logsumexp(masked_logits(rows, head, self.known), axis=-1)

    @property
    def width(self) -> int:
        return self.architecture.width

    @property
    def known(self) -> np.ndarray | None:
        """A model often has spare rows in its head, to round its size. They stand for no text, and get no chance."""
        known = np.pad(self.tokenizer.known, (0, self.architecture.vocabulary - len(self.tokenizer.known)))
        return None if known.all() else known

    def sample(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, keys: jax.Array, group: int, sampling: Sampling
    ) -> Completions:
        """See `Writes`. An empty prompt gets no completion."""
        check_tokens(prompt)
        model = self.bind(jax.lax.stop_gradient(frozen), adapters)
        states, stem = self._read(model, prompt, jnp.zeros((len(prompt), 1, 0), jnp.int32))
        head, variables = model.head, model.variables
        # A step has few rows, so its time goes with its number of kernels.
        _, joined = model.decoder.scan(lambda layer, _: (None, layer.attention.joined()), None)
        # Fusing pays for many rows, and a step has one for each completion.
        read = nn.apply(read_next, Transformer(replace(model.config, fused=False, remat=False)))

        def draw(logits: jax.Array, completion: jax.Array, slot: Any, banned: Sequence[int] = ()) -> Completions:
            own = jax.vmap(jax.random.fold_in)(keys[completion // group], completion % group * _KEYS_APART + slot)
            return draw_tokens(logits, own, sampling, self.known, banned)

        def logits(states: jax.Array) -> jax.Array:
            return matmul("rw,vw->rv", self._scaled(states, sampling.temperature or 1), head, jnp.float32)

        def step(cache: Cache, tokens: jax.Array, slot: jax.Array, size: int) -> tuple[Completions, Cache]:
            states, cache = read(variables, joined, stem, cache, tokens, slot, size)
            return draw(logits(states), cache.packing.slot, slot + 1), cache

        packing = dense(jnp.ones((len(prompt), group), bool))
        banned = () if sampling.may_be_empty else sampling.stops
        first = draw(jnp.repeat(logits(states[:, 0, 0]), group, axis=0), packing.slot, 0, banned)
        first = first._replace(tokens=jnp.where(jnp.repeat(prompt[:, 0] != PAD, group), first.tokens, PAD))
        return write(step, first, partial(Cache.empty, stem, packing), sampling, self.device)

    def log_probabilities(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, completions: jax.Array, temperature: float = 1.0
    ) -> jax.Array:
        """See `Writes`."""
        check_tokens(prompt, completions)
        states, head = self.states(frozen, adapters, prompt, all_but_last(completions))
        tokens = completions.reshape(len(prompt), -1)
        packing = self.packing(tokens, completions[..., :0], causal=False)
        rows = packing.to_rows(self._scaled(states, temperature).reshape(*tokens.shape, -1))
        rows = rows.astype(head.dtype).astype(jnp.float32)  # as the product with the head rounds them
        chosen = (rows * head[jnp.maximum(packing.to_rows(tokens), 0)]).sum(axis=-1)
        found = packing.to_slots(chosen - self.log_normalisers(rows, head, packing))
        return jnp.where(completions == PAD, 0, found.reshape(completions.shape))

    def states(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, branches: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the final states [prompts, branches, 1 + tokens, width], from the prompt's last on, and the head."""
        model = self.bind(jax.lax.stop_gradient(frozen), adapters)
        return self._read(model, prompt, branches)[0], model.head

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        """Returns the state from which a completion would start."""
        check_tokens(prompt)
        return self.states(frozen, adapters, prompt, jnp.zeros((len(prompt), 1, 0), jnp.int32))[0][:, 0, 0]

    def completion_cost(self, prompt_tokens: int, group: int, tokens: int) -> Cost:
        """See `Writes`."""
        weights = attention_weights(self.architecture, self.kernel, prompt_tokens, max(tokens - 1, 0))
        whole, prompt = (self.text_cost(prompt_tokens, count, weights) for count in (tokens, 0))
        cost = Cost(*(both - shared * (1 - 1 / group) for both, shared in zip(whole, prompt, strict=True)))
        # For cuDNN, one layer copies the prompt's queries, keys, values and outputs, and their gradients.
        arch = self.architecture
        copied = 4 * (arch.heads + arch.key_heads) * arch.head_width * jnp.dtype(self.dtype).itemsize * prompt_tokens
        return cost._replace(backward_bytes=cost.backward_bytes + copied * (weights == "unformed"))

    def sampling_bytes(self, tokens: int) -> float:
        """See `Writes`. Half the cache is held twice as the rows halve, and the logits several times."""
        arch = self.architecture
        cache = 2 * arch.decoder_layers * arch.key_heads * arch.head_width * tokens * jnp.dtype(self.dtype).itemsize
        return 1.5 * cache + 16 * arch.vocabulary

    def _read(self, model: Transformer, prompt: jax.Array, branches: jax.Array) -> tuple[jax.Array, Stem]:
        """Returns `states`, and the stem that the branches continue."""
        arch, prompts, encoded = self.architecture, len(prompt), None
        if arch.encoder_layers:  # it attends under a mask of padding, which only the plain kernel takes
            model = Transformer(replace(model.config, kernel="plain")).bind(model.variables)
            packing = self.packing(prompt, branches[..., :0], causal=False)
            encoded = model.encode(Inputs(prompt, packing, np.arange(prompt.shape[1]))), packing
            prompt = jnp.full((prompts, 1), arch.start_token)
        lengths, before = (prompt != PAD).sum(axis=-1), prompt.shape[1]
        packing = self.packing(prompt, branches, causal=encoded is None)
        rows, cached = read_tree(model, prompt, branches, packing, encoded)
        slots, width = packing.to_slots(rows), rows.shape[-1]
        last = slots[jnp.arange(prompts), jnp.maximum(lengths - 1, 0)]
        last = jnp.broadcast_to(last[:, None, None], (*branches.shape[:2], 1, width))
        states = jnp.concatenate([last, slots[:, before:].reshape(*branches.shape, width)], axis=2)
        return states, Stem(cached, lengths, encoded)

    def _scaled(self, states: jax.Array, temperature: float) -> jax.Array:
        return states * (self.architecture.logit_scale / temperature)


def all_but_last(tokens: jax.Array) -> jax.Array:
    """Drops the last token of each row, whose state would predict nothing."""
    return jnp.where(tokens[..., 1:] == PAD, PAD, tokens[..., :-1])


def generate(
    backbone: Generator, frozen: Weights, adapters: Weights, prompt: jax.Array, tokens: int, stops: Sequence[int] = ()
) -> jax.Array:
    """Greedily decodes int32[batch, tokens] after prompt[batch, slots].

    A row ends before the first of `stops`, and PAD fills the rest. It never starts with one, as under transformers'
    `min_new_tokens=1`: a model often puts its reply on a new line.
    """
    greedy = Sampling(tokens, temperature=0, stops=tuple(stops), may_be_empty=False)
    written = backbone.sample(frozen, adapters, prompt, jax.random.split(jax.random.key(0), len(prompt)), 1, greedy)
    return jnp.where(jnp.isin(written.tokens, np.array(stops, np.int32)), PAD, written.tokens)[:, 0]
