"""What `autocast` does to each equation of a jaxpr. `chooser` decides that, and `rewrite` carries it out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._quant.recipes import Recipe


class Convert(NamedTuple):
    """This matmul becomes ours."""

    weight: int  # which operand it is
    recipe: Recipe
    backend: str
    is_linear: bool  # An operand may be a tangent, so all casts stay inside the matmul, which JAX can transpose.


class LeaveAlone(NamedTuple):
    why: str


class Defer(NamedTuple):
    """This equation casts or moves a weight on its way to a matmul of ours."""


class Enter(NamedTuple):
    """The jaxprs that this equation calls have steps of their own."""

    bodies: tuple[tuple[Any, "Steps"], ...]  # by the keys of `Visit.bodies`
    rule: Callable[[Any, int, Sequence[bool]], "Steps"] | None = None  # finds the steps of a `custom_jvp`'s rule
    kept: tuple[int, int] = (0, 0)  # how many of a scan's first trips, and of its last, are left alone


Steps = tuple[tuple[int, Convert | LeaveAlone | Defer | Enter], ...]  # by the index of an equation


class Hop(NamedTuple):
    """From a jaxpr into one that its equation calls."""

    equation: int
    body: str  # its key in `Visit.bodies`
    is_sliced: bool = False  # Each trip of this scan takes its own slice of what is passed.


class Address(NamedTuple):
    """A matmul that may lie deep in calls and loops, and which of its arguments is meant."""

    hops: tuple[Hop, ...]
    equation: int
    argument: str  # "state", or "weight" for the weight's FP8 copies


Extras = dict[Address, Any]
"""The arguments that our matmuls take beyond those of the equations that they replace."""
