"""From times to the figures that the project aims at."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .sizes import HEADLINE_LINEAR, LLAMA_8B

Works = dict[str, dict[str, Any]]
BF16 = ("bf16", "flax bf16")


class Figure(NamedTuple):
    name: str
    value: float | None  # None if something that it needs was not measured
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.value is None or (self.at_least is None and self.at_most is None):
            return None
        return (self.at_least or 0) <= self.value <= (self.at_most or self.value)


def speedup(works: Works, prefixes: Sequence[str], ours: str, peers: Sequence[str]) -> float | None:
    """Over the fastest of `peers`: the geometric mean of the works whose names start with one of `prefixes`."""
    ratios = []
    for name, work in works.items():
        if name.startswith(tuple(prefixes)):
            rivals = [work["seconds"][peer] for peer in peers if peer in work["seconds"]]
            if ours not in work["seconds"] or not rivals:
                return None
            ratios.append(min(rivals) / work["seconds"][ours])
    return statistics.geometric_mean(ratios) if ratios else None


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _best_kernel(works: Works, recipe: str, gemms: Sequence[str]) -> float | None:
    """Over cuBLASLt with tensor scales at the same shape: the geometric mean of the 8B train step's layers."""
    ratios = []
    for name in (f"tuning, 8B {layer} {gemm}" for layer in LLAMA_8B.layers(1) for gemm in gemms):
        ours, peers = (works.get(f"{name}, {each}", {}).get("seconds", {}) for each in (recipe, "current"))
        best = min((time for who, time in ours.items() if who != "cublaslt"), default=None)
        if best is None or "cublaslt" not in peers:
            return None
        ratios.append(peers["cublaslt"] / best)
    return statistics.geometric_mean(ratios)


def figures(works: Works) -> Iterator[Figure]:
    def of(work: str, kind: str, contender: str) -> float | None:
        return works.get(work, {}).get(kind, {}).get(contender)

    def cublas(accumulation: str) -> list[str]:
        return [f"{framework} cublas {accumulation}" for framework in ("xla", "torch")]

    def bandwidth(contender: str) -> float | None:
        return _ratio(of("quantize", "bytes", contender), of("quantize", "seconds", contender))

    squares_and_8b, llamas = ("gemm, square", "gemm, 8B"), ("gemm, 8B", "gemm, 70B")
    for accumulation in ("fast", "promoted"):
        for label, shapes, reach in (("squares and 8B", squares_and_8b, 0.95), ("8B and 70B", llamas, 1.0)):
            ratio = speedup(works, shapes, accumulation, cublas(accumulation))
            yield Figure(f"GEMM, {accumulation}, {label}, over cuBLASLt", ratio, reach)
    yield Figure(
        "GEMM, row scales, over cuBLASLt with tensor scales", speedup(works, llamas, "row", cublas("fast")), 1.0
    )
    for ours in ("block", "block wgrad"):
        yield Figure(f"GEMM, {ours}, over promoted cuBLASLt", speedup(works, llamas, ours, cublas("promoted")), 0.9)
        yield Figure(f"GEMM, {ours}, over fast cuBLASLt", speedup(works, llamas, ours, cublas("fast")))

    for label, recipe, gemms, reach in (
        ("fast", "current", ("forward", "dgrad"), 1.0),
        ("promoted", "current", ("wgrad",), 1.03),
        ("block dgrad", "block", ("dgrad",), 0.95),
        ("block wgrad", "block", ("wgrad",), 0.85),
    ):
        yield Figure(
            f"GEMM, {label}, the best of our kernels, over cuBLASLt", _best_kernel(works, recipe, gemms), reach
        )

    for name in works:
        if name.startswith("epilogue"):
            seconds = dict(works[name]["seconds"])
            apart = seconds.pop("two passes", None)
            yield Figure(f"E{name[1:]}, over two passes", _ratio(apart, min(seconds.values(), default=None)), 1.0)

    yield Figure("Quantize, share of a copy's bandwidth", _ratio(bandwidth("quantize"), bandwidth("copy")), 0.85)
    for rescale in ("rescale, not needed", "rescale, needed"):
        yield Figure(f"Time with a {rescale}, over the cast alone", speedup(works, ["quantize"], "quantize", [rescale]))

    for recipe, reach in (("current", 1.35), ("delayed", 1.45)):
        yield Figure(f"Linear, {recipe}, over BF16", speedup(works, [HEADLINE_LINEAR], recipe, BF16), reach)
        yield Figure(f"Linear, {recipe}, over Flax FP8", speedup(works, [HEADLINE_LINEAR], recipe, ["flax fp8"]), 1.0)
    for name in works:
        if name.startswith("linear") and name != HEADLINE_LINEAR:
            yield Figure(f"{name.capitalize()}, current, over BF16", speedup(works, [name], "current", BF16), 1.0)

    for recipe, least in (("delayed", 1.5), ("current", 1.4), ("block", 1.35), ("rowwise", None)):
        yield Figure(f"Block, {recipe}, over BF16", speedup(works, ["block"], recipe, BF16), least)
    for peer, recipe in (("flax fp8", "delayed"), ("qwix", "current"), ("torchao", "current")):
        yield Figure(f"Block, {recipe}, over {peer}", speedup(works, ["block"], recipe, [peer]), 1.0)

    for label, peer, reach in (("its own BF16", "bf16", 1.45), ("qwix", "qwix", 1.0)):
        yield Figure(f"Autocast, einsum block, over {label}", speedup(works, ["einsum"], "current", [peer]), reach)

    for recipe in ("current", "delayed"):
        yield Figure(f"Train step, {recipe}, over BF16", speedup(works, ["train step"], recipe, ["bf16"]), 1.3)
    for work, recipe, reach in (
        ("train step", "current", 1.5),
        ("train step", "block", 1.45),
        ("1B train step", "current", 1.3),
    ):
        tuned = speedup(works, [work], f"{recipe}, tuned", ["bf16"])
        yield Figure(f"{work[0].upper()}{work[1:]}, {recipe}, tuned, over BF16", tuned, reach)
    for name in works:
        if name.startswith("decoding"):
            yield Figure(
                f"{name.capitalize()}, tuned, over BF16",
                _ratio(of(name, "seconds", "bf16"), of(name, "seconds", "current")),
                1.6,
            )
    for name in works:
        if name.startswith(("grouped", "experts")):
            bf16 = [peer for peer in works[name]["seconds"] if peer.startswith("bf16")]
            is_gemm = name.startswith("grouped")
            for recipe in ("current", "block"):
                label = f"{name.capitalize()}, {recipe}, over"
                yield Figure(f"{label} BF16", speedup(works, [name], recipe, bf16), 1.6 if is_gemm else 1.35)
                if is_gemm:
                    yield Figure(f"{label} our dense GEMM", speedup(works, [name], recipe, [f"{recipe}, dense"]), 0.85)
                else:
                    rate = _ratio(works[name].get("flops"), of(name, "seconds", recipe))
                    yield Figure(f"{name.capitalize()}, {recipe}, TFLOP/s", rate and rate / 1e12, 600)
        if name.startswith("attention"):
            reach = 1.25 if "both passes" in name else 1.4
            yield Figure(f"{name.capitalize()}, over BF16", speedup(works, [name], "current", ["bf16"]), reach)
    yield Figure(
        "Packed documents, over attention with no mask", speedup(works, ["documents"], "packed", ["no mask"]), 1.0
    )
    held = speedup(works, ["crowded"], "one round", ["in rounds, held"])
    yield Figure("Time of a GEMM while 16 SMs are held, over its time alone", held, at_most=1.15)
    watched = speedup(works, ["train step"], "current", ["current, watched"])
    yield Figure("Time of a step with health and guard, over one without", watched, at_most=1.01)
    for recipe in ("bf16", "current"):
        real, compiled = (of("train step", f"{kind}_peak_bytes", recipe) for kind in ("real", "compiled"))
        yield Figure(f"Real peak memory over the compiled, {recipe}", _ratio(real, compiled))


def rates(work: dict[str, Any]) -> dict[str, dict[str, float]]:
    seconds = work["seconds"]
    if "flops" in work:
        return {"tflops_per_second": {name: work["flops"] / time / 1e12 for name, time in seconds.items()}}
    if "bytes" in work:
        return {"terabytes_per_second": {name: work["bytes"][name] / time / 1e12 for name, time in seconds.items()}}
    return {}
