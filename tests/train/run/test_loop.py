import json
import shutil
import signal

import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from fp8jax_train.config.load import load_config
from fp8jax_train.errors import UserError
from fp8jax_train.models.weights import load_model, weight_reader
from fp8jax_train.parallel.mesh import one_device_mesh
from fp8jax_train.run.lock import RunLock
from fp8jax_train.run.loop import Trainer, train
from fp8jax_train.run.sources import open_source
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEYS = small.LONGER


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory, quick_compiles):
    folder = tmp_path_factory.mktemp("runs") / "entier é"
    small.finish(small.start(*KEYS, f"out_dir={folder}", "tensorboard=true"))
    return folder


@pytest.fixture
def copied_run(whole_run, tmp_path):
    return shutil.copytree(whole_run, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_learns_and_logs_each_step_once(whole_run):
    rows = small.rows(whole_run)
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[0]["loss"] == pytest.approx(np.log(256), abs=0.1)
    assert rows[-1]["val_loss"] < 3.4
    assert (
        min(rows[-1][key] for key in ("grad_norm", "tokens_per_second", "tflops_per_device", "peak_memory_bytes")) > 0
    )
    assert rows[-1]["learning_rate"] == pytest.approx(1e-3, rel=0.01)
    assert rows[-1]["health"]["blocks/0/mlp/down"]["gradient"]["amax"] > 0
    assert small.events(whole_run) == []
    assert list(json.loads((whole_run / "run.json").read_text())["backends"]) == ["xla"]


def test_tensorboard_has_the_same_figures(whole_run):
    (path,) = (whole_run / "tensorboard").iterdir()
    content, found = path.read_bytes(), {}
    while content:  # A record is a length, its checksum, an event and its checksum.
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    last = small.rows(whole_run)[-1]
    assert found[60, "loss"] == last["loss"]
    assert found[60, "health/blocks/0/qkv/input/amax"] == last["health"]["blocks/0/qkv"]["input"]["amax"]


def test_stopped_and_killed_it_ends_on_the_same_bits(whole_run, tmp_path):
    # Evaluating more often must change nothing either.
    keys = (*KEYS, f"out_dir={tmp_path}", "eval_every=7")
    for number, step in ((signal.SIGINT, 3), (signal.SIGTERM, 22)):
        assert f"saved at step {step}" in small.finish(small.start(*keys, signal_at=(step, number)), 128 + number)
        assert (tmp_path / "checkpoints" / str(step)).is_dir()
    # The checkpoint of step 40 is being written then.
    small.finish(small.start(*keys, signal_at=(42, signal.SIGKILL)), -signal.SIGKILL)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 4')
    assert "Resuming from step" in small.finish(small.start(*keys))
    found, expected = small.losses(tmp_path), small.losses(whole_run)
    assert [row[:2] for row in found] == [row[:2] for row in expected]
    assert found[-1] == expected[-1]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("seed=1", r"different run, with seed=0 \(now 1\)"),
        ("model.layers=2", "model.layers=1"),
        ("optim.learning_rate=1", "optim.learning_rate"),
        (f"data.path={small.SCRIPT}", "on other tokens"),
        ("precision.recipe=bf16", "finished run with precision.recipe=delayed"),
    ],
    ids=lambda value: value.split("=")[0][:20],
)
def test_another_run_overwrites_nothing(copied_run, key, message):
    before = contents(copied_run)
    with pytest.raises(UserError, match=message):
        train(small.config(*KEYS, f"out_dir={copied_run}", key))
    assert contents(copied_run).items() >= before.items()


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Mosaic needs JAX 0.11")
@pytest.mark.filterwarnings("ignore:.*interpret")
def test_interpreted_mosaic_trains_as_xla_does_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fp8jax_train.run.loop.make_mesh", lambda _: one_device_mesh())
    keys = ("precision.backend=mosaic", "steps=2", "checkpoint.every=1", "data.val_batches=1")
    first, second = (Trainer(small.config(*keys, f"out_dir={tmp_path}")) for _ in range(2))
    first.run()
    assert "Backend: mosaic" in capsys.readouterr().out
    whole = small.losses(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "2")
    second.train_step, second.eval_step = first.train_step, first.eval_step
    second.run()
    assert "Resuming from step 1" in capsys.readouterr().out
    assert small.losses(tmp_path) == whole
    train(small.config(*keys, f"out_dir={tmp_path / 'xla'}", "precision.backend=xla"))
    found, expected = ([(r["loss"], r["grad_norm"]) for r in small.rows(path)] for path in (tmp_path, tmp_path / "xla"))
    np.testing.assert_allclose(found, expected, rtol=2e-3)


def test_a_second_trainer_and_a_strangers_folder_are_refused(tmp_path):
    (first := RunLock(tmp_path, tmp_path / "checkpoints")).take()
    with pytest.raises(UserError, match="Another trainer is running"):
        train(small.config(f"out_dir={tmp_path}"))
    first.release()
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="no run of fp8jax"):
        train(small.config(f"out_dir={tmp_path}"))


def test_it_goes_on_in_bf16_on_another_mesh_past_a_damaged_checkpoint(whole_run, copied_run, caplog):
    shutil.rmtree(copied_run / "checkpoints" / "60" / "optimizer")
    train(small.config(*KEYS, f"out_dir={copied_run}", "precision.recipe=bf16", "mesh.data=2", "mesh.tensor=2"))
    assert "step 60 is damaged" in caplog.text
    assert "It is dropped" in caplog.text
    assert (copied_run / "checkpoints" / "60.damaged-1").is_dir()
    found, expected = ([row["loss"] for row in small.rows(folder)] for folder in (copied_run, whole_run))
    assert found[:40] == expected[:40]
    assert found[40:] != expected[40:]
    np.testing.assert_allclose(found, expected, rtol=0.01)
    assert json.loads((copied_run / "run.json").read_text())["config"]["precision.recipe"] == "bf16"


def test_init_from_brings_a_runs_architecture_and_weights(whole_run, tmp_path):
    config = load_config("tiny", [f"init_from={whole_run}", f"out_dir={tmp_path}", "model.scan=true", "mesh.tensor=2"])
    assert (config.model.width, config.model.layers) == (32, 1)
    trainer = Trainer(config)
    trainer.load_state()
    saved = open_source(str(whole_run)).reader(one_device_mesh())
    for name in ("embedding", "blocks/0/mlp/gate_up/kernel", "blocks/0/qkv/scale"):
        np.testing.assert_array_equal(weight_reader(trainer.state.model)(name), saved(name))
    assert np.abs(np.asarray(saved("norm")) - 1).max() > 0.01
    with pytest.raises(UserError, match="lack blocks/1/"):
        load_model(small.config("model.layers=2"), one_device_mesh(), saved)
