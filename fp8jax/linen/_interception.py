"""One call of a converted model: Linen's interceptor sends each stock layer through our hooks, and notes the rest."""

import contextvars
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from .._gpus.speedup import TYPICAL_TOKENS, gains_from_fp8
from .._layers import flax_private
from .._layers.geometry import Geometry
from .._layers.report import ATTENTION, Layer, Report, is_large, shortfall, why_left_alone
from .._layers.site import why_not_convertible
from .._quant.recipes import Recipe, as_recipe
from .._quant.state import holds_scales
from .._transforms.selection import NONE_GAINS, Selection
from ._layers import STOCK_LAYERS, DotGeneral, InFP8, call_in_fp8, geometry_of, overridden
from ._variables import FROZEN, frozen_variable, is_ours, with_collections_among_params

_STOCK_CALLS = tuple(inspect.unwrap(layer.__call__) for layer in STOCK_LAYERS)
KERNEL_MARK = "fp8jax kernel of "  # With a layer's path, it names the kernel that the layer was given in a jaxpr.
_KERNELS = ("kernel", "kernel_data")
_current: contextvars.ContextVar["_Call | None"] = contextvars.ContextVar("fp8jax_conversion", default=None)


class Findings:
    """The layers that a call reached, by path."""

    def __init__(self, some_gain: bool = False) -> None:
        self.some_gain = some_gain  # whether it was known beforehand that some layers gain from FP8
        self.has_large_kernel = False  # whether the variables said so afterwards
        self.rows: dict[str, Layer] = {}
        self.kernels: dict[str, tuple[Geometry, Recipe]] = {}  # of the FP8 layers that are not frozen
        self.sizes: dict[tuple[str, str], int] = {}  # of the weights, by their module's path and their name

    def report(self) -> Report:
        kernels = {path: size for (path, name), size in self.sizes.items() if name in _KERNELS}
        # A `DotGeneral` multiplies by the kernel of the layer that it lies in.
        hooks = {row.path: row.path.rpartition("/")[0] for row in self.rows.values() if row.kind == "DotGeneral"}
        kernels |= {path: kernels.get(layer, 0) for path, layer in hooks.items()}
        return Report(self.rows.values(), kernels, sum(self.sizes.values()))


class _Choice(NamedTuple):
    recipe: Recipe
    backend: str
    health: bool


@dataclasses.dataclass(frozen=True)
class Conversion:
    selections: tuple[Selection, ...] = ()  # the newest first
    findings: Findings | None = None  # for a caller that wants them

    def run(self, method: Callable[..., Any], module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """`method(module, *args, **kwargs)`, where `name` is the method's."""
        outer = _current.get()
        if module.scope is None or (outer is not None and outer.conversion == self):
            return method(module, *args, **kwargs)
        call = _Call(self, self.findings or (outer.findings if outer else Findings(self.has_large_kernel(module))))
        flax_private.key_traces_by(module, (self, call.findings.some_gain))
        token = _current.set(call)
        try:
            with nn.intercept_methods(call.intercept):
                has_variables = any(selection.has_state for selection in self.selections) or FROZEN in module.variables
                if has_variables and name != "setup":
                    result = with_collections_among_params(method, module, *args, **kwargs)
                else:
                    result = method(module, *args, **kwargs)
        finally:
            _current.reset(token)
        if name != "setup" and not getattr(module, "_is_part", False):
            # While it initializes, another method may make only some of the layers.
            call.finish(module, saw_all=name == "__call__" or not module.is_initializing())
        return result

    def has_large_kernel(self, module: nn.Module) -> bool:
        """Whether a selected layer of the module gains from FP8. A kernel's two longest axes stand for its matrix."""
        for key, value in flatten_dict(dict(module.variables.get("params", {}))).items():
            if key[-1] == "kernel" and not isinstance(self.choose("/".join((*module.path, *key[:-1]))), str):
                shapes = [np.shape(leaf) for leaf in jax.tree.leaves(value) if np.ndim(leaf) > 1]
                if any(gains_from_fp8(TYPICAL_TOKENS, *sorted(shape)[-2:]) for shape in shapes):
                    return True
        return False

    def choose(self, path: str, precision: lax.PrecisionLike = None, is_outpaced: bool = False) -> _Choice | str:
        """How the layer at `path` multiplies, or why it is left alone."""
        reasons = []
        for selection in self.selections:
            choice = selection.choose(path, precision=precision, is_outpaced=is_outpaced)
            if isinstance(choice, Recipe):
                return _Choice(choice, selection.backend, selection.health)
            reasons.append(choice)
        return reasons[0] if reasons else "not converted"


class _Call:
    def __init__(self, conversion: Conversion, findings: Findings) -> None:
        self.conversion, self.findings = conversion, findings
        self.unreachable: dict[str, str] = {}  # layers with weights, that the user meant to convert
        self.holders: dict[str, list[str]] = {}  # the matrices of other such modules, which matter if they are large
        # Whether a layer was converted, or the user chose to leave some out.
        self.accounted_for = any(selection.exclude for selection in conversion.selections)

    def intercept(self, proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, method = context.module, context.orig_method.func
        if _current.get() is not self or module.scope is None or context.method_name == "setup":
            return proceed(*args, **kwargs)
        if flax_private.maps_a_variable(context) and holds_scales(args[0]):
            return args[1]
        flax_private.key_traces_by(module, (self.conversion, self.findings.some_gain))
        path = "/".join(module.path)
        choice = self.conversion.choose(path)
        if isinstance(module, InFP8) and method.__module__ == InFP8.__module__:
            return self._own_layer(module, path, choice, proceed, args, kwargs)
        if isinstance(module, STOCK_LAYERS) and method in _STOCK_CALLS:
            if isinstance(module, InFP8):
                return proceed(*args, **kwargs)
            is_outpaced = self.findings.some_gain and _is_narrow(module, args, kwargs)
            choice = self.conversion.choose(path, module.precision, is_outpaced)
            return self._stock_layer(module, path, choice, proceed, args, kwargs)
        result = proceed(*args, **kwargs)
        self._other_module(module, path, context.method_name, wanted=not isinstance(choice, str))
        return result

    def finish(self, module: nn.Module, saw_all: bool) -> None:
        findings, variables = self.findings, {name: module.variables.get(name, {}) for name in ("params", FROZEN)}
        flat = flatten_dict(variables)
        paths = {key: "/".join((*module.path, *key[1:-1])) for key in flat}
        for key, value in flat.items():
            if key[0] == "params" or key[-1] in _KERNELS:
                findings.sizes[paths[key], key[-1]] = sum(map(np.size, jax.tree.leaves(value)))
        findings.has_large_kernel = self.conversion.has_large_kernel(module)
        if saw_all:
            layers = dict.fromkeys([*findings.rows, *(paths[key] for key in flat if _is_matrix(flat[key]))])
            for selection in self.conversion.selections:
                selection.check(layers, list(paths.values()))
        if self.conversion.findings is None and self.conversion.selections:
            held = sum(findings.sizes.get((path, name), 0) for path, names in self.holders.items() for name in names)
            if is_large(held, sum(findings.sizes.values())):
                self.unreachable |= {path: findings.rows[path].why for path in self.holders}
            # `nn.jit` may reuse a trace, in which no layer is seen. Initializing sees them all.
            saw_none = module.is_initializing() and saw_all and not self.accounted_for
            if message := shortfall(self.unreachable, not saw_none):
                warnings.warn(message, stacklevel=4)
            in_fp8 = [row for row in findings.rows.values() if row.recipe]
            none_gains = in_fp8 and all(row.too_narrow for row in in_fp8) and not findings.has_large_kernel
            if none_gains and saw_all and self.conversion.selections[0].for_speed:
                warnings.warn(NONE_GAINS, stacklevel=4)

    def _own_layer(self, layer: Any, path: str, choice: _Choice | str, proceed: Any, args: Any, kwargs: Any) -> Any:
        with overridden(layer, **({} if isinstance(choice, str) else choice._asdict())):
            result, recipe = proceed(*args, **kwargs), as_recipe(layer.recipe)
        self._note_fp8(layer, path, recipe, "in FP8 already" if isinstance(choice, str) else "converted", args, kwargs)
        return result

    def _stock_layer(self, layer: Any, path: str, choice: _Choice | str, proceed: Any, args: Any, kwargs: Any) -> Any:
        hook = getattr(layer, "dot_general_cls", None)
        hook = getattr(hook, "func", hook)
        if isinstance(hook, type) and issubclass(hook, DotGeneral):  # which has a row of its own
            return proceed(*args, **kwargs)
        obstacle = why_not_convertible(layer)
        if obstacle or isinstance(choice, str):
            self.findings.rows[path] = Layer(path, type(layer).__name__, None, obstacle or str(choice))
            if obstacle and not isinstance(choice, str):
                self.unreachable[path] = obstacle
            return proceed(*args, **kwargs)
        result = call_in_fp8(layer, *choice, proceed, *args, **kwargs)
        self._note_fp8(layer, path, choice.recipe, "converted", args, kwargs)
        return result

    def _note_fp8(self, layer: Any, path: str, recipe: Recipe, why: str, args: Any, kwargs: Any) -> None:
        geometry, self.accounted_for = None, True
        if (frozen := frozen_variable(layer, "kernel_data")) is not None:
            geometry, why = geometry_of(layer, frozen.shape, *args, **kwargs), "frozen already"
        elif not isinstance(layer, DotGeneral):
            (kernel,) = jax.tree.leaves(layer.get_variable("params", "kernel"))
            geometry = geometry_of(layer, kernel.shape, *args, **kwargs)
            self.findings.kernels[path] = (geometry, recipe)
            if self.conversion.findings is not None:
                checkpoint_name(kernel, KERNEL_MARK + path)
        self.findings.rows[path] = Layer.with_recipe(path, type(layer).__name__, recipe, geometry, why)

    def _other_module(self, module: nn.Module, path: str, method: str, wanted: bool) -> None:
        rows, kind = self.findings.rows, type(module).__name__
        own = module.variables.get("params", {})
        matrices = [name for name, value in own.items() if not is_ours(name) and _is_matrix(value)]
        if path in rows and rows[path].recipe:  # a subclass of a stock layer, which did call it
            held = why_left_alone(module, [name for name in matrices if name not in ("kernel", "bias")])
            if held and held not in rows[path].why:
                rows[path] = dataclasses.replace(rows[path], why=f"{rows[path].why}, but {held}")
        elif isinstance(module, nn.MultiHeadDotProductAttention):
            rows[path] = Layer(path, kind, None, ATTENTION)
        elif (why := why_left_alone(module, matrices)) and (method == "attend" or not isinstance(module, nn.Embed)):
            rows.setdefault(path, Layer(path, kind, None, why))
            if wanted:
                self.holders[path] = matrices


def _is_narrow(layer: Any, args: Any, kwargs: Any) -> bool:
    """Whether a stock layer is too small to gain from FP8. A frozen one is not asked."""
    if frozen_variable(layer, "kernel_data") is not None:
        return False

    def init(*arrays: Any) -> Any:
        token = _current.set(None)
        try:
            return layer.clone(parent=None).init(jax.random.key(0), *arrays, **kwargs)["params"]["kernel"]
        finally:
            _current.reset(token)

    # Before the layer has run under `init`, only a copy of it can tell the shape of its kernel.
    stored = layer.get_variable("params", "kernel")
    (kernel,) = jax.tree.leaves(jax.eval_shape(lambda: init(*args)) if stored is None else stored)
    return geometry_of(layer, kernel.shape, *args, **kwargs).too_narrow


def _is_matrix(value: Any) -> bool:
    return not isinstance(value, Mapping) and any(np.ndim(leaf) > 1 for leaf in jax.tree.leaves(value))
