"""Matmuls that FP8 would slow down stay as they are, in the same way under each of the three engines."""

import warnings

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import fp8jax

X = jax.ShapeDtypeStruct((16384, 4096), jnp.bfloat16)
MIXED = {"first": (4096, 64), "widen": (64, 4096), "up": (4096, 14336), "down": (14336, 4096), "last": (4096, 256)}
TOY = {"first": (4096, 64), "last": (64, 64)}


class Chain(nn.Module):
    widths: tuple

    @nn.compact
    def __call__(self, x):
        for name, width in self.widths:
            x = nn.Dense(width, use_bias=False, name=name)(x)
        return x


def chain(layers):
    return Chain(tuple((name, n) for name, (_, n) in layers.items()))


def reasons(rows):
    return {row.name.split("/")[-2]: None if row.in_fp8 else row.why for row in rows}


def with_nnx(layers, **options):
    model = nnx.eval_shape(lambda: nnx.Dict({name: nnx.Linear(*of, rngs=nnx.Rngs(0)) for name, of in layers.items()}))
    return {row.path: None if row.recipe else row.why for row in fp8jax.nnx.convert(model, **options)}


def with_linen(layers, **options):
    model = fp8jax.linen.convert(chain(layers), **options)
    applied = reasons(fp8jax.explain(model.apply, jax.eval_shape(chain(layers).init, jax.random.key(0), X), X))
    reported = {row.path: None if row.recipe else row.why for row in fp8jax.linen.report(model, X)}
    assert [why is None for why in applied.values()] == [why is None for why in reported.values()]
    return reported


def with_autocast(layers, **options):
    variables = jax.eval_shape(chain(layers).init, jax.random.key(0), X)
    return reasons(fp8jax.explain(fp8jax.autocast(chain(layers).apply, **options), variables, X))


each_engine = pytest.mark.parametrize("convert", [with_nnx, with_linen, with_autocast])


@each_engine
def test_where_some_gain_those_that_would_lose_are_left_and_listed(convert):
    with warnings.catch_warnings(action="error", category=UserWarning):
        left = {name: why for name, why in convert(MIXED).items() if why}
    assert sorted(left) == ["first", "last", "widen"]
    assert all("too small to gain" in why and "include=" in why for why in left.values())


@each_engine
def test_naming_a_layer_converts_it(convert):
    assert not any(convert(MIXED, include="*").values())
    assert [name for name, why in convert(MIXED, recipe={"last": "block", "*": "current"}).items() if why] == [
        "first",
        "widen",
    ]


@each_engine
@pytest.mark.parametrize(("layers", "options"), [(TOY, {}), (MIXED, {"exclude": ["up", "down"]})])
def test_where_none_gains_all_are_converted_with_one_warning(convert, layers, options):
    with pytest.warns(UserWarning, match="No matmul of this model is large enough") as caught:
        result = convert(layers, **options)
    assert {name for name, why in result.items() if why} == set(options.get("exclude", ()))
    assert len(caught) == 1


def test_a_convolution_pays_for_its_patches():
    def model():
        layers = {
            "3x3": nnx.Conv(256, 256, (3, 3), rngs=nnx.Rngs(0)),
            "1x1": nnx.Conv(2304, 4096, (1, 1), rngs=nnx.Rngs(0)),
        }
        return nnx.Dict(layers)

    def forward(model, x, wide):
        return model["3x3"](x), model["1x1"](wide)

    images = [jax.ShapeDtypeStruct((16, 32, 32, channels), jnp.bfloat16) for channels in (256, 2304)]
    assert [row.in_fp8 for row in fp8jax.explain(fp8jax.autocast(forward), nnx.eval_shape(model), *images)] == [
        False,
        True,
    ]
    assert list(fp8jax.nnx.convert(nnx.eval_shape(model)).converted) == ["1x1"]


def test_freezing_is_for_memory_and_takes_small_layers_too():
    model = nnx.Dict(small=nnx.Linear(16, 16, rngs=nnx.Rngs(0)), large=nnx.Linear(2048, 2048, rngs=nnx.Rngs(0)))
    assert set(fp8jax.nnx.freeze(model).converted) == {"small", "large"}
