"""What a step takes: windows of tokens, and what says which of them attend to each other and count in the loss."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Under `mesh.context`, a row is one of the `pieces` of a sequence. Neighbouring devices hold the others."""

    tokens: jax.Array  # [rows, length + 1]
    counted: jax.Array | None = None  # [rows, length]: the targets that the loss counts. None is all of them.
    documents: jax.Array | None = None  # [rows, length]: an input attends only to those with its own number.
    pieces: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def count(self) -> Any:
        """Of the targets that count, and at least 1, so that a mean of none is 0."""
        if self.counted is None:
            return self.tokens.shape[0] * (self.tokens.shape[1] - 1)
        return jnp.maximum(self.counted.sum(), 1)

    def microbatches(self, count: int) -> "Batch":
        """With a leading axis of `count`. Every shard gives rows to every microbatch, so no token changes device."""

        def cut(rows: jax.Array) -> jax.Array:
            placed = jax.typeof(rows).sharding  # Left to itself, reshape may give an axis of size 1 to `count`.
            kept = placed.update(spec=jax.P(placed.spec[0], None, None)) if placed.spec[0] else None
            return jnp.reshape(rows, (-1, count, rows.shape[1]), out_sharding=kept).swapaxes(0, 1)

        return jax.tree.map(cut, self)
