import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fp8jax_train.config.load import load_config
from fp8jax_train.data.batch import Batch
from fp8jax_train.models.decoder import kept_in_bf16, with_bf16
from fp8jax_train.models.layers.attention import rope_frequencies
from fp8jax_train.models.layers.vocabulary import cross_entropy
from fp8jax_train.models.weights import load_model, weight_reader
from fp8jax_train.parallel.mesh import RESIDUAL, VOCABULARY, make_mesh, one_device_mesh
from fp8jax_train.run.step import abstract_state
from tests.train import small


def llama_in_numpy(weights, model, tokens):
    """One sequence's logits in float64, a head at a time, with RoPE as a complex rotation."""

    def norm(x, gain):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + model.norm_epsilon) * gain

    def rope(x):
        half = model.head_dim // 2
        angles = np.arange(len(x))[:, None] / model.rope_theta ** (np.arange(half) / half)
        turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    x = weights["embedding"][tokens].astype(np.float64)
    for layer in range(model.layers):
        w = {name.split("/", 2)[2]: value for name, value in weights.items() if name.startswith(f"blocks/{layer}/")}
        qkv, heads = norm(x, w["qkv/scale"]) @ w["qkv/kernel"] + w.get("qkv/bias", 0), []
        for group in np.split(qkv, model.kv_heads, axis=1):
            *queries, key, value = np.split(group, group.shape[1] // model.head_dim, axis=1)
            for query in queries:
                odds = np.tril(np.exp(rope(query) @ rope(key).T / math.sqrt(model.head_dim)))
                heads.append(odds / odds.sum(1, keepdims=True) @ value)
        x = x + np.hstack(heads) @ w["out/kernel"]
        gate, up = (norm(x, w["mlp/scale"]) @ w["mlp/gate_up/kernel"][:, i] for i in range(2))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w["mlp/down/kernel"]
    return norm(x, weights["norm"]) @ weights.get("head", weights["embedding"]).T


def random_weights(model):
    width, attended, rng = model.width, model.heads * model.head_dim, np.random.default_rng(0)
    qkv_width = (model.heads + 2 * model.kv_heads) * model.head_dim
    block = {
        "qkv/scale": (width,),
        "qkv/kernel": (width, qkv_width),
        "out/kernel": (attended, width),
        "mlp/scale": (width,),
        "mlp/gate_up/kernel": (width, 2, model.mlp_width),
        "mlp/down/kernel": (model.mlp_width, width),
    } | ({"qkv/bias": (qkv_width,)} if model.qkv_bias else {})
    shapes = {f"blocks/{layer}/{name}": shape for layer in range(model.layers) for name, shape in block.items()}
    shapes |= {"embedding": (256, width), "norm": (width,)} | ({} if model.tie_embeddings else {"head": (256, width)})
    return {name: rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    "keys",
    [
        ("mesh.fsdp=1",),
        ("model.scan=true", "model.qkv_bias=true", "model.tie_embeddings=true", "mesh.fsdp=2", "mesh.tensor=2"),
    ],
)
def test_the_model_is_a_llama(keys):
    config = small.config("precision.recipe=bf16", "model.dtype=fp32", "model.layers=2", "model.head_dim=6", *keys)
    mesh = make_mesh(config, jax.devices("cpu")[: config.mesh.fsdp * config.mesh.tensor])
    weights, tokens = random_weights(config.model), np.random.default_rng(1).integers(0, 256, (2, 9))
    model = load_model(config, mesh, weights.get)
    with jax.set_mesh(mesh):
        batch = Batch(jnp.asarray(tokens))
        logits, loss = jax.jit(lambda model: (model(batch.tokens[:, :-1]), model.loss(batch)))(model)
    expected = np.stack([llama_in_numpy(weights, config.model, row[:-1]) for row in tokens])
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    picked = np.take_along_axis(expected, tokens[:, 1:, None], -1)[..., 0]
    assert float(loss) == pytest.approx((np.log(np.exp(expected).sum(-1)) - picked).mean(), rel=1e-5)
    np.testing.assert_array_equal(weight_reader(model)("blocks/1/out/kernel"), weights["blocks/1/out/kernel"])


def test_llama_3_stretches_only_long_wavelengths():
    expected = []
    for frequency in rope_frequencies(load_config("llama3-8b").model):
        wavelength = 2 * math.pi / frequency
        blend = (8192 / wavelength - 1) / 3
        between = (1 - blend) * frequency / 8 + blend * frequency
        expected.append(frequency if wavelength < 2048 else frequency / 8 if wavelength > 8192 else between)
    found = rope_frequencies(load_config("llama3-8b", ["model.rope_scaling.factor=8"]).model)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("chunk", [5, 1000])
def test_the_chunked_loss_has_the_gradients_of_the_whole_one(chunk):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(4, 6, 8)).astype(np.float32), rng.normal(size=(10, 8)).astype(np.float32)
    targets = rng.integers(0, 10, (4, 6))

    def whole(hidden, table):
        return 3 * optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets).mean()

    expected = jax.jit(jax.value_and_grad(whole, (0, 1)))(hidden, table)
    with jax.set_mesh(make_mesh(small.config("mesh.data=2", "mesh.tensor=2"), jax.devices("cpu"))):
        chunked = jax.value_and_grad(lambda *args: 3 * cross_entropy(*args, jnp.asarray(targets), chunk), (0, 1))
        found = jax.jit(chunked)(jax.device_put(hidden, RESIDUAL), jax.device_put(table, VOCABULARY))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_a_stack_is_cut_where_the_precision_changes():
    config = small.config("model.layers=7", "model.scan=true", "precision.keep_first=2", "precision.keep_last=1")
    mesh, names = one_device_mesh(), kept_in_bf16(config) | {"blocks/3/mlp/down"}
    with jax.set_mesh(mesh):
        cut = jax.eval_shape(lambda model: with_bf16(model, names), abstract_state(config, mesh).model)
    found = [(s.qkv.kernel.shape[0], s.qkv.recipe.uses_fp8, s.mlp.down.recipe.uses_fp8) for s in cut.stacks]
    assert found == [(2, False, False), (1, True, True), (1, True, False), (2, True, True), (1, False, False)]
