"""The GEMM's candidates: their values are checked, and then they are timed into a tuning table."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import jax

import fp8jax
from fp8jax._backends.cases import TUNED_KERNELS
from fp8jax._backends.check import faults_in_child_processes
from fp8jax._gpus import tuning
from fp8jax._gpus.candidates import variant_of
from fp8jax._perf.tune import EPILOGUE_OF, GemmTuner, layer_gemms
from pallas_kernels.plans import Tiles

from . import sizes
from .harness import Result, kernel_backend
from .piece import TABLE

_LEFT_OUT = "left_out.json"


def vet(small: bool, folder: Path) -> Iterator[Result]:
    """It times nothing, so it starts at once."""
    kernel_backend()
    checked = ["cublaslt"] if small else list(TUNED_KERNELS)
    faults = faults_in_child_processes(checked)
    passed = [name for name in checked if name not in faults]
    (folder / _LEFT_OUT).write_text(json.dumps([name for name in TUNED_KERNELS if name not in passed]))
    return iter([("candidates", {"seconds": {}, "passed": passed, "left_out": faults})])


def _has_epilogue(model: str, layer: str, gemm: str) -> bool:
    """A model that is larger than 1B needs FSDP, where gradients are added after they are scattered."""
    if gemm == "wgrad":
        return model == "1B"
    return model != "decoding" and (layer, gemm) in (("gate_up", "forward"), ("down", "dgrad"))


def tune(small: bool, folder: Path, model: str, recipe: str) -> Iterator[Result]:
    backend, table, tuners = kernel_backend(), tuning.Table(jax.devices()[0].device_kind), {}

    def offered(candidates: list[Tiles]) -> list[Tiles]:
        """There is no time for every plain tile. Other orders are tried where there is no other mainloop to try."""
        variants = [tiles for tiles in candidates if variant_of(tiles) != "plain"]
        if small:
            return [candidates[0], *(tiles for tiles in variants if variant_of(tiles) == "cublaslt")]
        return candidates[: 1 if len(variants) > 1 else 3] + variants

    for layer, shape in sizes.tuned_layers(small, model).items():
        for name, gemm in layer_gemms(fp8jax.get_recipe(recipe), *shape).items():
            if name == "forward" or not (small or model == "decoding"):
                tuners[f"tuning, {model} {layer} {name}, {recipe}"] = GemmTuner(backend, gemm, table, offered)
                fused = dataclasses.replace(gemm, epilogue=EPILOGUE_OF[name])
                if recipe == "current" and _has_epilogue(model, layer, name) and backend.candidates(fused):
                    tuners[f"epilogue, {model} {layer} {name}, {fused.epilogue}"] = GemmTuner(
                        backend, fused, table, offered
                    )

    def results() -> Iterator[Result]:
        path, verdicts = folder / TABLE, folder / _LEFT_OUT
        if path.exists() and (earlier := tuning.read(path)):  # from the pieces before this one
            table.tiles.update(earlier.tiles)
        left_out = json.loads(verdicts.read_text()) if verdicts.exists() else TUNED_KERNELS
        for name, tuner in tuners.items():
            lines: list[str] = []
            timing = {"rounds": 1, "round_seconds": 0} if small else {"rounds": 5, "round_seconds": 0.02}
            seconds = tuner.run(lines.append, left_out, **timing)
            table.write(path)
            shape = tuner.gemm.m, tuner.gemm.k, tuner.gemm.n
            times = {"seconds": {str(tiles): time for tiles, time in seconds.items()}, "log": lines}
            yield name, times | {"shape": shape, "flops": sizes.flops(shape)}

    return results()
