"""The loops that write completions token by token.

Shapes are static, so the work follows the completions in stages. A step reads a fixed number of the cache's slots,
which grows from one loop to the next, and a fixed number of rows, which halves once half the completions have ended.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.device import Device, bounded_loop
from magellax.models.lexicon import PAD
from magellax.models.pretrained.blocks import max_over_vmap
from magellax.models.pretrained.cache import Cache
from magellax.models.pretrained.packing import Packing
from magellax.models.writing import Completions, Sampling, next_options

STRIDE = 32  # tokens between an accelerator's checks for the end, as each check waits for the host
_MIN_ROWS, _MAX_HALVINGS = 8, 3  # fewer rows take no less time, which then goes into reading the weights
_MIN_HALVED = 24  # slots. Shorter completions would not repay the compiling of more loops

Step = Callable[[Cache, jax.Array, jax.Array, int], tuple[Completions, Cache]]
"""From the cache, the last tokens [rows], their slot and the slots to read, to the next tokens [rows] and the cache."""


class _Loop(NamedTuple):
    written: Completions  # [slots, prompts, group]
    last: jax.Array  # int32[rows]: each row's last token, or PAD if it has ended
    cache: Cache
    length: jax.Array  # the tokens written so far


class _Choice(NamedTuple):
    written: Completions  # [rows, slots]
    alive: jax.Array  # bool[rows, options]: those that start with what is written
    cache: Cache
    slot: jax.Array


def write(
    step: Step, first: Completions, empty_cache: Callable[[int], Cache], sampling: Sampling, device: Device
) -> Completions:
    """Continues the `first` tokens [rows] until all have ended. Returns [prompts, group, max_tokens]."""
    read = sampling.max_tokens - 1  # the last token is never read
    stride = min(STRIDE, max(read, 1)) if device.is_accelerator else 1
    cache = empty_cache(slots := -(-read // stride) * stride)

    def add(loop: _Loop, new: Completions, going: jax.Array) -> _Loop:
        new = Completions(*(jnp.where(going, x, blank) for x, blank in zip(new, (PAD, 0, 0), strict=True)))
        put = partial(jax.lax.dynamic_update_index_in_dim, index=loop.length, axis=0)
        last = jnp.where(jnp.isin(new.tokens, np.array(sampling.stops, np.int32)), PAD, new.tokens)
        written = jax.tree.map(put, loop.written, _on_grid(new, loop.cache.packing))
        return _Loop(written, last, loop.cache, loop.length + 1)

    def one_token(size: int, _: jax.Array, loop: _Loop) -> _Loop:
        new, cache = step(loop.cache, loop.last, loop.length - 1, size)
        return add(loop._replace(cache=cache), new, loop.last != PAD)

    def continues(fewer: int, size: int, loop: _Loop) -> jax.Array:
        return (max_over_vmap((loop.last != PAD).sum()) > fewer) & (loop.length <= size)

    def by_completion(loop: _Loop) -> Completions:
        return jax.tree.map(lambda x: jnp.moveaxis(x[: sampling.max_tokens], 0, -1), loop.written)

    zeros = jnp.zeros((1 + slots, *cache.packing.row.shape))
    blank = Completions(jnp.full(zeros.shape, PAD, jnp.int32), zeros, zeros)
    loop = add(_Loop(blank, first.tokens, cache, jnp.int32(0)), first, first.tokens != PAD)
    if slots == stride:  # one stride is all, so no check could save anything
        return by_completion(jax.lax.fori_loop(0, stride, partial(one_token, slots), loop))
    widths = row_counts(len(first.tokens), slots)
    for halvings, (rows, fewer) in enumerate(zip(widths, [*widths[1:], 0], strict=True)):
        if halvings:
            kept = jnp.argsort(loop.last == PAD, stable=True)[:rows]
            loop = loop._replace(last=loop.last[kept], cache=loop.cache.keep(kept))
        sizes = _cache_sizes(slots, halvings, 4 if stride == 1 else 8)
        for start, size in zip([0, *sizes], sizes, strict=False):
            strides = partial(jax.lax.fori_loop, 0, stride, partial(one_token, size))
            # At most, the loops with all the rows write every token, and the others then write none.
            with bounded_loop(0 if halvings else (size - start) // stride):
                loop = jax.lax.while_loop(partial(continues, fewer, size), strides, loop)
    return by_completion(loop)


def write_option(
    read: Callable[[Cache, jax.Array, jax.Array, int], tuple[jax.Array, Cache]],
    draw: Callable[[jax.Array, jax.Array, jax.Array], Completions],
    states: jax.Array,
    empty_cache: Callable[[int], Cache],
    options: jax.Array,
    device: Device,
) -> Completions:
    """Writes one of options[rows, options, slots] for each row, from its states[rows, width]. Returns [rows, slots].

    `read` is a `Step` that gives states, and `draw(states, allowed[rows, options], slot)` picks one of those tokens.
    """
    slots = options.shape[-1]

    def add(choice: _Choice, states: jax.Array) -> _Choice:
        tokens = options[:, :, choice.slot]
        new = draw(states, next_options(tokens, choice.alive), choice.slot)
        written = jax.tree.map(lambda old, new: old.at[:, choice.slot].set(new), choice.written, new)
        return _Choice(written, choice.alive & (tokens == new.tokens[:, None]), choice.cache, choice.slot + 1)

    def one_token(choice: _Choice) -> _Choice:
        states, cache = read(choice.cache, choice.written.tokens[:, choice.slot - 1], choice.slot - 1, slots - 1)
        return add(choice._replace(cache=cache), states)

    def undecided(choice: _Choice) -> jax.Array:
        return (max_over_vmap(choice.alive.sum(axis=-1).max()) > 1) & (choice.slot < slots)

    zeros = jnp.zeros((len(options), slots))
    blank = Completions(jnp.full(zeros.shape, PAD, jnp.int32), zeros, zeros)
    choice = add(_Choice(blank, options[:, :, 0] != PAD, empty_cache(slots - 1), jnp.int32(0)), states)
    if device.is_accelerator:
        choice = jax.lax.fori_loop(1, slots, lambda _, choice: one_token(choice), choice)
    else:  # once one option is left, the rest of it is certain
        choice = jax.lax.while_loop(undecided, one_token, choice)
    tokens = options[jnp.arange(len(options)), choice.alive.argmax(axis=-1)]
    return Completions(tokens, *(jnp.where(tokens == PAD, 0, x) for x in choice.written[1:]))


def row_counts(rows: int, slots: int) -> list[int]:
    halved = (-(-rows // 2**halvings) for halvings in range(1, 1 + _MAX_HALVINGS))
    return [rows, *(count for count in halved if count >= _MIN_ROWS and slots >= _MIN_HALVED)]


def _cache_sizes(slots: int, halvings: int, stages: int) -> list[int]:
    """Lists the slots that each loop reads, in whole strides: they double and then, with all the rows, grow evenly."""
    even = slots if halvings else STRIDE * -(-slots // (stages * STRIDE))
    doubling = (STRIDE << power for power in range(halvings, slots.bit_length()))
    sizes = [*(size for size in doubling if size <= 0.75 * even), *range(even, slots - STRIDE // 2, even or 1)]
    return [*sizes, slots] if slots else []


def _on_grid(new: Completions, packing: Packing) -> Completions:
    """A completion that has no row has ended."""
    tokens, log_probability, entropy = map(packing.to_slots, new)
    return Completions(jnp.where(packing.filled, tokens, PAD), log_probability, entropy)
