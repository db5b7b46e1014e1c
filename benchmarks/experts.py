"""A Qwen3-30B expert layer on an absent H100: its bytes outside the GEMMs, and what a device receives of tokens.

    python -m benchmarks.experts [RECIPE ...]

Bytes are read from the compiler, with each operand of a kernel counted once. Times are estimates.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fp8jax
from benchmarks import traffic
from benchmarks.record import record
from fp8jax._perf.estimate import COMPILER_OPTIONS, estimate_of
from fp8jax._perf.program import program_of
from pallas_kernels import h100

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP_K = 32768, 2048, 768, 128, 8


def compiled(recipe: str, ways: int, tokens: int) -> jax.stages.Compiled:
    """Both passes, with `tokens` on each of `ways` devices that share the experts."""
    mesh = Mesh(np.array(h100.devices(ways)), ("expert",), axis_types=(AxisType.Explicit,))
    sizes = WIDTH, HIDDEN, EXPERTS, TOP_K
    layer = nnx.eval_shape(lambda: fp8jax.nnx.MoE(*sizes, dtype=jnp.bfloat16, recipe=recipe, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(layer)

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P("expert") if x.ndim > 2 else P()))

    def both_passes(state: Any, x: jax.Array, dy: jax.Array) -> Any:
        y, pull = jax.vjp(lambda state, x: nnx.merge(graph, state)(x), state, x)
        return y, pull(jax.lax.optimization_barrier((y, dy))[1])

    state, x = jax.tree.map(placed, (state, jax.ShapeDtypeStruct((ways, tokens, WIDTH), jnp.bfloat16)))
    with jax.set_mesh(mesh):
        return jax.jit(both_passes).lower(state, x, x).compile(COMPILER_OPTIONS | fp8jax.compiler_options(mesh))


def main(recipes: list[str]) -> None:
    results: dict[str, Any] = {}
    for recipe in recipes:
        program = compiled(recipe, 1, TOKENS)
        kernels, seconds = list(traffic.kernels(program.as_text() or "")), estimate_of(program).seconds
        results[recipe] = {
            "gb_outside_gemms": round(sum(x.read + x.written for x in kernels if x.kind == "other") / 1e9, 2),
            "estimated_ms": round(seconds * 1e3, 2),
            "estimated_tflops": round(18 * TOKENS * TOP_K * WIDTH * HIDDEN / seconds / 1e12),
        }
        print(recipe, results[recipe], flush=True)
    collectives = program_of(compiled("block", 64, 4096).as_text() or "").collectives
    received = sum(count * each.received for each, count in collectives.items() if each.kind != "all-reduce")
    # Each choice needs its token and the result's gradient in FP8, and the result and the token's gradient in BF16.
    results["received_over_needed_at_64_ways"] = round(received / (4096 * TOP_K * WIDTH * 6), 3)
    print(results["received_over_needed_at_64_ways"])
    record("experts", "bytes read from the compiler, and times estimated, for H100s", results)


if __name__ == "__main__":
    main(sys.argv[1:] or ["current", "block", "delayed", "bf16"])
