"""An operand of a GEMM: how its values are computed, and whatever is known of them already."""

import dataclasses

import jax
from jax import Array

from pallas_kernels.prologues import Plain, Prologue

from .qarray import QArray
from .recipes import RHS, Recipe


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Operand:
    """A matrix [m, n] with the FP8 copies that exist of it. A cast fills in the copies that a GEMM lacks."""

    source: Prologue | None = None  # computes the high-precision values
    rowwise: QArray | None = None  # [m, n]
    columnwise: QArray | None = None  # [n, m], with its own scale blocks along m
    amax: Array | None = None  # float32, over all shards; not finite if any element is not
    counts: Array | None = None  # float32 [3]: the elements that saturated, were flushed to zero, were not finite
    sums: Array | None = None  # float32 [1, n]: of each column
    row_sums: Array | None = None  # float32 [m, 1]: those of the source's chain
    row_amax: Array | None = None  # float32 [m, 1], for rows in groups: at least each row's amax
    # For the weights of groups: the copies are stacks of layers, and the GEMMs read this layer where it is.
    layer: Array | None = None
    # The mesh axes of each dimension when the copies were made.
    spec: tuple[tuple[str, ...], ...] = dataclasses.field(default=(), metadata={"static": True})
    is_constant: bool = dataclasses.field(default=False, metadata={"static": True})  # It gets no gradient.

    @staticmethod
    def of(x: Array | None) -> "Operand":
        return Operand(source=None if x is None else Plain(x))

    @property
    def value(self) -> Array:
        assert self.source is not None
        return self.source.value()

    def without_copies(self) -> "Operand":
        return Operand(source=self.source, is_constant=self.is_constant)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Role:
    """Which matrix an array makes in a matmul: `array.transpose(order)`, whose first `rows_rank` axes are the rows."""

    tensor: int = RHS
    order: tuple[int, ...]
    rows_rank: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepared(Operand):
    """A weight with its FP8 copies, from `fp8jax.prepare`. Ops take it in place of the weight."""

    recipe: Recipe = dataclasses.field(metadata={"static": True})
    # None stands for the role that `prepare` gives a weight of any rank: its first axis is the contraction.
    role: Role | None = dataclasses.field(default=None, metadata={"static": True})
    batch_rank: int = dataclasses.field(default=0, metadata={"static": True})  # 1 for a weight for each group

    @property
    def weight(self) -> Array:
        return self.value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def with_weight(self, weight: Array | None) -> "Prepared":
        """The same copies, with `weight` as the array that gets the gradient. It must have the same values."""
        return dataclasses.replace(self, source=Operand.of(weight).source)
