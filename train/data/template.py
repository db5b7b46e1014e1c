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
_FORMS: dict[str, object] = {
    "dict": {"key": MARK},
    "list": [{"key": MARK}],
    "parts": [{"type": "text", "text": MARK}] * 2,
}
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
            tools=[*chat.tools] if chat.tools else None,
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

    def _sample_with(self, field: str, value: object) -> str:
        """The text of a chat that holds `value`. `field` is "arguments", or the role whose content the value is."""
        arguments = value if field == "arguments" else self._arguments({"key": "."})
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
        calling, own = ANSWER | {"content": "", "tool_calls": [call]}, {"role": field, "content": value}
        chats: dict[str, list[Message]] = {
            "arguments": [QUESTION, calling],
            "tool": [QUESTION, calling, own | {"tool_call_id": _CALL_ID, "name": "f"}],
            "assistant": [QUESTION, own],
            "user": [own],
        }
        return self.sample(*chats.get(field, [own, QUESTION]))

    def _try_form(self, field: str, form: str) -> bool:
        """Whether the template writes a value of this form whole, and not as Python's repr or a dump of parts."""
        text = self._sample_with(field, _FORMS[form])
        return text.count(MARK) >= str(_FORMS[form]).count(MARK) and not re.search(
            f'\': \'{MARK}|"text": "{MARK}', text
        )

    @functools.cached_property
    def _takes_string_arguments(self) -> bool:
        """Many templates put a string of JSON in quotes, or where their own syntax for arguments belongs."""
        return self._sample_with("arguments", json.dumps(_FORMS["dict"])) == self._sample_with(
            "arguments", _FORMS["dict"]
        )

    def _arguments(self, arguments: object) -> object:
        """OpenAI's files hold a call's arguments as a string of JSON, and other files as an object."""
        if not self._writes("arguments", "dict"):
            return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        if isinstance(arguments, str) and not self._takes_string_arguments:
            return parsed_json(arguments, dict, "a call's arguments")
        return arguments

    def _content(self, role: str, content: object) -> object:
        if isinstance(content, list) and is_parts(content):
            return content if content and self._writes(role, "parts") else "".join(part["text"] for part in content)
        form = type(content).__name__
        if isinstance(content, str) or (form in _FORMS and self._writes(role, form)):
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
