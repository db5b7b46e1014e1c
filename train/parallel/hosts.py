"""Running as one of several processes."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
from jax.experimental import multihost_utils

from ..config import DistributedConfig
from ..errors import RunStopped, UserError, as_user_error

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def _check(config: DistributedConfig) -> None:
    missing = [name for name in ("coordinator", "process_count", "process_index") if getattr(config, name) is None]
    if missing and not config.detect:
        keys = " and ".join(f"distributed.{name}" for name in missing)
        raise UserError(f"A run on several hosts also needs {keys}. Under Slurm or MPI, set distributed.detect=true.")
    if config.coordinator is not None:
        host, _, port = config.coordinator.rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
            raise UserError(f"distributed.coordinator must be HOST:PORT, as in node0:1234, not {config.coordinator!r}.")
    index, count = config.process_index, config.process_count
    if index is not None and count is not None and index >= count:
        raise UserError(f"distributed.process_index={index} must be below distributed.process_count={count}.")


def exit_now(message: object, status: int) -> NoReturn:
    """Ends the process with no clean-up. A normal exit would wait at JAX's barrier for the other processes."""
    print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)


def _connect(config: DistributedConfig) -> None:
    where = f"the coordinator at {config.coordinator}" if config.coordinator else "the coordinator"
    problem = "Not every process reached" if config.process_index == 0 else "Could not reach all processes through"
    message = (
        f"error: {problem} {where} within {config.timeout} s.\n"
        "Start every process with the same address and count, check the port, or raise distributed.timeout."
    )
    # JAX's own timeout aborts the process with a C++ stack trace, so ours comes first.
    timer = threading.Timer(config.timeout, exit_now, (message, UserError.exit_status))
    timer.daemon = True
    timer.start()
    is_local = (config.coordinator or "").rpartition(":")[0] in _LOOPBACK
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.process_count,
            config.process_index,
            config.local_devices,
            cluster_detection_method=None if config.detect else "deactivate",
            initialization_timeout=config.timeout + 30,
            heartbeat_timeout_seconds=config.timeout,
            coordinator_bind_address=config.coordinator if is_local else None,
        )
    except ValueError as error:
        raise UserError(
            f"JAX detected no cluster: {error}\nState distributed.coordinator, process_count and process_index."
        ) from error
    finally:
        timer.cancel()


@contextlib.contextmanager
def joined(config: DistributedConfig) -> Iterator[None]:
    """Joins the other processes, if the config names any. A process that fails exits at once, which ends the others."""
    if not config.detect and config.coordinator is None and (config.process_count or 1) == 1:
        yield
        return
    _check(config)
    _connect(config)
    try:
        yield
    except (UserError, RunStopped) as error:
        if error.on_every_host:
            raise
        exit_now(f"error: {error}", error.exit_status)
    except Exception as error:
        if mistake := as_user_error(error):
            exit_now(f"error: {mistake}", mistake.exit_status)
        exit_now(traceback.format_exc(), 1)


def is_first() -> bool:
    return jax.process_index() == 0


def on_each(action: Callable[[], Any]) -> None:
    """Runs `action`, which uses no collective, and waits for the other processes. A user's mistake stops them all."""
    if jax.process_count() == 1:
        action()
        return
    errors: list[Exception] = []

    def work() -> None:
        try:
            action()
        except Exception as error:
            errors.append(as_user_error(error) or error)

    # A collective times out if a process is late, on a CPU after 30 s. So all processes poll while any still works.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(0.05)
    while multihost_utils.process_allgather(int(worker.is_alive())).any():
        time.sleep(1)
    if errors and not isinstance(errors[0], UserError):
        raise errors[0]
    if (failed := multihost_utils.process_allgather(len(errors))).any():
        mistake: Any = errors[0] if errors else UserError(f"Process {failed.argmax()} stopped. Its output says why.")
        mistake.on_every_host = True
        raise mistake


def on_first(action: Callable[[], Any]) -> None:
    on_each(action if is_first() else lambda: None)
