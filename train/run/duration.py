"""The time of a train step by the cost model, from the config alone. Communication counts as hidden."""

import collections

import fp8jax
from fp8jax._gpus.speedup import layer_work
from fp8jax._quant.recipes import for_layers
from pallas_kernels import cost
from pallas_kernels.cost import Rates, Work
from pallas_kernels.gpus import H100_RATES

from ..config import Config, LayerConfig
from ..models.costs import attention_span, weight_count
from ..models.layers.projections import MLP_PROJECTIONS, gemm_shapes
from ..parallel.mesh import MeshShape
from .footprint import device_tokens

# For each element of the residual stream, in both passes of one layer: two norms and two additions, and RoPE.
_BYTES_BESIDE_GEMMS = 40
_OPTIMIZER_BYTES = 32  # for each weight: Adam's seven float32 words, and one for the gradient's norm
_BYTES_A_LOGIT = 10


def step_seconds(config: Config, shape: MeshShape, rates: Rates = H100_RATES) -> float:
    model, tokens = config.model, device_tokens(config, shape)
    recipe, program = for_layers(config.precision.build_recipe()), collections.Counter[Work]()
    for layer, count in collections.Counter(model.layer_configs).items():
        for work in _layer_work(config, shape, layer, recipe):
            program[work] += count * config.optim.microbatches
    vocabulary, head = model.vocab_size // shape.tensor, config.precision.build_head_recipe() or recipe.without_fp8()
    loss = Work(kind="xla", bytes=_BYTES_A_LOGIT * tokens * vocabulary)
    for work in (*layer_work(head, tokens, model.width, vocabulary), loss):
        program[work] += config.optim.microbatches
    trained = 0 if config.lora.rank else weight_count(model) / (shape.weight_shards * shape.tensor)
    program[Work(kind="xla", bytes=_OPTIMIZER_BYTES * trained)] += 1
    return cost.total_seconds(program, rates)


def _layer_work(config: Config, shape: MeshShape, layer: LayerConfig, recipe: fp8jax.Recipe) -> list[Work]:
    """For one microbatch on one device."""
    model, tokens, works = config.model, device_tokens(config, shape), []
    for name, (k, n) in gemm_shapes(model, layer, shape.tensor).items():
        experts = layer.experts if name in MLP_PROJECTIONS else None
        rows, groups = (tokens * experts.top_k, experts.count // shape.expert) if experts else (tokens, 0)
        of_projection = layer_work(recipe, rows, k, n, groups)
        works += of_projection + of_projection[:1] * (model.remat in ("fp8", "full"))  # The first is the forward GEMM.
        if name == "mlp/gate_up":  # SwiGLU and its gradient read gate and up, in each of their passes.
            works.append(Work(kind="cast", bytes=5 * rows * n))
    scores = 2 * tokens * attention_span(model, layer, config.data.seq_len) * model.heads * model.head_width
    works += [Work(kind="attention", flops=scores / shape.tensor)] * (2 if model.remat in ("fp8", "full") else 1)
    works.append(Work(kind="attention backward", flops=2.5 * scores / shape.tensor))
    return [*works, Work(kind="xla", bytes=_BYTES_BESIDE_GEMMS * tokens * model.width / shape.tensor)]
