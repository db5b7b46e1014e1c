"""Which matmuls of a jaxpr `autocast` converts, and why it leaves the others alone."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._gpus.speedup import gains_from_fp8
from .._quant.recipes import LHS, RHS, for_layers, history_len, is_shaped_like_a_head
from .deferred import can_wait
from .explain import plain_scope, plain_sizes
from .selection import NONE_GAINS, Selection, why_not_dtypes
from .steps import Convert, Defer, Enter, Hop, LeaveAlone, Steps
from .walker import DATA, Body, Origin, Visit, Walker, carry_of, is_ours, is_plain_matmul, product_of

_LARGE = 2**20  # elements of a matrix that is not left out without a warning
_TO_CONVERT = "; to convert it, name it in include="


class Site(NamedTuple):
    """An equation, and where it lies."""

    visit: Visit
    equation: int
    around: tuple[tuple[Hop, Visit], ...] = ()  # the calls and loops around it, outermost first

    @property
    def scope(self) -> str:
        """Its named scopes, without the one that `einsum` adds."""
        visits = *(visit for _, visit in self.around), self.visit
        parts = plain_scope("/".join(str(visit.eqn.source_info.name_stack) for visit in visits)).split("/")
        return "/".join(part for part in parts if part and "->" not in part)

    @property
    def sealed(self) -> str | None:
        return next((visit.sealed for _, visit in self.around if visit.sealed), None)

    @property
    def is_in_custom_jvp(self) -> bool:
        return any(visit.eqn.primitive.name == "custom_jvp_call" for _, visit in self.around)

    def inside(self, key: Any) -> Iterator["Site"]:
        """The equations of one of its bodies."""
        around = *self.around, (Hop(self.equation, str(key)), self.visit)
        return (Site(visit, index, around) for index, visit in enumerate(self.visit.bodies[key].visits))

    def matmuls(self) -> Iterator["Site"]:
        if is_plain_matmul(self.visit.eqn):
            yield self
        for key in self.visit.bodies:
            for site in self.inside(key):
                yield from site.matmuls()


def stacked_paths(visit: Visit) -> frozenset[str]:
    """The weights of which each trip of a scan takes a slice."""
    sliced = visit.inputs[carry_of(visit.eqn).stop :] if visit.eqn.primitive.name == "scan" else []
    return frozenset[str]().union(*(origin.paths for origin in sliced))


@dataclasses.dataclass(frozen=True)
class Chooser:
    selection: Selection
    walker: Walker
    top: Body
    kept: tuple[int, int] = (0, 0)  # how many of a stack's first layers, and of its last, are left alone
    is_linear: bool = False  # in the rule of a `custom_jvp`
    some_gain: bool = False  # whether any selected matmul is estimated to gain from FP8

    @functools.cached_property
    def matmuls(self) -> list[Site]:
        return [site for index, visit in enumerate(self.top.visits) for site in Site(visit, index).matmuls()]

    @functools.cached_property
    def conversions(self) -> list[tuple[Site, Convert]]:
        choices = ((site, self._choose(site)) for site in self.matmuls)
        return [(site, to) for site, to in choices if isinstance(to, Convert)]

    @functools.cached_property
    def converted(self) -> set[str]:
        """The paths of the weights that are converted."""
        return {path for site, to in self.conversions for path in site.visit.inputs[to.weight].paths}

    def by_size(self) -> "Chooser":
        """Leaves alone the matmuls that are too small to gain, if others gain."""
        return dataclasses.replace(self, some_gain=any(_gains(at.visit.eqn, to.weight) for at, to in self.conversions))

    def check(self) -> None:
        reached = {path for site in self.matmuls for origin in site.visit.inputs[:2] for path in origin.paths}
        scopes = {site.scope for site in self.matmuls if site.scope} if self.selection.scoped else ()
        self.selection.check(sorted(reached) + sorted(scopes), {path for of in self.top.inputs for path in of.paths})
        if not (self._has_fp8 or self._everything.converted or any(map(self._why_sensitive, self._candidates))):
            raise ValueError(
                f"autocast found no matmul to convert in this function ({self._reasons()}). The weights must come in "
                "through the argument that weights= names, not through a closure."
            )
        if any(self.kept) and self.converted and not any(map(self._has_ends, self._scans())):
            raise ValueError(
                "keep_first and keep_last count the layers of a scanned stack, and this function scans over no weight "
                "that is converted. Name those layers in exclude= instead."
            )

    def warnings(self, about_size: bool) -> Iterator[str]:
        if about_size and self.converted and not self.some_gain and self.selection.for_speed:
            yield NONE_GAINS
        if self.selection.include is not None:
            return
        if not self._has_fp8 and not self._everything.converted and self._candidates:
            yield f"autocast converts nothing in this function ({self._reasons()})."
        missed = collections.Counter(filter(None, map(self._missed, self.matmuls)))
        if missed:
            listed = "; ".join(f"{count} {what}" for what, count in missed.items())
            yield (
                f"autocast leaves large matmuls in 16 bits: {listed}. To accept that, name their weights or their "
                "named scopes in exclude=, or pass include='*'."
            )

    def steps(self) -> Steps:
        return self._steps(Site(visit, index) for index, visit in enumerate(self.top.visits))

    def _steps(self, sites: Iterator[Site]) -> Steps:
        return tuple((site.equation, step) for site in sites if (step := self._step(site)) is not None)

    def _step(self, site: Site) -> Convert | LeaveAlone | Defer | Enter | None:
        visit = site.visit
        if is_plain_matmul(visit.eqn):
            return self._choose(site)
        if visit.sealed:
            return LeaveAlone(f"inside {visit.sealed}") if any(site.matmuls()) else None
        bodies = tuple((key, self._steps(site.inside(key))) for key in visit.bodies)
        if any(not isinstance(step, Defer) for _, steps in bodies for _, step in steps):
            has_rule = visit.eqn.primitive.name == "custom_jvp_call"
            rule = _RuleSteps(self, tuple(visit.inputs)) if has_rule else None
            return Enter(bodies, rule, self.kept if self._has_ends(site) else (0, 0))
        return Defer() if visit.inputs and visit.inputs[0].paths & self.converted and can_wait(visit.eqn) else None

    def _has_ends(self, site: Site) -> bool:
        """Whether it is the outermost scan over a stack of layers."""
        *outer, own = (stacked_paths(visit) & self.converted for visit in (*(v for _, v in site.around), site.visit))
        return bool(own) and not any(outer)

    def _scans(self) -> Iterator[Site]:
        for site, _ in self.conversions:
            for depth, (hop, visit) in enumerate(site.around):
                yield Site(visit, hop.equation, site.around[:depth])

    @property
    def _has_fp8(self) -> bool:
        return bool(self.converted) or any(is_ours(visit.eqn) for visit in self.top.all_visits())

    @functools.cached_property
    def _everything(self) -> "Chooser":
        return dataclasses.replace(self, selection=Selection.of(None, None, None))

    @functools.cached_property
    def _candidates(self) -> list[Site]:
        return [site for site in self.matmuls if self._why_not(site) is None]

    def _reasons(self) -> str:
        choices = map(self._everything._choose, self.matmuls)
        reasons = collections.Counter(choice.why for choice in choices if isinstance(choice, LeaveAlone))
        return "; ".join(f"{count} left alone: {why}" for why, count in reasons.items()) or "it has no plain one"

    def _choose(self, site: Site) -> Convert | LeaveAlone:
        if why := self._why_not(site):
            return LeaveAlone(why)
        eqn, inputs = site.visit.eqn, site.visit.inputs
        weight, (_, m, k, n) = RHS if inputs[RHS].paths else LHS, plain_sizes(eqn)
        recipe = self.selection.choose(
            *sorted(inputs[weight].paths),
            precision=eqn.params["precision"],
            contraction=k,
            is_outpaced=self.some_gain and not _gains(eqn, weight),
            scope=site.scope if self.selection.scoped else "",
            sensitive=self._why_sensitive(site),
        )
        if isinstance(recipe, str) or not recipe.uses_fp8:
            return LeaveAlone(recipe if isinstance(recipe, str) else "its recipe quantizes no GEMM")
        if history_len(recipe) and (self.is_linear or site.is_in_custom_jvp):
            return LeaveAlone("inside a custom_jvp, which takes no scale state; give it a recipe that needs none")
        recipe = for_layers(recipe, is_shaped_like_a_head(k, n if weight == RHS else m))
        return Convert(weight=weight, recipe=recipe, backend=self.selection.backend, is_linear=self.is_linear)

    def _why_not(self, site: Site) -> str | None:
        """The reasons that only a jaxpr shows, and that no pattern overrules."""
        eqn, (lhs, rhs) = site.visit.eqn, site.visit.inputs[:2]
        avals: list[Any] = [var.aval for var in (*eqn.invars[:2], *eqn.outvars)]
        if site.sealed:
            return f"inside {site.sealed}"
        if reason := why_not_dtypes(*(aval.dtype for aval in avals)):
            return reason
        if bool(lhs.paths) == bool(rhs.paths):
            is_backward = "transpose(" in str(eqn.source_info.name_stack)
            hint = "; for weight gradients in FP8, write grad(autocast(fn))" if is_backward else ""
            return "weight × weight" if lhs.paths else f"activation × activation{hint}"
        if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals):
            return "a sharding with unreduced or reduced axes"
        if eqn.primitive.name == "ragged_dot_general" and (lhs.paths or self.is_linear):
            return "a ragged_dot with the weight on the left" if lhs.paths else "a ragged_dot in a custom_jvp's rule"
        return None

    def _why_sensitive(self, site: Site) -> str | None:
        """Why FP8 would harm this matmul by a weight more than others."""
        walker, inputs = self.walker, site.visit.inputs[:2]
        product = product_of(site.visit.eqn, inputs)
        if product[1] & walker.tables:
            return "a table that is also gathered from"
        if product[1] & walker.caches:
            return f"a cache or a statistic, and no weight{_TO_CONVERT}"
        if any(origin.is_one_hot for origin in inputs):
            return f"a lookup by one-hot vectors{_TO_CONVERT}"
        if product in walker.ranked and product not in walker.hidden:
            return f"a router or a head, whose result is ranked{_TO_CONVERT}"
        if product in walker.softmaxed and product not in walker.hidden:
            return f"a head or a router, whose result feeds a softmax{_TO_CONVERT}"
        return None

    def _missed(self, site: Site) -> str | None:
        """If it is a large matmul by what looks like a weight, and is out of reach: the cause and the fix."""
        eqn, inputs = site.visit.eqn, site.visit.inputs[:2]
        avals: list[Any] = [var.aval for var in eqn.invars[:2]]
        large = [of for of, aval in zip(inputs, avals, strict=True) if math.prod(aval.shape) >= _LARGE]
        paths = sorted(inputs[LHS].paths | inputs[RHS].paths)
        if not large or why_not_dtypes(*(aval.dtype for aval in avals)):
            return None
        if isinstance(self.selection.choose(*paths or [""], scope=site.scope, precision=eqn.params["precision"]), str):
            return None
        if site.sealed and any(origin.paths for origin in large):
            return f"inside {site.sealed}, where you can call fp8jax.matmul"
        if not paths and plain_sizes(eqn)[0] == 1 and any(origin.is_stored for origin in large):
            return "by an array from a closure or another argument, which you can pass in and list in weights="
        return None


@dataclasses.dataclass(frozen=True)
class _RuleSteps:
    """The steps of a `custom_jvp`'s rule. A tangent counts as a weight if its primal does."""

    chooser: Chooser
    origins: tuple[Origin, ...]

    def __call__(self, jaxpr: Any, num_consts: int, zeros: Sequence[bool]) -> Steps:
        primals = self.origins[num_consts:]
        inputs = [*primals, *(origin for origin, is_zero in zip(primals, zeros, strict=True) if not is_zero)]
        body = Walker(merges=True).walk(jaxpr, [DATA] * (len(jaxpr.invars) - len(inputs)) + inputs)
        chooser = dataclasses.replace(self.chooser, top=body, is_linear=True)
        if chooser.converted <= self.chooser.converted:
            return chooser.steps()
        return ()  # The function's own matmul is left alone, for a reason that the rule does not show.


def _gains(eqn: Any, weight: int) -> bool:
    _, m, k, n = plain_sizes(eqn)
    if eqn.primitive.name != "conv_general_dilated":
        return gains_from_fp8(m, k, n) if weight == RHS else gains_from_fp8(n, k, m)
    taps = k // max(eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[1]], 1)
    return gains_from_fp8(m, k, n // eqn.params["feature_group_count"], taps)
