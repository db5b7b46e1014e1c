"""What one device is asked to do: a cast, or a GEMM. Backends, the tuning table and the checks all read these."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.blocks import GROUP_ROWS, PER_ROW, PER_TENSOR, WHOLE, Block
from pallas_kernels.plans import GemmScales
from pallas_kernels.scaling import TensorScaling

from .qarray import QArray
from .recipes import QuantSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cast:
    """One read of a matrix, which gives its rowwise FP8 copy, its columnwise one, or both."""

    spec: QuantSpec
    rowwise: bool = True
    columnwise: bool = True
    count: bool = False  # Also give the amax, and the counts for `health`.
    examples: int = 0  # How many dimensions of the rows come from `vmap`. Each example has its own scale.
    grouped: bool = False  # The rows are in groups, which share no scale.

    @property
    def tensor_blocks(self) -> tuple[Block, Block]:
        """How each copy stores what a dense cast stores as one scale for the tensor."""
        if self.grouped:
            return PER_ROW, (WHOLE, GROUP_ROWS)
        return PER_ROW if self.examples else PER_TENSOR, PER_TENSOR

    @property
    def blocks(self) -> tuple[Block, Block]:
        """The scale blocks of the rowwise copy, and of the columnwise one."""
        if self.grouped and self.spec.block[1] == WHOLE:  # A group's scale is repeated for each of its tiles.
            return PER_ROW, (1, GROUP_ROWS)
        return self.tensor_blocks if self.spec.block == PER_TENSOR else (self.spec.block, self.spec.block)

    @property
    def scaling(self) -> TensorScaling:
        scaling, delay = TensorScaling(dtype=jnp.dtype(self.spec.dtype), pow2=self.spec.pow2), self.spec.delay
        return dataclasses.replace(scaling, margin=delay.margin, rescale=delay.rescale) if delay else scaling


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemm:
    """`a @ b.T` in FP8, for `a` [m, k] and `b` [n, k].

    With groups along m, `b` is [groups, n, k]. With groups along k, the result is [groups, m, n]. The grouped length
    counts the rows that are expected, without their padding.
    """

    m: int
    k: int
    n: int
    dtypes: tuple[jnp.dtype, jnp.dtype]
    blocks: tuple[Block, Block]
    out_dtype: jnp.dtype
    promote: bool  # Add the tensor cores' short accumulator into float32 as the sum goes on.
    groups: int = 0
    groups_along_k: bool = False
    epilogue: str | None = None  # the name of a fused epilogue

    def __post_init__(self) -> None:
        if self.scales.along_k:  # Block scales are applied as the sums are promoted.
            object.__setattr__(self, "promote", True)

    @classmethod
    def of(cls, a: QArray, b: QArray, *, out_dtype: DTypeLike, promote: bool, epilogue: str | None = None) -> Self:
        """The dense GEMM of these two matrices."""
        return cls(
            m=a.shape[0],
            k=a.shape[1],
            n=b.shape[-2],
            dtypes=(a.format, b.format),
            blocks=(a.block, b.block),
            out_dtype=jnp.dtype(out_dtype),
            promote=promote,
            epilogue=epilogue,
        )

    @property
    def scales(self) -> GemmScales:
        """The coarsest layout that holds the scales of both operands. The grouped kernels have none for a tensor."""
        a, b = self.blocks
        if a[1] == b[1] == WHOLE:
            return GemmScales.TENSOR if a == b == PER_TENSOR and not self.groups else GemmScales.ROW
        return GemmScales.BLOCK_1D1D if b[0] == 1 else GemmScales.BLOCK_1D2D
