"""The cost model against a GPU report: `python -m benchmarks.rates [REPORT] [--write]`.

It prints the estimate's error for every timing. With `--write`, it first fits the rates to the report, and stores
them. A report lists the kernels of each program that it timed, so this compiles nothing and needs no GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pallas_kernels import cost
from pallas_kernels.cost import Rates, Work
from pallas_kernels.gpus import H100_RATES, RATES_FILE, Rate

REPORT = Path(__file__).parent / "results/gpu.json"
# In these, every scale is outgrown on purpose, which a compiled program does not show.
_SECOND_CASTS = ("rescale, needed", "delayed, every tensor rescaled")
_ALONE = 0.8  # A kernel is timed alone if it has this share of its program's time.


class Timing(NamedTuple):
    work: str
    contender: str
    seconds: float
    program: dict[Work, int]

    def error(self, rates: Rates) -> float:
        return cost.total_seconds(self.program, rates) / self.seconds - 1

    @property
    def tolerance(self) -> float:
        return 0.03 if "train step" in self.work else 0.08

    @property
    def lone_kind(self) -> str | None:
        """The kind of its one large kernel, if it has only one."""
        times = cost.seconds_by_work(self.program)
        work = max(times, key=times.__getitem__)
        return work.kind if self.program[work] == 1 and times[work] > _ALONE * sum(times.values()) else None


def timings_of(works: dict[str, Any]) -> tuple[list[Timing], dict[str, str]]:
    """The timings that have a program, and why each other one has no estimate."""
    timings, others = [], {}
    for work, results in works.items():
        for who, seconds in results.get("seconds", {}).items():
            name, listed = f"{work}: {who}", results.get("programs", {}).get(who)
            if who in _SECOND_CASTS:
                others[name] = "it casts twice, and an estimate assumes that the history holds"
            elif not listed:
                others[name] = "it is no JAX program" if "torch" in who else "the report does not list its kernels"
            else:
                timings.append(Timing(work, who, seconds, {Work.parse(text): n for text, n in listed.items()}))
    return timings, others


def fitted(timings: list[Timing], rates: Rates = H100_RATES) -> dict[str, Rate]:
    """The rates with the least squared error, relative to each timing's tolerance. No program has a rate of its own.

    A rate that was never measured stays as it is, unless its kernel is now timed alone.
    """
    used = {work.kind for timing in timings for work in timing.program} | set(cost.CONSTANTS)
    alone = {timing.lone_kind for timing in timings}
    names = [name for name, rate in rates.items() if name in alone or (rate.measured and name in used)]

    def scaled(logs: np.ndarray) -> dict[str, Rate]:
        pairs = zip(names, np.exp(logs), strict=True)
        return dict(rates) | {name: rates[name]._replace(value=rates[name].value * factor) for name, factor in pairs}

    def residuals(logs: np.ndarray) -> list[float]:
        tried = scaled(logs)
        return [timing.error(tried) / timing.tolerance for timing in timings]

    best = scaled(least_squares(residuals, np.zeros(len(names))).x)
    for name in names:
        source = best[name].source if best[name].measured else "timed alone"
        best[name] = best[name]._replace(value=float(f"{best[name].value:.4g}"), measured=True, source=source)
    return best


def held_out_errors(timings: list[Timing]) -> list[float]:
    """Each timing's error at rates that were fitted without its piece of work, such as all the train steps.

    It is NaN for a kernel that only that piece times alone.
    """
    errors = {}
    for work in {timing.work for timing in timings}:
        others = [timing for timing in timings if timing.work != work]
        rates, known = fitted(others), {timing.lone_kind for timing in others}
        for index, timing in enumerate(timings):
            if timing.work == work:
                errors[index] = timing.error(rates) if timing.lone_kind in known else np.nan
    return [errors[index] for index in range(len(timings))]


def text_of(rates: Rates) -> str:
    """As `rates.json` has them: one rate to a line."""
    lines = [f' "{name}": {json.dumps(rate._asdict(), ensure_ascii=False)}' for name, rate in rates.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", nargs="?", type=Path, default=REPORT)
    parser.add_argument("--write", action="store_true", help=f"fit the rates, and write {RATES_FILE.name}")
    options = parser.parse_args()
    report = json.loads(options.report.read_bytes())
    (timings, others), rates = timings_of(report["works"]), H100_RATES
    if options.write:
        if report["small"] or "H100" not in report["card"]:
            parser.error(f"the rates are an H100's at full size, and this report is from {report['card'] or 'a CPU'}")
        RATES_FILE.write_text(text_of(rates := fitted(timings)), encoding="utf-8")
    errors = np.array([[timing.error(rates) for timing in timings], held_out_errors(timings)]).T
    print(f"{'':50}{'measured, ms':>14}{'estimated, ms':>15}{'error':>8}{'held out':>10}")
    for timing, (error, held_out) in zip(timings, errors, strict=True):
        name, measured = f"{timing.work}: {timing.contender}", timing.seconds * 1e3
        print(f"{name:50}{measured:14.3f}{measured * (1 + error):15.3f}{error:+8.1%}{held_out:+10.1%}")
    for name, why in others.items():
        print(f"{name}: not estimated, since {why}")
    for tolerance in sorted({timing.tolerance for timing in timings}):
        own, held_out = np.abs(errors[[timing.tolerance == tolerance for timing in timings]]).T
        print(
            f"{sum(own <= tolerance)} of {len(own)} are within their {tolerance:.0%}. The median error is "
            f"{np.median(own):.1%} and the largest {own.max():.1%}; held out, {np.nanmedian(held_out):.1%} and "
            f"{np.nanmax(held_out):.1%}."
        )


if __name__ == "__main__":
    main()
