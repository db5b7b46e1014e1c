"""A run's folder: its record, and whether a config continues the run that is in it."""

import dataclasses
import datetime
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any

import yaml

from .. import migrations
from ..config import Config, architecture, flatten
from ..data.remote import is_remote, reaching
from ..data.tokenizer import DEFINITION, Tokenizer, load_tokenizer
from ..errors import UserError
from ..files import read_stored, replacing, typed_path

_OURS = ("config.yaml", "metrics.jsonl", "events.jsonl", "checkpoints", "tensorboard", "tokenizer")
_DATA_KEYS = tuple(f"data.{key}" for key in ("batch_size", "seq_len", "val_batches", "weights", "mask_documents"))
_LIFELONG_OPTIM_KEYS = ("optim.name", "optim.moments", "optim.master_weights")


def identity(config: Config) -> dict[str, Any]:
    """The keys that a resume must keep. The data is not among them, because it is compared by its tokens."""
    values = flatten(config)
    optim = (key for key in values if key.startswith("optim.") and key != "optim.microbatches")
    lora = ["lora.rank", "lora.alpha"]
    if config.lora.rank:  # These keys say how the base's weights were frozen.
        lora += ["precision.recipe", "lora.quantize_kept_layers"]
        lora += [] if config.lora.quantize_kept_layers else ["precision.keep_first", "precision.keep_last"]
    return architecture(config) | {key: values[key] for key in ("seed", "model.scan", *_DATA_KEYS, *optim, *lora)}


def _a_stage_may_change(key: str) -> bool:
    """A stage may change the keys that alter neither the shape nor the meaning of the weights and optimizer state."""
    return key.startswith(("data.", "optim.", "model.rope", "model.context")) and key not in _LIFELONG_OPTIM_KEYS


def _same_model(first: str | None, second: str | None) -> bool:
    """Whether two values of `init_from` name the same place, which need not exist any more."""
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

    def record(self) -> dict[str, Any] | None:
        """The contents of run.json in today's format, or None if no run has started here."""
        with reaching(self.checkpoints):
            for path in self._records:
                if path.exists() and not path.is_dir():
                    stored = read_stored(path, migrations.FORMAT, {"config": dict}, "Choose another out_dir.")
                    return migrations.run_record(stored)
        return None

    def _saved(self, pattern: str) -> list[Path]:
        with reaching(self.checkpoints):
            return [path for path in self.checkpoints.glob(pattern) if not path.name.startswith(("run.json", ".lock"))]

    def _started(self) -> dict[str, Any]:
        """The record of a run that has metrics or checkpoints. Any other may be overwritten, and gives nothing."""
        metrics = self.path / "metrics.jsonl"
        has_results = (metrics.exists() and metrics.stat().st_size > 0) or any(self._saved("*"))
        return (self.record() or {}) if has_results else {}

    def continued_record(self, config: Config) -> dict[str, Any]:
        """The record, if `config` goes on with the stage that the run is in. Else nothing."""
        record = self._started()
        return record if record and config.stage <= record["config"]["stage"] else {}

    def defaults(self) -> dict[str, Any]:
        """The defaults that the run began with, for the keys whose default has since changed."""
        today, then = flatten(Config()), self._started().get("defaults", {})
        return {key: value for key, value in then.items() if today.get(key, value) != value}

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

    def load_tokenizer(self, config: Config) -> Tokenizer:
        """The run's own copy, unless the config names another. A new stage reads a local folder's template anew."""
        record, name = self._started(), config.data.tokenizer
        is_own = name and record and record["config"]["data.tokenizer"] == name and self.tokenizer.exists()
        if is_own and (self.continued_record(config) or not os.path.exists(os.path.expanduser(name or ""))):
            tokenizer = dataclasses.replace(load_tokenizer(str(self.tokenizer)), name=name or "")
        else:
            tokenizer = load_tokenizer(name)
        date = datetime.date.fromisoformat(record["date"]) if "date" in record else tokenizer.date
        return dataclasses.replace(tokenizer, date=date)

    def stored_tokens(self, corpus: str) -> list[Path]:
        """The files in tokens/ that hold the whole of a corpus of this run, if they are there."""
        if not (record := self._started()):
            return []
        files = [self.tokens / name for name in record["tokens"].get(corpus, ())]
        return (files if all(map(Path.exists, files)) else []) or migrations.unlisted_token_files(record, self.tokens)

    def check_config(self, config: Config, tokenizer: Tokenizer) -> None:
        """Refuses a config that would overwrite anything but its own run."""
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
        own = self.tokenizer / DEFINITION
        if config.stage > 1 and tokenizer.digest != load_tokenizer(str(own) if own.exists() else None).digest:
            raise UserError(f"A stage keeps the run's tokenizer, data.tokenizer={before['data.tokenizer']}.")

    def _has_checkpoint(self) -> bool:
        return any(path.parent.name.isdecimal() for path in self._saved("*/commit_success.txt"))

    def _recorded_config(self) -> dict[str, Any]:
        return dict(self._started().get("config", {}))

    def _stage_hint(self) -> str:
        stage = self._recorded_config()["stage"] + 1
        return f", or add stage={stage} to go on from its checkpoint with the change" * self._has_checkpoint()

    def other_tokens_error(self) -> UserError:
        before = self._recorded_config()
        keys = ", ".join(f"{key}={before[key]}" for key in ("data.path", "data.val_path", "data.tokenizer"))
        return UserError(
            f"{self.path} holds a different run, on other tokens ({keys}).\n"
            f"Put its data back as it was, or choose another out_dir{self._stage_hint()}."
        )

    def _stages(self, config: Config, start: int) -> list[dict[str, Any]]:
        """Each stage after the first: the steps before it, and the old and new value of each key that it changed."""
        stages, before = self._started().get("stages", []), self._recorded_config()
        if before and config.stage > before["stage"]:
            changed = {key: [before[key], new] for key, new in flatten(config).items() if new != before[key]}
            return [*stages, {"stage": changed.pop("stage")[1], "changed": changed, "after_step": start}]
        if start > (stages[-1]["after_step"] if stages else 0):  # The tokens of an older version are gone.
            return [*stages, {"stage": config.stage, "changed": {}, "after_step": start}]
        return [*stages[:-1], stages[-1] | {"after_step": start}] if stages else []

    def claim(self, config: Config, tokenizer: Tokenizer, facts: dict[str, Any], stage_start: int = 0) -> None:
        """Records `config` and `facts` over what the run has recorded so far."""
        earlier = self._started()
        record = {"format": migrations.FORMAT, "defaults": flatten(Config())} | earlier | facts
        record |= {"stages": self._stages(config, stage_start), "config": flatten(config)}
        content = json.dumps({key: value for key, value in record.items() if value is not None}, indent=1).encode()
        for path in self._records:
            with reaching(path), replacing(path) if isinstance(path, Path) else path.open("wb") as file:
                file.write(content)
        with replacing(self.path / "config.yaml") as file:
            file.write(yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True).encode())
        if tokenizer.files:
            tokenizer.copy_to(self.tokenizer)
        elif not earlier:  # A start that never reached its first step may have left one.
            shutil.rmtree(self.tokenizer, ignore_errors=True)
