"""Tiny random Hugging Face folders, and a NumPy decoder that reads them with none of the product's code."""

import json

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

from fp8jax_train.cli import main

ONE_WINDOW = ("--seq-len", 32, "--max-tokens", 32, "--dtype", "fp32")
TEXT = "".join(f"Line {n}: the {n * n % 17}th café serves {n % 7} cups of tea.\n" for n in range(60))
BASE = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama2": {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
    "mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": 48},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 8, "use_sliding_window": False},
}
DTYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}


def random_tensors(config):
    rng, width, hidden = np.random.default_rng(0), config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
        for name, size in {"q": queries, "k": keys, "v": keys}.items():
            layer[f"self_attn.{name}_proj.weight"] = (size, width)
            layer |= {f"self_attn.{name}_proj.bias": (size,)} if config["model_type"] == "qwen2" else {}
        layer |= {"self_attn.o_proj.weight": (width, queries), "mlp.down_proj.weight": (width, hidden)}
        layer |= {"mlp.gate_proj.weight": (hidden, width), "mlp.up_proj.weight": (hidden, width)}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    def values(name, shape):
        # Rows of different sizes, so that a scale in the wrong place shows.
        rows = 2 ** np.linspace(-2, 1, shape[0])[:, None] if "proj.weight" in name else 1
        return ("norm" in name) + rng.normal(size=shape) * rows / shape[-1] ** 0.5

    return {name: values(name, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}


def make_folder(folder, edit=None, shards=1, **changes):
    config = BASE | changes
    tensors = random_tensors(config)
    if edit:
        edit(tensors)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    places = {
        name: f"part-{n % shards}.safetensors" if shards > 1 else "model.safetensors" for n, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def tensors_of(folder):
    entries = [entry for path in folder.glob("*.safetensors") for entry in safetensors.deserialize(path.read_bytes())]
    return {name: np.frombuffer(of["data"], DTYPES[of["dtype"]]).reshape(of["shape"]) for name, of in entries}


def dequantized(folder):
    stored = {name: tensor.astype(np.float64) for name, tensor in tensors_of(folder).items()}
    for name in [name for name in stored if name.endswith(".weight")]:
        rows, cols = stored[name].shape[0], stored[name].shape[-1]
        if f"{name}_scale_inv" in stored:
            block = np.ones(config_of(folder)["quantization_config"]["weight_block_size"])
            stored[name] *= np.kron(stored[f"{name}_scale_inv"], block)[:rows, :cols]
        stored[name] *= stored.get(f"{name}_scale", 1)
    return stored


def _frequencies(config, head):
    frequencies = config.get("rope_theta", 1e4) ** (-np.arange(0, head, 2) / head)
    if not (scaling := config.get("rope_scaling")):
        return frequencies
    if "low_freq_factor" not in scaling:
        return frequencies / scaling["factor"]
    ends = scaling["low_freq_factor"], scaling["high_freq_factor"]
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    return frequencies * np.interp(turns, ends, (1 / scaling["factor"], 1))


def rounded(x, scale):
    return np.clip(x / scale, -448, 448).astype(DTYPES["F8_E4M3"]).astype(np.float64) * scale


def by_tensor(x, _):
    return rounded(x, np.abs(x).max() / 448)


def by_row(x, _):
    return rounded(x, 2 ** np.ceil(np.log2(np.abs(x).max(-1, keepdims=True) / 448)))


def reference_logits(folder, tokens, inputs=lambda x, module: x, fp8_cache=False):
    """For one sequence, in float64. Each module's input goes through `inputs`."""
    config, weights, count = config_of(folder), dequantized(folder), len(tokens)
    head = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    turn = np.exp(1j * np.arange(count)[:, None] * _frequencies(config, head))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return inputs(x, name) @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x):
        x = x.reshape(count, -1, head).swapaxes(0, 1)
        return x.repeat(config["num_attention_heads"] // len(x), axis=0)

    x = weights["model.embed_tokens.weight"][np.asarray(tokens)]
    for at in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        q, k, v = (heads(linear(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn.{name}_proj")) for name in "qkv")
        q, k = ((y[..., : head // 2] + 1j * y[..., head // 2 :]) * turn for y in (q, k))
        q, k = (np.concatenate([y.real, y.imag], -1) for y in (q, k))
        if fp8_cache:
            k, v = (rounded(y, (np.abs(y).max(-1, keepdims=True) / 448).astype(DTYPES["BF16"])) for y in (k, v))
        attention = np.tril(np.exp(q @ k.swapaxes(1, 2) / head**0.5))
        attended = attention / attention.sum(-1, keepdims=True) @ v
        x = x + linear(attended.swapaxes(0, 1).reshape(count, -1), f"{at}.self_attn.o_proj")
        gate, up = (linear(norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp.{n}_proj") for n in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down_proj")
    return norm(x, "model.norm") @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T


def byte_windows(count, length):
    tokens = np.frombuffer(TEXT.encode(), np.uint8).astype(np.int32)
    return np.stack([tokens[n * length : (n + 1) * length + 1] for n in range(count)])


def reference_loss(folder, windows, **options):
    logits = np.stack([reference_logits(folder, window[:-1], **options) for window in windows])
    return (np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, windows[:, 1:, None], -1)[..., 0]).mean()


def run(*arguments):
    """The exit status of an `fp8jax` command."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    return 0
