"""Real processes, which meet only on this machine's loopback address."""

import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from fp8jax_train.errors import UserError
from fp8jax_train.parallel.hosts import joined
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

# At a higher rate, runs that differ only in their rounding drift apart by percents, which would hide a real difference.
KEYS = (*small.LONGER, "optim.learning_rate=2e-3")


def reserved_port():
    """A socket that holds a port, and accepts nothing on it."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


def cluster(port, index, timeout):
    keys = {"coordinator": f"127.0.0.1:{port}", "process_count": 2, "process_index": index, "timeout": timeout}
    return [f"distributed.{key}={value}" for key, value in keys.items()]


def start_pair(folder, signal_at, pause=0, keys=KEYS):
    """Two processes, of which the second gets the signal.

    On a CPU, a collective only meets its peer if both were compiled from the same lines. So both processes enter by one
    script, and neither takes an executable from the cache.
    """
    with reserved_port() as holder:
        port = holder.getsockname()[1]
    first, second = ((*keys, f"out_dir={folder}", *cluster(port, index, 40)) for index in range(2))
    with mock.patch.dict(os.environ, JAX_ENABLE_COMPILATION_CACHE="false"):
        return small.start(*first, signal_at=(0, 0)), small.start(*second, signal_at=signal_at, pause=pause)


def test_a_pipeline_over_two_processes_follows_one_device(tmp_path):
    keys = "precision.recipe=delayed", "model.layers=2", "model.scan=true", "optim.microbatches=2", "steps=6"
    for process in start_pair(tmp_path / "pair", (0, 0), keys=(*keys, "mesh.pipeline=2")):
        small.finish(process)
    small.finish(small.start(*keys, f"out_dir={tmp_path / 'one'}"))
    pair, one = ([row["loss"] for row in small.rows(tmp_path / name)] for name in ("pair", "one"))
    np.testing.assert_allclose(pair, one, rtol=5e-3)


def test_two_processes_stop_together_survive_a_kill_and_hand_over_to_one(tmp_path):
    folder = tmp_path / "pair"
    first, second = start_pair(folder, (5, signal.SIGTERM), pause=2)
    assert "Stopped and saved" in small.finish(first, 143)
    assert "loss" not in small.finish(second, 143)
    stopped = small.rows(folder)[-1]["step"]
    writers = {path.name for path in (folder / "checkpoints" / str(stopped) / "weights").glob("ocdbt.process_*")}
    assert writers == {"ocdbt.process_0", "ocdbt.process_1"}

    first, second = start_pair(folder, (stopped + 3, signal.SIGKILL))
    small.finish(second, -signal.SIGKILL)
    assert f"step {stopped + 1}/" in first.communicate(timeout=90)[0]
    assert first.returncode != 0

    assert "Resuming from step" in small.finish(small.start(*KEYS, f"out_dir={folder}"))
    small.finish(small.start(*KEYS, f"out_dir={tmp_path / 'one'}"))
    found, expected = (np.array([row[:2] for row in small.losses(path)]) for path in (folder, tmp_path / "one"))
    np.testing.assert_allclose(found[:5], expected[:5], rtol=1e-3)
    np.testing.assert_allclose(found, expected, rtol=2e-3)


SLOW_FIRST = """
import sys, time
from fp8jax_train.config.load import load_config
from fp8jax_train.errors import UserError
from fp8jax_train.parallel import hosts

def tokenize():
    time.sleep(33)  # A collective on a CPU waits 30 s.
    raise UserError("slow and wrong")

try:
    with hosts.joined(load_config("tiny", sys.argv[1:]).distributed):
        hosts.on_first(tokenize)
except UserError as error:
    print(error)
"""


def test_the_others_wait_for_a_slow_first_process_and_hear_of_its_mistake():
    with reserved_port() as holder:
        port = holder.getsockname()[1]
    options = {"env": os.environ | small.ONE_CPU | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, "text": True}
    commands = [[sys.executable, "-c", SLOW_FIRST, *cluster(port, index, 60)] for index in range(2)]
    first, second = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for command in commands]
    assert "slow and wrong" in small.finish(first)
    assert "Process 0 stopped" in small.finish(second)


def test_an_unreachable_coordinator_times_out(tmp_path):
    with reserved_port() as holder:
        port = holder.getsockname()[1]
        said = small.finish(small.start(f"out_dir={tmp_path}", *cluster(port, 1, 1)), 2)
    assert f"the coordinator at 127.0.0.1:{port} within 1 s" in said
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["distributed.process_count=2"], "needs distributed.coordinator and distributed.process_index"),
        ([*cluster(1, 0, 1), "distributed.coordinator=127.0.0.1"], "HOST:PORT"),
        (cluster(1, 2, 1), "must be below"),
    ],
)
def test_an_incomplete_cluster_is_refused_before_connecting(keys, message):
    with pytest.raises(UserError, match=message), joined(small.config(*keys).distributed):
        pass
