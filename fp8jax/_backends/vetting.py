"""Checks the values of the GEMM's variants and fused epilogues, before they are timed.

One may hang, so each has a process: `python -m fp8jax._backends.vetting VARIANT`. Its last line is the fault.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, Block
from pallas_kernels.epilogues import Accumulate, SwiGLUAmax
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128

from .._quant import formats
from .._quant.blocks import scale_shape
from .._quant.qarray import QArray
from . import cublaslt, fused_gemm
from .epilogue_search import example
from .mosaic import Mosaic
from .selfcheck import REFERENCE, TOLERANCE, relative_error
from .variants import CUBLASLT, VARIANTS, Gemm, variant_of

CHECKED = (*VARIANTS, *fused_gemm.EPILOGUES)
SECONDS = 120
_WRONG = 3  # an exit status
SCALES = {
    "tensor": (PER_TENSOR, PER_TENSOR),
    "row": (PER_ROW, PER_ROW),
    "1D2D": (BLOCK_1X128, BLOCK_128X128),
    "1D1D": (BLOCK_1X128, BLOCK_1X128),
}
ACCUMULATOR_BOUND = 1e-3
"""The relative error that promotion allows in a sum of 16,384 positive terms."""

# M, K and N. On a GPU: wide tiles in clusters, several for each CTA, and a last chunk of steps that is not whole.
_SHAPE, _LONG_SHAPE = (4096, 1408, 4096), (2048, 16384, 2048)
_INTERPRETED_SHAPE = (128, 384, 256)


def vet(variants: Iterable[str] = CHECKED, seconds: float = SECONDS) -> dict[str, str]:
    """What is wrong with each variant that must be left out."""
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(paths)}

    def run(variant: str) -> tuple[str, str | None]:
        try:
            done = subprocess.run(_command(variant), env=environment, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return variant, f"did not finish in {seconds:g} s"
        last = (done.stdout if done.returncode == _WRONG else done.stderr).strip().rpartition("\n")[2][:300]
        return variant, {0: None, _WRONG: last}.get(done.returncode, f"crashed with status {done.returncode}: {last}")

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return {variant: found for variant, found in threads.map(run, variants) if found}


def _command(variant: str) -> list[str]:
    return [sys.executable, "-m", __name__, variant]


def faults(backend: Mosaic, variant: str) -> Iterator[str]:
    return (_of_epilogue if variant in fused_gemm.EPILOGUES else _of_variant)(backend, variant)


def _of_epilogue(backend: Mosaic, name: str) -> Iterator[str]:
    """With the plain mainloop, so that another that hangs does not take it along."""
    _, a, b, *_ = next(_cases(backend.interpret, name))
    out_dtype = jnp.float32 if name == Accumulate.name else jnp.bfloat16
    options: dict[str, Any] = {"out_dtype": out_dtype, "promote": name != SwiGLUAmax.name}
    # Products of order 1 keep the sigmoid off its flat ends, and a total from being lost in them.
    a = QArray(a.data, jnp.full_like(a.scale, 2.0**-17), a.block)
    problem = Gemm.of(a, b, **options)
    epilogue, tiles = example(name, problem._replace(k=1)), fused_gemm.candidates(backend, problem, name)[0]
    actual, expected = (
        jax.jit(functools.partial(fused_gemm.gemm, each, **options, tiles=tiles))(a, b, epilogue)
        for each in (backend, REFERENCE)
    )
    if not isinstance(epilogue, Accumulate):  # The amax must be that of the kernel's own result.
        expected = expected[0], epilogue.after(actual[0], REFERENCE.amax)[1]
    if not (error := relative_error(actual, expected)) <= TOLERANCE:
        yield f"differs from xla by {error:.2g}"


def _of_variant(backend: Mosaic, variant: str) -> Iterator[str]:
    for case, a, b, promote, out_dtype in _cases(backend.interpret, variant):
        options: dict[str, Any] = {"out_dtype": out_dtype, "promote": promote}
        for tiles in backend.candidates(Gemm.of(a, b, **options)):
            if variant_of(tiles) != variant:
                continue
            run = jax.jit(functools.partial(backend.gemm, **options, tiles=tiles)).lower(a, b).compile()
            actual, expected = run(a, b), jax.jit(REFERENCE.gemm, static_argnames=tuple(options))(a, b, **options)
            if tiles == CUBLASLT and not backend.interpret and cublaslt.CALL not in (run.as_text() or ""):
                yield f"is not compiled to {cublaslt.CALL}, for {case}"
            elif case == "a long positive sum":
                if not (error := np.max(np.abs(np.asarray(actual) / np.asarray(expected) - 1))) <= ACCUMULATOR_BOUND:
                    yield f"is off by {error:.2g} in {case}, where promotion allows {ACCUMULATOR_BOUND:g}"
            else:  # Squares of tiny values would vanish.
                size = jnp.abs(expected).max()
                if not (error := relative_error(actual / size, expected / size)) <= TOLERANCE:
                    yield f"differs from xla by {error:.2g}, for {case}"


def _cases(interpret: bool, variant: str) -> Iterator[tuple[str, QArray, QArray, bool, jnp.dtype]]:
    random = np.random.default_rng(0)
    bf16, f32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)

    def operands(blocks: tuple[Block, Block], size: float = 1, long: bool = False) -> list[QArray]:
        """Each block has a scale of its own, so that one in the wrong place shows."""
        m, k, n = _INTERPRETED_SHAPE if interpret else _LONG_SHAPE if long else _SHAPE
        found = []
        for shape, block in zip(((13 if variant == "few-rows" else m, k), (n, k)), blocks, strict=True):
            data = 1 + random.random(shape, "f") if long else 64 * random.standard_normal(shape, "f")
            scale = (size * random.uniform(0.25, 4, scale_shape(shape, block))).astype(f32)
            found.append(QArray(jnp.asarray(data.astype(formats.E4M3)), jnp.asarray(scale), block))
        return found

    for name, blocks in SCALES.items():
        a, b = operands(blocks)
        yield f"{name} scales", a, b, variant != "few-rows", f32 if name == "1D1D" else bf16
    a, b = operands(SCALES["tensor"], long=True)
    yield "a long positive sum", a, b, True, f32
    if variant == "cublaslt":
        a, b = operands(SCALES["tensor"])
        yield "fast accumulation", a, b, False, bf16
        a, b = operands(SCALES["tensor"], 2.0**-65)
        yield "scales whose product is subnormal", a, b, True, f32


if __name__ == "__main__":
    device = jax.local_devices()[0]
    if fault := next(faults(Mosaic(device.platform == "cpu", device.device_kind), sys.argv[1]), None):
        print(fault)
        sys.exit(_WRONG)
