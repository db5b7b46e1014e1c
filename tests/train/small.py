"""A run so small that a step takes milliseconds, and ways to start it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from fp8jax_train.config_file import load_config
from fp8jax_train.metrics import read_rows

SCRIPT = Path(__file__).parents[2] / "train" / "train.py"
KEYS = (
    "steps=12",
    "log_every=1",
    "eval_every=0",
    "tensorboard=false",
    "model.width=32",
    "model.layers=1",
    "model.heads=4",
    "model.kv_heads=2",
    "model.mlp_width=64",
    "data.batch_size=8",
    "data.seq_len=16",
    "data.val_batches=2",
    "optim.learning_rate=1e-2",
    "optim.warmup_steps=2",
    "checkpoint.every=4",
)


def config(*keys):
    return load_config("tiny", [*KEYS, *keys])


def environment(devices=1):
    return os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}


def start(*keys, devices=1, **options):
    command = [sys.executable, SCRIPT, "tiny", *KEYS, *keys]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment(devices), **pipes | options)


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output


def read_until(process, text):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if text in line:
            return
    raise AssertionError(f"The trainer never said {text!r}:\n{''.join(seen)}")


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(row["step"], row["loss"], row.get("val_loss")) for row in rows(folder)]


def events(folder):
    return read_rows(Path(folder) / "events.jsonl")
