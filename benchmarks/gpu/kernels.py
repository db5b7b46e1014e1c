"""Single kernels: the GEMM against cuBLASLt, and the casts against a copy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fp8jax import E4M3
from fp8jax._backends import cublaslt
from fp8jax._backends.cases import biased_gelu
from fp8jax._quant.descriptors import Cast, Gemm
from fp8jax._quant.qarray import QArray
from fp8jax._quant.recipes import Delay, QuantSpec
from pallas_kernels.blocks import PER_ROW, PER_TENSOR, Block
from pallas_kernels.layer_chains import Gated, rms_norm
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128, TILE
from pallas_kernels.prologues import Aligned, Plain

from . import sizes
from .harness import Contender, Result, Work, gaussians, kernel_backend, side_by_side

BF16 = jnp.dtype(jnp.bfloat16)
FP8_DEVIATION = 64  # About what scaling by the amax leaves of Gaussian data.
_LAST_AXES = (((1,), (1,)), ((), ()))


def gemm(small: bool) -> Iterator[Result]:
    mosaic, triton = kernel_backend(), kernel_backend("triton")

    def work(shape: sizes.Shape) -> Work:
        m, k, n = shape

        def inputs() -> tuple:
            exact = gaussians((m, k), (n, k))
            scales = {
                block: [jnp.full(_scale_shape(x.shape, block), 1 / FP8_DEVIATION) for x in exact]
                for block in (PER_TENSOR, PER_ROW, BLOCK_1X128, BLOCK_128X128)
            }
            return exact, [(x * FP8_DEVIATION).astype(E4M3) for x in exact], scales

        def ours(backend: Any, a_block: Block, b_block: Block, promote: bool) -> Contender:
            def multiply(_: Any, data: list[Array], scales: dict[Block, list[Array]]) -> Array:
                a, b = QArray(data[0], scales[a_block][0], a_block), QArray(data[1], scales[b_block][1], b_block)
                return backend.gemm(Gemm.of(a, b, out_dtype=BF16, promote=promote), a, b)

            return Contender(multiply, inputs)

        def cublas(precision: lax.Precision) -> Contender:
            def multiply(_: Any, data: list[Array], scales: dict[Block, list[Array]]) -> Array:
                a, b = (
                    x.astype(BF16) * s.reshape(()).astype(BF16) for x, s in zip(data, scales[PER_TENSOR], strict=True)
                )
                return lax.dot_general(a, b, _LAST_AXES, precision)

            return Contender(multiply, inputs, must_call=cublaslt.CALL)

        contenders = {
            "fast": ours(mosaic, PER_TENSOR, PER_TENSOR, False),
            "promoted": ours(mosaic, PER_TENSOR, PER_TENSOR, True),
            "row": ours(mosaic, PER_ROW, PER_ROW, False),
            "block": ours(mosaic, BLOCK_1X128, BLOCK_128X128, True),
            "block wgrad": ours(mosaic, BLOCK_1X128, BLOCK_1X128, True),
            "triton fast": ours(triton, PER_TENSOR, PER_TENSOR, False),
            "xla cublas fast": cublas(lax.Precision.DEFAULT),
            "xla cublas promoted": cublas(lax.Precision.HIGHEST),
            "bf16": Contender(lambda exact, *_: lax.dot_general(exact[0], exact[1], _LAST_AXES), inputs),
        }
        if small:  # Interpreting is slow, and the tests cover the rest.
            del contenders["promoted"], contenders["row"], contenders["block wgrad"]
        return Work(contenders, {"shape": shape, "flops": sizes.flops(shape)})

    return side_by_side({name: work(shape) for name, shape in sizes.gemms(small).items()}, small, 0.03)


def _scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return tuple(1 if size == -1 else length // size for length, size in zip(shape, block, strict=True))


def quantize(small: bool) -> Iterator[Result]:
    backend = kernel_backend()
    m, n = (TILE, TILE) if small else (16384, 14336)

    def inputs() -> tuple:
        x, gate_up, gain, inv_rms = gaussians((m, n), (m, 2 * n), (1, n), (m, 1))
        starts = jnp.arange(m // TILE, dtype=jnp.int32)[:, None] * (TILE - 1)
        sources = {
            "bf16": Plain(x),
            "f32": Plain(x.astype(jnp.float32)),
            "aligned": Aligned(x, starts, jnp.full_like(starts, TILE - 1)),
            "norm": rms_norm(x, gain.astype(jnp.float32), inv_rms.astype(jnp.float32)),
            "swiglu": Gated(gate_up).chain(BF16, False),
            "swiglu grad": Gated(gate_up).chain(BF16, False, x),
            "geglu": Gated(gate_up).chain(BF16, True),
            "geglu grad": Gated(gate_up).chain(BF16, True, x),
            "chain": biased_gelu(x, gain.astype(jnp.float32)),
        }
        return sources, jnp.float32(0.0123)

    per_tensor = QuantSpec(jnp.dtype(E4M3), PER_TENSOR, pow2=False, delay=Delay(margin=0, algo="max", rescale=True))

    def cast(prologue: Any, scale: Array, **options: Any) -> Any:
        return backend.cast(Cast(spec=per_tensor, **options), prologue, scales=[scale.reshape(1, 1)] * 2)

    def with_own_scale(guess: float | None, prologue: Any, _: Array) -> Any:
        return backend.cast(Cast(spec=per_tensor), prologue, guess=None if guess is None else jnp.float32(guess))

    def blocks(prologue: Any, _: Array) -> Any:
        return backend.cast(Cast(spec=QuantSpec(jnp.dtype(E4M3), BLOCK_1X128, pow2=True)), prologue)

    # The prologue, what is done with it, and the bytes that must move for each of the m × n elements.
    passes: dict[str, tuple[str, Callable[..., Any], int]] = {
        "copy": ("bf16", lambda prologue, _: jnp.copy(prologue.x), 4),
        "quantize": ("bf16", cast, 4),
        "rescale, not needed": ("bf16", functools.partial(with_own_scale, 8), 4),
        "rescale, needed": ("bf16", functools.partial(with_own_scale, 1), 8),
        "amax and cast": ("bf16", functools.partial(with_own_scale, None), 6),
        "amax": ("bf16", lambda prologue, _: backend.tensor_amax(prologue), 2),
        "with counts": ("bf16", functools.partial(cast, count=True), 4),
        "blocks": ("bf16", blocks, 4),
        "blocks, aligning groups": ("aligned", blocks, 4),
        "float32": ("f32", cast, 6),
        "norm": ("norm", cast, 4),
        "swiglu": ("swiglu", cast, 6),
        "swiglu grad": ("swiglu grad", cast, 10),
        "geglu": ("geglu", cast, 6),
        "geglu grad": ("geglu grad", cast, 10),
        "bias and gelu, with column sums": ("chain", functools.partial(cast, sums=True), 4),
    }
    chosen = dict(list(passes.items())[: 4 if small else None])

    def contender(kind: str, run: Callable[..., Any]) -> Contender:
        return Contender(lambda sources, scale: run(sources[kind], scale), inputs)

    contenders = {name: contender(kind, run) for name, (kind, run, _) in chosen.items()}
    moved = {name: size * m * n for name, (_, _, size) in chosen.items()}
    return side_by_side({"quantize": Work(contenders, {"shape": (m, n), "bytes": moved})}, small)
