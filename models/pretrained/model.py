"""A pretrained model as a `Backbone`: how prompts and candidates are laid out for the transformer, and read back."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from magellax.models.backbone import Cost, Scored, Weights
from magellax.models.lexicon import PAD
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.blocks import map_rows
from magellax.models.pretrained.cost import estimate_cost
from magellax.models.pretrained.layers import Frozen, product
from magellax.models.pretrained.layout import Source, adapted, layout
from magellax.models.pretrained.packing import Packing, pack, prefix_owners, take
from magellax.models.pretrained.settings import PretrainedSettings
from magellax.models.pretrained.tokenizer import PretrainedTokenizer
from magellax.models.pretrained.transformer import Order, States, Transformer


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
    block_overhead: int  # what it costs this device to start on a block of tokens, in tokens
    tokenizer: PretrainedTokenizer = field(compare=False, repr=False)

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
        all_but_last = jnp.where(candidates[..., 1:] == PAD, PAD, candidates[..., :-1])
        return self._read_scores(frozen, *self._paths(frozen, adapters, prompt, all_but_last), candidates)

    def embed(self, frozen: Weights, adapters: Weights, prompt: jax.Array) -> jax.Array:
        """T5's decoder state at position 0, or a decoder-only model's at the prompt's last token."""
        none = jnp.zeros((len(prompt), 0, 0), jnp.int32)
        states, stem_end = self._decode(jax.lax.stop_gradient(frozen), adapters, prompt, none)
        return take(states.rows, stem_end)

    def cost(self, prompt_tokens: int, candidates: int, candidate_tokens: int) -> Cost:
        """For a state with no padding and no common prefixes. Both save arithmetic, but not memory."""
        itemsize = jnp.dtype(self.dtype).itemsize
        return estimate_cost(self.architecture, self.settings, itemsize, prompt_tokens, candidates, candidate_tokens)

    def _scaled(self, adapters: Weights) -> Weights:
        """With alpha / rank multiplied in, as the layers take them."""
        scale = self.settings.lora_alpha / self.settings.lora_rank
        return jax.tree.map_with_path(lambda path, x: x * scale if path[-1].key == "b" else x, adapters)

    def _encode(self, frozen: Frozen, scaled: Weights, prompt: jax.Array) -> States:
        """T5's encoder."""
        assert frozen.encoder is not None
        inputs = _embedded(frozen, prompt, pack(prompt != PAD, self.block_overhead))
        order = Order(np.arange(prompt.shape[1]), None)
        return Transformer(self.architecture, self.settings.remat)(frozen.encoder, scaled["encoder"], inputs, order)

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
        transformer = Transformer(self.architecture, self.settings.remat)
        adapters = self._scaled(adapters)
        if frozen.encoder is None:
            stem, stem_owners, memory = prompt, prefix_owners(prompt), None
        else:
            memory = self._encode(frozen, adapters, prompt)
            # Start tokens read different prompts, so no two share a row.
            stem = jnp.where(prompt[:, :1] == PAD, PAD, self.architecture.start_token)
            stem_owners = jnp.arange(len(prompt))[:, None]

        tokens, owners = _grow_branches(stem, stem_owners, candidates)
        packing = pack(tokens != PAD, self.block_overhead, owners)
        stem_lengths = (stem != PAD).sum(-1, keepdims=True)
        order = _tree_order(stem.shape[1], *candidates.shape[1:])
        if memory is None:  # a branch goes on from the prompt's last token, not from its padding
            in_branch = np.arange(tokens.shape[1]) >= stem.shape[1]
            order = order._replace(positions=order.positions + in_branch * (stem_lengths - stem.shape[1]))
        states = transformer(frozen.decoder, adapters["decoder"], _embedded(frozen, tokens, packing), order, memory)
        return states, jnp.take_along_axis(packing.row, jnp.maximum(stem_lengths - 1, 0), axis=1)[:, 0]

    def _log_normalisers(self, head: jax.Array, rows: jax.Array, wanted: jax.Array) -> jax.Array:
        """The log-sum-exp over the vocabulary at rows[wanted], computed once for each distinct row."""
        packing = pack(jnp.zeros(len(rows), bool).at[wanted].set(True, mode="drop")[None], self.block_overhead)
        values = map_rows([_log_normaliser], packing.to_rows(rows[None]), head, None, packing=packing)
        return take(packing.to_slots(values)[0], wanted)


def _embedded(frozen: Frozen, tokens: jax.Array, packing: Packing) -> States:
    return States(frozen.embedding[packing.to_rows(tokens)].astype(jnp.float32), packing)


def _log_normaliser(rows: jax.Array, head: jax.Array, _: Any) -> jax.Array:
    return jax.nn.logsumexp(product("rw,vw->rv", rows, head, jnp.float32), axis=-1)


def _grow_branches(stem: jax.Array, stem_owners: jax.Array, candidates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tokens[batch, slots] of the trees, and the owner of each slot. A state with no prompt has no tree."""
    if not candidates.size:
        return stem, stem_owners
    batch, stem_slots = stem.shape
    branches = jnp.where(stem[:, :1] == PAD, PAD, candidates.reshape(batch, -1))
    slots = stem_slots + branches.shape[1]
    stem_owners = stem_owners // stem_slots * slots + stem_owners % stem_slots
    branch_owners = jax.vmap(prefix_owners)(candidates).reshape(batch, -1) + stem_slots
    branch_owners += jnp.arange(batch)[:, None] * slots
    return jnp.concatenate([stem, branches], axis=1), jnp.concatenate([stem_owners, branch_owners], axis=1)


def _tree_order(stem_slots: int, candidates: int, candidate_slots: int) -> Order:
    """A slot sees itself and what comes before it, in the stem and in its own branch."""
    positions = np.concatenate([np.arange(stem_slots), stem_slots + np.tile(np.arange(candidate_slots), candidates)])
    branch = np.concatenate([np.full(stem_slots, -1), np.repeat(np.arange(candidates), candidate_slots)])
    return Order(positions, (positions <= positions[:, None]) & ((branch < 0) | (branch == branch[:, None])))
