"""How a run is going: the rows of metrics.jsonl, and the progress bar."""

import math
import resource
import sys
import time
from typing import Any, Self

import jax
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..config import Config
from ..console import console, say
from ..models.costs import flops_per_token
from ..models.decoder import layer_names
from .guard import FIGURES, TENSORS, StepResult


def peak_memory_bytes() -> int:
    """The fullest local accelerator's peak. On a CPU, the peak of the whole process."""
    if peaks := [stats["peak_bytes_in_use"] for device in jax.local_devices() if (stats := device.memory_stats())]:
        return max(peaks)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    """Throughput between two logged steps. Time spent compiling, evaluating and saving is left out."""

    def __init__(self, config: Config) -> None:
        self._config, self._flops_per_token = config, flops_per_token(config.model, config.data.seq_len)
        self._seconds, self._steps = 0.0, 0
        self._last: float | None = None

    def pause(self) -> None:
        self._last = None

    def resume(self) -> None:
        self._last = self._last or time.perf_counter()

    def tick(self) -> None:
        """Marks the end of a step."""
        now = time.perf_counter()
        if self._last is not None:
            self._seconds, self._steps = self._seconds + now - self._last, self._steps + 1
        self._last = now

    def row(self, result: StepResult) -> dict[str, Any]:
        config = self._config
        tokens_per_step = config.data.batch_size * config.data.seq_len
        row: dict[str, Any] = {"step": result.step, "loss": result.loss, "grad_norm": result.grad_norm}
        row["tokens_per_second"] = rate = tokens_per_step * self._steps / self._seconds if self._steps else math.nan
        row["tflops_per_device"] = rate * self._flops_per_token / jax.device_count() / 1e12
        row["peak_memory_bytes"] = peak_memory_bytes()
        if result.health is not None:
            row["health"] = {
                layer: {
                    tensor: {figure: float(f"{value:.4g}") for figure, value in zip(FIGURES, values, strict=True)}
                    for tensor, values in zip(TENSORS, tensors, strict=True)
                }
                for layer, tensors in zip(layer_names(config), result.health.tolist(), strict=True)
            }
        self._seconds, self._steps = 0.0, 0
        return row


class Display:
    """A bar on a terminal, and a line for each logged step anywhere else."""

    def __init__(self, steps: int, visible: bool) -> None:
        self._steps, self._visible = steps, visible
        status = TextColumn("{task.description}", markup=False)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), status
        self._bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("compiling", total=steps)

    def __enter__(self) -> Self:
        if self._visible and console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def say(self, message: str) -> None:
        if self._visible:
            say(message)

    def advance(self, result: StepResult) -> None:
        self._bar.update(self._task, completed=result.step, description=f"loss {result.loss:.4f}")

    def show(self, row: dict[str, Any]) -> None:
        if console.is_terminal and "val_loss" not in row:
            return
        parts = [f"step {row['step']}/{self._steps}", f"loss {row['loss']:.4f}"]
        parts += [f"val_loss {row['val_loss']:.4f}"] if "val_loss" in row else []
        parts += [f"grad_norm {row['grad_norm']:.3g}", f"lr {row['learning_rate']:.3g}"]
        if row["tokens_per_second"] > 0:
            parts += [f"{row['tokens_per_second']:,.0f} tokens/s", f"{row['tflops_per_device']:,.4g} TFLOP/s"]
        self.say("  ".join([*parts, f"{row['peak_memory_bytes'] / 1e9:.1f} GB"]))
