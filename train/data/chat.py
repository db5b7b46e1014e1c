"""A chat's text, and where in that text the assistant speaks.

A template that has `{% generation %}` blocks says so itself. For any other, the chat is rendered once more with a mark
at the end of each message. A turn then starts where the prompt for it ends, and ends with its closing token:

    <|im_start|>user\\nTea?[mark]<|im_end|>\\n<|im_start|>assistant\\nYes.[mark]<|im_end|>\\n
                                |------ from the prompt -----------|------ counts --------|

Only the few messages around a turn are rendered for it, so the time is linear in the chat's length. A mark that is
missing from the text shows what the template left out.
"""

import bisect
import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UserError
from .messages import REASONING_FIELDS, Chat, Message, is_parts, is_trained
from .template import ANSWER, MARK, QUESTION, Template, has_template, template_for
from .tokenizer import Tokenizer

Range = tuple[int, int]

_CONTENT, _REASONING, _TOOLS, _FIRST_CALL = range(4)  # What a mark is on. Later calls count up from the first.
_MARKS = re.compile(MARK + r"(\d{8})(\d{5})")
_MARK_LENGTH = len(MARK) + 13
_TAG = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"
_CLOSING_TAGS_REVERSED = re.compile(r"(?:\s|>[^<>\s]+<)*")
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_ADVICE = "Mark the assistant's text in the template with {% generation %}"


class Rendered(NamedTuple):
    text: str
    counted: list[Range]  # Of characters, in order.
    left_out: list[str]  # The kinds of text in the chat that the template has no place for.


def _mark(index: int, slot: int) -> str:
    return f"{MARK}{index:08}{slot:05}"


def _with_mark(text: str, mark: str) -> str:
    """Before any spaces and tags at the end, because templates trim those, and look for such tags as </think>."""
    end = len(_CLOSING_TAGS_REVERSED.sub("", text[::-1], count=1))
    return text[:end] + mark + text[end:] if end else text


def _with_marked_name(entry: Message, mark: str) -> Message:
    """Of a tool or a call. A call's last argument is marked too, for a template that writes no names."""
    function = dict(entry.get("function", entry))
    function["name"] = f"{function.get('name', '')}{mark}"
    if isinstance(arguments := function.get("arguments"), dict) and arguments:
        *others, (key, value) = arguments.items()
        function["arguments"] = dict([*others, (key + mark, value)])
    return entry | {"function": function} if "function" in entry else function


def _marked(index: int, message: Message) -> Message:
    marked, content, mark = dict(message), message["content"], _mark(index, _CONTENT)
    if isinstance(content, str):
        marked["content"] = _with_mark(content, mark)
    elif is_parts(content):
        marked["content"] = [*content[:-1], content[-1] | {"text": _with_mark(content[-1]["text"], mark)}]
    if reasoning := message.get(REASONING_FIELDS[0]):
        marked |= dict.fromkeys(REASONING_FIELDS, _with_mark(reasoning, _mark(index, _REASONING)))
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_with_marked_name(call, _mark(index, at)) for at, call in enumerate(calls, _FIRST_CALL)]
    return marked


def _find_marks(text: str) -> dict[tuple[int, int], list[int]]:
    """For each message index and slot, the positions at which its marks end."""
    positions: dict[tuple[int, int], list[int]] = {}
    for match in _MARKS.finditer(text):
        positions.setdefault((int(match[1]), int(match[2])), []).append(match.end())
    return positions


def _left_out(chat: Chat, messages: list[Message], text: str) -> list[str]:
    """Refuses a chat of which a message or a call is not in the marked `text`, and names any lesser loss."""
    written, kinds = _find_marks(text), ["the tool definitions"] * (bool(chat.tools) and _mark(0, _TOOLS) not in text)
    for index, message in enumerate(messages):
        lost = {slot for _, slot in _find_marks(repr(message)) if (index, slot) not in written}
        if any(slot >= _FIRST_CALL for slot in lost):
            raise ValueError(f"it leaves out a tool call of message {index + 1}. Use a template that writes it")
        if _CONTENT in lost and "tool_calls" not in message:
            raise ValueError(f"it leaves out the content of message {index + 1}, whose role is {message['role']!r}")
        kinds += ["text beside a tool call"] * (_CONTENT in lost) + ["reasoning"] * (_REASONING in lost)
    return list(dict.fromkeys(kinds))


def _shared_length(first: str, second: str) -> int:
    """Of the start that two texts share, without a part of a tag: <think> and <table> share nothing."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    return len(shared if shared == first else re.sub(r"<[^<>\s]*\Z", "", shared))


class _Turns:
    """Finds the assistant's turns in `text`, which is the template's text for `messages`. These may have marks."""

    def __init__(self, template: Template, chat: Chat, messages: list[Message], text: str) -> None:
        self._template, self._chat, self._messages, self._text = template, chat, messages, text
        marks = _find_marks(text).items()
        self._anchors = {index: ends[0] for (index, slot), ends in marks if slot == _CONTENT and len(ends) == 1}
        self._last_marks: dict[int, int] = {}  # A call's name may be repeated in the header of its result.
        for (index, _), ends in marks:
            self._last_marks[index] = max(self._last_marks.get(index, 0), ends[0])

    def _contexts(self) -> Iterator[tuple[int, int | None, list[Message]]]:
        """For each turn: its index, its anchor (the last message before it that has a mark), and its context.

        The context is a short but valid chat that holds the anchor and ends just before the turn: the system message,
        the last question, and everything from the last tool call on.
        """
        messages, anchor, first, user, calling = self._messages, None, 0, None, None
        system = [0] * (messages[0]["role"] == "system")
        kept: list[int] = []  # The context's messages before the index `first`.
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                yield index, anchor, [messages[at] for at in (*kept, *range(first, index))]
                calling = index
            elif message["role"] == "user":
                user, calling = index, None
            if index in self._anchors:
                anchor = index
                if user is not None:
                    kept, first = ([*system, user], calling) if calling is not None else (system, user)

    def _after(self, anchor: int | None, messages: list[Message], prompt: bool = False) -> str | None:
        """What the template writes after the anchor's mark, if `messages` are the whole chat."""
        try:
            text = self._template.render(self._chat, messages, prompt)
        except Exception:  # It took the whole chat, but may refuse a part, such as one that has no question yet.
            return None
        if anchor is None:
            return text if messages else None
        _, mark, after = text.partition(_mark(anchor, _CONTENT))
        return after if mark else None

    def _start(self, anchor: int | None, context: list[Message], floor: int) -> int:
        text, base = self._text, 0 if anchor is None else self._anchors[anchor]
        if (prompt := self._after(anchor, context, prompt=True)) is not None:
            if text.startswith(prompt, base):
                return base + len(prompt)
            # The prompt may go on into the turn, as with an opening <think> that the turn lacks.
            if (before := self._after(anchor, context)) is not None and text.startswith(before, base):
                return base + _shared_length(prompt, text[base : base + len(prompt)])
        # The chat opens with this turn, or the messages before it are written in another way once it follows.
        sample, question = self._template.sample, QUESTION | {"content": MARK}
        samples = sample(question), sample(question, prompt=True), sample(question, ANSWER, QUESTION)
        asked, prompt, answered = (written.partition(MARK)[2] for written in samples)
        header = prompt[_shared_length(asked, prompt) : _shared_length(prompt, answered)]
        if not header or (found := text.find(header, max(base, floor))) < 0:
            raise ValueError(f"it does not show where the assistant's turns start. {_ADVICE}")
        return found + len(header)

    def _end(self, index: int, anchor: int | None, context: list[Message], start: int) -> int:
        text, base = self._text, 0 if anchor is None else self._anchors[anchor]
        if index == len(self._messages) - 1:
            return len(text)
        as_last = self._after(anchor, [*context, self._messages[index]]) or ""
        if base + len(as_last) > start and text.startswith(as_last, base):
            return base + len(as_last)
        # A last turn is written in another way, as with Qwen3's reasoning. So look for the token that closes a turn.
        middle = self._template.sample(QUESTION, ANSWER | {"content": MARK}, QUESTION).partition(MARK)[2]
        closers = re.findall(rf"\A\s*({_TAG})", middle) + re.findall(rf"({_TAG})\s*\Z", as_last)
        pattern = re.compile(f"({'|'.join(map(re.escape, closers))})\n?")
        if not closers or not (closing := pattern.search(text, max(start, self._last_marks.get(index, 0)))):
            raise ValueError(f"it closes a turn with no token. {_ADVICE}")
        return closing.end()

    def find(self) -> dict[int, Range]:
        """By each turn's message index, and as positions in the text without its marks."""
        turns, end = {}, 0
        for index, anchor, context in self._contexts():
            start = max(end, self._start(anchor, context, end))
            turns[index] = start, (end := self._end(index, anchor, context, start))
        edges = [edge for turn in turns.values() for edge in turn]
        for index, position in self._anchors.items():
            is_inside = bisect.bisect_left(edges, position) % 2 == 1
            if not (turns[index][0] < position <= turns[index][1] if index in turns else not is_inside):
                raise ValueError(f"it does not keep message {index + 1} apart from the others. {_ADVICE}")
        marks = [match.end() for match in _MARKS.finditer(self._text)]
        plain = [edge - _MARK_LENGTH * bisect.bisect_right(marks, edge) for edge in edges]
        return dict(zip(turns, zip(plain[::2], plain[1::2], strict=True), strict=True))


def _generation_blocks(template: Template, chat: Chat, messages: list[Message]) -> list[Range]:
    """Transformers' own count of these positions is wrong inside a macro, and quadratic in the chat's length."""

    def with_mark(tag: re.Match[str]) -> str:
        opening, closing = ("endif", "endgeneration") if tag[2] else ("generation", "if true")
        return f"{{%{tag[1]} {opening} %}}{MARK}{{% {closing} {tag[3]}%}}"

    parts = template.render(chat, messages, source=_GENERATION.sub(with_mark, template.source)).split(MARK)
    edges = list(itertools.accumulate(map(len, parts[:-1])))
    return list(zip(edges[::2], edges[1::2], strict=True))


@contextlib.contextmanager
def _naming_failures(chat: Chat, tokenizer: Tokenizer) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{chat.place}: {error}") from error
    except Exception as error:  # A template is a program, and can fail in any way.
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"{chat.place}: the chat template of {tokenizer.name} fails: {reason:.200}.") from error


def render(chat: Chat, tokenizer: Tokenizer) -> Rendered:
    with _naming_failures(chat, tokenizer):
        template = template_for(chat, tokenizer)
        messages = [template.adapted(message) for message in chat.messages]
        marked = [_marked(index, message) for index, message in enumerate(messages)]
        tools = chat.tools and [_with_marked_name(chat.tools[0], _mark(0, _TOOLS)), *chat.tools[1:]]
        text, marked_text = template.render(chat, messages), template.render(chat._replace(tools=tools), marked)
        left_out = _left_out(chat, marked, marked_text)
        blocks = _generation_blocks(template, chat, messages) if _GENERATION.search(template.source) else []
        if blocks and all(is_trained(message) for message in messages if message["role"] == "assistant"):
            return Rendered(text=text, counted=blocks, left_out=left_out)
        if _MARKS.sub("", marked_text) == text:
            turns = _Turns(template, chat._replace(tools=tools), marked, marked_text).find()
        else:  # The marks changed what the template does. Without them, each turn is rendered with all before it.
            turns = _Turns(template, chat, messages, text).find()
        counted = [turn for index, turn in turns.items() if is_trained(messages[index])]
        if blocks:
            skipped = [turn for index, turn in turns.items() if not is_trained(messages[index])]
            counted = [
                block for block in blocks if not any(block[0] < end and start < block[1] for start, end in skipped)
            ]
        return Rendered(text=text, counted=counted, left_out=left_out)


def prompt_tokens(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """The tokens after which a model writes the assistant's next turn."""
    with _naming_failures(chat := Chat(messages=messages), tokenizer):
        return tokenizer.encode([template_for(chat, tokenizer).render(chat, messages, prompt=True)])[0].tolist()


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The special token with which the template closes the assistant's turn, if there is one."""
    if tokenizer.backend is None or not has_template(tokenizer):
        return None
    with _naming_failures(chat := Chat(messages=[]), tokenizer):
        after = template_for(chat, tokenizer).sample(QUESTION, ANSWER | {"content": MARK}).partition(MARK)[2]
    added = tokenizer.backend.get_added_tokens_decoder()
    tokens = tokenizer.encode([after])[0].tolist()
    return next((token for token in tokens if token in added and added[token].content.strip()), None)
