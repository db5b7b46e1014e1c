"""A GEMM in pieces, so that the collective of each piece runs beside the product of the next.

Tensor parallelism gathers a GEMM's input or sums its result, and nothing else can run meanwhile. No sum is cut, so
the values are those of the whole GEMM.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.cost import Work
from pallas_kernels.plans import TILE

from .._gpus.network import Collective
from .._quant.qarray import QArray, rows_of
from .._sharding.collectives import reduce
from .._sharding.layout import Axes, Matrix, unsharded

_PIECES = 4, 2
LEAST_ELEMENTS = 132 * 128 * 256
"""Of a piece's result: one tile for each SM."""


def gathered_pieces(tokens: Matrix, out: Matrix, dtype: jnp.dtype) -> int:
    """Into how many pieces to cut the rows that are gathered. Joining the results takes a pass over them."""
    if not any(tokens.rows.extra[-1:]) or tokens.gathered_axes != tokens.rows.extra[-1]:
        return 1
    ways, elements = tokens.rows.gathered_size // tokens.rows.size, out.rows.size * out.cols.size
    wire = Collective("all-gather", tokens.rows.gathered_size * tokens.cols.size, ways, 1).seconds()
    count = _count(tokens.rows.size, TILE, elements)
    return count if wire * (1 - 1 / count) > Work(kind="xla", bytes=2 * elements * dtype.itemsize).seconds() else 1


def scattered_pieces(out: Matrix) -> int:
    """Into how many pieces to cut the columns of a result that is summed over devices."""
    return 1 if any(out.cols.extra) else _count(out.cols.size, 2 * TILE, out.rows.gathered_size * out.cols.size)


def gathering(product: Callable[[QArray], Any], a: QArray, tokens: Matrix, count: int) -> Array:
    """`product` of all devices' rows of `a`."""
    axes, size = tokens.rows.extra[-1], tokens.rows.size // count

    def gathered(piece: QArray) -> QArray:
        return jax.tree.map(lambda x: lax.all_gather(x, axes, tiled=True) if len(x) == size else x, piece)

    pieces = [rows_of(a, range(start, start + size)) for start in range(0, tokens.rows.size, size)]
    y = jnp.concatenate([y.reshape(-1, size, y.shape[1]) for y in _staggered(gathered, product, pieces)], 1)
    return y.reshape(len(y), math.prod(tokens.rows.shape[:-1]), -1, y.shape[2]).swapaxes(0, 1).reshape(-1, y.shape[2])


def scattering(product: Callable[[range], Any], out: Matrix, over: Axes, count: int) -> Array:
    """The sum over devices of `product`, which gives some columns of the result."""
    size = out.cols.size // count
    piece = out._replace(cols=unsharded((), (size,)).cols)
    columns = [range(start, start + size) for start in range(0, out.cols.size, size)]
    results, partial = [], product(columns[0])
    for following in columns[1:]:
        # The barrier keeps XLA from combining the collectives into one.
        summed, partial = lax.optimization_barrier((reduce(partial, piece, over), product(following)))
        results.append(summed)
    return jnp.concatenate([*results, reduce(partial, piece, over)], 1)


def _staggered(gathered: Callable[[QArray], QArray], product: Callable[[QArray], Any], pieces: list) -> list[Array]:
    results, ready = list[Array](), gathered(pieces[0])
    for piece in pieces[1:]:
        ready, piece, results = lax.optimization_barrier((ready, piece, results))
        results.append(product(ready))
        ready = gathered(piece)
    return [*results, product(ready)]


def _count(length: int, multiple: int, elements: int) -> int:
    return next((n for n in _PIECES if length % (n * multiple) == 0 and elements >= n * LEAST_ELEMENTS), 1)
