"""Applies row-wise functions to the rows in use and skips the padding, with static shapes.

A loop runs over blocks of rows, for as many blocks as hold tokens. JAX cannot differentiate a loop of unknown length
in reverse, so the gradient is a second such loop.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from magellax.models.pretrained.packing import Dense, Packing

Rows = Any  # a tree of float arrays [rows, ...]

# (rows, frozen, adapters) -> rows, with no row affecting another, and closed over no array. The backward pass keeps a
# stage's inputs and recomputes the rest, so a stage should *end* with its matmuls, which are then never recomputed.
Stage = Callable[[Rows, Any, Any], Rows]

_MIN_RAGGED, _LENGTHS = 128, 4  # slots, under which a loop costs more than padding; and the sizes that are compiled


def map_module_rows(
    module: nn.Module, stages: Sequence[Callable[..., Rows]], rows: Rows, packing: Packing, *lora: str
) -> Rows:
    """`map_rows` lifted to Flax, for stages that are methods of `module`.

    The stages may read the adapters whose path starts with one of `lora`. The backward loop sums their gradients.
    """
    if module.is_initializing():
        return reduce(lambda rows, stage: stage(module, rows), stages, rows)
    unbound, variables = module.unbind()
    flat = flatten_dict(variables.get("lora", {}), sep="/")
    adapters = unflatten_dict({path: x for path, x in flat.items() if path.startswith(lora)}, sep="/")
    return map_rows([_pure(unbound, stage) for stage in stages], rows, variables["params"], adapters, packing=packing)


@cache
def _pure(module: nn.Module, method: Callable[..., Rows]) -> Stage:
    """Turns a method into a `Stage`. Cached and jitted, so that Flax runs once for each shape and not at every pass."""
    apply = nn.apply(method, module)
    return jax.jit(lambda rows, params, lora: apply({"params": params, "lora": lora}, rows), inline=True)


def map_rows(stages: Sequence[Stage], rows: Rows, frozen: Any, adapters: Any, *, packing: Packing) -> Rows:
    """Applies the stages in step to the rows in use. The others come out finite, and must not be read."""
    count, block = packing.count, packing.block
    if len(packing.slot) == block:
        # No loop is needed. Saving only the matmuls' outputs takes about the memory that `estimate_cost` assumes.
        remat = partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
        return _chain([remat(stage) for stage in stages], frozen, adapters, rows)[0]
    return _blockwise(tuple(stages), block, max_over_vmap((count + block - 1) // block), rows, frozen, adapters)


def is_ragged(packing: Packing, slots: int) -> bool:
    """Whether texts of so many slots should attend one at a time, by `map_by_length`."""
    return not isinstance(packing, Dense) and slots >= _MIN_RAGGED


def map_by_length(function: Callable[[int, Any], jax.Array], slots: int, lengths: jax.Array, texts: Any) -> jax.Array:
    """Maps `function(size, text)` over texts, each at a static size that holds its length. Length 0 gives zeros."""
    sizes = [-(-slots * part // _LENGTHS) for part in range(1, _LENGTHS + 1)]
    # Checkpointed, or each branch would return zeros for what all the others keep for their gradients.
    branches = [jax.checkpoint(partial(function, size), prevent_cse=False) for size in sizes]
    result = jax.eval_shape(branches[0], jax.tree.map(lambda x: x[0], texts))
    choices = [lambda _: jnp.zeros(result.shape, result.dtype), *branches]
    choice = (lengths[:, None] > np.array([0, *sizes[:-1]])).sum(axis=1)
    return jax.lax.map(lambda row: jax.lax.switch(max_over_vmap(row[0]), choices, row[1]), (choice, texts))


@jax.custom_batching.custom_vmap
def max_over_vmap(blocks: jax.Array) -> jax.Array:
    """Takes the maximum over a `vmap` axis. A loop of batched length would copy all its buffers at every iteration."""
    return blocks


@max_over_vmap.def_vmap
def _max_over_vmap_rule(axis_size: int, batched: Sequence[bool], blocks: jax.Array) -> tuple[jax.Array, bool]:
    return max_over_vmap(blocks.max()), False


def _chain(stages: Sequence[Stage], frozen: Any, adapters: Any, rows: Rows) -> tuple[Rows, list[Rows]]:
    """Runs the stages. Returns the last one's output, and the inputs of all stages but the first."""
    outputs = []
    for stage in stages:
        rows = stage(rows, frozen, adapters)
        outputs.append(rows)
    return outputs[-1], outputs[:-1]


def _loop(body: Callable[[Rows], tuple[Rows, Any]], rows: Rows, block: int, blocks: jax.Array) -> tuple[Rows, Any]:
    """Runs `body` on each block of rows. Its first outputs are concatenated, and its second outputs summed."""
    size = len(jax.tree.leaves(rows)[0])

    def read(index: jax.Array | int) -> Rows:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * block, block), rows)

    # Traced once, for the shapes here and for the loop below.
    body = jax.jit(body, inline=True)

    def step(index: jax.Array, carry: tuple[Rows, Any]) -> tuple[Rows, Any]:
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * block, axis=0)
        part, term = body(read(index))
        return jax.tree.map(write, carry[0], part), jax.tree.map(jnp.add, carry[1], term)

    part, term = jax.eval_shape(body, read(0))
    joined = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), part)
    return jax.lax.fori_loop(0, blocks, step, (joined, jax.tree.map(jnp.zeros_like, term)))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _blockwise(stages: Sequence[Stage], block: int, blocks: jax.Array, rows: Rows, frozen: Any, adapters: Any) -> Rows:
    return _loop(lambda part: (_chain(stages, frozen, adapters, part)[0], None), rows, block, blocks)[0]


def _forward(
    stages: Sequence[Stage], block: int, blocks: jax.Array, rows: Rows, frozen: Any, adapters: Any
) -> tuple[Rows, Any]:
    (output, between), _ = _loop(lambda part: (_chain(stages, frozen, adapters, part), None), rows, block, blocks)
    return output, (blocks, [rows, *between], frozen, adapters)


def _backward(stages: Sequence[Stage], block: int, saved: Any, cotangent: Rows) -> tuple[None, Rows, None, Any]:
    blocks, inputs, frozen, adapters = saved

    def pull_back(part: tuple[list[Rows], Rows]) -> tuple[Rows, Any]:
        inputs, cotangent = part
        terms = []
        for stage, rows in reversed(list(zip(stages, inputs, strict=True))):
            cotangent, term = jax.vjp(lambda x, a, stage=stage: stage(x, frozen, a), rows, adapters)[1](cotangent)
            terms.append(term)
        return cotangent, jax.tree.map(lambda *parts: sum(parts), *terms)

    row_gradient, adapter_gradient = _loop(pull_back, (inputs, cotangent), block, blocks)
    return None, row_gradient, None, adapter_gradient


_blockwise.defvjp(_forward, _backward)
