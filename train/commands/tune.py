import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..config import Config
from ..config.load import load_config
from ..console import say
from ..errors import UserError
from ..files import typed_path
from ..models.layers.projections import MLP_PROJECTIONS
from ..run.footprint import device_gemms
from .options import Overrides

if TYPE_CHECKING:
    import jax

Shape = tuple[int, ...]  # tokens, inputs and outputs; for experts, also how many a device holds


def tune(
    config: Annotated[str | None, typer.Argument(help="Tune the layers of this config's blocks.")] = None,
    overrides: Overrides = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="A layer as TOKENSxINxOUT on one device, such as 8192x4096x14336.")
    ] = None,
    recipe: Annotated[list[str] | None, typer.Option(help="Default: the config's, or current.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A table for fp8jax.load_tuning. Default: the one that is read unasked.")
    ] = None,
) -> None:
    """Time the kernels for each GEMM on this GPU, check each against xla, and add the fastest to a table."""
    shapes = [parse_shape(text) for text in shape or ()]
    settings = None if config is None else load_config(config, overrides or ())

    import jax

    import fp8jax
    from fp8jax._backends.child import Child
    from fp8jax._gpus import tuning
    from fp8jax._gpus.target import Target
    from fp8jax._perf.search import TWO_PASSES
    from fp8jax._perf.tune import Tuner, layer_jobs

    try:
        recipes = [fp8jax.get_recipe(name.strip()) for listed in recipe or () for name in listed.split(",")]
    except ValueError as error:
        raise UserError(str(error)) from error
    recipes = recipes or [settings.precision.build_recipe() if settings else fp8jax.CurrentScaling()]
    if not all(chosen.uses_fp8 for chosen in recipes):
        raise UserError("bf16 runs no FP8 kernel, so it has nothing to tune. Name a recipe, as in --recipe current.")
    kind = (device := _gpu()).device_kind
    if settings is not None:
        shapes += layer_shapes(settings, jax.device_count() * (settings.distributed.process_count or 1))
    if not shapes:
        raise UserError("Say what to tune: a config, as in `fp8jax tune llama3-8b`, or --shape 8192x4096x14336.")

    path = typed_path(out, "--out") if out else tuning.default_path(kind)
    table = tuning.read(path) if path.exists() else None
    if out and path.exists() and (table is None or table.device_kind != kind):
        raise UserError(f"{path} is not a tuning table for {kind}. Remove it, or give another --out.")
    table = table or tuning.Table(kind)
    jobs = [job for of in recipes for size in shapes for job in layer_jobs(of, Target.of_device(device), *size)]
    if not jobs:
        raise UserError(f"On {kind} these recipes run on the xla backend, which has nothing to tune.")
    with Child(device) as child:
        tuner = Tuner(table, child, say)
        for job in {job.key: job for job in jobs}.values():
            if seconds := tuner.solve(job):
                winner = table.tiles.get(job.key, TWO_PASSES)
                say(f"{job.key}: {winner}, {next(iter(seconds.values())) / seconds[winner]:.2f}× the default's speed")
            table.write(path)
    say(f"Wrote {path}." + (f" Use it with fp8jax.load_tuning({str(path)!r})." if out else " fp8jax reads it unasked."))


def _gpu() -> "jax.Device":
    import jax

    device = jax.local_devices()[0]
    if device.platform != "gpu":
        raise UserError(f"Tuning times kernels on a GPU, and JAX sees only {device.device_kind}. Try `fp8jax doctor`.")
    return device


def parse_shape(text: str) -> Shape:
    lengths = re.fullmatch(r"\s*([1-9]\d{0,6})\s*[x×,]\s*([1-9]\d{0,6})\s*[x×,]\s*([1-9]\d{0,6})\s*", text.lower())
    if lengths is None:
        raise UserError(f"--shape {text!r} is not three sizes under ten million. Write it as 8192x4096x14336.")
    return int(lengths[1]), int(lengths[2]), int(lengths[3])


def layer_shapes(config: Config, device_count: int) -> list[Shape]:
    """What one device multiplies in a block."""
    from ..parallel.mesh import mesh_shape

    gemms, experts = device_gemms(config, mesh_shape(config, device_count)), config.model.experts // config.mesh.expert
    return [(*shape, experts) if experts and name in MLP_PROJECTIONS else shape for name, shape in gemms.items()]
