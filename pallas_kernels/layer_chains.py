"""The chains of our own layers. The GEMM's epilogues compute the same SwiGLU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .formula import Formula, Read
from .prologues import Chain, InUse

Sigmoid = Callable[[Array], Array]


def rms_norm(x: Array, gain: Array, inv_rms: Array) -> Chain:
    """`gain` is float32 [1, n], and `inv_rms` float32 [m, 1]."""
    reads = Read(0), Read(1, "column"), Read(2, "row")
    formula = Formula.traced(lambda x, gain, inv_rms: [x * gain * inv_rms], reads, "rmsnorm")
    return Chain((x, gain, inv_rms), formula, x.dtype)


def rows_in_use(x: Array, in_use: InUse) -> Chain:
    return Chain((x,), Formula.traced(lambda x: [x], [Read(0)], "rows"), x.dtype, in_use)


def gathered(tokens: Array, indices: Array, scales: Array, dtype: jnp.dtype, in_use: InUse) -> Chain:
    """The rows `indices` of FP8 tokens. `scales` has one for each of those rows, or for each 128 of its columns."""
    reads = Read(0), Read(1, "row" if scales.shape[1] == 1 else "block")
    formula = Formula.traced(lambda x, scale: [x * scale], reads, "gather")
    return Chain((tokens, scales), formula, jnp.dtype(dtype), in_use, indices)


class Gated(NamedTuple):
    """The inputs of `silu(gate) * up * channel_scale * row_scale`, or with `gelu` of GeGLU."""

    gate_up: Array  # [m, 2f], the gate first; high precision, or FP8 with `gate_up_scale`
    gate_up_scale: Array | None = None  # float32 [m, ceil(2f / 128)]
    channel_scale: Array | None = None  # float32 [1, f]
    row_scale: Array | None = None  # float32 [m, 1]: the router's gates
    in_use: InUse | None = None

    def chain(self, dtype: jnp.dtype, gelu: bool, grad: Array | None = None) -> Chain:
        """The product [m, f]. Or given its gradient [m, f], the gradient of `gate_up`.

        The row sums of that gradient's chain are the gradient of `row_scale`.
        """
        arrays, reads = [self.gate_up], {"gate": Read(0, "matrix", 0, 2), "up": Read(0, "matrix", 1, 2)}
        if grad is not None:
            reads["grad"] = Read(len(arrays))
            arrays.append(grad)
        if self.gate_up_scale is not None:
            reads |= {"of_gate": Read(len(arrays), "block", 0, 2), "of_up": Read(len(arrays), "block", 1, 2)}
            arrays.append(self.gate_up_scale)
        if self.channel_scale is not None:
            reads["channel"] = Read(len(arrays), "column")
            arrays.append(self.channel_scale)
        if self.row_scale is not None:
            reads["row"] = Read(len(arrays), "row")
            arrays.append(self.row_scale)
        has_sums = grad is not None and self.row_scale is not None

        def function(*values: Array) -> list[Array]:
            named = dict(zip(reads, values, strict=True))

            def scaled(x: Array, factor: str) -> Array:
                return x * named[factor] if factor in named else x

            gate, up = scaled(named["gate"], "of_gate"), scaled(named["up"], "of_up")
            if grad is None:
                return [scaled(scaled(swiglu(lax.logistic, gelu, gate, up), "channel"), "row")]
            halves = swiglu_gradients(lax.logistic, gelu, gate, up, scaled(named["grad"], "channel"))
            return [*(scaled(half, "row") for half in halves), halves[1] * up] if has_sums else halves

        name = "swiglu" if grad is None else "swiglugrad"
        formula = Formula.traced(function, list(reads.values()), name, has_sums)
        return Chain(tuple(arrays), formula, jnp.dtype(dtype), self.in_use)


def swiglu(sigmoid: Sigmoid, gelu: bool, gate: Array, up: Array) -> Array:
    return gate * sigmoid(gate * (_cubic(gate) + _LINEAR) if gelu else gate) * up


def swiglu_gradients(sigmoid: Sigmoid, gelu: bool, gate: Array, up: Array, grad: Array) -> list[Array]:
    """Of the gate and of the up, in fewer operations than autodiff takes."""
    cubic = _cubic(gate) if gelu else None
    opened = sigmoid(gate if cubic is None else gate * (cubic + _LINEAR))
    activated, scaled, rest = gate * opened, grad * up, 1.0 - opened
    return [
        scaled * (opened + activated * (rest if cubic is None else rest * (cubic * 3.0 + _LINEAR))),
        grad * activated,
    ]


_LINEAR = 2 * math.sqrt(2 / math.pi)


def _cubic(x: Array) -> Array:
    """GELU's tanh form is `x * sigmoid(x * (_cubic(x) + _LINEAR))`."""
    return x * x * (_LINEAR * 0.044715)
