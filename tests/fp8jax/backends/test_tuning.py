import dataclasses
import json
import warnings
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import strategies as st

import fp8jax
from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.select import choose
from fp8jax._backends.triton import Triton
from fp8jax._gpus import tuning
from fp8jax._gpus.candidates import CUBLASLT, variant_of
from fp8jax._quant.descriptors import Gemm, layer_gemms
from fp8jax._quant.qarray import QArray
from fp8jax._quant.recipes import for_layers
from pallas_kernels import h100
from pallas_kernels.blocks import PER_ROW, PER_TENSOR
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128, GemmScales, Tiles
from tests.fp8jax.backends.test_kernel_backends import call
from tests.pallas_kernels.backends import needs_mosaic, product

CALL = call(shape=(4000, 2048, 1024))
KEY = "tensor 4096x2048x1024"
BLOCKS = {
    GemmScales.TENSOR: (PER_TENSOR, PER_TENSOR),
    GemmScales.ROW: (PER_ROW, PER_ROW),
    GemmScales.BLOCK_1D2D: (BLOCK_1X128, BLOCK_128X128),
    GemmScales.BLOCK_1D1D: (BLOCK_1X128, BLOCK_1X128),
}
TILES = Tiles(columns=128, stages=3, cluster=1, group=16)
FORMAT_1 = {
    "format": 1,
    "device_kind": h100.KIND,
    "backends": {"tensor 4096x2048x1024": "triton"},
    "tiles": {"triton tensor fast 4096x2048x1024": {"columns": 128, "stages": 3, "cluster": 1, "group": 16}},
}


@pytest.fixture(autouse=True)
def no_table(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tuning.table_for.cache_clear()
    yield
    fp8jax.load_tuning(None)


def load(tmp_path, content):
    path = tmp_path / "my täble.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    fp8jax.load_tuning(path)


def tiles_used():
    class Spy(Triton):
        def launch_gemm(self, *arrays, plan):
            used.append(plan.tiles)
            return jnp.zeros((4096, 1024))

    used = []
    a, b = (QArray(jax.ShapeDtypeStruct((n, 2048), fp8jax.E4M3), jnp.ones((1, 1)), PER_TENSOR) for n in (4000, 1024))
    jax.eval_shape(lambda a, b: product(Spy(device_kind=h100.KIND), a, b, out_dtype=jnp.float32, promote=False), a, b)
    return used[0]


def test_a_table_of_format_1_chooses_the_backend_and_the_tiles(tmp_path):
    assert tuning.tuned_backend(KEY, h100.KIND) is None
    assert tiles_used() != TILES
    load(tmp_path, FORMAT_1)
    backend, why = choose(CALL)
    assert (backend.name, why) == ("triton", "fastest in the tuning table")
    assert tiles_used() == TILES
    assert choose(call(shape=(8192, 2048, 1024)))[1] != why


def mosaic_tiles(scales, promote, m=4000, out_dtype=jnp.bfloat16, dtypes=(fp8jax.E4M3,) * 2):
    options = {"dtypes": tuple(map(jnp.dtype, dtypes)), "blocks": BLOCKS[scales], "out_dtype": jnp.dtype(out_dtype)}
    gemm, backend = (
        Gemm(m=m, k=2048, n=1024, promote=promote, may_split=promote, **options),
        Mosaic(device_kind=h100.KIND),
    )
    return backend.tuned_tiles(gemm) or backend.candidates(gemm)[0]


def test_every_entry_of_a_released_table_holds():
    fp8jax.load_tuning(Path(__file__).with_name("tuning_format_1.json"))
    assert mosaic_tiles(GemmScales.TENSOR, False) == Tiles(256, 4, 2, 4)
    assert mosaic_tiles(GemmScales.TENSOR, True, out_dtype=jnp.float32) == Tiles(256, 4, 2, 16)
    assert mosaic_tiles(GemmScales.ROW, False) == Tiles(256, 4, 1, 16)
    assert mosaic_tiles(GemmScales.BLOCK_1D2D, True) == Tiles(128, 6, 2, 8)
    assert mosaic_tiles(GemmScales.BLOCK_1D1D, True) == Tiles(128, 6, 2, 4)
    backends = [tuning.tuned_backend(f"{scales} 4096x2048x1024", h100.KIND) for scales in ("tensor", "row", "block")]
    assert backends == ["triton", "xla", "mosaic"]


def test_every_entry_of_a_table_of_format_2_holds():
    fp8jax.load_tuning(Path(__file__).with_name("tuning_format_2.json"))
    assert mosaic_tiles(GemmScales.TENSOR, True, out_dtype=jnp.float32) == Tiles(mainloop="split", interval=8)
    assert mosaic_tiles(GemmScales.TENSOR, True) == Tiles(256, 4, 2, 16)  # from the key of format 1 beside it
    assert mosaic_tiles(GemmScales.TENSOR, False, 3) == Tiles(32, 16, 1, 1, rows=64)
    assert mosaic_tiles(GemmScales.BLOCK_1D2D, True) == Tiles(mainloop="pingpong")
    wgrad = dataclasses.replace(layer_gemms(fp8jax.CurrentScaling(), 2048, 4096, 1024)["wgrad"], epilogue="accumulate")
    assert Mosaic(device_kind=h100.KIND).tuned_tiles(wgrad) == Tiles()
    assert choose(CALL)[0].name == "triton"


@needs_mosaic
def test_a_dense_entry_does_not_choose_for_groups_and_their_own_does():
    x, w = jax.ShapeDtypeStruct((1024, 256), jnp.bfloat16), jax.ShapeDtypeStruct((4, 256, 256), jnp.bfloat16)

    def backend_with(key):
        with tuning.trying(tuning.Table(h100.KIND, {key: "xla"})):
            return fp8jax.explain(
                lambda x, w: fp8jax.ragged_dot(x, w, [256] * 4, recipe="block"), x, w, target=h100.KIND
            )[0].backend

    assert backend_with("block 1024x256x256") == "mosaic"
    assert backend_with("block 1024x256x256 4 groups") == "xla"


@needs_mosaic
@pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
def test_experts_run_the_tiles_that_the_tuner_enters_for_them(recipe, monkeypatch):
    from pallas_kernels.mosaic import grouped_gemm

    used, chosen = [], Tiles(128, 6, 1, 16)
    for name in ("along_m", "along_k"):
        kernel = getattr(grouped_gemm, name)
        monkeypatch.setattr(
            grouped_gemm, name, lambda *a, kernel=kernel, **k: used.append(k["plan"].tiles) or kernel(*a, **k)
        )
    gemms = [
        layer_gemms(for_layers(fp8jax.get_recipe(recipe)), 512, k, n, groups=4) for k, n in ((256, 256), (128, 256))
    ]
    table = tuning.Table("cpu", tiles={tuning.gemm_key("mosaic", gemm): chosen for of in gemms for gemm in of.values()})
    layer = fp8jax.nnx.MoE(256, 128, 4, 2, dtype=jnp.bfloat16, recipe=recipe, backend="mosaic", rngs=nnx.Rngs(0))
    with tuning.trying(table), warnings.catch_warnings(action="ignore"), jax.default_device(jax.devices("cpu")[0]):
        step = jax.value_and_grad(lambda layer, x: layer(x).sum(), (0, 1))
        jax.jit(step).lower(layer, jnp.ones((256, 256), jnp.bfloat16))
    assert used == [chosen] * 6


def test_each_gemm_has_its_own_entry_and_no_variant_is_a_default(tmp_path):
    split, few = Tiles(mainloop="split", interval=8), Tiles(32, 16, 1, 1, rows=64)
    tiles = {
        "mosaic tensor promoted 4096x2048x1024 float32": split,
        "mosaic tensor promoted 4096x2048x1024 bfloat16": CUBLASLT,
        "mosaic tensor fast 64x2048x1024 bfloat16": few,
    }
    cases = [(True, 4000, jnp.float32), (True, 4000), (False, 3)]
    assert {variant_of(mosaic_tiles(GemmScales.TENSOR, *case)) for case in cases} == {"plain"}
    load(tmp_path, tuning.Table(h100.KIND, {}, tiles).text().encode())
    assert [mosaic_tiles(GemmScales.TENSOR, *case) for case in cases] == [split, CUBLASLT, few]
    assert variant_of(mosaic_tiles(GemmScales.TENSOR, False, 65)) == "plain"
    assert variant_of(mosaic_tiles(GemmScales.TENSOR, True, dtypes=(fp8jax.E5M2,) * 2)) == "plain"


@pytest.mark.parametrize("entry", [{"mainloop": "stream-k"}, {"mainloop": "split", "interval": 3}, {"warps": 8}])
def test_a_variant_that_this_version_lacks_loses_only_its_entry(tmp_path, entry):
    backends = FORMAT_1["backends"] | {"row 128x128x128": "cutlass"}
    with pytest.warns(UserWarning, match="loses 'row 128x128x128', 'newer': this fp8jax lacks"):
        load(tmp_path, FORMAT_1 | {"format": 2, "backends": backends, "tiles": FORMAT_1["tiles"] | {"newer": entry}})
    assert tiles_used() == TILES
    assert tuning.tuned_backend(KEY, h100.KIND) == "triton"


@pytest.mark.parametrize("has_table", [False, True])
def test_what_a_run_recorded_holds_whatever_the_host_has_in_its_cache(tmp_path, has_table):
    if has_table:
        load(tmp_path, FORMAT_1)
    recorded = tuning.in_use(h100.KIND)
    tuning.Table(h100.KIND, {KEY: "xla"}, {}).write(tuning.default_path(h100.KIND))
    fp8jax.load_tuning(None)
    tuning.use(recorded, "the run's")
    assert tuning.tuned_backend(KEY, h100.KIND) == ("triton" if has_table else None)


def test_a_shipped_table_comes_after_the_one_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_SHIPPED", tmp_path)
    own = tuning.default_path(h100.KIND)
    for path, name in ((tmp_path / own.name, "xla"), (own, "triton")):
        tuning.Table(h100.KIND, {KEY: name}, {}).write(path)
        fp8jax.load_tuning(None)
        assert tuning.tuned_backend(KEY, h100.KIND) == name


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["split", "xla"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*vars(TILES), "x"]), inner, max_size=4)
    ),
    max_leaves=6,
)
TABLES = st.fixed_dictionaries(
    {
        "format": st.just(2) | ANY_JSON,
        "device_kind": st.just(h100.KIND) | ANY_JSON,
        "backends": st.fixed_dictionaries({KEY: ANY_JSON}) | ANY_JSON,
        "tiles": st.fixed_dictionaries({"mosaic tensor fast 4096x2048x1024": ANY_JSON}) | ANY_JSON,
    }
).map(lambda table: json.dumps(table).encode())
VALID = json.dumps(FORMAT_1).encode()
SPLICED = st.builds(
    lambda at, junk: VALID[:at] + junk + VALID[at + 1 :], st.integers(0, len(VALID)), st.binary(max_size=3)
)


@hypothesis.settings(max_examples=400)
@hypothesis.given(TABLES | SPLICED | st.binary(max_size=20))
def test_any_file_gives_a_table_that_can_be_written_again_or_a_warning(content):
    with warnings.catch_warnings(record=True, action="always") as caught:
        table = tuning.parse(content, "fuzzed")
    assert table is not None or caught
    if table is not None:
        assert tuning.parse(table.text(), "again") == table
        assert set(table.backends.values()) <= {"mosaic", "triton", "xla"}
        assert all(isinstance(hash(tiles), int) and tiles.mainloop for tiles in table.tiles.values())


def test_the_table_in_the_cache_is_read_unasked():
    tuning.Table(h100.KIND, {KEY: "xla"}, {}).write(tuning.default_path(h100.KIND))
    assert tuning.tuned_backend(KEY, h100.KIND) == "xla"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved_again(tmp_path, encoding):
    load(tmp_path, json.dumps(FORMAT_1, indent=2).replace("\n", "\r\n").encode(encoding))
    assert tuning.tuned_backend(KEY, h100.KIND) == "triton"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (json.dumps(FORMAT_1).encode()[:-9], "line 1"),
        (b"\xff\xfe\xfd", "decode"),
        (b"[" * 100_000, "recursion"),
        (b" " * (tuning.MAX_BYTES + 1), "larger than 4 MiB"),
        ([], "indices"),
        ({"format": 1}, "has no 'tiles'"),
        (FORMAT_1 | {"format": 3}, "format is 3"),
        (FORMAT_1 | {"backends": []}, "items"),
        (FORMAT_1 | {"tiles": {"key": {"stages": "many"}}}, "many"),
    ],
    ids=range(10),
)
def test_a_damaged_table_is_ignored_with_a_warning(tmp_path, content, cause):
    with pytest.warns(UserWarning, match=f"damaged tuning table.*{cause}"):
        load(tmp_path, content)
    assert tuning.tuned_backend(KEY, h100.KIND) is None


def test_a_table_from_another_gpu_is_ignored_with_one_warning(tmp_path):
    load(tmp_path, FORMAT_1)
    with pytest.warns(UserWarning, match="it is for NVIDIA H100.*this is NVIDIA H200"):
        assert tuning.tuned_backend(KEY, "NVIDIA H200") is None
    with warnings.catch_warnings(action="error"):
        assert tuning.tuned_backend(KEY, "NVIDIA H200") is None


def test_tiles_that_no_kernel_offers_are_not_used(tmp_path):
    default = tiles_used()
    load(tmp_path, FORMAT_1 | {"tiles": {"triton tensor fast 4096x2048x1024": {"columns": 384, "stages": 0}}})
    with pytest.warns(UserWarning, match="Ignoring 'triton tensor fast 4096x2048x1024 float32'.*128×384"):
        assert tiles_used() == default


def test_a_missing_table_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="fp8jax tune --out"):
        fp8jax.load_tuning(tmp_path / "absent.json")
