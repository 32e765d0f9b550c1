"""One stack of layers over packed tokens: T5's encoder, T5's decoder or a decoder-only model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.attention import HIDDEN, attend, attend_folded
from magellax.models.pretrained.blocks import Rows, map_rows
from magellax.models.pretrained.layers import Attention, Layer, Stack
from magellax.models.pretrained.packing import Packing
from magellax.models.pretrained.positions import rotate


class States(NamedTuple):
    """A vector for each packed token."""

    rows: jax.Array  # float32[rows, width]
    packing: Packing


class Order(NamedTuple):
    """How a state's slots stand to each other."""

    positions: Any  # int[slots] on the host for T5; int32[batch, slots] for a rotary model
    sees: np.ndarray | None  # bool[query slots, key slots]; None when every slot sees every other


@dataclass(frozen=True)
class Transformer:
    arch: Architecture
    remat: bool

    def __call__(
        self, stack: Stack, adapters: Any, inputs: States, order: Order, memory: States | None = None
    ) -> States:
        """The final, normalised states. `adapters` are the stack's, already scaled; `memory` is the encoder's."""
        arch, packing = self.arch, inputs.packing
        on_rows = partial(map_rows, packing=packing)
        bias = self._bias(stack, order)
        turns = None if arch.rotary is None else arch.rotary.turns(packing.to_rows(order.positions))
        cross = (
            None if memory is None else self._cross_attention(packing, memory, stack.layers.attention.key.kernel.dtype)
        )

        def run_layer(x: jax.Array, weights: tuple[Layer, Any]) -> tuple[jax.Array, None]:
            layer, lora = weights
            last = layer.attention
            q, k, v = on_rows([_project], x, last, lora["attention"])
            if turns is not None:
                q, k = rotate(q, *turns), rotate(k, *turns)
            mixed = attend(arch, q, (k, v), bias, queries=packing, keys=packing)
            if cross is not None and layer.cross_attention is not None:
                x, q = on_rows([_add_output, _cross_query], (x, mixed), (last, layer), lora["cross"]["query"])
                last = layer.cross_attention
                mixed = cross(last, lora["cross"]["value"], q)
            return on_rows([_add_output, _expand, _contract], (x, mixed), (last, layer), None), None

        step = jax.checkpoint(run_layer, prevent_cse=False) if self.remat else run_layer
        rows, _ = jax.lax.scan(step, inputs.rows, (stack.layers, adapters))
        return States(stack.norm(rows), packing)

    def _bias(self, stack: Stack, order: Order) -> jax.Array | None:
        """float32[1 or heads, query slots, key slots]"""
        bias = None
        if self.arch.buckets is not None and stack.position_bias is not None:
            bias = stack.position_bias.T[:, self.arch.buckets.classify(order.positions, causal=order.sees is not None)]
        return bias if order.sees is None else jnp.where(order.sees[None], 0.0 if bias is None else bias, HIDDEN)

    def _cross_attention(self, queries: Packing, memory: States, dtype: np.dtype) -> Callable[..., jax.Array]:
        """A function from a block, its value adapter and the query rows to what they read in `memory`."""
        keys, rows = memory.packing, memory.rows.astype(dtype)
        if queries.row.shape[1] == 1:
            slots = keys.to_slots(rows)

            def folded(block: Attention, lora: Any, q: jax.Array) -> jax.Array:
                mixed = attend_folded(self.arch, block, lora, queries.to_slots(q)[:, 0], slots, keys.filled)
                return queries.to_rows(mixed[:, None])

            return folded

        def projected(block: Attention, lora: Any, q: jax.Array) -> jax.Array:
            key_value = map_rows([_cross_key_value], rows, block, lora, packing=keys)
            return attend(self.arch, q, key_value, None, queries=queries, keys=keys)

        return projected


# The stages of a layer, for `map_rows`. Those that follow an attention block are given that block and the whole layer.


def _project(x: jax.Array, block: Attention, lora: Any) -> Rows:
    x = block.norm(x)
    return block.query(x, lora["query"]), block.key(x), block.value(x, lora["value"])


def _add_output(rows: Rows, frozen: tuple[Attention, Layer], _: None) -> Rows:
    (x, mixed), (block, _layer) = rows, frozen
    return x + block.output(mixed)


def _cross_query(x: jax.Array, frozen: Any, lora: Any) -> Rows:
    block = frozen[1].cross_attention
    return x, block.query(block.norm(x), lora)


def _cross_key_value(memory: jax.Array, block: Attention, lora: Any) -> Rows:
    return block.key(memory), block.value(memory, lora)


def _expand(x: jax.Array, frozen: tuple[Attention, Layer], _: None) -> Rows:
    return x, frozen[1].feed_forward.expand(x)


def _contract(rows: Rows, frozen: tuple[Attention, Layer], _: None) -> Rows:
    x, inner = rows
    return x + frozen[1].feed_forward.contract(*inner)
