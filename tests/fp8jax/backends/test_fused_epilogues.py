"""Fused epilogues in layers: the tuning table switches them on, and the results stay what they were."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax._gpus import tuning
from fp8jax._perf import hlo
from fp8jax._transforms.squared_norm import with_squared_norm
from pallas_kernels import h100
from pallas_kernels.plans import Tiles
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import needs_mosaic, on_an_h100
from tests.pallas_kernels.test_in_place import is_torn

pytestmark = [needs_mosaic, pytest.mark.filterwarnings("ignore:On a CPU the mosaic backend")]
TILES = Tiles(128, 6, 1, 16)


def table(kind="cpu", *more):
    """With every epilogue, for every small shape."""
    shapes = ["x".join(map(str, shape)) for shape in itertools.product((128, 256, 512), repeat=3)]
    keys = [
        *more,
        "fast {} bfloat16 swiglu-amax",
        "fast {} bfloat16 swiglu-grad-amax",
        "fast {} float32 accumulate",
    ]
    tiles = {f"mosaic tensor {key.format(shape)}": TILES for key in keys for shape in shapes}
    return tuning.trying(tuning.Table(kind, {}, tiles))


def mlp(hidden=128, **options):
    return fp8jax.nnx.SwiGLU(128, hidden, norm=True, dtype=jnp.bfloat16, rngs=nnx.Rngs(0), **options)


def step(graph, policy=None):
    def loss(weights, x):
        call = jax.checkpoint(
            lambda weights, x: nnx.merge(graph, weights)(x), policy=policy and fp8jax.remat_policy(policy)
        )
        y = call(weights, x) if policy else nnx.merge(graph, weights)(x)
        return (y.astype(jnp.float32) ** 2).sum()

    return jax.jit(lambda total, weights, x: fp8jax.accumulate(jax.grad(loss))(total, weights, x))


def epilogues_in(function, *arguments):
    text = str(jax.make_jaxpr(function)(*arguments))
    return text.count("epilogue='swiglu"), text.count("epilogue='accumulate'")


@pytest.mark.parametrize(
    ("axes", "policy", "fused"),
    [({"x": 1}, "gemms", (2, 2)), ({"tensor": 2}, None, (2, 2)), ({"fsdp": 2}, None, (2, 0))],
    ids=str,
)
def test_the_gradients_stay_the_same(axes, policy, fused):
    tensor, fsdp = (name if name in axes else None for name in ("tensor", "fsdp"))
    layer = mlp(128 * axes.get("tensor", 1), backend="mosaic")
    with jax.set_mesh(explicit_mesh(**axes)):
        specs = {3: P(fsdp, None, tensor), 2: P(tensor, fsdp), 1: P()}
        graph, weights = nnx.split(layer)
        weights = jax.tree.map(lambda w: jax.device_put(w, specs[w.ndim]), weights)
        x = jax.device_put(gaussian(0, 2, 100, 128).astype(jnp.bfloat16), P(fsdp))
        assert epilogues_in(step(graph, policy), weights, weights, x) == (0, 0)
        expected = step(graph, policy)(weights, weights, x)
        with table():
            assert epilogues_in(step(graph, policy), weights, weights, x) == fused
            actual = step(graph, policy)(weights, weights, x)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 1e-6


@pytest.mark.parametrize(
    ("options", "axis_type", "fused"),
    [
        ({"fp8_residuals": True}, "Explicit", (1, 2)),
        ({"smooth": True}, "Explicit", (0, 1)),
        ({"recipe": "delayed"}, "Explicit", (0, 2)),
        ({"recipe": "block"}, "Explicit", (0, 0)),
        ({"backend": "xla"}, "Explicit", (0, 0)),
        ({"param_dtype": jnp.bfloat16}, "Explicit", (2, 0)),
        ({}, "Auto", (0, 0)),
    ],
    ids=str,
)
def test_where_an_epilogue_would_differ_there_is_none(options, axis_type, fused):
    graph, weights = nnx.split(mlp(**options))
    total = jax.tree.map(lambda w: w.astype(jnp.float32), weights)
    with jax.set_mesh(explicit_mesh(jax.sharding.AxisType[axis_type], x=2)), table():
        assert epilogues_in(step(graph), total, weights, jnp.ones((128, 128), jnp.bfloat16)) == fused


def test_a_backend_with_no_epilogues_takes_two_passes():
    (graph, weights), x = nnx.split(mlp()), gaussian(0, 128, 128).astype(jnp.bfloat16)
    with jax.set_mesh(explicit_mesh(x=1)):
        expected = step(graph)(weights, weights, x)
        with table():
            assert epilogues_in(step(graph), weights, weights, x) == (2, 2)
            actual = step(graph)(weights, weights, x)
            rows = fp8jax.explain(step(graph), weights, weights, x)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 1e-6
    assert [row.shape for row in rows] == [(128, 128, 256), (128, 128, 128)]


@on_an_h100
def test_no_pass_is_left_and_a_scan_copies_no_total():
    graph, weights = nnx.split(jax.vmap(lambda _: mlp(256))(jnp.arange(3)))

    def loss(weights, x):
        return jax.lax.scan(lambda x, w: (nnx.merge(graph, w)(x), None), x, weights)[0].astype(jnp.float32).sum()

    with table(h100.KIND):
        added, x = fp8jax.accumulate(jax.grad(loss)), jnp.ones((256, 128), jnp.bfloat16)
        text = h100.lower(added, weights, weights, x, donate_argnums=0).compile().as_text()
    found = hlo.instructions(text)
    names = [each.label.removesuffix("_mosaic_gpu") for each in found if each.opcode == "custom-call"]
    assert [names.count(f"fp8_gemm_fast_{name}") for name in ("swiglu_amax", "swiglu_grad_amax", "accumulate")] == [
        1,
        1,
        2,
    ]
    assert not [name for name in names if name.startswith("fp8_amax_swiglu")]
    passes = (each for each in found if each.opcode in ("copy", "fusion") and each.label != "dynamic_slice_fusion")
    assert not [each.name for each in passes if re.search(r"f32\[(1,)?3,(128,(512|2,256)|256,128)\]", each.shape)]
    assert list(is_torn(text)) == [False, False]


@pytest.mark.parametrize("backend", ["xla", "mosaic"])
def test_a_swiglu_that_its_gemm_casts_has_the_same_gradients_and_tallies(backend):
    graph, weights = nnx.split(mlp(backend="auto" if backend == "xla" else backend, recipe="delayed"))
    with jax.set_mesh(explicit_mesh(data=2 if backend == "xla" else 1)):
        x = jax.device_put(gaussian(0, 256, 128).astype(jnp.bfloat16), P("data"))
        zeros, plain = jax.tree.map(jnp.zeros_like, weights), step(graph)
        weights = fp8jax.update_state(weights, plain(zeros, weights, x))
        expected = plain(zeros, weights, x)
        with table("cpu", "fast {} bfloat16 swiglu-cast"):
            assert epilogues_in(step(graph), zeros, weights, x)[0] == 1
            actual = step(graph)(zeros, weights, x)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 1e-6
    np.testing.assert_allclose(jax.tree.leaves(fp8jax.health(actual)), jax.tree.leaves(fp8jax.health(expected)))


@pytest.mark.parametrize(("axes", "fused"), [({"tensor": 2}, 2), ({"fsdp": 2}, 0)], ids=str)
def test_the_norm_of_gradients_comes_from_their_gemms_where_those_are_whole(axes, fused):
    tensor, fsdp = (name if name in axes else None for name in ("tensor", "fsdp"))
    graph, weights = nnx.split(jax.vmap(lambda _: mlp(256))(jnp.arange(2)))

    def gradients(weights, x):
        def loss(weights):
            y, _ = jax.lax.scan(jax.checkpoint(lambda x, w: (x + nnx.merge(graph, w)(x), None)), x, weights)
            return y.astype(jnp.float32).sum()

        return jax.grad(loss)(weights), "anything"

    with jax.set_mesh(explicit_mesh(**axes)), table("cpu", "fast {} float32 squared-norm"):
        specs = {4: P(None, fsdp, None, tensor), 3: P(None, tensor, fsdp), 2: P()}
        weights = jax.tree.map(lambda w: jax.device_put(w, specs[w.ndim]), weights)
        x = jax.device_put(gaussian(0, 2, 128, 128).astype(jnp.bfloat16), P(fsdp))

        def normed(weights, x):
            (result, _), squares = with_squared_norm(gradients, weights, x)
            return result, squares

        assert str(jax.make_jaxpr(normed)(weights, x)).count("epilogue='squared-norm'") == fused
        result, squares = jax.jit(normed)(weights, x)
    assert squares == pytest.approx(sum(np.square(np.float64(x)).sum() for x in jax.tree.leaves(result)), rel=1e-5)
