"""A run so small that a step takes milliseconds, and ways to start it."""

# mypy: allow-untyped-defs
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from fp8jax_train.config.load import load_config
from fp8jax_train.run.metrics import read_rows

SCRIPT = Path(__file__).parents[2] / "train" / "train.py"
PATIENCE = 400
ONE_CPU = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=1"}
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


# Several files train this same run, so that it is compiled once.
LONGER = ("precision.recipe=delayed", "steps=60", "checkpoint.every=20")


def config(*keys):
    return load_config("tiny", [*KEYS, *keys])


def start(*keys, signal_at=None, pause=0):
    """A trainer in a process of its own. With `signal_at`, a (step, signal), it is sent that signal at that step."""
    entry = [SCRIPT] if signal_at is None else ["-m", "tests.train.signalled", *map(str, (*signal_at, pause))]
    command = [sys.executable, *entry, "tiny", *KEYS, *keys]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(command, env=os.environ | ONE_CPU, cwd=SCRIPT.parents[1], **pipes)
    watchdog = threading.Timer(PATIENCE, process.kill)  # A hang fails its test, and leaves no process behind.
    watchdog.daemon = True
    watchdog.start()
    return process


def finish(process, status=0):
    output = process.communicate()[0]
    assert process.returncode == status, output
    return output


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(row["step"], row["loss"], row.get("val_loss")) for row in rows(folder)]


def events(folder):
    return read_rows(Path(folder) / "events.jsonl")
