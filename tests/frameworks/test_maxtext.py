"""MaxText's own models and loss. Nothing here starts its training loop, whose monitors look for a cloud."""

import os
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core.spmd import logical_axis_rules

from tests.frameworks.recipes import documented, windows

os.environ["DECOUPLE_GCLOUD"] = "TRUE"
maxtext = pytest.importorskip("maxtext")

LENGTH, STEPS = 32, 40
KEYS = f"""run_name=test hardware=cpu skip_jax_distributed_system=true enable_checkpointing=false log_config=false
enable_goodput_recording=false monitor_goodput=false enable_tensorboard=false dataset_type=synthetic
attention=dot_product base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=2 base_num_query_heads=4
base_num_kv_heads=2 head_dim=16 vocab_size=128 max_target_length={LENGTH} max_prefill_predict_length=8
per_device_batch_size=1 enable_dropout=false""".split()
MODELS = {
    "dense": (["decoder_block=llama2"], 7),
    "moe": (
        [
            "decoder_block=mixtral",
            "num_experts=4",
            "num_experts_per_tok=2",
            "base_moe_mlp_dim=128",
            "megablox=false",
            "use_tokamax_gmm=false",
        ],
        7,
    ),
}


def batch(step, rows):
    tokens, ones = windows(step, rows, LENGTH), np.ones((rows, LENGTH), np.int32)
    columns = {
        "": (tokens[:, :-1], tokens[:, 1:]),
        "_segmentation": (ones, ones),
        "_position": (ones.cumsum(1) - 1,) * 2,
    }
    return {
        side + name: x for name, pair in columns.items() for side, x in zip(("inputs", "targets"), pair, strict=True)
    }


@pytest.mark.parametrize("shard_mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", MODELS)
def test_delayed_with_health_ends_within_a_percent_of_its_own_bf16(name, shard_mode, tmp_path):
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train.train import loss_fn
    from maxtext.utils import model_creation_utils

    (keys, weights), tx = MODELS[name], optax.adamw(optax.cosine_decay_schedule(3e-3, STEPS))
    base = Path(maxtext.__file__).parent / "configs/base.yml"
    config = pyconfig.initialize(
        ["", str(base), *KEYS, *keys, f"shard_mode={shard_mode}", f"base_output_directory={tmp_path}"]
    )
    batches = [batch(step, config.micro_batch_size_to_train_on) for step in range(STEPS)]
    with jax.numpy_rank_promotion("allow"):
        model, mesh = model_creation_utils.from_pretrained(config)
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        @jax.jit
        def plain_step(state, batch):
            def loss(params):
                return loss_fn(nnx.merge(graph, params, rest, copy=True), config, dict(batch), None, None)[0]

            value, grads = jax.value_and_grad(loss)(state[0])
            updates, moments = tx.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), value, None

        def trained(step, state):
            losses = []
            for data in batches:
                state, value, health = step(state, data)
                losses.append(float(value))
            return np.array(losses), health

        with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
            ours, health = trained(*documented("fp8_training")(model, config, batches[0], tx))
            plain, _ = trained(plain_step, (params, tx.init(params)))
    assert plain[-10:].mean() < 0.7 * plain[0]
    assert 0 < abs(ours[-10:].mean() / plain[-10:].mean() - 1) < 0.01
    assert len(health) == weights, list(health)
    for of_weight in health.values():
        assert of_weight.amax.shape == (2, 3)
        assert (of_weight.amax > 0).all()
        assert not of_weight.nonfinite.any()
