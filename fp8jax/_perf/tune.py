"""Filling a tuning table: first each GEMM of each kernel backend, then the fastest backend with those choices."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.epilogues import Accumulate, FusedEpilogue, SwiGLUAmax, SwiGLUGradAmax
from pallas_kernels.plans import Tiles

from .._backends.base import Product
from .._backends.cases import BF16, F32, REFERENCE, gemm_arguments
from .._backends.kernels import KernelBackend
from .._backends.select import kernel_backends
from .._core.settings import Settings
from .._gpus import tuning
from .._gpus.candidates import CUBLASLT, first_of_each_variant, variant_of
from .._gpus.target import Target
from .._ops.matmul import matmul
from .._ops.ragged_dot import ragged_dot
from .._quant.descriptors import Gemm
from .._quant.qarray import QArray
from .._quant.recipes import GRADIENT, LHS, RHS, Recipe, history_len, quant_spec
from .._quant.state import ScaleState, init_state, update_state
from .search import Say, Search

TWO_PASSES = "two passes"
EPILOGUE_OF = {"forward": SwiGLUAmax.name, "dgrad": SwiGLUGradAmax.name, "wgrad": Accumulate.name}
_GEMM_MARGIN = 1.01
_BACKEND_MARGIN = 1.05  # Only Mosaic fuses norms and SwiGLU, and those are not part of this timing.


def layer_gemms(recipe: Recipe, m: int, k: int, n: int, groups: int = 0) -> dict[str, Gemm]:
    """The FP8 GEMMs of `[m, k] @ [k, n]`, with bfloat16 activations and a float32 weight."""
    parts = {"forward": (m, k, n, LHS, RHS), "dgrad": (m, n, k, GRADIENT, RHS), "wgrad": (k, m, n, LHS, GRADIENT)}
    gemms = {}
    for name, (rows, length, columns, *tensors) in parts.items():
        a, b = (quant_spec(recipe, tensor) for tensor in tensors)
        gemms[name] = Gemm(
            m=rows,
            k=length,
            n=columns,
            dtypes=(a.dtype, b.dtype),
            blocks=(a.block, b.block),
            out_dtype=F32 if name == "wgrad" else BF16,
            promote=name not in recipe.fast_accumulation,
            groups=groups,
            groups_along_k=bool(groups) and name == "wgrad",
        )
    return {name: gemm for name, gemm in gemms.items() if name not in recipe.high_precision}


class GemmTuner:
    """The search over one GEMM's candidates. A fused epilogue competes with two passes, at the table's best tiles."""

    def __init__(
        self,
        backend: KernelBackend,
        gemm: Gemm,
        table: tuning.Table,
        offered: Callable[[list[Tiles]], list[Tiles]] = list,
    ) -> None:
        self.gemm, self.table = gemm, table
        plain, candidates = dataclasses.replace(gemm, epilogue=None), offered(backend.candidates(gemm))

        def two_passes(a: QArray, b: QArray, offsets: None, epilogue: FusedEpilogue) -> Product:
            y = backend.gemm(plain, a, b, tiles=table.tiles.get(tuning.gemm_key(backend.name, plain)))
            return epilogue.after(y, backend.tensor_amax)  # type: ignore[arg-type]

        contenders: dict[Tiles | str, Callable[..., Product]] = {TWO_PASSES: two_passes} if gemm.epilogue else {}
        for tiles in first_of_each_variant(candidates) if gemm.epilogue else candidates:
            contenders[tiles] = functools.partial(backend.gemm, gemm, tiles=tiles)
        self.search = Search(
            tuning.gemm_key(backend.name, gemm),
            arguments=functools.partial(gemm_arguments, gemm),
            reference=functools.partial(REFERENCE.gemm, gemm),
            contenders=contenders,
            margin=_GEMM_MARGIN,
            late=(CUBLASLT, TWO_PASSES),  # XLA times cuBLASLt's algorithms as it compiles, which needs the GPU.
        )

    def run(self, say: Say, left_out: Collection[str] = (), **timing: float) -> dict[Tiles | str, float]:
        """Enters the winner into the table, and returns the seconds of each contender.

        `left_out` names the variants and epilogues that failed their check.
        """
        self.table.tiles.pop(self.search.key, None)
        if self.gemm.epilogue in left_out:
            return {}
        skipped = [name for name in self.search.names if isinstance(name, Tiles) and variant_of(name) in left_out]
        winner, seconds = self.search.run(say, skipped, **timing)
        if isinstance(winner, Tiles) and (TWO_PASSES in seconds or not self.gemm.epilogue):
            self.table.tiles[self.search.key] = winner
        return seconds


def tune_layer(
    table: tuning.Table, recipe: Recipe, shape: tuple[int, ...], say: Say, left_out: Collection[str] = ()
) -> None:
    """Adds a matmul and its gradients to `table`, timed on the default device.

    `shape` is (m, k, n), or (m, k, n, groups) for `m` rows in that many groups.
    """
    (m, k, n, groups), target = (*shape, 0)[:4], Target.of_device(jax.local_devices()[0])
    request = dataclasses.replace(
        Settings(recipe=recipe, backend="auto", target=target).request(m, k, n, [BF16]), groups=groups
    )
    backends = [backend for backend in kernel_backends(target).values() if backend.why_not(request) is None]
    for backend in backends:
        for name, gemm in layer_gemms(recipe, m, k, n, groups).items():
            # A shape does not tell whether its layer is part of a SwiGLU, so every dense layer tries the epilogues.
            has_epilogue = not groups and (name == "wgrad" or not history_len(recipe))
            for each in (gemm, dataclasses.replace(gemm, epilogue=EPILOGUE_OF[name]))[: 1 + has_epilogue]:
                if backend.candidates(each):
                    GemmTuner(backend, each, table).run(say, left_out)

    def passes(backend: str, x: Array, w: Array, dy: Array, state: ScaleState | None) -> tuple:
        def layer(x: Array, w: Array, state: ScaleState | None) -> Array:
            op = functools.partial(ragged_dot, group_sizes=jnp.full(groups, m // groups)) if groups else matmul
            return op(x, w, preferred_element_type=BF16, recipe=recipe, state=state, backend=backend)

        y, pull = jax.vjp(layer, x, w, state)
        return y, *pull(dy)

    def arguments() -> tuple:
        shapes = (m, k), (groups, k, n)[not groups :], (m, n)
        x, w, dy = (jax.random.normal(jax.random.key(seed), shape, BF16) for seed, shape in enumerate(shapes))
        state = init_state(recipe) if history_len(recipe) else None
        if state is not None:  # With an empty history, every tensor would be cast twice.
            state = update_state(state, passes("xla", x, w.astype(jnp.float32), dy, state)[-1])
        return x, w.astype(jnp.float32), dy, state

    names = [*(backend.name for backend in backends), "xla"]
    layers = {name: functools.partial(lambda *arguments: passes(*arguments)[:3], name) for name in names}
    key = tuning.layer_key(request.scales, m, k, n, groups)
    with tuning.trying(table):
        search = Search(
            key, arguments=arguments, reference=layers["xla"], contenders=layers, margin=_BACKEND_MARGIN, late=names
        )
        if winner := search.run(say)[0]:
            table.backends[key] = winner
