"""Converting the layers of an NNX model in place, by changing their class."""

import functools
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .._layers import flax_private
from .._layers.report import ATTENTION, Layer, Report, is_large, shortfall, why_left_alone
from .._layers.site import why_not_convertible
from .._quant.recipes import Recipe, as_recipe
from .._quant.state import SCALES_NAME
from .._transforms.explain import explain
from .._transforms.selection import NONE_GAINS, Patterns, Recipes, Selection
from ._linear import DROP_INS, DropIn
from ._projection import Projection, Scales


def convert(
    model: nnx.Module,
    recipe: Recipes = None,
    include: Patterns = None,
    exclude: Patterns = None,
    health: bool = False,
    *,
    backend: str = "auto",
) -> Report:
    """Makes each `Linear`, `LinearGeneral`, `Einsum` and `Conv` of `model` multiply in FP8, in place.

    Parameters keep their paths, values and shardings. A layer that is in FP8 already gets the new recipe.

    Args:
        model: Any NNX module.
        recipe: A recipe or its name, or a dict of them by pattern, in which the first match wins.
        include: Patterns of the layers to convert; all by default. A pattern is a glob that matches whole parts of a
            path, such as "mlp" or "blocks/*/attention", or a compiled regular expression.
        exclude: Patterns of layers to leave as they are.
        health: Keep scale state under any recipe, for `fp8jax.health`.
        backend: "auto", "mosaic", "triton" or "xla".

    Returns:
        A report of each layer that was converted, each that was left alone, and why. If that is none, or large
        matrices are out of reach, it also warns. Unless `include` names it, a layer stays as it is if it has
        `precision=HIGHEST`, or is too small to gain from FP8 while others gain. If none gains, all are converted, with
        a warning.

    >>> convert(nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0)), "block").skipped
    {'lora': 'holds lora_a, lora_b outside any stock layer'}
    """
    selection = Selection.of(recipe, include, exclude, health, backend, for_speed=True)
    # A refusal must not leave the model half converted, so a copy goes first.
    in_fp8 = [row for row in apply_selection(nnx.clone(checked_model(model)), selection) if row.recipe]
    narrow = {row.path for row in in_fp8 if row.too_narrow}
    some_gain = len(narrow) < len(in_fp8)
    report = apply_selection(model, selection, narrow if some_gain else ())
    warn_of_shortfall(model, selection, report)
    if narrow and not some_gain and selection.for_speed:
        warnings.warn(NONE_GAINS, stacklevel=2)
    return report


def revert(model: nnx.Module) -> None:
    """Undoes `convert` and `freeze`, in place. The fused layers, which have no stock twin, get the recipe "bf16"."""
    for layer, _ in modules_of(checked_model(model)):
        if isinstance(layer, Projection):
            layer._thaw()
            layer._use_fp8("bf16", "auto", health=False)
            layer._drop("kernel_copies")
        if isinstance(layer, DropIn) and (stock := _stock_class(type(layer))):
            layer._drop("recipe", "backend")
            object.__setattr__(layer, "__class__", stock)


def apply_selection(model: nnx.Module, selection: Selection, outpaced: Collection[str] = ()) -> Report:
    rows: list[Layer] = []
    listed: list[str] = []
    others: list[str] = []
    for module, paths in modules_of(model):
        row = _converted(module, paths, selection, paths[0] in outpaced)
        rows += [row] if row else []
        (listed if row else others).extend(paths)
    selection.check(listed, others)
    _refuse_normalized_state(model)
    return report_of(model, rows)


def report_of(model: nnx.Module, rows: Iterable[Layer]) -> Report:
    layers = [(paths[0], layer) for layer, paths in modules_of(model) if isinstance(layer, Projection)]
    shared_once = {id(layer._stored_kernel()): (path, _size(layer._stored_kernel())) for path, layer in layers}
    frozen = sum(_size(layer.kernel_data) for _, layer in layers if hasattr(layer, "kernel_data"))
    return Report(rows, dict(shared_once.values()), _weights(model) + frozen)


def warn_of_shortfall(model: nnx.Module, selection: Selection, report: Report) -> None:
    modules, missed, size = modules_of(model), {}, 0
    for module, paths in modules:
        is_stock = isinstance(module, tuple(DROP_INS)) and not _obstacle(module)
        if is_stock or isinstance(module, Projection | nnx.Embed | nnx.LoRA) or paths[0] not in report.skipped:
            continue
        matrices = [value for _, value in attributes(module) if isinstance(value, nnx.Param) and _is_matrix(value)]
        if matrices and isinstance(selection.choose(*paths), Recipe):
            missed[paths[0]], size = report.skipped[paths[0]], size + _size(matrices)
    # To exclude every layer is a choice.
    accounted_for = bool(selection.exclude) or any(isinstance(module, Projection) for module, _ in modules)
    if message := shortfall(missed if is_large(size, _weights(model)) else {}, accounted_for):
        warnings.warn(message, stacklevel=3)


def _refuse_normalized_state(model: nnx.Module) -> None:
    for wrapper, paths in modules_of(model):
        if isinstance(wrapper, nnx.WeightNorm):
            states = nnx.to_flat_state(nnx.state(wrapper.layer_instance, Scales))
            if any(wrapper.variable_filter(*state) for state in states):
                raise ValueError(
                    f"The WeightNorm at /{paths[0]} would normalize scale state. Leave {SCALES_NAME} out of its "
                    "variable_filter, or use a recipe without state."
                )


def _weights(model: nnx.Module) -> int:
    return _size([node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)])


def _size(tree: Any) -> int:
    return sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(tree))


def checked_model(model: Any) -> nnx.Module:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an NNX module, not a {type(model).__name__}. For Linen, see fp8jax.linen.")
    return model


def modules_of(model: nnx.Module) -> list[tuple[Any, list[str]]]:
    """Each module once, with all of its paths."""
    modules: dict[int, tuple[Any, list[str]]] = {}

    def visit(module: Any, path: str, ancestors: frozenset[int]) -> None:
        modules.setdefault(id(module), (module, []))[1].append(path)
        for name, child in attributes(module):
            if isinstance(child, nnx.Pytree) and id(child) not in ancestors:
                visit(child, f"{path}/{name}" if path else name, ancestors | {id(child)})

    visit(model, "", frozenset({id(model)}))
    return list(modules.values())


def row_of(module: Any, path: str) -> Layer | None:
    """The report's row for a module that is left as it is."""
    if isinstance(module, Projection):
        return _fp8_row(module, path, "in FP8 already")
    if isinstance(module, nnx.MultiHeadAttention):
        return Layer(path, type(module).__name__, None, ATTENTION)
    if isinstance(module, tuple(DROP_INS)):
        return Layer(path, type(module).__name__, None, _obstacle(module) or "not converted")
    matrices = [name for name, value in attributes(module) if isinstance(value, nnx.Param) and _is_matrix(value)]
    why = why_left_alone(module, matrices)
    return Layer(path, type(module).__name__, None, why) if why else None


def _converted(module: Any, paths: list[str], selection: Selection, is_outpaced: bool) -> Layer | None:
    is_ours = isinstance(module, Projection)
    if not is_ours and (not isinstance(module, tuple(DROP_INS)) or _obstacle(module)):
        return row_of(module, paths[0])
    choice = (
        selection.choose(*paths)
        if is_ours
        else selection.choose(*paths, precision=module.precision, is_outpaced=is_outpaced)
    )
    if not isinstance(choice, Recipe):
        return row_of(module, paths[0]) if is_ours else Layer(paths[0], type(module).__name__, None, choice)
    why = f"was {as_recipe(module.recipe).name}" if is_ours and module.recipe != choice else "converted"
    if not is_ours:
        object.__setattr__(module, "__class__", _fp8_class(module.__class__))
    module._use_fp8(choice, selection.backend, selection.health)
    return _fp8_row(module, paths[0], f"{why}; shared with {', '.join(paths[1:])}" if paths[1:] else why)


def _fp8_row(layer: Projection, path: str, why: str) -> Layer:
    others = [name for name, value in attributes(layer) if isinstance(value, nnx.Param) and _is_matrix(value)]
    if held := why_left_alone(layer, [name for name in others if name not in ("kernel", "bias", "scale")]):
        why += f", but {held}"
    return Layer.with_recipe(path, type(layer).__name__, as_recipe(layer.recipe), layer._geometry(), why)


def _obstacle(layer: Any) -> str | None:
    if taken := [name for name in ("recipe", "backend", "input_scale", "probe") if hasattr(layer, name)]:
        return f"has its own attribute {taken[0]}"
    if reason := why_not_convertible(layer):
        return reason
    if _bypasses_stock_call(layer):
        return f"{type(layer).__name__}.__call__ does not go through super().__call__"
    return None


def _bypasses_stock_call(layer: Any) -> bool:
    """Whether a subclass's own `__call__`, traced on one row, multiplies without reaching the stock layer's."""
    if any(type(layer).__call__ is stock.__call__ for stock in DROP_INS):
        return False
    twin = nnx.clone(layer)
    object.__setattr__(twin, "__class__", _fp8_class(layer.__class__))
    twin._use_fp8("bf16", "xla", health=False)
    geometry = twin._geometry()
    x = jax.ShapeDtypeStruct((1, *(geometry.shape[axis] for axis in geometry.contracting)), jnp.float32)
    try:
        return not any(row.recipe for row in explain(twin, x))
    except Exception:  # It takes other arguments. If it does bypass ours, it runs unchanged, and `explain` shows that.
        return False


@functools.cache
def _fp8_class(cls: Any) -> type:
    """For a subclass, our layer goes between it and the stock layer, where its `super().__call__` arrives."""
    if cls in DROP_INS:
        return DROP_INS[cls]
    ours = next(DROP_INS[base] for base in cls.__mro__ if base in DROP_INS)

    def reduce(layer: Any) -> Any:  # pickle cannot find this class by its name
        return _blank, (cls,), vars(layer)

    namespace = {"__module__": cls.__module__, "_converted_from": cls, "__reduce__": reduce}
    return flax_private.nnx_subclass(cls, (cls, ours), namespace)


def _blank(cls: type) -> Any:
    return object.__new__(_fp8_class(cls))


def _stock_class(cls: type) -> type | None:
    """None for a user's own subclass of our layers."""
    return vars(cls).get("_converted_from") or next((stock for stock, ours in DROP_INS.items() if ours is cls), None)


def attributes(module: Any) -> Iterator[tuple[str, Any]]:
    def is_leaf(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    for name, value in vars(module).items():
        for keys, leaf in jax.tree.leaves_with_path(value, is_leaf=is_leaf):
            yield "/".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in keys)]), leaf


def _is_matrix(parameter: Any) -> bool:
    return any(len(getattr(leaf, "shape", ())) > 1 for leaf in jax.tree.leaves(parameter))
