"""The mesh of devices, and how each kind of array is sharded over it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

from ..config import Config
from ..errors import UserError

Tree = TypeVar("Tree")

FSDP = ("fsdp", "expert")  # The devices that divide the experts also shard every other weight.
BATCH = ("data", *FSDP)
STAGES = ("replica", "pipeline")  # Only some meshes have these axes. The model runs inside a `shard_map` over them.

TOKENS = P(BATCH, None)  # [batch, seq]
RESIDUAL = P(BATCH, "tensor", None)  # [batch, seq, width]: sequence parallelism between the tensor-parallel layers
HEADS = P(BATCH, None, "tensor")  # [batch, seq, heads × head width]
VOCABULARY = P("tensor", FSDP)  # [vocab, width]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshShape:
    """The number of devices for each kind of parallelism: the `mesh.*` keys, with any -1 worked out."""

    data: int = 1
    fsdp: int = 1
    tensor: int = 1
    context: int = 1
    expert: int = 1
    pipeline: int = 1

    @property
    def devices(self) -> int:
        return math.prod(vars(self).values())

    @property
    def weight_shards(self) -> int:
        """The devices of context and expert parallelism shard the weights, as those of FSDP do."""
        return self.fsdp * self.context * self.expert

    @property
    def batch_shards(self) -> int:
        """The groups of devices that each train on different sequences."""
        return self.data * self.fsdp * self.expert

    def shown(self, *axes: str) -> dict[str, int]:
        """The sizes of `axes`, or of all axes, for a message. It leaves out the rarer axes where they are 1."""
        sizes = {axis: getattr(self, axis) for axis in axes or vars(self)}
        return {axis: size for axis, size in sizes.items() if size != 1 or axis in ("data", "fsdp", "tensor")}

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in self.shown().items())


def _as_keys(sizes: dict[str, int], separator: str) -> str:
    return separator.join(f"mesh.{axis}={size}" for axis, size in sizes.items())


def mesh_shape(config: Config, device_count: int) -> MeshShape:
    sizes = config.mesh.sizes
    keys = _as_keys(MeshShape(**sizes).shown(), " ")
    if 0 in sizes.values() or list(sizes.values()).count(-1) > 1:
        raise UserError(f"{keys}: each size must be positive, and at most one may be -1, for the devices left over.")
    left_over = device_count // math.prod(size for size in sizes.values() if size != -1)
    shape = MeshShape(**{axis: left_over if size == -1 else size for axis, size in sizes.items()})
    if shape.devices != device_count:
        raise UserError(
            f"{keys} does not match the {device_count} device(s) here.\n"
            f"The sizes must multiply to {device_count}, as in mesh.data=1 mesh.fsdp={device_count} mesh.tensor=1."
        )
    _check_shape(config, shape)
    return shape


def _check_divides(axis: str, size: int, device_count: int, lengths: dict[str, int]) -> None:
    for key, length in lengths.items():
        if length % size:
            common = math.gcd(device_count, *lengths.values())
            working = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
            raise UserError(f"mesh.{axis}={size} does not divide {key}={length}. Sizes that work here: {working}.")


def _check_shape(config: Config, shape: MeshShape) -> None:
    """Refuses a mesh that would cut a head, a sequence or a weight unevenly."""
    model, batch, microbatches = config.model, config.data.batch_size, config.optim.microbatches
    split_by_tensor = {
        "model.kv_heads": model.kv_heads,
        "model.mlp_width": model.mlp_width,
        "model.dense_mlp_width": model.dense_mlp_width or model.mlp_width,
        "model.vocab_size": model.vocab_size,
        "data.seq_len" + " ÷ mesh.context" * (shape.context > 1): config.data.seq_len // shape.context,
    }
    ranks = {f"model.latent.{name}": getattr(model.latent, name) for name in ("q_rank", "kv_rank")}
    split_by_fsdp = {"model.width": model.width} | ranks
    weight_axes = " × mesh.".join(shape.shown("fsdp", "context", "expert"))
    _check_divides("context", shape.context, shape.devices, {"data.seq_len": config.data.seq_len})
    _check_divides("tensor", shape.tensor, shape.devices, split_by_tensor)
    _check_divides(weight_axes, shape.weight_shards, shape.devices, split_by_fsdp)
    if batch % (pieces := shape.batch_shards * microbatches):
        batch_axes, below = _as_keys(shape.shown("data", "fsdp", "expert"), " × "), batch // pieces * pieces
        raise UserError(
            f"data.batch_size={batch} does not divide into {batch_axes} × optim.microbatches={microbatches} pieces. "
            f"Use a multiple of {pieces}, such as {below or pieces}."
        )


def _explicit_mesh(shape: MeshShape, devices: Sequence[jax.Device], microbatches: int = 1) -> Mesh:
    """Context parallelism has no axis of its own: it groups neighbours along the FSDP axes, as context.py explains.

    The model adds its gradients over "data" as it makes them. Replicas that can wait until a step's last microbatch
    lie along "replica" instead, which the model does not know of.
    """
    sizes = {"data": shape.data, "fsdp": shape.fsdp * shape.context, "expert": shape.expert, "tensor": shape.tensor}
    if shape.pipeline > 1 or (shape.data > 1 and microbatches > 1):
        sizes = {"replica": shape.data, "pipeline": shape.pipeline, **sizes, "data": 1}
    # In order of process, so that the tensor axis, which has the most traffic, stays within a host.
    ordered = np.array(sorted(devices, key=lambda device: (device.process_index, device.id)))
    return Mesh(ordered.reshape(*sizes.values()), tuple(sizes), axis_types=(AxisType.Explicit,) * len(sizes))


def _all_devices() -> list[jax.Device]:
    try:
        return jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX fails an assertion if no platform that is named has a device.
        detail = str(error).partition("\n")[0] or f"JAX_PLATFORMS={jax.config.jax_platforms} has no device here."
        raise UserError(f"JAX could not start: {detail:.300}\n`fp8jax doctor` checks the installation.") from error


def make_mesh(config: Config, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = _all_devices() if devices is None else devices
    return _explicit_mesh(mesh_shape(config, len(devices)), devices, config.optim.microbatches)


def tokens_spec(mesh: Mesh | AbstractMesh) -> P:
    """Of a step's whole batch."""
    return P(("replica", *BATCH), None) if "replica" in mesh.shape else TOKENS


def over_replicas(batch: Tree) -> Tree:
    return jax.tree.map(lambda rows: jax.reshard(rows, tokens_spec(jax.sharding.get_abstract_mesh())), batch)


def one_device_mesh(index: int = 0) -> Mesh:
    local = [device for device in _all_devices() if device.process_index == jax.process_index()]
    if index >= len(local):
        raise UserError(f"That takes {index + 1} devices, and this machine has {len(local)}.")
    return _explicit_mesh(MeshShape(), local[index : index + 1])


def abstract_on(mesh: Mesh, build: Callable[[], Any]) -> Any:
    """What `build` would return, as `jax.ShapeDtypeStruct`s with their shardings."""

    def with_sharding(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = leaf.sharding.spec if leaf.sharding else P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.tree.map(with_sharding, jax.eval_shape(build))
