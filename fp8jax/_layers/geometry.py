"""What each axis of a layer's kernel is for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._gpus.speedup import TYPICAL_TOKENS, gains_from_fp8
from .._quant.frozen import weight_block
from .._quant.recipes import Recipe, is_shaped_like_a_head


class Geometry(NamedTuple):
    """The kernel of one layer. A stack of layers has further axes."""

    shape: tuple[int, ...]
    contracting: tuple[int, ...] = (0,)
    batch: tuple[int, ...] = ()
    groups: int = 1
    taps: int = 1  # of a convolution's window

    @property
    def is_routed(self) -> bool:
        """Whether its batch is of experts."""
        return False

    @classmethod
    def of_dense(cls, shape: Sequence[int], batch_rank: int, contracting_rank: int) -> "Geometry":
        return cls(tuple(shape), tuple(range(batch_rank, batch_rank + contracting_rank)), tuple(range(batch_rank)))

    @classmethod
    def of_conv(cls, shape: Sequence[int], groups: int) -> "Geometry":
        return cls(tuple(shape), tuple(range(len(shape) - 1)), (), groups, math.prod(shape[:-2]))

    @classmethod
    def of_einsum(cls, shape: Sequence[int], subscripts: str) -> "Geometry":
        left, right, out = subscripts.replace(" ", "").replace("->", ",").split(",")
        right = right.replace("...", "." * (len(shape) - len(right) + 3))
        contracting = tuple(i for i, label in enumerate(right) if label not in out)
        return cls(
            tuple(shape), contracting, tuple(i for i, label in enumerate(right) if label in left and label in out)
        )

    @property
    def free(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.shape)) if i not in self.contracting + self.batch)

    @property
    def matrix(self) -> tuple[int, int]:
        """The inputs and the outputs of one product."""
        inputs, outputs = (math.prod(self.shape[i] for i in axes) for axes in (self.contracting, self.free))
        return inputs, outputs // self.groups

    @property
    def may_be_head(self) -> bool:
        return is_shaped_like_a_head(*self.matrix)

    @property
    def too_narrow(self) -> bool:
        """Whether FP8 is estimated to gain little or nothing on an H100, even with a large batch."""
        return not gains_from_fp8(TYPICAL_TOKENS, *self.matrix, self.taps)

    def block(self, recipe: Recipe) -> tuple[int, ...]:
        """The elements of the kernel that share a scale under `recipe`."""
        return weight_block(recipe, len(self.shape), self.free, self.contracting)

    def stack_axes(self, stacked_shape: Sequence[int]) -> tuple[int, ...]:
        """The axes that `vmap` or `scan` added to the kernel. Where sizes leave a choice, they are the first."""
        count, unmatched, added = len(stacked_shape) - len(self.shape), list(self.shape), []
        for axis in reversed(range(len(stacked_shape))):
            if unmatched and stacked_shape[axis] == unmatched[-1]:
                unmatched.pop()
            else:
                added.append(axis)
        return tuple(range(count)) if unmatched else tuple(reversed(added))
