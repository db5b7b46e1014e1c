"""What emulating FP8 costs on a CPU: a 1024³ matmul, forward and backward, beside plain BF16.

python -m benchmarks.cpu_speed
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import fp8jax
from benchmarks.record import record

SIZE, ROUNDS = 1024, 25


def both_passes(matmul: Callable[..., jax.Array], x: jax.Array, w: jax.Array, dy: jax.Array) -> Any:
    y, pull = jax.vjp(matmul, x, w)
    return y, pull(dy)


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    args = tuple(jax.random.normal(jax.random.key(0), (3, SIZE, SIZE), jnp.bfloat16))
    matmuls: dict[str, Callable[..., jax.Array]] = {"bf16": jnp.matmul}
    for name in ("current", "delayed", "rowwise", "block", "mxfp8"):
        matmuls[name] = functools.partial(
            fp8jax.matmul, recipe=name, state=fp8jax.init_state(name) if name == "delayed" else None
        )
    compiled = {
        name: jax.jit(functools.partial(both_passes, fn)).lower(*args).compile() for name, fn in matmuls.items()
    }
    best = dict.fromkeys(compiled, float("inf"))
    for _ in range(ROUNDS):
        for name, fn in compiled.items():
            start = time.perf_counter()
            jax.block_until_ready(fn(*args))
            best[name] = min(best[name], time.perf_counter() - start)
    figures = {name: {"ms": round(t * 1e3, 1), "over_bf16": round(t / best["bf16"], 2)} for name, t in best.items()}
    for name, figure in figures.items():
        print(f"{name:8}{figure['ms']:7} ms  {figure['over_bf16']}× BF16")
    record("cpu_speed", f"measured on a CPU: the best of {ROUNDS} interleaved rounds", figures)


if __name__ == "__main__":
    main()
