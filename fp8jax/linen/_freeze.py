"""Post-training quantization of a Linen model, and frozen FP8 weights for fine-tuning."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from flax.core import meta
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from .._layers.freezing import Candidate, Probe, check_options, decide, laid_out
from .._layers.report import Report
from .._transforms.selection import Patterns, Recipes, Selection
from ._convert import Model, findings_of, rewritten_kernels, with_selection
from ._variables import FROZEN


def freeze(
    model: Model,
    variables: Mapping[str, Any],
    *args: Any,
    recipe: Recipes = None,
    include: Patterns = None,
    exclude: Patterns = None,
    calibrate: Callable[[Model, Any], Any] | None = None,
    static: bool = False,
    fit: bool = False,
    keep_worst: int = 0,
    **kwargs: Any,
) -> tuple[Model, dict[str, Any], Report]:
    """Moves the kernels of `model` from "params" to the collection "fp8_frozen", in FP8, at one byte an element.

    `args` and `kwargs` are example inputs, with which `model.init` is traced to find the layers. The other arguments
    are those of `fp8jax.nnx.freeze`, except that `calibrate` takes a model and its variables.

    Returns:
        The model, its variables, and a report with each layer's error.
    """
    check_options(calibrate, static, fit, keep_worst)
    selection = Selection.of(recipe, include, exclude)
    findings = findings_of(model, args, kwargs)
    if recipe is not None or not findings.report().converted:
        model = with_selection(model, selection)
        findings = findings_of(model, args, kwargs)
    selection.check(findings.rows, ["/".join(key[:-1]) for key in flatten_dict(variables.get("params", {}))])
    model, flat, rows = with_selection(model), flatten_dict(dict(variables)), dict(findings.rows)

    def key(collection: str, path: str, name: str) -> tuple[str, ...]:
        return (collection, *filter(None, path.split("/")), name)

    for path in findings.kernels:
        stored = key("params", path, "kernel"), key(FROZEN, path, "kernel_data")
        if (path, "kernel") in findings.sizes and not any(name in flat for name in stored):
            raise ValueError(f"variables has no {'/'.join(stored[0])}. Pass all that init made.")
    candidates, rewritten = {}, rewritten_kernels(model, variables, args, kwargs)
    for path, (geometry, layer_recipe) in findings.kernels.items():
        if (frozen := key(FROZEN, path, "kernel_data")) in flat:
            rows[path] = dataclasses.replace(rows[path], why="frozen already")
            boxed = flat[frozen]
            flat[frozen] = meta.replace_boxed(boxed, laid_out(meta.unbox(boxed), geometry))
        elif layer_recipe.uses_fp8 and not isinstance(selection.choose(path), str):
            if path in rewritten:
                why = "not frozen, as WeightNorm, SpectralNorm or map_variables rewrites its kernel"
                rows[path] = dataclasses.replace(rows[path], why=why)
                continue
            candidates[path] = Candidate(meta.unbox(flat[key("params", path, "kernel")]), geometry, layer_recipe)

    def run(probes: Mapping[str, Probe], input_scales: Mapping[str, Array]) -> Any:
        added: dict[Any, Any] = {key(FROZEN, path, "probe"): probe for path, probe in probes.items()}
        added |= {key(FROZEN, path, "input_scale"): scale for path, scale in input_scales.items()}
        return calibrate and calibrate(model, unflatten_dict(flat | added))

    left_out: dict[Any, str] = {}
    for path, outcome in decide(candidates, calibrate and run, static, fit, keep_worst).items():
        rows[path] = outcome.applied_to(rows[path])
        if outcome.kernel is None:
            left_out[re.compile(f"^{re.escape(path)}$")] = "bf16"
            continue
        # In the kernel's box, which holds its partitioning.
        flat[key(FROZEN, path, "kernel_data")] = meta.replace_boxed(
            flat.pop(key("params", path, "kernel")), laid_out(outcome.kernel.data, candidates[path].geometry)
        )
        flat[key(FROZEN, path, "kernel_scale")] = outcome.kernel.scale
        if outcome.input_scale is not None:
            flat[key(FROZEN, path, "input_scale")] = outcome.input_scale
    if left_out:
        model = with_selection(model, Selection.of(left_out, None, None))
    return model, {"params": {}, **unflatten_dict(flat)}, findings.report().with_rows(rows.values())
