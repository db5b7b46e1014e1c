"""Optax transformations for FP8 training.

From the outside in, they nest as `MultiSteps(skip_nonfinite(with_scales(stochastic_rounding(tx))))`.
"""

from ._adam import adamw, scale_by_adam
from ._rounding import stochastic_rounding
from ._scales import with_scales
from ._skip import skip_nonfinite

__all__ = ["adamw", "scale_by_adam", "skip_nonfinite", "stochastic_rounding", "with_scales"]
