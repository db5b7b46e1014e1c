"""The bytes that each kernel of one Llama 3 8B block moves, forward and backward, read from the compiler.

    python -m benchmarks.block_bytes [RECIPE ...]

It needs no GPU. Use JAX 0.11.2 with cuDNN installed: later versions compile cuDNN attention only beside a GPU.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import fp8jax
from benchmarks import traffic
from benchmarks.record import record
from fp8jax._gpus import tuning
from fp8jax_train.config import Config
from fp8jax_train.config.load import load_config
from fp8jax_train.models.layers.attention import causal_attention
from fp8jax_train.parallel.mesh import RESIDUAL, make_mesh
from fp8jax_train.run.step import abstract_state
from pallas_kernels import h100
from pallas_kernels.plans import Tiles

BATCH, SEQUENCE = 4, 4096
FUSED = "current+epilogues"
# What a measured table would hold if both fused kernels won.
_EPILOGUES = (
    "mosaic tensor fast 16384x4096x28672 bfloat16 swiglu-amax",
    "mosaic tensor fast 16384x4096x14336 bfloat16 swiglu-grad-amax",
)


def one_block(*keys: str) -> tuple[Config, Any, Any, Any]:
    """The config, its mesh of one H100, and a block and its input as shapes."""
    keys = ("model.layers=1", "model.scan=false", "guard.health=false", f"data.seq_len={SEQUENCE}", *keys)
    config = load_config("llama3-8b", keys)
    mesh = make_mesh(config, h100.devices(1))
    x = jax.ShapeDtypeStruct(
        (BATCH, SEQUENCE, config.model.width), jnp.bfloat16, sharding=jax.NamedSharding(mesh, RESIDUAL)
    )
    return config, mesh, abstract_state(config, mesh).model.blocks[0], x


def compiled_block(recipe: str) -> str:
    config, mesh, block, x = one_block(f"precision.recipe={recipe}")
    graph, weights = nnx.split(block, fp8jax.nnx.trainable)

    def both_passes(weights: Any, x: jax.Array, dy: jax.Array) -> Any:
        attend = functools.partial(causal_attention, config=config.model)
        y, pull = jax.vjp(lambda weights, x: nnx.merge(graph, weights)(x, attend), weights, x)
        # In a model the cotangent comes long after the result, so no kernel can serve both passes.
        return y, pull(jax.lax.optimization_barrier((y, dy))[1])

    with jax.set_mesh(mesh):
        return jax.jit(both_passes).lower(weights, x, x).compile({"xla_gpu_enable_triton_gemm": False}).as_text() or ""


def main(recipes: list[str]) -> None:
    results: dict[str, Any] = {}
    for recipe in ("bf16", *recipes):
        with tuning.trying(tuning.Table(h100.KIND, {}, dict.fromkeys(_EPILOGUES if recipe == FUSED else (), Tiles()))):
            kernels = list(traffic.kernels(compiled_block(recipe.partition("+")[0])))
        moved = sum(kernel.read + kernel.written for kernel in kernels if kernel.kind == "other")
        print(f"\n{recipe}: kernel, kind, MiB read, MiB written (those under 1 MiB are counted, not listed)")
        listed = [k for k in kernels if k.read + k.written >= 2**20]
        rows = [f"{k.name:44}{k.kind:10}{k.read / 2**20:7.0f}{k.written / 2**20:7.0f}" for k in listed]
        ratio = moved / results["bf16"]["bytes"] if results else 1
        results[recipe] = {"bytes": moved, "over_bf16": round(ratio, 3), "launches": len(kernels), "kernels": rows}
        print(*rows, f"Outside attention and the GEMMs: {moved / 2**20:,.0f} MiB, {ratio:.2f}× BF16", sep="\n")
    record("block_bytes", "read from the compiler, for an H100", {"tokens": BATCH * SEQUENCE, **results})


if __name__ == "__main__":
    main(sys.argv[1:] or ["delayed", "block", "current", FUSED, "rowwise"])
