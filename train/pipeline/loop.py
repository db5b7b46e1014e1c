"""A step's microbatches through a pipeline, as one loop over the ticks of a `Schedule`.

Autodiff over that loop would keep every tick's activations. So each layer is differentiated alone: its forward pass
writes its residuals into a stash, and its backward pass reads them some ticks later. Work that a stage does not have at
a tick is a loop of no trips, so an idle tick computes nothing, and enters nothing into the scale state.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax._quant.operand import Prepared
from fp8jax._transforms.accumulate import accumulate_at
from pallas_kernels.plans import TILE

from ..config import Config
from ..data.batch import Batch, Marks
from ..models.decoder import HEAD, Decoder, bf16_parts, with_bf16, without_fp8
from ..models.layers.basics import DTYPES
from ..models.layers.block import Balance, Block
from ..parallel.mesh import RESIDUAL, STAGES, over_replicas
from ..parallel.passes import Passes, at
from ..parallel.stages import by_layer, to_stages
from .schedule import Schedule, Task

Tree = TypeVar("Tree")


def pipeline_options(config: Config) -> dict[str, int]:
    """What a pipeline asks of XLA's GPU compiler."""
    # Its scheduler counts the stash again in each nested loop. It would then think memory full, and overlap nothing.
    options = {"xla_gpu_memory_limit_slop_factor": 1000}
    if config.mesh.tensor > 1:  # If one all-reduce found an amax for each pass, the passes would wait for each other.
        options["xla_gpu_all_reduce_combine_threshold_bytes"] = 0
    return options


class _Carry(NamedTuple):
    x: Array  # What this stage's forward pass made last.
    dx: Array
    d_hidden: Array  # The loss's gradient, which the last stage takes up at the next tick.
    stash: tuple[list[Array], Array | None]
    d_layers: Any
    d_ends: Any
    loss: Array
    balance: Balance | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Stage:
    """One stage of one replica. The other axes of the mesh are still Explicit."""

    config: Config
    schedule: Schedule
    ends: Decoder  # with only the dense layers that come before experts, which run with the embedding
    bf16: Collection[str]
    stack: Block  # this stage's layers
    kinds: list[tuple[str, ...]]  # Each set of parts that some layer keeps in BF16. The most common is first.
    kind_of: Array  # [slots]
    slides: Array  # [slots]
    batch: Batch  # [microbatches, ...]
    count: Array | int  # The targets that count, in the whole step.
    trains: bool

    @functools.cached_property
    def _split(self) -> tuple[Any, ...]:
        return nnx.split(lax.map(fp8jax.nnx.prepare, self.stack), fp8jax.nnx.trainable, ...)

    def _layer(self, kind: tuple[str, ...], weights: Any, fixed: Any, x: Array, marks: Marks) -> Any:
        model, (rest, slides) = self.config.model, fixed
        flags = {layer.sliding for layer in model.layer_configs}
        sliding = flags.pop() if len(flags) == 1 else None
        apply = self.ends.layer_function(self.batch.pieces, self.batch.slots, sliding, model.remat)
        return apply(x, without_fp8(nnx.merge(self._split[0], weights, rest, copy=True), kind), slides, marks)

    def _weights(self, slot: Array) -> tuple[Any, Any]:
        model, mesh = self.config.model, jax.sharding.get_abstract_mesh().shape
        # Gathering or padding a kernel would copy the whole stack.
        is_in_place = mesh["fsdp"] == 1 and not (model.width % TILE or model.mlp_width % (mesh["tensor"] * TILE))

        def of_layer(stack: Any) -> Any:
            """The experts' GEMMs read their FP8 kernels in the stack, which saves copying them for each microbatch."""
            if not (isinstance(stack, Prepared) and stack.batch_rank and is_in_place):
                return at(stack, slot)
            amax, counts = at((stack.amax, stack.counts), slot)
            return dataclasses.replace(stack, amax=amax, counts=counts, layer=slot)

        fixed = jax.tree.map(of_layer, (self._split[2], self.slides), is_leaf=lambda x: isinstance(x, Prepared))
        return at(self._split[1], slot), fixed

    def _forward(self, passes: Passes, task: Task, index: Array, carry: _Carry) -> _Carry:
        slot, marks = task.first + index, at(self.batch.marks, task.microbatch)
        inputs = *self._weights(slot), carry.x, marks

        def unstashed(kind: tuple[str, ...]) -> tuple[Any, list[Array]]:
            return self._layer(kind, *inputs), [_zeros(aval) for aval in passes.stashed]

        others = (functools.partial(unstashed, kind) for kind in self.kinds[1:])
        (x, balance), residuals = lax.switch(self.kind_of[slot], [lambda: passes.forward(*inputs), *others])
        if self.trains:
            kept = residuals, carry.x if len(self.kinds) > 1 else None
            carry = carry._replace(stash=_put(carry.stash, task.stash + index, kept))
        return carry._replace(x=x, balance=_added(carry.balance, slot, balance))

    def _backward(self, passes: Passes, task: Task, index: Array, carry: _Carry) -> _Carry:
        index, optim = task.layers - 1 - index, self.config.optim
        # With the barrier, XLA reads the stash before a forward pass writes to it, and adds the gradients in place.
        slot, stash, (residuals, x) = lax.optimization_barrier(
            (task.first + index, carry.stash, at(carry.stash, task.stash + index))
        )
        (weights, fixed), d_balance = self._weights(slot), jax.tree.map(jnp.zeros_like, at(carry.balance, slot))
        if d_balance is not None:
            share = optim.balance_loss / (self.schedule.layers * optim.microbatches * lax.axis_size("replica"))
            d_balance = d_balance._replace(loss=d_balance.loss + share)

        def recomputed(kind: tuple[str, ...]) -> Any:
            """The rare layers that leave FP8 keep only their input, so that the stash has one kind of entry."""
            layer = functools.partial(self._layer, kind, marks=at(self.batch.marks, task.microbatch))
            return jax.vjp(lambda weights, x: layer(weights, fixed, x), weights, x)[1]((carry.dx, d_balance))

        usual = functools.partial(passes.backward, weights, fixed, residuals, (carry.dx, d_balance))
        others = (functools.partial(recomputed, kind) for kind in self.kinds[1:])
        d_layers, dx = accumulate_at(carry.d_layers, slot, lambda: lax.switch(self.kind_of[slot], [usual, *others]))
        return carry._replace(dx=dx, stash=stash, d_layers=d_layers)

    def _loss(self, task: Task, carry: _Carry) -> _Carry:
        def loss(ends: Decoder, x: Array) -> Array:
            z_loss = self.config.optim.z_loss * self.trains
            return ends.loss_of(x, at(self.batch, task.microbatch), z_loss, self.count)

        if not self.trains:
            return carry._replace(loss=carry.loss + loss(self.ends, carry.x))
        value, (d_ends, d_hidden) = jax.value_and_grad(loss, (0, 1))(self.ends, carry.x)
        return carry._replace(loss=carry.loss + value, d_hidden=d_hidden, d_ends=_sum(carry.d_ends, d_ends))

    def _embedded(self, task: Task, ends: Decoder) -> Array:
        batch = at(self.batch, task.microbatch)
        x = ends.embed(batch.tokens[:, :-1])
        return with_bf16(ends, self.bf16).apply_layers(x, batch.marks, batch.pieces, batch.slots)[0]

    def _embedding_gradient(self, task: Task, carry: _Carry) -> _Carry:
        (d_ends,) = jax.vjp(functools.partial(self._embedded, task), self.ends)[1](carry.dx)
        return carry._replace(d_ends=_sum(carry.d_ends, d_ends))

    def _tick(self, passes: Passes, carry: _Carry, tasks: tuple[Task, Task]) -> tuple[_Carry, None]:
        (ahead, back), stages, loads = tasks, self.schedule.stages, self.schedule.busiest(self.trains)
        ring = [(stage, (stage + 1) % stages) for stage in range(stages)]
        carry = carry._replace(x=lax.ppermute(carry.x, "pipeline", ring))
        carry = _repeat(
            ahead.is_first, loads.embedding, lambda _, of: of._replace(x=self._embedded(ahead, self.ends)), carry
        )
        forward, backward = (
            functools.partial(self._forward, passes, ahead),
            functools.partial(self._backward, passes, back),
        )
        if not self.trains:
            carry = _repeat(ahead.layers, loads.forward, forward, carry)
            return _repeat(ahead.is_last, loads.loss, lambda _, of: self._loss(ahead, of), carry), None
        dx = lax.ppermute(carry.dx, "pipeline", [pair[::-1] for pair in ring])
        carry, paired, usually = (
            carry._replace(dx=jnp.where(back.is_last, carry.d_hidden, dx)),
            jnp.int32(0),
            np.zeros(1),
        )
        if (mesh := jax.sharding.get_abstract_mesh()).size > stages * mesh.shape["replica"]:
            # In one loop, the collectives of each pass run beside the GEMMs of the other.
            paired, usually = jnp.minimum(ahead.layers, back.layers), np.minimum(loads.forward, loads.backward)
            carry = _repeat(paired, usually, lambda index, of: forward(index, backward(index, of)), carry)
        carry = _repeat(back.layers - paired, loads.backward - usually, lambda i, of: backward(paired + i, of), carry)
        carry = _repeat(ahead.layers - paired, loads.forward - usually, lambda i, of: forward(paired + i, of), carry)
        carry = _repeat(ahead.is_last, loads.loss, lambda _, of: self._loss(ahead, of), carry)
        return _repeat(
            back.is_first, loads.embedding_gradient, lambda _, of: self._embedding_gradient(back, of), carry
        ), None

    def run(self, tasks: tuple[Task, Task]) -> _Carry:
        model, (_, rows, length) = self.config.model, self.batch.tokens.shape
        x = jnp.zeros((rows, length - 1, model.width), DTYPES[model.dtype], out_sharding=RESIDUAL)
        inputs = *self._weights(jnp.int32(0)), x, at(self.batch.marks, jnp.int32(0))
        passes, slots = Passes(functools.partial(self._layer, self.kinds[0]), *inputs), len(self.slides)
        kept = passes.stashed, jax.typeof(x) if len(self.kinds) > 1 else None
        stash, d_layers, d_ends = None, None, None
        if self.trains:
            stash = jax.tree.map(lambda aval: _zeros(aval, self.schedule.stashed_layers), kept)
            d_layers, d_ends = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), (self._split[1], self.ends))
        balance = Balance(loss=jnp.zeros(slots), load=jnp.zeros((slots, model.experts))) if model.experts else None
        start = _Carry(x, x, x, stash, d_layers, d_ends, jnp.float32(0), balance)  # type: ignore[arg-type]
        return lax.scan(functools.partial(self._tick, passes), start, tasks)[0]


def pipelined(config: Config, model: Decoder, batch: Batch, bf16: Collection[str], trains: bool = True) -> Any:
    """The loss and the blocks' `Balance`, and if it `trains`, the gradients of the loss plus the balance loss."""
    schedule = Schedule.of(config)
    stages, held = schedule.stages, schedule.held
    dense, layers = config.model.dense_layers, config.model.layer_configs
    parts = [bf16_parts(bf16, index) for index in range(dense, len(layers))]
    kinds = [kind for kind, _ in collections.Counter(parts).most_common()]
    tables = np.array([kinds.index(kind) for kind in parts]), np.array([layer.sliding for layer in layers[dense:]])
    graph, weights, *fixed = nnx.split(model, fp8jax.nnx.trainable, ...)

    def staged(weights: nnx.State) -> tuple[nnx.State, Any]:
        ends, stacks = nnx.merge(graph, weights, *fixed, copy=True), int(dense > 0)
        layers = [*(jax.tree.map(lambda x: x[None], block) for block in ends.blocks[dense:]), *ends.stacks[stacks:]]
        stack = jax.tree.map(lambda *parts: to_stages(jnp.concatenate(parts), held), *layers)
        ends.blocks, ends.stacks = nnx.List(ends.blocks[:dense]), nnx.List(ends.stacks[:stacks])
        modules = jax.tree.map(lambda x: to_stages(x[None], np.zeros((stages, 1), np.int32)), ends), stack
        return nnx.state(modules, fp8jax.nnx.trainable), modules

    specs = P(STAGES), P("pipeline"), P("replica"), P()

    @jax.shard_map(in_specs=specs, out_specs=P(STAGES), axis_names=set(STAGES), check_vma=False)
    def on_stage(modules: tuple[Decoder, Block], tables: Any, batch: Batch, count: Array) -> Any:
        ends, (tasks, kind_of, slides) = jax.tree.map(lambda x: x[0], (modules[0], tables))
        if HEAD in bf16:
            ends.head_options = dataclasses.replace(ends.head_options, recipe=None)
        own = {"ends": ends, "stack": modules[1], "kind_of": kind_of, "slides": slides, "count": count, "bf16": bf16}
        parts = batch.microbatches(schedule.microbatches)
        end = _Stage(config=config, schedule=schedule, kinds=kinds, batch=parts, trains=trains, **own).run(tasks)
        return (
            end.loss[None],
            end.balance,
            [x[None] for x in jax.tree.leaves(end.d_ends)],
            jax.tree.leaves(end.d_layers),
        )

    trained, back, modules = jax.vjp(staged, weights, has_aux=True)
    by_stage = jax.tree.map(lambda x: jax.reshard(x, P("pipeline")), (schedule.tasks, *(x[held] for x in tables)))
    losses, balance, *gradients = on_stage(modules, by_stage, over_replicas(batch), jnp.asarray(batch.count))
    uses = schedule.microbatches * len(losses) // stages
    results = losses.sum(), jax.tree.map(lambda x: by_layer(x, held) / uses, balance)
    if not trains:
        return results
    leaves, tree = jax.tree.flatten(trained)
    cast = (total.astype(x.dtype) for total, x in zip(itertools.chain(*gradients), leaves, strict=True))
    return results, back(jax.tree.unflatten(tree, cast))[0]


def _repeat(trips: Any, usually: np.ndarray, body: Callable[[Array, _Carry], _Carry], carry: _Carry) -> _Carry:
    """`usually` has the trips of the busiest stage at each tick, for `fp8jax.estimate`."""
    with jax.named_scope(f"trips[{usually.mean():.6f}]"):
        return lax.fori_loop(0, trips, body, carry)


def _put(stacks: Tree, index: Array, tree: Any) -> Tree:
    put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(put, stacks, tree)


def _sum(totals: Tree, tree: Any) -> Tree:
    return jax.tree.map(lambda total, x: total + x.astype(total.dtype), totals, tree)


def _added(totals: Tree, index: Array, tree: Any) -> Tree:
    def add(total: Array, x: Array) -> Array:
        into = total.at[index]
        return into.add(
            x.astype(total.dtype),
            mode="promise_in_bounds",
            unique_indices=True,
            out_sharding=jax.typeof(total).sharding.spec,
        )

    return jax.tree.map(add, totals, tree)


def _zeros(aval: Any, *stack: int) -> Array:
    return jnp.zeros((*stack, *aval.shape), aval.dtype, out_sharding=P(*[None] * len(stack), *aval.sharding.spec))
