"""Checkpoints of weights, scale state and optimizer state, written by orbax. docs/checkpoints.md has the format."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.experimental import multihost_utils

from . import _arrays as arrays
from . import _migrations as migrations
from ._arrays import ArrayInfo, Named
from ._errors import CheckpointError, Damaged, StorageError, cause, is_damage
from ._folders import TRASH, folder_at
from ._stored import StoredArray, in_layers

__all__ = ["FORMAT", "CheckpointError", "Checkpoints", "Restored", "StorageError"]

FORMAT = 2

_NOTES = ("data", "config", "extra")
_PINNED_BYTES = 32 * 2**30  # XLA's pool of pinned host memory ends at 64 GiB, and rounds what it hands out.
_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Restored:
    step: int
    model: Any
    optimizer: Any
    data: Any
    config: Any
    extra: Any


def _split(model: Any, optimizer: Any) -> dict[str, Named]:
    leaves = arrays.named(model)
    return {
        "weights": {name: leaf for name, leaf in leaves.items() if not arrays.is_scales(name)},
        "scales": {name: leaf for name, leaf in leaves.items() if arrays.is_scales(name)},
        "optimizer": arrays.named(optimizer),
    }


class Checkpoints:
    """A folder of checkpoints, one for each saved step. Among several processes, all make the same calls.

    Args:
        directory: A local or network folder, or a `gs://` address. It is made by the first `save`.
        keep: How many of the newest checkpoints stay. An old one goes only after a new one is complete.
        keep_every: Checkpoints at multiples of this step are never deleted. With 0, there are none such.

    Example:
        with Checkpoints("run/checkpoints") as checkpoints:
            checkpoints.save(step, model, optimizer_state)
            restored = checkpoints.restore(model, optimizer_state)
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int = 3, keep_every: int = 0) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}.")
        if keep_every < 0:
            raise ValueError(f"keep_every must be 0 or more, not {keep_every}.")
        self._folder = folder_at(directory)
        self.directory: Path = self._folder.path
        self._keep, self._keep_every = keep, keep_every
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._wait_for_writer()  # No barrier: after an error, this process may be the only one that leaves.

    def steps(self) -> list[int]:
        """The steps of the complete checkpoints, oldest first. One that is still being written is not among them."""
        return self._folder.steps()

    def save(
        self, step: int, model: Any, optimizer: Any = None, *, data: Any = None, config: Any = None, extra: Any = None
    ) -> None:
        """Copies the arrays to the host, and returns while they are written. They may then be changed or donated.

        Args:
            step: Names the checkpoint. One that is already saved, or too old to be kept, is refused.
            model: Any pytree of weights and scale state: an NNX module or state, Linen variables, a dict.
            optimizer: Any pytree of arrays.
            data: The position in the data. This and the next two are anything that JSON can hold.
            config: The run's settings.
            extra: Whatever else a resume needs.
        """
        self.wait()
        step = int(step)
        if step < 0 or self._folder.is_taken(step):
            raise CheckpointError(f"Cannot save step {step} in {self.directory}: it is negative, or already there.")
        is_milestone = self._keep_every and step % self._keep_every == 0
        if len(newer := [saved for saved in self.steps() if saved > step]) >= self._keep and not is_milestone:
            raise CheckpointError(
                f"Step {step} would be deleted at once: {self.directory} keeps the newest {self._keep}, and holds "
                f"{newer}. Use another folder, or set those aside."
            )
        stored = {item: jax.tree.map(arrays.storable, leaves) for item, leaves in _split(model, optimizer).items()}
        index: dict[str, Any] = {}
        for item, leaves in stored.items():
            sums = arrays.checksums(leaves)
            index[item] = {
                name: {"shape": leaf.shape, "dtype": str(leaf.dtype), "checksum": sums[name]}
                for name, leaf in leaves.items()
            }
        notes = {name: note for name, note in zip(_NOTES, (data, config, extra), strict=True) if note is not None}
        notes["format"] = {"version": FORMAT, "notes": list(notes), "arrays": index}
        chunks = {"weights": jax.tree.map(in_layers, stored["weights"])}
        items: dict[str, Any] = {
            item: ocp.args.PyTreeSave(leaves, chunks.get(item)) for item, leaves in stored.items() if leaves
        }
        items |= {name: ocp.args.JsonSave(json.loads(json.dumps(note))) for name, note in notes.items()}
        options = ocp.CheckpointManagerOptions(
            max_to_keep=self._keep,
            keep_period=self._keep_every or None,
            todelete_subdir=TRASH,
            save_root_metadata=False,
            lightweight_initialize=True,
            async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
        )
        try:
            self._remove_leftovers()
            # A manager caches the list of steps, which a failed write or `set_aside` would make stale.
            manager = ocp.CheckpointManager(self.directory, options=options, item_handlers=_handlers(stored))
            manager.save(step, args=ocp.args.Composite(**items), force=True)
        except self._folder.errors as error:
            raise self._write_failed(error) from error
        background = ThreadPoolExecutor(1)
        self._writing = background.submit(self._finish, manager)
        background.shutdown(wait=False)

    def _finish(self, manager: ocp.CheckpointManager) -> None:
        manager.close()
        self._remove_leftovers()

    def wait(self) -> None:
        """Blocks until the last `save` is complete, and raises `CheckpointError` if it failed."""
        self._wait_for_writer()
        _barrier("saved")

    def _wait_for_writer(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing is not None:
                writing.result()
        except self._folder.errors as error:
            raise self._write_failed(error) from error

    def _write_failed(self, error: Exception) -> StorageError:
        intact = ""
        with contextlib.suppress(*self._folder.errors):  # The storage may be down.
            intact = "".join(f" The checkpoint of step {step} is whole." for step in self.steps()[-1:])
            self._remove_leftovers()
        return StorageError(f"Could not write a checkpoint in {self.directory}: {cause(error)}.{intact}")

    def _remove_leftovers(self) -> None:
        if jax.process_index() == 0:
            self._folder.remove_leftovers()

    def set_aside(self, step: int, reason: str = "aside") -> Path:
        """Renames a checkpoint to `<step>.<reason>-<n>`, where it is neither restored nor ever deleted."""
        self.wait()
        names = (self.directory / f"{step}.{reason}-{count}" for count in itertools.count(1))
        try:
            target = next(name for name in names if not name.exists())
            _barrier("before setting aside")
            if jax.process_index() == 0:
                (self.directory / str(step)).rename(target)
        except self._folder.errors as error:
            raise StorageError(f"Could not set step {step} aside in {self.directory}: {cause(error)}.") from error
        _barrier("after setting aside")
        return target

    def restore(self, model: Any, optimizer: Any = None, *, step: int | None = None, lazily: bool = False) -> Restored:
        """The checkpoint of `step`, or else the newest whole one, in the form of the arguments.

        The arguments are not changed. Their leaves, arrays or `jax.ShapeDtypeStruct`s, give the dtypes and shardings,
        which need not be those that were saved. Scale state is refitted to the model's history length, started fresh
        or dropped. Weights must match, and so must the optimizer state, which is only read if `optimizer` is given.

        With `lazily`, the weights are checked but not kept. Indexing one reads that part into a NumPy array.

        A checkpoint with a missing or wrong file is set aside, once an older one has been read. Any other failure to
        read raises `StorageError`, and changes nothing.
        """
        self.wait()
        candidates = [saved for saved in reversed(self.steps()) if step in (None, saved)]
        if not candidates:
            which = "" if step is None else f" of step {step}"
            raise CheckpointError(f"{self.directory} holds no checkpoint{which}. Saved steps: {self.steps()}.")
        damage: dict[int, str] = {}
        for candidate in candidates:
            try:
                restored = self._restore_or_prove_damage(candidate, model, optimizer, lazily)
            except Damaged as error:
                damage[candidate] = str(error)  # The error itself would keep the arrays that were read.
                continue
            for damaged, reason in damage.items():
                message = "The checkpoint of step %d is damaged (%s). It is set aside as %s, and step %d is used."
                _log.warning(message, damaged, reason, self.set_aside(damaged, "damaged"), candidate)
            return restored
        raise CheckpointError(
            f"The checkpoint of step {candidates[0]} in {self.directory} is damaged ({damage[candidates[0]]}), and "
            "there is no whole one to use instead. Nothing was changed."
        )

    def _restore_or_prove_damage(self, step: int, *wanted: Any) -> Restored:
        """Orbax reports a file that it fails to look up as missing. So check the storage, and read a second time."""
        with contextlib.suppress(Damaged):
            return self._restore(step, *wanted)
        _on_every_process(_open_every_file, self.directory / str(step))
        return self._restore(step, *wanted)

    def _restore(self, step: int, model: Any, optimizer: Any, lazily: bool) -> Restored:
        folder, wanted = self.directory / str(step), _split(model, optimizer)
        version, index, notes = _on_every_process(_read_index, folder)
        if optimizer is None:
            del wanted["optimizer"]
        for item, what in (("weights", "weights"), ("optimizer", "optimizer state")):
            if item in wanted and (problem := arrays.mismatch(what, wanted[item], index[item])):
                raise CheckpointError(f"The checkpoint {folder} is of another model or optimizer: {problem}.")
        templates = wanted["scales"]
        wanted["scales"] = {
            name: leaf
            for name, leaf in templates.items()
            if name in index["scales"] and index["scales"][name].shape[:-1] == leaf.shape[:-1]
        }
        read: dict[str, Named] = {}
        for item, leaves in wanted.items():
            if lazily and item == "weights":
                read[item], sums = _on_every_process(_open_arrays, folder / item, index[item])
            else:
                read[item] = _on_every_process(_read_arrays, folder / item, leaves, index[item])
                sums = arrays.checksums(read[item])
            for name, checksum in sums.items():
                if checksum != index[item][name].checksum:
                    raise Damaged(f"the checksum of {name} is wrong")
            if version == 1:
                read[item] = migrations.arrays_from_format_1(read[item])
        if fresh := len(templates) - len(read["scales"]):
            _log.warning("The checkpoint has no scale state for %d layer(s). It starts fresh.", fresh)
        if dropped := len(index["scales"].keys() - templates.keys()):
            _log.warning("The model does not use the scale state of %d layer(s). It is dropped.", dropped)
        scales = {name: arrays.fitted_scales(read["scales"].get(name), leaf) for name, leaf in templates.items()}
        model = arrays.filled(model, read["weights"] | scales)
        optimizer = arrays.filled(optimizer, read.get("optimizer", {}))
        return Restored(step=step, model=model, optimizer=optimizer, **{name: notes.get(name) for name in _NOTES})


def _handlers(stored: dict[str, Named]) -> dict[str, Any]:
    """Orbax copies from GPUs through pinned memory, which is faster, but cannot hold the state of eight full ones."""
    shards = (shard for leaf in jax.tree.leaves(stored) for shard in getattr(leaf, "addressable_shards", ()))
    pinned = None if sum(shard.data.nbytes for shard in shards) <= _PINNED_BYTES else False
    handlers: dict[str, Any] = {item: ocp.JsonCheckpointHandler() for item in (*_NOTES, "format")}
    return handlers | {item: ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=pinned) for item in stored}


def _barrier(where: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"fp8jax: {where}")


def _on_every_process(read: Callable[..., _Result], folder: Path, *args: Any) -> _Result:
    """Calls `read`. If it fails in any process, all raise: `StorageError` if any met one, and otherwise `Damaged`."""
    problem, failures = "another process could not read it", np.array([False, False])
    try:
        result = read(folder, *args)
    except (CheckpointError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # The storage clients share no narrower class.
        problem, failures = cause(error), np.array([is_damage(error), not is_damage(error)])
    if jax.process_count() > 1:
        failures = multihost_utils.process_allgather(failures).any(axis=0)
    is_damaged, has_storage_failed = failures
    if has_storage_failed:
        raise StorageError(f"Could not read {folder}: {problem}. Nothing was changed.")
    if is_damaged:
        raise Damaged(problem)
    return result


def _open_every_file(folder: Path) -> None:
    for path in folder.iterdir():
        if not path.is_dir():
            with path.open("rb") as file:
                file.read(1)
        elif path != folder:  # A bucket may list a folder among its own entries.
            _open_every_file(path)


def _read_index(folder: Path) -> tuple[int, dict[str, dict[str, ArrayInfo]], dict[str, Any]]:
    """The checkpoint's format, what it says of each item's arrays, and its notes."""
    reader = ocp.JsonCheckpointHandler()
    header = reader.restore(folder / "format")
    if (version := header["version"]) not in range(1, FORMAT + 1):
        raise CheckpointError(f"{folder} has format {version}, and this fp8jax reads up to {FORMAT}. Upgrade fp8jax.")
    index = {}
    for item, entries in header["arrays"].items():
        infos = {
            name: ArrayInfo(stored_name=name, shape=tuple(of["shape"]), dtype=of["dtype"], checksum=of["checksum"])
            for name, of in entries.items()
        }
        index[item] = migrations.index_from_format_1(infos) if version == 1 else infos
    if not (folder / "scales").exists():
        index["scales"] = {}
    return version, index, {name: reader.restore(folder / name) for name in header["notes"]}


def _open_arrays(folder: Path, index: dict[str, ArrayInfo]) -> tuple[Named, dict[str, int]]:
    """The arrays, and their checksums."""
    opened = {name: StoredArray.opened(folder, info) for name, info in index.items()}
    return opened, {name: array.checksum() for name, array in opened.items()}


def _read_arrays(folder: Path, wanted: Named, index: dict[str, ArrayInfo]) -> Named:
    if not wanted:
        return {}

    def as_saved(name: str, leaf: Any) -> ocp.RestoreArgs:
        if (sharding := getattr(leaf, "sharding", None)) is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=index[name].shape)

    infos = {name: index[name] for name in wanted}
    how = {info.stored_name: as_saved(name, wanted[name]) for name, info in infos.items()}
    item = {info.stored_name: jax.ShapeDtypeStruct(info.shape, info.dtype) for info in infos.values()}
    request = ocp.args.PyTreeRestore(item, restore_args=how, partial_restore=True)
    stored = ocp.PyTreeCheckpointHandler().restore(epath.Path(folder), args=request)
    return {name: stored[info.stored_name] for name, info in infos.items()}
