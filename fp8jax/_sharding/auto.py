"""A local op over Auto axes. XLA finds the shardings as it compiles, and only then asks how the work divides."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, NamedSharding

from pallas_kernels.jax_private import hlo_sharding

from .layout import Axes, Dim, Matrix, Spec, claim, partition_spec
from .local import LocalOp, Operands, Runner, batch_shape, on_shards, operand_specs

Stride = tuple[int, int]  # of a mesh axis: the distance between its device ids, and that distance times its size


def over_auto_axes(
    op: LocalOp[Runner], backend: Runner, batch_rank: int, operands: Operands, devices: int
) -> list[Array]:
    """The arrays of the results. `op` comes laid out for one device."""
    op, operands = op.with_hints(batch_rank, operands)
    leaves, tree = jax.tree.flatten(operands)
    shape, shapes = (
        batch_shape(operands, batch_rank),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands),
    )
    firsts = list(itertools.accumulate((len(jax.tree.leaves(operand)) for operand in operands), initial=0))

    def partition(_: None, given: Sequence[jax.ShapeDtypeStruct], results: Sequence[jax.ShapeDtypeStruct]) -> tuple:
        mesh, specs = _decoded([*given, results[0]], devices)
        sizes, taken = dict(mesh.shape), set[str]()
        batch = tuple(
            claim(sizes, taken, Dim(length), sum((spec[i] for spec in reversed(specs)), ())).axes
            for i, length in enumerate(shape)
        )
        rest = [tuple(tuple(a for a in axes if a not in taken) for axes in spec[batch_rank:]) for spec in specs]
        local = op.partitioned(sizes, shapes, [rest[i] for i in firsts if i < len(rest)])

        def named(specs: Sequence[Spec]) -> list[NamedSharding]:
            return [NamedSharding(mesh, partition_spec(spec)) for spec in specs]

        def run(*leaves: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return on_shards(local, backend, batch_rank, jax.tree.unflatten(tree, leaves))

        outs = [batch + result.spec for result in jax.tree.leaves(local.results)]
        return mesh, run, named(outs), tuple(named(operand_specs(local, batch, shapes)))

    # XLA always takes the partitioned form, so the whole one is needed only for its shapes.
    call = custom_partitioning(
        lambda *_: [jnp.zeros(shape + s.shard_shape, s.dtype) for s in jax.tree.leaves(op.results)]
    )
    call.def_partition(
        partition=partition, decode_shardings=False, sharding_rule=_sharding_rule(op, batch_rank, shapes)
    )
    # JAX's compilation cache cannot see inside `partition`, so this hash tells different ops apart.
    with set_xla_metadata(fp8jax=hashlib.sha256(repr((op, backend, tree)).encode()).hexdigest()[:16]):
        return call(*leaves)


def _sharding_rule(op: LocalOp, batch_rank: int, operands: Operands) -> str:
    """Shardy's einsum-like rule. Each dimension gets a pretended mesh axis, whose name is its factor in the rule."""

    def factors(letter: str, rank: int) -> Spec:
        return tuple((f"{letter}{i}",) for i in range(rank))

    def labelled(matrix: Matrix, label: str) -> Matrix:
        sides = zip(matrix, label, strict=True)
        return Matrix(*(dataclasses.replace(side, spec=factors(letter, len(side.spec))) for side, letter in sides))

    op = dataclasses.replace(op, matrices=tuple(map(labelled, op.matrices, op.labels)))
    batch, unrelated = factors("batch", batch_rank), (f"alone{i}" for i in itertools.count())

    def written(specs: Sequence[Spec]) -> str:
        return ", ".join(" ".join(axes[0] if axes else next(unrelated) for axes in spec) for spec in specs)

    results = [
        batch + tuple(axes if length > 1 else () for length, axes in zip(result.shard_shape, result.spec, strict=True))
        for result in jax.tree.leaves(op.results)
    ]
    return f"{written(operand_specs(op, batch, operands))} -> {written(results)}"


def _decoded(arrays: Sequence[jax.ShapeDtypeStruct], devices: int) -> tuple[AbstractMesh, list[Spec]]:
    """A mesh for XLA's shardings, and their specs. The user's mesh is not needed, and may not be known."""
    edges, decoded = {1, devices}, []
    for array in arrays:
        sharding = hlo_sharding(array)
        dims: list[list[Stride]] = [[]] * array.ndim
        if sharding.is_tiled():
            grid = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
            strides = [_strides(np.moveaxis(grid, i, -1).reshape(-1, grid.shape[i])[0]) for i in range(array.ndim)]
            wider = sorted(edges.union(*itertools.chain(*strides)))
            # If no mesh gives this order of devices, XLA reshards the array to whatever the others suggest.
            if wider[0] == 1 and all(high % low == 0 for low, high in itertools.pairwise(wider)):
                edges, dims = set(wider), strides
        decoded.append(dims)
    steps = list(itertools.pairwise(sorted(edges)))[::-1]

    def axes_of(strides: Sequence[Stride]) -> Axes:
        return tuple(f"step{low}" for start, stop in strides for low, _ in steps if start <= low < stop)

    mesh = AbstractMesh(tuple(high // low for low, high in steps), axes_of([(1, devices)]))
    return mesh, [tuple(map(axes_of, dims)) for dims in decoded]


def _strides(devices: np.ndarray) -> list[Stride]:
    """The mesh axes that list `devices` in this order, the major one first: [0, 1, 4, 5] gives (4, 8) and (1, 2)."""
    if len(devices) == 1:
        return []
    step = int(devices[1] - devices[0])
    length = next((i for i, device in enumerate(devices) if device != devices[0] + i * step), len(devices))
    return [*_strides(devices[::length]), (step, step * length)]
