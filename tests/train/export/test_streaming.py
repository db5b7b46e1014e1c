"""A run's weights pass through an export one block at a time."""

import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from fp8jax_train.export.calibration import measure
from fp8jax_train.export.model import write_model
from fp8jax_train.hf.layouts import layout_for
from fp8jax_train.hf.shards import SINGLE, write_shards
from fp8jax_train.inference.pretrained import Pretrained, opened
from fp8jax_train.models.costs import kernel_weights
from fp8jax_train.run.loop import train
from tests.train import small


@pytest.mark.usefixtures("quick_compiles")
def test_exporting_and_quantizing_hold_at_most_a_block_of_a_run(tmp_path, monkeypatch):
    keys = "model.layers=8", "model.scan=true", "precision.recipe=bf16", "steps=1", f"out_dir={tmp_path / 'run'}"
    train(config := small.config(*keys))
    earlier, held, weight = jax.live_arrays(), [], Pretrained.weight

    def watched(*args, **kwargs):
        result = weight(*args, **kwargs)
        held.append(sum(x.nbytes for x in jax.live_arrays() if not any(x is old for old in earlier)))
        return result

    monkeypatch.setattr(Pretrained, "weight", watched)
    with opened(str(tmp_path / "run")) as model:
        write_model(model, tmp_path, None, {}, ())
        assert len(held) > 8 * 4
        assert max(held) < (block := 4 * kernel_weights(config.model) / 8)
        measure(model, layout_for("rowwise", config.model), None)
        assert max(held) < 1.1 * block


def test_the_host_holds_a_few_tensors_however_many_are_written(tmp_path):
    tracemalloc.start()
    write_shards(tmp_path, ((str(index), np.ones(2**18, np.float32)) for index in range(32)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20 < 32 * 2**20 < (tmp_path / SINGLE).stat().st_size


def test_the_file_is_the_one_that_safetensors_writes(tmp_path):
    rng, dtypes = np.random.default_rng(0), [np.uint8, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float32]
    tensors = {
        f"layers.{index}.weight": rng.uniform(0, 9, rng.integers(0, 6, rng.integers(1, 4))).astype(dtypes[index % 4]).T
        for index in rng.permutation(24)
    }
    write_shards(tmp_path, tensors.items())
    expected = safetensors.numpy.save({name: x.copy() for name, x in tensors.items()}, {"format": "pt"})
    assert (tmp_path / SINGLE).read_bytes() == expected
