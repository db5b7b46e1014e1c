"""Fills a tuning table: first each GEMM of each kernel backend, then the fastest backend with those choices."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.plans import Tiles

from .._ops.matmul import dot_general
from .._quant.recipes import DelayedScaling, Recipe
from .._quant.state import init_state, update_state
from . import tuning
from .call import call_of
from .epilogue_search import OF_GEMM, EpilogueSearch
from .gemm_search import GemmSearch, Say, fastest, layer_gemms, right_ones
from .kernels import KernelBackend
from .mosaic import Mosaic
from .timing import seconds_each
from .triton import Triton
from .variants import variant_of

# How much faster a backend must be to displace the first. Only Mosaic fuses norms and SwiGLU, which is not timed.
_MARGIN = 1.05
_BF16 = jnp.dtype(jnp.bfloat16)


def kernel_backends(device: jax.Device) -> list[KernelBackend]:
    return [kind(device.platform == "cpu", device.device_kind) for kind in (Mosaic, Triton)]


def tune_layer(
    table: tuning.Table, recipe: Recipe, m: int, k: int, n: int, say: Say, left_out: Collection[str] = ()
) -> None:
    """Adds `[m, k] @ [k, n]` and its gradients to `table`, timed on the default device. `left_out` names variants."""
    call = call_of(recipe, m, n, k, (_BF16,))
    backends = [backend for backend in kernel_backends(jax.local_devices()[0]) if backend.why_not(call) is None]
    keys = jax.random.split(jax.random.key(0), 3)
    x, w, dy = (jax.random.normal(key, shape, _BF16) for key, shape in zip(keys, ((m, k), (k, n), (m, n)), strict=True))
    w = w.astype(jnp.float32)

    def offered(candidates: list[Tiles]) -> list[Tiles]:
        return [tiles for tiles in candidates if variant_of(tiles) not in left_out]

    for backend in backends:
        for name, work in layer_gemms(recipe, m, k, n).items():
            (search := GemmSearch(backend, work, offered)).run(table, left_out, say)
            # A shape does not tell whether its layer is part of a SwiGLU, so every layer gets these.
            if isinstance(backend, Mosaic) and (name == "wgrad" or not isinstance(recipe, DelayedScaling)):
                EpilogueSearch(backend, search, OF_GEMM[name]).run(table, left_out, say)

    def layer(backend: str, x: Array, w: Array, dy: Array, state: Any) -> Any:
        def matmul(x: Array, w: Array, state: Any) -> Array:
            dimensions = (((1,), (0,)), ((), ()))
            return dot_general(x, w, dimensions, None, _BF16, recipe=recipe, state=state, backend=backend)

        y, pull = jax.vjp(matmul, x, w, state)
        return y, *pull(dy)

    with tuning.trying(table):
        state = None
        if isinstance(recipe, DelayedScaling):  # An empty history would cast everything twice.
            state = init_state(recipe)
            state = update_state(state, jax.jit(functools.partial(layer, "xla"))(x, w, dy, state)[-1])
        expected = jax.jit(functools.partial(layer, "xla"))(x, w, dy, state)[:3]
        names = [*(backend.name for backend in backends), "xla"]
        layers = {name: jax.jit(functools.partial(lambda *arguments: layer(*arguments)[:3], name)) for name in names}
        key = tuning.call_key(call)
        if seconds := seconds_each(dict(right_ones(key, layers, (x, w, dy, state), expected, say))):
            table.backends[key] = fastest(key, seconds, _MARGIN, say)
