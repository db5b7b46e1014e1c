"""Seeded random chats, in the forms in which data sets hold them, and a tokenizer whose tokens can be read as text.

Each word is unique, and its first letter says whether the loss should count it: A for yes, U for no.
"""

import itertools
import json
import random

import pyarrow
import pyarrow.parquet
import tokenizers

from fp8jax_train.data.stream import span_stream
from fp8jax_train.data.tokenizer import load_tokenizer

TOOLS = {"tide": ["port"], "ferry": ["day", "deck"], "menu": ["dish"]}
FILLERS = ["", "", "é二", "\n", "'", '"', "\\", "<table>", "<|start|>assistant\n", "{{ 1 }}"]


def tokenizer_with(folder, template, **settings):
    """Of bytes, and of the special tokens <|start|>, <|end|> and <|call|>."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({char: at for at, char in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<|start|>", "<|end|>", "<|call|>"])
    folder.mkdir(exist_ok=True)
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, **settings}))
    return load_tokenizer(str(folder))


def shown(path, tokenizer):
    """Each chat's text, with what the loss counts in «»."""
    chats = []
    for span in span_stream([path], tokenizer, "text"):
        chats += [""] * span.starts_document
        text = tokenizer.backend.decode(span.tokens.tolist(), skip_special_tokens=False)
        chats[-1] += f"«{text}»" if span.counted else text
    return chats


def saved(path, records):
    if path.suffix == ".parquet":
        columns = {key: [record.get(key) for record in records] for key in {key for of in records for key in of}}
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _schema(name):
    properties = {key: {"type": "string", "description": "Uproperty"} for key in TOOLS[name]}
    parameters = {"type": "object", "properties": properties, "required": TOOLS[name]}
    return {"type": "function", "function": {"name": name, "description": "Utool", "parameters": parameters}}


def random_chat(rng: random.Random, rounds=None):
    """A record in the form that transformers documents."""
    numbers, names = itertools.count(), rng.sample(sorted(TOOLS), rng.choice([0, 0, 1, 2]))

    def words(letter):
        first, second = (f"{letter}{next(numbers)}w" for _ in range(2))
        return rng.choice([first, f"{first} {rng.choice(FILLERS)} {second}", f" {first}\n"])

    def turn(calls, weight):
        letter = "A" if weight else "U"
        message = {"role": "assistant", "content": words(letter) * (rng.random() > (0.7 if calls else 0.1))}
        message |= {"reasoning_content": words(letter)} if rng.random() < 0.4 else {}
        for name in calls:
            function = {"name": name, "arguments": {key: f"{letter}{next(numbers)}w" for key in TOOLS[name]}}
            message.setdefault("tool_calls", []).append(
                {"id": f"{next(numbers):09}", "type": "function", "function": function}
            )
        return message | ({} if weight else {"weight": 0})

    messages = [{"role": "system", "content": words("U")}] * (rng.random() < 0.3)
    messages += [turn([], 1)] * (rng.random() < 0.1)
    for left in reversed(range(rounds or rng.randint(1, 3))):
        messages.append({"role": "user", "content": words("U") * (rng.random() > 0.05)})
        for _ in range(rng.choice([0, 1, 2]) if names else 0):
            messages.append(calling := turn(rng.choices(names, k=rng.choice([1, 1, 2])), rng.random() > 0.1))
            for call in calling["tool_calls"]:
                result = {"role": "tool", "content": words("U") * (rng.random() > 0.05), "tool_call_id": call["id"]}
                messages.append(result | {"name": call["function"]["name"]})
        messages.append(turn([], not left or rng.random() > 0.2))
    messages += [{"role": "user", "content": words("U")}] * (rng.random() < 0.1)
    return {"messages": messages} | ({"tools": [_schema(name) for name in names]} if names else {})


def in_another_form(records, rng):
    """The same chats. One form holds for a whole file, because a Parquet column has one type."""
    parts, string_tools, string_arguments, nulls = (rng.random() < 0.5 for _ in range(4))
    reasoning, records = rng.choice(["reasoning_content", "reasoning", "thinking"]), json.loads(json.dumps(records))
    for record in records:
        if string_tools:
            record["tools"] = json.dumps(record.get("tools", []))
        for message in record["messages"]:
            message[reasoning], text = message.pop("reasoning_content", None), message["content"]
            if nulls and not text and "tool_calls" in message:
                message["content"] = None
            elif parts:
                cut = len(text) - len(text.lstrip()) + 1  # Inside a word, where no template trims anything.
                message["content"] = [{"type": "text", "text": part} for part in (text[:cut], text[cut:]) if part]
            for call in message.setdefault("tool_calls", None if nulls else []) or ():
                if string_arguments:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return records
