"""Safetensors, in one file or in shards with an index, read and written a tensor at a time."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import UserError
from .location import Location, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 4_000_000_000

_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}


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


def save_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes the file readable by its owner alone.


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Holds one shard in memory at a time."""
    written: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = size = 0

    def flush() -> None:
        save_tensors(folder / str(len(written)), held)
        written.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        held[name] = np.ascontiguousarray(tensor)
        total, size = total + tensor.nbytes, size + tensor.nbytes
    flush()
    count = len(written)
    files = [SINGLE] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, written, strict=True) for name in names}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
