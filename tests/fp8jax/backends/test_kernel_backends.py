"""Which calls the kernel backends refuse, and the check that `auto` runs before it trusts them."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import fp8jax
from fp8jax._backends import cases, check
from fp8jax._backends.cases import REFERENCE
from fp8jax._backends.child import Child, ChildError
from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.triton import Triton
from fp8jax._core.settings import Settings
from fp8jax._gpus.candidates import EPILOGUES
from fp8jax._gpus.target import Target
from fp8jax._quant.descriptors import layer_gemms
from pallas_kernels import h100
from pallas_kernels.plans import Tiles
from tests.pallas_kernels.backends import MOSAIC, ON_GPU, TRITON, needs_mosaic

ON_CPU = {"interpret": True, "device_kind": "cpu"}


def call(recipe="current", wide=jnp.bfloat16, shape=(256, 256, 256), **options):
    settings = Settings(recipe=fp8jax.get_recipe(recipe, **options), backend="auto", target=Target("gpu", h100.KIND))
    return settings.request(*shape, [jnp.dtype(wide)])


@pytest.mark.parametrize("backend", [pytest.param(Mosaic, marks=needs_mosaic), Triton])
def test_what_a_backend_refuses(backend):
    hopper = backend(device_kind=h100.KIND)
    assert [hopper.why_not(call(recipe)) for recipe in ("current", "delayed", "rowwise", "block")] == [None] * 4
    assert "1×32" in hopper.why_not(call("mxfp8"))
    assert "float8_e4m3fnuz" in hopper.why_not(call(forward_dtype=jnp.float8_e4m3fnuz))
    assert "float64" in hopper.why_not(call(wide="float64"))
    for kind in ("NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H800"):
        assert backend(device_kind=kind).why_not(call()) is None
    for kind in ("NVIDIA A100-SXM4-80GB", "NVIDIA B200", "AMD Instinct MI300X"):
        assert kind in backend(device_kind=kind).why_not(call())
    assert (backend(device_kind="NVIDIA L40S").why_not(call()) is None) == (backend is Triton)


def test_mosaic_names_the_jax_that_it_needs(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "JAX 0.11" in Mosaic(interpret=True, device_kind="cpu").why_not(call())


def test_default_tiles_fill_the_gpu():
    def default(m, n):
        return Mosaic(device_kind=h100.KIND).candidates(layer_gemms(fp8jax.CurrentScaling(), m, 128, n)["forward"])[0]

    assert default(8192, 14336) == Tiles(columns=256, stages=4, cluster=2, group=8)
    assert default(1024, 1024).columns == 128
    assert (default(8320, 8192).cluster, default(8192, 8320).columns) == (1, 128)


@dataclasses.dataclass(frozen=True)
class SwappedScales(Triton):
    def launch_gemm(self, a, b, a_scale, b_scale, **options):
        return super().launch_gemm(a, b, a_scale, b_scale[::-1], **options)


@dataclasses.dataclass(frozen=True)
class Crashing(Triton):
    def launch_cast(self, *arguments):
        raise RuntimeError("illegal instruction\nand a long dump")


def test_the_check_runs_in_the_middle_of_a_trace_and_only_once():
    verdicts = []

    @jax.jit
    def traced(x):
        verdicts.extend(check.fault_of(kind(**ON_CPU), "row") for kind in (Triton, SwappedScales))
        return x

    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))):
        traced(1.0)
    assert verdicts[0] is None
    assert "row: the forward GEMM differs from xla" in verdicts[1]
    assert check.fault_of(SwappedScales(**ON_CPU), "row") is verdicts[1]


def test_the_check_reports_a_crash_in_one_line():
    assert check.fault_of(Crashing(**ON_CPU), "tensor") == "tensor: failed: RuntimeError: illegal instruction"


@pytest.mark.parametrize("backend", ON_GPU)
@pytest.mark.parametrize("kernels", cases.DEFAULT_KERNELS)
def test_the_check_passes_on_a_gpu(backend, kernels):
    if backend.name == "mosaic" or kernels in ("tensor", "row", "block"):
        assert check.fault_of(backend, kernels) is None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Changed(Mosaic):
    """`xla` with a change to the result of some GEMMs."""

    change: object

    def cast(self, cast, source, **options):
        x = REFERENCE.cast(cast, source, **options)
        return dataclasses.replace(x, row_sums=source.row_sums()) if cast.row_sums else x

    def amax(self, *arguments):
        return REFERENCE.amax(*arguments)

    def gemm(self, gemm, *arguments, **options):
        return self.change(gemm, REFERENCE.gemm(gemm, *arguments))


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_groups_have_a_check_of_their_own(recipe):
    grouped = dataclasses.replace(call(recipe), groups=8)
    swapped = Changed(change=lambda gemm, y: y[::-1] if gemm.groups_along_k else y, **ON_CPU)
    assert "the GEMM grouped along K" in check.fault_of(swapped, grouped.kernels)
    assert "no grouped GEMM" in TRITON.why_not(grouped)


def test_a_variant_is_held_to_xla_and_to_the_bound_of_promotion():
    def fault(share, variant):
        return check.fault_of(Changed(change=lambda _, y: y * (1 - share), **ON_CPU), variant)

    assert fault(0, "cublaslt") is None
    assert fault(0.1, "split-8") == "split-8: the GEMM with tensor scales differs from xla by 0.1"
    assert fault(0.004, "pingpong") == "pingpong: a long positive sum differs from xla by 0.004"


@needs_mosaic
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_fused_epilogue_passes_until_its_last_result_is_off(monkeypatch, epilogue):
    from pallas_kernels.mosaic import gemm

    def off(*arguments, kernel=gemm.fused_gemm, **options):
        (*rest, last), tree = jax.tree.flatten(kernel(*arguments, **options))
        return jax.tree.unflatten(tree, [*rest, last * 0.5])

    assert check.fault_of(MOSAIC, epilogue) is None
    monkeypatch.setattr(gemm, "fused_gemm", off)
    fault = check.fault_of.__wrapped__(MOSAIC, epilogue)
    assert float(fault.partition("differs from xla by ")[2]) == pytest.approx(0.5, abs=0.01)


def test_a_child_that_crashes_or_differs_is_named_and_costs_the_others_nothing(monkeypatch):
    def call(child, function, backend, name):
        if name == "hangs":
            raise ChildError("did not finish in 120 s")
        return "differs: by 0.3" if name == "differs" else None

    monkeypatch.setattr(Child, "call", call)
    assert check.faults_in_child_processes(TRITON, ["hangs", "differs", "right"]) == {
        "hangs": "hangs: did not finish in 120 s",
        "differs": "differs: by 0.3",
    }


@needs_mosaic
@pytest.mark.filterwarnings("ignore:On a CPU the mosaic backend")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU's sums are not exact.")
def test_xla_skips_no_rounding_that_the_kernels_do():
    x, dy = jax.random.normal(jax.random.key(0), (2, 8, 16, 32), jnp.bfloat16)

    def gradient(backend):
        layer = fp8jax.nnx.SwiGLU(32, 64, norm=True, dtype=jnp.bfloat16, backend=backend, rngs=nnx.Rngs(0))
        return jax.jit(lambda x, dy: jax.vjp(layer, x)[1](dy)[0])(x, dy)

    assert (gradient("mosaic") != gradient("xla")).mean() < 0.01
