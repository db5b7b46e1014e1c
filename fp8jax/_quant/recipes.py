"""Recipes: which dtypes, scales and accumulation the three GEMMs of a matmul use. They are data, and run nothing."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, SCALE_BLOCK, Block

from .formats import E2M1, E2M3, E3M2, E4M3, E5M2, element_dtype, fp8_dtype

GEMMS = ("forward", "dgrad", "wgrad")
LHS, RHS, GRADIENT = range(3)
MAX_HISTORY = 65_536
MAX_MARGIN = 32
LONGEST_RUN = 1024  # of elements that a promoted GEMM may sum in the short accumulator


class Delay(NamedTuple):
    """How a scale is guessed from the amax history. The fields are those of `DelayedScaling`."""

    margin: float
    algo: str
    rescale: bool


class QuantSpec(NamedTuple):
    """How one operand of one GEMM is quantized."""

    dtype: jnp.dtype
    block: Block  # with the contraction last
    pow2: bool  # scales are rounded up to powers of two
    delay: Delay | None = None  # None takes each scale from its block's own amax
    element: jnp.dtype | None = None  # a format of 4 or 6 bits, stored in `dtype`; without `pow2`, it is NVFP4
    stochastic: bool = False
    hadamard: bool = False  # rotate the columnwise copy
    key: tuple[int, ...] = ()  # seeds stochastic rounding and the rotation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options that every recipe has. A GEMM is named "forward", "dgrad" or "wgrad".

    Args:
        forward_dtype: The FP8 dtype of activations and weights.
        gradient_dtype: The FP8 dtype of gradients.
        fast_accumulation: The GEMMs that stay in Hopper's short accumulator. The others add it into float32 as
            they go, as block scales always do. By default these are "forward" and "dgrad" in a layer and under
            `autocast`, whose operand is a trained weight, and none in a bare op, which can be given anything. The dgrad
            of a layer that is shaped like a vocabulary's head is not among them.
        promote_every: 128 or 1024, the most elements that those others sum in the short accumulator. It is 1024 for
            a layer with the default `fast_accumulation`, and otherwise 128.
        high_precision: The GEMMs that are not quantized, and run in the activation's dtype.
        reduction_dtype: With bfloat16, devices sum their parts of a weight's gradient in it, which halves that
            traffic for float32 weights. The default is the weight's own dtype.
    """

    forward_dtype: DTypeLike = E4M3
    gradient_dtype: DTypeLike = E4M3
    fast_accumulation: tuple[str, ...] | None = None
    promote_every: int | None = None
    high_precision: tuple[str, ...] = ()
    reduction_dtype: DTypeLike | None = None

    _name: ClassVar[str]
    _elements: ClassVar[tuple[DTypeLike, ...]] = ()  # the formats that it allows, if they have under 8 bits
    _blocks: ClassVar[tuple[Block, Block, Block]]  # of LHS, RHS and GRADIENT, with the contraction last

    def __post_init__(self) -> None:
        if type(self) is Recipe:
            raise TypeError("Recipe is only a base class. Use one such as fp8jax.CurrentScaling().")
        for field in ("forward_dtype", "gradient_dtype"):
            dtype = getattr(self, field)
            object.__setattr__(
                self, field, element_dtype(dtype, *self._elements) if self._elements else fp8_dtype(dtype)
            )
        object.__setattr__(self, "high_precision", _gemm_names("high_precision", self.high_precision))
        if self.fast_accumulation is not None:
            object.__setattr__(self, "fast_accumulation", _gemm_names("fast_accumulation", self.fast_accumulation))
        if self.promote_every not in (None, SCALE_BLOCK, LONGEST_RUN):
            raise ValueError(f"promote_every must be {SCALE_BLOCK} or {LONGEST_RUN}, not {self.promote_every!r}.")
        if self.reduction_dtype is not None:
            if self.reduction_dtype not in (jnp.bfloat16, "bfloat16", "bf16"):
                raise ValueError(f"reduction_dtype must be bfloat16 or None, not {self.reduction_dtype!r}.")
            object.__setattr__(self, "reduction_dtype", jnp.dtype(jnp.bfloat16))

    def _spec(self, tensor: int) -> QuantSpec:
        dtype = self.gradient_dtype if tensor == GRADIENT else self.forward_dtype
        spec = QuantSpec(jnp.dtype(dtype), self._blocks[tensor], pow2=True)
        return spec._replace(dtype=jnp.dtype(E4M3), element=spec.dtype) if self._elements else spec

    @property
    def name(self) -> str:
        """The name that configs use; "bf16" if no GEMM is quantized."""
        return self._name if self.uses_fp8 else "bf16"

    @property
    def uses_fp8(self) -> bool:
        return self.high_precision != GEMMS

    def without_fp8(self) -> Self:
        """This recipe with no GEMM quantized. Its scale state keeps its shape, and is not updated."""
        return dataclasses.replace(self, high_precision=GEMMS)


@dataclasses.dataclass(frozen=True)
class CurrentScaling(Recipe):
    """One scale for each tensor, from its own amax. It needs no state, and is the default."""

    gradient_dtype: DTypeLike = dataclasses.field(default=E5M2, kw_only=True)

    _name = "current"
    _blocks = (PER_TENSOR,) * 3

    def _spec(self, tensor: int) -> QuantSpec:
        return super()._spec(tensor)._replace(pow2=False)


@dataclasses.dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One power-of-two scale for each tensor, from its amax in earlier steps, which saves a pass over memory.

    Args:
        history_len: How many amaxes to remember.
        margin: Headroom, in powers of two. It may be fractional.
        interval: How many steps make one entry of the history, which is their maximum.
        algo: "max" scales by the largest entry, "most_recent" by the newest.
        rescale: Cast a tensor again, from its own amax, if it would saturate or lies 2⁶ below the history. With an
            empty history, a tensor is always cast from its own amax.
    """

    history_len: int = 16
    margin: float = 0
    interval: int = 1
    algo: str = "max"
    rescale: bool = True
    gradient_dtype: DTypeLike = dataclasses.field(default=E5M2, kw_only=True)

    _name = "delayed"
    _blocks = (PER_TENSOR,) * 3

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in ("history_len", "interval"):
            value = getattr(self, field)
            if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= MAX_HISTORY:
                raise ValueError(f"{field} must be a whole number from 1 to {MAX_HISTORY}, not {value!r}.")
        if not isinstance(self.margin, numbers.Real) or not 0 <= self.margin <= MAX_MARGIN:
            raise ValueError(f"margin must be a number from 0 to {MAX_MARGIN}, not {self.margin!r}.")
        if self.algo not in ("max", "most_recent"):
            raise ValueError(f"algo must be 'max' or 'most_recent', not {self.algo!r}.")
        if not isinstance(self.rescale, bool):
            raise ValueError(f"rescale must be True or False, not {self.rescale!r}.")

    def _spec(self, tensor: int) -> QuantSpec:
        return super()._spec(tensor)._replace(delay=Delay(self.margin, self.algo, self.rescale))


@dataclasses.dataclass(frozen=True)
class RowwiseScaling(Recipe):
    """One scale for each row along a GEMM's contraction.

    Args:
        pow2: Round each scale up to a power of two. Without that, a row's largest element is cast exactly, which
            helps where a few channels dominate, as in pretrained language models.
    """

    pow2: bool = True

    _name = "rowwise"
    _blocks = (PER_ROW,) * 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.pow2, bool):
            raise ValueError(f"pow2 must be True or False, not {self.pow2!r}.")

    def _spec(self, tensor: int) -> QuantSpec:
        return super()._spec(tensor)._replace(pow2=self.pow2)


@dataclasses.dataclass(frozen=True)
class BlockScaling(Recipe):
    """Power-of-two scales for 1×128 blocks of activations and gradients, and 128×128 blocks of weights."""

    _name = "block"
    _blocks = ((1, 128), (128, 128), (1, 128))


@dataclasses.dataclass(frozen=True)
class MXFP8(Recipe):
    """E8M0 scales, rounded up, for 1×32 blocks. Off Blackwell the numerics are real, the GEMMs 16-bit."""

    _name = "mxfp8"
    _blocks = ((1, 32),) * 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class MXFP6(Recipe):
    """The OCP's microscaling: "e2m3" or "e3m2" elements, and E8M0 scales, rounded down, for 1×32 blocks."""

    forward_dtype: DTypeLike = E2M3
    gradient_dtype: DTypeLike = E2M3

    _name = "mxfp6"
    _elements = E2M3, E3M2
    _blocks = ((1, 32),) * 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class MXFP4(Recipe):
    """The OCP's microscaling: E2M1 elements, and E8M0 scales, rounded down, for 1×32 blocks."""

    forward_dtype: DTypeLike = E2M1
    gradient_dtype: DTypeLike = E2M1

    _name = "mxfp4"
    _elements = (E2M1,)
    _blocks = ((1, 32),) * 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class NVFP4(Recipe):
    """NVIDIA's pretraining recipe (arXiv 2509.25149): E2M1, with an E4M3 scale for each 16 under one in float32.

    Args:
        key: A concrete PRNG key, or a seed. With none it is `jax.random.key(0)`. Each cast folds a checksum of its
            gradient into it, so one key serves a whole run, and equal gradients round alike.
        stochastic_rounding: Of gradients. Otherwise they round to nearest, as the rest do.
        hadamard: Rotate each 16 tokens of both of wgrad's operands, with signs that come from the key.
        square_weights: Weights have 16×16 blocks, so that the forward GEMM and dgrad see the same values.
    """

    key: Any = None
    stochastic_rounding: bool = True
    hadamard: bool = True
    square_weights: bool = True
    forward_dtype: DTypeLike = E2M1
    gradient_dtype: DTypeLike = E2M1

    _name = "nvfp4"
    _elements = (E2M1,)
    _blocks = ((1, 16),) * 3

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "key", _key_words(0 if self.key is None else self.key))
        for field in ("stochastic_rounding", "hadamard", "square_weights"):
            if not isinstance(getattr(self, field), bool):
                raise ValueError(f"{field} must be True or False, not {getattr(self, field)!r}.")

    def _spec(self, tensor: int) -> QuantSpec:
        spec = super()._spec(tensor)._replace(pow2=False)
        if tensor == RHS:
            return spec._replace(block=(16, 16)) if self.square_weights else spec
        stochastic = self.stochastic_rounding and tensor == GRADIENT
        return spec._replace(stochastic=stochastic, hadamard=self.hadamard, key=self.key)


def _key_words(key: Any) -> tuple[int, ...]:
    """A key as two integers, so that the recipe can be hashed."""
    if isinstance(key, jax.core.Tracer):
        raise ValueError("NVFP4's key must be made outside jit. It need not change: each step draws anew from it.")
    if isinstance(key, numbers.Integral):
        return divmod(int(key) % 2**64, 2**32)
    with jax.ensure_compile_time_eval():
        is_typed = jax.dtypes.issubdtype(getattr(key, "dtype", object), jax.dtypes.prng_key)
        words = np.asarray(jax.random.key_data(key) if is_typed else key)
    if words.shape not in ((2,), (4,)) or words.dtype.kind not in "iu":
        raise ValueError(f"key must be one PRNG key, or a whole number, not {key!r}.")
    return tuple(int(word) % 2**32 for word in words[:2])


_KINDS = CurrentScaling, DelayedScaling, RowwiseScaling, BlockScaling, MXFP8, MXFP6, MXFP4, NVFP4
RECIPES: dict[str, type[Recipe]] = {kind._name: kind for kind in _KINDS}


def get_recipe(name: str, **options: Any) -> Recipe:
    """A recipe by its name, in any case: current, delayed, rowwise, block, mxfp8, mxfp6, mxfp4, nvfp4 or bf16."""
    key = name.strip().lower()
    if key not in (*RECIPES, "bf16"):
        raise ValueError(f"Unknown recipe {name!r}. Use one of {', '.join(RECIPES)} or bf16.")
    kind = RECIPES.get(key, CurrentScaling)
    known = [field.name for field in dataclasses.fields(kind)]
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(f"The recipe {key} has no option {', '.join(unknown)}. It has {', '.join(known)}.")
    recipe = kind(**options)
    return recipe.without_fp8() if key == "bf16" else recipe


def as_recipe(recipe: Recipe | str | None) -> Recipe:
    if recipe is None:
        return CurrentScaling()
    if isinstance(recipe, str):
        return get_recipe(recipe)
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a name, or an instance such as fp8jax.CurrentScaling(), not {recipe!r}.")
    return recipe


def for_layers(recipe: Recipe, may_be_head: bool = False) -> Recipe:
    """`recipe` with the fastest sums that add at most 0.3 times FP8's own error, where one operand is a trained weight.

    A weight's signs are mixed, so its sums stay small. Those of wgrad, over tokens, need not. Nor may the dgrad of a
    vocabulary's head be fast: beside the target's one large term, it would drop thousands of small ones.
    benchmarks/promotion.py measures all of these.
    """
    if recipe.fast_accumulation is not None:
        return recipe
    fast = ("forward",) if may_be_head else ("forward", "dgrad")
    return dataclasses.replace(recipe, fast_accumulation=fast, promote_every=recipe.promote_every or LONGEST_RUN)


def is_shaped_like_a_head(inputs: int, outputs: int) -> bool:
    """An MLP seldom widens more than fourfold, or past 16,384. The dgrad of a head of up to 4,096 may be fast."""
    return outputs > max(4096, min(4 * inputs, 16_384))


def promote_every(recipe: Recipe, gemm: str) -> int | None:
    """The most elements that a GEMM may sum in the short accumulator, or None for all."""
    return None if gemm in (recipe.fast_accumulation or ()) else recipe.promote_every or SCALE_BLOCK


def history_len(recipe: Recipe) -> int:
    return getattr(recipe, "history_len", 0)


def quant_spec(recipe: Recipe, tensor: int) -> QuantSpec:
    return recipe._spec(tensor)


def block_of(recipe: Recipe, tensor: int) -> Block:
    return recipe._spec(tensor).block


def gemm_spec(recipe: Recipe, gemm: str, tensor: int) -> QuantSpec | None:
    """How `tensor` is quantized for one GEMM, or None if that GEMM stays in high precision."""
    return None if gemm in recipe.high_precision else recipe._spec(tensor)


def _gemm_names(field: str, names: str | Iterable[str]) -> tuple[str, ...]:
    given = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(name in GEMMS for name in given):
        raise ValueError(f"{field} must list GEMMs out of {GEMMS}, such as ('wgrad',); got {names!r}.")
    return tuple(name for name in GEMMS if name in given)
