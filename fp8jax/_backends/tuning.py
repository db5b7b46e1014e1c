"""The tuning table: the backends, tiles and mainloops that `fp8jax tune` measured to be fastest on one kind of GPU."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax

from pallas_kernels.blocks import PER_TENSOR, WHOLE
from pallas_kernels.plans import FEW_ROWS, TILE, Tiles

from .call import Call
from .variants import CUBLASLT, VARIANTS, Gemm, variant_of

FORMAT_VERSION = 2
MAX_BYTES = 4 * 2**20
_BACKENDS = ("mosaic", "triton", "xla")
_FIELDS = {name: type(default) for name, default in vars(Tiles()).items()}
_SHIPPED = Path(__file__).parent


@dataclasses.dataclass(frozen=True)
class Table:
    device_kind: str
    backends: dict[str, str]  # by `call_key`
    tiles: dict[str, Tiles]  # by one of `gemm_keys`

    def text(self) -> str:
        return json.dumps({"format": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(self.text())
        partial.replace(path)


_chosen: list[tuple[str, Table | None]] = []  # at most one: where it came from, and the table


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
    return (table_for(device_kind) or Table(device_kind, {}, {})).text()


def use(text: str | bytes, origin: str) -> None:
    """Makes what `in_use` gave the table in force, whatever this host has in its cache."""
    table = parse(text, origin)
    if table is not None and table.text() == in_use(table.device_kind):
        _chosen[:] = [(origin, table)]  # What has been traced still holds.
    else:
        _choose([(origin, table)])


@contextlib.contextmanager
def trying(table: Table) -> Iterator[None]:
    before = list(_chosen)
    _choose([("being measured", table)])
    try:
        yield
    finally:
        _choose(before)


def _choose(chosen: list[tuple[str, Table | None]]) -> None:
    _chosen[:] = chosen
    table_for.cache_clear()
    jax.clear_caches()


def default_path(device_kind: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "fp8jax" / f"tuning-{'-'.join(device_kind.lower().replace('/', ' ').split())}.json"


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
        kind = str(stored["device_kind"])
    except KeyError as error:
        _warn_of_damage(origin, f"it has no {error}")
        return None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        _warn_of_damage(origin, str(error))
        return None
    if lost := [key for entries in (backends, tiles) for key, entry in entries.items() if entry is None]:
        named = ", ".join(f"{key!r:.80}" for key in lost[:5]) + (f" and {len(lost) - 5} more" if lost[5:] else "")
        warnings.warn(f"The tuning table {origin} loses {named}: this fp8jax lacks that variant.", stacklevel=2)
    return Table(kind, {key: name for key, name in backends.items() if name}, {k: v for k, v in tiles.items() if v})


def _known_tiles(fields: dict) -> Tiles | None:
    if fields.keys() - _FIELDS.keys():
        return None
    tiles = Tiles(**{name: _FIELDS[name](value) for name, value in fields.items()})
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


def family(call: Call) -> str:
    """Which kernels a call needs: "tensor", "row" or "block"."""
    if any(block[1] != WHOLE for block in call.blocks):
        return "block"
    return "tensor" if all(block == PER_TENSOR for block in call.blocks) else "row"


def shape_key(m: int, k: int, n: int) -> str:
    return "x".join(str(-(-length // TILE) * TILE) for length in (m, k, n))


def call_key(call: Call) -> str:
    return f"{family(call)} {shape_key(call.m, call.k, call.n)}"


def preferred_backend(call: Call, device_kind: str) -> str | None:
    table = table_for(device_kind)
    return None if table is None else table.backends.get(call_key(call))


def gemm_keys(backend: str, gemm: Gemm) -> tuple[str, str]:
    """Its entry in format 2, and then that in format 1, which knew neither few rows nor the result's dtype."""
    kind = f"{backend} {gemm.scales.value} {'promoted' if gemm.promote else 'fast'}"
    shape = shape_key(gemm.m, gemm.k, gemm.n)
    exact = f"{FEW_ROWS}x{shape.partition('x')[2]}" if gemm.m <= FEW_ROWS else shape
    return f"{kind} {exact} {gemm.out_dtype.name}", f"{kind} {shape}"


def epilogue_key(gemm: Gemm, epilogue: str) -> str:
    return f"{gemm_keys('mosaic', gemm)[0]} {epilogue}"


def tuned_tiles(backend: str, gemm: Gemm, candidates: list[Tiles], device_kind: str) -> Tiles:
    """The table's choice, or else the first candidate."""
    table = table_for(device_kind)
    key = next((key for key in gemm_keys(backend, gemm) if table and key in table.tiles), None)
    if table is None or key is None:
        return candidates[0]
    if table.tiles[key] in candidates:
        return table.tiles[key]
    # A key names no FP8 dtypes, so cuBLASLt's entry is also met by E5M2 × E5M2, which it lacks.
    if table.tiles[key] != CUBLASLT:
        warn_of_tiles(key, table.tiles[key])
    return candidates[0]


@functools.cache
def warn_of_tiles(key: str, tiles: Tiles) -> None:
    warnings.warn(f"Ignoring {key!r} in the tuning table: this fp8jax has no {tiles} for it.", stacklevel=2)
