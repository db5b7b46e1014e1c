"""An export is the model that was trained: its precisions, its LoRA update, its stop tokens and its windows."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import fp8jax
from fp8jax.checkpoint import Checkpoints
from fp8jax_train.config import ModelConfig
from fp8jax_train.errors import UserError
from fp8jax_train.hf.architecture import check_describable, read_architecture
from fp8jax_train.inference.pretrained import opened
from tests.train.hf.folders import (
    FAMILIES,
    ONE_WINDOW,
    SPECIAL,
    add_chat_tokenizer,
    config_of,
    dequantized,
    is_projection,
    make_folder,
    run,
    tensors_of,
)


def in_bf16(folder):
    """The projections' modules that are not quantized, without the prefix of layers."""
    weights = {name: tensor for name, tensor in tensors_of(folder).items() if is_projection(name)}
    return {name[13:-7] for name, tensor in weights.items() if tensor.dtype != fp8jax.E4M3}


def ignored(folder):
    config = config_of(folder)["quantization_config"]
    return {name.removeprefix("model.layers.") for name in config.get("ignore") or config["ignored_layers"]}


BLOCK_1 = {f"1.self_attn.{name}_proj" for name in "qkvo"} | {f"1.mlp.{name}_proj" for name in ("gate", "up", "down")}


@pytest.fixture(scope="module")
def adapter(lora_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapter") / "out"
    assert run("export", lora_run, "--out", out, "--adapter") == 0
    return out


def updates(adapter):
    """What peft adds to each weight."""
    config, tensors = json.loads((adapter / "adapter_config.json").read_text()), tensors_of(adapter)
    pairs = {
        name[17:].replace(".lora_A", ""): (a, tensors[name.replace("_A", "_B")])
        for name, a in tensors.items()
        if "_A" in name
    }
    return {name: config["lora_alpha"] / config["r"] * b @ a for name, (a, b) in pairs.items()}


def test_an_adapter_and_its_base_add_up_to_the_merged_model(adapter, lora_run, chat_model, tmp_path, output):
    output("export", lora_run, "--out", tmp_path / "merged")
    original, base, merged = map(dequantized, (chat_model, adapter / "base", tmp_path / "merged"))
    assert updates(adapter).keys() == set(filter(is_projection, base))
    for name, update in updates(adapter).items():
        np.testing.assert_allclose(merged[name], base[name] + update, rtol=2**-8, atol=1e-8)
        assert np.array_equal(base[name], original[name]) == (name[13:-7] in BLOCK_1), name
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(adapter / "base")


def test_an_fp8_base_has_exactly_the_weights_that_were_trained_on(adapter, lora_run, tmp_path, output):
    output("export", lora_run, "--out", tmp_path / "out", "--adapter", "--recipe", "rowwise")
    assert in_bf16(tmp_path / "out/base") == BLOCK_1
    fp8 = dequantized(tmp_path / "out/base")
    for name, weight in dequantized(adapter / "base").items():
        np.testing.assert_array_equal(fp8[name], weight)


@pytest.mark.parametrize("command", ["export rowwise", "export current", "quantize block"])
def test_an_fp8_export_keeps_a_small_lora_update_and_the_kept_block(command, adapter, lora_run, tmp_path, output):
    name, recipe = command.split()
    output(name, lora_run, "--out", tmp_path / "out", "--recipe", recipe)
    assert in_bf16(tmp_path / "out") == BLOCK_1 == ignored(tmp_path / "out") - {"lm_head"}
    exported, base = dequantized(tmp_path / "out"), dequantized(adapter / "base")
    block_0 = {name: update for name, update in updates(adapter).items() if name[13:-7] not in BLOCK_1}
    kept = sum(np.vdot(exported[name] - base[name], update) for name, update in block_0.items())
    assert kept / sum(np.vdot(update, update) for update in block_0.values()) == pytest.approx(1, abs=0.1)


def test_quantizing_the_bf16_export_of_a_lora_run_keeps_its_update(adapter, lora_run, tmp_path, output):
    output("export", lora_run, "--out", tmp_path / "bf16")
    output("quantize", tmp_path / "bf16", "--out", tmp_path / "fp8")
    names = [name for name in updates(adapter) if name[13:-7] not in BLOCK_1]
    folders = map(dequantized, (adapter / "base", tmp_path / "bf16", tmp_path / "fp8"))
    base, bf16, fp8 = (np.concatenate([weights[name].ravel() for name in names]) for weights in folders)
    assert np.vdot(fp8 - base, bf16 - base) / np.vdot(bf16 - base, bf16 - base) == pytest.approx(1, abs=0.1)


def test_a_small_update_to_an_fp8_model_survives_its_next_fp8_export(tmp_path, text, output, monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    start, tuned = tmp_path / "start", tmp_path / "run"
    output("export", make_folder(tmp_path / "model", num_hidden_layers=1), "--out", start, "--recipe", "rowwise")
    keys = f"init_from={start} out_dir={tuned} data.path={text} data.seq_len=16 data.val_batches=1 steps=1"
    keys += " precision.recipe=bf16 optim.learning_rate=2e-4 optim.warmup_steps=0 optim.schedule=constant"
    output("train", "tiny", *keys.split(), "tensorboard=false")
    output("export", tuned, "--out", tmp_path / "out", "--recipe", "rowwise")
    name = "blocks/0/mlp/gate_up/kernel"
    with opened(str(start)) as before, opened(str(tuned)) as after, opened(str(tmp_path / "out")) as exported:
        update, change = (model.weight(name) - before.weight(name) for model in (after, exported))
    assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.2)


def test_a_lora_run_is_evaluated_as_its_export_is_served(lora_run, tmp_path, text, output, loss):
    output("export", lora_run, "--out", tmp_path / "out", "--recipe", "rowwise")
    expected = loss(tmp_path / "out", text, "stored", *ONE_WINDOW)
    # The export rounds the kept block to BF16, and eval of the run holds it in float32.
    assert loss(lora_run, text, "rowwise", *ONE_WINDOW) == pytest.approx(expected, abs=2e-3)


def test_layers_that_the_guard_kept_stay_in_bf16_through_every_command(lora_run, tmp_path, output, refusal):
    shutil.copytree(lora_run, guarded := tmp_path / "run")
    output("export", guarded, "--out", tmp_path / "earlier")
    with opened(str(guarded)) as model, Checkpoints(guarded / "checkpoints") as checkpoints:
        weights = model.source.restore(model.mesh).model
        checkpoints.save(3, weights, extra={"guard": {"bf16_layers": {"blocks/0/mlp/down": 3}}})
    assert "holds something else" in refusal("export", guarded, "--out", tmp_path / "earlier")

    output("export", guarded, "--out", tmp_path / "bf16")
    output("quantize", tmp_path / "bf16", "--out", tmp_path / "fp8")
    output("export", tmp_path / "fp8", "--out", tmp_path / "again", "--recipe", "current")
    assert in_bf16(tmp_path / "fp8") == in_bf16(tmp_path / "again") == BLOCK_1 | {"0.mlp.down_proj"}
    for folder in (guarded, tmp_path / "bf16", tmp_path / "fp8"):
        with opened(str(folder)) as model:
            blocks = model.blocks("rowwise")
        frozen = [
            sum(leaf.size for leaf in jax.tree.leaves(nnx.state(block)) if leaf.itemsize == 1) for block in blocks
        ]
        assert frozen == [64 * (128 + 64 + 256), 0]


@pytest.mark.parametrize(("family", "recipe"), [("mixtral", "rowwise"), ("qwen3_moe", "block")])
def test_the_experts_of_a_block_have_one_precision(family, recipe, tmp_path, output):
    folder = make_folder(tmp_path / "model", **FAMILIES[family])
    (folder / "fp8jax.json").write_text(
        json.dumps({"kept_in_bf16": ["blocks/0/qkv", "blocks/0/out", "blocks/1/qkv", "blocks/1/out"]})
    )
    output("quantize", folder, "--out", tmp_path / "worst", "--recipe", recipe, "--keep-worst", 1)
    (folder / "fp8jax.json").write_text(json.dumps({"kept_in_bf16": ["blocks/1/mlp/down"]}))
    output("export", folder, "--out", tmp_path / "kept", "--recipe", recipe)
    for out in (tmp_path / "worst", tmp_path / "kept"):
        experts = {name for name in in_bf16(out) if "experts" in name}
        (holder,) = {name.rsplit(".", 2)[0] for name in experts}
        assert experts == {name[13:-7] for name in tensors_of(folder) if name[13:].startswith(holder)}
        assert experts | {holder, f"{holder}.0.gate_proj", f"{holder}.0.up_proj", f"{holder}.0.down_proj"} <= ignored(
            out
        )


@pytest.mark.parametrize(
    ("in_config", "generation", "stops"),
    [
        (None, None, ["<end>", "<done>"]),
        (257, None, ["<user>", "<end>", "<done>"]),
        (256, {"eos_token_id": [258], "temperature": 0.5, "do_sample": True}, ["<bot>", "<end>", "<done>"]),
    ],
)
def test_an_export_stops_at_the_end_of_a_text_and_of_a_turn(in_config, generation, stops, tmp_path, output):
    folder = add_chat_tokenizer(make_folder(tmp_path / "model", vocab_size=272, eos_token_id=in_config))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    output("export", folder, "--out", tmp_path / "out")
    expected = (generation or {}) | {"eos_token_id": [SPECIAL[token] for token in stops]}
    assert expected.items() <= json.loads((tmp_path / "out/generation_config.json").read_text()).items()


def test_another_tokenizer_brings_its_own_token_ids(chat_model, tmp_path, output):
    folder = make_folder(tmp_path / "model", vocab_size=272, eos_token_id=3, bos_token_id=4)
    output("export", folder, "--out", tmp_path / "out", "--tokenizer", chat_model)
    expected = {"eos_token_id": [SPECIAL["<end>"], SPECIAL["<done>"]], "bos_token_id": None}
    for file in ("config.json", "generation_config.json"):
        assert expected.items() <= json.loads((tmp_path / "out" / file).read_text()).items()


def test_every_tokenizer_file_is_exported(chat_model, tmp_path, output):
    shutil.copytree(chat_model, folder := tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    files = {"tokenizer.model": "pieces", "additional_chat_templates/tool_use.jinja": "{{ tools }}"}
    files["chat_template.jinja"] = "{{ messages }}"
    for name, content in files.items():
        (folder / name).write_text(content)
    output("export", folder, "--out", tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files


MIXED = {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("qwen3", MIXED | {"max_window_layers": 2}, {"max_window_layers": 0}),
        ("qwen2", MIXED | {"use_sliding_window": True, "max_window_layers": 2}, {"max_window_layers": 0}),
        ("qwen3", {"max_window_layers": 2}, {"sliding_window": 64}),
        ("gemma3", {"sliding_window_pattern": 1}, {"sliding_window": 64}),
    ],
)
def test_vllm_is_given_no_window_that_it_would_misread(family, changes, expected, tmp_path, output):
    """vLLM refuses a Qwen with mixed layers unless max_window_layers is their number, and applies an unused window."""
    folder = make_folder(tmp_path / "model", **FAMILIES[family] | changes)
    printed = output("export", folder, "--out", tmp_path / "out")
    assert expected.items() <= config_of(tmp_path / "out").items()
    assert ("--model-impl transformers" in printed) == ("layer_types" in changes)
    assert read_architecture(config_of(tmp_path / "out"), "") == read_architecture(config_of(folder), "")


@pytest.mark.parametrize(
    ("keys", "lost"),
    [
        ({"block": "gemma3", "qk_norm": True, "experts": 4}, "model.experts=4"),
        ({"experts": 4, "qkv_bias": True}, "model.qkv_bias=True"),
        ({"experts": 4, "renormalize": False}, "model.renormalize=False"),
        ({"experts": 4, "qk_norm": True, "window": 8, "full_layers": [1]}, r"model.full_layers=\[1\]"),
    ],
)
def test_a_model_that_no_family_describes_is_refused(keys, lost):
    with pytest.raises(UserError, match=f"run cannot be exported.*{lost}"):
        check_describable(ModelConfig(**keys), "run")


def test_only_a_lora_run_has_an_adapter(qwen, tmp_path, refusal):
    assert "has no adapter" in refusal("export", qwen, "--out", tmp_path / "out", "--adapter")
