"""Finding the GEMMs of a function, and the fastest right kernel for each, on the GPU that will run them."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels import jax_private
from pallas_kernels.epilogues import Accumulate, SquaredNorm, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from pallas_kernels.plans import Tiles

from .._backends import first_use
from .._backends.child import Child, ChildError
from .._backends.kernels import KernelBackend
from .._backends.select import choose
from .._core.settings import Settings
from .._gpus import tuning
from .._gpus.candidates import variant_of
from .._gpus.target import Target
from .._quant.descriptors import Gemm, layer_gemms
from .._quant.recipes import Recipe, for_layers, history_len
from .estimate import lowered
from .search import TWO_PASSES, Candidate, Trial

_MARGIN = 1.01  # how much faster a candidate must be to displace the default
_MOST_BYTES = 2**28  # of a timed GEMM's arrays: the child has only the memory that this process has not reserved
_SECONDS_A_CANDIDATE = 6  # assumed: nearly all of it is compiling
_calls = itertools.count()


class Job(NamedTuple):
    backend: KernelBackend
    gemm: Gemm

    @property
    def key(self) -> str:
        return tuning.gemm_key(self.backend.name, self.gemm)

    @property
    def candidates(self) -> list[Candidate]:
        """The default comes first."""
        return [*[TWO_PASSES] * bool(self.gemm.epilogue), *self.backend.worth_timing(self.gemm)]


def tune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, str]:
    """Checks and times the kernels that could run each FP8 GEMM of `fn(*args, **kwargs)`, and uses the fastest.

    `fn` is traced, and not run, so its arguments may be `jax.ShapeDtypeStruct`s. The choices are stored in the user's
    cache, where later processes find them, and a GEMM is timed only once. A kernel that is wrong, hangs or crashes is
    left out, with a warning. With several hosts, call it on all of them: the first does the timing.

    Returns:
        The kernel that each GEMM now runs, by its key in the tuning table.
    """
    device = jax.local_devices()[0]
    if not can_time(device):
        warnings.warn(f"fp8jax.tune times kernels on a GPU, so it does nothing on {device.device_kind}.", stacklevel=2)
        return {}
    jobs, table = jobs_of(fn, *args, **kwargs), tuning.copy_in_use(device.device_kind)
    if jax.process_index() == 0:
        with Child(device) as child:
            tuner = Tuner(table, child, lambda message: warnings.warn(message, stacklevel=4))
            for job in unsolved(jobs, table):
                tuner.solve(job)
        tuning.add_to_cache(table)
    key = f"fp8jax/tune/{next(_calls)}"
    text = jax_private.first_published(key, table.text() if jax.process_index() == 0 else None)
    tuning.use(text, "of fp8jax.tune")
    return {job.key: str(job.backend.tuned_tiles(job.gemm) or job.candidates[0]) for job in jobs}


def can_time(device: jax.Device) -> bool:
    return device.platform == "gpu"


def jobs_of(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Job]:
    """Whatever the tuning table is asked while `fn` is lowered. So the shapes are those that one device multiplies."""
    with tuning.questions() as asked:
        program = lowered(fn, args, kwargs, lambda array: array)
        if "CustomSPMDPartitioning" in program.as_text():  # Over Auto axes, only the compiler knows the shards.
            program.compile()
    jobs = [Job(backend, gemm) for backend, gemm in asked if backend.candidates(gemm)]
    plain = {job.key for job in jobs if not job.gemm.epilogue}

    def runs(job: Job) -> bool:
        """An epilogue is asked about before the backend is chosen."""
        unfused = job._replace(gemm=dataclasses.replace(job.gemm, epilogue=None))
        return unfused.key in plain or job.backend.tuned_tiles(job.gemm) is not None

    return _in_order(filter(runs, jobs))


def layer_jobs(recipe: Recipe, target: Target, m: int, k: int, n: int, groups: int = 0) -> list[Job]:
    """For a layer that multiplies `[m, k] @ [k, n]`. It may be part of a SwiGLU, so it tries every epilogue."""
    request = Settings(recipe=recipe, backend="auto", target=target).request(m, k, n, ())
    backend, jobs = choose(dataclasses.replace(request, groups=groups))[0], []
    if not isinstance(backend, KernelBackend):
        return []
    for name, gemm in layer_gemms(for_layers(recipe), m, k, n, groups).items():
        jobs.append(Job(backend, gemm))
        if not groups:
            jobs += [Job(backend, dataclasses.replace(gemm, epilogue=each)) for each in epilogues_of(recipe, name)]
    return _in_order(job for job in jobs if backend.candidates(job.gemm))


def epilogues_of(recipe: Recipe, gemm: str) -> list[str]:
    """Those that a layer's "forward", "dgrad" or "wgrad" GEMM may be given."""
    if gemm == "wgrad":
        return [Accumulate.name, SquaredNorm.name]
    if history_len(recipe):
        return [SwiGLUCast.name] if gemm == "forward" else []
    return [SwiGLUAmax.name if gemm == "forward" else SwiGLUGradAmax.name]


def _in_order(jobs: Iterable[Job]) -> list[Job]:
    """One for each key. Epilogues come last, because they compete with the best plain kernel."""
    return sorted({job.key: job for job in jobs}.values(), key=lambda job: bool(job.gemm.epilogue))


def unsolved(jobs: Iterable[Job], table: tuning.Table) -> list[Job]:
    return [job for job in jobs if job.key not in table.tiles and job.key not in table.unfused]


def seconds_to_solve(jobs: Sequence[Job]) -> float:
    """A rough estimate."""
    return _SECONDS_A_CANDIDATE * sum(len(job.candidates) + 1 for job in jobs)


class Tuner:
    """Enters winners into `table`. All kernels run in `child`, and `warn` hears of each one that is left out."""

    def __init__(self, table: tuning.Table, child: Child, warn: Callable[[str], None], **timing: Any) -> None:
        self.table, self._child, self._warn, self._timing = table, child, warn, timing
        self.faults: dict[str, str | None] = {"plain": None}  # of each variant and epilogue that has been checked

    def trial(self, job: Job) -> Trial:
        plain = job._replace(gemm=dataclasses.replace(job.gemm, epilogue=None))
        tiles = self.table.tiles.get(plain.key) if job.gemm.epilogue else None
        return Trial(backend=job.backend, gemm=_shrunk(job.gemm), plain_tiles=tiles, **self._timing)

    def solve(self, job: Job) -> dict[Candidate, float]:
        """The seconds of each candidate that is right. If the default is not among them, the table stays as it is."""
        trial, (default, *others) = self.trial(job), job.candidates
        others = [tiles for tiles in others if self._passes(job, tiles)]
        seconds: dict[Candidate, float] = {}
        if others and self._is_right(job, trial, default):
            right = [default, *(tiles for tiles in others if self._is_right(job, trial, tiles))]
            try:
                seconds = self._child.call(trial.seconds, right)
            except ChildError as error:
                self._warn(f"{job.key} keeps its default kernel, because timing it {error}")
        if seconds or not others:
            winner = min(seconds, key=lambda x: seconds[x] / (_MARGIN if x == default else 1), default=default)
            self.table.enter(job.key, winner if isinstance(winner, Tiles) else None)
        return seconds

    def _passes(self, job: Job, tiles: Candidate) -> bool:
        """Whether its variant, and the GEMM's epilogue, pass their checks at the sizes that reach all of their code."""
        assert isinstance(tiles, Tiles)
        names = [name for name in (job.gemm.epilogue, variant_of(tiles)) if name]
        for name in (name for name in names if name not in self.faults):
            self.faults[name] = first_use.fault_in(self._child, job.backend, name)
            if self.faults[name]:
                self._warn(f"Left out {self.faults[name]}")
        return not any(self.faults[name] for name in names)

    def _is_right(self, job: Job, trial: Trial, candidate: Candidate) -> bool:
        try:
            fault = self._child.call(trial.fault_of, candidate)
        except ChildError as error:
            fault = str(error)
            if isinstance(candidate, Tiles) and variant_of(candidate) != "plain":
                self.faults[variant_of(candidate)] = fault  # One hang is enough.
        if fault:
            self._warn(f"{job.key}: left out {candidate}, which {fault}")
        return not fault


def _shrunk(gemm: Gemm) -> Gemm:
    """Halves its longest side until it is small enough. A GEMM that large keeps its rate, and its candidates."""

    def size(gemm: Gemm) -> int:
        stack = max(gemm.groups, 1)
        of_b, of_result = (1, stack) if gemm.groups_along_k else (stack, 1)
        return (gemm.m + of_b * gemm.n) * gemm.k + of_result * gemm.m * gemm.n * gemm.out_dtype.itemsize

    while size(gemm) > _MOST_BYTES:
        side = max("mkn", key=lambda side: getattr(gemm, side))
        if gemm.groups > 8:  # Fewer groups, of the same length.
            side, gemm = "k" if gemm.groups_along_k else "m", dataclasses.replace(gemm, groups=gemm.groups // 2)
        gemm = dataclasses.replace(gemm, **{side: -(-getattr(gemm, side) // 1024) * 512})  # type: ignore[arg-type]
    return gemm
