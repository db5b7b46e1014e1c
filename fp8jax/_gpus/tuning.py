"""The tuning table: the backends, tiles and mainloops that `fp8jax tune` measured to be fastest on one kind of GPU."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from pallas_kernels.plans import FEW_ROWS, TILE, Tiles, whole_tiles_of

from .._quant.descriptors import Gemm
from .candidates import CUBLASLT, SPLIT_STEPS, VARIANTS, variant_of

FORMAT_VERSION = 2
MAX_BYTES = 4 * 2**20
_BACKENDS = ("mosaic", "triton", "xla")
_FIELDS = {name: type(default) for name, default in vars(Tiles()).items()}
_SHIPPED = Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Table:
    device_kind: str
    backends: dict[str, str] = dataclasses.field(default_factory=dict)  # by `layer_key`
    tiles: dict[str, Tiles] = dataclasses.field(default_factory=dict)  # by `gemm_key`
    unfused: set[str] = dataclasses.field(default_factory=set)  # the keys of the epilogues that lost to two passes

    def enter(self, key: str, tiles: Tiles | None) -> None:
        """None says that the key's epilogue is better left unfused."""
        if tiles is None:
            self.tiles.pop(key, None)
            self.unfused.add(key)
        else:
            self.tiles[key] = tiles
            self.unfused.discard(key)

    def text(self) -> str:
        fields = dataclasses.asdict(self) | {"unfused": sorted(self.unfused)}
        return json.dumps({"format": FORMAT_VERSION, **fields}, indent=1) + "\n"

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
        partial.write_text(self.text())
        partial.replace(path)


_chosen: list[tuple[str, Table | None]] = []  # at most one: where it came from, and the table
_listeners: list[list[tuple[Any, Gemm]]] = []


def load_tuning(path: str | os.PathLike[str] | None) -> None:
    """Uses the table that `fp8jax tune --out` wrote at `path`. Jitted functions are traced again when next called.

    Without this call, or after `load_tuning(None)`, the table is the one that `fp8jax tune` keeps in the user's cache.
    A table that is damaged, or was measured on another kind of GPU, is ignored with a warning.
    """
    if path is None:
        return _choose([])
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no tuning table at {file}. Write one with: fp8jax tune --out {file}")
    return _choose([(str(file), read(file))])


def in_use(device_kind: str) -> str:
    """The table that this process uses, for a run to record. With none, an empty one."""
    return (table_for(device_kind) or Table(device_kind)).text()


def copy_in_use(device_kind: str) -> Table:
    return copy.deepcopy(table_for(device_kind)) or Table(device_kind)


def add_to_cache(table: Table) -> None:
    """Adds its GEMMs to the table that is read unasked. If that cannot be written, it only warns."""
    path = default_path(table.device_kind)
    cached = (read(path) if os.path.isfile(path) else None) or Table(table.device_kind)
    if cached.device_kind != table.device_kind:
        cached = Table(table.device_kind)
    before = cached.text()
    for key in (*table.tiles, *table.unfused):
        if key not in cached.tiles and key not in cached.unfused:
            cached.enter(key, table.tiles.get(key))
    try:
        if cached.text() != before:
            cached.write(path)
    except OSError as error:
        warn_once(f"fp8jax cannot write {path} ({error.strerror}), so another process will have to tune again.")


@contextlib.contextmanager
def questions() -> Iterator[list[tuple[Any, Gemm]]]:
    """Lists each backend and GEMM for which the table is asked meanwhile."""
    jax.clear_caches()  # A cached trace would ask nothing.
    _listeners.append(asked := list[tuple[Any, Gemm]]())
    try:
        yield asked
    finally:
        _listeners.pop()


def use(text: str | bytes, origin: str) -> None:
    """Uses a table that `in_use` recorded, whatever this host has in its cache."""
    _choose_alike([(origin, parse(text, origin))])


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Afterwards, the process uses the table that it used before."""
    before = list(_chosen)
    try:
        yield
    finally:
        _choose_alike(before)


@contextlib.contextmanager
def trying(table: Table) -> Iterator[None]:
    before = list(_chosen)
    _choose([("being measured", table)])
    try:
        yield
    finally:
        _choose(before)


def _choose_alike(chosen: list[tuple[str, Table | None]]) -> None:
    """As `_choose`, but nothing is traced again if the choices stay the same."""
    kinds = [table.device_kind if table else "" for _, table in (*_chosen, *chosen)]
    if len(set(kinds)) != 1 or not kinds[0]:
        if kinds:
            _choose(chosen)
        return
    before = in_use(kinds[0])
    _chosen[:] = chosen
    table_for.cache_clear()
    if in_use(kinds[0]) != before:
        jax.clear_caches()


def _choose(chosen: list[tuple[str, Table | None]]) -> None:
    _chosen[:] = chosen
    table_for.cache_clear()
    jax.clear_caches()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fp8jax"


def default_path(device_kind: str) -> Path:
    return cache_folder() / f"tuning-{'-'.join(device_kind.lower().replace('/', ' ').split())}.json"


def read(path: Path) -> Table | None:
    """The table in a file, or None with a warning."""
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        _warn_of_damage(str(path), str(error))
        return None


def parse(text: str | bytes, origin: str) -> Table | None:
    try:
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        stored = json.loads(text)
        if stored["format"] not in (1, FORMAT_VERSION):
            raise ValueError(f"its format is {stored['format']!r:.40}, and this fp8jax reads 1 and {FORMAT_VERSION}")
        tiles = {key: _known_tiles(fields) for key, fields in stored["tiles"].items()}
        backends = {key: name if name in _BACKENDS else None for key, name in stored["backends"].items()}
        kind, unfused = str(stored["device_kind"]), set(map(str, stored.get("unfused", ())))
    except KeyError as error:
        _warn_of_damage(origin, f"it has no {error}")
        return None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        _warn_of_damage(origin, str(error))
        return None
    if lost := [key for entries in (backends, tiles) for key, entry in entries.items() if entry is None]:
        named = ", ".join(f"{key!r:.80}" for key in lost[:5]) + (f" and {len(lost) - 5} more" if lost[5:] else "")
        warnings.warn(f"The tuning table {origin} loses {named}: this fp8jax lacks that variant.", stacklevel=2)
    known = {key: entry for key, entry in tiles.items() if entry}
    return Table(kind, {key: name for key, name in backends.items() if name}, _migrated(known), unfused)


def _migrated(tiles: dict[str, Tiles]) -> dict[str, Tiles]:
    """Replaces each key of format 1 by the keys that it stood for. A table of format 2 may hold such keys too.

    They had no dtype, and rounded a few rows up to a whole tile.
    """
    old, new = dict[str, Tiles](), {}
    for key, entry in tiles.items():
        if len(key.split()) != 4:
            new[key] = entry
            continue
        for shape in {key, key.replace(f" {TILE}x", f" {FEW_ROWS}x")}:
            old |= {f"{shape} {dtype}": entry for dtype in ("bfloat16", "float16", "float32")}
    return dict(sorted(old.items())) | new


def _known_tiles(fields: dict) -> Tiles | None:
    if fields.keys() - _FIELDS.keys():
        return None
    tiles = Tiles(**{name: _FIELDS[name](value) for name, value in fields.items()})
    if tiles.mainloop == "split" and tiles.interval in (2, 4):  # These split more often than any GEMM needs.
        tiles = dataclasses.replace(tiles, interval=SPLIT_STEPS)
    return tiles if variant_of(tiles) in ("plain", *VARIANTS) else None


def _warn_of_damage(origin: str, reason: str) -> None:
    warnings.warn(f"Ignoring the damaged tuning table {origin}: {reason}. Run `fp8jax tune` again.", stacklevel=3)


@functools.cache
def table_for(device_kind: str) -> Table | None:
    if _chosen:
        path, table = _chosen[0]
    else:
        own = default_path(device_kind)
        path = str(own if os.path.exists(own) else _SHIPPED / own.name)
        table = read(Path(path)) if os.path.exists(path) else None
    if table is not None and table.device_kind != device_kind:
        message = f"Ignoring the tuning table {path}: it is for {table.device_kind}, and this is {device_kind}."
        warnings.warn(f"{message} Run `fp8jax tune` on this GPU.", stacklevel=2)
        return None
    return table


def layer_key(scales: str, m: int, k: int, n: int, groups: int = 0) -> str:
    """For a matmul with the two GEMMs of its backward pass. `scales` is "tensor", "row" or "block"."""
    return f"{scales} {'x'.join(str(whole_tiles_of(size)) for size in (m, k, n))}" + f" {groups} groups" * bool(groups)


def gemm_key(backend: str, gemm: Gemm) -> str:
    m = FEW_ROWS if gemm.m <= FEW_ROWS else whole_tiles_of(gemm.m)
    words = [backend, gemm.scales.value, "promoted" if gemm.promote else "fast"]
    words += [f"{m}x{whole_tiles_of(gemm.k)}x{whole_tiles_of(gemm.n)}", gemm.out_dtype.name]
    if gemm.groups:
        words.append(f"{gemm.groups} groups along {'k' if gemm.groups_along_k else 'm'}")
    return " ".join(filter(None, (*words, gemm.epilogue)))


def tuned_backend(key: str, device_kind: str) -> str | None:
    table = table_for(device_kind)
    return None if table is None else table.backends.get(key)


def tuned_tiles(backend: Any, gemm: Gemm) -> Tiles | None:
    """The table's entry for a kernel backend, if it is among that backend's candidates."""
    for asked in _listeners:
        asked.append((backend, gemm))
    table, key = table_for(backend.device_kind), gemm_key(backend.name, gemm)
    if table is None or (tiles := table.tiles.get(key)) is None:
        return None
    if tiles in (candidates := backend.candidates(gemm)):
        return tiles
    # A key says neither the FP8 dtypes, which cuBLASLt may lack, nor whether the sums may be split.
    if candidates and tiles != CUBLASLT and tiles.mainloop != "split":
        warn_once(f"Ignoring {key!r} in the tuning table: this fp8jax has no {tiles} for it.")
    return None


@functools.cache
def warn_once(message: str) -> None:
    """Every layer of a model meets the same cause."""
    warnings.warn(message, stacklevel=2)
