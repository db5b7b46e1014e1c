"""Whether a run's document masks use cuDNN's packed layout. The run's own GPU decides, in a child process."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fp8jax._backends.check import difference
from fp8jax._backends.child import Child, ChildError
from fp8jax._perf.timing import seconds_each
from pallas_kernels import jax_private

from ..config import Config
from ..data.dataset import Dataset
from ..models.layers.attention import cudnn_attention, implementation
from ..models.layers.packed_attention import packed_attention, packed_bytes
from ..parallel import hosts
from ..parallel.mesh import mesh_shape
from .footprint import device_tokens, training_memory


class Probe(NamedTuple):
    """One sequence of the run's attention, with the heads that one device has."""

    documents: np.ndarray  # [1, length]
    heads: int
    kv_heads: int
    width: int
    window: int | None
    slots: int

    def obstacle(self) -> str | None:
        """Why the packed layout is no better than a mask, if it is not."""
        shapes = [
            (*self.documents.shape, heads, self.width)
            for heads in (self.heads, self.heads, self.kv_heads, self.kv_heads)
        ]
        dy, *operands = (jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes))

        @functools.partial(jax.jit, static_argnums=(0, 1))
        def passes(
            is_packed: bool, window: int | None, documents: jax.Array, dy: jax.Array, *operands: jax.Array
        ) -> tuple:
            attend = functools.partial(packed_attention, slots=self.slots) if is_packed else cudnn_attention
            y, pull = jax.vjp(functools.partial(attend, documents=documents, window=window, scale=None), *operands)
            return y, pull(dy)

        arrays = jnp.asarray(self.documents), dy, *operands
        for window in {None, self.window}:
            if difference(passes(True, window, *arrays), passes(False, window, *arrays), tolerance=0.02):
                return "gives other values than the mask does"
        seconds = seconds_each({flag: functools.partial(passes, flag, None, *arrays) for flag in (True, False)})
        return (
            None if seconds[True] < seconds[False] else f"takes {seconds[True] / seconds[False]:.2f}× the mask's time"
        )


def packed_slots(config: Config, mesh: Mesh, dataset: Dataset) -> tuple[int, str | None]:
    """The most documents in a row, or 0 if attention is to take a mask; and what to tell the user."""
    if not (dataset.is_masked and has_packed_layout(config, mesh)):
        return 0, None
    key = "fp8jax/packed layout"

    def decide() -> None:
        decided.append(jax_private.first_published(key, _obstacle(config, mesh, dataset, slots) or ""))

    slots, decided = dataset.most_documents(), list[str]()
    hosts.on_first(decide)
    if obstacle := decided[0] if decided else jax_private.first_published(key, None):
        return 0, f"Document masks go to cuDNN as a bias, because its packed layout {obstacle}."
    return slots or 0, f"Attention skips the masked blocks, with up to {slots} documents in a sequence."


def has_packed_layout(config: Config, mesh: Mesh) -> bool:
    with jax.set_mesh(mesh):
        on_cudnn = config.precision.attention == "bf16" and implementation(config.model) == "cudnn"
    return on_cudnn and float(getattr(jax.local_devices()[0], "compute_capability", 0)) >= 9


def _obstacle(config: Config, mesh: Mesh, dataset: Dataset, slots: int | None) -> str | None:
    if slots is None:
        return "must know how many documents a sequence can hold, and a token file has no .npy.marks"
    model, shape, device = config.model, mesh_shape(config, mesh.size), jax.local_devices()[0]
    kept = model.layers if model.remat in ("none", "gemms") else 1
    tokens = device_tokens(config, shape) * shape.context  # Attention has whole sequences.
    needed = packed_bytes(tokens, model.heads, model.kv_heads, model.head_width, slots, kept)
    # The formula for the peak may be a tenth too low.
    if needed > (device.memory_stats() or {}).get("bytes_limit", np.inf) - 1.1 * training_memory(config, shape).peak:
        return f"would need {needed / 1e9:,.1f} GB for up to {slots:,} documents in a sequence"
    kv_heads = max(model.kv_heads // (shape.tensor * shape.context), 1)
    probe = Probe(
        documents=dataset.typical_documents(),
        heads=kv_heads * model.heads // model.kv_heads,
        kv_heads=kv_heads,
        width=model.head_width,
        window=model.window,
        slots=slots,
    )
    with Child(device) as child:
        try:
            return child.call(probe.obstacle)
        except ChildError as error:
            return str(error)
