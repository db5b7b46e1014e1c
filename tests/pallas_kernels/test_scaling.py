"""The arithmetic that compiled kernels use and interpreted ones do not, checked without a GPU."""

import re

import numpy as np
import pytest

from pallas_kernels.scaling import BEYOND_FP8, QUOTIENT, pow2_scale

# Two float32s multiply exactly in float64, so one rounding at the end is what the instruction does.
INSTRUCTIONS = {
    "min.NaN.xorsign.abs.f32": lambda a, b: np.copysign(np.minimum(abs(a), abs(b)), a) * np.copysign(1, b),
    "mul.rn.f32": lambda a, b: a * b,
    "neg.f32": lambda a: -a,
    "fma.rn.f32": lambda a, b, c: a * b + c,
}


def run_ptx(code, *operands):
    registers = {f"${index}": operand for index, operand in enumerate(operands, 1)}
    for name, arguments in re.findall(r"^([a-z]\S+) (.*);", code, re.MULTILINE):
        result, *inputs = arguments.split(", ")
        registers[result] = INSTRUCTIONS[name](*(np.float64(registers[x]) for x in inputs)).astype(np.float32)
    return registers["$0"]


@pytest.mark.parametrize("size", [1.0, 2.0**-100, 2.0**100])
@pytest.mark.parametrize("reciprocal_error", [-1, 0, 1])
def test_the_quotient_rounds_to_the_fp8_value_of_true_division(size, reciprocal_error):
    x = np.arange(2**16, dtype=np.uint16).view("bfloat16").astype(np.float32)[None]
    scale = (np.arange(128, 256, 3, dtype=np.float32) * np.float32(size) / np.float32(448))[:, None]
    reciprocal = ((1 / scale).view(np.int32) + reciprocal_error).view(np.float32)
    with np.errstate(all="ignore"):
        quotients = run_ptx(QUOTIENT, x, scale, reciprocal, scale * np.float32(BEYOND_FP8)), x / scale
        actual, expected = (np.clip(q, -448, 448).astype("float8_e4m3fn").view(np.uint8) for q in quotients)
    is_nan = np.isnan(x[0])
    assert np.isnan(quotients[0][:, is_nan]).all()
    np.testing.assert_array_equal(actual[:, ~is_nan], expected[:, ~is_nan])


@pytest.mark.parametrize(("dtype", "top"), [("float8_e4m3fn", 448), ("float8_e5m2", 57344)])
def test_power_of_two_scales(dtype, top):
    amax = np.array([0, 1e-37, 1e-30, top, np.nextafter(np.float32(top), np.inf), 3e38], np.float32)
    scale, reciprocal = map(np.asarray, pow2_scale(amax, dtype))
    np.testing.assert_array_equal(scale, 2 ** np.ceil(np.log2(np.maximum(amax.astype(float) / top, 2.0**-126))))
    np.testing.assert_array_equal(scale * reciprocal, 1)
    assert np.isnan(pow2_scale(np.array([np.inf, np.nan], np.float32), dtype)).all()
