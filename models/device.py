"""Every choice that follows from the hardware: dtype, micro-batch, packing and the attention kernel.

None of them changes a result beyond rounding, so a run can move between a laptop and a cluster.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

Dtype = Literal["auto", "float32", "bfloat16"]
Kernel = Literal["plain", "elementwise", "xla", "cudnn"]

TURNS = "at_most_"  # see `bounded_loop`

_CPU_SHORT_TEXT, _CPU_LONG_TEXT = 256, 32  # states in a micro-batch whose activations stay in a CPU's cache
_CPU_COMPLETIONS = 32, 256  # the most that are trained on at once, and sampled
_CPU_ACTIVATIONS = 3e9  # bytes
_MAX_SHORT_TEXT = 48  # tokens
_MAX_ELEMENTWISE = 16  # positions
_MAX_UNROLLED_LAYERS, _MAX_UNROLLED_SHARE = 32, 0.05  # the second is their share of the memory
_ACTIVATION_SHARE = 0.4  # of the memory that the frozen weights leave
_CACHE_SHARE = 0.7  # the same for sampling, which gains more from a larger batch
_MAX_BATCH_FLOPS = 2**45  # a larger pass fills an accelerator no better
_MAX_BATCH = 2**16
FORWARD_FACTOR = 4  # a pass with no gradient holds one layer's activations at a time
_ASSUMED_MEMORY = 16 * 2**30  # of an accelerator that does not report its own


class MicroBatch(NamedTuple):
    """The maximum number of states in one pass on one device, with a gradient and without."""

    backward: int
    forward: int


@dataclass(frozen=True)
class Device:
    """The properties of a device that the models depend on. It may describe a compile target that is not attached."""

    platform: str = "cpu"
    memory: int | None = None  # bytes that JAX may use of an accelerator
    bfloat16: bool = False  # whether it multiplies in that type natively
    cudnn: bool = False  # whether cuDNN's fused attention may be used
    attached: bool = True  # false for a target that is only compiled for
    compiler_options: tuple[tuple[str, int], ...] = ()  # for the programs that a collector compiles on its own

    @classmethod
    def of(cls, device: jax.Device | None = None) -> "Device":
        """Describes a device of this machine, by default the first."""
        device = device or jax.local_devices()[0]
        if device.platform == "cpu":
            return cls()
        memory = (device.memory_stats() or {}).get("bytes_limit")
        if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
            return cls(device.platform, memory, bfloat16=True)
        ampere = int(device.compute_capability.split(".")[0]) >= 8
        return cls("gpu", memory, bfloat16=ampere, cudnn=ampere)

    @property
    def is_accelerator(self) -> bool:
        """A CPU skips padding with loops that stop early. An accelerator would wait for its host at each turn of such a
        loop, so it packs tokens into bins of a fixed size."""
        return self.platform != "cpu"

    def dtype(self, setting: Dtype) -> str:
        """Resolves the dtype of the matmuls."""
        return setting if setting != "auto" else "bfloat16" if self.bfloat16 else "float32"

    def attention(self, dtype: str, head_width: int) -> Kernel:
        """Chooses a pretrained model's kernel. Only the plain one keeps full float32 precision on an accelerator."""
        if not self.is_accelerator or dtype == "float32":
            return "plain"
        return "cudnn" if self.cudnn and head_width % 8 == 0 and head_width <= 128 else "xla"

    def builtin_attention(self, positions: int) -> Kernel:
        """Chooses the built-in model's kernel. A few positions would leave the tiles of a matmul nearly empty."""
        return "elementwise" if self.is_accelerator and positions <= _MAX_ELEMENTWISE else "plain"

    def unrolls(self, layers: int, layer_bytes: int) -> bool:
        """Says whether to unroll a pretrained model's layers, which takes a copy of them and a longer compile."""
        return layers <= _MAX_UNROLLED_LAYERS and layer_bytes <= _MAX_UNROLLED_SHARE * (self.memory or _ASSUMED_MEMORY)

    def micro_batch(
        self, *, tokens: int, pretrained: bool, flops: float, activation_bytes: float, frozen_bytes: float
    ) -> MicroBatch:
        """Sizes micro-batches for states of up to `tokens`, which each cost `flops` and save `activation_bytes`."""
        if not self.is_accelerator:
            size = _CPU_LONG_TEXT if pretrained or tokens > _MAX_SHORT_TEXT else _CPU_SHORT_TEXT
            fitting = _CPU_ACTIVATIONS / max(activation_bytes, 1)
            return MicroBatch(_power_of_two(min(fitting, size)), _power_of_two(min(FORWARD_FACTOR * fitting, size)))
        free = (self.memory or _ASSUMED_MEMORY) - frozen_bytes
        fitting = _ACTIVATION_SHARE * free / max(activation_bytes, 1)
        useful = min(_MAX_BATCH_FLOPS / max(flops, 1), _MAX_BATCH)
        return MicroBatch(_power_of_two(min(fitting, useful)), _power_of_two(min(FORWARD_FACTOR * fitting, useful)))

    def completions(self, held: Callable[[int], float], frozen_bytes: float, *, sampling: bool = False) -> int:
        """Chooses how many completions to train on, or to sample, at once. So many hold `held(count)` bytes."""
        room, count = _CPU_ACTIVATIONS, _CPU_COMPLETIONS[sampling]
        if self.is_accelerator:
            share = _CACHE_SHARE if sampling else _ACTIVATION_SHARE
            room, count = share * ((self.memory or _ASSUMED_MEMORY) - frozen_bytes), _MAX_BATCH
        while count > 1 and held(count) > room:
            count //= 2
        return count


def precision_of(dtype: DTypeLike) -> str:
    """float32 needs full precision, as an accelerator would multiply it in TensorFloat-32 or bfloat16."""
    return "highest" if jnp.dtype(dtype) == jnp.float32 else "default"


def dot(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`x @ y` at full precision."""
    return jnp.matmul(x, y, precision="highest")


def bounded_loop(turns: int) -> AbstractContextManager[None]:
    """Names the scope of a loop whose length depends on data, so that `magellax compile` can count it at its bound."""
    return jax.named_scope(f"{TURNS}{turns}")


def _power_of_two(limit: float) -> int:
    """Rounds down to a power of two, at least 1, so that slightly more or less memory compiles the same program."""
    return 1 << max(int(limit), 1).bit_length() - 1
