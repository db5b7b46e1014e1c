"""Arrays that stay in their checkpoint until a part of them is asked for."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from ._arrays import ArrayInfo, checksums

_SMALL = 2**20  # bytes


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """Indexing it reads that part into a NumPy array."""

    store: tensorstore.TensorStore

    @classmethod
    def opened(cls, folder: Path, info: ArrayInfo) -> "StoredArray":
        base = str(folder) if "://" in str(folder) else {"driver": "file", "path": f"{folder.resolve()}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": info.stored_name}}
        return cls(tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True).result())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.shape

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype.numpy_dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.store[index].read().result()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def astype(self, dtype: Any) -> np.ndarray:
        return np.asarray(self, dtype)

    def checksum(self) -> int:
        """It reads a stack of matrices one layer at a time."""
        parts = range(self.shape[0]) if len(self.shape) > 2 else [...]
        return sum(checksums({"": self[part]})[""] for part in parts) % 2**32


def in_layers(array: Any) -> ocp.SaveArgs:
    """Stores a stack of matrices in chunks of one layer, so that reading a layer reads no other."""
    if array.ndim < 3 or not hasattr(array, "sharding"):
        return ocp.SaveArgs()
    layer = int(np.prod(array.sharding.shard_shape(array.shape)[1:])) * array.dtype.itemsize
    return ocp.SaveArgs(chunk_byte_size=max(layer, _SMALL), shard_axes=(0,))
