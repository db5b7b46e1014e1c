"""A model's weights by name, one layer at a time: out of a `Decoder`, and into a new one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fp8jax

from ..config import Config
from ..errors import UserError
from ..parallel.mesh import abstract_on
from ..parallel.stages import spread
from .decoder import Decoder

# Takes a name such as "embedding", "norm", "head" or "blocks/3/qkv/kernel", and gives a NumPy or JAX array in the
# decoder's layout, or None if there is no such weight. Layers are named one by one, even for a scanned model.
Reader = Callable[[str], Any]


def weight_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")


def is_matrix(path: jax.tree_util.KeyPath) -> bool:
    return weight_name(path).rpartition("/")[2] in ("kernel", "router", "embedding", "head")


def abstract_model(config: Config, mesh: Mesh) -> Decoder:
    return abstract_on(mesh, lambda: Decoder(config, jax.random.key(0)))


def _layer_names(model: Decoder, name: str) -> list[str]:
    """The name of each layer's part of the stacked weight `name`. The list is empty if the weight is not stacked."""
    if not name.startswith("stacks/"):
        return []
    _, stack, within_block = name.split("/", 2)
    return [f"blocks/{index}/{within_block}" for index in model.stack_layers[int(stack)]]


def weight_reader(model: Decoder) -> Reader:
    """Gives `model`'s weights by name, in the same way whether or not it is scanned."""
    state = nnx.state(model, (nnx.Param, fp8jax.nnx.RouterBias))
    weights = {weight_name(path): array for path, array in jax.tree.leaves_with_path(state)}
    stacked = {layer: (name, at) for name in weights for at, layer in enumerate(_layer_names(model, name))}

    def read(name: str) -> Any:
        if name in stacked:
            stack, offset = stacked[name]
            return weights[stack][offset]
        return weights.get(name)

    return read


def load_model(config: Config, mesh: Mesh, read: Reader) -> Decoder:
    """The model of `config` with the weights that `read` gives. Each goes to its shards before the next is read."""
    recipe, template = (
        config.precision.build_recipe(),
        abstract_on(mesh, lambda: spread(Decoder(config, jax.random.key(0)))),
    )

    def fetch(name: str, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec) -> jax.Array:
        array, sharding = read(name), NamedSharding(mesh, spec)
        if array is None:
            raise UserError(f"The weights lack {name}, which this model needs. Leave the model.* keys to init_from.")
        if array.shape != shape:
            raise UserError(f"{name} has the shape {array.shape}, but this model needs {shape}. Check its keys.")
        if isinstance(array, jax.Array):
            return jax.device_put(array, sharding).astype(dtype)
        return jax.make_array_from_callback(shape, sharding, lambda index: np.asarray(array[index]).astype(dtype))

    def load(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        name, spec = weight_name(path), leaf.sharding.spec
        if name.endswith("fp8_scales"):
            return jnp.broadcast_to(fp8jax.init_state(recipe).fp8_scales, leaf.shape, out_sharding=spec)
        if not (names := _layer_names(template, name)):
            return fetch(name, leaf.shape, leaf.dtype, spec)
        return jnp.stack([fetch(name, leaf.shape[1:], leaf.dtype, PartitionSpec(*spec[1:])) for name in names])

    with jax.set_mesh(mesh):
        return jax.tree.map_with_path(load, template)
