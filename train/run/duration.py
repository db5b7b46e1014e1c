"""The time of a train step by the cost model, from the config alone. `plan --compile` checks it against `estimate`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import fp8jax
from fp8jax._core.overlap import LEAST_ELEMENTS
from fp8jax._gpus.network import GIGABITS, NODE, Collective
from fp8jax._gpus.speedup import layer_work
from fp8jax._quant.recipes import for_layers
from pallas_kernels import cost
from pallas_kernels.cost import Rates, Work
from pallas_kernels.gpus import COLLECTIVE_SMS, H100_RATES

from ..config import Config, LayerConfig
from ..models.costs import LayerCosts, attention_span, weight_count
from ..models.layers.projections import MLP_PROJECTIONS, gemm_shapes
from ..parallel.mesh import MeshShape
from ..pipeline.schedule import Schedule
from .footprint import device_tokens, layer_counts, residual_bytes

# For each element of the residual stream, in both passes of one layer: two norms and two additions, and RoPE.
_BYTES_BESIDE_GEMMS = 40
_BYTES_A_NORMED_HEAD = 24  # for each element of Q, K and V
_BYTES_TO_ROUTE = 24  # for each element of a token: its norm and the router, in both passes
_OPTIMIZER_BYTES = 32  # for each weight: Adam's seven float32 words, and one for the gradient's norm
_BYTES_A_LOGIT = 10
_CROWDING = COLLECTIVE_SMS / 132  # how much slower a kernel is beside a collective
_SMALL_KERNELS = 80  # in each layer, for scales and health
_AMAXES = 10  # all-reduces of a few bytes, in each layer
# How well XLA's scheduler hides collectives, as read from the compiled steps of the shipped configs.
_OPEN_SHARE = 0.12  # of FSDP's time is never hidden,
_HIDING_SHARE = 0.55  # and the rest hides behind at most this share of a layer's kernels.
_OPEN_FOR_EXPERTS = 0.75  # of the time that their weights and gradients travel
_OPEN_BETWEEN_NODES = 0.85  # of the time that tokens travel to experts on other nodes
_OPEN_IN_A_PIPELINE, _OPEN_IN_PIECES = 0.27, 0.6  # of the time that activations travel. Small GEMMs hide none of it.


class StepTime(NamedTuple):
    """In seconds, on one device."""

    kernels: float
    fsdp: float = 0  # This and the next three are what no kernel hides.
    tensor: float = 0
    tokens: float = 0  # that move for context and expert parallelism
    replicas: float = 0
    pipeline: float = 0  # the bubble, and what moves between stages

    @property
    def bound(self) -> str:
        """The largest part. Kernels bound a step only if nothing else takes a fifth of it."""
        name = max(self._fields[1:], key=lambda name: getattr(self, name))
        return name if getattr(self, name) > sum(self) / 5 else "kernels"


@dataclasses.dataclass(frozen=True)
class _Device:
    config: Config
    shape: MeshShape
    rates: Rates
    gigabits: float

    @functools.cached_property
    def recipe(self) -> fp8jax.Recipe:
        return for_layers(self.config.precision.build_recipe())

    @property
    def gradient_bytes(self) -> int:
        return 2 if self.recipe.reduction_dtype or self.config.optim.master_weights == "bf16" else 4

    def wire(self, kind: str, size: float, count: int, stride: int) -> float:
        """A collective among `count` devices that lie `stride` apart."""
        return Collective.among(kind, size, range(0, count * stride, stride)).seconds(self.rates, self.gigabits)

    def layer(self, layer: LayerConfig, fp8: bool, remat: str) -> StepTime:
        """Both passes, for one microbatch."""
        config, shape, size = self.config, self.shape, 1 if fp8 else 2
        runs_again, tokens = remat in ("fp8", "full"), device_tokens(config, shape)
        works = *self._projections(layer, fp8, runs_again), *self._other_kernels(layer, fp8, remat)
        kernels, passes, stream = cost.total_seconds(works, self.rates), 2 + runs_again, tokens * config.model.width
        costs = LayerCosts(config.model, layer, shape.expert)
        fsdp, replicas = self._weights_wire(costs.kernel_weights - costs.expert_weights, 1, size * passes)
        of_experts = self._weights_wire(costs.expert_weights / shape.expert, shape.expert, size * passes)
        open_share = _OPEN_SHARE + max(0, 1 - _OPEN_SHARE - _HIDING_SHARE * kernels / (fsdp + replicas or 1))
        together = shape.weight_shards * shape.tensor * (shape.data if config.optim.microbatches == 1 else 1)
        amaxes = _AMAXES * self.wire("all-reduce", 4, together, 1) * (fp8 and self.recipe.name != "block")
        tensor = (2 + 3 * passes) * self.wire("all-gather", size * stream, shape.tensor, 1)
        tensor += (2 + passes) * self.wire("reduce-scatter", 2 * stream, shape.tensor, 1)
        heads = 2 * tokens * (costs.qkv + config.model.heads * config.model.value_width) / shape.tensor
        moved = passes * self.wire("all-to-all", heads, shape.context, shape.tensor)
        in_pieces = _OPEN_IN_PIECES if stream >= 2 * LEAST_ELEMENTS else 1
        still_open = _OPEN_IN_A_PIPELINE if shape.pipeline > 1 else in_pieces
        if layer.experts:
            exchanged, kind = (size * passes + 4) * stream * costs.moved, "all-to-all" if costs.sends else "all-gather"
            leaves_the_node = shape.expert * shape.tensor > NODE
            moved += max(still_open, _OPEN_BETWEEN_NODES * leaves_the_node) * self.wire(
                kind, exchanged, shape.expert, shape.tensor
            )
        return StepTime(
            kernels=kernels + _CROWDING * min(kernels, fsdp + replicas + tensor * (shape.pipeline > 1)),
            fsdp=open_share * fsdp + _OPEN_FOR_EXPERTS * of_experts[0] + amaxes * (shape.weight_shards > 1),
            tensor=tensor * still_open + amaxes * (shape.weight_shards == 1),
            tokens=moved,
            replicas=open_share * replicas + _OPEN_FOR_EXPERTS * of_experts[1],
        )

    def _weights_wire(self, weights: float, owners: int, gathered_bytes: int) -> tuple[float, float]:
        """The time of FSDP's gathers and scatters, and of the replicas' sums. `owners` of FSDP's devices share none."""
        config, shape, own = self.config, self.shape, weights / self.shape.tensor
        count, stride = shape.weight_shards // owners, shape.tensor * owners
        gradient_bytes = 0 if config.lora.rank or not weights else self.gradient_bytes
        # They go in about as many collectives as they have bytes for each weight.
        fsdp = (gathered_bytes + gradient_bytes) * self.wire("all-gather", own, count, stride) * bool(weights)
        replicas = gradient_bytes * self.wire("all-reduce", own / count, shape.data, count * stride)
        return fsdp, replicas * (config.optim.microbatches == 1)

    def _projections(self, layer: LayerConfig, fp8: bool, runs_again: bool) -> Iterator[Work]:
        config, shape, tokens = self.config, self.shape, device_tokens(self.config, self.shape)
        recipe, accumulates = self.recipe if fp8 else self.recipe.without_fp8(), config.optim.microbatches > 1
        for name, (k, n) in gemm_shapes(config.model, layer, shape.tensor).items():
            if experts := layer.experts if name in MLP_PROJECTIONS else None:
                # The rows of the residual stream's width come from FP8 tokens, and need no amax.
                of_x, of_y = (0.6, 1.0) if name == "mlp/gate_up" else (1.0, 0.6)
                rows, groups, shards = tokens * experts.top_k, experts.count // shape.expert, shape.fsdp * shape.context
            else:  # Under tensor parallelism a device casts only its own tokens of the residual stream.
                of_x, of_y = (1 / shape.tensor, 1.0) if name == "qkv" or "up" in name else (1.0, 1 / shape.tensor)
                rows, groups, shards = tokens, 0, shape.weight_shards
            of_w = 0 if accumulates and fp8 else 1 / shards
            works = layer_work(recipe, rows, k, n, groups, (of_x, of_w, of_y))
            yield from works
            if runs_again:  # The first is the forward GEMM. No gradient needs that of a dense layer's last projection.
                yield from works[: not name.endswith("down") or layer.post_norms]
                yield Work(kind="cast", bytes=4 * rows * k * of_x)
            if name.endswith("gate_up"):  # SwiGLU and its gradient read gate and up, in each of their passes.
                yield Work(kind="cast", bytes=(3 if recipe.name in ("block", "delayed") else 5) * rows * n * of_y)
            # A scan copies each weight and its gradient out of and into their stacks, and microbatches add to a total.
            copied = (4 if accumulates else 16) * (config.model.scan or shape.pipeline > 1)
            copied += 12 * accumulates * (not (experts and fp8 and shards == 1))  # Grouped GEMMs add by themselves.
            yield Work(kind="xla", bytes=copied * max(groups, 1) * k * n / shards)

    def _other_kernels(self, layer: LayerConfig, fp8: bool, remat: str) -> Iterator[Work]:
        model, shape, tokens = self.config.model, self.shape, device_tokens(self.config, self.shape)
        costs, forward_passes = LayerCosts(model, layer, shape.expert), 1 + (remat in ("fp8", "full"))
        scores = 2 * tokens * attention_span(model, layer, self.config.data.seq_len) * model.heads / shape.tensor
        keys, values = scores * model.head_width / 2, scores * model.value_width / 2
        yield from [Work(kind="attention", flops=keys + values)] * forward_passes
        yield Work(kind="attention backward", flops=3 * keys + 2 * values)
        moved = _BYTES_BESIDE_GEMMS * model.width * (1 + forward_passes) / 2
        moved += 4 * residual_bytes(self.config, costs, fp8, remat) * model.scan  # into a stack, and out of it
        moved += 4 * costs.qkv * (1 + forward_passes) * model.is_latent  # Heads are put together from their parts.
        moved += _BYTES_A_NORMED_HEAD * costs.qkv * model.qk_norm
        routed = (_BYTES_TO_ROUTE + 5 * (costs.rows + costs.moved)) * model.width * bool(layer.experts)
        yield Work(kind="xla", bytes=(moved / shape.tensor + routed) * tokens)
        # What is gathered along a GEMM's contraction is then transposed.
        gathered = 8.0 * tokens * model.width * (shape.tensor > 1)
        gathered += (1 + forward_passes) * costs.active_weights / shape.tensor * (shape.weight_shards > 1)
        yield Work(kind="xla transpose", bytes=gathered * fp8)
        yield from [Work(kind="xla")] * _SMALL_KERNELS

    def ends(self) -> StepTime:
        """The embedding, the head and the loss, for one microbatch."""
        config, shape, tokens = self.config, self.shape, device_tokens(self.config, self.shape)
        vocabulary, width = config.model.vocab_size // shape.tensor, config.model.width
        head = config.precision.build_head_recipe() or self.recipe.without_fp8()
        moved = _BYTES_A_LOGIT * tokens * vocabulary + 12 * vocabulary * width * -(-tokens // config.model.loss_chunk)
        works = *layer_work(head, tokens, width, vocabulary), Work(kind="xla", bytes=moved)
        # The head's gradient is scattered, and about half of its gather is in the open too.
        among = shape.weight_shards, shape.tensor
        tables = self.wire("all-gather", (self.gradient_bytes + 1) * vocabulary * width, *among)
        tables += 2 * self.wire("all-to-all", 2 * tokens * width / shape.tensor, *among)  # the embedding's columns
        return StepTime(kernels=cost.total_seconds(works, self.rates), fsdp=tables)

    def once(self) -> StepTime:
        """The optimizer, and what replicas and stages exchange once in a step."""
        config, shape = self.config, self.shape
        trained = 0 if config.lora.rank else weight_count(config.model) / (shape.weight_shards * shape.tensor)
        own, inner = trained / shape.pipeline, shape.weight_shards * shape.tensor
        updated = own / shape.data if shape.pipeline > 1 else own
        replicas = self.wire("all-reduce", 4 * own, shape.data, inner * shape.pipeline) * (
            config.optim.microbatches > 1
        )
        return StepTime(
            kernels=Work(kind="xla", bytes=_OPTIMIZER_BYTES * updated).seconds(self.rates),
            replicas=replicas,
            pipeline=2 * self.wire("all-to-all", 4 * updated, shape.pipeline, inner),
        )


def step_time(config: Config, shape: MeshShape, rates: Rates = H100_RATES, gigabits: float = GIGABITS) -> StepTime:
    device, share = _Device(config, shape, rates, gigabits), config.optim.microbatches / shape.pipeline
    layers = np.sum([count * np.array(device.layer(*kind)) for kind, count in layer_counts(config).items()], 0)
    ends = np.array(device.ends())
    time = StepTime(*(share * (layers + ends) + device.once()).tolist())
    if shape.pipeline == 1:
        return time
    layer, inner = layers.sum() / config.model.layers, shape.weight_shards * shape.tensor
    loads = _busiest(Schedule.of(config), float(f"{ends.sum() / layer:.2g}"))
    bubble = loads["layers"] * layer + loads["loss"] * ends.sum() - share * (layers + ends).sum()
    sent = 2 * device_tokens(config, shape) * config.model.width / shape.tensor
    hop = Collective.among("collective-permute", sent, (0, inner * (shape.pipeline - 1))).seconds(rates, gigabits)
    return time._replace(pipeline=float(time.pipeline + bubble + 2 * loads["ticks"] * hop))


@functools.cache
def _busiest(schedule: Schedule, head: float) -> dict[str, float]:
    loads = schedule.busiest(head=head)
    return {
        "layers": schedule.layer_time(loads).sum(),
        "loss": loads.loss.sum(),
        "ticks": len(loads.loss),
    }
