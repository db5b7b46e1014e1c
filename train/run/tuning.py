"""A run's kernels: checked on every host, tuned on the first, and kept, so that all hosts and resumes use the same."""

import dataclasses
from pathlib import Path

import jax
from jax.sharding import Mesh
from rich.progress import track

from fp8jax._backends import select
from fp8jax._backends.base import Request
from fp8jax._backends.child import Child
from fp8jax._core.settings import Settings
from fp8jax._gpus import tuning
from fp8jax._gpus.target import Target
from fp8jax._perf import tune

from ..config import Config
from ..console import say, warn
from ..errors import UserError
from ..files import replacing
from ..parallel import hosts
from ..parallel.mesh import mesh_shape
from .duration import step_time
from .step import abstract_step

_MOST_SHARE = 0.01  # of the run, that `precision.tune=auto` spends
_TRACING_SECONDS = 30  # assumed


def check_kernels(config: Config) -> None:
    """Every host checks the run's kernels before any host uses them, so that a fault on one is avoided by all."""
    recipe, target = config.precision.build_recipe(), Target.of_device(jax.local_devices()[0])
    dense = Settings(recipe=recipe, backend=config.precision.backend, target=target).request(1, 1, 1, ())
    requests = [dense, dataclasses.replace(dense, groups=config.model.experts)] if recipe.uses_fp8 else []
    if config.model.experts and config.model.dtype == "bf16":  # The guard may take any layer out of FP8.
        requests.append(Request(backend="auto", target=target, groups=config.model.experts))
    if config.precision.attention != "bf16" and config.precision.backend != "xla":
        requests.append(Request(backend="auto", target=target, is_attention=True))
    hosts.on_each(lambda: select.check_ahead(requests))


def pin_tuning(folder: Path, config: Config, mesh: Mesh, steps: int) -> None:
    """Uses the folder's table for this kind of device, after tuning what it lacks for `steps` more steps.

    A folder with no table starts from that of process 0. An entry never changes once the run has it.
    """
    device_kind = jax.local_devices()[0].device_kind
    path = folder / tuning.default_path(device_kind).name

    def record() -> None:
        table = _recorded(path, device_kind)
        before = table.text() if path.exists() else None
        tuning.use(table.text(), str(path))
        _tune(table, config, mesh, steps)
        if table.text() != before:
            with replacing(path) as file:
                file.write(table.text().encode())

    hosts.on_first(record)
    tuning.use(path.read_bytes(), str(path))


def _recorded(path: Path, device_kind: str) -> tuning.Table:
    own = tuning.copy_in_use(device_kind)
    if not path.exists():
        return own
    if (recorded := tuning.read(path)) is None:
        raise UserError(f"{path}, the run's tuning table, is damaged. Delete it to take this host's.")
    if not (own.tiles.items() <= recorded.tiles.items() and own.backends.items() <= recorded.backends.items()):
        say(f"The run keeps the tuning choices in {path}. Delete that file to take this host's.")
    return recorded


def _tune(table: tuning.Table, config: Config, mesh: Mesh, steps: int) -> None:
    device, choice = jax.local_devices()[0], config.precision.tune
    if choice == "off" or config.precision.recipe == "bf16":
        return
    if not tune.can_time(device):
        if choice == "on":
            say(f"precision.tune=on does nothing here: tuning times kernels on a GPU, not on {device.device_kind}.")
        return
    budget = _MOST_SHARE * steps * sum(step_time(config, mesh_shape(config, mesh.size))) - _TRACING_SECONDS
    if choice == "auto" and budget < 0:
        return
    step, arguments = abstract_step(config, list(mesh.devices.flat))
    if not (jobs := tune.unsolved(tune.jobs_of(step, *arguments), table)):
        return
    if choice == "auto" and tune.seconds_to_solve(jobs) > budget:
        say(f"Not tuning {len(jobs)} GEMMs, which would take over 1% of the run. precision.tune=on tunes them.")
        return
    with Child(device) as child:
        tuner = tune.Tuner(table, child, warn)
        for job in track(jobs, description=f"Tuning {len(jobs)} GEMMs"):
            tuner.solve(job)
            tuning.add_to_cache(table)
