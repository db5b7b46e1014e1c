"""Whether a layer is large enough to gain from FP8, by the cost model, without compiling it."""

import functools

from pallas_kernels import cost
from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.cost import Work
from pallas_kernels.gpus import GPUS

from .._quant.descriptors import layer_gemms
from .._quant.recipes import CurrentScaling, Recipe, for_layers, quant_spec
from .candidates import mosaic_candidates, work_of

TYPICAL_TOKENS = 16_384
"""For a layer whose input is not known yet."""

_SMS = GPUS["h100"].sms or 0
_DEFAULT = for_layers(CurrentScaling())


@functools.cache
def layer_work(
    recipe: Recipe,
    m: int,
    k: int,
    n: int,
    groups: int = 0,
    shares: tuple[float, ...] = (1, 1, 1),
) -> tuple[Work, ...]:
    """The kernels of `[m, k] @ [k, n]` and its backward pass, with BF16 activations and a float32 weight.

    `shares` says how much of the activation, of the weight and of the gradient this device casts.
    """
    gemms, sizes = layer_gemms(recipe, m, k, n, groups), ((m * k, 2), (max(groups, 1) * k * n, 4), (m * n, 2))
    works = [work_of(gemm, mosaic_candidates(gemm, _SMS)[0], _SMS) for gemm in gemms.values()]
    works += [Work(kind="bf16", flops=2 * m * k * n, bytes=2 * sum(size for size, _ in sizes))] * (3 - len(gemms))
    if not gemms:
        return *works, Work(kind="xla", bytes=6 * sizes[1][0] * shares[1])  # The weight is narrowed.
    for tensor, ((size, itemsize), share) in enumerate(zip(sizes, shares, strict=True)):
        spec = quant_spec(recipe, tensor)
        works += [Work(kind="cast", bytes=(itemsize + 2) * size * share)] * bool(share)
        if share and spec.block[1] == PER_TENSOR[1] and not spec.delay:  # XLA reduces the amaxes of the tiles.
            works += [Work(kind="amax", bytes=itemsize * size * share), Work(kind="xla")]
    return tuple(works)


@functools.cache
def speedup_over_bf16(m: int, k: int, n: int, taps: int = 1, recipe: Recipe = _DEFAULT) -> float:
    """The estimated gain on an H100, forward and backward. With several `taps`, it is a convolution."""
    if not m * k * n:
        return 0
    bf16, fp8 = layer_work(recipe.without_fp8(), m, k, n), layer_work(recipe, m, k, n)
    if taps > 1:  # cuDNN reads the image in place. We write its patches, and read their gradient.
        bf16 = tuple(Work(kind="convolution", flops=work.flops) if work.flops else work for work in bf16)
        fp8 += (Work(kind="xla", bytes=2 * m * k * (1 + 1 / taps)),) * 2
    return cost.total_seconds(bf16) / cost.total_seconds(fp8)


def gains_from_fp8(m: int, k: int, n: int, taps: int = 1, sums_as: Recipe = _DEFAULT) -> bool:
    """Whether the estimated gain is larger than the estimate's error. `sums_as` says how the GEMMs accumulate."""
    recipe = CurrentScaling(fast_accumulation=sums_as.fast_accumulation, promote_every=sums_as.promote_every)
    return speedup_over_bf16(m, k, n, taps, recipe) >= 1.1
