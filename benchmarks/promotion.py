"""Where a GEMM needs promotion, by the model of the H100's accumulator.

    python -m benchmarks.promotion TEXT [--recorded DOTS.npz]

It takes the operands of SmolLM2-135M's GEMMs on 16,384 tokens of TEXT, and compares the error that the accumulator adds
with the error of rounding to FP8. DOTS.npz holds an H100's own results, with which the model is checked first:
`e4m3_a` and `e4m3_b` are bytes [count, 32], `e4m3_d` their float32 dot products, and the same for `e5m2`.
"""

import argparse
import collections
import itertools
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import ml_dtypes
import numpy as np

from benchmarks.record import record
from benchmarks.tensor_core import SUMS, accumulated
from fp8jax._core.linear import LinearPlan
from fp8jax_train.config.load import load_config
from fp8jax_train.data.batch import Batch
from fp8jax_train.data.tokenizer import load_tokenizer
from fp8jax_train.models.weights import load_model
from fp8jax_train.parallel.mesh import make_mesh
from fp8jax_train.run.sources import open_source

MODEL, SEQUENCES, LENGTH = "HuggingFaceTB/SmolLM2-135M", 32, 512
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
SAMPLE = 32  # rows, and columns, of each result
EVERY = 3  # It takes every third layer, and so each of a block's four in turn.
Operands = tuple[np.ndarray, np.ndarray, np.ndarray]  # x [tokens, k], w [k, n] and dy [tokens, n]


def recorded_matches(path: Path) -> dict[str, str]:
    dots, matches = np.load(path), {}
    for name, dtype in (("e4m3", E4M3), ("e5m2", E5M2)):
        equal = accumulated(dots[f"{name}_a"].view(dtype), dots[f"{name}_b"].view(dtype)) == dots[f"{name}_d"]
        matches[name] = f"{equal.sum()} of {equal.size}"
    return matches


def ratios(a: np.ndarray, b: np.ndarray, dtypes: tuple[Any, Any], by_row: bool) -> dict[str, float]:
    """For `a @ b.T`: the L2 error that each way of summing adds, over that of rounding the operands to FP8."""
    exact, rounded, scales = [], [], []
    for x, dtype in zip((a, b), dtypes, strict=True):
        # The largest rows weigh most in an L2 error, so a quarter of the sample is those.
        amaxes = np.abs(x).max(1).astype(np.float64)
        order = np.argsort(-amaxes)
        rows = np.concatenate([order[: SAMPLE // 4], np.random.default_rng(0).choice(order, SAMPLE - SAMPLE // 4)])
        scale = np.maximum(amaxes[rows, None] if by_row else amaxes.max(), 1e-30) / float(ml_dtypes.finfo(dtype).max)
        exact.append(x[rows].astype(np.float64))
        rounded.append((exact[-1] / scale).astype(np.float32).astype(dtype))
        scales.append(scale)
    scale = scales[0] * np.transpose(scales[1])
    in_fp8 = rounded[0].astype(np.float64) @ rounded[1].astype(np.float64).T
    of_fp8 = np.linalg.norm(in_fp8 * scale - exact[0] @ exact[1].T)
    errors = {name: (add(rounded[0][:, None], rounded[1][None]) - in_fp8) * scale for name, add in SUMS.items()}
    return {name: float(np.linalg.norm(error) / of_fp8) for name, error in errors.items()}


def operands_of(text: Path) -> tuple[list[Operands], list[Operands]]:
    """Of the blocks' layers in a BF16 backward pass, and of heads of several sizes over one sequence."""
    config = load_config("tiny", [f"init_from={MODEL}", "precision.recipe=bf16", "model.scan=false"])
    mesh, captured = make_mesh(config, jax.devices()[:1]), collections.defaultdict[int, list](list)
    model = load_model(config, mesh, open_source(MODEL).reader(mesh))
    tokens = load_tokenizer(MODEL).encode([text.read_text(encoding="utf-8")[:100_000]])[0].astype(np.int32)
    counter, backward = itertools.count(), LinearPlan.backward

    def capturing(plan: LinearPlan, residuals: Any, dy: Any, *rest: Any) -> Any:
        if (index := next(counter)) % EVERY == 0:
            _, _, k, n = plan.sizes
            arrays = residuals.x.reshape(-1, k), residuals.w.reshape(k, n), dy.value.reshape(-1, n)
            jax.debug.callback(lambda *arrays: captured[index].append(tuple(map(np.asarray, arrays))), *arrays)
        return backward(plan, residuals, dy, *rest)

    windows = tokens[: SEQUENCES * (LENGTH + 1)].reshape(SEQUENCES, 1, LENGTH + 1)
    with jax.set_mesh(mesh), mock.patch.object(LinearPlan, "backward", capturing):
        gradient = jax.jit(jax.grad(lambda model, window: model.loss(Batch(window))))
        for window in windows:
            jax.block_until_ready(gradient(model, window))
        jax.effects_barrier()
        hidden = np.asarray(jax.jit(type(model).hidden)(model, windows[0][:, :-1])[0], np.float32)
    table = np.asarray(model.output_table, np.float32)
    heads, targets = [], windows[0][0, 1:]
    for size in (len(table), 16_384, 4096):  # The first tokens of the vocabulary are the most frequent.
        rows, w = hidden[targets < size], table[:size].T
        heads.append(
            (rows, w, np.asarray(jax.nn.softmax(rows @ w)) - (np.arange(size) == targets[targets < size, None]))
        )
    layers = [
        (np.concatenate([x for x, _, _ in calls]), calls[0][1], np.concatenate([dy for _, _, dy in calls]))
        for calls in captured.values()
    ]
    return layers, heads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--recorded", type=Path)
    options = parser.parse_args()
    figures: dict[str, Any] = {"recorded": recorded_matches(options.recorded)} if options.recorded else {}
    print(figures, flush=True)
    layers, heads = operands_of(options.text)
    for recipe, gradient_dtype in (("current", E5M2), ("rowwise", E4M3)):
        rows = collections.defaultdict(list)
        for prefix, (x, w, dy) in [
            *(("", layer) for layer in layers),
            *((f"head of {head[1].shape[1]}, ", head) for head in heads),
        ]:
            rows[f"{prefix}forward"].append(ratios(x, w.T, (E4M3, E4M3), recipe == "rowwise"))
            rows[f"{prefix}dgrad"].append(ratios(dy, w, (gradient_dtype, E4M3), recipe == "rowwise"))
            if not prefix:
                rows["wgrad"].append(ratios(x.T, dy.T, (E4M3, gradient_dtype), recipe == "rowwise"))
        worst = {gemm: {name: round(max(row[name] for row in of), 3) for name in SUMS} for gemm, of in rows.items()}
        figures[recipe] = worst
        print(recipe, worst, flush=True)
    method = (
        "Computed on a CPU with the bit-exact model: the accumulator's L2 error over that of rounding to FP8, on "
        f"{SAMPLE}×{SAMPLE} results of each GEMM. Each figure is the worst of {len(layers)} layers."
    )
    record("promotion", method, {"model": MODEL, "text": options.text.name, "tokens": SEQUENCES * LENGTH, **figures})


if __name__ == "__main__":
    main()
