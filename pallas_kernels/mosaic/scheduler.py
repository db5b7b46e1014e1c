"""The GEMM's schedulers: which tiles of the result a CTA computes, and in what order."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ..batch import Batch, divide
from ..plans import Tiles
from .memory import Ref


class Tile(NamedTuple):
    """All that the other parts know of a schedule. A step is 128 bytes of K."""

    member: Array | None  # of the batch, or the group
    row: Array
    column: Array
    steps: Any  # at least one; an array if K is grouped
    steps_before: Any = None  # of this CTA's earlier tiles, since the pipeline runs on from one to the next
    first_step: Array | None = None  # if K is grouped


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """Persistent: a cluster stays on its SMs, and takes every `clusters`-th tile, through the whole batch.

    With more than one round there are more clusters than fit at once, so SMs that another kernel holds delay little.
    """

    tiles: Tiles
    batch: Batch
    grid: tuple[int, int]  # in a cluster's tiles
    steps: int
    sms: int
    table: Ref = None  # what a grouped scheduler reads on the device
    epilogue_steps: int = 0  # that each tile takes in the pipeline, after those of K
    rounds: int = 1

    @property
    def count(self) -> int:
        return self.batch.size * self.grid[0] * self.grid[1]

    @property
    def clusters(self) -> int:
        return min(self.sms // self.tiles.cluster * self.rounds, self.count)

    def for_each_tile(self, body: Callable[[Tile, Any], Any], carry: Any = None) -> tuple[Array, Any]:
        """Runs `carry = body(tile, carry)`. Returns the steps of all its tiles, and the carry."""
        first = lax.axis_index("cluster")
        count = lax.div(self._multiplied() + self.clusters - 1 - first, jnp.int32(self.clusters))
        steps = self.steps + self.epilogue_steps

        def run(wave: Array, carry: Any) -> Any:
            return body(self._tile(first + wave * self.clusters)._replace(steps_before=wave * steps), carry)

        return count * steps, lax.fori_loop(0, count, run, carry)

    def for_each_empty_tile(self, body: Callable[[Tile], None]) -> None:
        """Those that are zero, with nothing to multiply."""
        first = self._multiplied() + lax.axis_index("cluster")
        pl.loop(first, self.count, step=self.clusters)(lambda index: body(self._tile(index)))

    def _read(self, *index: Any) -> Array:
        """Under shard_map an entry is typed as varying, unlike a loop's first carry. Arithmetic drops that type."""
        return self.table[index] + 0

    def _multiplied(self) -> Array | int:
        """How many tiles are not empty. They come first."""
        return self.count

    def _tile(self, index: Array) -> Tile:
        member, index = divide(index, self.grid[0] * self.grid[1]) if self.batch.shape else (None, index)
        return self._at(member, *_snake(index, self.grid, min(self.tiles.group, self.grid[0])))

    def _at(self, member: Array | None, i: Array, j: Array) -> Tile:
        row = (i * self.tiles.cluster + lax.axis_index("cta")) * self.tiles.rows
        return Tile(member, row, j * self.tiles.columns, self.steps)


class GroupedAlongM(Scheduler):
    """Each tile of rows has the `b` of its group. `table` has each one's group, and then how many have one."""

    @property
    def count(self) -> int:
        return self.grid[0] * self.grid[1]

    def _multiplied(self) -> Array:
        return self.table[self.grid[0]] * self.grid[1]

    def _tile(self, index: Array) -> Tile:
        # Bands as in `_snake`. They do not turn, since the next one may have another `b`.
        band, within = divide(index, self.tiles.group * self.grid[1])
        top = band * self.tiles.group
        height = jnp.minimum(self.table[self.grid[0]] - top, self.tiles.group)
        j = lax.div(within, height)
        i = top + within - j * height
        return self._at(self._read(i), i, j)


class GroupedAlongK(Scheduler):
    """Each group sums its own steps, into a result of its own. The longest go first, so that the SMs end together.

    The rows of `table` are the groups in that order, their first steps, their steps, and how many are not empty.
    """

    def for_each_tile(self, body: Callable[[Tile, Any], Any], carry: Any = None) -> tuple[Array, Any]:
        def counting(tile: Tile, both: tuple[Array, Any]) -> tuple[Array, Any]:
            return both[0] + tile.steps, body(tile._replace(steps_before=both[0]), both[1])

        return super().for_each_tile(counting, (jnp.int32(0), carry))[1]

    def _multiplied(self) -> Array:
        return self.table[3, 0] * (self.grid[0] * self.grid[1])

    def _tile(self, index: Array) -> Tile:
        tile = super()._tile(index)
        group, first_step, steps = (self._read(row, tile.member) for row in range(3))
        return tile._replace(member=group, steps=steps, first_step=first_step)


def _snake(index: Array, grid: tuple[int, int], group: int) -> tuple[Array, Array]:
    """Crosses the grid `group` rows at a time, turning at each end.

    It divides only by constants. `plgpu.planar_snake` can compile to a subroutine, whose call spills the sums.
    """
    band, within = divide(index, group * grid[1])
    j, i = divide(within, group)
    if short := grid[0] % group:
        j, i = (jnp.where(band == grid[0] // group, *ij) for ij in zip(divide(within, short), (j, i), strict=True))
    return band * group + i, jnp.where(band & 1 == 0, j, grid[1] - 1 - j)
