"""Compares what two versions compile a Llama 3 8B block to, for an H100: each kernel's SASS, and the launches.

    python -m benchmarks.kernel_diff OLD [NEW] [--recipes current block] [--keep FOLDER]

A version is a commit or a folder, and NEW is by default this checkout. It needs no GPU. With JAX 0.11.2 and cuDNN the
block has its attention. The exit status is 1 if anything differs, up to names and register numbers.
"""

import argparse
import collections
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import traffic

ROOT = Path(__file__).resolve().parents[1]
RECIPES = ("current", "delayed", "rowwise", "block")
_COUNTED = {"sass": "compiled kernels", "launches": "launches"}
Record = dict[str, Any]


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def record_of(side: str, recipe: str, keep: Path | None) -> Record:
    """A commit's record is compiled once, if there is a folder to keep it in."""
    with tempfile.TemporaryDirectory() as scratch:
        tree, path = Path(side), Path(scratch) / "record.json"
        if not tree.is_dir():
            commit = _git("rev-parse", "--verify", "--quiet", "--short=12", f"{side}^{{commit}}").decode().strip()
            tree, path = Path(scratch), (keep or Path(scratch)) / f"{commit}-{recipe}-jax{version('jax')}.json"
            with tarfile.open(fileobj=io.BytesIO(_git("archive", commit, "fp8jax", "pallas_kernels"))) as archive:
                archive.extractall(tree, filter="data")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            command = [sys.executable, "-m", "benchmarks.block_record", tree.resolve(), recipe, path.resolve()]
            # An empty cache, so that no tuning table changes the kernels.
            environment = os.environ | {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": scratch}
            subprocess.run(command, cwd=ROOT, env=environment, check=True)  # type: ignore[arg-type]
        record = json.loads(path.read_text())
    # A GEMM's name also says how it sums, which the SASS shows anyway.
    kernels = traffic.kernels(re.sub(r"(fp8_gemm\w*?)_(fast|promoted|split)", r"\1", record["hlo"]))
    return record | {"launches": [(kernel.name, kernel.read, kernel.written) for kernel in kernels]}


def differences(old: Record, new: Record) -> Iterator[str]:
    def opcodes(code: tuple[str, ...]) -> collections.Counter:
        return collections.Counter(next(word for word in line.split() if word[0] != "@").split(".")[0] for line in code)

    before, after = ({tuple(code): name for name, code in record["sass"]} for record in (old, new))
    for code in [code for code in before if code not in after]:
        yield f"- SASS {before[code]}, {len(code)} instructions"
    for code in [code for code in after if code not in before]:
        changes = []
        for other in before:
            change = opcodes(code)
            change.subtract(opcodes(other))
            changes.append({opcode: count for opcode, count in change.items() if count})
        nearest = min(changes, key=lambda change: sum(map(abs, change.values())), default={})
        listed = ", ".join(f"{opcode} {count:+}" for opcode, count in nearest.items()) or "order or operands only"
        yield f"+ SASS {after[code]}, {len(code)} instructions; from the nearest old kernel: {listed}"

    # XLA names a fusion after its root, so only the bytes tell one from another.
    gone, added = (
        collections.Counter(("XLA fusion" if "fusion" in name else name, *moved) for name, *moved in record["launches"])
        for record in (old, new)
    )
    for sign, launches in (("-", gone - added), ("+", added - gone)):
        for (name, read, written), count in launches.items():
            yield f"{sign} {count} × {name}, reading {read:,} bytes and writing {written:,}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default=str(ROOT))
    parser.add_argument("--recipes", nargs="+", default=RECIPES, choices=RECIPES)
    parser.add_argument("--keep", type=Path, help="a folder in which commits' records are saved, and found again")
    options = parser.parse_args()
    differs = False
    for recipe in options.recipes:
        try:
            old, new = (record_of(side, recipe, options.keep) for side in (options.old, options.new))
        except subprocess.CalledProcessError as error:
            failed = f"{str(error.cmd[-1]).partition('^')[0]} is no commit or folder"
            parser.error(failed if error.cmd[0] == "git" else f"the {recipe} block did not compile")
        found = list(differences(old, new))
        counts = "; ".join(f"{len(old[key])} → {len(new[key])} {label}" for key, label in _COUNTED.items())
        print(f"{recipe}: {counts}; {'different' if found else 'the same'}", *found, sep="\n    ", flush=True)
        differs |= bool(found)
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
