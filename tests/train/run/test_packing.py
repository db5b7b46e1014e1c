"""Sequences that hold several documents, and sequences that lie on several devices."""

import json

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from fp8jax_train.data.batch import Batch
from fp8jax_train.data.cache import token_files
from fp8jax_train.data.dataset import Dataset
from fp8jax_train.data.tokenizer import Tokenizer
from fp8jax_train.data.windows import Corpus
from fp8jax_train.errors import UserError
from fp8jax_train.parallel.mesh import make_mesh, mesh_shape, one_device_mesh
from fp8jax_train.run.step import initial_state, make_train_step
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

EXACT = ("precision.recipe=bf16", "model.dtype=fp32")


def dataset(folder, config):
    rng = np.random.default_rng(0)
    texts = ("".join(rng.choice(list("abcdef"), rng.integers(1, 12))) for _ in range(200))
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return Dataset([Corpus("a", token_files([folder / "a.jsonl"], config, Tokenizer(), folder / "cache"))], config)


@pytest.mark.parametrize("max_scores", [2**26, 512], ids=["whole", "in_pieces"])
def test_a_packed_batch_has_the_loss_and_gradients_of_its_documents(tmp_path, monkeypatch, max_scores):
    monkeypatch.setattr("fp8jax_train.models.layers.attention.MAX_SCORES", max_scores)
    config, mesh = small.config(*EXACT, "data.mask_documents=true", "data.batch_size=2"), one_device_mesh()
    packed, model = dataset(tmp_path, config).batch(mesh, 0), initial_state(config, mesh).model
    documents = [part for row in np.asarray(packed.tokens) for part in np.split(row, np.flatnonzero(row == 10) + 1)]
    assert len(documents) > 4
    # Each alone in a row, from position 0. Causal attention hides the padding after it.
    tokens = np.array([np.pad(part, (0, 17 - len(part))) for part in documents])
    alone = Batch(tokens, np.array([np.arange(1, 17) < len(part) for part in documents]))
    with jax.set_mesh(mesh):
        found, expected = map(
            nnx.jit(nnx.value_and_grad(lambda of, batch: of.loss(batch))), [model] * 2, (packed, alone)
        )
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-4, atol=1e-7)


def curve(folder, devices, *keys):
    config = small.config("data.batch_size=4", "data.seq_len=32", *keys)
    mesh = make_mesh(config, jax.devices("cpu")[:devices])
    batches, step, state = dataset(folder, config), make_train_step(config, mesh), initial_state(config, mesh)
    found = []
    for index in range(4):
        state, output = step(state, batches.batch(mesh, index))
        found.append((float(output.loss), float(output.grad_norm)))
    return np.array(found)


@pytest.mark.parametrize(
    ("keys", "devices", "others", "tolerance"),
    [
        ((*EXACT, "data.mask_documents=true"), 8, ("optim.microbatches=2", "model.scan=true"), 1e-4),
        (("precision.recipe=current",), 8, ("mesh.tensor=2",), 1e-2),
    ],
    ids=["exact", "fp8"],
)
def test_context_parallelism_follows_one_device(tmp_path, keys, devices, others, tolerance):
    found = curve(tmp_path, devices, *keys, *others, "mesh.context=4")
    np.testing.assert_allclose(found, curve(tmp_path, 1, *keys), rtol=tolerance)


def test_a_context_that_does_not_divide_the_sequence_is_refused():
    with pytest.raises(UserError, match=r"mesh\.context=4 does not divide data\.seq_len=18"):
        mesh_shape(small.config("mesh.context=4", "data.seq_len=18"), 8)
