"""`einsum` of two operands, as a `dot_general`."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from opt_einsum.parser import parse_einsum_input

from .._core import operands
from .._core.operands import Checked, OperandLike
from .._quant.recipes import Recipe
from .._quant.state import ScaleState
from .._sharding.layout import full_spec, partition_spec
from .._sharding.meshes import OutSharding
from .matmul import dot_general


def einsum(
    subscripts: str,
    a: OperandLike,
    b: OperandLike | None = None,
    *more: OperandLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Array:
    """`jnp.einsum` in FP8, forward and backward, for an activation `a` and a weight `b`. See `dot_general`.

    A diagonal, or a sum over an axis that only one operand has, is taken before that operand is quantized.

    >>> einsum("bd,hde->bhe", jnp.ones((1, 3)), jnp.ones((2, 3, 1)), recipe="block").tolist()
    [[[3.0], [3.0]]]
    """
    if b is None or more:
        count = 1 if b is None else 2 + len(more)
        raise ValueError(
            f"fp8jax.einsum takes exactly two operands, an activation and a weight, not {count}. "
            "Write one call for each product, or use jnp.einsum."
        )
    a, b = operands.checked(a, "a"), operands.checked(b, "b")
    left, right, out = _labels(subscripts, a.shape, b.shape)
    if preferred_element_type is None:
        preferred_element_type = jnp.promote_types(operands.dtype_of(a), operands.dtype_of(b))
    a_sizes, b_sizes = dict(zip(left, a.shape, strict=True)), dict(zip(right, b.shape, strict=True))
    a, left = _reduced(a, left, b_sizes, out)
    b, right = _reduced(b, right, a_sizes, out)
    batch = [label for label in out if label in left and label in right]
    contracted = [label for label in right if label not in out]
    product = batch + [label for label in left + right if label in out and label not in batch]
    of_k, of_batch = ((list(map(left.index, labels)), list(map(right.index, labels))) for labels in (contracted, batch))
    out_sharding = reordered(out_sharding, [out.index(label) for label in product])
    arguments = a, b, (of_k, of_batch), precision, preferred_element_type
    y = dot_general(*arguments, out_sharding=out_sharding, recipe=recipe, state=state, backend=backend)
    return y.transpose([product.index(label) for label in out])


def reordered(out_sharding: OutSharding, order: list[int]) -> OutSharding:
    """The sharding of `y.transpose(order)`, from that of `y`."""
    if out_sharding is None:
        return None
    spec = full_spec(out_sharding.spec if isinstance(out_sharding, jax.NamedSharding) else out_sharding, len(order))
    moved = partition_spec(tuple(spec[i] for i in order))
    return out_sharding.update(spec=moved) if isinstance(out_sharding, jax.NamedSharding) else moved


def _labels(subscripts: str, *shapes: tuple[int, ...]) -> tuple[str, str, str]:
    """The labels of both operands and of the result, with any ellipsis spelled out."""
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string such as 'bd,df->bf', not a {type(subscripts).__name__}.")
    stand_ins = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    try:
        jax.eval_shape(lambda a, b: jnp.einsum(subscripts, a, b), *stand_ins)
        inputs, out, _ = parse_einsum_input((subscripts, *stand_ins))
    except (ValueError, TypeError, AssertionError) as error:
        raise ValueError(f"{subscripts!r} does not fit shapes {shapes[0]} and {shapes[1]}. {error}") from None
    left, right = inputs.split(",")
    return left, right, out


def _reduced(x: Checked, labels: str, other: dict[str, int], out: str) -> tuple[Checked, str]:
    """`x` without its repeated axes, those that it sums alone, and those of size one that broadcast."""
    sizes = dict(zip(labels, x.shape, strict=True))
    broadcast = {label for label in labels if sizes[label] == 1 and other.get(label, 1) != 1}
    summed = {
        label for label in labels if label not in out and (label not in other or other[label] == 1 != sizes[label])
    }
    kept = "".join(label for label in sizes if label not in broadcast | summed)
    if kept == labels:
        return x, labels
    full = operands.high_precision(x)
    return jnp.einsum(f"{labels}->{kept}", full, preferred_element_type=jnp.float32).astype(full.dtype), kept
