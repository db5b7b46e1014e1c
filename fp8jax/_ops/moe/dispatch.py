"""Moving tokens to the rows of their experts, and the rows back. All that devices exchange of tokens is here."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.blocks import PER_ROW, PER_TENSOR

from ..._core.cast import CastEquation, materialize
from ..._core.linear import LinearPlan, saved
from ..._quant import tally
from ..._quant.descriptors import Cast
from ..._quant.operand import Operand
from ..._quant.qarray import QArray, from_bytes
from ..._quant.recipes import LHS
from ..._sharding.layout import Axes, unsharded
from ..groups import first_index, rows_at
from .route import Routes, routes_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatcher:
    """Each device gathers its neighbours' tokens, in FP8, and takes those that chose its own experts."""

    experts: int  # on one device
    expert_axes: Axes  # the axes that shard the experts
    gathered_axes: Axes  # the axes that shard both the tokens and the experts' weights

    def route(self, chosen: Array) -> Routes:
        return routes_of(self._of_neighbours(chosen), first_index(self.expert_axes, self.experts), self.experts)

    def dispatch(
        self, x: Operand, routes: Routes, up: LinearPlan, state: Array | None
    ) -> tuple[Operand, QArray | None]:
        """The experts' rows, and the FP8 tokens that they were copied from, or None if a GEMM needs high precision."""
        assert x.source is not None
        tokens, width = x.source.shape
        matrix, spec = unsharded((tokens,), (width,)), up.specs[LHS]
        if {"forward", "wgrad"} & set(up.settings.recipe.high_precision):
            values = materialize(x.source, matrix, is_whole=True)
            return Operand.of(rows_at(self._of_neighbours(values), routes.tokens)), None
        if spec.block == PER_TENSOR and not spec.delay:
            # Tokens are quantized before they are in groups, so a scale for each group becomes one for each token.
            spec = spec._replace(block=PER_ROW, pow2=True)
        cast = Cast(spec=spec, columnwise=False, count=state is not None)
        equation = CastEquation(matrices=(matrix,), request=up.request, cast=cast, is_whole=True)
        x = equation(x, guess=tally.guess(state, spec.delay, LHS))
        # Each token takes its scales along, since its neighbours' may differ.
        copy = jax.tree.map(
            lambda leaf: self._of_neighbours(jnp.broadcast_to(leaf, (tokens, leaf.shape[1]))), x.rowwise
        )
        copy = dataclasses.replace(copy, block=(1, copy.block[1]))
        counts = None if x.counts is None else x.counts * (up.sizes[1] / tokens)  # The tally counts rows, not tokens.
        return Operand(rowwise=_rows_of(copy, routes), amax=x.amax, counts=counts), saved(copy)

    def dispatch_again(self, tokens: QArray, routes: Routes, dtype: jnp.dtype) -> Operand:
        """The rows in high precision, from the FP8 tokens that `dispatch` gave. Those are `top_k` times smaller."""
        return Operand.of(from_bytes(_rows_of(tokens, routes)).dequantize(dtype))

    def dispatch_gradient(self, d_rows: Array, routes: Routes) -> Array:
        return self._own_sum(rows_at(d_rows, routes.slots).sum(1, jnp.float32).astype(d_rows.dtype))

    def combine(self, rows: Array, gates: Array, routes: Routes) -> Array:
        """For each token, the sum of its experts' rows times their gates."""
        weighted = rows_at(rows, routes.slots).astype(jnp.float32) * self._of_neighbours(gates)[..., None]
        return self._own_sum(weighted.sum(1).astype(rows.dtype))

    def combine_gradients(self, rows: Array, gates: Array, routes: Routes, dy: Array) -> tuple[Array, Array]:
        """The gradients of the rows and of the gates."""
        dy, gates = self._of_neighbours(dy), self._of_neighbours(gates)
        d_gates = (rows_at(rows, routes.slots).astype(jnp.float32) * dy.astype(jnp.float32)[:, None]).sum(-1)
        d_rows = rows_at(dy, routes.tokens).astype(jnp.float32) * rows_at(gates.reshape(-1, 1), routes.choices)
        return d_rows.astype(dy.dtype), self._own_sum(d_gates)

    def _of_neighbours(self, x: Array) -> Array:
        return lax.all_gather(x, self.gathered_axes, tiled=True) if self.gathered_axes else x

    def _own_sum(self, x: Array) -> Array:
        """The sum over the neighbours, for this device's own tokens."""
        return lax.psum_scatter(x, self.gathered_axes, tiled=True) if self.gathered_axes else x


def _rows_of(tokens: QArray, routes: Routes) -> QArray:
    """Padding gets zeros for its data and ones for its scales."""
    return jax.tree.map(lambda leaf: rows_at(leaf, routes.tokens, fill=int(leaf is not tokens.data)), tokens)
