"""Where `init_from` finds weights. A source brings config keys, and gives each weight by name."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from .config import Config, architecture
from .errors import UserError
from .run_folder import RunFolder

if TYPE_CHECKING:
    from jax.sharding import Mesh

# Takes a name such as "embedding", "norm", "head" or "blocks/3/qkv/kernel", and gives a NumPy or JAX array in the
# layout of `model.py`, or None if there is no such weight. Layers are named one by one, even for a scanned model.
Reader = Callable[[str], Any]


class Source(Protocol):
    @property
    def settings(self) -> dict[str, Any]:
        """Dotted config keys: the `model.*` keys of the architecture, and `data.tokenizer`."""

    def check(self, config: Config) -> None:
        """Refuses a run that would compute something else than the source's model."""

    def reader(self, mesh: "Mesh") -> Reader: ...


class RunSource:
    """The newest checkpoint of a run."""

    def __init__(self, folder: RunFolder, record: dict[str, Any]) -> None:
        from .config_file import config_from_dict

        self.folder, self.config = folder, config_from_dict(record["config"])

    @property
    def settings(self) -> dict[str, Any]:
        if self.folder.tokenizer.exists():
            return architecture(self.config) | {"data.tokenizer": str(self.folder.tokenizer)}
        return architecture(self.config)

    def check(self, config: Config) -> None:
        pass

    def reader(self, mesh: "Mesh") -> Reader:
        from fp8jax.checkpoint import CheckpointError, Checkpoints

        from .step import abstract_state
        from .weights import weight_reader

        try:
            restored = Checkpoints(self.folder.checkpoints).restore(abstract_state(self.config, mesh).model)
        except CheckpointError as error:
            raise UserError(str(error)) from error
        return weight_reader(restored.model)


def open_source(name: str) -> Source:
    folder = RunFolder(Path(name))
    if (record := folder.record()) is not None:
        return RunSource(folder, record)
    from .hf.source import HuggingFaceSource

    return HuggingFaceSource(name)
