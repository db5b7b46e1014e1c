"""FP8 layers for Flax NNX."""

from ._fused import RMSNormLinear, SwiGLU
from ._linear import Linear
from ._projection import Projection, Scales, prepare, trainable

__all__ = ["Linear", "Projection", "RMSNormLinear", "Scales", "SwiGLU", "prepare", "trainable"]
