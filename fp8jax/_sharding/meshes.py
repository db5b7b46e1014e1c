"""The mesh that arrays are typed with, while they are traced."""

from typing import TypeVar

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from .layout import Sizes, Spec, full_spec, partition_spec, spec_of, type_of

Tree = TypeVar("Tree")
OutSharding = NamedSharding | PartitionSpec | None


def mesh_of(*arrays: object) -> AbstractMesh:
    """The context's mesh, or else that of the first array that has one. It may be empty."""
    context = jax.sharding.get_abstract_mesh()
    meshes = (context, *(type_of(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays)))
    return next((mesh for mesh in meshes if not mesh.empty), context)


def explicit_sizes(mesh: AbstractMesh) -> Sizes:
    return {axis: mesh.shape[axis] for axis in mesh.explicit_axes}


def has_auto_axes(mesh: AbstractMesh) -> bool:
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def why_no_kernels(mesh: AbstractMesh) -> str | None:
    """Why no kernel can run on this mesh, if none can."""
    if mesh.manual_axes and has_auto_axes(mesh):
        return "XLA cannot divide a kernel over Auto axes inside a shard_map; make those axes Manual or Explicit too"
    return None


def reshard(x: Array, mesh: AbstractMesh, spec: Spec) -> Array:
    """`x` over the Explicit axes in `spec`, which may leave out its last dimensions."""
    if not mesh.explicit_axes or spec_of(x) == full_spec(partition_spec(spec), x.ndim):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, partition_spec(spec)))


def out_spec(out_sharding: OutSharding, mesh: AbstractMesh, ndim: int) -> Spec | None:
    if out_sharding is None:
        return None
    spec = full_spec(out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding, ndim)
    if unknown := [axis for axes in spec for axis in axes if axis not in mesh.explicit_axes]:
        raise ValueError(
            f"out_sharding names {unknown}, but the mesh's Explicit axes are {list(mesh.explicit_axes)}. "
            "Call the op under jax.set_mesh(mesh), or leave out_sharding out."
        )
    return spec


def varying_alike(tree: Tree, *others: object) -> Tree:
    """Inside a `shard_map`, makes all leaves vary over the same axes. Its transpose sums their cotangents."""

    def axes_of(x: Array) -> frozenset[str]:
        return type_of(x).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves((tree, others))))

    def vary(x: Array) -> Array:
        missing = tuple(sorted(axes - axes_of(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)
