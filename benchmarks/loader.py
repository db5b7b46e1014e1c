"""The loader's speed on one core, with one source and with three, and its memory from 100 MB to 1 GB of text."""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.record import record

MEGABYTES = (100, 1000)
SHAPES = {"32 × 64": (32, 64), "8 × 2048": (8, 2048), "8 × 8192": (8, 8192)}
BATCHES = 500
MIXED = ("data.path=[a,b,c]", "data.weights=[70,20,10]")
MODES = {"one source": (), "three sources": MIXED, "three sources, masked": (*MIXED, "data.mask_documents=true")}


def measure(text: Path) -> dict[str, object]:
    """Runs in a fresh process, so that its peak memory is this corpus's alone."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from fp8jax_train.config.load import load_config
    from fp8jax_train.data.cache import token_files
    from fp8jax_train.data.dataset import Dataset
    from fp8jax_train.data.tokenizer import Tokenizer
    from fp8jax_train.data.windows import Corpus
    from fp8jax_train.parallel.mesh import one_device_mesh

    rates: dict[str, dict[str, object]] = {mode: {} for mode in MODES}
    files = token_files([text], load_config("tiny"), Tokenizer(), text.parent)
    for (mode, keys), (name, (batch_size, seq_len)) in itertools.product(MODES.items(), SHAPES.items()):
        config = load_config("tiny", [*keys, f"data.batch_size={batch_size}", f"data.seq_len={seq_len}"])
        corpora = [Corpus(path, files, path) for path in config.data.paths or ["a"]]
        batches = Dataset(corpora, config).training(one_device_mesh())
        next(batches)
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(BATCHES):
            next(batches).tokens.block_until_ready()
        seconds = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        rates[mode][name] = {clock: round(BATCHES * batch_size * seq_len / spent) for clock, spent in seconds.items()}
        batches.close()
    return {"tokens_per_second": rates, "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}


def main() -> None:
    from fp8jax_train.data.corpus import python_library

    megabyte = "".join(path.read_text(encoding="utf-8") for path in python_library()).encode("ascii", "ignore")[: 10**6]
    figures = {}
    for size in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            with (text := Path(folder, "corpus.txt")).open("wb") as file:
                file.writelines([megabyte] * size)
            figures[f"{size} MB"] = pool.apply(measure, (text,))
    method = (
        f"Measured on a CPU, pinned to one core: tokenizing into bytes, then {BATCHES} shuffled batches of each "
        "shape (sequences × tokens), placed on the device. The sources of a mixture share one file, "
        "which is in the page cache. Memory includes JAX."
    )
    record("loader", method, figures)
    print(figures)


if __name__ == "__main__":
    main()
