"""Every key and tensor of a folder comes back from an export, is named as unused, or is refused by name."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from fp8jax_train.hf.architecture import describe, read_architecture
from fp8jax_train.run.sources import open_source
from tests.train.hf.folders import (
    DTYPES,
    FAMILIES,
    LLAMA3_ROPE,
    ONE_WINDOW,
    byte_windows,
    config_of,
    dequantized,
    edit_config,
    is_projection,
    make_folder,
    reference_logits,
    run,
    tensors_of,
)

DOWN = "model.layers.0.mlp.down_proj"
ROPES = [
    None,
    {"type": "linear", "factor": 3.0},
    {"rope_type": "llama3", **LLAMA3_ROPE},
    FAMILIES["qwen3"]["rope_scaling"],
]
FOREIGN_KEYS = {"attention_dropout": 0.1, "logit_scale": 0.5, "residual_multiplier": 0.22}
FOREIGN_TENSORS = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.k_scale"]


def random_config(rng):
    kv_heads = rng.randint(1, 2)
    return FAMILIES[rng.choice(sorted(FAMILIES))] | {
        "hidden_size": 32,
        "intermediate_size": rng.choice([32, 48]),
        "num_hidden_layers": rng.randint(1, 3),
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * rng.choice([1, 2]),
        "head_dim": 16,
        "rms_norm_eps": rng.choice([1e-2, 1e-6]),
        "rope_theta": rng.choice([100.0, 1e6]),
        "rope_scaling": rng.choice(ROPES),
        "tie_word_embeddings": rng.random() < 0.5,
        "eos_token_id": rng.choice([3, [4, 5]]),
    }


@pytest.mark.parametrize("seed", range(32))
def test_import_export_import(seed, tmp_path, capsys):
    rng, tokens = random.Random(seed), byte_windows(1, 15)[0]
    keys, extra = rng.sample(sorted(FOREIGN_KEYS), rng.randint(0, 2)), rng.sample(FOREIGN_TENSORS, rng.randint(0, 2))
    source = make_folder(
        tmp_path / "source",
        lambda tensors: tensors.update(dict.fromkeys(extra, np.ones(1, np.float32))),
        rng.randint(1, 3),
        **random_config(rng) | {key: FOREIGN_KEYS[key] for key in keys},
    )
    recipe, first, second = rng.choice(["bf16", "bf16", "rowwise", "block"]), tmp_path / "first", tmp_path / "second"
    assert run("export", source, "--out", first, "--recipe", recipe) == 0
    said = capsys.readouterr().err
    assert bool(said) == bool(keys or extra)
    assert all(name.replace(".0.", ".*.") in said for name in keys + extra)
    assert run("export", first, "--out", second) == 0

    expected = config_of(source)
    if expected["model_type"] == "qwen3" and expected["num_hidden_layers"] == 1:  # Its one layer has no window,
        expected["sliding_window"] = read_architecture(expected, "").model.context  # and must get none in vLLM.
    assert expected.items() <= config_of(second).items()
    before, after = dequantized(source), dequantized(second)
    assert after.keys() == before.keys() - set(extra)
    for name, tensor in after.items():
        is_rounded = recipe != "bf16" and is_projection(name)
        assert np.linalg.norm(tensor - before[name]) <= 0.04 * is_rounded * np.linalg.norm(tensor), name

    # A run has only its own keys to write a config from.
    model, logits = open_source(str(second)).architecture.model, reference_logits(second, tokens)
    written = describe(model, model.context, rng.random() < 0.5)
    assert (read_architecture(written, "").model, read_architecture(written, "").unused) == (model, ())
    (second / "config.json").write_text(json.dumps(written))
    np.testing.assert_allclose(reference_logits(second, tokens), logits, atol=1e-9)


@pytest.fixture(scope="module")
def fp8(qwen, tmp_path_factory):
    out = tmp_path_factory.mktemp("fp8") / "model"
    assert run("export", qwen, "--out", out, "--recipe", "rowwise") == 0
    return out


def first_is(value, dtype=None):
    def changed(tensor):
        tensor = tensor.astype(dtype or tensor.dtype)
        tensor.put(0, value)
        return tensor

    return changed


@pytest.mark.parametrize("recipe", ["stored", "bf16"])
@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (f"{DOWN}.weight", first_is(np.nan), "NaN or inf"),
        (f"{DOWN}.weight", lambda codes: codes.astype(DTYPES["BF16"]), "is BF16, not FP8"),
        (f"{DOWN}.weight_scale", first_is(0), "scale of zero"),
        (f"{DOWN}.weight_scale", first_is(1e37), "too large"),
        (f"{DOWN}.weight_scale", first_is(1e30), "too large"),
        (f"{DOWN}.weight_scale", first_is(-1), "negative"),
        (f"{DOWN}.weight_scale_inv", lambda _: np.ones((1, 1), np.float32), "has another scale"),
        (f"{DOWN}.weight_zero_point", lambda _: np.ones((64, 1), np.int8), "is not zero"),
        ("model.layers.0.self_attn.o_proj.bias", lambda _: np.ones(64, np.float32), "is not zero"),
        ("model.layers.0.input_layernorm.weight", first_is(1e39, np.float64), "NaN or inf"),
    ],
)
def test_a_value_that_cannot_be_right_is_refused_by_name(recipe, name, change, cause, fp8, tmp_path, text, refusal):
    tensors = tensors_of(fp8)
    save_file(tensors | {name: change(tensors.get(name))}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config_of(fp8)))
    message = refusal("eval", tmp_path, "--data", text, *ONE_WINDOW, "--recipe", recipe)
    assert cause in message
    assert name.rpartition(".")[0] in message


def test_a_model_with_biases_and_another_tokenizer_is_a_llama(qwen, tmp_path, output):
    output("export", qwen, "--out", out := tmp_path / "out", "--tokenizer", "bytes")
    assert {"model_type": "llama", "attention_bias": True}.items() <= config_of(out).items()
    assert not tensors_of(out)["model.layers.1.self_attn.o_proj.bias"].any()
    edit_config(out, pad_token_id=1)
    output("export", out, "--out", tmp_path / "again")
    np.testing.assert_equal(tensors_of(tmp_path / "again"), tensors_of(out))


def test_a_loss_that_is_not_finite_is_an_error(tmp_path, text, refusal):
    folder = make_folder(tmp_path / "model", lambda tensors: tensors["model.norm.weight"].fill(3e38))
    assert "is nan" in refusal("eval", folder, "--data", text, *ONE_WINDOW, "--recipe", "bf16", "--json")
