"""The whole train step on one device: its time, its profile, and its real peak memory beside the compiler's figure."""

from collections.abc import Iterator

import jax
import numpy as np

from fp8jax._backends.check import attempt
from fp8jax._perf.estimate import peak_bytes
from fp8jax._perf.timing import seconds_each
from train.config import Config, DataConfig, GuardConfig, ModelConfig, PrecisionConfig
from train.data.batch import Batch
from train.models.costs import flops_per_token
from train.parallel.mesh import make_mesh
from train.run.step import abstract_step, initial_state

from . import sizes
from .harness import Result, kernels_of, warm
from .profile import profile

# BF16 compiles to about 8 GB a block at 32,768 tokens, which sets the depth of every run. An allocator that grows
# as it goes needs room to spare.
_SPARE_BYTES, _BYTES_PER_BLOCK = 18e9, 8.2e9
_8B_BLOCKS, _1B_BLOCKS, _LLAMA_VOCABULARY = 32, 16, 128_256


def settings(recipe: str, watched: bool, size: str, memory_bytes: int | None) -> Config:
    """With no `memory_bytes`, a tiny model."""
    sequences, length = sizes.BATCHES[size] if memory_bytes else (2, 64)
    if memory_bytes is None:
        model, layers, vocabulary = sizes.TINY, 1, 256
    elif size == "1B":
        model, layers, vocabulary = sizes.LLAMA_1B, _1B_BLOCKS, _LLAMA_VOCABULARY
    else:
        model, layers = sizes.LLAMA_8B, max(1, int((memory_bytes - _SPARE_BYTES) / _BYTES_PER_BLOCK))
        # The head stays in BF16, so it is given the share of the work that it has in the whole model.
        vocabulary = _LLAMA_VOCABULARY * layers // _8B_BLOCKS // 256 * 256
    return Config(
        model=ModelConfig(
            vocab_size=vocabulary, layers=layers, rope_theta=500_000.0, tie_embeddings=size == "1B", **model._asdict()
        ),
        precision=PrecisionConfig(recipe=recipe),
        data=DataConfig(batch_size=sequences, seq_len=length),
        guard=GuardConfig(enabled=watched, health=watched),
    )


def step(small: bool, recipe: str, watched: bool = False, model: str = "8B", tuned: bool = False) -> Iterator[Result]:
    """`watched` turns on the health tally and the guard."""
    device = jax.devices()[0]
    config = settings(recipe, watched, model, None if small else device.memory_stats()["bytes_limit"])
    function, arguments = abstract_step(config, [device])
    lowered = function.lower(*arguments)
    if not small:
        warm([lowered])
    work = "train step" if model == "8B" else f"{model} train step"
    name = recipe + ", watched" * watched + ", tuned" * tuned

    def results() -> Iterator[Result]:
        compiled, state = lowered.compile(), initial_state(config, make_mesh(config, [device]))
        template = arguments[1].tokens
        windows = np.random.default_rng(0).integers(config.model.vocab_size, size=template.shape, dtype=np.int32)
        batch, losses = Batch(jax.device_put(windows, template.sharding)), []

        def one_step() -> jax.Array:
            nonlocal state
            state, output = compiled(state, batch)
            losses.append(output.loss)
            return output.loss

        tokens = config.data.batch_size * config.data.seq_len
        seconds = seconds_each({name: one_step}, rounds=1 if small else 3, round_seconds=0 if small else 1.2)
        if not np.isfinite(jax.device_get(losses)).all():
            raise FloatingPointError(f"The loss is not finite: {jax.device_get(losses)}")
        yield (
            work,
            {
                "seconds": seconds,
                "programs": {name: kernels_of(compiled)},
                "compiled_peak_bytes": {name: peak_bytes(compiled)},
                "real_peak_bytes": {name: (device.memory_stats() or {}).get("peak_bytes_in_use")},
                "last_loss": {name: float(losses[-1])},
                "blocks": config.model.layers,
                "tokens": tokens,
                "flops": tokens * flops_per_token(config.model, config.data.seq_len),
            },
        )
        yield work, {"profile": {name: attempt(profile, one_step)}}

    return results()
