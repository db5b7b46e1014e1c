import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fp8jax
from pallas_kernels import h100
from tests.fp8jax.passes import explicit_mesh
from tests.fp8jax.sharding.test_auto_axes import large_gathers
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import needs_mosaic, on_an_h100

X, DY = gaussian(0, 4, 24, 128), gaussian(1, 4, 24, 128)


def moe(recipe="bf16", **options):
    return fp8jax.nnx.MoE(128, 128, 4, 2, recipe=recipe, rngs=nnx.Rngs(0), **options)


class LowRank(nnx.Module):
    def __init__(self, shape):
        self.a, self.b = nnx.Param(gaussian(2, *shape[:2], 8) / 10), nnx.Param(gaussian(3, 4, 8, *shape[2:]) / 10)

    def matrices(self):
        return self.a[...], self.b[...]


def merged(layer):
    update = jnp.einsum("eir,er...->ei...", *layer.adapter.matrices()) if hasattr(layer, "adapter") else 0
    return layer.kernel[...] + update


def every_expert_on_every_token(layer, x):
    """The oracle: dense, with gates that are zero for the experts that a token did not choose."""
    if layer.scale is not None:
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (layer.zero_centered + layer.scale[None, None])
    scores = getattr(jax.nn, layer.score)(x @ layer.router[...])
    ranked = scores if layer.router_bias is None else scores + layer.router_bias[None, None]
    by_group = ranked.reshape(*x.shape[:2], layer.groups, -1)
    best = jnp.sort(by_group)[..., -2:].sum(-1, keepdims=True)
    ranked = jnp.where(best >= jnp.sort(best, -2)[..., -layer.top_groups, None, :], by_group, -1).reshape(ranked.shape)
    gates = scores * (ranked >= jnp.sort(jax.lax.stop_gradient(ranked))[..., -2:-1])
    gates = layer.routed_scale * (gates / gates.sum(-1, keepdims=True) if layer.renormalize else gates)
    gate, up = jnp.einsum("bsd,edcf->cbsef", x, merged(layer.gate_up))
    y = jnp.einsum("bsef,efd,bse->bsd", jax.nn.silu(gate) * up, merged(layer.down), gates)
    if layer.shared is not None:
        gate, up = jnp.einsum("bsd,dcf->cbsf", x, layer.shared.gate_up.kernel[...])
        y += (jax.nn.silu(gate) * up) @ layer.shared.down.kernel[...]
    return y


def program(layer, call=lambda layer, x: layer(x)):
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def loss(params, x):
        y = call(nnx.merge(graph, params, rest, copy=True), x)
        return (y * DY).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True)), params


def results(layer, x=X, **options):
    run, params = program(layer, **options)
    return jax.tree.leaves(run(params, x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"renormalize": False, "norm": True, "zero_centered": True, "shared_experts": 1},
        {"score": "sigmoid", "routed_scale": 2.5, "shared_experts": 2, "balance_bias": True},
        {"score": "sigmoid", "groups": 2, "top_groups": 1, "balance_bias": True},
        {"groups": 4, "top_groups": 3},
    ],
)
def test_without_fp8_it_equals_the_dense_oracle(options):
    layer = moe(**options)
    if layer.router_bias is not None:
        layer.router_bias[...] = jnp.array([0.2, 0, -0.1, 0])
    assert max(map(error, results(layer), results(layer, call=every_expert_on_every_token))) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "limit"), [("delayed", 0.11), ("block", 0.08), (fp8jax.RowwiseScaling(high_precision=("wgrad",)), 0.08)]
)
def test_fp8_is_as_near_as_two_matmuls_in_a_row_can_be(recipe, limit):
    found = list(map(error, results(moe(recipe)), results(moe(), call=every_expert_on_every_token)))
    assert 0.02 < min(found) <= max(found) < limit


@pytest.mark.parametrize(("recipe", "limit"), [("bf16", 1e-5), ("current", 0.11)])
def test_adapters_add_their_products_to_each_expert(recipe, limit):
    layer = moe(recipe)
    for kernels in (layer.gate_up, layer.down):
        kernels.adapter = LowRank(kernels.kernel.shape)
    assert max(map(error, results(layer), results(layer, call=every_expert_on_every_token))) < limit


def test_masked_tokens_count_nowhere():
    layer, mask = moe("block"), np.broadcast_to(np.arange(24) < 10, (4, 24))
    y, routing = layer(jnp.where(mask[..., None], X, 1e4), mask=mask, return_routing=True)
    expected, of_part = layer(X[:, :10], return_routing=True)
    assert error(y[:, :10], expected) < 1e-6
    assert not y[:, 10:].any()
    np.testing.assert_allclose([*routing.load, routing.balance_loss], [*of_part.load, of_part.balance_loss], rtol=1e-6)


def test_the_router_keeps_float32s_precision_on_bfloat16_tokens():
    layer, x = moe(), jnp.asarray(X, jnp.bfloat16)
    (gates, routing), (exact, expected) = layer._route(x), layer._route(x.astype(jnp.float32))
    np.testing.assert_array_equal(routing.experts, expected.experts)
    np.testing.assert_allclose(gates, exact, rtol=1e-5)
    gradient = jax.grad(lambda layer, x: layer._route(x)[0][..., 0].sum(), (0, 1))
    assert max(map(error, *(jax.tree.leaves(gradient(layer, of))[-2:] for of in (x, x.astype(jnp.float32))))) < 0.01


def test_calibration_measures_the_experts_and_fitting_lowers_their_error():
    x = gaussian(5, 16, 24, 8) @ gaussian(6, 8, 128) / 3 + 0.1 * gaussian(7, 16, 24, 128)
    exact, errors = moe()(x), []
    for fit in (False, True):
        report = fp8jax.nnx.freeze(layer := moe(), "rowwise", calibrate=lambda model: model(x), fit=fit, static=True)
        errors.append([*report.errors.values(), error(layer(x), exact)])
    assert 0.01 < min(errors[0]) <= max(errors[0]) < 0.07
    assert all(fitted < 0.95 * nearest for nearest, fitted in zip(*errors, strict=True))


@needs_mosaic
@pytest.mark.parametrize("recipe", ["current", pytest.param("block", marks=pytest.mark.exhaustive), "bf16"])
def test_the_kernels_give_the_results_of_xla_and_leave_no_unused_row_in_them(recipe):
    x = jnp.asarray(X, jnp.bfloat16)
    layers = [
        fp8jax.nnx.MoE(128, 128, 3, 2, recipe=recipe, backend=name, dtype=x.dtype, rngs=nnx.Rngs(0))
        for name in ("mosaic", "xla")
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fp8jax._backends.select.warn_once", lambda message: None)
        assert all(error(*pair) < 0.02 for pair in zip(*(results(layer, x) for layer in layers), strict=True))


def test_fp8_residuals_leave_the_result_and_keep_no_wide_gate_and_up():
    def kept_bytes(layer):
        residuals = jax.eval_shape(lambda x: jax.vjp(layer, x)[1], X)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(residuals))

    plain, lean = moe("current", norm=True), moe("current", norm=True, fp8_residuals=True)
    found, expected = results(lean), results(plain)
    np.testing.assert_array_equal(found[-1], expected[-1])
    assert max(map(error, found, expected)) < 0.1
    assert kept_bytes(lean) < 0.7 * kept_bytes(plain)


@on_an_h100
def test_on_an_h100_casts_gather_the_rows_and_no_pass_looks_for_their_amax():
    def kernels(recipe):
        graph, state = nnx.split(nnx.eval_shape(lambda: moe(recipe, norm=True, dtype=jnp.bfloat16)))
        gradient = jax.grad(lambda state, x: (nnx.merge(graph, state)(x) ** 2).astype(jnp.float32).sum(), (0, 1))
        return set(re.findall(r"fp8_(?:amax|quantize)_[a-z]+", h100.lower(gradient, state, X).as_text()))

    casts = {f"fp8_quantize_{name}" for name in ("gather", "plain", "swiglu", "swiglugrad")}
    assert kernels("current") == casts | {"fp8_amax_plain"}  # of the tokens and the weights
    assert kernels("delayed") == casts


def test_ties_go_to_the_first_experts_also_under_remat_and_the_rest_get_no_gradient():
    layer = moe("current")
    layer.router[...] *= 0
    _, routing = layer(X, return_routing=True)
    assert (routing.experts == np.array([[[0, 1]]])).all()
    assert routing.load.tolist() == [0.5, 0.5, 0, 0]
    found = results(layer, call=nnx.remat(lambda layer, x: layer(x)))
    assert max(map(error, found, results(layer))) < 1e-6
    assert [(dw[:2].all(), dw[2:].any()) for dw in found[:2]] == [(True, False)] * 2
    assert [row.in_fp8 for row in fp8jax.explain(layer, X)] == [False, True, True]


def test_a_nan_in_one_expert_shows_in_its_own_tokens_alone():
    layer = moe("current")
    before, routing = layer(X, return_routing=True)
    layer.gate_up.kernel[2, 0, 0, 0] = jnp.nan
    after, is_its = layer(X), (routing.experts == 2).any(-1)
    assert np.isnan(after[is_its]).all()
    np.testing.assert_array_equal(after[~is_its], before[~is_its])


def test_the_balance_loss_and_the_bias_even_out_the_loads():
    layer, x = moe(balance_bias=True), X + 0.1 * np.sign(gaussian(5, 1, 1, 128))
    layer.router[:, 0] = 0.1 * np.sign(gaussian(5, 128))
    route = nnx.jit(lambda layer: layer(x, return_routing=True)[1])
    first, scores = route(layer), jax.nn.softmax(x @ layer.router[...])
    np.testing.assert_allclose(first.load, np.bincount(first.experts.ravel()) / 192)
    np.testing.assert_allclose(first.balance_loss, 4 * (first.load * scores.mean((0, 1))).sum(), rtol=1e-5)
    for _ in range(60):
        layer.update_bias(route(layer).load, 0.005)
    assert route(layer).load.max() < 0.28 < 0.38 < first.load.max()


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_convert_and_freeze_reach_the_experts_and_not_the_router(recipe):
    layer = moe()
    fp8jax.nnx.convert(layer, recipe)
    live = layer(X)
    np.testing.assert_array_equal(live, moe(recipe)(X))
    np.testing.assert_array_equal(live, fp8jax.nnx.prepare(layer)(X))
    assert sorted(fp8jax.nnx.freeze(layer).errors) == ["down", "gate_up"]
    assert error(layer(X), live) < 1e-5
    assert len(results(layer)) == 3  # the router's gradient, the input's, and the result


@pytest.mark.parametrize(
    ("kind", "of_x", "gate_up", "down"),
    [
        (AxisType.Explicit, P(("fsdp", "expert")), P("expert", "fsdp"), P("expert", None, "fsdp")),
        (AxisType.Explicit, P("fsdp", "tensor"), P("expert", None, None, "tensor"), P("expert", "tensor")),
        (AxisType.Auto, P("fsdp"), P("expert", "fsdp"), P("expert")),
    ],
)
def test_meshes_equal_one_device_and_tokens_travel_in_fp8(kind, of_x, gate_up, down):
    # A device's rows have scales of their own in wgrad, so that GEMM is kept exact here.
    layer = fp8jax.nnx.MoE(128, 256, 4, 2, recipe=fp8jax.BlockScaling(high_precision=("wgrad",)), rngs=nnx.Rngs(0))
    expected = results(layer)
    with jax.set_mesh(explicit_mesh(kind, fsdp=2, expert=2, tensor=2)):
        for kernel, spec in ((layer.gate_up.kernel, gate_up), (layer.down.kernel, down), (layer.router, P())):
            kernel.set_value(jax.device_put(kernel[...], spec))
        x = jax.device_put(X, of_x)
        assert max(map(error, results(layer, x), expected)) < 1e-4
        if kind == AxisType.Explicit:
            fp8jax.nnx.convert(layer, "current")
            assert set(large_gathers(nnx.jit(lambda layer, x: layer(x)).lower(layer, x).compile().as_text())) == {"u8"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k is 5, but there are only 4"),
        ({"top_k": 0}, "1 or more"),
        ({"score": "tanh"}, "'sigmoid'"),
        ({"groups": 3}, "does not divide"),
        ({"groups": 4}, "hold only 1 experts"),
    ],
)
def test_mistakes_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        fp8jax.nnx.MoE(128, 128, 4, **{"top_k": 2} | options, rngs=nnx.Rngs(0))
