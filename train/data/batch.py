"""The input of a step: windows of tokens, with their masks for attention and for the loss."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Marks(NamedTuple):
    """What the layers know of each token, beside its value. Both are fields of a `Batch`."""

    documents: jax.Array | None = None
    presence: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Under `mesh.context`, a row is one of the `pieces` of a sequence. Neighbouring devices hold the others."""

    tokens: jax.Array  # [rows, length + 1]
    counted: jax.Array | None = None  # [rows, length]: the targets that the loss counts. None is all of them.
    documents: jax.Array | None = None  # [rows, length]: a token attends only to tokens with the same number.
    presence: jax.Array | None = None  # [rows, length]: 0 at padding, which no expert gets. None is no padding.
    pieces: int = dataclasses.field(default=1, metadata={"static": True})
    # The most documents in a sequence, for cuDNN's packed layout. With 0, attention takes the documents as a mask.
    slots: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def marks(self) -> Marks:
        return Marks(documents=self.documents, presence=self.presence)

    @property
    def count(self) -> jax.Array | int:
        """The number of targets that count. It is at least 1, so that the mean over no targets is 0."""
        if self.counted is None:
            return self.tokens.shape[0] * (self.tokens.shape[1] - 1)
        return jnp.maximum(self.counted.sum(), 1)

    def with_weighted_presence(self) -> "Batch":
        """With a mean of 1, so that the mean over any rows is their weight within the whole batch."""
        if self.presence is None:
            return self
        presence = self.presence.astype(jnp.float32)
        return dataclasses.replace(self, presence=presence * (presence.size / jnp.maximum(presence.sum(), 1)))

    def microbatches(self, count: int) -> "Batch":
        """Adds a leading axis of `count`. Every shard gives rows to every microbatch, so no token changes device."""

        def cut(rows: jax.Array) -> jax.Array:
            placed = jax.typeof(rows).sharding  # Left to itself, reshape may give an axis of size 1 to `count`.
            kept = placed.update(spec=jax.P(placed.spec[0], None, None)) if placed.spec[0] else None
            return jnp.reshape(rows, (-1, count, rows.shape[1]), out_sharding=kept).swapaxes(0, 1)

        return jax.tree.map(cut, self)
