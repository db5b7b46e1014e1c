"""How a matmul is partitioned over the axes of a mesh.

Each mesh axis splits the work along one of batch, m, k and n, or not at all. An array may be stored over more axes
than the work needs: `x` over those that split n (sequence parallelism), `w` over those that split m (FSDP), and `y`
over those that split k. Such an array is quantized as it is stored, and gathered as FP8; its gradient, or `y` itself,
is reduce-scattered. Any other difference is resharded, in 16 or 32 bits, around the op.

For example, take a mesh with fsdp=4 and tensor=2, `x` [1024, 512] as P("fsdp") and `w` [512, 256] as
P("fsdp", "tensor"):

1. `partition` gives "fsdp" to m and "tensor" to n. No axis shards k in both operands, so k stays whole.
2. `lay_out` finds that `w` is also stored over "fsdp", which splits m. So the rows of `w` are
   `Side(spec=(("fsdp",),), extra=(("fsdp",),), shape=(128,), gathered_shape=(512,))`.
3. Each device casts its [128, 128] of `w`, gathers FP8 over "fsdp" to [512, 128], and multiplies its [256, 512] of
   `x` by that. In wgrad, it reduce-scatters its [512, 128] back to [128, 128].
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.sharding import PartitionSpec

Axes = tuple[str, ...]
Spec = tuple[Axes, ...]  # the mesh axes of each dimension
Sizes = Mapping[str, int]  # of the mesh axes


class Dim(NamedTuple):
    size: int
    axes: Axes = ()


Dims = tuple[Dim, ...]


class Problem(NamedTuple):
    """The dimensions of `[*batch, *m, *k] @ [*batch, *k, *n]`, each with the axes that split the work along it."""

    batch: Dims
    m: Dims
    k: Dims
    n: Dims

    @property
    def result_shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.batch + self.m + self.n)


@dataclasses.dataclass(frozen=True)
class Side:
    """The dimensions of an array that make the rows, or the columns, of its matrix."""

    spec: Spec = ()  # the mesh axes that each dimension is stored over
    extra: Spec = ()  # those of them that a GEMM gathers; they come last in each entry of `spec`
    shape: tuple[int, ...] = ()  # as one device stores it
    gathered_shape: tuple[int, ...] = ()  # as one device's GEMM reads it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def gathered_size(self) -> int:
        return math.prod(self.gathered_shape)

    def gathered(self) -> "Side":
        spec = tuple(axes[: len(axes) - len(extra)] for axes, extra in zip(self.spec, self.extra, strict=True))
        return Side(spec, ((),) * len(spec), self.gathered_shape, self.gathered_shape)


class Matrix(NamedTuple):
    """An operand or a result, as it is stored. Any batch dimensions come before these."""

    rows: Side = Side()
    cols: Side = Side()

    @property
    def spec(self) -> Spec:
        return self.rows.spec + self.cols.spec

    @property
    def T(self) -> "Matrix":
        return Matrix(self.cols, self.rows)

    @property
    def gathered_axes(self) -> Axes:
        return flat(self.rows.extra + self.cols.extra)

    def gathered(self) -> "Matrix":
        """As it is stored once it has been gathered."""
        return Matrix(self.rows.gathered(), self.cols.gathered())

    def stacked(self, length: int) -> "Matrix":
        """`length` such matrices, one above the other."""
        rows = self.rows
        stack = Side(
            spec=((), *rows.spec),
            extra=((), *rows.extra),
            shape=(length, *rows.shape),
            gathered_shape=(length, *rows.gathered_shape),
        )
        return Matrix(stack, self.cols)

    def inside_shard_map(self) -> "Matrix":
        """One device's shard as an array of its own. A GEMM still gathers the `extra` axes."""
        return Matrix(*(dataclasses.replace(side, spec=((),) * len(side.spec)) for side in self))


class Layout(NamedTuple):
    batch: Spec
    x: Matrix
    w: Matrix
    y: Matrix


def flat(spec: Sequence[Axes]) -> Axes:
    return tuple(axis for axes in spec for axis in axes)


def shard_count(sizes: Sizes, axes: Axes) -> int:
    return math.prod(sizes[axis] for axis in axes)


def type_of(x: Array | jax.core.ShapedArray) -> jax.core.ShapedArray:
    """An array's type. Plans are also made from types alone, during abstract evaluation."""
    return x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def spec_of(x: Array) -> Spec:
    return full_spec(type_of(x).sharding.spec, x.ndim)


def dims_of(x: Array) -> Dims:
    return tuple(map(Dim, x.shape, spec_of(x)))


def full_spec(spec: PartitionSpec, ndim: int) -> Spec:
    """`spec` with a tuple of axes for each of `ndim` dimensions."""
    entries = [() if entry is None else (entry,) if isinstance(entry, str) else tuple(entry) for entry in spec]
    if len(entries) > ndim:
        raise ValueError(f"{spec} has more entries than the result has axes, which is {ndim}.")
    return (*entries, *[()] * (ndim - len(entries)))


def only_over(axes: Collection[str], spec: Spec) -> Spec:
    return tuple(tuple(axis for axis in entry if axis in axes) for entry in spec)


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def claim(sizes: Sizes, taken: set[str], dim: Dim, wanted: Axes) -> Dim:
    """`dim`, split further by each wanted axis that is in `sizes`, is not taken, and divides its length."""
    for axis in wanted:
        if axis in sizes and axis not in taken and dim.size % shard_count(sizes, (*dim.axes, axis)) == 0:
            taken.add(axis)
            dim = Dim(dim.size, (*dim.axes, axis))
    return dim


def partition(
    sizes: Sizes, x: Dims, w: Dims, batch_rank: int, k_rank: int, wishes: Sequence[Spec | None], whole_k: bool = False
) -> Problem:
    """Gives each mesh axis its part, for `x` [*batch, *m, *k] and `w` [*batch, *k, *n].

    Axes go first to a contraction that both operands shard alike. Then the result is split as each of `wishes` asks,
    where None follows the operands' shardings. Axes that are left may split a contraction that one operand shards.
    """
    k_start, n_start = len(x) - k_rank, batch_rank + k_rank
    batch = [ours if ours.axes else theirs for ours, theirs in zip(x[:batch_rank], w, strict=False)]
    stored = [*batch, *x[batch_rank:k_start], *w[n_start:]]
    contraction = list(zip(x[k_start:], w[batch_rank:n_start], strict=True))
    taken: set[str] = set()

    def split_k(dim: Dim, wanted: Axes) -> Dim:
        return claim(sizes, taken, dim, () if whole_k else wanted)

    k = [split_k(Dim(a.size), tuple(axis for axis in a.axes if axis in b.axes)) for a, b in contraction]
    free = [Dim(dim.size) for dim in stored]
    # An axis on both m and n is FSDP if it shards the examples, and sequence parallelism if it shards a later axis.
    first = min(batch_rank + 1, k_start)
    for wish in wishes:
        for i in range(len(free)) if wish else (*range(first), *range(k_start, len(free)), *range(first, k_start)):
            free[i] = claim(sizes, taken, free[i], wish[i] if wish else stored[i].axes)
    k = [split_k(dim, a.axes + b.axes) for dim, (a, b) in zip(k, contraction, strict=True)]
    return Problem(tuple(free[:batch_rank]), tuple(free[batch_rank:k_start]), tuple(k), tuple(free[k_start:]))


def lay_out(
    sizes: Sizes, problem: Problem, x: Spec, w: Spec, y: Spec | None, block: int, splits_w: bool = False
) -> Layout:
    """Stores each array over as much of its given spec as does not split a block of `block` elements.

    With `splits_w`, the shards of `w` may split its blocks, if only the first dimension of one side is gathered.
    """

    def matrix(rows: Dims, cols: Dims, given: Spec | None, across: Dims, block: int = block) -> Matrix:
        given, allowed = (given or ())[len(problem.batch) :], flat([dim.axes for dim in across])
        return Matrix(
            side(sizes, rows, given[: len(rows)], allowed, block), side(sizes, cols, given[len(rows) :], allowed, block)
        )

    batch, m, k, n = problem
    split = matrix(k, n, w, m, 1)
    is_simple = splits_w and split.gathered_axes in (*split.rows.extra[:1], *split.cols.extra[:1])
    of_w = split if is_simple else matrix(k, n, w, m)
    return Layout(tuple(dim.axes for dim in batch), matrix(m, k, x, n), of_w, matrix(m, n, y, k))


def unsharded(rows: Sequence[int], cols: Sequence[int]) -> Matrix:
    return Matrix(*(side({}, tuple(map(Dim, shape))) for shape in (rows, cols)))


def side(sizes: Sizes, dims: Dims, given: Spec = (), allowed: Collection[str] = (), block: int = 1) -> Side:
    """`dims` as they split the work, and stored over those further axes of `given` that are `allowed`."""
    gathered = [dim.size // shard_count(sizes, dim.axes) for dim in dims]
    shape: list[int] = list(gathered)
    extra: list[Axes] = [()] * len(dims)
    for i in reversed(range(len(given))):
        axes = tuple(axis for axis in given[i] if axis in allowed)
        piece, remainder = divmod(gathered[i], shard_count(sizes, axes))
        if shard_count(sizes, axes) == 1 or not (remainder or piece * math.prod(shape[i + 1 :]) % block):
            shape[i], extra[i] = piece, axes
    spec = tuple(dim.axes + more for dim, more in zip(dims, extra, strict=True))
    moving = tuple(axes if shard_count(sizes, axes) > 1 else () for axes in extra)
    return Side(spec, moving, tuple(shape), tuple(gathered))


def scale_dims(shape: Sequence[int], block: int) -> tuple[int, ...]:
    """The shape of the scales of a side that is flattened and cut into blocks. Outer dimensions keep their own."""
    if block == 1 or not shape:
        return tuple(shape)
    start = max((i for i in range(len(shape)) if math.prod(shape[i:]) % block == 0), default=0)
    return (*shape[:start], -(-math.prod(shape[start:]) // block), *[1] * (len(shape) - start - 1))


def most_shards(shape: Sequence[int], block: int) -> tuple[int, ...]:
    """Into how many parts each dimension of a side may be cut, so that each part holds whole blocks."""
    return (1,) * len(shape) if math.prod(shape) % block else tuple(map(math.gcd, shape, scale_dims(shape, block)))
