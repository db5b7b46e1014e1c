import dataclasses
import json
import types

import pytest

from fp8jax._backends.child import Child
from fp8jax._gpus import tuning
from fp8jax._perf import tune as tuner
from fp8jax_train.cli import main
from fp8jax_train.commands import tune
from fp8jax_train.config.load import load_config
from tests.fp8jax.perf import stand_in

OFFERED = stand_in.DEFAULT, stand_in.WRONG, stand_in.WINNER


def status_of(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["tune", *arguments])
    return ended.value.code


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """A GPU is pretended, and the layers that would be timed on it are listed."""
    layers = []

    def layer_jobs(recipe, target, m, k, n):
        layers.append((recipe.name, m, k, n))
        return [
            job._replace(gemm=dataclasses.replace(job.gemm, n=128 * len(layers))) for job in stand_in.jobs(*OFFERED)
        ]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tune, "_gpu", lambda: types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H200"))
    monkeypatch.setattr(Child, "call", lambda _, function, *arguments: function(*arguments))
    monkeypatch.setattr(tuner, "layer_jobs", layer_jobs)
    stand_in.pretend_a_gpu(monkeypatch.setattr)
    return layers


def test_each_run_adds_to_the_table_and_names_what_it_left_out(tuned, capsys):
    assert status_of("--shape", "8192 X 4096 × 1024", "--recipe", "Block, current") == 0
    assert status_of("--shape", "1x2x3") == 0
    assert tuned == [("block", 8192, 4096, 1024), ("current", 8192, 4096, 1024), ("current", 1, 2, 3)]
    assert list(tuning.read(tuning.default_path("NVIDIA H200")).tiles.values()) == [stand_in.WINNER] * 3
    said = capsys.readouterr().out
    assert (said.count("which differs from xla"), said.count("6.00× the default's speed")) == (3, 3)


def test_a_config_gives_what_one_device_multiplies():
    config = load_config("llama3-8b", ["mesh.tensor=2", "data.batch_size=8", "data.seq_len=8192"])
    shapes = [(16384, 4096, 3072), (16384, 2048, 4096), (16384, 4096, 14336), (16384, 7168, 4096)]
    assert tune.layer_shapes(config, 8) == shapes


def test_a_config_with_experts_gives_their_rows_and_how_many_a_device_holds():
    config = load_config(
        "qwen3-30b-a3b", ["mesh.expert=4", "data.batch_size=8", "data.seq_len=1024", "optim.microbatches=1"]
    )
    assert tune.layer_shapes(config, 8)[2:] == [(8192, 2048, 1536, 32), (8192, 768, 2048, 32)]


def test_a_config_brings_its_recipe(tuned):
    assert status_of("tiny", "precision.recipe=rowwise") == 0
    assert {layer[0] for layer in tuned} == {"rowwise"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "Say what to tune"),
        (("--shape", "4096x4096"), "not three sizes"),
        (("--shape", "0x1x1"), "not three sizes"),
        (("--shape", "1x1x1", "--recipe", "fp4"), "fp4"),
        (("--shape", "1x1x1", "--recipe", "bf16"), "nothing to tune"),
    ],
)
def test_mistakes(tuned, capsys, arguments, cause):
    assert status_of(*arguments) == 2
    assert cause in capsys.readouterr().err
    assert not tuned


def test_another_file_is_not_overwritten(tuned, tmp_path, capsys):
    path = tmp_path / "notes.json"
    path.write_text(json.dumps({"mine": 1}))
    with pytest.warns(UserWarning, match="damaged"):
        assert status_of("--shape", "1x1x1", "--out", str(path)) == 2
    assert "is not a tuning table" in capsys.readouterr().err
    assert json.loads(path.read_text()) == {"mine": 1}


def test_with_no_gpu_nothing_is_timed(monkeypatch, capsys):
    monkeypatch.setattr("jax.local_devices", lambda: [types.SimpleNamespace(platform="cpu", device_kind="cpu")])
    assert status_of("--shape", "1x1x1") == 2
    assert "on a GPU" in capsys.readouterr().err
