"""A run's folder: who may write to it, and whether a config continues the run that is in it."""

import dataclasses
import fcntl
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import IO, Any

import yaml

from ..config import Config, architecture, flatten
from ..data.remote import is_remote, reaching
from ..data.tokenizer import FILES as TOKENIZER_FILES
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..errors import UserError
from ..files import read_stored, replacing, typed_path

FORMAT = 1
_TOKENIZING = 2  # The rules by which text becomes tokens. A record that names none is from 0.1.0, and keeps its own.

_OURS = ("config.yaml", "metrics.jsonl", "events.jsonl", "checkpoints", "tensorboard", "tokenizer")
_DATA_KEYS = tuple(f"data.{key}" for key in ("batch_size", "seq_len", "val_batches", "weights", "mask_documents"))
_LIFELONG_OPTIM_KEYS = ("optim.name", "optim.moments", "optim.master_weights")


def identity(config: Config) -> dict[str, Any]:
    """The keys that a resume keeps. The rest may change; the data is compared by its tokens."""
    values = flatten(config)
    optim = (key for key in values if key.startswith("optim.") and key != "optim.microbatches")
    lora = ("lora.rank", "lora.alpha", *["precision.recipe"] * bool(config.lora.rank))  # The recipe froze the weights.
    return architecture(config) | {key: values[key] for key in ("seed", "model.scan", *_DATA_KEYS, *optim, *lora)}


def _a_stage_may_change(key: str) -> bool:
    """Whatever leaves the shapes of the weights and of the optimizer's state, and what they mean."""
    return key.startswith(("data.", "optim.", "model.rope", "model.context")) and key not in _LIFELONG_OPTIM_KEYS


def _same_model(first: str | None, second: str | None) -> bool:
    """However the path is spelled, and whether or not it is still there."""
    return len({os.path.realpath(os.path.expanduser(name)) if name else None for name in (first, second)}) == 1


def _checkpoint_folder(typed: str) -> Any:
    from etils import epath

    return epath.Path(typed) if typed.startswith("gs://") else typed_path(typed, "checkpoint.dir")


class RunFolder:
    """With a `checkpoint_dir`, the record lies there too, so the checkpoints outlive the loss of the folder."""

    def __init__(self, path: str | Path, checkpoint_dir: str | None = None) -> None:
        self.path = typed_path(path, "out_dir")
        self.checkpoints = _checkpoint_folder(checkpoint_dir) if checkpoint_dir else self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.tokens = self.path / "tokens"
        self._record = self.path / "run.json"
        self._records = [self.checkpoints / "run.json"] * bool(checkpoint_dir) + [self._record]
        self._lock: IO[str] | None = None

    def record(self) -> dict[str, Any] | None:
        """The run's format, config and data fingerprint, or None if no run has started here."""
        with reaching(self.checkpoints):
            for path in self._records:
                if path.exists() and not path.is_dir():
                    return read_stored(path, FORMAT, {"config": dict, "data": str}, "Choose another out_dir.")
        return None

    def _saved(self, pattern: str) -> list[Path]:
        with reaching(self.checkpoints):
            return [path for path in self.checkpoints.glob(pattern) if not path.name.startswith(("run.json", ".lock"))]

    def _started(self) -> dict[str, Any]:
        """The record of a run that has something to lose."""
        metrics = self.path / "metrics.jsonl"
        has_results = (metrics.exists() and metrics.stat().st_size > 0) or any(self._saved("*"))
        return (self.record() or {}) if has_results else {}

    def inherited_settings(self, init_from: str) -> dict[str, Any]:
        """The keys that `init_from` brought, if this run started from it and has a checkpoint."""
        record = self._started()
        if not (record and self._has_checkpoint() and _same_model(record["config"].get("init_from"), init_from)):
            return {}
        before = self._recorded_config()
        tokenizer = {"data.tokenizer": name} if (name := before["data.tokenizer"]) else {}
        return {key: before[key] for key in architecture(Config())} | tokenizer

    def check_revision(self, init_from: str, revision: str) -> None:
        """Refuses to take the first weights again from another commit of a model on the hub."""
        if (before := self._started().get("init_from_revision", revision)) != revision:
            raise UserError(
                f"{self.path} started from commit {before} of {init_from}, which is now at {revision}.\n"
                "It has no checkpoint to go on from. Choose another out_dir."
            )

    def load_tokenizer(self, name: str | None) -> Tokenizer:
        """The run's own copy, as long as the config names the same one."""
        if name and self._started().get("config", {}).get("data.tokenizer") == name and self.tokenizer.exists():
            return dataclasses.replace(load_tokenizer(str(self.tokenizer)), name=name)
        return load_tokenizer(name)

    def stored_tokens(self, corpus: str) -> list[Path]:
        """The files in `tokens/` that are the whole of a corpus of this run, if they are there."""
        files = [self.tokens / name for name in self._started().get("tokens", {}).get(corpus, ())]
        return files if all(map(Path.exists, files)) else []

    def lock(self) -> None:
        """Holds the folder until `unlock`, or until the process ends in any way."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"Another trainer is running in {self.path}. Stop it, or change out_dir.") from error
        except OSError as error:
            raise UserError(f"Cannot write to out_dir={self.path}: {error.strerror}. Choose another.") from error

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def check_config(self, config: Config, tokenizer: Tokenizer) -> None:
        """Refuses a config that would overwrite something else than its own run."""
        if self.record() is None and (taken := [name for name in _OURS if (self.path / name).exists()]):
            raise UserError(f"{self.path} holds {taken[0]}, but no run of fp8jax. Choose another out_dir.")
        if self.record() is None and self._has_checkpoint():
            raise UserError(f"{self.checkpoints} holds checkpoints, but no run. Choose another checkpoint.dir.")
        for pattern in itertools.filterfalse(is_remote, config.data.paths + config.data.val_paths):
            typed = typed_path(pattern, "data.path").resolve()
            if typed == self.path.resolve() or self._record.resolve().match(str(typed)):
                raise UserError(f"data.path={pattern} would read the run's own files. Choose another out_dir.")
        if config.stage > 1 and not self._has_checkpoint():
            raise UserError(f"stage={config.stage} goes on from a checkpoint, but {self.path} has none. Set stage=1.")
        if not (before := self._recorded_config()):
            return
        if before["checkpoint.dir"] != config.checkpoint.dir and not self._has_checkpoint():
            raise UserError(
                f"The run in {self.path} has checkpoint.dir={before['checkpoint.dir'] or 'null'}.\n"
                f"Keep that, or copy its checkpoints to {self.checkpoints} first."
            )
        if config.stage < before["stage"]:
            raise UserError(f"The run in {self.path} is in stage {before['stage']}. Resume it with that stage's keys.")
        changed = {key: new for key, new in identity(config).items() if before[key] != new}
        changed |= {} if _same_model(before["init_from"], config.init_from) else {"init_from": config.init_from}
        lifelong = {key: new for key, new in changed.items() if not _a_stage_may_change(key)}
        if refused := lifelong if config.stage > before["stage"] else changed:
            listed = ", ".join(f"{key}={before[key]} (now {new})" for key, new in refused.items())
            fix = "" if lifelong else self._stage_hint()
            raise UserError(f"{self.path} holds a different run, with {listed}.\nChoose another out_dir{fix}.")
        own = self.tokenizer / TOKENIZER_FILES[0]
        if config.stage > 1 and tokenizer.digest != load_tokenizer(str(own) if own.exists() else None).digest:
            raise UserError(f"A stage keeps the run's tokenizer, data.tokenizer={before['data.tokenizer']}.")

    def _has_checkpoint(self) -> bool:
        return any(path.parent.name.isdecimal() for path in self._saved("*/commit_success.txt"))

    def _recorded_config(self) -> dict[str, Any]:
        """A key that the record lacks is newer, and its default is what ran."""
        return flatten(Config()) | record["config"] if (record := self._started()) else {}

    def _stage_hint(self) -> str:
        stage = self._recorded_config()["stage"] + 1
        return f", or add stage={stage} to go on from its checkpoint with the change" * self._has_checkpoint()

    def check_data(self, config: Config, fingerprint: str | None, digest: str) -> None:
        """A run of 0.1.0 has only the fingerprint, which samples the tokens, until it is first resumed."""
        record, before = self._started(), self._recorded_config()
        if not record or config.stage > before["stage"]:
            return
        if record.get("digest", digest) != digest or fingerprint not in (None, record["data"]):
            keys = ", ".join(f"{key}={before[key]}" for key in ("data.path", "data.val_path", "data.tokenizer"))
            raise UserError(
                f"{self.path} holds a different run, on other tokens ({keys}).\n"
                f"Put its data back as it was, or choose another out_dir{self._stage_hint()}."
            )

    def _stages(self, config: Config, start: int) -> list[dict[str, Any]]:
        """Each stage after the first: the steps before it, and the old and new value of each key that it changed."""
        stages, before = self._started().get("stages", []), self._recorded_config()
        if before and config.stage > before["stage"]:
            changed = {key: [before[key], new] for key, new in flatten(config).items() if new != before[key]}
            stages.append({"stage": changed.pop("stage")[1], "changed": changed})
        return [stage | {"after_step": start} if stage["stage"] == config.stage else stage for stage in stages]

    def claim(self, config: Config, tokenizer: Tokenizer, facts: dict[str, Any], stage_start: int = 0) -> None:
        """Records `config` and `facts` over what the run has recorded so far."""
        earlier = self._started()
        record = {"format": FORMAT, "tokenizing": 1 if earlier else _TOKENIZING} | earlier | facts
        record["stages"] = self._stages(config, stage_start)
        # Left by a start that never reached its first step.
        if not earlier and (tokenizer.path is None or tokenizer.path.parent.resolve() != self.tokenizer.resolve()):
            shutil.rmtree(self.tokenizer, ignore_errors=True)
        for path in self._records:
            with reaching(path), replacing(path) if isinstance(path, Path) else path.open("wb") as file:
                file.write(json.dumps(record | {"config": flatten(config)}, indent=1).encode())
        with replacing(self.path / "config.yaml") as file:
            file.write(yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True).encode())
        tokenizer.copy_to(self.tokenizer)
