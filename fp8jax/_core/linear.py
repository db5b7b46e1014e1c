"""The three GEMMs of `y = x @ w`. Every op with a weight, dense or grouped, comes through here.

FP8 tensor cores want both operands contiguous along the contraction, so each GEMM is `a @ b.T`:

    forward   y  = x  @ (wᵀ).T
    dgrad     dx = dy @ w.T
    wgrad     dw = xᵀ @ (dyᵀ).T

Each tensor is read once to make both of its orientations, and only `xᵀ` and `w` are kept for the backward pass.
"""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from pallas_kernels.blocks import PER_TENSOR, SCALE_BLOCK
from pallas_kernels.epilogues import SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from pallas_kernels.prologues import Chain

from .._backends.base import Request
from .._quant import formats, tally
from .._quant.descriptors import Cast
from .._quant.operand import Operand
from .._quant.qarray import QArray
from .._quant.recipes import GRADIENT, LHS, RHS, QuantSpec, gemm_spec, quant_spec
from .._sharding.layout import Layout, Matrix
from .._sharding.meshes import varying_alike
from .cast import CastEquation, materialize
from .gemm import GemmEquation, GemmOperand
from .settings import Settings

FP8_RESIDUAL = "fp8_residual"
Tree = TypeVar("Tree")
Epilogue = SwiGLUAmax | SwiGLUGradAmax | tuple[SwiGLUCast, CastEquation]


class Residuals(NamedTuple):
    """What the backward pass needs. An operand is None if the gradient that it serves is not wanted."""

    x: GemmOperand | None
    w: GemmOperand | None
    state: Array | None
    statistics: tuple[Array | None, ...]  # the amax and the counts of x, and of w
    offsets: Array | None
    layer: Array | None  # which layer to read, if `w` is a stack of layers


class Forward(NamedTuple):
    y: Array
    known: Operand  # what the GEMM's kernel found out about the next operand, if it ran the epilogue
    residuals: Residuals


class Backward(NamedTuple):
    dx: Array | None
    known: Operand
    dw: Array | None
    tally: Array | None
    row_sums: Array | None = None  # those of the gradient's chain, if it has any


def saved(x: Tree) -> Tree:
    """Names the arrays of `x` for the remat policies that keep FP8 copies."""
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, FP8_RESIDUAL), x)


def with_residual_named(x: Operand, tensor: int) -> Operand:
    """Names the copy that the backward pass reads."""
    if tensor == LHS:
        return dataclasses.replace(x, columnwise=saved(x.columnwise))
    return dataclasses.replace(x, rowwise=saved(x.rowwise)) if tensor == RHS else x


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearPlan:
    """One matmul, with all that is decided about it while it is traced.

    With groups, `x` and `y` are one device's rows, aligned so that each group starts a tile. `w` is [groups, k, *n],
    and its first dimension is the layout's batch.
    """

    settings: Settings
    request: Request
    layout: Layout
    dtypes: tuple[jnp.dtype, ...]  # of x, w and y
    sizes: tuple[int, ...]  # batch, m, k and n over all devices; with groups, as expected on one device
    specs: tuple[QuantSpec, ...]  # of x and w in the forward GEMM
    constant: tuple[bool, bool]  # whether x, and w, get no gradient
    examples: int = 0  # how many of x's row dimensions come from `vmap`
    groups: int = 0  # on one device
    is_residual: bool = False  # The backward pass keeps y too.
    has_gathered_weight: bool = False  # The FP8 copies of w come gathered. Its gradient is still scattered.

    @property
    def weight_copies(self) -> Matrix:
        """How the FP8 copies of `w` are stored."""
        return self.layout.w.gathered() if self.has_gathered_weight else self.layout.w

    @property
    def split_side(self) -> int | None:
        """The side of `w` whose shards cut its scale blocks, and are gathered."""
        sides = enumerate(self.weight_copies if self.settings.has_square_blocks else ())
        return next((index for index, side in sides if any(side.extra) and side.size % SCALE_BLOCK), None)

    def forward(
        self,
        x: Operand,
        w: Operand,
        state: Array | None,
        *,
        dx: bool,
        dw: bool,
        offsets: Array | None = None,
        epilogue: Epilogue | None = None,
    ) -> Forward:
        """`x @ w`, and what `backward` needs for the gradients that `dx` and `dw` ask for."""
        dx, dw = dx and not self.constant[0], dw and not self.constant[1]
        forward, wgrad = self._spec("forward", LHS), self._spec("wgrad", LHS) if dw else None
        x, w = self.cast(LHS, x, state, forward, wgrad, offsets), self.cast_weight(w, state, dx)
        a, b = self._for("forward", LHS, x, x.rowwise), self._for("forward", RHS, w, w.columnwise)
        y, known = self._gemm("forward", a, b, offsets, epilogue, w.layer)
        residuals = Residuals(
            x=self._for("wgrad", LHS, x, x.columnwise) if dw else None,
            w=self._for("dgrad", RHS, w, w.rowwise) if dx else None,
            state=state,
            statistics=() if state is None else (_statistics(x), _statistics(w)),
            offsets=offsets,
            layer=w.layer,
        )
        return Forward(y, known, residuals)

    def backward(self, residuals: Residuals, dy: Operand, epilogue: Epilogue | None = None) -> Backward:
        x, w, state, statistics, offsets, layer = residuals
        rowwise = None if w is None else self._spec("dgrad", GRADIENT)
        columnwise = None if x is None else self._spec("wgrad", GRADIENT)
        if state is not None and self.settings.recipe.uses_fp8 and not (rowwise or columnwise):
            rowwise = quant_spec(self.settings.recipe, GRADIENT)  # No GEMM reads this cast, but the tally does.
        dy = self.cast(GRADIENT, dy, state, rowwise, columnwise, offsets)
        dx, known, dw = None, Operand(), None
        if w is not None:
            dx, known = self._gemm("dgrad", self._for("dgrad", GRADIENT, dy, dy.rowwise), w, offsets, epilogue, layer)
        if x is not None:
            dw, _ = self._gemm("wgrad", x, self._for("wgrad", GRADIENT, dy, dy.columnwise), offsets)
        counted = None if state is None else self._tally((*statistics, _statistics(dy)), state)
        if any(matrix.gathered_axes for matrix in self.layout[1:]):
            # With this tie, each GEMM hides the other's collectives. Without it, all wgrads come last.
            dx, known, dw = jax.lax.optimization_barrier((dx, known, dw))
            if self.groups:  # Otherwise dgrad may overlap the tallies' small all-reduce, and leave the scatter exposed.
                dx, counted = jax.lax.optimization_barrier((dx, counted))
        if dy.row_sums is None and _has_row_sums(dy):  # No cast has read the gradient.
            dy = Operand(row_sums=jax.tree.map(lambda x: x.reshape(len(x), -1), dy.source).row_sums())
        return Backward(dx, known, dw, counted, dy.row_sums)

    def with_x(self, residuals: Residuals, x: Operand) -> Residuals:
        """Adds `x` to residuals that were saved without it."""
        x = self.cast(LHS, x, residuals.state, None, self._spec("wgrad", LHS), residuals.offsets, count=False)
        return residuals._replace(x=self._for("wgrad", LHS, x, x.columnwise))

    def cast_weight(self, w: Operand, state: Array | None, dx: bool) -> Operand:
        return self.cast(RHS, w, state, self._spec("dgrad", RHS) if dx else None, self._spec("forward", RHS))

    def cast(
        self,
        tensor: int,
        x: Operand,
        state: Array | None,
        rowwise: QuantSpec | None,
        columnwise: QuantSpec | None,
        offsets: Array | None = None,
        count: bool = True,
    ) -> Operand:
        """`x` with the copies that it lacks. If there is state, the cast also counts."""
        rowwise, columnwise = None if x.rowwise else rowwise, None if x.columnwise else columnwise
        if not (spec := rowwise or columnwise):
            return x
        matrix, batch_rank = self._matrix(tensor), self._batch_rank(tensor)
        if batch_rank and spec.block == PER_TENSOR:  # Each member of a batch, and each group's weight, has its own.
            x = dataclasses.replace(x, amax=None)
        if x.row_amax is not None:  # With a power of two, values that were in FP8 already are not rounded again.
            spec = spec._replace(pow2=True, delay=None)
        cast = Cast(
            spec=spec,
            rowwise=bool(rowwise),
            columnwise=bool(columnwise),
            count=count and state is not None and x.counts is None,
            row_sums=_has_row_sums(x),
            examples=0 if tensor == RHS else self.examples,
            grouped=offsets is not None and not spec.delay,  # One history serves all groups, so they share its scale.
            is_gradient=tensor == GRADIENT,
            split_side=self.split_side if tensor == RHS else None,
        )
        equation = CastEquation(
            matrices=(matrix,), request=self.request, cast=cast, is_weight=tensor == RHS, is_whole=offsets is not None
        )
        made = with_residual_named(equation(x, batch_rank, tally.guess(state, spec.delay, tensor), offsets), tensor)
        if x.counts is not None:
            made = dataclasses.replace(made, amax=x.amax, counts=x.counts)
        return dataclasses.replace(
            made, source=x.source, rowwise=made.rowwise or x.rowwise, columnwise=made.columnwise or x.columnwise
        )

    def swiglu_epilogue(self, gelu: bool, state: Array | None) -> Epilogue | None:
        """What the GEMM that makes gate and up can do toward the cast of this matmul's `x`, their SwiGLU."""
        if self.waits_for_amax(LHS):
            return SwiGLUAmax(gelu)
        spec = self._spec("forward", LHS)
        if spec is None or self.examples or self.groups or (guess := tally.guess(state, spec.delay, LHS)) is None:
            return None
        cast = Cast(spec=spec, count=True)
        equation = CastEquation(matrices=(self.layout.x,), request=self.request, cast=cast)
        return SwiGLUCast(guess=guess, scaling=cast.scaling, gelu=gelu), equation

    def waits_for_amax(self, tensor: int) -> bool:
        """Whether that tensor's cast needs a pass for its amax first, unless an epilogue provides it."""
        spec = quant_spec(self.settings.recipe, tensor)
        return self.settings.recipe.uses_fp8 and spec.block == PER_TENSOR and not (spec.delay or self.examples)

    def _spec(self, gemm: str, tensor: int) -> QuantSpec | None:
        return gemm_spec(self.settings.recipe, gemm, tensor)

    def _matrix(self, tensor: int) -> Matrix:
        return (self.layout.x, self.layout.w, self.layout.y)[tensor]

    def _batch_rank(self, tensor: int) -> int:
        return 0 if self.groups and tensor != RHS else len(self.layout.batch)

    def _high_precision(self, tensor: int, x: Operand) -> Array:
        assert x.source is not None
        return materialize(x.source, self._matrix(tensor), self._batch_rank(tensor), is_whole=bool(self.groups))

    def _for(self, gemm: str, tensor: int, x: Operand, copy: QArray | None) -> GemmOperand:
        """What that GEMM reads of `x`: the FP8 copy, or the values in the activation's dtype."""
        if copy is not None and self._spec(gemm, tensor):
            return copy
        return self._high_precision(tensor, x).astype(self.dtypes[LHS])

    def _gemm(
        self,
        name: str,
        a: GemmOperand,
        b: GemmOperand,
        offsets: Array | None,
        epilogue: Epilogue | None = None,
        layer: Array | None = None,
    ) -> tuple[Array, Operand]:
        (_, x, w, y), (_, m, k, n), is_fp8 = self.layout, self.sizes, isinstance(a, QArray)
        if is_fp8 and layer is not None and offsets is not None:
            # The GEMM sees the groups of all layers, and the other layers' groups are empty.
            b = jax.tree.map(lambda stack: jax.lax.collapse(stack, 0, 2), b)
            offsets = offsets[jnp.clip(jnp.arange(b.shape[0] + 1) - layer * self.groups, 0, self.groups)]

        def weight(matrix: Matrix) -> Matrix:
            return matrix if offsets is None else matrix.inside_shard_map().stacked(len(offsets) - 1)

        read = self.weight_copies if is_fp8 else w
        matrices, labels, shape, result = {
            "forward": (
                (x, weight(read.T if is_fp8 else read), y),
                ("mk", "nj" if is_fp8 else "jn"),
                (m, k, n),
                GRADIENT,
            ),
            "dgrad": ((y, weight(read), x), ("mk", "nj"), (m, n, k), LHS),
            "wgrad": ((x.T, y.T, weight(w)), ("mk", "nj"), (k, m, n), RHS),
        }[name]
        if name == "wgrad" and not is_fp8:
            matrices, labels = (x, y, weight(w)), ("km", "jn")
        equation = GemmEquation(
            matrices=matrices,
            labels=(*labels, "mn"),
            request=self.request if is_fp8 else self._unquantized_request,
            is_whole=bool(self.groups),
            name=name,
            shape=shape,
            recipe=self.settings.recipe,
            precision=self.settings.precision,
            dtype=self.dtypes[result],
            groups=self.groups,
            has_split_blocks=is_fp8 and name != "wgrad" and self.split_side is not None,
            is_crowded=self.has_gathered_weight,
            is_residual=self.is_residual and name == "forward",
        )
        if epilogue and isinstance(a, QArray) and isinstance(b, QArray):
            if isinstance(epilogue, tuple) and equation.fuses(a, b, SwiGLUCast.name):
                product, copies = equation.with_cast(a, b, *epilogue)
                return product, with_residual_named(copies, LHS)
            if not isinstance(epilogue, tuple) and self.groups:
                product, amaxes = equation.with_epilogue(a, b, epilogue, offsets)
                return product, Operand(row_amax=amaxes.reshape(-1, 1))
            if not isinstance(epilogue, tuple) and equation.fuses(a, b, epilogue.name):
                product, amax = equation.with_epilogue(a, b, epilogue)
                return product, Operand(amax=amax)
        return equation(a, b, self._batch_rank(LHS), offsets), Operand()

    @property
    def _unquantized_request(self) -> Request | None:
        """XLA has dense GEMMs in high precision, but no grouped one."""
        if not self.groups or self.dtypes[LHS].itemsize != 2:
            return None
        backend = "auto" if self.request.backend == "triton" else self.request.backend  # Triton has none either.
        return dataclasses.replace(self.request, specs=(), obstacle=None, backend=backend)

    def _tally(self, statistics: tuple[Array | None, ...], state: Array) -> Array:
        batch, m, k, n = self.sizes
        pairs = zip(statistics, (batch * m * k, (self.groups or batch) * k * n, batch * m * n), strict=True)
        tensors = [None if row is None else (row[0], row[1:], elements) for row, elements in pairs]
        return varying_alike(tally.of_one_use(tensors, state.shape[-1]), state)


def _has_row_sums(x: Operand) -> bool:
    return isinstance(x.source, Chain) and x.source.formula.summed is not None


def _statistics(x: Operand) -> Array | None:
    """[4]: the amax and the three counts of a tensor that was quantized."""
    if x.amax is None or not (x.rowwise or x.columnwise):
        return None
    counts = jnp.zeros(3, jnp.float32) if x.counts is None else x.counts.sum(range(x.counts.ndim - 1))
    return saved(jnp.concatenate([formats.amax(x.amax)[None] if x.amax.ndim else x.amax[None], counts]))
