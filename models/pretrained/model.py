"""A pretrained model as a `Backbone`: how prompts and candidates are laid out for the transformer, and read back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.backbone import Cost, Scored, Weights
from magellax.models.device import Device, Kernel
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.bins import MIN_BINNED, Bins, fit_bins, owned, pack_bins, padded_bins, place
from magellax.models.pretrained.blocks import map_rows
from magellax.models.pretrained.cost import estimate_cost
from magellax.models.pretrained.layers import Frozen, product, unstacked
from magellax.models.pretrained.layout import Source, adapted, layout
from magellax.models.pretrained.packing import Packing, pack, prefix_owners, take
from magellax.models.pretrained.settings import PretrainedSettings
from magellax.models.pretrained.tokenizer import PretrainedTokenizer
from magellax.models.pretrained.transformer import Order, States, Transformer


class _Grid(NamedTuple):
    """What one stack of layers reads. Both are int32[batch, slots]."""

    tokens: jax.Array
    owner: jax.Array  # the slot of the same state whose row each slot uses


@dataclass(frozen=True)
class Pretrained:
    """T5 or a model of the Llama family, with LoRA adapters. `load_pretrained` builds one.

    The decoder reads each state as a tree: a *stem* (T5's start token, or a decoder-only model's whole prompt) and a
    branch for each candidate. Its slots are the stem's, then each candidate's in turn.
    """

    name: str  # a Hugging Face id or an absolute path
    architecture: Architecture
    settings: PretrainedSettings
    dtype: str  # the setting, with "auto" resolved
    block_overhead: int  # what it costs a CPU to start on a block of tokens, in tokens
    tokenizer: PretrainedTokenizer = field(compare=False, repr=False)
    device: Device = field(default_factory=Device)
    kernel: Kernel = "plain"  # for attention
    bins: tuple[tuple[tuple[int, ...], Bins], ...] = ()  # see `packed_for`; each under its stacks' slots
    unroll: bool = False  # see `Transformer`

    @property
    def width(self) -> int:
        return self.architecture.width

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        """As PEFT starts them: A uniform within 1 / sqrt(inputs) and B zero, which leaves the model as it was."""
        kernels, nesting = jax.tree.flatten(adapted(layout(self.architecture, own_head=False)))

        def start(kernel: Source, key: jax.Array) -> dict[str, jax.Array]:
            (layers, inputs, outputs), rank = kernel.stacked_shape, self.settings.lora_rank
            a = jax.random.uniform(key, (layers, rank, inputs), jnp.float32, -1, 1) * inputs**-0.5
            return {"a": a, "b": jnp.zeros((layers, outputs, rank), jnp.float32)}

        return jax.tree.unflatten(nesting, map(start, kernels, jax.random.split(key, len(kernels))))

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> Scored:
        """A candidate's hidden vector is the final state after its last token."""
        frozen = jax.lax.stop_gradient(frozen)
        rows, path = self._paths(frozen, adapters, prompt, candidates)
        last = jnp.take_along_axis(path, (candidates != PAD).sum(-1, keepdims=True), axis=-1)[..., 0]
        return Scored(self._read_scores(frozen, rows, path[..., :-1], candidates), take(rows, last))

    def score_only(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> jax.Array:
        """`score(...).scores` for less: a candidate's last token serves only its hidden vector, so it is not read."""
        frozen = jax.lax.stop_gradient(frozen)
        return self._read_scores(frozen, *self._paths(frozen, adapters, prompt, _all_but_last(candidates)), candidates)

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        """T5's decoder state at position 0, or a decoder-only model's at the prompt's last token."""
        states, stem_end = self._decode(jax.lax.stop_gradient(frozen), adapters, prompt, _no_candidates(prompt))
        return take(states.rows, stem_end)

    def packed_for(self, samples: Iterable[tuple[str, jax.Array, jax.Array | None]]) -> "Pretrained | None":
        """See `PacksTightly`. None on a CPU, where padding already costs nothing."""
        if not self.device.is_accelerator:
            return None
        bins = {}
        for method, prompt, candidates in samples:
            slots, sizes = jax.jit(self._measure, static_argnums=0)(method, prompt, candidates)
            key = tuple(map(int, slots))
            bins[key] = fit_bins(np.asarray(sizes), key)
        return replace(self, bins=tuple(bins.items()), unroll=not self.settings.remat)

    def prepared(self, frozen: Frozen) -> Frozen:
        """See `PacksTightly`. Each layer's weights are copied out of their stack once, and not in every pass."""
        stacks = {name: stack for name in ("encoder", "decoder") if (stack := getattr(frozen, name)) is not None}
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(stacks))
        layers = self.architecture.encoder_layers + self.architecture.decoder_layers
        if not (self.unroll and self.device.unrolls(layers, size)):
            return frozen
        return frozen.replace(**{name: one.replace(by_layer=unstacked(one.layers)) for name, one in stacks.items()})

    def for_batch(self, states: int) -> "Pretrained":
        """See `PacksTightly`."""
        return self if states >= MIN_BINNED else replace(self, bins=())

    def has_room(self, method: str, prompt: jax.Array, candidates: jax.Array | None = None) -> jax.Array | None:
        """See `PacksTightly`."""
        slots, sizes = self._measure(method, prompt, candidates)
        bins = self._bins(slots)
        return place(sizes, bins)[1] if bins.states > 1 else None

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        """For a state with no padding and no common prefixes. Both save arithmetic, but not memory."""
        sizes = jnp.dtype(self.dtype).itemsize, prompt_tokens, candidates, candidate_tokens
        return estimate_cost(self.architecture, self.settings, *sizes, keeps_logits=self.device.is_accelerator)

    def _scaled(self, adapters: Weights) -> Weights:
        """With alpha / rank multiplied in, as the layers take them."""
        scale = self.settings.lora_alpha / self.settings.lora_rank
        return jax.tree.map_with_path(lambda path, x: x * scale if path[-1].key == "b" else x, adapters)

    def _measure(
        self, method: str, prompt: jax.Array, candidates: jax.Array | None
    ) -> tuple[tuple[int, ...], jax.Array]:
        """The slots of each stack in a call of `method`, and the rows[batch, stacks] that each state needs."""
        read = _no_candidates(prompt) if candidates is None else candidates
        return _sizes(self._grids(prompt, _all_but_last(read) if method == "score_only" else read))

    def _bins(self, slots: tuple[int, ...]) -> Bins:
        return dict(self.bins).get(slots) or padded_bins(slots)

    def _grids(self, prompt: jax.Array, candidates: jax.Array) -> list[_Grid]:
        """What each stack reads: T5's encoder the prompt, and the decoder the tree."""
        if not self.architecture.encoder_layers:
            return [_tree(prompt, candidates)]
        start = jnp.where(prompt[:, :1] == PAD, PAD, self.architecture.start_token)
        return [_tree(prompt, _no_candidates(prompt)), _tree(start, candidates)]

    def _pack(self, grids: list[_Grid], prompt: jax.Array) -> list[Packing]:
        if not self.device.is_accelerator:
            owners = [grid.owner + jnp.arange(len(prompt))[:, None] * grid.owner.shape[1] for grid in grids]
            if not self.architecture.encoder_layers:  # prompts that open alike share those rows too
                state, slot = jnp.divmod(prefix_owners(prompt), prompt.shape[1])
                owners[0] = owners[0].at[:, : prompt.shape[1]].set(state * owners[0].shape[1] + slot)
            return [pack(grid.tokens != PAD, self.block_overhead, own) for grid, own in zip(grids, owners, strict=True)]
        slots, sizes = _sizes(grids)
        bins = self._bins(slots)
        first, count = place(sizes, bins)[0], -(-len(prompt) // bins.states)
        return [
            pack_bins(grid.tokens != PAD, grid.owner, first[:, stack], count, bins.rows[stack])
            for stack, grid in enumerate(grids)
        ]

    def _transformer(self) -> Transformer:
        return Transformer(self.architecture, self.settings.remat, self.kernel, self.device.is_accelerator, self.unroll)

    def _encode(self, frozen: Frozen, scaled: Weights, prompt: jax.Array, packing: Packing | None = None) -> States:
        """T5's encoder."""
        assert frozen.encoder is not None
        packing = packing or self._pack(self._grids(prompt, _no_candidates(prompt)), prompt)[0]
        order = Order(np.arange(prompt.shape[1]), None)
        return self._transformer()(frozen.encoder, scaled["encoder"], _embedded(frozen, prompt, packing), order)

    def _paths(
        self, frozen: Frozen, adapters: Weights, prompt: jax.Array, candidates: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The final states[rows, width], and path[batch, candidates, 1 + tokens]: the stem's last row, then the row of
        each token. The state in one row of a path predicts the token of the next."""
        states, stem_end = self._decode(frozen, adapters, prompt, candidates)
        batch, count, length = candidates.shape
        slots = states.packing.row
        branches = slots[:, slots.shape[1] - count * length :].reshape(candidates.shape)
        stems = jnp.broadcast_to(stem_end[:, None, None], (batch, count, 1))
        return states.rows, jnp.concatenate([stems, branches], axis=-1)

    def _read_scores(self, frozen: Frozen, rows: jax.Array, before: jax.Array, candidates: jax.Array) -> jax.Array:
        """float32[batch, candidates], where rows[before] predict the candidates' tokens."""
        filled = candidates != PAD
        before = jnp.where(filled, before, len(rows))
        head = frozen.embedding if frozen.head is None else frozen.head
        rows *= self.architecture.logit_scale
        logits = (take(rows, before) * head[jnp.maximum(candidates, 0)]).sum(-1)
        if self.settings.scoring != "logits":
            logits -= self._log_normalisers(head, rows, before)
        tokens = jnp.maximum(filled.sum(-1), 1) if self.settings.scoring == "mean-log-prob" else 1
        return logits.sum(-1) / tokens

    def _decode(
        self, frozen: Frozen, adapters: Weights, prompt: jax.Array, candidates: jax.Array
    ) -> tuple[States, jax.Array]:
        """The decoder's final states, and the row[batch] of each stem's last token."""
        adapters, grids = self._scaled(adapters), self._grids(prompt, candidates)
        packings = self._pack(grids, prompt)
        memory = None if frozen.encoder is None else self._encode(frozen, adapters, prompt, packings[0])
        tokens, packing, stem_slots = grids[-1].tokens, packings[-1], prompt.shape[1] if memory is None else 1

        stem_lengths = (tokens[:, :stem_slots] != PAD).sum(-1, keepdims=True)
        order = _tree_order(stem_slots, *candidates.shape[1:])
        if memory is None:  # a branch goes on from the prompt's last token, not from its padding
            in_branch = np.arange(tokens.shape[1]) >= stem_slots
            order = order._replace(positions=order.positions + in_branch * (stem_lengths - stem_slots))
        inputs = _embedded(frozen, tokens, packing)
        states = self._transformer()(frozen.decoder, adapters["decoder"], inputs, order, memory)
        return states, jnp.take_along_axis(packing.row, jnp.maximum(stem_lengths - 1, 0), axis=1)[:, 0]

    def _log_normalisers(self, head: jax.Array, rows: jax.Array, wanted: jax.Array) -> jax.Array:
        """The log-sum-exp over the vocabulary at rows[wanted]. A CPU computes it once for each distinct row."""
        if self.device.is_accelerator:
            if len(rows) <= wanted.size:
                return take(_log_normaliser(rows, head, None), wanted)
            return _log_normaliser(take(rows, wanted.ravel()), head, None).reshape(wanted.shape) * (wanted < len(rows))
        packing = pack(jnp.zeros(len(rows), bool).at[wanted].set(True, mode="drop")[None], self.block_overhead)
        values = map_rows([_log_normaliser], packing.to_rows(rows[None]), head, None, packing=packing)
        return take(packing.to_slots(values)[0], wanted)


def _embedded(frozen: Frozen, tokens: jax.Array, packing: Packing) -> States:
    return States(frozen.embedding[packing.to_rows(tokens)].astype(jnp.float32), packing)


def _log_normaliser(rows: jax.Array, head: jax.Array, _: Any) -> jax.Array:
    return jax.nn.logsumexp(product("rw,vw->rv", rows, head, jnp.float32), axis=-1)


def _no_candidates(prompt: jax.Array) -> jax.Array:
    return jnp.zeros((len(prompt), 0, 0), jnp.int32)


def _all_but_last(candidates: jax.Array) -> jax.Array:
    return jnp.where(candidates[..., 1:] == PAD, PAD, candidates[..., :-1])


def _sizes(grids: list[_Grid]) -> tuple[tuple[int, ...], jax.Array]:
    rows = [owned(grid.tokens != PAD, grid.owner).sum(-1) for grid in grids]
    return tuple(grid.tokens.shape[1] for grid in grids), jnp.stack(rows, axis=-1)


def _tree(stem: jax.Array, candidates: jax.Array) -> _Grid:
    """The stem, then a branch for each candidate. Branches that open alike share those rows. No stem has no branch."""
    batch, stem_slots = stem.shape
    grid = _Grid(stem, jnp.broadcast_to(jnp.arange(stem_slots), stem.shape))
    if not candidates.size:
        return grid
    branches = jnp.where(stem[:, :1] == PAD, PAD, candidates.reshape(batch, -1))
    owners = jax.vmap(prefix_owners)(candidates).reshape(batch, -1) + stem_slots
    return _Grid(jnp.concatenate([stem, branches], axis=1), jnp.concatenate([grid.owner, owners], axis=1))


def _tree_order(stem_slots: int, candidates: int, candidate_slots: int) -> Order:
    """A slot sees itself and what comes before it, in the stem and in its own branch."""
    positions = np.concatenate([np.arange(stem_slots), stem_slots + np.tile(np.arange(candidate_slots), candidates)])
    branch_start = np.arange(len(positions)) - positions  # added to a position past the stem, it gives the slot
    slot = positions + (positions >= stem_slots) * branch_start[:, None]
    return Order(positions, np.where(positions <= positions[:, None], slot, -1))
