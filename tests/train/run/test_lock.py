"""The lock on local folders. test_bucket.py has it in a bucket."""

import json
import os
import threading

import pytest

from fp8jax_train.errors import UserError
from fp8jax_train.run import lock
from fp8jax_train.run.lock import Lease, RunLock


@pytest.fixture(autouse=True)
def take(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 30)
    taken = []

    def take(out_dir):
        taken.append(RunLock(tmp_path / out_dir, tmp_path / "checkpoints"))
        taken[-1].take()
        return taken[-1]

    yield take
    for each in taken:
        each.release()


def test_two_out_dirs_do_not_share_a_checkpoint_dir_until_one_lets_go(take, tmp_path):
    first = take("first")
    with pytest.raises(UserError, match=r"Another trainer is running in .*checkpoints, on .* with out_dir=.*first"):
        take("second")
    first.confirm()
    first.release()
    assert list((tmp_path / "checkpoints").iterdir()) == []
    take("third").confirm()


def test_a_killed_trainers_own_folder_takes_over_at_once(take, tmp_path, capsys):
    first, lease = take("run"), tmp_path / "checkpoints" / ".lock.lease"
    left_behind = lease.read_bytes()
    first.release()
    lease.write_bytes(left_behind)
    take("run")
    assert "Waiting" not in capsys.readouterr().out
    assert json.loads(lease.read_bytes())["token"] != json.loads(left_behind)["token"]


def test_a_silent_trainer_loses_its_lease_and_stops_before_it_writes_again(take, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.2)
    (suspended := Lease(str(tmp_path / "checkpoints"), {"host": "elsewhere"})).take()
    take("run")
    assert "Waiting" in capsys.readouterr().out
    statuses = []
    monkeypatch.setattr(os, "_exit", statuses.append)
    suspended.renew()
    assert statuses == [1]
    assert "taken by another trainer" in capsys.readouterr().err


@pytest.mark.parametrize("left_behind", [None, b"", b"[1]", b'{"host": "dead"}'])
def test_of_trainers_that_start_together_exactly_one_wins(tmp_path, monkeypatch, left_behind):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.1)
    if left_behind is not None:
        (tmp_path / ".lock.lease").write_bytes(left_behind)
    outcomes, all_have_read, write = [], threading.Barrier(4, timeout=60), Lease._write

    def write_together(lease):
        all_have_read.wait()
        return write(lease)

    def start(host):
        try:
            outcomes.append(Lease(str(tmp_path), {"host": host}).take() or "won")
        except UserError:
            outcomes.append("refused")

    monkeypatch.setattr(Lease, "_write", write_together)
    threads = [threading.Thread(target=start, args=(host,)) for host in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(outcomes) == ["refused"] * 3 + ["won"]
