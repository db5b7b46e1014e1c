"""Post-training quantization of an NNX model, and frozen FP8 weights for fine-tuning."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx
from jax import Array

from .._layers.freezing import Candidate, Probe, check_options, decide
from .._layers.report import Report
from .._quant.recipes import as_recipe
from .._transforms.selection import Patterns, Recipes, Selection
from ._convert import apply_selection, attributes, checked_model, modules_of, report_of, row_of, warn_of_shortfall
from ._projection import Frozen, Probed, Projection, rewriting_wrappers


def freeze(
    model: nnx.Module,
    recipe: Recipes = None,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    calibrate: Callable[[Any], Any] | None = None,
    static: bool = False,
    fit: bool = False,
    keep_worst: int = 0,
) -> Report:
    """Stores the kernels of `model` in FP8, at one byte an element, in place. They are no longer parameters.

    Gradients still pass through to each layer's input, so adapters such as LoRA train on top. A kernel that
    is shared, or that `nnx.WeightNorm` or `nnx.SpectralNorm` rewrites, stays a parameter, and the report says so.

    Args:
        model: Any NNX module.
        recipe: As in `convert`. "current" gives a kernel one scale, "rowwise" one for each output feature, and "block"
            one for each 128×128 block. By default the FP8 layers keep theirs; a model with none gets "current".
        include: As in `convert`.
        exclude: As in `convert`.
        calibrate: A function that runs forward passes of the model that it is given, a copy that computes in 16 or 32
            bits. With it, a layer's error is that of its output; without it, that of its kernel.
        static: Give each input one fixed scale, from the exact amax that `calibrate` showed it. This calls `calibrate`
            twice, and the layers then have no gradient.
        fit: Choose each dense kernel's scales and roundings to keep its outputs on the inputs that `calibrate` showed
            it. This calls `calibrate` twice, and holds `in_features`² floats for each layer on the host.
        keep_worst: Leave this many layers, those with the largest error, out of FP8. A stack counts as one.

    Returns:
        A report like that of `convert`, with each layer's relative L2 error.

    >>> layer = nnx.Linear(128, 128, rngs=nnx.Rngs(0))
    >>> freeze(layer, "rowwise").errors[""] < 0.03, layer.frozen_kernel.scale.shape
    (True, (1, 128))
    """
    check_options(calibrate, static, fit, keep_worst)
    selection = Selection.of(recipe, include, exclude)
    keeps_recipes = recipe is None and bool(_selected(checked_model(model), Selection.of(None, None, None)))

    def converted(model: nnx.Module) -> Report:
        modules = modules_of(model)
        if keeps_recipes:
            apply_selection(nnx.clone(model), selection)  # checks the patterns
            return report_of(model, filter(None, (row_of(module, paths[0]) for module, paths in modules)))
        backends = [(module, module.backend) for module, _ in modules if isinstance(module, Projection)]
        report = apply_selection(model, selection)
        for module, backend in backends:
            module.backend = backend
        return report

    trial = nnx.clone(model)  # a refusal must leave the model as it was
    converted(trial)
    layers = {path: layer for path, layer in _selected(trial, selection).items() if layer.frozen_kernel is None}
    live = _why_not_frozen(trial, layers)
    layers = {path: layer for path, layer in layers.items() if path not in live}
    stacks = {path: layer._stack_shape() for path, layer in layers.items()}

    def run(probes: Mapping[str, Probe], input_scales: Mapping[str, Array]) -> Any:
        probed = nnx.clone(trial)
        for path, layer in _selected(probed, selection).items():
            if path in probes:
                layer.probe = Probed(dataclasses.replace(probes[path], slot=probes[path].slot.reshape(stacks[path])))
            if path in input_scales:
                layer.input_scale = Frozen(input_scales[path].reshape(stacks[path]))
        return calibrate and calibrate(probed)

    candidates = {
        path: Candidate(layer.kernel.get_value(), layer._geometry(), as_recipe(layer.recipe))
        for path, layer in layers.items()
    }
    outcomes = decide(candidates, calibrate and run, static, fit, keep_worst)
    report = converted(model)
    warn_of_shortfall(model, selection, report)
    rows = {row.path: row for row in report}
    for path, layer in _selected(model, selection).items():
        if (outcome := outcomes.get(path)) is None:
            rows[path] = dataclasses.replace(rows[path], why=live.get(path, "frozen already"))
            layer._lay_out()
            continue
        rows[path] = outcome.applied_to(rows[path])
        if outcome.kernel is None:
            layer.recipe = as_recipe(layer.recipe).without_fp8()
        else:
            layer.freeze_kernel(outcome.kernel, outcome.input_scale)
    return report.with_rows(rows.values())


def _why_not_frozen(model: nnx.Module, layers: Mapping[str, Projection]) -> dict[str, str]:
    """For each layer whose kernel is shared, or is rewritten at each call."""
    wrappers, holders, reasons = rewriting_wrappers(model), collections.defaultdict(list), {}
    for module, paths in modules_of(model):
        for name, value in attributes(module):
            holders[id(value)].append(f"{paths[0]}/{name}".lstrip("/"))
    for path, layer in layers.items():
        if id(layer) in wrappers:
            reasons[path] = f"not frozen, as {type(wrappers[id(layer)]).__name__} rewrites its kernel"
        elif len(names := holders[id(layer.kernel)]) > 1:
            reasons[path] = f"not frozen, as {' and '.join(names)} are one parameter"
        elif "on_get_value" in layer.kernel.get_metadata():
            reasons[path] = "not frozen, as its kernel has a hook"
    return reasons


def _selected(model: nnx.Module, selection: Selection) -> dict[str, Projection]:
    return {
        paths[0]: layer
        for layer, paths in modules_of(model)
        if isinstance(layer, Projection)
        and as_recipe(layer.recipe).uses_fp8
        and not isinstance(selection.choose(*paths), str)
    }
