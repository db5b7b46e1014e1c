"""How many of a run's first sequences each source of a mixture gives, found with no replay of earlier steps."""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class _Group(NamedTuple):
    """One source, or two groups that share their sequences."""

    weight: Fraction
    source: int  # The group's first source.
    halves: tuple["_Group", ...] = ()


def _joined(first: _Group, second: _Group) -> _Group:
    return _Group(weight=first.weight + second.weight, source=first.source, halves=(first, second))


class Mixture:
    """Sequences are divided between two groups of sources, then within each group, and so on down to single sources.

    Each division rounds once. The groups are joined lightest first, as in a Huffman code, so that the roundings above
    a source add up to less than 1.7 sequences however many sources there are. With `in_order`, each source is set
    against all that are listed after it, and the roundings do add up. A stage that began so goes on so.
    """

    def __init__(self, weights: Sequence[float], in_order: bool = False) -> None:
        groups = [_Group(weight=Fraction(weight), source=index) for index, weight in enumerate(weights)]
        self.shares = [group.weight / sum(map(Fraction, weights)) for group in groups]
        if not in_order:
            heapq.heapify(groups)
        while len(groups) > 1:
            if in_order:
                groups[-2:] = [_joined(*groups[-2:])]
            else:
                heapq.heappush(groups, _joined(heapq.heappop(groups), heapq.heappop(groups)))
        self._root, self._rounding = groups[0], Fraction(0 if in_order else 0.5)

    def counts(self, total: int) -> list[int]:
        """By source. No count falls as `total` grows."""
        counts, pending = [0] * len(self.shares), [(self._root, total)]
        while pending:
            group, count = pending.pop()
            if group.halves:
                second = int(count * group.halves[1].weight / group.weight + self._rounding)
                pending += zip(group.halves, (count - second, second), strict=True)
            else:
                counts[group.source] = count
        return counts
