"""One piece of the report: `python -m benchmarks.gpu.piece NAME RESULTS.jsonl [--small]`.

It traces and compiles at once, while other pieces have the GPU, and then waits for a line on its input.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

# Its module, its function, and that function's options. They run in this order.
PIECES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "candidates": ("tuning", "vet", {}),
    "tune-8b-block": ("tuning", "tune", {"model": "8B", "recipe": "block"}),
    "tune-8b-current": ("tuning", "tune", {"model": "8B", "recipe": "current"}),
    "tune-1b-current": ("tuning", "tune", {"model": "1B", "recipe": "current"}),
    "tune-decoding": ("tuning", "tune", {"model": "decoding", "recipe": "current"}),
    "tune-small": ("tuning", "tune", {"model": "small", "recipe": "current"}),
    "gemm": ("kernels", "gemm", {}),
    "gemm-torch": ("pytorch", "gemm", {}),
    "quantize": ("kernels", "quantize", {}),
    "crowded": ("sharing", "crowded", {}),
    "linear": ("layers", "linear", {}),
    "train-bf16": ("training", "step", {"recipe": "bf16"}),
    "train-current": ("training", "step", {"recipe": "current"}),
    "train-1b-bf16": ("training", "step", {"recipe": "bf16", "model": "1B"}),
    "train-current-tuned": ("training", "step", {"recipe": "current", "tuned": True}),
    "train-block-tuned": ("training", "step", {"recipe": "block", "tuned": True}),
    "train-1b-current-tuned": ("training", "step", {"recipe": "current", "model": "1B", "tuned": True}),
    "decoding-tuned": ("decoding", "decode", {}),
    "grouped": ("experts", "gemm", {}),
    "grouped-torch": ("pytorch", "grouped", {}),
    "experts": ("experts", "layer", {}),
    "attention": ("attention", "attention", {}),
    "linear-tuned": ("layers", "small_linears", {}),
    "block": ("layers", "block", {}),
    "autocast": ("layers", "autocast", {}),
    "train-watched": ("training", "step", {"recipe": "current", "watched": True}),
    "meshes": ("sharing", "meshes", {}),
    "train-delayed": ("training", "step", {"recipe": "delayed"}),
    "block-torchao": ("pytorch", "torchao", {}),
}
IF_THERE_IS_TIME = ("meshes", "train-delayed", "block-torchao")
TABLE = "tuning.json"  # in the folder of the results. Pieces whose names end in "-tuned" start once it is complete.
SKIPPED = 77  # an exit status


def main(name: str, path: str, *flags: str) -> int:
    if name != "candidates":
        os.nice(5)  # The checks have timeouts, and share the first minutes with all the others' compiling.
    import fp8jax

    from .harness import MissingError

    (module, function, options), folder = PIECES[name], Path(path).parent
    options = options | ({"folder": folder} if module == "tuning" else {})
    prepare = getattr(importlib.import_module(f".{module}", __package__), function)
    try:
        if name.endswith("-tuned"):
            if not (folder / TABLE).exists():
                raise MissingError("no piece has written a tuning table")
            fp8jax.load_tuning(folder / TABLE)
        results = prepare("--small" in flags, **options)
    except MissingError as reason:
        print(reason)
        return SKIPPED
    if not sys.stdin.readline():  # The report has gone.
        return 1
    with open(path, "w", encoding="utf-8") as file:
        for result in results:
            print(json.dumps(result), file=file, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
