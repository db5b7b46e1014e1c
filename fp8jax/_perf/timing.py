"""Timing several ways to do one thing, side by side."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

Name = TypeVar("Name", bound=Hashable)


def seconds_each(
    contenders: Mapping[Name, Callable[[], Any]],
    *,
    rounds: int = 5,
    round_seconds: float = 0.04,
    wait: Callable[[Any], Any] = jax.block_until_ready,
) -> dict[Name, float]:
    """The median time of a call. Calls are queued back to back, so that the device never waits for the host.

    The contenders take turns: a GPU slows down as it heats, and that must not fall on the last one alone.
    """

    def timed(call: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, call in contenders.items():
        wait(call())  # compiles
        repeats[name] = max(1, round(round_seconds / timed(call, 2)))
    samples = [{name: timed(call, repeats[name]) for name, call in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}
