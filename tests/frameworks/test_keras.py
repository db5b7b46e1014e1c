import os

import jax
import numpy as np
import pytest

import fp8jax
from tests.frameworks.recipes import documented, windows

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")


def built():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((32,), dtype="int32")
    x = keras.layers.Embedding(128, 64)(tokens)
    x += keras.layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)
    x += keras.layers.Dense(64)(keras.layers.Dense(128, "gelu")(keras.layers.LayerNormalization()(x)))
    model = keras.Model(tokens, keras.layers.Dense(128, "softmax")(x))
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    return model


def test_fit_ends_within_a_percent_and_the_model_still_saves(tmp_path):
    data, plain, ours = windows(0, 640, 32), built(), built()
    documented("use_fp8")(ours, "block")
    with jax.numpy_rank_promotion("allow"):
        losses = [
            model.fit(data[:, :-1], data[:, 1:], 16, 3, 0, shuffle=False).history["loss"] for model in (plain, ours)
        ]
        ours.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        np.testing.assert_array_equal(*(model.predict(data[:2, :-1], verbose=0) for model in (loaded, ours)))
        variables = (
            [v.value for v in of]
            for of in (ours.trainable_variables, ours.non_trainable_variables, ours.metrics_variables)
        )
        rows = fp8jax.explain(ours.compute_loss_and_updates, *variables, data[:2, :-1], data[:2, 1:], None)
    assert losses[0][-1] < 0.8 * losses[0][0]
    assert 0 < abs(losses[1][-1] / losses[0][-1] - 1) < 0.01
    assert sum(row.in_fp8 for row in rows) == 6
    assert "softmax" in rows[-1].why
