"""Weights & Biases. It is a copy of metrics.jsonl, so whatever goes wrong with it is only a warning."""

import contextlib
import dataclasses
import importlib.util
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..config import Config
from ..console import warn
from ..errors import UserError

PATIENCE = 30  # The seconds to wait for the server, at the start and at the end.


class Tracker:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        if config.wandb_project and not importlib.util.find_spec("wandb"):
            raise UserError("wandb_project is set, but wandb is not installed. Run: pip install 'fp8jax[wandb]'")

    @contextlib.contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run, cause = None, (str(error) or repr(error)).splitlines()[0].rstrip(".")
            warn(f"Weights & Biases failed: {cause:.300}. The run goes on without it, and metrics.jsonl has every row.")

    def start(self) -> None:
        """A resumed run continues the same Weights & Biases run."""
        if not self._config.wandb_project:
            return
        with self._warn_on_failure():
            import wandb

            if not (run_id := self._folder / "wandb.id").exists():
                run_id.write_text(secrets.token_hex(8))
            limits = dict.fromkeys(("init_timeout", "login_timeout", "finish_timeout"), PATIENCE)
            self._run = wandb.init(
                project=self._config.wandb_project,
                name=self._folder.resolve().name,
                id=run_id.read_text().strip(),
                resume="allow",
                dir=self._folder,
                config=dataclasses.asdict(self._config),
                settings=wandb.Settings(console="off", **limits),  # type: ignore[arg-type]
            )
            self._run.define_metric("*", step_metric="step")  # A rollback lowers the step, and wandb's own cannot fall.

    def log(self, scalars: dict[str, float]) -> None:
        if self._run is not None:
            with self._warn_on_failure():
                self._run.log(scalars)

    def finish(self, has_failed: bool) -> None:
        if self._run is not None:
            with self._warn_on_failure():
                self._run.finish(int(has_failed))
