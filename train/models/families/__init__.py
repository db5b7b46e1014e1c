from typing import TYPE_CHECKING

from ...config import ModelConfig

if TYPE_CHECKING:
    from .llama import Llama


def families() -> tuple[type["Llama"], ...]:
    """The most particular first."""
    # They import JAX.
    from .gemma3 import Gemma3
    from .llama import Llama
    from .mixtral import Mixtral
    from .qwen3 import Qwen3, Qwen3Moe

    return Gemma3, Qwen3Moe, Mixtral, Qwen3, Llama


def family_of(model: ModelConfig) -> "Llama":
    """What knows the names, shapes and costs of `model`. Nothing outside this folder does."""
    return next(family for family in families() if family.includes(model))(model)
