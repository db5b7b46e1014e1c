import functools
import math
import re
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding

import fp8jax
from fp8jax_train.config.load import load_config
from fp8jax_train.data.batch import Batch
from fp8jax_train.errors import UserError
from fp8jax_train.models.weights import weight_reader
from fp8jax_train.parallel.mesh import TOKENS, make_mesh, mesh_shape
from fp8jax_train.run.step import abstract_state, abstract_step, initial_state, make_train_step
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Something to learn: each token is the one before it plus three.
BATCHES = (np.random.default_rng(0).integers(0, 40, (6, 8, 1)) + 3 * np.arange(17)).astype(np.int32) % 40


def started(*keys, shape=(1, 1, 1)):
    sizes = [f"mesh.{axis}={size}" for axis, size in zip(("data", "fsdp", "tensor"), shape, strict=True)]
    config = small.config(*keys, *sizes)
    mesh = make_mesh(config, jax.devices("cpu")[: math.prod(shape)])
    return (
        make_train_step(config, mesh),
        initial_state(config, mesh),
        jax.device_put(list(map(Batch, BATCHES)), NamedSharding(mesh, TOKENS)),
    )


@functools.cache
def curve(*keys, shape=(1, 1, 1), steps=6):
    """The loss and the gradient norm of each step, and the last state."""
    step, state, batches = started(*keys, shape=shape)
    outputs = []
    for batch in batches[:steps]:
        before = [leaf.sharding for leaf in jax.tree.leaves(state)]
        state, output = step(state, batch)
        # A state that came back in another layout would compile the step again.
        assert all(
            leaf.sharding.is_equivalent_to(was, leaf.ndim)
            for leaf, was in zip(jax.tree.leaves(state), before, strict=True)
        )
        outputs.append((float(output.loss), float(output.grad_norm)))
    return np.array(outputs), state


EXACT = ("precision.recipe=bf16", "model.dtype=fp32", "model.layers=2", "model.qkv_bias=true")


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((2, 2, 2), ("model.scan=true", "model.remat=gemms", "optim.microbatches=2", "model.loss_chunk=7")),
    ],
)
def test_meshes_and_memory_levers_change_no_arithmetic(shape, keys):
    np.testing.assert_allclose(curve(*EXACT, *keys, shape=shape)[0], curve(*EXACT)[0], rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 4, 1), (2, 2, 2)])
def test_fp8_on_a_mesh_follows_one_device(shape):
    (found, state), (expected, _) = curve("precision.recipe=delayed", shape=shape), curve("precision.recipe=delayed")
    assert expected[-1, 0] < 0.8 * expected[0, 0]
    np.testing.assert_allclose(found[:, 0], expected[:, 0], rtol=2e-3)
    for leaf in jax.tree.leaves((nnx.state(state.model, nnx.Param), state.optimizer)):
        assert leaf.ndim < 2 or leaf.addressable_shards[0].data.size == leaf.size // (shape[1] * shape[2])


def test_every_lever_at_once_still_learns_as_float32_does():
    levers = (
        *("precision.recipe=delayed", "precision.keep_last=1", "precision.fp8_residuals=true"),
        *("precision.smooth_swiglu=true", "model.dtype=bf16", "model.scan=true", "model.remat=fp8"),
        *("optim.microbatches=2", "optim.moments=fp8", "optim.master_weights=bf16"),
    )
    found, state = curve(*EXACT, *levers, shape=(1, 2, 2))
    np.testing.assert_allclose(found[:, 0], curve(*EXACT)[0][:, 0], rtol=0.02)
    entries = np.count_nonzero(np.asarray(state.model.stacks[0].qkv.fp8_scales.amax_history), axis=-1)
    assert entries.tolist() == [[6, 6, 6], [0, 0, 0]]  # One a step, and none in the block that stayed in BF16.
    assert weight_reader(state.model)("blocks/0/qkv/kernel").dtype == "bfloat16"


def test_a_step_that_is_not_finite_changes_nothing_and_halts_the_next():
    step, state, batches = started("precision.recipe=delayed")
    state, _ = step(state, batches[0])
    unused = 200
    table = np.array(state.model.embedding[...])
    table[unused] = np.nan
    state.model.embedding.set_value(jax.device_put(table, state.model.embedding[...].sharding))
    before = jax.tree.map(np.array, state[:2])
    for batch, is_finite in ((jax.tree.map(lambda tokens: tokens * 0 + unused, batches[1]), False), (batches[2], True)):
        state, output = step(state, batch)
        assert np.isfinite(output.loss) == is_finite
        chex.assert_trees_all_equal(jax.device_get(state[:2]), before)


def test_only_the_kept_blocks_leave_fp8():
    step, arguments = abstract_step(small.config("model.layers=3", "precision.keep_first=1"), jax.devices("cpu")[:1])
    recipes = [row.recipe for row in fp8jax.explain(step, *arguments)]
    assert recipes.count("current") == 2 * 4


def test_an_8b_state_is_sharded_without_being_made():
    config = load_config("llama3-8b", ["optim.moments=fp8"])
    leaves = jax.tree.leaves(abstract_state(config, make_mesh(config, jax.devices("cpu"))))
    on_one_device = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
    assert on_one_device == pytest.approx(8.03e9 * (4 + 2) / 8, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("mesh.fsdp=3",), "does not match the 8 device.*\n.*mesh.fsdp=8"),
        (("mesh.data=-1",), "at most one may be -1"),
        (("mesh.tensor=4",), "does not divide model.kv_heads=2. Sizes that work here: 1, 2"),
        (("data.batch_size=12",), "multiple of 8"),
        (("optim.microbatches=3",), "multiple of 24"),
        (("model.width=36", "model.head_dim=8"), "mesh.fsdp=8 does not divide model.width=36. .*: 1, 2, 4"),
    ],
)
def test_a_mesh_that_does_not_fit_says_which_would(keys, message):
    config = small.config(*keys)
    with pytest.raises(UserError, match=message):
        mesh_shape(config, 8)


def test_the_step_needs_none_of_the_data_and_report_libraries():
    code = "import sys, fp8jax_train.run.step, fp8jax_train.config.load; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"grain", "matplotlib", "tensorboardX", "tokenizers", "pyarrow"} & set(loaded)


@pytest.mark.parametrize("recipe", ["bf16", "current"])
def test_a_bf16_reduction_sends_no_float32_gradient(recipe):
    def scattered(*keys):
        step, arguments = abstract_step(small.config(f"precision.recipe={recipe}", *keys), jax.devices("cpu"))
        return set(
            re.findall(r"(?s)stablehlo.reduce_scatter.*?\}\) : \(tensor<[\dx]+(\w+)>", step.lower(*arguments).as_text())
        )

    assert (scattered(), scattered("precision.reduction_dtype=bf16")) == ({"bf16", "f32"}, {"bf16"})


def test_remat_of_a_share_of_the_layers_recomputes_only_those():
    keys = "model.layers=4", "model.scan=true", "model.remat=full"
    half = *keys, "model.remat_share=0.5"
    np.testing.assert_allclose(curve(*EXACT, *half, steps=2)[0], curve(*EXACT, *keys, steps=2)[0], rtol=1e-5)

    def forward_gemms(*keys):
        step, arguments = abstract_step(small.config(*keys), jax.devices("cpu")[:1])
        return sum(row.trips for row in fp8jax.explain(step, *arguments) if row.recipe)

    assert 2 * forward_gemms(*half) == forward_gemms(*keys) + 4 * 4
