"""FSDP over a stack of layers: each FP8 kernel is gathered while the one before it is multiplied.

XLA does that within a layer, but not across the trips of a loop. So in both passes, the loop carries the kernel that
the next layer reads first. One gather serves both orientations, so a layer that is recomputed needs no third.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

import fp8jax
from fp8jax._quant.operand import Prepared
from fp8jax._quant.qarray import QArray
from fp8jax._quant.recipes import RHS, quant_spec
from fp8jax._sharding.layout import Spec, partition_spec, shard_count, spec_of
from fp8jax.nnx._projection import KernelCopies, Projection
from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.plans import BLOCK_128X128

from .mesh import FSDP
from .passes import Passes, Tree, at

Module = Any
Gathered = dict[str, QArray]


def _sharded_side(layer: Projection) -> str | None:
    """The copy of a kernel whose rows FSDP shards, if the other copy is its transpose."""
    sizes, recipe = jax.sharding.get_abstract_mesh().shape, layer.recipe
    if shard_count(sizes, FSDP) == 1 or not hasattr(layer, "kernel") or recipe.high_precision:
        return None
    if (block := quant_spec(recipe, RHS).block) not in (PER_TENSOR, BLOCK_128X128):
        return None
    kernel, rank = layer.kernel[...], len(layer._geometry().shape) - len(layer._geometry().batch)
    lengths = [length // shard_count(sizes, axes) for length, axes in zip(kernel.shape, spec_of(kernel), strict=True)]
    if not any(sizes[axis] > 1 for axes in spec_of(kernel)[-rank:] for axis in axes if axis in FSDP):
        return None
    if any(length % max(block[0], 1) for length in (lengths[-rank], lengths[-1])):
        return None
    return "rowwise" if FSDP[0] in spec_of(kernel)[-rank] else "columnwise"


def _layers(block: Module) -> dict[str, Projection]:
    nodes = (("/".join(map(str, path)), node) for path, node in nnx.iter_graph(block))
    return {name: node for name, node in nodes if isinstance(node, Projection) and _sharded_side(node)}


def can_gather_ahead(block: Module) -> bool:
    return bool(_layers(block))


def prepared(block: Module) -> Module:
    """A copy in which the kernels that can be gathered ahead have their FP8 copies."""
    block = nnx.clone(block)
    for layer in _layers(block).values():
        if not hasattr(layer, "kernel_copies"):
            layer.kernel_copies = fp8jax.nnx.prepare(layer).kernel_copies
    return block


def gather(block: Module, only: str | None = None) -> Gathered:
    """One copy of each of those kernels of a `prepared` block, by name."""
    layers = {name: layer for name, layer in _layers(block).items() if only in (None, name)}

    def whole(layer: Projection) -> QArray:
        copy = getattr(layer.kernel_copies.get_value(), _sharded_side(layer) or "")
        return jax.tree.map(lambda x: jax.reshard(x, partition_spec(_without_fsdp(layer, spec_of(x)))), copy)

    return {name: whole(layer) for name, layer in layers.items()}


def with_gathered(block: Module, gathered: Gathered) -> Module:
    block = nnx.clone(block)
    for name, layer in _layers(block).items():
        copy, rows = gathered[name], len(layer._geometry().batch)
        axes, other = (
            ((rows, -1), "columnwise") if (side := _sharded_side(layer)) == "rowwise" else ((-1, rows), "rowwise")
        )
        both: Any = {side: copy, other: jax.tree.map(lambda x, axes=axes: jnp.moveaxis(x, *axes), copy)}
        both = row_major(both)  # With free layouts, XLA may transpose the gathered copy and then transpose it back.
        copies: Prepared = layer.kernel_copies.get_value()
        layer.kernel_copies = KernelCopies(dataclasses.replace(copies, spec=_without_fsdp(layer, copies.spec), **both))
    return block


def row_major(tree: Tree) -> Tree:
    """Fixes the layout in memory of each FP8 array."""

    def fixed(x: Array) -> Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if x.dtype.itemsize == 1 else x

    return jax.tree.map(fixed, tree)


def once_gathered(layer: Projection, x: Array) -> Array:
    """`x`, after `layer`'s kernel has arrived. XLA would start that gather only when the GEMM waits for it."""
    copies = layer.kernel_copies.get_value() if hasattr(layer, "kernel_copies") else None
    if copies is not None and copies.spec != spec_of(layer.kernel[...]):
        x, columnwise = lax.optimization_barrier((x, copies.columnwise))
        layer.kernel_copies = KernelCopies(dataclasses.replace(copies, columnwise=columnwise))
    return x


def scan_ahead(
    apply: Callable[..., Any], x: Array, stack: Module, flags: Array | None, marks: Any, firsts: tuple[str, str]
) -> Any:
    """`lax.scan` of `apply(x, block, flag, marks)`, which gives the next `x` and an output of floats.

    `firsts` names the kernel that the forward pass reads first, and the one that the backward pass does. That is ""
    if it starts with a wgrad, which hides the first gather.
    """
    graph, weights, *rest = nnx.split(jax.vmap(prepared)(stack), fp8jax.nnx.trainable, ...)
    count = jax.tree.leaves(weights)[0].shape[0]

    def layer(weights: nnx.State, fixed: Any, x: Array, marks: Any) -> Any:
        (rest, flag), gathered = fixed
        return apply(x, with_gathered(nnx.merge(graph, weights, *rest), gathered), flag, marks)

    def loop(body: Callable[..., Any], x: Array, stacks: Any, more: Any, reverse: bool = False) -> Any:
        """`body(weights, fixed, x, more)` for each layer. The last trip gathers its own layer again."""

        def fetch(index: Any, only: str | None = None) -> Gathered:
            weights, (rest, _) = at(stacks, jnp.clip(index, 0, count - 1))
            return gather(nnx.merge(graph, weights, *rest), only)

        def trip(carry: tuple[Array, Gathered], inputs: Any) -> Any:
            index, (weights, fixed), more = inputs
            x, output = body(weights, (fixed, fetch(index) | carry[1]), carry[0], more)
            return (x, fetch(index + (-1 if reverse else 1), firsts[reverse])), output

        start = x, fetch(count - 1 if reverse else 0, firsts[reverse])
        (x, _), outputs = lax.scan(trip, start, (jnp.arange(count), stacks, more), reverse=reverse)
        return x, outputs

    @jax.custom_vjp
    def run(weights: nnx.State, fixed: Any, x: Array, marks: Any) -> Any:
        return loop(lambda weights, fixed, x, _: layer(weights, fixed, x, marks), x, (weights, fixed), None)

    def forward(weights: nnx.State, fixed: Any, x: Array, marks: Any) -> Any:
        own, others = at((weights, fixed), 0)
        passes = Passes(layer, own, (others, gather(nnx.merge(graph, own, *others[0]))), x, marks)

        def body(*args: Any) -> Any:
            (x, output), stashed = passes.forward(*args[:3], marks)
            return x, (output, stashed)

        x, (outputs, stashed) = loop(body, x, (weights, fixed), None)
        return (x, outputs), (passes, (weights, fixed), stashed)

    def backward(residuals: Any, cotangents: Any) -> Any:
        passes, stacks, stashed = residuals

        def body(weights: nnx.State, fixed: Any, dx: Array, more: Any) -> Any:
            return passes.backward(weights, fixed, more[0], (dx, more[1]))[::-1]

        dx, d_weights = loop(body, cotangents[0], stacks, (stashed, cotangents[1]), reverse=True)
        return d_weights, None, dx, None

    run.defvjp(forward, backward)
    return run(weights, (rest, flags), x, marks)


def _without_fsdp(layer: Projection, spec: Spec) -> Spec:
    """Experts stay on their devices."""
    kept = len(layer._geometry().batch)
    return *spec[:kept], *(tuple(axis for axis in axes if axis not in FSDP) for axes in spec[kept:])
