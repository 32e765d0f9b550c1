"""Device meshes and sharding, and the splitting of a batch across devices and then into micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from magellax.models.backbone import Weights
from magellax.models.device import Device, bounded_loop

RUNS, DATA, MODEL = "runs", "data", "model"
"""The mesh axes. RUNS shards a batch of runs, DATA a run's environments and batches, and MODEL the frozen weights."""

MIN_SHARDED_SIZE = 1024  # a frozen array with fewer elements is replicated

Result = TypeVar("Result")
Loss = Callable[[Weights, Any], tuple[jax.Array, Any]]  # returns a loss and auxiliary outputs for each row


def make_mesh(devices: Sequence[jax.Device], *, runs: int = 1, model: int = 1) -> Mesh:
    """Build a mesh whose DATA axis takes the remaining devices. MODEL communicates the most, so it is innermost."""
    if len(devices) % (runs * model):
        raise ValueError(f"{len(devices)} devices cannot be split into groups of {runs * model}; choose a divisor")
    sizes = {RUNS: runs, DATA: len(devices) // (runs * model), MODEL: model}
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis == DATA}
    return Mesh(np.array(devices).reshape(list(sizes.values())), tuple(sizes))


@dataclass(frozen=True)
class Batching:
    """Runs functions on a batch, data-parallel and in micro-batches. No field changes a result beyond rounding."""

    micro_batch: int  # the maximum number of rows in one device's pass through the model
    mesh: Mesh  # see `make_mesh`
    divided: bool = False  # true inside `share`, where the batch is already split over devices
    forward_factor: int = 1  # `map` takes no gradient, so it may pass this many micro-batches at once
    device: Device = field(default_factory=Device)  # the device that the sizes were chosen for
    runs: int = 1  # of a batch of runs, those that share one device's memory

    def sized(self, micro_batch: int, forward_batch: int) -> "Batching":
        return replace(self, micro_batch=micro_batch, forward_factor=forward_batch // micro_batch)

    def size(self, axis: str) -> int:
        return self.mesh.shape.get(axis, 1)

    @property
    def sharding(self) -> NamedSharding:
        """The sharding of a state: replicated on every device."""
        return NamedSharding(self.mesh, PartitionSpec())

    def place(self, tree: Any) -> Any:
        """Replicate a tree on the mesh. Inputs with one consistent sharding never cause a recompile."""
        return jax.device_put(tree, self.sharding)

    def frozen_sharding(self, shape: Sequence[int]) -> NamedSharding:
        """Shard over MODEL along the longest divisible axis, but never along the layer axis that `scan` iterates."""
        shards = self.size(MODEL)
        axes = [axis for axis in range(len(shape) > 2, len(shape)) if shape[axis] % shards == 0]
        if shards == 1 or not axes or np.prod(shape) < MIN_SHARDED_SIZE:
            return self.sharding
        return NamedSharding(self.mesh, PartitionSpec(*[None] * max(axes, key=shape.__getitem__), MODEL))

    def place_frozen(self, frozen: Weights) -> Weights:
        """Put frozen arrays on their devices. A `ShapeDtypeStruct` only gets the sharding that its array will have."""

        def place(leaf: Any) -> Any:
            sharding = self.frozen_sharding(leaf.shape)
            if isinstance(leaf, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
            return jax.device_put(leaf, sharding)

        return jax.tree.map(place, frozen)

    def spread(self, function: Callable[..., Result], *arguments: Any, by_run: Sequence[bool] = ()) -> Result:
        """Run `function(*arguments)` under `shard_map`, inside which `map` and `mean_gradient` are data-parallel.

        The arguments marked in `by_run`, and then the result too, are sharded over RUNS along their first axis.
        """
        if self.mesh.size == 1:
            return function(*arguments)
        replicated = PartitionSpec()
        out_spec = PartitionSpec(RUNS) if any(by_run) and self.size(RUNS) > 1 else replicated
        in_specs = tuple(out_spec if split else replicated for split in by_run) or replicated
        manual = set(self.mesh.axis_names) - {MODEL}  # XLA partitions the model's matmuls over MODEL itself
        result = jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_spec, axis_names=manual, check_vma=False
        )(*arguments)
        if self.size(MODEL) == 1:
            return result
        return jax.lax.with_sharding_constraint(result, NamedSharding(self.mesh, out_spec))

    def share(self, function: Callable[["Batching", Any], Result], envs: Any, min_size: int) -> Result:
        """Compute `function(batching, envs)`, which must step each environment independently.

        The environments are sharded over DATA if each device gets at least `min_size`.
        """
        rows, devices = _rows(envs), self._devices()
        if devices == 1 or rows < min_size * devices:
            return function(self, envs)
        own = jax.tree.map(lambda x: x[0], self._cut(envs, rows))
        return self._join(jax.tree.map(lambda x: x[None], function(replace(self, divided=True), own)), rows)

    def map(self, function: Callable[[Any], Result], batch: Any) -> Result:
        """Compute `function(batch)` in micro-batches. The function must treat rows independently."""
        pieces = self._cut(batch, self.forward_factor * self.micro_batch)
        return self._join(_scan(lambda _, piece: (None, function(piece)), None, pieces)[1], _rows(batch))

    def mean_gradient(self, loss: Loss, weights: Weights, batch: Any) -> tuple[jax.Array, Weights, Any]:
        """Return the mean loss, its gradient and the per-row extras, accumulated over micro-batches."""
        rows = _rows(batch)
        shares = self._cut(jnp.full(rows, 1 / rows), self.micro_batch, fill="constant")
        add_piece = partial(_add_gradient, loss, weights)
        total, extras = _scan(add_piece, _zero_gradient(weights), (self._cut(batch, self.micro_batch), shares))
        value, gradient = jax.lax.psum(total, DATA) if self._devices() > 1 else total
        return value, gradient, self._join(extras, rows)

    def map_some(self, function: Callable[[Any], Result], batch: Any, wanted: jax.Array) -> Result:
        """Compute `function(batch)` in the `wanted` rows, with zeros elsewhere and with no split across devices.

        It runs only as many micro-batches as those rows fill, so it cannot be differentiated.
        """
        return self._scan_some(lambda _, piece: (None, function(piece[0])), None, batch, wanted)[1]

    def mean_gradient_of_some(
        self, loss: Loss, weights: Weights, batch: Any, wanted: jax.Array
    ) -> tuple[jax.Array, Weights, Any]:
        """Return the `wanted` rows' contribution to `mean_gradient`, computed as in `map_some`."""
        total, extras = self._scan_some(partial(_add_gradient, loss, weights), _zero_gradient(weights), batch, wanted)
        return *total, extras

    def _scan_some(self, function: Callable[[Any, Any], Any], carry: Any, batch: Any, wanted: jax.Array) -> Any:
        """Scan over micro-batches of the wanted rows, each paired with its rows' weights in the whole batch's mean."""
        rows, count = len(wanted), wanted.sum()
        size = min(self.micro_batch, rows)
        padded = rows + -rows % size
        rank = jnp.where(wanted, jnp.cumsum(wanted) - 1, padded)
        order = jnp.zeros(padded, jnp.int32).at[rank].set(jnp.arange(rows), mode="drop")

        @partial(jax.jit, inline=True)  # traced once, for the shapes and for the loop
        def run_piece(i: jax.Array, carry: Any) -> Any:
            chosen = jax.tree.map(lambda x: x[jax.lax.dynamic_slice_in_dim(order, i * size, size)], batch)
            return function(carry, (chosen, (i * size + jnp.arange(size) < count) / rows))

        def add_piece(i: jax.Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
            carry, out = run_piece(i, loop[0])
            return carry, jax.tree.map(lambda whole, part: whole.at[i].set(part), loop[1], out)

        zero = jnp.int32(0)
        shapes = jax.eval_shape(run_piece, zero, carry)[1]
        zeros = jax.tree.map(lambda x: jnp.zeros((padded // size, *x.shape), x.dtype), shapes)
        with bounded_loop(padded // size):
            carry, out = jax.lax.fori_loop(zero, -(-count // size), add_piece, (carry, zeros))
        return carry, jax.tree.map(
            lambda x: x.reshape(padded, *x.shape[2:]).at[rank].get(mode="fill", fill_value=0), out
        )

    def _cut(self, batch: Any, size: int, fill: str = "edge") -> Any:
        """Split this device's rows into [pieces, at most `size`, ...], padded with the last row or with zeros."""
        rows, devices = _rows(batch), self._devices()
        pieces = -(-rows // (devices * size))

        def cut(x: jax.Array) -> jax.Array:
            if padding := -rows % (devices * pieces):
                x = jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), mode=fill)
            pieced = jnp.reshape(x, (devices, pieces, -1, *x.shape[1:]))
            return pieced[jax.lax.axis_index(DATA) if devices > 1 else 0]

        return jax.tree.map(cut, batch)

    def _join(self, pieces: Any, rows: int) -> Any:
        if self._devices() > 1:
            pieces = jax.lax.all_gather(pieces, DATA, tiled=True)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], pieces)

    def _devices(self) -> int:
        """Count the devices that split a batch here: all of DATA inside `spread`, and otherwise one."""
        in_shard_map = DATA in jax.sharding.get_abstract_mesh().manual_axes
        return jax.lax.axis_size(DATA) if in_shard_map and not self.divided else 1


def _scan(function: Callable[[Any, Any], Any], carry: Any, pieces: Any) -> Any:
    """Run `lax.scan`, but skip the cost of tracing a loop when there is only one piece."""
    if _rows(pieces) > 1:
        return jax.lax.scan(function, carry, pieces)
    carry, out = function(carry, jax.tree.map(lambda x: x[0], pieces))
    return carry, jax.tree.map(lambda x: x[None], out)


def _zero_gradient(weights: Weights) -> tuple[jax.Array, Weights]:
    return jax.tree.map(jnp.zeros_like, (jnp.zeros(()), weights))


def _add_gradient(loss: Loss, weights: Weights, total: Any, piece: tuple[Any, jax.Array]) -> tuple[Any, Any]:
    """Add a piece's loss and gradient to the total. The piece is its rows and their weights in the mean."""
    rows, share = piece

    def piece_loss(weights: Weights) -> tuple[jax.Array, Any]:
        losses, extras = loss(weights, rows)
        return jnp.sum(losses * share), extras

    (value, extras), gradient = jax.value_and_grad(piece_loss, has_aux=True)(weights)
    return jax.tree.map(jnp.add, total, (value, gradient)), extras


def _rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])
