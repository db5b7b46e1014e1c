"""The arrays of a checkpoint: their names, their checksums, and fitting saved ones to a model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import GetAttrKey, KeyPath

from .._quant import tally
from .._quant.state import SCALES_NAME
from ._errors import CheckpointError

Named = dict[str, Any]


def _name(path: KeyPath) -> str:
    if len(path) > 1 and path[-1] == GetAttrKey("value"):  # inside an NNX variable
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/") or "array"


def is_scales(name: str) -> bool:
    return SCALES_NAME in name.split("/")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named(tree: Any) -> Named:
    """The leaves that hold any data, by path. An NNX module, its state and a nested dict give the same names."""
    arrays: Named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(path)) in arrays:
            raise CheckpointError(f"Two arrays would both be named {name} in the checkpoint. Rename one of their keys.")
        arrays[name] = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
        if not _is_key(arrays[name]) and np.dtype(arrays[name].dtype).kind in "OSUMm":
            raise CheckpointError(f"{name} is a {type(leaf).__name__}, not numbers. Save it as JSON, in extra=.")
    return {name: array for name, array in arrays.items() if array.size}


def storable(leaf: Any) -> Any:
    """A random key as its integers, and any other array as it is."""
    if not _is_key(leaf):
        return leaf
    return jax.random.key_data(leaf) if isinstance(leaf, Array) else jax.eval_shape(jax.random.key_data, leaf)


def filled(template: Any, arrays: Named) -> Any:
    """`template` with `arrays` in place of its leaves, in its dtypes."""

    def fill(path: KeyPath, leaf: Any) -> Any:
        if (array := arrays.get(_name(path))) is None:
            is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
            return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding) if is_abstract else leaf
        if not hasattr(leaf, "dtype"):
            return array.item()
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, dtype=leaf.dtype)
        array = _cast(array, leaf.dtype, _name(path))
        return jnp.asarray(array) if isinstance(leaf, jax.ShapeDtypeStruct) and leaf.sharding is None else array

    return jax.tree.map_with_path(fill, template)


def _cast(array: Any, dtype: Any, name: str) -> Any:
    """Floats may be rounded. Any other change of value is refused."""
    if array.dtype == dtype:
        return array
    xp, real = np if isinstance(array, np.ndarray) else jnp, not jnp.issubdtype(dtype, jnp.complexfloating)
    with np.errstate(all="ignore"):
        cast = (array.real if real else array).astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            lost = xp.isfinite(array) != xp.isfinite(cast)
        else:
            lost = (cast.astype(array.dtype) != array) | ((cast.astype("float32") < 0) != (array.astype("float32") < 0))
    if lost.any() or (real and jnp.iscomplexobj(array) and (array.imag != 0).any()):
        raise CheckpointError(f"{name} was saved as {array.dtype}, with values that {np.dtype(dtype)} cannot hold.")
    return cast


@jax.jit
def _sums_of_bits(arrays: list[Array]) -> list[Array]:
    def bits(array: Array) -> Array:
        if array.dtype == bool or jax.dtypes.itemsize_bits(array.dtype) < 8:
            return array.astype(jnp.float32).view(jnp.uint32)
        if jnp.iscomplexobj(array):
            return bits(array.real) + bits(array.imag)
        return lax.bitcast_convert_type(array, f"uint{min(32, 8 * array.dtype.itemsize)}")

    return [bits(array).sum(dtype=jnp.uint32) for array in arrays]


def mesh_of(array: Any) -> Any:
    return getattr(getattr(array, "sharding", None), "mesh", None)


def checksums(arrays: Named) -> dict[str, int]:
    """The sum of each array's bit patterns, modulo 2³². It is taken on the devices, and is the same on any mesh."""
    groups: dict[Any, Named] = {}
    for name, array in sorted(arrays.items()):  # Every process must compile the same program.
        groups.setdefault(mesh_of(array), {})[name] = array
    sums: Named = {}
    for mesh, group in groups.items():
        with jax.set_mesh(mesh):
            sums |= zip(group, _sums_of_bits(list(group.values())), strict=True)
    return {name: int(total) for name, total in jax.device_get(sums).items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayInfo:
    """What the index of a checkpoint says of one array."""

    stored_name: str  # A migration may give the array another name.
    shape: tuple[int, ...]
    dtype: str
    checksum: int


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def mismatch(what: str, wanted: Named, saved: dict[str, ArrayInfo]) -> str | None:
    """Why the saved arrays are not those of `wanted`, if they are not."""
    if missing := [name for name in wanted if name not in saved]:
        return f"it lacks the {what} {_listed(missing)}"
    if unused := [name for name in saved if name not in wanted]:
        return f"there is no place for its {what} {_listed(unused)}"
    for name, leaf in wanted.items():
        if (shape := tuple(storable(leaf).shape)) != saved[name].shape:
            return f"its {name} has the shape {saved[name].shape}, not {shape}"
    return None


def fitted_scales(saved: Array | None, template: Any) -> Array:
    """Scale state of the template's history length and interval, with the newest entries of `saved`."""
    if saved is not None and isinstance(template, jax.ShapeDtypeStruct) and saved.shape == template.shape:
        return saved
    length = tally.history_len(template)
    interval = 1 if isinstance(template, jax.ShapeDtypeStruct) else int(np.asarray(template)[..., length + 2].max())
    history = np.zeros(template.shape, np.float32) if saved is None else np.asarray(saved)
    fitted = np.asarray(tally.resized(jnp.asarray(history), length, interval))
    sharding = getattr(template, "sharding", None)
    if sharding is None:
        return jnp.asarray(fitted)
    return jax.make_array_from_callback(fitted.shape, sharding, fitted.__getitem__)
