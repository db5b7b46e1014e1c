import itertools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fp8jax
from fp8jax_train.data.batch import Batch
from fp8jax_train.errors import UserError
from fp8jax_train.models.decoder import Decoder
from fp8jax_train.models.layers.projections import PROJECTIONS
from fp8jax_train.models.lora import merged_for_quantizing, merged_reader, with_adapters
from fp8jax_train.models.weights import load_model, weight_reader
from fp8jax_train.parallel.mesh import TOKENS, make_mesh, one_device_mesh
from fp8jax_train.run.loop import train
from fp8jax_train.run.step import initial_state, make_train_step
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

BATCH = (np.arange(8)[:, None] * 5 + 3 * np.arange(17)[None, :]).astype(np.int32) % 40
LORA = ("lora.rank=4", "lora.alpha=8")


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        (("precision.recipe=current",), (1, 1)),
        (("precision.recipe=block", "model.scan=true", "model.layers=2", "optim.microbatches=2"), (2, 2)),
    ],
    ids=["one_device", "mesh"],
)
def test_only_adapters_train_and_the_merged_weights_are_the_same_model(keys, shape):
    config = small.config(*LORA, *keys, "model.dtype=fp32", f"mesh.tensor={shape[1]}")
    mesh = make_mesh(config, jax.devices("cpu")[: math.prod(shape)])
    state, step = initial_state(config, mesh), make_train_step(config, mesh)
    batch, others = jax.device_put(Batch(BATCH), jax.NamedSharding(mesh, TOKENS)), nnx.Not(nnx.LoRAParam)
    before, losses = [np.array(leaf) for leaf in jax.tree.leaves(nnx.state(state.model, others))], []
    for _ in range(10):
        state, output = step(state, batch)
        losses.append(float(output.loss))
    assert losses[-1] < losses[0] - 0.1
    for was, now in zip(before, jax.tree.leaves(nnx.state(state.model, others)), strict=True):
        assert was.tobytes() == np.asarray(now).tobytes()
    assert sum(leaf.nbytes for leaf in before if leaf.itemsize == 1) == 256 * 32 + config.model.layers * 9216
    adapters = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(state.model, nnx.LoRAParam)))
    assert sum(leaf.size for leaf in jax.tree.leaves(state.optimizer) if leaf.ndim) == 2 * adapters

    def read(name):
        with jax.set_mesh(mesh):
            return np.asarray(merged_reader(state.model)(name))

    merged = load_model(small.config(*keys, "precision.recipe=bf16", "model.dtype=fp32"), one_device_mesh(), read)
    with jax.set_mesh(one_device_mesh()):
        found = float(jax.jit(lambda model: model.loss(Batch(BATCH)))(merged))
    assert found == pytest.approx(float(step(state, batch)[1].loss), abs=0.01)


@pytest.mark.parametrize(("scan", "quantize_kept"), [(False, False), (True, False), (True, True)])
def test_the_kept_blocks_keep_their_weights(scan, quantize_kept):
    keys = ("model.layers=3", "precision.keep_first=1", "precision.keep_last=1", f"model.scan={scan}")
    config = small.config(*LORA, *keys, f"lora.quantize_kept_layers={quantize_kept}")
    with jax.set_mesh(one_device_mesh()):
        plain = jax.jit(lambda: Decoder(config, jax.random.key(0)))()
        before, after = weight_reader(plain), merged_reader(jax.jit(lambda of: with_adapters(config, of))(plain))
        for index, name in itertools.product(range(3), PROJECTIONS):
            kernels = (np.asarray(read(f"blocks/{index}/{name}/kernel"), np.float32) for read in (before, after))
            assert np.array_equal(*kernels) == (index != 1 and not quantize_kept)


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block", "mxfp4"])
@pytest.mark.parametrize("size", [1e-3, 1e-2, 0.1, 1])
def test_rounding_the_merged_kernel_keeps_an_update_of_any_size(recipe, size):
    def frozen(kernel):
        layer = nnx.Linear(256, 512, use_bias=False, rngs=nnx.Rngs(0), kernel_init=lambda *_: jnp.asarray(kernel))
        fp8jax.nnx.freeze(layer, recipe)
        return layer

    rng = np.random.default_rng(1)
    layer, update = (
        frozen(rng.standard_normal((256, 512), np.float32)),
        size * rng.standard_normal((256, 512), np.float32),
    )
    layer.adapter = types.SimpleNamespace(update=lambda: update)
    change = frozen(merged_for_quantizing(layer)).frozen_kernel.dequantize() - layer.frozen_kernel.dequantize()
    assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (LORA, "Name a trained model in init_from"),
        (("lora.alpha=8",), "LoRA is off"),
        ((*LORA, "optim.name=muon", "model.experts=4"), "does not go with optim.name=muon"),
    ],
)
def test_what_lora_cannot_do_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        train(small.config(*keys))
