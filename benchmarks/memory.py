"""Memory and traffic of the train step, read from the compiler for H100s. It needs no GPU.

    python -m benchmarks.memory [residuals] [peak] [scale] [long_context] [microbatches] [lora] [compile_time]

Use JAX 0.11.2 with cuDNN installed: later versions compile cuDNN attention only beside a GPU.
"""

import functools
import math
import re
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import fp8jax
from benchmarks.block_bytes import one_block
from benchmarks.record import record
from fp8jax._perf import hlo
from fp8jax._perf.estimate import peak_bytes
from fp8jax_train.commands.plan import compile_step
from fp8jax_train.config.load import load_config
from fp8jax_train.models.costs import weight_count
from fp8jax_train.models.layers.attention import causal_attention
from fp8jax_train.parallel.mesh import mesh_shape
from fp8jax_train.run.footprint import training_memory
from pallas_kernels import h100

LEAN = ("precision.fp8_residuals=true", "optim.moments=fp8")
LEVERS = {
    "bf16": ("precision.recipe=bf16",),
    "bf16, FP8 moments": ("precision.recipe=bf16", "optim.moments=fp8"),
    "current, FP8 moments": ("optim.moments=fp8",),
    "current, FP8 moments, FP8 residuals": LEAN,
    "block, FP8 moments, FP8 residuals": ("precision.recipe=block", *LEAN),
}


def kept_bytes(layer: nnx.Module, x: Any, *args: Any) -> int:
    """What a compiled forward pass hands to the backward pass, apart from the parameters themselves."""
    graph, weights = nnx.split(layer)

    def residuals(weights: Any, x: jax.Array) -> Any:
        given = jax.tree.leaves(weights)
        _, pull = jax.vjp(lambda weights, x: nnx.merge(graph, weights)(x, *args), weights, x)
        return [leaf for leaf in jax.tree.leaves(pull) if not any(leaf is weight for weight in given)]

    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.eval_shape(residuals, weights, x))


def residuals() -> dict[str, Any]:
    figures = {}
    for recipe, lean in (("bf16", False), ("current", False), ("current", True), ("delayed", True), ("block", True)):
        config, mesh, block, x = one_block(f"precision.recipe={recipe}", f"precision.fp8_residuals={lean}")
        attend = functools.partial(causal_attention, config=config.model)
        with jax.set_mesh(mesh):
            # The difference between two batch sizes leaves out the copies of weights.
            kept, doubled = (kept_bytes(block, x.update(shape=(n, *x.shape[1:])), attend) for n in (1, 2))
        mlp = nnx.eval_shape(
            functools.partial(
                lambda **o: fp8jax.nnx.SwiGLU(1024, 4096, dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **o),
                recipe=recipe,
                fp8_residuals=lean,
            )
        )
        figures[f"{recipe}{', FP8 residuals' * lean}"] = {
            "llama3_8b_block_kib_per_token": round((doubled - kept) / x.shape[1] / 2**10, 1),
            "mlp_8192x1024x4096_mib": round(
                kept_bytes(mlp, jax.ShapeDtypeStruct((8192, 1024), jnp.bfloat16)) / 2**20, 1
            ),
        }
    return figures


def compiled_figures(name: str, devices: int, *keys: str) -> dict[str, Any]:
    config = load_config(name, keys)
    compiled = compile_step(config, devices)
    found, formula = peak_bytes(compiled), training_memory(config, mesh_shape(config, devices)).peak
    gathers = [i for i in hlo.instructions(compiled.as_text() or "") if re.fullmatch("all-gather(-done)?", i.opcode)]
    return {
        "peak_gb": round(found / 1e9, 2),
        "formula_gb": round(formula / 1e9, 2),
        "formula_error": f"{formula / found - 1:+.1%}",
        "gathered_mib": sorted({f"{i.shape.split('{')[0]}: {i.nbytes / 2**20:g}" for i in gathers}),
    }


def peak() -> dict[str, Any]:
    figures = {name: compiled_figures("llama3-8b", 8, "model.remat=none", *keys) for name, keys in LEVERS.items()}
    return {
        name: {"over_bf16": round(row["peak_gb"] / figures["bf16"]["peak_gb"], 3), **row}
        for name, row in figures.items()
    }


def scale() -> dict[str, Any]:
    runs = (("llama3-1b", 8), ("llama3-70b", 64), ("llama3-405b", 512))
    return {f"{name} on {devices}": compiled_figures(name, devices) for name, devices in runs}


def of_8b(*keys: str) -> dict[str, Any]:
    return {"llama3-8b on 8, " + " ".join(keys): compiled_figures("llama3-8b", 8, *keys)}


def long_context() -> dict[str, Any]:
    return of_8b("data.seq_len=65536", "data.batch_size=1", "mesh.context=8")


def microbatches() -> dict[str, Any]:
    return of_8b("data.batch_size=16", "optim.microbatches=2")


def lora() -> dict[str, Any]:
    config = load_config("llama3-8b", ["lora.rank=16", "data.batch_size=1", "model.remat=full"])
    compiled = compile_step(config, 1)
    state = compiled.args_info[0][0]
    trained = jax.tree.leaves((nnx.state(state.model, (nnx.LoRAParam, fp8jax.nnx.Scales)), state.optimizer))
    inputs: Any = compiled.memory_analysis()
    base = inputs.argument_size_in_bytes - sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in trained)
    figures = {
        "base_gb": round(base / 1e9, 2),
        "base_over_bf16": round(base / (2 * weight_count(config.model)), 3),
        "peak_gb": round(peak_bytes(compiled) / 1e9, 2),
        "formula_gb": round(training_memory(config, mesh_shape(config, 1)).peak / 1e9, 2),
    }
    return {"llama3-8b on 1, rank 16, 8,192 tokens, full remat": figures}


def compile_time() -> dict[str, Any]:
    def seconds(layers: int) -> float:
        jax.clear_caches()
        start = time.process_time()
        compile_step(load_config("llama3-8b", [f"model.layers={layers}", "model.remat=full"]), 8)
        return round(time.process_time() - start, 1)

    seconds(8)  # Mosaic GPU compiles each kernel once in a process, which would favour the second timing.
    return {f"cpu_seconds_{layers}_layers": seconds(layers) for layers in (8, 80)}


_PARTS = residuals, peak, scale, long_context, microbatches, lora, compile_time
PARTS = {part.__name__: part for part in _PARTS}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        figures = PARTS[part]()
        print(*(f"{name}: {row}" for name, row in figures.items()), sep="\n", flush=True)
        method = "measured on a CPU, compiling" if part == "compile_time" else "read from the compiler,"
        record(f"memory_{part}", f"{method} for {h100.KIND}", figures)
