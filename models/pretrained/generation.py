"""A transformer that writes: it samples completions and replies, and gives their log-probabilities for training."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED
from magellax.models.backbone import Cost, Weights, check_tokens
from magellax.models.device import Device, Kernel
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.branches import KV, attention_weights, read_tree
from magellax.models.pretrained.cache import Cache, Stem, read_more, read_next
from magellax.models.pretrained.cost import AttentionWeights
from magellax.models.pretrained.layers import matmul
from magellax.models.pretrained.packing import Packing, dense, take
from magellax.models.pretrained.sampling import write, write_option
from magellax.models.pretrained.transformer import Inputs, Transformer
from magellax.models.pretrained.vocabulary import masked_logits
from magellax.models.writing import Completions, Context, Frame, Sampling, Targets, draw_tokens, next_options

_KEYS_APART = 2**16  # between the completions of a group, which each fold their slots into the prompt's key


class _Held(NamedTuple):
    cached: KV
    twin: jax.Array  # int32[texts]: the same for texts that have read the same


class Generator:
    """Implements `Converses` for a backbone that is a `Transformer`."""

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
        return self._write(model, stem, states[:, 0, 0], keys, group, sampling, prompt[:, 0] != PAD)

    def log_probabilities(
        self, frozen: Weights, adapters: Weights, prompt: jax.Array, completions: jax.Array, temperature: float = 1.0
    ) -> jax.Array:
        """See `Writes`."""
        check_tokens(prompt, completions)
        states, head = self.states(frozen, adapters, prompt, all_but_last(completions))
        return self._among_all(self._scaled(states, temperature), head, completions)

    def frame(self) -> Frame:
        """See `Converses`."""
        return Frame(self.tokenizer.prefix, (), tuple(self.tokenizer.encode("\n\n")))

    def begin(self, frozen: Weights, adapters: Weights, prompt: jax.Array, group: int, room: int) -> Context:
        """See `Converses`."""
        states, stem = self._read(self.bind(frozen, adapters), prompt, jnp.zeros((len(prompt), 1, 0), jnp.int32))
        padding = [(0, 0)] * 3 + [(0, room), (0, 0)]
        cached = jax.tree.map(lambda x: jnp.repeat(jnp.pad(x, padding), group, axis=2), stem.cached)
        held = _Held(cached, jnp.arange(len(prompt) * group) // group * group)
        return Context(held, jnp.repeat(stem.lengths, group), jnp.repeat(states[:, 0, 0], group, axis=0))

    def extend(self, frozen: Weights, adapters: Weights, context: Context, tokens: jax.Array) -> Context:
        """See `Converses`."""
        # Marked with their history, texts share rows only as far as all that they have read is the same.
        marked = jnp.where(tokens == PAD, PAD, tokens + self.architecture.vocabulary * context.cache.twin[:, None])
        packing = self.packing(marked, marked[:, None, :0])
        rows, stem = read_more(self.bind(frozen, adapters), _stem(context), tokens, packing)
        added = stem.lengths - context.lengths
        end = packing.row[jnp.arange(len(tokens)), added - 1]
        twin = jnp.where(added > 0, (end[:, None] == end).argmax(axis=1), jnp.arange(len(tokens)))
        state = jnp.where(added[:, None] > 0, take(rows, end), context.state)
        return Context(_Held(stem.cached, jnp.where(added.any(), twin, context.cache.twin)), stem.lengths, state)

    def reply(
        self, frozen: Weights, adapters: Weights, context: Context, keys: jax.Array, sampling: Sampling, asked: Any
    ) -> Completions:
        """See `Converses`."""
        written = self._write(self.bind(frozen, adapters), _stem(context), context.state, keys, 1, sampling, asked)
        return jax.tree.map(lambda x: x[:, 0], written)

    def choose(
        self, frozen: Weights, adapters: Weights, context: Context, keys: jax.Array, sampling: Sampling, options: Any
    ) -> Completions:
        """See `Converses`."""
        model, stem = self.bind(frozen, adapters), _stem(context)

        def draw(states: jax.Array, allowed: jax.Array, slot: jax.Array) -> Completions:
            logits = _logits_of(self._scaled(states, sampling.temperature or 1), model.head, allowed)
            drawn = draw_tokens(logits, jax.vmap(jax.random.fold_in, (0, None))(keys, slot), sampling)
            return drawn._replace(tokens=allowed[jnp.arange(len(allowed)), drawn.tokens])

        empty = partial(Cache.empty, stem, dense(jnp.ones((len(options), 1), bool)))
        return write_option(_reader(model, stem), draw, context.state, empty, options, self.device)

    def target_log_probabilities(
        self,
        frozen: Weights,
        adapters: Weights,
        prompt: jax.Array,
        sequences: jax.Array,
        targets: Sequence[Targets],
        temperature: float,
    ) -> list[jax.Array]:
        """See `Converses`. Only the targets' states meet the head."""
        check_tokens(prompt, sequences)
        states, head = self.states(frozen, adapters, prompt, sequences)

        def score(tokens: jax.Array, place: jax.Array, options: jax.Array | None) -> jax.Array:
            before = jnp.take_along_axis(states, place.reshape(*place.shape[:2], -1, 1), axis=2, mode="clip")
            before = self._scaled(before, temperature).reshape(*place.shape, -1)
            if options is None:
                return self._among_all(before, head, tokens)
            return _among_options(before, head, tokens, options)

        return [score(*one) for one in targets]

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

    def reading_bytes(self, held: int, count: int) -> float:
        """See `Converses`. It holds one layer's logits a few times and its activations, and every layer's new cache."""
        arch = self.architecture
        layer = 4 * count * (3 * arch.heads * (held + count) + 4 * arch.width + 3 * arch.inner_width)
        return layer + self.sampling_bytes(count)

    def _write(
        self, model: Transformer, stem: Stem, states: Any, keys: Any, group: int, sampling: Sampling, asked: jax.Array
    ) -> Completions:
        """Draws `group` completions of each stem that is asked[stems], from its states[stems, width]."""
        head, read = model.head, _reader(model, stem)

        def draw(logits: jax.Array, completion: jax.Array, slot: Any, banned: Sequence[int] = ()) -> Completions:
            own = jax.vmap(jax.random.fold_in)(keys[completion // group], completion % group * _KEYS_APART + slot)
            return draw_tokens(logits, own, sampling, self.known, banned)

        def logits(states: jax.Array) -> jax.Array:
            return matmul("rw,vw->rv", self._scaled(states, sampling.temperature or 1), head, jnp.float32)

        def step(cache: Cache, tokens: jax.Array, slot: jax.Array, size: int) -> tuple[Completions, Cache]:
            states, cache = read(cache, tokens, slot, size)
            return draw(logits(states), cache.packing.slot, slot + 1), cache

        packing = dense(jnp.ones((len(states), group), bool))
        banned = () if sampling.may_be_empty else sampling.stops
        first = draw(jnp.repeat(logits(states), group, axis=0), packing.slot, 0, banned)
        first = first._replace(tokens=jnp.where(jnp.repeat(asked, group), first.tokens, PAD))
        return write(step, first, partial(Cache.empty, stem, packing), sampling, self.device)

    def _among_all(self, states: jax.Array, head: jax.Array, written: jax.Array) -> jax.Array:
        """The log-probabilities of written[prompts, ...] from the states before them, with 0 for padding."""
        tokens = written.reshape(len(written), -1)
        packing = self.packing(tokens, tokens[:, None, :0], causal=False)
        rows = packing.to_rows(states.reshape(*tokens.shape, -1))
        rows = rows.astype(head.dtype).astype(jnp.float32)  # as the product with the head rounds them
        chosen = (rows * head[jnp.maximum(packing.to_rows(tokens), 0)]).sum(axis=-1)
        found = packing.to_slots(chosen - self.log_normalisers(rows, head, packing))
        return jnp.where(written == PAD, 0, found.reshape(written.shape))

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


def _stem(context: Context) -> Stem:
    return Stem(context.cache.cached, context.lengths, None)


def _reader(model: Transformer, stem: Stem) -> Callable[..., tuple[jax.Array, Cache]]:
    """`read_next` for the completions of a stem."""
    # A step has few rows, so its time goes with its number of kernels.
    _, joined = model.decoder.scan(lambda layer, _: (None, layer.attention.joined()), None)
    # Fusing pays for many rows, and a step has one for each completion.
    read = nn.apply(read_next, Transformer(replace(model.config, fused=False, remat=False)))
    return partial(read, model.variables, joined, stem)


def _logits_of(states: jax.Array, head: jax.Array, allowed: jax.Array) -> jax.Array:
    """The logits of allowed[..., options] after states[..., width]. Padding gets no chance."""
    tokens = jnp.maximum(allowed, 0)
    if len(head) <= allowed.shape[-1] * head.shape[1]:  # all the logits are then fewer than the gathered weights
        logits = jnp.take_along_axis(matmul("...w,vw->...v", states, head, jnp.float32), tokens, axis=-1)
    else:
        logits = matmul("...w,...kw->...k", states, head[tokens], jnp.float32)
    return jnp.where(allowed == PAD, MASKED, logits)


def _among_options(states: jax.Array, head: jax.Array, tokens: jax.Array, options: jax.Array) -> jax.Array:
    """The log-probabilities of tokens[..., slots], each among those that continue one of its options."""
    options = options.swapaxes(-1, -2)  # [..., slots, options]
    differs = options != tokens[..., None]
    allowed = next_options(options, jnp.cumsum(differs, axis=-2) == differs)
    found = jax.nn.log_softmax(_logits_of(states, head, allowed))
    return jnp.where((allowed == tokens[..., None]) & (allowed != PAD), found, 0).sum(axis=-1)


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
