"""The two ends of the model, where the vocabulary is split over the tensor axis: the embedding and the loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

import fp8jax

from ...parallel.mesh import BATCH, FSDP, RESIDUAL, TOKENS, VOCABULARY


@dataclasses.dataclass(frozen=True)
class Head:
    """The options of the output projection and its loss."""

    recipe: fp8jax.Recipe | None = None
    backend: str = "auto"
    z_loss: float = 0.0  # The weight of each token's squared log-partition (arXiv 2204.02311).
    reduction_dtype: DTypeLike | None = None  # The dtype in which devices sum the table's gradient.


_PLAIN = Head()


def embed(table: jax.Array, tokens: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Each device looks up its columns for all of FSDP's tokens. So neither the table nor its gradient travels."""

    @jax.shard_map(in_specs=(VOCABULARY, TOKENS), out_specs=RESIDUAL, check_vma=False)
    def on_shard(table: jax.Array, tokens: jax.Array) -> jax.Array:
        rows = lax.all_gather(tokens, FSDP, tiled=True) - lax.axis_index("tensor") * len(table)
        # Through float32, so that the gradients of a frequent token are not added up in 16 bits.
        columns = table.astype(jnp.float32).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        columns = lax.psum_scatter(columns.astype(dtype), "tensor", scatter_dimension=1, tiled=True)
        return lax.all_to_all(columns, FSDP, split_axis=0, concat_axis=2, tiled=True)

    return on_shard(table, jax.reshard(tokens, TOKENS))


def _projection(rows: jax.Array, head: Head) -> Callable[[jax.Array], tuple[jax.Array, Any]]:
    """A function like `jax.vjp`: from a chunk of hidden states to its logits, and the backward function."""

    def unquantized(hidden: jax.Array) -> tuple[jax.Array, Any]:
        def back(d_logits: jax.Array) -> tuple[jax.Array, jax.Array]:
            return d_logits @ rows, jnp.einsum("tv,td->vd", d_logits, hidden, preferred_element_type=jnp.float32)

        return jnp.einsum("td,vd->tv", hidden, rows, preferred_element_type=jnp.float32), back

    if head.recipe is None:
        return unquantized
    prepared = fp8jax.prepare(rows.T, head.recipe, backend=head.backend)

    def product(hidden: jax.Array, rows: jax.Array) -> jax.Array:
        return fp8jax.matmul(hidden, prepared.with_weight(rows.T), recipe=head.recipe, backend=head.backend)

    return lambda hidden: jax.vjp(product, hidden, rows)


def _largest_and_sum(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's maximum, and its sum of `exp(logits - maximum)`, in one pass (arXiv 1805.02867)."""

    def merged(a: tuple[jax.Array, jax.Array], b: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shrink = jnp.exp(-jnp.abs(a[0] - b[0]))
        return jnp.maximum(a[0], b[0]), jnp.where(a[0] > b[0], a[1] + b[1] * shrink, a[1] * shrink + b[1])

    nothing = jnp.finfo(logits.dtype).min, np.zeros((), logits.dtype)
    return lax.reduce((logits, jnp.ones_like(logits)), nothing, merged, (1,))


def _chunk_loss(logits: jax.Array, targets: jax.Array, z_loss: float) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and its gradient with respect to this shard's logits."""
    own_target = logits.at[jnp.arange(len(logits)), targets].get(mode="clip").astype(jnp.float32)
    logits = logits.astype(jnp.float32)
    own_largest, own_sum = _largest_and_sum(logits)
    largest = lax.pmax(own_largest, "tensor")
    is_target = jnp.arange(logits.shape[1])[None, :] == targets[:, None]
    is_here = (targets >= 0) & (targets < logits.shape[1])
    total, target_logit = lax.psum(
        (own_sum * jnp.exp(own_largest - largest), jnp.where(is_here, own_target - largest, 0)), "tensor"
    )
    losses, probabilities = jnp.log(total) - target_logit, jnp.exp(logits - largest[:, None]) / total[:, None]
    if z_loss:
        log_partition = jnp.log(total) + largest
        losses += z_loss * log_partition**2
        probabilities *= 1 + 2 * z_loss * log_partition[:, None]
    return losses, probabilities - is_target


def _loss_and_gradients(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, chunk: int, shares: jax.Array | None, head: Head
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    specs = (RESIDUAL, VOCABULARY, TOKENS, TOKENS)

    @jax.shard_map(in_specs=specs, out_specs=(P(), (RESIDUAL, VOCABULARY)), check_vma=False)
    def on_shard(hidden: jax.Array, table: jax.Array, targets: jax.Array, shares: jax.Array) -> tuple[jax.Array, Any]:
        rows = lax.all_gather(table.astype(hidden.dtype), FSDP, axis=1, tiled=True)
        first = lax.axis_index("tensor") * len(rows)  # the token that this shard's first row stands for
        hidden, project = lax.all_gather(hidden, "tensor", axis=1, tiled=True), _projection(rows, head)
        count = targets.size
        chunks = -(-count // chunk)
        size = -(-count // chunks)

        def in_chunks(x: jax.Array) -> jax.Array:
            x = x.reshape(count, *x.shape[2:])
            padding = [(0, chunks * size - count)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(x, padding).reshape(chunks, size, *x.shape[1:])

        def one_chunk(d_rows: jax.Array, piece: Any) -> Any:
            hidden, targets, shares = piece
            logits, back = project(hidden)
            losses, d_logits = _chunk_loss(logits, targets, head.z_loss)
            d_hidden, more = back((d_logits * shares[:, None]).astype(hidden.dtype))
            return d_rows + more, ((losses * shares).sum(), d_hidden)

        pieces = in_chunks(hidden), in_chunks(targets - first), in_chunks(shares)
        scanned: Any = lax.scan(one_chunk, jnp.zeros(rows.shape, jnp.float32), pieces)
        d_rows, (losses, d_hidden) = scanned
        d_hidden = d_hidden.reshape(chunks * size, -1)[:count].reshape(hidden.shape)
        d_hidden = lax.psum_scatter(d_hidden, "tensor", scatter_dimension=1, tiled=True)
        if head.reduction_dtype is not None and lax.axis_size(BATCH) > 1:
            d_rows = d_rows.astype(head.reduction_dtype)
        d_table = lax.psum(lax.psum_scatter(d_rows, FSDP, scatter_dimension=1, tiled=True), "data")
        return lax.psum(losses.sum(), BATCH), (d_hidden, d_table.astype(table.dtype))

    shares = jnp.full(targets.shape, 1 / targets.size) if shares is None else shares
    return on_shard(hidden, table, jax.reshard(targets, TOKENS), jax.reshard(shares, TOKENS))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 5))
def cross_entropy(
    hidden: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    chunk: int,
    shares: jax.Array | None = None,
    head: Head = _PLAIN,
) -> jax.Array:
    """The loss of the logits `hidden @ table.T`, of which a device holds only `chunk` tokens' at a time.

    It is the mean over the targets, or their sum weighted by `shares`. Each chunk's gradients are taken while its
    logits exist, so nothing is computed twice. Where no gradient is asked for, the compiler drops that work.
    """
    return _loss_and_gradients(hidden, table, targets, chunk, shares, head)[0]


def _scale_gradients(_: int, __: Head, gradients: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[Any, ...]:
    return *((gradient * cotangent).astype(gradient.dtype) for gradient in gradients), None, None


cross_entropy.defvjp(_loss_and_gradients, _scale_gradients)
