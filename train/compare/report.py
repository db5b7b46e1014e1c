"""A comparison as files: one self-contained HTML page, its PNGs, and its figures as JSON."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import matplotlib

import fp8jax

from ..console import say
from ..files import replacing
from ..run.metrics import json_line
from .comparison import Arm, Comparison
from .figures import FIGURES, STYLE

COLUMNS = ("recipe", "validation loss", "gap to BF16", "seed spread", "tokens/s", "layers in BF16", "events", "verdict")

_MAX_EVENTS = 200
_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; color: #1a1a1a }
table { border-collapse: collapse; width: 100% } img { width: 100%; margin-top: 1.5rem }
th, td { text-align: left; padding: .3rem .7rem; border-bottom: 1px solid #ddd; font-variant-numeric: tabular-nums }
.verdict { padding: .7rem 1rem; border-radius: .3rem; font-weight: 600 }
.pass { background: #e2f4e5 } .fail { background: #fbe3e1 }
"""


def _shown(value: float, form: str) -> str:
    return "-" if math.isnan(value) else format(value, form)


def summary_row(comparison: Comparison, arm: Arm) -> list[str]:
    is_baseline = arm is comparison.baseline
    verdict = "baseline" if is_baseline else "matches" if comparison.matches(arm) else "differs"
    return [
        arm.name,
        _shown(arm.val_loss, ".4f"),
        "-" if is_baseline else _shown(comparison.gap(arm), "+.2%"),
        _shown(arm.spread, ".2%"),
        _shown(arm.tokens_per_second, ",.0f"),
        "all" if is_baseline else str(arm.bf16_layers),
        str(sum(len(run.events) for run in arm.runs)),
        "did not finish" if math.isnan(arm.val_loss) else verdict,
    ]


def verdict(comparison: Comparison) -> str:
    within = f"within {100 * comparison.threshold:g}% of BF16's validation loss"
    if comparison.passed:
        return f"Pass: every recipe is {within}."
    return f"Fail: not {within}: {', '.join(arm.name for arm in comparison.others if not comparison.matches(arm))}."


def _html_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", line("th", columns), *(line("td", row) for row in rows), "</table>"])


def _pictures(comparison: Comparison) -> dict[str, bytes]:
    pictures = {}
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for name, draw in FIGURES.items():
            if (figure := draw(comparison)) is not None:
                figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
                pictures[name] = buffer.getvalue()
    return pictures


def _page(comparison: Comparison, pictures: dict[str, bytes]) -> str:
    title = escape(f"{comparison.title}: FP8 against BF16")
    seeds = ", ".join(str(run.seed) for run in comparison.baseline.runs)
    events = [
        (arm.name, run.seed, event["step"], event["event"], event["layer"] or "", event["reason"])
        for arm in comparison.arms
        for run in arm.runs
        for event in run.events
    ]
    event_table = _html_table(("recipe", "seed", "step", "event", "layer", "reason"), events[:_MAX_EVENTS])
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_CSS}</style>',
        f"<h1>{title}</h1>",
        f'<p class="verdict {"pass" if comparison.passed else "fail"}">{escape(verdict(comparison))}</p>',
        f"<p>Seeds {seeds}, on {escape(comparison.device)}. Every recipe starts from the same weights and sees the "
        "same batches. Lines are means over the seeds, and bands their range.</p>",
        f"<p>{comparison.tokens:,} tokens for each run, with fp8jax {fp8jax.__version__}. "
        f"Overrides: <code>{escape(' '.join(comparison.overrides) or 'none')}</code></p>",
        _html_table(COLUMNS, (summary_row(comparison, arm) for arm in comparison.arms)),
        *(
            f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
            for name, png in pictures.items()
        ),
        f"<h2>Guard events ({len(events)})</h2>",
        event_table if events else "<p>None.</p>",
        "</html>",
    ]
    return "\n".join(parts)


def _figures(comparison: Comparison) -> dict[str, object]:
    recipes = {
        arm.name: {
            "val_loss": arm.val_loss,
            "val_loss_by_seed": {str(run.seed): run.val_loss for run in arm.runs},
            "gap": comparison.gap(arm),
            "seed_spread": arm.spread,
            "matches": comparison.matches(arm),
            "tokens_per_second": arm.tokens_per_second,
            "peak_memory_bytes": arm.peak_memory_bytes,
            "bf16_layers": arm.bf16_layers,
            "events": sum(len(run.events) for run in arm.runs),
        }
        for arm in comparison.arms
    }
    judged: dict[str, object] = {"passed": comparison.passed, "threshold": comparison.threshold}
    judged |= {"overrides": list(comparison.overrides), "tokens": comparison.tokens, "version": fp8jax.__version__}
    return {"format": 1, "config": comparison.title, "device": comparison.device, **judged, "recipes": recipes}


def show_summary(comparison: Comparison, page: Path) -> None:
    rows = [COLUMNS, *(summary_row(comparison, arm) for arm in comparison.arms)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
    say(f"{verdict(comparison)}\nThe report is {page}")


def write_report(comparison: Comparison, folder: Path) -> Path:
    pictures = _pictures(comparison)
    files = {f"{name}.png": png for name, png in pictures.items()}
    files["report.json"] = json_line(_figures(comparison)).encode()
    files["report.html"] = _page(comparison, pictures).encode()
    for name, content in files.items():
        with replacing(folder / name) as file:
            file.write(content)
    return folder / "report.html"
