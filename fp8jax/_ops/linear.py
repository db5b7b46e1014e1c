"""The three GEMMs of `y = x @ w`. Every dense op, layer and recipe comes through here.

FP8 tensor cores want both operands contiguous along the contraction, so each GEMM is `a @ b.T`:

    forward   y  = x  @ (wᵀ).T
    dgrad     dx = dy @ w.T
    wgrad     dw = xᵀ @ (dyᵀ).T

Each tensor is read once to make both of its orientations, and only `xᵀ` and `w` are kept for the backward pass.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.prologues import Prologue

from .._backends.select import Request
from .._quant import formats, tally
from .._quant.cast import Input, guesses_from
from .._quant.qarray import QArray, Quantized
from .._quant.recipes import GEMMS, GRADIENT, LHS, RHS, QuantSpec, gemm_spec, quant_spec
from .._sharding.layout import Layout, Matrix
from .._sharding.meshes import varying_alike
from .cast import Cast, materialize
from .fused_gemm import AmaxEpilogue, with_amax
from .gemm import Gemm
from .settings import Settings

FP8_RESIDUAL = "fp8_residual"
_NOTHING: Any = Quantized(None, None, None, None)  # type: ignore[arg-type]


class Tensor(NamedTuple):
    """One of x, w and dy, with whatever is known of it already."""

    prologue: Prologue
    copies: Quantized | None = None
    amax: Array | None = None


class Residuals(NamedTuple):
    """What the backward pass needs. An operand is None if nobody wants the gradient that it serves."""

    x: QArray | Array | None
    w: QArray | Array | None
    state: Array | None
    statistics: tuple[Array | None, ...]  # the amax and the counts of x, and of w


def saved(x: Any) -> Any:
    """Named for the remat policies that keep FP8 copies."""
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, FP8_RESIDUAL), x)


def as_residuals(x: Quantized, tensor: int) -> Quantized:
    """Names the copy that the backward pass reads."""
    if tensor == LHS:
        return x._replace(columnwise=saved(x.columnwise))
    return x._replace(rowwise=saved(x.rowwise)) if tensor == RHS else x


@dataclasses.dataclass(frozen=True)
class Linear:
    """One matmul, with all that is decided about it while it is traced."""

    settings: Settings
    request: Request
    layout: Layout
    dtypes: tuple[jnp.dtype, ...]  # of x, w and y
    sizes: tuple[int, ...]  # batch, m, k and n, over all devices
    specs: tuple[QuantSpec, ...]  # of x and w in the forward GEMM
    constant: tuple[bool, bool]  # whether x, and w, get no gradient
    examples: int = 0  # how many of x's row dimensions come from `vmap`
    is_stacked: bool = False  # y is a residual too

    @property
    def lead(self) -> int:
        return len(self.layout.batch)

    def waits_for_amax(self, tensor: int) -> bool:
        """Whether that tensor's cast reads it a first time for its amax, unless it is told."""
        spec = quant_spec(self.settings.recipe, tensor)
        return self.settings.recipe.uses_fp8 and spec.block == PER_TENSOR and not (spec.delay or self.examples)

    def forward(
        self, x: Tensor, w: Tensor, state: Array | None, *, dx: bool, dw: bool, epilogue: AmaxEpilogue | None = None
    ) -> tuple[Any, Residuals]:
        """`x @ w`, and what `backward` needs to give the gradients that are asked for.

        With an epilogue the product is a pair, as from `with_amax`. So is the gradient of `x` in `backward`.
        """
        dx, dw = dx and not self.constant[0], dw and not self.constant[1]
        forward, dgrad, wgrad = (gemm_spec(self.settings.recipe, gemm) for gemm in GEMMS)
        xq = self.cast(LHS, x, state, forward.a, wgrad.a if dw else None, count=state is not None)
        wq = self.cast(RHS, w, state, dgrad.b if dx else None, forward.b, count=state is not None)
        if forward.a:
            y = self._gemm("forward", xq.rowwise, wq.columnwise, "mk", "nj", epilogue=epilogue)
        else:
            operands = self._unquantized(LHS, x), self._unquantized(RHS, w)
            y = self._gemm("forward", *operands, "mk", "jn", epilogue=epilogue)
        kept_x = None if not dw else xq.columnwise if wgrad.a else self._unquantized(LHS, x)
        kept_w = None if not dx else wq.rowwise if dgrad.b else self._unquantized(RHS, w)
        statistics = () if state is None else (self._statistics(xq), self._statistics(wq))
        return y, Residuals(kept_x, kept_w, state, statistics)

    def backward(
        self, residuals: Residuals, dy: Tensor, epilogue: AmaxEpilogue | None = None
    ) -> tuple[Any, Array | None, Array | None]:
        """The gradients of `x` and `w`, and the tally."""
        recipe, (x, w, state, statistics) = self.settings.recipe, residuals
        rowwise = gemm_spec(recipe, "dgrad").a if w is not None else None
        columnwise = gemm_spec(recipe, "wgrad").b if x is not None else None
        if state is not None and recipe.uses_fp8 and not (rowwise or columnwise):  # It is measured all the same.
            rowwise = quant_spec(recipe, GRADIENT)
        dyq = self.cast(GRADIENT, dy, state, rowwise, columnwise, count=state is not None)
        dx = dw = None
        if w is not None:
            a = dyq.rowwise if isinstance(w, QArray) else self._unquantized(GRADIENT, dy)
            dx = self._gemm("dgrad", a, w, "mk", "nj", epilogue=epilogue)
        if isinstance(x, QArray):
            dw = self._gemm("wgrad", x, dyq.columnwise, "mk", "nj")
        elif x is not None:
            dw = self._gemm("wgrad", x, self._unquantized(GRADIENT, dy), "km", "jn")
        if self.layout.w.gathered_axes:
            # Tied, XLA gathers w during wgrad and scatters dw during dgrad. Else it leaves every wgrad for last.
            dx, dw = jax.lax.optimization_barrier((dx, dw))
        return dx, dw, None if state is None else self._tally((*statistics, self._statistics(dyq)), state)

    def with_x(self, residuals: Residuals, x: Tensor) -> Residuals:
        """Adds `x` to residuals that were saved without it."""
        spec = gemm_spec(self.settings.recipe, "wgrad").a
        kept = self.cast(LHS, x, residuals.state, None, spec).columnwise if spec else self._unquantized(LHS, x)
        return residuals._replace(x=kept)

    def cast(
        self,
        tensor: int,
        x: Tensor,
        state: Array | None,
        rowwise: QuantSpec | None,
        columnwise: QuantSpec | None,
        count: bool = False,
    ) -> Quantized:
        """Adds the copies that `x` lacks. Two with the same spec come from one read."""
        have = x.copies or _NOTHING
        specs = None if have.rowwise else rowwise, None if have.columnwise else columnwise
        for spec in filter(None, dict.fromkeys(specs)):
            amax, guess = x.amax, None
            if spec.delay and state is not None:
                guess = guesses_from(tally.amax_history(state), spec.delay)[tensor]
            if self.lead and spec.block == PER_TENSOR:  # one scale for the whole batch
                amax = formats.amax(materialize(x.prologue, self._matrix(tensor), self.lead))
            wanted = (spec == of for of in specs)
            examples = 0 if tensor == RHS else self.examples
            cast = Cast((self._matrix(tensor),), self.request, spec, *wanted, count, examples, tensor == RHS)  # type: ignore[call-arg]
            made = as_residuals(cast(Input(x.prologue, amax, guess), self.lead), tensor)
            have = Quantized(made.rowwise or have.rowwise, made.columnwise or have.columnwise, *made[2:])
        return have

    def _matrix(self, tensor: int) -> Matrix:
        return (self.layout.x, self.layout.w, self.layout.y)[tensor]

    def _unquantized(self, tensor: int, x: Tensor) -> Array:
        return materialize(x.prologue, self._matrix(tensor), self.lead).astype(self.dtypes[LHS])

    def _gemm(self, name: str, a: Any, b: Any, *labels: str, epilogue: AmaxEpilogue | None = None) -> Any:
        _, x, w, y = self.layout
        quantized = isinstance(a, QArray)
        matrices, result = {
            "forward": ((x, w.T if quantized else w, y), GRADIENT),
            "dgrad": ((y, w, x), LHS),
            "wgrad": ((x.T, y.T, w) if quantized else (x, y, w), RHS),
        }[name]
        recipe, request = self.settings.recipe, self.request if quantized else None
        is_stacked = self.is_stacked and name == "forward"
        options = name, recipe, request, self.settings.precision, self.dtypes[result], is_stacked
        op = Gemm(matrices, (labels[0], labels[1], "mn"), *options)
        return op(a, b, self.lead) if epilogue is None else with_amax(op, a, b, epilogue)

    def _statistics(self, x: Quantized) -> Array | None:
        if x.amax is None:
            return None
        counts = jnp.zeros(3, jnp.float32) if x.counts is None else x.counts.sum(range(self.lead))
        return saved(jnp.concatenate([formats.amax(x.amax)[None] if x.amax.ndim else x.amax[None], counts]))

    def _tally(self, statistics: tuple[Array | None, ...], state: Array) -> Array:
        batch, m, k, n = self.sizes
        pairs = zip(statistics, (batch * m * k, batch * k * n, batch * m * n), strict=True)
        tensors = [None if found is None else (found[0], found[1:], elements) for found, elements in pairs]
        return varying_alike(tally.of_one_use(tensors, state.shape[-1]), state)
