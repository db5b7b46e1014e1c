"""One trainer at a time in a run's folder, and in its `checkpoint.dir`.

Each of the two holds a lease: a small file that its trainer rewrites every few seconds. Every write is conditional on
the version that was last read, so only one of two trainers can succeed. A lease that stops changing belongs to a dead
trainer, and can be taken. No clocks are compared.

`flock` alone would not do: a bucket has none, and Lustre and FUSE may honour it only within a host. It saves the wait,
because it tells at once whether an earlier trainer in the same `out_dir` on this host is alive.
"""

import contextlib
import fcntl
import json
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import tensorstore as ts

from fp8jax.checkpoint._errors import cause

from ..console import say
from ..errors import UserError
from ..parallel.hosts import exit_now

RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 60.0
_LEASE = ".lock.lease"


class Lease:
    """`holder` names this host and the `out_dir` that it has locked. Storage errors are raised as ValueError."""

    def __init__(self, folder: str, holder: dict[str, str]) -> None:
        self.folder, self._holder, self._token = folder, holder, secrets.token_hex(8)
        spec = f"{folder.rstrip('/')}/" if folder.startswith("gs://") else {"driver": "file", "path": f"{folder}/"}
        self._store = ts.KvStore.open(spec).result()
        self._generation, self._renewals, self._mutex = b"", 0, threading.Lock()

    def _read(self) -> dict[str, object]:
        """The stored lease, which the next write will replace. It is empty if there is none."""
        stored = self._store.read(_LEASE).result()
        self._generation = stored.stamp.generation
        with contextlib.suppress(ValueError, TypeError):  # A crash of the machine can leave an empty file.
            return dict(json.loads(stored.value))
        return {}

    def _write(self) -> bool:
        """Whether this trainer holds the lease now."""
        self._renewals += 1
        lease = json.dumps(self._holder | {"token": self._token, "renewals": self._renewals})
        if generation := self._store.write(_LEASE, lease, if_equal=self._generation).result().generation:
            self._generation = generation
            return True
        return self._read().get("token") == self._token  # The write succeeded, but its answer was lost.

    def take(self) -> None:
        current = first = self._read()
        if first and any(first.get(key) != value for key, value in self._holder.items()):
            say(f"{self.folder} is locked. Waiting up to {EXPIRY_SECONDS:.0f} s to see whether its trainer is alive.")
            deadline = time.monotonic() + EXPIRY_SECONDS
            while current == first and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 10)
                current = self._read()
        if current not in (first, {}) or not self._write():
            other = self._read()
            raise UserError(
                f"Another trainer is running in {self.folder}, on {other.get('host')} with "
                f"out_dir={other.get('out_dir')}.\nStop it, or choose another out_dir and checkpoint.dir."
            )

    def renew(self) -> None:
        with self._mutex:
            if not self._write():
                # An orderly exit would finish a save, and delete the other trainer's unfinished one as a leftover.
                exit_now(f"Stopped: this trainer's lock on {self.folder} was removed, or taken by another trainer.", 1)

    def release(self) -> None:
        with self._mutex, contextlib.suppress(ValueError):  # A lease that stays behind expires.
            self._store.write(_LEASE, None, if_equal=self._generation).result()


class RunLock:
    """It does nothing until `take`, which only the first process of a run calls."""

    def __init__(self, out_dir: Path, checkpoints: Path) -> None:
        self._out_dir, self._folders = out_dir, [str(out_dir.resolve())]
        if str(checkpoints).startswith("gs://"):
            self._folders.append(str(checkpoints))
        elif not checkpoints.resolve().is_relative_to(out_dir.resolve()):
            self._folders.append(str(checkpoints.resolve()))
        self._leases: list[Lease] = []
        self._held = contextlib.ExitStack()

    def take(self) -> None:
        holder = {"host": socket.gethostname(), "out_dir": self._folders[0], "folder_id": self._flock()}
        for folder in self._folders:
            try:
                (lease := Lease(folder, holder)).take()
            except ValueError as error:
                raise UserError(f"Cannot write to {folder}: {cause(error)}.") from error
            self._leases.append(lease)
            self._held.enter_context(_renewing(lease))

    def _flock(self) -> str:
        """Returns a random name for this `out_dir`, which tells it from a folder with the same path elsewhere."""
        try:
            self._out_dir.mkdir(parents=True, exist_ok=True)
            file = self._held.enter_context((self._out_dir / ".lock").open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not file.tell():
                file.write(secrets.token_hex(8).encode())
            file.seek(0)
            return file.read(16).decode(errors="replace")
        except BlockingIOError as error:
            raise UserError(f"Another trainer is running in {self._out_dir}. Stop it, or change out_dir.") from error
        except OSError as error:
            raise UserError(f"Cannot write to out_dir={self._out_dir}: {error.strerror}. Choose another.") from error

    def confirm(self) -> None:
        """Call it before changing checkpoints. A trainer that was suspended may have lost its lock meanwhile."""
        for lease in self._leases:
            try:
                lease.renew()
            except ValueError as error:
                raise OSError(None, cause(error), lease.folder) from error

    def release(self) -> None:
        self._leases.clear()
        self._held.close()


@contextlib.contextmanager
def _renewing(lease: Lease) -> Iterator[None]:
    def renew_until_done() -> None:
        while not done.wait(RENEW_SECONDS):
            with contextlib.suppress(ValueError):  # If the storage stays down, `confirm` stops the run.
                lease.renew()

    done, thread = threading.Event(), threading.Thread(target=renew_until_done, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        lease.release()
