"""Estimates the FLOPs and the memory of one pass, from the architecture alone."""

from typing import Literal

import jax.numpy as jnp

from magellax.models.backbone import Cost
from magellax.models.pretrained.architecture import Architecture
from magellax.models.pretrained.settings import PretrainedSettings

AttentionWeights = Literal["kept", "recomputed", "unformed"]
"""What the gradient holds of the attention weights: every layer's, one layer's at a time, or none."""

_WEIGHT_COPIES = 5  # float32 arrays of that size, while one layer's attention is differentiated


def estimate_cost(
    arch: Architecture,
    settings: PretrainedSettings,
    dtype: str,
    prompt: int,
    branches: int,
    weights: AttentionWeights,
    *,
    holds_logits: bool = False,
) -> Cost:
    """Estimates one state's cost, for so many tokens in its `prompt` and in all its candidates, the `branches`.

    If it `holds_logits`, the memory includes each candidate's over the whole vocabulary.
    """
    width, rank, itemsize = arch.width, settings.lora_rank, jnp.dtype(dtype).itemsize
    queries, keys = arch.heads * arch.head_width, arch.key_heads * arch.head_width
    inner = arch.inner_width * (2 if arch.gated else 1)

    def lora(**sizes: int) -> int:
        """For each role, its rows times its inputs and outputs together."""
        return rank * sum(size for role, size in sizes.items() if role in settings.adapted)

    # The backward pass repeats a matmul with a frozen kernel once, and any other matmul twice.
    def cost(frozen: float, varying: float, stream: float, activations: float) -> Cost:
        return Cost(2 * (frozen + varying), 2 * (frozen + 2 * varying), 4 * stream + itemsize * activations)

    def attention(targets: int, sources: int) -> Cost:
        frozen = 2 * width * (targets * queries + sources * keys)
        asking, asked = targets * (width + queries), sources * (width + keys)
        low_rank = lora(query=asking, output=asking, key=asked, value=asked)
        pairs = targets * sources * arch.heads
        kept = pairs * (weights == "kept")
        activations = 2 * (targets * queries + sources * keys) + kept
        return cost(frozen, low_rank + 2 * pairs * arch.head_width, targets * width + kept, activations)

    def single_token_attention() -> Cost:
        """A single token attends only to itself, so it needs no query and no key."""
        return cost(width * (keys + queries), lora(value=width + keys, output=width + queries), 2 * width, 2 * keys)

    def absorbed_attention() -> Cost:
        asking, asked = width + queries, queries + arch.heads * width
        low_rank = lora(query=asking, output=asking, key=asked, value=asked)
        stream = 2 * width + 2 * arch.heads * prompt
        return cost(4 * width * queries, low_rank + 2 * prompt * arch.heads * width, stream, 2 * arch.heads * width)

    def stack(layers: int, tokens: int, *cross: Cost) -> Cost:
        each = tokens * (width + arch.inner_width)
        low_rank = lora(gate=each * arch.gated, up=each, down=each)
        feed_forward = cost(tokens * width * (inner + arch.inner_width), low_rank, tokens * width, tokens * inner)
        forward, backward, saved = _total(
            attention(tokens, tokens) if tokens > 1 else single_token_attention(), *cross, feed_forward
        )
        # Beside what the layers keep, one layer's activations and their gradients are in use.
        working = 3 * saved + (weights == "recomputed") * _WEIGHT_COPIES * 4 * arch.heads * tokens**2
        if settings.remat:
            recomputed = forward - 2 * tokens * width * arch.inner_width  # a layer's last matmul feeds no gradient
            return Cost(layers * forward, layers * (backward + recomputed), layers * 4 * tokens * width + working)
        return Cost(layers * forward, layers * backward, layers * saved + working)

    vocabulary = 0 if settings.scoring == "logits" else 2 * branches * width * arch.vocabulary
    held = width + arch.vocabulary * bool(holds_logits and vocabulary)
    head = Cost(vocabulary, 2 * vocabulary, 8 * branches * held)
    if not arch.encoder_layers:
        return _total(stack(arch.decoder_layers, prompt + branches), head)
    cross = attention(1 + branches, prompt) if branches else absorbed_attention()
    return _total(stack(arch.encoder_layers, prompt), stack(arch.decoder_layers, 1 + branches, cross), head)


def _total(*costs: Cost) -> Cost:
    return Cost(*(float(sum(parts)) for parts in zip(*costs, strict=True)))
