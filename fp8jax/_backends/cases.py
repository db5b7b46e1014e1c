"""The cases on which each kind of kernel is compared with `xla`, and operands for any GEMM."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.blocks import GROUP_ROWS, PER_ROW, PER_TENSOR, WHOLE, Block
from pallas_kernels.epilogues import Accumulate, FusedEpilogue, SquaredNorm, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from pallas_kernels.formula import Formula, Read
from pallas_kernels.layer_chains import Gated, gathered, rms_norm
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128, Tiles
from pallas_kernels.prologues import Aligned, Chain, InUse, Plain, Prologue
from pallas_kernels.scaling import TensorScaling

from .._gpus.candidates import CUBLASLT, EPILOGUES, VARIANTS, variant_of
from .._quant import formats
from .._quant.blocks import scale_shape
from .._quant.descriptors import Cast, Gemm
from .._quant.operand import Operand
from .._quant.qarray import QArray
from .._quant.recipes import Delay, QuantSpec
from . import cublaslt, mosaic_attention, xla_attention
from .base import Backend, Product
from .kernels import KernelBackend
from .xla import Xla
from .xla_attention import Attention, Masks

REFERENCE = Xla(tensor_cores=False)
E4M3, E5M2 = formats.HOPPER_DTYPES
BF16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
SCALES = {
    "tensor": (PER_TENSOR, PER_TENSOR),
    "row": (PER_ROW, PER_ROW),
    "block": (BLOCK_1X128, BLOCK_128X128),
    "1D1D": (BLOCK_1X128, BLOCK_1X128),
}
_FP8_KERNELS = tuple(kind + name for kind in ("", "grouped ") for name in ("tensor", "row", "block"))
DEFAULT_KERNELS = (*_FP8_KERNELS, "grouped 16-bit", "attention")
TUNED_KERNELS = (*VARIANTS, *EPILOGUES)
"""The kernels that only a tuning table turns on."""

GemmArguments = tuple[QArray, QArray, Array | None, FusedEpilogue | None]


class Case(NamedTuple):
    name: str
    run: Callable[..., object]  # of a backend and the arguments
    arguments: Sequence[object]
    # Of the relative L2 error. It allows for the short accumulator, bfloat16 results, and a rare FP8 value a step away.
    tolerance: float = 0.01
    elementwise: bool = False  # The tolerance holds for each element.
    must_call: str = ""  # The program that is compiled for a GPU must hold this text.


def cases_of(backend: KernelBackend, kernels: str) -> Iterator[Case]:
    """`kernels` is one of `DEFAULT_KERNELS` or `TUNED_KERNELS`."""
    if kernels == "attention":
        return _attention(backend)
    if kernels == "grouped 16-bit":
        return _unquantized(backend)
    if kernels in TUNED_KERNELS:
        return _epilogue(backend, kernels) if kernels in EPILOGUES else _variant(backend, kernels)
    return (_grouped if kernels.startswith("grouped") else _dense)(backend, kernels.removeprefix("grouped "))


@functools.partial(jax.jit, static_argnums=(0, 1))
def gemm_arguments(gemm: Gemm, group_tiles: tuple[int, ...] | None = None) -> GemmArguments:
    """Gaussian operands whose product is of order 1. Each block has its own scale, so that a misplaced one shows.

    `group_tiles` has the tiles of rows of each group; by default they are equal. One more tile is in no group.
    """
    keys = iter(jax.random.split(jax.random.key(0), 5))
    m, k, offsets = gemm.m, gemm.k, None
    if gemm.groups:
        tiles = group_tiles or (-(-(k if gemm.groups_along_k else m) // (gemm.groups * GROUP_ROWS)),) * gemm.groups
        offsets, rows = jnp.asarray(np.cumsum([0, *tiles]) * GROUP_ROWS, jnp.int32), (sum(tiles) + 1) * GROUP_ROWS
        m, k = (m, rows) if gemm.groups_along_k else (rows, k)

    def operand(shape: tuple[int, ...], dtype: DTypeLike, block: Block) -> QArray:
        has_group_scales = gemm.groups_along_k and block[1] == WHOLE
        scales = (shape[0], gemm.groups + 1) if has_group_scales else (*shape[:-2], *scale_shape(shape[-2:], block))
        scale = 2 ** jax.random.uniform(next(keys), scales, F32, -2, 2) / (128 * gemm.k**0.25)
        if has_group_scales:
            scale, block = jnp.repeat(scale, np.array([*tiles, 1]), axis=1), (1, GROUP_ROWS)
        return QArray((64 * jax.random.normal(next(keys), shape, F32)).astype(dtype), scale, block)

    stack = (gemm.groups,) if gemm.groups and not gemm.groups_along_k else ()
    a, b = map(operand, ((m, k), (*stack, gemm.n, k)), gemm.dtypes, gemm.blocks)
    normal = functools.partial(jax.random.normal, next(keys), dtype=gemm.out_dtype)
    if gemm.epilogue == SwiGLUGradAmax.name:
        return a, b, offsets, SwiGLUGradAmax(gate_up=normal((m, 2 * gemm.n)))
    if gemm.epilogue == Accumulate.name:
        return (
            a,
            b,
            offsets,
            Accumulate(stack=normal((2, *[gemm.groups] * bool(gemm.groups), m, gemm.n)), index=jnp.ones(1, jnp.int32)),
        )
    if gemm.epilogue == SwiGLUCast.name:  # The guess holds, so the GEMM's own cast stands.
        return a, b, offsets, SwiGLUCast(guess=jnp.float32(64), scaling=TensorScaling(dtype=E4M3, pow2=True))
    if gemm.epilogue == SquaredNorm.name:
        return a, b, offsets, SquaredNorm()
    return a, b, offsets, SwiGLUAmax() if gemm.epilogue else None


def comparable(result: Product, epilogue: FusedEpilogue | None, offsets: Array | None = None) -> object:
    """Divides what an epilogue found by what `xla` finds in the GEMM's own result, whose rounding can move it by 2%.

    With groups along m, it clears the rows that are in none.
    """
    if offsets is not None:
        return jax.tree.map(lambda x: x if x.ndim > 2 else _in_groups(x, offsets[-1]), result)
    if epilogue is None or not isinstance(result, tuple):
        return result
    (y, own), (_, again) = result, REFERENCE.second_pass(epilogue, result[0])

    def ratio(own: Array, again: Array) -> Array:
        """1 if they are equal."""
        own, again = own.astype(F32), again.astype(F32)
        return 1 + jnp.sqrt(jnp.sum((own - again) ** 2) / jnp.maximum(jnp.sum(again**2), formats.MIN_SCALE))

    return y, jax.tree.map(ratio, own, again)


def cast_matrix(backend: Backend, source: Prologue, dtype: DTypeLike, block: Block, **options: Any) -> Operand:
    """Both copies, with scales from their own amaxes. With `grouped=True`, each tile of rows is a group."""
    spec = QuantSpec(dtype=jnp.dtype(dtype), block=block, pow2=block != PER_TENSOR)
    cast = Cast(spec=spec, **options)
    if cast.blocks[0] != PER_ROW:
        return backend.cast(cast, source)
    scales = [formats.scale_for(amax, dtype, pow2=True) for amax in backend.amax(source, *cast.blocks)]
    return backend.cast(cast, source, scales=scales)


def biased_gelu(x: Array, bias: Array) -> Chain:
    """A chain as `autocast` finds them, which the Mosaic kernel evaluates in quarters of a tile."""
    formula = Formula.traced(lambda x, bias: [jax.nn.gelu(x + bias)], [Read(0), Read(1, "column")], "chain")
    return Chain((x, bias), formula, x.dtype)


def _in_groups(x: Array, rows: Array) -> Array:
    return jnp.where(jnp.arange(len(x))[:, None] < rows, x, 0)


def _normal(rows: int, columns: int, dtype: DTypeLike = BF16) -> Array:
    """The rows differ in size, so that a misplaced scale shows."""
    random = np.random.default_rng([rows, columns])
    return jnp.asarray((random.normal(size=(rows, columns)) * 2.0 ** random.integers(-3, 4, (rows, 1))).astype(dtype))


def _gemm(shape: Sequence[int], scales: str, promote: bool, out_dtype: jnp.dtype, a_dtype: jnp.dtype = E4M3) -> Gemm:
    m, k, n = shape
    dtypes, blocks = (a_dtype, E4M3), SCALES[scales]
    return Gemm(m=m, k=k, n=n, dtypes=dtypes, blocks=blocks, out_dtype=out_dtype, promote=promote, may_split=promote)


def _gemm_case(name: str, gemm: Gemm, tiles: Tiles | None = None, group_tiles: tuple[int, ...] | None = None) -> Case:
    def run(backend: Backend, a: QArray, b: QArray, offsets: Array | None, epilogue: FusedEpilogue | None) -> object:
        return comparable(backend.gemm(gemm, a, b, offsets, epilogue, tiles=tiles), epilogue, offsets)

    return Case(name, run, gemm_arguments(gemm, group_tiles), must_call=cublaslt.CALL if tiles == CUBLASLT else "")


def _from_a_guess(backend: Backend, source: Prologue, guess: Array) -> Operand:
    spec = QuantSpec(dtype=E4M3, block=PER_TENSOR, pow2=True, delay=Delay(margin=0, algo="max", rescale=True))
    return backend.cast(Cast(spec=spec, count=True), source, guess=guess)


def _dense(backend: KernelBackend, scales: str) -> Iterator[Case]:
    # On a GPU a cast has more tiles than one CTA reduces, or than the second cast has CTAs, and a last row of tiles
    # that is not whole. A weight has few tiles. The rest of a tile of three rows lies past the end of each array.
    (block, weight_block), (rows, width) = SCALES[scales], (128, 128) if backend.interpret else (4200, 2048)
    swiglu = Gated(_normal(rows, 2 * width))
    sources: dict[str, tuple[Prologue, DTypeLike, Block]] = {
        "a weight": (Plain(_normal(128 if backend.interpret else 384, 256, F32)), E4M3, weight_block),
        "SwiGLU's gradient": (swiglu.chain(BF16, gelu=False, grad=_normal(rows, width)), E5M2, block),
        "three rows": (Plain(_normal(3, 256)), E4M3, block),
    }
    if not backend.interpret:
        norm = rms_norm(x=_normal(rows, width), gain=_normal(1, width, F32), inv_rms=_normal(rows, 1, F32))
        sources["a norm"] = norm, E4M3, block
        sources["GeGLU"] = swiglu.chain(BF16, gelu=True), E4M3, block
    for name, (source, dtype, of_source) in sources.items():
        yield Case(f"the cast of {name}", functools.partial(cast_matrix, dtype=dtype, block=of_source), [source])
    if not backend.interpret:
        chain = biased_gelu(_normal(rows, width), _normal(1, width, F32))
        yield Case("the cast of a chain", functools.partial(cast_matrix, dtype=E4M3, block=block, sums=True), [chain])
    if block == PER_TENSOR:
        # The tiles' statistics take more than one vector.
        x = Plain(swiglu.gate_up if backend.interpret else jnp.tile(swiglu.gate_up, (4, 1)))
        yield Case("the cast from a good guess", _from_a_guess, [x, np.float32(512)])
        yield Case("the second cast", _from_a_guess, [x, np.float32(2)])
    # On a GPU: wide tiles in clusters, several for each CTA, in bands of which the last is not whole, and more steps of
    # K than there are stages. Then narrow tiles with no cluster.
    shape = (128, 256, 256) if backend.interpret else (4352, 1408, 4096)
    yield _gemm_case("the forward GEMM", _gemm(shape, scales, False, BF16, E5M2))
    yield _gemm_case("the weight's gradient", _gemm(shape, "1D1D" if scales == "block" else scales, True, F32, E5M2))
    yield _gemm_case("a product of three rows", _gemm((3, *shape[1:]), scales, False, BF16))
    if not backend.interpret:
        yield _gemm_case("a GEMM with narrow tiles", _gemm((4200, 1408, 1152), scales, True, BF16))


def _grouped(backend: KernelBackend, scales: str) -> Iterator[Case]:
    """Uneven groups, one of them empty, and a last tile of rows that is in none."""
    block, weight_block = SCALES[scales]
    tiles, k, n = ((1, 0, 1), 128, 128) if backend.interpret else ((1, 0, 6, 12, 2), 1280, 2048)
    counts = np.array([[125 if tile % 2 else 128] for tile in range(1, sum(tiles) + 1)] + [[0]], np.int32)
    starts = np.cumsum(counts, 0, dtype=np.int32) - counts
    x = Aligned(x=_normal(int(counts.sum()) + 5, k), starts=jnp.asarray(starts), counts=jnp.asarray(counts))

    def cast_weights(backend: Backend, weights: Array) -> Operand:
        return jax.vmap(lambda w: cast_matrix(backend, Plain(w), E4M3, weight_block))(weights)

    yield Case(
        "the cast that aligns groups", functools.partial(cast_matrix, dtype=E4M3, block=block, grouped=True), [x]
    )
    if block == PER_TENSOR:
        yield Case("the cast that aligns groups, from a guess", _from_a_guess, [x, np.float32(2)])
    yield Case("the cast of the groups' weights", cast_weights, [_normal(len(tiles) * n, k, F32).reshape(-1, n, k)])
    rows = sum(tiles) * GROUP_ROWS
    yield from _rows_of_experts(block, rows, k)
    for epilogue in (SwiGLUAmax.name, SwiGLUGradAmax.name) if scales == "tensor" else ():
        gemm = _gemm((rows, k, 2 * n if backend.interpret else n), "row", False, BF16)
        gemm = dataclasses.replace(gemm, groups=len(tiles), epilogue=epilogue)
        yield _gemm_case(f"the grouped GEMM with {epilogue}", gemm, group_tiles=tiles)._replace(tolerance=0.02)
    for promote in (True,) if scales == "block" else (False, True):
        gemm = dataclasses.replace(_gemm((rows, k, n), scales, promote, BF16), groups=len(tiles))
        yield _gemm_case("the GEMM grouped along M", gemm, group_tiles=tiles)
    gemm = _gemm((k, rows, n), "1D1D" if scales == "block" else scales, True, F32)
    gemm = dataclasses.replace(gemm, groups=len(tiles), groups_along_k=True)
    yield _gemm_case("the GEMM grouped along K", gemm, group_tiles=tiles)
    gemm = dataclasses.replace(gemm, epilogue=Accumulate.name)
    yield _gemm_case("the grouped GEMM that adds to a total", gemm, group_tiles=tiles)


def _rows_of_experts(block: Block, rows: int, width: int) -> Iterator[Case]:
    """The casts of a buffer whose last tile is not in use."""

    def cast(backend: Backend, source: Chain) -> object:
        x = cast_matrix(backend, source, E4M3, block, grouped=True, row_sums=source.formula.summed is not None)
        assert x.rowwise is not None
        assert x.columnwise is not None
        sums = None
        if source.formula.summed is not None:
            sums = (x.row_sums if isinstance(backend, KernelBackend) else source.row_sums())[:rows]  # type: ignore[index]
        return x.rowwise.dequantize()[:rows], x.columnwise.dequantize()[:, :rows], sums

    size, tokens = rows + GROUP_ROWS, _normal(rows // 2 + 3, width, E4M3)
    in_use = InUse(rows=jnp.full((1, 1), rows, jnp.int32), expected=rows)
    indices = jnp.asarray(np.random.default_rng(0).integers(0, len(tokens) + 8, (size, 1), np.int32))
    scales = _normal(size, width // block[1] if block == BLOCK_1X128 else 1, F32)
    yield Case("the cast that gathers rows", cast, [gathered(tokens, indices, scales, BF16, in_use)])
    swiglu = Gated(_normal(size, 2 * width), row_scale=_normal(size, 1, F32), in_use=in_use)
    yield Case("the cast that gives the gates' gradient", cast, [swiglu.chain(BF16, False, _normal(size, width))])


def _unquantized(backend: KernelBackend) -> Iterator[Case]:
    def run(gemm: Gemm, backend: Backend, a: Array, b: Array, offsets: Array) -> object:
        return comparable(backend.unquantized_gemm(gemm, a, b, offsets), None, offsets)

    tiles, k, n = ((1, 0, 1), 128, 256) if backend.interpret else ((1, 0, 6, 12, 2), 1280, 2048)
    offsets, groups = jnp.asarray(np.cumsum([0, *tiles]) * GROUP_ROWS, jnp.int32), len(tiles)
    rows = (sum(tiles) + 1) * GROUP_ROWS
    x, w, dy = _normal(rows, k), _normal(groups * k, n).reshape(groups, k, n), _normal(rows, n)
    for name, shape, operands, transposed in (
        ("forward", (rows, k, n), (x, w), (False, True)),
        ("dgrad", (rows, n, k), (dy, w), (False, False)),
        ("wgrad", (k, rows, n), (x, dy), (True, True)),
    ):
        gemm = _gemm(shape, "tensor", False, F32 if name == "wgrad" else BF16)
        gemm = dataclasses.replace(
            gemm, dtypes=(BF16, BF16), groups=groups, groups_along_k=name == "wgrad", transposed=transposed
        )
        yield Case(f"the {name} GEMM", functools.partial(run, gemm), [*operands, offsets])


def _attention(backend: KernelBackend) -> Iterator[Case]:
    def passes(attention: Attention, backend: Backend, q: Array, dy: Array, *others: Array) -> object:
        k, v = (xla_attention.cast(x, E4M3, (1, 3)) for x in others)
        attended = backend.attention(attention, q, k, v, Masks())
        return attended.out, attended.logsumexp, backend.attention_gradients(attention, attended, k, v, Masks(), dy)

    random, tokens = np.random.default_rng(0), 128 if backend.interpret else 640
    for width, causal in zip(mosaic_attention.WIDTHS, (False, True), strict=True):
        arrays = [random.normal(size=(1, tokens, heads, width)).astype(BF16) for heads in (4, 4, 2, 2)]
        run = functools.partial(passes, Attention(scale=1 / width, causal=causal))
        # Many probabilities land one step from those of `xla`, and the gradients are sums of bfloat16.
        yield Case(f"attention with heads of {width}", run, arrays, tolerance=0.03)


def _variant_shape(backend: KernelBackend, variant: str, long: bool = False) -> tuple[int, int, int]:
    """On a GPU: wide tiles in clusters, several for each CTA, and a last chunk of steps that is not whole."""
    m, k, n = (128, 384, 256) if backend.interpret else (2048, 16384, 2048) if long else (4096, 2432, 4096)
    return 13 if variant == "few-rows" else m, k, n


def _variant(backend: KernelBackend, variant: str) -> Iterator[Case]:
    def cases(name: str, gemm: Gemm) -> list[Case]:
        return [_gemm_case(name, gemm, tiles) for tiles in backend.candidates(gemm) if variant_of(tiles) == variant]

    def with_operands(case: Case, change: Callable[[QArray], QArray]) -> Case:
        return case._replace(arguments=[change(x) if isinstance(x, QArray) else x for x in case.arguments])

    def positive(x: QArray) -> QArray:
        return dataclasses.replace(
            x, data=jax.random.uniform(jax.random.key(len(x.data)), x.shape, F32, 1, 2).astype(E4M3)
        )

    shape = _variant_shape(backend, variant)
    for scales in SCALES:
        yield from cases(
            f"the GEMM with {scales} scales",
            _gemm(shape, scales, variant != "few-rows", F32 if scales == "1D1D" else BF16),
        )
    for case in cases("a long positive sum", _gemm(_variant_shape(backend, variant, long=True), "tensor", True, F32)):
        # By the model of the accumulator, this sum loses 0.05% if it is promoted, 0.6% if split, and 20% if neither.
        yield with_operands(case, positive)._replace(tolerance=0.02 if "split" in variant else 2e-3, elementwise=True)
    if variant == "cublaslt":
        yield from cases("fast accumulation", _gemm(shape, "tensor", False, BF16))
        for case in cases("scales whose product is subnormal", _gemm(shape, "tensor", True, F32)):
            yield with_operands(case, lambda x: dataclasses.replace(x, scale=jnp.full_like(x.scale, 2.0**-65)))


def _epilogue(backend: KernelBackend, name: str) -> Iterator[Case]:
    """With the plain mainloop, so that a variant which hangs does not rule the epilogue out."""
    out_dtype = F32 if name in (Accumulate.name, SquaredNorm.name) else BF16
    gemm = _gemm(_variant_shape(backend, name), "tensor", name not in (SwiGLUAmax.name, SwiGLUCast.name), out_dtype)
    gemm = dataclasses.replace(gemm, epilogue=name)
    yield _gemm_case("the GEMM with this epilogue", gemm, backend.candidates(gemm)[0])
