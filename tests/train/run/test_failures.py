"""A failure ends a command with a message that names its cause."""

import os
import resource
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from fp8jax_train.cli import main
from fp8jax_train.errors import UserError
from fp8jax_train.files import replacing
from fp8jax_train.run.loop import train
from fp8jax_train.run.metrics import RunLog
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_save_that_finds_no_room_ends_in_two_lines(tmp_path):
    (tmp_path / "text.txt").write_text(Path(os.__file__).read_text()[:3000])
    limited = (
        "import resource; from fp8jax_train.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (16384, 16384)); main()"
    )
    keys = (*small.KEYS, "precision.recipe=bf16", "steps=1", "data.path=text.txt", "out_dir=run")
    environment = os.environ | small.ONE_CPU | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-B", "-c", limited, "train", "tiny", *keys]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        f"Could not write a checkpoint in {tmp_path}/run/checkpoints: File too large.",
        "The same command resumes the run.",
    ]


@pytest.fixture
def limit_files():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (before[0] if size is None else size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_tensorboard_and_whole_files_raise_when_the_disk_is_full(tmp_path, limit_files):
    log = RunLog(tmp_path, tensorboard=True)
    log.rewind(0)
    limit_files(64)  # The row fits in metrics.jsonl, and the event file is already longer.
    with pytest.raises(OSError, match="File too large"):
        log.metrics({"step": 1, "loss": 1.0})
    with pytest.raises(OSError, match=r"File too large: .*run\.json"), replacing(tmp_path / "run.json") as file:
        file.write(bytes(100))
    limit_files(None)
    log.close()
    assert small.rows(tmp_path) == [{"step": 1, "loss": 1.0}]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["model.attention=cudnn"], "it needs an NVIDIA GPU from Ampere on, not cpu"),
        (["precision.backend=triton", "precision.recipe=mxfp8"], "not by 1×32. Use precision.backend=auto"),
    ],
)
def test_a_kernel_that_cannot_run_is_a_message(tmp_path, capsys, keys, cause):
    with pytest.raises(SystemExit) as stop:
        main(["train", "tiny", *small.KEYS, *keys, f"out_dir={tmp_path}"])
    assert (stop.value.code, cause in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize("error", [AssertionError(), RuntimeError("Unable to initialize backend 'cuda'")])
def test_a_platform_with_no_device_is_a_message(monkeypatch, error):
    monkeypatch.setattr("jax.devices", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match=r"JAX could not start: (JAX_PLATFORMS=.* has no device|Unable to initialize)"):
        train(small.config())
