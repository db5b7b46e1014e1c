"""Float32 operations for which Hopper has a faster form than the compiler would pick.

The interpreter cannot run PTX, and a CPU neither saturates nor keeps subnormals, so each operation is written twice.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..formula import OPERATIONS, Operations, round_to
from ..jax_private import atomic_add, map_ptx, map_ptx_pairs, splat_ptx
from ..scaling import BEYOND_FP8, QUOTIENT, RECIPROCAL, Products, clipped, divided

MATRIX = plgpu.Layout.WGMMA
EACH_ROW = MATRIX.reduce(1)
EACH_COLUMN = MATRIX.reduce(0)
_SCALAR = plgpu.Layout.WG_SPLAT(())

_SIGMOID = "{ .reg .f32 e; ex2.approx.ftz.f32 e, $1; add.f32 e, e, 0f3F800000; rcp.approx.ftz.f32 $0, e; }"

# A split sum is a bfloat16 `high` plus a float32 `low`. `high` runs ahead by half of `low`, so that a sum of one sign
# leaves `low` to cross zero, at two thirds of the size.
_AHEAD = 1.5
_UNPACK = "{ .reg .b32 a, b, x, y; shl.b32 a, $5, 16; and.b32 b, $5, 0xffff0000;"
_SPLIT = f"""{_UNPACK}
fma.rn.f32 x, $3, {_AHEAD}, a; fma.rn.f32 y, $4, {_AHEAD}, b;
cvt.rn.bf16x2.f32 $2, y, x;
shl.b32 x, $2, 16; and.b32 y, $2, 0xffff0000;
sub.rn.f32 a, a, x; sub.rn.f32 b, b, y;
add.rn.f32 $0, $3, a; add.rn.f32 $1, $4, b; }}"""
_JOIN = f"{_UNPACK} add.rn.f32 $0, $3, a; add.rn.f32 $1, $4, b; mov.b32 $2, 0; }}"


def along_rows(each_row: Array, shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(each_row, shape, (0,)), MATRIX)


def along_columns(each_column: Array, shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(each_column, shape, (1,)), MATRIX)


def _ptx(code: str, *arrays: Array) -> Array:
    layout = (_SCALAR, EACH_ROW, MATRIX)[arrays[0].ndim]
    result = plgpu.ShapeDtypeStruct(arrays[0].shape, jnp.dtype(jnp.float32), layout=layout)
    inline = plgpu.inline_mgpu(arg_types=(layout,) * len(arrays), return_type=result)
    return inline(lambda _, *registers: map_ptx(code, *registers))(*arrays)


def _ptx_pairs(code: str, low: Array, high: Array) -> tuple[Array, Array]:
    """As ordinary operations, the unpacking would be hoisted above the `wgmma`s, and spill."""
    results = tuple(plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=MATRIX) for x in (low, high))
    inline = plgpu.inline_mgpu(arg_types=(MATRIX, MATRIX), return_type=results)
    return inline(lambda _, *registers: map_ptx_pairs(code, *registers))(low, high)


@dataclasses.dataclass(frozen=True)
class Arithmetic(Products):
    def divide_rows(self, x: Array, scale: Array) -> Array:
        """`x / scale[:, None]`. A quotient far beyond the range of FP8 may come out as `BEYOND_FP8`."""
        if self.interpret:  # Without the barrier, XLA would multiply by a rounded reciprocal.
            return x / lax.optimization_barrier(along_rows(scale, x.shape))
        each_row = scale, _ptx(RECIPROCAL, scale), scale * BEYOND_FP8
        return _ptx(QUOTIENT, x, *(along_rows(operand, x.shape) for operand in each_row))

    def divide_scalar(self, x: Array, divisor: float) -> Array:
        if self.interpret:
            return divided(x, divisor)
        return _ptx(QUOTIENT, x, *map(jnp.float32, (divisor, 1 / divisor, math.inf)))

    def row_amax(self, x: Array) -> Array:
        """Mosaic's maximum keeps a NaN. That of JAX 0.11 on a CPU drops it."""
        amax = jnp.abs(x).max(1).astype(jnp.float32)
        return jnp.where(jnp.isnan(x).any(1), jnp.nan, amax) if self.interpret else amax

    def add_atomically(self, vector: Any, index: int, value: Array) -> None:
        """Once for the warpgroup, into int32 global memory."""
        if self.interpret:
            vector[index] += value
        else:
            inline = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR))
            inline(lambda _, ref, scalar: atomic_add(ref, index, scalar))(vector, value)

    def store_bytes(self, destination: Any, x: Array) -> None:
        """FP8 from registers to global memory. Pallas refuses a store of only two bytes for each thread."""
        if self.interpret:
            destination[...] = x
        else:
            inline = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MATRIX))
            inline(lambda _, ref, registers: registers.store_untiled(ref, swizzle=16, optimized=False))(destination, x)

    def clear_for_free(self, accumulator: Any) -> None:
        """Says again that a new accumulator is zero, so that its first wgmma ignores it instead of reading it.

        ptxas does that only for a zero that is set in the same basic block, and LLVM would share one between blocks.
        """
        if not self.interpret:
            zeros = plgpu.ShapeDtypeStruct(accumulator.shape, jnp.dtype(jnp.float32), layout=MATRIX)
            fresh = plgpu.inline_mgpu(return_type=zeros)
            accumulator[...] = fresh(lambda _: splat_ptx("mov.f32 $0, 0f00000000;", zeros.shape, MATRIX.to_mgpu()))()

    def split(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The same sum, with its leading bits moved to `high`."""
        if not self.interpret:
            return _ptx_pairs(_SPLIT, low, high)
        old = high.astype(jnp.float32)
        new = round_to(low * _AHEAD + old, jnp.bfloat16)
        return low + (old - new.astype(jnp.float32)), new

    def join(self, low: Array, high: Array) -> Array:
        return low + high.astype(jnp.float32) if self.interpret else _ptx_pairs(_JOIN, low, high)[0]

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        return a * b + c if self.interpret else _ptx("fma.rn.f32 $0, $1, $2, $3;", a, b, c)

    def exp2(self, x: Array) -> Array:
        return jnp.exp2(x) if self.interpret else _ptx("ex2.approx.ftz.f32 $0, $1;", x)

    def log2(self, x: Array) -> Array:
        return jnp.log2(x) if self.interpret else _ptx("lg2.approx.ftz.f32 $0, $1;", x)

    def reciprocal(self, x: Array) -> Array:
        return 1 / x if self.interpret else _ptx("rcp.approx.ftz.f32 $0, $1;", x)

    def sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x) if self.interpret else _ptx(_SIGMOID, x * -math.log2(math.e))

    @property
    def operations(self) -> Operations:
        """For a `Formula`. Mosaic lacks some functions, and compiles others with branches that make registers spill."""

        def approximate(name: str, exact: Callable[[Array], Array]) -> Callable[[Array], Array]:
            return exact if self.interpret else functools.partial(_ptx, f"{name}.approx.f32 $0, $1;")

        def near_zero(x: Array, series: Array, elsewhere: Array) -> Array:
            return jnp.where(jnp.abs(x) < 2.0**-5, series, elsewhere)

        def exp(x: Array) -> Array:
            return self.exp2(x * math.log2(math.e))

        def log(x: Array) -> Array:
            return approximate("lg2", jnp.log2)(x) * math.log(2)

        reciprocal = approximate("rcp", lambda x: 1 / x)
        return {
            **OPERATIONS,
            "mul": self.times,
            "div": lambda x, y: x * (1 / y if isinstance(y, float) else reciprocal(y)),
            "integer_pow": lambda x, y: functools.reduce(operator.mul, [x if y > 0 else reciprocal(x)] * abs(y)),
            "sqrt": approximate("sqrt", lax.sqrt),
            "rsqrt": approximate("rsqrt", lax.rsqrt),
            "logistic": self.sigmoid,
            "tanh": lambda x: near_zero(x, x * (1 - x * x * (1 / 3)), 2 * self.sigmoid(2 * x) - 1),
            "exp": exp,
            "exp2": self.exp2,
            "log": log,
            "erfc": lambda x: 1 - lax.erf(x),
            "expm1": lambda x: near_zero(x, x * (1 + x * (1 / 2 + x * (1 / 6))), exp(x) - 1),
            "log1p": lambda x: near_zero(x, x * (1 - x * (1 / 2 - x * (1 / 3))), log(1 + x)),
            "sign": lambda x: jnp.where(x > 0, 1.0, jnp.where(x < 0, -1.0, x)),
        }

    def rounded(self, x: Array, dtype: DTypeLike) -> Array:
        """To `dtype`, and back to float32."""
        return (round_to(x, dtype) if self.interpret else x.astype(dtype)).astype(jnp.float32)

    def saturating_cast(self, x: Array, dtype: DTypeLike) -> Array:
        return (clipped(x, dtype) if self.interpret else x).astype(dtype)  # cvt.rn.satfinite
