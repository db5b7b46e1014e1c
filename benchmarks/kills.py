"""Twenty SIGKILLs at random moments, every other one aimed at a save. The run must end as one that nobody touched."""

import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.record import record
from tests.train import small

KILLS = 20
KEYS = ("precision.recipe=delayed", "steps=2000", "checkpoint.every=10", "checkpoint.keep=2")


def wait_for(process: subprocess.Popen, condition: Callable[[], bool]) -> None:
    while not condition():
        if process.poll() is not None:
            raise RuntimeError(f"The trainer ended before it was killed:\n{process.communicate()[0]}")
        time.sleep(0.005)


def newest_checkpoint(folder: Path) -> int:
    return max((int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdecimal()), default=0)


def kill_once(folder: Path, during_save: bool, chance: random.Random) -> tuple[bool, int]:
    """Lets the run commit a checkpoint, and kills it. Returns whether a save was under way, and that checkpoint."""

    def half_written() -> bool:
        try:
            return any(path.stat().st_mtime_ns > started for path in folder.glob("checkpoints/*tmp*"))
        except FileNotFoundError:  # It was committed just now.
            return False

    started, resumed_from = time.time_ns(), newest_checkpoint(folder)
    process = small.start(*KEYS, f"out_dir={folder}")
    wait_for(process, lambda: newest_checkpoint(folder) > resumed_from)
    if during_save:
        wait_for(process, half_written)
    time.sleep(chance.uniform(0, 0.1 if during_save else 1))
    committed = newest_checkpoint(folder)
    process.kill()
    output = small.finish(process, -signal.SIGKILL)
    if resumed_from and f"Resuming from step {resumed_from}." not in output:
        raise RuntimeError(f"The trainer did not resume from step {resumed_from}:\n{output}")
    return half_written(), committed


def main() -> None:
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/compiled"
        whole, killed = Path(scratch, "whole"), Path(scratch, "killed")
        small.finish(small.start(*KEYS, f"out_dir={whole}", "checkpoint.every=0"))
        in_a_save, lost, newest = 0, 0, []
        for kill in range(KILLS):
            was_saving, committed = kill_once(killed, kill % 2 == 1, chance)
            newest.append(newest_checkpoint(killed))
            in_a_save, lost = in_a_save + was_saving, lost + (newest[-1] < committed)
        small.finish(small.start(*KEYS, f"out_dir={killed}", "checkpoint.every=0"))
        figures = {
            "kills": KILLS,
            "kills_during_a_save": in_a_save,
            "newest_checkpoint_after_each_kill": newest,
            "checkpoints_lost": lost,
            "checkpoints_damaged": len(list(killed.glob("checkpoints/*damaged*"))),
            "every_loss_is_identical": small.losses(killed) == small.losses(whole),
            "last_step_loss_and_val_loss": {"killed": small.losses(killed)[-1], "whole": small.losses(whole)[-1]},
        }
    record("kills", f"Measured on a CPU, on a one-layer model of width 32, with {' '.join(KEYS)}.", figures)
    print(figures)


if __name__ == "__main__":
    main()
