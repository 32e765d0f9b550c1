"""T5 and the Llama family as one Flax module over packed tokens.

All but attention acts on each row alone, and runs in stages through `map_rows`, which skips the rows of padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.attention import Mask, attend, masked_softmax
from magellax.models.device import Kernel
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.blocks import Rows, map_module_rows
from magellax.models.pretrained.layers import LoRADense, RMSNorm, activate, activate_fused, matmul, param, project
from magellax.models.pretrained.packing import Packing
from magellax.models.pretrained.positions import rotate

LAYERS = "layers"  # their named scope in a profile


@dataclass(frozen=True)
class TransformerConfig:
    arch: Architecture
    dtype: Any  # of the kernels and matmuls. The residual stream is float32
    lora_rank: int
    remat: bool = False
    kernel: Kernel = "plain"
    fused: bool = False  # see `layers`
    unroll: bool = False  # a longer compile than a scan over layers, but no copies into and out of its buffers

    def dense(self, role: str, inputs: int, outputs: int) -> LoRADense:
        rank = self.lora_rank if role in ("query", "value") else 0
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

    states: jax.Array  # [rows, width], or [groups, keys, width] if each state has one query
    packing: Packing
    mask: Mask


class Attention(nn.Module):
    """The weights of a pre-norm attention block. A subclass's call stops before `output`, which starts a new stage."""

    config: TransformerConfig

    def setup(self) -> None:
        arch, dense = self.config.arch, self.config.dense
        queries, keys = arch.heads * arch.head_width, arch.key_heads * arch.head_width
        self.norm = RMSNorm(arch.epsilon)
        self.query = dense("query", arch.width, queries)
        self.key = dense("key", arch.width, keys)
        self.value = dense("value", arch.width, keys)
        self.output = dense("output", queries, arch.width)

    def add_output(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        return self.output.add_to(x, attended, fused=self.config.fused)

    @nn.nowrap
    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, queries: Packing, keys: Packing) -> Any:
        """Attends within each group. q, k, v and the result are [rows, heads * head_width]."""
        grouped = self.split_heads(q, queries), self.split_heads(k, keys), self.split_heads(v, keys)
        attended = attend(*grouped, mask, scale=self.config.arch.attention_scale, kernel=self.config.kernel)
        return queries.from_groups(attended).reshape(q.shape)

    @nn.nowrap
    def split_heads(self, rows: jax.Array, packing: Packing) -> jax.Array:
        return packing.to_groups(rows.reshape(len(rows), -1, self.config.arch.head_width))


class SelfAttention(Attention):
    def __call__(self, x: jax.Array, packing: Packing, mask: Mask, angles: Any) -> jax.Array:
        arch = self.config.arch
        if packing.row.shape[1] == 1 and arch.heads == arch.key_heads:  # a single token attends only to itself
            return map_module_rows(self, [SelfAttention.project_value], x, packing, lora="value")
        q, k, v = map_module_rows(self, [SelfAttention.project], x, packing, lora="")
        return self.attend(rotate(q, angles), rotate(k, angles), v, mask, packing, packing)

    def project(self, x: jax.Array) -> list[jax.Array]:
        return project(self.norm(x), (self.query, self.key, self.value), fused=self.config.fused)

    def project_value(self, x: jax.Array) -> jax.Array:
        return self.value(self.norm(x))


class CrossAttention(Attention):
    def __call__(self, q: jax.Array, packing: Packing, memory: Memory) -> jax.Array:
        if packing.row.shape[1] == 1:
            return self.attend_absorbed(q, packing, memory)
        # Tied to the query, so that XLA does not compute and hold every layer's keys and values at the start.
        states, q = jax.lax.optimization_barrier((memory.states, q)) if self.config.fused else (memory.states, q)
        k, v = map_module_rows(self, [CrossAttention.project], states, memory.packing, lora="value")
        return self.attend(q, k, v, memory.mask, packing, memory.packing)

    def project(self, states: jax.Array) -> list[jax.Array]:
        return project(states, (self.key, self.value), fused=self.config.fused)

    def attend_absorbed(self, q: jax.Array, packing: Packing, memory: Memory) -> jax.Array:
        """Attends with one query for each state, and forms no keys or values.

        The key kernel is absorbed into the query, and the value kernel is applied to the weighted mean, so each
        multiplies one vector for a state instead of one for every token of its prompt.
        """
        arch = self.config.arch
        # XLA in JAX 0.10 cannot tile the gradient's matmuls once it has fused a transpose of q into them.
        q = jax.lax.optimization_barrier(q) if self.config.fused and jax.__version_info__ < (0, 11) else q

        def by_head(kernel: jax.Array) -> jax.Array:
            return kernel.reshape(-1, arch.heads, arch.head_width).astype(q.dtype)

        absorbed = matmul("bqhd,whd->hbqw", self.split_heads(q, packing), by_head(self.key.kernel))
        weights = masked_softmax(matmul("hbqw,bkw->bhqk", absorbed, memory.states, jnp.float32), memory.mask)
        mean = matmul("bhqk,bkw->bhqw", weights, memory.states)
        low_rank = matmul("bhqw,rw->bhqr", mean, self.value.a.astype(q.dtype))
        value = matmul("bhqw,whd->bqhd", mean, by_head(self.value.kernel))
        return packing.from_groups(value + matmul("bhqr,rhd->bqhd", low_rank, by_head(self.value.b.T))).reshape(q.shape)


class FeedForward(nn.Module):
    """A pre-norm MLP with a residual, in two stages."""

    config: TransformerConfig

    def setup(self) -> None:
        arch, dense = self.config.arch, self.config.dense
        self.norm = RMSNorm(arch.epsilon)
        self.gate = dense("gate", arch.width, arch.inner_width) if arch.gated else None
        self.up = dense("up", arch.width, arch.inner_width)
        self.down = dense("down", arch.inner_width, arch.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.contract(*self.expand(x))

    def expand(self, x: jax.Array) -> tuple[Any, ...]:
        if self.gate is None:
            return x, None, self.up(self.norm(x))
        return x, *project(self.norm(x), (self.gate, self.up), fused=self.config.fused)

    def contract(self, x: jax.Array, gate: jax.Array | None, up: jax.Array) -> jax.Array:
        hidden = (activate_fused if self.config.fused else activate)(self.config.arch.activation, gate, up)
        return self.down.add_to(x, hidden, fused=self.config.fused)


class Layer(nn.Module):
    """Self-attention, cross-attention if it is given a memory, and a feed-forward block."""

    config: TransformerConfig

    def setup(self) -> None:
        self.attention = SelfAttention(self.config)
        self.cross_attention = CrossAttention(self.config)
        self.feed_forward = FeedForward(self.config)

    def __call__(self, x: jax.Array, packing: Packing, mask: Mask, angles: Any, memory: Memory | None) -> jax.Array:
        attended, add_output = self.attention(x, packing, mask, angles), Layer.add_attention
        if memory is not None:
            stages = add_output, Layer.cross_query
            x, q = map_module_rows(self, stages, (x, attended), packing, lora="cross_attention/query")
            attended, add_output = self.cross_attention(q, packing, memory), Layer.add_cross_attention
        return map_module_rows(self, (add_output, Layer.expand, Layer.contract), (x, attended), packing)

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
        self.norm = RMSNorm(arch.epsilon)
        if arch.buckets is not None:
            self.position_bias = param(self, "position_bias", nn.initializers.zeros, (arch.buckets.number, arch.heads))

    def __call__(self, x: jax.Array, inputs: Inputs, encoded: tuple[jax.Array, Packing] | None = None) -> jax.Array:
        """Maps embeddings to final, normalised states. Both are float32[rows, width]."""
        config, arch, packing = self.config, self.config.arch, inputs.packing
        bias = memory = None
        if arch.buckets is not None:
            bias = self.position_bias.T[:, arch.buckets.classify(inputs.positions, causal=inputs.sees is not None)]
        mask = packing.mask(packing, bias, inputs.sees, config.dtype)
        angles = None if arch.rotary is None else arch.rotary.angles(packing.to_rows(inputs.positions))
        if encoded is not None:
            states, keys = encoded[0].astype(config.dtype), encoded[1]
            states = keys.to_groups(states) if packing.row.shape[1] == 1 else states
            memory = Memory(states, keys, packing.mask(keys, None, None, config.dtype))

        def step(layer: Layer, x: jax.Array) -> tuple[jax.Array, None]:
            return layer(x, packing, mask, angles, memory), None

        with jax.named_scope(LAYERS):
            by_layer: Any = self.get_variable("params", "by_layer")
            if config.unroll and by_layer:
                # The barrier hides that two passes share weights, or XLA would copy their rows into one matmul.
                by_layer, _ = jax.lax.optimization_barrier((by_layer, jax.lax.stop_gradient(x)))
                traced_once = jax.jit(nn.apply(step, Layer(config, parent=None)))
                for params, lora in zip(by_layer, unstack(self.get_variable("lora", "layers")), strict=True):
                    x, _ = traced_once({"params": params, "lora": lora}, x)
            else:
                x, _ = self.scan(nn.remat(step, prevent_cse=False) if config.remat else step, x)
        return self.norm(x)

    @nn.nowrap
    def scan(self, step: Callable[..., Any], carry: Any, *xs: Any) -> tuple[Any, Any]:
        """Scans `step(layer, carry, *xs)` over the layers."""
        return nn.scan(
            step,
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
        return self.embedding[tokens].astype(jnp.float32)


def unstack(tree: Any) -> tuple[Any, ...]:
    """Splits a tree of stacked arrays into one tree for each layer."""
    leaves, structure = jax.tree.flatten(tree)
    return tuple(jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True))
