"""The state that a run carries, and the compiled steps. Nothing here reads a file."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

import fp8jax
from fp8jax._transforms.squared_norm import with_squared_norm

from ..config import Config
from ..data.batch import Batch
from ..models.decoder import (
    Decoder,
    fp8_parts,
    kept_in_bf16,
    kernel_amaxes,
    with_balanced_biases,
    with_bf16,
    with_kernel_amaxes,
    with_prepared_weights,
)
from ..models.layers.block import Balance, Block
from ..models.lora import trained, with_adapters
from ..models.weights import abstract_model, is_matrix
from ..parallel.mesh import STAGES, TOKENS, abstract_on, make_mesh, over_replicas, tokens_spec
from ..parallel.stages import spread
from ..pipeline.loop import pipeline_options, pipelined
from .optimizer import learning_rate, make_optimizer


class TrainState(NamedTuple):
    model: Decoder
    optimizer: optax.OptState
    # Set by a step that was not finite. The step after it is already running, and must change nothing either.
    halted: jax.Array
    kernel_amaxes: list[jax.Array]  # The optimizer's pass finds them. A checkpoint need not hold them.


class StepOutput(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array
    learning_rate: jax.Array
    health: jax.Array | None  # [projections, (input, weight, gradient), (amax, saturated, flushed, nonfinite)]
    balance: Balance | None = None


def _jit_on(mesh: Mesh, function: Callable[..., Any], **options: Any) -> Any:
    """`function` under `jax.jit`, traced on `mesh` whatever mesh the caller has set."""

    @functools.wraps(function)
    def traced(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*args)

    return jax.jit(traced, **options)


def amaxes_of(config: Config, model: Decoder) -> list[jax.Array]:
    """Microbatches share one cast, which finds its own amax."""
    return kernel_amaxes(model) if config.optim.microbatches == 1 else []


def _start(config: Config, model: Decoder) -> TrainState:
    optimizer = make_optimizer(config).init(nnx.state(model, trained(config)))
    return TrainState(model=model, optimizer=optimizer, halted=jnp.array(False), kernel_amaxes=amaxes_of(config, model))


def abstract_state(config: Config, mesh: Mesh) -> TrainState:
    return abstract_on(mesh, lambda: _start(config, with_adapters(config, spread(Decoder(config, jax.random.key(0))))))


def initial_state(config: Config, mesh: Mesh, model: Decoder | None = None) -> TrainState:
    """The state before step 1, around `model` or random weights. Each device makes only its own shards."""
    with jax.set_mesh(mesh):
        if model is None:
            model = jax.jit(lambda seed: spread(Decoder(config, jax.random.key(seed))))(jnp.uint32(config.seed))
        if config.lora.rank:
            model = jax.jit(functools.partial(with_adapters, config))(model)
        return jax.jit(functools.partial(_start, config), donate_argnums=0)(model)


def _summed_over_replicas(function: Callable[..., Any], model: Decoder, batch: Batch, dtype: Any = None) -> Any:
    """The sum of `function(model, rows, count)` over the replicas' rows, where `count` is the whole batch's.

    The sums of matrices travel in `dtype`, if one is given.
    """
    if "replica" not in jax.sharding.get_abstract_mesh().shape:
        return function(model, batch, batch.count)

    def summed(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        return jax.lax.psum(x.astype(dtype) if dtype and is_matrix(path) else x, "replica").astype(x.dtype)

    @jax.shard_map(
        in_specs=(jax.P(), jax.P("replica"), jax.P()), out_specs=jax.P(), axis_names=set(STAGES), check_vma=False
    )
    def on_replica(*args: Any) -> Any:
        return jax.tree.map_with_path(summed, function(*args))

    return on_replica(model, over_replicas(batch), jnp.asarray(batch.count))


def _loss_and_gradients(config: Config, model: Decoder, batch: Batch, bf16: Collection[str]) -> tuple[Any, Any]:
    """The loss and the blocks' `Balance`, and the gradients of the loss plus the weighted balance loss."""
    batch = batch.with_weighted_presence()
    if config.mesh.pipeline > 1:
        return pipelined(config, model, batch, bf16)
    parts = config.optim.microbatches * jax.sharding.get_abstract_mesh().shape.get("replica", 1)
    of_replica = functools.partial(_over_microbatches, config, bf16, parts)
    return _summed_over_replicas(of_replica, model, batch, config.precision.build_recipe().reduction_dtype)


def _over_microbatches(
    config: Config, bf16: Collection[str], parts: int, model: Decoder, batch: Batch, count: jax.Array | int
) -> tuple[Any, Any]:
    """The share of `batch` in a step of so many microbatches in all, and so many targets that count."""
    trainable = trained(config), fp8jax.nnx.Scales
    graph, weights, *fixed = nnx.split(model, trainable, ...)

    def cut_by_precision(weights: nnx.State) -> Decoder:
        return with_bf16(nnx.merge(graph, weights, *fixed), bf16)

    def objective(model: Decoder, part: Batch) -> tuple[jax.Array, Any]:
        result = model.loss_and_balance(part, config.optim.z_loss, None if parts == 1 else count / parts)
        loss, balance = result if parts == 1 else jax.tree.map(lambda x: x / parts, result)
        return loss if balance is None else loss + config.optim.balance_loss * balance.loss.mean(), (loss, balance)

    if parts == 1:
        return jax.grad(lambda of: objective(cut_by_precision(of), batch), has_aux=True)(weights)[::-1]

    # Cutting a stack is linear, so its transpose joins the pieces' gradients once, after the loop.
    _, join = jax.vjp(lambda of: nnx.state(cut_by_precision(of), trainable), weights)
    prepared = cut_by_precision(weights)
    prepared = prepared if config.lora.rank else with_prepared_weights(prepared)
    prepared_graph, pieces, *quantized = nnx.split(prepared, trainable, ...)

    def accumulate(total: Any, microbatch: Batch) -> tuple[Any, Any]:
        def of_pieces(pieces: nnx.State) -> tuple[jax.Array, Any]:
            return objective(nnx.merge(prepared_graph, pieces, *quantized), microbatch)

        return fp8jax.accumulate(jax.grad(of_pieces, has_aux=True), has_aux=True)(total, pieces)

    zeros, microbatches = optax.tree.zeros_like(pieces, jnp.float32), batch.microbatches(config.optim.microbatches)
    gradients, losses = jax.lax.scan(accumulate, zeros, microbatches)
    return jax.tree.map(lambda x: x.sum(0), losses), join(optax.tree.cast_like(gradients, pieces))[0]


def _health(gradients: Decoder) -> jax.Array:
    def tallies(block: Block) -> jax.Array:
        stacked = jnp.stack([block.projection(name).fp8_scales[...] for name in fp8_parts(block)], axis=-3)
        return stacked.reshape(-1, *stacked.shape[-2:])

    of_all_layers = jnp.concatenate([tallies(block) for block in (*gradients.blocks, *gradients.stacks)])
    (health,) = fp8jax.health({"fp8_scales": of_all_layers}).values()
    return jnp.stack(health, axis=-1)


def _updated(
    config: Config, start: int, state: TrainState, loss: jax.Array, gradients: nnx.State, squares: jax.Array | None
) -> tuple[TrainState, jax.Array, jax.Array | None]:
    """The next state, the gradient's norm and the health."""
    graph, weights, *others = nnx.split(state.model, trained(config), fp8jax.nnx.Scales, ...)
    scales, fixed = others
    tallies, gradients = nnx.split_state(optax.tree.cast(gradients, jnp.float32), fp8jax.nnx.Scales, ...)
    health = _health(nnx.merge(graph, gradients, tallies, fixed)) if config.tracks_health else None
    grad_norm, halted = optax.tree.norm(gradients) if squares is None else jnp.sqrt(squares), state.halted
    updates, optimizer = make_optimizer(config, start, grad_norm).update(gradients, state.optimizer, weights)
    new = optax.apply_updates(weights, updates), optimizer
    if config.guard.enabled:
        # A finite norm means that every gradient is finite, so `skip_nonfinite` need not check each again.
        halted |= ~jnp.isfinite(loss + grad_norm)
        new = jax.tree.map(functools.partial(jnp.where, halted), (weights, state.optimizer), new)
        tallies = jax.tree.map(lambda tally: jnp.where(halted, 0, tally), tallies)  # Zeros leave the history as it is.
    model = nnx.merge(graph, new[0], fp8jax.update_state(scales, tallies), fixed)
    return (
        TrainState(model=model, optimizer=new[1], halted=halted, kernel_amaxes=amaxes_of(config, model)),
        grad_norm,
        health,
    )


def make_train_step(config: Config, mesh: Mesh, bf16: Collection[str] | None = None, start: int = 0) -> Any:
    """The jitted `(state, batch) -> (state, StepOutput)`. It donates the state.

    `bf16` names layers that leave FP8. The learning rate's schedule begins after `start` updates.
    """
    kept = kept_in_bf16(config) if bf16 is None else bf16
    # A GEMM gives a whole gradient only if neither microbatches nor other devices add to it.
    is_whole = config.optim.microbatches == 1 and mesh.size == mesh.shape["tensor"] and not config.lora.rank
    has_kernels = mesh.devices.flat[0].platform == "gpu" or config.precision.backend == "mosaic"
    gemms_find_the_norm = is_whole and has_kernels and config.precision.recipe != "bf16"

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, StepOutput]:
        model = with_kernel_amaxes(state.model, state.kernel_amaxes) if state.kernel_amaxes else state.model
        if gemms_find_the_norm:  # The tallies are among the gradients, and too small to change the norm.
            (gradients, (loss, balance)), squares = with_squared_norm(
                lambda model, batch: _loss_and_gradients(config, model, batch, kept)[::-1], model, batch
            )
        else:
            ((loss, balance), gradients), squares = _loss_and_gradients(config, model, batch, kept), None
        (_, updates_so_far), *_ = optax.tree.get_all_with_path(state.optimizer, "count")
        rate = jnp.asarray(learning_rate(config, start)(updates_so_far))
        state, grad_norm, health = _updated(config, start, state, loss, gradients, squares)
        if config.model.balance_bias and not config.lora.rank:
            bias_rate = jnp.where(state.halted, 0, config.optim.bias_rate)
            state = state._replace(model=with_balanced_biases(state.model, balance.load, bias_rate))
        return state, StepOutput(loss=loss, grad_norm=grad_norm, learning_rate=rate, health=health, balance=balance)

    options: dict[str, Any] = fp8jax.compiler_options(mesh)
    options |= pipeline_options(config) if options and config.mesh.pipeline > 1 else {}
    return _jit_on(mesh, train_step, donate_argnums=0, compiler_options=options or None)


def make_eval_step(config: Config, mesh: Mesh, bf16: Collection[str]) -> Any:
    """The jitted `(model, batch) -> (mean loss, targets that count)`. It changes no scale state."""

    def summed(model: Decoder, batch: Batch, count: jax.Array | int) -> jax.Array:
        loss = functools.partial(with_bf16(model, bf16).loss, count=count)
        return jax.lax.map(loss, batch.microbatches(config.optim.microbatches)).sum()

    def eval_step(model: Decoder, batch: Batch) -> tuple[jax.Array, Any]:
        if config.mesh.pipeline > 1:
            return pipelined(config, model, batch, bf16, trains=False)[0], batch.count
        return _summed_over_replicas(summed, model, batch), batch.count

    return _jit_on(mesh, eval_step)


def backends(config: Config, mesh: Mesh) -> dict[str, str]:
    """Each backend that the FP8 projections run on, and why. One block's forward pass is traced for it."""
    one_layer = dataclasses.replace(
        config, model=dataclasses.replace(config.model, layers=1, dense_layers=0, remat="none")
    )
    pieces = config.mesh.context
    shape = (
        config.data.batch_size * pieces // config.optim.microbatches // mesh.shape.get("replica", 1),
        config.data.seq_len // pieces,
    )
    tokens = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, TOKENS))
    rows = fp8jax.explain(_jit_on(mesh, Decoder.hidden), abstract_model(one_layer, mesh), tokens)
    return {row.backend: row.why for row in rows if row.recipe is not None}


def abstract_step(config: Config, devices: Sequence[jax.Device]) -> tuple[Any, tuple[TrainState, Batch]]:
    """The train step and its arguments as shapes: `step.lower(*arguments).compile()` needs no data or real device."""
    mesh, pieces, masked = make_mesh(config, devices), config.mesh.context, config.data.mask_documents

    def rows(dtype: Any, extra: int = 0) -> Any:
        shape = (config.data.batch_size * pieces, config.data.seq_len // pieces + extra)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, tokens_spec(mesh)))

    masks = {"counted": rows(bool), "documents": rows(jnp.int32)} if masked else {}
    masks |= {"presence": rows(bool)} if masked and config.model.experts else {}
    batch = Batch(tokens=rows(jnp.int32, 1), **masks, pieces=pieces)
    return make_train_step(config, mesh), (abstract_state(config, mesh), batch)
