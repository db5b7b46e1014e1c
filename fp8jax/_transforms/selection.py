"""Which matmuls go to FP8, and with which recipe. `convert`, `freeze` and `autocast` all follow these rules."""

import dataclasses
import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from .._backends.select import checked_name
from .._quant.recipes import Recipe, as_recipe, history_len

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern] | None
Recipes = Recipe | str | Mapping[Pattern, Recipe | str] | None

SHORTEST_CONTRACTION = 16
TOO_SMALL = "too small to gain from FP8, by estimate; to convert it, name it in include="
NONE_GAINS = (
    "No matmul of this model is large enough to gain from FP8 on an H100, by estimate. All are converted, so expect "
    "FP8's numerics and less speed than in BF16. To accept that, pass include='*'."
)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The arguments of `convert`, checked. A layer is given as its paths, of which a shared one has several."""

    recipes: tuple[tuple[Pattern, Recipe], ...]
    include: tuple[Pattern, ...] | None
    exclude: tuple[Pattern, ...]
    health: bool
    backend: str
    for_speed: bool = False  # It converts for training, so matmuls that would be slower may be left alone.
    scoped: frozenset[Pattern] = frozenset()  # These patterns are over named scopes, and not over paths.

    @classmethod
    def of(
        cls,
        recipe: Recipes,
        include: Patterns,
        exclude: Patterns,
        health: bool = False,
        backend: str = "auto",
        for_speed: bool = False,
    ) -> "Selection":
        by_pattern = recipe if isinstance(recipe, Mapping) else {"*": recipe}
        recipes = tuple(zip(_listed(by_pattern, "recipe"), map(as_recipe, by_pattern.values()), strict=True))
        included = None if include is None else _listed(include, "include")
        if included == () or not recipes:
            raise ValueError(f"{'include' if recipes else 'recipe'} is empty, so it selects no layer. Leave it out.")
        return cls(
            recipes,
            included,
            _listed(exclude, "exclude"),
            bool(health),
            checked_name(backend),
            for_speed and not included,
        )

    @property
    def has_state(self) -> bool:
        return self.health or any(history_len(recipe) for _, recipe in self.recipes)

    def with_scopes(self, paths: Collection[str]) -> "Selection":
        """With each pattern that matches none of these paths taken as a pattern over named scopes."""
        patterns = *(self.include or ()), *self.exclude, *(pattern for pattern, _ in self.recipes)
        scoped = frozenset(pattern for pattern in patterns if not any(_matches(pattern, path) for path in paths))
        return dataclasses.replace(self, scoped=scoped)

    def choose(
        self,
        *paths: str,
        precision: lax.PrecisionLike = None,
        contraction: int = SHORTEST_CONTRACTION,
        is_outpaced: bool = False,
        scope: str = "",
        sensitive: str | None = None,
    ) -> Recipe | str:
        """The matmul's recipe, or why it has none.

        Args:
            contraction: Given for a weight that may not be a layer's.
            is_outpaced: The matmul would not gain from FP8, and others of its model would.
            sensitive: Why it stays in 16 bits unless it is named.
        """

        def names_for(pattern: Pattern) -> tuple[str, ...]:
            return (scope,) if pattern in self.scoped else paths

        def hits(pattern: Pattern) -> bool:
            return any(_matches(pattern, name) for name in names_for(pattern))

        if excluding := next(filter(hits, self.exclude), None):
            return f"excluded by {excluding!r}"
        if self.include is not None and not any(map(hits, self.include)):
            return "not included"
        naming = (*(self.include or ()), *(pattern for pattern, _ in self.recipes if pattern != "*"))
        is_named = any(_names(pattern, name) for pattern in naming for name in names_for(pattern))
        if _is_algorithm(precision):
            return "asks for a dot algorithm; to convert it, use Precision.HIGHEST and name it in include="
        if _is_highest(precision) and not is_named:
            return "asks for Precision.HIGHEST; to convert it, name it in include="
        if sensitive and not is_named:
            return sensitive
        # Such a product with an array that is no layer's kernel is often not a projection, as with RoPE's frequencies.
        is_layer = all(path.rpartition("/")[2] == "kernel" for path in paths)
        if contraction < SHORTEST_CONTRACTION and not (is_named or is_layer):
            return f"a contraction of {contraction}, shorter than {SHORTEST_CONTRACTION}"
        if is_outpaced and self.for_speed and not any(map(hits, naming)):
            return TOO_SMALL
        return next((recipe for pattern, recipe in self.recipes if hits(pattern)), "no recipe's pattern matches it")

    def check(self, layers: Collection[str], other_modules: Collection[str]) -> None:
        """Refuses a pattern that matches nothing. It is no mistake to exclude a module that multiplies nothing."""
        selecting = [*(self.include or ()), *(pattern for pattern, _ in self.recipes if pattern != "*")]
        for patterns, paths in ((selecting, layers), (self.exclude, [*layers, *other_modules])):
            for pattern in patterns:
                if not any(_matches(pattern, path) for path in paths):
                    raise ValueError(
                        f"The pattern {pattern!r} matches no layer. Use a glob over whole parts of a path, such as "
                        f"'blocks/*/mlp', or re.compile(...). The layers are: {', '.join(layers) or 'none'}."
                    )


def why_not_dtypes(*dtypes: DTypeLike | None) -> str | None:
    """Why a matmul with these operands and this result cannot be quantized, whoever asks for it."""
    for dtype in (jnp.dtype(dtype) for dtype in dtypes if dtype is not None):
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
            name = "integers" if jnp.issubdtype(dtype, jnp.integer) else dtype.name
            return f"multiplies {name}, and only real floats of 16 bits or more are quantized"
    return None


def _is_algorithm(precision: lax.PrecisionLike) -> bool:
    is_preset = isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    return is_preset or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)


def _is_highest(precision: lax.PrecisionLike) -> bool:
    """Whether either operand asks for full float32, as a router's does."""
    precisions = precision if isinstance(precision, tuple | list) else (precision,)
    return any(each is not None and lax.Precision(each) == lax.Precision.HIGHEST for each in precisions)


def _matches(pattern: Pattern, path: str) -> bool:
    """A glob matches any run of whole parts of the path; with a leading slash, only a run from the top."""
    if isinstance(pattern, re.Pattern):
        return pattern.search(path) is not None
    return fnmatch.fnmatchcase(f"/{path}/", f"{'' if pattern.startswith('/') else '*'}/{pattern.strip('/')}/*")


def _names(pattern: Pattern, path: str) -> bool:
    """Whether a pattern picks the matmul by its own name, and not as one of all that lie in a module."""
    for name in (path, path.removesuffix("/kernel")):  # `autocast` knows a layer by the path of its kernel.
        sibling = "".join(name.rpartition("/")[:2]) + "\0"
        if _matches(pattern, name) and not (name and _matches(pattern, sibling)):
            return True
    return False


def _listed(patterns: Patterns, name: str) -> tuple[Pattern, ...]:
    if patterns is None:
        return ()
    listed = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    for pattern in listed:
        if not isinstance(pattern, str | re.Pattern) or not pattern:
            raise TypeError(f"{name} takes patterns over layer paths, such as 'blocks/*/mlp', not {pattern!r}.")
    return listed  # type: ignore[return-value]
