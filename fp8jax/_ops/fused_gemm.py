"""A GEMM's equation with a fused epilogue. It is traced only where the tuning table has that kernel."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.epilogues import Accumulate, SwiGLUAmax, SwiGLUGradAmax

from .._backends import fused_gemm, variants
from .._backends.mosaic import Mosaic
from .._quant.qarray import QArray
from .._sharding.collectives import agree
from .._sharding.layout import Matrix, Side, count, flat
from .._sharding.local import Stored
from .._sharding.meshes import explicit_sizes, has_auto_axes, mesh_of
from .cast import from_bytes
from .gemm import Gemm, gemm_p, promotes
from .primitive import call

AmaxEpilogue = SwiGLUAmax | SwiGLUGradAmax


def with_amax(op: Gemm, a: Any, b: Any, epilogue: AmaxEpilogue) -> tuple[Array, Array | None]:
    """The result, and the epilogue's amax over all shards if the GEMM's kernel finds it."""
    if not fuses(op, a, b, epilogue.name):
        return op(a, b, 0), None
    return call(gemm_p, _WithAmax(**vars(op)), 0, a, b, epilogue)


def added_to(op: Gemm, a: QArray, b: QArray, stack: Array, index: Array) -> Array:
    """`stack`, with the result added at `index`."""
    rows, cols = op.matrices[2]
    stacked = Side(((), *rows.spec), ((), *rows.extra), (len(stack), *rows.shape), (len(stack), *rows.gathered_shape))
    adding = dataclasses.replace(_Adding(**vars(op)), matrices=(*op.matrices[:2], Matrix(stacked, cols)))
    return call(gemm_p, adding, 0, a, b, Accumulate(stack, index.reshape((1,) * (len(stacked.shape) + 1))))


def fuses(op: Gemm, a: Any, b: Any, epilogue: str) -> bool:
    """Each device must hold whole sums, in shapes that are known while the op is traced."""
    mesh, ((m, k), (n, _)) = mesh_of(a, b), op.along_k
    if op.request is None or op.request.name not in ("auto", Mosaic.name):
        return False
    if has_auto_axes(mesh) or (mesh.empty and jax.device_count() > 1):  # XLA may yet divide it.
        return False
    if count(explicit_sizes(mesh), tuple(axis for axis in flat(k.spec) if axis not in flat(k.extra))) > 1:
        return False
    operands = (
        QArray(jax.ShapeDtypeStruct([math.prod(of.gathered_shape) for of in (side, k)], x.orig_dtype), x.scale, x.block)  # type: ignore[arg-type]
        for x, side in ((a, m), (b, n))
    )
    problem = variants.Gemm.of(*operands, op.dtype, promotes(op.recipe, op.name, op.precision))  # type: ignore[call-arg, arg-type]
    backend = Mosaic(op.request.target.platform == "cpu", op.request.target.device_kind)
    return fused_gemm.tuned_tiles(backend, problem, epilogue) is not None


@dataclasses.dataclass(frozen=True)
class _Fused(Gemm):
    """The epilogue's arrays are a third operand, which lies as the result does."""

    is_whole = True

    def fused(self, backend: Any, a: Any, b: Any, epilogue: Any) -> Any:
        a, b = map(from_bytes, self.gathered(a, b))
        with jax.named_scope(self.name):
            promote = promotes(self.recipe, self.name, self.precision)
            return self.run_once(
                backend, fused_gemm.gemm(backend, a, b, epilogue, out_dtype=self.dtype, promote=promote)
            )


class _WithAmax(_Fused):
    @property
    def results(self) -> Any:
        return super().results, Stored(Matrix(), jnp.float32)

    def run(self, backend: Any, a: Any, b: Any, *epilogue: Any) -> Any:
        y, amax = self.fused(backend, a, b, *epilogue)
        return y, agree(amax, self.matrices[2].spec)


class _Adding(_Fused):
    def sizes(self, a: Any, result: Any, lead: int) -> tuple[int, ...]:
        shape = *result.shape[:lead], 1, *result.shape[lead + 1 :]
        return super().sizes(a, jax.ShapeDtypeStruct(shape, result.dtype), lead)

    def run(self, backend: Any, a: Any, b: Any, *epilogue: Any) -> Array:
        (stack, index), count = jax.tree.leaves(epilogue), self.matrices[2].rows.shape[0]
        return self.fused(backend, a, b, Accumulate(stack.reshape(count, -1, stack.shape[1]), index.reshape(1)))
