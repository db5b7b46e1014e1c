import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax._ops.moe import experts
from fp8jax._ops.moe.dispatch import Dispatcher
from fp8jax._ops.moe.exchange import pieces_of
from fp8jax._ops.moe.route import by_device, by_expert
from fp8jax._perf.program import program_of
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import error, gaussian

X, DY = gaussian(0, 8, 24, 128), gaussian(1, 8, 24, 128)
AXES = ("expert",)


def layer_of(recipe, top_k, crowded):
    """If `crowded`, every token chooses the first experts."""
    layer = fp8jax.nnx.MoE(
        128, 128, 32, top_k, balance_bias=True, health=recipe != "bf16", recipe=recipe, rngs=nnx.Rngs(0)
    )
    layer.router_bias[:4] = 10 * crowded
    return layer


def gradients(layer):
    graph, weights, rest = nnx.split(layer, fp8jax.nnx.trainable, ...)

    def loss(weights, x):
        y = nnx.merge(graph, weights, rest, copy=True)(x)
        return (y * DY).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True)), weights


def values(layer, x):
    run, weights = gradients(layer)
    (d_weights, dx), y = run(weights, x)
    return [*jax.tree.leaves(nnx.filter_state(d_weights, nnx.Param)), dx, y]


def shard(layer, of_x):
    nnx.update(
        layer,
        jax.tree.map(lambda w: jax.device_put(w, P(AXES if len(w) == 32 and w.ndim > 2 else None)), nnx.state(layer)),
    )
    return jax.device_put(X, of_x)


@pytest.mark.parametrize(
    ("ways", "top_k", "recipe", "crowded", "kind", "of_x"),
    [
        (8, 2, "bf16", True, AxisType.Explicit, P(AXES)),  # all-to-all
        (4, 4, "bf16", True, AxisType.Explicit, P(("fsdp", "expert"))),  # gather
        (4, 2, "bf16", True, AxisType.Explicit, P("fsdp")),  # Every device has the tokens.
        (4, 2, "bf16", False, AxisType.Auto, P("fsdp")),
        (8, 2, "block", True, AxisType.Explicit, P(AXES)),
        (4, 2, "delayed", False, AxisType.Explicit, P(("fsdp", "expert"))),
        (8, 4, "current", True, AxisType.Auto, P(AXES)),
    ],
)
def test_no_token_is_dropped_and_the_results_are_one_devices(ways, top_k, recipe, crowded, kind, of_x):
    expected, layer = values(layer_of("bf16", top_k, crowded), X), layer_of(recipe, top_k, crowded)
    with jax.set_mesh(explicit_mesh(kind, fsdp=8 // ways, expert=ways)):
        found = values(layer, shard(layer, of_x))
    assert max(map(error, found, expected)) < (1e-5 if recipe == "bf16" else 0.12)


@pytest.mark.parametrize(("ways", "top_k", "recipe"), [(8, 2, "bf16"), (4, 4, "bf16"), (4, 4, "delayed")])
def test_two_pieces_give_the_results_of_one(ways, top_k, recipe, monkeypatch):
    expected, layer, asked = values(layer_of("bf16", top_k, True), X), layer_of(recipe, top_k, True), []
    monkeypatch.setattr(experts, "pieces_of", lambda *_: asked.append(2) or 2)
    with jax.set_mesh(explicit_mesh(data=8 // ways, expert=ways)):
        found = values(layer, shard(layer, P(("data", "expert"))))
    assert asked
    assert max(map(error, found, expected)) < (1e-5 if recipe == "bf16" else 0.12)


@pytest.mark.parametrize(("tokens", "stages", "pieces"), [(32768, 1, 2), (32768, 2, 1), (32767, 1, 1), (256, 1, 1)])
def test_tokens_go_in_pieces_where_that_hides_more_than_it_costs(tokens, stages, pieces):
    sizes = {"pipeline": stages, "expert": 8}
    whole = Dispatcher.of(sizes, AXES, AXES, experts=16, tokens=tokens, top_k=8, width=2048)
    assert pieces_of(sizes, whole, tokens, 16 * 3 * 2048 * 768, ()) == pieces


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_tokens_go_out_in_fp8_to_their_experts_alone_and_no_weight_moves(kind):
    layer = layer_of("block", 2, False)
    with jax.set_mesh(explicit_mesh(kind, expert=8)):
        x = shard(layer, P(AXES))
        run, weights = gradients(layer)
        moved = program_of(run.lower(weights, x).compile().as_text()).collectives
    of_tokens = sum(count * each.received for each, count in moved.items() if each.kind == "all-to-all")
    assert 1 < of_tokens / (24 * 2 * 128 * (1 + 4 + 1 + 4)) < 1.5
    assert max(each.bytes for each in moved) < 4 * 128 * 128  # the down kernels of one device, in FP8


@pytest.mark.parametrize("ways", [2, 4, 8, 16, 32, 64, 128])
@pytest.mark.parametrize("top_k", [1, 2, 8])
def test_buffers_hold_at_most_twice_the_even_load(ways, top_k):
    of = Dispatcher.of({"expert": ways}, AXES, AXES, experts=128 // ways, tokens=4096, top_k=top_k, width=2048)
    assert of.most_rows <= 2 * 4096 * top_k
    assert (ways * of.capacity or ways * 4096) <= 2 * 4096 * top_k
    assert top_k < 8 or bool(of.capacity) == (ways > 16)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 8), min_size=24, max_size=24))
def test_each_choice_has_its_place_in_exactly_one_round(choices):
    """Expert 8 stands for none."""
    chosen = jnp.array(choices).reshape(12, 2)
    ways = {
        "sent": (lambda round: by_device(chosen // 2, 4, 3, round), chosen < 8),
        "taken": (lambda round: by_expert(chosen, 2, 4, 5, round), (chosen >= 2) & (chosen < 6)),
    }
    for route, wanted in ways.values():
        seen = np.zeros(24, int)
        for places, *_ in map(route, range(int(route(0)[-1]))):
            rows = np.flatnonzero(places.choices < 24)
            np.testing.assert_array_equal(places.slots.ravel()[places.choices[rows]], rows)
            assert (places.slots < len(places.choices)).sum() == len(rows)
            np.add.at(seen, np.asarray(places.choices)[rows], 1)
        np.testing.assert_array_equal(seen, wanted.ravel())
