"""The tensors of a Hugging Face model, checked against its config and rearranged into our weights."""

import itertools
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..config import ModelConfig
from ..console import warn
from ..errors import UserError
from ..models.families import family_of
from .layouts import PER_ROW, PER_TENSOR, WHOLE, Layout
from .shards import Shards

# Tensors that change no result here: RoPE's table, and the scales of an engine's own cache or of dynamic inputs.
_UNUSED = re.compile(r".*\.(rotary_emb\.inv_freq|[kv]_scale|kv_scale|(in|out)put_scale)")
# No trained model comes near these bounds. A scale past them is damage, and would overflow some layer later on.
_MIN_INPUT_SCALE, _MAX_SCALE = 2.0**-64, 2.0**32


class Fp8Kernel(NamedTuple):
    """The fields of a `QArray`, and the layer's static input scale."""

    data: np.ndarray
    scale: np.ndarray
    block: tuple[int, ...]
    input_scale: float | None


def _spread(grid: np.ndarray, axis: int, size: int, length: int) -> np.ndarray:
    """Repeats the scale of each block of `size` elements, until `axis` has `length` scales."""
    return np.take(grid, np.arange(length) // (length if size == WHOLE else size), axis)


def fuse_fp8(
    projection: str, parts: list[tuple[np.ndarray, np.ndarray]], block: tuple[int, int], model: ModelConfig
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """The modules' (data, scales) as one kernel with the same values, in the coarsest blocks that can hold them."""
    family = family_of(model)
    data = family.fuse(projection, [data for data, _ in parts])
    experts = (1,) * (projection in family.routed)  # Each expert has its own scales.
    if block == PER_TENSOR and not experts and len({grid.item() for _, grid in parts}) == 1:
        return data, parts[0][1].reshape((1,) * data.ndim), (WHOLE,) * data.ndim
    scale = family.fuse(projection, [_spread(grid, 0, block[0], len(data)) for data, grid in parts])
    size = 1 if block in (PER_TENSOR, PER_ROW) else family.fused_block(projection, block[0])
    return data, scale[..., ::size], (*experts, block[1], *(1,) * (data.ndim - 2 - len(experts)), size)


class Checkpoint:
    def __init__(self, shards: Shards, model: ModelConfig, layout: Layout | None, where: str) -> None:
        self.shards, self.model, self.layout, self.where = shards, model, layout, where
        self.family = family = family_of(model)
        self._ends, self._embedding, self._head = dict(family.ends), family.ends["embedding"], family.ends["head"]
        if model.tie_embeddings and self._embedding not in shards.tensors and self._head in shards.tensors:
            self._ends["embedding"] = self._head
        routed = (layer.modules(index, name) for index, layer in family.layers() for name in layer.routed)
        self._expert_modules = set(itertools.chain(*routed))
        self._check()

    def _check(self) -> None:
        stored = {name: tensor.shape for name, tensor in self.shards.tensors.items()}
        expected = self.family.tensor_shapes()
        expected[self._ends["embedding"]] = expected.pop(self._embedding)
        scales: set[str] = set()
        for name, shape in expected.items():
            if name not in stored:
                raise UserError(f"{self.where} lacks the tensor {name}, which its config.json calls for.")
            if stored[name] != shape:
                raise UserError(
                    f"{self.where}: {name} has the shape {list(stored[name])}, but config.json makes it {list(shape)}."
                )
            if self._is_fp8(name):
                scales |= self._check_scales(name.removesuffix(".weight"))
        unused, zeros = [], self.family.zero_biases()
        for name in sorted(stored.keys() - expected.keys() - scales - self.family.empty_tensors().keys()):
            module, _, last = name.rpartition(".")
            if name == self._head:
                self._check_tied_head()
            elif last.startswith("weight_scale") and (weight := f"{module}.weight") in expected:
                problem = (
                    "has another scale" if self._is_fp8(weight) else f"is {self.shards.tensors[weight].dtype}, not FP8"
                )
                raise UserError(
                    f"{self.where} has the scale {name}, but its weight {problem}.\n"
                    "Nothing says whether it still applies. Use the model as it was quantized, or its 16-bit original."
                )
            elif name in zeros or last.endswith("_zero_point"):
                if not self.shards.is_zero(name):
                    raise UserError(f"{self.where}: {name} is not zero, and fp8jax computes no such offset.")
            elif _UNUSED.fullmatch(name):
                unused.append(name)
            else:
                raise UserError(f"{self.where} has the tensor {name}, for which its config.json has no place.")
        if unused:
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in unused)
            warn(f"{self.where}: {len(unused)} tensors are not used, and not exported: {', '.join(kinds):.400}.")

    def _is_static(self, module: str) -> bool:
        """Whether the module uses a stored input scale. Our experts always scale their inputs dynamically."""
        return self.layout is not None and self.layout.static and module not in self._expert_modules

    def _check_scales(self, module: str) -> set[str]:
        """Returns the names of the scales that an FP8 module uses."""
        self._scales(module)
        assert self.layout is not None
        static = self._is_static(module)
        if static and self._scale(f"{module}.input_scale", ()) < _MIN_INPUT_SCALE:
            raise UserError(f"{self.where}: {module}.input_scale is zero or nearly so. Calibrate the model again.")
        return {f"{module}.{name}" for name in (self.layout.scale_name, *["input_scale"] * static)}

    def _check_tied_head(self) -> None:
        embedding = self._dequantized(self._embedding)
        if not np.array_equal(self._dequantized(self._head), self._finite(embedding, "embedding", self._embedding)):
            raise UserError(
                f"{self.where}: tie_word_embeddings is true, but {self._head} differs from the embedding. "
                "Set it to false in config.json."
            )

    def _is_fp8(self, name: str) -> bool:
        return self.shards.tensors[name].dtype == "F8_E4M3"

    def _scale(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self.shards.tensors:
            raise UserError(f"{self.where} lacks the tensor {name}, which its quantization_config calls for.")
        stored = self.shards.tensors[name].shape
        if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
            raise UserError(
                f"{self.where}: {name} has the shape {list(stored)}, but quantization_config makes it {list(shape)}."
            )
        scale = self.shards.read(name).astype(np.float32).reshape(shape)
        if not ((scale >= 0) & (scale <= _MAX_SCALE)).all():
            raise UserError(f"{self.where}: {name} holds a scale that is negative, not finite or too large.")
        return scale

    def _scales(self, module: str) -> np.ndarray:
        weight = self.shards.tensors.get(f"{module}.weight")
        if self.layout is None or weight is None or len(weight.shape) != 2:
            raise UserError(f"{self.where}: {module} is in FP8, but config.json has no quantization_config for it.")
        return self._scale(f"{module}.{self.layout.scale_name}", self.layout.grid(weight.shape))

    def _spread_scales(self, scale: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        assert self.layout is not None
        for axis, size in enumerate(self.layout.block):
            scale = _spread(scale, axis, size, shape[axis])
        return scale

    def _stored(self, module: str) -> tuple[np.ndarray, np.ndarray]:
        data, scale = self.shards.read(f"{module}.weight"), self._scales(module)
        if not scale.all() and data[self._spread_scales(scale, data.shape) == 0].any():
            raise UserError(f"{self.where}: {module} has a scale of zero for weights that are not. Quantize it again.")
        return data, scale

    def _dequantized(self, name: str) -> np.ndarray:
        if not self._is_fp8(name):
            return self.shards.read(name)
        data, scale = self._stored(name.removesuffix(".weight"))
        return data.astype(np.float32) * self._spread_scales(scale, data.shape)

    def _finite(self, tensor: np.ndarray, ours: str, theirs: str) -> np.ndarray:
        """Refuses a tensor that is not finite, or would not be once it is cast to BF16."""
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(tensor.astype(ml_dtypes.bfloat16) if tensor.itemsize > 2 else tensor).all():
                raise UserError(f"{self.where}: the weight {ours} holds a NaN or inf, in {theirs}. Use another copy.")
        return tensor

    def read(self, name: str) -> np.ndarray | None:
        """A `weights.Reader`. FP8 weights come dequantized."""
        layer = re.fullmatch(r"blocks/(\d+)/((.*)/(kernel|bias|scale|router|router_bias))", name)
        family = self.family.layer(int(layer[1])) if layer else self.family
        if layer is None:
            tied = name == "head" and self.model.tie_embeddings
            tensors = [self._ends.get("embedding" if tied else name, "")]
        elif vector := family.norms.get(layer[2]) or family.router_biases.get(layer[2]):
            tensors = [family.in_layer(int(layer[1]), vector)]
        elif layer[2] in family.routers:
            router = family.in_layer(int(layer[1]), f"{family.routers[layer[2]]}.weight")
            return self._finite(self._dequantized(router), name, router).T
        elif layer[3] not in family.projections:
            return None
        else:
            suffix = "weight" if layer[4] == "kernel" else "bias"
            tensors = [f"{module}.{suffix}" for module in family.modules(int(layer[1]), layer[3])]
        if not all(tensor in self.shards.tensors for tensor in tensors):
            return None
        parts = [self._finite(self._dequantized(tensor), name, tensor) for tensor in tensors]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        return family.fuse(layer[3], parts) if layer and layer[4] in ("kernel", "bias") else parts[0]

    def is_fp8(self, index: int, projection: str) -> bool:
        return all(self._is_fp8(f"{module}.weight") for module in self.family.layer(index).modules(index, projection))

    def read_fp8(self, index: int, projection: str) -> Fp8Kernel:
        """A projection that `is_fp8`, with the bytes and scales of its files."""
        assert self.layout is not None
        family = self.family.layer(index)
        names = family.modules(index, projection)
        parts = [self._stored(module) for module in names]
        for module, (data, _) in zip(names, parts, strict=True):
            self._finite(data, f"blocks/{index}/{projection}/kernel", f"{module}.weight")
        # Fused modules read one input, so they take the largest of their scales, as in vLLM.
        static = self._is_static(names[0])
        inputs = [self._scale(f"{module}.input_scale", ()).item() for module in names if static]
        data, scale, block = fuse_fp8(projection, parts, self.layout.block, family.model)
        return Fp8Kernel(data=data, scale=scale, block=block, input_scale=max(inputs, default=None))
