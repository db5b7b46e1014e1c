"""Experts as transformers 5 holds them in memory, and saves them with `save_original_format=False` or from FSDP.

There, each projection is one tensor [experts, out, in] under `mlp.experts`, with the gate's rows before the up rows.
Published checkpoints have one tensor for each expert's matrix, and the rest of this folder knows only that form.
"""

import itertools
from typing import TYPE_CHECKING

from .shards import Shards

if TYPE_CHECKING:
    from ..models.families.llama import Llama

# The end of a stacked tensor's name, and the name of the same tensor in one expert's module.
_TENSORS = {"": "weight", "_scale": "weight_scale", "_scale_inv": "weight_scale_inv"}


def experts_module(family: "Llama", index: int) -> str:
    """The module that holds all experts of a block, such as `model.layers.3.mlp.experts`."""
    return family.modules(index, family.routed[0])[0].rsplit(".", 2)[0]


def unstack_experts(shards: Shards, family: "Llama") -> None:
    """Gives the routers and the stacked experts in `shards` their published names. No tensor is read."""
    routers = ((index, router) for index, layer in family.layers() for router in layer.routers.values())
    for index, router in routers:
        shards.rename(family.in_layer(index, "mlp.gate.weight"), family.in_layer(index, f"{router}.weight"))
        for projection, (suffix, tensor) in itertools.product(family.routed, _TENSORS.items()):
            names = [f"{module}.{tensor}" for module in family.modules(index, projection)]
            for holder in (family.in_layer(index, "mlp.experts"), experts_module(family, index)):
                shards.split(f"{holder}.{projection.removeprefix('mlp/')}_proj{suffix}", names)
