"""The model families of transformers. Importing and exporting a model need its family; training does not."""

from ...config import ModelConfig
from .deepseek import DeepSeekV3
from .gemma3 import Gemma3
from .llama import Llama
from .mixtral import Mixtral
from .qwen3 import Qwen3, Qwen3Moe


def families() -> tuple[type[Llama], ...]:
    """The most specific first."""
    return DeepSeekV3, Gemma3, Qwen3Moe, Mixtral, Qwen3, Llama


def family_of(model: ModelConfig) -> Llama:
    """The family that is closest to `model`. It may be unable to describe all of the model's keys."""
    return next(family for family in families() if family.includes(model))(model)
