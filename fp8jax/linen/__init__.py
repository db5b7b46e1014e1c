"""FP8 layers for Flax Linen."""

from ._convert import convert, report, revert
from ._freeze import freeze
from ._layers import Conv, Dense, DenseGeneral, DotGeneral, Einsum

__all__ = ["Conv", "Dense", "DenseGeneral", "DotGeneral", "Einsum", "convert", "freeze", "report", "revert"]
