"""`autocast` beside `convert`, on a Llama 3 8B block: what eight H100s would run, and the time to trace.

python -m benchmarks.autocast
"""

import functools
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fp8jax
from benchmarks import einsum_llama, traffic
from benchmarks.gpu.sizes import LLAMA_8B, Llama
from benchmarks.record import record
from fp8jax._perf import hlo
from pallas_kernels import h100

Form = tuple[Callable[[Any, Array], Array], Any]  # a block as a function of its weights, and their shapes
BATCH, SEQUENCE = 256, 512  # Short sequences, so that attention's bytes do not hide the rest.


def plain(model: Llama) -> Form:
    shapes = einsum_llama.shapes(model)
    return einsum_llama.block, {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def converted(model: Llama, recipe: str) -> Form:
    block = nnx.eval_shape(lambda: einsum_llama.Block(model, nnx.Rngs(0)))
    fp8jax.nnx.convert(block, recipe)
    graph, weights = nnx.split(block)
    return lambda weights, x: nnx.merge(graph, weights)(x), weights


def compiled_with_fsdp(block: Callable[..., Array], weights: Any, shape: tuple[int, ...]) -> str:
    """Forward and backward, under Auto axes, with shardings that only `jit` is told of."""
    mesh = h100.mesh((8,), ("fsdp",), AxisType.Auto)
    of_x, x = NamedSharding(mesh, P("fsdp")), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    of_weights = jax.tree.map_with_path(lambda at, _: NamedSharding(mesh, einsum_llama.fsdp_spec(at[0].key)), weights)

    def both_passes(weights: Any, x: Array, dy: Array) -> Any:
        y, pull = jax.vjp(block, weights, x)
        return *pull(jax.lax.optimization_barrier((y, dy))[1]), y

    shardings = of_weights, of_x, of_x
    step = jax.jit(both_passes, in_shardings=shardings, out_shardings=shardings)
    return step.lower(weights, x, x).compile({"xla_gpu_enable_triton_gemm": False}).as_text() or ""


def summary(text: str) -> dict[str, Any]:
    kernels = list(traffic.kernels(text))
    gathers = [i.shape for i in hlo.instructions(text) if re.fullmatch("all-gather(-done)?", i.opcode)]
    arrays = [array for shape in gathers for array in re.findall(r"\w+\[[\d,]*\]", shape)]
    return {
        "our_gemms": sum(kernel.name.startswith("fp8_gemm") for kernel in kernels),
        "large_gathers": sorted({array.split("[")[0] for array in arrays if hlo.array_bytes(array) > 2**17}),
        "bytes_outside_gemms": sum(kernel.read + kernel.written for kernel in kernels if kernel.kind == "other"),
    }


def seconds_to_trace(form: Callable[[], Form], wrap: Callable[..., Any], layers: int, scan: bool) -> float:
    """Of the gradient, from cold caches: the least of three, in CPU time."""
    block, weights = form()
    stacked = jax.tree.map(lambda w: w.update(shape=(layers, *w.shape)), weights) if scan else [weights] * layers

    def loss(stacked: Any, x: Array) -> Array:
        if scan:
            return jax.lax.scan(lambda x, weights: (block(weights, x), None), x, stacked)[0].sum()
        return functools.reduce(lambda x, weights: block(weights, x), stacked, x).sum()

    def once() -> float:
        jax.clear_caches()
        start = time.process_time()
        jax.jit(jax.grad(wrap(loss))).trace(stacked, jax.ShapeDtypeStruct((4, 4096, LLAMA_8B.width), jnp.bfloat16))
        return time.process_time() - start

    return round(min(once() for _ in range(3)), 3)


def main() -> None:
    figures: dict[str, Any] = {}
    for recipe in ("current", "block"):
        block, weights = plain(LLAMA_8B)
        forms: dict[str, Form] = {
            "autocast": (fp8jax.autocast(block, recipe), weights),
            "convert": converted(LLAMA_8B, recipe),
        }
        shape = BATCH, SEQUENCE, LLAMA_8B.width
        figures[recipe] = {name: summary(compiled_with_fsdp(*form, shape)) for name, form in forms.items()}
    ours = functools.partial(seconds_to_trace, lambda: plain(LLAMA_8B), fp8jax.autocast)
    theirs = functools.partial(seconds_to_trace, lambda: converted(LLAMA_8B, "current"), lambda loss: loss)
    figures["seconds_to_trace_80_scanned"] = {"autocast": ours(80, True), "convert": theirs(80, True)}
    figures["seconds_to_trace_unrolled"] = {layers: ours(layers, False) for layers in (10, 20, 40, 80)}
    print(*figures.items(), sep="\n")
    record("autocast", "bytes read from the compiler, for 8 H100s; times measured on a CPU", figures)


if __name__ == "__main__":
    main()
