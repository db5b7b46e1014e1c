import jax
import numpy as np
import pytest

from fp8jax._perf.program import program_of
from fp8jax_train.data.batch import Batch
from fp8jax_train.models.costs import kernel_weights
from fp8jax_train.models.weights import weight_reader
from fp8jax_train.parallel import prefetch
from fp8jax_train.parallel.mesh import TOKENS, make_mesh
from fp8jax_train.run.step import abstract_step, initial_state, make_train_step
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROWS = np.random.default_rng(0).integers(0, 256, (8, 17), np.int32)


@pytest.mark.parametrize(
    "keys",
    [
        "model.remat=none model.window=5 model.full_layers=[1] mesh.tensor=2",
        "model.remat=full precision.recipe=block model.width=256 model.experts=4 model.mlp_width=128",
    ],
)
def test_gathering_ahead_changes_no_step(keys, monkeypatch):
    config, results = small.config("model.scan=true", "model.layers=3", "mesh.fsdp=2", *keys.split()), []
    mesh = make_mesh(config, jax.devices("cpu")[: 2 * config.mesh.tensor])
    for sharded_side in (prefetch._sharded_side, lambda layer: None):
        monkeypatch.setattr(prefetch, "_sharded_side", sharded_side)
        batch = jax.device_put(Batch(ROWS), jax.NamedSharding(mesh, TOKENS))
        state, output = make_train_step(config, mesh)(initial_state(config, mesh), batch)
        results.append((output, weight_reader(state.model)("blocks/1/mlp/down/kernel")))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), *results)


@pytest.mark.parametrize("scan", [True, False])
def test_a_layer_that_is_recomputed_is_gathered_twice_in_fp8(scan):
    def gathered(layers):
        config = small.config(f"model.layers={layers}", f"model.scan={scan}", "model.remat=full")
        step, arguments = abstract_step(config, jax.devices("cpu")[:2])
        moved = program_of(step.lower(*arguments).compile().as_text()).collectives
        return sum(n * x.bytes for x, n in moved.items() if x.kind == "all-gather"), kernel_weights(config.model)

    moved, weights = np.subtract(gathered(3), gathered(2))
    assert moved == 2 * weights
