import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.extend.core import Primitive, jaxprs_in_params
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax import autocast
from tests import oracle
from tests.fp8jax.passes import explicit_mesh, with_gradients
from tests.oracle import error, gaussian

X, W, DY = gaussian(0, 24, 32), gaussian(1, 32, 32, scale=0.2), gaussian(2, 24, 32)
STACK = gaussian(3, 3, 32, 32, scale=0.2)


def reasons(fn, *args):
    return [None if row.in_fp8 else row.why for row in fp8jax.explain(fn, *args)]


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def counted(fn, *args):
    return collections.Counter(eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(*args).jaxpr))


def results(fn, w, x=X):
    # DY is an argument, since XLA folds the cast of a constant with other arithmetic, which breaks ties the other way.
    return jax.tree.leaves(jax.jit(jax.value_and_grad(lambda w, x, dy: (fn(w, x) * dy).sum(), (0, 1)))(w, x, DY))


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block", "mxfp8"])
@pytest.mark.parametrize("stored_transposed", [False, True])
def test_a_matmul_gives_the_recipes_three_gemms(recipe, stored_transposed):
    x, w, dy = gaussian(0, 40, 160), gaussian(1, 160, 136), gaussian(2, 40, 136)
    fn = autocast(lambda w, x: (w @ x.T).T if stored_transposed else x @ w, recipe)
    actual = jax.jit(functools.partial(with_gradients, lambda x, w: fn(w.T if stored_transposed else w, x)))(x, w, dy)
    assert max(map(error, actual, oracle.three_gemms(x, w, dy, recipe))) < 1e-5


@pytest.mark.parametrize(
    "subscripts", ["bsd,dhk->bshk", "bshk,hkd->bsd", "bsd,hdk->hbsk", "ebd,edf->ebf", "bsd,fd->fsb", "d,df->f"]
)
@pytest.mark.parametrize("weight_first", [False, True])
def test_any_einsum_with_the_weight_on_either_side(subscripts, weight_first):
    sizes = {"b": 6, "s": 10, "d": 48, "h": 4, "k": 16, "e": 3, "f": 40}
    of_x, of_w, of_y = re.split(",|->", subscripts)
    x, w, dy = (gaussian(i, *map(sizes.get, axes)) for i, axes in enumerate((of_x, of_w, of_y)))

    def fn(w, x):
        return jnp.einsum(f"{of_w},{of_x}->{of_y}", w, x) if weight_first else jnp.einsum(subscripts, x, w)

    actual = jax.jit(functools.partial(with_gradients, autocast(fn)))(w, x, dy)
    for found, expected, limit in zip(actual, with_gradients(fn, w, x, dy), (0.05, 0.08, 0.08), strict=True):
        assert 0.01 < error(found, expected) < limit


def scanned(dot, w, x):
    return lax.scan(lambda x, w: (jnp.tanh(dot(x, w)), None), x, w)[0]


def with_a_rule(dot, w, x):
    layer = jax.custom_jvp(lambda x, w: dot(x, w))
    layer.defjvp(lambda primals, tangents: (dot(*primals), 2 * (tangents[0] @ primals[1] + primals[0] @ tangents[1])))
    return layer(x, w[0])


STRUCTURES = {
    "jit": lambda dot, w, x: jax.jit(dot)(x, w[1]),
    "scan": scanned,
    "scan over indices": lambda dot, w, x: lax.fori_loop(0, 3, lambda i, x: dot(x, w[i]), x),
    "carried weight": lambda dot, w, x: lax.scan(lambda c, _: ((dot(*c), c[1]), None), (x, w[0]), length=2)[0][0],
    "cond": lambda dot, w, x: lax.cond(x.sum() > 0, lambda: dot(x, w[0]), lambda: dot(x, w[1])),
    "checkpoint": lambda dot, w, x: jax.checkpoint(functools.partial(scanned, dot))(w, x),
    "vmap": lambda dot, w, x: jax.vmap(lambda x: dot(x, w[0]))(x.reshape(1, 24, 32))[0],
    "scaled and moved": lambda dot, w, x: dot(x, (0.5 * w).reshape(96, 32)[8:40].T),
    "lora": lambda dot, w, x: dot(x, w[0] + w[1][:, :4] @ w[2][:4]),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_each_structure_equals_our_ops_written_in_by_hand(name):
    plain, by_hand = (functools.partial(STRUCTURES[name], dot) for dot in (jnp.matmul, fp8jax.matmul))
    actual = results(autocast(plain), STACK)
    assert max(map(error, actual, results(by_hand, STACK))) < 1e-4
    assert error(actual[1], results(plain, STACK)[1]) > 0.01


def test_a_while_loop():
    def fn(dot, w, x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, dot(c[1], w)), (0, x))[1]

    actual = autocast(functools.partial(fn, jnp.matmul))(W, X)
    assert error(actual, fn(fp8jax.matmul, W, X)) < 1e-5


def test_a_custom_jvp_keeps_its_rule_in_fp8():
    fn = functools.partial(with_a_rule, jnp.matmul)
    _, dx, dw = oracle.three_gemms(X, STACK[0], 2 * DY, "current")
    _, found_dw, found_dx = results(autocast(fn), STACK)
    assert max(error(found_dx, dx), error(found_dw[0], dw)) < 1e-5
    assert reasons(autocast(fn), STACK, X) == [None]


def test_checkpoint_keeps_its_policy_and_names():
    def fn(policy, w, x):
        return jax.checkpoint(lambda x: jnp.sin(checkpoint_name(x @ w, "kept")), policy=policy)(x).sum()

    def gemms(policy):
        return counted(jax.value_and_grad(autocast(functools.partial(fn, policy)), (0, 1)), W, X)["fp8jax_gemm"]

    policies = jax.checkpoint_policies
    assert [gemms(p) for p in (None, policies.save_only_these_names("kept"), policies.dots_saveable)] == [4, 3, 3]


def test_inside_and_outside_of_vmap_and_grad():
    def loss(w, x):
        return jnp.sin(x @ w).sum()

    xs = X.reshape(3, 8, 32)
    each = jax.vmap(jax.grad(autocast(loss)), (None, 0))(W, xs)
    assert 0.01 < error(each, jax.vmap(jax.grad(loss), (None, 0))(W, xs)) < 0.1
    assert reasons(autocast(jax.vmap(loss)), STACK, xs) == [None]
    assert reasons(jax.vmap(autocast(loss)), STACK, xs) == [None]
    forward, backward = reasons(autocast(jax.grad(loss)), W, X)
    assert forward is None
    assert "write grad(autocast(fn))" in backward


def test_a_convolution():
    x, w = gaussian(0, 2, 8, 8, 16), gaussian(1, 3, 3, 16, 8)
    options = {"window_strides": (1, 2), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    actual = autocast(lambda w, x: lax.conv_general_dilated(x, w, **options))(w, x)
    assert error(actual, fp8jax.conv_general_dilated(x, w, **options)) < 1e-6
    assert 0.01 < error(actual, lax.conv_general_dilated(x, w, **options)) < 0.05


def test_what_is_left_alone_is_exact_and_has_its_reason():
    sealed = jax.custom_vjp(jnp.matmul)
    sealed.defvjp(lambda x, w: (x @ w, None), lambda _, dy: (None, None))

    def kernel(x, w, y):
        y[...] = x[...] @ w[...]

    def fn(p, x, tokens):
        return x @ p["w"], [
            x @ x.T,
            jnp.matmul(x, p["router"], precision="highest"),
            p["table"][tokens] @ p["table"].T,
            jnp.einsum("i,j->ij", 4097.0 + tokens, p["frequencies"]),
            tokens @ p["counts"],
            sealed(x, p["w"]),
            pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, p["w"]),
            lax.custom_linear_solve(lambda v: v @ p["w"], x, lambda _, b: b),
        ]

    params = {"w": W, "router": W, "table": W, "frequencies": W[0], "counts": np.arange(24)}
    args = params, X, np.arange(24)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(autocast(fn))(*args)[1], jax.jit(fn)(*args)[1])
    assert list(dict.fromkeys(reasons(autocast(fn), *args))) == [
        None,
        "activation × activation",
        "asks for Precision.HIGHEST; to convert it, name it in include=",
        "a table that is also gathered from",
        "a contraction of 1, shorter than 16",
        "multiplies integers, and only real floats of 16 bits or more are quantized",
        "inside a custom_vjp",
        "inside a Pallas kernel",
        "inside custom_linear_solve",
    ]


def test_an_unknown_primitive_that_holds_a_jaxpr_stays_whole():
    call_p = Primitive("someones_call")
    call_p.def_impl(lambda *args, body: jax.core.eval_jaxpr(body.jaxpr, [], *args)[0])
    call_p.def_abstract_eval(lambda *args, body: body.out_avals[0])
    fn = autocast(lambda w, x: (x @ w, call_p.bind(x, w, body=jax.make_jaxpr(jnp.matmul)(x, w))))
    np.testing.assert_array_equal(fn(W, X)[1], jnp.matmul(X, W))
    assert reasons(fn, W, X) == [None, "inside someones_call"]


def test_a_weight_is_known_by_its_origin_and_not_by_its_shape():
    shared = jax.jit(jnp.matmul)  # One jaxpr, which gets a weight at one call and none at the next.

    def fn(x, w):
        return shared(x, w), shared(x, x), shared(w, x), (x @ w) @ x

    assert reasons(autocast(fn, weights=1), W, W) == [
        None,
        "activation × activation",
        None,
        None,
        "activation × activation",
    ]
    assert reasons(autocast(lambda a, x, b: x @ a @ b, weights=(0, -1)), W, X, W) == [None, None]


def test_patterns_choose_weights_and_recipes():
    params = {"layers": [{"up": W, "down": W}] * 2, "head": W}

    def fn(p, x):
        return functools.reduce(lambda x, layer: x @ layer["up"] @ layer["down"], p["layers"], x) @ p["head"]

    def recipes(*args, **options):
        return {row.name: row.recipe for row in fp8jax.explain(autocast(fn, *args, **options), params, X) if row.recipe}

    assert list(recipes(include="layers/*/up")) == ["layers/0/up", "layers/1/up"]
    assert recipes({"down": "block", "*": "rowwise"}, exclude=["layers/0", re.compile("^head")]) == {
        "layers/1/up": "rowwise",
        "layers/1/down": "block",
    }


def test_an_activation_is_cast_once_and_a_weight_straight_from_float32():
    def fn(w, x):
        w = w.astype(jnp.bfloat16)

        def layer(x, w):
            return sum(x.astype(jnp.bfloat16) @ w[i] for i in range(3)).astype(x.dtype), None

        return lax.scan(layer, x, w)[0]

    found = list(equations(jax.make_jaxpr(jax.grad(lambda *a: autocast(fn)(*a).sum()))(STACK[None], X).jaxpr))
    casts = collections.Counter(str(eqn.invars[0].aval) for eqn in found if eqn.primitive.name == "fp8jax_cast")
    assert casts == {"float32[32,32]": 3, "float32[24,32]": 1 + 3}  # x and three gradients, each rounded in its cast


def test_keys_effects_donation_and_other_arguments_stay_as_they_were():
    seen = []

    def fn(w, x, key, mode, *, rate):
        jax.debug.callback(lambda: seen.append(mode), ordered=True)
        return jax.jit(jnp.matmul, donate_argnums=0)(x + 1, w), jax.random.bernoulli(key, rate, (64,)), mode

    args = W, X, jax.random.key(0), "train"
    (_, mask, mode), expected = autocast(fn)(*args, rate=0.5), fn(*args, rate=0.5)
    jax.effects_barrier()
    np.testing.assert_array_equal(mask, expected[1])
    assert seen == [mode, "train"]
    jaxpr = jax.make_jaxpr(lambda: autocast(fn)(*args, rate=0.5)[0])().jaxpr
    assert (True, False) in [eqn.params.get("donated_invars") for eqn in equations(jaxpr)]


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_meshes_equal_one_device(kind):
    mesh = explicit_mesh(AxisType.Auto if kind == "auto" else AxisType.Explicit, data=2, tensor=2)

    def fn(w, x):
        return jnp.tanh(x @ w[0]) * (x @ w[1])

    def sharded(w, x):
        if kind == "shard_map":
            return jax.shard_map(fn, in_specs=(P(None, None, "tensor"), P("data")), out_specs=P("data", "tensor"))(w, x)
        return fn(w, lax.with_sharding_constraint(x, P("data")) if kind == "auto" else x)

    recipe = fp8jax.RowwiseScaling(high_precision=("dgrad", "wgrad")) if kind == "shard_map" else "current"
    expected = results(autocast(fn, recipe), STACK)
    with jax.set_mesh(mesh):
        w, x = (
            jax.device_put(a, NamedSharding(mesh, s)) for a, s in ((STACK, P(None, None, "tensor")), (X, P("data")))
        )
        assert reasons(autocast(sharded, recipe), w, x) == [None, None]
        assert max(map(error, results(autocast(sharded, recipe), w, x), expected)) < 1e-4


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_inside_auto_axes(recipe):
    def fn(wrap, w, x):
        return wrap(jnp.matmul)(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)).astype(jnp.float32)

    def found(wrap, w, x):
        f = autocast(functools.partial(fn, wrap), recipe, health=True)
        return results(functools.partial(f, fp8_state=jax.jit(f.init)(w, x)), w, x)

    w = W.astype(jnp.bfloat16).astype(np.float32)  # So it is the same whether or not its cast is skipped.
    expected = found(lambda dot: dot, w, X)
    with jax.set_mesh(explicit_mesh(AxisType.Explicit, data=2)):
        sharded = jax.device_put((w, X), P("data"))
        actual = found(functools.partial(jax.sharding.auto_axes, out_sharding=P("data")), *sharded)
    assert max(map(error, actual, expected)) < 0.005


def test_patterns_that_match_no_weight_match_named_scopes():
    def fn(w, x):
        for name, layer in zip(("body", "body", "head"), w, strict=True):
            with jax.named_scope(name):
                x = jax.vmap(jax.jit(functools.partial(jnp.einsum, "df,d->f")), (None, 0))(layer, x)
        return x

    assert reasons(autocast(fn, exclude="head"), list(STACK), X) == [None, None, "excluded by 'head'"]
    assert reasons(autocast(fn, include="body", exclude="0"), list(STACK), X) == [
        "excluded by '0'",
        None,
        "not included",
    ]


@pytest.mark.parametrize(("first", "last", "reverse"), [(1, 0, False), (1, 1, False), (0, 2, True), (2, 2, False)])
def test_the_ends_of_a_scanned_stack_stay_as_they_were(first, last, reverse):
    def fn(w, x):
        y, ys = lax.scan(lambda x, w: (jnp.tanh(x @ w),) * 2, x, w, reverse=reverse)
        return y + ys[0] - 2 * ys[1]

    def by_hand(w, x):
        ys = {}
        for count, i in enumerate([2, 1, 0] if reverse else [0, 1, 2]):
            x = ys[i] = jnp.tanh((fp8jax.matmul if first <= count < 3 - last else jnp.matmul)(x, w[i]))
        return x + ys[0] - 2 * ys[1]

    f = autocast(fn, keep_first=first, keep_last=last)
    assert max(map(error, results(f, STACK), results(by_hand, STACK))) < 1e-4
    assert fp8jax.explain(f, STACK, X).fp8_share == pytest.approx(max(3 - first - last, 0) / 3)


def test_explain_counts_only_the_backward_gemms_that_run():
    def loss(p, x):
        return jnp.sin(x @ p["first"] @ p["kept"]).sum()

    step = jax.grad(autocast(loss, exclude="kept"))
    # The first layer has no dgrad, so two of the five GEMMs are ours.
    assert fp8jax.explain(step, {"first": W, "kept": W}, X).fp8_share == pytest.approx(2 / 5)


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({"include": "layer/w"}, ({"w": W}, X), "'layer/w' matches no"),
        ({"exclude": "head"}, ({"w": W}, X), "'head' matches no"),
        ({"weights": 2}, ({"w": W}, X, "train"), r"argument 2 holds no arrays.*are \[0, 1\]"),
        ({"weights": 3}, ({"w": W}, X), "argument 3 was not given by position"),
        ({}, ({"w": W[:8]}, X[:, :8]), "no matmul to convert.*a contraction of 8"),
        ({"recipe": "delayed"}, ({"w": W}, X), r"needs state.*f.init\(\*args\)"),
        ({"keep_last": 1}, ({"w": W}, X), "scans over no weight.*exclude="),
        ({"keep_first": -1}, (), "numbers of layers"),
    ],
)
def test_mistakes_name_their_cause_and_fix(options, args, message):
    with pytest.raises(ValueError, match=message):
        autocast(lambda p, x, *_: x @ p["w"], **options)(*args)
