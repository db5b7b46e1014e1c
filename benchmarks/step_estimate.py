"""The GPU report's train step of seven 8B blocks, by `fp8jax.estimate`: `python -m benchmarks.step_estimate`.

It needs no GPU, but JAX 0.11.2 and cuDNN's wheel, without which attention does not compile to cuDNN. "Tuned" stands
for a table in which cuBLASLt won every GEMM, as it did when it was timed alone; "fused" adds the fused epilogues.
"""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.training import settings
from benchmarks.record import record
from fp8jax._gpus import tuning
from fp8jax._gpus.candidates import CUBLASLT
from fp8jax._perf.estimate import COMPILER_OPTIONS, estimate_of
from fp8jax._perf.tune import jobs_of
from pallas_kernels import h100, jax_private
from pallas_kernels.plans import Tiles
from train.config import entries
from train.run.step import abstract_step

_LEAN: dict[str, object] = {
    "precision.head": "current",
    "optim.moments": "bf16",
    "optim.master_weights": "bf16",
    "model.loss_chunk": 16384,
}
# The recipe, whether the guard is on, further keys, and the kernels that the table has.
STEPS: dict[str, tuple[str, bool, dict[str, object], tuple[str, ...]]] = {
    "bf16": ("bf16", False, {}, ()),
    "default": ("current", True, {}, ()),
    "default, tuned": ("current", True, {}, ("cublaslt",)),
    "default, tuned and fused": ("current", True, {}, ("cublaslt", "epilogues")),
    "best options, tuned": ("delayed", False, _LEAN, ("cublaslt",)),
    "best options, tuned and fused": ("delayed", False, _LEAN, ("cublaslt", "epilogues")),
}


def assumed_table(step: Any, arguments: Sequence[object], kernels: Collection[str]) -> tuning.Table:
    """The table of a GPU on which these kinds of kernel won wherever they are candidates."""
    table = tuning.Table(h100.KIND)
    with tuning.trying(tuning.Table(h100.KIND)):
        for job in jobs_of(step, *arguments) if kernels else ():
            offered = [tiles for tiles in job.candidates if isinstance(tiles, Tiles)]
            if not job.gemm.epilogue and CUBLASLT in job.backend.candidates(job.gemm):
                table.enter(job.key, CUBLASLT)
            elif job.gemm.epilogue and "epilogues" in kernels:
                table.enter(job.key, next((tiles for tiles in offered if tiles.mainloop == "split"), offered[0]))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a folder for the text of each compiled step")
    keep, rows = parser.parse_args().keep, {}
    if not jax_private.has_cudnn():
        parser.error("cuDNN's attention does not compile here. Install jax==0.11.2 and nvidia-cudnn-cu13.")
    for name, (recipe, watched, keys, kernels) in STEPS.items():
        config = settings(recipe, watched, "8B", int(80e9))
        for key, section, declared in entries(config):
            setattr(section, declared.name, keys.get(key, getattr(section, declared.name)))
        step, arguments = abstract_step(config, h100.devices(1))
        with tuning.trying(assumed_table(step, arguments, kernels)):
            compiled = step.lower(*arguments).compile(COMPILER_OPTIONS)
        print(name, estimate := estimate_of(compiled), sep="\n", flush=True)
        rows[name] = {
            "ms": round(estimate.seconds * 1e3, 1),
            "gb_outside_gemms_and_attention": round(sum(x.bytes for x in estimate.kinds.values() if not x.flops) / 1e9),
            "unmeasured_share": round(estimate.unmeasured_share, 2),
            "peak_gb": round(estimate.peak_bytes / 1e9, 1),
        }
        if keep:
            (keep / f"{name}.txt").write_text(compiled.as_text() or "")
    record("step_estimate", "Estimated by fp8jax.estimate for one H100; bytes and peaks are the compiler's.", rows)


if __name__ == "__main__":
    main()
