"""FP8 in NumPy and float64, from the definitions of the formats. It shares no code with the library."""

import numpy as np

FORMATS = {  # mantissa bits, the smallest normal exponent, the largest value
    "float8_e4m3fn": (3, -6, 448.0),
    "float8_e5m2": (2, -14, 57344.0),
    "float8_e4m3fnuz": (3, -7, 240.0),
    "float8_e5m2fnuz": (2, -15, 57344.0),
}
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
RECIPES = {  # blocks of activations and gradients, of weights; the gradient's format; power-of-two scales
    "current": ((-1, -1), (-1, -1), E5M2, False),
    "delayed": ((-1, -1), (-1, -1), E5M2, True),
    "rowwise": ((1, -1), (1, -1), E4M3, True),
    "rowwise, exact": ((1, -1), (1, -1), E4M3, False),
    "block": ((1, 128), (128, 128), E4M3, True),
    "mxfp8": ((1, 32), (1, 32), E4M3, True),
}


def gaussian(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def error(actual, expected):
    """Relative L2."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def round_to_format(x, name):
    mantissa_bits, min_exponent, top = FORMATS[name]
    x = np.clip(np.asarray(x, np.float64), -top, top)
    step = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, min_exponent) - mantissa_bits)
    return np.rint(x / step) * step


def round_trip(x, name, block, pow2):
    """A matrix after quantizing and dequantizing each of its blocks."""
    x = np.asarray(x, np.float32)
    result = np.zeros(x.shape)
    rows, cols = (max(length, 1) if size == -1 else size for size, length in zip(block, x.shape, strict=True))
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], cols):
            tile = x[i : i + rows, j : j + cols]
            scale = max(float(np.abs(tile).max()) / FORMATS[name][2], 2.0**-126)
            scale = np.float32(2.0 ** np.ceil(np.log2(scale)) if pow2 else scale)
            result[i : i + rows, j : j + cols] = round_to_format(tile / scale, name) * float(scale)
    return result


def three_gemms(x, w, dy, recipe, forward_format=E4M3, gradient_format=None):
    """`y`, `dx` and `dw`, with each operand quantized along the contraction of the GEMM that reads it."""
    block, weight_block, default_format, pow2 = RECIPES[recipe]

    def activation(a):
        return round_trip(a, forward_format, block, pow2)

    def weight(a):
        return round_trip(a, forward_format, weight_block, pow2)

    def gradient(a):
        return round_trip(a, gradient_format or default_format, block, pow2)

    return activation(x) @ weight(w.T).T, gradient(dy) @ weight(w).T, activation(x.T) @ gradient(dy.T).T
