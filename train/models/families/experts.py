"""What the families with a mixture of experts in each block share."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

import fp8jax

from ...config import Config, ModelConfig
from ...parallel.mesh import HEADS, RESIDUAL
from ..layers.block import INIT_STD, Attend, Balance, normal
from .hf_config import HfConfig
from .llama import Llama, LlamaBlock


class ExpertsBlock(LlamaBlock):
    def make_mlp(self, config: Config, **options: Any) -> Any:
        model, router_init = config.model, functools.partial(normal, std=INIT_STD, spec=P())
        sizes = model.width, model.mlp_width, model.experts, model.top_k
        layer = fp8jax.nnx.MoE(*sizes, renormalize=model.renormalize, router_init=router_init, **options)
        specs = P("expert", "fsdp", None, "tensor"), P("expert", "tensor", "fsdp")
        for projection, spec in zip((layer.gate_up, layer.down), specs, strict=True):
            projection.kernel = nnx.Param(jax.reshard(projection.kernel[...], spec))
        return layer

    def with_balance(self, x: jax.Array, attend: Attend) -> tuple[jax.Array, Balance]:
        x += self.out(attend(self.qkv(x, out_sharding=HEADS), gains=self.qk_gains()), out_sharding=RESIDUAL)
        y, routing = self.mlp(x, RESIDUAL, return_routing=True)
        return x + y, Balance(routing.balance_loss, routing.load)

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        return self.with_balance(x, attend)[0]


class Experts(Llama):
    """A routed projection's kernel has a leading axis of experts. Its modules have {} for an expert's number."""

    block = ExpertsBlock
    routed: ClassVar = ("mlp/gate_up", "mlp/down")

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        one = sum(math.prod(self.gemm_shapes()[name]) for name in self.routed)
        self.active_weights = self.block_weights + (model.top_k - 1) * one + model.width * model.experts
        self.block_weights += (model.experts - 1) * one
        self.routed_weights = model.experts * one

    def weight_count(self) -> int:
        return super().weight_count() + self.model.layers * self.model.width * self.model.experts

    def mlp_rows(self, parallel: int) -> float:
        """A device has room for its neighbours' tokens too, in case they all choose its experts."""
        return parallel * min(self.model.top_k, self.model.experts // parallel)

    def residual_bytes(
        self, remat: str, size: int, fp8_size: float | None, gate_up_size: float | None, parallel: int = 1
    ) -> float:
        model, rows = self.model, self.mlp_rows(parallel)
        wide = Llama(dataclasses.replace(model, mlp_width=round(rows * model.mlp_width)))
        # The gates' gradient needs each expert's result. A token is kept once in FP8, but for each expert in 16 bits.
        results = size * rows * model.width * (remat in ("none", "gemms"))
        copies = size * rows * model.width * (remat == "none") if fp8_size is None else 0
        return wide.residual_bytes(remat, size, fp8_size, None) + results + copies

    def cotangent_width(self, tensor: int, parallel: int) -> float:
        return self.mlp_rows(parallel) * (3 * self.model.mlp_width / tensor + self.model.width) + self.model.width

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
