"""A pretrained model as a `Backbone`: how prompts and candidates are laid out for the transformer, and read back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.backbone import Cost, Scored, Weights, check_tokens
from magellax.models.device import Device, Kernel
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.bins import MIN_BINNED, Bins, fit_bins, owned, pack_bins, padded_bins, place
from magellax.models.pretrained.branches import LONG_STEM, attention_weights
from magellax.models.pretrained.chat import chat_frame, end_tokens
from magellax.models.pretrained.cost import AttentionWeights, estimate_cost
from magellax.models.pretrained.generation import Generator, all_but_last
from magellax.models.pretrained.layers import init_lora_a
from magellax.models.pretrained.layout import ADAPTED_MODULES, Params, Source, adapted
from magellax.models.pretrained.packing import Packing, block_size, dense, pack, prefix_owners, take
from magellax.models.pretrained.settings import PretrainedSettings
from magellax.models.pretrained.tokenizer import PretrainedTokenizer
from magellax.models.pretrained.transformer import Inputs, Transformer, TransformerConfig, unstack
from magellax.models.pretrained.vocabulary import MAX_ROWS, log_normalisers
from magellax.models.writing import Frame

_FULLER = 2  # completions fill more of their slots than candidates do, so their blocks may be larger


class _Grid(NamedTuple):
    """The tokens of one stack of layers, before packing. Both are int32[batch, slots]."""

    tokens: jax.Array
    owner: jax.Array  # the slot of the same state whose row each slot uses


@dataclass(frozen=True)
class Pretrained(Generator):
    """T5 or a model of the Llama family, with LoRA adapters. `load_pretrained` builds one.

    The decoder reads each state as a tree: a *stem* (T5's start token, or a decoder-only model's whole prompt) and a
    branch for each candidate. Its slots are the stem's, then each candidate's in turn.
    """

    name: str  # a Hugging Face id or an absolute path
    architecture: Architecture
    settings: PretrainedSettings
    dtype: str  # the setting, with "auto" resolved
    tokenizer: PretrainedTokenizer = field(compare=False, repr=False)
    device: Device
    kernel: Kernel  # for attention
    block_overhead: int = 64  # what it costs a CPU, in tokens, to rearrange each kernel for a block of them
    bins: tuple[tuple[tuple[int, ...], Bins], ...] = ()  # from `packed_for`, keyed by the slots of each stack
    unroll: bool = False  # see `TransformerConfig`

    def init_adapters(self, frozen: Weights, key: jax.Array) -> Weights:
        """Initialises the adapters as PEFT does. B is zero, so they leave the model unchanged."""
        kernels, treedef = jax.tree.flatten(adapted(self.architecture, self.settings.adapted))

        def start(kernel: Source, key: jax.Array) -> dict[str, jax.Array]:
            (layers, inputs, outputs), rank = kernel.stacked_shape, self.settings.lora_rank
            return {"a": init_lora_a(key, (layers, rank, inputs)), "b": jnp.zeros((layers, outputs, rank), jnp.float32)}

        return jax.tree.unflatten(treedef, map(start, kernels, jax.random.split(key, len(kernels))))

    def score(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> Scored:
        """Scores the candidates. A candidate's hidden vector is the final state after its last token."""
        check_tokens(prompt, candidates)
        model = self.bind(jax.lax.stop_gradient(frozen), adapters)
        rows, path = self._paths(model, prompt, candidates)
        last = jnp.take_along_axis(path, (candidates != PAD).sum(-1, keepdims=True), axis=-1)[..., 0]
        scores = self._scores(model.head, rows, path[..., :-1], candidates)
        return Scored(scores, take(rows, last))

    def score_only(self, frozen: Weights, adapters: Weights, prompt: jax.Array, candidates: jax.Array) -> jax.Array:
        """Computes `score(...).scores` for less. It skips each candidate's last token, which only `hidden` needs."""
        check_tokens(prompt, candidates)
        model = self.bind(jax.lax.stop_gradient(frozen), adapters)
        return self._scores(model.head, *self._paths(model, prompt, all_but_last(candidates)), candidates)

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        """Returns T5's decoder state at position 0, or a decoder-only model's at the prompt's last token."""
        check_tokens(prompt)
        if self._is_long(prompt.shape[1]):
            return super().embed(frozen, adapters, prompt)
        model = self.bind(jax.lax.stop_gradient(frozen), adapters)
        rows, stem_end, _ = self._decode(model, prompt, _no_candidates(prompt))
        return take(rows, stem_end)

    def bind(self, frozen: Weights, adapters: Weights) -> Transformer:
        """Returns the Flax module with `frozen` as its "params", and the adapters times alpha / rank as its "lora"."""
        settings, dtype = self.settings, frozen.decoder.layers.attention.query.kernel.dtype
        scale = settings.lora_alpha / settings.lora_rank
        scaled = jax.tree.map_with_path(lambda path, x: x * scale if path[-1].key == "b" else x, adapters)
        lora = {
            name: {"layers": {ADAPTED_MODULES[kind]: block for kind, block in stack.items()}}
            for name, stack in scaled.items()
        }
        how = settings.remat, self.kernel, self.device.is_accelerator, self.unroll
        config = TransformerConfig(self.architecture, dtype, settings.lora_rank, *how, adapted=settings.adapted)
        return Transformer(config).bind({"params": frozen, "lora": lora})

    def end_tokens(self) -> tuple[int, ...]:
        """See `Writes`."""
        return end_tokens(self.name, self.tokenizer)

    def frame(self) -> Frame:
        """See `Converses`."""
        if self.architecture.encoder_layers:
            raise ValueError(f"{self.name} has an encoder, which cannot take turns; use a decoder-only model")
        return chat_frame(self.name, self.tokenizer) or super().frame()

    def packing(self, stem: jax.Array, branches: jax.Array, *, causal: bool = True) -> Packing:
        """See `Generator`. A CPU skips padding, and reads a shared prefix, such as a system prompt, once."""
        if self.device.is_accelerator:
            return super().packing(stem, branches)
        return _pack_rows(_tree(stem, branches), stem.shape[1] * causal, _FULLER * self.block_overhead)

    def log_normalisers(self, rows: jax.Array, head: jax.Array, packing: Packing) -> jax.Array:
        """See `Generator`. The head is frozen."""
        return log_normalisers(rows, head, self.known, packing)

    def text_cost(self, prompt_tokens: int, tokens: int, weights: AttentionWeights) -> Cost:
        """See `Generator`."""
        settings = replace(self.settings, scoring="log-prob")
        return estimate_cost(self.architecture, settings, self.dtype, prompt_tokens, tokens, weights)

    def overhead_bytes(self, tokens: int) -> float:
        """See `Writes`. Sampling copies the attention's projections, and training holds a block of logits twice."""
        arch, itemsize = self.architecture, jnp.dtype(self.dtype).itemsize
        joined = arch.decoder_layers * arch.width * (arch.heads + 2 * arch.key_heads) * arch.head_width * itemsize
        block = MAX_ROWS if self.device.is_accelerator else block_size(tokens, _FULLER * self.block_overhead)
        return max(joined, min(block, tokens) * arch.vocabulary * (4 + itemsize))

    def packed_for(self, samples: Iterable[tuple[str, jax.Array, jax.Array | None]]) -> "Pretrained | None":
        """Returns the model with bins sized for sample calls (method, prompt, candidates), or None on a CPU.

        `method` is "score", "score_only" or "embed". The caller must pass again whatever `has_room` reports.
        """
        if not self.device.is_accelerator:
            return None
        bins = {}
        for method, prompt, candidates in samples:
            slots, sizes = jax.jit(self._measure, static_argnums=0)(method, prompt, candidates)
            key = tuple(map(int, slots))
            bins[key] = fit_bins(np.asarray(sizes), key)
        return replace(self, bins=tuple(bins.items()), unroll=not self.settings.remat)

    def prepared(self, frozen: Params) -> Params:
        """Copies each layer's weights out of their stack, if the layers unroll. Call it once, before many passes."""
        stacks = {name: stack for name in ("encoder", "decoder") if (stack := frozen[name]) is not None}
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(stacks))
        layers = self.architecture.encoder_layers + self.architecture.decoder_layers
        if not (self.unroll and self.device.unrolls(layers, size)):
            return frozen
        return Params(frozen, **{name: Params(stack, by_layer=unstack(stack.layers)) for name, stack in stacks.items()})

    def for_batch(self, states: int) -> "Pretrained":
        """Returns the model for a batch of this size. A small batch is padded, not packed."""
        return self if states >= MIN_BINNED else replace(self, bins=())

    def has_room(self, method: str, prompt: jax.Array, candidates: jax.Array | None = None) -> jax.Array | None:
        """Returns bool[batch], the rows that fit, or None if all do. The others get finite, meaningless values."""
        if method == "embed" and self._is_long(prompt.shape[1]):
            return None
        slots, sizes = self._measure(method, prompt, candidates)
        bins = self._bins(slots)
        return place(sizes, bins)[1] if bins.states > 1 else None

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        """Assumes no padding and no shared prefixes. Both would save FLOPs, but not memory."""
        sizes = self.dtype, prompt_tokens, candidates * candidate_tokens
        weights: AttentionWeights = "recomputed" if self.kernel == "cudnn" else "kept"
        if not candidates and self._is_long(prompt_tokens):
            weights = attention_weights(self.architecture, self.kernel, prompt_tokens, 0)
        return estimate_cost(self.architecture, self.settings, *sizes, weights, holds_logits=self.device.is_accelerator)

    def _is_long(self, prompt_tokens: int) -> bool:
        """A long prompt is embedded as writing reads it, which keeps no attention weights and needs no mask."""
        return prompt_tokens > LONG_STEM and not self.architecture.encoder_layers

    def _measure(
        self, method: str, prompt: jax.Array, candidates: jax.Array | None
    ) -> tuple[tuple[int, ...], jax.Array]:
        """Counts the slots of each stack in a call of `method`, and the rows[batch, stacks] that each state needs."""
        read = _no_candidates(prompt) if candidates is None else candidates
        return _sizes(self._grids(prompt, all_but_last(read) if method == "score_only" else read))

    def _bins(self, slots: tuple[int, ...]) -> Bins:
        return dict(self.bins).get(slots) or padded_bins(slots)

    def _grids(self, prompt: jax.Array, candidates: jax.Array) -> list[_Grid]:
        """Lays out the tokens of each stack: the prompt for T5's encoder, and the tree for the decoder."""
        if not self.architecture.encoder_layers:
            return [_tree(prompt, candidates)]
        start = jnp.where(prompt[:, :1] == PAD, PAD, self.architecture.start_token)
        return [_tree(prompt, _no_candidates(prompt)), _tree(start, candidates)]

    def _pack(self, grids: list[_Grid], prompt: jax.Array) -> list[Packing]:
        if not self.device.is_accelerator:
            shared = 0 if self.architecture.encoder_layers else prompt.shape[1]
            return [_pack_rows(grid, shared, self.block_overhead) for grid in grids]
        slots, sizes = _sizes(grids)
        bins = self._bins(slots)
        first, count = place(sizes, bins)[0], -(-len(prompt) // bins.states)
        return [
            pack_bins(grid.tokens != PAD, grid.owner, first[:, stack], count, bins.rows[stack])
            for stack, grid in enumerate(grids)
        ]

    def _decode(self, model: Transformer, prompt: jax.Array, candidates: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the final states[rows, width], each stem's last row[batch], and the rows of the candidates' slots."""
        grids, source = self._grids(prompt, candidates), None
        packings, tokens, stem_slots = self._pack(grids, prompt), grids[-1].tokens, prompt.shape[1]
        if self.architecture.encoder_layers:
            source, stem_slots = Inputs(prompt, packings[0], np.arange(prompt.shape[1])), 1
        lengths = (tokens[:, :stem_slots] != PAD).sum(-1, keepdims=True)
        positions, sees = _tree_order(stem_slots, *candidates.shape[1:])
        if source is None:  # a branch continues from the prompt's last token, not from its padding
            positions = positions + (np.arange(tokens.shape[1]) >= stem_slots) * (lengths - stem_slots)
        rows, slots = model(Inputs(tokens, packings[-1], positions, sees), source), packings[-1].row
        return rows, jnp.take_along_axis(slots, jnp.maximum(lengths - 1, 0), axis=1)[:, 0], slots[:, stem_slots:]

    def _paths(self, model: Transformer, prompt: jax.Array, candidates: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the final states[rows, width], and path[batch, candidates, 1 + tokens]: the stem's last row, then the
        row of each token. The state in one row of a path predicts the token of the next."""
        rows, stem_end, branches = self._decode(model, prompt, candidates)
        stems = jnp.broadcast_to(stem_end[:, None, None], (*candidates.shape[:2], 1))
        return rows, jnp.concatenate([stems, branches.reshape(candidates.shape)], axis=-1)

    def _scores(self, head: jax.Array, rows: jax.Array, before: jax.Array, candidates: jax.Array) -> jax.Array:
        """Returns float32[batch, candidates], where rows[before] predict the candidates' tokens."""
        filled = candidates != PAD
        before = jnp.where(filled, before, len(rows))
        rows *= self.architecture.logit_scale
        logits = (take(rows, before) * head[jnp.maximum(candidates, 0)]).sum(-1)
        if self.settings.scoring != "logits":
            logits -= self._log_normalisers(head, rows, before)
        tokens = jnp.maximum(filled.sum(-1), 1) if self.settings.scoring == "mean-log-prob" else 1
        return logits.sum(-1) / tokens

    def _log_normalisers(self, head: jax.Array, rows: jax.Array, wanted: jax.Array) -> jax.Array:
        """Computes the log-sum-exp over the vocabulary at rows[wanted]. A CPU does so once for each distinct row."""
        if not self.device.is_accelerator:
            packing = pack(jnp.zeros(len(rows), bool).at[wanted].set(True, mode="drop")[None], self.block_overhead)
            return take(packing.to_slots(log_normalisers(packing.to_rows(rows[None]), head, None, packing))[0], wanted)
        if len(rows) > wanted.size:
            places = jnp.where(wanted < len(rows), jnp.arange(wanted.size).reshape(wanted.shape), wanted.size)
            rows, wanted = take(rows, wanted.ravel()), places
        return take(log_normalisers(rows, head, None, dense(jnp.ones((1, len(rows)), bool))), wanted)


def _pack_rows(grid: _Grid, shared: int, block_overhead: int) -> Packing:
    """Packs for a CPU. In the first `shared` slots, states share the rows of a common prefix too."""
    batch, slots = grid.tokens.shape
    owners = grid.owner + jnp.arange(batch)[:, None] * slots
    if shared:
        state, slot = jnp.divmod(prefix_owners(grid.tokens[:, :shared]), shared)
        owners = owners.at[:, :shared].set(state * slots + slot)
    return pack(grid.tokens != PAD, block_overhead, owners)


def _no_candidates(prompt: jax.Array) -> jax.Array:
    return jnp.zeros((len(prompt), 0, 0), jnp.int32)


def _sizes(grids: list[_Grid]) -> tuple[tuple[int, ...], jax.Array]:
    rows = [owned(grid.tokens != PAD, grid.owner).sum(-1) for grid in grids]
    return tuple(grid.tokens.shape[1] for grid in grids), jnp.stack(rows, axis=-1)


def _tree(stem: jax.Array, candidates: jax.Array) -> _Grid:
    """Lays out the stem and then each candidate. Candidates share common prefixes, and an empty stem gets none."""
    batch, stem_slots = stem.shape
    grid = _Grid(stem, jnp.broadcast_to(jnp.arange(stem_slots), stem.shape))
    if not candidates.size:
        return grid
    branches = jnp.where(stem[:, :1] == PAD, PAD, candidates.reshape(batch, -1))
    owners = jax.vmap(prefix_owners)(candidates).reshape(batch, -1) + stem_slots
    return _Grid(jnp.concatenate([stem, branches], axis=1), jnp.concatenate([grid.owner, owners], axis=1))


def _tree_order(stem_slots: int, candidates: int, candidate_slots: int) -> tuple[Any, np.ndarray]:
    """Returns `Inputs.positions` and `sees`. A slot attends causally, to the stem and to its own branch."""
    positions = np.concatenate([np.arange(stem_slots), stem_slots + np.tile(np.arange(candidate_slots), candidates)])
    branch_start = np.arange(len(positions)) - positions  # added to a position past the stem, it gives the slot
    slot = positions + (positions >= stem_slots) * branch_start[:, None]
    return positions, np.where(positions <= positions[:, None], slot, -1)
