"""`precision.attention`, in a train step and under the guard."""

import jax
import numpy as np

import fp8jax
from fp8jax_train.data.batch import Batch
from fp8jax_train.models.decoder import layer_names, with_bf16
from fp8jax_train.parallel.mesh import make_mesh
from fp8jax_train.run.guard import Guard, StepResult
from fp8jax_train.run.step import abstract_state, initial_state, make_train_step
from tests.train import small

BATCH = Batch(np.random.default_rng(0).integers(256, size=(8, 17), dtype=np.int32))
KEYS = ("precision.attention=current", "precision.recipe=delayed", "model.layers=2")


def test_a_step_on_a_mesh_reports_its_health_and_the_guard_can_take_it_out():
    config = small.config(*KEYS, "mesh.tensor=2", "model.remat=gemms", "guard.patience=1")
    mesh, names = make_mesh(config, jax.devices("cpu")[:4]), layer_names(config)
    with jax.set_mesh(mesh):
        _, output = make_train_step(config, mesh)(initial_state(config, mesh), BATCH)
    health, row = np.array(output.health), names.index("blocks/1/attention")
    assert abs(float(output.loss) - np.log(256)) < 0.1
    assert len(health) == len(names) == 10
    assert (health[row, :, 0] > 0).tolist() == [True, True, False]
    health[:, :, 1:3], health[row, 1, 2] = 0, 0.9
    guard = Guard(config.guard, names, frozenset(), lambda *_: None)
    guard.watch_layers(StepResult(1, 1.0, 1.0, health, True))
    assert guard.bf16_layers(3) == {"blocks/1/attention"}

    def attentions_in_fp8(bf16):
        rows = fp8jax.explain(lambda model: with_bf16(model, bf16).loss(BATCH), abstract_state(config, mesh).model)
        return sum(row.trips for row in rows if row.name == "attention scores")

    with jax.set_mesh(mesh):
        assert [attentions_in_fp8(bf16) for bf16 in ((), guard.bf16_layers(3), names)] == [2, 1, 0]
