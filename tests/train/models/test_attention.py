from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8jax_train.data.batch import Batch
from fp8jax_train.errors import UserError
from fp8jax_train.models.costs import flops_per_token
from fp8jax_train.models.decoder import Decoder
from fp8jax_train.models.layers import attention
from fp8jax_train.models.weights import load_model, weight_reader
from fp8jax_train.parallel.mesh import TOKENS, make_mesh
from tests.train import small

GEMMA = ("model.block=gemma3", "model.layers=2", "model.window=5", "model.full_layers=[1]", "model.rope_local_theta=20")
EXACT = ("precision.recipe=bf16", "model.dtype=fp32", "data.batch_size=2")
ROWS = np.random.default_rng(0).integers(0, 256, (2, 17))
NAMES = (
    "blocks/0/q_norm/scale",
    "blocks/1/k_norm/scale",
    "blocks/0/qkv/kernel",
    "blocks/1/mlp_norm/scale",
    "embedding",
)


def loss_and_gradients(config, devices, read, batch):
    mesh = make_mesh(config, jax.devices("cpu")[:devices])
    model = load_model(config, mesh, read)
    with jax.set_mesh(mesh):
        loss, gradients = jax.jit(jax.value_and_grad(Decoder.loss))(model, jax.device_put(batch, TOKENS))
        return [loss, *map(weight_reader(gradients), NAMES)]


@pytest.fixture(scope="module")
def on_one_device():
    config = small.config(*GEMMA, *EXACT)
    with jax.set_mesh(make_mesh(config, jax.devices("cpu")[:1])):
        weights = weight_reader(jax.device_get(jax.jit(lambda: Decoder(config, jax.random.key(0)))()))
    return weights, loss_and_gradients(config, 1, weights, Batch(ROWS))


@pytest.mark.parametrize("max_scores", [attention.MAX_SCORES, 64])
def test_windows_and_norms_are_the_same_scanned_masked_and_split(max_scores, on_one_device, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SCORES", max_scores)
    config = small.config(*GEMMA, *EXACT, "model.scan=true", "model.remat=gemms", "mesh.context=2", "mesh.tensor=2")
    pieces = np.concatenate([ROWS[:, :9], ROWS[:, 8:]])
    weights, expected = on_one_device
    found = loss_and_gradients(config, 4, weights, Batch(pieces, None, np.zeros((4, 8), np.int32), pieces=2))
    for ours, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-4 * float(jnp.abs(exact).max()))


def test_a_window_counts_only_the_scores_that_it_keeps():
    def flops(*keys):
        return flops_per_token(small.config(*keys).model, 1024)

    hidden = np.tril(np.ones((1024, 1024)), -128).sum() / 1024
    assert flops() - flops("model.window=128") == pytest.approx(3 * 2 * 2 * hidden * 32, rel=2e-3)


@pytest.mark.parametrize(
    "keys", [["full_layers=[0]"], ["window=4", "full_layers=[-1]"], ["query_scalar=8"], ["window=0"]]
)
def test_keys_that_would_do_nothing_are_refused(keys):
    with pytest.raises(UserError, match=keys[-1].partition("=")[0]):
        small.config(*(f"model.{key}" for key in keys))


@pytest.mark.parametrize(
    ("kind", "capability", "key", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", "model.head_dim=256", "cudnn"),
        ("NVIDIA A100-SXM4-80GB", "8.0", "model.head_dim=128", "cudnn"),
        ("NVIDIA A100-SXM4-80GB", "8.0", "model.head_dim=256", "up to 128"),
        ("NVIDIA H100 80GB HBM3", "9.0", "model.head_dim=12", "a multiple of 8"),
        ("NVIDIA H100 80GB HBM3", "9.0", "model.dtype=fp32", "model.dtype=bf16"),
        ("NVIDIA GeForce RTX 2080 Ti", "7.5", "model.head_dim=64", "from Ampere on"),
        ("AMD Instinct MI300X", "gfx942", "model.head_dim=64", "an NVIDIA GPU"),
    ],
)
def test_cudnn_is_chosen_only_where_it_runs(monkeypatch, kind, capability, key, expected):
    auto, by_name = (small.config(key, f"model.attention={name}").model for name in ("auto", "cudnn"))
    mesh = SimpleNamespace(abstract_device=SimpleNamespace(device_kind=kind))
    monkeypatch.setattr(jax.sharding, "get_abstract_mesh", lambda: mesh)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
    monkeypatch.setattr(attention.jax_private, "has_cudnn", lambda: True)
    assert attention.implementation(auto) == ("cudnn" if expected == "cudnn" else "xla")
    if expected != "cudnn":
        with pytest.raises(UserError, match=expected):
            attention.implementation(by_name)


@pytest.mark.parametrize(("length", "is_masked"), [(1, False), (7, True), (8, True)])
def test_cudnn_gets_only_lengths_that_it_takes(monkeypatch, length, is_masked):
    plain, lengths = attention._attention, []

    def on_xla(queries, *operands, implementation, **options):
        lengths.append(queries.shape[1])
        return plain(queries, *operands, **options)

    monkeypatch.setattr(attention, "_attention", on_xla)
    operands = np.random.default_rng(0).normal(size=(3, 1, length, 2, 8)).astype(np.float32)
    documents = np.arange(length)[None] // 4 if is_masked else None
    found = jax.jit(lambda: attention.cudnn_attention(*operands, documents, window=3))()
    np.testing.assert_allclose(found, jax.jit(lambda: plain(*operands, documents, 3))(), atol=1e-6)
    assert lengths == [length + length % 2]
