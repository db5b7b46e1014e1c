import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fp8jax
from fp8jax_train.config import ModelConfig
from fp8jax_train.data.tokenizer import load_tokenizer
from fp8jax_train.hf import shards
from fp8jax_train.hf.checkpoint import fuse_fp8
from fp8jax_train.hf.layouts import Layout, layout_for, tensor_parallel_sizes
from fp8jax_train.models.families import family_of
from tests.train.hf.folders import (
    FAMILIES,
    ONE_WINDOW,
    TEXT,
    by_block,
    by_row,
    by_tensor,
    byte_windows,
    config_of,
    dequantized,
    edit_config,
    is_projection,
    make_folder,
    mlps,
    reference_loss,
    rounded,
    run,
    tensors_of,
)

Q, K, V = (f"model.layers.0.self_attn.{name}_proj" for name in "qkv")
SHORT = ("--seq-len", 32, "--max-tokens", 128)


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_bf16_comes_back_bit_for_bit_through_shards(qwen, tmp_path, monkeypatch, output):
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    output("export", qwen, "--out", tmp_path / "first")
    output("export", tmp_path / "first", "--out", tmp_path / "second")
    assert len(list((tmp_path / "second").glob("model-0*-of-0*.safetensors"))) > 2
    exported = {name: tensor.tobytes() for name, tensor in tensors_of(tmp_path / "second").items()}
    assert exported == {name: tensor.tobytes() for name, tensor in tensors_of(qwen).items()}
    assert config_of(qwen).items() <= config_of(tmp_path / "second").items()
    assert len({path.stat().st_mode for path in (tmp_path / "second").iterdir()}) == 1
    assert load_tokenizer(str(tmp_path / "second")).encode([TEXT])[0].tolist() == list(TEXT.encode())


@pytest.mark.parametrize(
    ("options", "scale", "shape"),
    [
        (["--recipe", "current"], "weight_scale", (1,)),
        (["--recipe", "rowwise"], "weight_scale", (64, 1)),
        (["--recipe", "block"], "weight_scale_inv", (2, 2)),
        (["--recipe", "block", "--block-size", 24], "weight_scale_inv", (3, 3)),
    ],
)
def test_each_layout_is_written_reported_and_read_back(options, scale, shape, qwen, tmp_path, text, output):
    out, exact = tmp_path / "fp8", dequantized(qwen)
    printed = output("quantize", qwen, "--out", out, *options)
    stored, values = tensors_of(out), dequantized(out)
    assert (stored[f"{Q}.weight"].dtype, stored[f"{Q}.weight"].shape) == (fp8jax.E4M3, (64, 64))
    assert (stored[f"{Q}.{scale}"].dtype, stored[f"{Q}.{scale}"].shape) == (np.float32, shape)
    assert ("Warning" in printed) == ("--block-size" in options)
    for name in exact:
        assert error(values[name], exact[name]) <= (0.03 if "proj.weight" in name else 0)
    if shape == (1,):
        assert stored[f"{Q}.{scale}"] == stored[f"{K}.{scale}"] == stored[f"{V}.{scale}"]

    down, reported = "model.layers.1.mlp.down_proj.weight", json.loads((out / "fp8jax.json").read_text())["errors"]
    assert reported["blocks/1/mlp/down"] == pytest.approx(error(values[down], exact[down]), rel=1e-3)
    assert f"{reported['blocks/1/mlp/down']:.4f}" in printed

    output("export", out, "--out", tmp_path / "wide")
    for name, tensor in dequantized(tmp_path / "wide").items():
        np.testing.assert_allclose(tensor, values[name], rtol=2**-8)
    loss = json.loads(output("eval", out, "--data", text, *ONE_WINDOW, "--json"))["recipes"]["stored"]["loss"]
    inputs = {"current": by_row, "rowwise": by_row, "block": by_block}[options[1]]
    assert loss == pytest.approx(reference_loss(out, byte_windows(1, 32), inputs=inputs), abs=1e-4)


@given(st.sampled_from([(-1, -1), (1, -1), (4, 4), (6, 4), (16, 16)]), st.integers(1, 2), st.sampled_from([4, 8]))
def test_fusing_fp8_modules_changes_no_value(block, kv_heads, head_dim):
    model = ModelConfig(width=10, heads=3 * kv_heads, kv_heads=kv_heads, head_dim=head_dim, mlp_width=14)
    rng, layout = np.random.default_rng(0), Layout("fp8", block, "block")

    def times(data, scale, block):
        return (
            data
            * scale[np.ix_(*(np.arange(n) // (n if b == -1 else b) for n, b in zip(data.shape, block, strict=True)))]
        )

    for projection, shapes in family_of(model).module_shapes().items():
        parts = [(rng.random(shape), rng.random(layout.grid(shape))) for shape in shapes]
        expected = family_of(model).fuse(projection, [times(*part, block) for part in parts])
        np.testing.assert_array_equal(times(*fuse_fp8(projection, parts, block, model)), expected)


def test_blocks_are_the_largest_that_tile_the_weights():
    assert layout_for("block", ModelConfig(width=576, heads=9, kv_heads=3, mlp_width=1536)).block == (64, 64)
    assert layout_for("block", ModelConfig(width=4096, heads=32, kv_heads=8, mlp_width=14336)).block == (128, 128)


def test_a_block_export_says_what_vllm_can_load(qwen, tmp_path, output):
    assert tensor_parallel_sizes(ModelConfig(width=4096, heads=32, kv_heads=8, mlp_width=14336), 128) == [
        1,
        2,
        4,
        8,
        16,
    ]
    assert tensor_parallel_sizes(ModelConfig(width=2048, heads=32, kv_heads=8, mlp_width=8192), 128) == [1, 2, 4]
    assert "vLLM does not load" in output("export", qwen, "--out", tmp_path / "small", "--recipe", "block")
    sizes = {"head_dim": 128, "hidden_size": 128, "intermediate_size": 768, "num_hidden_layers": 1}
    printed = output("export", make_folder(tmp_path / "model", **sizes), "--out", tmp_path / "out", "--recipe", "block")
    assert "tensor-parallel size of 1, 2." in printed


def test_current_is_evaluated_as_its_export_is_served(qwen, tmp_path, text, output):
    def loss(folder, recipe):
        printed = output("eval", folder, "--data", text, *ONE_WINDOW, "--json", "--recipe", recipe)
        return json.loads(printed)["recipes"][recipe]["loss"]

    output("export", qwen, "--out", out := tmp_path / "fp8", "--recipe", "current")
    assert loss(qwen, "current") == pytest.approx(loss(out, "stored"), abs=1e-5)
    stated = config_of(out)["quantization_config"]
    stated["config_groups"]["group_0"]["input_activations"]["strategy"] = "tensor"  # as version 0.1.0 wrote it
    edit_config(out, quantization_config=stated)
    assert loss(out, "stored") == pytest.approx(reference_loss(out, byte_windows(1, 32), inputs=by_tensor), abs=1e-4)


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block"])
def test_fp8_kernels_take_half_the_bytes(recipe, tmp_path, output):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    output("export", make_folder(tmp_path / "model", **sizes), "--out", tmp_path / "fp8", "--recipe", recipe)
    fp8, bf16 = (
        sum(tensor.nbytes for name, tensor in tensors_of(tmp_path / folder).items() if "_proj." in name)
        for folder in ("fp8", "model")
    )
    assert fp8 <= 0.51 * bf16


def test_static_scales_are_the_exact_amax_and_the_worst_stay_in_bf16(qwen, tmp_path, text, output, refusal):
    out, amaxes = tmp_path / "fp8", {}
    printed = output("quantize", qwen, "--out", out, "--static", "--data", text, *SHORT, "--keep-worst", 2)

    def watched(x, module):
        amaxes[module] = max(amaxes.get(module, 0), np.abs(x).max())
        return x

    reference_loss(qwen, byte_windows(4, 32), inputs=watched)
    stored, report = tensors_of(out), json.loads((out / "fp8jax.json").read_text())
    assert report["kept_in_bf16"] == sorted(report["errors"], key=report["errors"].get, reverse=True)[:2]
    assert printed.count("*") == 3
    ignored = config_of(out)["quantization_config"]["ignore"]
    assert 3 <= len(ignored) <= 7
    for module, amax in amaxes.items():
        assert (stored[f"{module}.weight"].dtype == fp8jax.E4M3) == (module not in ignored)
        if module not in ignored:
            assert stored[f"{module}.input_scale"] * 448 == pytest.approx([amax], rel=0.03)  # Calibrated in BF16.

    (other := tmp_path / "other.txt").write_text(TEXT[::-1], encoding="utf-8")
    for changed in [("--data", other, *SHORT), ("--data", text, *ONE_WINDOW[:4])]:
        assert "holds something else" in refusal(
            "quantize", qwen, "--out", out, "--static", "--keep-worst", 2, *changed
        )

    def static(x, module):
        return x if module in ignored else rounded(x, stored[f"{module}.input_scale"])

    loss = json.loads(output("eval", out, "--data", text, *ONE_WINDOW, "--json"))["recipes"]["stored"]["loss"]
    assert loss == pytest.approx(reference_loss(out, byte_windows(1, 32), inputs=static), abs=1e-4)


@pytest.mark.parametrize("recipe", ["current", "rowwise"])
def test_fitted_weights_keep_the_outputs_better(recipe, qwen, tmp_path, text, output, refusal):
    fitted, nearest, seen = tmp_path / "fitted", tmp_path / "nearest", {}
    output("quantize", qwen, "--out", fitted, "--recipe", recipe, "--fit", "--data", text, *SHORT)
    output("export", qwen, "--out", nearest, "--recipe", recipe)
    reference_loss(qwen, byte_windows(4, 32), inputs=lambda x, module: seen.setdefault(module, []).append(x) or x)
    weights = [dequantized(folder) for folder in (fitted, nearest, qwen)]
    for module, xs in seen.items():
        ours, plain, exact = (np.concatenate(xs) @ tensors[f"{module}.weight"].T for tensors in weights)
        assert error(ours, exact) < 0.9 * error(plain, exact), module
    loss = json.loads(output("eval", fitted, "--data", text, *ONE_WINDOW, "--json"))["recipes"]["stored"]["loss"]
    assert loss == pytest.approx(reference_loss(fitted, byte_windows(1, 32), inputs=by_row), abs=1e-4)
    assert "holds something else" in refusal("quantize", qwen, "--out", fitted, "--recipe", recipe)


@pytest.mark.parametrize("family", ["mixtral", "gemma3"])
def test_a_run_is_fine_tuned_exported_and_decoded(family, tmp_path, text, output, monkeypatch):
    start, folder = make_folder(tmp_path / "start", **FAMILIES[family], pad_token_id=7), tmp_path / "run"
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    keys = ["steps=4", "data.batch_size=4", "data.seq_len=32", "optim.warmup_steps=0", "optim.learning_rate=1e-2"]
    keys += [
        "precision.keep_last=1",
        "guard.health=false",
        "tensorboard=false",
        f"data.path={text}",
        f"out_dir={folder}",
    ]
    output("train", "smollm2-135m", f"init_from={start}", *keys)
    output("export", folder, "--out", tmp_path / "tuned")
    before, after = (reference_loss(model, byte_windows(4, 32)) for model in (start, tmp_path / "tuned"))
    rows = json.loads(output("eval", folder, "--data", text, *SHORT, "--recipe", "bf16", "--json"))["recipes"]
    assert rows["bf16"]["loss"] == pytest.approx(after, rel=3e-3)
    assert after < before - 0.5
    assert config_of(start).items() <= config_of(tmp_path / "tuned").items()


def test_gemma_is_calibrated_and_served_in_fp8(tmp_path, text, output):
    folder, out, amaxes = make_folder(tmp_path / "gemma", **FAMILIES["gemma3"]), tmp_path / "fp8", {}
    output("quantize", folder, "--out", out, "--static", "--data", text, *SHORT)
    reference_loss(
        folder, byte_windows(4, 32), inputs=lambda x, at: amaxes.setdefault(at, []).append(abs(x).max()) or x
    )
    stored = tensors_of(out)
    for module, seen in amaxes.items():
        assert stored[f"{module}.input_scale"] * 448 == pytest.approx([max(seen)], rel=0.05)  # Calibrated in BF16.
    exact = reference_loss(out, byte_windows(1, 32), inputs=lambda x, at: rounded(x, stored[f"{at}.input_scale"]))
    loss = json.loads(output("eval", out, "--data", text, *ONE_WINDOW, "--json"))["recipes"]["stored"]["loss"]
    assert loss == pytest.approx(exact, abs=1e-4)


def by_tensor_but_experts(x, module):
    """Each of an expert's rows has a power of two of its own. The rows of these models are one block long."""
    return (by_block if "experts" in module else by_tensor)(x, module)


@pytest.mark.parametrize(
    ("family", "recipe", "inputs"),
    [("mixtral", "rowwise", by_row), ("qwen3_moe", "block", by_block), ("mixtral", "current", by_tensor_but_experts)],
)
def test_experts_are_written_and_served_in_fp8(family, recipe, inputs, tmp_path, text, output):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"moe_intermediate_size": 128} if family == "qwen3_moe" else {}
    folder, out = make_folder(tmp_path / "model", **FAMILIES[family] | sizes), tmp_path / "fp8"
    output("quantize", folder, "--out", out, "--recipe", recipe)
    assert all((tensor.dtype == fp8jax.E4M3) == is_projection(name) for name, tensor in tensors_of(out).items())
    assert f"model.layers.0.{mlps(config_of(out))[0]}" in json.dumps(config_of(out)["quantization_config"])
    window = ("--seq-len", 24, "--max-tokens", 24, "--dtype", "fp32")
    loss = json.loads(output("eval", out, "--data", text, *window, "--json"))["recipes"]["stored"]["loss"]
    assert loss == pytest.approx(reference_loss(out, byte_windows(1, 24), inputs=inputs), abs=1e-4)
    assert output("generate", folder, "--prompt", "a", "--max-tokens", 1, "--recipe", recipe).startswith("a")


def test_experts_are_calibrated(tmp_path, text, output):
    folder, out = make_folder(tmp_path / "model", **FAMILIES["mixtral"] | {"num_hidden_layers": 1}), tmp_path / "fp8"
    output("quantize", folder, "--out", out, "--recipe", "current", "--static", "--data", text, *ONE_WINDOW[:4])
    largest = {}

    def record(x, module):
        largest[module] = np.abs(x).max()
        return x

    reference_loss(folder, byte_windows(1, 32), inputs=record)
    stored, (gate, up, down) = tensors_of(out), (f"model.layers.0.{name}" for name in mlps(config_of(out))[1][0])
    assert stored[f"{gate}.input_scale"] == stored[f"{up}.input_scale"] == pytest.approx(largest[gate] / 448, rel=0.05)
    assert stored[f"{down}.input_scale"] >= largest[down] / 448


def test_missing_or_misshapen_scales_are_refused(qwen, tmp_path, output, refusal):
    out = tmp_path / "fp8"
    output("export", qwen, "--out", out, "--recipe", "block")
    for stated, cause in [
        (None, "no quantization_config"),
        ({"quant_method": "fp8"}, "lacks the tensor model.layers.0.self_attn.q_proj.weight_scale,"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "has the shape [2, 2]"),
    ]:
        edit_config(out, quantization_config=stated)
        assert cause in refusal("generate", out, "--prompt", "a")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--static"], "--data"),
        (["--static", "--data", "x", "--recipe", "block"], "dynamic activation scales only"),
        (["--fit"], "--data"),
        (["--fit", "--data", "x", "--recipe", "block"], "does not write the block layout"),
        (["--recipe", "mxfp8"], "Choose from: current, rowwise, block"),
        (["--keep-worst", 8], "none of the 8 layers"),
        (["--block-size", 64], "goes with --recipe block"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, cause, qwen, tmp_path, refusal):
    assert cause in refusal("quantize", qwen, "--out", tmp_path / "out", *options)


def test_a_command_may_be_repeated_but_overwrites_nothing(qwen, tmp_path, output, refusal):
    out, other = tmp_path / "out", make_folder(tmp_path / "other")
    out.mkdir()
    output("export", qwen, "--out", out)
    output("export", qwen, "--out", out)
    before = contents(out), contents(other)
    for arguments in [(other, "--out", out), (qwen, "--out", out, "--recipe", "block"), (out, "--out", out)]:
        assert "holds something else" in refusal("export", *arguments)
    assert "holds something else" in refusal("export", other, "--out", other)
    assert "is a file" in refusal("export", qwen, "--out", out / "config.json")
    assert (contents(out), contents(other)) == before
    assert "holds something else" in refusal("export", qwen, "--out", out, "--tokenizer", "bytes")
    assert contents(out) == before[0]
    (out / "README.md").write_text("mine")
    assert "holds something else" in refusal("export", qwen, "--out", out)
    (out / "README.md").unlink()
    (out / "config.json").write_bytes(edited := before[0]["config.json"].replace(b"1e-05", b"1e-06"))
    assert "holds something else" in refusal("export", qwen, "--out", out)
    assert (out / "config.json").read_bytes() == edited != before[0]["config.json"]


def test_an_export_of_other_weights_at_the_same_path_is_kept(tmp_path, output, refusal):
    output("export", make_folder(tmp_path / "model"), "--out", tmp_path / "out")
    before = contents(tmp_path / "out")
    shutil.rmtree(tmp_path / "model")
    make_folder(tmp_path / "model", lambda tensors: tensors[f"{K}.weight"].put(5, 1))
    assert "holds something else" in refusal("export", tmp_path / "model", "--out", tmp_path / "out")
    assert contents(tmp_path / "out") == before


def disk_full():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(("fault", "status"), [(disk_full, 2), (lambda: os.kill(os.getpid(), signal.SIGTERM), 143)])
def test_a_failed_export_leaves_nothing_and_loses_nothing(fault, status, qwen, tmp_path, monkeypatch, output):
    output("export", qwen, "--out", tmp_path / "old")
    before = contents(tmp_path / "old")
    monkeypatch.setattr(
        "fp8jax_train.export.model.write_shards", lambda *arguments: (shards.write_shards(*arguments), fault())
    )
    assert [run("export", qwen, "--out", tmp_path / name) for name in ("old", "new")] == [status] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert contents(tmp_path / "old") == before


def test_a_nan_is_not_exported(tmp_path, refusal):
    folder = make_folder(tmp_path / "model", lambda tensors: tensors[f"{K}.weight"].put(5, np.nan))
    assert "blocks/0/qkv/kernel holds a NaN" in refusal("export", folder, "--out", tmp_path / "out")
