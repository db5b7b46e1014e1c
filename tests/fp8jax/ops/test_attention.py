"""FP8 attention against JAX's in float32, and its kernel against `xla`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax._backends import check, xla_attention
from fp8jax._backends.mosaic import Mosaic
from pallas_kernels import h100, jax_private
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import needs_mosaic

LIMITS = (0.06, 0.12, 0.12, 0.12)
pytestmark = pytest.mark.filterwarnings("ignore:On a CPU the mosaic backend")
KERNEL = [pytest.param("cpu", marks=needs_mosaic), pytest.param("gpu", marks=pytest.mark.gpu)]
needs_compiler = pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)


def arrays(tokens=192, width=64, heads=4, key_heads=2, batch=2, keys=None):
    """q, k, v and a cotangent."""
    shapes = (tokens, heads), (keys or tokens, key_heads), (keys or tokens, key_heads), (tokens, heads)
    return [gaussian(seed, batch, *shape, width) for seed, shape in enumerate(shapes)]


def both_passes(function, *args):
    y, pull = jax.vjp(function, *args[:-1])
    return y, *pull(args[-1].astype(y.dtype))


@functools.cache
def jitted(function, **options):
    return jax.jit(functools.partial(both_passes, functools.partial(function, **options)))


def errors(*args, dtype="float32", **options):
    args = [x.astype(dtype) for x in args]
    found = jitted(fp8jax.dot_product_attention, **options)(*args)
    options.pop("backend", None)
    expected = jitted(jax.nn.dot_product_attention, **options)(*(x.astype("float32") for x in args))
    return np.array(list(map(error, found, expected)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["gaussian", "outlier channels", "common offset", "tiny cotangent", "far apart"])
def test_it_is_near_float32(case, dtype):
    q, k, v, dy = arrays()
    if case == "outlier channels":
        q[..., 3], k[..., 3], v[..., 7] = q[..., 3] * 6, k[..., 3] * 6, v[..., 7] * 1000
    k += 100 * gaussian(5, 64) * (case == "common offset")
    dy *= 1e-8 if case == "tiny cotangent" else 1
    q, k, v = (q * 1e-12, k * 1e12, v * 1e20) if case == "far apart" else (q, k, v)
    found = errors(q, k, v, dy, dtype=dtype, is_causal=True)
    assert (found > 0.01).all()
    assert (found < LIMITS).all()


def with_a_sink(keys, above):
    """The first key takes most of each query's attention, and the others share the rest almost evenly."""
    q, k, v, _ = arrays(128, heads=1, key_heads=1, batch=1, keys=keys)
    q, k, v = q * 0.1, k * 0.1, v + 1
    q[..., 0], k[:, 0, :, 0], v[:, 0] = 8, above, 0
    return q, k, v


@pytest.mark.parametrize("above", [0, 13])
def test_no_probability_of_a_long_row_rounds_to_zero(above):
    args = with_a_sink(16384, above)
    assert error(jax.jit(fp8jax.dot_product_attention)(*args), jax.jit(jax.nn.dot_product_attention)(*args)) < 0.06


@pytest.mark.parametrize("most_scores", [2**26, 3000])
def test_masks_are_those_of_jax(monkeypatch, most_scores):
    monkeypatch.setattr(xla_attention, "_MOST_SCORES", most_scores)
    (q, k, v, dy), bias = arrays(21, 24, keys=150 + (most_scores == 3000)), gaussian(7, 1, 4, 21, 1)
    bias = bias * gaussian(8, k.shape[1])
    mask, lengths = gaussian(9, 2, 1, 21, k.shape[1]) > -1, np.int32([[21, 9], [140, 0]])
    mask[:, :, 4] = False
    k[0, 140:] = v[0, 140:] = 1e9

    def passes(function):
        def run(q, k, v, bias):
            options = {"query_seq_lengths": lengths[0], "key_value_seq_lengths": lengths[1], "scale": 0.15}
            return function(q, k, v, bias, mask, local_window_size=(2, 130), **options)

        return jax.jit(lambda *args: both_passes(run, *args))(q, k, v, bias, dy)

    found, expected = passes(fp8jax.dot_product_attention), passes(jax.nn.dot_product_attention)
    seen = np.arange(21) != 4
    assert error(found[0][0, seen], expected[0][0, seen]) < 0.06
    assert error(found[0][1], expected[0][1]) < 0.06  # It has no keys, so its queries attend to all alike.
    assert not found[0][1, 9:].any()
    assert max(map(error, found[1:], expected[1:])) < 0.12


def test_the_residual_vmap_and_no_batch():
    q, k, v, dy = arrays(16, 32)
    k += 3
    ours, stock = (
        functools.partial(f, return_residual=True) for f in (fp8jax.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert max(map(error, jax.jit(ours)(q[0], k[0], v[0]), stock(q[0], k[0], v[0]))) < 0.06
    mapped = jax.jit(jax.vmap(functools.partial(both_passes, fp8jax.dot_product_attention)))(q, k, v, dy)
    assert max(map(error, mapped, jitted(fp8jax.dot_product_attention)(q, k, v, dy))) < 1e-5


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def tally_and_result(state, *args):
    y = fp8jax.dot_product_attention(*args, state=state)
    return y.sum(), y


@pytest.mark.parametrize("index", range(3))
def test_a_nan_shows_in_its_own_sequence_and_in_the_health(index):
    args, state = arrays(16, 32)[:3], fp8jax.init_state("current")
    args[index][1, 3, 0, 0] = np.inf
    tally, y = tally_and_result(state, *args)
    assert np.isfinite(y[0]).all()
    assert np.isnan(y[1, 3, 0]).all()
    health = fp8jax.health(tally)
    assert (health.nonfinite > 0).tolist() == [index == 0, index > 0, False]


def test_explicit_axes_divide_the_batch_and_the_heads():
    args = arrays(16, 32)
    expected = jitted(fp8jax.dot_product_attention, is_causal=True)(*args)
    with jax.set_mesh(explicit_mesh(data=2, tensor=2)):
        spec = P("data", None, "tensor", None)
        found = jitted(fp8jax.dot_product_attention, is_causal=True)(*jax.device_put(args, spec))
    assert found[0].sharding.spec == spec
    assert max(map(error, found, expected)) < 1e-5


@needs_mosaic
def test_explain_and_a_named_backend_say_why_not_the_kernel():
    q, k, v, _ = (x.astype("bfloat16") for x in arrays(128))
    rows = fp8jax.explain(fp8jax.dot_product_attention, q, k, v, target="h100")
    assert [(row.backend, row.shape) for row in rows[1:]] == [("mosaic", (128, 64, 128)), ("mosaic", (128, 128, 64))]
    assert rows[0].name == "attention rotation"
    assert rows.tensor_core_share == rows.fp8_share == 8 / 9
    rows = fp8jax.explain(functools.partial(fp8jax.dot_product_attention, local_window_size=4), q, k, v, target="h100")
    assert (rows[1].backend, rows[1].why) == ("xla", "the attention kernel takes no window")
    with pytest.raises(ValueError, match="takes multiples of 128 tokens, not 100 and 128"):
        fp8jax.dot_product_attention(q[:, :100], k, v, backend="mosaic")
    with pytest.raises(ValueError, match="no nvfp4 form"):
        fp8jax.dot_product_attention(q, k, v, recipe="nvfp4")
    with pytest.raises(ValueError, match="multiple of key/value heads"):
        fp8jax.dot_product_attention(q[:, :, :3], k, v)


@pytest.mark.parametrize("where", KERNEL)
@pytest.mark.parametrize(("width", "causal"), [(128, True), (64, False)])
def test_the_kernel_agrees_with_xla(where, width, causal):
    q, k, v, dy = (
        arrays(2048, width, 8, 2) if where == "gpu" else arrays(384 if causal else 128, width, 3 - causal, 1, 1)
    )
    q[0, 5] = 0
    args = jax.device_put([x.astype("bfloat16") for x in (q, k, v, dy)], jax.devices(where)[0])
    with jax.default_device(jax.devices(where)[0]):
        found = [
            jitted(fp8jax.dot_product_attention, is_causal=causal, backend=name)(*args) for name in ("mosaic", "xla")
        ]
    assert max(map(error, *found)) < (0.02 if where == "gpu" else 0.005)


@pytest.mark.parametrize("where", KERNEL)
def test_the_kernel_keeps_small_probabilities_and_shows_a_nan(where):
    q, k, v = (x.astype("bfloat16") for x in with_a_sink(16384 if where == "gpu" else 1024, 13))
    expected = jax.nn.dot_product_attention(*(x.astype("float32") for x in (q, k, v)))
    q[0, 127] = np.nan
    with jax.default_device(jax.devices(where)[0]):
        found, emulated = (fp8jax.dot_product_attention(q, k, v, backend=name) for name in ("mosaic", "xla"))
    assert np.isnan(found[0, 127].astype("float32")).all()
    assert error(found[0, :127], emulated[0, :127]) < 0.01
    assert error(found[0, :127], expected[0, :127]) < 0.2


@pytest.mark.parametrize("where", KERNEL)
def test_the_first_use_check_passes(where):
    assert (
        check.fault_of(Mosaic(interpret=where == "cpu", device_kind=jax.devices(where)[0].device_kind), "attention")
        is None
    )


@needs_mosaic
@needs_compiler
@pytest.mark.h100_compile
def test_on_an_h100_it_never_holds_the_scores(monkeypatch):
    q, k = (jax.ShapeDtypeStruct((1, 8192, heads, 128), jnp.bfloat16) for heads in (32, 8))
    forward = functools.partial(fp8jax.dot_product_attention, is_causal=True)
    lowered = h100.lower(functools.partial(both_passes, forward), q, k, k, q)
    (binary,) = h100.binaries(lowered)
    assert (binary.spilled_bytes, binary.serializes_wgmma, binary.count("CALL")) == (0, False, 0)
    assert binary.count("QGMMA") == 16
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 32 * 8192**2 * 4 / 8
    monkeypatch.setattr(jax_private, "has_cudnn", lambda: True)
    assert "fmhaSoftmaxBackward" in h100.lower(functools.partial(both_passes, forward), q, k, k, q).as_text()


FILLED = np.arange(128) < 20


@pytest.mark.parametrize(
    "hiding",
    [
        {"mask": FILLED[None, None, None]},
        {"mask": np.broadcast_to(FILLED & (np.arange(128) % 4 != np.arange(4)[:, None, None]), (2, 4, 20, 128))},
        {"bias": np.where(FILLED, 0, -1e9).astype(np.float32)[None, None, None]},
        {"is_causal": True},
        {"local_window_size": (30, 0)},
        {"key_value_seq_lengths": np.int32([20, 20])},
    ],
    ids=lambda hiding: next(iter(hiding)),
)
def test_keys_that_no_query_sees_change_nothing(hiding):
    q, k, v = (
        gaussian(0, 2, 20, 4, 64),
        gaussian(1, 2, 128, 2, 64) + 30 * gaussian(3, 1, 1, 2, 64),
        gaussian(2, 2, 128, 2, 64),
    )
    attend = jax.jit(functools.partial(fp8jax.dot_product_attention, **hiding))
    empty, stale = (attend(q, *(np.where(FILLED[:, None, None], x, fill) for x in (k, v))) for fill in (0, 1e4))
    np.testing.assert_array_equal(empty, stale)
    assert error(empty, jax.nn.dot_product_attention(q, k, v, **hiding)) < 0.1
