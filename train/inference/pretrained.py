"""A run, a folder or a hub name, opened for inference: its weights come to one device a block at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import fp8jax

from ..config import Config, PrecisionConfig
from ..config.parse import config_from_dict
from ..console import say, warn
from ..data.corpus import TOKEN_SUFFIXES
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..errors import UserError
from ..hf.location import read_json
from ..hf.source import HuggingFaceSource
from ..models.decoder import Decoder
from ..models.families import family_of
from ..models.layers.basics import DTYPES
from ..models.layers.block import Block
from ..models.weights import Reader, weight_name
from ..parallel.mesh import one_device_mesh
from ..run.sources import RunSource, open_source
from .windows import first_windows

STORED = "stored"  # In place of a recipe: an FP8 model as its files have it.


def as_served(recipe: str) -> fp8jax.Recipe:
    """vLLM and compressed-tensors scale each token by its exact amax, where training rounds to a power of two."""
    return fp8jax.RowwiseScaling(pow2=False) if recipe == "rowwise" else fp8jax.get_recipe(recipe)


class Pretrained:
    """Call its methods under `jax.set_mesh(self.mesh)`, as `opened` does."""

    def __init__(self, name: str, dtype: str = "bf16", tokenizer: str | None = None) -> None:
        source = open_source(name)
        self.name, self.source, self.mesh = name, source, one_device_mesh()
        self.hub = source if isinstance(source, HuggingFaceSource) else None
        self.run = source.config if isinstance(source, RunSource) else None
        self.layout = self.hub.layout if self.hub else None
        settings = source.settings
        self.has_own_tokenizer = tokenizer is None
        self.tokenizer_name: str | None = tokenizer or settings.get("data.tokenizer")
        self.config = config_from_dict(settings | {"model.dtype": dtype, "data.seq_len": 1}).model
        self.family = family_of(self.config)
        self.context: int = self.config.context or (self.run or Config()).data.seq_len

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
    def special_tokens(self) -> dict[str, Any]:
        """The `bos_token_id`, `eos_token_id` and `pad_token_id` that the model's files state."""
        stated = dict(self.source.stated)
        path = self.tokenizer.path if self.has_tokenizer else None
        if path is not None and (generation := path.with_name("generation_config.json")).exists():
            stated |= read_json(generation)
        ids = {key: stated.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        return ids | {"eos_token_id": self.tokenizer.end_of_text} if path and ids["eos_token_id"] is None else ids

    def check_length(self, length: int, what: str) -> None:
        if self.hub is not None:
            self.hub.architecture.check_length(length, what)
        if length > self.context:
            raise UserError(f"{what}, longer than the model's context of {self.context} tokens. Shorten it.")

    def windows(self, paths: Sequence[str], seq_len: int | None, max_tokens: int, text_field: str) -> np.ndarray:
        length = seq_len or min(self.context, self.run.data.seq_len if self.run else 512)
        self.check_length(length, f"--seq-len is {length}")
        return first_windows(paths, self.tokenizer, self.config.vocab_size, length, max_tokens, text_field)

    @functools.cached_property
    def read(self) -> Reader:
        return self.source.reader(self.mesh)

    def weight(self, name: str) -> np.ndarray:
        weight = np.asarray(self.read(name))
        if not np.isfinite(weight.astype(np.float32, copy=False)).all():
            raise UserError(f"{self.name}: the weight {name} holds a NaN or inf. Use an earlier checkpoint.")
        return weight

    def _template(self, build: Any) -> Any:
        config = Config(model=dataclasses.replace(self.config, layers=1), precision=PrecisionConfig("bf16"))
        return jax.eval_shape(lambda: build(config))

    @functools.cached_property
    def _empty_block(self) -> Block:
        return self._template(lambda config: Block(config, config.model.layer_configs[0], nnx.Rngs(0)))

    def _placed(self, array: np.ndarray, spec: PartitionSpec | None = None) -> jax.Array:
        return jax.device_put(array, NamedSharding(self.mesh, spec or PartitionSpec()))

    def _filled(self, template: Any, prefix: str, dtype: Any) -> Any:
        """Reads what `template` still lacks. Blocks are replicated; the two tables keep the spec that `embed` takes."""

        def fill(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array):
                return leaf
            weight = self.weight(prefix + weight_name(path)).astype(dtype)
            return self._placed(weight, None if prefix else leaf.sharding.spec)

        return jax.tree.map_with_path(fill, template)

    @functools.cached_property
    def ends(self) -> Decoder:
        """The decoder without its blocks: the embedding, the last norm and the head."""
        template = self._template(lambda config: Decoder(config, jax.random.key(0)))
        template.blocks = nnx.List([])
        return self._filled(template, "", DTYPES[self.config.dtype])

    def float32_block(self, index: int) -> Block:
        """In float32, so that a run's kernels are quantized straight from its master weights."""
        return self._filled(self._empty_block, f"blocks/{index}/", jnp.float32)

    def _stored_block(self, index: int) -> Block:
        if self.hub is None or self.layout is None:
            raise UserError(f"{self.name} is not stored in FP8. Name a recipe, such as rowwise.")
        block = nnx.clone(self._empty_block)
        for name in self.family.projections:
            if (stored := self.hub.checkpoint.read_fp8(index, name)) is not None:
                data, scale = self._placed(stored.data), self._placed(stored.scale)
                layer = block.projection(name)
                layer.freeze_kernel(fp8jax.QArray(data, scale, stored.block), stored.input_scale)
                layer.recipe = as_served(self.layout.recipe)
        return self._filled(block, f"blocks/{index}/", DTYPES[self.config.dtype])

    def block(self, index: int, recipe: str) -> Block:
        """A block whose kernels are held in FP8, or in the model's dtype under "bf16"."""
        dtype = DTYPES[self.config.dtype]
        if recipe == STORED:
            return self._stored_block(index)
        if recipe == "bf16":
            return self._filled(self._empty_block, f"blocks/{index}/", dtype)
        block = self.float32_block(index)
        fp8jax.nnx.freeze(block, as_served(recipe))
        if recipe == "current":  # It is served with one scale for a kernel, but one for each token.
            for name in self.family.projections:
                block.projection(name).recipe = as_served("rowwise")
        nnx.update(block, jax.tree.map(lambda array: array.astype(dtype), nnx.state(block, nnx.Param)))
        return block

    def warn_if_adapters_round_away(self, recipe: str) -> None:
        if recipe != "bf16" and self.run and self.run.lora.rank and self.run.precision.recipe != "bf16":
            warn(f"{self.name} is LoRA on FP8 weights. {recipe} can round small updates back to them; bf16 keeps them.")

    def blocks(self, recipe: str) -> list[Block]:
        self.warn_if_adapters_round_away(recipe)
        return [self.block(index, recipe) for index in range(self.config.layers)]

    def warn_if_quantized(self) -> None:
        if self.layout is not None:
            say(f"{self.name} is in FP8 already, so its rounding stays in the result. The 16-bit original is better.")


def kernel_bytes(blocks: Sequence[Block]) -> int:
    """What the projections' kernels take in memory, with their scales."""
    layers = [node for block in blocks for _, node in nnx.iter_graph(block) if hasattr(node, "frozen_kernel")]
    return sum((layer.frozen_kernel or layer.kernel[...]).nbytes for layer in layers)


@contextlib.contextmanager
def opened(name: str, dtype: str = "bf16", tokenizer: str | None = None) -> Iterator[Pretrained]:
    model = Pretrained(name, dtype, tokenizer)
    # Float32 is asked for to check numbers, and a GPU would otherwise multiply it in TF32.
    with jax.set_mesh(model.mesh), jax.default_matmul_precision("highest" if dtype == "fp32" else None):
        yield model
