"""The order of one pass over the experts: tokens go out, are worked on, and come back.

A device's tokens may go in two pieces, so that each piece travels while the other is multiplied:

    wire    out A    out B     back A    back B
    GEMMs            work A    work B

Further rounds come last, because no collective can run across a loop that has its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.cost import Work

from ..._sharding.collectives import split_axes
from ..._sharding.layout import Axes, Sizes
from .dispatch import Dispatcher, Results, Routes, over_axes

RARELY = "trips[0]"
"""The named scope of the further rounds. `estimate` and `explain` count none."""
_LAUNCHES = 100  # about as many as both passes of one piece take


class Worked(NamedTuple):
    """One round of one piece."""

    routes: Routes
    results: Results
    sums: Any = None  # what is added up over all rounds and pieces
    kept: Any = None


def pieces_of(sizes: Sizes, whole: Dispatcher, tokens: int, weights: int, fsdp: Axes) -> int:
    """Two pieces hide half of the exchange. But each has its own gradient of the weights, to be scattered and added."""
    if tokens % 2 or sizes.get("pipeline", 1) > 1:  # A pipeline's other microbatch hides it.
        return 1
    added = Work(kind="xla", bytes=12 * weights).seconds() + _LAUNCHES * Work(kind="xla").seconds()
    return 2 if whole.seconds / 2 > added + over_axes("reduce-scatter", 4 * weights, sizes, fsdp).seconds() else 1


def exchange(
    dispatcher: Dispatcher,
    axes: Axes,
    pieces: Sequence[Any],
    send: Callable[[int, Any], Any],
    work: Callable[[int, Any], Worked],
    again: Callable[[int, Array], Worked],
) -> tuple[Results, Any, list[Any]]:
    """The results for this device's tokens, the sums, and what the first round of each piece kept.

    Args:
        axes: Those of the `shard_map`. All their devices take the same number of rounds.
        pieces: What `send` sends. Each function takes the index of a piece first.
        send: Gives what reaches this device in the first round.
        work: Takes that, and gives results that have yet to go back.
        again: Does both for a further round.
    """
    firsts = _first_rounds(dispatcher, pieces, send, work)
    results, sums = [], functools.reduce(_added, (first.sums for first in firsts))
    for index, first in enumerate(firsts):
        # Gathered tokens have the same places in every round. So the last piece can go back after its loop, beside
        # the GEMMs that follow this op.
        is_last = first is firsts[-1]
        waits, own = is_last and not dispatcher.capacity, first.results
        own = dispatcher.send_back(own, first.routes) if is_last and not waits else own

        def one_more(round: Array, totals: tuple[Results, Any], index: int = index, waits: bool = waits) -> Any:
            routes, more, sums, _ = again(index, round)
            return _added(totals, (more if waits else dispatcher.send_back(more, routes), sums))

        if dispatcher.has_rounds:
            rounds = lax.pmax(first.routes.rounds, split_axes((axes,)))
            with jax.named_scope(RARELY):
                own, sums = lax.fori_loop(1, rounds, one_more, (own, sums))
        results.append(dispatcher.send_back(own, first.routes) if waits else own)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results), sums, [first.kept for first in firsts]


def _first_rounds(
    dispatcher: Dispatcher, pieces: Sequence[Any], send: Callable[[int, Any], Any], work: Callable[[int, Any], Worked]
) -> list[Worked]:
    """The last piece's results have yet to go back. Without the barriers, XLA would merge the pieces' collectives."""
    arrived = send(0, pieces[0])
    if len(pieces) == 1:
        return [work(0, arrived)]
    arrived, following = lax.optimization_barrier((arrived, pieces[1]))
    first = work(0, arrived)
    results, arrived = lax.optimization_barrier((first.results, send(1, following)))
    second = work(1, arrived)
    both = lax.optimization_barrier((dispatcher.send_back(results, first.routes), second.results))
    return [first._replace(results=both[0]), second._replace(results=both[1])]


def _added(total: Any, more: Any) -> Any:
    return jax.tree.map(jnp.add, total, more)
