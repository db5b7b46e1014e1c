"""What a BF16 reduction of the gradients costs in loss: `tiny` under FSDP on eight simulated devices.

    python -m benchmarks.reduction FOLDER

The same command goes on from the runs in FOLDER.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks.muon import QUIET, SEEDS
from benchmarks.record import record
from fp8jax_train.config.load import load_config
from fp8jax_train.run.loop import train
from fp8jax_train.run.metrics import read_rows

DEVICES = 8
ARMS = {"default": (), "bf16": ("precision.reduction_dtype=bf16",)}


def final_loss(folder: Path, arm: str, seed: int) -> float:
    out_dir = folder / f"{arm}-seed{seed}"
    train(load_config("tiny", [*QUIET, *ARMS[arm], f"mesh.fsdp={DEVICES}", f"seed={seed}", f"out_dir={out_dir}"]))
    return round(read_rows(out_dir / "metrics.jsonl")[-1]["val_loss"], 5)


def main(folder: Path) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))  # The seeds share a step.
    figures: dict[str, Any] = {arm: [final_loss(folder, arm, seed) for seed in SEEDS] for arm in ARMS}
    default, bf16 = map(statistics.fmean, figures.values())
    figures["gap_percent"] = round(100 * (bf16 / default - 1), 2)
    method = f"Measured on {DEVICES} simulated CPU devices: tiny's final validation loss, for seeds {SEEDS}."
    record("reduction", method, figures)
    print(figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
