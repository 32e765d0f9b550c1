"""How a batch of model passes is cut up: across devices, then into micro-batches on each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from magellax.models.backbone import Weights

DATA = "data"


@dataclass(frozen=True)
class Batching:
    """Neither field changes a result, beyond rounding."""

    micro_batch: int  # the most rows that one device passes through the model at once
    mesh: Mesh  # devices along the axis DATA, each with a copy of the weights

    @property
    def sharding(self) -> Sharding:
        """Where an engine and a state live: whole on each device."""
        return NamedSharding(self.mesh, PartitionSpec())

    def place(self, tree: Any) -> Any:
        """Arrays that arrive placed alike never cause a second compile."""
        return jax.device_put(tree, self.sharding)

    def map(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """`function(batch)`, for a function that treats each row by itself."""

        def on_device(pieces: Any) -> Any:
            return jax.lax.map(function, pieces)

        pieces, rows = self._cut(batch)
        return _join(self._shard(on_device, PartitionSpec(DATA))(pieces), rows)

    def mean_gradient(
        self, loss: Callable[[Weights, Any], tuple[jax.Array, Any]], weights: Weights, batch: Any
    ) -> tuple[jax.Array, Weights, Any]:
        """The mean loss, its gradient and the extras, for a `loss` that gives a loss and extras for each row."""
        pieces, rows = self._cut(batch)
        count, size = jax.tree.leaves(pieces)[0].shape[:2]
        real = jnp.arange(count * size).reshape(count, size) < rows

        def piece_loss(weights: Weights, piece: Any, real: jax.Array) -> tuple[jax.Array, Any]:
            losses, extras = loss(weights, piece)
            return jnp.sum(losses * real) / rows, extras

        def add_piece(total: Any, piece: Any) -> tuple[Any, Any]:
            (value, extras), gradient = jax.value_and_grad(piece_loss, has_aux=True)(weights, *piece)
            return jax.tree.map(jnp.add, total, (value, gradient)), extras

        def on_device(pieces: Any) -> Any:
            total, extras = jax.lax.scan(add_piece, jax.tree.map(jnp.zeros_like, (jnp.zeros(()), weights)), pieces)
            return total if self.mesh.size == 1 else jax.lax.psum(total, DATA), extras

        (value, gradient), extras = self._shard(on_device, (PartitionSpec(), PartitionSpec(DATA)))((pieces, real))
        return value, gradient, _join(extras, rows)

    def _cut(self, batch: Any) -> tuple[Any, int]:
        """Rows as [pieces, rows of a piece, ...], the last row repeated to fill up; and how many rows are real."""
        rows = len(jax.tree.leaves(batch)[0])
        devices = self.mesh.size
        pieces = devices * -(-rows // (devices * self.micro_batch))
        filler = -rows % pieces

        def cut(x: jax.Array) -> jax.Array:
            return jnp.concatenate([x, jnp.repeat(x[-1:], filler, axis=0)]).reshape(pieces, -1, *x.shape[1:])

        return jax.tree.map(cut, batch), rows

    def _shard(self, function: Callable[[Any], Any], out_specs: Any) -> Callable[[Any], Any]:
        if self.mesh.size == 1:
            return function
        sharded = jax.shard_map(
            function, mesh=self.mesh, in_specs=PartitionSpec(DATA), out_specs=out_specs, check_vma=False
        )
        whole = self.sharding
        return lambda pieces: jax.lax.with_sharding_constraint(
            sharded(jax.lax.with_sharding_constraint(pieces, whole)), whole
        )


def _join(pieces: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], pieces)
