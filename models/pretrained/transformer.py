"""One stack of layers over packed tokens: T5's encoder, T5's decoder or a decoder-only model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from magellax.models.device import Kernel
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.attention import attend, attend_folded
from magellax.models.pretrained.blocks import Rows, map_rows
from magellax.models.pretrained.layers import Attention, Layer, Stack, project, unstacked
from magellax.models.pretrained.packing import Mask, Packing
from magellax.models.pretrained.positions import rotate

LAYERS = "layers"  # names them in a profile


class States(NamedTuple):
    """A vector for each packed token."""

    rows: jax.Array  # float32[rows, width]
    packing: Packing


class Order(NamedTuple):
    """How a state's slots stand to each other."""

    positions: Any  # int[slots] on the host for T5; int32[batch, slots] for a rotary model
    sees: np.ndarray | None  # int[query slots, key slots]: the slot that a query sees at a key's position, or -1.
    # None when every slot sees every other


@dataclass(frozen=True)
class Transformer:
    arch: Architecture
    remat: bool
    kernel: Kernel = "plain"
    fused: bool = False  # arrange the arithmetic so that an accelerator moves fewer bytes
    unroll: bool = False  # write every layer out: a longer compile, but no copies into and out of a loop's buffers

    def __call__(
        self, stack: Stack, adapters: Any, inputs: States, order: Order, memory: States | None = None
    ) -> States:
        """The final, normalised states. `adapters` are the stack's, already scaled; `memory` is the encoder's."""
        arch, packing, dtype = self.arch, inputs.packing, stack.layers.attention.key.kernel.dtype
        on_rows = partial(map_rows, packing=packing)
        stages = _project, _add_output, _expand, _contract
        project_all, add_output, expand, contract = (partial(stage, fused=self.fused) for stage in stages)
        mask = packing.mask(packing, self._bias(stack, order), order.sees, dtype)
        turns = None if arch.rotary is None else arch.rotary.turns(packing.to_rows(order.positions))
        cross = None if memory is None else self._cross_attention(packing, memory, dtype)

        def self_attention(x: jax.Array, block: Attention, lora: Any) -> jax.Array:
            if packing.row.shape[1] == 1 and arch.heads == arch.key_heads:  # a lone token reads only itself
                return on_rows([_value], x, block, lora["value"])
            q, k, v = on_rows([project_all], x, block, lora)
            if turns is not None:
                q, k = rotate(q, *turns), rotate(k, *turns)
            return self._attend(q, k, v, mask, packing, packing)

        def run_layer(x: jax.Array, weights: tuple[Layer, Any]) -> tuple[jax.Array, None]:
            layer, lora = weights
            last = layer.attention
            mixed = self_attention(x, last, lora["attention"])
            if cross is not None and layer.cross_attention is not None:
                x, q = on_rows([add_output, _cross_query], (x, mixed), (last, layer), lora["cross"]["query"])
                last = layer.cross_attention
                mixed = cross(last, lora["cross"]["value"], q)
            return on_rows([add_output, expand, contract], (x, mixed), (last, layer), None), None

        with jax.named_scope(LAYERS):
            if self.unroll and stack.by_layer:
                rows, traced_once = inputs.rows, jax.jit(run_layer)
                for weights in zip(_tied(stack.by_layer, rows), unstacked(adapters), strict=True):
                    rows, _ = traced_once(rows, weights)
            else:
                step = jax.checkpoint(run_layer, prevent_cse=False) if self.remat else run_layer
                rows, _ = jax.lax.scan(step, inputs.rows, (stack.layers, adapters))
        return States(stack.norm(rows), packing)

    def _bias(self, stack: Stack, order: Order) -> jax.Array | None:
        """float32[heads, query slots, key slots]"""
        if self.arch.buckets is None or stack.position_bias is None:
            return None
        return stack.position_bias.T[:, self.arch.buckets.classify(order.positions, causal=order.sees is not None)]

    def _by_head(self, packing: Packing, rows: jax.Array) -> jax.Array:
        return packing.to_groups(rows.reshape(len(rows), -1, self.arch.head_width))

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, queries: Packing, keys: Packing
    ) -> jax.Array:
        """From rows to rows, each [rows, heads * head_width]."""
        grouped = self._by_head(queries, q), self._by_head(keys, k), self._by_head(keys, v)
        return queries.from_groups(attend(self.arch, self.kernel, *grouped, mask)).reshape(q.shape)

    def _cross_attention(self, queries: Packing, memory: States, dtype: np.dtype) -> Callable[..., jax.Array]:
        """A function from a block, its value adapter and the query rows to what they read in `memory`."""
        keys, rows = memory.packing, memory.rows.astype(dtype)
        mask = queries.mask(keys, None, None, dtype)
        if queries.row.shape[1] == 1:
            groups = keys.to_groups(rows)

            def folded(block: Attention, lora: Any, q: jax.Array) -> jax.Array:
                # XLA in JAX 0.10 cannot tile the gradient's products once it has fused a transpose of q into them.
                q = jax.lax.optimization_barrier(q) if self.fused and jax.__version_info__ < (0, 11) else q
                mixed = attend_folded(self.arch, block, lora, self._by_head(queries, q), groups, mask)
                return queries.from_groups(mixed).reshape(q.shape)

            return folded

        def projected(block: Attention, lora: Any, q: jax.Array) -> jax.Array:
            # Tied to the query, so that XLA does not compute and hold every layer's keys and values at the start.
            read, q = jax.lax.optimization_barrier((rows, q)) if self.fused else (rows, q)
            k, v = map_rows([partial(_cross_key_value, fused=self.fused)], read, block, lora, packing=keys)
            return self._attend(q, k, v, mask, queries, keys)

        return projected


def _tied(frozen: Any, rows: jax.Array) -> Any:
    """The same weights, but not to XLA, which would join the rows of two passes by copying them to share a product."""
    return jax.lax.optimization_barrier((frozen, jax.lax.stop_gradient(rows)))[0]


# The stages of a layer, for `map_rows`. Those that follow an attention block are given that block and the whole layer.


def _project(x: jax.Array, block: Attention, lora: Any, *, fused: bool) -> Rows:
    layers = block.query, block.key, block.value
    return tuple(project(block.norm(x), layers, (lora["query"], None, lora["value"]), fused=fused))


def _value(x: jax.Array, block: Attention, lora: Any) -> Rows:
    return block.value(block.norm(x), lora)


def _add_output(rows: Rows, frozen: tuple[Attention, Layer], _: None, *, fused: bool) -> Rows:
    (x, mixed), (block, _layer) = rows, frozen
    return block.output.added_to(x, mixed, fused=fused)


def _cross_query(x: jax.Array, frozen: Any, lora: Any) -> Rows:
    block = frozen[1].cross_attention
    return x, block.query(block.norm(x), lora)


def _cross_key_value(memory: jax.Array, block: Attention, lora: Any, *, fused: bool) -> Rows:
    return tuple(project(memory, (block.key, block.value), (None, lora), fused=fused))


def _expand(x: jax.Array, frozen: tuple[Attention, Layer], _: None, *, fused: bool) -> Rows:
    return x, frozen[1].feed_forward.expand(x, fused=fused)


def _contract(rows: Rows, frozen: tuple[Attention, Layer], _: None, *, fused: bool) -> Rows:
    x, inner = rows
    return frozen[1].feed_forward.contract(x, *inner, fused=fused)
