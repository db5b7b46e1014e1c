"""Whole runs on many H100s, by estimate: `plan`'s formula beside the compiled step. Nothing here is measured.

    python -m benchmarks.scale

It needs no GPU, and takes a minute or two for each run. Use JAX 0.11.2 with cuDNN installed. A "tuned" run has
the table of a GPU on which cuBLASLt and the fused epilogues won, as `benchmarks.step_estimate` does.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.record import record
from benchmarks.step_estimate import assumed_table
from fp8jax._gpus import tuning
from fp8jax._perf.estimate import BETWEEN_NODES, IN_A_NODE, estimate_of
from fp8jax_train.commands.plan import compile_step
from fp8jax_train.config.load import load_config
from fp8jax_train.models.costs import flops_per_token
from fp8jax_train.parallel.mesh import mesh_shape
from fp8jax_train.pipeline.schedule import Schedule
from fp8jax_train.run.duration import step_time
from fp8jax_train.run.footprint import training_memory
from fp8jax_train.run.step import abstract_step
from pallas_kernels import h100

FAST = "precision.recipe=delayed precision.head=current precision.reduction_dtype=bf16 precision.fp8_residuals=true"
NO_PIPELINE = "mesh.data=1 mesh.fsdp=-1 mesh.tensor=1 mesh.pipeline=1 mesh.interleave=1"
_FASTEST = [
    ("llama3-8b", 8, f"{FAST} data.batch_size=16 optim.moments=bf16 model.loss_chunk=8192"),
    ("llama3-70b", 128, f"{FAST} data.batch_size=256 model.remat_share=0.875"),
    ("llama3-405b", 1024, f"{FAST} data.batch_size=2048 optim.microbatches=2 {NO_PIPELINE}"),
    ("llama3-405b", 1024, f"{FAST} data.batch_size=2048 optim.microbatches=256 model.remat=none"),
]
_AS_SHIPPED = [
    ("deepseek-v3", 1024, ""),
    ("deepseek-v3", 1024, "precision.recipe=current"),
    ("qwen3-30b-a3b", 16, ""),
    ("qwen3-30b-a3b", 16, "precision.recipe=bf16 precision.head=bf16"),
    ("qwen3-30b-a3b", 16, "mesh.expert=8"),
    ("llama3-1b", 8, ""),
    ("llama3-8b", 8, ""),
    ("llama3-70b", 64, ""),
    ("llama3-405b", 512, ""),
]
RUNS = [*((*run, False) for run in _AS_SHIPPED), *((*run, tuned) for run in _FASTEST for tuned in (False, True))]


def figures(run: tuple[str, int, str, bool]) -> dict[str, Any]:
    name, devices, keys, tuned = run
    config = load_config(name, keys.split())
    kernels = ("cublaslt", "epilogues") if tuned else ()
    step, arguments = abstract_step(config, h100.devices(devices))
    with tuning.trying(assumed_table(step, arguments, kernels)):
        found, shape = estimate_of(compile_step(config, devices)), mesh_shape(config, devices)
    flops = flops_per_token(config.model, config.data.seq_len) * config.data.batch_size * config.data.seq_len
    waiting = sum(kind.seconds for name, kind in found.kinds.items() if name in (IN_A_NODE, BETWEEN_NODES))
    row = {
        "seconds": found.seconds,
        "tflops_per_device": flops / devices / found.seconds / 1e12,
        "waiting_share": waiting / found.seconds,
        "bubble": Schedule.of(config).bubble if shape.pipeline > 1 else 0,
        "peak_gb": found.peak_bytes / 1e9,
        "formula_seconds_error": sum(step_time(config, shape)) / found.seconds - 1,
        "formula_peak_error": training_memory(config, shape).peak / found.peak_bytes - 1,
    }
    result = {"config": name, "devices": devices, "keys": keys, "tuned": tuned}
    result |= {key: float(f"{x:.4g}") for key, x in row.items()}
    print(result, flush=True)
    return result


if __name__ == "__main__":
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        runs = list(processes.map(figures, RUNS))
    record("scale", "times estimated at 400 Gb/s for each H100, and peaks read from the compiler", {"runs": runs})
