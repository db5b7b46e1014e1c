"""`dot_product_attention`. Each of its two passes is one equation, whose backend is chosen when it is lowered."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike, DTypeLike

from .._backends import mosaic_attention
from .._backends.base import Request
from .._backends.xla_attention import Attended, Attention, Masks, cast, rotated, rotation
from .._core.driver import Op, Plan, drive
from .._core.linear import saved
from .._core.primitive import backend_at_lowering, partitioned_devices
from .._core.settings import Settings, settings_of
from .._quant import formats, tally
from .._quant.qarray import QArray, checked_array
from .._quant.recipes import Recipe
from .._quant.state import ScaleState
from .._sharding.layout import partition_spec, shard_count, spec_of
from .._sharding.meshes import explicit_sizes, has_auto_axes, mesh_of, varying_alike

_AUTO_AXES = "XLA cannot partition the attention kernel over Auto axes; call it inside shard_map"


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
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Array | tuple[Array, Array]:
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
    masks = Masks(*(x if x is None else jnp.asarray(x) for x in (bias, mask, query_seq_lengths, key_value_seq_lengths)))

    def stock(q: Array, k: Array, v: Array, masks: Masks, **more: object) -> Array | tuple[Array, Array]:
        more |= {"query_seq_lengths": masks.query_lengths, "key_value_seq_lengths": masks.key_lengths}
        more |= {"scale": scale, "is_causal": is_causal, "local_window_size": local_window_size}
        return jax.nn.dot_product_attention(q, k, v, masks.bias, masks.mask, **more)  # type: ignore[call-overload]

    if "forward" in settings.recipe.high_precision or not (q.size and k.size):
        return stock(q, k, v, masks, implementation=implementation, return_residual=return_residual)
    if jnp.dtype(settings.recipe.forward_dtype) not in formats.FP8_DTYPES:
        raise ValueError(f"Attention has no {settings.recipe.name} form. Use an FP8 recipe, such as current.")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # JAX names any mistake in the shapes.
        jax.eval_shape(stock, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (q, k, v, masks)))

    shape, dtype = q.shape, q.dtype
    q, k, v, bias, mask = jax.tree.map(lambda x: x[(None,) * (4 - x.ndim)], (q, k, v, masks.bias, masks.mask))
    if not isinstance(scale := shape[-1] ** -0.5 if scale is None else scale, numbers.Real):
        q, scale = q * jnp.asarray(scale, dtype), 1.0
    window = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size
    attention = Attention(
        scale=float(scale) / len(rotation(shape[-1])), causal=bool(is_causal), window=window and (window[0], window[1])
    )
    arguments = _Arguments(q=q, k=k, v=v, masks=masks._replace(bias=bias, mask=mask), state=scales)  # type: ignore[arg-type]
    out, logsumexp = fp8_dot_product_attention(_AttentionOp(attention=attention, settings=settings), arguments)
    out = out.reshape(shape).astype(dtype)
    return (out, lax.stop_gradient(logsumexp).reshape(shape[:-1]).astype(dtype)) if return_residual else out


class _Arguments(NamedTuple):
    q: Array
    k: Array
    v: Array
    masks: Masks
    state: Array | None


class _Residuals(NamedTuple):
    attended: Attended
    k: QArray
    v: QArray
    masks: Masks
    tally: Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AttentionOp(Op[_Arguments, tuple[Array, Array], Plan, _Residuals]):
    """Its results are the output [batch, queries, heads, width] and the logsumexp [batch, queries, heads]."""

    attention: Attention
    settings: Settings

    def plan(self, mesh: AbstractMesh, args: _Arguments) -> Plan:
        """Explicit axes go on splitting the batch, and the heads if the keys have enough of them."""
        batch, _, heads, _ = spec_of(args.q)
        heads = () if args.k.shape[2] % shard_count(explicit_sizes(mesh), heads) else heads

        def of_mask(x: Array) -> PartitionSpec:
            return partition_spec(
                tuple(axes if size > 1 else () for axes, size in zip((batch, heads), x.shape, strict=False))
            )

        out = (batch, (), heads)
        in_specs = _Arguments._make([*[partition_spec(out)] * 3, jax.tree.map(of_mask, args.masks), PartitionSpec()])
        return Plan(out=out, manual_axes=tuple(mesh.explicit_axes), in_specs=in_specs)

    def forward(self, plan: Plan, args: _Arguments, keep: bool) -> tuple[tuple[Array, Array], _Residuals]:
        q, k, v, masks, state = args
        counted = self._counted_keys(q, k, masks)
        # What all keys have in common moves a query's scores alike, and would only use up FP8's precision.
        keys = rotated(k)
        exact = keys - jnp.mean(keys, 1, keepdims=True, where=counted), v
        narrow_k, narrow_v = (cast(x, self.settings.recipe.forward_dtype, (1, 3), counted) for x in exact)
        results = self._pass(q, narrow_k, masks, is_forward=True)(q, narrow_k, narrow_v, masks)
        out, logsumexp = (checkpoint_name(x, "attention") for x in results[:2])  # The policy "gemms" keeps these.
        attended = Attended(out=out, logsumexp=logsumexp, q=saved(results[2]))
        observed = None if state is None else saved(_tally(attended.q, (narrow_k, narrow_v), exact, state))
        # The scores were those of the keys less their mean, so the logsumexp lacks each query's product with it.
        mean = jnp.repeat(jnp.mean(k, 1, jnp.float32, keepdims=True, where=counted), q.shape[2] // k.shape[2], axis=2)
        shift = (q.astype(jnp.float32) * mean).sum(-1) * (self.attention.scale * len(rotation(q.shape[-1])))
        return (out, logsumexp.mT + shift), _Residuals(attended, saved(narrow_k), saved(narrow_v), masks, observed)

    def backward(self, plan: Plan, residuals: _Residuals, dy: tuple[Array, Array]) -> _Arguments:
        (attended, k, v, masks, observed), d_out = residuals, dy[0]
        dq, dk, dv, d_bias = self._pass(d_out, k, masks, is_forward=False)(attended, k, v, masks, d_out)
        dq, dk, dv = (x.astype(d_out.dtype) for x in (rotated(dq, back=True), rotated(dk, back=True), dv))
        return _Arguments(q=dq, k=dk, v=dv, masks=Masks(bias=d_bias), state=observed)

    def _counted_keys(self, q: Array, k: Array, masks: Masks) -> Array | None:
        """Keys that no query attends to change no scale and no mean, unless there are no other keys."""
        (batch, keys, key_heads, _), heads = k.shape, q.shape[2]
        if (unseen := self.attention.unseen_keys(masks, q.shape[1], keys)) is None:
            return None
        unseen = jnp.broadcast_to(unseen, (batch, heads, keys)).reshape(batch, key_heads, -1, keys).all(2)
        return (~unseen | unseen.all(2, keepdims=True)).mT[..., None]

    def _pass(self, q: Array, k: QArray, masks: Masks, is_forward: bool) -> "AttentionEquation":
        obstacle = mosaic_attention.why_not(self.attention, q, k, masks)
        request = Request(
            backend=self.settings.backend,
            target=self.settings.target,
            is_attention=True,
            obstacle=obstacle or (_AUTO_AXES if has_auto_axes(mesh_of(q)) else None),
        )
        return AttentionEquation(
            attention=self.attention, request=request, recipe=self.settings.recipe, is_forward=is_forward
        )


@functools.partial(jax.jit, static_argnums=0)
def fp8_dot_product_attention(op: _AttentionOp, args: _Arguments) -> tuple[Array, Array]:
    return drive(op, args)


def _tally(q: QArray, narrow: Sequence[QArray], exact: Sequence[Array], state: Array) -> Array:
    """Each query has its own scale, so only those scales are read of the queries. No gradient is quantized."""

    def row(copies: Sequence[QArray], flushed: Array | float) -> tuple[Array, Array, int]:
        amax = formats.amax(jnp.stack([formats.amax(x.scale) for x in copies])) * formats.largest(q.data.dtype)
        nonfinite = sum(jnp.isnan(x.scale).mean(dtype=jnp.float32) * float(x.data.size) for x in copies)
        return amax, jnp.stack([0.0, flushed, nonfinite]), sum(x.data.size for x in copies)

    pairs = zip(narrow, exact, strict=True)
    flushed = sum(((x != 0) & (copy.data.astype(jnp.float32) == 0)).sum(dtype=jnp.float32) for copy, x in pairs)
    return varying_alike(tally.of_one_use([row([q], 0.0), row(narrow, flushed), None], state.shape[-1]), state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionEquation:
    """It takes and gives what the backend's `attention` does, or its `attention_gradients`."""

    attention: Attention
    request: Request
    recipe: Recipe
    is_forward: bool

    def __call__(self, *operands: object) -> tuple:
        leaves, tree = jax.tree.flatten(operands)
        results = attention_p.bind(*leaves, op=self, tree=tree)
        return jax.tree.unflatten(jax.tree.structure(self.result_types(*operands)), results)  # type: ignore[arg-type]

    def result_types(self, first: Any, k: QArray, v: QArray, masks: Masks, *_: object) -> object:
        def like(shape: Sequence[int], dtype: DTypeLike) -> Array:
            return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[return-value]

        if not self.is_forward:
            dtype = jnp.bfloat16 if first.out.dtype == jnp.bfloat16 else jnp.float32
            d_bias = None if masks.bias is None else like(masks.bias.shape, masks.bias.dtype)
            return *(like(x.shape, dtype) for x in (first.out, k, v)), d_bias
        batch, queries, heads, _ = first.shape
        narrow = QArray(like(first.shape, k.format), like((batch, queries, heads, 1), jnp.float32), (1, 1, 1, -1))
        return Attended(like(first.shape, first.dtype), like((batch, heads, queries), jnp.float32), narrow)


def _abstract_eval(*avals: ShapedArray, op: AttentionEquation, tree: PyTreeDef) -> list[ShapedArray]:
    whole = jax.NamedSharding(avals[0].sharding.mesh, PartitionSpec())
    results = jax.tree.leaves(op.result_types(*jax.tree.unflatten(tree, avals)))
    return [avals[0].update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=whole) for x in results]


def _lower(ctx: mlir.LoweringRuleContext, *values: object, op: AttentionEquation, tree: PyTreeDef) -> list:
    # Shardings that are named only in `in_shardings` do not show until now.
    backend = backend_at_lowering(ctx, op.request, _AUTO_AXES if partitioned_devices(ctx) > 1 else None)

    def run(*leaves: Array) -> list[Array]:
        method = backend.attention if op.is_forward else backend.attention_gradients
        return jax.tree.leaves(method(op.attention, *jax.tree.unflatten(tree, leaves)))

    return mlir.lower_fun(run, multiple_results=True)(ctx, *values)


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, op: AttentionEquation, tree: PyTreeDef
) -> tuple[list[Array], list[int]]:
    """The mapped axis joins the batch."""
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)]
    batch = leaves[0].shape[1]
    joined = (jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:]) for x in leaves)
    results = [x.reshape(size, batch, *x.shape[1:]) for x in attention_p.bind(*joined, op=op, tree=tree)]
    bias = jax.tree.unflatten(tree, leaves)[3].bias
    if not op.is_forward and bias is not None and bias.shape[1] < batch:
        results[-1] = results[-1].sum(1, keepdims=True)
    return results, [0] * len(results)


attention_p = Primitive("fp8jax_attention")
attention_p.multiple_results = True
attention_p.def_impl(jax.jit(attention_p.bind, static_argnames=("op", "tree")))
attention_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(attention_p, _lower)
batching.primitive_batchers[attention_p] = _batch
