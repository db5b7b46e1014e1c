"""Every use of Flax's private names. A new release of Flax can break this file, and should break no other."""

import inspect
from collections.abc import Callable
from typing import Any

from flax import linen as nn


def nnx_subclass(cls: Any, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    """A class with the name of `cls`, which is a pytree only if `cls` is."""
    return type(cls)(cls.__name__, bases, namespace, pytree=cls._pytree__is_pytree)


def module_methods(cls: type) -> list[tuple[str, Any]]:
    """The methods that Linen has wrapped, to run them in a module's scope."""
    methods = inspect.getmembers_static(cls, inspect.isfunction)
    return [(name, method) for name, method in methods if hasattr(method, "method_handler_wrapped")]


def hook_module(subclass: Any, run: Callable[..., Any], adopt: Callable[[Any, Any], None]) -> None:
    """Sends the methods of a Linen class through `run(method, module, name, *args, **kwargs)`, even one that is taken
    from its base, as in `apply(..., method=Model.encode)`. `adopt(module, value)` sees each attribute once it is bound.
    """
    base = subclass.__base__

    def call_wrapped_method(self: Any, method: Any, args: Any, kwargs: Any) -> Any:
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            return base._call_wrapped_method(module, method, args, kwargs)

        return run(call, self, getattr(method, "__name__", ""), *args, **kwargs)

    def register_submodules(self: Any, name: str, value: Any) -> None:
        base._register_submodules(self, name, value)
        adopt(self, vars(self)[name])

    subclass._call_wrapped_method, subclass._register_submodules = call_wrapped_method, register_submodules


def key_traces_by(module: Any, key: Any) -> None:
    """`nn.jit` keys its traces by the scope's flags, so this keeps it from reusing a trace of the stock model."""
    if module.scope is not None:
        module.scope.flags = {**module.scope.flags, "fp8jax": key}


def einsum_bias_shapes(layer: Any, subscripts: str, inputs: Any, kernel: Any) -> tuple[Any, Any]:
    """The shape in which `nn.Einsum` stores its bias, and that in which it adds it."""
    return layer._get_bias_shape(subscripts, inputs, kernel)


def maps_a_variable(context: Any) -> bool:
    """Whether an intercepted method is that of `nn.WeightNorm` or `nn.SpectralNorm` which takes `(path, variable)`."""
    is_norm = isinstance(context.module, nn.WeightNorm | nn.SpectralNorm)
    return is_norm and context.method_name in ("_l2_normalize", "_spectral_normalize")


def running_modules() -> list[Any]:
    """The Linen modules whose methods are running."""
    return nn.module._context.module_stack
