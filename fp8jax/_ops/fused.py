"""RMSNorm and SwiGLU fused with the casts that follow them, so that no 16-bit copy is written only to be quantized.

An FP8 array cannot carry a cotangent, so each fusion is one op, with one gradient rule around all of its parts.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from pallas_kernels.blocks import SCALE_BLOCK
from pallas_kernels.epilogues import SwiGLUGradAmax
from pallas_kernels.formula import round_to
from pallas_kernels.layer_chains import Gated, rms_norm, rows_in_use
from pallas_kernels.prologues import Chain, InUse

from .._core.cast import materialize
from .._core.linear import LinearPlan, Residuals, saved
from .._core.operands import Checked, operand_of, weight_role
from .._core.weight_op import Arguments, WeightOp, WeightPlan
from .._quant import formats
from .._quant.operand import Operand
from .._quant.qarray import QArray, from_bytes
from .._quant.recipes import GRADIENT, LHS, QuantSpec, quant_spec
from .._sharding.layout import Dim, Problem, Spec, dims_of, lay_out, partition, spec_of
from .._sharding.meshes import explicit_sizes, mesh_of


class Norm(NamedTuple):
    """The residuals of an RMSNorm."""

    x: Array
    gain: Array
    inv_rms: Array


def normalized(x: Operand, gain: Array | None, epsilon: float) -> tuple[Operand, Norm | None]:
    """`rms_norm(x) * gain` as an operand that the cast computes, and the residuals of the norm. No gain, no norm."""
    if gain is None:
        return x, None
    full, gain = x.value.astype(jnp.float32), jnp.expand_dims(gain, range(x.value.ndim - 1))
    inv_rms = saved(lax.rsqrt(jnp.mean(full * full, -1, keepdims=True) + epsilon))
    norm = Norm(x=x.value, gain=gain, inv_rms=inv_rms)
    # Rounding keeps the order of values, so the pass that sums the squares also gives the exact amax of the output.
    amax = formats.amax(round_to(formats.amax(full * gain, -1, keepdims=True) * inv_rms, norm.x.dtype))
    return Operand(source=rms_norm(*norm), amax=amax), norm


def norm_gradients(norm: Norm | None, dy: Array | None) -> tuple[Array | None, Array | None]:
    """The gradients of the norm's input and of its gain."""
    if norm is None or dy is None:
        return dy, None
    unit, grad = norm.x.astype(jnp.float32) * norm.inv_rms, dy.astype(jnp.float32)
    d_gain = jnp.sum(grad * unit, range(dy.ndim - 1))
    grad *= norm.gain
    mean = jnp.sum(grad * unit / dy.shape[-1], -1, keepdims=True)  # Dividing the sum would be another launch.
    return round_to(norm.inv_rms * (grad - unit * mean), norm.x.dtype), d_gain


class Rows(NamedTuple):
    """The rows of one device's experts."""

    offsets: Array  # [experts + 1]
    gates: Array  # float32 [rows, 1]
    in_use: InUse


class MlpResiduals(NamedTuple):
    up: Residuals
    gate_up: QArray | Array
    channel_scale: Array | None
    down: Residuals
    rows: Rows | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedMlp:
    """The two passes of `(silu(x @ gate) * (x @ up)) @ down`, for a dense layer or for groups of rows.

    A router's gates multiply the input of `down`. Their gradient then needs nothing that the MLP does not keep anyway.
    """

    gelu: bool = False
    fp8_residuals: bool = False
    smooth: bool = False

    def forward(
        self, linears: Sequence[LinearPlan], args: Arguments, keep: bool, keep_x: bool, rows: Rows | None = None
    ) -> tuple[Array, MlpResiduals]:
        """Without `keep_x`, the caller adds `x` to the residuals of `up` before the backward pass."""
        (up, down), (w_up, w_down), (of_up, of_down) = linears, args.weights, args.states
        offsets = None if rows is None else rows.offsets
        epilogue = down.swiglu_epilogue(self.gelu, of_down) if self._takes_epilogues(linears) else None
        gate_up, known, kept = up.forward(args.x, w_up, of_up, dx=keep, dw=keep_x, offsets=offsets, epilogue=epilogue)
        channel_scale, dtype = None, down.dtypes[LHS]
        if self.smooth and down.settings.recipe.uses_fp8:
            channel_scale = _balance(materialize(Gated(gate_up).chain(dtype, self.gelu), down.layout.x), w_down.value)
            w_down = Operand.of((w_down.value / channel_scale[:, None]).astype(w_down.value.dtype))
        stash = keep and self.fp8_residuals and up.settings.recipe.uses_fp8
        hidden = _with_source(known, gated(gate_up, channel_scale, rows).chain(dtype, self.gelu), rows)
        result = down.forward(hidden, w_down, of_down, dx=keep, dw=keep and not stash, offsets=offsets)
        copy = None
        if stash:
            spec = QuantSpec(dtype=quant_spec(up.settings.recipe, LHS).dtype, block=(1, SCALE_BLOCK), pow2=True)
            both = Operand.of(gate_up) if rows is None else Operand(source=rows_in_use(gate_up, rows.in_use))
            copy = saved(up.cast(GRADIENT, both, None, spec, None, offsets).rowwise)
        return result.y, MlpResiduals(
            up=kept, gate_up=copy or gate_up, channel_scale=channel_scale, down=result.residuals, rows=rows
        )

    def backward(self, linears: Sequence[LinearPlan], residuals: MlpResiduals, dy: Operand) -> Arguments:
        """With `Rows`, the gradient of the routing is that of their gates."""
        (up, down), kept, rows = linears, residuals.down, residuals.rows
        hidden, dtype = gated(residuals.gate_up, residuals.channel_scale, rows), down.dtypes[LHS]
        if kept.x is None and not down.constant[1]:
            # Without this tie to the cotangent, XLA may compute the product in the forward pass, and keep it.
            hidden, dy = lax.optimization_barrier((hidden, dy))
            kept = down.with_x(kept, Operand(source=hidden.chain(dtype, self.gelu)))
        epilogue = None
        if up.waits_for_amax(GRADIENT) and self._takes_epilogues(linears) and hidden.gate_up_scale is None:
            epilogue = SwiGLUGradAmax(gate_up=hidden.gate_up, gelu=self.gelu)
        d_hidden, known, d_down, down_tally, _ = down.backward(kept, dy, epilogue)
        assert d_hidden is not None
        if d_down is not None and residuals.channel_scale is not None:
            d_down = (d_down / residuals.channel_scale[:, None]).astype(d_down.dtype)
        first = up.backward(residuals.up, _with_source(known, hidden.chain(dtype, self.gelu, d_hidden), rows))
        routing = () if rows is None else (first.row_sums,)
        return Arguments.gradients(first.dx, (first.dw, d_down), (first.tally, down_tally), routing=routing)

    def _takes_epilogues(self, linears: Sequence[LinearPlan]) -> bool:
        """An epilogue applies no channel scales, and has one dtype for its input and its output."""
        return not self.smooth and linears[1].dtypes[LHS] == linears[0].dtypes[GRADIENT]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormMatmul(WeightOp[WeightPlan, tuple[Norm | None, Residuals]]):
    """`rms_norm(x, gain) @ w`, for `x` [..., k] and `w` [k, ...]."""

    epsilon: float

    def plan(self, mesh: AbstractMesh, args: Arguments) -> WeightPlan:
        x, w = dims_of(args.x.value), dims_of(args.weights[0].value)
        problem = partition(explicit_sizes(mesh), x, w, 0, 1, [self.out], whole_k=True)
        return self.dense_plan([_after_norm(self, args, problem, self.out)], problem)

    def forward(self, plan: WeightPlan, args: Arguments, keep: bool) -> tuple[Array, tuple[Norm | None, Residuals]]:
        x, norm = normalized(args.x, args.gain, self.epsilon)
        result = plan.linears[0].forward(x, args.weights[0], args.states[0], dx=keep, dw=keep)
        return result.y, (norm, result.residuals)

    def backward(self, plan: WeightPlan, residuals: tuple[Norm | None, Residuals], dy: Array) -> Arguments:
        result = plan.linears[0].backward(residuals[1], Operand.of(dy))
        dx, d_gain = norm_gradients(residuals[0], result.dx)
        return Arguments.gradients(dx, [result.dw], [result.tally], gain=d_gain)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormMlp(WeightOp[WeightPlan, tuple[Norm | None, MlpResiduals]]):
    """A gated MLP, after a norm if there is a gain. The weights are [d, 2, f] and [f, d]."""

    epsilon: float
    mlp: GatedMlp

    def plan(self, mesh: AbstractMesh, args: Arguments) -> WeightPlan:
        (gate_up, down), sizes = (w.value for w in args.weights), explicit_sizes(mesh)
        first = partition(sizes, dims_of(args.x.value), dims_of(gate_up), 0, 1, [None], whole_k=True)
        first = first._replace(n=(Dim(2), first.n[1]))  # A device holds both the gate and the up of its channels.
        second = Problem(batch=(), m=first.m, k=first.n[1:], n=(Dim(down.shape[1]),))
        # Smoothing scales the weight's rows by this device's channels, so it needs exactly those rows.
        w_spec = ((), spec_of(down)[1]) if self.mlp.smooth else spec_of(down)
        layout = lay_out(sizes, second, (), w_spec, self.out, *self.settings[1].blocks)
        return self.dense_plan(
            [_after_norm(self, args, first, None), self.plan_linear(args, 1, second, layout)], second
        )

    def forward(self, plan: WeightPlan, args: Arguments, keep: bool) -> tuple[Array, tuple[Norm | None, MlpResiduals]]:
        x, norm = normalized(args.x, args.gain, self.epsilon)
        y, residuals = self.mlp.forward(plan.linears, args._replace(x=x), keep, keep_x=keep)
        return y, (norm, residuals)

    def backward(self, plan: WeightPlan, residuals: tuple[Norm | None, MlpResiduals], dy: Array) -> Arguments:
        gradients = self.mlp.backward(plan.linears, residuals[1], Operand.of(dy))
        dx, d_gain = norm_gradients(residuals[0], gradients.x.value)
        return gradients._replace(x=Operand.of(dx), gain=d_gain)


def _after_norm(op: WeightOp, args: Arguments, problem: Problem, out: Spec | None) -> LinearPlan:
    """The plan for the first weight. The norm needs whole rows of `x`."""
    specs = (*spec_of(args.x.value)[:-1], ()), spec_of(args.weights[0].value), out
    layout = lay_out(explicit_sizes(mesh_of(args)), problem, *specs, *op.settings[0].blocks)
    return dataclasses.replace(op.plan_linear(args, 0, problem, layout), is_residual=True)


def gated(gate_up: QArray | Array, channel_scale: Array | None, rows: Rows | None) -> Gated:
    if channel_scale is not None:
        channel_scale = jnp.expand_dims(channel_scale, range(gate_up.ndim - 2))
    data, scale = (from_bytes(gate_up).data, gate_up.scale) if isinstance(gate_up, QArray) else (gate_up, None)
    dense = Gated(gate_up=data, gate_up_scale=scale, channel_scale=channel_scale)
    return dense if rows is None else dense._replace(row_scale=rows.gates, in_use=rows.in_use)


def _with_source(known: Operand, source: Chain, rows: Rows | None) -> Operand:
    """`known` is what an epilogue found, which is before the gates."""
    if rows is not None and known.row_amax is not None:
        known = dataclasses.replace(known, row_amax=known.row_amax * jnp.abs(rows.gates))
    return dataclasses.replace(known, source=source)


def _balance(hidden: Array, w: Array) -> Array:
    """A power of two for each channel that brings its amax, and the amax of its row of `w`, to their geometric mean."""
    amaxes = formats.amax(hidden, tuple(range(hidden.ndim - 1))), formats.amax(w, 1)
    of_hidden, of_weight = (formats.bits(amax) >> formats.MANTISSA_BITS for amax in amaxes)
    exponent = jnp.where((of_hidden % 255 > 0) & (of_weight % 255 > 0), (of_weight - of_hidden + 1) // 2, 0)
    return saved(formats.from_bits((127 + jnp.clip(exponent, -126, 126)) << formats.MANTISSA_BITS))


@functools.partial(jax.jit, static_argnums=0)
def fp8_fused(
    op: WeightOp,
    x: Array,
    gain: Array | None,
    weights: Sequence[Checked],
    states: Sequence[Array | None],
    routing: tuple[Array, ...] = (),
) -> Array:
    """Runs `op` on a layer's arrays. With `routing`, the first axis of each weight is its groups."""
    pairs = zip(weights, op.settings, strict=True)
    operands = tuple(operand_of(w, weight_role(w.ndim), settings.recipe, bool(routing)) for w, settings in pairs)
    gain = None if gain is None else gain.astype(jnp.float32)
    return op(Arguments(x=Operand.of(x), weights=operands, states=tuple(states), gain=gain, routing=routing))
