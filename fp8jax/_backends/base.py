"""What every backend does, and what it is told of a matmul before it is chosen."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.blocks import PER_TENSOR, WHOLE, Block
from pallas_kernels.epilogues import FusedEpilogue, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from pallas_kernels.plans import Tiles
from pallas_kernels.prologues import Prologue

from .._gpus.target import Target
from .._quant import formats
from .._quant.descriptors import Cast, Gemm
from .._quant.operand import Operand
from .._quant.qarray import QArray, rows_of
from .._quant.recipes import QuantSpec
from . import xla_grouped
from .xla_attention import Attended, Attention, AttentionGradients, Masks

AllReduce = Callable[[Array], Array]
"""From this shard's amax to the amax of all shards."""

Product = Array | tuple[Array, Array | Operand]
"""A GEMM's result, and with it the number that an epilogue found, or the copies that it made."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What one matmul, with its backward pass, needs of a backend. Its equations hold this until they are lowered."""

    backend: str  # the name that the user gave
    target: Target
    shape: tuple[int, int, int] = (0, 0, 0)  # m, k and n on one device
    specs: tuple[QuantSpec, ...] = ()  # of all its FP8 operands; none for a grouped GEMM in high precision
    dtypes: tuple[jnp.dtype, ...] = ()  # of its high-precision operands and results
    groups: int = 0
    has_foreign_scales: bool = False  # An operand is a `QArray`, whose scales may be any floats.
    is_attention: bool = False
    obstacle: str | None = None  # a reason that holds against all kernels

    @property
    def scales(self) -> str:
        """The finest of its scales: "tensor", "row" or "block"."""
        if any(spec.block[1] != WHOLE for spec in self.specs):
            return "block"
        return "tensor" if all(spec.block == PER_TENSOR for spec in self.specs) else "row"

    @property
    def kernels(self) -> str:
        """The name of the check that covers its kernels."""
        if self.groups:
            return f"grouped {self.scales if self.specs else '16-bit'}"
        return "attention" if self.is_attention else self.scales


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend(abc.ABC):
    """It works on one device's matrices. `Xla` defines the values that each method returns."""

    interpret: bool = False  # Its kernels run in Pallas's interpreter.
    name: ClassVar[str]

    def beside_collectives(self) -> Self:
        """This backend for GEMMs that share the GPU with NCCL. Its results are the same."""
        return self

    def why_not(self, request: Request) -> str | None:
        return None

    @abc.abstractmethod
    def amax(self, source: Prologue, *blocks: Block) -> list[Array]:
        """The amax of each block of the matrix, and with a second block, of each block of its transpose.

        The blocks are `PER_TENSOR`; or `PER_ROW`, and then `PER_ROW` or a tile of a group's rows.
        """

    def cast(
        self,
        cast: Cast,
        source: Prologue,
        *,
        scales: Sequence[Array] | None = None,
        amax: Array | None = None,
        guess: Array | None = None,
        all_reduce: AllReduce | None = None,
    ) -> Operand:
        """The FP8 copies of `source`.

        Args:
            scales: The scales of the rowwise copy and of the columnwise one. Without them, the backend finds the
                scale of each block, or the tensor's one scale.
            amax: The tensor's amax over all shards, if it is known.
            guess: The amax that delayed scaling expects.
        """
        if scales is not None:
            return self._cast_with(cast, source, scales)
        if cast.spec.block == PER_TENSOR:
            return self._cast_tensor(cast, source, amax, guess, all_reduce)
        return self._cast_blocks(cast, source)

    def gemm(
        self,
        gemm: Gemm,
        a: QArray,
        b: QArray,
        offsets: Array | None = None,
        epilogue: FusedEpilogue | None = None,
        *,
        tiles: Tiles | None = None,
        all_reduce: AllReduce | None = None,
    ) -> Product:
        """`a @ b.T`, and then its epilogue.

        Args:
            offsets: Where each group starts, and the last one ends. Rows past the last group give any values.
            tiles: One of a kernel's candidates, in place of the tuning table's choice.
            all_reduce: For an epilogue that casts.
        """
        y = self._product(dataclasses.replace(gemm, epilogue=None), a, b, offsets, tiles)
        if isinstance(epilogue, SwiGLUAmax | SwiGLUGradAmax) and gemm.groups:  # Groups share no scale.
            return epilogue.after(y, lambda source: formats.amax(source.value(), 1, keepdims=True))
        return y if epilogue is None else self.second_pass(epilogue, y, all_reduce)

    def unquantized_gemm(
        self, gemm: Gemm, a: Array, b: Array, offsets: Array, precision: lax.Precision | None = None
    ) -> Array:
        """A grouped GEMM of operands in high precision."""
        a, b = (x.mT if transposed else x for x, transposed in zip((a, b), gemm.transposed, strict=True))
        of_tile = functools.partial(jnp.inner, precision=precision, preferred_element_type=jnp.float32)
        return (xla_grouped.along_k if gemm.groups_along_k else xla_grouped.along_m)(
            of_tile, a, b, offsets, gemm.out_dtype
        )

    def gemm_of_rows(self, gemm: Gemm, a: QArray, b: QArray, rows: range) -> Product:
        """`a @ b[rows].T`."""
        return self.gemm(gemm, a, rows_of(b, rows))

    def second_pass(self, epilogue: FusedEpilogue, y: Array, all_reduce: AllReduce | None = None) -> Product:
        """The epilogue, on a result that is in memory."""
        if not isinstance(epilogue, SwiGLUCast):
            return epilogue.after(y, self.tensor_amax)
        cast = Cast.after_gemm(epilogue.scaling)
        return y, self.cast(cast, epilogue.source(y), guess=epilogue.guess.reshape(()), all_reduce=all_reduce)

    def attention(self, attention: Attention, q: Array, k: QArray, v: QArray, masks: Masks) -> Attended:
        return attention.forward(q, k, v, masks)

    def attention_gradients(
        self, attention: Attention, attended: Attended, k: QArray, v: QArray, masks: Masks, dy: Array
    ) -> AttentionGradients:
        return attention.backward(attended, k, v, masks, dy)

    def tensor_amax(self, source: Prologue) -> Array:
        return self.amax(source, PER_TENSOR)[0].reshape(())

    def _cast_tensor(
        self, cast: Cast, source: Prologue, amax: Array | None, guess: Array | None, all_reduce: AllReduce | None
    ) -> Operand:
        """A pass for the amax, unless it is known, and then a pass for the cast."""
        if amax is None:
            amax = self.tensor_amax(source)
            amax = all_reduce(amax) if all_reduce else amax
        scale = cast.scaling.scale(amax, guess).reshape(1, 1)
        return dataclasses.replace(self._cast_with(cast, source, (scale, scale)), amax=amax)

    @abc.abstractmethod
    def _cast_with(self, cast: Cast, source: Prologue, scales: Sequence[Array]) -> Operand: ...

    @abc.abstractmethod
    def _cast_blocks(self, cast: Cast, source: Prologue) -> Operand:
        """Each block gets a power-of-two scale from its own amax."""

    @abc.abstractmethod
    def _product(self, gemm: Gemm, a: QArray, b: QArray, offsets: Array | None, tiles: Tiles | None) -> Array: ...
