"""What the families with a mixture of experts in each block share."""

from collections.abc import Sequence

import numpy as np

from ...config import ModelConfig
from ..layers.projections import MLP_PROJECTIONS
from .hf_config import HfConfig
from .llama import Llama


class Experts(Llama):
    """A routed projection's kernel has a leading axis of experts. Its modules have {} for an expert's number."""

    routed: tuple[str, ...] = MLP_PROJECTIONS

    @staticmethod
    def read_experts(hf: HfConfig, model: ModelConfig) -> None:
        hf.only("hidden_act", "silu", "swish")
        hf.ignore("router_aux_loss_coef", "output_router_logits")  # optim.balance_loss is a run's own choice.
        model.experts = hf.number("num_local_experts", default=hf.get("num_experts"))
        model.top_k = hf.number("num_experts_per_tok")

    def modules(self, index: int, projection: str) -> list[str]:
        names, experts = super().modules(index, projection), range(self.model.experts)
        return [name.format(expert) for expert in experts for name in names] if projection in self.routed else names

    def module_shapes(self) -> dict[str, list[tuple[int, int]]]:
        shapes = super().module_shapes()
        return shapes | {name: shapes[name] * self.model.experts for name in self.routed}

    def fuse(self, projection: str, parts: Sequence[np.ndarray]) -> np.ndarray:
        fuse, count = super().fuse, len(self.projections[projection])
        if projection not in self.routed:
            return fuse(projection, parts)
        return np.stack([fuse(projection, parts[at : at + count]) for at in range(0, len(parts), count)])

    def split(self, projection: str, fused: np.ndarray) -> list[np.ndarray]:
        split = super().split
        return [part for one in (fused if projection in self.routed else [fused]) for part in split(projection, one)]
