"""A Hugging Face folder or hub name as a source of weights."""

import functools
from typing import TYPE_CHECKING, Any

from ..config import Config, architecture
from ..console import say, warn
from ..data.tokenizer import FILES as TOKENIZER_FILES
from ..errors import UserError
from ..models.families import family_of
from .architecture import read_architecture, text_config
from .checkpoint import Checkpoint
from .layouts import read_layout
from .location import CONFIG, MANIFEST, Location, read_json
from .shards import Shards
from .stacked_experts import unstack_experts

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from ..models.weights import Reader


class HuggingFaceSource:
    def __init__(self, name: str) -> None:
        self.location, where = Location(name), f"{name.rstrip('/')}/{CONFIG}"
        self.hf_config = text_config(read_json(self.location.folder / CONFIG))
        self.architecture = read_architecture(self.hf_config, where)
        self.layout = read_layout(self.hf_config.get("quantization_config"), where)

    @property
    def settings(self) -> dict[str, Any]:
        keys, folder = architecture(Config(model=self.architecture.model)), self.location.folder
        # A tokenizer that we cannot load counts too. Loading it then names the cause; bytes would be wrong silently.
        has_tokenizer = any((folder / file).exists() for file in (*TOKENIZER_FILES[:2], "tokenizer.model"))
        return keys | {"data.tokenizer": str(folder)} if has_tokenizer else keys

    def check(self, config: Config) -> None:
        self.architecture.check_length(config.data.seq_len, f"data.seq_len is {config.data.seq_len}")
        if config.data.tokenizer is None:
            say(f"{self.location.name} has no tokenizer, so text is read as bytes. data.tokenizer can name one.")

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        if unused := self.architecture.unused:
            warn(f"{self.location.name}: these keys of {CONFIG} have no effect here: {', '.join(unused):.400}.")
        shards, family = Shards(self.location), family_of(self.architecture.model)
        others = [name for name in shards.tensors if family.text_tensor(name) is None]
        if others:
            warn(f"{self.location.name}: {family.other_parts}. It drops {len(others)} tensors, such as {others[0]}.")
        for name in list(shards.tensors):
            if (text_name := family.text_tensor(name)) is None:
                del shards.tensors[name]
            else:
                shards.rename(name, text_name)
        unstack_experts(shards, family)
        return Checkpoint(shards, self.architecture.model, self.layout, self.location.name)

    @functools.cached_property
    def manifest(self) -> dict[str, object]:
        path = self.location.folder / MANIFEST
        return read_json(path) if path.exists() else {}

    def kept_in_bf16(self) -> set[str]:
        """The projections that an FP8 folder has in BF16, or that the run behind a BF16 export kept so."""
        if self.layout is not None:
            layers = ((index, name) for index, layer in self.checkpoint.family.layers() for name in layer.projections)
            return {f"blocks/{index}/{name}" for index, name in layers if not self.checkpoint.is_fp8(index, name)}
        if not isinstance(kept := self.manifest.get("kept_in_bf16", []), list):
            raise UserError(f"{self.location.folder / MANIFEST}: kept_in_bf16 must be a list of layers. Mend it.")
        return set(map(str, kept))

    def reader(self, mesh: "Mesh") -> "Reader":
        return self.checkpoint.read
