"""Converting a Linen model. It becomes an instance of a subclass whose methods run under our interceptor."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import linen as nn

from .._layers import flax_private
from .._layers.report import Report
from .._transforms.explain import explain
from .._transforms.selection import Patterns, Recipes, Selection
from .._transforms.tracing import Traced
from .._transforms.walker import DATA, Origin, Walker
from ._interception import KERNEL_MARK, Conversion, Findings

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    recipe: Recipes = None,
    include: Patterns = None,
    exclude: Patterns = None,
    health: bool = False,
    *,
    backend: str = "auto",
) -> Model:
    """`model`, with each `Dense`, `DenseGeneral`, `Einsum` and `Conv` multiplying in FP8. It has the same "params".

    The arguments are those of `fp8jax.nnx.convert`, and a layer's path is that of its parameters. Linen makes layers
    only as it runs, so it is `init` or `apply` that refuses a pattern with no match, and warns if no layer is
    converted, or of one that cannot be. `report` lists them all.

    >>> model = convert(nn.Sequential([nn.Dense(8), nn.Dense(2)]), "block", exclude="layers_1")
    >>> report(model, jax.numpy.ones((4, 8))).converted
    {'layers_0': 'block'}
    """
    return with_selection(model, Selection.of(recipe, include, exclude, health, backend, for_speed=True))


def revert(model: Model) -> Model:
    """The model that `convert` was given."""
    return _as_instance_of(_stock_class(model), model)


def report(model: nn.Module, *args: Any, **kwargs: Any) -> Report:
    """Each layer that `model.init(key, *args, **kwargs)` reaches: in FP8 or not, and why. It only traces the model."""
    return findings_of(model, args, kwargs).report()


def with_selection(model: Model, *selections: Selection) -> Model:
    """`model` with further selections, which overrule its own."""
    return _converted(model, Conversion(tuple(dict.fromkeys([*selections, *_selections(model)]))))


def findings_of(model: nn.Module, args: Any, kwargs: Any) -> Findings:
    def traced(findings: Findings) -> Findings:
        watched = _converted(model, Conversion(_selections(model), findings))
        explain(watched.init, jax.random.key(0), *args, **kwargs)  # traces arrays, and passes the rest as they are
        return findings

    # `init` cannot know of larger layers to come, and converts the small ones too. `apply` does know.
    first = traced(Findings())
    return traced(Findings(some_gain=True)) if first.has_large_kernel else first


def rewritten_kernels(model: nn.Module, variables: Any, args: Any, kwargs: Any) -> set[str]:
    """The paths of the FP8 layers that are given anything but their stored kernel, as under `nn.map_variables`."""
    watched = _converted(model, Conversion(_selections(model), Findings()))

    def apply(variables: Any, args: Any, kwargs: Any) -> Any:
        return watched.apply(variables, *args, rngs=jax.random.key(0), mutable=True, **kwargs)

    traced = Traced(apply, (variables, args, kwargs))
    pairs = zip(traced.positions, traced.paths, strict=True)
    origins = [DATA if position else Origin(paths=frozenset([path])) for position, path in pairs]
    rewritten = set()
    for visit in Walker(merges=False).walk(traced.jaxpr.jaxpr, origins).all_visits():
        if visit.eqn.primitive.name == "name" and visit.eqn.params["name"].startswith(KERNEL_MARK):
            path = visit.eqn.params["name"].removeprefix(KERNEL_MARK)
            if visit.inputs[0] != Origin(paths=frozenset([f"params/{path}/kernel".replace("//", "/")])):
                rewritten.add(path)
    return rewritten


def _selections(model: nn.Module) -> tuple[Selection, ...]:
    return vars(type(model)).get("_conversion", Conversion()).selections


def _stock_class(model: Any) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an instance of a Linen module, not {model!r:.80}. For NNX, see fp8jax.nnx.")
    return type(model).__base__ if "_conversion" in vars(type(model)) else type(model)


def _converted(model: Model, conversion: Conversion) -> Model:
    return _as_instance_of(_subclass(_stock_class(model), conversion, False), model)


def _as_instance_of(cls: Any, model: Model) -> Model:
    """It skips the constructor, which inside a compact method would claim a second name."""
    twin = object.__new__(cls)
    vars(twin).update(vars(model))
    return twin


@functools.lru_cache(maxsize=1024)  # equal conversions give equal models, so `jit` does not trace them twice
def _subclass(cls: Any, conversion: Conversion, is_part: bool) -> Any:
    # Under the same name, so that it gets the same automatic name inside another module.
    subclass: Any = type(cls.__name__, (cls,), {"__module__": cls.__module__, "__qualname__": cls.__qualname__})
    subclass._conversion, subclass._is_part = conversion, is_part
    subclass.__init__, subclass.__hash__ = cls.__init__, cls.__hash__
    for name, method in flax_private.module_methods(cls):
        setattr(subclass, name, _intercepted(method, name, conversion))

    def adopt(parent: nn.Module, attribute: Any) -> None:
        """A child can be called without its parent, as in `model.bind(variables).encoder(x)`."""
        for child in jax.tree.leaves(attribute, is_leaf=lambda node: isinstance(node, nn.Module)):
            if isinstance(child, nn.Module) and child.parent is parent and not hasattr(type(child), "_conversion"):
                object.__setattr__(child, "__class__", _subclass(child.__class__, conversion, True))  # type: ignore[arg-type]

    flax_private.hook_module(subclass, conversion.run, adopt)
    # Pickle cannot find this class by its name.
    subclass.__reduce__ = lambda self: (_blank, (cls, conversion, is_part), vars(self))
    return subclass


def _blank(cls: Any, conversion: Conversion, is_part: bool) -> Any:
    return object.__new__(_subclass(cls, conversion, is_part))


def _intercepted(method: Callable[..., Any], name: str, conversion: Conversion) -> Callable[..., Any]:
    """Needed for a class that a transform such as `nn.remat` made, whose methods clone the stock class."""

    @functools.wraps(method)
    def intercepted(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return conversion.run(method, self, name, *args, **kwargs)

    return intercepted
