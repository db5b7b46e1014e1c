"""What `autocast` fuses in models that know nothing of FP8, at the sizes of Llama 3 8B, read from the compiler.

    python -m benchmarks.fusion [-v]

It needs no GPU. `-v` lists the MiB that each kernel reads and writes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import fp8jax
from benchmarks import traffic
from benchmarks.gpu.layers import Block, EinsumBlock
from benchmarks.gpu.sizes import LLAMA_8B
from benchmarks.record import record
from pallas_kernels import h100

BF16, D, F = jnp.bfloat16, LLAMA_8B.width, LLAMA_8B.mlp_width
X = jax.ShapeDtypeStruct((4, 4096, D), BF16)
Weights = dict[str, Array]


def project(w: Weights, name: str, x: Array) -> Array:
    y = x @ w[name].astype(BF16)
    return y + w[f"{name}_bias"].astype(BF16) if f"{name}_bias" in w else y


def rms_norm(w: Weights, x: Array) -> Array:
    x = x.astype(jnp.float32)
    return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w["gain"]).astype(BF16)


def layer_norm(w: Weights, x: Array) -> Array:
    return (jax.nn.standardize(x.astype(jnp.float32)) * w["gain"] + w["shift"]).astype(BF16)


def mlp(norm: Callable[..., Array], activation: Callable[[Array], Array], w: Weights, x: Array) -> Array:
    x = norm(w, x)
    hidden = activation(project(w, "gate", x)) * project(w, "up", x) if "gate" in w else activation(project(w, "up", x))
    return project(w, "down", hidden)


def weights(names: str) -> Any:
    shapes: dict[str, Any] = dict.fromkeys(("gain", "shift", "down_bias"), (D,)) | dict.fromkeys(
        ("gate_bias", "up_bias"), (F,)
    )
    shapes |= {"gate": (D, F), "up": (D, F), "down": (F, D)}
    return {name: jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in names.split()}


LLAMA = functools.partial(mlp, rms_norm, jax.nn.silu), weights("gain gate up down")
OTHERS = {
    "LayerNorm, biases, GELU": (
        functools.partial(mlp, layer_norm, jax.nn.gelu),
        weights("gain shift up up_bias down down_bias"),
    ),
    "RMSNorm, squared ReLU": (
        functools.partial(mlp, rms_norm, lambda x: jnp.square(jax.nn.relu(x))),
        weights("gain up down"),
    ),
    "LayerNorm, biases, exact GeGLU": (
        functools.partial(mlp, layer_norm, functools.partial(jax.nn.gelu, approximate=False)),
        weights("gain shift gate gate_bias up up_bias down down_bias"),
    ),
}


def both_passes(function: Callable[..., Array]) -> Callable[..., Any]:
    def passes(weights: Any, x: Array, dy: Array) -> Any:
        y, pull = jax.vjp(function, weights, x)
        # In a model the cotangent comes long after the result, so no kernel can serve both passes.
        return y, pull(jax.lax.optimization_barrier((y, dy))[1])

    return passes


def converted(function: Callable[..., Array], weights: Any, recipe: str) -> tuple[Callable[..., Array], Any]:
    fp8 = fp8jax.autocast(function, recipe)
    if recipe != "delayed":
        return fp8, weights
    return lambda both, x: fp8(both[0], x, fp8_state=both[1]), (weights, fp8.init(weights, X))


def of_layer(make: Callable[..., nnx.Module], recipe: str) -> tuple[Callable[..., Array], Any]:
    graph, state = nnx.split(nnx.eval_shape(lambda: make(recipe=recipe, dtype=BF16, rngs=nnx.Rngs(0))))
    return lambda state, x: nnx.merge(graph, state)(x), state


def bytes_outside_gemms(function: Callable[..., Array], weights: Any) -> int:
    text = h100.lower(both_passes(function), weights, X, X).compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    kernels = [kernel for kernel in traffic.kernels(text or "") if kernel.kind == "other"]
    if "-v" in sys.argv:
        print(*(f"{k.name:44}{k.read >> 20:7}{k.written >> 20:7}" for k in kernels if k.read >> 22), "", sep="\n")
    return sum(kernel.read + kernel.written for kernel in kernels)


def block_seconds(recipe: str) -> dict[str, float]:
    """Of the blocks that the GPU report times, which leave attention out."""
    attended = X.update(shape=(*X.shape[:2], LLAMA_8B.heads, D // LLAMA_8B.heads))
    plain, (graph, state) = (
        EinsumBlock(LLAMA_8B),
        nnx.split(nnx.eval_shape(lambda: Block(LLAMA_8B, recipe=recipe, dtype=BF16, rngs=nnx.Rngs(0)))),
    )
    variables = jax.eval_shape(plain.init, jax.random.key(0), X, attended)

    def seconds(apply: Callable[..., Any], weights: Any, *xs: Any) -> float:
        outputs = jax.eval_shape(apply, weights, *xs)
        return fp8jax.estimate(both_passes(lambda weights, xs: apply(weights, *xs)), weights, xs, outputs).seconds

    return {
        "bf16": seconds(plain.apply, variables, X, attended),
        "autocast": seconds(fp8jax.autocast(plain.apply, recipe), variables, X, attended),
        "our_layers": seconds(lambda state, *xs: nnx.merge(graph, state)(*xs), state, X, X),
    }


def rollout_mib(wrap: Callable[..., Any]) -> int:
    """What an MLP moves for each of 100 tokens of a decoding loop, on 16 rows."""

    def rollout(w: Weights, x: Array) -> Array:
        return jax.lax.scan(lambda x, _: (LLAMA[0](w, x), None), x, length=100)[0]

    found = fp8jax.estimate(
        wrap(rollout), jax.tree.map(lambda w: w.update(dtype=BF16), LLAMA[1]), X.update(shape=(16, D))
    )
    return round(sum(kind.bytes for kind in found.kinds.values()) / 100 / 2**20)


def main() -> None:
    figures: dict[str, dict[str, float]] = {"llama_mlp_over_our_layer": {}, "block_scaling_over_bf16": {}}
    for recipe in ("current", "delayed", "rowwise", "block"):
        ours = of_layer(functools.partial(fp8jax.nnx.SwiGLU, D, F, norm=True), recipe)
        ratio = bytes_outside_gemms(*converted(*LLAMA, recipe)) / bytes_outside_gemms(*ours)
        figures["llama_mlp_over_our_layer"][recipe] = round(ratio, 3)
    for name, form in OTHERS.items():
        ratio = bytes_outside_gemms(*converted(*form, "block")) / bytes_outside_gemms(*form)
        figures["block_scaling_over_bf16"][name] = round(ratio, 3)
    for recipe in ("current", "block"):
        figures[f"block_ms_{recipe}"] = {name: round(1e3 * time, 2) for name, time in block_seconds(recipe).items()}
    figures["rollout_mib"] = {"bf16": rollout_mib(lambda f: f), "autocast": rollout_mib(fp8jax.autocast)}
    print(*figures.items(), sep="\n")
    record("fusion", "bytes read from the compiler, and times estimated, for an H100", figures)


if __name__ == "__main__":
    main()
