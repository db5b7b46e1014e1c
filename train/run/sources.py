"""Where `init_from` finds weights. A source has `settings`, the config keys that it brings, and a `reader`."""

from typing import TYPE_CHECKING, Any

from ..config import architecture
from ..config.parse import config_from_dict
from ..errors import UserError
from ..files import typed_path
from ..hf.source import HuggingFaceSource
from .folder import RunFolder

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from fp8jax.checkpoint import Restored

    from ..models.weights import Reader


class RunSource:
    """The newest checkpoint of a run."""

    def __init__(self, folder: RunFolder, record: dict[str, Any]) -> None:
        self.folder, self.config = folder, config_from_dict(record["config"])
        self.hf_config: dict[str, Any] = record.get("init_from_config", {})  # the config.json that it descends from
        self.date: str | None = record.get("date")  # the day that its chat template called today

    @property
    def settings(self) -> dict[str, Any]:
        if self.folder.tokenizer.exists():
            return architecture(self.config) | {"data.tokenizer": str(self.folder.tokenizer)}
        return architecture(self.config)

    def restore(self, mesh: "Mesh", lazily: bool = False) -> "Restored":
        from fp8jax.checkpoint import CheckpointError, Checkpoints

        from ..models.lora import abstract_adapted

        try:
            return Checkpoints(self.folder.checkpoints).restore(abstract_adapted(self.config, mesh), lazily=lazily)
        except CheckpointError as error:
            raise UserError(str(error)) from error

    def reader(self, mesh: "Mesh") -> "Reader":
        from ..models.lora import merged_reader
        from ..models.weights import weight_reader

        return (merged_reader if self.config.lora.rank else weight_reader)(self.restore(mesh).model)


def open_source(name: str) -> RunSource | HuggingFaceSource:
    folder = RunFolder(typed_path(name, "The model"))
    if (record := folder.record()) is not None:
        return RunSource(RunFolder(folder.path, record["config"].get("checkpoint.dir")), record)
    return HuggingFaceSource(name)
