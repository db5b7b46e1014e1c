"""Work that is too small for the GEMMs to hide what goes on around them."""

import flax.linen
import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Format

import fp8jax
from benchmarks import traffic
from benchmarks.gpu import sizes
from benchmarks.gpu.decoding import frozen_block
from pallas_kernels import h100
from tests.pallas_kernels.backends import on_an_h100


@on_an_h100
def test_decoding_reads_each_frozen_weight_once_and_pads_no_activation():
    model, mesh = sizes.Llama(512, 4, 2, 256), h100.mesh()
    whole = jax.NamedSharding(mesh, jax.P())

    def abstract(x):
        layout = x.format.layout
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=Format(type(layout)(layout.major_to_minor), whole))

    block, x = jax.tree.map(abstract, (frozen_block(model, "current"), jnp.ones((1, model.width), jnp.bfloat16)))
    with jax.set_mesh(mesh):
        kernels = list(traffic.kernels(jax.jit(lambda block, x: block(x, x)).lower(block, x).compile().as_text()))
    assert [kernel.kind for kernel in kernels].count("gemm") == 4
    assert max(kernel.read + kernel.written for kernel in kernels if kernel.kind != "gemm") < 2**14
    assert len(kernels) <= 17, kernels


@on_an_h100
def test_the_scale_updates_of_a_whole_model_take_a_few_launches():
    states = [fp8jax.init_state("delayed")] * 64
    text = h100.lower(fp8jax.update_state, states, states, donate_argnums=0).compile().as_text()
    assert len(list(traffic.kernels(text))) <= 6


@on_an_h100
def test_layers_share_the_launches_that_read_their_history_and_write_their_tallies():
    def launches_of_xla(layers):
        def passes(x, weights, states):
            def forward(x, weights, states):
                for w, state in zip(weights, states, strict=True):
                    x = fp8jax.matmul(x, w, recipe="delayed", state=state, backend="mosaic")
                return x

            y, pull = jax.vjp(forward, x, weights, states)
            return pull(y)

        x, state = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16), fp8jax.init_state("delayed")
        text = h100.lower(passes, x, [x] * layers, [state] * layers).compile().as_text()
        return [kernel.name for kernel in traffic.kernels(text) if not kernel.name.startswith("fp8_")]

    assert len(launches_of_xla(2)) == len(launches_of_xla(1)) == 2


def test_freezing_again_gives_a_copied_kernel_its_layout_back():
    def copied(tree):
        return jax.tree.map(jnp.copy, jax.device_put(tree, jax.devices()[0]))

    layer = copied(nnx.LinearGeneral(4, (2, 3), rngs=nnx.Rngs(0)))
    dense, x = flax.linen.DenseGeneral((2, 3)), jnp.ones((1, 4))
    variables = copied(dense.init(jax.random.key(0), x))
    for _ in range(2):
        fp8jax.nnx.freeze(layer)
        dense, variables, _ = fp8jax.linen.freeze(dense, variables, x)
        for data in (layer.frozen_kernel.data, variables["fp8_frozen"]["kernel_data"]):
            assert data.format.layout.major_to_minor == (1, 2, 0)
        layer, variables = copied((layer, variables))


@on_an_h100
def test_a_batched_product_is_one_launch_for_each_gemm_and_cast():
    def passes(x, w, dy):
        y, pull = jax.vjp(lambda x, w: fp8jax.einsum("emk,ekn->emn", x, w, recipe="block"), x, w)
        return y, pull(dy)

    x = jax.ShapeDtypeStruct((8, 256, 256), jnp.bfloat16)
    names = [kernel.name for kernel in traffic.kernels(h100.lower(passes, x, x, x).compile().as_text())]
    assert sorted(name.split("_")[1] for name in names if name.startswith("fp8_")) == ["gemm"] * 3 + ["quantize"] * 3
    assert "while" not in names
