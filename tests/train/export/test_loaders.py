"""Against transformers, compressed-tensors and peft, which tests/hub-requirements.txt installs."""

import json
import re

import huggingface_hub
import numpy as np
import pytest

import fp8jax
from fp8jax_train.export import nvfp4
from fp8jax_train.hf.architecture import describe, read_architecture
from fp8jax_train.inference.decoding import encode_prompt
from fp8jax_train.inference.forward import Forward, logits
from fp8jax_train.inference.pretrained import opened
from tests.train.hf.folders import (
    BASE,
    FAMILIES,
    SPECIAL,
    TEXT,
    byte_windows,
    config_of,
    dequantized,
    make_folder,
    reference_chat_loss,
    run,
)

pytestmark = pytest.mark.hub

SMOLLM2, QWEN3 = "HuggingFaceTB/SmolLM2-135M", "Qwen/Qwen3-0.6B"
YARN = {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4.0, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5}
VARIANTS = FAMILIES | {
    "ministral": FAMILIES["mistral"] | {"layer_types": ["sliding_attention", "full_attention"]},
    "yarn": {"rope_scaling": YARN},
}


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def load(transformers, folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    # vLLM needs the experts' static input scales. transformers computes their inputs unquantized.
    info["unexpected_keys"] = [key for key in info["unexpected_keys"] if not re.search(r"experts.*input_scale", key)]
    assert not any(info.values())
    return model.requires_grad_(False)


def their_output(model, tokens):
    import torch

    with torch.no_grad():
        return model(tokens := torch.tensor(tokens).long(), labels=tokens)


def our_logits(folder, tokens):
    with opened(str(folder), "fp32") as model:
        return np.asarray(logits(model.ends, Forward(model.config).hidden(model.ends, model.blocks("bf16"), tokens)))


@pytest.mark.parametrize("family", VARIANTS)
def test_each_family_as_transformers_saves_it_and_loads_it_back(family, transformers, tmp_path, capsys):
    theirs, tokens = load(transformers, make_folder(tmp_path / "made", **VARIANTS[family])), byte_windows(2, 39)
    theirs.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    exact = their_output(theirs, tokens).logits
    np.testing.assert_allclose(our_logits(tmp_path / "saved", tokens), exact, atol=1e-4)
    assert run("export", tmp_path / "saved", "--out", tmp_path / "out") == 0
    assert "warning:" not in capsys.readouterr().err
    np.testing.assert_allclose(their_output(load(transformers, tmp_path / "out"), tokens).logits, exact, atol=1e-5)


@pytest.mark.parametrize("family", VARIANTS)
def test_the_config_written_for_a_run_means_the_same(family, transformers, tmp_path):
    folder, tokens = make_folder(tmp_path / "model", **VARIANTS[family]), byte_windows(2, 39)
    before = their_output(load(transformers, folder), tokens).logits
    (folder / "config.json").write_text(json.dumps(describe(read_architecture(BASE | VARIANTS[family], "").model, 48)))
    np.testing.assert_allclose(their_output(load(transformers, folder), tokens).logits, before, atol=1e-5)


@pytest.mark.parametrize(
    "command",
    [
        "export",
        "export --recipe current",
        "export --recipe rowwise",
        "quantize --recipe block --keep-worst 1",
        "quantize --recipe current --static --keep-worst 1",
        "quantize --recipe rowwise --static",
        "quantize --recipe rowwise --fit",
    ],
)
def test_transformers_loads_each_export(command, transformers, qwen, text, tmp_path, output):
    out, (name, *options) = tmp_path / "out", command.split()
    data = ("--data", text, "--seq-len", 32, "--max-tokens", 1024)
    output(name, qwen, "--out", out, *options, *(data if {"--static", "--fit"} & set(options) else ()))
    recipe = "stored" if "quantization_config" in config_of(out) else "bf16"
    ours = json.loads(output("eval", out, *data, "--recipe", recipe, "--json"))["recipes"][recipe]["loss"]
    theirs = load(transformers, out)
    assert float(their_output(theirs, byte_windows(32, 32)).loss) == pytest.approx(ours, rel=5e-3)
    # A random model's loss says little, so the weights that the loader ends up with are compared too.
    held, expected = theirs.state_dict(), dequantized(out)
    for key in (key for key in expected if not key.endswith("_scale_inv")):
        np.testing.assert_allclose(held[key].float(), expected[key], rtol=1e-6, err_msg=key)
    assert transformers.AutoTokenizer.from_pretrained(out)(TEXT).input_ids == list(TEXT.encode())


def test_compressed_tensors_unpacks_an_nvfp4_export_to_the_weights_that_freeze_gives(
    transformers, qwen, tmp_path, output
):
    output("quantize", qwen, "--out", tmp_path / "out", "--recipe", "nvfp4")
    unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=unpacked)
    with opened(str(qwen), "fp32") as model:
        fp8jax.nnx.freeze(block := model.float32_block(1), nvfp4.WEIGHTS_ONLY)
        for name in model.family.projections:
            parts = model.family.split(name, np.asarray(block.projection(name).frozen_kernel.dequantize()))
            for module, weight in zip(model.family.modules(1, name), parts, strict=True):
                np.testing.assert_allclose(theirs.state_dict()[f"{module}.weight"].float(), weight, rtol=2**-7)


def test_smollm2_logits_tokens_and_export(transformers, tmp_path, output):
    sentence = "The capital of France is Paris, and the capital of Italy is Rome. 12 cafés serve tea there."
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(sentence).input_ids
    with opened(SMOLLM2) as model:
        assert encode_prompt(model.tokenizer, sentence) == tokens
    exact = their_output(load(transformers, SMOLLM2), [tokens])
    np.testing.assert_allclose(our_logits(SMOLLM2, np.array([tokens])), exact.logits, atol=1e-3)

    output("export", SMOLLM2, "--out", tmp_path / "fp8", "--recipe", "block")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "fp8")(sentence).input_ids == tokens
    loss = their_output(load(transformers, tmp_path / "fp8"), [tokens]).loss
    assert float(loss) == pytest.approx(float(exact.loss), rel=0.03)
    assert "Rome" in output("generate", tmp_path / "fp8", "--prompt", sentence.split(" Rome")[0], "--max-tokens", 2)


def test_a_model_with_biases_keeps_a_tokenizer_that_is_not_qwens(transformers, qwen, tmp_path, output):
    output("export", qwen, "--out", out := tmp_path / "out", "--tokenizer", "bytes")
    text, tokens = "cafe\N{COMBINING ACUTE ACCENT}", byte_windows(2, 39)  # Qwen2's tokenizer would compose the accent.
    assert transformers.AutoTokenizer.from_pretrained(out)(text).input_ids == list(text.encode())
    before, after = (their_output(load(transformers, folder), tokens).logits for folder in (qwen, out))
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_qwen3_logits_and_tokens(transformers):
    try:
        huggingface_hub.hf_hub_download(QWEN3, "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the hub does not give {QWEN3}: {error.__cause__}")
    tokens = transformers.AutoTokenizer.from_pretrained(QWEN3)(TEXT[:200]).input_ids
    with opened(QWEN3) as model:
        assert encode_prompt(model.tokenizer, TEXT[:200]) == tokens
    exact = their_output(load(transformers, QWEN3), [tokens]).logits
    np.testing.assert_allclose(our_logits(QWEN3, np.array([tokens])), exact, atol=2e-3)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_transformers_saves_stacked_are_read(family, transformers, tmp_path):
    theirs, tokens = load(transformers, make_folder(tmp_path / "made", **FAMILIES[family])), byte_windows(2, 39)
    theirs.save_pretrained(tmp_path / "saved", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in dequantized(tmp_path / "saved")
    np.testing.assert_allclose(our_logits(tmp_path / "saved", tokens), their_output(theirs, tokens).logits, atol=1e-4)


@pytest.mark.parametrize("recipe", ["bf16", "rowwise"])
def test_peft_loads_an_adapter_and_gives_our_loss(recipe, transformers, lora_run, tmp_path, output, loss):
    import peft

    output("export", lora_run, "--out", tmp_path / "out", "--adapter", "--recipe", recipe)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")
    theirs = reference_chat_loss(lambda tokens: their_output(model, [tokens]).logits[0])
    with model.disable_adapter():
        without = reference_chat_loss(lambda tokens: their_output(model, [tokens]).logits[0])
    ours = loss(lora_run, lora_run.with_name("val.jsonl"), "bf16", "--dtype", "fp32")
    # Under rowwise, the loader rounds activations too.
    assert theirs == pytest.approx(ours, abs=1e-4 if recipe == "bf16" else 0.02)
    assert without > ours + 0.05
    assert SPECIAL["<done>"] in model.generation_config.eos_token_id


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_tokenizes_each_familys_export_as_we_do(family, transformers, chat_model, tmp_path, output):
    folder, text = make_folder(tmp_path / "model", **FAMILIES[family], vocab_size=272), "cafe\u0301  12<done>"
    output("export", folder, "--out", tmp_path / "out", "--tokenizer", chat_model)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids
    assert tokens == [*text.removesuffix("<done>").encode(), SPECIAL["<done>"]]


@pytest.mark.parametrize("recipe", ["rowwise", "block"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3"])
def test_transformers_loads_other_families_in_fp8(family, recipe, transformers, tmp_path, output):
    folder, tokens = make_folder(tmp_path / "model", **FAMILIES[family]), byte_windows(2, 39)
    (folder / "fp8jax.json").write_text(json.dumps({"kept_in_bf16": ["blocks/1/mlp/down"]}))
    output("export", folder, "--out", tmp_path / "fp8", "--recipe", recipe)
    output("export", tmp_path / "fp8", "--out", tmp_path / "bf16")
    theirs, expected = (load(transformers, tmp_path / name) for name in ("fp8", "bf16"))
    their_output(theirs, tokens)  # compressed-tensors dequantizes at the first call.
    for key, weight in expected.state_dict().items():
        np.testing.assert_allclose(theirs.state_dict()[key].float(), weight, rtol=2**-7, err_msg=key)
