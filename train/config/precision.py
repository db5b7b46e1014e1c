"""The `precision.*` keys. The recipes' names, options, defaults and limits are the library's."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

import fp8jax
from fp8jax._quant import recipes

from ..errors import UserError
from .values import canonical, one_of, within

RECIPES = (*recipes.RECIPES, "bf16")
_GEMM_LISTS = ("fast_accumulation", "high_precision")
_8_BIT_RECIPES = [name for name, kind in recipes.RECIPES.items() if jnp.finfo(kind.forward_dtype).bits == 8]


def _options_of(kind: type[fp8jax.Recipe]) -> dict[str, dataclasses.Field]:
    """The fields that a config can set: all but a PRNG key."""
    return {option.name: option for option in dataclasses.fields(kind) if option.name != "key"}


def _as_key(option: dataclasses.Field) -> tuple[str, object, object]:
    """Dtypes and lists of GEMMs have another default in each recipe. Their key's is None, for the recipe's own."""
    if option.type in (bool, int, float, str):
        return option.name, option.type, option.default
    if option.type == int | None:
        return option.name, option.type, None
    return option.name, list[str] | None if option.name in _GEMM_LISTS else str | None, None


_OPTIONS = {name: option for kind in recipes.RECIPES.values() for name, option in _options_of(kind).items()}
if TYPE_CHECKING:
    _RecipeOptions = object
else:
    _RecipeOptions = dataclasses.make_dataclass("_RecipeOptions", map(_as_key, _OPTIONS.values()), kw_only=True)


@dataclasses.dataclass
class PrecisionConfig(_RecipeOptions):
    """These keys, and one for each option of any recipe. A recipe ignores the options that it does not have."""

    recipe: str = one_of("current", *RECIPES)
    backend: str = one_of("auto", "auto", "xla", "mosaic", "triton")
    head: str = one_of("bf16", *RECIPES)
    attention: str = one_of("bf16", *_8_BIT_RECIPES, "bf16")
    tune: str = one_of("auto", "auto", "on", "off")
    keep_first: int = within(0, 0)
    keep_last: int = within(0, 0)
    fp8_residuals: bool = False
    smooth_swiglu: bool = False

    def check_options(self) -> None:
        """Refuses a value that no recipe takes, and puts names into lower case."""
        for name in _OPTIONS:
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, str | list):
                setattr(self, name, value := canonical(value) if isinstance(value, str) else [*map(canonical, value)])
            refusals = [_refusal(kind, name, value) for kind in recipes.RECIPES.values() if name in _options_of(kind)]
            if all(refusals):
                raise UserError(f"precision.{name} cannot be {value!r:.80}: {refusals[0]:.300}")

    def build_recipe(self) -> fp8jax.Recipe:
        names = _options_of(recipes.RECIPES[self.recipe]) if self.recipe != "bf16" else ["reduction_dtype"]
        options: dict[str, Any] = {name: value for name in names if (value := getattr(self, name)) is not None}
        try:
            return fp8jax.get_recipe(self.recipe, **options)
        except ValueError as error:
            raise UserError(f"The precision keys do not make a recipe: {error}") from error

    def build_head_recipe(self) -> fp8jax.Recipe | None:
        """The head keeps no history. A row of its gradient spans 1 to 1 / vocabulary, which needs E5M2's range."""
        if self.head == "bf16":
            return None
        # The targets' gradients are all alike, so a rounded scale would bias them all.
        options = {"gradient_dtype": fp8jax.E5M2, "pow2": False} if self.head == "rowwise" else {}
        recipe = fp8jax.get_recipe("current" if self.head == "delayed" else self.head, **options)
        return recipes.for_layers(recipe, may_be_head=True)


def _refusal(kind: type[fp8jax.Recipe], option: str, value: Any) -> str:
    try:
        kind(**{option: value})
    except ValueError as error:
        return str(error)
    return ""
