import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fp8jax
from tests.fp8jax.models import assert_quantized, built, quick_jit, recipes_in
from tests.oracle import gaussian

LAYERS = {
    "LinearGeneral": (((4, 8), (3, 8)), {"axis": (-2, -1), "batch_axis": {0: 2}}, (2, 6, 4, 8)),
    "Einsum": (("btd,hde->bthe", (3, 16, 8), (3, 8)), {}, (2, 6, 16)),
    "Conv": ((8, 16, 3), {"padding": "CIRCULAR", "feature_group_count": 2, "strides": 2}, (2, 3, 10, 8)),
}


@quick_jit
def passes(layer, x):
    y, pull = jax.vjp(lambda layer, x: layer(x), layer, x)
    grads, dx = pull(gaussian(1, *y.shape).astype(y.dtype))
    return y, dx, grads.kernel[...]


@pytest.mark.parametrize("name", LAYERS)
def test_is_the_stock_layer_with_three_quantized_passes(name):
    args, options, shape = LAYERS[name]
    ours = built(lambda: getattr(fp8jax.nnx, name)(*args, **options, rngs=nnx.Rngs(0)))
    stock = built(lambda: getattr(nnx, name)(*args, **options, rngs=nnx.Rngs(0)))
    assert isinstance(ours, type(stock))
    x = gaussian(0, *shape)
    for actual, expected, limit in zip(passes(ours, x), passes(stock, x), (0.05, 0.08, 0.08), strict=True):
        assert_quantized(actual, expected, limit)


def test_a_16_bit_layer_quantizes_the_master_weight_and_returns_a_32_bit_gradient():
    # 1.0635 rounds up to 1.125 in E4M3. By way of bfloat16 it is the tie 1.0625, and rounds down to 1.
    layer = built(lambda: fp8jax.nnx.Linear(1, 1, use_bias=False, dtype=jnp.bfloat16, recipe="block", rngs=nnx.Rngs(0)))
    layer.kernel.set_value(jnp.asarray(np.float32([[1.0635]])))
    y, dx, dw = passes(layer, np.ones((1, 1), np.float32))
    assert (float(y[0, 0]), y.dtype, dx.dtype, dw.dtype) == (1.125, "bfloat16", "float32", "float32")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": jnp.float16},
        {"param_dtype": jnp.bfloat16},
        {"preferred_element_type": jnp.float32, "dtype": jnp.bfloat16},
    ],
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int32])
def test_result_dtype_is_the_stock_layers(options, dtype):
    def result(cls):
        return jax.eval_shape(lambda: cls(4, 4, **options, rngs=nnx.Rngs(0))(jnp.ones((2, 4), dtype)))

    assert result(fp8jax.nnx.Linear) == result(nnx.Linear)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dot_general": functools.partial(jax.lax.dot_general)}, "own dot_general"),
        ({"param_dtype": jnp.complex64}, "complex64"),
        ({"recipe": "fp8"}, "Unknown recipe"),
        ({"backend": "cuda"}, "Unknown backend"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: fp8jax.nnx.Linear(4, 4, **options, rngs=nnx.Rngs(0)))


def test_prepared_attention_gives_the_same_result():
    model = built(lambda: nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0)))
    fp8jax.nnx.convert(model, "current")
    x = gaussian(0, 1, 4, 16)
    np.testing.assert_array_equal(*quick_jit(lambda model: (fp8jax.nnx.prepare(model)(x), model(x)))(model))
    assert recipes_in(lambda model: model(x), model).count("current") == 4
