"""A reply's parts, as a server sends them while it grows."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from posttrain.chat.streaming import Parts, split_reply

TOOLS = [{"name": "f", "parameters": {"properties": {"n": {"type": "integer"}, "code": {"type": "string"}}}}]
ARGUMENTS = "<parameter=n>\n7\n</parameter>\n<parameter=code>\n12\n</parameter>"
CALL = f"<tool_call>\n<function=f>\n{ARGUMENTS}\n</function>\n</tool_call>"
READ = {"name": "f", "arguments": {"n": 7, "code": "12"}}


@pytest.mark.parametrize(
    ("text", "opened", "parts"),
    [
        ("Hm.\n</think>\n\nYes.", True, ("Hm.", "Yes.", [])),
        ("Never ends", True, ("Never ends", "", [])),
        ("<think>Hm.</think>Yes.", False, ("Hm.", "Yes.", [])),
        ("The tag </think> ends it.", False, ("", "The tag </think> ends it.", [])),
        (f"Perhaps {CALL}</think>Look.\n\n{CALL}", True, (f"Perhaps {CALL}", "Look.", [READ])),
        ("<tool_call>nonsense", False, ("", "<tool_call>nonsense", [])),
        ("One. END Two.", False, ("", "One.", [])),
    ],
)
def test_a_reply_is_divided(text, opened, parts):
    assert split_reply(text, opened, TOOLS, ["END"], ended=True) == parts


PIECES = st.sampled_from(["<think>", "</think>", CALL, "<tool_call>", "<", "END", "EN", "a", " ", "\n"])


@settings(max_examples=200)
@given(st.lists(PIECES, max_size=7).map("".join), st.booleans(), st.sampled_from([None, TOOLS]))
def test_nothing_that_was_sent_is_ever_taken_back(text, opened, tools):
    sent = Parts("", "", [])
    for size, ended in [*((size, False) for size in range(len(text) + 1)), (len(text), True)]:
        parts = split_reply(text[:size], opened, tools, ["END"], ended)
        assert parts.reasoning.startswith(sent.reasoning) and parts.content.startswith(sent.content)
        sent = parts
