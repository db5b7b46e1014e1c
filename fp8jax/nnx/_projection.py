"""What every FP8 layer has: a kernel, a recipe, and scale state where the recipe or `health` needs it."""

from collections.abc import Iterator
from typing import Any, TypeVar

from flax import nnx
from jax import Array

from .. import _tally as tally
from .._backends.select import checked_name
from .._operands import Prepared
from .._prepare import prepare as prepare_weight
from .._recipes import Recipe, as_recipe, history_len
from .._state import ScaleState, init_state

Model = TypeVar("Model")


class Scales(nnx.Variable[Array]):
    """A layer's scale state, as one float32 array. It is not a `Param`."""

    @property
    def amax_history(self) -> Array:
        """[..., 3, history_len], for input, kernel and gradient. The newest entry is first, and 0 is empty."""
        return tally.amax_history(self[...])


class KernelCopies(nnx.Variable[Any]):
    """The FP8 copies of a kernel, in a module that `prepare` returned."""


trainable = (nnx.Param, Scales)


class Projection(nnx.Module):
    """The base of the layers that multiply by a `kernel` in FP8. `recipe` and `backend` may be set at any time."""

    kernel: Any
    recipe: Recipe
    backend: str

    def _use_fp8(self, recipe: Recipe | str | None, backend: str, health: bool) -> None:
        self.recipe, self.backend = as_recipe(recipe), checked_name(backend)
        if health or history_len(self.recipe):
            self.fp8_scales = Scales(init_state(self.recipe).fp8_scales)

    @property
    def scale_state(self) -> ScaleState | None:
        """The layer's state as the functional API has it."""
        scales = getattr(self, "fp8_scales", None)
        return None if scales is None else ScaleState(scales[...], as_recipe(self.recipe))

    def _weight(self) -> Any:
        kernel, held = self.kernel[...], getattr(self, "kernel_copies", None)
        if held is None:
            return kernel
        stub = held.get_value()
        return Prepared(kernel, stub.copies, stub.recipe, stub.spec)

    def _fp8_options(self) -> dict[str, Any]:
        return {"recipe": self.recipe, "state": self.scale_state, "backend": self.backend}

    def _contracts_first_axis(self) -> bool:
        """Whether the layer multiplies `_weight()` as it is, along its first axis."""
        return True


def projections(module: Any) -> Iterator[Projection]:
    return (node for _, node in nnx.iter_graph(module) if isinstance(node, Projection))


def prepare(module: Model) -> Model:
    """A copy of `module` whose kernels are quantized already, for the microbatches of one optimizer step.

    Differentiate `trainable` of the copy, and apply the gradients to `module`. Prepare again after each update. For
    layers that are stacked along their first axis, call it under `nnx.vmap` or `nnx.scan`.
    """
    prepared = nnx.clone(module)
    for layer in projections(prepared):
        if layer._contracts_first_axis() and as_recipe(layer.recipe).uses_fp8:
            weight = prepare_weight(layer.kernel[...], layer.recipe, backend=layer.backend)
            layer.kernel_copies = KernelCopies(Prepared(None, weight.copies, weight.recipe, weight.spec))  # type: ignore[arg-type]
    return prepared
