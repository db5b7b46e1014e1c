"""A bit-exact model of how an H100 sums FP8 products. It shares no code with the library, so tests use it as an oracle.

One instruction adds 32 products to the accumulator. It aligns all 33 terms to the largest of their exponents, keeps 13
bits below that, and truncates the rest toward zero. It truncates their sum to 13 bits below the sum's own exponent. A
product's exponent is the sum of its factors' exponents, whatever their significands multiply to.
"""

import ml_dtypes
import numpy as np

PRODUCTS = 32
FRACTION_BITS = 13
_NONE = -400  # the exponent of a zero, which must never be the largest


def _exponents(x: np.ndarray, least: int) -> np.ndarray:
    """Subnormal values have the `least` exponent of their format."""
    return np.where(x == 0, _NONE, np.maximum(np.frexp(x)[1] - 1, least))


def _truncated(x: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    shift = FRACTION_BITS - np.maximum(exponent, _NONE)
    return np.ldexp(np.trunc(np.ldexp(x, shift)), -shift)


def accumulated(a: np.ndarray, b: np.ndarray, start: np.ndarray | float = 0.0) -> np.ndarray:
    """`start + (a * b).sum(-1)` in one accumulator, for FP8 arrays that broadcast against each other."""
    least = [ml_dtypes.finfo(x.dtype).minexp for x in (a, b)]
    total = np.zeros(np.broadcast_shapes(a.shape, b.shape)[:-1]) + start
    for first in range(0, a.shape[-1], PRODUCTS):
        left, right = (x[..., first : first + PRODUCTS].astype(np.float64) for x in (a, b))
        exponents = _exponents(left, least[0]) + _exponents(right, least[1])
        largest = np.maximum(exponents.max(-1), _exponents(total, -126))
        total = _truncated(left * right, largest[..., None]).sum(-1) + _truncated(total, largest)
        total = _truncated(total, _exponents(total, -126))
    return total


def promoted(a: np.ndarray, b: np.ndarray, every: int = 128) -> np.ndarray:
    """A new accumulator for `every` elements, each of which is added to a float32 sum."""
    parts = (accumulated(a[..., i : i + every], b[..., i : i + every]) for i in range(0, a.shape[-1], every))
    return sum(part.astype(np.float32) for part in parts)  # type: ignore[return-value]


def split(a: np.ndarray, b: np.ndarray, every: int = 1024) -> np.ndarray:
    """The `split` mainloop: after `every` elements, 1.5 times the accumulator moves to a bfloat16 sum."""
    low, high = accumulated(a[..., :every], b[..., :every]), np.zeros(())
    for first in range(every, a.shape[-1], every):
        moved = (1.5 * low + high).astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)
        rest = low.astype(np.float32) + (high - moved).astype(np.float32)
        low, high = accumulated(a[..., first : first + every], b[..., first : first + every], rest), moved
    return (low + high).astype(np.float32)


SUMS = {"fast": accumulated, "promoted": promoted, "split": split}
