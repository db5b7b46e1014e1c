"""Collectives in an estimate, on small programs in XLA's own text."""

import pytest

from fp8jax._gpus.network import Collective
from fp8jax._perf.hlo import Instruction
from fp8jax._perf.program import program_of

SHARD, WHOLE = "u8[1,100000000]", "u8[16,100000000]"
GATHER = Collective("all-gather", 16e8, 16, 2)


@pytest.mark.parametrize(
    ("text", "devices"),
    [
        ("replica_groups={{0,8},{1,9}}, x", [0, 8]),
        ("replica_groups=[2,4]<=[8], x", [0, 1, 2, 3]),
        ("replica_groups=[4,2]<=[2,4]T(1,0), x", [0, 4]),
        ("replica_groups=mesh['axis_0'=2,'axis_1'=1,'axis_2'=8] {'axis_0'}, x", [0, 8]),
        ("replica_groups=mesh['axis_0'=4,'axis_1'=2], device_ids=([2,4]T(1,0)) {'axis_1'}, x", [0, 4]),
        ("source_target_pairs={{0,1},{1,9},{9,0}}, x", [9, 0]),
    ],
)
def test_each_way_to_write_a_group(text, devices):
    assert Instruction("c", "f32[]", "all-reduce", f"%x), {text}").first_group == devices


@pytest.mark.parametrize(("collective", "ms"), [(("all-gather", 2**27, 8), 0.397), (("all-reduce", 2**27, 4), 0.627)])
def test_a_node_has_about_the_times_that_nvidia_published(collective, ms):
    assert 1e3 * Collective(*collective, 1).seconds() == pytest.approx(ms, rel=0.15)


def test_between_nodes_the_adapters_of_a_node_share_a_gather():
    assert GATHER.seconds(gigabits=8) == pytest.approx(8e8 / 8 / 1e9 / 0.9, rel=0.01)


def program(between, size):
    return program_of(f"""
ENTRY %main (x: {SHARD}) -> {WHOLE} {{
  %x = {SHARD} parameter(0)
  %y = u8[{size}] parameter(1)
  %start = ({SHARD}, {WHOLE}) all-gather-start(%x), replica_groups=[1,16]<=[16], dimensions={{0}}
  {f"%z = u8[{size}] copy(%y)" * between}
  ROOT %done = {WHOLE} all-gather-done(%start)
}}""")


def test_a_collective_costs_what_no_kernel_hides():
    alone, partly, hidden = program(False, 1), program(True, 10**9), program(True, 10**11)
    (copy,) = partly.launches
    assert (alone.waits[GATHER], alone.crowded) == (GATHER.seconds(), 0)
    assert (partly.waits[GATHER], partly.crowded) == pytest.approx((GATHER.seconds() - copy.seconds(), copy.seconds()))
    assert (hidden.waits[GATHER], hidden.crowded) == (0, GATHER.seconds())
