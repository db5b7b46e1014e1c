import json
import random
import types

import jax
import numpy as np
import pytest
import tokenizers

from fp8jax_train.config import ModelConfig
from fp8jax_train.data.tokenizer import Tokenizer, load_tokenizer
from fp8jax_train.inference import decoding
from fp8jax_train.inference.decoding import Cached, Sampling, Uncached, continuation, pieces_of_text
from fp8jax_train.inference.forward import Forward
from fp8jax_train.inference.pretrained import opened
from fp8jax_train.models.cache import empty_cache
from tests.train.hf.folders import (
    FAMILIES,
    SPECIAL,
    TEXT,
    add_chat_tokenizer,
    byte_windows,
    chat_tokens,
    edit_config,
    make_folder,
    reference_logits,
    reference_loss,
)

PROMPT = list(b"Line 3")
SHORT = ("--seq-len", 32, "--max-tokens", 128)


def test_eval_puts_recipes_side_by_side(qwen, text, output):
    lines = output("eval", qwen, "--data", text, *SHORT).splitlines()
    rows = {name: [float(cell.replace(",", "")) for cell in cells] for name, *cells in map(str.split, lines[2:])}
    exact = reference_loss(qwen, byte_windows(4, 32))
    assert "128 tokens" in lines[0]
    assert list(rows) == ["bf16", "current", "rowwise", "block"]
    for name, (loss, perplexity, *rest) in rows.items():
        assert loss == pytest.approx(exact, rel=1e-3 if name == "bf16" else 5e-3)
        assert perplexity == pytest.approx(np.exp(loss), rel=1e-4)
        assert name == "bf16" or 0 != rest[0] == pytest.approx(loss - rows["bf16"][0], abs=2e-4)


def test_eval_with_an_fp8_cache_differs_a_little(qwen, text, output):
    options = ("--data", text, *SHORT, "--recipe", "BF16", "--dtype", "float32", "--json", "--kv-cache")
    plain, fp8 = (json.loads(output("eval", qwen, *options, cache))["recipes"]["bf16"] for cache in ("bf16", "fp8"))
    assert plain["loss"] == pytest.approx(reference_loss(qwen, byte_windows(4, 32)), abs=1e-5)
    assert 1e-6 < abs(fp8["perplexity"] / plain["perplexity"] - 1) < 0.01


def test_windows_make_each_token_a_target_once(qwen, tmp_path, text):
    (tmp_path / "short.txt").write_bytes(b"\xef\xbb\xbfab\r\nc")
    with opened(str(qwen)) as model:
        assert model.windows([str(tmp_path / "short.txt")], None, 100, "text").tokens.tolist() == [list(b"ab\nc")]
        assert bytes(model.windows([str(text)], 10, 25, "text").tokens[:, 1:].ravel().tolist()) == TEXT.encode()[1:31]
        (lines := tmp_path / "lines.jsonl").write_text('{"body": "ab"}\n{"body": "cd"}\nnever read\n')
        np.save(tokens := tmp_path / "tokens.npy", np.array([7, 8], np.uint16))
        assert model.windows([str(tokens), str(lines)], 3, 6, "body").tokens.tolist() == [
            [7, 8, *b"ab"],
            list(b"b\ncd"),
        ]


@pytest.mark.parametrize("recipe", ["bf16", "rowwise"])
def test_the_cache_changes_no_token_and_nothing_compiles_after_the_second(recipe, qwen, monkeypatch, caplog):
    monkeypatch.setattr(decoding, "_PREFILL_TOKENS", 5)
    found = []
    with opened(str(qwen), "fp32") as model:
        blocks = model.blocks(recipe)
        for reader in (Cached, Uncached):
            predict = reader(Forward(model.config), model.ends, blocks, 32)
            tokens = continuation(predict, PROMPT, 27, Sampling(temperature=1), 256)
            found.append([next(tokens), next(tokens)])
            with jax.log_compiles():
                caplog.clear()
                found[-1] += tokens
            assert not caplog.records
    assert found[0] == found[1]
    assert len(set(found[0])) > 15


@pytest.mark.parametrize(
    ("family", "fp8"), [("qwen2", False), ("qwen2", True), ("qwen3", False), ("gemma3", False), ("qwen3_moe", False)]
)
def test_cached_logits_are_the_references(family, fp8, tmp_path):
    tokens, folder = byte_windows(1, 31)[0].tolist(), make_folder(tmp_path / family, **FAMILIES[family])
    with opened(str(folder), "fp32") as model:
        predict = Cached(Forward(model.config, fp8), model.ends, model.blocks("bf16"), 32)
        found = np.concatenate([predict(tokens[:count])[0] for count in range(5, 33)])
    np.testing.assert_allclose(found, reference_logits(folder, tokens, fp8_cache=fp8)[4:], atol=1e-4)


@pytest.mark.parametrize("head_dim", [32, 64, 128])
def test_the_fp8_cache_takes_little_over_half_the_bytes(head_dim):
    caches = (empty_cache(ModelConfig(head_dim=head_dim), 1, 16, fp8) for fp8 in (True, False))
    fp8, bf16 = (sum(leaf.nbytes for leaf in jax.tree.leaves(cache)) for cache in caches)
    assert fp8 <= 0.55 * bf16


def test_generate_is_greedy_and_stops_at_the_end_of_text(tmp_path, output):
    def only_letters(tensors):
        tensors["lm_head.weight"][: ord("a")] = tensors["lm_head.weight"][ord("z") :] = 0

    folder, tokens = make_folder(tmp_path / "model", only_letters), list(PROMPT)
    for _ in range(8):
        tokens.append(int(reference_logits(folder, tokens)[-1].argmax()))
    command = ("generate", folder, "--prompt", "Line 3", "--max-tokens", 8, "--recipe", "bf16", "--dtype", "fp32")
    assert output(*command) == bytes(tokens).decode() + "\n"
    edit_config(folder, eos_token_id=[255, tokens[-1]])
    assert output(*command) == bytes(tokens[: tokens.index(tokens[-1], len(PROMPT))]).decode() + "\n"


def test_generate_samples_in_fp8_up_to_the_context(qwen, output):
    prompt = "[bold]" + "x" * 54
    printed = output("generate", qwen, "--prompt", prompt, "--temperature", 1, "--top-k", 9, "--kv-cache", "fp8")
    assert printed.startswith(prompt)
    assert 0 < len(printed.removesuffix("\n")) - len(prompt) <= 5


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0, 1, 0]),
        (Sampling(1.0), [0.1, 0.6, 0.3]),
        (Sampling(0.5), np.array([1, 36, 9]) / 46),
        (Sampling(1.0, top_k=2), [0, 2 / 3, 1 / 3]),
        (Sampling(1.0, top_p=0.7), [0, 2 / 3, 1 / 3]),
        (Sampling(1.0, top_p=0.01), [0, 1, 0]),
    ],
)
def test_sampling_follows_its_distribution(sampling, expected):
    rng = np.random.default_rng(0)
    draws = [sampling.choose(np.log([0.1, 0.6, 0.3]), rng) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=3) / 2000, expected, atol=0.03)


def test_a_character_of_several_tokens_is_shown_whole(chat_model):
    for tokenizer in (Tokenizer(), load_tokenizer(str(chat_model))):
        assert list(filter(None, pieces_of_text(tokenizer, list(b"caf"), iter("é!".encode())))) == ["é", "!"]


@pytest.mark.parametrize("seed", range(3))
def test_streamed_text_is_whole_under_byte_fallback(seed):
    """As in Llama 2, a word's token starts with its space, which the decoder drops at the start of a text."""
    words = ["▁tea", "▁for", "two", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: at for at, word in enumerate(words)}, []))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    tokenizer, rng = types.SimpleNamespace(backend=backend), random.Random(seed)
    texts = {" tea": [0], " for": [1], "two": [2]} | {char: [3 + byte for byte in char.encode()] for char in "\né茶"}
    chosen = rng.choices(list(texts), k=40)
    tokens = [token for text in chosen for token in texts[text]]
    assert "".join(pieces_of_text(tokenizer, [0], iter(tokens))) == "".join(chosen)
    # A byte that is no UTF-8 makes this decoder take back the line break before it, which has been shown already.
    shown = "".join(pieces_of_text(tokenizer, [0], iter([*texts["\n"], 3 + 0xFF, 1, *tokens])))
    assert shown.startswith("\n")
    assert shown.endswith(" for" + "".join(chosen))


def test_a_chat_is_answered_through_the_template_until_the_turn_ends(tmp_path, output):
    def only_letters(tensors):
        tensors["lm_head.weight"][: ord("a")] = tensors["lm_head.weight"][ord("z") :] = 0

    def greedy(folder):
        tokens = chat_tokens("Tea?", "")[0]
        for _ in range(6):
            tokens.append(int(reference_logits(folder, tokens)[-1].argmax()))
        return tokens[-6:]

    def reply(folder):
        options = ("--max-tokens", 6, "--recipe", "bf16", "--dtype", "fp32")
        return output("generate", add_chat_tokenizer(folder), "--chat", "--prompt", "Tea?", *options)

    letters = greedy(folder := make_folder(tmp_path / "endless", only_letters, vocab_size=272))
    assert reply(folder) == bytes(letters).decode() + "\n"

    def ends_its_turn(tensors):
        only_letters(tensors)
        tensors["lm_head.weight"][[SPECIAL["<done>"], letters[-1]]] = tensors["lm_head.weight"][[letters[-1], 0]]

    expected = letters[: letters.index(letters[-1])]
    assert reply(make_folder(tmp_path / "ending", ends_its_turn, vocab_size=272)) == bytes(expected).decode() + "\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--prompt", "x" * 65], "65 tokens, longer than the model's context of 64"),
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "\udcff"], "not UTF-8"),
        (["--prompt", "a", "--temperature", "nan"], "--temperature must be"),
        (["--prompt", "a", "--top-k", 5], "Add --temperature"),
        (["--prompt", "a", "--recipe", "stored"], "not stored in FP8"),
        (["--prompt", "a", "--kv-cache", "wide"], "Choose from: bf16, fp8, none"),
        (["--prompt", "a", "--chat"], "no chat template"),
    ],
)
def test_a_bad_request_is_refused(options, cause, qwen, refusal):
    assert cause in refusal("generate", qwen, *options)


def test_text_is_not_read_as_bytes_by_a_model_that_lost_its_tokenizer(tmp_path, refusal):
    assert "no tokenizer.json" in refusal("generate", make_folder(tmp_path / "m", vocab_size=300), "--prompt", "a")


def test_blocks_on_several_devices_give_the_same_loss_and_text(qwen, text, output, refusal):
    for command in (
        ("eval", qwen, "--data", text, "--recipes", "rowwise", *SHORT),
        ("generate", qwen, "--prompt", "Li", "--max-tokens", 4),
    ):
        assert output(*command, "--devices", 2) == output(*command)
    with opened(str(qwen)) as model:
        assert len({jax.tree.leaves(block)[0].sharding.mesh for block in model.blocks("bf16", 2)}) == 2
    assert "this machine has 8" in refusal(*command, "--devices", 9)
