"""Trials with a stand-in clock. They run in the tuner's child process, which imports them from here."""

import dataclasses
import os
import time

import jax.numpy as jnp

from fp8jax._backends.triton import Triton
from fp8jax._perf import tune
from fp8jax._perf.search import Trial
from fp8jax._quant.descriptors import layer_gemms
from fp8jax._quant.recipes import CurrentScaling, for_layers
from pallas_kernels.plans import Tiles

DEFAULT, WRONG, HANGS, CRASHES, RAISES, WINNER = (Tiles(128, stages, 1, 8) for stages in range(1, 7))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Erratic(Triton):
    """Each number of stages misbehaves in its own way."""

    offered: tuple = (DEFAULT, WINNER)

    def candidates(self, gemm):
        return [] if gemm.epilogue else list(self.offered)

    def launch_gemm(self, a, b, a_scale, b_scale, plan):
        if plan.tiles == HANGS:
            time.sleep(600)
        if plan.tiles == CRASHES:
            os.abort()
        if plan.tiles == RAISES:
            raise RuntimeError("out of shared memory")
        y = (a.astype(jnp.float32) @ b.astype(jnp.float32).T * a_scale[0] * b_scale[0]).astype(plan.out_dtype)
        return 2 * y if plan.tiles == WRONG else y


class MoreStagesWin(Trial):
    def seconds(self, candidates):
        return {tiles: 1 / tiles.stages for tiles in candidates}


def jobs(*offered):
    backend = Erratic(interpret=True, device_kind="cpu", offered=offered or (DEFAULT, WINNER))
    return [tune.Job(backend, layer_gemms(for_layers(CurrentScaling()), 128, 128, 128)["forward"])]


def pretend_a_gpu(setattr, found=None):
    setattr(tune, "can_time", lambda device: True)
    setattr(tune, "Trial", MoreStagesWin)
    if found is not None:
        setattr(tune, "jobs_of", lambda *_: found)
