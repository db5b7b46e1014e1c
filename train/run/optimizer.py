"""The learning rate's schedule, and AdamW or Muon."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import fp8jax

from ..config import Config, ModelConfig
from ..models.layers.basics import DTYPES
from ..models.layers.projections import ALL_PROJECTIONS, split
from ..models.weights import is_matrix, weight_name

_ADAM_RMS = 0.2  # The size of a typical update of Adam's (arXiv 2502.16982).


def learning_rate(config: Config, start: int = 0) -> optax.Schedule:
    """Over the steps after `start`: a linear warm-up that never quite starts at zero, then `optim.schedule`."""
    optim = config.optim
    peak, warmup, last = optim.learning_rate, optim.warmup_steps, optim.learning_rate * optim.final_fraction
    rest = max(config.steps - start - warmup, 1)
    if optim.schedule == "cosine":
        after = optax.cosine_decay_schedule(peak, rest, optim.final_fraction)
    elif optim.schedule == "constant":
        after = optax.constant_schedule(peak)
    else:
        decay = rest if optim.schedule == "linear" else round(optim.decay_fraction * (config.steps - start))
        decay = min(max(decay, 1), rest)
        after = optax.linear_schedule(peak, last, decay, rest - decay)
    schedule = optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), after], [warmup])
    return lambda count: schedule(count - start)


def _projection(path: jax.tree_util.KeyPath) -> str | None:
    """The projection whose kernel lies at `path`, if one does."""
    name = weight_name(path).split("/", 2)[-1]
    return next((known for known in ALL_PROJECTIONS if name == f"{known}/kernel"), None)


def _orthogonalized(matrices: jax.Array, dtype: Any) -> jax.Array:
    """Orthogonalizes [count, in, out]. Optax's Muon with no momentum is its Newton-Schulz iteration alone."""
    layout = optax.contrib.MuonDimensionNumbers(1, 2)
    tx = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=lambda _: layout)
    # Normalize in float32 first. Optax adds 1e-8 to the norm, which would shrink a small gradient.
    norms = jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True)
    unit = (matrices / jnp.where(norms > 0, norms, 1)).astype(dtype)
    result: Any = tx.update(unit, tx.init(unit))[0]
    return result.astype(jnp.float32) * (_ADAM_RMS * math.sqrt(max(matrices.shape[1:])))


def _orthogonalized_stack(stack: jax.Array, projection: str, model: ModelConfig) -> jax.Array:
    """Orthogonalizes each matrix of [layers, *kernel]. Devices trade shards for whole layers, to divide the work."""
    spec, kernel_rank = jax.typeof(stack).sharding.spec, 3 if projection.endswith("gate_up") else 2
    batch_rank = stack.ndim - kernel_rank  # Layers, and any experts. A device treats its experts as more layers.
    sharded = [(axis, dim) for dim, axis in enumerate(tuple(spec)[batch_rank:], 1) if axis is not None]
    # Splitting the column numbers tells which columns of a fused kernel belong to each matrix.
    outputs = stack.shape[batch_rank + 1 :]
    columns = [part.ravel() for part in split(model, projection, np.arange(math.prod(outputs)).reshape(1, *outputs))]

    @jax.shard_map(in_specs=spec, out_specs=spec, check_vma=False)
    def on_shard(shard: jax.Array) -> jax.Array:
        layers = len(x := shard.reshape(-1, *shard.shape[batch_rank:]))
        spare = -layers % math.prod(lax.axis_size(axis) for axis, _ in sharded)
        x = jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1))
        for axis, dim in sharded:
            x = lax.all_to_all(x, axis, 0, dim, tiled=True)
        flat = x.reshape(*x.shape[:2], -1)
        parts = [_orthogonalized(flat[:, :, chosen], DTYPES[model.dtype]) for chosen in columns]
        x = jnp.concatenate(parts, axis=2)[:, :, np.argsort(np.concatenate(columns))].reshape(x.shape)
        for axis, dim in reversed(sharded):
            x = lax.all_to_all(x, axis, dim, 0, tiled=True)
        return x[:layers].reshape(shard.shape)

    return on_shard(stack)


def orthogonalize(model: ModelConfig) -> optax.GradientTransformation:
    """Muon's step for the blocks' kernels. Its updates are as large as Adam's, so both take one learning rate."""

    def all_layers(kernels: Sequence[jax.Array], projection: str) -> list[jax.Array]:
        if model.scan:
            return [_orthogonalized_stack(stack, projection, model) for stack in kernels]
        return list(jnp.unstack(_orthogonalized_stack(jnp.stack(kernels), projection, model)))

    def update(updates: Any, _: Any) -> Any:
        groups: dict[tuple[Any, tuple[int, ...]], list[jax.Array]] = {}
        for path, kernel in jax.tree.leaves_with_path(updates):
            groups.setdefault((_projection(path), kernel.shape), []).append(kernel)
        done = {group: iter(all_layers(kernels, group[0])) for group, kernels in groups.items()}
        return jax.tree.map_with_path(lambda path, kernel: next(done[_projection(path), kernel.shape]), updates)

    return optax.stateless(update)


def _clipped(limit: float, norm: jax.Array | None) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`, for a norm that may be known already."""
    if norm is None:
        return optax.clip_by_global_norm(limit)
    return optax.stateless_with_tree_map(lambda x, _: lax.select(norm < limit, x, x / norm.astype(x.dtype) * limit))


def make_optimizer(config: Config, start: int = 0, grad_norm: jax.Array | None = None) -> optax.GradientTransformation:
    optim = config.optim
    direction = fp8jax.optim.scale_by_adam(optim.b1, optim.b2, optim.eps, moments=optim.moments)
    if optim.name == "muon":
        dtype = jnp.float32 if optim.moments == "fp32" else jnp.bfloat16
        muon = optax.chain(optax.trace(optim.momentum, True, dtype), orthogonalize(config.model))

        def labels(weights: Any) -> Any:
            return jax.tree.map_with_path(lambda at, _: "muon" if _projection(at) else "adam", weights)

        direction = optax.partition({"adam": direction, "muon": muon}, labels)

    def decayed(weights: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: is_matrix(path), weights)

    # A checkpoint names the optimizer's state by this nesting.
    tx = optax.chain(
        _clipped(optim.clip_norm, grad_norm) if optim.clip_norm else optax.identity(),
        optax.chain(
            direction,
            optax.add_decayed_weights(optim.weight_decay, decayed),
            optax.scale_by_learning_rate(learning_rate(config, start)),
        ),
    )
    if optim.master_weights == "bf16":
        tx = fp8jax.optim.stochastic_rounding(tx, seed=config.seed)
    return fp8jax.optim.with_scales(tx)
