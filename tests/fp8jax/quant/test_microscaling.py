"""Four and six bits. The oracle is NumPy, with ml_dtypes' own casts and a search among each format's values."""

import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax._backends import blackwell
from fp8jax._backends.xla import Xla
from fp8jax._quant import formats, microscaling
from fp8jax._quant.descriptors import Cast
from fp8jax._quant.recipes import GRADIENT, LHS, RHS, quant_spec
from pallas_kernels import h100
from tests.fp8jax.ops import test_ragged
from tests.fp8jax.passes import exact, explicit_mesh, observe, operands, three_gemms, with_gradients
from tests.fp8jax.sharding.test_auto_axes import passes, sharded
from tests.fp8jax.sharding.test_explicit_axes import ARGS, LAYOUTS
from tests.oracle import error, gaussian
from tests.pallas_kernels import backends

F32 = np.float32
NEAREST = fp8jax.NVFP4(stochastic_rounding=False, hadamard=False)
RECIPES = {
    "mxfp4": fp8jax.MXFP4(),
    "e2m3": fp8jax.MXFP6(),
    "e3m2": fp8jax.MXFP6(forward_dtype="e3m2"),
    "nvfp4": NEAREST,
}


def values_of(element):
    return np.arange(2 ** (ml_dtypes.finfo(element).bits - 1), dtype=np.uint8).view(element).astype(F32)


def nearest(x, element):
    """Of two values that are as near, that with the even code."""
    values = values_of(element)
    distance = np.abs(np.minimum(np.abs(x), values[-1])[..., None].astype(np.float64) - values)
    is_best = distance == distance.min(-1, keepdims=True)
    return np.copysign(values[np.argmax(is_best * (2 - np.arange(len(values)) % 2), -1)], x)


def oracle(x, element, block):
    """The elements, and each one's whole scale."""
    (rows, cols), top = block, values_of(element)[-1]
    padded = np.pad(np.abs(x), [(0, -length % size) for length, size in zip(x.shape, block, strict=True)])
    amax = padded.reshape(-1, rows, padded.shape[1] // cols, cols).max((1, 3))
    if cols == 32:
        scale = np.maximum(np.exp2(np.frexp(amax)[1] - np.frexp(top)[1]) * (amax > 0), 2.0**-126).astype(F32)
    else:
        outer = np.maximum(amax.max() / F32(6 * 448), F32(2.0**-117))
        scale = np.clip(amax / top / outer, F32(2**-9), F32(448)).astype(ml_dtypes.float8_e4m3fn).astype(F32) * outer
    scale = np.kron(scale, np.ones(block, F32))[: x.shape[0], : x.shape[1]]
    return nearest(x / scale, element), scale


@functools.partial(jax.jit, static_argnums=(1, 2))
def cast(x, recipe, tensor=LHS):
    spec = quant_spec(recipe, tensor)
    made = microscaling.cast_matrix(Cast(spec=spec), x, [lambda amax: formats.amax(amax, keepdims=True)] * 2)
    return made.rowwise, made.columnwise


def hard_cases(element):
    """Every value, every tie and its neighbours, under a first column that makes the scale 1; then other scales."""
    values = values_of(element)
    ties = (values[1:] + values[:-1]) / 2
    every = np.concatenate([values, ties, np.nextafter(ties, F32(0)), np.nextafter(ties, F32(99))])
    rows = np.zeros((2 * len(every), 64), F32)
    rows[:, 0], rows[:, 1] = values[-1], np.concatenate([every, -every])
    spread = gaussian(0, 48, 64) * np.logspace(-9, -1, 48, dtype=F32)[:, None]
    return np.concatenate([rows, spread, np.zeros((16, 64), F32)])


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("tensor", [LHS, RHS])
def test_each_cast_equals_the_oracle_bit_for_bit(name, tensor):
    spec = quant_spec(RECIPES[name], tensor)
    cases = hard_cases(spec.element)
    for x in (cases * F32(448), cases * F32(1.3e-20), cases * F32(1e30), cases * 0, cases):
        for copy, matrix in zip(cast(x, RECIPES[name], tensor), (x, x.T), strict=True):
            elements, scale = oracle(matrix, spec.element, spec.block)
            np.testing.assert_array_equal(np.asarray(copy.data).astype(F32).view(np.uint32), elements.view(np.uint32))
            is_normal = np.abs(elements * scale) >= np.finfo(F32).tiny
            np.testing.assert_array_equal(copy.dequantize(), np.where(is_normal, elements * scale, 0))


def test_a_value_past_the_largest_saturates_and_a_far_smaller_block_is_finite():
    x = np.zeros((1, 64), F32)
    x[0, 0], x[0, 32] = 7.9, 7.9e-6
    assert cast(x, RECIPES["mxfp4"])[0].dequantize()[0, 0] == 6
    assert cast(x, NEAREST)[0].dequantize()[0, 32] == pytest.approx(7.9e-6, rel=0.3)


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp6", "nvfp4"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_nan_and_inf_are_never_hidden(recipe, fault):
    x, w, dy = operands()
    x[3, 5] = fault
    y, _, dw, tally = observe(x, w, dy, fp8jax.init_state(recipe))
    assert np.isnan(y[3]).all()
    assert np.isnan(dw[5]).all()
    assert fp8jax.health(tally).nonfinite[0] == pytest.approx(1 / x.size)


def oracle_gemms(x, w, dy, recipe, rotate=lambda a: a):
    def trip(a, tensor):
        spec = quant_spec(recipe, tensor)
        elements, scale = oracle(np.asarray(a, F32), spec.element, spec.block)
        return elements.astype(np.float64) * scale

    columns = trip(rotate(x.T), LHS), trip(rotate(dy.T), GRADIENT)
    return trip(x, LHS) @ trip(w.T, RHS).T, trip(dy, GRADIENT) @ trip(w, RHS).T, columns[0] @ columns[1].T


@pytest.mark.parametrize("name", RECIPES)
def test_the_three_gemms_are_those_of_the_casts(name):
    args = operands()
    assert max(map(error, three_gemms(*args, RECIPES[name]), oracle_gemms(*args, RECIPES[name]))) < 1e-5


def test_wgrad_rotates_both_operands_by_a_signed_hadamard_matrix():
    recipe, (x, w, dy) = fp8jax.NVFP4(key=jax.random.key(3), stochastic_rounding=False), operands()
    matrix = np.asarray(microscaling.rotated(jnp.eye(16), recipe.key))
    np.testing.assert_array_equal(4 * matrix * np.sign(matrix[:, :1]), scipy.linalg.hadamard(16))
    assert 0 < (matrix[:, 0] > 0).sum() < 16
    whole = scipy.linalg.block_diag(*[matrix] * 3, np.eye(2))
    assert max(map(error, three_gemms(x, w, dy, recipe), oracle_gemms(x, w, dy, recipe, lambda a: a @ whole))) < 1e-5
    given = jax.grad(lambda w: (fp8jax.matmul(fp8jax.quantize(x, block=(16, 1)), w, recipe=recipe) * dy).sum())(w)
    assert error(given, exact(x, w, dy)[2]) < 0.2


def test_stochastic_rounding_has_no_bias_and_follows_the_key_and_the_gradient():
    x, recipe = gaussian(0, 4, 64), fp8jax.NVFP4(hadamard=False)
    draws = np.asarray(cast(np.tile(x, (4096, 1)), recipe, GRADIENT)[0].dequantize()).reshape(4096, *x.shape)
    assert np.all(np.abs(draws.mean(0) - x) < 5 * np.abs(x).max() / 6 / 4096**0.5)
    assert error(draws.mean(0), x) < 0.003 < 0.08 < error(draws[0], x)

    def rows(x, **options):
        return np.asarray(cast(x, fp8jax.NVFP4(**options), GRADIENT)[0].dequantize())[1:]

    nudged = x.copy()
    nudged[0, 0] *= 0.999
    np.testing.assert_array_equal(rows(x), rows(x, key=jax.random.key(0)))
    assert min((rows(x) != other).mean() for other in (rows(x, key=1), rows(nudged))) > 0.2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_agrees_on_the_tensor_scale(kind):
    recipe, mesh = fp8jax.NVFP4(stochastic_rounding=False), explicit_mesh(kind, data=2, fsdp=2, tensor=2)
    options = {"out_sharding": LAYOUTS["columns"][2]} if kind == AxisType.Explicit else {}
    with jax.set_mesh(mesh):
        found = sharded(passes(recipe, **options), LAYOUTS["columns"], mesh)(*ARGS)
    assert max(map(error, found, jax.jit(passes(recipe))(*ARGS))) < 2e-3  # The rotation's sums may round otherwise.


def test_each_example_and_each_group_has_its_own_tensor_scale():
    x, w = gaussian(0, 3, 16, 32) * np.float32([[[1]], [[1e-7]], [[1e4]]]), gaussian(1, 32, 16)
    matmul = functools.partial(fp8jax.matmul, recipe=NEAREST)
    assert max(map(error, jax.vmap(matmul, (0, None))(x, w), [matmul(one, w) for one in x])) < 1e-6
    args = test_ragged.X, test_ragged.W, test_ragged.DY, np.array([127, 0, 129, 1])
    expected = test_ragged.group_by_group(functools.partial(oracle_gemms, recipe=NEAREST), *args)
    assert max(map(error, test_ragged.passes(*args, NEAREST), expected)) < 1e-5


def test_layers_autocast_and_freeze():
    recipe = "nvfp4"
    x, options = gaussian(0, 32, 64), {"norm": True, "recipe": recipe}
    for layer in (
        fp8jax.nnx.SwiGLU(64, 64, fp8_residuals=True, rngs=nnx.Rngs(0), **options),
        fp8jax.nnx.MoE(64, 64, 2, 2, rngs=nnx.Rngs(0), **options),
    ):
        plain = nnx.clone(layer)
        fp8jax.nnx.convert(plain, "bf16")
        found, right = (
            jax.tree.leaves(nnx.jit(nnx.grad(lambda layer: (layer(x) * x).sum()))(of)) for of in (layer, plain)
        )
        assert 0.02 < max(map(error, found, right)) < 0.4
    layer = nnx.Linear(64, 32, rngs=nnx.Rngs(0))
    live = fp8jax.autocast(layer, recipe)(x)
    fp8jax.nnx.freeze(layer, recipe)
    assert error(layer(x), live) < 1e-5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fp8jax.MXFP6(forward_dtype=fp8jax.E4M3), "elements are e2m3 or e3m2"),
        (lambda: jax.jit(lambda key: fp8jax.NVFP4(key=key))(jax.random.key(0)), "must be made outside jit"),
        (lambda: fp8jax.NVFP4(key="seven"), "one PRNG key, or a whole number"),
        (lambda: fp8jax.matmul(*operands()[:2], recipe="nvfp4", backend="triton"), "not by 1×16|Triton"),
        (
            lambda: fp8jax.nnx.freeze(nnx.Linear(32, 32, rngs=nnx.Rngs(0)), "nvfp4", calibrate=id, fit=True),
            "fewer bits",
        ),
    ],
)
def test_mistakes_name_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("recipe", [fp8jax.BlockScaling(), fp8jax.MXFP8(), fp8jax.MXFP6(), fp8jax.MXFP4(), NEAREST])
def test_blackwell_is_given_the_operands_that_are_emulated(recipe):
    specs, (x, w, _) = [quant_spec(recipe, tensor) for tensor in (LHS, RHS)], operands()

    def copy(x, tensor):
        spec = specs[tensor]
        return cast(x, recipe, tensor)[0] if spec.element else fp8jax.quantize(x, block=spec.block, pow2=True)

    def product(backend):
        gemm = jax.jit(functools.partial(backends.product, backend, out_dtype=jnp.float32, promote=True))
        return gemm(copy(x, LHS), copy(w.T, RHS))

    assert (
        error(product(Xla(tensor_cores=True, scaled_dot=blackwell.operand_dtype(specs))), product(backends.XLA)) < 1e-6
    )


def test_explain_knows_what_a_b200_runs():
    def row(recipe, w=ARGS[1], target="b200"):
        return fp8jax.explain(functools.partial(fp8jax.matmul, recipe=recipe), ARGS[0], w, target=target)[0]

    is_native = jax.__version_info__ >= (0, 12)
    assert (row("nvfp4").tensor_cores, row("nvfp4").dtypes[0]) == (is_native, "float4_e2m1fn")
    assert is_native or "need JAX 0.12" in row("mxfp8").why
    assert row("rowwise").tensor_cores
    assert not row("nvfp4", target="h100").tensor_cores
    assert not row("mxfp8", fp8jax.quantize(ARGS[1], block=(32, 1))).tensor_cores


@pytest.mark.h100_compile
@pytest.mark.filterwarnings("ignore:On NVIDIA B200")
@pytest.mark.skipif(not h100.available() or jax.__version_info__ < (0, 12), reason="needs JAX 0.12 and its CUDA plugin")
@pytest.mark.parametrize(("recipe", "kind"), [("mxfp8", "mxf8f6f4"), ("nvfp4", "mxf4nvf4"), ("rowwise", None)])
def test_a_b200_runs_three_gemms_on_its_tensor_cores(recipe, kind, tmp_path):
    mesh = jax.sharding.Mesh(np.array(h100.devices(1, b200=True)), ("x",), axis_types=(AxisType.Explicit,))
    shapes = [(1024, 512), (512, 2048), (1024, 2048)]
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, P())) for shape in shapes]
    with jax.set_mesh(mesh):
        lowered = jax.jit(functools.partial(with_gradients, functools.partial(fp8jax.matmul, recipe=recipe))).lower(
            *args
        )
    options = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"}
    text = lowered.compile(options | ({} if kind else {"xla_gpu_enable_triton_gemm": False})).as_text()
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert len(re.findall(r" scaled-dot\(" if kind else '"__cublas\\$lt\\$matmul\\$f8"', text)) == 3
    assert not re.findall(r' dot\(|"__cublas\$(?:gemm|lt\$matmul)"', text)
    assert set(re.findall(r"tcgen05\.mma\S*kind::(\w+)\.block_scale", ptx)) == ({kind} if kind else set())
    assert not re.findall(r"tcgen05\.mma\S*kind::f16|mma\.sync", ptx)


@pytest.mark.hub
@pytest.mark.parametrize("name", RECIPES)
def test_the_casts_agree_with_torchao(name):
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    x = gaussian(0, 64, 128) * np.logspace(-2, 1, 64, dtype=F32)[:, None]
    theirs = torch.from_numpy(x)
    if name == "nvfp4":
        scale = nvfp4_tensor.per_tensor_amax_to_scale(theirs.abs().max())
        theirs = nvfp4_tensor.NVFP4Tensor.to_nvfp4(theirs, per_tensor_scale=scale)
    else:
        theirs = mx_tensor.MXTensor.to_mx(theirs, torch.float4_e2m1fn_x2 if name == "mxfp4" else f"fp6_{name}", 32)
    np.testing.assert_allclose(cast(x, RECIPES[name])[0].dequantize(), theirs.dequantize(torch.float32), rtol=2e-7)
