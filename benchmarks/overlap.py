"""Which FP8 GEMMs XLA schedules beside a collective, and the bytes that a weight puts on the wire, under FSDP.

    python -m benchmarks.overlap [key=value ...]

It compiles llama3-8b for 8 H100s, and needs no GPU. Use JAX 0.11.2 with cuDNN installed, as for benchmarks.memory.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.record import record
from fp8jax._perf import hlo
from fp8jax._perf.estimate import peak_bytes
from fp8jax._perf.hlo import Instruction
from fp8jax_train.commands.plan import compile_step
from fp8jax_train.config.load import load_config
from fp8jax_train.models.costs import kernel_weights
from pallas_kernels import h100

DEVICES = 8
_SMALL = 1 << 20  # Bytes. An amax or a norm's gradient is not worth hiding.
_COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce")


def _bodies(text: str) -> dict[str, list[Instruction]]:
    return {name: list(body.values()) for name, body in hlo.computations(text).items()}


def _called(instruction: Instruction, bodies: dict[str, list[Instruction]]) -> list[Instruction]:
    called = re.search(r"calls=%([\w.-]+)", instruction.rest)
    return bodies[called[1]] if called else []


def _whole_bytes(instruction: Instruction, body: list[Instruction], bodies: dict[str, list[Instruction]]) -> int:
    """Of the whole array that a collective gathers or sums, or 0 for any other instruction."""
    if instruction.opcode.removesuffix("-start") in _COLLECTIVES:
        given = sum(other.nbytes for other in body if other.name in instruction.operands)
        return given * (DEVICES if instruction.opcode.startswith("all-gather") else 1)
    inner = _called(instruction, bodies) if instruction.opcode == "async-start" else []
    return sum(_whole_bytes(each, inner, bodies) for each in inner)


def _is_gemm(instruction: Instruction) -> bool:
    return instruction.opcode == "custom-call" and instruction.label.startswith("fp8_gemm")


def gemms(text: str) -> Iterator[tuple[str, bool]]:
    """Each FP8 GEMM in the order of the schedule, and whether a weight or its gradient travels meanwhile."""
    bodies = _bodies(text)
    fused = {name for body in bodies.values() for each in body for name in re.findall(r"calls=%([\w.-]+)", each.rest)}
    for body in (body for name, body in bodies.items() if name not in fused):
        under_way: set[str] = set()
        for instruction in body:
            if instruction.opcode.endswith("-done"):
                under_way -= set(instruction.operands)
            elif instruction.opcode.endswith("-start") and _whole_bytes(instruction, body, bodies) > _SMALL:
                under_way |= set() if '"is_sync":true' in instruction.rest else {instruction.name}
            elif any(map(_is_gemm, (instruction, *_called(instruction, bodies)))):
                yield re.findall("forward|dgrad|wgrad", instruction.rest)[-1], bool(under_way)


def wire_bytes(text: str) -> int:
    """What one layer of a scanned model gathers and sums, counted as whole arrays."""
    bodies = _bodies(text)
    loops = [bodies[name] for name in set(re.findall(r"body=%([\w.-]+)", text))]
    sizes = (_whole_bytes(instruction, body, bodies) for body in loops for instruction in body)
    return sum(size for size in sizes if size > _SMALL)


def measure(*keys: str) -> dict[str, Any]:
    config = load_config("llama3-8b", keys)
    compiled = compile_step(config, DEVICES)
    found = list(gemms(text := compiled.as_text() or ""))
    return {
        "gemms": len(found),
        "overlapped": [name for name, overlaps in found if overlaps],
        "wire_bytes_per_weight": round(wire_bytes(text) / (kernel_weights(config.model) / config.model.layers), 2),
        "peak_gb": round(peak_bytes(compiled) / 1e9, 2),
    }


if __name__ == "__main__":
    options = {"default": (), "BF16 reduction": ("precision.reduction_dtype=bf16",)}
    figures = {name: measure(*sys.argv[1:], *keys) for name, keys in options.items()}
    print(figures)
    if not sys.argv[1:]:
        record("overlap", f"read from the compiler, for {DEVICES} × {h100.KIND}: one layer of llama3-8b", figures)
