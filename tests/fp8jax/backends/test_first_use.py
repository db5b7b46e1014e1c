import dataclasses
import functools
import os
import time

import jax
import pytest

from fp8jax._backends import check, first_use
from fp8jax._backends.child import Child, ChildError
from fp8jax._backends.triton import Triton
from pallas_kernels import jax_private

ON_CPU = {"interpret": True, "device_kind": "cpu"}


@dataclasses.dataclass(frozen=True)
class Aborting(Triton):
    def launch_cast(self, *arguments):
        os.abort()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(first_use, "own_fault", functools.cache(first_use.own_fault.__wrapped__))


def test_a_child_survives_for_the_next_call_and_is_replaced_after_a_failure():
    with Child(jax.devices("cpu")[0], seconds=60) as child:
        first = child.call(os.getpid)
        assert child.call(os.getpid) == first != os.getpid()
        child._seconds = 0.5
        with pytest.raises(ChildError, match=r"did not finish in 0\.5 s"):
            child.call(time.sleep, 60)
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)


def test_a_crash_is_a_fault_and_this_process_lives():
    assert first_use.agreed_fault(Aborting(**ON_CPU), "row").startswith("row: crashed with status -6")


def test_a_pass_is_remembered_for_these_versions_alone(monkeypatch):
    calls, backend = [], Triton(**ON_CPU)
    monkeypatch.setattr(Child, "call", lambda _, function, *arguments: calls.append(arguments) if arguments else None)
    for version in ("1", "1", "2"):
        monkeypatch.setattr(first_use, "_source_digest", lambda version=version: version)
        assert first_use.own_fault.__wrapped__(backend, "row") is None
    assert calls == [(backend, "row")] * 2


def test_where_a_second_process_gets_no_gpu_the_check_runs_here(monkeypatch):
    def refused(*_):
        raise ChildError("failed: the GPU is in exclusive mode")

    monkeypatch.setattr(Child, "call", refused)
    monkeypatch.setattr(check, "fault_of", lambda backend, kernels: "[planted]")
    with pytest.warns(UserWarning, match="in this process.*exclusive mode"):
        assert first_use.agreed_fault(Triton(**ON_CPU), "row") == "[planted]"


@pytest.mark.parametrize(("own", "first"), [(None, ""), (None, "row: hangs"), ("row: differs", "row: hangs")])
def test_a_host_follows_the_first_verdict(monkeypatch, own, first):
    monkeypatch.setattr(first_use, "own_fault", lambda *_: own)
    monkeypatch.setattr(jax_private, "first_published", lambda *_: first)
    assert first_use.agreed_fault(Triton(**ON_CPU), "row") == (first or None)


def test_a_host_never_follows_the_others_into_kernels_that_fail_on_it(monkeypatch):
    monkeypatch.setattr(first_use, "own_fault", lambda *_: "row: differs")
    monkeypatch.setattr(jax_private, "first_published", lambda *_: "")
    with pytest.raises(RuntimeError, match="fail on host 0: row: differs"):
        first_use.agreed_fault(Triton(**ON_CPU), "row")
