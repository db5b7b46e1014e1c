"""Adam with its two moments stored in BF16 or FP8. The arithmetic is optax's, in float32."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._quant import formats
from .._quant.blocks import block_amax, spread, whole_blocks
from ._rounding import key_of, round_at_random

MOMENTS = ("fp32", "bf16", "fp8")
_BLOCK = 128
_TINY = 2.0**-124
_TOP_OCTAVE, _NORMAL_OCTAVES, _SMALLEST = 8, 14, 2.0**-9  # of E4M3


class NarrowAdamState(NamedTuple):
    """Each field after `count` mirrors the parameters with one array a leaf, which NNX and orbax need."""

    count: Array  # type: ignore[assignment]
    mu: Any
    nu: Any
    ratio_scale: Any = None  # In FP8, `mu` times this is the first moment over the root of the second.
    nu_top: Any = None  # int8: log2 of a bound on each block
    nu_stretch: Any = None  # int8: log2 of the power that each block is raised to


def scale_by_adam(
    b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, *, moments: str = "fp32"
) -> optax.GradientTransformation:
    """`optax.scale_by_adam`, with moments that take 8 ("fp32"), 4 ("bf16") or about 2 ("fp8") bytes a parameter.

    Narrow moments are rounded stochastically, or their slow decay would stall. In FP8 they are E4M3 in blocks of 128.
    Each block of the second moment is first raised to the power that spreads it over E4M3's range, after COAT
    (arXiv 2410.19313), and a positive one never becomes zero. The first moment is stored divided by the root of the
    second, so that a weight with small gradients loses nothing to its neighbours.
    """
    if moments not in MOMENTS:
        raise ValueError(f"moments must be one of {', '.join(MOMENTS)}, not {moments!r}.")
    adam = optax.scale_by_adam(b1, b2, eps)
    store, load = (_store_fp8, _load_fp8) if moments == "fp8" else (_store_bf16, _load_bf16)

    def upcast(tree: Any) -> Any:
        def leaf(x: Any) -> Any:
            if moments != "fp32" and jnp.iscomplexobj(x):
                raise TypeError(f'Complex parameters need moments="fp32", not {moments!r}.')
            return x if moments == "fp32" and jnp.asarray(x).dtype.itemsize >= 4 else jnp.asarray(x, jnp.float32)

        return jax.tree.map(leaf, tree)

    def stored(state: Any) -> Any:
        if moments == "fp32":
            return state
        tree: Any
        mus, tree = jax.tree.flatten(state.mu)
        pairs = enumerate(zip(mus, jax.tree.leaves(state.nu), strict=True))
        leaves = [store(mu, nu, key_of(state.count, index)) for index, (mu, nu) in pairs]
        fields = range(5 if moments == "fp8" else 2)
        return NarrowAdamState(state.count, *(tree.unflatten([leaf[i] for leaf in leaves]) for i in fields))

    def loaded(state: Any, tree: Any) -> Any:
        if moments == "fp32":
            return state
        fields = [jax.tree.leaves(field) for field in state[1:] if field is not None]
        pairs = [load(*leaf) for leaf in zip(*fields, strict=True)]
        return optax.ScaleByAdamState(state.count, *(tree.unflatten([pair[i] for pair in pairs]) for i in range(2)))

    def init(params: Any) -> Any:
        return stored(adam.init(upcast(params)))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power.
            updates, stepped = adam.update(upcast(grads), loaded(state, jax.tree.structure(grads)))
            # In the dtypes that optax's Adam gives, which `optax.apply_if_finite` needs.
            dtypes = jax.tree.map(jnp.result_type, grads, grads if params is None else params)
        return jax.tree.map(jnp.astype, updates, dtypes), stored(stepped)

    return optax.GradientTransformation(init, update)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-4,
    mask: Any = None,
    *,
    moments: str = "fp32",
) -> optax.GradientTransformation:
    """`optax.adamw` on this module's `scale_by_adam`."""
    return optax.chain(
        scale_by_adam(b1, b2, eps, moments=moments),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


@jax.jit
def _store_bf16(mu: Array, nu: Array, key: Array) -> tuple[Array, ...]:
    return _rounded(mu, jnp.bfloat16, key), _rounded(nu, jnp.bfloat16, key_of(key))


def _rounded(x: Array, dtype: Any, key: Array) -> Array:
    return round_at_random(x, dtype, key).astype(dtype)


def _load_bf16(*stored: Array) -> tuple[Array, ...]:
    return tuple(moment.astype(jnp.float32) for moment in stored)


@jax.jit
def _store_fp8(mu: Array, nu: Array, key: Array) -> tuple[Array, ...]:
    block = block_for(mu.shape)

    def block_max(x: Array) -> Array:
        return block_amax(whole_blocks(x, block), block)

    # Powers of two keep the grid still from step to step. On a moving grid, rounding noise would pile up.
    nu = jnp.minimum(nu, 2.0**127)
    octaves = jnp.log2(nu)
    top = jnp.clip(jnp.ceil(jnp.log2(block_max(nu))), -126, 127)
    bottom = jnp.minimum(-jnp.log2(block_max(jnp.where(nu > 0, 1 / nu, 0))), top - 1)
    stretch = jnp.clip(jnp.floor(jnp.log2(_NORMAL_OCTAVES / (top - bottom))), -3, 3)
    below_top = octaves - spread(top, block, nu.shape)
    spread_out = jnp.exp2(below_top * spread(jnp.exp2(stretch), block, nu.shape) + _TOP_OCTAVE)
    nu = _rounded(jnp.where(nu == 0, 0, jnp.maximum(spread_out, _SMALLEST)), formats.E4M3, key)
    top, stretch = top.astype(jnp.int8), stretch.astype(jnp.int8)
    mu, scale = store_ratio(mu, second_moment(nu, top, stretch), key_of(key))
    return mu, nu, scale, top, stretch


def store_ratio(mu: Array, nu: Array, key: Array) -> tuple[Array, Array]:
    """The first moment over the root of the second, as E4M3 data and each block's scale."""
    block, ratio = block_for(mu.shape), mu * jax.lax.rsqrt(jnp.maximum(nu, _TINY))
    scale = formats.scale_for(block_amax(whole_blocks(ratio, block), block), formats.E4M3, pow2=True)
    return _rounded(ratio / spread(scale, block, mu.shape), formats.E4M3, key), scale


@jax.jit
def _load_fp8(mu: Array, nu: Array, scale: Array, top: Array, stretch: Array) -> tuple[Array, ...]:
    nu, scale = second_moment(nu, top, stretch), spread(scale, block_for(mu.shape), mu.shape)
    return mu.astype(jnp.float32) * scale * jnp.sqrt(jnp.maximum(nu, _TINY)), nu


def second_moment(*stored: Array) -> Array:
    """The float32 values of a stored `nu`, `nu_top` and `nu_stretch`."""
    nu, top, stretch = (part.astype(jnp.float32) for part in stored)
    top, shrink = (spread(part, block_for(nu.shape), nu.shape) for part in (top, jnp.exp2(-stretch)))
    return jnp.exp2((jnp.log2(nu) - _TOP_OCTAVE) * shrink + top)


def block_for(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Blocks lie along the last axis on which eight shards would hold whole blocks. They never depend on the mesh."""
    axis = max(range(len(shape)), key=lambda i: (shape[i] % (8 * _BLOCK) == 0, shape[i] >= _BLOCK, i), default=0)
    return tuple(_BLOCK if i == axis else 1 for i in range(len(shape)))
