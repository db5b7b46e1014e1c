"""The storage clients read their addresses once, so only processes that start with the stand-in's may see gs://."""

import contextlib
import http
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.train import bucket, small

pytestmark = pytest.mark.usefixtures("quick_compiles")

RUN = (
    "data.path=gs://store/tokens/*.npy",
    "checkpoint.dir=gs://store/run",
    "checkpoint.keep=2",
    "precision.recipe=bf16",
)
READ_FAILURES = [  # TensorStore reads the arrays, and gcsfs the rest.
    *(("weights/.*d/", status) for status in (400, 401, 403, 429, 503)),
    ("optimizer/manifest", 403),
    ("format/metadata", 401),
    ("weights/_METADATA", 403),
]
CLI = """
import json, sys
from orbax.checkpoint._src.serialization import tensorstore_utils
from fp8jax_train.cli import main
from fp8jax_train.run import lock
# TensorStore would retry for a quarter of an hour.
tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT["gcs_request_retries"] = {"max_retries": 3, "initial_delay": "1ms"}
lock.RENEW_SECONDS, lock.EXPIRY_SECONDS = 0.5, 2
for line in sys.stdin:
    try:
        main(json.loads(line))
    except SystemExit as stop:
        print("\\nstatus", stop.code, flush=True)
"""


@pytest.fixture
def store(tmp_path):
    """The server, and a function that runs a command beside it and returns what that printed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with bucket.serving() as server:
        environment = os.environ | small.ONE_CPU | server.environment
        with subprocess.Popen([sys.executable, "-c", CLI], env=environment, cwd=tmp_path, **pipes) as process:

            def command(*arguments, status=0):
                print(json.dumps(arguments), file=process.stdin, flush=True)
                said = ""
                while (line := process.stdout.readline()) and not line.startswith("status"):
                    said += line
                assert line == f"status {status}\n", said
                return said

            yield server, command


@contextlib.contextmanager
def another_trainer(server):
    """Renews a lease on the run, and leaves it behind."""

    def renew():
        generation = next(server.generations)
        server.objects["run/.lock.lease"] = json.dumps({"host": "elsewhere", "n": generation}).encode(), generation

    def keep_renewing():
        while not done.wait(0.1):
            renew()

    renew()
    done, thread = threading.Event(), threading.Thread(target=keep_renewing)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def saved(server):
    return {name.split("/")[1] for name in server.objects if name.startswith("run/")}


def test_a_run_lives_in_a_bucket_through_a_failed_save_and_the_loss_of_its_folder(store, tmp_path):
    server, command = store
    server.objects["text/a.txt"] = Path(os.__file__).read_bytes(), 1
    command("tokenize", "gs://store/text", "--out", "gs://store/tokens/a.npy")
    assert "already there" in command("tokenize", "gs://store/text", "--out", "gs://store/tokens/a.npy", status=2)
    train = ("train", "tiny", *small.KEYS, *RUN)
    assert "No file matches 'gs://store/none'" in command(*train, "data.path=gs://store/none", "out_dir=none", status=2)

    server.refused = "^run/8/optimizer/.*/d/"
    assert "HTTP 403, Forbidden. The checkpoint of step 4 is whole" in command(*train, "out_dir=first", status=1)
    # Writes that were under way may still arrive after the clean-up. The next save removes them.
    assert saved(server) - {"8"} == {"4", "run.json"}
    assert "run/8/commit_success.txt" not in server.objects
    server.objects["run/8/weights/half"] = b"as a kill leaves it", 1
    server.refused, first = None, small.losses(tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    assert "holds a different run, with seed=0" in command(*train, "out_dir=second", "seed=1", status=2)
    assert "Resuming from step 4" in command(*train, "out_dir=second")
    assert small.losses(tmp_path / "second")[:4] == first[4:8]
    assert saved(server) == {"8", "12", "run.json"}

    for pattern, status in READ_FAILURES:
        server.unreadable, server.failures = f"^run/12/{pattern}", [status] * 10_000
        said = command(*train, "out_dir=second", status=1)
        assert http.HTTPStatus(status).phrase in said
        assert "Nothing was changed" in said
        assert "Traceback" not in said
        assert saved(server) == {"8", "12", "run.json"}
    server.unreadable, server.failures = "^run/12/weights/.*d/", [429, 503]
    assert "already at step 12" in command(*train, "out_dir=second")
    assert server.failures == []

    with another_trainer(server):
        assert "Another trainer is running in gs://store/run, on elsewhere" in command(*train, "out_dir=b", status=2)
    assert "Waiting up to 2 s" in command(*train, "out_dir=second")  # Its lease is still there, as after a kill.
    assert saved(server) == {"8", "12", "run.json"}

    del server.objects["run/12/weights/manifest.ocdbt"]
    assert "Resuming from step 8" in command(*train, "out_dir=second")
    assert saved(server) == {"8", "12", "12.damaged-1", "run.json"}

    assert "copy its checkpoints" in command(*train, "out_dir=second", "checkpoint.dir=null", status=2)
    command("export", "second", "--out", "exported")
    tokens, generation = server.objects["tokens/a.npy"]
    server.objects["tokens/a.npy"] = tokens[:-1] + b"?", generation + 1000
    assert "on other tokens" in command(*train, "out_dir=second", "steps=13", status=2)
