import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fp8jax
from tests.fp8jax.passes import RECIPES, assert_right, explicit_mesh, observe, operands, three_gemms
from tests.oracle import error, gaussian

MESH = explicit_mesh(data=2, fsdp=2, tensor=2)
BATCH = ("data", "fsdp")
LAYOUTS = {  # x [batch, sequence, k], w, y
    "columns": (P(BATCH, "tensor", None), P("fsdp", "tensor"), P(BATCH, None, "tensor")),
    "rows": (P(BATCH, None, "tensor"), P("tensor", "fsdp"), P(BATCH, "tensor", None)),
}
ARGS = gaussian(0, 4, 256, 256), gaussian(1, 256, 256), gaussian(2, 4, 256, 256)


def placed(args, specs):
    return [jax.device_put(a, jax.NamedSharding(MESH, spec)) for a, spec in zip(args, specs, strict=True)]


@pytest.mark.parametrize("recipe", [*RECIPES, "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fsdp_with_tensor_and_sequence_parallelism_equals_one_device(recipe, layout):
    specs = LAYOUTS[layout]
    with jax.set_mesh(MESH):
        results = three_gemms(*placed(ARGS, specs), recipe, out_sharding=specs[2])
    assert [result.sharding.spec for result in results] == [specs[2], *specs[:2]]
    for actual, expected in zip(results, three_gemms(*ARGS, recipe), strict=True):
        assert error(actual, expected) < 1e-5


def specs_over(ndim):
    def spec(order, places):
        return P(*(tuple(axis for axis, at in zip(order, places, strict=True) if at == i) or None for i in range(ndim)))

    return st.builds(spec, st.permutations(MESH.axis_names), st.tuples(*[st.integers(0, ndim)] * 3))


@given(specs=st.tuples(specs_over(3), specs_over(2), specs_over(3)), recipe=st.sampled_from(["current", "rowwise"]))
def test_any_sharding_equals_one_device(specs, recipe):
    args = gaussian(0, 8, 8, 16), gaussian(1, 16, 24), gaussian(2, 8, 8, 24)
    with jax.set_mesh(MESH):
        results = three_gemms(*placed(args, specs), recipe, out_sharding=specs[2])
    for actual, expected in zip(results, three_gemms(*args, recipe), strict=True):
        assert error(actual, expected) < 1e-5


@given(specs=st.tuples(specs_over(3), specs_over(3)))
def test_a_batched_product_needs_no_out_sharding_and_no_mesh_in_context(specs):
    args = gaussian(0, 8, 8, 16), gaussian(1, 8, 16, 24)
    assert error(fp8jax.matmul(*placed(args, specs)), fp8jax.matmul(*args)) < 1e-5


@pytest.mark.parametrize("recipe", ["block", "mxfp8"])
def test_shards_that_would_split_a_block(recipe):
    args, specs = operands(48, 200, 72), (P(BATCH, None), P("fsdp", "tensor"), P(BATCH, "tensor"))
    with jax.set_mesh(MESH):
        assert_right(three_gemms(*placed(args, specs), recipe), *args)


@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_operands_are_gathered_as_bytes_and_again_for_the_backward_pass(recipe):
    with jax.set_mesh(MESH):
        text = three_gemms.lower(*placed(ARGS, LAYOUTS["columns"]), recipe).compile().as_text()
    gathers = re.findall(r"= (\w+)\[([\d,]*)\]\S* all-gather", text)
    assert [dtype for dtype, shape in gathers if np.prod(list(map(int, shape.split(",")))) > 1024] == ["u8"] * 4


def test_prepared_and_quantized_weights_on_a_mesh():
    x, w, _ = placed(ARGS, LAYOUTS["columns"])
    with jax.set_mesh(MESH):
        expected = fp8jax.matmul(x, w, recipe="block")
        for weight in (fp8jax.prepare(w, "block"), fp8jax.quantize(w, block=(128, 128), pow2=True)):
            np.testing.assert_array_equal(fp8jax.matmul(x, weight, recipe="block"), expected)


def uneven_shards():
    x, w, dy = operands(48, 32, 16)
    x = np.concatenate(
        [part / np.abs(part).max() * amax for part, amax in zip(np.split(x, 4), (1, 2, 3, 100), strict=True)]
    )
    return x, w, dy


def observe_on_four_devices(kind, x, w, dy, state):
    mesh = explicit_mesh(AxisType.Explicit if kind == "explicit" else AxisType.Auto, data=4)
    rows, whole = P("data"), P()

    def step(x, w, dy, state):
        y, dx, dw, observed = observe(x, w, dy, state)
        if kind == "unchecked":
            return y, dx, jax.lax.psum(dw, "data"), fp8jax.update_state(state, observed, axis_name="data")
        return y, dx, dw, fp8jax.update_state(state, observed)

    if kind in ("shard_map", "unchecked"):
        specs = (rows, whole, rows, whole), (rows, rows, whole, whole)
        step = jax.shard_map(step, in_specs=specs[0], out_specs=specs[1], check_vma=kind == "shard_map")
    with jax.set_mesh(mesh):
        return jax.jit(step)(jax.device_put(x, rows), w, jax.device_put(dy, rows), state)


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map", "unchecked"])
def test_every_device_records_the_largest_amax(kind):
    args, state = uneven_shards(), fp8jax.init_state(fp8jax.DelayedScaling())
    *results, updated = observe_on_four_devices(kind, *args, state)
    for actual, expected in zip(results, observe(*args, state), strict=False):
        assert error(actual, expected) < 1e-3
    for shard in updated.amax_history.addressable_shards:
        assert shard.data[0, :2].tolist() == [128, 0]


@pytest.mark.parametrize("kind", ["explicit", "auto"])
def test_a_nan_in_one_shard_reaches_every_device_and_not_the_next_step(kind):
    (x, w, dy), run = uneven_shards(), functools.partial(observe_on_four_devices, kind)
    spoiled = x.copy()
    spoiled[13, 0] = np.nan
    y, *_, state = run(spoiled, w, dy, fp8jax.init_state(fp8jax.DelayedScaling()))
    assert np.isnan(y).all()
    assert_right(run(x, w, dy, state)[:3], x, w, dy)


@pytest.mark.parametrize("prepares", [False, True])
@pytest.mark.parametrize("spec", [P("fsdp", None), P(None, "fsdp")])
def test_a_weight_whose_shards_cut_its_blocks_travels_as_fp8_with_one_devices_scales(spec, prepares):
    x, w, dy = gaussian(0, 512, 384), gaussian(1, 384, 384), gaussian(2, 512, 384)
    w *= np.float32(1.05) ** np.add.outer(np.arange(384), np.arange(384)).astype(np.float32) ** 0.2

    @jax.jit
    def passes(x, w, dy):
        y, pull = jax.vjp(
            lambda x, w: fp8jax.matmul(x, fp8jax.prepare(w, "block") if prepares else w, recipe="block"), x, w
        )
        return y, *pull(dy)

    with jax.set_mesh(explicit_mesh(fsdp=4)):
        args = jax.device_put((x, w, dy), (P("fsdp"), spec, P("fsdp")))
        results, text = passes(*args), passes.lower(*args).as_text()
    gathered = re.findall(r"all_gather.*-> tensor<([\dx]+)x(\w+)>", text)
    assert {dtype for shape, dtype in gathered if np.prod(list(map(int, shape.split("x")))) > 2048} == {"ui8"}
    for actual, expected in zip(results, passes(x, w, dy), strict=True):
        assert error(actual, expected) < 1e-5
