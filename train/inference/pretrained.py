"""A run, a folder or a hub name, opened for inference: its weights come to one device a block at a time."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

import fp8jax
from fp8jax.checkpoint import Restored

from ..config import Config, DataConfig, LayerConfig, PrecisionConfig
from ..config.parse import config_from_dict
from ..console import warn
from ..data.chat import end_of_turn
from ..data.corpus import TOKEN_SUFFIXES
from ..data.tokenizer import GENERATION, Tokenizer, load_tokenizer
from ..errors import UserError
from ..hf.location import read_json
from ..hf.source import HuggingFaceSource
from ..models.decoder import Decoder, kept_in_bf16
from ..models.families import family_of
from ..models.layers.basics import DTYPES
from ..models.layers.block import Block
from ..models.layers.projections import MLP_PROJECTIONS, projections_of
from ..models.lora import (
    base_kernel,
    fp8_step,
    merged_for_quantizing,
    merged_kernel,
    merged_reader,
    round_stochastically,
)
from ..models.weights import Reader, weight_name, weight_reader
from ..parallel.mesh import one_device_mesh
from ..run.sources import RunSource, open_source
from .forward import moved
from .windows import Sample, first_windows

STORED = "stored"  # In place of a recipe: an FP8 model as its files have it.
_ANY_POWER_OF_TWO = np.float32(2**-40)  # Under all such scales, FP8 has the same grid, but for its subnormal numbers.

Module = TypeVar("Module")


def as_served(recipe: str) -> fp8jax.Recipe:
    """vLLM and compressed-tensors scale each token by its exact amax, where training rounds to a power of two."""
    return fp8jax.RowwiseScaling(pow2=False) if recipe == "rowwise" else fp8jax.get_recipe(recipe)


class Pretrained:
    """Call its methods under `jax.set_mesh(self.mesh)`, as `opened` does.

    A LoRA run's kernels include their adapters' updates, unless `merge_adapters` is false.
    """

    def __init__(self, name: str, dtype: str, tokenizer: str | None, merge_adapters: bool) -> None:
        source = open_source(name)
        self.name, self.source, self.mesh = name, source, one_device_mesh()
        self.hub = source if isinstance(source, HuggingFaceSource) else None
        self.run = source.config if isinstance(source, RunSource) else None
        self.layout = self.hub.layout if self.hub else None
        settings = source.settings
        self.has_own_tokenizer, self._merge_adapters = tokenizer is None, merge_adapters
        self.tokenizer_name: str | None = tokenizer or settings.get("data.tokenizer")
        self.config = config_from_dict(settings | {"model.dtype": dtype, "data.seq_len": 1}).model
        self.family, self._reader = family_of(self.config), functools.cache(self._make_reader)
        self.context: int = self.config.context or (self.run or Config()).data.seq_len
        self._empty_blocks: dict[LayerConfig, Block] = {}

    @property
    def has_tokenizer(self) -> bool:
        """Without tokenizer files, a model reads bytes only if it was trained on them here, or has room for no more."""
        if self.tokenizer_name is not None or self.config.vocab_size == Tokenizer.vocab_size:
            return True
        return self.run is not None and not any(path.lower().endswith(TOKEN_SUFFIXES) for path in self.run.data.paths)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            raise UserError(f"{self.name} has no tokenizer.json. Name one with --tokenizer, or use --tokenizer bytes.")
        tokenizer = load_tokenizer(self.tokenizer_name)
        if tokenizer.vocab_size > self.config.vocab_size:
            raise UserError(
                f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, but the embedding of {self.name} "
                f"has only {self.config.vocab_size} rows. Use the model's own tokenizer."
            )
        return tokenizer

    @functools.cached_property
    def generation_config(self) -> dict[str, object]:
        """The model's generation_config.json, with every token that ends a text or an assistant's turn as a stop."""
        config: dict[str, object] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        if self.has_own_tokenizer:  # With another tokenizer, the model's ids would stand for other tokens.
            config = {key: self.source.hf_config.get(key) for key in config}
        tokenizer = self.tokenizer if self.has_tokenizer else Tokenizer()
        own_folder = self.hub.location.folder if self.hub and self.has_own_tokenizer else None
        folder = tokenizer.path.parent if tokenizer.path else own_folder
        stops = _listed(config["eos_token_id"])
        if folder and (folder / GENERATION).exists():
            config |= read_json(folder / GENERATION)
        stops = [*_listed(config["eos_token_id"]), *stops, *_listed(tokenizer.end_of_text)]
        try:
            stops += _listed(end_of_turn(tokenizer))
        except UserError as error:  # Only chats need the template, and they are refused where it is applied.
            warn(f"The end of a turn is not among the stop tokens. {error}")
        return config | {"eos_token_id": list(dict.fromkeys(stops)) or None}

    @property
    def stop_tokens(self) -> list[int]:
        return _listed(self.generation_config["eos_token_id"])

    def check_length(self, length: int, what: str) -> None:
        if self.hub is not None:
            self.hub.architecture.check_length(length, what)
        if length > self.context:
            raise UserError(f"{what}, longer than the model's context of {self.context} tokens. Shorten it.")

    def windows(self, paths: Sequence[str], seq_len: int | None, max_tokens: int, text_field: str | None) -> Sample:
        """The start of the data, read with a run's own `data.*` keys except where the arguments replace them."""
        data = self.run.data if self.run else DataConfig(seq_len=512)
        length = seq_len or min(self.context, data.seq_len)
        self.check_length(length, f"--seq-len is {length}")
        data = dataclasses.replace(data, path=list(paths), seq_len=length, text_field=text_field or data.text_field)
        tokenizer = self.tokenizer
        if isinstance(self.source, RunSource) and self.source.date:
            tokenizer = dataclasses.replace(tokenizer, date=datetime.date.fromisoformat(self.source.date))
        return first_windows(data, tokenizer, self.config.vocab_size, max_tokens)

    @functools.cached_property
    def restored(self) -> Restored:
        """A run's newest checkpoint. Its weights stay in their files until they are read."""
        assert isinstance(self.source, RunSource)
        return self.source.restore(self.mesh, lazily=True)

    def layers(self) -> list[str]:
        return [f"blocks/{index}/{name}" for index, names in enumerate(projections_of(self.config)) for name in names]

    def fused_with(self, layer: str) -> list[str]:
        """The layers that must have the precision of `layer`: vLLM runs all experts of a block as one module."""
        _, index, name = layer.split("/", 2)
        is_routed = self.config.layer_configs[int(index)].experts is not None and name in MLP_PROJECTIONS
        return [f"blocks/{index}/{name}" for name in MLP_PROJECTIONS] if is_routed else [layer]

    @functools.cached_property
    def kept_in_bf16(self) -> list[str]:
        """The layers that stay in BF16 under any recipe: by a run's config, by its guard, or by a folder's files."""
        if isinstance(self.source, RunSource):
            kept = {*kept_in_bf16(self.source.config), *self.restored.extra["guard"]["bf16_layers"]}
        else:
            kept = self.source.kept_in_bf16()
        return [layer for layer in self.layers() if kept.intersection(self.fused_with(layer))]

    @property
    def is_near_fp8(self) -> bool:
        """Whether the kernels are FP8 values plus an update from training, which rounding to nearest could undo."""
        if self.run is None:
            return self.hub is not None and self.hub.manifest.get("near_fp8") is True
        if self.run.precision.recipe == "bf16":
            return self._merge_adapters and bool(self.source.hf_config.get("quantization_config"))
        return self._merge_adapters and self.run.lora.rank > 0

    def _make_reader(self, to_quantize: bool) -> Reader:
        if self.run is None:
            return self.source.reader(self.mesh)
        if not self.run.lora.rank:
            return weight_reader(self.restored.model)
        merged = merged_for_quantizing if to_quantize else merged_kernel
        return merged_reader(self.restored.model, merged if self._merge_adapters else base_kernel)

    def weight(self, name: str, to_quantize: bool = False) -> np.ndarray:
        """`to_quantize` says that the caller will round the weight, which must not undo an update from training."""
        weight = np.asarray(self._reader(to_quantize)(name))
        if not np.isfinite(weight.astype(np.float32, copy=False)).all():
            raise UserError(f"{self.name}: the weight {name} holds a NaN or inf. Use an earlier checkpoint.")
        # A run that froze its kernels in FP8 knows their grid, and its reader has rounded them already.
        if to_quantize and self.is_near_fp8 and (self.run is None or self.run.precision.recipe == "bf16"):
            weight = weight.astype(np.float32)
            return round_stochastically(weight, fp8_step(weight, _ANY_POWER_OF_TWO, fp8jax.E4M3))
        return weight

    def _template(self, build: Callable[[Config], Module]) -> Module:
        config = Config(model=dataclasses.replace(self.config, layers=1), precision=PrecisionConfig(recipe="bf16"))
        return jax.eval_shape(lambda: build(config))

    def _empty_block(self, index: int) -> Block:
        if (layer := self.config.layer_configs[index]) not in self._empty_blocks:
            self._empty_blocks[layer] = self._template(lambda config: Block(config, layer, nnx.Rngs(0)))
        return self._empty_blocks[layer]

    def _placed(self, array: np.ndarray, spec: PartitionSpec | None = None) -> jax.Array:
        return jax.device_put(array, NamedSharding(self.mesh, spec or PartitionSpec()))

    def _filled(self, template: Module, prefix: str, dtype: DTypeLike, to_quantize: bool = False) -> Module:
        """`template`, with a weight for each shape. Blocks are replicated, but `embed` needs its table's own spec."""

        def fill(path: jax.tree_util.KeyPath, leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
            if isinstance(leaf, jax.Array):
                return leaf
            layer, _, kind = (name := prefix + weight_name(path)).rpartition("/")
            weight = self.weight(name, to_quantize and kind == "kernel" and layer not in self.kept_in_bf16)
            weight = weight.astype(np.float32 if kind == "router_bias" else dtype)
            return self._placed(weight, None if prefix else leaf.sharding.spec)

        return jax.tree.map_with_path(fill, template)

    @functools.cached_property
    def ends(self) -> Decoder:
        """The decoder without its blocks: the embedding, the last norm and the head."""
        template = self._template(lambda config: Decoder(config, jax.random.key(0)))
        template.blocks = nnx.List([])
        return self._filled(template, "", DTYPES[self.config.dtype])

    def float32_block(self, index: int) -> Block:
        """A block to quantize. It is in float32, so that a run's kernels are rounded once, from its master weights."""
        return self._filled(self._empty_block(index), f"blocks/{index}/", jnp.float32, to_quantize=True)

    def _stored_block(self, index: int) -> Block:
        if self.hub is None or self.layout is None:
            raise UserError(f"{self.name} is not stored in FP8. Name a recipe, such as rowwise.")
        block = nnx.clone(self._empty_block(index))
        for name in block.projection_names:
            if self.hub.checkpoint.is_fp8(index, name):
                stored = self.hub.checkpoint.read_fp8(index, name)
                data, scale = self._placed(stored.data), self._placed(stored.scale)
                layer = block.projection(name)
                layer.freeze_kernel(fp8jax.QArray(data, scale, stored.block), stored.input_scale)
                layer.recipe = as_served(self.layout.recipe)
        return self._filled(block, f"blocks/{index}/", DTYPES[self.config.dtype])

    def block(self, index: int, recipe: str) -> Block:
        """A block whose kernels are held in FP8, except for those that are kept in BF16."""
        dtype = DTYPES[self.config.dtype]
        if recipe == STORED:
            return self._stored_block(index)
        empty = self._empty_block(index)
        names = [name for name in empty.projection_names if f"blocks/{index}/{name}" not in self.kept_in_bf16]
        if recipe == "bf16" or not names:
            return self._filled(empty, f"blocks/{index}/", dtype)
        block = self.float32_block(index)
        fp8jax.nnx.freeze(block, as_served(recipe), include=names)
        if recipe == "current":  # Engines serve it with one scale for a kernel, but one for each token.
            for name in names:
                block.projection(name).recipe = as_served("rowwise")
        nnx.update(block, jax.tree.map(lambda array: array.astype(dtype), nnx.state(block, nnx.Param)))
        return block

    def blocks(self, recipe: str, devices: int = 1) -> list[Block]:
        """Each of so many devices gets a run of the blocks."""
        meshes, layers = [one_device_mesh(index) for index in reversed(range(devices))][::-1], self.config.layers
        return [moved(self.block(index, recipe), meshes[index * devices // layers]) for index in range(layers)]


def _listed(tokens: object) -> list[int]:
    """Hugging Face's files give one token id, or a list of them."""
    return [token for token in (tokens if isinstance(tokens, list) else [tokens]) if type(token) is int]


def kernel_bytes(blocks: Sequence[Block]) -> int:
    """What the projections' kernels take in memory, with their scales."""
    layers = [node for block in blocks for _, node in nnx.iter_graph(block) if hasattr(node, "frozen_kernel")]
    return sum((layer.frozen_kernel or layer.kernel[...]).nbytes for layer in layers)


@contextlib.contextmanager
def opened(
    name: str, dtype: str = "bf16", tokenizer: str | None = None, merge_adapters: bool = True
) -> Iterator[Pretrained]:
    model = Pretrained(name, dtype, tokenizer, merge_adapters)
    # Users choose float32 to check numbers, so a GPU must not multiply it in TF32.
    with jax.set_mesh(model.mesh), jax.default_matmul_precision("highest" if dtype == "fp32" else None):
        yield model
