"""T5 and the Llama family as one Flax module over packed tokens. It scores, trains and generates.

All but attention acts on each row alone, and runs in stages through `map_rows`, which skips the rows of padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import MASKED, Mask, attend, masked_softmax
from magellax.models.device import Kernel
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.blocks import Rows, map_module_rows
from magellax.models.pretrained.layers import (
    Joined,
    LoRADense,
    RMSNorm,
    activate,
    activate_fused,
    inverse_rms,
    matmul,
    param,
    project,
)
from magellax.models.pretrained.packing import Packing
from magellax.models.pretrained.positions import rotate

LAYERS = "layers"  # their named scope in a profile

Attend = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]
"""Self-attention's pattern: from rows of queries, keys and values to the attended rows, and anything to be cached."""

JoinedAttention = tuple[Joined, jax.Array | None]
"""Self-attention's weights, arranged for few rows: its three projections as one, and the scales of all its heads."""


@dataclass(frozen=True)
class TransformerConfig:
    arch: Architecture
    dtype: Any  # of the kernels and matmuls. The residual stream is float32
    lora_rank: int
    remat: bool = False
    kernel: Kernel = "plain"
    fused: bool = False  # see `layers`
    unroll: bool = False  # a longer compile than a scan over layers, but no copies into and out of its buffers
    adapted: tuple[str, ...] = ()  # the roles of the layers that have a LoRA

    def split_heads(self, rows: jax.Array, packing: Packing) -> jax.Array:
        return packing.to_groups(rows.reshape(len(rows), -1, self.arch.head_width))

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, queries: Packing, keys: Packing) -> Any:
        """Attends within each group. q, k, v and the result are [rows, heads * head_width]."""
        grouped = self.split_heads(q, queries), self.split_heads(k, keys), self.split_heads(v, keys)
        attended = attend(*grouped, mask, scale=self.arch.attention_scale, kernel=self.kernel)
        return queries.from_groups(attended).reshape(q.shape)

    def dense(self, role: str, inputs: int, outputs: int) -> LoRADense:
        rank = self.lora_rank if role in self.adapted else 0
        return LoRADense(inputs, outputs, role in self.arch.biased, rank, self.dtype)


class Inputs(NamedTuple):
    """The tokens that one stack of layers reads, and their layout."""

    tokens: jax.Array  # int32[batch, slots]
    packing: Packing
    positions: Any  # int[slots] on the host for T5; int32[batch, slots] for a rotary model
    sees: np.ndarray | None = None  # int[query slots, key slots]: the slot that a query attends to at a key's position,
    # or -1. None is bidirectional attention


class Memory(NamedTuple):
    """The encoder's output as cross-attention reads it."""

    states: jax.Array  # [rows, width], or [groups, keys, width] if each state has few queries
    packing: Packing
    mask: Mask


class Attention(nn.Module):
    """The weights of a pre-norm attention block. A subclass's call stops before `output`, which starts a new stage."""

    config: TransformerConfig

    def setup(self) -> None:
        arch, dense = self.config.arch, self.config.dense
        queries, keys = arch.heads * arch.head_width, arch.key_heads * arch.head_width
        self.norm = RMSNorm(arch.epsilon, arch.width)
        self.query = dense("query", arch.width, queries)
        self.key = dense("key", arch.width, keys)
        self.value = dense("value", arch.width, keys)
        self.output = dense("output", queries, arch.width)
        self.query_norm, self.key_norm = (RMSNorm(arch.epsilon, arch.head_width) for _ in range(2))
        self.post_norm = RMSNorm(arch.epsilon, arch.width)

    def add_output(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        if self.config.arch.post_norms:
            return x + self.post_norm(self.output(attended).astype(jnp.float32))
        return self.output.add_to(x, attended, fused=self.config.fused)


class SelfAttention(Attention):
    def __call__(
        self,
        x: jax.Array,
        packing: Packing,
        angles: Any,
        pattern: Attend | None,
        *,
        recompute: bool = False,
        joined: JoinedAttention | None = None,
    ) -> tuple[jax.Array, Any]:
        """With no `pattern`, each token attends only to itself.

        If `recompute`, the gradient keeps only the projections. `joined` may give what the method of that name did.
        """
        arch = self.config.arch
        if pattern is None:
            return map_module_rows(self, [SelfAttention.project_value], x, packing, "value"), None
        scale = self.head_scales() if joined is None else joined[1]

        def turned(rows: jax.Array, heads: slice) -> jax.Array:
            x = rows.reshape(len(rows), -1, arch.head_width)
            if scale is not None:
                inverse = inverse_rms(x := x.astype(jnp.float32), arch.epsilon)
                # Without the barrier, a GPU would write the normalised heads out before it rotates them.
                x = x * (jax.lax.optimization_barrier(inverse) if self.config.fused else inverse) * scale[heads]
            return rotate(x.reshape(rows.shape), angles).astype(rows.dtype)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
            return pattern(turned(q, slice(arch.heads)), turned(k, slice(arch.heads, None)), v)

        if joined is not None:
            both, v = jnp.split(joined[0](self.norm(x)), [self.query.features + self.key.features], axis=1)
            q, k = jnp.split(turned(both, slice(None)), [self.query.features], axis=1)
            return pattern(q, k, v)
        projections = map_module_rows(self, [SelfAttention.project], x, packing, "query", "key", "value")
        return (jax.checkpoint(attend, prevent_cse=False) if recompute else attend)(*projections)

    def joined(self) -> JoinedAttention:
        return Joined.of((self.query, self.key, self.value)), self.head_scales()

    def head_scales(self) -> jax.Array | None:
        """The scales of the queries' norm and then of the keys', [heads + key heads, head_width]."""
        arch = self.config.arch
        norms = (self.query_norm, arch.heads), (self.key_norm, arch.key_heads)
        return jnp.concatenate([jnp.tile(norm.scale, (n, 1)) for norm, n in norms]) if arch.head_norms else None

    def project(self, x: jax.Array) -> list[jax.Array]:
        return project(self.norm(x), (self.query, self.key, self.value), fused=self.config.fused)

    def project_value(self, x: jax.Array) -> jax.Array:
        return self.value(self.norm(x))


class CrossAttention(Attention):
    def __call__(self, q: jax.Array, packing: Packing, memory: Memory) -> jax.Array:
        if memory.states.ndim == 3:
            return self.attend_absorbed(q, packing, memory)
        # Tied to the query, so that XLA does not compute and hold every layer's keys and values at the start.
        states, q = jax.lax.optimization_barrier((memory.states, q)) if self.config.fused else (memory.states, q)
        k, v = map_module_rows(self, [CrossAttention.project], states, memory.packing, "key", "value")
        return self.config.attend(q, k, v, memory.mask, packing, memory.packing)

    def project(self, states: jax.Array) -> list[jax.Array]:
        return project(states, (self.key, self.value), fused=self.config.fused)

    def attend_absorbed(self, q: jax.Array, packing: Packing, memory: Memory) -> jax.Array:
        """Attends with few queries for each state, and forms no keys or values.

        The key kernel is absorbed into the query, and the value kernel is applied to the weighted mean, so each
        multiplies one vector for a state instead of one for every token of its prompt.
        """
        arch = self.config.arch

        def by_head(kernel: jax.Array) -> jax.Array:
            return kernel.reshape(-1, arch.heads, arch.head_width).astype(q.dtype)

        queries = self.config.split_heads(q, packing)
        unrounded = jnp.float32 if self.key.adapted else None
        absorbed = matmul("bqhd,whd->hbqw", queries, by_head(self.key.kernel), unrounded)
        if self.key.adapted:
            low_rank = matmul("bqhd,rhd->hbqr", queries, by_head(self.key.b.T))
            absorbed += matmul("hbqr,rw->hbqw", low_rank, self.key.a.astype(q.dtype))
        weights = masked_softmax(matmul("hbqw,bkw->bhqk", absorbed, memory.states, jnp.float32), memory.mask)
        mean = matmul("bhqk,bkw->bhqw", weights, memory.states)
        value = matmul("bhqw,whd->bqhd", mean, by_head(self.value.kernel))
        if self.value.adapted:
            low_rank = matmul("bhqw,rw->bhqr", mean, self.value.a.astype(q.dtype))
            value += matmul("bhqr,rhd->bqhd", low_rank, by_head(self.value.b.T))
        return packing.from_groups(value).reshape(q.shape)


class FeedForward(nn.Module):
    """A pre-norm MLP with a residual, in two stages."""

    config: TransformerConfig

    def setup(self) -> None:
        arch, dense = self.config.arch, self.config.dense
        self.norm = RMSNorm(arch.epsilon, arch.width)
        self.gate = dense("gate", arch.width, arch.inner_width) if arch.gated else None
        self.up = dense("up", arch.width, arch.inner_width)
        self.down = dense("down", arch.inner_width, arch.width)
        self.post_norm = RMSNorm(arch.epsilon, arch.width)

    def expand(self, x: jax.Array) -> tuple[Any, ...]:
        if self.gate is None:
            return x, None, self.up(self.norm(x))
        return x, *project(self.norm(x), (self.gate, self.up), fused=self.config.fused)

    def contract(self, x: jax.Array, gate: jax.Array | None, up: jax.Array) -> jax.Array:
        config, kind = self.config, self.config.arch.activation
        hidden = activate_fused(kind, config.unroll, gate, up) if config.fused else activate(kind, gate, up)
        if config.arch.post_norms:
            return x + self.post_norm(self.down(hidden).astype(jnp.float32))
        return self.down.add_to(x, hidden, fused=self.config.fused)


class Layer(nn.Module):
    """Self-attention, cross-attention if it is given a memory, and a feed-forward block."""

    config: TransformerConfig

    def setup(self) -> None:
        self.attention = SelfAttention(self.config)
        self.cross_attention = CrossAttention(self.config)
        self.feed_forward = FeedForward(self.config)

    def __call__(
        self, x: jax.Array, packing: Packing, angles: Any, pattern: Attend | None, memory: Memory | None, **how: Any
    ) -> tuple[jax.Array, Any]:
        """Returns the new rows, and whatever `pattern` caches. `how` has the options of `SelfAttention`."""
        (attended, cached), add_output = self.attention(x, packing, angles, pattern, **how), Layer.add_attention
        output = "attention/output"
        if memory is not None:
            stages = add_output, Layer.cross_query
            x, q = map_module_rows(self, stages, (x, attended), packing, output, "cross_attention/query")
            attended, add_output = self.cross_attention(q, packing, memory), Layer.add_cross_attention
            output = "cross_attention/output"
        last = add_output, Layer.expand, Layer.contract
        return map_module_rows(self, last, (x, attended), packing, output, "feed_forward"), cached

    def add_attention(self, rows: Rows) -> Rows:
        return self.attention.add_output(*rows)

    def cross_query(self, x: jax.Array) -> Rows:
        return x, self.cross_attention.query(self.cross_attention.norm(x))

    def add_cross_attention(self, rows: Rows) -> Rows:
        return self.cross_attention.add_output(*rows)

    def expand(self, x: jax.Array) -> Rows:
        return self.feed_forward.expand(x)

    def contract(self, rows: Rows) -> Rows:
        return self.feed_forward.contract(*rows)


class Stack(nn.Module):
    """An encoder or a decoder. The variables of its layers are stacked on a leading axis."""

    config: TransformerConfig
    depth: int

    def setup(self) -> None:
        arch = self.config.arch
        self.layers = Layer(self.config)
        self.norm = RMSNorm(arch.epsilon, arch.width)
        if arch.buckets is not None:
            self.position_bias = param(self, "position_bias", nn.initializers.zeros, (arch.buckets.number, arch.heads))

    def __call__(self, x: jax.Array, inputs: Inputs, encoded: tuple[jax.Array, Packing] | None = None) -> jax.Array:
        """Maps embeddings to final, normalised states. Both are float32[rows, width]."""
        config, arch, packing = self.config, self.config.arch, inputs.packing
        bias = None
        if arch.buckets is not None:
            bias = self.position_bias.T[:, arch.buckets.classify(inputs.positions, causal=inputs.sees is not None)]
        mask = packing.mask(packing, bias, inputs.sees, config.dtype)
        positions = None if arch.rotary is None else packing.to_rows(inputs.positions)
        lone = packing.row.shape[1] == 1
        memory = self.memory(encoded, packing, absorbed=lone)
        view = self.views(positions, lambda size: _within(size, mask, packing, positions))

        def step(layer: Layer, x: jax.Array, local: jax.Array | None) -> tuple[jax.Array, None]:
            angles, seen = view(local)

            def pattern(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, None]:
                return config.attend(q, k, v, seen, packing, packing), None

            return layer(x, packing, angles, None if lone and arch.heads == arch.key_heads else pattern, memory)

        with jax.named_scope(LAYERS):
            by_layer: Any = self.get_variable("params", "by_layer")
            if config.unroll and by_layer:
                # The barrier hides that two passes share weights, or XLA would copy their rows into one matmul.
                by_layer, _ = jax.lax.optimization_barrier((by_layer, jax.lax.stop_gradient(x)))
                traced_once = jax.jit(nn.apply(step, Layer(config, parent=None)))
                own = unstack((self.get_variable("lora", "layers"), self.local))
                for params, (lora, local) in zip(by_layer, own, strict=True):
                    x, _ = traced_once({"params": params, "lora": lora}, x, local)
            else:
                x, _ = self.scan(step, x, self.local)
        return self.norm(x)

    @property
    def local(self) -> jax.Array | None:
        """bool[layers]: those with a sliding window. None if the model has none."""
        window = self.config.arch.window
        return None if window is None else jnp.array(window.layers)

    @nn.nowrap
    def views(self, positions: Any, mask: Callable[[int | None], Any]) -> Callable[[Any], tuple[Any, Any]]:
        """Returns a function from a layer's `local` to its rotary angles, for positions[rows], and its mask.

        `mask(size)` gives the mask under a sliding window of that size, or for None under no window.
        """
        rotary, window = self.config.arch.rotary, self.config.arch.window
        wide = None if rotary is None else rotary.angles(positions), mask(None)
        if window is None:
            return lambda _: wide
        narrow = window.rotary.angles(positions), mask(window.size)
        return lambda local: jax.tree.map(lambda near, far: jnp.where(local, near, far), narrow, wide)

    @nn.nowrap
    def memory(self, encoded: tuple[jax.Array, Packing] | None, queries: Packing, *, absorbed: bool) -> Memory | None:
        if encoded is None:
            return None
        states, keys = encoded[0].astype(self.config.dtype), encoded[1]
        mask = queries.mask(keys, None, None, self.config.dtype)
        return Memory(keys.to_groups(states) if absorbed else states, keys, mask)

    @nn.nowrap
    def scan(self, step: Callable[..., Any], carry: Any, *xs: Any) -> tuple[Any, Any]:
        """Scans `step(layer, carry, *xs)` over the layers."""
        return nn.scan(
            nn.remat(step, prevent_cse=False) if self.config.remat else step,
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            length=self.depth,
            check_constancy_invariants=False,  # which traces the layer a second time
        )(self.layers, carry, *xs)


class Transformer(nn.Module):
    """A decoder-only model or an encoder-decoder. `head` is its output embedding, [vocabulary, width]."""

    config: TransformerConfig

    def setup(self) -> None:
        arch = self.config.arch
        table = nn.initializers.normal(), (arch.vocabulary, arch.width), self.config.dtype
        self.embedding = param(self, "embedding", *table)
        self.head = param(self, "head", *table) if arch.own_head else self.embedding
        self.encoder = Stack(self.config, arch.encoder_layers)
        self.decoder = Stack(self.config, arch.decoder_layers)

    def __call__(self, inputs: Inputs, encoder_inputs: Inputs | None = None) -> jax.Array:
        """Returns the decoder's final states, float32[rows, width]."""
        encoded = None if encoder_inputs is None else (self.encode(encoder_inputs), encoder_inputs.packing)
        return self.decoder(self.embed(inputs.packing.to_rows(inputs.tokens)), inputs, encoded)

    def encode(self, inputs: Inputs) -> jax.Array:
        return self.encoder(self.embed(inputs.packing.to_rows(inputs.tokens)), inputs)

    def embed(self, tokens: jax.Array) -> jax.Array:
        rows, scale = self.embedding[tokens].astype(jnp.float32), self.config.arch.embedding_scale
        return rows if scale == 1 else rows * scale


def _within(window: int | None, mask: Mask, packing: Packing, positions: Any) -> Mask:
    if window is None:
        return mask
    assert mask.bias is not None  # a causal mask has one
    grouped = packing.to_groups(positions)[:, None]  # [groups, 1, tokens]
    return mask._replace(bias=jnp.where(grouped[..., None] - grouped[:, :, None] < window, mask.bias, MASKED))


def unstack(tree: Any) -> tuple[Any, ...]:
    """Splits a tree of stacked arrays into one tree for each layer."""
    leaves, structure = jax.tree.flatten(tree)
    return tuple(jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True))
