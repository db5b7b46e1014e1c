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
from ..models.families import family_of
from ..models.layers.block import DTYPES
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


def _projection(path: jax.tree_util.KeyPath, model: ModelConfig) -> str | None:
    """The projection whose kernel lies at `path`, if one does."""
    name = weight_name(path).split("/", 2)[-1]
    return next((known for known in family_of(model).projections if name == f"{known}/kernel"), None)


def _orthogonalized(matrices: jax.Array, dtype: Any) -> jax.Array:
    """Of [count, in, out]. Optax's Muon with no momentum is its Newton-Schulz iteration alone."""
    layout = optax.contrib.MuonDimensionNumbers(1, 2)
    tx = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=lambda _: layout)
    # A float32 norm first: the iteration's own adds 1e-8, which would shrink a small gradient.
    norms = jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True)
    unit = (matrices / jnp.where(norms > 0, norms, 1)).astype(dtype)
    found: Any = tx.update(unit, tx.init(unit))[0]
    return found.astype(jnp.float32) * (_ADAM_RMS * math.sqrt(max(matrices.shape[1:])))


def _orthogonalized_stack(stack: jax.Array, projection: str, model: ModelConfig) -> jax.Array:
    """Each matrix of [layers, *kernel] alone. Devices trade their shards for whole layers, and so share the work."""
    spec, family = jax.typeof(stack).sharding.spec, family_of(model)
    lead = 1 + (projection in family.routed)  # A device's experts count as layers.
    sharded = [(axis, dim) for dim, axis in enumerate(tuple(spec)[lead:], 1) if axis is not None]
    # The family knows which columns of a fused kernel are each of its matrices.
    numbered = np.arange(math.prod(stack.shape[lead + 1 :])).reshape((1,) * lead + stack.shape[lead + 1 :])
    columns = [part.ravel() for part in family.split(projection, numbered)]

    @jax.shard_map(in_specs=spec, out_specs=spec, check_vma=False)
    def on_shard(shard: jax.Array) -> jax.Array:
        layers = len(x := shard.reshape(-1, *shard.shape[lead:]))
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
    """For the blocks' kernels. The result has the size of Adam's, so both take one learning rate."""

    def all_layers(kernels: Sequence[jax.Array], projection: str) -> list[jax.Array]:
        if model.scan:
            return [_orthogonalized_stack(stack, projection, model) for stack in kernels]
        return list(jnp.unstack(_orthogonalized_stack(jnp.stack(kernels), projection, model)))

    def update(updates: Any, _: Any) -> Any:
        alike: dict[Any, list[jax.Array]] = {}
        for path, kernel in jax.tree.leaves_with_path(updates):
            alike.setdefault(_projection(path, model), []).append(kernel)
        done = {projection: iter(all_layers(kernels, projection)) for projection, kernels in alike.items()}
        return jax.tree.map_with_path(lambda path, _: next(done[_projection(path, model)]), updates)

    return optax.stateless(update)


def make_optimizer(config: Config, start: int = 0) -> optax.GradientTransformation:
    optim = config.optim
    direction = fp8jax.optim.scale_by_adam(optim.b1, optim.b2, optim.eps, moments=optim.moments)
    if optim.name == "muon":
        dtype = jnp.float32 if optim.moments == "fp32" else jnp.bfloat16
        muon = optax.chain(optax.trace(optim.momentum, True, dtype), orthogonalize(config.model))

        def labels(weights: Any) -> Any:
            return jax.tree.map_with_path(lambda at, _: "muon" if _projection(at, config.model) else "adam", weights)

        direction = optax.partition({"adam": direction, "muon": muon}, labels)

    def decayed(weights: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: is_matrix(path), weights)

    # A checkpoint names the optimizer's state by this nesting.
    tx = optax.chain(
        optax.clip_by_global_norm(optim.clip_norm) if optim.clip_norm else optax.identity(),
        optax.chain(
            direction,
            optax.add_decayed_weights(optim.weight_decay, decayed),
            optax.scale_by_learning_rate(learning_rate(config, start)),
        ),
    )
    if optim.master_weights == "bf16":
        tx = fp8jax.optim.stochastic_rounding(tx, seed=config.seed)
    return fp8jax.optim.with_scales(tx)
