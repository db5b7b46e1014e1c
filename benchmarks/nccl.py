"""Fits the rates within a node to the timings of nccl-tests: `python -m benchmarks.nccl CSV [--write]`.

The columns are `collective,gpus,bytes,ms`, where `bytes` is the whole array.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.rates import text_of
from fp8jax._gpus.network import Collective
from pallas_kernels.gpus import H100_RATES, RATES_FILE, Rate

_NAMES = [name for name in H100_RATES if name.startswith("nvlink")]
_LARGE = 2**24  # Nearly all of a step's bytes travel in collectives of this size or more, so they count most.


def main(path: str, *flags: str) -> None:
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    kinds = (row["collective"].replace("alltoall", "all-to-all").replace("_", "-") for row in rows)
    timed = [Collective(kind, int(row["bytes"]), int(row["gpus"]), 1) for kind, row in zip(kinds, rows, strict=True)]
    seconds, is_large = np.array([float(row["ms"]) / 1e3 for row in rows]), np.array([x.bytes >= _LARGE for x in timed])

    def rates(logs: np.ndarray) -> dict[str, Rate]:
        values = (float(f"{value:.3g}") if logs is best else value for value in np.exp(logs))
        return H100_RATES | {name: H100_RATES[name]._replace(value=x) for name, x in zip(_NAMES, values, strict=True)}

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.array([collective.seconds(rates(logs)) for collective in timed]) / seconds - 1

    best = np.log([H100_RATES[name].value for name in _NAMES])
    best = least_squares(lambda logs: errors(logs + 0) * np.where(is_large, 1, 0.1), best).x
    for name, chosen in (("16 MiB or more", is_large), ("smaller", ~is_large)):
        sizes = np.abs(errors(best)[chosen])
        print(f"{name}: {len(sizes)} timings, median error {np.median(sizes):.1%}, largest {sizes.max():.1%}")
    if "--write" in flags:
        RATES_FILE.write_text(text_of(rates(best)), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
