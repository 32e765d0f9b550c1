"""How work is laid out on devices, and how a batch is cut up: across them, then into micro-batches on each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from magellax.models.backbone import Weights
from magellax.models.device import Device

RUNS, DATA, MODEL = "runs", "data", "model"
"""The axes of a mesh. They split a batch of runs, a run's environments and batches, and the frozen weights."""

MIN_SHARDED_SIZE = 1024  # elements of a frozen array

Result = TypeVar("Result")
Loss = Callable[[Weights, Any], tuple[jax.Array, Any]]  # a loss and extras for each row


def make_mesh(devices: Sequence[jax.Device], *, runs: int = 1, model: int = 1) -> Mesh:
    """DATA takes the devices that the other axes leave. MODEL talks the most, so it joins neighbours."""
    if len(devices) % (runs * model):
        raise ValueError(f"{len(devices)} devices cannot be split into groups of {runs * model}; choose a divisor")
    sizes = {RUNS: runs, DATA: len(devices) // (runs * model), MODEL: model}
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis == DATA}
    return Mesh(np.array(devices).reshape(list(sizes.values())), tuple(sizes))


@dataclass(frozen=True)
class Batching:
    """No field changes a result, beyond rounding."""

    micro_batch: int  # the most rows that one device passes through the model at once
    mesh: Mesh  # see `make_mesh`
    divided: bool = False  # within `share`, where a device sees only its own rows
    forward_factor: int = 1  # `map` takes no gradient, so it may pass this many micro-batches at once
    device: Device = field(default_factory=Device)  # what the sizes were chosen for

    def sized(self, micro_batch: int, forward_batch: int) -> "Batching":
        return replace(self, micro_batch=micro_batch, forward_factor=forward_batch // micro_batch)

    def size(self, axis: str) -> int:
        return self.mesh.shape.get(axis, 1)

    @property
    def sharding(self) -> NamedSharding:
        """Where a state lives: whole on each device."""
        return NamedSharding(self.mesh, PartitionSpec())

    def place(self, tree: Any) -> Any:
        """Arrays that arrive placed alike never cause a second compile."""
        return jax.device_put(tree, self.sharding)

    def frozen_sharding(self, shape: Sequence[int]) -> NamedSharding:
        """Over MODEL, along the longest axis that divides. A stack of layers stays whole along its first, for scan."""
        shards = self.size(MODEL)
        axes = [axis for axis in range(len(shape) > 2, len(shape)) if shape[axis] % shards == 0]
        if shards == 1 or not axes or np.prod(shape) < MIN_SHARDED_SIZE:
            return self.sharding
        return NamedSharding(self.mesh, PartitionSpec(*[None] * max(axes, key=shape.__getitem__), MODEL))

    def place_frozen(self, frozen: Weights) -> Weights:
        """Arrays are moved, and shapes are marked with where their arrays will be."""

        def place(leaf: Any) -> Any:
            sharding = self.frozen_sharding(leaf.shape)
            if isinstance(leaf, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
            return jax.device_put(leaf, sharding)

        return jax.tree.map(place, frozen)

    def spread(self, function: Callable[..., Result], *arguments: Any, by_run: Sequence[bool] = ()) -> Result:
        """`function(*arguments)` on every device. Within it, `map` and `mean_gradient` give each device a share.

        The arguments marked in `by_run`, and then the result too, are split over RUNS along their first axis.
        """
        if self.mesh.size == 1:
            return function(*arguments)
        whole = PartitionSpec()
        result = PartitionSpec(RUNS) if any(by_run) and self.size(RUNS) > 1 else whole
        given = tuple(result if split else whole for split in by_run) or whole
        manual = set(self.mesh.axis_names) - {MODEL}  # the compiler partitions the model's products itself
        found = jax.shard_map(
            function, mesh=self.mesh, in_specs=given, out_specs=result, axis_names=manual, check_vma=False
        )(*arguments)
        if self.size(MODEL) == 1:
            return found
        return jax.lax.with_sharding_constraint(found, NamedSharding(self.mesh, result))

    def share(self, function: Callable[["Batching", Any], Result], envs: Any, least: int) -> Result:
        """`function(batching, envs)`, for one that steps each environment by itself.

        They are split over DATA if that gives each device at least `least`.
        """
        rows, devices = _rows(envs), self._devices()
        if devices == 1 or rows < least * devices:
            return function(self, envs)
        own = jax.tree.map(lambda x: x[0], self._cut(envs, rows))
        return self._join(jax.tree.map(lambda x: x[None], function(replace(self, divided=True), own)), rows)

    def map(self, function: Callable[[Any], Result], batch: Any) -> Result:
        """`function(batch)`, for a function that treats each row by itself."""
        pieces = self._cut(batch, self.forward_factor * self.micro_batch)
        return self._join(_scan(lambda _, piece: (None, function(piece)), None, pieces)[1], _rows(batch))

    def mean_gradient(self, loss: Loss, weights: Weights, batch: Any) -> tuple[jax.Array, Weights, Any]:
        """The mean loss, its gradient and the extras, for a `loss` that gives a loss and extras for each row."""
        rows = _rows(batch)
        shares = self._cut(jnp.full(rows, 1 / rows), self.micro_batch, fill="constant")
        add_piece = partial(_add_gradient, loss, weights)
        total, extras = _scan(add_piece, _no_gradient(weights), (self._cut(batch, self.micro_batch), shares))
        value, gradient = jax.lax.psum(total, DATA) if self._devices() > 1 else total
        return value, gradient, self._join(extras, rows)

    def map_some(self, function: Callable[[Any], Result], batch: Any, wanted: jax.Array) -> Result:
        """`function(batch)` in the rows that are `wanted`, and zeros elsewhere. Each device does all of its own.

        It runs only as many micro-batches as those rows fill, so it cannot be differentiated.
        """
        return self._scan_some(lambda _, piece: (None, function(piece[0])), None, batch, wanted)[1]

    def mean_gradient_of_some(
        self, loss: Loss, weights: Weights, batch: Any, wanted: jax.Array
    ) -> tuple[jax.Array, Weights, Any]:
        """The part of `mean_gradient` that the `wanted` rows contribute, computed as in `map_some`."""
        total, extras = self._scan_some(partial(_add_gradient, loss, weights), _no_gradient(weights), batch, wanted)
        return *total, extras

    def _scan_some(self, function: Callable[[Any, Any], Any], carry: Any, batch: Any, wanted: jax.Array) -> Any:
        """A scan over micro-batches of the wanted rows. Each comes with its rows' shares of the whole batch."""
        rows, count = len(wanted), wanted.sum()
        size = min(self.micro_batch, rows)
        room = rows + -rows % size
        rank = jnp.where(wanted, jnp.cumsum(wanted) - 1, room)
        order = jnp.zeros(room, jnp.int32).at[rank].set(jnp.arange(rows), mode="drop")

        @partial(jax.jit, inline=True)  # traced once, for the shapes and for the loop
        def piece(number: jax.Array, carry: Any) -> Any:
            chosen = jax.tree.map(lambda x: x[jax.lax.dynamic_slice_in_dim(order, number * size, size)], batch)
            return function(carry, (chosen, (number * size + jnp.arange(size) < count) / rows))

        def add_piece(number: jax.Array, so_far: tuple[Any, Any]) -> tuple[Any, Any]:
            carry, found = piece(number, so_far[0])
            return carry, jax.tree.map(lambda whole, part: whole.at[number].set(part), so_far[1], found)

        zero = jnp.int32(0)
        shapes = jax.eval_shape(piece, zero, carry)[1]
        blank = jax.tree.map(lambda x: jnp.zeros((room // size, *x.shape), x.dtype), shapes)
        carry, found = jax.lax.fori_loop(zero, -(-count // size), add_piece, (carry, blank))
        return carry, jax.tree.map(
            lambda x: x.reshape(room, *x.shape[2:]).at[rank].get(mode="fill", fill_value=0), found
        )

    def _cut(self, batch: Any, size: int, fill: str = "edge") -> Any:
        """This device's rows as [pieces, at most `size`, ...], filled up with the last row or with zeros."""
        rows, devices = _rows(batch), self._devices()
        pieces = -(-rows // (devices * size))

        def cut(x: jax.Array) -> jax.Array:
            if spare := -rows % (devices * pieces):
                x = jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1), mode=fill)
            pieced = jnp.reshape(x, (devices, pieces, -1, *x.shape[1:]))
            return pieced[jax.lax.axis_index(DATA) if devices > 1 else 0]

        return jax.tree.map(cut, batch)

    def _join(self, pieces: Any, rows: int) -> Any:
        if self._devices() > 1:
            pieces = jax.lax.all_gather(pieces, DATA, tiled=True)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], pieces)

    def _devices(self) -> int:
        """How many devices share a batch here: all of DATA within `spread`, and otherwise one."""
        spread = DATA in jax.sharding.get_abstract_mesh().manual_axes
        return jax.lax.axis_size(DATA) if spread and not self.divided else 1


def _scan(function: Callable[[Any, Any], Any], carry: Any, pieces: Any) -> Any:
    """`lax.scan`, without the cost of tracing a loop around a single piece."""
    if _rows(pieces) > 1:
        return jax.lax.scan(function, carry, pieces)
    carry, found = function(carry, jax.tree.map(lambda x: x[0], pieces))
    return carry, jax.tree.map(lambda x: x[None], found)


def _no_gradient(weights: Weights) -> tuple[jax.Array, Weights]:
    return jax.tree.map(jnp.zeros_like, (jnp.zeros(()), weights))


def _add_gradient(loss: Loss, weights: Weights, total: Any, piece: tuple[Any, jax.Array]) -> tuple[Any, Any]:
    """Add a piece's loss and gradient to the total. The piece is its rows and their shares of the mean."""
    rows, share = piece

    def piece_loss(weights: Weights) -> tuple[jax.Array, Any]:
        losses, extras = loss(weights, rows)
        return jnp.sum(losses * share), extras

    (value, extras), gradient = jax.value_and_grad(piece_loss, has_aux=True)(weights)
    return jax.tree.map(jnp.add, total, (value, gradient)), extras


def _rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])
