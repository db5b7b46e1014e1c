"""The recipes of docs/migrating.md, which need packages that only tests/frameworks-requirements.txt installs."""

import re
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
TEXT = np.frombuffer((ROOT / "LICENSE").read_bytes(), np.uint8).astype(np.int32)


def documented(name):
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if f"def {name}(" in block), names := {})
    return names[name]


def windows(seed, count, length):
    return TEXT[np.random.default_rng(seed).integers(len(TEXT) - length, size=count)[:, None] + np.arange(length + 1)]
