"""The keywords that every op takes, checked."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.blocks import SCALE_BLOCK

from .._backends.base import Request
from .._backends.select import checked_name
from .._gpus.target import Target, target_of
from .._quant.operand import Prepared
from .._quant.recipes import GRADIENT, LHS, RHS, QuantSpec, Recipe, as_recipe, quant_spec
from .._quant.state import ScaleState, checked_scales
from .._sharding.meshes import mesh_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: Recipe
    backend: str
    target: Target
    precision: lax.Precision | None = None

    @property
    def block_size(self) -> int:
        """The length of a scale block. A shard that is gathered must hold whole blocks."""
        blocks = (quant_spec(self.recipe, tensor).block for tensor in (LHS, RHS))
        return max(1, *map(max, blocks)) if self.recipe.uses_fp8 else 1

    @property
    def has_square_blocks(self) -> bool:
        """Whether a weight has 128×128 blocks. Its shards need not hold whole ones."""
        return self.recipe.uses_fp8 and quant_spec(self.recipe, RHS).block == (SCALE_BLOCK, SCALE_BLOCK)

    @property
    def blocks(self) -> tuple[int, bool]:
        """The last two arguments of `lay_out`."""
        return self.block_size, self.has_square_blocks

    def request(self, m: int, k: int, n: int, dtypes: Sequence[jnp.dtype], more: Sequence[QuantSpec] = ()) -> Request:
        """For `[m, k] @ [k, n]` on one device. `more` describes operands that come quantized."""
        specs = *more, *(quant_spec(self.recipe, tensor) for tensor in (LHS, RHS, GRADIENT))
        return Request(backend=self.backend, target=self.target, shape=(m, k, n), specs=specs, dtypes=tuple(dtypes))


def settings_of(
    lhs: object,
    rhs: object,
    recipe: Recipe | str | None,
    state: ScaleState | None,
    backend: str,
    precision: lax.PrecisionLike = None,
) -> tuple[Settings, Array | None]:
    """The settings, and the array of the state. The default recipe is the state's, or else a prepared weight's."""
    if state is not None and not isinstance(state, ScaleState):
        raise TypeError(f"state must come from fp8jax.init_state(recipe), not be a {type(state).__name__}.")
    if recipe is None:
        recipe = state.recipe if state else rhs.recipe if isinstance(rhs, Prepared) else None
    settings = Settings(
        recipe=as_recipe(recipe),
        backend=checked_name(backend),
        target=target_of(mesh_of(lhs, rhs), lhs, rhs),
        precision=_checked_precision(precision),
    )
    return settings, checked_scales(state, settings.recipe)


def _checked_precision(precision: lax.PrecisionLike) -> lax.Precision | None:
    if precision is None:
        return None
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise ValueError("The recipe chooses the dot algorithm. precision may be DEFAULT, HIGH or HIGHEST.")
    given = precision if isinstance(precision, tuple | list) else (precision,)
    return max(map(lax.Precision, given), key=lambda level: level.value)
