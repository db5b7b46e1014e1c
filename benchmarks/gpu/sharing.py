"""Sharing: a GEMM beside a kernel that holds SMs as NCCL does, and train steps on all of a machine's GPUs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compute_on import compute_on

from fp8jax import E4M3
from fp8jax._backends.cases import gemm_arguments
from fp8jax._gpus.target import sm_count
from fp8jax._perf.estimate import estimate_of
from fp8jax._perf.timing import seconds_each
from fp8jax._quant.descriptors import Gemm
from fp8jax._quant.qarray import QArray
from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.gpus import COLLECTIVE_SMS
from pallas_kernels.plans import TILE, Tiles
from train.config import MeshConfig
from train.data.batch import Batch
from train.parallel.mesh import make_mesh
from train.run.step import abstract_step, initial_state

from .harness import Contender, MissingError, Result, Work, kernel_backend, side_by_side
from .training import settings


def beside_a_holder(backend: Any, gemm: Gemm, multiply: Callable[..., Any], a: QArray, b: QArray) -> Any:
    """`multiply(a, b)`, while a GEMM on another stream keeps 16 SMs for about as long as `gemm` takes on all."""
    from pallas_kernels.mosaic.gemm import gemm as launch

    rows = TILE if backend.interpret else gemm.m * COLLECTIVE_SMS // sm_count(backend.device_kind) // TILE * TILE
    plan = gemm.plan(Tiles(columns=TILE if backend.interpret else 256, cluster=1))
    hold: Any = functools.partial(launch, plan=plan, sms=COLLECTIVE_SMS, interpret=backend.interpret)
    if not backend.interpret:
        hold = compute_on(jax.jit(hold), compute_type="gpu_stream:1", out_memory_spaces=jax.memory.Space.Device)
    return hold(a.data[:rows], b.data, a.scale.reshape(1), b.scale.reshape(1)), multiply(a, b)


def crowded(small: bool) -> Iterator[Result]:
    backend, (m, k, n) = kernel_backend(), (TILE,) * 3 if small else (16896, 4096, 28672)
    dtypes, blocks = (jnp.dtype(E4M3),) * 2, (PER_TENSOR,) * 2
    gemm = Gemm(m=m, k=k, n=n, dtypes=dtypes, blocks=blocks, out_dtype=jnp.dtype(jnp.bfloat16), promote=False)

    def inputs() -> tuple:
        return gemm_arguments(gemm)[:2]

    contenders: dict[str, Contender] = {}
    for name, of in (("one round", backend), ("in rounds", backend.beside_collectives())):
        multiply = functools.partial(of.gemm, gemm)
        held = functools.partial(beside_a_holder, backend, gemm, multiply)
        contenders |= {name: Contender(multiply, inputs), f"{name}, held": Contender(held, inputs, must_call="-start(")}
    return side_by_side({"crowded gemm": Work(contenders, {"shape": (m, k, n)})}, small)


def meshes(small: bool) -> Iterator[Result]:
    """A step of two 8B blocks for each GPU, under FSDP, tensor parallelism and a pipeline."""
    devices = jax.local_devices()[: 2 if small else 8]
    if (count := len(devices)) not in (2, 4, 8):
        raise MissingError(f"it takes 2, 4 or 8 GPUs, and there are {count}")
    base, lowered = settings("current", False, "8B", None if small else 80 * 10**9), {}
    for axis in ("fsdp", "tensor", "pipeline"):
        heads = {"heads": max(base.model.heads, count), "kv_heads": max(base.model.kv_heads, count)}
        model = dataclasses.replace(base.model, layers=2 * count, scan=True, **heads)  # type: ignore[arg-type]
        data = dataclasses.replace(base.data, batch_size=4 * count)
        optim = dataclasses.replace(base.optim, microbatches=4 if axis == "fsdp" else 4 * count)
        config = dataclasses.replace(
            base, model=model, data=data, optim=optim, mesh=MeshConfig(**{"fsdp": 1, axis: count})
        )
        step, arguments = abstract_step(config, devices)
        lowered[axis] = config, step.lower(*arguments), arguments[1].tokens

    def timed(axis: str) -> Result:
        config, program, tokens = lowered[axis]
        compiled, state = program.compile(), initial_state(config, make_mesh(config, devices))
        windows = np.random.default_rng(0).integers(config.model.vocab_size, size=tokens.shape, dtype=np.int32)
        batch = Batch(jax.device_put(windows, tokens.sharding))

        def one_step() -> jax.Array:
            nonlocal state
            state, output = compiled(state, batch)
            return output.loss

        seconds = seconds_each({axis: one_step}, rounds=1 if small else 3, round_seconds=0)
        estimated = {} if small else {axis: estimate_of(compiled).seconds}
        return f"step on {count} devices", {"seconds": seconds, "estimated_seconds": estimated}

    return map(timed, lowered)
