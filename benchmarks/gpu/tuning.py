"""The GEMM's candidates: their values are checked, and then they are timed into a tuning table."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

import fp8jax
from fp8jax._backends.cases import TUNED_KERNELS
from fp8jax._backends.check import attempt, faults_in_child_processes
from fp8jax._backends.child import ChildError
from fp8jax._gpus import tuning
from fp8jax._gpus.candidates import work_of
from fp8jax._gpus.target import sm_count
from fp8jax._perf.tune import Job, Tuner
from fp8jax._quant.descriptors import layer_gemms
from fp8jax._quant.recipes import for_layers
from pallas_kernels.plans import Tiles

from . import sizes
from .harness import Result, kernel_backend, warm
from .piece import TABLE

_LEFT_OUT = "left_out.json"


def vet(small: bool, folder: Path) -> Iterator[Result]:
    """It times nothing, so it starts at once."""
    checked = ["cublaslt"] if small else list(TUNED_KERNELS)
    faults = faults_in_child_processes(kernel_backend(), checked)
    passed = [name for name in checked if name not in faults]
    (folder / _LEFT_OUT).write_text(json.dumps([name for name in TUNED_KERNELS if name not in passed]))
    return iter([("candidates", {"seconds": {}, "passed": passed, "left_out": faults})])


# Each epilogue is timed where a train step would use it. A model that is larger than 1B needs FSDP, where gradients are
# added, and their norm is taken, after they are scattered.
_EPILOGUES = {
    ("8B", "gate_up", "forward"): ["swiglu-amax", "swiglu-cast"],
    ("8B", "down", "dgrad"): ["swiglu-grad-amax"],
    ("1B", "gate_up", "forward"): ["swiglu-amax"],
    ("1B", "down", "dgrad"): ["swiglu-grad-amax"],
    ("1B", "gate_up", "wgrad"): ["accumulate", "squared-norm"],
    ("1B", "down", "wgrad"): ["accumulate", "squared-norm"],
}


class _ThisProcess:
    """In place of the tuner's child: a piece is a guarded process already, and has compiled its kernels."""

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if isinstance(result := attempt(lambda: [function(*arguments)]), str):
            raise ChildError(result)
        return result[0]


def tune(small: bool, folder: Path, model: str, recipe: str) -> Iterator[Result]:
    backend, table, jobs = kernel_backend(), tuning.Table(jax.devices()[0].device_kind), {}
    for layer, shape in sizes.tuned_layers(small, model).items():
        for name, gemm in layer_gemms(for_layers(fp8jax.get_recipe(recipe)), *shape).items():
            if name == "forward" or not (small or model == "decoding"):
                jobs[f"tuning, {model} {layer} {name}, {recipe}"] = Job(backend, gemm)
                for epilogue in _EPILOGUES.get((model, layer, name), ()) if recipe == "current" else ():
                    fused = Job(backend, dataclasses.replace(gemm, epilogue=epilogue))
                    jobs[f"epilogue, {model} {layer} {name}, {epilogue}"] = fused
    lines: list[str] = []
    timing = {"rounds": 1, "round_seconds": 0} if small else {"round_seconds": 0.02}
    tuner = Tuner(table, _ThisProcess(), lines.append, **timing)  # type: ignore[arg-type]
    if not small:
        warm([attempt(tuner.trial(job).lowered, candidate) for job in jobs.values() for candidate in job.candidates])

    def results() -> Iterator[Result]:
        path, verdicts = folder / TABLE, folder / _LEFT_OUT
        if path.exists() and (earlier := tuning.read(path)):  # from the pieces before this one
            table.tiles.update(earlier.tiles)
        left_out = json.loads(verdicts.read_text()) if verdicts.exists() else TUNED_KERNELS
        tuner.faults |= {name: "failed its check" if name in left_out else None for name in TUNED_KERNELS}
        for name, job in jobs.items():
            lines.clear()
            seconds, gemm = tuner.solve(job), tuner.trial(job).gemm
            table.write(path)
            plain = [] if gemm.epilogue else [tiles for tiles in seconds if isinstance(tiles, Tiles)]
            programs = {str(tiles): {str(work_of(gemm, tiles, sm_count(backend.device_kind))): 1} for tiles in plain}
            times = {"seconds": {str(tiles): time for tiles, time in seconds.items()}, "programs": programs}
            shape = gemm.m, gemm.k, gemm.n
            yield name, times | {"log": list(lines), "shape": shape, "flops": sizes.flops(shape)}

    return results()
