"""A Hugging Face folder or hub name as a source of weights."""

import functools
from typing import TYPE_CHECKING, Any

from ..config import Config, architecture
from ..console import say, warn
from ..data.tokenizer import FILES as TOKENIZER_FILES
from ..models.families import family_of
from .architecture import read_architecture, text_config
from .checkpoint import Checkpoint
from .layouts import read_layout
from .location import CONFIG, Location, read_json
from .shards import Shards

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from ..models.weights import Reader


class HuggingFaceSource:
    def __init__(self, name: str) -> None:
        self.location, where = Location(name), f"{name.rstrip('/')}/{CONFIG}"
        self.stated = text_config(read_json(self.location.folder / CONFIG))
        self.architecture = read_architecture(self.stated, where)
        self.layout = read_layout(self.stated.get("quantization_config"), where)

    @property
    def settings(self) -> dict[str, Any]:
        keys, folder = architecture(Config(model=self.architecture.model)), self.location.folder
        # A tokenizer in another format is named too: that fails with its cause, where bytes would train on nonsense.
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
        shards = Shards(self.location, family_of(self.architecture.model).text_tensor)
        if shards.left_out:
            count, first = len(shards.left_out), shards.left_out[0]
            warn(f"{self.location.name}: only the text model is used. {count} other tensors are not, such as {first}.")
        return Checkpoint(shards, self.architecture.model, self.layout, self.location.name)

    def reader(self, mesh: "Mesh") -> "Reader":
        return self.checkpoint.read
