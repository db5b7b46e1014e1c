"""The three grouped GEMMs, and a mixture-of-experts layer with its routing, against the BF16 ragged dots of JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import fp8jax
from fp8jax._backends.cases import gemm_arguments
from fp8jax._perf.tune import layer_gemms
from fp8jax.nnx import MoE
from pallas_kernels.blocks import GROUP_ROWS
from pallas_kernels.epilogues import Accumulate

from . import sizes
from .harness import Contender, Result, Work, gaussians, kernel_backend, side_by_side

BF16 = jnp.bfloat16
Gemms = dict[str, Callable[[Array, Array, Array], Array]]
"""With the group sizes: "forward" takes x and w, "dgrad" dy and w, and "wgrad" x and dy."""


def _xla() -> Gemms:
    def general(contracting: tuple[int, int], group: list[int]) -> Any:
        numbers = lax.RaggedDotDimensionNumbers(((contracting[:1], contracting[1:]), ((), ())), [0], group)
        return functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)

    return {"forward": general((1, 1), [0]), "dgrad": general((1, 2), [0]), "wgrad": general((0, 0), [])}


def _mosaic(columns: int, stages: int) -> Gemms:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    tiles: Any = {"block_m": 128, "block_n": columns, "block_k": 64, "max_concurrent_steps": stages, "grid_block_n": 4}
    return {
        "forward": lambda x, w, sizes: ragged_dot(x, w, group_sizes=sizes, **tiles),
        "dgrad": lambda dy, w, sizes: ragged_dot(dy, w, group_sizes=sizes, transpose_rhs=True, **tiles),
        "wgrad": lambda x, dy, sizes: transposed_ragged_dot(x, dy, group_sizes=sizes, **tiles),
    }


def _peers(small: bool) -> dict[str, Gemms]:
    tiles = () if small else ((128, 4), (128, 2), (64, 4))
    return {"bf16, xla": _xla()} | {
        f"bf16, mosaic {n} columns {stages} stages": _mosaic(n, stages) for n, stages in tiles
    }


def gemm(small: bool) -> Iterator[Result]:
    backend, (groups, rows, k, n), works = kernel_backend(), sizes.grouped(small), {}
    shapes = {
        "forward": ((rows, k), (groups, k, n)),
        "dgrad": ((rows, n), (groups, k, n)),
        "wgrad": ((rows, k), (rows, n)),
    }

    def ours(recipe: str, name: str, shape: tuple[int, ...], load: np.ndarray | None = None, **more: Any) -> Contender:
        gemm = dataclasses.replace(layer_gemms(fp8jax.get_recipe(recipe), *shape)[name], **more)
        tiles = None if load is None else tuple(map(int, -(-load // GROUP_ROWS)))
        return Contender(functools.partial(backend.gemm, gemm), functools.partial(gemm_arguments, gemm, tiles))

    def with_load(operands: Callable[[], Any], load: Any) -> Callable[[], tuple]:
        return lambda: (*operands(), jnp.asarray(load))

    recipes = ("current",) if small else ("current", "block")
    for name in ("forward",) if small else shapes:
        dense = (rows // groups, groups * k, n) if name == "wgrad" else (rows, k, n)  # with a result as large
        fixed = {f"{recipe}, dense": ours(recipe, name, dense) for recipe in recipes}
        for label, load in list(sizes.loads(groups, rows).items())[small:]:
            contenders = fixed | {recipe: ours(recipe, name, (rows, k, n, groups), load) for recipe in recipes}
            if name == "wgrad":  # This includes a copy of the total, which a train step updates in place.
                adding = ours("current", name, (rows, k, n, groups), load, epilogue=Accumulate.name)
                contenders["current, added to a total"] = adding
            inputs = with_load(functools.partial(gaussians, *shapes[name]), load)
            contenders |= {
                peer: Contender(gemms[name], inputs, is_optional=True) for peer, gemms in _peers(small).items()
            }
            works[f"grouped {name}, {label}"] = Work(contenders, {"flops": sizes.flops((rows, k, n))})
    return side_by_side(works, small, 0.02)


def _bf16_layer(gemms: Gemms, layer: MoE, x: Array) -> Array:
    """The same router and weights. Tokens are sorted by gathers alone, in both passes."""

    @jax.custom_vjp
    def dot(x: Array, w: Array, sizes: Array) -> Array:
        return gemms["forward"](x, w, sizes)

    dot.defvjp(
        lambda *args: (gemms["forward"](*args), args),
        lambda args, dy: (gemms["dgrad"](dy, *args[1:]), gemms["wgrad"](args[0], dy, args[2]), None),
    )

    @jax.custom_vjp
    def permute(x: Array, order: Array, inverse: Array) -> Array:
        return x[order]

    permute.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, dy: (dy[inverse], None, None))

    gates, routing = layer._route(x)
    order = jnp.argsort(routing.experts.ravel())
    inverse, sizes = jnp.argsort(order), jnp.bincount(routing.experts.ravel(), length=layer.experts)
    rows = permute(jnp.repeat(x, layer.top_k, axis=0), order, inverse)
    gate_up = layer.gate_up.kernel[...].astype(BF16).reshape(layer.experts, layer.features, -1)
    gate, up = jnp.split(dot(rows, gate_up, sizes), 2, axis=1)
    out = permute(dot(jax.nn.silu(gate) * up, layer.down.kernel[...].astype(BF16), sizes), inverse, order)
    return (out.reshape(*gates.shape, -1) * gates[..., None]).sum(1).astype(BF16)


def layer(small: bool) -> Iterator[Result]:
    tokens, features, hidden, experts, top_k = sizes.moe(small)

    def module(recipe: str) -> MoE:
        return MoE(features, hidden, experts, top_k, balance_bias=True, dtype=BF16, recipe=recipe, rngs=nnx.Rngs(0))

    def inputs(skew: float) -> tuple:
        """Scores are near 1 / experts. A bias of that size makes the first experts the busiest."""
        made = module("current")
        made.router_bias[...] = skew * jnp.linspace(1, -1, experts) / experts  # type: ignore[index]
        return *nnx.state(made, nnx.Param, ...), *gaussians((tokens, features), (tokens, features))

    def passes(recipe: str, apply: Callable[..., Array]) -> Callable[..., Any]:
        graph = nnx.graphdef(nnx.eval_shape(lambda: module(recipe)))

        def run(weights: Any, bias: Any, x: Array, dy: Array) -> Any:
            y, pull = jax.vjp(lambda weights, x: apply(nnx.merge(graph, weights, bias), x), weights, x)
            return y, pull(dy)

        return run

    recipes = ("current",) if small else ("current", "block")
    functions = {recipe: passes(recipe, lambda layer, x: layer(x)) for recipe in recipes}
    functions |= {name: passes("bf16", functools.partial(_bf16_layer, gemms)) for name, gemms in _peers(small).items()}
    if not small:
        functions["bf16, ours"] = passes("bf16", lambda layer, x: layer(x))
        del functions["bf16, xla"]  # It multiplies every row by every expert, in about 200 GB.
    figures, works = {"tokens": tokens, "flops": 9 * sizes.flops((tokens * top_k, features, hidden))}, {}
    for label, skew in [("even", 0), ("skewed", 2)][small:]:
        made = functools.partial(inputs, skew)
        contenders = {name: Contender(run, made, is_optional=name not in recipes) for name, run in functions.items()}
        works[f"experts, {label}"] = Work(contenders, figures)
    return side_by_side(works, small, 0.05)
