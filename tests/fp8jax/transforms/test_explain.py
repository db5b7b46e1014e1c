import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import fp8jax
from fp8jax._transforms.explain import Row
from tests.pallas_kernels.backends import needs_mosaic

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="expects what a CPU runs")


def shapes(*given):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in given]


def test_a_row_for_each_matmul_also_from_a_cached_trace():
    @jax.jit
    def fn(x, w):
        return jax.lax.map(lambda x: fp8jax.matmul(x, w, recipe="block") @ w.T, x)

    for _ in range(2):
        ours, plain = fp8jax.explain(fn, *shapes((3, 8, 16), (16, 4)))
        dtypes = ("float8_e4m3fn", "float8_e4m3fn", "bfloat16")
        why = "the kernels need an NVIDIA GPU, not cpu"
        assert ours == Row((8, 16, 4), 1, dtypes, "block", "xla", why, too_small=True, trips=3, in_fp8=True)
        assert (plain.shape, plain.recipe) == ((8, 4, 16), None)


def test_the_backward_pass_of_our_op_adds_no_rows():
    layer = fp8jax.nnx.SwiGLU(8, 16, rngs=nnx.Rngs(0))
    rows = fp8jax.explain(nnx.grad(lambda layer, x, power: (layer(x) ** power).sum()), layer, jnp.ones((4, 8)), 2)
    assert [row.shape for row in rows] == [(4, 8, 32), (4, 16, 8)]


@pytest.mark.parametrize(("width", "flagged"), [(1024, True), (14336, False)])
def test_a_narrow_projection_is_flagged(width, flagged):
    printed = str(fp8jax.explain(fp8jax.matmul, *shapes((8192, 4096), (4096, width))))
    assert f"8192×4096 @ 4096×{width}" in printed
    assert ("too small" in printed) == flagged


def test_names_trips_and_the_share_of_the_flops():
    def model(params, x, sizes):
        x, _ = jax.lax.scan(lambda x, w: (fp8jax.matmul(x, w), None), x, params["blocks"]["kernel"])
        with jax.named_scope("scores"):
            x = x @ x.T @ x
        return jax.lax.ragged_dot(x, params["experts"].astype(x.dtype), sizes)

    params = {"blocks": {"kernel": jnp.ones((5, 16, 16))}, "experts": jnp.ones((4, 16, 32))}
    rows = fp8jax.explain(model, params, jnp.ones((8, 16)), jnp.array([2, 2, 2, 2]))
    assert [(row.name, row.trips, row.shape, row.in_fp8) for row in rows] == [
        ("blocks/kernel", 5, (8, 16, 16), True),
        ("scores", 1, (8, 16, 8), False),
        ("scores", 1, (8, 8, 16), False),
        ("experts", 1, (8, 16, 32), False),
    ]
    assert rows.fp8_share == pytest.approx(5 * 16 / (5 * 16 + 8 + 8 + 32))
    assert "62.5% of the matmul FLOPs" in str(rows)


def test_the_share_of_a_gradient_counts_each_of_its_gemms():
    recipe = fp8jax.CurrentScaling(high_precision=("wgrad",))
    layer = fp8jax.nnx.Linear(8, 16, recipe=recipe, rngs=nnx.Rngs(0))
    rows = fp8jax.explain(nnx.grad(lambda layer, x: (layer(x) ** 2).sum(), argnums=(0, 1)), layer, jnp.ones((4, 8)))
    assert ([row.name for row in rows], rows.fp8_share) == (["kernel"], pytest.approx(2 / 3))


@pytest.mark.parametrize(
    ("target", "recipe", "backend", "tensor_cores"),
    [
        pytest.param("h100", "block", "mosaic", True, marks=needs_mosaic),
        ("H200", "mxfp8", "xla", False),
        ("a100", "current", "xla", False),
        ("b200", "current", "xla", True),
        ("b200", "block", "xla", jax.__version_info__ >= (0, 12)),
        ("cpu", "current", "xla", False),
    ],
)
def test_a_laptop_can_ask_what_a_gpu_would_run(target, recipe, backend, tensor_cores):
    rows = fp8jax.explain(fp8jax.matmul, *shapes((256, 256), (256, 256)), recipe=recipe, target=target)
    assert (rows[0].backend, rows[0].tensor_cores) == (backend, tensor_cores)
    assert (rows.fp8_share, rows.tensor_core_share) == (1, tensor_cores)
    assert ("emulated" in str(rows)) != tensor_cores


def test_a_target_that_is_the_function_s_own_goes_to_it():
    (x,) = shapes((4, 4))
    assert len(fp8jax.explain(lambda x, target: x @ x if target == "twice" else x, x, target="twice")) == 1
    assert len(fp8jax.explain(lambda x, **rest: x @ rest["target"], x, target=x)) == 1
    with pytest.raises(ValueError, match="Unknown target 'h1000'"):
        fp8jax.explain(jnp.matmul, x, x, target="h1000")
