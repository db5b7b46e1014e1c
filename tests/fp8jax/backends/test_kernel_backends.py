"""Which calls the kernel backends refuse, and the check that `auto` runs before it trusts them."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import fp8jax
from fp8jax._backends import selfcheck
from fp8jax._backends.call import call_of
from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.select import Target, choose
from fp8jax._backends.triton import Triton
from fp8jax._backends.xla import Xla
from pallas_kernels import h100
from pallas_kernels.plans import Tiles
from tests.pallas_kernels.backends import ON_GPU, needs_mosaic


def call(recipe="current", wide=jnp.bfloat16, **options):
    return call_of(fp8jax.get_recipe(recipe, **options), 256, 256, 256, (jnp.dtype(wide),))


@pytest.mark.parametrize("backend", [pytest.param(Mosaic, marks=needs_mosaic), Triton])
def test_what_a_backend_refuses(backend):
    hopper = backend(False, h100.KIND)
    assert [hopper.why_not(call(recipe)) for recipe in ("current", "delayed", "rowwise", "block")] == [None] * 4
    assert "1×32" in hopper.why_not(call("mxfp8"))
    assert "float8_e4m3fnuz" in hopper.why_not(call(forward_dtype=jnp.float8_e4m3fnuz))
    assert "float64" in hopper.why_not(call(wide="float64"))
    for kind in ("NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H800"):
        assert backend(False, kind).why_not(call()) is None
    for kind in ("NVIDIA A100-SXM4-80GB", "NVIDIA B200", "AMD Instinct MI300X"):
        assert kind in backend(False, kind).why_not(call())
    assert (backend(False, "NVIDIA L40S").why_not(call()) is None) == (backend is Triton)


def test_mosaic_names_the_jax_that_it_needs(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "JAX 0.11" in Mosaic(True, "cpu").why_not(call())


def test_where_jax_has_no_triton_auto_moves_on_and_its_name_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    ada = Target("gpu", "NVIDIA L40S")
    backend, why = choose("auto", call(), ada, None)
    assert backend.name == "xla"
    assert "no Pallas Triton backend" in why
    with pytest.raises(ValueError, match="no Pallas Triton backend"):
        jax.jit(lambda x: fp8jax.matmul(x, x, backend="triton")).lower(x)


def test_default_tiles_fill_the_gpu():
    def default(m, n):
        return Mosaic(False, h100.KIND).candidate_tiles(m, n)[0]

    assert default(8192, 14336) == Tiles(columns=256, stages=4, cluster=2, group=8)
    assert default(1024, 1024).columns == 128
    assert (default(8320, 8192).cluster, default(8192, 8320).columns) == (1, 128)


@dataclasses.dataclass(frozen=True)
class SwappedScales(Triton):
    def run_gemm(self, a, b, a_scale, b_scale, **options):
        return super().run_gemm(a, b, a_scale, b_scale[::-1], **options)


@dataclasses.dataclass(frozen=True)
class Crashing(Triton):
    def run_cast(self, *arguments):
        raise RuntimeError("illegal instruction\nand a long dump")


def test_the_check_runs_in_the_middle_of_a_trace_and_only_once():
    verdicts = []

    @jax.jit
    def traced(x):
        verdicts.extend(
            selfcheck.differs_from_xla(kind(True, "cpu"), call("rowwise")) for kind in (Triton, SwappedScales)
        )
        return x

    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))):
        traced(1.0)
    assert verdicts[0] is None
    assert "the forward GEMM with row scales differs from xla" in verdicts[1]
    assert selfcheck.differs_from_xla(SwappedScales(True, "cpu"), call("rowwise")) is verdicts[1]


def test_the_check_reports_a_crash_in_one_line():
    verdict = selfcheck.differs_from_xla(Crashing(True, "cpu"), call())
    assert verdict == "a kernel with tensor scales failed with RuntimeError: illegal instruction"


@pytest.mark.parametrize("backend", ON_GPU)
@pytest.mark.parametrize("recipe", ["current", "rowwise", "block"])
def test_the_check_passes_on_a_gpu(backend, recipe):
    assert selfcheck.differs_from_xla(backend, call(recipe)) is None
    if backend.name == "mosaic":
        assert selfcheck.differs_from_xla(backend, dataclasses.replace(call(recipe), groups=8)) is None


@dataclasses.dataclass(frozen=True)
class SwappedGroups(Xla):
    interpret = True

    def gemm_along_k(self, *arguments, **options):
        return super().gemm_along_k(*arguments, **options)[::-1]


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_groups_have_a_check_of_their_own(recipe):
    grouped = dataclasses.replace(call(recipe), groups=8)
    assert "the GEMM grouped along K" in selfcheck.differs_from_xla(SwappedGroups(False), grouped)
    assert "no grouped GEMM" in Triton(True, "cpu").why_not(grouped)


@needs_mosaic
@pytest.mark.filterwarnings("ignore:On a CPU the mosaic backend")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU's sums are not exact.")
def test_xla_skips_no_rounding_that_the_kernels_do():
    x, dy = jax.random.normal(jax.random.key(0), (2, 8, 16, 32), jnp.bfloat16)

    def gradient(backend):
        layer = fp8jax.nnx.SwiGLU(32, 64, norm=True, dtype=jnp.bfloat16, backend=backend, rngs=nnx.Rngs(0))
        return jax.jit(lambda x, dy: jax.vjp(layer, x)[1](dy)[0])(x, dy)

    assert (gradient("mosaic") != gradient("xla")).mean() < 0.01
