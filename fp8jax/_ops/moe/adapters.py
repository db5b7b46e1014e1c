"""The experts' MLP with a low-rank adapter beside each weight."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array

from ..._core.linear import LinearPlan, Residuals
from ..._core.weight_op import Arguments
from ..._quant.operand import Operand
from ..._quant.recipes import LHS
from ..fused import Rows, gated


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptedMlp:
    """As `GatedMlp`, for `x @ w + x @ a @ b`. Its weights are both `w`, then both `a`, then both `b`."""

    gelu: bool = False
    fp8_residuals = False

    def forward(
        self, linears: Sequence[LinearPlan], args: Arguments, keep: bool, keep_x: bool, rows: Rows
    ) -> tuple[Array, Any]:
        def projected(x: Operand, index: int) -> tuple[Array, list[Residuals]]:
            def run(at: int, x: Operand) -> Any:
                w, state = args.weights[at], args.states[at]
                return linears[at].forward(x, w, state, dx=keep, dw=keep, offsets=rows.offsets)

            base, narrow = run(index, x), run(index + 2, Operand(source=x.source))
            update = run(index + 4, Operand.of(narrow.y))
            return base.y + update.y, [result.residuals for result in (base, narrow, update)]

        gate_up, first = projected(args.x, 0)
        y, second = projected(Operand(source=gated(gate_up, None, rows).chain(gate_up.dtype, self.gelu)), 1)
        return y, (first, gate_up, second, rows)

    def backward(self, linears: Sequence[LinearPlan], residuals: Any, dy: Operand) -> Arguments:
        def pulled(kept: list[Residuals], dy: Operand, index: int) -> list:
            base = linears[index].backward(kept[0], dy)
            update = linears[index + 4].backward(kept[2], Operand(source=dy.source))
            return [base, linears[index + 2].backward(kept[1], Operand.of(update.dx)), update]

        first, gate_up, second, rows = residuals
        down = pulled(second, dy, 1)
        d_gate_up = gated(gate_up, None, rows).chain(linears[1].dtypes[LHS], self.gelu, down[0].dx + down[1].dx)
        up = pulled(first, Operand(source=d_gate_up), 0)
        results = [result for pair in zip(up, down, strict=True) for result in pair]
        dws, tallies = [result.dw for result in results], [result.tally for result in results]
        return Arguments.gradients(up[0].dx + up[1].dx, dws, tallies, routing=(up[0].row_sums,))
