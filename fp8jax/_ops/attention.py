"""`dot_product_attention`. Each pass is one equation, whose backend is chosen when it is lowered."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from .._backends.attention import choose, obstacle
from .._backends.select import Target, target_of_lowering
from .._backends.xla_attention import Attended, Masks, XlaAttention, cast, rotated, rotation
from .._quant import formats, tally
from .._quant.qarray import QArray, checked_array
from .._quant.recipes import Recipe
from .._quant.state import ScaleState
from .._sharding.layout import count, partition_spec, spec_of
from .._sharding.meshes import explicit_sizes, has_auto_axes, mesh_of, placed, varying_alike
from .linear import saved
from .settings import Settings, settings_of


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Any = None,
    return_residual: bool = False,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Any:
    """`jax.nn.dot_product_attention`, with both products of the forward pass in FP8, and the softmax in float32.

    Args:
        recipe: Gives the dtype of queries, keys and values; attention has scales of its own. If it leaves "forward"
            in high precision, this is JAX's function, and only then does `implementation` count.
        state: Its gradient tells `health` of the queries, and of the keys and values together.

    >>> x = jnp.ones((3, 1, 2))
    >>> dot_product_attention(x, x, x * jnp.arange(3.0)[:, None, None], is_causal=True)[:, 0, 0].tolist()
    [0.0, 0.5, 1.0]
    """
    q, k, v = map(checked_array, (query, key, value), ("query", "key", "value"))
    settings, scales = settings_of(q, k, recipe, state, backend)
    lengths = [None if x is None else jnp.asarray(x) for x in (query_seq_lengths, key_value_seq_lengths)]
    masks = Masks(*(None if x is None else jnp.asarray(x) for x in (bias, mask)), *lengths)
    options: dict[str, Any] = {"scale": scale, "is_causal": is_causal, "local_window_size": local_window_size}

    def stock(q: Array, k: Array, v: Array, masks: Masks, **more: Any) -> Any:
        given: Any = {"query_seq_lengths": masks.query_lengths, "key_value_seq_lengths": masks.key_lengths}
        return jax.nn.dot_product_attention(q, k, v, masks.bias, masks.mask, **given, **options, **more)

    if "forward" in settings.recipe.high_precision or not (q.size and k.size):
        return stock(q, k, v, masks, implementation=implementation, return_residual=return_residual)
    if jnp.dtype(settings.recipe.forward_dtype) not in formats.FP8_DTYPES:
        raise ValueError(f"Attention has no {settings.recipe.name} form. Use an FP8 recipe, such as current.")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # JAX names any mistake in the shapes.
        jax.eval_shape(stock, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (q, k, v, masks)))

    shape, dtype = q.shape, q.dtype
    q, k, v, bias, mask = jax.tree.map(lambda x: x[(None,) * (4 - x.ndim)], (q, k, v, *masks[:2]))
    if not isinstance(scale := shape[-1] ** -0.5 if scale is None else scale, numbers.Real):
        q, scale = q * jnp.asarray(scale, dtype), 1.0
    window: Any = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size
    plain = XlaAttention(float(scale) / len(rotation(shape[-1])), bool(is_causal), window and tuple(window))
    out, logsumexp = fp8_dot_product_attention(plain, settings, q, k, v, masks._replace(bias=bias, mask=mask), scales)
    out = out.reshape(shape).astype(dtype)
    if not return_residual:
        return out
    # The scores were those of the keys less their mean.
    mean = jnp.mean(k, 1, jnp.float32, keepdims=True, where=_counted(k, masks))
    mean = jnp.broadcast_to(mean[:, :, :, None], (*mean.shape[:3], q.shape[2] // k.shape[2], shape[-1]))
    shift = (q.astype(jnp.float32) * mean.reshape(len(q), 1, *q.shape[2:])).sum(-1) * float(scale)
    return out, lax.stop_gradient(logsumexp.mT + shift).reshape(shape[:-1]).astype(dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def fp8_dot_product_attention(
    plain: XlaAttention, settings: Settings, q: Array, k: Array, v: Array, masks: Masks, state: Array | None
) -> tuple[Array, Array]:
    """Explicit axes go on dividing the batch, and the heads if the keys have enough of them."""
    mesh = mesh_of(q, k, v)

    def local(*args: Any) -> tuple[Array, Array]:
        return _attention(AttentionPass(plain, settings), *varying_alike(args))

    if not mesh.explicit_axes:
        return local(q, k, v, masks, state)
    batch, _, heads, _ = spec_of(q)
    heads = () if k.shape[2] % count(explicit_sizes(mesh), heads) else heads
    of_heads, of_scores = (batch, (), heads), (batch, heads)
    arguments = jax.tree.leaves((q, k, v, masks, state))
    specs = [of_heads] * 3 + [
        tuple(axes if length > 1 else () for axes, length in zip(of_scores, x.shape, strict=False))
        for x in jax.tree.leaves(masks)
    ]
    specs += [()] * (state is not None)
    tree = jax.tree.structure((q, k, v, masks, state))
    return jax.shard_map(
        lambda *leaves: local(*jax.tree.unflatten(tree, leaves)),
        mesh=mesh,
        in_specs=tuple(map(partition_spec, specs)),
        out_specs=(partition_spec(of_heads), partition_spec(of_scores)),
        axis_names=frozenset(mesh.explicit_axes),
    )(*(placed(x, mesh, spec) for x, spec in zip(arguments, specs, strict=True)))


@dataclasses.dataclass(frozen=True)
class AttentionPass:
    plain: XlaAttention
    settings: Settings
    name: str = "forward"  # or "backward": the backend's method
    obstacle: str | None = None

    def __call__(self, *operands: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        return jax.tree.unflatten(
            jax.tree.structure(self.results(operands)), attention_p.bind(*leaves, op=self, tree=tree)
        )

    def results(self, operands: Any) -> Any:
        def like(x: Any, dtype: Any, shape: Sequence[int] | None = None) -> Any:
            return x if x is None else jax.ShapeDtypeStruct(x.shape if shape is None else shape, dtype)

        first, k, v, masks = operands[:4]
        if self.name == "backward":
            dtype = jnp.bfloat16 if first.out.dtype == jnp.bfloat16 else jnp.float32
            return *(like(x, dtype) for x in (first.out, k, v)), like(masks.bias, getattr(masks.bias, "dtype", None))
        batch, queries, heads, _ = first.shape
        narrow = QArray(like(first, k.data.dtype), like(first, "float32", (batch, queries, heads, 1)), (1, 1, 1, -1))
        return Attended(like(first, first.dtype), like(first, "float32", (batch, heads, queries)), narrow)

    def backend(self, target: Target, obstacle: str | None = None) -> tuple[XlaAttention, str]:
        return choose(self.settings.backend, self.plain, target, self.obstacle or obstacle)

    def run(self, backend: XlaAttention, tree: Any, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(getattr(backend, self.name)(*jax.tree.unflatten(tree, leaves)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(
    op: AttentionPass, q: Array, k: Array, v: Array, masks: Masks, state: Array | None
) -> tuple[Array, Array]:
    return _forward(op, q, k, v, masks, state)[0]


def _forward(op: AttentionPass, q: Array, k: Array, v: Array, masks: Masks, state: Array | None) -> Any:
    counted, keys = _counted(k, masks), rotated(k)
    # What all keys have in common moves a query's scores alike, and would only use up FP8's precision.
    common = jnp.mean(keys, 1, keepdims=True, where=counted)
    exact = keys - common, v
    narrow = [cast(x, op.settings.recipe.forward_dtype, (1, 3), counted) for x in exact]
    attended = _checked(op, q, narrow[0], masks)(q, *narrow, masks)
    # The remat policy "gemms" keeps what has this name.
    out, logsumexp = (checkpoint_name(x, "attention") for x in attended[:2])
    attended = Attended(out, logsumexp, saved(attended.q))
    found = None if state is None else saved(_tally(attended.q, narrow, exact, state))
    return attended[:2], (attended, *saved(narrow), masks, found)


def _backward(op: AttentionPass, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    (attended, k, v, masks, found), (dy, _) = residuals, cotangents
    backward = dataclasses.replace(_checked(op, dy, k, masks), name="backward")
    dq, dk, dv, d_bias = backward(attended, k, v, masks, dy)
    dq, dk = (rotated(x, back=True) for x in (dq, dk))
    return *(x.astype(dy.dtype) for x in (dq, dk, dv)), Masks(d_bias, None, None, None), found


_attention.defvjp(_forward, _backward)


def _counted(k: Array, masks: Masks) -> Array | None:
    """Keys past a sequence's length change no scale, unless there are no others."""
    if masks.key_lengths is None:
        return None
    lengths = masks.key_lengths[:, None, None, None]
    return (jnp.arange(k.shape[1])[None, :, None, None] < lengths) | (lengths <= 0)


def _checked(op: AttentionPass, q: Array, k: QArray, masks: Masks) -> AttentionPass:
    over_auto_axes = _AUTO_AXES if has_auto_axes(mesh_of(q)) else None
    return dataclasses.replace(op, obstacle=obstacle(op.plain, q, k, masks) or over_auto_axes)


def _tally(q: QArray, narrow: Sequence[QArray], exact: Sequence[Array], state: Array) -> Array:
    """Queries are judged by their scales alone, since each has its own. No gradient is quantized."""

    def row(copies: Sequence[QArray], flushed: Any) -> tuple[Array, Array, int]:
        amax = formats.amax(jnp.stack([formats.amax(x.scale) for x in copies])) * formats.largest(q.data.dtype)
        nonfinite = sum(jnp.isnan(x.scale).mean(dtype=jnp.float32) * float(x.data.size) for x in copies)
        counts = jnp.stack([0.0, flushed, nonfinite])
        return amax, counts, sum(x.data.size for x in copies)

    pairs = zip(narrow, exact, strict=True)
    flushed = sum(((x != 0) & (copy.data.astype(jnp.float32) == 0)).sum(dtype=jnp.float32) for copy, x in pairs)
    return varying_alike(tally.of_one_use([row([q], 0.0), row(narrow, flushed), None], state.shape[-1]), state)


_AUTO_AXES = "XLA cannot divide its kernel over Auto axes; call it inside shard_map"


def _abstract_eval(*avals: Any, op: AttentionPass, tree: Any) -> list[Any]:
    whole = jax.NamedSharding(avals[0].sharding.mesh, jax.P())
    results = jax.tree.leaves(op.results(jax.tree.unflatten(tree, avals)))
    return [avals[0].update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=whole) for x in results]


def _lower(ctx: Any, *values: Any, op: AttentionPass, tree: Any) -> Any:
    axes = ctx.module_context.axis_context  # Only now does it show if shardings were named in `in_shardings` alone.
    is_divided = isinstance(axes, mlir.ShardingContext) and axes.num_devices > 1
    backend, _ = op.backend(target_of_lowering(ctx.module_context, op.settings.target), _AUTO_AXES * is_divided or None)
    return mlir.lower_fun(functools.partial(op.run, backend, tree), multiple_results=True)(ctx, *values)


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """The mapped axis joins the batch."""
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)]
    batch = leaves[0].shape[1]
    joined = (jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:]) for x in leaves)
    results = [x.reshape(size, batch, *x.shape[1:]) for x in attention_p.bind(*joined, **params)]
    bias = jax.tree.unflatten(params["tree"], leaves)[3].bias
    if params["op"].name == "backward" and bias is not None and bias.shape[1] < batch:
        results[-1] = results[-1].sum(1, keepdims=True)
    return results, [0] * len(results)


attention_p = Primitive("fp8jax_attention")
attention_p.multiple_results = True
attention_p.def_impl(jax.jit(attention_p.bind, static_argnames=("op", "tree")))
attention_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(attention_p, _lower)
batching.primitive_batchers[attention_p] = _batch
