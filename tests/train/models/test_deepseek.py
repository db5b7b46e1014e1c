"""Training DeepSeek-V3's kind of model. tests/train/hf/test_deepseek.py compares it with transformers."""

import jax
import numpy as np
import pytest
from flax import nnx

from fp8jax_train.config.load import load_config
from fp8jax_train.data.batch import Batch
from fp8jax_train.errors import UserError
from fp8jax_train.hf.architecture import read_architecture
from fp8jax_train.hf.layouts import layout_for
from fp8jax_train.hf.source import HuggingFaceSource
from fp8jax_train.models.costs import active_weights, weight_count
from fp8jax_train.models.decoder import layer_names
from fp8jax_train.models.weights import abstract_model, load_model, weight_reader
from fp8jax_train.parallel.mesh import make_mesh, one_device_mesh, tokens_spec
from fp8jax_train.run.loop import train
from fp8jax_train.run.step import initial_state, make_train_step
from tests.train import small
from tests.train.hf.folders import DEEPSEEK, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEYS = (*small.KEYS, "model.layers=3", "model.mlp_width=32", "model.dense_mlp_width=64")
EXACT = ("precision.recipe=bf16", "model.dtype=fp32", "optim.balance_loss=0")
ROWS = np.random.default_rng(0).integers(0, 256, (8, 17), np.int32)


def tiny(*keys):
    return load_config("tiny-deepseek", [*KEYS, *keys])


def steps(devices, *keys, weights=None, **masks):
    """The outputs of two steps, and the weights before and after them."""
    config = tiny(*keys)
    mesh, outputs = make_mesh(config, jax.devices("cpu")[:devices]), []
    state = initial_state(config, mesh, weights and load_model(config, mesh, weights))
    before, step = weight_reader(jax.tree.map(np.array, state.model)), make_train_step(config, mesh)
    for _ in range(2):
        state, output = step(state, jax.device_put(Batch(ROWS, **masks), jax.NamedSharding(mesh, tokens_spec(mesh))))
        outputs.append(jax.device_get(output))
    return outputs, before, weight_reader(jax.device_get(state.model))


@pytest.fixture(scope="module")
def alone():
    return steps(1, *EXACT)


@pytest.mark.parametrize(
    "keys",
    [
        "mesh.expert=4 mesh.tensor=2 model.scan=true model.remat=full",
        "mesh.expert=2 mesh.pipeline=2 mesh.data=2 optim.microbatches=2 model.scan=true",
    ],
)
def test_meshes_and_microbatches_give_one_devices_steps_and_biases(keys, alone):
    expected, weights, exact = alone
    outputs, _, found = steps(8, *EXACT, *keys.split(), weights=weights)
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose((ours.loss, ours.grad_norm), (theirs.loss, theirs.grad_norm), rtol=1e-3)
    for name in ("0/kv_up/kernel", "2/q_up/kernel", "1/mlp/shared/down/kernel", "2/mlp/router_bias"):
        np.testing.assert_allclose(found(f"blocks/{name}"), exact(f"blocks/{name}"), atol=5e-4)


def test_the_bias_moves_against_each_steps_load(alone):
    outputs, _, after = alone
    expected = sum(0.01 * np.sign(1 / 8 - output.balance.load) for output in outputs)
    np.testing.assert_allclose([after(f"blocks/{index}/mlp/router_bias") for index in (1, 2)], expected, atol=1e-7)


def test_padding_counts_in_no_load_however_the_microbatches_share_it(alone):
    present = np.arange(16)[None] < np.array([16, 1, 9, 2, 16, 0, 5, 3])[:, None]
    masks = {"weights": alone[1], "counted": present, "presence": present}
    whole, halves = (steps(1, *EXACT, f"optim.microbatches={count}", **masks)[0][0].balance.load for count in (1, 2))
    choices = whole * present.sum() * 2
    np.testing.assert_allclose(choices, np.round(choices), atol=1e-3)
    np.testing.assert_allclose(whole.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(halves, whole, atol=1e-6)


def test_a_run_resumes_with_its_biases_and_is_exported_with_them(tmp_path, monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    keys = ("optim.schedule=constant", "model.scan=true", "optim.name=muon", "precision.keep_last=1")
    for name, count in (("whole", 8), ("resumed", 4), ("resumed", 8)):
        train(config := tiny(*keys, f"steps={count}", f"out_dir={tmp_path / name}"))
    whole, resumed = (small.rows(tmp_path / name) for name in ("whole", "resumed"))
    assert [row["loss"] for row in resumed] == [row["loss"] for row in whole]
    assert set(whole[0]["health"]) <= set(layer_names(config))
    assert whole[0]["health"]["blocks/1/mlp/shared/down"]["input"]["amax"] > 0
    assert run("export", tmp_path / "whole", "--out", tmp_path / "out") == 0
    assert HuggingFaceSource(str(tmp_path / "out")).checkpoint.read("blocks/2/mlp/router_bias").any()


def test_lora_trains_the_experts_adapters_alike_on_a_mesh(alone):
    keys = (*EXACT, "lora.rank=4", "model.scan=true")
    (one, _, after), (spread, _, found) = (
        steps(count, *keys, *more, weights=alone[1])
        for count, more in ((1, ()), (8, ("mesh.expert=4", "mesh.tensor=2")))
    )
    np.testing.assert_allclose([output.loss for output in spread], [output.loss for output in one], rtol=1e-4)
    for name in ("gate_up/adapter/a", "down/adapter/b"):
        np.testing.assert_allclose(found(f"blocks/1/mlp/{name}"), after(f"blocks/1/mlp/{name}"), atol=1e-3)
    assert after("blocks/1/mlp/down/adapter/b").any()
    assert not after("blocks/1/mlp/router_bias").any()


def test_the_shipped_config_has_the_published_sizes_and_layout():
    config = load_config("deepseek-v3", ["mesh.pipeline=1", "mesh.interleave=1", "mesh.expert=1"])
    model = config.model
    weights = jax.tree.leaves(nnx.state(abstract_model(config, one_device_mesh()), nnx.Param))
    assert sum(weight.size for weight in weights) == weight_count(model) == pytest.approx(671.03e9, rel=1e-4)
    assert active_weights(model) + 2 * model.vocab_size * model.width == pytest.approx(37.55e9, rel=1e-3)
    assert layout_for("block", model).block == (128, 128)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("model.expert_groups=3", "model.expert_groups=3 does not divide model.experts=8"),
        ("model.top_k=5", "more than the 4 experts of model.top_groups=2"),
        ("model.top_groups=5", "more than model.expert_groups=4"),
        ("model.dense_layers=3", "leaves none"),
        ("model.window=4", "does not go with model.window"),
        ("model.latent.kv_rank=0", "need model.latent.kv_rank"),
        ("model.experts=0", "no experts for .*model.shared_experts"),
    ],
)
def test_keys_that_do_not_fit_are_refused(key, cause):
    with pytest.raises(UserError, match=cause):
        tiny(key)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("n_group", 3),
        ("topk_group", 5),
        ("num_experts_per_tok", 5),
        ("scoring_func", "softmax"),
        ("topk_method", "greedy"),
        ("moe_layer_freq", 2),
        ("attention_bias", True),
        ("num_key_value_heads", 2),
        ("hidden_act", "gelu"),
    ],
)
def test_a_config_json_that_we_would_not_compute_is_refused_by_its_key(key, value):
    assert read_architecture(DEEPSEEK, "here").unused == ()
    with pytest.raises(UserError, match=key):
        read_architecture(DEEPSEEK | {key: value}, "here")
