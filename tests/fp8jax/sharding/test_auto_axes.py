"""Meshes whose shardings XLA finds as it compiles: what pjit, MaxText and Levanter use."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax._perf import hlo
from pallas_kernels import h100
from tests.fp8jax.ops.test_fused import errors, mlp, results
from tests.fp8jax.passes import RECIPES, explicit_mesh, observe, state_for, with_gradients
from tests.fp8jax.sharding.test_explicit_axes import ARGS, BATCH, LAYOUTS, specs_over
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import needs_mosaic

MESH = explicit_mesh(AxisType.Auto, data=2, fsdp=2, tensor=2)


def passes(recipe, **options):
    return functools.partial(
        with_gradients, functools.partial(fp8jax.matmul, recipe=recipe, state=state_for(recipe), **options)
    )


def sharded(function, specs, mesh=MESH):
    """The shardings are named nowhere but here, so nothing knows of them while `function` is traced."""
    x, w, y = (NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(function, in_shardings=(x, w, y), out_shardings=(y, x, w))


def assert_equals_one_device(actual, function, args):
    assert max(map(error, actual, jax.jit(function)(*args))) < 1e-5


def large_gathers(text):
    """The dtype of each gathered array that is more than scales."""
    gathers = [i for i in hlo.instructions(text) if re.fullmatch("all-gather(-done)?", i.opcode)]
    arrays = [array for gather in gathers for array in re.findall(r"(\w+)\[([\d,]+)\]", gather.shape)]
    return [dtype for dtype, shape in arrays if math.prod(map(int, shape.split(","))) > 2048]


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [*((recipe, "columns") for recipe in (*RECIPES, "bf16")), ("current", "rows"), ("block", "rows")],
)
def test_fsdp_with_tensor_and_sequence_parallelism_equals_one_device(recipe, layout):
    compiled = sharded(passes(recipe), LAYOUTS[layout]).lower(*ARGS).compile()
    assert_equals_one_device(compiled(*ARGS), passes(recipe), ARGS)
    if recipe in ("current", "block"):
        assert large_gathers(compiled.as_text()) == ["u8"] * 4


def test_devices_can_sum_a_weights_gradient_in_bfloat16():
    narrow = passes(fp8jax.CurrentScaling(reduction_dtype="bfloat16"))
    y, dx, dw = sharded(narrow, (P("fsdp"), P("fsdp"), P("fsdp")))(*ARGS)
    expected = jax.jit(passes("current"))(*ARGS)
    assert max(error(y, expected[0]), error(dx, expected[1])) < 1e-5
    assert dw.dtype == jnp.float32
    np.testing.assert_array_equal(dw, dw.astype(jnp.bfloat16).astype(jnp.float32))
    assert error(dw, expected[2]) < 2**-8
    np.testing.assert_array_equal(jax.jit(narrow)(*ARGS)[2], expected[2])  # One device sums nothing.
    with pytest.raises(ValueError, match="reduction_dtype must be bfloat16 or None"):
        fp8jax.CurrentScaling(reduction_dtype="float16")


@settings(max_examples=10)
@given(specs=st.tuples(specs_over(3), specs_over(2), specs_over(3)), recipe=st.sampled_from(["current", "mxfp8"]))
def test_any_sharding_equals_one_device(specs, recipe):
    args = gaussian(0, 8, 16, 64), gaussian(1, 64, 40), gaussian(2, 8, 16, 40)  # Some shards would split a block.
    assert_equals_one_device(sharded(passes(recipe), specs)(*args), passes(recipe), args)


@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_a_mesh_of_six_devices_in_any_order(shape):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[4, 0, 2, 5, 1, 3]].reshape(shape), ("a", "b"))
    args = gaussian(0, 12, 36), gaussian(1, 36, 24), gaussian(2, 12, 24)
    run = sharded(passes("rowwise"), (P(("b", "a")), P("a", "b"), P("b", "a")), mesh)
    assert_equals_one_device(run(*args), passes("rowwise"), args)


def test_batch_axes_and_per_example_gradients():
    x, w, dy = gaussian(0, 4, 8, 16), gaussian(1, 4, 16, 24), gaussian(2, 4, 8, 24)
    specs = P("data", "fsdp"), P("data", "fsdp", "tensor"), P("data", None, "tensor")
    assert_equals_one_device(sharded(passes("current"), specs)(x, w, dy), passes("current"), (x, w, dy))
    each = jax.vmap(passes("current"), (0, None, 0))
    placed = [jax.device_put(a, NamedSharding(MESH, P(BATCH))) for a in (x, w[0], dy)]
    assert_equals_one_device(jax.jit(each)(*placed), each, (x, w[0], dy))


def test_health_counts_every_element_once():
    x, w, dy = (np.where(np.abs(a) < 0.1, 1e-12, a) for a in ARGS)
    placed = [jax.device_put(a, NamedSharding(MESH, spec)) for a, spec in zip((x, w, dy), LAYOUTS["rows"], strict=True)]
    actual, expected = (fp8jax.health(observe(*args, fp8jax.init_state())[-1]) for args in (placed, (x, w, dy)))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_allclose(actual.flushed, [(a == np.float32(1e-12)).mean() for a in (x, w, dy)], rtol=0.01)


@pytest.mark.parametrize("options", [{"recipe": "current", "smooth": True}, {"recipe": "block", "fp8_residuals": True}])
def test_the_fused_mlp_equals_one_device(options):
    layer, x = mlp(256, 256, norm=True, **options), gaussian(0, 4, 256, 256)
    expected = results(layer, x)
    with jax.set_mesh(MESH):
        for kernel, spec in (
            (layer.gate_up.kernel, P("fsdp", None, "tensor")),
            (layer.down.kernel, P("tensor", "fsdp")),
        ):
            kernel.set_value(jax.device_put(kernel[...], spec))
        actual = results(layer, jax.device_put(x, P(BATCH)), lambda layer, x: fp8jax.nnx.prepare(layer)(x))
    assert max(errors(actual, expected)) < 5e-3


def test_explicit_and_auto_axes_in_one_mesh():
    mesh = jax.make_mesh((2, 2), ("data", "tensor"), (AxisType.Explicit, AxisType.Auto), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        args = map(jax.device_put, ARGS, (P("data"), P("data", "tensor"), P("data")))
        compiled = jax.jit(passes("block")).lower(*(args := list(args))).compile()
        actual = compiled(*args)
    assert_equals_one_device(actual, passes("block"), ARGS)
    assert large_gathers(compiled.as_text()) == ["u8"] * 2


def test_auto_axes_inside_a_shard_map_take_xla_and_say_why():
    specs = {"in_specs": (P("data"), P(), P("data")), "out_specs": (P("data"), P("data"), P())}
    run = functools.partial(jax.shard_map, mesh=MESH, axis_names={"data"}, **specs)
    assert_equals_one_device(jax.jit(run(passes("block")))(*ARGS), passes("block"), ARGS)
    (row,) = fp8jax.explain(run(passes("block")), *ARGS, target="h100")
    assert (row.backend, row.tensor_cores) == ("xla", False)
    assert "inside a shard_map" in row.why


@pytest.mark.filterwarnings("ignore:On a CPU")
@needs_mosaic
def test_interpreted_kernels_give_one_device_s_result():
    args = gaussian(0, 128, 128), gaussian(1, 128, 128)
    matmul = functools.partial(fp8jax.matmul, backend="mosaic")
    assert error(jax.jit(matmul, in_shardings=NamedSharding(MESH, P(BATCH)))(*args), fp8jax.matmul(*args)) < 1e-5


def test_a_sharded_program_can_be_exported_and_lowered_for_an_abstract_mesh():
    exported = jax.export.export(sharded(passes("current"), LAYOUTS["columns"]))(*ARGS)
    placed = [jax.device_put(a, NamedSharding(MESH, spec)) for a, spec in zip(ARGS, LAYOUTS["columns"], strict=True)]
    assert_equals_one_device(exported.call(*placed), passes("current"), ARGS)
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(MESH.abstract_mesh, P())) for a in ARGS]
    assert "fp8jax" in jax.jit(passes("current")).trace(*shapes).lower(lowering_platforms=("cpu",)).as_text()


@needs_mosaic
@pytest.mark.h100_compile
@pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)
@pytest.mark.parametrize(
    ("recipe", "shape", "up", "down", "gathers"),
    [
        ("delayed", (8, 1), P(), P(), 0),
        ("block", (8, 1), P("fsdp"), P(None, "fsdp"), 4),
        ("current", (2, 4), P("fsdp", "tensor"), P("tensor", "fsdp"), 4),
    ],
    ids=["data", "fsdp", "tensor"],
)
def test_eight_h100s_run_our_kernels_on_their_own_tokens(recipe, shape, up, down, gathers):
    tokens, width, hidden = 3072, 1024, 4096  # There are fewer tokens than a weight has columns.
    matmul = functools.partial(fp8jax.matmul, recipe=recipe, state=state_for(recipe), preferred_element_type="bfloat16")

    def loss(x, up, down):
        return (matmul(nnx.gelu(matmul(x, up)), down).astype(jnp.float32) ** 2).sum()

    mesh = h100.mesh(shape, ("fsdp", "tensor"), AxisType.Auto)
    shardings = tuple(NamedSharding(mesh, spec) for spec in (P("fsdp"), up, down))
    shapes = map(jax.ShapeDtypeStruct, [(tokens, width), (width, hidden), (hidden, width)], ["bfloat16", "f4", "f4"])
    step = jax.jit(jax.grad(loss, (0, 1, 2)), in_shardings=shardings, out_shardings=shardings)
    text = step.lower(*shapes).compile().as_text()
    found = hlo.instructions(text)
    assert [i.label[:8] for i in found if i.opcode == "custom-call" and "gemm" in i.label] == ["fp8_gemm"] * 6
    assert not [i for i in found if i.opcode in ("dot", "all-to-all") or re.search(rf"\b{tokens}\b", i.shape)]
    assert set(large_gathers(text)) <= {"u8"}
    assert large_gathers(text).count("u8") == gathers
