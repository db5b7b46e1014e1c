import contextlib
import http.server
import json
import shutil
import threading

import huggingface_hub
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from fp8jax_train.config import ModelConfig
from fp8jax_train.config.load import load_config
from fp8jax_train.errors import UserError
from fp8jax_train.hf.architecture import describe, read_architecture
from fp8jax_train.models.families import family_of
from fp8jax_train.models.weights import load_model
from fp8jax_train.parallel.mesh import make_mesh
from fp8jax_train.run.sources import open_source
from tests.train.hf.folders import (
    BASE,
    FAMILIES,
    LLAMA3_ROPE,
    ONE_WINDOW,
    byte_windows,
    config_of,
    edit_config,
    make_folder,
    mlps,
    reference_logits,
    reference_loss,
    run,
    tensors_of,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_init_from_gives_the_reference_logits_on_a_mesh(family, tmp_path):
    folder = make_folder(tmp_path / family, shards=1 + len(family) % 2, **FAMILIES[family])
    keys = ["model.dtype=fp32", "precision.recipe=bf16", "data.seq_len=32", "mesh.tensor=2", "model.scan=true"]
    config = load_config("tiny", [f"init_from={folder}", *keys])
    mesh, tokens = make_mesh(config, jax.devices("cpu")[:4]), byte_windows(2, 31)
    model = load_model(config, mesh, open_source(str(folder)).reader(mesh))
    with jax.set_mesh(mesh):
        logits = jax.jit(lambda model, tokens: model(tokens))(model, tokens)
    np.testing.assert_allclose(logits, [reference_logits(folder, row) for row in tokens], atol=1e-4)
    assert model.embedding[...].addressable_shards[0].data.shape == (128, 32)


@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([2, 6]))
def test_split_undoes_fuse(kv_heads, group, head_dim):
    model = ModelConfig(width=5, heads=kv_heads * group, kv_heads=kv_heads, head_dim=head_dim, mlp_width=7)
    family = family_of(model)
    for projection, shapes in family.module_shapes().items():
        parts = [np.random.default_rng(seed).random(shape) for seed, shape in enumerate(shapes)]
        np.testing.assert_equal(family.split(projection, family.fuse(projection, parts)), parts)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_written_config_reads_back_the_same(family):
    model = read_architecture(BASE | FAMILIES[family], "").model
    assert read_architecture(describe(model, model.context), "").model == model


def test_both_spellings_of_rope_agree():
    newer = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}}
    assert read_architecture(BASE | newer, "") == read_architecture(BASE | FAMILIES["llama3"], "")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own code"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "longrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "truncate"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "layer_types"),
        (FAMILIES["qwen3_moe"] | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (FAMILIES["mixtral"] | {"num_experts_per_tok": 4}, "more than model.experts=3"),
        (FAMILIES["mixtral"] | {"num_local_experts": 4000, "num_hidden_layers": 9000}, "past the limit"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}}, "pack-quantized"),
        ({"intermediate_size": 96}, "gate_proj.weight has the shape [128, 64], but config.json makes it [96, 64]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1."),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, cause, tmp_path, refusal):
    edit_config(make_folder(tmp_path / "model"), **changes)
    assert cause in refusal("export", tmp_path / "model", "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_only_lengths_that_dynamic_rope_would_change_are_refused(tmp_path, text, refusal):
    folder = make_folder(tmp_path / "model", max_position_embeddings=16, rope_scaling={"type": "dynamic", "factor": 2})
    assert load_config("tiny", [f"init_from={folder}", "data.seq_len=16"]).model.context == 16
    with pytest.raises(UserError, match="dynamic RoPE"):
        load_config("tiny", [f"init_from={folder}", "data.seq_len=17", "model.context=64"])
    assert "dynamic RoPE" in refusal("eval", folder, "--data", text, "--seq-len", 17)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemmas_text_model_is_taken_from_beside_its_vision_model(prefix, tmp_path, capsys):
    def with_vision(tensors):
        for name in list(tensors):
            tensors[prefix + name.removeprefix("model.")] = tensors.pop(name)
        tensors["vision_tower.vision_model.post_layernorm.bias"] = np.ones(4, np.float32)

    text, both = (
        make_folder(tmp_path / n, edit, **FAMILIES["gemma3"]) for n, edit in (("a", None), ("b", with_vision))
    )
    (both / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config_of(text)}))
    assert run("export", both, "--out", tmp_path / "out") == 0
    assert "vision_tower" in capsys.readouterr().err
    np.testing.assert_equal(tensors_of(tmp_path / "out"), tensors_of(text))
    assert config_of(text).items() <= config_of(tmp_path / "out").items()


@pytest.mark.parametrize(
    ("family", "holder", "recipe"),
    [("mixtral", "mlp", "bf16"), ("mixtral", "block_sparse_moe", "rowwise"), ("qwen3_moe", "mlp", "block")],
)
def test_stacked_experts_are_the_same_model(family, holder, recipe, tmp_path, output, refusal):
    apart, stacked = tmp_path / "apart", tmp_path / "stacked"
    output("export", make_folder(tmp_path / "model", **FAMILIES[family]), "--out", apart, "--recipe", recipe)
    tensors, (router, experts) = tensors_of(apart), mlps(config_of(apart))
    for at in ("model.layers.0", "model.layers.1"):
        tensors[f"{at}.{holder}.gate.weight"] = tensors.pop(f"{at}.{router}.weight")
        for suffix in ("", *{"rowwise": ["_scale"], "block": ["_scale_inv"]}.get(recipe, ())):
            gate, up, down = (
                np.stack([tensors.pop(f"{at}.{name}.weight{suffix}") for name in names])
                for names in zip(*experts, strict=True)
            )
            tensors[f"{at}.{holder}.experts.gate_up_proj{suffix}"] = np.concatenate([gate, up], axis=1)
            tensors[f"{at}.{holder}.experts.down_proj{suffix}"] = down
    shutil.copytree(apart, stacked)
    save_file(tensors, stacked / "model.safetensors")
    for folder in (apart, stacked):
        output("export", folder, "--out", f"{folder}-bf16")
    np.testing.assert_equal(tensors_of(tmp_path / "stacked-bf16"), tensors_of(tmp_path / "apart-bf16"))
    name = f"model.layers.0.{holder}.experts.down_proj"
    save_file(tensors | {name: tensors[name][0]}, stacked / "model.safetensors")
    assert f"{name} has the shape" in refusal("export", stacked, "--out", tmp_path / "out")


def test_qwens_edit_for_yarn_lengthens_the_context(tmp_path, text, loss, refusal):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    folder = make_folder(
        tmp_path / "model", **FAMILIES["qwen2"], max_position_embeddings=8, rope_scaling=yarn, rope_theta=1e6
    )
    assert loss(folder, text, "bf16", *ONE_WINDOW) == pytest.approx(
        reference_loss(folder, byte_windows(1, 32)), abs=1e-5
    )
    assert load_config("tiny", [f"init_from={folder}", "data.seq_len=32"]).model.context == 32
    assert "context of 32" in refusal("eval", folder, "--data", text, "--seq-len", 33)


def only_a_pickle(folder):
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"not opened")


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


def index_elsewhere(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../x.safetensors"}}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "part-1.safetensors").unlink(), "part-1.safetensors is missing"),
        (lambda folder: cut(folder / "part-0.safetensors"), "part-0.safetensors is truncated"),
        (lambda folder: (folder / "part-0.safetensors").write_text(""), "part-0.safetensors is truncated"),
        (lambda folder: cut(folder / "config.json"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "tokenizer.model").write_text(""), "tokenizer.json"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "holds a PEFT adapter"),
        (only_a_pickle, "never loads pickles"),
        (index_elsewhere, "of the same folder"),
    ],
)
def test_a_damaged_folder_is_refused(damage, cause, tmp_path, refusal):
    damage(make_folder(tmp_path / "model", shards=2))
    assert cause in refusal("generate", tmp_path / "model", "--prompt", "a")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same(encoding, tmp_path):
    folder = make_folder(tmp_path / "model")
    before = open_source(str(folder)).settings
    (folder / "config.json").write_text(json.dumps(BASE, indent=2), encoding=encoding, newline="\r\n")
    assert open_source(str(folder)).settings == before


def test_a_tokenizer_larger_than_the_embedding_is_refused(qwen, tmp_path, output, refusal):
    output("export", qwen, "--out", tmp_path / "bytes")
    small = make_folder(tmp_path / "small", vocab_size=200)
    (tmp_path / "bytes/tokenizer.json").rename(small / "tokenizer.json")
    assert "256 tokens, but the embedding" in refusal("generate", small, "--prompt", "a")
    assert "256 tokens" in refusal("train", "tiny", f"init_from={small}", f"out_dir={tmp_path / 'run'}")


@contextlib.contextmanager
def hub_that_answers(status, headers):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    def use(endpoint):
        download = huggingface_hub.snapshot_download
        options = {"endpoint": endpoint, "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: download(*a, **k, **options))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return use


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {"X-Error-Code": "GatedRepo"}, "someone/model is gated"),
        (404, {"X-Error-Code": "RepoNotFound"}, "did not give a model of that name"),
        (503, {}, "the hub cannot be reached"),
    ],
)
def test_the_hubs_refusal_is_explained(status, headers, cause, use_hub, refusal):
    with hub_that_answers(status, headers) as endpoint:
        use_hub(endpoint)
        assert cause in refusal("generate", "someone/model", "--prompt", "a")


def test_an_unreachable_hub_is_explained(use_hub, refusal):
    with hub_that_answers(200, {}) as endpoint:
        use_hub(endpoint)
    assert "the hub cannot be reached" in refusal("generate", "someone/model", "--prompt", "a")


@pytest.mark.parametrize("name", ["runs/tinny", "/no/such/folder", "./model/x", "model"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, monkeypatch, refusal):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("asked the hub"))
    assert f"There is no folder {name}." in refusal("generate", name, "--prompt", "a")


def test_only_the_indexed_shards_are_downloaded_and_only_when_read(tmp_path, monkeypatch):
    remote, snapshot = make_folder(tmp_path / "remote", shards=2), tmp_path / "0123abc"
    others = {"pytorch_model.bin", "consolidated.safetensors", "modeling.py"}
    for name in others:
        (remote / name).touch()
    snapshot.mkdir()

    def download(name, revision, allow_patterns):
        assert revision == (snapshot.name if any(snapshot.iterdir()) else None)
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            (snapshot / path.name).write_bytes(path.read_bytes())
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    source = open_source("someone/model")
    assert [path.name for path in snapshot.iterdir()] == ["config.json"]
    assert source.reader(None)("norm").shape == (64,)
    assert {path.name for path in remote.iterdir()} - {path.name for path in snapshot.iterdir()} == others
