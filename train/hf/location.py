"""A model's files, in a folder or on the hub. Only JSON, templates and safetensors are ever fetched or opened."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.tokenizer import FILES as TOKENIZER_FILES
from ..errors import UserError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
MANIFEST = "fp8jax.json"  # What an export says about itself.
_MAX_JSON_BYTES = 50_000_000
_WHAT_IS_A_MODEL = "Give the out_dir of a run, a Hugging Face folder, or a hub name such as HuggingFaceTB/SmolLM2-135M."


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise UserError(f"{path} is over 50 MB, too large for a model's settings. Download it again.")
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it, or download it again.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object. Mend it, or download it again.")
    return values


class Location:
    """`folder` holds the config and the tokenizer. `fetch` downloads weights later, once the config is accepted."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self.name, self.on_hub = name, not path.exists()
        if self.on_hub and (not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or self._is_mistyped_folder(path)):
            raise UserError(f"There is no folder {name}. {_WHAT_IS_A_MODEL}")
        if path.is_file():
            raise UserError(f"{name} is a file. Give the folder that holds it and its {CONFIG}.")
        self.folder = (
            self._download([CONFIG, ADAPTER_CONFIG, MANIFEST, *TOKENIZER_FILES], None) if self.on_hub else path
        )
        if (self.folder / ADAPTER_CONFIG).is_file():
            raise UserError(
                f"{name} holds a PEFT adapter, which fp8jax does not read.\n"
                "Give the run that trained it, or a model that peft's merge_and_unload has merged it into."
            )
        if not (self.folder / CONFIG).is_file():
            raise UserError(f"{name} has no run.json and no {CONFIG}. {_WHAT_IS_A_MODEL}")

    @staticmethod
    def _is_mistyped_folder(path: Path) -> bool:
        """A run's name is private, and is not sent to the hub."""
        return path.parts[0] == "runs" or any(path.parent.glob("*/run.json"))

    def fetch(self, files: Sequence[str]) -> None:
        if self.on_hub and not all((self.folder / file).exists() for file in files):
            self._download(files, revision=self.folder.name)  # A snapshot's folder is named for its commit.

    def _download(self, files: Sequence[str], revision: str | None) -> Path:
        import huggingface_hub
        from huggingface_hub import utils

        # Only weights are worth a progress bar.
        if hides_bars := revision is None and not utils.are_progress_bars_disabled():
            utils.disable_progress_bars()
        try:
            return Path(huggingface_hub.snapshot_download(self.name, revision=revision, allow_patterns=list(files)))
        except Exception as error:  # The client lets its HTTP library's errors through, and that library has changed.
            raise UserError(_explain(self.name, error)) from error
        finally:
            if hides_bars:
                utils.enable_progress_bars()


def _explain(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its page of the hub, then run `hf auth login` or set HF_TOKEN."
    if status in (401, 403, 404):
        return (
            f"There is no folder {name}, and the hub did not give a model of that name (HTTP {status}).\n"
            "Check the spelling. For a private or gated model, run `hf auth login` or set HF_TOKEN."
        )
    reason = (str(cause).strip().splitlines() or [type(cause).__name__])[0].rstrip(".")
    if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError | TimeoutError):
        return f"Cannot save {name} in the hub's cache: {reason}. Make room, or set HF_HOME to another folder."
    return (
        f"There is no folder {name}, and the hub cannot be reached: {reason}.\n"
        "Check the network and HF_HUB_OFFLINE, or give a folder that holds the model."
    )
