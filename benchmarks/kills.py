"""Twenty SIGKILLs at random moments, every other one aimed at a save. The run must end as one that nobody touched."""

import itertools
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.record import record
from fp8jax.checkpoint import Checkpoints
from tests.train import small

KILLS = 20
KEYS = ("precision.recipe=delayed", "steps=1500", "checkpoint.every=10", "checkpoint.keep=2")


def wait_for(process: subprocess.Popen, condition: Callable[[], bool]) -> None:
    while not condition():
        if process.poll() is not None:
            raise RuntimeError(f"The trainer ended before it was killed:\n{process.communicate()[0]}")
        time.sleep(0.005)


def kill_once(folder: Path, during_save: bool, chance: random.Random) -> bool:
    """Starts the run and kills it. Returns whether a checkpoint was half written then."""

    def half_written() -> bool:
        try:
            return any(path.stat().st_mtime_ns > started for path in folder.glob("checkpoints/*tmp*"))
        except FileNotFoundError:  # It was committed just now.
            return False

    def last_write() -> int:
        return max((path.stat().st_mtime_ns for path in folder.glob("metrics.jsonl")), default=0)

    started = time.time_ns()
    process = small.start(*KEYS, f"out_dir={folder}")
    wait_for(process, lambda: last_write() > started)
    if during_save:
        wait_for(process, half_written)
    time.sleep(chance.uniform(0, 0.1 if during_save else 2))
    process.kill()
    small.finish(process, -signal.SIGKILL)
    return half_written()


def main() -> None:
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/compiled"
        whole, killed = Path(scratch, "whole"), Path(scratch, "killed")
        small.finish(small.start(*KEYS, f"out_dir={whole}", "checkpoint.every=0"))
        in_a_save, newest = 0, [0]
        for kill in range(KILLS):
            in_a_save += kill_once(killed, kill % 2 == 1, chance)
            newest.append(max(Checkpoints(killed / "checkpoints").steps(), default=0))
        small.finish(small.start(*KEYS, f"out_dir={killed}", "checkpoint.every=0"))
        figures = {
            "kills": KILLS,
            "kills_during_a_save": in_a_save,
            "newest_checkpoint_after_each_kill": newest[1:],
            "checkpoints_lost": sum(later < earlier for earlier, later in itertools.pairwise(newest)),
            "checkpoints_damaged": len(list(killed.glob("checkpoints/*damaged*"))),
            "every_loss_is_identical": small.losses(killed) == small.losses(whole),
            "last_step_loss_and_val_loss": {"killed": small.losses(killed)[-1], "whole": small.losses(whole)[-1]},
        }
    record("kills", f"Measured on a CPU, on a one-layer model of width 32, with {' '.join(KEYS)}.", figures)
    print(figures)


if __name__ == "__main__":
    main()
