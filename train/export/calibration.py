"""Each projection's quantization error, static input scale and fitted kernel. One block is on the device at a time."""

import functools
import gc
from typing import NamedTuple

import jax
import numpy as np

import fp8jax

from ..errors import UserError
from ..hf.layouts import Layout
from ..inference.forward import Forward, embed
from ..inference.pretrained import Pretrained, as_served
from ..inference.windows import Sample
from ..models.layers.block import Block
from . import nvfp4


class Measured(NamedTuple):
    error: float  # relative L2: of the output on the calibration text, or of the kernel if there is none
    input_scale: float | None
    fitted: fp8jax.QArray | None  # on the host


def measure(model: Pretrained, layout: Layout, sample: Sample | None, fit: bool = False) -> dict[str, Measured]:
    """By layer name. Each layer sees the inputs of the unquantized model, so its error is its own."""
    attend, measured = Forward(model.config).attend, {}
    recipe = nvfp4.WEIGHTS_ONLY if layout.recipe == "nvfp4" else as_served(layout.recipe)
    batches = [] if sample is None else list(sample.batches())
    inputs = [embed(model.ends, batch.tokens[:, :-1]) for batch in batches]
    outputs: list[jax.Array] = []

    def calibrate(block: Block) -> None:
        attend_here = functools.partial(attend, sliding=model.config.slides(index))
        outputs[:] = [
            block(x, functools.partial(attend_here, documents=batch.documents))
            for x, batch in zip(inputs, batches, strict=True)
        ]

    for index in range(model.config.layers):
        block = model.float32_block(index)
        try:
            report = fp8jax.nnx.freeze(
                block, recipe, calibrate=calibrate if inputs else None, static=layout.static, fit=fit
            )
        except ValueError as error:
            raise UserError(f"{model.name}, block {index}: {error}") from error
        inputs = list(outputs)
        for name in block.projection_names:
            layer = block.projection(name)
            # A layer that saw nothing but zeros gets no scale from `freeze`, and the layout needs one.
            scale = float(getattr(layer, "input_scale", np.ones(()))[...]) if layout.static else None
            fitted = jax.device_get(layer.frozen_kernel) if fit else None
            measured[f"blocks/{index}/{name}"] = Measured(error=report.errors[name], input_scale=scale, fitted=fitted)
        del block, layer
        gc.collect()  # Cycles of references would keep this block's weights beside the next few.
    return measured


def worst_layers(model: Pretrained, measured: dict[str, Measured], count: int) -> list[str]:
    """The `count` layers with the largest errors, of those that would be quantized. A block's experts count as one."""
    by_error = sorted(measured, key=lambda layer: -measured[layer].error)
    groups = dict.fromkeys(tuple(model.fused_with(layer)) for layer in by_error if layer not in model.kept_in_bf16)
    return [layer for group in list(groups)[:count] for layer in group]
