"""The work of each kernel that a compiled program launches on one GPU."""

import collections
import dataclasses
import json
import math
import re
from typing import Any

from pallas_kernels import cost
from pallas_kernels.cost import Rates, Work
from pallas_kernels.gpus import H100_RATES

from .._gpus.network import GIGABITS, Collective
from . import hlo
from .hlo import Body, Instruction

_COLLECTIVE = re.compile(r"(ragged-)?all-|reduce-scatter|collective-|send|recv")
_TIMED = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
# The time of these does not follow from their bytes.
_UNKNOWN = ("sort", "fft", "cholesky", "triangular-solve", "ragged-dot", "convolution")


def _counter() -> Any:
    return collections.Counter()


@dataclasses.dataclass
class Program:
    """A count is not whole where a loop's trips are a mean."""

    launches: dict[Work, float] = dataclasses.field(default_factory=_counter)
    untimed: dict[str, float] = dataclasses.field(default_factory=_counter)  # each with its reason
    collectives: dict[Collective, float] = dataclasses.field(default_factory=_counter)
    waits: dict[Collective, float] = dataclasses.field(default_factory=_counter)  # in seconds
    crowded: float = 0  # the seconds in which a collective takes SMs from a kernel

    def add(self, other: "Program", times: float = 1) -> None:
        for field in ("launches", "untimed", "collectives", "waits"):
            getattr(self, field).update({key: count * times for key, count in getattr(other, field).items()})
        self.crowded += other.crowded * times


def program_of(text: str, rates: Rates = H100_RATES, gigabits: float = GIGABITS) -> Program:
    """From `compiled.as_text()`, whose instructions stand in the order in which they start."""
    return _Timeline(hlo.computations(text), rates, gigabits).run("")


class _Timeline:
    """One computation. Its kernels run in turn, and so do its collectives, beside the kernels."""

    def __init__(self, bodies: dict[str, Body], rates: Rates, gigabits: float) -> None:
        self._bodies, self._rates, self._gigabits = bodies, rates, gigabits
        self._program, self._now, self._wire_is_free = Program(), 0.0, 0.0
        self._running: dict[str, tuple[Collective, float]] = {}  # by the instruction that started each, with its end

    def run(self, name: str) -> Program:
        body = self._bodies[name]
        for instruction in body.values():
            if instruction.opcode.endswith("-done"):
                self._wait(instruction.operands[0])
            elif not (instruction.opcode in hlo.FREE or instruction.opcode.endswith("-update")):
                self._start(instruction, body)
        return self._program

    def _start(self, instruction: Instruction, body: Body) -> None:
        opcode, called = instruction.opcode.removesuffix("-start"), instruction.attribute("calls")
        inner = self._bodies[called or ""] if opcode in ("async", "fusion") else {}
        program, notes = Program(), self._program.untimed
        if _COLLECTIVE.match(opcode):
            self._send(instruction, instruction, body)
        elif wrapped := [each for each in inner.values() if _COLLECTIVE.match(each.opcode)]:
            self._send(instruction, wrapped[0], inner)
        elif opcode == "while":
            stated = re.findall(r"trips\[([\d.]+)\]\)*/while$", _source(instruction))
            trips = instruction.config.get("known_trip_count", {}).get("n", next(iter(stated), None))
            if trips is None:
                notes[f"the loop {_source(instruction)} has no fixed length, and counts one trip"] += 1
            for part in ("condition", "body"):
                program.add(self._inner(instruction.attribute(part)), json.loads(str(trips or 1)))
        elif opcode == "conditional":
            keys = ("branch_computations", "true_computation", "false_computation")
            names = re.findall(r"[\w.-]+", " ".join(instruction.attribute(key) or "" for key in keys))
            program = max(map(self._inner, names), key=lambda branch: cost.total_seconds(branch.launches))
            notes[f"the branch {_source(instruction)} counts as its slowest case"] += 1
        elif opcode in ("call", "async"):
            program = self._inner(called or instruction.attribute("to_apply"))
        elif calls := _holds(inner, "custom-call"):  # A library's call, which works on slices of its buffers in place.
            for call in calls:
                _add_kernel(program, call, inner, self._bodies)
        else:
            _add_kernel(program, dataclasses.replace(instruction, opcode=opcode), body, self._bodies)
        self._compute(program)

    def _inner(self, name: str | None) -> Program:
        return _Timeline(self._bodies, self._rates, self._gigabits).run(name or "")

    def _compute(self, program: Program) -> None:
        seconds = sum(count * work.seconds(self._rates) for work, count in program.launches.items())
        own = sum(count * each.seconds(self._rates, self._gigabits) for each, count in program.collectives.items())
        if self._wire_is_free > self._now:  # A loop's own collectives queue behind those that are running.
            self._running = {name: (each, end + own) for name, (each, end) in self._running.items()}
            self._program.crowded += min(seconds, self._wire_is_free - self._now)
            self._wire_is_free += own
        self._now += seconds + sum(program.waits.values())
        self._program.add(program)

    def _send(self, start: Instruction, instruction: Instruction, body: Body) -> None:
        kind, devices = instruction.opcode.removesuffix("-start"), instruction.first_group
        if kind not in _TIMED or not devices:
            self._program.untimed[f"{kind}, a collective, counts as hidden"] += 1
            return
        size = sum(body[name].nbytes for name in instruction.operands) * (len(devices) if kind == "all-gather" else 1)
        collective = Collective.among(kind, size, devices)
        self._wire_is_free = max(self._wire_is_free, self._now) + collective.seconds(self._rates, self._gigabits)
        self._running[start.name] = collective, self._wire_is_free
        self._program.collectives[collective] += 1
        if not start.opcode.endswith("-start") or '"is_sync":true' in start.rest:
            self._wait(start.name)

    def _wait(self, name: str) -> None:
        if name in self._running:
            collective, end = self._running.pop(name)
            self._program.waits[collective] += max(0, end - self._now)
            self._now = max(self._now, end)


def _holds(body: Body, *opcodes: str) -> list[Instruction]:
    return [instruction for instruction in body.values() if instruction.opcode in opcodes]


def _source(instruction: Instruction) -> str:
    return instruction.attribute("op_name") or instruction.name


def _add_kernel(program: Program, instruction: Instruction, body: Body, bodies: dict[str, Body]) -> None:
    moved = sum(hlo.traffic(instruction, body, bodies))
    if instruction.opcode == "custom-call":
        if instruction.label in ("AllocateBuffer", "NopReturnToken"):
            return
        work = _call(instruction, [body[name] for name in instruction.operands])
        unknown = [] if work else [instruction]
    else:
        fused = bodies[instruction.attribute("calls") or ""] if instruction.opcode == "fusion" else None
        inside = fused or {instruction.name: instruction}
        dots = [_dot(dot, (fused or body)[dot.operands[0]]) for dot in _holds(inside, "dot")]
        kind = dots[0].kind if dots else "xla transpose" if _holds(inside, "transpose") else "xla"
        work = Work(kind=kind, flops=sum(dot.flops for dot in dots), bytes=moved)
        unknown = _holds(inside, *_UNKNOWN)
    program.launches[work or Work(kind="xla", bytes=moved)] += 1
    for each in unknown:
        name = each.label if each.opcode == "custom-call" else each.opcode
        program.untimed[f"{name} counts only as a pass over its operands and results"] += 1


def _call(call: Instruction, operands: list[Instruction]) -> Work | None:
    if stated := call.attribute(cost.ATTRIBUTE):
        return Work.parse(stated) if call.label.startswith("fp8_") else None
    moved = sum(x.nbytes for x in operands) + hlo.array_bytes(call.shape.partition("]")[0] + "]")  # not its workspace
    if call.label.startswith("__cublas"):
        config = call.config["gemm_backend_config"]
        contracting = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
        is_highest = "HIGHEST" in str(config["precision_config"])
        flops = 2 * math.prod(call.dims) * math.prod(operands[0].dims[int(axis)] for axis in contracting)
        return Work(kind=_gemm_kind(operands[0].dtype, is_highest), flops=flops, bytes=moved)
    if call.label.startswith("__cudnn$fmha"):
        return _attention(call, operands, moved)
    return _convolution(call, operands, moved) if call.label.startswith("__cudnn$conv") else None


def _gemm_kind(dtype: str, is_highest: bool) -> str:
    if dtype.startswith("f8") or dtype == "s8":
        return "cublaslt promoted" if is_highest else "cublaslt fast"
    return "bf16" if dtype in ("bf16", "f16") else "tf32" if dtype == "f32" and not is_highest else "float32"


def _dot(dot: Instruction, lhs: Instruction) -> Work:
    contracting = re.findall(r"\d+", dot.attribute("lhs_contracting_dims") or "")
    flops = 2 * math.prod(dot.dims) * math.prod(lhs.dims[int(axis)] for axis in contracting)
    return Work(kind=_gemm_kind(lhs.dtype, "highest" in (dot.attribute("operand_precision") or "")), flops=flops)


def _attention(call: Instruction, operands: list[Instruction], moved: int) -> Work:
    """Only the scores that a causal mask or a window leaves count. Packed documents count as whole sequences."""
    config, is_backward = call.config["cudnn_fmha_backend_config"], "Backward" in call.label
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    span = min(int(config.get("sliding_window_length", 0)) or keys, keys)
    seen = span - span * span / (2 * keys) if "CAUSAL" in config["mask_type"] else keys
    of_keys, of_values = operands[0].dims[-1], operands[2].dims[-1]
    flops = 2 * batch * heads * queries * seen * (3 * of_keys + 2 * of_values if is_backward else of_keys + of_values)
    return Work(kind="attention backward" if is_backward else "attention", flops=flops, bytes=moved)


def _convolution(call: Instruction, operands: list[Instruction], moved: int) -> Work:
    """All three passes have the FLOPs of the forward one, and its labels."""
    roles = {"BackwardInput": (operands[1], operands[0]), "BackwardFilter": (call, operands[1])}
    kernel, output = roles.get(call.label.removeprefix("__cudnn$conv"), (operands[1], call))
    features = kernel.dims[(call.attribute("dim_labels") or "").split("_")[1].index("o")]
    return Work(kind="convolution", flops=2 * math.prod(output.dims) * math.prod(kernel.dims) / features, bytes=moved)
