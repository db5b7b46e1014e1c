"""A model as a list of layers. `ModelConfig.layer_configs` makes the list from the `model.*` keys."""

import dataclasses
import itertools
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    top_k: int
    shared: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """What can differ from layer to layer. The width and the heads are the model's."""

    mlp_width: int  # With experts, the width of each expert.
    activation: str
    experts: ExpertsConfig | None = None
    post_norms: bool = False  # Whether the outputs of attention and of the MLP are normalized too.
    sliding: bool = False  # Whether attention has the model's window.


def stack_ranges(layers: Sequence[LayerConfig]) -> list[range]:
    """The runs of consecutive layers that one `scan` can hold: those that differ at most in their window."""
    runs = itertools.groupby(layers, lambda layer: dataclasses.replace(layer, sliding=False))
    ends = itertools.accumulate((len(list(run)) for _, run in runs), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))
