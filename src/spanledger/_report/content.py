"""Turns a trace's captured content into labelled passages of plain text, for the terminal and the page."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._support.text import counted
from .details import Content
from .linking import walk
from .otlp import DECODE_ERRORS
from .span import Span

NONE_CAPTURED = (
    "No content was captured in this trace. To capture it, run the app with "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY."
)
_SHOWN_ONCE = ("system_instructions", "tool_definitions")
_STACK_TRACE = "stack_trace"


class Passage(NamedTuple):
    """One piece of content, such as a message, with a label that says what it is. Both are untrusted."""

    label: str
    text: str


def passages_by_span(roots: Sequence[Span]) -> list[tuple[Span, list[Passage]]]:
    """Return the passages of each span that has content, in the order of the tree.

    The messages that a prompt repeats show only once, and a stack trace only on the span that its exception came from.
    """
    content_by_span = {span: span.details.content for span in walk(roots) if span.details is not None}
    errors_from_below: defaultdict[Span | None, set[str | None]] = defaultdict(set)
    for span, content in reversed(content_by_span.items()):
        errors_from_below[span.parent] |= errors_from_below[span]
        if _STACK_TRACE in content:
            errors_from_below[span.parent].add(content.get("error"))

    found = []
    reader = _PassageReader()
    for span, content in content_by_span.items():
        if content.get("error") in errors_from_below[span]:
            content = {name: text for name, text in content.items() if name != _STACK_TRACE}
        if content:
            found.append((span, list(reader.passages(content))))
    return found


def has_content(roots: Sequence[Span]) -> bool:
    return any(span.details is not None and span.details.content for span in walk(roots))


class _PassageReader:
    """A reader of one trace's content, which remembers what it has shown."""

    def __init__(self) -> None:
        self._prompts: list[list[Passage]] = []
        self._shown: set[tuple[str, str]] = set()

    def passages(self, content: Content) -> Iterator[Passage]:
        for name, text in content.items():
            label = name.replace("_", " ")
            if name in _SHOWN_ONCE and (name, text) in self._shown:
                yield Passage(f"{label}: as above", "")
            elif name == "input_messages":
                yield from self._new_messages(_messages(text, label))
            elif name == "output_messages":
                yield from _messages(text, label, role="reply")
            elif name == "system_instructions":
                yield Passage(label, _parts_as_text(_parse_list(text)) or text)
            else:
                yield Passage(label, text)
            self._shown.add((name, text))

    def _new_messages(self, prompt: list[Passage]) -> Iterator[Passage]:
        """Yield a prompt's messages, with one line in place of those that an earlier prompt consists of."""
        continued = [earlier for earlier in self._prompts if prompt[: len(earlier)] == earlier]
        repeated = max(map(len, continued), default=0)
        self._prompts = [earlier for earlier in self._prompts if earlier not in continued]
        self._prompts.append(prompt)

        if repeated:
            yield Passage(f"{counted(repeated, 'message')} as in an earlier prompt", "")
        yield from prompt[repeated:]


def _messages(text: str, label: str, role: str | None = None) -> list[Passage]:
    """Return a passage for each message in the JSON of the GenAI conventions, or one for any other text."""
    messages = _parse_list(text)
    if not (messages and all(isinstance(each, dict) and isinstance(each.get("parts"), list) for each in messages)):
        return [Passage(label, text)]
    return [Passage(role or str(each.get("role")), _parts_as_text(each["parts"])) for each in messages]


def _parse_list(text: str) -> list[Any]:
    """Return the list that a text holds as JSON. It is empty for any other text, such as one that a limit has cut."""
    try:
        parsed = json.loads(text)
    except DECODE_ERRORS:
        return []
    return parsed if isinstance(parsed, list) else []


def _parts_as_text(parts: Sequence[object]) -> str:
    return "\n".join(map(_part_as_text, parts))


def _part_as_text(part: object) -> str:
    match part:
        case {"type": "text", "content": content}:
            return _as_text(content)
        case {"type": "reasoning", "content": content}:
            return f"[reasoning] {_as_text(content)}"
        case {"type": "tool_call", "name": name, "arguments": arguments}:
            return f"[calls {name}] {_as_text(arguments)}"
        case {"type": "tool_call_response", "response": response}:
            return _as_text(response)
    return _as_text(part)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
