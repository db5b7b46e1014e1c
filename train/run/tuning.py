"""The tuning table that a run keeps, so that every host and every resume multiply with the same kernels."""

from pathlib import Path

import jax

from fp8jax._gpus import tuning

from ..console import say
from ..errors import UserError
from ..files import replacing
from ..parallel import hosts


def _record(path: Path, own: str) -> None:
    if not path.exists():
        with replacing(path) as file:
            file.write(own.encode())
    elif (recorded := tuning.read(path)) is None:
        raise UserError(f"{path}, the run's tuning table, is damaged. Delete it to take this host's.")
    elif recorded.text() != own:
        say(f"The run keeps the tuning choices in {path}. Delete that file to take this host's.")


def pin_tuning(folder: Path) -> None:
    """Uses the folder's table for this kind of device. A folder with none first gets the table of process 0."""
    device_kind = jax.local_devices()[0].device_kind
    path, own = folder / tuning.default_path(device_kind).name, tuning.in_use(device_kind)
    hosts.on_first(lambda: _record(path, own))
    if (text := path.read_bytes()) != own.encode():
        tuning.use(text, str(path))
