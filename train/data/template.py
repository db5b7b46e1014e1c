"""Running a tokenizer's chat template through transformers, on values in a form that the template can write."""

import datetime
import functools
import json
import re
import secrets

from ..errors import UserError
from .messages import Chat, Message, is_parts, parsed_json
from .tokenizer import Tokenizer

# Put into a text to see where the template writes it. No chat holds it, and no filter changes digits.
MARK = str(10**24 + secrets.randbelow(10**24))

_CALL_ID = "a1b2c3d4e"  # Mistral's templates ask for nine letters and digits.
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "f", "description": "A tool.", "parameters": _PARAMETERS}}
QUESTION, ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}


def _clock(date: datetime.date) -> str:
    """Jinja that replaces transformers' `strftime_now`, so that a run's text is the same on every day."""
    codes = (f"%{flag}{letter}" for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ" for flag in ("", "-"))
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"


class Template:
    """The template that transformers chooses for chats with tools, or for chats without."""

    def __init__(self, tokenizer: Tokenizer, has_tools: bool) -> None:
        assert tokenizer.pretrained is not None
        self._pretrained, self._tools = tokenizer.pretrained, [_TOOL] if has_tools else None
        source = self._pretrained.get_chat_template(tools=self._tools)
        self.source = _clock(tokenizer.date) * ("strftime_now" in source) + source
        self._writes = functools.cache(self._try_form)

    def render(self, chat: Chat, messages: list[Message], prompt: bool = False, source: str | None = None) -> str:
        """`messages`, with the tools and variables of `chat`. With `prompt`, the assistant's next turn is opened."""
        text = self._pretrained.apply_chat_template(
            messages,
            tools=chat.tools,
            chat_template=source or self.source,
            add_generation_prompt=prompt,
            tokenize=False,
            **(chat.variables or {}),
        )
        return str(text)

    def sample(self, *messages: Message, prompt: bool = False) -> str:
        """The text of made-up messages, or nothing if the template refuses them."""
        try:
            return self.render(Chat(messages=[], tools=self._tools), list(messages), prompt)
        except Exception:  # A template is a program, and can fail in any way.
            return ""

    def _try_form(self, field: str, value_json: str) -> bool:
        """Whether the template writes this value whole: not dropped, as Python's repr, or as JSON inside JSON.

        `field` is "arguments", or the role whose content the value is.
        """
        value = json.loads(value_json)
        arguments = value if field == "arguments" else self._arguments({"key": "."}) if field == "tool" else None
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
        calling, own = ANSWER | {"content": "", "tool_calls": [call]}, {"role": field, "content": value}
        chats = {
            "arguments": [QUESTION, calling],
            "tool": [QUESTION, calling, own | {"tool_call_id": _CALL_ID, "name": "f"}],
            "assistant": [QUESTION, own],
            "user": [own],
        }
        text = self.sample(*chats.get(field, [own, QUESTION]))
        return text.count(MARK) >= value_json.count(MARK) and not re.search(f'(\'|\\\\"|"text": "){MARK}', text)

    def _arguments(self, arguments: object) -> object:
        """OpenAI's files hold a string of JSON and others an object. Most templates can write only one of the two."""
        sample = json.dumps({"key": MARK})
        takes_object, takes_string = (self._writes("arguments", form) for form in (sample, json.dumps(sample)))
        if isinstance(arguments, str):
            return (
                parsed_json(arguments, dict, "a call's arguments") if takes_object and not takes_string else arguments
            )
        return json.dumps(arguments, ensure_ascii=False) if takes_string and not takes_object else arguments

    def _content(self, role: str, content: object) -> object:
        if isinstance(content, list) and is_parts(content):
            takes_parts = content and self._writes(role, json.dumps([{"type": "text", "text": MARK}] * 2))
            return content if takes_parts else "".join(part["text"] for part in content)
        sample = {dict: {"key": MARK}, list: [{"key": MARK}]}.get(type(content))
        if isinstance(content, str) or (sample and self._writes(role, json.dumps(sample))):
            return content
        return json.dumps(content, ensure_ascii=False)

    def _call(self, call: Message) -> Message:
        function = call.get("function", call)
        if "arguments" in function:
            function = function | {"arguments": self._arguments(function["arguments"] or {})}
        return call | ({"function": function} if "function" in call else function)

    def adapted(self, message: Message) -> Message:
        """The message with each value that this template would garble changed to a form that it writes."""
        calls = {"tool_calls": [self._call(call) for call in message["tool_calls"]]} if "tool_calls" in message else {}
        return message | {"content": self._content(message["role"], message["content"])} | calls


_cached_template = functools.lru_cache(maxsize=4)(Template)


def template_for(chat: Chat, tokenizer: Tokenizer) -> Template:
    if not has_template(tokenizer):
        raise UserError(
            f"the tokenizer {tokenizer.name} has no chat template.\n"
            "Name an instruction-tuned model's tokenizer, or put a chat_template.jinja beside tokenizer.json."
        )
    return _cached_template(tokenizer, bool(chat.tools))


def has_template(tokenizer: Tokenizer) -> bool:
    return tokenizer.pretrained is not None and bool(tokenizer.pretrained.chat_template)
