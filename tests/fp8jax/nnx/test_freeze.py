import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax.nnx import freeze
from tests import oracle
from tests.fp8jax.models import assert_quantized, assert_trees_equal, built, quick_jit
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import error, gaussian

forward = quick_jit(lambda model, x: model(x))
X = gaussian(0, 8, 16)


def linear(n_in=16, n_out=16, **options):
    return nnx.Linear(n_in, n_out, use_bias=False, **options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(("recipe", "scales"), [("current", (1, 1)), ("rowwise", (1, 136)), ("block", (2, 2))])
def test_a_frozen_layer_holds_one_byte_a_weight_and_passes_gradients(recipe, scales):
    layer, x, dy = built(lambda: linear(160, 136)), gaussian(0, 8, 160), gaussian(1, 8, 136)
    w = np.asarray(layer.kernel[...])
    report = freeze(layer, recipe)
    assert not nnx.state(layer, nnx.Param)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(layer)) == w.size + 4 * np.prod(scales)
    assert layer.frozen_kernel.scale.shape == scales
    rounded = oracle.round_trip(w.T, oracle.E4M3, oracle.RECIPES[recipe][1], oracle.RECIPES[recipe][3]).T
    assert report.errors[""] == pytest.approx(error(rounded, w), rel=1e-3)

    @quick_jit
    def passes(layer, x):
        y, pull = jax.vjp(layer, x)
        return y, *pull(dy)

    y, dx = passes(layer, x)
    assert error(y, oracle.three_gemms(x, w, dy, recipe)[0]) < 1e-5
    assert_quantized(dx, dy @ w.T, 0.08)


def test_a_frozen_model_survives_orbax_and_revert(tmp_path):
    def frozen(model):
        freeze(model, "current")
        return model

    model = built(linear)
    w = model.kernel[...]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(frozen(model)))
        graph, abstract = nnx.split(frozen(nnx.eval_shape(linear)))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", abstract))
    assert_trees_equal(restored, model)
    assert freeze(restored)[0].why == "frozen already"
    fp8jax.nnx.revert(restored)
    assert nnx.graphdef(restored) == nnx.graphdef(built(linear))
    assert_quantized(restored.kernel[...], w, 0.03)


class Stack(nnx.Module):
    def __init__(self):
        self.layers, self.idle = nnx.vmap(lambda _: linear())(jnp.arange(2)), linear()

    def __call__(self, xs):
        return nnx.scan(lambda layer, x: layer(x), in_axes=0, out_axes=0)(self.layers, xs)


def test_static_scales_are_the_exact_amaxes_of_each_layer_of_a_stack():
    model, batches = built(Stack), [gaussian(seed, 2, 8, 16) * np.float32([[[1]], [[100]]]) for seed in range(3)]
    w = np.asarray(model.layers.kernel[...])
    report = freeze(model, "rowwise", calibrate=lambda model: [forward(model, xs) for xs in batches], static=True)
    scales = np.abs(batches).max((0, 2, 3)) / np.float32(448)
    np.testing.assert_array_equal(model.layers.input_scale[...], scales)
    assert "never called" in report[0].why
    assert not hasattr(model.idle, "input_scale")

    def expected(xs):
        weights = np.stack([oracle.round_trip(one.T, oracle.E4M3, (1, -1), True).T for one in w])
        return oracle.round_to_format(xs / scales[:, None, None], oracle.E4M3) * scales[:, None, None] @ weights

    together = np.concatenate(batches, axis=1)
    assert report.errors["layers"] == pytest.approx(max(map(error, expected(together), together @ w)), rel=1e-3)
    assert error(forward(model, 3 * batches[0]), expected(3 * batches[0])) < 1e-5  # these saturate
    with pytest.raises(NotImplementedError, match="static input scale has no gradient"):
        jax.eval_shape(jax.grad(lambda model, xs: nnx.clone(model)(xs).sum(), 1), model, batches[0])


def test_the_worst_layer_stays_wide():
    model = built(lambda: nnx.Sequential(linear(), linear()))
    model.layers[0].kernel.set_value(jnp.asarray(np.eye(16, dtype=np.float32)))
    report = freeze(model, keep_worst=1)
    assert (report.converted, list(report.skipped)) == ({"layers/0": "current"}, ["layers/1"])
    assert report.errors["layers/0"] < 1e-6 < report.errors["layers/1"]
    assert [row.recipe for row in fp8jax.explain(lambda model: model(X), model)] == ["current", "bf16"]


def test_fused_layers_are_calibrated_on_what_their_kernels_see():
    model = built(
        lambda: nnx.Sequential(
            fp8jax.nnx.RMSNormLinear(16, 16, recipe="bf16", rngs=nnx.Rngs(0)),
            fp8jax.nnx.SwiGLU(16, 32, recipe="bf16", rngs=nnx.Rngs(0)),
        )
    )
    first, mlp = model.layers
    normed = X / np.sqrt(np.mean(X * X, 1, keepdims=True) + 1e-6) * np.asarray(first.scale[...])[None]
    entering = normed @ np.asarray(first.kernel[...])
    gate, up = np.einsum("td,dgf->gtf", entering, mlp.gate_up.kernel[...])
    hidden = gate / (1 + np.exp(-gate)) * up
    expected, dynamic = hidden @ np.asarray(mlp.down.kernel[...]), nnx.clone(model)
    freeze(model, "current", calibrate=lambda model: forward(model, X), static=True)
    for layer, inputs in ((first, normed), (mlp.gate_up, entering), (mlp.down, hidden)):
        assert float(layer.input_scale[...]) == pytest.approx(np.abs(inputs).max() / 448, rel=1e-4)
    assert_quantized(forward(model, X), expected, 0.12)
    freeze(dynamic, "block")
    assert dynamic.layers[1].gate_up.frozen_kernel.block == (128, 1, 128)
    assert_quantized(forward(dynamic, X), expected, 0.12)


@pytest.mark.parametrize(
    ("make", "x", "scales"),
    [
        (
            lambda: nnx.Conv(4, 8, 3, mask=nnx.data(jnp.ones((3, 4, 8)).at[0].set(0)), rngs=nnx.Rngs(0)),
            (2, 8, 4),
            (1, 1, 8),
        ),
        (lambda: nnx.Einsum("bhd,hed->bhe", (2, 6, 8), (2, 6), rngs=nnx.Rngs(0)), (8, 2, 8), (2, 6, 1)),
    ],
)
def test_row_scales_follow_the_contraction(make, x, scales):
    layer, x = built(make), gaussian(0, *x)
    expected = forward(layer, x)
    freeze(layer, "rowwise")
    assert layer.frozen_kernel.scale.shape == scales
    assert_quantized(forward(layer, x), expected, 0.05)


def test_a_frozen_kernel_keeps_its_sharding_and_annotations():
    with jax.set_mesh(explicit_mesh(tensor=2)):
        layer = quick_jit(lambda: linear(kernel_metadata={"out_sharding": (None, "tensor")}))()
    freeze(layer, "rowwise")
    assert layer.kernel_data[...].sharding.spec == layer.kernel_scale[...].sharding.spec == P(None, "tensor")
    assert layer.kernel_data.get_metadata("out_sharding") == (None, "tensor")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static": True}, "Pass calibrate="),
        ({"fit": True}, "Pass calibrate="),
        ({"calibrate": lambda model: forward(model, X * np.inf), "fit": True}, "NaN or inf reached layers/0"),
        ({"calibrate": [X]}, "must be a function"),
        ({"calibrate": lambda model: None}, "called no layer"),
        ({"calibrate": lambda model: forward(model, X * np.inf)}, "NaN or inf reached layers/0"),
        ({"keep_worst": 1}, "none of the 1 layers"),
        ({"keep_worst": -1}, "0 or more"),
        ({"include": "head"}, "matches no layer"),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = built(lambda: nnx.Sequential(linear()))
    with pytest.raises((TypeError, ValueError), match=message):
        freeze(model, **options)
    assert type(model.layers[0]) is nnx.Linear


def test_a_kernel_from_a_file_is_checked():
    layer = built(lambda: fp8jax.nnx.Linear(16, 16, rngs=nnx.Rngs(0)))
    data = np.zeros((16, 16), fp8jax.E4M3)
    with pytest.raises(ValueError, match=r"QArray of shape \(16, 16\), not a ndarray"):
        layer.freeze_kernel(data)
    with pytest.raises(ValueError, match=r"scale has shape \(1, 16\), not \(16, 1\)"):
        layer.freeze_kernel(fp8jax.QArray(data, np.ones((16, 1), np.float32), (-1, 1)))
    assert layer.frozen_kernel is None
