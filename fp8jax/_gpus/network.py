"""How long a collective takes, within a node of eight GPUs and between nodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels.cost import Rates
from pallas_kernels.gpus import H100_RATES

NODE = 8
GIGABITS = 400.0
"""The default rate between nodes, for each GPU."""


class Collective(NamedTuple):
    kind: str  # "all-gather", "reduce-scatter", "all-reduce", "all-to-all" or "collective-permute"
    bytes: float  # of the whole array that is gathered or summed; or else what one GPU sends
    gpus: int
    nodes: int

    @classmethod
    def among(cls, kind: str, size: float, devices: Sequence[int]) -> "Collective":
        return cls(kind, size, len(devices), len({device // NODE for device in devices}))

    @property
    def received(self) -> float:
        """The bytes that reach one GPU."""
        share = 1 if self.kind == "collective-permute" else (self.gpus - 1) / self.gpus
        return self.bytes * share * self._passes

    def seconds(self, rates: Rates = H100_RATES, gigabits: float = GIGABITS) -> float:
        if self.gpus < 2:
            return 0
        in_node = self.gpus / self.nodes
        nvlink = rates[f"nvlink {2 if in_node <= 2 else 4 if in_node <= 4 else 8}"].value
        if self.nodes == 1:
            return self._passes * rates["nvlink latency"].value + self.received / nvlink
        if self.kind == "collective-permute":
            remote = self.bytes
        else:  # A node receives each byte of a gather once, through the adapters of all its members.
            remote = self.bytes * (1 - 1 / self.nodes) / (1 if self.kind == "all-to-all" else in_node) * self._passes
        latency = self._passes * rates["network latency"].value * (1 + math.log2(self.nodes))
        between = remote / (gigabits / 8 * 1e9 * rates["network efficiency"].value)
        return latency + max(between, (self.received - remote) / nvlink)

    @property
    def _passes(self) -> int:
        return 2 if self.kind == "all-reduce" else 1
