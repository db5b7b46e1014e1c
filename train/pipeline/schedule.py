"""A pipeline's timetable: which layers each stage holds, and what it does at each tick.

The layers are cut into chunks, which are dealt to the stages in turn. At a tick, a stage runs one chunk forward for one
microbatch, and one backward for another. Then each result moves to the next stage. With two stages, one chunk for each,
and microbatches a, b and c:

    tick      0    1    2    3    4    5
    stage 0   a    b    c
                             a'   b'   c'
    stage 1        a    b    c
                        a'   b'   c'

So a stage holds the activations of at most `2 × stages` microbatches, however many the step has.
"""

import dataclasses
import functools
import heapq
import itertools
from typing import NamedTuple

import numpy as np

from ..config import Config
from ..models.costs import LayerCosts


class Task(NamedTuple):
    """One pass over a chunk, as integers, or as arrays of them over stages and ticks. All zeros is nothing to do."""

    microbatch: np.ndarray
    first: np.ndarray  # The chunk's first layer, among those of its stage.
    layers: np.ndarray
    stash: np.ndarray  # Where the first layer's activations are kept. The other layers' follow.
    is_first: np.ndarray  # Whether the chunk follows the embedding.
    is_last: np.ndarray  # Whether the loss follows the chunk.


class Loads(NamedTuple):
    """How much of each kind of work a stage does at a tick."""

    forward: np.ndarray  # layers
    backward: np.ndarray
    embedding: np.ndarray
    loss: np.ndarray
    embedding_gradient: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    stages: int
    interleave: int  # chunks for each stage
    microbatches: int
    layers: int  # without the dense ones that come before experts
    head: float  # The time of the head and the loss, in layers.
    front: float = 0  # That of those dense layers. They run with the embedding, and again for their gradient.

    @classmethod
    def of(cls, config: Config) -> "Schedule":
        model, precision = config.model, config.precision
        is_slower = precision.head == "bf16" and precision.recipe != "bf16"
        first, last = (_cost(LayerCosts(model, model.layer_configs[index])) for index in (0, -1))
        return cls(
            stages=config.mesh.pipeline,
            interleave=config.mesh.interleave,
            microbatches=config.optim.microbatches,
            layers=model.layers - model.dense_layers,
            head=(1 + is_slower) * model.vocab_size * model.width / last,
            front=model.dense_layers * first / last,
        )

    @functools.cached_property
    def chunks(self) -> list[range]:
        """The layers of each chunk. The last chunk gets fewer, or none, to leave time for the head."""
        count = self.stages * self.interleave
        sizes = [0] * count
        # Among equals, the first stage comes last, because it holds the most activations.
        loads = [(self.head * (index == count - 1) + self.front * (index == 0), -index) for index in range(count)]
        heapq.heapify(loads)
        for _ in range(self.layers):
            sizes[-loads[0][1]] += 1
            heapq.heapreplace(loads, (loads[0][0] + 1, loads[0][1]))
        return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))

    @functools.cached_property
    def held(self) -> np.ndarray:
        """[stages, slots]: the layers that each stage holds. A stage with fewer has -1 in its last slots."""
        layers = [list(itertools.chain(*self.chunks[stage :: self.stages])) for stage in range(self.stages)]
        return np.array([own + [-1] * (max(map(len, layers)) - len(own)) for own in layers], np.int32)

    @property
    def stashed_layers(self) -> int:
        """For how many layers a stage has room to keep one microbatch's activations."""
        return min(self.microbatches * self.interleave, len(self.chunks) + self.stages) * max(map(len, self.chunks))

    @functools.cached_property
    def tasks(self) -> tuple[Task, Task]:
        """The forward and the backward tasks, [stages, ticks]."""
        return self._tasks(with_stash=True)

    def _tasks(self, with_stash: bool) -> tuple[Task, Task]:
        stages, count, widest = self.stages, len(self.chunks), max(map(len, self.chunks))
        microbatch, chunk = (x.ravel() for x in np.indices((self.microbatches, count)))
        # Microbatches go in groups of one for each stage, so that a stage gets each chunk's input just in time.
        start = microbatch // stages * count + microbatch % stages
        ticks = start + chunk, start + 2 * count - 1 - chunk
        stage, sizes = chunk % stages, np.array([len(layers) for layers in self.chunks])
        first = np.array([sum(sizes[index % stages : index : stages]) for index in range(count)])
        stash = np.zeros_like(chunk)
        for own in (np.flatnonzero(stage == index) for index in range(stages * with_stash)):
            stash[own] = widest * _places(ticks[0][own], ticks[1][own])
        fields = microbatch, first[chunk], sizes[chunk], stash, chunk == 0, chunk == count - 1
        tables = np.zeros((2, len(fields), stages, ticks[1].max() + 1), np.int32)
        for table, tick in zip(tables, ticks, strict=True):
            table[:, stage, tick] = fields
        return Task(*tables[0]), Task(*tables[1])

    def busiest(self, with_backward: bool = True, head: float | None = None) -> Loads:
        """[ticks]: the loads of the stage for which the others wait. `head` is a better figure than the schedule's."""
        forward, backward = self._tasks(with_stash=False)
        loads = Loads(
            forward.layers, backward.layers * with_backward, forward.is_first, forward.is_last, backward.is_first
        )
        return Loads(*(load[self._time(loads, head).argmax(0), np.arange(load.shape[1])] for load in loads))

    @property
    def bubble(self) -> float:
        """The share of a step in which a stage waits, on average."""
        return (
            1
            - self.microbatches
            * (self.layers + self.front + self.head)
            / self.stages
            / self._time(self.busiest()).sum()
        )

    def layer_time(self, loads: Loads) -> np.ndarray:
        """In units of both passes of one layer."""
        front = self.front * (loads.embedding + 3 * loads.embedding_gradient)
        return (loads.forward + 2 * loads.backward + front) / 3

    def _time(self, loads: Loads, head: float | None = None) -> np.ndarray:
        return self.layer_time(loads) + (head or self.head) * loads.loss


def _cost(layer: LayerCosts) -> int:
    """In dense weights. An expert's takes about three times as long: its GEMMs are slower, and its tokens travel."""
    return layer.active_weights + 2 * layer.routed_weights


def _places(written: np.ndarray, read: np.ndarray) -> np.ndarray:
    """A place for each thing that is kept from one tick through another, in the fewest places."""
    places, taken = np.zeros_like(written), list[tuple[int, int]]()
    for index in np.argsort(written):
        places[index] = heapq.heappop(taken)[1] if taken and taken[0][0] < written[index] else len(taken)
        heapq.heappush(taken, (read[index], places[index]))
    return places
