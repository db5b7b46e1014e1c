"""Reading the text of a compiled module: its instructions, and the bytes that each one moves."""

import dataclasses
import functools
import json
import math
import re
from typing import Any

import numpy as np

_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)$")
FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "partition-id")
"""The opcodes that launch nothing."""


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    opcode: str
    rest: str  # the operands and the attributes

    @functools.cached_property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    @functools.cached_property
    def nbytes(self) -> int:
        return array_bytes(self.shape)

    @property
    def dims(self) -> list[int]:
        """Of its first result."""
        return [int(size) for size in _ARRAY.findall(self.shape)[0][2].split(",") if size]

    @property
    def dtype(self) -> str:
        return _ARRAY.findall(self.shape)[0][0]

    @property
    def label(self) -> str:
        ours = re.findall(r"fp8_(?:gemm|attention|quantize|requantize|amax)\w*", self.rest)
        target = re.findall(r'custom_call_target="([^"]+)"', self.rest)
        return (ours[-1:] or target)[0] if self.opcode == "custom-call" else re.sub(r"[.\d]+$", "", self.name)

    @property
    def config(self) -> dict[str, Any]:
        """The `backend_config` of one of XLA's own instructions."""
        text = self.rest.partition("backend_config=")[2]
        return json.JSONDecoder().raw_decode(text)[0] if text else {}

    @property
    def first_group(self) -> list[int] | None:
        """The devices that a collective joins with the first one, or for a permutation its most distant pair."""
        if pairs := re.search(r"source_target_pairs=\{([\d,{}]*)\}", self.rest):
            return max(map(_numbers, pairs[1].split("},")), key=lambda pair: abs(pair[0] - pair[1]))
        groups = self.rest.partition("replica_groups=")[2]
        if listed := re.match(r"\{\{([\d,]+)\}", groups):
            return _numbers(listed[1])
        if counted := re.match(r"\[\d+,(\d+)\]<=(\S+)", groups):
            return _ids(counted[2])[: int(counted[1])].tolist()
        if not (mesh := re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{([^}:]*)\}", groups)):
            return None
        sizes = {name: int(size) for name, size in re.findall(r"('\w+')=(\d+)", mesh[1])}
        grid = _ids(mesh[2] or f"[{math.prod(sizes.values())}]").reshape(*sizes.values())
        return grid[tuple(slice(None if name in mesh[3] else 1) for name in sizes)].ravel().tolist()

    def attribute(self, name: str) -> str | None:
        """Its value, without quotes or braces."""
        match = re.search(rf'\b{name}=(?:"([^"]*)"|\{{([^}}]*)\}}|%?([^\s,]+))', self.rest)
        return match and match[match.lastindex or 0]


Body = dict[str, Instruction]
"""The instructions of a computation by name, with its root last."""


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _ids(text: str) -> np.ndarray:
    """From XLA's `[2,4]T(1,0)`: the numbers from 0 on in that shape, transposed and flattened."""
    shape, _, order = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()


def array_bytes(shapes: str) -> int:
    return sum(
        int(bits or 8) * math.prod(map(int, filter(None, dims.split(",")))) // 8
        for _, bits, dims in _ARRAY.findall(shapes)
    )


def computations(hlo: str) -> dict[str, Body]:
    """By name. The entry's name is ""."""
    bodies: dict[str, Body] = {}
    body: Body = {}
    for line in hlo.splitlines():
        line = re.sub(r"/\*index=\d+\*/", "", line)
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            body = bodies["" if header[1] else header[2]] = {}
        elif match := _INSTRUCTION.match(line):
            body[match[1]] = Instruction(*match.groups())
    return bodies


def instructions(hlo: str) -> list[Instruction]:
    return [instruction for body in computations(hlo).values() for instruction in body.values()]


def traffic(instruction: Instruction, body: Body, bodies: dict[str, Body]) -> tuple[int, int]:
    """The bytes that an instruction of `body` reads and writes.

    An operand counts once, and only as far as a fusion slices it. An update in place counts only the update.
    """
    if instruction.opcode != "fusion":
        return sum(body[name].nbytes for name in set(instruction.operands)), instruction.nbytes
    fused = bodies[instruction.attribute("calls") or ""]

    def read(name: str) -> int:
        parts = []
        for user in (user for user in fused.values() if name in user.operands):
            taker = user.opcode if user.operands[0] == name else ""
            if taker in ("slice", "dynamic-slice", "gather"):
                parts.append(user.nbytes)
            elif taker in ("dynamic-update-slice", "scatter"):
                parts.append(written(user.name) if taker == "scatter" else 0)
            else:
                parts.append(read(user.name) if taker == "bitcast" else fused[name].nbytes)
        return min(sum(parts), fused[name].nbytes) if parts else fused[name].nbytes

    def written(name: str) -> int:
        value = fused[name]
        if value.opcode in ("tuple", "bitcast"):
            return sum(map(written, value.operands))
        update = {"dynamic-update-slice": 1, "scatter": -1}.get(value.opcode)
        return value.nbytes if update is None else fused[value.operands[update]].nbytes

    parameters = sorted((int(x.rest.partition(")")[0]), x.name) for x in fused.values() if x.opcode == "parameter")
    reads = {operand: read(name) for operand, (_, name) in zip(instruction.operands, parameters, strict=True)}
    return sum(reads.values()), written(list(fused)[-1])
