import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from flax import nnx

import fp8jax
from benchmarks import gpu_report
from benchmarks.gpu import experts, profile, sharing, sizes, targets
from benchmarks.gpu.piece import PIECES
from benchmarks.gpu.tuning import tune
from fp8jax._backends.cases import gemm_arguments
from fp8jax._backends.mosaic import Mosaic
from fp8jax._gpus import tuning
from fp8jax._perf import hlo
from fp8jax._quant.descriptors import Gemm
from pallas_kernels import h100
from pallas_kernels.blocks import PER_TENSOR
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import BF16, E4M3, needs_mosaic, on_an_h100

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_report.py"


def report(tmp_path, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": ""}
    command = [sys.executable, SCRIPT, "--small", "--out", "report.json", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    return done, json.loads((tmp_path / "report.json").read_text())


@needs_mosaic
def test_the_small_report_runs_every_kind_of_piece(tmp_path):
    kinds = {piece[:2]: name for name, piece in PIECES.items()}
    names = ["tests", *(kinds | {("training", "step"): "train-1b-current-tuned"}).values()]
    done, written = report(tmp_path, "--only", *names)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in names:
        assert written["pieces"][name]["status"] in (
            ("ok", "skipped") if "torch" in name or name == "meshes" else ("ok",)
        )
    assert written["small"]
    assert all(figure["met"] is None for figure in written["figures"])
    measured = {figure["name"].split(",")[0] for figure in written["figures"] if figure["value"]}
    assert measured >= {
        "GEMM",
        "Quantize",
        "Linear",
        "Block",
        "Autocast",
        "Decoding",
        "Grouped forward",
        "Experts",
        "Attention",
    }
    step = written["works"]["1B train step"]
    assert set(step["compiled_peak_bytes"]) == {"current, tuned"}
    assert step["profile"] == {"current, tuned": {}}  # no kernel on a GPU, and no error
    assert written["works"]["candidates"]["passed"] == ["cublaslt"]
    assert "cublaslt" in written["works"]["tuning, small out forward, current"]["seconds"]
    assert list(tuning.read(tmp_path / "tuning-cpu.json").tiles) == ["mosaic tensor fast 128x128x128 bfloat16"]


@needs_mosaic
def test_the_tuning_piece_times_a_fused_epilogue_beside_two_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "tuned_layers", lambda small, model: {"gate_up": (128, 128, 256)})
    (tmp_path / "left_out.json").write_text('["cublaslt"]')
    works = dict(tune(True, tmp_path, "8B", "current"))
    apart, *fused = works["epilogue, 8B gate_up forward, swiglu-amax"]["seconds"].values()
    figures = {figure.name: figure.value for figure in targets.figures(works)}
    assert figures["Epilogue, 8B gate_up forward, swiglu-amax, over two passes"] == apart / min(fused)


def test_several_devices_are_timed_under_each_kind_of_parallelism():
    assert [name for _, result in sharing.meshes(small=True) for name in result["seconds"]] == [
        "fsdp",
        "tensor",
        "pipeline",
    ]


@on_an_h100
def test_the_kernel_that_holds_sms_runs_on_another_stream():
    backend = Mosaic(device_kind=h100.KIND)
    gemm = Gemm(m=16896, k=512, n=512, dtypes=(E4M3,) * 2, blocks=(PER_TENSOR,) * 2, out_dtype=BF16, promote=False)
    multiply = functools.partial(backend.beside_collectives().gemm, gemm)
    held = functools.partial(sharing.beside_a_holder, backend, gemm, multiply)
    text = h100.lower(held, *jax.eval_shape(lambda: gemm_arguments(gemm)[:2])).compile().as_text()
    launched = [x.opcode for x in hlo.computations(text)[""].values() if x.opcode not in (*hlo.FREE, "fusion")]
    assert [opcode.rpartition("-")[2] for opcode in launched] == ["start", "call", "done"]


def test_the_bf16_peer_of_the_experts_is_the_same_layer():
    layer, x = fp8jax.nnx.MoE(16, 8, 4, 2, recipe="bf16", rngs=nnx.Rngs(0)), gaussian(0, 12, 16).astype("bfloat16")

    def passes(apply):
        return jax.jit(jax.value_and_grad(lambda *args: (apply(*args).astype("float32") ** 2).sum(), (0, 1)))(layer, x)

    peer, ours = passes(functools.partial(experts._bf16_layer, experts._xla())), passes(lambda layer, x: layer(x))
    assert max(map(error, jax.tree.leaves(peer), jax.tree.leaves(ours))) < 0.02


def test_a_piece_that_runs_out_of_time_is_ended_and_reported(tmp_path):
    done, written = report(tmp_path, "--only", "linear", "--seconds", "0.2")
    assert done.returncode == 1
    assert written["pieces"]["linear"]["status"] == "out of time"
    assert all(figure["value"] is None for figure in written["figures"])


def test_the_report_fails_when_every_test_was_skipped(tmp_path, monkeypatch):
    command = ["pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", "tests/pallas_kernels/test_launch.py"]
    monkeypatch.setattr(gpu_report, "_test_command", lambda small: command)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    outcome = gpu_report.Piece("tests", tmp_path, small=False).run(120)
    assert outcome["status"] == "failed"
    assert "skipped" in outcome["output"][0]


def test_figures_are_over_the_fastest_peer():
    works = {
        "gemm, square 4096": {"seconds": {"fast": 1.0, "xla cublas fast": 4.0, "torch cublas fast": 2.0}},
        "gemm, 8B out": {"seconds": {"fast": 8.0, "xla cublas fast": 1.0}},
        "train step": {"seconds": {"bf16": 1.4, "current": 1.0, "current, watched": 1.03}},
    }
    figures = {figure.name: (figure.value, figure.met) for figure in targets.figures(works)}
    assert figures["GEMM, fast, squares and 8B, over cuBLASLt"] == (pytest.approx(0.5), False)
    assert figures["GEMM, promoted, squares and 8B, over cuBLASLt"] == (None, None)
    assert figures["Train step, current, over BF16"] == (pytest.approx(1.4), True)
    assert figures["Time of a step with health and guard, over one without"] == (pytest.approx(1.03), False)


def test_tuned_figures_take_our_best_kernel_over_cublaslt_at_the_same_shape():
    times = {"current": {"plain": 4.0, "split-8": 2.5, "cublaslt": 2.0}, "block": {"plain": 5.0, "pingpong": 4.0}}
    names = [f"8B {layer} {gemm}" for layer in ("qkv", "out", "gate_up", "down") for gemm in ("dgrad", "wgrad")]
    works = {f"tuning, {name}, {recipe}": {"seconds": times[recipe]} for name in names for recipe in times}
    figures = {figure.name.split(", ")[1]: figure.value for figure in targets.figures(works) if "best" in figure.name}
    assert figures == pytest.approx({"fast": None, "promoted": 0.8, "block dgrad": 0.5, "block wgrad": 0.5})


def test_a_profile_adds_up_each_kind_of_kernel():
    names = [
        "fp8_gemm_mosaic_gpu_kernel",
        "fp8_quantize_plain",
        "fp8_requantize_plain",
        "nvjet_tst_256x128",
        "loop_add",
    ]
    kinds = profile.by_kind([(name, 2.0) for name in [*names, "cudnn_generated_fort_native_sdpa_sm90_flash_gemm"]])
    assert {kind: total["seconds"] for kind, total in kinds.items()} == {
        "our GEMMs": 2,
        "our casts": 4,
        "other GEMMs": 2,
        "XLA's other kernels": 2,
        "attention": 2,
    }
