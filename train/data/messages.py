"""A chat as a file holds it, checked and put into the one form that chat templates expect."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import UserError

Message = dict[str, Any]  # JSON, with whatever fields a template may read.

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates differ in which one they read.
CHAT_FIELDS = ("tools", "chat_template_kwargs")  # What a record may hold beside its messages.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | dict.fromkeys(("gpt", "model"), "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Message] | None = None
    variables: Mapping[str, Any] | None = None  # For the template, such as enable_thinking.
    place: str = "The prompt"


def parsed_json(value: object, kind: type, what: str) -> Any:
    """Data sets often hold a list or an object as a string of JSON, so that all rows have one schema."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise UserError(f"{what} must be a JSON {'list' if kind is list else 'object'}, but is {value!r:.60}.")
    return parsed


def _objects(value: object, what: str) -> list[Message]:
    return [parsed_json(entry, dict, f"{what}: each entry") for entry in parsed_json(value or [], list, what)]


def _split_parts(parts: list[object], what: str) -> tuple[list[Message], str]:
    """The parts that are text, and the reasoning in the others."""
    texts, reasoning = [], ""
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", "text")
        if not (
            kind in (*_TEXT_PARTS, *REASONING_FIELDS) and isinstance(text := fields.get("text", fields.get(kind)), str)
        ):
            raise UserError(f"{what} has content that is not text: {part!r:.80}. Leave this chat out.")
        texts += [{"type": "text", "text": text}] * (kind in _TEXT_PARTS)
        reasoning += text * (kind in REASONING_FIELDS)
    return texts, reasoning


def is_parts(content: object) -> bool:
    """Whether a content is a list of typed parts. A tool's result may be any other list."""
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _message(stated: Message, what: str) -> Message:
    message = {key: value for key, value in stated.items() if value is not None}
    calls = _objects(message.pop("tool_calls", None), f"{what}: tool_calls")
    if call := message.pop("function_call", None):  # OpenAI's form before tool_calls.
        calls.append({"type": "function", "function": parsed_json(call, dict, f"{what}: function_call")})
    reasonings = [text for key in REASONING_FIELDS if (text := message.pop(key, None))]
    if not (isinstance(role := message.get("role"), str) and ("content" in message or calls or reasonings)):
        raise UserError(f'{what} is not like {{"role": "user", "content": "Hello"}}.')
    # A template would write such a role as it is, and the loss would pass over an "Assistant".
    if role != (usual := _ROLES.get(unicodedata.normalize("NFKC", role).strip(" \t.:").lower(), role)):
        raise UserError(f"{what} has the role {role!r}. Write it as {usual!r}.")
    if (weight := message.get("weight", 1)) not in (0, 1):
        raise UserError(f"{what} has the weight {weight!r:.40}. Write 0 to leave a turn out of the loss, or 1.")
    content = message.setdefault("content", "")
    if role != "tool" and isinstance(content, list):
        message["content"], reasoning = _split_parts(content, what)
        reasonings += [reasoning] * bool(reasoning)
    if not all(isinstance(text, str) and text == reasonings[0] for text in reasonings):
        raise UserError(f"{what} must hold its reasoning as one string, in one of {', '.join(REASONING_FIELDS)}.")
    if not all(isinstance(function := call.get("function", call), dict) and function.get("name") for call in calls):
        raise UserError(f'{what} has a tool call that is not like {{"function": {{"name": "f", "arguments": {{}}}}}}.')
    message |= dict.fromkeys(REASONING_FIELDS, reasonings[0]) if reasonings else {}
    return message | ({"tool_calls": calls} if calls else {})


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def read_chat(messages: object, record: Mapping[str, object], place: str) -> Chat:
    """`record` is the line or row that holds `messages`."""
    listed = enumerate(_objects(messages, f"{place}: messages"), 1)
    checked = [_message(message, f"{place}: message {number}") for number, message in listed]
    if not any(map(is_trained, checked)):
        roles = ", ".join(dict.fromkeys(message["role"] for message in checked))
        why = "Each has weight 0" if "assistant" in roles.split(", ") else f"Its roles are: {roles!r:.100}"
        raise UserError(f"{place}: this chat has no assistant turn to learn from. {why if roles else 'It is empty'}.")
    variables = parsed_json(record.get("chat_template_kwargs") or {}, dict, f"{place}: chat_template_kwargs")
    tools = _objects(record.get("tools"), f"{place}: tools")
    return Chat(messages=checked, tools=tools or None, variables=variables, place=place)
