"""Divide a reply that may still be growing into what an API calls its reasoning, its content and its tool calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from posttrain.chat.parsing import CLOSE, OPEN, ToolCall, read_calls

CALL = "<tool_call>"


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


def _settled(text: str, marks: Sequence[str]) -> str:
    """Leave out an end that may yet become one of the marks, or part of a character."""
    text = text.rstrip("\ufffd")
    begun = (size for mark in marks for size in range(1, len(mark)) if text.endswith(mark[:size]))
    return text[: len(text) - max(begun, default=0)]


def split_reply(
    text: str, opened: bool, tools: list[dict[str, Any]] | None, stops: Sequence[str], ended: bool
) -> Parts:
    """As the text grows, its reasoning and content only grow. `opened` says whether the prompt began the reasoning."""
    if cuts := [text.index(stop) for stop in stops if stop in text]:
        text = text[: min(cuts)]
    while not ended and text != (text := _settled(text, [OPEN, CLOSE, CALL, *stops])):
        continue
    reasoning = ""
    if opened or text.lstrip().startswith(OPEN):
        reasoning, _, text = text.lstrip().removeprefix(OPEN).partition(CLOSE)
    before, called, _ = text.partition(CALL) if tools else (text, "", "")
    attempts = read_calls(text, tools) if called and ended else []
    calls = [call for call in attempts if not isinstance(call, str)]
    # Calls that cannot all be read stay text, so that the client sees what the model wrote.
    broken = len(calls) < len(attempts)
    return Parts(reasoning.strip(), (text if broken else before).strip(), [] if broken else calls)
