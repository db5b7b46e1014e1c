"""Stock Flax models, converted with one line, beside their BF16 twins: the same seeds, data and hyperparameters.

python -m benchmarks.parity [--recipes current delayed block] [--seeds 5]
"""

import argparse
import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import fp8jax
from benchmarks.record import record
from benchmarks.stock_models import CNN, LSTM, Transformer

BATCH, CONTEXT, WIDTH, VOCABULARY = 16, 32, 64, 128
Examples = tuple[np.ndarray, np.ndarray]
Model = tuple[Callable[..., Any], Any]  # a function of variables and inputs, and the variables


class Task(NamedTuple):
    make: Callable[[jax.Array, str], Model]
    examples: Callable[[], Examples]
    steps: int
    batch: int
    learning_rate: float


def digits() -> Examples:
    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32).reshape(-1, 8, 8, 1), labels


def documentation() -> Examples:
    """Python's reference manual, as ASCII. Topics share paragraphs, so each is taken once."""
    paragraphs = dict.fromkeys(" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n"))
    text = np.frombuffer("\n".join(paragraphs).encode("ascii", "replace"), np.uint8).astype(np.int32)
    windows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return windows[:, :-1], windows[:, 1:]


def cnn(key: jax.Array, recipe: str) -> Model:
    model = CNN() if recipe == "bf16" else fp8jax.linen.convert(CNN(), recipe)
    return model.apply, model.init(key, jnp.zeros((1, 8, 8, 1)))


def from_nnx(make: Callable[[nnx.Rngs], nnx.Module], key: jax.Array, recipe: str) -> Model:
    model = make(nnx.Rngs(key))
    if recipe != "bf16":
        fp8jax.nnx.convert(model, recipe)
    graph, variables = nnx.split(model)
    return lambda variables, inputs: nnx.merge(graph, variables)(inputs), variables


def lstm(key: jax.Array, recipe: str) -> Model:
    return from_nnx(functools.partial(LSTM, VOCABULARY, WIDTH), key, recipe)


def transformer(key: jax.Array, recipe: str) -> Model:
    return from_nnx(functools.partial(Transformer, VOCABULARY, WIDTH, 2, CONTEXT, True), key, recipe)


TASKS = {
    "CNN": Task(cnn, digits, 300, 32, 1e-2),
    "LSTM": Task(lstm, documentation, 300, BATCH, 2e-2),
    "Transformer": Task(transformer, documentation, 300, BATCH, 1e-2),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def held_out_loss(task: Task, recipe: str, key: jax.Array, training: Examples, held_out: Examples) -> jax.Array:
    """Trains from `key` on batches of `training`. The loss is that of the model as it was trained, in FP8 or not."""
    apply, variables = task.make(key, recipe)
    schedule = optax.warmup_cosine_decay_schedule(0, task.learning_rate, task.steps // 10, task.steps)
    tx = fp8jax.optim.with_scales(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule)))

    def loss(variables: Any, examples: Any) -> jax.Array:
        logits = apply(variables, examples[0]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples[1]).mean()

    def step(carry: Any, examples: Any) -> tuple[Any, None]:
        variables, state = carry
        updates, state = tx.update(jax.grad(loss)(variables, examples), state, variables)
        return (optax.apply_updates(variables, updates), state), None

    (variables, _), _ = jax.lax.scan(step, (variables, tx.init(variables)), training)
    return loss(variables, held_out)


def losses(task: Task, recipe: str, seeds: int) -> list[float]:
    inputs, labels = task.examples()
    order = np.random.default_rng(0).permutation(len(inputs))
    held_out, rest = np.split(order, [min(len(order) // 5, 512)])
    found = []
    for seed in range(seeds):
        batches = np.random.default_rng(seed).choice(rest, (task.steps, task.batch))
        sets = ((inputs[chosen], labels[chosen]) for chosen in (batches, held_out))
        found.append(float(held_out_loss(task, recipe, jax.random.key(seed), *sets)))
    return found


def summary(found: list[float], baseline: list[float]) -> dict[str, Any]:
    gap, spread = np.mean(found) - np.mean(baseline), np.std(baseline, ddof=1)
    return {
        "losses": [round(loss, 5) for loss in found],
        "mean": round(float(np.mean(found)), 4),
        "std": round(float(np.std(found, ddof=1)), 4),
        "gap_percent": round(float(100 * gap / np.mean(baseline)), 2),
        "matches": bool(abs(gap) <= max(0.01 * np.mean(baseline), spread)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["current", "delayed", "block"])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("a spread needs at least two seeds")
    recipes = [fp8jax.get_recipe(name).name for name in options.recipes]
    figures: dict[str, dict[str, Any]] = {}
    for name, task in TASKS.items():
        baseline = losses(task, "bf16", options.seeds)
        figures[name] = {"steps": task.steps, "batch": task.batch}
        for recipe in ["bf16", *recipes]:
            found = baseline if recipe == "bf16" else losses(task, recipe, options.seeds)
            row = figures[name][recipe] = summary(found, baseline)
            verdict = "matches" if row["matches"] else "DIFFERS"
            print(
                f"{name:12}{recipe:9}{row['mean']:.4f} ± {row['std']:.4f} {row['gap_percent']:+6.2f}%  {verdict}",
                flush=True,
            )
    method = (
        f"measured on {jax.devices()[0].device_kind}: held-out cross-entropy after training, {options.seeds} seeds. "
        "A recipe matches if its mean is within 1% of BF16's, or within BF16's standard deviation."
    )
    record("parity", method, figures)


if __name__ == "__main__":
    main()
