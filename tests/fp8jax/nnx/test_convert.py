import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax.nnx import convert, revert
from tests.fp8jax.models import assert_trees_equal, built, recipes_in
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import gaussian

X = gaussian(0, 2, 3, 8)


def linear(cls=nnx.Linear, **options):
    return cls(8, 8, **options, rngs=nnx.Rngs(0))


class Block(nnx.Module):
    def __init__(self):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        self.norm, self.mlp = nnx.LayerNorm(8, rngs=nnx.Rngs(0)), linear()

    def __call__(self, x):
        return self.mlp(self.norm(self.attention(x)))


class Net(nnx.Module):
    def __init__(self):
        self.conv, self.einsum = (
            nnx.Conv(8, 8, 3, rngs=nnx.Rngs(0)),
            nnx.Einsum("btd,de->bte", (8, 8), rngs=nnx.Rngs(0)),
        )
        self.blocks, self.head = nnx.List([Block(), Block()]), linear()

    def __call__(self, x):
        x = self.einsum(self.conv(x))
        return self.head(functools.reduce(lambda x, block: block(x), self.blocks, x))


@pytest.fixture
def net():
    return nnx.clone(_net())


_net = functools.cache(lambda: built(Net))


def called(model, *args):
    return recipes_in(lambda model: model(*(args or [X])), model)


def test_the_report_is_what_runs_and_the_parameters_stay(net):
    before = nnx.state(net)
    report = convert(net, "block")
    assert len(report.converted) == called(net).count("block") == 13
    assert report.skipped == {f"blocks/{i}/attention": "attention scores stay in 16 or 32 bits" for i in range(2)}
    assert called(net).count(None) == 4
    assert isinstance(net.head, fp8jax.nnx.Linear)
    assert_trees_equal(nnx.state(net), before)
    assert re.search(r"blocks/1/attention/out +LinearGeneral +block +converted; too narrow", str(report))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "mlp"}, ["blocks/0/mlp", "blocks/1/mlp"]),
        ({"include": "blocks/*/mlp", "exclude": ["blocks/0", "norm"]}, ["blocks/1/mlp"]),
        (
            {"include": ["/head", re.compile(r"0/.*/(key|value)$")]},
            ["blocks/0/attention/key", "blocks/0/attention/value", "head"],
        ),
        ({"exclude": {"blocks", "*ea*"}}, ["conv", "einsum"]),
    ],
)
def test_patterns(net, options, expected):
    report = convert(net, **options)
    assert sorted(report.converted) == expected
    assert len(report) == 15


def test_a_recipe_for_each_pattern(net):
    report = convert(net, {"blocks/0/mlp": "bf16", "mlp": fp8jax.BlockScaling(), "head": "Delayed"})
    assert report.converted == {"blocks/1/mlp": "block", "head": "delayed"}
    assert report.skipped["blocks/0/mlp"] == "its recipe quantizes no GEMM"
    assert report.skipped["conv"] == "no recipe's pattern matches it"
    assert [path for path, _ in nnx.to_flat_state(nnx.state(net, fp8jax.nnx.Scales))] == [("head", "fp8_scales")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "ml"}, "'ml' matches no layer.*blocks/0/mlp.*head"),
        ({"include": "norm"}, "'norm' matches no layer"),
        ({"exclude": ["head", "/mlp"]}, "'/mlp' matches no layer"),
        ({"recipe": {"haed": "block", "*": "current"}}, "'haed' matches no layer"),
        ({"recipe": "fp8"}, "Unknown recipe 'fp8'"),
        ({"recipe": fp8jax.BlockScaling}, "an instance"),
        ({"include": []}, "include is empty"),
        ({"include": nnx.Linear}, "patterns over layer paths"),
    ],
)
def test_a_refusal_changes_nothing(net, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(net, **options)
    assert nnx.graphdef(net) == nnx.graphdef(_net())


def test_converting_twice_keeps_the_state_and_another_recipe_refits_it(net):
    convert(net, "delayed", include="head")
    net.head.fp8_scales[...] = net.head.fp8_scales[...].at[:, :2].set(np.float32([[130, 128]]))
    graph, state = nnx.split(nnx.clone(net))
    convert(net, "delayed", include="head")
    assert nnx.graphdef(net) == graph
    assert_trees_equal(nnx.state(net), state)
    convert(net, fp8jax.DelayedScaling(history_len=3), include="head")
    assert net.head.fp8_scales.amax_history.tolist() == [[8, 2, 0]] * 3
    report = convert(net, "block", include="conv")
    assert report.converted == {"conv": "block", "head": "delayed"}
    convert(net, "block")
    assert not nnx.state(net, fp8jax.nnx.Scales)


def test_revert_gives_the_stock_model(net):
    convert(net, "delayed")
    revert(net)
    assert nnx.graphdef(net) == nnx.graphdef(_net())
    assert_trees_equal(nnx.state(net), nnx.state(_net()))
    assert set(called(net)) == {None}


@pytest.mark.parametrize(("cell", "count"), [(nnx.LSTMCell, 8), (nnx.OptimizedLSTMCell, 2), (nnx.GRUCell, 2)])
def test_recurrent_cells(cell, count):
    model = built(lambda: cell(8, 8, rngs=nnx.Rngs(0)))
    assert not convert(model).skipped
    assert called(model, X[0] if cell is nnx.GRUCell else (X[0], X[0]), X[0]) == ["current"] * count


def project(x, w):
    return jnp.dot(x, w)


class Bare(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones((8, 8)))

    def __call__(self, x):
        return project(x, self.w[...])


class Table(nnx.Module):
    def __init__(self):
        self.positions = nnx.Param(jnp.ones((3, 8)))


class Ours(Bare):
    def __init__(self):
        self.einsum = linear()

    def other(self, x):
        return fp8jax.matmul(self.einsum(x), x)

    __call__ = other


class Rewritten(nnx.Linear):
    def __call__(self, x):
        return nnx.Linear.__call__(self, x)


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: nnx.LoRA(8, 2, 8, rngs=nnx.Rngs(0)), "holds lora_a, lora_b outside any stock layer"),
        (lambda: nnx.Embed(8, 8, rngs=nnx.Rngs(0)), "holds embedding outside any stock layer"),
        (lambda: nnx.ConvTranspose(8, 8, 3, rngs=nnx.Rngs(0)), "holds kernel outside any stock layer"),
        (Bare, "holds w outside any stock layer"),
        (Table, "holds positions outside any stock layer"),
        (lambda: linear(Rewritten), "Rewritten.__call__ does not go through super().__call__"),
        (lambda: linear(dot_general=functools.partial(jax.lax.dot_general)), "has its own dot_general"),
        (
            lambda: linear(dtype=jnp.complex64),
            "multiplies complex64, and only real floats of 16 bits or more are quantized",
        ),
    ],
)
def test_what_cannot_be_converted_is_reported(make, why):
    with pytest.warns(UserWarning, match="converted no layer"):
        report = convert(nnx.Dict(layer=nnx.eval_shape(make)))
    assert (report.converted, report.skipped) == ({}, {"layer": why})


def test_sublayers_and_our_own_ops_are_not_taken_for_bare_products():
    assert convert(built(Ours)).skipped == {}


@pytest.mark.parametrize(
    ("make", "recipes"),
    [(lambda: linear(Doubled), ["block"]), (lambda: linear(nnx.LoRALinear, lora_rank=2), ["block", None, None])],
)
def test_a_subclass_keeps_its_own_call(make, recipes):
    model, twin = built(make), built(make)
    stock = type(model)
    convert(model, "block")
    convert(twin, "block")
    assert isinstance(model, stock)
    assert type(model) is type(twin)
    assert called(model) == called(pickle.loads(pickle.dumps(model))) == recipes
    revert(model)
    assert type(model) is stock


def test_a_shared_layer_is_one_layer_under_either_path():
    layer = built(linear)
    model = nnx.Dict(first=layer, second=layer)
    assert convert(model, exclude="second").skipped == {"first": "excluded by 'second'"}
    (row,) = convert(model, "delayed", include="second")
    assert (row.path, row.why) == ("first", "converted; shared with second")
    assert model["first"] is model["second"]


def test_only_narrow_layers_are_flagged():
    model = nnx.eval_shape(lambda: nnx.Dict({f"to{n}": nnx.Linear(4096, n, rngs=nnx.Rngs(0)) for n in (256, 4096)}))
    assert {row.path: row.too_narrow for row in convert(model, "delayed", "*")} == {"to256": True, "to4096": False}
    assert isinstance(model["to256"].fp8_scales.get_value(), jax.ShapeDtypeStruct)


def test_a_stack_along_another_axis_cannot_have_state():
    stack = nnx.eval_shape(lambda: nnx.vmap(lambda _: linear(), out_axes=1)(jnp.arange(3)))
    with pytest.raises(ValueError, match=r"stacked along axes \(1,\).*out_axes=0"):
        convert(stack, "delayed")
    assert type(stack) is nnx.Linear
    assert convert(stack, "block").converted == {"": "block"}


def test_shardings_stay_and_state_is_placed_with_its_stack():
    stack = built(lambda: nnx.vmap(lambda _: linear())(jnp.arange(2)))
    sharding = jax.NamedSharding(explicit_mesh(stage=2, tensor=2), P("stage", None, "tensor"))
    stack.kernel.set_value(jax.device_put(stack.kernel[...], sharding))
    convert(stack, "delayed")
    assert stack.kernel[...].sharding == sharding
    assert stack.fp8_scales[...].sharding == sharding.update(spec=P("stage"))


def test_a_linen_model_is_sent_to_its_own_convert():
    with pytest.warns(UserWarning, match="converted no layer"):
        assert "Flax's other API" in convert(nnx.bridge.ToNNX(nn.Dense(8))).skipped[""]
    with pytest.raises(TypeError, match=r"fp8jax\.linen"):
        convert(nn.Dense(8))
