"""Times the candidates for one GEMM, and keeps those that agree with `xla`."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from pallas_kernels.blocks import Block
from pallas_kernels.plans import Tiles

from .._quant.qarray import QArray
from .._quant.recipes import GRADIENT, LHS, RHS, Recipe, block_of, dtype_of
from . import tuning
from .kernels import KernelBackend
from .selfcheck import REFERENCE, TOLERANCE, operand, relative_error
from .timing import seconds_each
from .variants import CUBLASLT, Gemm, variant_of

Name = TypeVar("Name")
Say = Callable[[str], None]

MARGIN = 1.01  # how much faster a candidate must be to displace the default
_COMPILERS = ThreadPoolExecutor(6)


class Side(NamedTuple):
    shape: tuple[int, int]
    dtype: jnp.dtype
    block: Block


class LayerGemm(NamedTuple):
    """One of a layer's three, on Gaussian data."""

    a: Side
    b: Side
    out_dtype: jnp.dtype
    promote: bool

    def operands(self) -> list[QArray]:
        keys = jax.random.split(jax.random.key(0))
        return [
            operand(jax.random.normal(key, x.shape), x.dtype, x.block) for key, x in zip(keys, self[:2], strict=True)
        ]

    def product(self, backend: Any, a: QArray, b: QArray, **options: Any) -> jax.Array:
        return backend.gemm(a, b, out_dtype=self.out_dtype, promote=self.promote, **options)


def layer_gemms(recipe: Recipe, m: int, k: int, n: int) -> dict[str, LayerGemm]:
    """The FP8 GEMMs of `[m, k] @ [k, n]`, with bfloat16 activations and a float32 weight."""

    def side(tensor: int, *shape: Any) -> Side:
        return Side(shape, jnp.dtype(dtype_of(recipe, tensor)), block_of(recipe, tensor))

    gemms = {
        "forward": (side(LHS, m, k), side(RHS, n, k), jnp.bfloat16),
        "dgrad": (side(GRADIENT, m, n), side(RHS, k, n), jnp.bfloat16),
        "wgrad": (side(LHS, k, m), side(GRADIENT, n, m), jnp.float32),
    }
    return {
        name: LayerGemm(a, b, jnp.dtype(dtype), name not in recipe.fast_accumulation)
        for name, (a, b, dtype) in gemms.items()
        if name not in recipe.high_precision
    }


class GemmSearch:
    """Making one compiles its candidates, and leaves the device to others. `offered` may thin the candidates out."""

    def __init__(self, backend: KernelBackend, work: LayerGemm, offered: Callable[[list[Tiles]], list[Tiles]] = list):
        self.shapes = shapes = jax.eval_shape(work.operands)
        self.gemm = Gemm.of(shapes[0], shapes[1], work.out_dtype, work.promote)
        self.key = tuning.gemm_keys(backend.name, self.gemm)[0]
        self.operands = compiling(work.operands)
        self.expected = compiling(functools.partial(work.product, REFERENCE), *shapes)
        self.candidates = {
            tiles: functools.partial(work.product, backend, tiles=tiles)
            for tiles in offered(backend.candidates(self.gemm))
        }
        # XLA times cuBLASLt's algorithms as it compiles, so that one waits until the device is ours.
        self.kernels = {tiles: compiling(run, *shapes) for tiles, run in self.candidates.items() if tiles != CUBLASLT}

    def contender(self, tiles: Tiles) -> Any:
        return self.kernels[tiles].result() if tiles in self.kernels else jax.jit(self.candidates[tiles])

    def run(self, table: tuning.Table, left_out: Collection[str], say: Say, **timing: Any) -> dict[Tiles, float]:
        """Enters the fastest into `table`, and returns the seconds of each. `left_out` names variants."""
        contenders = {tiles: self.contender(tiles) for tiles in self.candidates if variant_of(tiles) not in left_out}
        make, reference = self.operands.result(), self.expected.result()
        if failures := [found for found in (make, reference) if isinstance(found, str)]:
            raise RuntimeError(f"The reference for {self.key} {failures[0]}")
        operands = make()
        seconds = seconds_each(dict(right_ones(self.key, contenders, operands, reference(*operands), say)), **timing)
        if seconds:
            table.tiles[self.key] = fastest(self.key, seconds, MARGIN, say)
        return seconds


def compiling(function: Callable[..., Any], *shapes: Any, **jit_options: Any) -> Future:
    return _COMPILERS.submit(untuned, attempt(jax.jit(function, **jit_options).lower, *shapes))


def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or the text of its error: one contender that fails must not cost the others their figures."""
    try:
        return action(*arguments)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"failed: {type(error).__name__}: {first_line[:500]}"


def untuned(lowered: jax.stages.Lowered | str) -> Any:
    """Compiles with no autotuning, which would use the device. It passes on the text of an error."""
    return lowered if isinstance(lowered, str) else attempt(lowered.compile, {"xla_gpu_autotune_level": 0})


def right_ones(
    label: str, contenders: Mapping[Name, Any], arguments: Any, expected: Any, say: Say
) -> Iterator[tuple[Name, Callable[[], Any]]]:
    """Those that run and agree with `expected`, as calls. A contender is a function, or why there is none.

    `expected` may be a function of what the contender gives.
    """

    def error_of(function: Callable[..., Any]) -> float:
        actual = function(*arguments)
        return relative_error(actual, expected(actual) if callable(expected) else expected)

    for name, function in contenders.items():
        error = function if isinstance(function, str) else attempt(error_of, function)
        if isinstance(error, str):
            say(f"{label}: left out {name}, which {error}")
        elif error <= TOLERANCE:
            yield name, functools.partial(function, *arguments)
        else:
            say(f"{label}: left out {name}, which differs from xla by {error:.2g}")


def fastest(label: str, seconds: Mapping[Name, float], margin: float, say: Say) -> Name:
    """Another must beat the first by `margin`."""
    first = next(iter(seconds))
    best = min(seconds, key=lambda name: seconds[name] / (margin if name == first else 1))
    say(f"{label}: {best}, {seconds[best] * 1e3:.3f} ms")
    return best
