"""What every FP8 layer has: a kernel, a recipe, and scale state where the recipe or `health` needs it."""

from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from .._backends.select import checked_name
from .._layers.freezing import laid_out
from .._layers.geometry import Geometry
from .._layers.site import Site
from .._ops.prepare import prepare as prepare_weight
from .._ops.prepare import with_amax
from .._quant import tally
from .._quant.blocks import scale_shape
from .._quant.operand import Prepared
from .._quant.qarray import QArray, full_block
from .._quant.recipes import Recipe, as_recipe, for_layers, history_len
from .._quant.state import SCALES_NAME, ScaleState, adapt_state, init_state

Model = TypeVar("Model")


class Scales(nnx.Variable[Array]):
    """A layer's scale state, as one float32 array. It is not a `Param`."""

    @property
    def amax_history(self) -> Array:
        """[..., 3, history_len], for input, kernel and gradient. The newest entry is first, and 0 is empty."""
        return tally.amax_history(self[...])


class Frozen(nnx.Variable[Array]):
    """The FP8 data or a scale of a frozen layer. It is not a `Param`."""


class Probed(nnx.Variable[Any]):
    """The probe of a layer in a model that `freeze` calibrates."""


class KernelCopies(nnx.Variable[Prepared]):
    """The FP8 copies of a kernel, in a module that `prepare` returned."""


class KernelAmax(nnx.Variable[Array]):
    """The exact amax of a kernel, which the trainer takes from the pass that updated the kernel."""


# `nnx.bridge.ToNNX` gives a Linen layer's scale state a type of its own.
trainable = (nnx.Param, nnx.Any(Scales, nnx.PathContains(SCALES_NAME)))


class Projection(nnx.Module):
    """The base of the layers that multiply by a `kernel` in FP8. `recipe` and `backend` may be set at any time.

    So may `adapter`, a module that takes the kernel's input and the product, and returns the product to go on with.
    """

    adapter: Any
    kernel: Any
    kernel_amax: KernelAmax
    kernel_copies: KernelCopies
    probe: Probed
    recipe: Recipe
    backend: str
    _is_in_mlp = False

    @property
    def scale_state(self) -> ScaleState | None:
        """The layer's state as the functional API has it."""
        scales = getattr(self, "fp8_scales", None)
        return None if scales is None else ScaleState(scales[...], as_recipe(self.recipe))

    @property
    def frozen_kernel(self) -> QArray | None:
        """The kernel of a frozen layer, which has the variables `kernel_data` and `kernel_scale` in its place."""
        if not hasattr(self, "kernel_data"):
            return None
        return QArray(self.kernel_data.get_value(), self.kernel_scale.get_value(), *self._frozen_as)

    def freeze_kernel(self, kernel: QArray, input_scale: Array | float | None = None) -> None:
        """Replaces the kernel with one that is in FP8 already, such as one read from a file.

        Args:
            kernel: Of the shape of the present kernel. In a stack of layers, each has scales of its own.
            input_scale: Casts the input with this scale (one for each layer of a stack), and not by its amax.
        """
        old, rank = self._stored_kernel(), len(self._geometry().shape)
        stack = self._stack_shape()
        if not isinstance(kernel, QArray) or kernel.shape != old.shape:
            found = f"one of shape {kernel.shape}" if isinstance(kernel, QArray) else f"a {type(kernel).__name__}"
            raise ValueError(f"The kernel must be a QArray of shape {old.shape}, not {found}.")
        block = full_block(kernel.block, kernel.ndim)[-rank:]
        if kernel.scale.shape != (expected := stack + scale_shape(old.shape[-rank:], block)):
            raise ValueError(f"With blocks of {block}, the scale has shape {expected}, not {kernel.scale.shape}.")
        scale = None if input_scale is None else jnp.asarray(input_scale, jnp.float32).reshape(stack)
        if hasattr(self, "kernel") and type(old) is not nnx.Param:
            self._kernel_type = type(old)
        self._drop("kernel", "kernel_copies", "input_scale")
        self.kernel_data, self.kernel_scale = with_metadata(Frozen(kernel.data), old), Frozen(kernel.scale)
        self._lay_out()
        self._frozen_as = (block, jnp.dtype(kernel.orig_dtype))
        if scale is not None:
            self.input_scale = Frozen(scale)

    def _lay_out(self) -> None:
        if hasattr(self, "kernel_data"):
            self.kernel_data.set_raw_value(laid_out(self.kernel_data.get_raw_value(), self._geometry()))

    def _thaw(self) -> None:
        if (frozen := self.frozen_kernel) is not None:
            variable = getattr(self, "_kernel_type", nnx.Param)
            self.kernel = with_metadata(variable(frozen.dequantize(frozen.orig_dtype)), self.kernel_data)
            self._drop("kernel_data", "kernel_scale", "input_scale", "_frozen_as", "_kernel_type")

    def _use_fp8(self, recipe: Recipe | str | None, backend: str, health: bool) -> None:
        self.recipe, self.backend = as_recipe(recipe), checked_name(backend)
        if not (health or history_len(self.recipe)):
            self._drop("fp8_scales")
        elif not hasattr(self, "fp8_scales") or isinstance(self.fp8_scales.get_value(), jax.ShapeDtypeStruct):
            self.fp8_scales: Scales = Scales(_fresh_scales(self.recipe, self._stored_kernel(), self._stack_shape()))
        else:
            self.fp8_scales.set_value(adapt_state(self.fp8_scales[...], self.recipe))

    def _drop(self, *names: str) -> None:
        for name in names:
            if name in vars(self):
                delattr(self, name)

    def _stored_kernel(self) -> Any:
        return self.kernel_data if hasattr(self, "kernel_data") else self.kernel

    def _geometry(self) -> Geometry:
        return Geometry((self.in_features, self.out_features))  # type: ignore[attr-defined]

    def _stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `nnx.vmap` or `nnx.scan` gave the kernel."""
        shape = self._stored_kernel().shape
        axes = self._geometry().stack_axes(shape)
        if axes != tuple(range(len(axes))):
            raise ValueError(
                f"A kernel of shape {shape} is stacked along axes {axes}, but scale state and frozen kernels need the "
                "first. Stack with out_axes=0, or use a recipe without state."
            )
        return shape[: len(axes)]

    def _weight(self) -> Array | QArray | Prepared:
        if (frozen := self.frozen_kernel) is not None:
            return frozen
        kernel, held = self.kernel[...], getattr(self, "kernel_copies", None)
        if held is None and hasattr(self, "kernel_amax"):
            return with_amax(kernel, self.kernel_amax[...], as_recipe(self.recipe))
        return kernel if held is None else held.get_value().with_weight(kernel)

    def _fp8_options(self) -> dict[str, Any]:
        recipe = for_layers(as_recipe(self.recipe), not self._is_in_mlp and self._geometry().may_be_head)
        return {"recipe": recipe, "state": self.scale_state, "backend": self.backend}

    def _site(self) -> Site:
        held = (getattr(self, name).get_value() if hasattr(self, name) else None for name in ("input_scale", "probe"))
        return Site(as_recipe(self.recipe), self.backend, self.scale_state, self._geometry(), *held)

    def _reads_input(self) -> bool:
        return self._site().reads_input or hasattr(self, "adapter")

    def _adapted(self, x: Array, y: Array) -> Array:
        return self.adapter(x, y) if hasattr(self, "adapter") else y

    def _prepared(self) -> Prepared:
        return prepare_weight(self.kernel[...], self.recipe, backend=self.backend)

    def _can_prepare(self) -> bool:
        return hasattr(self, "kernel") and self._geometry().contracting == (0,)


def with_metadata(variable: Any, source: Any) -> Any:
    """Sharding annotations are copied after the variable is made, because making it with them needs a mesh."""
    variable.set_metadata(**source.get_metadata())
    return variable


def _fresh_scales(recipe: Recipe, kernel: Any, stack: tuple[int, ...]) -> Any:
    """State for each layer of a stack, placed as the kernel is."""
    fresh, value = init_state(recipe).fp8_scales, kernel.get_value()
    traced = isinstance(value, jax.core.Tracer)
    sharding = getattr(jax.typeof(value) if traced else value, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        sharding = None if sharding.mesh.empty else sharding.update(spec=jax.P(*tuple(sharding.spec)[: len(stack)]))
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(stack + fresh.shape, fresh.dtype, sharding=sharding)
    fresh = jnp.broadcast_to(fresh, stack + fresh.shape)
    if not isinstance(sharding, jax.NamedSharding):
        return fresh
    if traced:
        return jax.sharding.reshard(fresh, sharding) if any(sharding.spec) else fresh
    return jax.device_put(fresh, sharding)


def projections(module: Any) -> Iterator[Projection]:
    return (node for _, node in nnx.iter_graph(module) if isinstance(node, Projection))


def rewriting_wrappers(model: Any) -> dict[int, Any]:
    """By a layer's id, the wrapper that rewrites its kernel at each call."""
    wrappers = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.WeightNorm | nnx.SpectralNorm)]
    return {id(node): wrapper for wrapper in wrappers for _, node in nnx.iter_graph(wrapper.layer_instance)}


def prepare(module: Model) -> Model:
    """A copy of `module` whose kernels are quantized already, for the microbatches of one optimizer step.

    Differentiate `trainable` of the copy, and apply the gradients to `module`. Prepare again after each update. For
    layers that are stacked along their first axis, call it under `nnx.vmap` or `nnx.scan`.
    """
    prepared = nnx.clone(module)
    rewritten = rewriting_wrappers(prepared)
    for layer in projections(prepared):
        if id(layer) not in rewritten and layer._can_prepare() and as_recipe(layer.recipe).uses_fp8:
            layer.kernel_copies = KernelCopies(layer._prepared().with_weight(None))
    return prepared
