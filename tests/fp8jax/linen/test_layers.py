import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import fp8jax
from tests.fp8jax.models import assert_quantized, initialized, quick_jit, recipes_in
from tests.oracle import gaussian

X = gaussian(0, 2, 6, 4, 8)
LAYERS = {
    "Dense": {"features": 16},
    "DenseGeneral": {"features": (3, 8), "axis": (-2, -1), "batch_dims": (0,)},
    "Einsum": {"shape": (4, 8, 5), "einsum_str": "bthd,hde->bteh"},
    "Conv": {"features": 16, "kernel_size": (3, 2), "padding": "REFLECT"},
}


def passes(layer, variables):
    y, pull = jax.vjp(layer.apply, variables, X)
    grads, dx = pull(gaussian(1, *y.shape).astype(y.dtype))
    return y, dx, grads["params"]["kernel"]


@pytest.mark.parametrize("name", LAYERS)
def test_is_the_stock_layer_with_three_quantized_passes(name):
    ours, stock = (getattr(module, name)(**LAYERS[name]) for module in (fp8jax.linen, nn))
    assert isinstance(ours, type(stock))
    variables = initialized(stock, X)
    assert jax.tree.map(np.shape, initialized(ours, X)) == jax.tree.map(np.shape, variables)
    results = quick_jit(lambda variables: (passes(ours, variables), passes(stock, variables)))(variables)
    for actual, expected, limit in zip(*results, (0.05, 0.08, 0.08), strict=True):
        assert_quantized(actual, expected, limit)
    converted = fp8jax.linen.convert(stock, "block")
    assert recipes_in(converted.apply, variables, X) == ["block"]


@pytest.mark.parametrize("layer", [fp8jax.linen.Dense, functools.partial(fp8jax.linen.Einsum, einsum_str="bd,df->bf")])
def test_a_16_bit_layer_quantizes_the_master_weight(layer):
    # 1.0635 rounds up to 1.125 in E4M3. By way of bfloat16 it is the tie 1.0625, and rounds down to 1.
    layer = layer(1 if layer is fp8jax.linen.Dense else (1, 1), use_bias=False, dtype=jnp.bfloat16, recipe="block")
    y = quick_jit(layer.apply)({"params": {"kernel": np.float32([[1.0635]])}}, np.ones((1, 1), np.float32))
    assert (y.tolist(), y.dtype) == ([[1.125]], "bfloat16")


def test_dot_general_cls():
    hook = functools.partial(fp8jax.linen.DotGeneral, recipe="delayed")
    model = nn.MultiHeadDotProductAttention(2, qkv_dot_general_cls=hook, out_dot_general_cls=hook)
    variables = initialized(model, X, recipe="delayed")
    assert sorted(fp8jax.health(variables)) == [f"{name}/DotGeneral_0" for name in ("key", "out", "query", "value")]
    assert recipes_in(model.apply, variables, X).count("delayed") == 4
    assert sorted(fp8jax.linen.report(model, X).converted) == sorted(fp8jax.health(variables))


class Scanned(nn.Module):
    collections: tuple

    @nn.compact
    def __call__(self, x):
        def step(layer, x, _):
            return layer(x), None

        scan = nn.scan(step, variable_axes=dict.fromkeys(self.collections, 0), split_rngs={"params": True}, length=3)
        return scan(fp8jax.linen.Dense(8, recipe="delayed"), x, None)[0]


def test_a_missing_collection_is_an_error_that_shows_the_fix():
    layer = fp8jax.linen.Dense(8, recipe="delayed")
    params = {"params": initialized(layer, X, recipe="delayed")["params"]}
    with pytest.raises(ValueError, match=r"model\.apply\(\{'params': params, 'fp8_scales'"):
        jax.eval_shape(layer.apply, params, X)
    assert list(jax.eval_shape(functools.partial(layer.apply, mutable="fp8_scales"), params, X)[1]) == ["fp8_scales"]
    with pytest.raises(ValueError, match=r"Under nn\.scan.*name the collection"):
        initialized(Scanned(("params",)), X)
    variables = initialized(Scanned(("params", "fp8_scales")), X, recipe="delayed")
    assert variables["fp8_scales"]["Dense_0"]["fp8_scales"].shape[:2] == (3, 3)


def test_its_own_dot_general_is_refused():
    with pytest.raises(TypeError, match="has its own dot_general"):
        initialized(fp8jax.linen.Dense(8, dot_general=fp8jax.dot_general), X)
