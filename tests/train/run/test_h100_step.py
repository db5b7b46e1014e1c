"""The train step as an H100 would run it, read from the compiler."""

import collections
import re

import pytest

from benchmarks import overlap
from fp8jax._perf import hlo
from fp8jax._perf.estimate import peak_bytes
from fp8jax_train.commands.plan import compile_step
from fp8jax_train.config.load import load_config
from fp8jax_train.models.costs import kernel_weights
from fp8jax_train.parallel.mesh import MeshShape
from fp8jax_train.run.footprint import training_memory
from pallas_kernels import h100
from tests.pallas_kernels.test_in_place import is_torn

pytestmark = [pytest.mark.h100_compile, pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)]


def layer_kernels(found):
    return [i for i in found if i.opcode == "custom-call" and re.search("fp8_(matmul|fused)|/[dw]grad/", i.rest)]


def test_the_1b_step_on_eight_devices_runs_our_gemms_and_gathers_no_activations():
    config = load_config("llama3-1b", ["model.layers=2", "data.batch_size=24"])
    compiled = compile_step(config, 8)
    found = hlo.instructions(compiled.as_text())
    gemms = [kernel.label for kernel in layer_kernels(found) if re.search("gemm|cublas", kernel.label)]
    assert [label[:8] for label in gemms] == ["fp8_gemm"] * (2 * 4 * 3)

    hidden = [name for name, overlaps in overlap.gemms(compiled.as_text()) if overlaps]
    assert hidden.count("dgrad") == hidden.count("wgrad") == 2 * 4
    assert "forward" in hidden

    model = config.model
    gathered = collections.Counter()
    for gather in (i for i in found if re.fullmatch("all-gather(-done)?", i.opcode)):
        for dtype, dims in re.findall(r"(\w+)(\[[\d,]*\])", gather.shape):
            gathered[dtype] += hlo.array_bytes(dtype + dims)
    assert gathered == {
        "u8": 2 * kernel_weights(model),  # once for each pass
        "bf16": 2 * model.vocab_size * model.width,  # the head
        "s32": 4 * config.data.batch_size * config.data.seq_len,  # Token ids travel in place of the embedding's table.
    }
    assert training_memory(config, MeshShape(fsdp=8)).peak == pytest.approx(peak_bytes(compiled), rel=0.15)


def test_a_scanned_and_rematerialized_step_on_one_device_still_has_three_gemms_a_layer():
    keys = ["model.scan=true", "model.remat=gemms", "precision.recipe=delayed", "guard.enabled=false"]
    found = hlo.instructions(text := compile_step(load_config("llama3-1b", keys), 1).as_text())
    assert set(is_torn(text)) == {False}
    gemms = [kernel.label for kernel in layer_kernels(found) if re.search("gemm|cublas", kernel.label)]
    assert [label[:8] for label in gemms] == ["fp8_gemm"] * (4 * 3)


def test_experts_on_a_mesh_run_the_grouped_kernels_and_tokens_travel_in_fp8():
    keys = ["model.layers=1", "mesh.expert=2", "model.mlp_width=256", "model.width=256", "guard.enabled=false"]
    config = load_config("tiny-moe", [*keys, "precision.recipe=block", "guard.health=false"])
    found = hlo.instructions(compile_step(config, 4).as_text())
    assert sum("gemm_grouped" in i.label for i in found if i.opcode == "custom-call") == 2 * 3
    assert any("u8[1024,256]" in i.shape for i in found if i.opcode.startswith("all-gather"))
