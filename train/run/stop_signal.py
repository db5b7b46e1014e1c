"""SIGTERM and Ctrl-C, turned into a request that the loop answers at a step on which all processes agree."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

import jax
from jax.experimental import multihost_utils


class StopSignal:
    def __init__(self) -> None:
        self.number = int(signal.SIGTERM)
        self._received = False
        self._polls = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # Among several processes JAX holds SIGTERM, and passes the news to the others.
            numbers = [signal.SIGINT] if jax.process_count() > 1 else [signal.SIGINT, signal.SIGTERM]
            self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self.number = number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # A second Ctrl-C does not wait for the checkpoint.
        if jax.process_count() > 1:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            self._received = True

    def poll(self) -> bool:
        """Whether to stop. Every process calls it once a step, and it never blocks."""
        if jax.process_count() > 1 and not self._received:
            self._polls += 1
            self._received = multihost_utils.reached_preemption_sync_point(self._polls)
        return self._received
