import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training.train_state import TrainState

import fp8jax
from fp8jax.linen import convert, report, revert
from tests.fp8jax.models import assert_trees_equal, initialized, newest_amax, quick_jit, recipes_in, recorded
from tests.oracle import error, gaussian

X = gaussian(0, 2, 3, 8)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8)(nn.LayerNorm()(x))


class Net(nn.Module):
    head: nn.Module

    def setup(self):
        self.encoder, self.attention = Encoder(), nn.MultiHeadDotProductAttention(2)

    def encode(self, x):
        return self.encoder(x)

    def __call__(self, x):
        return self.head(self.attention(self.encode(x)))


NET = Net(nn.Dense(4))


@pytest.mark.parametrize("recipe", ["block", "delayed"])
def test_the_report_is_what_runs(recipe):
    model = convert(NET, recipe, exclude="head")
    rows = report(model, X)
    assert sorted(rows.converted) == [
        *(f"attention/{name}" for name in ("key", "out", "query", "value")),
        "encoder/Dense_0",
    ]
    assert rows.skipped == {"attention": "attention scores stay in 16 or 32 bits", "head": "excluded by 'head'"}
    variables = initialized(model, X, recipe=recipe)
    assert recipes_in(model.apply, variables, X) == [recipe] * 4 + [None, None, recipe, None]
    assert jax.tree.map(np.shape, variables["params"]) == jax.tree.map(np.shape, initialized(NET, X)["params"])
    if recipe == "delayed":
        assert sorted(fp8jax.health(variables)) == sorted(rows.converted)
    else:
        with pytest.raises(ValueError, match="no scale state"):
            fp8jax.health(variables)


def test_init_draws_the_same_parameters():
    def both(key):
        return [model.init(key, X)["params"] for model in (convert(Encoder(), "delayed"), Encoder())]

    assert_trees_equal(*quick_jit(both)(jax.random.key(0)))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, variables: model.apply(variables, X, method="encode"),
        lambda model, variables: model.apply(variables, X, method=model.encode),
        lambda model, variables: model.apply(variables, X, method=Net.encode),
        lambda model, variables: model.apply(variables, method=lambda net: net.encoder(X)),
        lambda model, variables: model.bind(variables).encoder(X),
        lambda model, variables: model.bind(variables).head(X),
        lambda model, variables: nn.apply(Net.encode, model)(variables, X),
        lambda model, variables: pickle.loads(pickle.dumps(model)).apply(variables, X, method="encode"),
    ],
)
def test_every_way_in_is_converted(call):
    model = convert(Net(nn.Dense(4, kernel_init=nn.initializers.zeros)), "delayed", exclude="attention")
    assert recipes_in(functools.partial(call, model), initialized(model, X, recipe="delayed")) == ["delayed"]


@pytest.mark.parametrize("lift", [nn.remat, nn.jit])
def test_lifted_classes_convert_and_leave_the_stock_model_alone(lift):
    lifted = lift(Encoder)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return lifted()(x)

    for stock in (lifted(), Outer(), nn.Sequential([lifted()])):
        variables = initialized(stock, X)
        runs = [recipes_in(model.apply, variables, X) for model in (stock, convert(stock, "block"), stock)]
        assert runs == [[None], ["block"], [None]]


def test_a_converted_module_inside_another():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(convert(Encoder(), "delayed")(x))

    assert report(Outer(), X).converted == {"Encoder_0/Dense_0": "delayed"}
    model = convert(Outer(), "block", health=True)
    assert report(model, X).converted == {"Encoder_0/Dense_0": "delayed", "Dense_0": "block"}
    assert sorted(
        fp8jax.health(
            jax.tree.map(
                lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(model.init, jax.random.key(0), X)
            )
        )
    ) == ["Dense_0", "Encoder_0/Dense_0"]


def test_converting_twice_and_reverting():
    once = convert(NET, "block", include="head")
    assert convert(once, "block", include="head") == once == convert(NET, "block", include="head")
    assert len({once, convert(NET, "block", include="head"), NET}) == 2
    assert report(convert(once, "rowwise", include="encoder"), X).converted == {
        "head": "block",
        "encoder/Dense_0": "rowwise",
    }
    assert isinstance(once, Net)
    assert revert(once) == NET


def test_a_pattern_with_no_match_is_refused_by_init_and_by_apply():
    model = convert(NET, include="decoder")
    with pytest.raises(ValueError, match=r"'decoder' matches no layer.*encoder/Dense_0.*head"):
        initialized(model, X)
    variables = initialized(NET, X)
    with pytest.raises(ValueError, match="'decoder' matches no layer"):
        jax.eval_shape(model.apply, variables, X)
    encode = functools.partial(convert(NET, include="head", exclude="LayerNorm_0").apply, method="encode")
    assert recipes_in(encode, variables, X) == [None]


@pytest.mark.parametrize(
    ("layer", "path", "why"),
    [
        (nn.ConvTranspose(8, (3,)), "layers_0", "holds kernel outside any stock layer"),
        (nn.Dense(8, dot_general=functools.partial(jax.lax.dot_general)), "layers_0", "has its own dot_general"),
    ],
)
def test_what_cannot_be_converted_is_reported_and_warned_of(layer, path, why, recwarn):
    model = nn.Sequential([layer])
    assert report(convert(model), X).skipped == {path: why}
    initialized(convert(model, exclude=path), X)
    assert not [warning for warning in recwarn if "fp8jax" in str(warning.message)]
    with pytest.warns(UserWarning, match=f"cannot convert.*{path} .{why}"):
        initialized(convert(model), X)


def test_the_kernels_of_a_cell_that_multiplies_by_itself_are_reported_and_warned_of(recwarn):
    model, why = nn.RNN(nn.OptimizedLSTMCell(8)), "holds kernel outside any stock layer"
    assert report(convert(model), X).skipped == {f"cell/{side}{gate}": why for side in "ih" for gate in "ifgo"}
    initialized(convert(model, exclude="cell"), X)
    assert not [warning for warning in recwarn if "fp8jax" in str(warning.message)]
    with pytest.warns(UserWarning, match=f"cannot convert.*cell/ii .{why}"):
        initialized(convert(model), X)


def test_a_subclass_keeps_its_own_call():
    class Mixed(nn.Dense):
        @nn.compact
        def __call__(self, x):
            return super().__call__(x) @ self.param("mix", nn.initializers.ones, (8, 8))

    (row,) = report(convert(Mixed(8)), X)
    assert (row.recipe, row.why) == ("current", "converted, but holds mix outside any stock layer")


@pytest.mark.parametrize(("cell", "count"), [(nn.LSTMCell, 8), (nn.GRUCell, 6)])
def test_an_rnn_shares_its_state_over_time(cell, count):
    model = convert(nn.RNN(cell(8)), "delayed")
    variables = initialized(model, X, recipe="delayed")
    assert [leaf.ndim for leaf in jax.tree.leaves(variables["fp8_scales"])] == [2] * count
    assert recipes_in(model.apply, variables, X) == ["delayed"] * count


class Layers(nn.Module):
    """Two layers stacked on axis 1, with annotated kernels, as large models have them."""

    @nn.compact
    def __call__(self, xs):
        def step(layer, carry, x):
            return carry, layer(x)

        options = {"variable_axes": {"params": 1}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
        layer = nn.remat(nn.Dense)(8, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("in", "out")))
        return nn.scan(step, split_rngs={"params": True}, **options)(layer, None, xs)[1]


def test_train_state_advances_the_history_of_each_scanned_layer_once_a_step():
    model = convert(Layers(), fp8jax.DelayedScaling(history_len=64))
    steps = gaussian(0, 40, 2, 32, 8) * (1.3 ** (np.arange(40, dtype=np.float32) % 4))[:, None, None, None]
    steps[:, 1] /= 2
    target, variables = gaussian(1, 8, 8), initialized(model, steps[0], recipe=fp8jax.DelayedScaling(history_len=64))
    state = TrainState.create(apply_fn=model.apply, params=variables, tx=fp8jax.optim.with_scales(optax.sgd(2.0)))

    @quick_jit
    def step(state, xs):
        return state.apply_gradients(
            grads=jax.grad(lambda v: jnp.mean((state.apply_fn(v, xs) - xs @ target) ** 2))(state.params)
        )

    state = functools.reduce(step, steps, state.replace(step=np.int32(0)))
    (scales,) = jax.tree.leaves(state.params["fp8_scales"])
    history = fp8jax.ScaleState(scales, fp8jax.DelayedScaling()).amax_history
    np.testing.assert_array_equal(
        history[:, 0], np.pad(recorded(np.abs(steps).max((2, 3))).T[:, ::-1], [(0, 0), (0, 24)])
    )
    assert (newest_amax(scales) > 0).all()
    (layer,) = state.params["params"].values()
    assert layer["kernel"].names == ("in", "layers", "out")
    assert error(layer["kernel"].value, np.stack([target] * 2, axis=1)) < 0.05


def test_other_collections_and_random_streams_pass_through():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(use_running_average=False)(x)))

    model = convert(Noisy(), fp8jax.DelayedScaling().without_fp8())
    variables = initialized(model, X, recipe="delayed")

    def both(variables, key):
        return [m.apply(variables, X, rngs={"dropout": key}, mutable=["batch_stats"]) for m in (model, Noisy())]

    assert_trees_equal(*quick_jit(both)(variables, jax.random.key(0)))


def test_bad_arguments():
    with pytest.raises(TypeError, match="instance of a Linen module"):
        convert(Encoder)
    with pytest.raises(ValueError, match="Unknown recipe 'fp8'"):
        convert(Encoder(), "fp8")
