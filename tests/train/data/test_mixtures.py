"""Every token of these sources is its own number, so a batch shows where each sequence came from."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8jax_train.data.dataset import Dataset
from fp8jax_train.data.mixture import Mixture
from fp8jax_train.data.token_files import open_tokens
from fp8jax_train.data.windows import Corpus
from fp8jax_train.errors import UserError
from fp8jax_train.parallel.mesh import make_mesh, one_device_mesh
from tests.train import small

SIZE = 17 * 200


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for index, name in enumerate("abc"):
        np.save(folder / name, np.arange(SIZE) + index * SIZE)
    return {name: Corpus(name, [open_tokens(folder / f"{name}.npy", None, 3 * SIZE)], name) for name in "abc"}


def mixture(corpora, weights, *keys, **options):
    keys = (f"data.path=[{','.join(weights)}]", f"data.weights={list(weights.values())}", *keys)
    return Dataset([corpora[name] for name in weights], small.config(*keys), **options)


def rows(dataset, batches, mesh=None):
    return np.concatenate([dataset.batch(mesh or one_device_mesh(), index).tokens for index in batches])


def test_70_to_30_over_10000_sequences_and_the_same_from_any_step_on_any_mesh(corpora):
    def dataset():
        return mixture(corpora, {"a": 70, "b": 30}, "data.batch_size=40")

    every = rows(dataset(), range(250))
    assert np.bincount(every[:, 0] // SIZE).tolist() == [7000, 3000]
    wide = make_mesh(small.config("mesh.data=2"), jax.devices("cpu"))
    np.testing.assert_array_equal(rows(dataset(), range(123, 130), wide), every[123 * 40 : 130 * 40])


@given(st.lists(st.floats(1e-3, 1e3), min_size=3, max_size=3), st.integers(1, 9))
def test_each_source_has_its_share_at_every_step(corpora, weights, size):
    dataset = mixture(corpora, dict(zip("abc", weights, strict=True)), f"data.batch_size={size}")
    taken = np.cumsum(np.eye(3)[rows(dataset, range(12))[:, 0] // SIZE], axis=0)[size - 1 :: size]
    assert np.abs(taken - np.outer(np.arange(1, 13) * size, weights) / sum(weights)).max() < 2


@pytest.mark.parametrize("seed", range(8))
def test_many_sources_keep_their_shares_in_any_order(seed):
    rng = np.random.default_rng(seed)
    weights = [[1] * 20 + [80], rng.permutation(1.6 ** np.arange(12)), rng.lognormal(0, 2, 30)][min(seed, 2)]
    counts = np.array(list(map(Mixture(list(map(float, weights))).counts, range(200))))
    assert (np.diff(counts, axis=0) >= 0).all()
    assert counts.sum(axis=1).tolist() == list(range(200))
    assert np.abs(counts - np.outer(range(200), weights) / sum(weights)).max() < 1.7


def test_a_new_mixture_and_batch_size_go_on_where_each_source_stood(corpora):
    first = mixture(corpora, {"a": 1, "b": 1})
    second = mixture(corpora, {"c": 1, "a": 3}, "data.batch_size=4", places=first.places(10), start=10)
    third = mixture(corpora, {"b": 1}, places=second.places(20), start=20)
    seen = np.concatenate([rows(first, range(10)), rows(second, range(10, 20)), rows(third, range(20, 23))])
    for index, name in enumerate("ab"):
        own = seen[seen[:, 0] // SIZE == index]
        np.testing.assert_array_equal(own, rows(mixture(corpora, {name: 1}), range(9))[: len(own)])


def test_what_was_held_out_stays_held_out_under_another_length(corpora):
    first, mesh = mixture(corpora, {"a": 1}), one_device_mesh()
    held_out = np.concatenate([batch.tokens for batch in first.validation(mesh)["a"]])
    second = mixture(corpora, {"a": 1}, "data.seq_len=40", "data.val_batches=1", places=first.places(3), start=3)
    assert rows(second, range(3, 30)).max() < held_out.min()


def test_a_validation_set_of_its_own_is_padded_and_takes_nothing_from_training(corpora):
    keys = ("data.val_path=[b,c]", "data.batch_size=64", "data.val_batches=9")
    dataset = mixture(corpora, {"a": 1}, *keys, validation=[corpora["b"], corpora["c"]])
    assert len(np.unique(rows(dataset, range(4)))) == SIZE
    for name, batches in dataset.validation(one_device_mesh()).items():
        targets = np.concatenate([np.asarray(batch.tokens)[:, 1:][batch.counted] for batch in batches])
        np.testing.assert_array_equal(targets, np.load(corpora[name].files[0].path).reshape(-1, 17)[:, 1:].ravel())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("[1,0]", "gives b the weight 0"),
        ("[-1,1]", "gives a the weight -1"),
        ("[1,nan]", "gives b the weight nan"),
        ("[1]", "has 1 entries, and data.path 2"),
        ("[70%,30%]", r"such as \[70,30\]"),
    ],
)
def test_a_bad_weight_names_its_source(weights, message):
    with pytest.raises(UserError, match=message):
        small.config("data.path=[a,b]", f"data.weights={weights}")
