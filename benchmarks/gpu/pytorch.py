"""The peers in PyTorch: cuBLASLt through `torch._scaled_mm`, and torchao under `torch.compile`."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from fp8jax._perf.timing import seconds_each

from . import sizes
from .harness import MissingError, Result
from .kernels import FP8_DEVIATION


def _torch(small: bool, *others: str) -> tuple[Any, str]:
    try:
        torch, *_ = map(importlib.import_module, ("torch", *others))
    except ImportError as error:
        raise MissingError(f"{error.name} is not installed") from error
    if not (small or torch.cuda.is_available()):
        raise MissingError("this PyTorch has no CUDA")
    return torch, "cpu" if small else "cuda"


def _timed(torch: Any, calls: dict[str, Callable[[], Any]], small: bool, round_seconds: float) -> dict[str, Any]:
    wait = (lambda _: None) if small else (lambda _: torch.cuda.synchronize())
    return {"seconds": seconds_each(calls, round_seconds=round_seconds, wait=wait), "notes": {}}


def gemm(small: bool) -> Iterator[Result]:
    torch, device = _torch(small)

    def result(m: int, k: int, n: int) -> dict[str, Any]:
        a, b = ((torch.randn(rows, k, device=device) * FP8_DEVIATION).to(torch.float8_e4m3fn) for rows in (m, n))
        scale = torch.tensor(1 / FP8_DEVIATION, device=device)
        multiply = functools.partial(torch._scaled_mm, a, b.t(), scale, scale, out_dtype=torch.bfloat16)
        calls: dict[str, Any] = {
            "torch cublas fast": functools.partial(multiply, use_fast_accum=True),
            "torch cublas promoted": functools.partial(multiply, use_fast_accum=False),
        }
        # As long under load as the JAX contenders are together, so that the GPU is as warm.
        return _timed(torch, calls, small, 0.001 if small else 0.12)

    return ((name, result(*shape)) for name, shape in sizes.gemms(small).items())


def torchao(small: bool) -> Iterator[Result]:
    torch, device = _torch(small, "torchao.float8")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, tokens = sizes.block(small)

    def results() -> Iterator[Result]:
        dense = {name: torch.nn.Linear(k, n, bias=False) for name, (_, k, n) in model.layers(tokens).items()}
        norms = {name: torch.nn.RMSNorm(model.width, eps=1e-6) for name in ("qkv_norm", "mlp_norm")}
        layers = torch.nn.ModuleDict(dense | norms).to(device)
        convert_to_float8_training(layers, config=Float8LinearConfig(emulate=small))

        def forward(x: Any, attended: Any) -> tuple[Any, Any]:
            with torch.autocast(device, torch.bfloat16):
                mixed = x + layers["out"](attended)
                gate, up = layers["gate_up"](layers["mlp_norm"](mixed.float())).chunk(2, dim=-1)
                qkv = layers["qkv"](layers["qkv_norm"](x.float()))
                return qkv, mixed + layers["down"](torch.nn.functional.silu(gate) * up)

        widths = model.width, model.width, model.qkv_width, model.width
        x, attended, *cotangents = (torch.randn(tokens, n, device=device, dtype=torch.bfloat16) for n in widths)
        wanted = x.requires_grad_(), attended.requires_grad_(), *layers.parameters()
        compiled = forward if small else torch.compile(forward)
        calls = {"torchao": lambda: torch.autograd.grad(compiled(x, attended), wanted, cotangents)}
        yield "block", _timed(torch, calls, small, 0.001 if small else 0.4)

    return results()


def grouped(small: bool) -> Iterator[Result]:
    torch, device = _torch(small)
    if not hasattr(torch, "_grouped_mm"):
        raise MissingError("this PyTorch has no grouped matmul")
    groups, rows, k, n = sizes.grouped(small)

    def results() -> Iterator[Result]:
        x, w, dy = (
            torch.randn(*s, device=device, dtype=torch.bfloat16) for s in ((rows, k), (groups, n, k), (rows, n))
        )
        for label, load in sizes.loads(groups, rows).items():
            # Its weight gradient takes only groups of whole 16 bytes.
            ends = torch.tensor(load.cumsum() // 8 * 8, dtype=torch.int32, device=device)
            for name, (a, b) in {"forward": (x, w.mT), "dgrad": (dy, w), "wgrad": (dy.mT, x)}.items():
                calls: dict[str, Any] = {"bf16, torch": functools.partial(torch._grouped_mm, a, b, ends)}
                yield f"grouped {name}, {label}", _timed(torch, calls, small, 0.001 if small else 0.1)

    return results()
