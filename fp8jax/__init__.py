"""FP8 training for JAX and Flax."""

import importlib
from types import ModuleType

from ._gpus.tuning import load_tuning
from ._ops.attention import dot_product_attention
from ._ops.conv import conv_general_dilated
from ._ops.einsum import einsum
from ._ops.matmul import dot_general, matmul
from ._ops.prepare import prepare
from ._ops.ragged_dot import ragged_dot, ragged_dot_general
from ._perf.estimate import estimate
from ._perf.tune import tune
from ._quant.formats import E4M3, E5M2
from ._quant.operand import Prepared
from ._quant.qarray import QArray, quantize
from ._quant.recipes import (
    MXFP4,
    MXFP6,
    MXFP8,
    NVFP4,
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    Recipe,
    RowwiseScaling,
    get_recipe,
)
from ._quant.state import Health, ScaleState, adapt_state, health, init_state, update_state
from ._sharding.options import compiler_options
from ._transforms.accumulate import accumulate
from ._transforms.autocast import autocast
from ._transforms.explain import explain
from ._transforms.remat import remat_policy

__version__ = "0.2.0"
__all__ = [
    "E4M3",
    "E5M2",
    "MXFP4",
    "MXFP6",
    "MXFP8",
    "NVFP4",
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "Health",
    "Prepared",
    "QArray",
    "Recipe",
    "RowwiseScaling",
    "ScaleState",
    "accumulate",
    "adapt_state",
    "autocast",
    "compiler_options",
    "conv_general_dilated",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "estimate",
    "explain",
    "get_recipe",
    "health",
    "init_state",
    "load_tuning",
    "matmul",
    "prepare",
    "quantize",
    "ragged_dot",
    "ragged_dot_general",
    "remat_policy",
    "tune",
    "update_state",
]


def __getattr__(name: str) -> ModuleType:
    """Flax, optax and orbax are loaded when their part of the library is first used."""
    if name in ("checkpoint", "linen", "nnx", "optim"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
