"""Sampling completions in one compiled loop, and their log-probabilities for training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED
from magellax.models.backbone import Cost, Weights, check_tokens
from magellax.models.device import Device
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.blocks import map_rows
from magellax.models.pretrained.cache import KV, Stem, empty_cache, read_branches, read_next, with_slots
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing, dense
from magellax.models.pretrained.transformer import Inputs, Transformer
from magellax.models.writing import Completions, Sampling, choose_tokens

_STRIDE = 32  # tokens between an accelerator's checks for the end, as each check waits for the host


class _Loop(NamedTuple):
    written: Completions
    cache: KV
    length: jax.Array  # the tokens written so far


class Generator:
    """Implements `Writes` for a backbone that is a `Transformer`."""

    architecture: Architecture
    device: Device
    dtype: str
    tokenizer: Any

    def bind(self, frozen: Weights, adapters: Weights) -> Transformer:
        raise NotImplementedError

    def text_cost(self, prompt_tokens: int, tokens: int) -> Cost:
        """Estimates the cost of the log-probabilities of so many tokens after a prompt."""
        raise NotImplementedError

    def packing(self, tokens: jax.Array, *, prompts: bool = False) -> Packing:
        """Gives rows to tokens[batch, slots]. Those of `prompts` are read causally, from the first."""
        return dense(tokens != PAD)

    def sample(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, keys: jax.Array, group: int, sampling: Sampling
    ) -> Completions:
        """See `Writes`. The loop ends when every completion has, and an empty prompt gets none."""
        check_tokens(prompt)
        model, limit = self._unbound(frozen, adapters), sampling.max_tokens
        stem, last = model(self._read_prompts, prompt)
        stride = min(_STRIDE, max(limit - 1, 1)) if self.device.is_accelerator else 1
        slots = 1 + -(-(limit - 1) // stride) * stride
        is_stop = np.isin(np.arange(self.architecture.vocabulary), sampling.stops)

        def write(written: Completions, slot: Any, states: jax.Array, going: jax.Array, banned: Any) -> Completions:
            logits = self._logits(self._scaled(states, sampling.temperature or 1), model.head)
            log_policy = jax.nn.log_softmax(logits)  # [prompts, group, vocabulary]
            allowed = log_policy if banned is None else jax.nn.log_softmax(jnp.where(banned, MASKED, logits))
            choose = jax.vmap(lambda rows, key: choose_tokens(rows, jax.random.fold_in(key, slot), sampling))
            token = choose(allowed, keys)
            chosen = jnp.take_along_axis(log_policy, token[..., None], axis=-1)[..., 0]
            entropy = -(jnp.exp(log_policy) * log_policy).sum(axis=-1)
            new = Completions(jnp.where(going, token, PAD), jnp.where(going, chosen, 0), jnp.where(going, entropy, 0))
            return jax.tree.map(lambda whole, part: whole.at[..., slot].set(part), written, new)

        def going(loop: _Loop) -> jax.Array:
            token = loop.written.tokens[..., loop.length - 1]
            return (token != PAD) & ~jnp.isin(token, np.array(sampling.stops, np.int32)) & (loop.length < limit)

        def step(_: Any, loop: _Loop) -> _Loop:
            states, cache = model.step(stem, loop.cache, loop.written.tokens[..., loop.length - 1], loop.length - 1)
            return _Loop(write(loop.written, loop.length, states, going(loop), None), cache, loop.length + 1)

        zeros = jnp.zeros((len(prompt), group, slots))
        first = jnp.broadcast_to(last[:, None], (len(prompt), group, last.shape[-1]))
        blank = Completions(jnp.full(zeros.shape, PAD, jnp.int32), zeros, zeros)
        written = write(blank, 0, first, prompt[:, :1] != PAD, None if sampling.may_be_empty else is_stop)
        loop = _Loop(written, empty_cache(stem, group), jnp.int32(1))
        for size in _cache_sizes(slots - 1):
            loop = jax.lax.while_loop(
                lambda loop, size=size: going(loop).any() & (loop.length <= size),  # type: ignore[misc]
                lambda loop: jax.lax.fori_loop(0, stride, step, loop),
                loop._replace(cache=with_slots(loop.cache, size)),
            )
        return jax.tree.map(lambda x: x[..., :limit], loop.written)

    def log_probabilities(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, completions: jax.Array, temperature: float = 1.0
    ) -> jax.Array:
        """See `Writes`."""
        check_tokens(prompt, completions)
        states, head = self.states(frozen, adapters, prompt, all_but_last(completions))
        tokens = completions.reshape(len(prompt), -1)
        packing = self.packing(tokens)
        rows = packing.to_rows(self._scaled(states, temperature).reshape(*tokens.shape, -1)).astype(head.dtype)
        chosen = (rows.astype(jnp.float32) * head[jnp.maximum(packing.to_rows(tokens), 0)]).sum(axis=-1)
        found = packing.to_slots(chosen - map_rows([self._log_normaliser], rows, head, None, packing=packing))
        return jnp.where(completions == PAD, 0, found.reshape(completions.shape))

    def states(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, branches: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the final states [prompts, branches, 1 + tokens, width], from the prompt's last on, and the head."""
        model = self._unbound(frozen, adapters)
        stem, last = model(self._read_prompts, prompt)
        states = [jnp.broadcast_to(last[:, None, None], (*branches.shape[:2], 1, last.shape[-1]))]
        if branches.shape[-1]:
            states.append(model(read_branches, stem, branches, self.packing(branches.reshape(len(prompt), -1)))[0])
        return jnp.concatenate(states, axis=2), model.head

    def completion_cost(self, prompt_tokens: int, group: int, tokens: int) -> Cost:
        """See `Writes`."""
        whole, prompt = self.text_cost(prompt_tokens, tokens), self.text_cost(prompt_tokens, 0)
        return Cost(*(both - shared * (1 - 1 / group) for both, shared in zip(whole, prompt, strict=True)))

    def sampling_bytes(self, tokens: int) -> float:
        """See `Writes`. The cache is held twice as it grows, and the logits several times."""
        arch = self.architecture
        cache = 2 * arch.decoder_layers * arch.key_heads * arch.head_width * tokens * jnp.dtype(self.dtype).itemsize
        return 2 * cache + 16 * arch.vocabulary

    def _unbound(self, frozen: Weights, adapters: Weights) -> "_Model":
        return _Model(self.bind(jax.lax.stop_gradient(frozen), adapters))

    def _read_prompts(self, model: Transformer, prompt: jax.Array) -> tuple[Stem, jax.Array]:
        """Returns the stem, and the state [prompts, width] that predicts the first token."""
        arch, encoded = self.architecture, None
        if arch.encoder_layers:
            packing = self.packing(prompt)
            encoded = model.encode(Inputs(prompt, packing, np.arange(prompt.shape[1]))), packing
            prompt = jnp.full((len(prompt), 1), arch.start_token)
        lengths, packing = (prompt != PAD).sum(axis=-1), self.packing(prompt, prompts=encoded is None)
        states, cached = read_branches(model, Stem(None, jnp.zeros_like(lengths), encoded), prompt[:, None], packing)
        return Stem(cached, lengths, encoded), states[jnp.arange(len(prompt)), 0, jnp.maximum(lengths - 1, 0)]

    def _scaled(self, states: jax.Array, temperature: float) -> jax.Array:
        return states * (self.architecture.logit_scale / temperature)

    def _logits(self, states: jax.Array, head: jax.Array) -> jax.Array:
        """A model often has spare rows in its head, to round its size. They stand for no text, and get no chance."""
        logits, known = matmul("...w,vw->...v", states, head, jnp.float32), self.tokenizer.known
        known = np.pad(known, (0, len(head) - len(known)))
        return logits if known.all() else jnp.where(known, logits, MASKED)

    def _log_normaliser(self, rows: jax.Array, head: jax.Array, _: None) -> jax.Array:
        return jax.nn.logsumexp(self._logits(rows, head), axis=-1)


class _Model:
    """Calls functions of a `Transformer` purely, as JAX's loops need, and with the attention that takes any mask."""

    def __init__(self, bound: Transformer) -> None:
        self.head, self._variables, self._config = bound.head, bound.variables, replace(bound.config, kernel="plain")

    def __call__(self, function: Any, *arguments: Any) -> Any:
        return nn.apply(function, Transformer(self._config))(self._variables, *arguments)

    def step(self, *arguments: Any) -> tuple[jax.Array, KV]:
        # Fusing pays for many rows, and a step has one for each completion.
        model = Transformer(replace(self._config, fused=False, remat=False))
        return nn.apply(read_next, model)(self._variables, *arguments)


def _cache_sizes(slots: int) -> list[int]:
    """A step reads the whole cache, so it starts small and doubles. Each size is a whole number of strides."""
    doubling = (2 * _STRIDE << power for power in range(slots.bit_length()))
    return [*(size for size in doubling if size <= 0.75 * slots), slots] if slots else []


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
