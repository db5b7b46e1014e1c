"""Format 1, read as format 2. They differ only in the first moment of Adam in FP8.

Format 1 named its scale `mu_scale`. A negative scale meant what `ratio_scale` means now, negated. A positive scale
meant that `mu` was the first moment itself, and not its ratio to the root of the second.
"""

from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._quant.blocks import spread
from ..optim import _adam
from ..optim._rounding import key_of
from ._arrays import ArrayInfo, Named, mesh_of

_OTHER_FIELDS = ("mu", "nu", "nu_top", "nu_stretch")


def _moments(names: Collection[str], scale_field: str) -> Iterator[dict[str, str]]:
    """For each weight that has FP8 moments, the name of each field's array."""
    for name in names:
        parts = name.split("/")
        for at in (at for at, part in enumerate(parts) if part == scale_field):
            fields = (*_OTHER_FIELDS, "mu_scale", "ratio_scale")
            siblings = {field: "/".join([*parts[:at], field, *parts[at + 1 :]]) for field in fields}
            if all(siblings[field] in names for field in _OTHER_FIELDS):
                yield siblings


def index_from_format_1(index: dict[str, ArrayInfo]) -> dict[str, ArrayInfo]:
    renamed = {names["mu_scale"]: names["ratio_scale"] for names in _moments(index, "mu_scale")}
    return {renamed.get(name, name): info for name, info in index.items()}


@jax.jit
def _as_ratio(scale: Array, mu: Array, *second_moment: Array) -> tuple[Array, Array]:
    first_moment = mu.astype(jnp.float32) * spread(scale, _adam.block_for(mu.shape), mu.shape)
    return _adam.store_ratio(first_moment, _adam.second_moment(*second_moment), key_of(jnp.int32(0)))


def arrays_from_format_1(arrays: Named) -> Named:
    arrays = dict(arrays)
    for names in _moments(list(arrays), "ratio_scale"):
        scale, mu, *second_moment = (arrays[names[field]] for field in ("ratio_scale", *_OTHER_FIELDS))
        with jax.set_mesh(mesh_of(mu)):
            converted = (mu, -scale) if (scale < 0).any() else _as_ratio(scale, mu, *second_moment)
            for name, array in zip((names["mu"], names["ratio_scale"]), converted, strict=True):
                is_on_host = isinstance(arrays[name], np.ndarray)
                arrays[name] = np.asarray(array) if is_on_host else jax.device_put(array, arrays[name].sharding)
    return arrays
