"""Calling functions in a child process, where a kernel that hangs or crashes costs only that call."""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Self, TypeVar

import jax

Result = TypeVar("Result")
SECONDS = 120.0
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import _serve; _serve()"


class ChildError(Exception):
    """The call hung, crashed or raised. The text says which, as a predicate: "did not finish in 120 s"."""


class Child:
    """A process that uses `device`. It starts at the first call, and again after each call that failed."""

    def __init__(self, device: jax.Device, seconds: float = SECONDS) -> None:
        self._device, self._seconds = device, seconds
        self._running: contextlib.ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """`function(*arguments)`. All of these, and the result, must be picklable."""
        if self._running is None:
            self._start()
        try:
            self._connection.send((function, arguments, self._seconds))
            if not self._connection.poll(self._seconds):
                raise ChildError(f"did not finish in {self._seconds:g} s")
            failure, result = self._connection.recv()
            if failure:
                raise ChildError(failure)
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            raise ChildError(f"crashed with status {status}: {last_line[:300]}".removesuffix(": ")) from None
        except BaseException:
            self.stop()  # After a fault in a kernel, CUDA refuses all further work in that process.
            raise
        return result

    def stop(self) -> None:
        if self._running is not None:
            self._process.kill()
            self._running.close()
            self._running = None

    def _start(self) -> None:
        # It takes only the memory that it needs, out of what this process has left free.
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if self._device.platform == "cpu":
            environment["JAX_PLATFORMS"] = "cpu"
        else:
            environment["JAX_CUDA_VISIBLE_DEVICES"] = str(self._device.local_hardware_id)
        # `multiprocessing` would run the user's script again in the child, so only its pipe is used.
        self._connection, theirs = multiprocessing.Pipe()
        with contextlib.ExitStack() as stack, theirs:
            stack.enter_context(self._connection)
            self._log = stack.enter_context(tempfile.TemporaryFile())
            command = [sys.executable, "-c", _START, json.dumps([*map(str, sys.path)]), str(theirs.fileno())]
            self._process = stack.enter_context(
                subprocess.Popen(
                    command,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                )
            )
            self._running = stack.pop_all()


def failure_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"failed: {type(error).__name__}: {first_line[:500]}"


def _serve() -> None:
    connection = Connection(int(sys.argv[2]))
    with contextlib.suppress(EOFError):
        while True:
            function, arguments, seconds = connection.recv()
            # If the parent is killed during a hang, nothing else would free the GPU.
            faulthandler.dump_traceback_later(2 * seconds, exit=True)
            try:
                connection.send((None, function(*arguments)))
            except Exception as error:
                connection.send((failure_of(error), None))
            faulthandler.cancel_dump_traceback_later()
