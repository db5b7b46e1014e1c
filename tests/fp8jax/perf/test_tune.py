import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import fp8jax
from fp8jax._backends.child import Child
from fp8jax._backends.mosaic import Mosaic
from fp8jax._gpus import tuning
from fp8jax._gpus.candidates import variant_of
from fp8jax._gpus.target import Target
from fp8jax._perf import search, tune
from fp8jax._quant.descriptors import layer_gemms
from pallas_kernels import h100
from pallas_kernels.plans import Tiles
from tests.fp8jax.perf import stand_in
from tests.fp8jax.perf.stand_in import CRASHES, DEFAULT, HANGS, RAISES, WINNER, WRONG
from tests.pallas_kernels.backends import MOSAIC, needs_mosaic, on_an_h100

KEY = "triton tensor fast 128x128x128 bfloat16"
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It pretends that the CPU is a GPU.")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fp8jax.load_tuning(None)
    yield tmp_path / "fp8jax"
    fp8jax.load_tuning(None)


class InThisProcess:
    def call(self, function, *arguments):
        return function(*arguments)

    def stop(self):
        pass


@on_a_cpu
def test_the_fastest_right_kernel_wins_and_each_other_is_named(monkeypatch):
    stand_in.pretend_a_gpu(monkeypatch.setattr, stand_in.jobs(DEFAULT, WRONG, CRASHES, RAISES, WINNER, HANGS))
    monkeypatch.setattr(tune, "Child", functools.partial(Child, seconds=20))
    with pytest.warns(UserWarning, match="left out") as caught:
        assert fp8jax.tune(None) == {KEY: str(WINNER)}
    assert [str(warning.message).partition(", which ")[2].split(":")[0] for warning in caught] == [
        "differs from xla by 1",
        "crashed with status -6",
        "failed",
        "did not finish in 20 s",
    ]
    assert tuning.read(tuning.default_path("cpu")).tiles == {KEY: WINNER}


@on_a_cpu
def test_a_second_process_reads_the_cache_and_times_nothing(monkeypatch):
    tuning.Table("cpu", tiles={KEY: WINNER}).write(tuning.default_path("cpu"))
    stand_in.pretend_a_gpu(monkeypatch.setattr, stand_in.jobs())
    monkeypatch.setattr(Child, "call", None)
    assert fp8jax.tune(None) == {KEY: str(WINNER)}


@on_a_cpu
@pytest.mark.parametrize("damage", ["damaged", "cannot write"])
def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_a_warning(monkeypatch, cache, damage):
    if damage == "damaged":
        cache.mkdir()
    (tuning.default_path("cpu") if damage == "damaged" else cache).write_text("{")
    stand_in.pretend_a_gpu(monkeypatch.setattr, stand_in.jobs())
    monkeypatch.setattr(Child, "call", InThisProcess.call)
    with pytest.warns(UserWarning, match=damage):
        assert fp8jax.tune(None) == {KEY: str(WINNER)}


@on_a_cpu
def test_with_no_gpu_it_says_that_it_does_nothing():
    with pytest.warns(UserWarning, match="on a GPU"):
        assert fp8jax.tune(fp8jax.matmul, jnp.ones((4, 4)), jnp.ones((4, 4))) == {}


@on_an_h100
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto], ids=str)
def test_it_finds_the_gemms_that_one_device_runs(axis_type):
    mesh = h100.mesh((2,), axis_type=axis_type)
    x = jax.ShapeDtypeStruct((4096, 256), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("x")))
    w = jax.ShapeDtypeStruct((256, 512), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh):
        keys = {job.key for job in tune.jobs_of(lambda x, w: fp8jax.matmul(x, w), x, w)}
    assert "mosaic tensor promoted 2048x256x512 float32" in keys


@on_an_h100
def test_it_finds_grouped_gemms_and_the_epilogues_that_a_function_could_use():
    def model():
        options = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        return nnx.Sequential(fp8jax.nnx.SwiGLU(128, 256, **options), fp8jax.nnx.MoE(128, 128, 4, 2, **options))

    step, arguments = jax.grad(lambda model, x: model(x).sum(), (0, 1)), (nnx.eval_shape(model), jnp.ones((256, 128)))
    whole = jax.NamedSharding(mesh := h100.mesh(), jax.P())
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arguments)
    with jax.set_mesh(mesh):
        gemms = [job.gemm for job in tune.jobs_of(step, *arguments)]
    assert {(gemm.groups, gemm.groups_along_k) for gemm in gemms} == {(0, False), (4, False), (4, True)}
    assert [gemm.epilogue for gemm in gemms[-3:]] == [None, "swiglu-amax", "swiglu-grad-amax"]


@needs_mosaic
def test_few_candidates_are_timed_and_cublaslt_is_one():
    jobs = tune.layer_jobs(fp8jax.CurrentScaling(), Target("gpu", h100.KIND), 8192, 4096, 14336)
    forward, _, wgrad = ([variant_of(tiles) for tiles in job.candidates] for job in jobs[:3])
    assert (forward, wgrad) == (["plain", "plain", "cublaslt"], ["plain", "plain", "split-8", "cublaslt"])


@pytest.mark.parametrize(("shape", "groups"), [((32768, 8192, 57344), 0), ((262144, 7168, 4096), 256), ((3, 8, 8), 0)])
def test_a_gemm_that_is_timed_fits_beside_the_run_and_keeps_its_candidates(shape, groups):
    backend = Mosaic(device_kind=h100.KIND)
    for gemm in layer_gemms(fp8jax.CurrentScaling(), *shape, groups).values():
        timed = tune._shrunk(gemm)
        arrays = jax.eval_shape(functools.partial(search.gemm_arguments, timed))
        assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays)) < 2**28 * 1.1
        assert set(backend.candidates(gemm)) <= set(backend.candidates(timed))


@needs_mosaic
def test_it_times_the_tiles_of_a_grouped_gemm(monkeypatch):
    monkeypatch.setattr(search, "seconds_each", lambda calls, **_: {tiles: tiles.columns for tiles in calls})
    gemm, table = layer_gemms(fp8jax.CurrentScaling(), 200, 128, 256, groups=2)["wgrad"], tuning.Table("cpu")
    monkeypatch.setattr(Mosaic, "worth_timing", lambda self, gemm: [Tiles(256, 4, 1, 8), Tiles(128, 6, 1, 8)])
    with jax.default_device(jax.devices("cpu")[0]):
        assert len(tune.Tuner(table, InThisProcess(), pytest.fail).solve(tune.Job(MOSAIC, gemm))) == 2
    assert table.tiles == {"mosaic row promoted 128x256x256 float32 2 groups along k": Tiles(128, 6, 1, 8)}


@needs_mosaic
@pytest.mark.parametrize(("name", "winner"), [("forward", Tiles), ("wgrad", Tiles), ("dgrad", str)])
def test_an_epilogue_is_entered_only_if_it_beats_two_passes(monkeypatch, name, winner):
    def stopwatch(calls, **_):
        for call in calls.values():  # once more, on what the first call gave back
            call()
        return {who: 1 if isinstance(who, winner) else 2 for who in calls}

    monkeypatch.setattr(search, "seconds_each", stopwatch)
    monkeypatch.setattr(Mosaic, "worth_timing", lambda self, gemm: self.candidates(gemm)[:1])
    gemm, table = layer_gemms(fp8jax.CurrentScaling(), 128, 128, 256)[name], tuning.Table("cpu")
    job = tune.Job(MOSAIC, dataclasses.replace(gemm, epilogue=tune.epilogues_of(fp8jax.CurrentScaling(), name)[0]))
    table.tiles[job.key], tuner = Tiles(group=99), tune.Tuner(table, InThisProcess(), pytest.fail)
    tuner.faults[job.gemm.epilogue] = None
    with jax.default_device(jax.devices("cpu")[0]):
        assert list(tuner.solve(job)) == job.candidates
    assert table.tiles.get(job.key) == (job.candidates[1] if winner is Tiles else None)
    assert tune.unsolved([job], tuning.parse(table.text(), "again")) == []
    tuner.faults[job.gemm.epilogue] = "hangs"
    assert (tuner.solve(job), table.tiles) == ({}, {})


@pytest.mark.gpu
def test_on_a_gpu_it_tunes_a_layer_in_a_child_and_the_results_hold():
    layer, x = fp8jax.nnx.Linear(1024, 2048, rngs=nnx.Rngs(0)), jax.random.normal(jax.random.key(0), (2048, 1024))
    forward = jax.jit(lambda layer, x: layer(x))
    before = forward(layer, x)
    assert list(fp8jax.tune(forward, layer, x)) == list(tuning.read(tuning.default_path(x.device.device_kind)).tiles)
    assert jnp.linalg.norm(forward(layer, x) - before) < 0.01 * jnp.linalg.norm(before)
