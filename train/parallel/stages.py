"""Moving weights to the stages of a pipeline, and their gradients back.

Between steps, the devices of all stages and replicas shard each weight, as FSDP's do. So the optimizer, the checkpoints
and the exports know nothing of stages. Once in a step, the devices trade their shards for their own stage's layers.
"""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from fp8jax._sharding.layout import partition_spec, spec_of

from .mesh import STAGES

Tree = TypeVar("Tree")


def spread(weights: Tree) -> Tree:
    """Under a pipeline, shards each of FSDP's dimensions over the stages too, and over the replicas if it can."""
    sizes = jax.sharding.get_abstract_mesh().shape
    if sizes.get("pipeline", 1) == 1:
        return weights

    def axes_of(length: int, axes: tuple[str, ...]) -> tuple[str, ...]:
        options = (axes + STAGES, axes + STAGES[1:]) if "fsdp" in axes and "pipeline" not in axes else ()
        return next((more for more in options if length % math.prod(sizes[axis] for axis in more) == 0), axes)

    return jax.tree.map(lambda x: jax.reshard(x, partition_spec(tuple(map(axes_of, x.shape, spec_of(x))))), weights)


def to_stages(stack: jax.Array, held: np.ndarray) -> jax.Array:
    """[layers, ...] -> [replicas × stages × slots, ...], with the layers that `held` gives each stage."""
    spec, held = spec_of(stack), np.maximum(held, 0)
    dim = next((dim for dim, axes in enumerate(spec) if "pipeline" in axes), None)
    plain = tuple(tuple(axis for axis in axes if axis not in STAGES) for axes in spec[1:])

    @jax.shard_map(in_specs=partition_spec(spec), out_specs=partition_spec((STAGES, *plain)))
    def exchange(x: jax.Array) -> jax.Array:
        if dim is None:
            x = x[jnp.asarray(held)[lax.axis_index("pipeline")]]
        else:
            x = lax.all_to_all(x[held.ravel()], "pipeline", 0, dim, tiled=True)
        if dim is not None and "replica" in spec[dim]:
            return lax.all_gather(x, "replica", axis=dim, tiled=True)
        return lax.pcast(x, "replica", to="varying")

    return exchange(stack)


def by_layer(staged: jax.Array, held: np.ndarray) -> jax.Array:
    """[replicas × stages × slots, ...] -> [layers, ...], summed over the replicas. It is for small arrays."""
    slots = jax.reshard(staged, P()).reshape(-1, held.size, *staged.shape[1:]).sum(0)
    return slots[np.argsort(held.ravel())[(held < 0).sum() :]]
