import jax
import numpy as np
import pytest

import fp8jax
from fp8jax_train.config.load import load_config
from fp8jax_train.data.batch import Batch
from fp8jax_train.errors import UserError
from fp8jax_train.models.costs import active_weights, weight_count
from fp8jax_train.models.layers.projections import PROJECTIONS
from fp8jax_train.models.weights import weight_reader
from fp8jax_train.parallel.mesh import TOKENS, make_mesh
from fp8jax_train.run.loop import train
from fp8jax_train.run.step import abstract_step, initial_state, make_train_step
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

MOE = ("model.experts=4", "model.mlp_width=32")
ROWS = np.random.default_rng(0).integers(0, 256, (8, 17), np.int32)


def steps(devices, *keys):
    """The outputs of three steps, and the weights after them."""
    config = small.config(*MOE, *keys)
    mesh, outputs = make_mesh(config, jax.devices("cpu")[:devices]), []
    state, step = initial_state(config, mesh), make_train_step(config, mesh)
    for _ in range(3):
        state, output = step(state, jax.device_put(Batch(ROWS), jax.NamedSharding(mesh, TOKENS)))
        outputs.append(jax.device_get(output))
    return outputs, weight_reader(jax.device_get(state.model))


def test_expert_parallelism_beside_the_other_axes_is_one_device():
    keys = ("precision.recipe=bf16", "model.dtype=fp32", "optim.name=muon", "model.qk_norm=true")
    alone, exact = steps(1, *keys)
    spread, found = steps(8, *keys, "mesh.expert=2", "mesh.tensor=2", "model.scan=true", "model.remat=full")
    for ours, theirs in zip(spread, alone, strict=True):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3), ours, theirs)
    for name in ("mlp/router", "mlp/gate_up/kernel", "mlp/down/kernel"):
        np.testing.assert_allclose(found(f"blocks/0/{name}"), exact(f"blocks/0/{name}"), atol=2e-4)


def test_a_run_over_four_devices_of_experts_follows_one_device_and_resumes_on_it(tmp_path, monkeypatch):
    keys = (*MOE, "precision.recipe=rowwise", "optim.schedule=constant")
    train(small.config(*keys, "mesh.expert=4", "steps=8", f"out_dir={tmp_path / 'spread'}"))
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    for name in ("alone", "spread"):
        train(small.config(*keys, f"out_dir={tmp_path / name}"))
    alone, spread = (small.rows(tmp_path / name) for name in ("alone", "spread"))
    assert [row["loss"] for row in spread] == pytest.approx([row["loss"] for row in alone], rel=5e-3)
    assert alone[-1]["loss"] < alone[0]["loss"] - 1
    for row in spread:
        (load,) = row["expert_load"]
        assert (len(load), sum(load), row["max_expert_load"]) == pytest.approx((4, 1, 4 * max(load)), abs=1e-3)
    assert spread[0]["health"]["blocks/0/mlp/down"]["input"]["amax"] > 0


def test_fp8_residuals_leave_the_experts_forward_pass_as_it_is():
    (plain, _), (stashed, _) = (steps(1, f"precision.fp8_residuals={choice}") for choice in ("false", "true"))
    assert stashed[0].loss == pytest.approx(plain[0].loss, rel=1e-6)
    assert stashed[0].grad_norm != plain[0].grad_norm
    assert stashed[0].grad_norm == pytest.approx(plain[0].grad_norm, rel=0.02)


def test_the_balance_loss_evens_the_loads_and_stays_out_of_the_logged_loss():
    keys = ("precision.recipe=bf16", "optim.microbatches=2", "model.experts=8")
    (free, _), (evened, _) = (steps(1, *keys, f"optim.balance_loss={weight}") for weight in (0, 10))
    assert free[0].loss == evened[0].loss
    assert free[0].balance.load.sum() == pytest.approx(1)
    assert evened[-1].balance.load.std() < free[-1].balance.load.std()


def test_qwen3_30b_has_the_published_sizes_and_runs_in_fp8():
    config = load_config("qwen3-30b-a3b", ["mesh.expert=1", "model.remat=none", "precision.head=bf16"])
    tables = 2 * config.model.vocab_size * config.model.width
    assert weight_count(config.model) / 1e9 == pytest.approx(30.5, abs=0.05)
    assert (active_weights(config.model) + tables) / 1e9 == pytest.approx(3.3, abs=0.06)
    step, arguments = abstract_step(config, jax.devices("cpu")[:1])
    in_fp8 = {row.name.partition("/0/")[2] for row in fp8jax.explain(step, *arguments) if row.in_fp8}
    assert in_fp8 == {f"{name}/kernel" for name in PROJECTIONS}


@pytest.mark.parametrize("layer", ["gate_up", "down"])
def test_the_guard_can_take_one_projection_of_the_experts_out_of_fp8(layer):
    keys = ("precision.recipe=delayed", "model.layers=2", "model.scan=true", "mesh.expert=2", "mesh.context=2")
    config = small.config(*MOE, *keys, "optim.microbatches=2", "optim.master_weights=bf16", "optim.moments=fp8")
    _, arguments = abstract_step(config, jax.devices("cpu"))
    step = make_train_step(config, make_mesh(config, jax.devices("cpu")), {f"blocks/1/mlp/{layer}"})
    rows = [row for row in fp8jax.explain(step, *arguments) if row.recipe is not None]
    assert [row.in_fp8 for row in rows] == [True] * 6 + [layer != "gate_up", layer != "down"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([*MOE, "model.top_k=5"], "more than model.experts=4"),
        ([*MOE, "mesh.expert=3"], "does not divide model.experts=4"),
        ([*MOE, "precision.smooth_swiglu=true"], "does not go with precision.smooth_swiglu"),
        (["mesh.expert=2"], "Set model.experts"),
    ],
)
def test_experts_that_do_not_fit_are_refused(keys, cause):
    with pytest.raises(UserError, match=cause):
        small.config(*keys)
