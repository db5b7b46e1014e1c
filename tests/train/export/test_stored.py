"""`written_by_0_1` is what commit 06b2b1e wrote for `quantize --static --keep-worst 1` on a tiny random Llama."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.train.hf.folders import ONE_WINDOW, dequantized, tensors_of

STORED = Path(__file__).with_name("written_by_0_1")
LOSS = 6.069934  # What that commit's eval printed.


def test_an_earlier_export_keeps_its_loss_and_its_weights(tmp_path, text, loss, output):
    assert loss(STORED, text, "stored", *ONE_WINDOW) == pytest.approx(LOSS, abs=1e-5)
    output("export", STORED, "--out", tmp_path / "bf16")
    before = dequantized(STORED)
    for name, weight in dequantized(tmp_path / "bf16").items():
        np.testing.assert_allclose(weight, before[name], rtol=2**-8)


@pytest.mark.parametrize("scale", [0, 1e-42, 1e-37, -1, 1e30, np.inf, np.nan])
def test_a_bad_input_scale_is_named(scale, tmp_path, text, refusal):
    name, folder = "model.layers.1.self_attn.k_proj.input_scale", shutil.copytree(STORED, tmp_path / "model")
    save_file(tensors_of(STORED) | {name: np.array([scale], np.float32)}, folder / "model.safetensors")
    assert name in refusal("eval", folder, "--data", text, *ONE_WINDOW)
