"""Safetensors, in one file or in shards with an index, read and written a tensor at a time."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from ..errors import UserError
from .location import Location, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 4_000_000_000

_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
# In the order of a file. The widest come first, so that every tensor is aligned.
_WRITTEN = {np.dtype(dtype): name for name, dtype in (_DTYPES | {"U8": np.uint8}).items()}


def _files(location: Location) -> list[str]:
    if not any((location.folder / file).exists() for file in (SINGLE, INDEX)):
        location.fetch([SINGLE, INDEX])
    if (location.folder / SINGLE).exists():
        return [SINGLE]
    if not (location.folder / INDEX).exists():
        raise UserError(
            f"{location.name} has no {SINGLE} and no {INDEX}.\n"
            "fp8jax never loads pickles (.bin, .pt, .pth), which can run code. Use a copy in safetensors."
        )
    listed = read_json(location.folder / INDEX).get("weight_map")
    files = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not files or any(Path(file).name != file or not file.endswith(".safetensors") for file in files):
        raise UserError(f"{location.folder / INDEX}: weight_map must name safetensors files of the same folder.")
    location.fetch(files)
    return files


class Tensor(NamedTuple):
    """Where a tensor lies in a file."""

    path: Path
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str


class Shards:
    """Opening checks every file's header against its length, and reads no tensor."""

    def __init__(self, location: Location) -> None:
        self.tensors: dict[str, Tensor] = {}
        for file in _files(location):
            self._open(location.folder / file)

    def _add(self, name: str, tensor: Tensor) -> None:
        if name in self.tensors:
            raise UserError(f"{name} is in both {self.tensors[name].path} and {tensor.path.name}. Download them again.")
        self.tensors[name] = tensor

    def _open(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"The shard {path} is missing, though {INDEX} lists it. Download it again.")
        with path.open("rb") as file:
            try:
                safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is truncated or damaged ({error}). Download it again.") from error
            # The library gives NumPy no FP8 arrays, so the tensors are mapped at the offsets that it has just checked.
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            (start, end), shape = entry["data_offsets"], tuple(entry["shape"])
            offset = 8 + length + start
            self._add(name, Tensor(path=path, offset=offset, nbytes=end - start, shape=shape, dtype=entry["dtype"]))

    def rename(self, old: str, new: str) -> None:
        """Does nothing if there is no tensor `old`."""
        if old in self.tensors:
            self._add(new, self.tensors.pop(old))

    def split(self, name: str, parts: Sequence[str]) -> None:
        """Cuts a stack of matrices, if there is such a tensor, into `parts` that have equally many rows."""
        if (stack := self.tensors.pop(name, None)) is None:
            return
        if len(stack.shape) != 3 or stack.shape[0] * stack.shape[1] % len(parts):
            raise UserError(f"{stack.path}: {name} has the shape {list(stack.shape)}, not {len(parts)} equal matrices.")
        nbytes, shape = stack.nbytes // len(parts), (stack.shape[0] * stack.shape[1] // len(parts), stack.shape[2])
        for index, part in enumerate(parts):
            self._add(part, stack._replace(offset=stack.offset + index * nbytes, nbytes=nbytes, shape=shape))

    def is_zero(self, name: str) -> bool:
        """Works for a tensor of any dtype."""
        tensor = self.tensors[name]
        return not np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset).any()

    def read(self, name: str) -> np.ndarray:
        tensor = self.tensors[name]
        if tensor.dtype not in _DTYPES:
            raise UserError(f"{tensor.path}: {name} is {tensor.dtype}, and fp8jax reads {', '.join(_DTYPES)}.")
        return np.asarray(np.memmap(tensor.path, _DTYPES[tensor.dtype], "r", tensor.offset, tensor.shape))


def save_tensors(path: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, int]:
    """Writes one file, and returns each tensor's bytes.

    The library would need all tensors in memory at once. Here they wait on the disk until the header is known.
    """
    waiting: dict[str, Tensor] = {}
    with tempfile.TemporaryFile(dir=path.parent) as spool, path.open("wb") as file:
        for name, array in tensors:
            dtype, offset = _WRITTEN[array.dtype], spool.tell()
            waiting[name] = Tensor(path=path, offset=offset, nbytes=array.nbytes, shape=array.shape, dtype=dtype)
            spool.write(array.ravel().view(np.uint8).data)
        ranks = list(_WRITTEN.values())
        in_order = sorted(waiting.items(), key=lambda item: (ranks.index(item[1].dtype), item[0]))
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        edges = itertools.pairwise(itertools.accumulate((tensor.nbytes for _, tensor in in_order), initial=0))
        for (name, tensor), span in zip(in_order, edges, strict=True):
            header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in in_order:
            spool.seek(tensor.offset)
            file.write(spool.read(tensor.nbytes))
    return {name: tensor.nbytes for name, tensor in waiting.items()}


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    number = size = 0

    def shard_of(named: tuple[str, np.ndarray]) -> int:
        nonlocal number, size
        if size and size + named[1].nbytes > SHARD_BYTES:
            number, size = number + 1, 0
        size += named[1].nbytes
        return number

    written = [save_tensors(folder / str(index), own) for index, own in itertools.groupby(tensors, shard_of)]
    count = len(written)
    files = [SINGLE] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for index, file in enumerate(files):
        (folder / str(index)).rename(folder / file)
    if count > 1:
        places = {name: file for file, sizes in zip(files, written, strict=True) for name in sizes}
        total = sum(sum(sizes.values()) for sizes in written)
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
