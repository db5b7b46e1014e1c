"""`fp8jax plan`: what a config needs in BF16 and in FP8, with no GPU."""

import copy
import dataclasses
import functools
import json
import math
import shutil
from typing import Annotated, Any

import jax
import typer

from fp8jax._gpus.network import GIGABITS
from fp8jax._gpus.speedup import gains_from_fp8
from fp8jax._perf.estimate import COMPILER_OPTIONS, estimate_of
from pallas_kernels.gpus import GPUS, rates_of

from ..config import Config, choice
from ..config.load import load_config
from ..errors import UserError
from ..models.costs import flops_per_token, weight_count
from ..parallel.mesh import MeshShape, mesh_shape
from ..run.duration import step_time
from ..run.footprint import Footprint, device_gemms, largest_batch, serving_memory, training_memory
from ..run.layouts import fastest_layout, layout_keys
from .options import ConfigName, Overrides

# The table also has whole families of GPUs, with no figures.
_MEMORY = {name: gpu.memory_bytes for name, gpu in GPUS.items() if gpu.memory_bytes}
_BF16_FLOPS = {name: gpu.bf16_flops for name, gpu in GPUS.items() if gpu.bf16_flops}
_BOUNDS = {
    "kernels": "kernels",
    "fsdp": "FSDP's traffic",
    "tensor": "tensor traffic",
    "tokens": "moving tokens",
    "replicas": "replicas' sums",
    "pipeline": "the pipeline",
}
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def plan(
    config: ConfigName,
    overrides: Overrides = None,
    gpu: Annotated[str, typer.Option(help=f"One of {', '.join(_MEMORY)}.")] = "h100",
    devices: Annotated[int | None, typer.Option(min=1, max=2**30, help="Default: the fewest that fit.")] = None,
    tokens: Annotated[str | None, typer.Option(help="Tokens to train on, as in 300B or 1e12.")] = None,
    price: Annotated[str | None, typer.Option(help="The price of one GPU-hour.")] = None,
    throughput: Annotated[str | None, typer.Option(help="Measured tokens a second, of all devices together.")] = None,
    utilization: Annotated[
        str | None, typer.Option(help="In place of the cost model: the share of the GPU's BF16 peak that is reached.")
    ] = None,
    network: Annotated[str, typer.Option(help="Gb/s for each GPU, between nodes of eight.")] = f"{GIGABITS:g}",
    search: Annotated[bool, typer.Option("--search", help="Find the fastest layout that fits.")] = False,
    use_compiler: Annotated[bool, typer.Option("--compile", help="Also compile the step, and estimate that.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Memory, batch size, time and cost of a config, in BF16 and in FP8. It needs no GPU."""
    if use_compiler and not shutil.which("nvidia-smi"):  # With no driver, the CUDA plugin loads only if it goes unused.
        jax.config.update("jax_platforms", jax.config.jax_platforms or "cpu")
    gpu = choice("--gpu", gpu, list(_MEMORY))
    gigabits = _number("--network", network.lower().removesuffix("gb/s"))
    if gigabits > 1e5:
        raise UserError(f"--network is in Gb/s for each GPU, as in 400, not {network!r}.")
    columns = _bf16_and_fp8(load_config(config, overrides or ()))
    count = devices or _fewest_devices(columns["fp8"], _MEMORY[gpu])
    if search:
        columns = _bf16_and_fp8(_searched(columns["fp8"], count, gpu, gigabits))
    fp8, shape = columns["fp8"], mesh_shape(columns["fp8"], count)
    report: dict[str, Any] = {"gpu": gpu, "mesh": vars(shape), "weights": weight_count(fp8.model), "network": gigabits}
    report |= {"keys": layout_keys(fp8)} if search else {}
    if tokens is None and (price is not None or throughput is not None):
        raise UserError("Days and cost need a token count. Add one, as in --tokens 300B.")
    report["gains_from_fp8"] = _gaining_layers(fp8, shape)
    report |= {name: _column(column, shape, gpu, gigabits, use_compiler) for name, column in columns.items()}
    if tokens is not None:
        estimate = functools.partial(_estimate, fp8, gpu, shape, tokens, price)
        report["estimate"] = estimate(report["fp8"]["step_seconds"], throughput, utilization)
        if throughput is None and utilization is None:
            report["bf16_estimate"] = estimate(report["bf16"]["step_seconds"], None, None)
    print(json.dumps(report, indent=1) if as_json else _as_text(report, fp8))


def compile_step(config: Config, devices: int, b200: bool = False) -> jax.stages.Compiled:
    from pallas_kernels import h100

    from ..run.step import abstract_step

    try:
        targets = h100.devices(devices, b200=True) if b200 else h100.devices(devices)
    except (RuntimeError, ValueError) as error:
        raise UserError(str(error)) from error
    step, arguments = abstract_step(config, targets)
    return step.lower(*arguments).compile(COMPILER_OPTIONS)


def _bf16_and_fp8(config: Config) -> dict[str, Config]:
    """The baseline has FP32 master weights and moments, whatever the config has."""
    bf16, fp8 = copy.deepcopy(config), copy.deepcopy(config)
    bf16.precision.recipe, bf16.optim.moments, bf16.optim.master_weights = "bf16", "fp32", "fp32"
    bf16.precision.head = bf16.precision.attention = "bf16"
    if fp8.precision.recipe == "bf16":
        fp8.precision.recipe = "current"
    return {"bf16": bf16, "fp8": fp8}


def _fewest_devices(config: Config, capacity: float) -> int:
    """The first power of two that fits, for the axis of size -1; if none does, the largest that divides the work."""
    sizes = tuple(config.mesh.sizes.values())
    best = fixed = max(math.prod(size for size in sizes if size != -1), 1)
    for count in (fixed * 2**power for power in range(20 if -1 in sizes else 0)):
        try:
            shape = mesh_shape(config, count)
        except UserError:
            break
        best = count
        if training_memory(config, shape).peak <= capacity:
            break
    return best


def _searched(config: Config, devices: int, gpu: str, gigabits: float) -> Config:
    if found := fastest_layout(config, devices, _MEMORY[gpu], rates_of(GPUS[gpu]), gigabits):
        return found
    raise UserError(
        f"No layout of data.batch_size={config.data.batch_size} fits on {devices} × {gpu.upper()}.\n"
        "Use more --devices, a batch that divides among them, mesh.context, or optim.moments=fp8."
    )


def _column(config: Config, shape: MeshShape, gpu: str, gigabits: float, use_compiler: bool) -> dict[str, Any]:
    column: dict[str, Any] = {part: round(size) for part, size in vars(training_memory(config, shape)).items()}
    time = step_time(config, shape, rates_of(GPUS[gpu]), gigabits)
    flops = flops_per_token(config.model, config.data.seq_len) * config.data.batch_size * config.data.seq_len
    column |= {"step_seconds": sum(time), "step_parts": time._asdict(), "bound": time.bound}
    column["tflops_per_device"] = flops / shape.devices / sum(time) / 1e12
    if use_compiler:
        found = estimate_of(compile_step(config, shape.devices, gpu == "b200"), gpu, gigabits)
        column |= {"compiled_peak": found.peak_bytes, "compiled_step_seconds": found.seconds}
    served, cache = serving_memory(config.model, config.data.seq_len, fp8=config.precision.recipe != "bf16")
    return column | {
        "fits": column.get("compiled_peak", column["peak"]) <= _MEMORY[gpu],
        "largest_batch": largest_batch(config, shape, _MEMORY[gpu]),
        "serving_weights": served,
        "serving_cache": cache,
    }


def _gaining_layers(config: Config, shape: MeshShape) -> dict[str, bool]:
    return {name.rpartition("/")[2]: gains_from_fp8(*gemm) for name, gemm in device_gemms(config, shape).items()}


def _estimate(
    config: Config,
    gpu: str,
    shape: MeshShape,
    tokens: str,
    price: str | None,
    step_seconds: float,
    throughput: str | None,
    utilization: str | None,
) -> dict[str, Any]:
    devices = shape.devices
    if throughput is not None:
        rate, basis = _number("--throughput", throughput), "the throughput that you gave"
    elif utilization is None:
        rate = config.data.batch_size * config.data.seq_len / step_seconds
        basis = "the cost model"
    else:
        share = _number("--utilization", utilization)
        if share > 2:  # FP8's peak is twice BF16's
            raise UserError(f"--utilization must be a share, as in 40% or 0.4, not {utilization!r}.")
        rate = share * _BF16_FLOPS[gpu] * devices / flops_per_token(config.model, config.data.seq_len)
        basis = f"{share:.0%} of the GPU's BF16 peak"
    hours = _number("--tokens", tokens) / rate / 3600
    cost = None if price is None else hours * devices * _number("--price", price.strip().lstrip("$€£"))
    return {"basis": basis, "tokens_per_second": rate, "days": hours / 24, "gpu_hours": hours * devices, "cost": cost}


def _number(option: str, text: str) -> float:
    digits = text.strip().lower()
    factor = {**_SUFFIXES, "%": 0.01}.get(digits[-1:], 1)
    try:
        value = float(digits[:-1] if factor != 1 else digits) * factor
    except ValueError:
        value = math.nan
    if not 1e-30 < value < 1e30:
        raise UserError(f"{option} must be a positive number, such as 2.5, 1e12 or 300B, not {text!r}.")
    return value


def _as_text(report: dict[str, Any], config: Config) -> str:
    def row(label: str, key: str) -> str:
        values = report["bf16"][key], report["fp8"][key]
        if key == "fits":
            cells = ["yes" if value else "no" for value in values]
        elif key == "bound":
            cells = [_BOUNDS[value] for value in values]
        elif key.endswith(("seconds", "per_device")):
            cells = [f"{value:,.4g}" for value in values]
        else:
            cells = [f"{value:,}" if key == "largest_batch" else f"{value / 1e9:,.2f} GB" for value in values]
        return f"  {label:44}{cells[0]:>16}{cells[1]:>16}"

    shape = MeshShape(**report["mesh"])
    optim, narrow = config.optim, [name for name, gains in report["gains_from_fp8"].items() if not gains]
    lines = [
        f"{report['weights'] / 1e9:,.3g}B weights on {shape.devices} × {report['gpu'].upper()} "
        f"({shape}), {config.data.batch_size} × {config.data.seq_len} tokens a step",
        f"FP8: {config.precision.recipe}, {optim.master_weights} master weights, {optim.moments} moments. "
        "BF16: fp32 master weights and moments.",
        f"\n{'Training, on each device':46}{'BF16':>16}{'FP8':>16}",
        *(row(field.name.replace("_", " "), field.name) for field in dataclasses.fields(Footprint)[:-1]),
        row("peak, by formula (parts overlap)", "peak"),
        *([row("peak, read from the compiler", "compiled_peak")] if "compiled_peak" in report["fp8"] else []),
        row(f"fits in {_MEMORY[report['gpu']] / 1e9:.0f} GB", "fits"),
        row("largest batch that fits, by formula", "largest_batch"),
        f"\nA step, by estimate, at {report['network']:g} Gb/s between nodes",
        row("seconds, by formula", "step_seconds"),
        *(
            [row("seconds, from the compiled step", "compiled_step_seconds")]
            if "compiled_peak" in report["fp8"]
            else []
        ),
        row("TFLOP/s on each device", "tflops_per_device"),
        row("bound by", "bound"),
        "\nServing, on all devices together",
        row("weights", "serving_weights"),
        row(f"key-value cache of one {config.data.seq_len}-token sequence", "serving_cache"),
        f"\nToo small to gain from FP8, by estimate: {', '.join(narrow)}."
        if narrow
        else "\nEvery layer is wide enough to gain from FP8, by estimate.",
    ]
    for name, estimate in (("Estimate", report.get("estimate")), ("In BF16", report.get("bf16_estimate"))):
        if estimate is None:
            continue
        cost = "" if estimate["cost"] is None else f", a cost of {estimate['cost']:,.0f}"
        lines.append(
            f"{name}, from {estimate['basis']} ({estimate['tokens_per_second']:,.0f} tokens a second): "
            f"{estimate['days']:,.1f} days, {estimate['gpu_hours']:,.0f} GPU-hours{cost}."
        )
    lines += ["\nThe fastest layout that fits, by formula:", report["keys"]] if "keys" in report else []
    return "\n".join(lines)
