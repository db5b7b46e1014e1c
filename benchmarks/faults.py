"""Planted faults with the guard on and off, and long clean runs. Run it from a checkout: the faults live in tests/."""

import tempfile
from typing import Any

from benchmarks.record import record
from fp8jax_train.errors import RunStopped
from tests.train import faults, small

MODEL = (
    *("model.width=64", "model.mlp_width=128", "data.seq_len=32", "data.batch_size=16", "data.val_batches=64"),
    *("optim.learning_rate=5e-3", "optim.warmup_steps=20", "checkpoint.every=100", "log_every=100"),
)
# Transformer Engine's defaults: a long history, and no second cast.
FRAGILE = ("steps=1000", "precision.recipe=delayed", "precision.rescale=false", "precision.history_len=1024")
FAULTS = {
    "a NaN in one step": faults.nan_in_one_step(450),
    "a 10,000× activation spike, three steps long": faults.spike(450),
    "two outlier channels that grow to 2²⁰×": faults.growing_outliers(350, 200),
    "80 steps of wrong results in FP8": faults.wrong_results_in_fp8(850, 80),
}


def outcome(fault: faults.Fault, *keys: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            faults.FaultyTrainer(small.config(*MODEL, *keys, f"out_dir={folder}"), fault).run()
        except RunStopped as stop:
            if stop.exit_status != 1:  # A signal, which is meant for the whole benchmark.
                raise
            return {"val_loss": None, "stopped": str(stop)}
        return {"val_loss": small.rows(folder)[-1]["val_loss"], "events": small.events(folder)}


def main() -> None:
    clean = outcome(faults.no_fault(), *FRAGILE)
    planted: dict[str, Any] = {}
    for name, fault in FAULTS.items():
        on, off = (outcome(fault, *FRAGILE, f"guard.enabled={enabled}") for enabled in ("true", "false"))
        off.pop("events", None)
        for run in (on, off):
            run["gap"] = run["val_loss"] and run["val_loss"] / clean["val_loss"] - 1
        planted[name] = {"guard_on": on, "guard_off": off}
    long_runs = {
        recipe: outcome(faults.no_fault(), "steps=2000", "model.layers=2", f"precision.recipe={recipe}")
        for recipe in ("current", "delayed")
    }
    method = (
        f"Measured on a CPU, on the default corpus, with {' '.join(MODEL)}. The faults are planted in {faults.LAYER} "
        f"of a one-layer model, with {' '.join(FRAGILE)}. The runs of 2,000 steps have two layers."
    )
    record("faults", method, {"clean": clean, "faults": planted, "clean_2000_steps": long_runs})


if __name__ == "__main__":
    main()
