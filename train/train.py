"""`python train/train.py CONFIG [key=value ...]`, the same command as `fp8jax train`."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    # Python put this folder on the path. Its parent goes there instead, so that a checkout runs uninstalled.
    package = Path(__file__).resolve().parent
    sys.path[0] = str(package.parent)
    importlib.import_module(f"{package.name}.cli").main(["train", *sys.argv[1:]])
