"""FP8 layers for Flax NNX."""

from ._convert import convert, revert
from ._freeze import freeze
from ._fused import RMSNormLinear, SwiGLU
from ._linear import Conv, Einsum, Linear, LinearGeneral
from ._projection import Frozen, Projection, Scales, prepare, trainable

__all__ = [
    "Conv",
    "Einsum",
    "Frozen",
    "Linear",
    "LinearGeneral",
    "Projection",
    "RMSNormLinear",
    "Scales",
    "SwiGLU",
    "convert",
    "freeze",
    "prepare",
    "revert",
    "trainable",
]
