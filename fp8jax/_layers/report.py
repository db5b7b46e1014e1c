"""What a conversion did with each layer."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Self

from .._quant.recipes import Recipe
from .._transforms.table import table_text
from .geometry import Geometry

AUTOCAST = "fp8jax.autocast(fn) converts the matmuls of any function, whoever holds the weights."
ATTENTION = "attention scores stay in 16 or 32 bits"
_MULTIPLIED = ("kernel", "embedding", "lora_a", "lora_b")  # the matrices of Flax's own layers
_LARGE, _LARGE_SHARE = 2**20, 0.05


@dataclasses.dataclass(frozen=True)
class Layer:
    """One row of a report."""

    path: str
    kind: str  # the name of its class
    recipe: str | None  # None if it does not multiply in FP8
    why: str
    too_narrow: bool = False  # estimated to gain little or nothing on an H100
    error: float | None = None  # from `freeze`

    @classmethod
    def with_recipe(cls, path: str, kind: str, recipe: Recipe, geometry: Geometry | None, why: str) -> "Layer":
        if not recipe.uses_fp8:
            return cls(path, kind, None, "its recipe quantizes no GEMM")
        return cls(path, kind, recipe.name, why, geometry is not None and geometry.too_narrow)


class Report(tuple[Layer, ...]):
    """A row for each layer that multiplies. It prints as a table."""

    _kernels: Mapping[str, int]
    _weights: int

    def __new__(cls, rows: Iterable[Layer] = (), kernels: Mapping[str, int] | None = None, weights: int = 0) -> Self:
        """`kernels` has the size of each layer's kernel by path, and `weights` is the size of the whole model."""
        report = super().__new__(cls, rows)
        report._kernels, report._weights = kernels or {}, weights
        return report

    def with_rows(self, rows: Iterable[Layer]) -> "Report":
        return Report(rows, self._kernels, self._weights)

    @property
    def weight_share(self) -> float:
        """The share of all the model's weights that lies in the kernels of its FP8 layers."""
        return sum(self._kernels.get(path, 0) for path in self.converted) / max(self._weights, 1)

    @property
    def converted(self) -> dict[str, str]:
        """The name of the recipe of each FP8 layer, by path."""
        return {layer.path: layer.recipe for layer in self if layer.recipe}

    @property
    def skipped(self) -> dict[str, str]:
        """Why each other layer is not in FP8, by path."""
        return {layer.path: layer.why for layer in self if not layer.recipe}

    @property
    def errors(self) -> dict[str, float]:
        """The relative L2 error of each layer that `freeze` measured, by path."""
        return {layer.path: layer.error for layer in self if layer.error is not None}

    def __repr__(self) -> str:
        rows = []
        for layer in self:
            error = "" if layer.error is None else f"{layer.error:.4f}"
            why = f"{layer.why}; too narrow to be faster than BF16" if layer.too_narrow else layer.why
            rows.append((layer.path or "/", layer.kind, layer.recipe or "none", error, why))
        table = table_text(("layer", "kind", "recipe", "error", "why"), rows)
        counts = f"{len(self.converted)} of {len(self)} layers multiply in FP8."
        return f"{table}\n{counts} Their kernels are {self.weight_share:.1%} of the weights."


def why_left_alone(module: object, matrices: Iterable[str]) -> str | None:
    """What to report of a module that is no stock layer, and holds the matrices with these names. None if nothing."""
    package = type(module).__module__
    if package.startswith("flax.nnx.bridge"):
        return "wraps a module of Flax's other API, which needs that API's own convert"
    if package.partition(".")[0] in ("flax", "fp8jax"):  # A norm's vectors look like matrices once they are stacked.
        matrices = [name for name in matrices if name in _MULTIPLIED]
    return f"holds {names} outside any stock layer" if (names := ", ".join(matrices)) else None


def is_large(missed: int, weights: int) -> bool:
    """Whether matrices with so many elements are worth a warning, in a model with so many."""
    return missed > 0 and missed >= min(_LARGE, _LARGE_SHARE * weights)


def shortfall(missed: Mapping[str, str], converted_any: bool) -> str | None:
    """The warning for a conversion that reached nothing, or left out the layers `missed`, each with its reason."""
    listed = "; ".join(f"/{path} ({why})" for path, why in list(missed.items())[:6])
    listed += f"; and {len(missed) - 6} more" if len(missed) > 6 else ""
    problems = [] if converted_any else ["fp8jax converted no layer."]
    if missed:
        problems += [f"fp8jax cannot convert these layers, which stay in 16 or 32 bits: {listed}."]
        problems += ["To accept that, name them in exclude=."]
    return " ".join([*problems, AUTOCAST]) if problems else None
