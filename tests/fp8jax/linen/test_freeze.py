import jax
import numpy as np
import pytest
from flax import linen as nn

import fp8jax
from fp8jax.linen import convert, freeze
from tests.fp8jax.models import assert_quantized, initialized, quick_jit, recipes_in
from tests.oracle import gaussian

XS = gaussian(0, 2, 8, 16) * np.float32([[[1]], [[100]]])
forward = quick_jit(lambda model, variables, xs: model.apply(variables, xs), static_argnums=0)


class Stack(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, xs):
        scan = nn.scan(
            lambda layer, _, x: (None, layer(x)), variable_axes={"params": self.axis}, split_rngs={"params": True}
        )
        return scan(nn.Dense(24, use_bias=False, name="layers"), None, xs)[1]


@pytest.mark.parametrize("axis", [0, 1])
def test_static_scales_are_the_exact_amaxes_of_each_scanned_layer(axis):
    stock = Stack(axis)
    wide = initialized(stock, XS)
    w = np.moveaxis(wide["params"]["layers"]["kernel"], axis, 0)
    model, variables, report = freeze(
        stock, wide, XS, recipe="rowwise", static=True, calibrate=lambda model, variables: forward(model, variables, XS)
    )
    frozen = variables["fp8_frozen"]["layers"]
    assert (variables["params"], frozen["kernel_data"].nbytes, frozen["kernel_scale"].size) == ({}, w.size, 2 * 24)
    np.testing.assert_array_equal(frozen["input_scale"].ravel(), np.abs(XS).max((1, 2)) / np.float32(448))
    assert 0.02 < report.errors["layers"] < 0.05
    for actual, expected in zip(forward(model, variables, XS), XS @ w, strict=True):
        assert_quantized(actual, expected, 0.05)


def test_the_worst_stays_wide_and_gradients_pass_through_the_rest():
    stock = nn.Sequential([nn.Dense(16), nn.Dense(16)])
    wide = initialized(stock, XS)
    wide["params"]["layers_1"]["kernel"] = np.eye(16, dtype=np.float32)
    model, variables, report = freeze(convert(stock, "block"), wide, XS, keep_worst=1)
    assert (report.converted, list(report.skipped)) == ({"layers_1": "block"}, ["layers_0"])
    assert recipes_in(model.apply, variables, XS) == ["bf16", "block"]

    def gradient(model, variables):
        _, pull = jax.vjp(lambda params: model.apply({**variables, "params": params}, XS), variables["params"])
        return pull(gaussian(1, *XS.shape))[0]["layers_0"]["kernel"]

    assert_quantized(*quick_jit(lambda: (gradient(model, variables), gradient(stock, wide)))(), 0.08)
    assert recipes_in(convert(stock, "block", exclude=report.skipped).apply, variables, XS) == [None, "block"]
    assert freeze(model, variables, XS)[2][1].why == "frozen already"
    with pytest.raises(ValueError, match="recipe that it was frozen with"):
        fp8jax.explain(convert(stock, "rowwise").apply, variables, XS)
