"""What a conversion says of the weights that it reached and missed, in both of Flax's APIs."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import fp8jax

X = jnp.ones((2, 32))


class NnxOwner(nnx.Module):
    def __init__(self, width):
        self.w = nnx.Param(jnp.ones((32, width)))

    def __call__(self, x):
        return jnp.einsum("bd,df->bf", x, self.w[...])


class LinenOwner(nn.Module):
    width: int
    product: object = jnp.matmul  # hidden from a reading of the bytecode

    @nn.compact
    def __call__(self, x):
        return self.product(x, self.param("w", nn.initializers.ones, (32, self.width)))


class LinenParts(nn.Module):
    layers: tuple

    @nn.compact
    def __call__(self, x):
        return [make(name=name)(x) for name, make in self.layers]


def with_nnx(dense, owned, **options):
    def make():
        rngs = nnx.Rngs(0)
        parts = {name: nnx.Linear(32, 32, use_bias=False, precision=value, rngs=rngs) for name, value in dense.items()}
        return nnx.Dict(moe=nnx.Dict(parts | ({"own": NnxOwner(owned)} if owned else {})))

    return fp8jax.nnx.convert(nnx.eval_shape(make), **options)


def with_linen(dense, owned, **options):
    layers = [
        (name, lambda name, value=value: nn.Dense(32, False, precision=value, name=name))
        for name, value in dense.items()
    ]
    layers += [("own", lambda name: LinenOwner(owned, name=name))] * bool(owned)
    model = fp8jax.linen.convert(LinenParts((("moe", lambda name: LinenParts(tuple(layers), name=name)),)), **options)
    jax.eval_shape(model.init, jax.random.key(0), X)
    return fp8jax.linen.report(model, X)


@pytest.fixture(params=[with_nnx, with_linen])
def converted(request):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "No matmul of this model is large enough")
        yield request.param


def test_large_matrices_out_of_reach_give_their_share_and_a_warning(converted):
    with pytest.warns(UserWarning, match=r"cannot convert.*/moe/own .*fp8jax\.autocast"):
        report = converted({"up": None}, 96)
    assert report.weight_share == 0.25
    assert "25.0% of the weights" in str(report)


def test_small_or_excluded_matrices_give_no_warning(converted):
    assert converted({"up": None}, 1).weight_share == 32 / 33
    assert converted({"up": None}, 96, exclude="own").weight_share == 0.25
    assert converted({"up": None}, 0, recipe="bf16").weight_share == 0


def test_converting_nothing_gives_a_warning(converted):
    with pytest.warns(UserWarning, match=r"converted no layer.*fp8jax\.autocast"):
        assert converted({}, 96).weight_share == 0


@pytest.mark.parametrize(
    "precision",
    [jax.lax.Precision.HIGHEST, "highest", "float32", ("default", "highest"), jax.lax.DotAlgorithmPreset.F32_F32_F32],
)
def test_a_layer_that_asks_for_the_highest_precision_stays(converted, precision):
    report = converted({"up": "default", "router": precision}, 0)
    assert (list(report.converted), report.weight_share) == (["moe/up"], 0.5)
    assert "Precision.HIGHEST" in report.skipped["moe/router"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"include": ["up", "router"]}, True),
        ({"include": ["up", "moe/r*"]}, True),
        ({"include": re.compile("up|router")}, True),
        ({"recipe": {"router": "block", "*": "current"}}, True),
        ({"include": "moe"}, False),
        ({"include": "*"}, False),
    ],
)
def test_only_its_own_name_converts_such_a_layer(converted, options, named):
    assert ("moe/router" in converted({"up": None, "router": "highest"}, 0, **options).converted) == named


def test_a_stack_counts_whole_and_a_shared_or_frozen_kernel_once():
    stack = nnx.vmap(lambda key: nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    first, second, head = (nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(3))
    second.kernel = first.kernel
    model = nnx.Dict(stack=stack, first=first, second=second, head=head)
    assert fp8jax.nnx.freeze(model, "rowwise", exclude="head").weight_share == 0.8
    assert fp8jax.nnx.convert(model, "rowwise", exclude="head").weight_share == 0.8


@pytest.mark.parametrize("include", [None, ["narrow", "router", "algorithm", "plain"], "*"])
def test_convert_and_autocast_choose_the_same_layers(include):
    layers = {"narrow": (8, None), "router": (32, "highest"), "algorithm": (32, "F32_F32_F32"), "plain": (32, None)}
    model = nnx.Dict({name: nnx.Linear(k, 8, precision=of, rngs=nnx.Rngs(0)) for name, (k, of) in layers.items()})

    def run(model, x):
        return [model[name](x[:, :k]) for name, (k, _) in layers.items()]

    rows = fp8jax.explain(fp8jax.autocast(run, include=include), model, X)
    expected = {"narrow", "plain", "router"} if isinstance(include, list) else {"narrow", "plain"}
    assert {row.name.removesuffix("/kernel") for row in rows if row.recipe} == expected
    assert set(fp8jax.nnx.convert(model, include=include).converted) == expected
    assert len(fp8jax.explain(fp8jax.autocast(run), model, X)) == 4  # It takes a model that is in FP8 already.
