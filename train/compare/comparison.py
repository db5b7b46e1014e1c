"""Training BF16 and other recipes on the same data and seeds, and judging the gap between them."""

import dataclasses
import math
import re
import signal
import statistics
import subprocess
import sys
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config import Config, flatten
from ..config.load import load_config
from ..config.parse import parse_override
from ..console import say
from ..errors import RunStopped, UserError
from ..run.folder import RunFolder
from ..run.metrics import read_rows

BASELINE = "bf16"


@dataclasses.dataclass(frozen=True)
class Run:
    seed: int
    rows: list[dict[str, Any]]
    events: list[dict[str, Any]]
    val_loss: float  # NaN if the run did not reach its last step.


@dataclasses.dataclass(frozen=True)
class Arm:
    """One recipe's runs, one for each seed."""

    name: str
    runs: list[Run]

    @property
    def val_loss(self) -> float:
        return statistics.fmean(run.val_loss for run in self.runs)

    @property
    def spread(self) -> float:
        """The standard deviation of the seeds' validation losses, as a share of their mean."""
        if len(self.runs) < 2 or math.isnan(self.val_loss):
            return math.nan
        return statistics.stdev(run.val_loss for run in self.runs) / self.val_loss

    def values(self, key: str) -> list[float]:
        return [row[key] for run in self.runs for row in run.rows if row.get(key) is not None]

    @property
    def tokens_per_second(self) -> float:
        return statistics.median(self.values("tokens_per_second") or [math.nan])

    @property
    def peak_memory_bytes(self) -> float:
        return max(self.values("peak_memory_bytes"), default=math.nan)

    @property
    def bf16_layers(self) -> int:
        """The most layers that any run had in BF16 at its end."""
        return max((run.rows[-1]["bf16_layers"] for run in self.runs if run.rows), default=0)


@dataclasses.dataclass(frozen=True)
class Comparison:
    title: str
    device: str
    baseline: Arm
    others: list[Arm]
    threshold: float
    overrides: Sequence[str] = ()  # the keys that all runs were given
    tokens: int = 0  # that each run trained on

    @property
    def arms(self) -> list[Arm]:
        return [self.baseline, *self.others]

    def gap(self, arm: Arm) -> float:
        return arm.val_loss / self.baseline.val_loss - 1

    def matches(self, arm: Arm) -> bool:
        return abs(self.gap(arm)) <= self.threshold

    @property
    def passed(self) -> bool:
        return all(map(self.matches, self.others))


def parse_recipes(lists: Sequence[str]) -> list[str]:
    """A comma inside brackets belongs to the value of a recipe's own key."""
    return [name for listed in lists for name in re.split(r",(?![^\[]*\])", listed) if name.strip()]


def parse_seeds(text: str, first: int) -> list[int]:
    parts = [part.strip() for part in text.split(",") if part.strip()]
    is_valid = parts and all(part.isdecimal() and len(part) <= 10 for part in parts)
    if not is_valid or ("," not in text and int(text) > 100):
        raise UserError(f"--seeds must be a count up to 100, or a list such as 0,1,2, not {text!r}.")
    if "," in text or int(text) == 0:
        return list(dict.fromkeys(map(int, parts)))
    return list(range(first, first + int(text)))


def parse_threshold(text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share < 1:
        raise UserError(f"--threshold must be a share below 100%, as in 1% or 0.01, not {text!r}.")
    return share


def _read_run(config: Config) -> Run:
    rows, events = (read_rows(RunFolder(config.out_dir).path / name) for name in ("metrics.jsonl", "events.jsonl"))
    finished = rows and rows[-1]["step"] == config.steps and rows[-1].get("val_loss") is not None
    return Run(config.seed, rows, events, rows[-1]["val_loss"] if finished else math.nan)


def _check_reusable(config: Config) -> None:
    """Refuses a stored run with other settings, even those that a trainer would let a resume change."""
    record = RunFolder(config.out_dir).record()
    if record is None or not _read_run(config).rows:
        return
    for key, value in flatten(config).items():
        matters = key in ("steps", "log_every") or key.startswith(
            ("model.", "optim.", "precision.", "lora.", "guard.", "seed")
        )
        if matters and (before := record["config"][key]) != value:
            raise UserError(f"{config.out_dir} was trained with {key}={before}, not {value}. Choose another out_dir.")


def _train(config: Config, name: str, overrides: Sequence[str]) -> None:
    """Trains in a subprocess, so that no run's peak memory includes another's."""
    script = Path(__file__).parents[1] / "train.py"
    trainer = subprocess.Popen([sys.executable, script, "--", name, *overrides])
    previous = signal.signal(signal.SIGTERM, lambda *_: trainer.terminate())
    try:
        status = trainer.wait()
    except KeyboardInterrupt:  # The terminal sent it to the trainer too, which is now saving.
        status = max(trainer.wait(), 128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
    events = _read_run(config).events
    has_diverged = status == 1 and events and events[-1]["event"] == "stop"  # The report shows such a run.
    if status and not has_diverged:
        raise RunStopped("The comparison did not finish. The same command goes on from here.", max(status, 2))


def run_comparison(
    name: str, overrides: Sequence[str], recipes: Sequence[str], seeds: Sequence[int], threshold: float, folder: Path
) -> Comparison:
    """Trains what `folder` does not hold yet. A recipe may be followed by keys: `current+optim.moments=fp8`."""
    plans: dict[str, list[tuple[Config, list[str]]]] = {}
    for entry in (BASELINE, *recipes):
        recipe, *own = re.split(r"\+(?=\s*[\w.]+\s*=)", entry)  # Not at the plus of 1e+3, or of c++.
        if fixed := {parse_override(key)[0] for key in own} & {"seed", "out_dir", "precision.recipe"}:
            raise UserError(f"The recipe {entry} sets {fixed.pop()}, which compare sets itself. Leave it out.")
        arm = "+".join([recipe.strip().lower(), *own])
        own += ["precision.head=bf16", "precision.attention=bf16"] * (arm == BASELINE)
        plans[arm] = []
        for seed in seeds:
            out_dir = folder / f"{urllib.parse.quote(arm, safe='+=')}-seed{seed}"
            keys = [*overrides, f"precision.recipe={recipe}", *own, f"seed={seed}", f"out_dir={out_dir}"]
            if shared := (config := load_config(name, keys)).checkpoint.dir:
                config.checkpoint.dir = f"{shared.rstrip('/')}/{out_dir.name}"
                keys.append(f"checkpoint.dir={config.checkpoint.dir}")
            plans[arm].append((config, keys))
    if len(plans) == 1:
        raise UserError("There is nothing to compare with bf16. Name a recipe, as in --recipes current,delayed.")
    planned = [plan for arm_plans in plans.values() for plan in arm_plans]
    for config, _ in planned:
        _check_reusable(config)
    for index, (config, keys) in enumerate(planned):
        is_finished = not math.isnan(_read_run(config).val_loss)
        say(f"[{index + 1}/{len(planned)}] {config.out_dir}{': finished earlier' if is_finished else ''}")
        if not is_finished or index == 0:  # The trainer notices if the data has changed since.
            _train(config, name, keys)
    records = [record for config, _ in planned if (record := RunFolder(config.out_dir).record())]
    if len({record["digest"] for record in records} - {None}) > 1:
        raise UserError(f"The runs in {folder} did not all train on the same data. Choose another out_dir.")
    baseline, *others = (Arm(arm, [_read_run(config) for config, _ in plans[arm]]) for arm in plans)
    first, shown = planned[0][0], [key for key in overrides if parse_override(key)[0] != "out_dir"]
    tokens = first.steps * first.data.batch_size * first.data.seq_len
    return Comparison(Path(name).stem, records[0]["device"], baseline, others, threshold, shown, tokens)
