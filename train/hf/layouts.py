"""The layouts of quantized weights on disk, and their `quantization_config`.

The two for FP8 store `<module>.weight` as E4M3 [out, in], and dequantize by multiplying with a grid of scales.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..config import ModelConfig
from ..errors import UserError
from ..models.families import family_of

WHOLE = -1
PER_TENSOR, PER_ROW = (WHOLE, WHOLE), (1, WHOLE)
RECIPES = ("current", "rowwise", "block", "nvfp4")
BLOCK_SIZES = (128, 64, 32, 16)
_DEEPSEEK_LATENT = 576  # the rows of its kv_a_proj_with_mqa, which end in half a block in the published files

_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_RECIPE_OF_INPUTS = {"tensor": "current", "token": "rowwise", "group": "block"}


@dataclasses.dataclass(frozen=True)
class Layout:
    method: str  # "fp8" or "compressed-tensors"
    block: tuple[int, int]  # the [out, in] elements of a weight that share a scale
    recipe: str  # how activations are scaled; "bf16" if they are not quantized
    static: bool = False
    has_experts: bool = False

    @property
    def is_blocked(self) -> bool:
        return self.block not in (PER_TENSOR, PER_ROW) and self.recipe != "nvfp4"

    @property
    def scale_name(self) -> str:
        return "weight_scale_inv" if self.method == "fp8" and self.is_blocked else "weight_scale"

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(1 if size == WHOLE else -(-length // size) for length, size in zip(shape, self.block, strict=True))

    def describe(self, skipped: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config`. `skipped` are the modules that stay in BF16."""
        if self.method == "fp8":
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": list(self.block),
                "ignored_layers": list(skipped),  # vLLM's name
                "modules_to_not_convert": list(skipped),  # transformers' name
            }
        # vLLM gives each token its own dynamic scale, whatever the file says. With "token", other loaders do the same.
        # Its experts take weights with one scale only beside inputs with one.
        by_row = self.block == PER_ROW
        by_tensor = self.static or (self.has_experts and not by_row)
        group = {
            "targets": ["Linear"],
            "weights": _E4M3 | {"strategy": "channel" if by_row else "tensor", "dynamic": False},
            "input_activations": _E4M3 | {"strategy": "tensor" if by_tensor else "token", "dynamic": not self.static},
        }
        if self.recipe == "nvfp4":
            weights = {"num_bits": 4, "strategy": "tensor_group", "group_size": self.block[1], "dynamic": False}
            group = {"targets": ["Linear"], "weights": _E4M3 | weights | {"scale_dtype": "torch.float8_e4m3fn"}}
        return {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized" if self.recipe == "nvfp4" else "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": list(skipped),
        }


def common_divisor(model: ModelConfig) -> int:
    """The largest size that divides both dimensions of every weight, but for DeepSeek's own short block."""
    layers = {layer for _, layer in family_of(model).layers()}
    shapes = {shape for layer in layers for shapes in layer.module_shapes().values() for shape in shapes}
    short = {(_DEEPSEEK_LATENT, model.width)} if model.is_latent else set()
    return math.gcd(*(size for shape in shapes - short for size in shape))


def tensor_parallel_sizes(model: ModelConfig, block: int) -> list[int]:
    """The numbers of GPUs over which vLLM can split blocked weights. Each GPU's share must be whole blocks."""

    def fits(size: int) -> bool:
        if model.heads % size or (model.kv_heads % size and size % model.kv_heads) or model.mlp_width % size:
            return False
        heads = model.heads // size, max(model.kv_heads // size, 1)
        hidden = (width // size for width in (model.mlp_width, model.dense_mlp_width or 0))
        widths = {model.head_width, model.value_width}
        return not any(share % block for share in (*hidden, *(n * width for n in heads for width in widths)))

    return [size for size in range(1, model.heads + 1) if fits(size)]


def layout_for(recipe: str, model: ModelConfig, static: bool = False, block_size: int | None = None) -> Layout:
    """Takes the largest block that tiles every weight, because transformers and vLLM cannot read a partial block."""
    if static and recipe == "rowwise" and model.experts:
        raise UserError("vLLM serves experts with static inputs only beside one scale a weight. Use --recipe current.")
    if recipe == "nvfp4":
        if common_divisor(model) % 16:
            raise UserError("NVFP4 needs weights whose sizes are multiples of 16, and these are not. Use rowwise.")
        return Layout("compressed-tensors", (1, 16), recipe)
    if recipe != "block":
        block = PER_ROW if recipe == "rowwise" else PER_TENSOR
        return Layout("compressed-tensors", block, recipe, static, has_experts=model.experts > 0)
    size = block_size or next((size for size in BLOCK_SIZES if common_divisor(model) % size == 0), None)
    if size is None:
        raise UserError(
            f"No block of {BLOCK_SIZES[-1]} or more tiles this model's weights, and transformers and vLLM cannot read "
            "a short one.\nUse --recipe rowwise, or --block-size 128 to write short blocks all the same."
        )
    return Layout("fp8", (size, size), recipe)


def _block(sizes: Any) -> tuple[int, int]:
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"a block of {sizes!r}")
    return sizes[0], sizes[1]


def _read_compressed(values: Mapping[str, Any]) -> Layout:
    if values["format"] not in ("float-quantized", "naive-quantized"):
        raise ValueError(f"the format {values['format']!r}")
    if values.get("transform_config") or (values.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("transforms or sparsity")
    if len(values["config_groups"]) != 1:
        raise ValueError("several config_groups")
    (group,) = values["config_groups"].values()
    weights, inputs = group["weights"], group.get("input_activations")
    for scheme in filter(None, (weights, inputs)):
        if any(scheme.get(key, True) != value for key, value in _E4M3.items()):
            raise ValueError(f"{scheme.get('num_bits')}-bit {scheme.get('type')} values, or zero points")
    if weights["strategy"] not in ("tensor", "channel", "block"):
        raise ValueError(f"the strategy {weights['strategy']!r}")
    block = {"tensor": PER_TENSOR, "channel": PER_ROW}.get(weights["strategy"]) or _block(weights["block_structure"])
    recipe = _RECIPE_OF_INPUTS[inputs["strategy"]] if inputs else "bf16"
    return Layout("compressed-tensors", block, recipe, static=bool(inputs) and not inputs.get("dynamic"))


def read_layout(values: Any, where: str) -> Layout | None:
    """None for a model with no `quantization_config`."""
    if not values:
        return None
    try:
        if values["quant_method"] == "compressed-tensors":
            return _read_compressed(values)
        if values["quant_method"] != "fp8" or values.get("fmt", "e4m3") != "e4m3":
            raise ValueError(f"the method {values['quant_method']!r} {values.get('fmt', '')}".strip())
        static, sizes = values.get("activation_scheme") == "static", values.get("weight_block_size")
        return Layout("fp8", _block(sizes), "block", static) if sizes else Layout("fp8", PER_TENSOR, "current", static)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else f"a missing or unknown entry ({error})"
        raise UserError(
            f"{where}: quantization_config has {cause}, which is not supported.\n"
            "fp8jax reads E4M3 weights in the fp8 and compressed-tensors layouts. Use the model's 16-bit original."
        ) from error
