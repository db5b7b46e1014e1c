"""Chats under templates of every style. The oracle is transformers, on a copy of the template that writes «» itself."""

import dataclasses
import datetime
import random
import re

import pytest

from fp8jax_train.data.chat import end_of_turn, prompt_tokens
from fp8jax_train.data.template import Template
from fp8jax_train.errors import UserError
from tests.train.data.random_chats import in_another_form, random_chat, saved, shown, tokenizer_with

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %} {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
LAST_USER = (
    "{% set at = namespace(user=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set at.user = loop.index0 %}{% endif %}{% endfor %}"
)


def template(turn, other="{{ m.content }}<|end|>", before=TOOLS, after=PROMPT):
    """« and » stand around the assistant's turn."""
    body = f"<|start|>{{{{ m.role }}}}\n{{% if m.role == 'assistant' %}}«{turn}»{{% else %}}{other}{{% endif %}}"
    return f"{before}{{% for m in messages %}}{body}{{% endfor %}}{after}"


PLAIN = template("{{ m.reasoning_content }}{{ m.content }}" + CALLS + "<|end|>")
STYLES = {
    "plain": PLAIN,
    "reads the first message": "{{ 'Be kind.' if messages[0].role != 'system' }}" + PLAIN,
    "needs a question": LAST_USER + "{{ raise_exception('No question.') if at.user < 0 }}" + PLAIN,
    "has its own syntax for calls": PLAIN.replace(
        "{{ c.function.arguments | tojson }}",
        "({% if c.function.arguments is string %}{{ c.function.arguments }}{% else %}"
        "{% for key, value in c.function.arguments.items() %}{{ key }}='{{ value }}'{% endfor %}{% endif %})",
    ),
    "trims and concatenates": template("{{ m.content | trim }}" + CALLS + "<|end|>", "{{ m.content + '<|end|>' }}"),
    "drops earlier reasoning": template(
        "{% if loop.index0 > at.user and (loop.last or m.reasoning_content) %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}" + CALLS + "<|end|>{{ '\\n' }}",
        before=LAST_USER + TOOLS,
    ),
    "opens the reasoning in the prompt": template(
        "{{ m.content }}" + CALLS + "<|end|>", after=PROMPT.replace("\n", "\n<think>")
    ),
    "closes calls and the last turn apart": template(
        "{{ m.thinking if loop.last }}{{ m.content }}" + CALLS + "{{ '<|call|>' if m.tool_calls else "
        "'<|return|>' if loop.last else '<|end|>' }}"
    ),
    "moves the tools to the last question": template(
        "{{ m.content }}" + CALLS + "<|end|>",
        "{% if loop.index0 == at.user %}" + TOOLS + "{% endif %}{{ m.content }}<|end|>",
        before=LAST_USER,
    ),
    "writes the last result apart": template(
        "{{ m.content }}" + CALLS + "<|end|>", "{{ m.content }}{{ ' ' if m.role == 'tool' and not loop.last }}<|end|>"
    ),
    "has no special tokens": PLAIN.replace("<|end|>", "{{ '\\n\\n' }}").replace("<|start|>", "### "),
}


def unmarked(source):
    return re.sub("[«»]", "{{ '' }}", source)


def with_generation(source):
    return source.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def expected(tokenizer, source, record):
    oracle = re.sub("[«»]", lambda edge: f"{{{{ '{edge[0]}' if m.weight != 0 }}}}", source)
    messages = [message | {"thinking": message.get("reasoning_content", "")} for message in record["messages"]]
    options = {"tools": record.get("tools"), "chat_template": oracle, "tokenize": False}
    return tokenizer.pretrained.apply_chat_template(messages, **options)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("edges", [unmarked, with_generation])
def test_the_text_is_transformers_and_exactly_the_assistants_turns_count(tmp_path, style, edges):
    tokenizer, rng = tokenizer_with(tmp_path, edges(STYLES[style])), random.Random(style)
    for suffix in ("jsonl", "parquet") * 2:
        records = [random_chat(rng) for _ in range(8)]
        found = shown(saved(tmp_path / f"chats.{suffix}", in_another_form(records, rng)), tokenizer)
        assert found == [expected(tokenizer, STYLES[style], record) for record in records]


def test_the_messages_rendered_grow_in_step_with_a_chat(tmp_path, monkeypatch):
    tokenizer, render, counts = (
        tokenizer_with(tmp_path, unmarked(STYLES["drops earlier reasoning"])),
        Template.render,
        [],
    )
    monkeypatch.setattr(
        Template, "render", lambda *args, **kwargs: counts.append(len(args[2])) or render(*args, **kwargs)
    )
    record = random_chat(random.Random(0), rounds=200)
    shown(saved(tmp_path / "a.jsonl", [record]), tokenizer)
    assert sum(counts) < 12 * len(record["messages"])


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def one(tmp_path, source, *messages, suffix="jsonl", **fields):
    path = saved(tmp_path / f"a.{suffix}", [{"messages": messages, **fields}])
    (text,) = shown(path, tokenizer_with(tmp_path, unmarked(source) if isinstance(source, str) else source))
    return text.replace("<|start|>", "").replace("<|end|>", ";")


ASK, ANSWER = say("user", "Tide?"), say("assistant", "Low.")
CALL = {"function": {"name": "tide", "arguments": {"port": None, "now": True}}}
WRITTEN_CALL = ' tide{"port": null, "now": true}'


@pytest.mark.parametrize(
    ("source", "message", "text"),
    [
        (PLAIN, say("assistant", None, tool_calls=[CALL]), WRITTEN_CALL),
        (PLAIN.replace("arguments | tojson", "arguments"), say("assistant", "", tool_calls=[CALL]), WRITTEN_CALL),
        (PLAIN, say("assistant", None, function_call=CALL["function"]), WRITTEN_CALL),
        (
            PLAIN,
            say("assistant", [{"type": "thinking", "thinking": "Hm."}, "Lo", {"type": "output_text", "text": "w"}]),
            "Hm.Low",
        ),
        (PLAIN, say("assistant", {"tide": None}), '{"tide": null}'),
        (PLAIN, say("assistant", 0), "0"),
        (
            template("{% for part in m.content %}({{ part.text }}){% endfor %}<|end|>"),
            say("assistant", ["a", "b"]),
            "(a)(b)",
        ),
        (template("{{ m.content | replace('Low.', 'High.') }}<|end|>"), ANSWER, "High."),
    ],
    ids=map(str, range(8)),
)
def test_a_turn_is_written_in_a_form_that_its_template_takes(tmp_path, source, message, text):
    assert one(tmp_path, source, ASK, message) == f"user\nTide?;assistant\n«{text};»"


def test_a_template_that_marks_would_change_is_read_without_them(tmp_path):
    source = template("{{ m.content }}<|end|>", "{{ m.content }}{{ '!' if m.content.endswith('?') }}<|end|>")
    assert one(tmp_path, source, ASK, ANSWER, ASK, ANSWER) == "user\nTide?!;assistant\n«Low.;»" * 2


def test_a_chat_with_tools_gets_the_tool_use_template_and_a_record_may_set_variables(tmp_path):
    sources = {"default": "{{ mood }}" + PLAIN, "tool_use": "Tools: " + PLAIN}
    named = [{"name": name, "template": unmarked(source)} for name, source in sources.items()]
    assert one(tmp_path, named, ASK, ANSWER, tools=[{"name": "f"}]).startswith('Tools: {"name": "f"};user')
    assert one(tmp_path, named, ASK, ANSWER, tools=[], chat_template_kwargs={"mood": "Calm."}).startswith("Calm.user")


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        (
            PLAIN.replace("in messages", "in messages if m.role != 'human'"),
            [say("human", "?")],
            "message 1, whose role",
        ),
        (PLAIN.replace("in messages", "in messages if m.role != 'system'"), [ASK, say("system", "!")], "message 2"),
        (
            PLAIN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            [ASK, say("assistant", "", tool_calls=[CALL] * 2)],
            "a tool call of message 2",
        ),
        (PLAIN, [say("user", [{"type": "image_url", "image_url": "a.png"}])], "message 1 has content that is not text"),
        (PLAIN, [ASK, say("assistant", "Low.", weight=0.5)], "message 2 has the weight 0.5"),
        (PLAIN, [ASK, say("assistant", "", tool_calls="[{")], "tool_calls must be a JSON list"),
        (
            PLAIN,
            [ASK, say("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])],
            "arguments must be a JSON object",
        ),
    ],
    ids=map(str, range(7)),
)
def test_what_cannot_be_trained_on_as_written_is_refused(tmp_path, source, messages, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        one(tmp_path, source, *messages, ANSWER)


def test_a_timestamp_in_parquet_is_refused(tmp_path):
    call = {"function": {"name": "tide", "arguments": {"day": datetime.datetime(2020, 1, 1)}}}
    with pytest.raises(UserError, match="row 1: this chat holds a value that is no text"):
        one(tmp_path, PLAIN, ASK, say("assistant", "", tool_calls=[call]), suffix="parquet")


def test_what_a_template_has_no_place_for_is_named_once(tmp_path, capsys):
    source = template("{{ m.content if not m.tool_calls }}" + CALLS + "<|end|>", before="")
    record = {
        "messages": [ASK, say("assistant", "Wait.", reasoning="Hm.", tool_calls=[CALL])],
        "tools": [{"name": "f"}],
    }
    shown(saved(tmp_path / "a.jsonl", [record] * 3), tokenizer_with(tmp_path, unmarked(source)))
    kinds = re.findall(r"leaves out (.*) in 3 chat\(s\), first at .*line 1", capsys.readouterr().err)
    assert kinds == ["the tool definitions", "text beside a tool call", "reasoning"]


def test_today_is_the_tokenizers_date(tmp_path):
    tokenizer = tokenizer_with(tmp_path, "\n {{ strftime_now('%d %b %Y, %-m') }}" + unmarked(PLAIN))
    path = saved(tmp_path / "a.jsonl", [{"messages": [ASK, ANSWER]}])
    theirs = tokenizer.pretrained.apply_chat_template([ASK, ANSWER], tokenize=False)
    assert re.sub("[«»]", "", *shown(path, tokenizer)) == theirs
    assert shown(path, dataclasses.replace(tokenizer, date=datetime.date(2020, 2, 3)))[0].startswith(
        "\n 03 Feb 2020, 2<"
    )


def test_a_prompt_opens_a_turn_and_its_closing_token_is_known(tmp_path):
    tokenizer = tokenizer_with(tmp_path, unmarked(PLAIN))
    prompt = tokenizer.backend.decode(prompt_tokens(tokenizer, [ASK]), skip_special_tokens=False)
    assert prompt == "<|start|>user\nTide?<|end|><|start|>assistant\n"
    assert end_of_turn(tokenizer) == tokenizer.backend.token_to_id("<|end|>")
    assert end_of_turn(tokenizer_with(tmp_path, unmarked(STYLES["has no special tokens"]))) is None
