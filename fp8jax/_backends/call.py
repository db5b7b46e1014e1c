"""What a backend is told about a matmul before it is asked to run it."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from pallas_kernels.blocks import Block

from .._gpus.speedup import gains_from_fp8 as gains_from_fp8
from .._quant.recipes import GRADIENT, LHS, RHS, QuantSpec, Recipe, quant_spec
from . import blackwell


@dataclasses.dataclass(frozen=True)
class Call:
    """`[m, k] @ [k, n]` on one device, with the two GEMMs of its backward pass."""

    m: int
    n: int
    k: int
    dtypes: tuple[jnp.dtype, ...]  # every FP8 dtype that it uses
    blocks: tuple[Block, ...]  # every scale block of its operands
    high_precision_dtypes: tuple[jnp.dtype, ...]  # of its operands and result
    groups: int = 0  # of the rows, each with its own [k, n]
    scaled_dot: jnp.dtype | None = None  # what Blackwell's block-scaled tensor cores would multiply, if they can


def call_of(
    recipe: Recipe,
    m: int,
    n: int,
    k: int,
    high_precision_dtypes: tuple[jnp.dtype, ...],
    given: Sequence[QuantSpec] = (),
) -> Call:
    """`given` describes operands that come quantized."""
    specs = [*given, *(quant_spec(recipe, tensor) for tensor in (LHS, RHS, GRADIENT))]
    dtypes, blocks = (tuple(dict.fromkeys(column)) for column in list(zip(*specs, strict=True))[:2])
    return Call(m, n, k, dtypes, blocks, high_precision_dtypes, scaled_dot=blackwell.operand_dtype(specs))
