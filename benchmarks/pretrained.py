"""SmolLM2-135M on real text: `python -m benchmarks.pretrained PART TEXT [NAME ...]`.

recipes   the loss of each recipe over 20,480 tokens, and the bytes of its kernels
cache     perplexity and bytes of the FP8 key-value cache, and tokens with and without a cache
loaders   each export's loss in transformers, beside ours; needs torch
finetune  100 steps in BF16 and in FP8, into runs/; finished runs are reused

NAMEs choose rows of `recipes` or `loaders`. The other rows keep their recorded figures.
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import fp8jax
from benchmarks.record import RESULTS, record
from fp8jax_train import cli
from fp8jax_train.commands import export
from fp8jax_train.export import nvfp4
from fp8jax_train.inference.decoding import Cached, Sampling, Uncached, continuation
from fp8jax_train.inference.forward import Forward, logits
from fp8jax_train.inference.pretrained import STORED, Pretrained, kernel_bytes, opened
from fp8jax_train.inference.windows import Sample
from fp8jax_train.models.cache import empty_cache

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEQ_LEN, TOKENS, FEW_TOKENS, CALIBRATION_TOKENS = 512, 20_480, 2048, 8192
CALIBRATED: dict[str, dict[str, Any]] = {"fit": {"fit": True}, "static": {"static": True}}
EXPORTS = ("bf16", "current", "rowwise", "block", *CALIBRATED)
FINE_TUNE = ["data.batch_size=1", "data.val_batches=12", "optim.learning_rate=5e-5"]


def _record(part: str, method: str, text: str, rows: dict[str, Any]) -> None:
    path, text = RESULTS / f"pretrained_{part}.json", Path(text).name
    before = json.loads(path.read_text()) if path.exists() else {}
    kept = before["rows"] if before.get("text") == text else {}
    method = f"Measured on a {jax.devices()[0].device_kind.upper()}. {method}"
    record(path.stem, method, {"model": MODEL, "text": text, "rows": kept | rows})
    print(json.dumps(rows), flush=True)


def _windows(model: Pretrained, text: str, tokens: int) -> Sample:
    return model.windows([text], SEQ_LEN, tokens, "text")


def _write(name: str, text: str, scratch: str) -> str:
    out = Path(scratch, name)
    if name not in CALIBRATED:
        export.export(MODEL, out, name)
        return str(out)
    with opened(MODEL) as model:  # Calibration takes tokens that no part scores.
        windows = _windows(model, text, TOKENS + CALIBRATION_TOKENS + 2 * SEQ_LEN).tokens[TOKENS // SEQ_LEN + 1 :]
    np.save(unseen := Path(scratch, "unseen.npy"), windows[:, 1:].ravel())
    export.quantize(MODEL, out, "rowwise", [str(unseen)], max_tokens=CALIBRATION_TOKENS, **CALIBRATED[name])
    return str(out)


def recipes(text: str, *names: str) -> None:
    method = f"FP8 weights and activations. Loss over the first {TOKENS} tokens, in sequences of {SEQ_LEN}."
    for name in names or ("bf16", "current", "delayed", "rowwise", "block", "mxfp8", *CALIBRATED):
        with tempfile.TemporaryDirectory() as scratch:
            source, recipe = (_write(name, text, scratch), STORED) if name in CALIBRATED else (MODEL, name)
            with opened(source) as model:
                blocks = model.blocks(recipe)
                loss = Forward(model.config).loss(model.ends, blocks, _windows(model, text, TOKENS))
        row = {"loss": loss, "perplexity": math.exp(loss), "linear_bytes": kernel_bytes(blocks)}
        _record("recipes", method, text, {name: row})


def cache(text: str) -> None:
    rows: dict[str, Any] = {}
    with opened(MODEL) as model:
        blocks, windows = model.blocks("bf16"), _windows(model, text, 2 * FEW_TOKENS)
        for name, fp8 in (("bf16", False), ("fp8", True)):
            size = len(blocks) * sum(leaf.nbytes for leaf in jax.tree.leaves(empty_cache(model.config, 1, 1, fp8)))
            loss = Forward(model.config, fp8).loss(model.ends, blocks, windows)
            rows[name] = {"perplexity": math.exp(loss), "bytes_a_token": size}
    with opened(MODEL, "fp32") as model:
        blocks, prompt = model.blocks("bf16"), windows.tokens[0, :16].tolist()
        for name, reader in (("tokens_cached", Cached), ("tokens_uncached", Uncached)):
            predict = reader(Forward(model.config), model.ends, blocks, 32)
            rows[name] = model.tokenizer.decode(list(continuation(predict, prompt, 16, Sampling(), 49_152)))
    method = f"BF16 weights, {2 * FEW_TOKENS} tokens in sequences of {SEQ_LEN}. Then 16 greedy tokens in float32."
    _record("cache", method, text, rows)


def loaders(text: str, *names: str) -> None:
    import safetensors.torch
    import torch
    import transformers

    def their_logits(folder: str, tokens: np.ndarray) -> Any:
        options = {}
        if folder.endswith("nvfp4"):  # Unpacked as it loads, since that gives BF16, and the rest is float32.
            options["quantization_config"] = transformers.CompressedTensorsConfig(run_compressed=False)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).float()
        with torch.no_grad():
            return loaded(torch.tensor(tokens).long()).logits

    method = f"{FEW_TOKENS} tokens in float32, here and in transformers {transformers.__version__}."
    for name in names or ("logits", *EXPORTS, "nvfp4"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = MODEL if name == "logits" else _write(name, text, scratch)
            with opened(MODEL if name == "nvfp4" else folder, "fp32") as model:  # We do not read that layout.
                sample, forward = _windows(model, text, FEW_TOKENS), Forward(model.config)
                windows = sample.tokens
                blocks = model.blocks(STORED if model.layout else "bf16")
                if name == "logits":
                    ours = np.asarray(logits(model.ends, forward.hidden(model.ends, blocks, windows[:1, :-1])))
                    gap = np.abs(ours - their_logits(folder, windows[:1, :-1]).numpy()).max()
                    _record("loaders", method, text, {name: {"tokens": SEQ_LEN, "largest_difference": float(gap)}})
                    continue
                for block in blocks if name == "nvfp4" else ():
                    fp8jax.nnx.freeze(block, nvfp4.WEIGHTS_ONLY)
                row = {"our_loss": forward.loss(model.ends, blocks, sample)}
            theirs, targets = their_logits(folder, windows[:, :-1]), torch.tensor(windows[:, 1:]).long()
            row["their_loss"] = torch.nn.functional.cross_entropy(theirs.flatten(0, 1), targets.flatten()).item()
            files = (safetensors.torch.load_file(path) for path in Path(folder).glob("*.safetensors"))
            row["linear_bytes_on_disk"] = sum(x.nbytes for file in files for key, x in file.items() if "_proj." in key)
        _record("loaders", method, text, {name: row})


def finetune(text: str, folder: str = "runs/smollm2-benchmark") -> None:
    figure, rows = Figure(figsize=(8, 2.8), layout="constrained"), {}
    panels = dict(zip(("loss", "val_loss"), figure.subplots(1, 2), strict=True))
    for recipe, style in (
        ("bf16", {"color": "black", "linewidth": 2.4}),
        ("rowwise", {"color": "C1", "linewidth": 1.2}),
    ):
        keys = [*FINE_TUNE, "guard.health=false", "tensorboard=false", f"precision.recipe={recipe}"]
        cli.train("smollm2-135m", [*keys, f"data.path={text}", f"out_dir={folder}/{recipe}"])
        logged = [json.loads(line) for line in Path(folder, recipe, "metrics.jsonl").read_text().splitlines()]
        rows[recipe] = {key: {row["step"]: row[key] for row in logged if key in row} for key in panels}
        for key, axes in panels.items():
            axes.plot(*zip(*rows[recipe][key].items(), strict=True), marker=".", label=recipe, **style)
    for axes, title in zip(panels.values(), ("Training loss", "Validation loss"), strict=True):
        axes.set(title=title, xlabel="step")
        axes.legend(frameon=False)
    figure.savefig(RESULTS.parent.parent / "docs" / "pretrained.png", dpi=90)
    _record("finetune", f"smollm2-135m with {' '.join(FINE_TUNE)}, one seed.", text, rows)


if __name__ == "__main__":
    parts: dict[str, Any] = {part.__name__: part for part in (recipes, cache, loaders, finetune)}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
