"""Every use of JAX's private API. Each function imports what it needs, so that a change in JAX breaks only it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir


def map_ptx(code: str, *arrays: Any) -> Any:
    """Runs PTX on each element of Mosaic GPU's float32 register arrays. `$0` is the result, `$1`... the operands."""
    from jax._src.lib.mlir.dialects import llvm

    def instruction(*scalars: Any) -> Any:
        return llvm.inline_asm(scalars[0].type, scalars, code, "=f" + ",f" * len(scalars))

    first, *others = arrays
    return first._pointwise(first._lift_fast_instr(instruction), *others)


def map_ptx_pairs(code: str, floats: Any, halves: Any) -> tuple[Any, Any]:
    """Runs PTX, which LLVM may not move, on each two elements of a float32 and a bfloat16 register array.

    `$0`, `$1` and the packed `$2` are the results, and `$3`, `$4` and the packed `$5` the operands.
    """
    from jax._src.lib.mlir import ir
    from jax._src.lib.mlir.dialects import llvm, vector
    from jax.experimental.mosaic import gpu

    types = [ir.F32Type.get(), ir.F32Type.get(), ir.IntegerType.get_signless(32)]

    def instruction(pair: Any, packed: Any) -> tuple[Any, Any]:
        operands = [vector.extract(pair, [], [0]), vector.extract(pair, [], [1]), llvm.bitcast(types[2], packed)]
        struct = llvm.inline_asm(
            llvm.StructType.get_literal(types), operands, code, "=f,=f,=r,f,f,r", has_side_effects=True
        )
        *scalars, bits = (llvm.extractvalue(kind, struct, [index]) for index, kind in enumerate(types))
        return vector.from_elements(pair.type, scalars), llvm.bitcast(packed.type, bits)

    results = np.frompyfunc(instruction, 2, 2)(floats.registers, halves.registers)
    first, second = (gpu.FragmentedArray(_registers=x, _layout=floats.layout, _is_signed=None) for x in results)
    return first, second


def splat_ptx(code: str, shape: tuple[int, ...], layout: Any) -> Any:
    """A register array whose elements are all the float32 `$0` of PTX that LLVM may neither move nor share."""
    from jax._src.lib.mlir import ir
    from jax._src.lib.mlir.dialects import llvm
    from jax.experimental.mosaic import gpu

    return gpu.FragmentedArray.splat(
        llvm.inline_asm(ir.F32Type.get(), [], code, "=f", has_side_effects=True), shape, layout
    )


def atomic_add(vector: Any, index: int, scalar: Any) -> None:
    """One thread of the warpgroup adds an int32 to an element in global memory. `plgpu.atomic_add` takes no scalar."""
    from jax._src.lib.mlir.dialects import llvm
    from jax.experimental.mosaic.gpu import utils

    with utils.single_thread(utils.ThreadSubset.WARPGROUP):
        address = utils.memref_ptr(utils.memref_slice(vector, (index,)))
        llvm.atomicrmw(
            llvm.AtomicBinOp.add, address, scalar.registers.flat[0], llvm.AtomicOrdering.monotonic, syncscope="device"
        )


def ptx_on_memory(code: str, *refs: Any) -> None:
    """Every thread runs PTX whose operands are where the references start: 32 bits in shared memory, else 64."""
    from jax._src.lib.mlir import ir
    from jax._src.lib.mlir.dialects import llvm
    from jax.experimental.mosaic.gpu import utils

    widths = [32 if utils.is_smem_ref(ref) else 64 for ref in refs]
    pairs = zip(widths, refs, strict=True)
    addresses = [llvm.ptrtoint(ir.IntegerType.get_signless(width), utils.memref_ptr(ref)) for width, ref in pairs]
    constraints = ",".join([*("r" if width == 32 else "l" for width in widths), "~{memory}"])
    llvm.inline_asm(ir.Type.parse("!llvm.void"), addresses, code, constraints, has_side_effects=True)


def variance_unchecked() -> AbstractContextManager[Any]:
    """Inside it, Pallas does not ask which of shard_map's axes each value differs over."""
    from jax._src import config

    return config._check_vma(False)


def pallas_call(*arguments: Any, **options: Any) -> Callable[..., Any]:
    """`pl.pallas_call`, whose results need not be typed for shard_map, as those of `plgpu.kernel` need not."""
    from jax.experimental import pallas as pl

    def launch(*operands: Any) -> Any:
        with variance_unchecked():
            return pl.pallas_call(*arguments, **options)(*operands)

    return launch


def kernel_in_place(
    body: Callable[..., None],
    *,
    overwritten: int,
    out_type: Any,
    scratch_types: Any,
    interpret: Any,
    compiler_params: Any,
    **mesh_options: Any,
) -> Callable[..., Any]:
    """`plgpu.kernel`, whose first `overwritten` results take the place of its first operands.

    The public way is to pass a `jax.Ref`, but that is refused inside shard_map.
    """
    from jax._src.pallas import mpmd
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    mesh = plgpu.Mesh(**mesh_options)

    def with_scratch(*refs: Any) -> None:
        pl.run_scoped(functools.partial(body, *refs), *scratch_types, collective_axes=mesh.thread_name or ())

    def fenced(tree: Any) -> Any:
        """XLA would point the kernel at a slice of a stack, and so part a result from the operand it overwrites."""
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, jax.lax.optimization_barrier(leaves[:overwritten]) + leaves[overwritten:])

    def launch(*operands: Any) -> Any:
        with variance_unchecked():
            run = mpmd._mpmd_map(
                [(mesh, with_scratch)],
                out_type,
                input_output_aliases={index: index for index in range(overwritten)},
                compiler_params=compiler_params,
                interpret=interpret,
                name=mesh.kernel_name,
            )
            return fenced(run(*fenced(operands)))

    return launch


def first_published(key: str, value: str | None) -> str:
    """The first value that any host gave for `key`. With None, it waits for another host's. One host gets its own."""
    from jax._src.distributed import global_state

    if (store := global_state.client) is None:
        return value or ""
    if value is not None:
        try:
            store.key_value_set(key, value)
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
    return store.blocking_key_value_get(key, 2**31 - 1)  # A host that dies ends all the others anyway.


def has_cudnn(version: int = 0) -> bool:
    """Whether its attention can be compiled. From JAX 0.12 on, that takes a real GPU."""
    from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

    if jax.__version_info__ >= (0, 12) and jax.default_backend() != "gpu":
        return False
    try:
        return bool(check_cudnn_version() >= version)
    except (RuntimeError, SystemError):  # Which one tells that it is missing depends on what was loaded before.
        return False


def cudnn_packed_attention(q: Any, k: Any, v: Any, lengths: Any, starts: Any, scale: float, window: int | None) -> Any:
    """Causal attention within each document. `lengths` and `starts` list a row's documents, and then hold -1."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    layout = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": starts, "kv_offsets": starts}
    return cudnn.dot_product_attention(
        q, k, v, **layout, scale=scale, mask_type=cudnn.MaskType.PADDING_CAUSAL, sliding_window_length=window
    )


def cudnn_causal_attention(q: Any, k: Any, v: Any, mask: Any, scale: float) -> Any:
    """With values of any width. JAX's own function takes those only if this machine has a Hopper GPU."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def forward(q: Any, k: Any, v: Any, bias: Any) -> Any:
        operands, options = _cudnn_call((q, k, v), bias, scale, causal=True)
        options.pop("score_mod_args", None)
        y, logsumexp = cudnn._dot_product_attention_fwd_p_wrapper.bind(*operands, **options, is_training=True)
        return y, ((q, k, v), bias, logsumexp, y)

    def backward(kept: Any, dy: Any) -> Any:
        return *cudnn_attention_gradients(kept[0], (*kept[2:], dy), scale, True, kept[1]), None

    attend = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    attend.defvjp(forward, backward)
    return attend(q, k, v, cudnn.combine_bias_and_mask(None, mask, q.dtype))


def cudnn_attention_gradients(
    operands: Sequence[Any], results: Sequence[Any], scale: float, causal: bool, bias: Any = None
) -> Any:
    """cuDNN's backward pass alone. It takes q, k and v, and then the logsumexp, the result and its cotangent."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    operands, options = _cudnn_call(operands, bias, scale, causal)
    return cudnn._dot_product_attention_bwd_impl(*operands, *results, **options)


def _cudnn_call(operands: Sequence[Any], bias: Any, scale: float, causal: bool) -> tuple[list[Any], dict[str, Any]]:
    """The operands and the options that both passes take."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    unused = jnp.zeros(0, operands[0].dtype)
    is_newer = "score_mod" in inspect.signature(cudnn._dot_product_attention_bwd_impl).parameters
    return [*operands, unused if bias is None else bias, *[unused] * 6], {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),
        "mask_type": cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": None,
    } | ({"score_mod_args": (), "score_mod": None} if is_newer else {})


@functools.cache
def triton_fp8_dot() -> Primitive:
    """`bind(a, b, total, promote_every=n)` is `total + a @ b.T`, promoted to float32 after each `n` elements of K.

    JAX's own rule refuses mixed dtypes, and leaves `n` at 0, which Triton meets by leaving the FP8 tensor cores.
    """
    from jax._src.lib.triton import dialect
    from jax._src.pallas.triton import lowering

    def reference(a: jax.Array, b: jax.Array, total: jax.Array, *, promote_every: int) -> jax.Array:
        return total + jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32).T)

    def on_tensor_cores(_: Any, a: Any, b: Any, total: Any, *, promote_every: int) -> Any:
        return dialect.dot(a, dialect.trans(b, (1, 0)), total, max_num_imprecise_acc=promote_every)

    primitive = Primitive("fp8_dot")
    primitive.def_abstract_eval(lambda a, b, total, promote_every: total)
    mlir.register_lowering(primitive, mlir.lower_fun(reference, False))
    lowering.register_lowering(primitive)(on_tensor_cores)
    return primitive


def allow_custom_partitioning(ctx: Any, devices: int) -> Any:
    """A lowering rule's context in which `custom_partitioning(decode_shardings=False)` lowers.

    It asks for the devices, but then only counts them. JAX would give them to a program that declares the need, and
    would then refuse an abstract mesh, or two meshes, anywhere in it.
    """
    axes = mlir.ShardingContext(devices, (jax.local_devices()[0],) * devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


def hlo_sharding(array: jax.ShapeDtypeStruct) -> Any:
    """XLA's own form of an array's sharding."""
    return array.sharding._to_xla_hlo_sharding(array.ndim)
