"""Every data × fsdp × tensor shape of eight simulated devices, against one device's loss curve."""

import itertools
import math

import jax
import numpy as np
from jax.sharding import NamedSharding

from benchmarks.record import record
from fp8jax_train.config.load import load_config
from fp8jax_train.data.batch import Batch
from fp8jax_train.data.corpus import python_library
from fp8jax_train.parallel.mesh import TOKENS, make_mesh
from fp8jax_train.run.step import initial_state, make_train_step

STEPS = 10
MODEL = ("model.width=64", "model.layers=1", "model.heads=8", "model.kv_heads=8", "model.mlp_width=192")
KEYS = (*MODEL, "data.batch_size=8", "data.seq_len=16", "optim.warmup_steps=2")
ALL_SHAPES = [shape for shape in itertools.product((1, 2, 4, 8), repeat=3) if math.prod(shape) == 8]
# Shards of this model split every scale block.
SHAPES: dict[str, list[tuple[int, ...]]] = {"current": ALL_SHAPES, "block": [(1, 4, 2)]}


def losses(recipe: str, shape: tuple[int, ...]) -> np.ndarray:
    sizes = [f"mesh.{axis}={size}" for axis, size in zip(("data", "fsdp", "tensor"), shape, strict=True)]
    config = load_config("tiny", [*KEYS, *sizes, f"precision.recipe={recipe}"])
    mesh = make_mesh(config, jax.devices("cpu")[: math.prod(shape)])
    step, state, curve = make_train_step(config, mesh), initial_state(config, mesh), []
    text = np.frombuffer(python_library()[0].read_bytes(), np.uint8)[: STEPS * 8 * 17]
    for batch in text.reshape(STEPS, 8, 17).astype(np.int32):
        state, output = step(state, jax.device_put(Batch(batch), NamedSharding(mesh, TOKENS)))
        curve.append(float(output.loss))
    return np.array(curve)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is all the cost.
    figures = {}
    for recipe, shapes in SHAPES.items():
        expected = losses(recipe, (1, 1, 1))
        gaps = {"×".join(map(str, shape)): np.abs(losses(recipe, shape) / expected - 1).max() for shape in shapes}
        figures[recipe] = {"one_device_loss": expected.tolist(), "largest_relative_gap": gaps}
    record("meshes", f"Measured on simulated CPU devices: {STEPS} steps of tiny with {' '.join(KEYS)}.", figures)
    print(figures)


if __name__ == "__main__":
    main()
