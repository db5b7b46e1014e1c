"""The GEMM's candidates: their values are checked, and then they are timed into a tuning table."""

import json
from collections.abc import Iterator
from pathlib import Path

import jax

import fp8jax
from fp8jax._backends import tuning, vetting
from fp8jax._backends.epilogue_search import OF_GEMM, EpilogueSearch
from fp8jax._backends.gemm_search import GemmSearch, layer_gemms
from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.variants import variant_of
from pallas_kernels.plans import Tiles

from . import sizes
from .harness import Result, kernel_backend
from .piece import TABLE

_LEFT_OUT = "left_out.json"


def vet(small: bool, folder: Path) -> Iterator[Result]:
    """It times nothing, so it starts at once."""
    kernel_backend()
    checked = ["cublaslt"] if small else list(vetting.CHECKED)
    faults = vetting.vet(checked)
    passed = [name for name in checked if name not in faults]
    (folder / _LEFT_OUT).write_text(json.dumps([name for name in vetting.CHECKED if name not in passed]))
    return iter([("candidates", {"seconds": {}, "passed": passed, "left_out": faults})])


def _has_epilogue(model: str, layer: str, gemm: str) -> bool:
    """A model that is larger than 1B needs FSDP, where gradients are added after they are scattered."""
    if gemm == "wgrad":
        return model == "1B"
    return model != "decoding" and (layer, gemm) in (("gate_up", "forward"), ("down", "dgrad"))


def tune(small: bool, folder: Path, model: str, recipe: str) -> Iterator[Result]:
    backend = kernel_backend()
    searches: dict[str, GemmSearch | EpilogueSearch] = {}

    def offered(candidates: list[Tiles]) -> list[Tiles]:
        """There is no time for every plain tile. Other orders are tried where there is no other mainloop to try."""
        variants = [tiles for tiles in candidates if variant_of(tiles) != "plain"]
        if small:
            return [candidates[0], *(tiles for tiles in variants if variant_of(tiles) == "cublaslt")]
        return candidates[: 1 if len(variants) > 1 else 3] + variants

    for layer, shape in sizes.tuned_layers(small, model).items():
        for name, work in layer_gemms(fp8jax.get_recipe(recipe), *shape).items():
            if name == "forward" or not (small or model == "decoding"):
                searches[f"tuning, {model} {layer} {name}, {recipe}"] = plain = GemmSearch(backend, work, offered)
                if recipe == "current" and _has_epilogue(model, layer, name) and isinstance(backend, Mosaic):
                    fused = EpilogueSearch(backend, plain, OF_GEMM[name])
                    searches[f"epilogue, {model} {layer} {name}, {OF_GEMM[name]}"] = fused

    def results() -> Iterator[Result]:
        path, verdicts = folder / TABLE, folder / _LEFT_OUT
        table = (path.exists() and tuning.read(path)) or tuning.Table(jax.devices()[0].device_kind, {}, {})
        left_out = json.loads(verdicts.read_text()) if verdicts.exists() else vetting.CHECKED
        for name, search in searches.items():
            lines: list[str] = []
            timing = {"rounds": 1, "round_seconds": 0} if small else {"rounds": 5, "round_seconds": 0.02}
            seconds = search.run(table, left_out, lines.append, **timing)
            table.write(path)
            shape = search.gemm[:3]
            found = {"seconds": {str(tiles): time for tiles, time in seconds.items()}, "log": lines}
            yield name, found | {"shape": shape, "flops": sizes.flops(shape)}

    return results()
