"""Runs the GPU tests and the GPU benchmarks, and writes one JSON report: `python benchmarks/gpu_report.py`.

It needs no network, and fp8jax need not be installed. Each piece has its own process and timeout, so a kernel that
hangs or crashes costs only its own figures. The exit status is 1 if a piece failed; a missed target is only reported.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path[0] = str(ROOT)

from benchmarks.gpu import targets  # noqa: E402
from benchmarks.gpu.piece import IF_THERE_IS_TIME, PIECES, SKIPPED, TABLE  # noqa: E402

FORMAT_VERSION = 1
SECONDS = 410  # which leaves ten for starting and writing
PIECE_SECONDS = 150
PACKAGES = ("jax", "jaxlib", "flax", "optax", "qwix", "torch", "torchao", "nvidia-cublas", "nvidia-cudnn-cu13")
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    # Pieces that wait for their turn must hold no memory on the GPU.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    **({} if "XLA_CLIENT_MEM_FRACTION" in os.environ else {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}),
    # XLA's own dots go to cuBLAS, which is the baseline. Tuning its Triton GEMMs as well would take minutes.
    "XLA_FLAGS": f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}",
}


class Piece:
    """A process that starts now, and touches the GPU only when `run` gives it its turn."""

    def __init__(self, name: str, folder: Path, small: bool) -> None:
        self.log, self.results = folder / f"{name}.log", folder / f"{name}.jsonl"
        self.must_pass = name == "tests"
        command = ["benchmarks.gpu.piece", name, str(self.results), *(["--small"] if small else [])]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *(_test_command(small) if name == "tests" else command)],
                cwd=ROOT,
                env=os.environ | ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def run(self, seconds: float) -> dict[str, Any]:
        start = time.monotonic()
        try:
            self.process.communicate(b"\n", timeout=max(seconds, 0))
            status = {0: "ok", SKIPPED: "skipped"}.get(self.process.returncode, "failed")
        except subprocess.TimeoutExpired:
            status = "timed out" if seconds >= PIECE_SECONDS else "out of time"
        self.stop()
        lines = self.log.read_text(errors="replace").splitlines()
        if status == "ok" and self.must_pass and not any(re.search(r"\b\d+ passed", line) for line in lines[-1:]):
            status, lines = "failed", [*lines[-1:], "No test ran: they need JAX to see a Hopper GPU."]
        output = lines[-1:] if status in ("ok", "skipped") else lines[-60:]
        return {"status": status, "seconds": round(time.monotonic() - start, 1), "output": output}

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def measured(self) -> list[tuple[str, dict[str, Any]]]:
        """What it wrote before it ended, however it ended."""
        return [json.loads(line) for line in self.results.read_text().split("\n")[:-1]] if self.results.exists() else []


def _test_command(small: bool) -> list[str]:
    # Other test files may import what only the trainer needs.
    marked = {path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text(encoding="utf-8")}
    files = sorted(marked | set(ROOT.glob("tests/pallas_kernels/test_*.py")))
    selection = ["-k", "test_one_element and xla"] if small else ["-m", "gpu"]
    options = [*selection, "-q", "--tb=line", "--color=no", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if not small and importlib.util.find_spec("xdist") and importlib.util.find_spec("pytest_timeout"):
        # A worker whose kernel hangs is ended and replaced.
        options += ["-n", str(min(8, os.cpu_count() or 1)), "--timeout=60", "--timeout-method=thread"]
    return ["pytest", *options, *map(str, files)]


def _output_of(*command: str) -> str | None:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def setting() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "card": _output_of("nvidia-smi", "--query-gpu=name,driver_version,power.limit", "--format=csv,noheader"),
        "versions": versions,
        "commit": _output_of("git", "describe", "--always", "--dirty", "--abbrev=12"),
    }


def measure(names: list[str], small: bool, seconds: float) -> tuple[dict[str, Any], targets.Works, str | None]:
    """How each piece ended, what they measured, and the tuning table."""
    deadline = time.monotonic() + seconds
    outcomes: dict[str, Any] = {}
    works: targets.Works = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        pieces: dict[str, Piece] = {}
        for index, name in enumerate(names):
            is_tuning = any(later.startswith("tune-") for later in names[index:])
            for later in names[index:]:
                if later not in pieces and not (is_tuning and later.endswith("-tuned")):
                    pieces[later] = Piece(later, Path(folder), small)
                    cleanup.callback(pieces[later].stop)
            piece, left = pieces[name], deadline - time.monotonic()
            outcome = outcomes[name] = piece.run(left if small else min(left, PIECE_SECONDS))
            for work, result in piece.measured():
                known = works.setdefault(work, {})
                known |= {
                    key: known.get(key, {}) | new if isinstance(new, dict) else new for key, new in result.items()
                }
                if failures := [
                    f"{work}, {who}: {why}" for who, why in result.get("notes", {}).items() if "failed" in why
                ]:
                    outcome |= {"status": "failed", "output": outcome["output"] + failures}
            print(f"{name}: {outcome['status']}, {outcome['seconds']} s", *outcome["output"], sep="\n    ", flush=True)
        path = Path(folder) / TABLE
        table = path.read_text() if path.exists() else None
    return outcomes, {name: work | targets.rates(work) | estimates(work) for name, work in works.items()}, table


def estimates(work: dict[str, Any]) -> dict[str, dict[str, float]]:
    """By the rates from before this report."""
    from pallas_kernels.cost import Work, total_seconds

    programs = {who: {Work.parse(text): n for text, n in of.items()} for who, of in work.get("programs", {}).items()}
    found = {who: total_seconds(program) for who, program in programs.items() if program}
    return {"estimated_seconds": work.get("estimated_seconds", {}) | found}


def show(works: targets.Works, figures: list[targets.Figure], small: bool) -> None:
    for name, work in works.items():
        for variant, fault in work.get("left_out", {}).items():
            print(f"Left out the variant {variant}, which {fault}")
        for who, kinds in work.get("profile", {}).items():
            listed = [kinds] if isinstance(kinds, str) else [f"{k} {v['seconds'] * 1e3:.1f}" for k, v in kinds.items()]
            print(f"{name}, {who} (ms):", "; ".join(listed))
        unit, rate = ("TFLOP/s", "tflops_per_second") if "flops" in work else ("TB/s", "terabytes_per_second")
        if rate in work:
            print(f"{name} ({unit}):", "; ".join(f"{who} {value:.4g}" for who, value in work[rate].items()))
        if estimated := work.get("estimated_seconds"):
            pairs = (f"{who} {work['seconds'][who] * 1e3:.4g}, {time * 1e3:.4g}" for who, time in estimated.items())
            print(f"{name} (ms measured, estimated):", "; ".join(pairs))
    print("\nAt a tiny size: these show that the report works, and nothing about speed." if small else "")
    for figure in figures:
        goal = f">= {figure.at_least}" if figure.at_least else f"<= {figure.at_most}" if figure.at_most else ""
        verdict = "" if small else {True: "met", False: "MISSED", None: ""}[figure.met]
        print(f"{figure.name:60} {'skipped' if figure.value is None else f'{figure.value:.3f}':>8} {goal:8} {verdict}")


def main() -> int:
    everything = list(dict.fromkeys(["candidates", "tests", *PIECES]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the report on a CPU")
    parser.add_argument("--only", nargs="+", choices=everything, default=everything, help="the pieces to run")
    parser.add_argument(
        "--seconds", type=float, default=SECONDS, help="pieces that do not fit in this time are left out"
    )
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/gpu.json, or none with --small or --only")
    options = parser.parse_args()
    machine = setting()
    if not options.small and machine["card"] is None:
        parser.error("nvidia-smi finds no GPU. With --small, the report runs on the CPU.")

    is_tuning = any(name.startswith("tune-") for name in options.only)
    names = [name for name in everything if name in options.only or (name == "candidates" and is_tuning)]
    outcomes, works, table = measure(names, options.small, options.seconds)
    figures = list(targets.figures(works))
    show(works, figures, options.small)
    whole = names == everything and not options.small
    if out := options.out or (ROOT / "benchmarks/results/gpu.json" if whole else None):
        judged = [figure._asdict() | {"met": None if options.small else figure.met} for figure in figures]
        report = {"format": FORMAT_VERSION, "small": options.small, **machine, "figures": judged}
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(report | {"works": works, "pieces": outcomes}, indent=1) + "\n")
        print(f"Wrote {out}. To fit the cost model to it, run: python -m benchmarks.rates {out} --write")
        if table:
            from fp8jax._gpus.tuning import default_path

            path = out.with_name(default_path(json.loads(table)["device_kind"]).name)
            path.write_text(table)
            print(f"Wrote {path}. To ship it, move it to fp8jax/_gpus/.")
    spared = [(name, "out of time") for name in IF_THERE_IS_TIME if whole]
    statuses = [(name, outcome["status"]) for name, outcome in outcomes.items()]
    return int(any(status not in ("ok", "skipped") and (name, status) not in spared for name, status in statuses))


if __name__ == "__main__":
    sys.exit(main())
