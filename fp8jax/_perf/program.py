"""The work of each kernel that a compiled program launches on one GPU."""

import collections
import dataclasses
import math
import re

from pallas_kernels import cost
from pallas_kernels.cost import Work

from . import hlo
from .hlo import Body, Instruction

_COLLECTIVE = re.compile(r"(ragged-)?all-|reduce-scatter|collective-|send|recv")
# The time of these does not follow from their bytes.
_UNKNOWN = ("sort", "fft", "cholesky", "triangular-solve", "ragged-dot", "convolution")


@dataclasses.dataclass
class Program:
    launches: collections.Counter[Work] = dataclasses.field(default_factory=collections.Counter)
    untimed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # each with its reason

    def add(self, other: "Program", times: int = 1) -> None:
        for own, added in ((self.launches, other.launches), (self.untimed, other.untimed)):
            own.update({key: count * times for key, count in added.items()})  # type: ignore[misc]


def program_of(text: str) -> Program:
    """From `compiled.as_text()`."""
    return _computation("", hlo.computations(text))


def _computation(name: str, bodies: dict[str, Body]) -> Program:
    program, body = Program(), bodies[name]
    for instruction in body.values():
        opcode, called = instruction.opcode, instruction.attribute("calls") or instruction.attribute("to_apply")
        if opcode in hlo.FREE or opcode.endswith(("-done", "-update")):
            continue
        if _COLLECTIVE.match(opcode):
            program.untimed[f"{opcode.removesuffix('-start')}, a collective, counts as hidden"] += 1
        elif opcode == "while":
            trips = instruction.config.get("known_trip_count", {}).get("n")
            if trips is None:
                program.untimed[f"the loop {_source(instruction)} has no fixed length, and counts one trip"] += 1
            for part in ("condition", "body"):
                program.add(_computation(instruction.attribute(part) or "", bodies), int(trips or 1))
        elif opcode == "conditional":
            keys = ("branch_computations", "true_computation", "false_computation")
            names = re.findall(r"[\w.-]+", " ".join(instruction.attribute(key) or "" for key in keys))
            branches = [_computation(name, bodies) for name in names]
            program.add(max(branches, key=lambda branch: cost.total_seconds(branch.launches)))
            program.untimed[f"the branch {_source(instruction)} counts as its slowest case"] += 1
        elif opcode in ("call", "async-start"):
            program.add(_computation(called or "", bodies))
        elif opcode.removesuffix("-start") == "fusion" and _holds(bodies[called or ""], "custom-call"):
            # A library's call, which reads and writes slices of its buffers in place.
            fused = bodies[called or ""]
            for inner in _holds(fused, "custom-call"):
                _add_kernel(program, inner, fused, bodies)
        else:
            _add_kernel(program, dataclasses.replace(instruction, opcode=opcode.removesuffix("-start")), body, bodies)
    return program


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
        return _attention(call, moved)
    return _convolution(call, operands, moved) if call.label.startswith("__cudnn$conv") else None


def _gemm_kind(dtype: str, is_highest: bool) -> str:
    if dtype.startswith("f8") or dtype == "s8":
        return "cublaslt promoted" if is_highest else "cublaslt fast"
    return "bf16" if dtype in ("bf16", "f16") else "tf32" if dtype == "f32" and not is_highest else "float32"


def _dot(dot: Instruction, lhs: Instruction) -> Work:
    contracting = re.findall(r"\d+", dot.attribute("lhs_contracting_dims") or "")
    flops = 2 * math.prod(dot.dims) * math.prod(lhs.dims[int(axis)] for axis in contracting)
    return Work(kind=_gemm_kind(lhs.dtype, "highest" in (dot.attribute("operand_precision") or "")), flops=flops)


def _attention(call: Instruction, moved: int) -> Work:
    """Only the scores that a causal mask or a window leaves count. Packed documents count as whole sequences."""
    config, is_backward = call.config["cudnn_fmha_backend_config"], "Backward" in call.label
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    span = min(int(config.get("sliding_window_length", 0)) or keys, keys)
    seen = span - span * span / (2 * keys) if "CAUSAL" in config["mask_type"] else keys
    flops = (10 if is_backward else 4) * batch * heads * queries * seen * call.dims[-1]
    return Work(kind="attention backward" if is_backward else "attention", flops=flops, bytes=moved)


def _convolution(call: Instruction, operands: list[Instruction], moved: int) -> Work:
    """All three passes have the FLOPs of the forward one, and its labels."""
    roles = {"BackwardInput": (operands[1], operands[0]), "BackwardFilter": (call, operands[1])}
    kernel, output = roles.get(call.label.removeprefix("__cudnn$conv"), (operands[1], call))
    features = kernel.dims[(call.attribute("dim_labels") or "").split("_")[1].index("o")]
    return Work(kind="convolution", flops=2 * math.prod(output.dims) * math.prod(kernel.dims) / features, bytes=moved)
