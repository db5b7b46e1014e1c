"""The two collections of our Linen layers, and how they get through a transform that does not name them.

`nn.scan`, `nn.vmap` and `nn.RNN` pass on only the collections that they are told of. So inside a converted model, our
variables travel among the "params", beside each kernel, and are stacked or broadcast just as the kernel is.
"""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from flax.core import meta
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from .._layers import flax_private
from .._quant.recipes import Recipe, history_len
from .._quant.state import SCALES_NAME, ScaleState, init_state

FROZEN = "fp8_frozen"
_COLLECTIONS = ("params", SCALES_NAME, FROZEN)
_FROZEN_PREFIX = f"{FROZEN}:"
_among_params = contextvars.ContextVar("fp8jax_among_params", default=False)


class _Carried(struct.PyTreeNode, meta.AxisMetadata[Array]):
    """Scale state that keeps its stacking axes first, whichever axis a transform stacks the parameters along."""

    value: Array  # [..., 3 * width]: a vector, which wrappers such as nn.SpectralNorm leave alone

    @classmethod
    def of(cls, scales: Array) -> "_Carried":
        return cls(scales.reshape(*scales.shape[:-2], -1))

    def unbox(self) -> Array:
        return self.value

    def scales(self) -> Array:
        return self.value.reshape(*self.value.shape[:-1], 3, -1)

    def replace_boxed(self, val: Any) -> Any:
        return _Carried(val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> "_Carried":
        return _Carried(jnp.moveaxis(self.value, index, 0))

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "_Carried":
        return _Carried(jnp.moveaxis(self.value, 0, index))


def scale_state(layer: nn.Module, recipe: Recipe, health: bool) -> ScaleState | None:
    if not (health or history_len(recipe)):
        return None
    if not _among_params.get():
        _refuse_norms(layer)
    if not any(layer.has_variable(collection, SCALES_NAME) for collection in ("params", SCALES_NAME)):
        fresh = init_state(recipe).fp8_scales
        if _among_params.get() and layer.is_mutable_collection("params"):
            layer.put_variable("params", SCALES_NAME, _Carried.of(fresh))
        elif layer.is_mutable_collection(SCALES_NAME):
            layer.put_variable(SCALES_NAME, SCALES_NAME, fresh)
        else:
            raise ValueError(
                f"The layer at /{'/'.join(layer.path)} keeps scale state, but the collection {SCALES_NAME!r} has none "
                f"for it. Pass all that model.init returns: model.apply({{'params': params, {SCALES_NAME!r}: "
                f"variables[{SCALES_NAME!r}]}}, ...). Under nn.scan, nn.vmap or nn.RNN, name the collection wherever "
                "'params' is named, or wrap the model in fp8jax.linen.convert, which does that for you."
            )
    carried: Any = layer.get_variable("params", SCALES_NAME)
    return ScaleState(layer.get_variable(SCALES_NAME, SCALES_NAME) if carried is None else carried.scales(), recipe)


def _refuse_norms(layer: nn.Module) -> None:
    """WeightNorm and SpectralNorm rewrite every collection. Only a converted model can hide scale state from them."""
    for module in flax_private.running_modules():
        if isinstance(module, nn.WeightNorm | nn.SpectralNorm):
            path = "/".join([*layer.path[len(module.layer_instance.path) - 1 :], SCALES_NAME])
            names = getattr(module, "variable_filter", None)
            if not names or any(name in path for name in names):
                raise ValueError(
                    f"{type(module).__name__} would normalize the scale state of the layer at /{'/'.join(layer.path)}. "
                    "Use a stock layer there, and fp8jax.linen.convert, or a recipe without state."
                )


def frozen_variable(layer: nn.Module, name: str) -> Any:
    return meta.unbox(layer.get_variable("params", _FROZEN_PREFIX + name, layer.get_variable(FROZEN, name)))


def is_ours(name: str) -> bool:
    """Whether an entry among the "params" belongs to one of our collections."""
    return name == SCALES_NAME or name.startswith(_FROZEN_PREFIX)


def with_collections_among_params(method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`method(module, *args, **kwargs)`."""
    if _among_params.get():
        return method(module, *args, **kwargs)
    token = _among_params.set(True)
    try:
        return nn.map_variables(method, _COLLECTIONS, _merged, _separated, mutable=True)(module, *args, **kwargs)
    finally:
        _among_params.reset(token)


def _merged(collections: Mapping[str, Any]) -> dict[str, Any]:
    merged = {}
    for (collection, *path), value in flatten_dict(dict(collections)).items():
        if collection == "params":
            merged[collection, *path] = value
        elif collection == FROZEN:
            merged["params", *path[:-1], _FROZEN_PREFIX + path[-1]] = value
        else:
            merged["params", *path] = _Carried.of(value)
    return unflatten_dict(merged)


def _separated(collections: Mapping[str, Any]) -> dict[str, Any]:
    separated = {}
    for path, value in flatten_dict(dict(collections)).items():
        if isinstance(value, _Carried):
            separated[SCALES_NAME, *path[1:]] = value.scales()
        elif path[-1].startswith(_FROZEN_PREFIX):
            separated[FROZEN, *path[1:-1], path[-1].removeprefix(_FROZEN_PREFIX)] = value
        else:
            separated[path] = value
    return unflatten_dict(separated)
