"""RMSNorm and SwiGLU fused with the casts that follow them, so that no 16-bit copy is written only to be quantized.

An FP8 array cannot carry a cotangent, so each fusion is one op, with one gradient rule around all of its parts.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.epilogues import SwiGLUAmax, SwiGLUGradAmax
from pallas_kernels.prologues import STASH_BLOCK, Plain, RMSNorm, SwiGLU, SwiGLUGrad, round_to

from .._quant import formats
from .._quant.qarray import QArray
from .._quant.recipes import GRADIENT, LHS, RHS, QuantSpec, quant_spec
from .._sharding.layout import Dim, Problem, Sizes, Spec, dims_of, divide, lay_out, spec_of
from .cast import from_bytes, materialize
from .driver import Arguments, Op, Plan
from .linear import Linear, Residuals, Tensor, saved
from .operands import Checked, Operand, operand_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormMatmul(Op):
    """`rms_norm(x, gain) @ w`, for `x` [..., k] and `w` [k, ...]. With no gain there is no norm."""

    epsilon: float

    def plan(self, sizes: Sizes, args: Arguments) -> Plan:
        problem = divide(sizes, dims_of(args.x.value), dims_of(args.weights[0].value), 0, 1, [self.out], whole_k=True)
        return Plan((self._first(sizes, problem, args, self.out),), problem.result_shape)

    def _first(self, sizes: Sizes, problem: Problem, args: Arguments, out: Spec | None) -> Linear:
        x, w = args.x, args.weights[0]
        whole_rows = (*spec_of(x.value)[:-1], ())
        layout = lay_out(sizes, problem, whole_rows, spec_of(w.value), out, self.settings[0].block_size)
        return dataclasses.replace(self.linear(sizes, 0, problem, layout, x, w), is_stacked=True)

    def forward(self, linears: Sequence[Linear], args: Arguments, keep: bool) -> tuple[Array, Any]:
        return self._first_forward(linears[0], args, keep)

    def _first_forward(self, linear: Linear, args: Arguments, keep: bool, epilogue: SwiGLUAmax | None = None) -> Any:
        norm, x = None, args.x.tensor
        if args.gain is not None:
            value = args.x.value
            full, gain = value.astype(jnp.float32), jnp.expand_dims(args.gain, range(value.ndim - 1))
            inv_rms = saved(lax.rsqrt(jnp.mean(full * full, -1, keepdims=True) + self.epsilon))
            norm = RMSNorm(value, gain, inv_rms)
            # Rounding keeps order, so the pass that sums the squares also yields the exact amax of the norm's output.
            amax = formats.amax(round_to(formats.amax(full * gain, -1, keepdims=True) * inv_rms, value.dtype))
            x = Tensor(norm, amax=amax)
        y, residuals = linear.forward(x, args.weights[0].tensor, args.states[0], dx=keep, dw=keep, epilogue=epilogue)
        return y, (norm, residuals)

    def backward(self, linears: Sequence[Linear], residuals: Any, dy: Array) -> tuple[Any, ...]:
        dx, dw, tally, d_gain = self._first_backward(linears[0], residuals, Tensor(Plain(dy)))
        return dx, (dw,), (tally,), d_gain

    def _first_backward(self, linear: Linear, residuals: tuple[RMSNorm | None, Residuals], dy: Tensor) -> Any:
        norm, d_gain = residuals[0], None
        dx, dw, tally = linear.backward(residuals[1], dy)
        if norm is not None and dx is not None:
            unit, grad = norm.x.astype(jnp.float32) * norm.inv_rms, dx.astype(jnp.float32)
            d_gain = jnp.sum(grad * unit, range(dx.ndim - 1))
            grad *= norm.gain
            mean = jnp.sum(grad * unit / dx.shape[-1], -1, keepdims=True)  # Dividing the sum would be another launch.
            dx = round_to(norm.inv_rms * (grad - unit * mean), norm.dtype)
        return dx, dw, tally, d_gain


class _MlpResiduals(NamedTuple):
    first: Any
    gate_up: QArray | Array
    channel_scale: Array | None
    down: Residuals


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mlp(NormMatmul):
    """`(silu(x @ gate) * (x @ up)) @ down`, after a norm if there is a gain. The weights are [d, 2, f] and [f, d]."""

    fp8_residuals: bool = False
    smooth: bool = False
    gelu: bool = False

    def plan(self, sizes: Sizes, args: Arguments) -> Plan:
        x, (gate_up, down) = args.x, args.weights
        problem = divide(sizes, dims_of(x.value), dims_of(gate_up.value), 0, 1, [None], whole_k=True)
        problem = problem._replace(n=(Dim(2), problem.n[1]))  # A device holds both the gate and the up of its channels.
        second = Problem((), problem.m, problem.n[1:], (Dim(down.value.shape[1]),))
        # Smoothing scales the weight's rows by this device's channels, so it needs exactly those rows.
        w_spec = ((), spec_of(down.value)[1]) if self.smooth else spec_of(down.value)
        layout = lay_out(sizes, second, (), w_spec, self.out, self.settings[1].block_size)
        linears = self._first(sizes, problem, args, None), self.linear(sizes, 1, second, layout, x, down)
        return Plan(linears, second.result_shape)

    def forward(self, linears: Sequence[Linear], args: Arguments, keep: bool) -> tuple[Array, _MlpResiduals]:
        (first, second), w = linears, args.weights[1].tensor
        epilogue = SwiGLUAmax(self.gelu) if second.waits_for_amax(LHS) and self._is_plain(linears) else None
        found, residuals = self._first_forward(first, args, keep, epilogue)
        gate_up, amax = found if epilogue else (found, None)
        channel_scale = None
        if self.smooth and second.settings.recipe.uses_fp8:
            weight = args.weights[1].value
            channel_scale = _balance(materialize(_hidden(second, gate_up, None, self.gelu), second.layout.x, 0), weight)
            w = Tensor(Plain((weight / channel_scale[:, None]).astype(weight.dtype)))
        stash = keep and self.fp8_residuals and first.settings.recipe.uses_fp8
        hidden = Tensor(_hidden(second, gate_up, channel_scale, self.gelu), amax=amax)
        y, down = second.forward(hidden, w, args.states[1], dx=keep, dw=keep and not stash)
        kept: Any = gate_up
        if stash:
            spec = QuantSpec(quant_spec(first.settings.recipe, LHS).dtype, (1, STASH_BLOCK), pow2=True)
            kept = saved(first.cast(GRADIENT, Tensor(Plain(gate_up)), None, spec, None).rowwise)
        return y, _MlpResiduals(residuals, kept, channel_scale, down)

    def backward(self, linears: Sequence[Linear], residuals: _MlpResiduals, dy: Array) -> tuple[Any, ...]:
        (first, second), down = linears, residuals.down
        hidden = _hidden(second, residuals.gate_up, residuals.channel_scale, self.gelu)
        if down.x is None and not second.constant[1]:
            # Tied to the cotangent, or XLA may compute it in the forward pass, and keep it.
            hidden, dy = lax.optimization_barrier((hidden, dy))
            down = second.with_x(down, Tensor(hidden))
        epilogue = None
        if first.waits_for_amax(GRADIENT) and self._is_plain(linears) and hidden.gate_up_scale is None:
            epilogue = SwiGLUGradAmax(hidden.gate_up, self.gelu)
        found, d_down, down_tally = second.backward(down, Tensor(Plain(dy)), epilogue)
        d_hidden, amax = found if epilogue else (found, None)
        if d_down is not None and residuals.channel_scale is not None:
            d_down = (d_down / residuals.channel_scale[:, None]).astype(d_down.dtype)
        d_gate_up = Tensor(SwiGLUGrad(hidden, d_hidden), amax=amax)
        dx, dw, tally, d_gain = self._first_backward(first, residuals.first, d_gate_up)
        return dx, (dw, d_down), (tally, down_tally), d_gain

    def _is_plain(self, linears: Sequence[Linear]) -> bool:
        """An epilogue knows no channel scales, and one dtype."""
        return not self.smooth and linears[1].dtypes[LHS] == self.dtype


def _hidden(down: Linear, gate_up: QArray | Array, channel_scale: Array | None, gelu: bool) -> SwiGLU:
    if channel_scale is not None:
        channel_scale = jnp.expand_dims(channel_scale, range(gate_up.ndim - 2))
    if isinstance(gate_up, QArray):
        return SwiGLU(from_bytes(gate_up).data, gate_up.scale, channel_scale, down.dtypes[LHS], gelu)
    return SwiGLU(gate_up, None, channel_scale, down.dtypes[LHS], gelu)


def _balance(hidden: Array, w: Array) -> Array:
    """A power of two for each channel that brings its amax, and that of its row of `w`, to their mean."""
    amaxes = formats.amax(hidden, tuple(range(hidden.ndim - 1))), formats.amax(w, 1)
    of_hidden, of_weight = (formats.bits(amax) >> formats.MANTISSA_BITS for amax in amaxes)
    exponent = jnp.where((of_hidden % 255 > 0) & (of_weight % 255 > 0), (of_weight - of_hidden + 1) // 2, 0)
    return saved(formats.from_bits((127 + jnp.clip(exponent, -126, 126)) << formats.MANTISSA_BITS))


@functools.partial(jax.jit, static_argnums=0)
def fp8_fused(
    op: Op, x: Array, gain: Array | None, weights: Sequence[Checked], states: Sequence[Array | None]
) -> Array:
    pairs = zip(weights, op.settings, strict=True)
    operands = tuple(operand_of(w, range(w.ndim), (0, 1), settings.recipe, RHS) for w, settings in pairs)
    if isinstance(op, Mlp) and op.out is None:
        op = dataclasses.replace(op, out=spec_of(x))
    return op(Arguments(Operand(x), operands, tuple(states), None if gain is None else gain.astype(jnp.float32)))
