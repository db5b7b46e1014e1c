"""Pipelines, and replicas that add their gradients once. The oracle is the same run on one device."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx

import fp8jax
from fp8jax._perf import hlo
from fp8jax._perf.estimate import peak_bytes
from fp8jax_train.data.batch import Batch
from fp8jax_train.parallel.mesh import make_mesh, tokens_spec
from fp8jax_train.pipeline import loop
from fp8jax_train.run.loop import train
from fp8jax_train.run.step import abstract_step, initial_state, make_eval_step, make_train_step
from tests.cases import matrix
from tests.oracle import error
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

TOKENS = (np.random.default_rng(0).integers(0, 40, (4, 16, 1)) + 3 * np.arange(17)).astype(np.int32) % 40
BASE = "model.layers=3 model.scan=true data.batch_size=16 optim.microbatches=4 mesh.fsdp=1"
EXACT = "precision.recipe=bf16 model.dtype=fp32"


def placed(keys):
    config = small.config(*f"{BASE} {keys}".split())
    return config, make_mesh(config, jax.devices("cpu")[: np.prod(list(config.mesh.sizes.values()))])


@functools.cache
def trained(keys):
    """Each step's output, and the last state."""
    config, mesh = placed(keys)
    step, state, outputs, pieces = make_train_step(config, mesh), initial_state(config, mesh), [], config.mesh.context
    for tokens in TOKENS:
        if pieces > 1:  # Each device holds one piece of every sequence.
            tokens = np.concatenate([tokens[:, :9], tokens[:, 8:]])
        state, output = step(
            state, jax.device_put(Batch(tokens, pieces=pieces), jax.NamedSharding(mesh, tokens_spec(mesh)))
        )
        outputs.append(jax.device_get(output))
    return outputs, state


def assert_follows(keys, layout, rtol, norms=True):
    (found, _), (expected, _) = trained(f"{keys} {layout}"), trained(keys)
    assert expected[-1].loss < 0.9 * expected[0].loss
    for name in ("loss", "grad_norm")[: 1 + norms]:
        np.testing.assert_allclose(*([getattr(x, name) for x in of] for of in (found, expected)), rtol=rtol)


def test_a_tied_embedding_and_six_layers_over_four_stages_give_one_devices_weights():
    keys = f"{EXACT} model.layers=6 model.tie_embeddings=true model.window=4 model.full_layers=[1,4]"
    assert_follows(keys, "mesh.pipeline=4", 1e-4)
    weights = (nnx.state(trained(of)[1].model, nnx.Param) for of in (f"{keys} mesh.pipeline=4", keys))
    assert max(jax.tree.leaves(jax.tree.map(error, *weights))) < 1e-3


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.data=2 mesh.fsdp=2 mesh.tensor=2",
        "mesh.pipeline=2 mesh.data=2 mesh.tensor=2 model.scan=false",
        "mesh.pipeline=2 mesh.context=2 model.remat=full",
    ],
)
def test_the_other_axes_change_no_arithmetic(layout):
    assert_follows(EXACT, layout, 1e-4)


def test_experts_keep_their_balance_loss_under_interleaved_stages():
    keys, layout = f"{EXACT} model.layers=4 model.experts=4", "mesh.pipeline=2 mesh.interleave=2 mesh.expert=2"
    assert_follows(keys, layout, 1e-4)
    for a, b in zip(*(trained(of)[0][-1].balance for of in (f"{keys} {layout}", keys)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3)


@matrix(
    ci=[("current", "mesh.fsdp=2"), ("block", "mesh.data=2"), ("rowwise", "mesh.tensor=1")],
    recipe=["current", "rowwise", "block"],
    other=["mesh.fsdp=2", "mesh.data=2", "mesh.tensor=1"],
)
def test_fp8_follows_one_device(recipe, other):
    assert_follows(f"precision.recipe={recipe}", f"mesh.pipeline=2 {other}", 5e-3, norms=False)


@pytest.mark.parametrize(
    ("recipe", "other"),
    [
        ("block", "mesh.expert=4 model.top_k=1 model.remat=full"),
        pytest.param("current", "precision.backend=mosaic", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore:On a CPU the mosaic backend")
def test_experts_give_the_same_step_from_their_stack_as_from_a_copy(recipe, other, monkeypatch):
    sizes = "model.layers=4 model.experts=4 model.width=128 model.mlp_width=128 optim.microbatches=2 mesh.pipeline=2"
    config, mesh = placed(f"{sizes} precision.recipe={recipe} {other}")
    batch = jax.device_put(Batch(TOKENS[0]), jax.NamedSharding(mesh, tokens_spec(mesh)))
    results, copies = [], []
    for tile in (loop.TILE, 256):  # Kernels that are not whole tiles are copied.
        monkeypatch.setattr(loop, "TILE", tile)
        state = initial_state(config, mesh)
        step = make_train_step(config, mesh).lower(state, batch)
        copies.append(len(re.findall(r"dynamic_slice.*-> tensor<1x4x[\dx]*ui8>", step.as_text())))
        results.append(step.compile()(state, batch))
    assert copies[0] == 0 < copies[1]
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_four_stages_have_one_devices_histories_and_health():
    keys = "precision.recipe=delayed model.layers=4 optim.microbatches=8 model.remat=gemms precision.keep_last=1"
    assert_follows(keys, "mesh.pipeline=4", 5e-3, norms=False)
    (found, ours), (expected, theirs) = trained(f"{keys} mesh.pipeline=4"), trained(keys)
    np.testing.assert_allclose(found[0].health, expected[0].health, rtol=0.02, atol=1e-3)
    for a, b in zip(
        *(nnx.to_flat_state(nnx.state(x.model, fp8jax.nnx.Scales)).leaves for x in (ours, theirs)), strict=True
    ):
        a, b = np.asarray(a.amax_history), np.asarray(b.amax_history)
        np.testing.assert_array_equal(np.count_nonzero(a, -1), [[4] * 3] * 3 + [[0] * 3])
        np.testing.assert_array_equal(a[..., 3], b[..., 3])  # The first step had the same weights.


def test_evaluation_gives_the_next_steps_loss():
    config, mesh = placed(f"{EXACT} mesh.pipeline=2 mesh.data=2")
    loss, count = make_eval_step(config, mesh, ())(initial_state(config, mesh).model, Batch(TOKENS[0]))
    assert (float(loss), count) == (pytest.approx(trained(EXACT)[0][0].loss, rel=1e-5), 16 * 16)


def compiled(keys):
    config, mesh = placed(keys)
    step, arguments = abstract_step(config, list(mesh.devices.flat))
    return step.lower(*arguments).compile()


def test_the_peak_does_not_grow_with_the_microbatches():
    keys = "precision.recipe=bf16 mesh.pipeline=2 data.seq_len=64"
    few, many = (peak_bytes(compiled(f"{keys} optim.microbatches={n} data.batch_size={4 * n}")) for n in (4, 32))
    assert many < 1.02 * few


def test_replicas_add_nothing_inside_the_loop_over_microbatches():
    bodies = hlo.computations(compiled("precision.recipe=bf16 mesh.data=2").as_text())
    sums = [(name, x) for name, body in bodies.items() for x in body.values() if x.opcode == "all-reduce"]
    assert {name for name, x in sums if len(x.first_group) > 1} == {""}


def test_a_run_moves_between_layouts_and_keeps_its_milestones(tmp_path):
    keys = [*EXACT.split(), "model.layers=3", "model.scan=true", "optim.schedule=constant", "checkpoint.keep=1"]
    keys += ["checkpoint.keep_every=3", "data.batch_size=16"]
    stages = "mesh.pipeline=2", "mesh.data=4", "optim.microbatches=2"
    for steps, layout in ((2, stages), (4, ()), (7, stages)):
        train(small.config(*keys, *layout, f"steps={steps}", f"out_dir={tmp_path / 'moved'}"))
    train(small.config(*keys, "steps=7", f"out_dir={tmp_path / 'plain'}"))
    np.testing.assert_allclose(*([row["loss"] for row in small.rows(tmp_path / x)] for x in ("moved", "plain")), 1e-4)
    assert fp8jax.checkpoint.Checkpoints(tmp_path / "moved/checkpoints").steps() == [3, 6, 7]
