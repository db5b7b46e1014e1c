"""Writing a benchmark's figures to benchmarks/results, with how and on what they were found."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def record(name: str, method: str, figures: dict[str, Any]) -> None:
    versions = {"python": platform.python_version(), **{package: version(package) for package in ("jax", "flax")}}
    host = f"{os.cpu_count()} {platform.machine()} cores"
    text = json.dumps({"method": method, "host": host, "versions": versions, **figures}, indent=1, ensure_ascii=False)
    (RESULTS / f"{name}.json").write_text(text + "\n", encoding="utf-8")
