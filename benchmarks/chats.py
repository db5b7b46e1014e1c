"""The time and memory of tokenizing chats: one long chat and a Parquet file, each also at ten times the size."""

import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.record import record

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The suffix, the number of chats, and the questions in each.
CASES = {
    "a chat of 200 questions": (".jsonl", 1, 200),
    "a chat of 2,000 questions": (".jsonl", 1, 2000),
    "Parquet of 2,000 chats": (".parquet", 2000, 3),
    "Parquet of 20,000 chats": (".parquet", 20_000, 3),
}


def write(path: Path, chats: int, questions: int) -> None:
    import pyarrow.parquet

    from fp8jax_train.data.corpus import python_library

    text = "".join(file.read_text(encoding="utf-8") for file in python_library())
    starts = iter(range(0, 1 << 40, 397))

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": text[(start := next(starts) % (len(text) - 300)) : start + 300]}

    rows = [{"messages": list(map(message, ("user", "assistant") * questions))} for _ in range(chats)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(path: Path) -> dict[str, float]:
    from fp8jax_train.data.stream import span_stream
    from fp8jax_train.data.token_files import write_tokens
    from fp8jax_train.data.tokenizer import load_tokenizer

    tokenizer, started = load_tokenizer(TOKENIZER), time.process_time()
    tokens = write_tokens(span_stream([path], tokenizer, "text"), tokenizer, path.with_suffix(".npy"), path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {"tokens": tokens, "cpu_seconds": round(time.process_time() - started, 2), "peak_rss_mib": peak}


def main() -> None:
    figures = {}
    # Each task has a fresh process, so that its peak memory is its own.
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for name, (suffix, chats, questions) in CASES.items():
            pool.apply(write, (path := Path(folder, f"chats{suffix}"), chats, questions))
            figures[name] = pool.apply(measure, (path,))
    method = (
        f"Measured on a CPU: writing a token file with the tokenizer and template of {TOKENIZER}. Each message has 300 "
        "characters, and a Parquet file has one row group. Time is of all threads, without loading the tokenizer. "
        "Memory is the whole process's peak."
    )
    record("chats", method, figures)
    print(figures)


if __name__ == "__main__":
    main()
