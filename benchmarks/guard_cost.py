"""What health and the guard add to a train step: `python -m benchmarks.guard_cost [CONFIG [key=value ...]]`."""

import statistics
import sys
import time
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from benchmarks.record import record
from fp8jax_train.config.load import load_config
from fp8jax_train.data.batch import Batch
from fp8jax_train.models.decoder import layer_names
from fp8jax_train.parallel.mesh import TOKENS, make_mesh
from fp8jax_train.run.guard import Guard, StepResult
from fp8jax_train.run.step import initial_state, make_train_step

ROUNDS = 40


class Stepper:
    """Steps as the trainer does, with the host's share of the guard, but waits for each result."""

    def __init__(self, name: str, keys: Sequence[str]) -> None:
        config = load_config(name, keys)
        mesh, shape = make_mesh(config), (config.data.batch_size, config.data.seq_len + 1)
        tokens = np.random.default_rng(0).integers(0, config.model.vocab_size, shape, np.int32)
        self.batch = jax.device_put(Batch(tokens), NamedSharding(mesh, TOKENS))
        self.step, self.state = make_train_step(config, mesh), initial_state(config, mesh)
        self.guard = Guard(config.guard, layer_names(config), frozenset(), lambda *_: None)
        self.seconds()

    def seconds(self) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        self.state, output = jax.block_until_ready(self.step(self.state, self.batch))
        output = jax.device_get(output)
        result = StepResult(1, float(output.loss), float(output.grad_norm), output.health, used_fp8=True)
        self.guard.watch_layers(result)
        self.guard.has_diverged(result)
        return time.perf_counter() - wall, time.process_time() - cpu


def measure(name: str, keys: Sequence[str], rounds: int = ROUNDS) -> dict[str, float]:
    """Steps with and without take turns, so that both meet the same noise."""
    bare, guarded = Stepper(name, [*keys, "guard.enabled=false", "guard.health=false"]), Stepper(name, keys)
    pairs = np.array([(bare.seconds(), guarded.seconds()) for _ in range(rounds)])
    wall_cost, cpu_cost = np.median(pairs[:, 1] / pairs[:, 0], axis=0) - 1
    return {"bare_step_seconds": statistics.median(pairs[:, 0, 0]), "wall_cost": wall_cost, "cpu_time_cost": cpu_cost}


def main(name: str = "tiny", *keys: str) -> None:
    figures = {recipe: measure(name, [*keys, f"precision.recipe={recipe}"]) for recipe in ("current", "delayed")}
    device = jax.devices()[0]
    method = (
        f"Measured on {device.device_kind}: {' '.join((name, *keys))}, the median ratio of {ROUNDS} pairs of steps."
    )
    record(f"guard_cost_{device.platform}", method, figures)
    print(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
