"""z-loss, the FP8 head, document masks and context parallelism, each against the plain computation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fp8jax
from fp8jax_train.config import PrecisionConfig
from fp8jax_train.data.batch import Batch
from fp8jax_train.models.decoder import HEAD, with_bf16
from fp8jax_train.models.layers.vocabulary import Head, cross_entropy
from fp8jax_train.models.weights import abstract_model
from fp8jax_train.parallel.mesh import RESIDUAL, VOCABULARY, make_mesh, one_device_mesh
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(("head", "error"), [("bf16", 1e-5), ("delayed", 0.08), ("rowwise", 0.08), ("block", 0.08)])
def test_the_head_with_shares_and_z_loss(head, error):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(4, 10, 32)).astype("f"), rng.normal(0, 0.1, size=(96, 32)).astype("f")
    targets, shares = rng.integers(0, 96, (4, 10)), (rng.random((4, 10)) > 0.3).astype("f") / 28

    def whole(hidden, table):
        logits = hidden @ table.T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return (shares * (losses + 0.1 * jax.nn.logsumexp(logits, -1) ** 2)).sum()

    def chunked(hidden, table):
        options = Head(PrecisionConfig(head=head).build_head_recipe(), z_loss=0.1)
        return cross_entropy(hidden, table, jnp.asarray(targets), 7, jnp.asarray(shares), options)

    expected = jax.jit(jax.value_and_grad(whole, (0, 1)))(hidden, table)
    with jax.set_mesh(make_mesh(small.config("mesh.tensor=2"), jax.devices("cpu")[:4])):
        arguments = jax.device_put(hidden, RESIDUAL), jax.device_put(table, VOCABULARY)
        found = jax.jit(jax.value_and_grad(chunked, (0, 1)))(*arguments)
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), *jax.device_get((found, expected)))
    assert error / 100 * (head != "bf16") <= max(jax.tree.leaves(errors)) < error


def test_the_guard_can_take_the_head_out_of_fp8():
    mesh, tokens = one_device_mesh(), np.zeros((2, 9), np.int32)
    model = abstract_model(small.config("precision.head=rowwise"), mesh)

    def recipes(*bf16):
        with jax.set_mesh(mesh):
            return [
                row.recipe
                for row in fp8jax.explain(lambda of: with_bf16(of, bf16).loss(Batch(jnp.array(tokens))), model)
            ]

    assert "rowwise" in recipes()
    assert "rowwise" not in recipes(HEAD)
