import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

from fp8jax_train.data.cache import token_files
from fp8jax_train.data.dataset import Dataset
from fp8jax_train.data.stream import span_stream
from fp8jax_train.data.tokenizer import load_tokenizer
from fp8jax_train.data.windows import Corpus
from fp8jax_train.errors import UserError
from fp8jax_train.parallel.mesh import one_device_mesh
from tests.train import small

WORDS = ["<s>", "<end>", "user", "assistant", "think", "tea", "milk", "yes", "no", "?"]
TURNS = "{% for m in messages %} {{ m.role }} BODY{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
TEMPLATES = {
    "plain": "{{ m.content }} <end>",
    "marked": "{% if m.role == 'user' %}{{ m.content }} <end>{% else %}"
    "{% generation %}{{ m.content }} <end>{% endgeneration %}{% endif %}",
    "last_turn_differs": "{{ 'think ' if loop.last and m.role != 'user' }}{{ m.content }}<end>",
}


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def tokenizer_with(folder, body=TEMPLATES["plain"]):
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.add_special_tokens(WORDS[:2])
    made.save(str(folder / "tokenizer.json"))
    template = body and "{{ bos_token }}" + TURNS.replace("BODY", body)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": template}))
    return load_tokenizer(str(folder))


def saved(folder, *chats):
    (path := folder / "chats.jsonl").write_text("".join(json.dumps({"messages": of}) + "\n" for of in chats))
    return path


def tokens_and_mask(path, tokenizer):
    spans = list(span_stream([path], tokenizer, "text"))
    return [int(t) for span in spans for t in span.tokens], [span.counted for span in spans for _ in span.tokens]


def shown(tokens, counted):
    """The words, with those that the loss counts in capitals."""
    return " ".join(WORDS[token].upper() if of else WORDS[token] for token, of in zip(tokens, counted, strict=True))


@pytest.mark.parametrize("style", TEMPLATES)
def test_only_the_assistants_turns_count(tmp_path, style):
    found = tokens_and_mask(
        saved(tmp_path, chat("tea", "yes", "milk", "no")), tokenizer_with(tmp_path, TEMPLATES[style])
    )
    think = "THINK " * (style == "last_turn_differs")
    assert shown(*found) == f"<s> user tea <end> assistant YES <END> user milk <end> assistant {think}NO <END>"


def test_parquet_gives_the_same_chats(tmp_path):
    chats, tokenizer = [chat("tea", "yes"), chat("milk", "no", "tea", "no")], tokenizer_with(tmp_path)
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "a.parquet")
    assert tokens_and_mask(tmp_path / "a.parquet", tokenizer) == tokens_and_mask(saved(tmp_path, *chats), tokenizer)


def test_chats_are_packed_whole_and_every_reply_counts_once(tmp_path):
    lengths, tokenizer = np.random.default_rng(0).integers(1, 6, 40), tokenizer_with(tmp_path)
    path = saved(tmp_path, *(chat("tea", "yes " * length) for length in lengths))
    config = small.config("data.mask_documents=true", "data.val_path=x", "data.batch_size=1", "data.seq_len=23")
    corpus = Corpus("chats", token_files([path], config, tokenizer, tmp_path / "cache"))
    dataset, replies = Dataset([corpus], config, [corpus]), []
    for index in range(dataset.sources[0].epoch):
        batch = dataset.batch(one_device_mesh(), index)
        tokens, counted, documents = (np.asarray(rows[0]) for rows in (batch.tokens, batch.counted, batch.documents))
        for document in np.unique(documents[counted]):
            own = documents == document
            assert shown(tokens[:-1][own][:5], [False] * 5) == "<s> user tea <end> assistant"
            replies.append(shown(tokens[1:][own & counted], counted[own & counted]))
    assert sorted(replies) == sorted("YES " * length + "<END>" for length in lengths)
    corpus.files[0].path.with_suffix(".npy.marks").unlink()
    with pytest.raises(UserError, match="says what the assistant wrote"):
        token_files([corpus.files[0].path], config, tokenizer, tmp_path / "cache")


@pytest.mark.parametrize(
    ("messages", "body", "message"),
    [
        (chat("tea"), TEMPLATES["plain"], r"chats\.jsonl, line 1: this chat has no assistant turn"),
        ([{"from": "gpt", "value": "no"}], TEMPLATES["plain"], "line 1: message 1 is not like"),
        ([*chat("tea", "no", "so"), {"role": "Assistant", "content": "no"}], None, "4 has the role 'Assistant'"),
        ([*chat("tea", "no", "so"), {"role": "gpt", "content": "no"}], None, "'gpt'. Write it as 'assistant'"),
        (chat("tea", "no"), None, "has no chat template"),
        (chat("tea", "no"), "{{ raise_exception('no system turn') }}", "line 1: .* fails: no system turn"),
        (chat("tea", "no"), "{{ m.clear() }}", "fails: .*unsafe"),
        (chat("tea", "no"), "{{ m.content.__class__.__mro__ }}", "fails: .*unsafe"),
    ],
)
def test_a_bad_chat_or_template_is_named(tmp_path, messages, body, message):
    with pytest.raises(UserError, match=message):
        tokens_and_mask(saved(tmp_path, messages), tokenizer_with(tmp_path, body))


# SmolLM2's template does not mark the assistant's text, and transformers needs that for a mask.
SMOLLM2_TURN = r"{{'<|im_start|>' + message['role'] + '" + "\n" + r"' + message['content'] + '<|im_end|>' + '" + "\n'}}"
SMOLLM2_MARKED = (
    "{% if message['role'] == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}"
    "{{ message['content'] + '<|im_end|>\n' }}{% endgeneration %}{% else %}" + SMOLLM2_TURN + "{% endif %}"
)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_tokens_and_masks_are_those_of_transformers(tmp_path, name):
    ours = load_tokenizer(name)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(ours.path.parent)
    marked = theirs.chat_template.replace(SMOLLM2_TURN, SMOLLM2_MARKED)
    turns = chat("Thé ou café ?", "二 cups.\n\n  - milk\n", " And then?", "\n Nothing <b>more</b> 🙂")
    for messages in (turns, turns[:2], turns[:3], [{"role": "system", "content": "Be brief."}, *turns]):
        options = {"return_dict": True, "return_assistant_tokens_mask": True, "chat_template": marked}
        tokens, counted = tokens_and_mask(saved(tmp_path, messages), ours)
        assert tokens == theirs.apply_chat_template(messages, return_dict=True)["input_ids"]
        assert counted == list(map(bool, theirs.apply_chat_template(messages, **options)["assistant_masks"]))
