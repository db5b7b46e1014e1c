"""What one device is asked to do: a cast, or a GEMM. Backends, the tuning table and the checks all read these."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.blocks import GROUP_ROWS, PER_ROW, PER_TENSOR, WHOLE, Block
from pallas_kernels.plans import GemmPlan, GemmScales, Tiles
from pallas_kernels.scaling import TensorScaling

from .qarray import QArray
from .recipes import GRADIENT, LHS, LONGEST_RUN, RHS, Delay, QuantSpec, Recipe, promote_every, quant_spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cast:
    """One read of a matrix, which gives its rowwise FP8 copy, its columnwise one, or both."""

    spec: QuantSpec
    rowwise: bool = True
    columnwise: bool = True
    count: bool = False  # Also give the amax, and the counts for `health`.
    sums: bool = False  # Also give the sum of each column, which is a bias's gradient. It takes `columnwise`.
    row_sums: bool = False  # Also give the row sums of the source's chain.
    examples: int = 0  # How many dimensions of the rows come from `vmap`. Each example has its own scale.
    grouped: bool = False  # The rows are in groups, which share no scale.
    split_side: int | None = None  # Shards cut its square blocks along this side, so each row or column has its scale.
    is_gradient: bool = False  # XLA's elementwise kernels make most gradients, and can find their amax meanwhile.

    @property
    def tensor_blocks(self) -> tuple[Block, Block]:
        """How each copy stores what a dense cast stores as one scale for the tensor."""
        if self.grouped:
            return PER_ROW, (WHOLE, GROUP_ROWS)
        return PER_ROW if self.examples else PER_TENSOR, PER_TENSOR

    @property
    def blocks(self) -> tuple[Block, Block]:
        """The scale blocks of the rowwise copy, and of the columnwise one."""
        if self.split_side is not None:
            fine = (self.spec.block[0], 1) if self.split_side else (1, self.spec.block[1])
            return fine, fine[::-1]
        if self.grouped and self.spec.block[1] == WHOLE:  # A group's scale is repeated for each of its tiles.
            return PER_ROW, (1, GROUP_ROWS)
        return self.tensor_blocks if self.spec.block == PER_TENSOR else (self.spec.block, self.spec.block)

    @classmethod
    def after_gemm(cls, scaling: TensorScaling) -> Self:
        """The cast under delayed scaling that has this `scaling`."""
        delay = Delay(margin=scaling.margin, algo="max", rescale=scaling.rescale)
        return cls(spec=QuantSpec(dtype=scaling.dtype, block=PER_TENSOR, pow2=True, delay=delay), count=True)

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
    may_split: bool = False  # It is enough to do that every `LONGEST_RUN` elements.
    groups: int = 0
    groups_along_k: bool = False
    epilogue: str | None = None  # the name of a fused epilogue
    transposed: tuple[bool, bool] = (False, False)  # whether `a`, and `b`, is stored with k first; only in 16 bits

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

    def summing_at_most(self, run: int | None) -> Self:
        """With the fastest sums that keep no more than `run` elements in the short accumulator."""
        is_short = run is None or (self.k <= run and not self.groups_along_k)  # A group may be longer than expected.
        return dataclasses.replace(self, promote=not is_short, may_split=not is_short and run == LONGEST_RUN)

    def plan(self, tiles: Tiles) -> GemmPlan:
        rows = with_padding(self.k if self.groups_along_k else self.m, self.groups) if self.groups else 0
        return GemmPlan(
            scales=self.scales,
            promote=self.promote,
            out_dtype=self.out_dtype,
            tiles=tiles,
            groups=self.groups,
            grouped_rows=rows,
            transposed=self.transposed,
        )

    @property
    def scales(self) -> GemmScales:
        """The coarsest layout that holds the scales of both operands. The grouped kernels have none for a tensor."""
        a, b = self.blocks
        if self.dtypes[0].itemsize > 1:
            return GemmScales.NONE
        if a[1] == b[1] == WHOLE:
            return GemmScales.TENSOR if a == b == PER_TENSOR and not self.groups else GemmScales.ROW
        return GemmScales.BLOCK_1D1D if b[0] == 1 else GemmScales.BLOCK_1D2D


def with_padding(rows: int, groups: int) -> int:
    """The rows that are expected once each group is padded to whole tiles."""
    return rows + min(groups, rows) * GROUP_ROWS // 2


def layer_gemms(recipe: Recipe, m: int, k: int, n: int, groups: int = 0) -> dict[str, Gemm]:
    """The FP8 GEMMs of `[m, k] @ [k, n]`, with bfloat16 activations and a float32 weight."""
    parts = {"forward": (m, k, n, LHS, RHS), "dgrad": (m, n, k, GRADIENT, RHS), "wgrad": (k, m, n, LHS, GRADIENT)}
    gemms = {}
    for name, (rows, length, columns, *tensors) in parts.items():
        a, b = (quant_spec(recipe, tensor) for tensor in tensors)
        gemms[name] = Gemm(
            m=rows,
            k=length,
            n=columns,
            dtypes=(a.dtype, b.dtype),
            blocks=(a.block, b.block),
            out_dtype=jnp.dtype(jnp.float32 if name == "wgrad" else jnp.bfloat16),
            promote=True,
            groups=groups,
            groups_along_k=bool(groups) and name == "wgrad",
        ).summing_at_most(promote_every(recipe, name))
    return {name: gemm for name, gemm in gemms.items() if name not in recipe.high_precision}
