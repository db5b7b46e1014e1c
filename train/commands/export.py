"""`fp8jax export` and `fp8jax quantize`: a model in, a Hugging Face folder out."""

from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..config import choice
from ..console import say
from ..errors import UserError
from ..export.destination import exporting
from ..files import typed_path
from ..hf.architecture import check_describable
from ..hf.layouts import RECIPES, Layout, common_divisor, layout_for, tensor_parallel_sizes
from .options import Model, RunTextField, SeqLen, TokenizerName

if TYPE_CHECKING:
    from ..export.calibration import Measured
    from ..inference.pretrained import Pretrained

_FP8_RECIPES = (
    "current (a scale for each tensor) or rowwise (for each row), both in the compressed-tensors layout; "
    "block, in DeepSeek's fp8 layout; or nvfp4, with packed 4-bit weights and 16-bit activations."
)
Out = Annotated[Path, typer.Option(help="The folder to write. It must be new or empty, or hold exactly this export.")]
BlockSize = Annotated[
    int | None,
    typer.Option(min=1, help="For --recipe block. Default: 128, as vLLM needs, or else 64, 32 or 16 if that tiles."),
]


def _layout(model: "Pretrained", recipe: str, static: bool, block_size: int | None) -> Layout | None:
    """The layout to write, or None for BF16. Refuses a model that no Hugging Face folder can hold."""
    if block_size is not None and recipe != "block":
        raise UserError(f"--block-size goes with --recipe block, not {recipe}.")
    check_describable(model.config, model.name)
    if model.layout is not None:
        say(f"{model.name} is in FP8 already, so its rounding stays in the result. The 16-bit original is better.")
    if recipe == "bf16":
        return None
    if recipe == "block" and model.config.is_latent and model.layout and model.layout.is_blocked:
        block_size = block_size or model.layout.block[0]  # DeepSeek's own files have short blocks.
    layout = layout_for(recipe, model.config, static, block_size)
    if model.kept_in_bf16 == model.layers():
        raise UserError(f"{model.name} keeps every layer in BF16, so none is left for {recipe}. Export it as bf16.")
    if layout.is_blocked and common_divisor(model.config) % layout.block[0]:
        say(f"Warning: {block_size} leaves short blocks. transformers and vLLM refuse or misread those.")
    elif layout.is_blocked and layout.block[0] != 128:
        size = layout.block[0]
        say(f"Blocks are {size}×{size}. vLLM does not load that, only 128×128; --recipe rowwise suits any shape.")
    elif layout.is_blocked:
        sizes = ", ".join(map(str, tensor_parallel_sizes(model.config, 128)))
        say(f"vLLM can load these blocks with a tensor-parallel size of {sizes}. --recipe rowwise has no such limit.")
    return layout


def _identity(model: "Pretrained", layout: Layout | None, **options: object) -> dict[str, object]:
    """What tells exports apart. The manifest is published with the model, so a local path appears only as a digest."""
    path = Path(model.name).expanduser()
    source = sha256(bytes(path.resolve())).hexdigest()[:16] if path.exists() else model.name
    step = model.restored.step if model.run else None
    return {"source": source, "step": step, "layout": layout and layout.describe([])} | options


def _say_written(model: "Pretrained", out: Path, layout: Layout | None) -> None:
    size = sum(path.stat().st_size for path in out.rglob("*.safetensors"))
    kind = f"FP8 ({layout.recipe}, in the {layout.method} layout)" if layout else "BF16"
    if layout and layout.recipe == "nvfp4":
        kind = "NVFP4 (in the compressed-tensors layout)"
    say(f"Wrote {out}: {size / 1e6:,.1f} MB of weights, in {kind}.")
    if layout and model.kept_in_bf16:
        say(f"{len(model.kept_in_bf16)} of {len(model.layers())} layers stay in BF16, as {model.name} keeps them.")
    if not model.has_tokenizer:
        say(f"It has no tokenizer, because {model.name} has none. --tokenizer can name one.")


def export(
    model: Model,
    out: Out,
    recipe: Annotated[str, typer.Option(help=f"bf16; {_FP8_RECIPES}")] = "bf16",
    block_size: BlockSize = None,
    tokenizer: TokenizerName = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run as a PEFT folder, with its frozen weights in base/.")
    ] = False,
) -> None:
    """Write a model as a Hugging Face folder, in BF16 or FP8."""
    recipe, out = choice("--recipe", recipe, ("bf16", *RECIPES)), typed_path(out, "--out")
    from ..export.adapter import write_adapter
    from ..export.model import write_model
    from ..inference.pretrained import opened

    with opened(model, tokenizer=tokenizer, merge_adapters=not adapter) as source:
        if adapter and not (source.run and source.run.lora.rank):
            raise UserError(f"{model} is not a run with lora.rank, so it has no adapter. Leave out --adapter.")
        layout, kept = _layout(source, recipe, False, block_size), source.kept_in_bf16
        # Quantizing a BF16 export later needs both facts.
        report = {"kept_in_bf16": kept, "near_fp8": layout is None and source.is_near_fp8}
        with exporting(out, _identity(source, layout, adapter=adapter), report) as folder:
            if adapter:
                write_adapter(source, folder, layout, out)
            else:
                write_model(source, folder, layout, {}, kept)
        _say_written(source, out, layout)


def _show_errors(model: "Pretrained", measured: dict[str, "Measured"], kept: list[str], of_what: str) -> None:
    say(f"Relative L2 error of each layer's {of_what}{'; * stays in BF16' if kept else ''}:")
    titles = (name.replace("mlp/shared", "shared") for name in model.family.projections)
    say(f"{'layer':<12}" + "".join(f"{title:>14} " for title in titles))
    for index in range(model.config.layers):
        names = [f"blocks/{index}/{projection}" for projection in model.family.projections]
        errors = (f"{measured[name].error:.4f}" if name in measured else "" for name in names)
        cells = (f"{error:>14}{'*' if name in kept else ' '}" for name, error in zip(names, errors, strict=True))
        say(f"blocks/{index:<5}" + "".join(cells))


def quantize(
    model: Model,
    out: Out,
    recipe: Annotated[str, typer.Option(help=_FP8_RECIPES)] = "rowwise",
    data: Annotated[
        list[str] | None, typer.Option(help="Calibration text. With it, errors are those of each layer's output.")
    ] = None,
    static: Annotated[
        bool, typer.Option("--static", help="Fix each layer's activation scale, from its exact amax on --data.")
    ] = False,
    fit: Annotated[
        bool, typer.Option("--fit", help="Choose scales and roundings that keep each layer's outputs on --data.")
    ] = False,
    keep_worst: Annotated[int, typer.Option(min=0, help="Keep this many layers, the worst, in BF16.")] = 0,
    max_tokens: Annotated[int, typer.Option(min=1, help="How much of --data to calibrate on.")] = 8192,
    seq_len: SeqLen = None,
    block_size: BlockSize = None,
    tokenizer: TokenizerName = None,
    text_field: RunTextField = None,
) -> None:
    """Quantize a trained model to FP8, report each layer's error, and write a Hugging Face folder."""
    recipe, out = choice("--recipe", recipe, RECIPES), typed_path(out, "--out")
    if recipe == "nvfp4" and (static or fit):
        raise UserError("--static and --fit are for FP8. --recipe nvfp4 rounds the weights alone, to nearest.")
    if static and not data:
        raise UserError("--static takes its scales from forward passes. Give text for them with --data PATH.")
    if fit and not data:
        raise UserError("--fit needs to see each layer's inputs. Give text for them with --data PATH.")
    if fit and recipe == "block":
        raise UserError("--fit does not write the block layout. Use --recipe rowwise or current.")
    if static and recipe == "block":
        raise UserError("The block layout has dynamic activation scales only. Use --recipe rowwise or current.")
    from ..export.calibration import measure, worst_layers
    from ..export.model import write_model
    from ..inference.pretrained import opened

    with opened(model, tokenizer=tokenizer) as source:
        candidates = {source.fused_with(layer)[0] for layer in source.layers() if layer not in source.kept_in_bf16}
        if keep_worst and keep_worst >= len(candidates):
            raise UserError(f"--keep-worst {keep_worst} would leave none of the {len(candidates)} layers in FP8.")
        layout = _layout(source, recipe, static, block_size)
        assert layout is not None
        sample = source.windows(data, seq_len, max_tokens, text_field) if data else None
        calibration = None if sample is None else sha256(sample.tokens.tobytes()).hexdigest()[:16]
        identity = _identity(source, layout, keep_worst=keep_worst, fit=fit, calibration=calibration)
        report: dict[str, object] = {"calibration_tokens": 0 if sample is None else sample.counted.size}
        with exporting(out, identity, report) as folder:
            measured = measure(source, layout, sample, fit)
            kept = source.kept_in_bf16 + worst_layers(source, measured, keep_worst)
            of_what = f"output on {report['calibration_tokens']:,} tokens" if data else "weights"
            _show_errors(source, measured, kept, of_what)
            report |= {"errors": {name: layer.error for name, layer in measured.items()}, "kept_in_bf16": kept}
            write_model(source, folder, layout, measured, kept)
        _say_written(source, out, layout)
