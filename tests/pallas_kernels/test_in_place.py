"""XLA points a kernel straight at a slice of a stack, even one that works in place and needs the old contents."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fp8jax
from fp8jax._perf import hlo
from pallas_kernels import h100
from pallas_kernels.epilogues import Accumulate
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import BF16, F32, on_an_h100
from tests.pallas_kernels.test_epilogues import fused
from tests.pallas_kernels.test_variants import H100, abstract, compiles


def is_torn(text):
    """For each array that a kernel overwrites: whether XLA gave its operand and its result different memory."""
    for name, by_name in hlo.computations(text).items():
        body = by_name.values()

        def source(value, by_name=by_name):
            return source(by_name[value.operands[0]]) if value.opcode == "bitcast" else value

        stacked = [source(by_name[each.operands[1]]) for each in body if each.opcode == "dynamic-update-slice"]
        for call in (each for each in body if each.opcode == "custom-call"):
            for result, operand in re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", call.rest):
                is_stacked = any(
                    value is call or (value.operands == [call.name] and f"index={result}" in value.rest)
                    for value in stacked
                )
                is_sliced = "slice" in source(by_name[call.operands[int(operand)]]).opcode
                yield name.startswith("dynamic-slice-fusion") and (is_stacked or is_sliced)


def scanned(backend, ws, x, state):
    def layer(x, w):
        return fp8jax.matmul(x, w, state=state, backend=backend), None

    return (lax.scan(layer, x, ws)[0].astype(F32) ** 2).sum()


@pytest.mark.gpu
def test_a_scan_has_the_right_gradients_once_the_history_holds():
    ws, x, state = gaussian(0, 3, 512, 512, scale=512**-0.5), gaussian(1, 256, 512), fp8jax.init_state("delayed")
    ours, reference = (jax.jit(jax.grad(functools.partial(scanned, name), (0, 1, 2))) for name in ("mosaic", "xla"))
    state = fp8jax.update_state(state, reference(ws, x, state)[2])
    # Three layers turn a difference of 0.001 into one of 0.09. Residuals that were never written give 1.
    assert max(map(error, ours(ws, x, state)[:2], reference(ws, x, state)[:2])) < 0.2


@pytest.mark.parametrize("backend", [pytest.param("mosaic", marks=compiles), pytest.param("triton", marks=compiles)])
def test_a_scan_stacks_what_a_delayed_cast_wrote_first(backend):
    loss = functools.partial(scanned, backend)
    arguments = jnp.ones((3, 256, 256), BF16), jnp.ones((128, 256), BF16), fp8jax.init_state("delayed")
    found = list(is_torn(h100.lower(jax.grad(loss), *arguments).compile().as_text()))
    assert found
    assert not any(found)


@on_an_h100
def test_a_total_that_is_a_slice_and_is_stacked_again():
    def added(totals, a, b):
        return lax.map(lambda total: fused(F32, True)(H100, a, b, Accumulate(total, jnp.zeros(1, jnp.int32))), totals)

    totals, operands = jax.ShapeDtypeStruct((3, 1, 8704, 1024), F32), abstract("promoted", 8704, 1024, 256)[:2]
    assert list(is_torn(h100.lower(added, totals, *operands).compile().as_text())) == [False]
