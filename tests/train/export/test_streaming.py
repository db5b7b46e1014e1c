"""A run's weights pass through an export one block at a time."""

import jax
import pytest

from fp8jax_train.export.model import write_model
from fp8jax_train.inference.pretrained import Pretrained, opened
from fp8jax_train.models.costs import kernel_weights
from fp8jax_train.run.loop import train
from tests.train import small


@pytest.mark.usefixtures("quick_compiles")
def test_an_export_holds_less_than_a_block_of_a_run(tmp_path, monkeypatch):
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
    assert max(held) < 4 * kernel_weights(config.model) / 8
