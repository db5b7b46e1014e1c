"""FP8 attention in plain `jax.numpy`. It defines the numerics that the kernel reproduces.

Queries and keys are rotated alike, which keeps their products and spreads an outlier over a head. Each query has a
scale, and so has each head of the keys and of the values. Probabilities are relative to the largest in their block.
The backward pass is that of exact attention on the rounded queries, keys and values.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.blocks import PROBABILITY_BITS, SCALE_BLOCK

from .._quant import formats
from .._quant.qarray import QArray

_MOST_SCORES = 2**26  # in memory at once
_HIDING_BIAS = -1e3  # Models also mask by adding a large negative number. This one gives a probability of zero.
_MASKED = -0.7 * float(np.finfo(np.float32).max)  # As in `jax.nn`, a row that sees no key attends to all alike.


class Masks(NamedTuple):
    bias: Array | None = None  # [batch or 1, heads or 1, queries or 1, keys or 1]
    mask: Array | None = None  # the same
    query_lengths: Array | None = None  # [batch]
    key_lengths: Array | None = None


class Attended(NamedTuple):
    out: Array  # [batch, queries, heads, width]
    logsumexp: Array  # float32 [batch, heads, queries]
    q: QArray  # rotated


AttentionGradients = tuple[Array, Array, Array, Array | None]
"""The gradients of the rotated queries, of the rotated keys, of the values, and of the bias."""


def rotation(width: int) -> np.ndarray:
    """The largest Hadamard matrix whose size divides `width`. Some rows are negated, to spread a constant too."""
    index = np.arange(width & -width)
    signs = (index & index >> 3 & 7)[:, None]  # They repeat after 64 channels.
    return 1.0 - 2.0 * ((np.bitwise_count(index[:, None] & index) + np.bitwise_count(signs)) % 2)


@jax.named_scope("attention rotation")
def rotated(x: Array, back: bool = False) -> Array:
    """Each head times `rotation`, in float32, or with `back` times its transpose. Dot products grow by its size."""
    matrix = rotation(x.shape[-1])
    x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
    pieces, matrix = x.reshape(*x.shape[:-1], -1, len(matrix)), (matrix.T if back else matrix).astype(x.dtype)
    precision = None if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST
    # Without the barrier, XLA joins two rotations into one, and copies their operands and results to do so.
    pieces, matrix = lax.optimization_barrier((pieces, matrix))
    dtype = x.dtype if back else jnp.float32
    return jnp.dot(pieces, matrix, precision=precision, preferred_element_type=dtype).reshape(x.shape)


def cast(x: Array, dtype: DTypeLike, axes: tuple[int, ...], counted: Array | None = None) -> QArray:
    """Quantizes with one scale along `axes`, from the amax of the elements that are `counted`."""
    amax = formats.amax(x if counted is None else jnp.where(counted, x, 0), axes, keepdims=True)
    scale, block = formats.scale_for(amax, dtype, pow2=True), tuple(-1 if i in axes else 1 for i in range(x.ndim))
    return QArray(formats.saturating_cast(x.astype(jnp.float32) / scale, dtype), scale, block)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """One call of attention, and its two passes on `xla`. Arrays are [batch, queries or keys, heads, width]."""

    scale: float  # of the products of rotated queries and keys
    causal: bool
    window: tuple[int, int] | None = None

    def forward(self, q: Array, k: QArray, v: QArray, masks: Masks) -> Attended:
        narrow = cast(rotated(q), k.data.dtype, (3,))
        queries, keys, values = (x.dequantize(_exact_in(q.dtype)) for x in (narrow, k, v))
        out, logsumexp = self._attend(queries, keys, values, masks, True)
        return Attended(out.astype(q.dtype), logsumexp, narrow)

    def backward(self, attended: Attended, k: QArray, v: QArray, masks: Masks, dy: Array) -> AttentionGradients:
        def exact(q: Array, k: Array, v: Array, bias: Array | None) -> Array:
            return self._attend(q, k, v, masks._replace(bias=bias), False)[0].astype(dy.dtype)

        return jax.vjp(exact, *(x.dequantize(_exact_in(dy.dtype)) for x in (attended.q, k, v)), masks.bias)[1](dy)

    def _attend(self, q: Array, k: Array, v: Array, masks: Masks, rounds: bool) -> tuple[Array, Array]:
        """Long sequences go a few queries at a time, and the backward pass computes their scores again."""
        batch, queries, heads, _ = q.shape
        size = max(1, _MOST_SCORES // (batch * heads * k.shape[1]))
        some = functools.partial(self._of_queries, q, k, v, masks, rounds)
        if size >= queries:
            return some(None)
        rows = jnp.minimum(jnp.arange(-(-queries // size) * size), queries - 1).reshape(-1, size)
        out, logsumexp = lax.map(jax.checkpoint(some), rows)
        out = jnp.moveaxis(out, 0, 1).reshape(batch, -1, *q.shape[2:])
        return out[:, :queries], jnp.moveaxis(logsumexp, 0, 2).reshape(batch, heads, -1)[..., :queries]

    def _of_queries(
        self, q: Array, k: Array, v: Array, masks: Masks, rounds: bool, rows: Array | None
    ) -> tuple[Array, Array]:
        (batch, keys, key_heads, width), bias, mask = k.shape, masks.bias, masks.mask
        if rows is None:
            rows = jnp.arange(q.shape[1])
        else:
            q, (bias, mask) = q[:, rows], jax.tree.map(lambda x: x[:, :, rows] if x.shape[2] > 1 else x, (bias, mask))
        product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        scores = product("btkgh,bskh->bkgts", q.reshape(batch, len(rows), key_heads, -1, width), k) * self.scale
        scores = scores.reshape(batch, -1, len(rows), keys)
        scores = scores if bias is None else scores + bias.astype(jnp.float32)
        for visible in self._visible(masks._replace(mask=mask), rows, jnp.arange(keys)):
            scores = jnp.where(visible, scores, _MASKED)
        largest = lax.stop_gradient(scores.max(-1, keepdims=True))
        p = jnp.exp(scores - largest)
        total = p.sum(-1, keepdims=True)
        p = _rounded(scores, largest) if rounds else p
        out = product("bkgts,bskh->btkgh", p.astype(v.dtype).reshape(batch, key_heads, -1, len(rows), keys), v)
        out = out.reshape(q.shape) / total.swapaxes(1, 2)
        if masks.query_lengths is not None:
            out *= (rows[None] < masks.query_lengths[:, None])[:, :, None, None].astype(out.dtype)
        return out, (largest + jnp.log(total))[..., 0]

    def unseen_keys(self, masks: Masks, queries: int, keys: int) -> Array | None:
        """[batch or 1, heads or 1, keys]: the keys that no query attends to. None if there can be none."""
        if all(x is None for x in masks) and self.window is None and (keys <= queries or not self.causal):
            return None
        conditions = self._visible(masks, jnp.arange(queries), jnp.arange(keys))
        if masks.bias is not None:
            conditions.append(masks.bias > _HIDING_BIAS)
        return ~functools.reduce(jnp.logical_and, conditions, jnp.ones((1, 1, 1, keys), bool)).any(2)

    def _visible(self, masks: Masks, rows: Array, keys: Array) -> list[Array]:
        query, key = rows[None, None, :, None], keys[None, None, None, :]
        conditions = [masks.mask, key <= query if self.causal else None]
        if self.window is not None:
            conditions += [query - self.window[0] <= key, key <= query + self.window[1]]
        for place, lengths in ((query, masks.query_lengths), (key, masks.key_lengths)):
            conditions.append(None if lengths is None else place < lengths[:, None, None, None])
        return [visible for visible in conditions if visible is not None]


def _rounded(scores: Array, largest: Array) -> Array:
    """`exp(scores - largest)`, with the precision of E4M3 under a scale for each block of keys."""
    keys = scores.shape[-1]
    size = min(keys, SCALE_BLOCK)
    blocks = jnp.pad(scores, [(0, 0)] * 3 + [(0, -keys % size)], constant_values=-jnp.inf)
    blocks = blocks.reshape(*scores.shape[:3], -1, size)
    top = jnp.maximum(blocks.max(-1, keepdims=True), -formats.largest(jnp.float32))
    narrow = formats.saturating_cast(jnp.exp(blocks - top) * 2.0**PROBABILITY_BITS, formats.E4M3)
    p = narrow.astype(jnp.float32) * (jnp.exp(top - largest[..., None]) * 2.0**-PROBABILITY_BITS)
    return p.reshape(*scores.shape[:3], -1)[..., :keys]


def _exact_in(dtype: DTypeLike) -> DTypeLike:
    """A dtype that holds FP8 values times powers of two."""
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
