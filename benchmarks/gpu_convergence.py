"""Trains a model of 63M parameters in BF16, with two seeds, and in each recipe: `python benchmarks/gpu_convergence.py`.

All runs read the same bytes in the same order, once, so the loss of their last steps is on text that is new to them.
They share the GPU, each in its own process. A run that is out of time is compared with BF16 at the step it reached.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path[0] = str(ROOT)

from benchmarks.gpu_report import ENVIRONMENT, SECONDS, setting  # noqa: E402

RECIPES = ("current", "delayed", "rowwise", "block", "mxfp8")
BASELINE, SECOND_SEED = "bf16", "bf16, second seed"
_MODEL = {"width": 768, "layers": 10, "heads": 12, "kv_heads": 4, "mlp_width": 2048}
_SMALL_MODEL = {"width": 32, "layers": 1, "heads": 2, "kv_heads": 1, "mlp_width": 64}
_SHAPE, _SMALL_SHAPE = (1000, 16, 1025), (10, 4, 17)  # steps, batch, and a window's bytes


def batches(files: list[Path], shape: tuple[int, int, int]) -> np.ndarray:
    """By default, from the Python sources that are installed, which every machine has."""
    folders = dict.fromkeys(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
    text, needed = bytearray(), math.prod(shape)
    for path in files or dict.fromkeys(path for folder in folders for path in sorted(Path(folder).rglob("*.py"))):
        text += path.read_bytes()
        if len(text) >= needed:
            windows = np.frombuffer(text, np.uint8, needed).reshape(-1, shape[-1])
            return np.random.default_rng(0).permutation(windows).reshape(shape)
    raise ValueError(f"The runs need {needed:,} bytes of text, and there are {len(text):,}. Give more with --data.")


def train(name: str, folder: str) -> None:
    """Prints each step's loss."""
    import jax

    from train.config import Config, DataConfig, GuardConfig, ModelConfig, OptimConfig, PrecisionConfig
    from train.data.batch import Batch
    from train.parallel.mesh import make_mesh
    from train.run.step import abstract_step, initial_state

    data, device = np.load(Path(folder) / "batches.npy"), jax.devices()[:1]
    steps, batch, window = data.shape
    model: Any = _SMALL_MODEL if data.shape == _SMALL_SHAPE else _MODEL
    config = Config(
        steps=steps,
        seed=int(name == SECOND_SEED),
        model=ModelConfig(vocab_size=256, scan=True, **model),
        precision=PrecisionConfig(recipe=name.partition(",")[0]),
        data=DataConfig(batch_size=batch, seq_len=window - 1),
        optim=OptimConfig(learning_rate=1e-3, warmup_steps=steps // 10),
        guard=GuardConfig(enabled=False, health=False),
    )
    function, arguments = abstract_step(config, device)
    step, state = function.lower(*arguments).compile(), initial_state(config, make_mesh(config, device))
    for windows in data:
        state, output = step(state, jax.device_put(Batch(windows.astype(np.int32)), arguments[1].tokens.sharding))
        print(float(output.loss), flush=True)


def gaps(losses: dict[str, list[float]]) -> dict[str, dict[str, Any]]:
    """Each run's mean loss over the last tenth of the steps that BF16 also reached, and its gap to BF16's there."""
    found: dict[str, dict[str, Any]] = {}
    for name, own in losses.items():
        steps = min(len(own), len(losses[BASELINE]))
        found[name] = {"steps": steps, "loss": None, "gap": None}
        if steps:
            loss, base = (statistics.fmean(run[steps * 9 // 10 : steps]) for run in (own, losses[BASELINE]))
            if math.isfinite(loss / base):
                found[name] |= {"loss": loss, "gap": loss / base - 1}
    return found


def run_all(names: list[str], folder: Path, deadline: float) -> dict[str, list[float]]:
    program = "import sys; from benchmarks.gpu_convergence import train; train(*sys.argv[1:])"
    processes = {}
    try:
        for name in names:
            with (folder / name).open("w") as out:
                command = [sys.executable, "-c", program, name, str(folder)]
                processes[name] = subprocess.Popen(command, cwd=ROOT, env=os.environ | ENVIRONMENT, stdout=out)
        while time.monotonic() < deadline and any(process.poll() is None for process in processes.values()):
            time.sleep(0.2)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    return {name: [float(line) for line in (folder / name).read_text().split("\n")[:-1]] for name in names}


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try it on a CPU")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="text files; default: installed Python code")
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/gpu_convergence.json, or none if small")
    options, machine = parser.parse_args(), setting()
    if not options.small and machine["card"] is None:
        parser.error("nvidia-smi finds no GPU. With --small, it runs on the CPU.")
    try:
        data = batches(options.data, _SMALL_SHAPE if options.small else _SHAPE)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "batches.npy", data)
        losses = run_all(
            [BASELINE, SECOND_SEED, *dict.fromkeys(options.recipes)], Path(folder), start + options.seconds
        )
    runs = gaps(losses)
    for name, run in runs.items():
        verdict = "no finite loss" if run["gap"] is None else f"loss {run['loss']:.4f}, {run['gap']:+.2%}"
        print(f"{name:18} {run['steps']} of {len(data)} steps, {verdict}")
        run["every_tenth_loss"] = [loss if math.isfinite(loss) else None for loss in losses[name][::10]]
    if out := options.out or (None if options.small else ROOT / "benchmarks/results/gpu_convergence.json"):
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps({"small": options.small, **machine, "batches": data.shape, "runs": runs}) + "\n")
        print(f"Wrote {out}.")
    return int(any(run["gap"] is None or run["steps"] < len(data) for run in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
