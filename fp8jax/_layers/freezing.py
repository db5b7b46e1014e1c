"""Storing kernels in FP8: their scales, the calibration of input scales, and each layer's error."""

import dataclasses
import functools
import math
import numbers
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._quant import formats
from .._quant.frozen import frozen_weight, with_contraction_last
from .._quant.qarray import QArray
from .._quant.recipes import RHS, Recipe, quant_spec
from .fitting import fitted
from .geometry import Geometry
from .report import Layer


class _Readings:
    """What the probes of one pass send to the host. A callback gets out of any `jit`, `scan` or `vmap`."""

    def __init__(self, wants_grams: bool) -> None:
        self.wants_grams = wants_grams
        self.rows: list[tuple[int, np.ndarray]] = []
        self.grams: dict[int, np.ndarray] = {}
        self._adding = threading.Lock()

    def add(self, slot: Any, values: Any, gram: Any) -> np.float32:
        self.rows.append((int(slot), np.asarray(values, np.float64)))
        if gram is not None:
            with self._adding:
                self.grams[int(slot)] = self.grams.get(int(slot), 0) + np.asarray(gram)
        return np.float32(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Probe:
    """Travels with a layer's variables, and so is sliced with them if the layer is one of a stack."""

    slot: Array
    data: Array  # of the FP8 kernel whose error is measured
    scale: Array
    readings: _Readings = dataclasses.field(metadata={"static": True})

    def record(self, x: Array, gram_of: Callable[[Array], Array] | None, y: Array, exact: Array) -> Array:
        """Returns `exact`, made to depend on the callback: Linen's `nn.scan` refuses one with a declared effect.

        `gram_of(x)` is [k, k], or [experts, k, k]. It is None if the kernel cannot be fitted.
        """
        reference = exact.astype(jnp.float32)
        values = jnp.stack([formats.amax(x), jnp.sum((y.astype(jnp.float32) - reference) ** 2), jnp.sum(reference**2)])
        gram = gram_of(x) if self.readings.wants_grams and gram_of else None
        arguments = jax.lax.stop_gradient((self.slot.reshape(()), values, gram))
        scalar = jax.ShapeDtypeStruct((), jnp.float32)
        zero = jax.pure_callback(self.readings.add, scalar, *arguments, vmap_method="sequential")
        return exact + zero.astype(exact.dtype)


class _Measured(NamedTuple):
    """What calibration measured, by path, for the layers that ran."""

    amaxes: dict[str, np.ndarray]  # of the input of each layer of a stack
    errors: dict[str, float]  # of the output of a stack's worst layer
    grams: dict[str, np.ndarray]  # [layers of a stack, k, k], if asked for and the layer is dense


class Candidate(NamedTuple):
    kernel: Array
    geometry: Geometry
    recipe: Recipe

    @property
    def stack_axes(self) -> tuple[int, ...]:
        return self.geometry.stack_axes(self.kernel.shape)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The shape of one number for each layer, which transforms slice as they do the kernel."""
        return tuple(size if axis in self.stack_axes else 1 for axis, size in enumerate(self.kernel.shape))


class Outcome(NamedTuple):
    kernel: QArray | None  # None for one of the worst, which stays in high precision
    input_scale: Array | None
    error: float | None
    why: str

    def applied_to(self, row: Layer) -> Layer:
        row = dataclasses.replace(row, why=self.why, error=self.error)
        return row if self.kernel is not None else dataclasses.replace(row, recipe=None, too_narrow=False)


Run = Callable[[Mapping[str, Probe], Mapping[str, Array]], Any]


def check_options(calibrate: Any, static: bool, fit: bool, keep_worst: int) -> None:
    if calibrate is not None and not callable(calibrate):
        raise TypeError(f"calibrate must be a function that runs the model, not a {type(calibrate).__name__}.")
    if (static or fit) and calibrate is None:
        needing = "Static input scales" if static else "Fitted kernels"
        raise ValueError(f"{needing} come from forward passes. Pass calibrate=, a function that runs them.")
    if not isinstance(keep_worst, numbers.Integral) or keep_worst < 0:
        raise ValueError(f"keep_worst is a number of layers, 0 or more, not {keep_worst!r}.")


def decide(
    candidates: Mapping[str, Candidate], run: Run | None, static: bool, fit: bool, keep_worst: int
) -> dict[str, Outcome]:
    """What becomes of each kernel. `run(probes, input_scales)` makes the user's forward passes."""
    if candidates and keep_worst >= len(candidates):
        raise ValueError(f"keep_worst={keep_worst} would leave none of the {len(candidates)} layers in FP8.")
    narrow = [of.recipe.name for of in candidates.values() if quant_spec(of.recipe, RHS).element is not None]
    if narrow and (static or fit):
        raise ValueError(f"static and fit are for FP8 recipes, and {narrow[0]} has fewer bits. Freeze it without them.")
    nearest = {path: _frozen(candidate) for path, candidate in candidates.items()}
    kernels = {path: kernel for path, (kernel, _) in nearest.items()}
    errors = {path: _concrete(error) for path, (_, error) in nearest.items()}
    if faulty := [path for path, error in errors.items() if error is not None and not math.isfinite(error)]:
        raise ValueError(f"The kernel of {', '.join(faulty)} holds a NaN or inf.")
    input_scales: dict[str, Array] = {}
    measured: dict[str, float] = {}
    grams: dict[str, np.ndarray] = {}
    if run is not None and candidates:
        amaxes, measured, grams = _measure(candidates, kernels, run, {}, wants_grams=fit)
        for path, gram in grams.items():
            kernels[path] = fitted(candidates[path].kernel, kernels[path], jnp.asarray(gram), candidates[path].geometry)
        if static:
            input_scales = {
                path: formats.scale_for(jnp.asarray(amax), candidates[path].recipe.forward_dtype, pow2=False)
                for path, amax in amaxes.items()
                if amax.all()
            }
        if static or fit:
            measured = _measure(candidates, kernels, run, input_scales, wants_grams=False).errors
    errors |= measured
    if keep_worst and None in errors.values():
        raise ValueError("keep_worst needs the kernels' values. For an abstract model, pass those layers as exclude=.")
    worst = sorted(errors, key=lambda path: -(errors[path] or 0))[:keep_worst]

    def outcome(path: str) -> Outcome:
        if path in worst:
            return Outcome(None, None, errors[path], f"left in high precision, as one of the worst {keep_worst}")
        why = "frozen and fitted" if path in grams else "frozen"
        if path in input_scales:
            is_routed = candidates[path].geometry.is_routed
            why += "; its input scale is only for exports" if is_routed else ", with a static input scale"
        if fit and path in measured and path not in grams:
            why += "; rounded to nearest, as only a dense product with no batch axes can be fitted"
        if run is not None and path not in measured:
            why += "; calibrate never called it, so the error is its kernel's"
        if static and path not in input_scales:
            why += "; its input scale stays dynamic, as calibrate gave it no values"
        return Outcome(kernels[path], input_scales.get(path), errors[path], why)

    return {path: outcome(path) for path in candidates}


def laid_out(data: Any, geometry: Geometry) -> Any:
    """A frozen kernel with its contraction last in memory. Its shape stays."""
    if not isinstance(data, jax.Array):
        return data
    own = [axis for axis in range(data.ndim) if axis not in geometry.stack_axes(data.shape)]
    return with_contraction_last(data, [own[axis] for axis in geometry.contracting])


def _frozen(candidate: Candidate) -> tuple[QArray, Any]:
    block = list(candidate.geometry.block(candidate.recipe))
    for axis in candidate.stack_axes:
        block.insert(axis, 1)
    arguments = (candidate.kernel, candidate.recipe, tuple(block), candidate.stack_axes)
    if isinstance(candidate.kernel, jax.ShapeDtypeStruct):
        return _with_error.eval_shape(*arguments)
    return _with_error(*arguments)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _with_error(kernel: Array, recipe: Recipe, block: tuple[int, ...], stack_axes: tuple[int, ...]) -> Any:
    exact, frozen = kernel.astype(jnp.float32), frozen_weight(kernel, recipe, block, stack_axes)
    axes = tuple(axis for axis in range(kernel.ndim) if axis not in stack_axes)
    wrong, whole = jnp.sum((frozen.dequantize() - exact) ** 2, axes), jnp.sum(exact**2, axes)
    return frozen, jnp.sqrt(jnp.max(wrong / jnp.where(whole > 0, whole, 1)))


def _concrete(error: Any) -> float | None:
    return None if isinstance(error, jax.core.Tracer | jax.ShapeDtypeStruct) else float(error)


def _measure(
    candidates: Mapping[str, Candidate],
    kernels: Mapping[str, QArray],
    run: Run,
    input_scales: Mapping[str, Array],
    wants_grams: bool,
) -> _Measured:
    readings, slots, count = _Readings(wants_grams), {}, 0
    for path, candidate in candidates.items():
        slots[path] = count + np.arange(math.prod(candidate.stack_shape), dtype=np.int32).reshape(candidate.stack_shape)
        count += slots[path].size
    probes = {path: Probe(jnp.asarray(slots[path]), q.data, q.scale, readings) for path, q in kernels.items()}
    jax.block_until_ready(run(probes, input_scales))
    jax.effects_barrier()
    if not readings.rows:
        raise ValueError(
            "calibrate called no layer. It must run the model that it is given, with a jitted function returning the "
            "result, and over a list rather than an iterator: static and fit call it twice."
        )
    amax, sums = np.zeros(count, np.float32), np.zeros((count, 3))
    for slot, (seen, wrong, whole) in readings.rows:
        amax[slot] = np.maximum(amax[slot], seen)
        sums[slot] += (1, wrong, whole)
    calls, wrong, whole = sums.T
    error = np.sqrt(wrong / np.where(whole > 0, whole, 1))
    slots = {path: slot for path, slot in slots.items() if calls[slot].any()}
    if faulty := [path for path, slot in slots.items() if not np.isfinite(amax[slot] + error[slot]).all()]:
        raise ValueError(f"During calibration a NaN or inf reached {', '.join(faulty)}.")
    grams = {
        path: np.stack([readings.grams.pop(int(index)) for index in slot.flat])
        for path, slot in slots.items()
        if all(int(index) in readings.grams and np.isfinite(readings.grams[int(index)]).all() for index in slot.flat)
    }
    errors = {path: float(error[slot].max()) for path, slot in slots.items()}
    return _Measured({path: amax[slot] for path, slot in slots.items()}, errors, grams)
