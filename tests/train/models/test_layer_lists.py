"""Models whose layers differ, and models that transformers has no family for."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from fp8jax_train.config import ModelConfig
from fp8jax_train.config.layers import LayerConfig, stack_ranges
from fp8jax_train.data.batch import Batch
from fp8jax_train.models.costs import weight_count
from fp8jax_train.models.decoder import layer_names, with_bf16
from fp8jax_train.models.weights import abstract_model, load_model, weight_reader
from fp8jax_train.parallel.mesh import TOKENS, make_mesh, one_device_mesh
from fp8jax_train.run.step import abstract_step, initial_state, make_train_step
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEYS = ("model.layers=3", "model.experts=4", "model.mlp_width=32", "model.window=5", "model.full_layers=[2]")


@pytest.fixture
def dense_first(monkeypatch):
    uniform = ModelConfig.layer_configs.fget

    def layers(model):
        first, *others = uniform(model)
        return dataclasses.replace(first, experts=None, mlp_width=48), *others

    monkeypatch.setattr(ModelConfig, "layer_configs", property(layers))


def test_a_window_does_not_end_a_stack_but_a_shape_does():
    narrow = LayerConfig(mlp_width=8, activation="silu")
    layers = [narrow, dataclasses.replace(narrow, sliding=True), dataclasses.replace(narrow, mlp_width=16), narrow]
    assert stack_ranges(layers) == [range(2), range(2, 3), range(3, 4)]


@pytest.mark.usefixtures("dense_first")
def test_a_dense_layer_before_expert_layers_trains_the_same_scanned_and_unrolled():
    rows, results, first = np.random.default_rng(0).integers(0, 256, (8, 17), np.int32), [], None
    for scan in (False, True):
        config = small.config(
            *KEYS, "precision.recipe=bf16", "model.dtype=fp32", "optim.name=muon", f"model.scan={scan}"
        )
        mesh = make_mesh(config, jax.devices("cpu")[:1])
        state = initial_state(config, mesh, first and load_model(config, mesh, first))
        first = first or weight_reader(jax.tree.map(np.array, state.model))
        batch = Batch(jax.device_put(rows, jax.NamedSharding(mesh, TOKENS)))
        state, output = make_train_step(config, mesh)(state, batch)
        read = weight_reader(state.model)
        results.append([output.loss, output.balance.load, *(read(f"blocks/{i}/mlp/down/kernel") for i in range(3))])
    assert [result.shape for result in results[1]] == [(), (2, 4), (48, 32), (4, 32, 32), (4, 32, 32)]
    for unrolled, scanned in zip(*results, strict=True):
        np.testing.assert_allclose(scanned, unrolled, atol=2e-5)


@pytest.mark.usefixtures("dense_first")
def test_each_stack_is_cut_counted_and_watched_by_its_own_layers():
    config, mesh = small.config(*KEYS, "model.scan=true"), one_device_mesh()
    model = abstract_model(config, mesh)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == weight_count(config.model)
    with jax.set_mesh(mesh):
        cut = jax.eval_shape(lambda model: with_bf16(with_bf16(model, {"blocks/2/out"}), {"blocks/0/out"}), model)
    assert [stack.out.recipe.uses_fp8 for stack in cut.stacks] == [False, True, False]
    step, arguments = abstract_step(config, jax.devices("cpu")[:1])
    assert step.eval_shape(*arguments)[1].health.shape[0] == len(layer_names(config))


def test_a_model_that_no_family_describes_still_has_a_train_step():
    config = small.config(*KEYS, "model.block=gemma3", "model.qkv_bias=true", "model.renormalize=false")
    step, arguments = abstract_step(config, jax.devices("cpu")[:1])
    state, output = step.eval_shape(*arguments)
    assert output.balance.load.shape == (3, 4)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(state.model, nnx.Param))) == weight_count(config.model)
