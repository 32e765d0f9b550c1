"""How a batch of model passes is cut up: across devices, then into micro-batches on each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from magellax.models.backbone import Weights

DATA = "data"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Batching:
    """Neither field changes a result, beyond rounding."""

    micro_batch: int  # the most rows that one device passes through the model at once
    mesh: Mesh  # devices along the axis DATA

    @property
    def sharding(self) -> NamedSharding:
        """Where an engine and a state live: whole on each device."""
        return NamedSharding(self.mesh, PartitionSpec())

    def place(self, tree: Any) -> Any:
        """Arrays that arrive placed alike never cause a second compile."""
        return jax.device_put(tree, self.sharding)

    def spread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)` on every device. Within it, `map` and `mean_gradient` give each device a share."""
        if self.mesh.size == 1:
            return function(*arguments)
        whole = PartitionSpec()
        return jax.shard_map(function, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False)(*arguments)

    def map(self, function: Callable[[Any], Result], batch: Any) -> Result:
        """`function(batch)`, for a function that treats each row by itself."""
        return _join(jax.lax.map(function, self._cut(batch)), _rows(batch))

    def mean_gradient(
        self, loss: Callable[[Weights, Any], tuple[jax.Array, Any]], weights: Weights, batch: Any
    ) -> tuple[jax.Array, Weights, Any]:
        """The mean loss, its gradient and the extras, for a `loss` that gives a loss and extras for each row."""
        rows = _rows(batch)

        def piece_loss(weights: Weights, piece: Any, share: jax.Array) -> tuple[jax.Array, Any]:
            losses, extras = loss(weights, piece)
            return jnp.sum(losses * share), extras

        def add_piece(total: Any, piece: Any) -> tuple[Any, Any]:
            (value, extras), gradient = jax.value_and_grad(piece_loss, has_aux=True)(weights, *piece)
            return jax.tree.map(jnp.add, total, (value, gradient)), extras

        pieces = self._cut(batch), self._cut(jnp.full(rows, 1 / rows), fill="constant")
        total, extras = jax.lax.scan(add_piece, jax.tree.map(jnp.zeros_like, (jnp.zeros(()), weights)), pieces)
        value, gradient = jax.lax.psum(total, DATA) if _devices() > 1 else total
        return value, gradient, _join(extras, rows)

    def _cut(self, batch: Any, fill: str = "edge") -> Any:
        """This device's rows as [pieces, rows of a piece, ...], filled up with the last row or with zeros."""
        rows, devices = _rows(batch), _devices()
        pieces = -(-rows // (devices * self.micro_batch))

        def cut(x: jax.Array) -> jax.Array:
            filled = jnp.pad(x, [(0, -rows % (devices * pieces))] + [(0, 0)] * (x.ndim - 1), mode=fill)
            return filled.reshape(devices, pieces, -1, *x.shape[1:])[jax.lax.axis_index(DATA) if devices > 1 else 0]

        return jax.tree.map(cut, batch)


def _devices() -> int:
    """How many devices share the work here: all of them within `spread`, and otherwise one."""
    return jax.lax.axis_size(DATA) if DATA in jax.sharding.get_abstract_mesh().manual_axes else 1


def _rows(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def _join(pieces: Any, rows: int) -> Any:
    if _devices() > 1:
        pieces = jax.lax.all_gather(pieces, DATA, tiled=True)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], pieces)
