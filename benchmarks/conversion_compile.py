"""What `fp8jax.nnx.convert` adds to the time to trace and compile a training step of a 12-layer Transformer.

python -m benchmarks.conversion_compile [--recipes current] [--runs 3]
"""

import argparse
import multiprocessing
import os
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fp8jax
from benchmarks.record import record
from benchmarks.stock_models import Transformer
from pallas_kernels import h100

LAYERS, WIDTH, VOCABULARY, BATCH, CONTEXT = 12, 1024, 8192, 8, 512


def processor_seconds() -> float:
    """Of all threads, and of ptxas. Unlike the clock, this does not depend on the number of cores."""
    return sum(os.times()[:4])


def seconds_to_compile(target: str, recipe: str, scan: bool, layers: int = LAYERS) -> float:
    tx = fp8jax.optim.with_scales(optax.adamw(1e-3))

    def make() -> nnx.Module:
        model = Transformer(VOCABULARY, WIDTH, layers, CONTEXT, scan, nnx.Rngs(0))
        if recipe != "bf16":
            fp8jax.nnx.convert(model, recipe)
        return model

    def loss(model: Transformer, tokens: jax.Array) -> jax.Array:
        logits = model(tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(model: Any, state: Any, tokens: jax.Array) -> Any:
        updates, state = tx.update(jax.grad(loss)(model, tokens), state, model)
        return optax.apply_updates(model, updates), state

    model = jax.eval_shape(make)
    args = model, jax.eval_shape(tx.init, model), jax.ShapeDtypeStruct((BATCH, CONTEXT + 1), jnp.int32)
    jax.clear_caches()
    start = processor_seconds()
    (h100.lower(step, *args) if target == "h100" else jax.jit(step).lower(*args)).compile()
    return processor_seconds() - start


def after_warming_up(target: str, recipe: str, scan: bool) -> float:
    jax.config.update("jax_platforms", "cpu")
    seconds_to_compile(target, "bf16", scan=True, layers=1)  # starts the compiler
    return seconds_to_compile(target, recipe, scan)


def in_a_new_process(target: str, recipe: str, scan: bool) -> float:
    """Mosaic GPU keeps compiled kernels until the process ends, which would flatter every case but the first."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(after_warming_up, (target, recipe, scan))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["current"])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    recipes = ["bf16", *(fp8jax.get_recipe(name).name for name in args.recipes)]
    jax.config.update("jax_platforms", "cpu")
    figures: dict[str, Any] = {}
    for target in ["cpu", *(["h100"] if h100.available() else [])]:
        for scan in (False, True):
            runs = [{recipe: in_a_new_process(target, recipe, scan) for recipe in recipes} for _ in range(args.runs)]
            seconds = {recipe: min(run[recipe] for run in runs) for recipe in recipes}
            name = f"{target}, {'scanned' if scan else 'unrolled'}"
            figures[name] = {
                recipe: {"seconds": round(time, 1), "over_stock": round(time / seconds["bf16"], 2)}
                for recipe, time in seconds.items()
            }
            print(name, figures[name], flush=True)
    method = (
        f"Measured on a CPU: processor time to trace and compile, the least of {args.runs} new processes."
        " The H100 is compiled for, without autotuning."
    )
    record("conversion_compile", method, figures)


if __name__ == "__main__":
    main()
