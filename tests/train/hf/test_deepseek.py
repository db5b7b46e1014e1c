"""DeepSeek-V3 against transformers, which tests/hub-requirements.txt installs."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fp8jax_train.hf.architecture import describe, read_architecture
from fp8jax_train.inference.decoding import Cached
from fp8jax_train.inference.forward import Forward
from fp8jax_train.inference.pretrained import opened
from tests.train.export.test_loaders import load, our_logits, their_output, transformers  # noqa: F401
from tests.train.hf.folders import DEEPSEEK, byte_windows, config_of, dequantized, edit_config, run, tensors_of

pytestmark = pytest.mark.hub

YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8, "beta_fast": 4.0, "beta_slow": 0.5}
VARIANTS = {
    "v3": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "moonlight": {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2, "rms_norm_eps": 1e-2},
    "plain": {"rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0, "v_head_dim": 64},
    "unshared": {"n_shared_experts": 0, "tie_word_embeddings": True, "rope_scaling": YARN | {"mscale_all_dim": 0.7}},
    "dense": {"first_k_dense_replace": 3, "rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
}
TOKENS = byte_windows(2, 39)


@pytest.fixture
def saved(transformers, tmp_path):  # noqa: F811
    def save(**changes):
        import torch

        torch.manual_seed(0)
        values = {key: value for key, value in (DEEPSEEK | changes).items() if key != "model_type"}
        model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**json.loads(json.dumps(values))))
        for name, weight in model.state_dict().items():
            spread = 0.2 if weight.ndim == 1 else max(weight.shape[-1], 1) ** -0.5
            weight.copy_((("norm" in name) + spread * torch.randn_like(weight)).bfloat16())
        model.eval().save_pretrained(tmp_path / "saved")
        return tmp_path / "saved", their_output(model, TOKENS).logits.numpy()

    return save


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_gives_their_logits_and_loads_back(variant, saved, transformers, tmp_path, capsys):  # noqa: F811
    (folder, exact), out = saved(**VARIANTS[variant]), tmp_path / "out"
    np.testing.assert_allclose(our_logits(folder, TOKENS), exact, atol=1e-4)
    assert run("export", folder, "--out", out) == 0
    assert "warning:" not in capsys.readouterr().err
    np.testing.assert_allclose(their_output(load(transformers, out), TOKENS).logits, exact, atol=1e-5)
    (out / "config.json").write_text(json.dumps(describe(read_architecture(config_of(folder), "").model, 64)))
    np.testing.assert_allclose(their_output(load(transformers, out), TOKENS).logits, exact, atol=1e-5)


@pytest.mark.parametrize("variant", ["v3", "moonlight"])
def test_generation_keeps_only_the_latents(variant, saved):
    folder, exact = saved(**VARIANTS[variant])
    with opened(str(folder), "fp32") as model:
        predict = Cached(Forward(model.config), model.ends, model.blocks("bf16"), 40)
        for length in (30, 31, 32):
            np.testing.assert_allclose(predict(TOKENS[0, :length].tolist())[0, 0], exact[0, length - 1], atol=1e-4)
    assert [entries.data.shape for entries in predict.caches[0]] == [(1, 40, 1, 16), (1, 40, 1, 32)]


@pytest.mark.parametrize(
    "command",
    [
        "export --recipe block",
        "export --recipe current",
        "quantize --recipe rowwise --fit --keep-worst 1",
        "quantize --recipe current --static",
    ],
)
def test_transformers_loads_each_layout(command, saved, transformers, text, tmp_path, output):  # noqa: F811
    (folder, exact), (name, *options) = saved(), command.split()
    data = ("--data", text, "--seq-len", 32, "--max-tokens", 512) if name == "quantize" else ()
    output(name, folder, "--out", tmp_path / "fp8", *options, *data)
    output("export", tmp_path / "fp8", "--out", tmp_path / "bf16")
    theirs, expected = (load(transformers, tmp_path / name) for name in ("fp8", "bf16"))
    found = their_output(theirs, TOKENS).logits.numpy()  # compressed-tensors dequantizes at the first call.
    assert np.median(np.abs(found - exact)) < 0.15 * exact.std()
    for key, weight in expected.state_dict().items():
        np.testing.assert_allclose(theirs.state_dict()[key].float(), weight, rtol=2**-7, err_msg=key)


def test_files_as_deepseek_publishes_them_are_read_and_written_in_their_layout(saved, tmp_path, capsys):
    (folder, _), out = saved(kv_lora_rank=128, q_lora_rank=128, hidden_size=128), tmp_path / "out"
    tensors, rng = tensors_of(folder), np.random.default_rng(0)
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        scales = rng.uniform(1, 2, (-(-rows // 128), -(-columns // 128))).astype(np.float32) / 512
        values = tensors[name] / np.kron(scales, np.ones((128, 128)))[:rows, :columns]
        tensors |= {name: values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": scales}
    save_file(
        tensors | {"model.layers.3.eh_proj.weight": np.ones((128, 256), np.float32)}, folder / "model.safetensors"
    )
    layout = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    own_code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_config(folder, quantization_config=layout, auto_map=own_code, num_nextn_predict_layers=1, model_type="kimi_k2")

    with opened(str(folder), "fp32") as model:
        kernel = model.block(1, "stored").qkv.frozen_kernel
    parts = [f"model.layers.1.self_attn.{name}.weight" for name in ("q_a_proj", "kv_a_proj_with_mqa")]
    assert np.asarray(kernel.data).tobytes() == np.concatenate([tensors[part] for part in parts]).T.tobytes()
    np.testing.assert_allclose(
        kernel.dequantize(), np.concatenate([dequantized(folder)[p] for p in parts]).T, rtol=1e-6
    )
    assert "multi-token prediction is not used" in capsys.readouterr().err

    assert run("export", folder, "--out", out, "--recipe", "block") == 0
    assert {name: x.shape for name, x in tensors_of(out).items()} == {name: x.shape for name, x in tensors.items()}
    assert layout.items() <= config_of(out)["quantization_config"].items()
    assert (config_of(out)["model_type"], config_of(out)["num_nextn_predict_layers"]) == ("deepseek_v3", 0)


def test_peft_loads_the_adapters_of_experts(saved, transformers, text, tmp_path, output):  # noqa: F811
    import peft

    keys = "steps=6 lora.rank=4 data.seq_len=32 data.batch_size=8 data.val_batches=1 precision.recipe=bf16"
    keys += f" optim.learning_rate=2e-2 optim.warmup_steps=0 data.path={text} out_dir={tmp_path / 'run'}"
    folder, before = saved()
    output("train", "tiny", f"init_from={folder}", *keys.split())
    output("export", tmp_path / "run", "--out", tmp_path / "out", "--adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")
    ours = our_logits(tmp_path / "run", TOKENS)
    assert np.abs(ours - before).mean() > 0.1
    np.testing.assert_allclose(their_output(model, TOKENS).logits, ours, atol=1e-3)
