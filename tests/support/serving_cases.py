"""What a served model must do for the `openai` client, with either engine."""

import json

import httpx
import openai
import pytest

from support.messages import user
from support.serving import GREETING, SUM, TOOL

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def ask(client, messages, **options):
    return client.chat.completions.create(model="small", messages=messages, **{"temperature": 0} | options)


def reasoning_of(message):
    return message.model_extra.get("reasoning_content") or message.model_extra.get("reasoning") or ""


def test_reasoning_is_apart_from_the_answer_and_off_unless_asked_for(client):
    plain = ask(client, [user(GREETING)]).choices[0]
    assert (plain.message.content, reasoning_of(plain.message), plain.finish_reason) == (
        "Hello, wörld. Bye.",
        "",
        "stop",
    )
    message = ask(client, [user(GREETING)], extra_body=THINKING).choices[0].message
    assert (message.content.strip(), reasoning_of(message).strip()) == ("Hello again.", "A greeting.")


@pytest.mark.parametrize(("more", "before", "answer"), [({}, "Let me see.", "It is 42."), (THINKING, "", "42")])
def test_a_tool_call_goes_to_the_client_and_its_result_comes_back(client, more, before, answer):
    first = ask(client, [user(SUM)], tools=[TOOL], extra_body=more).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, (first.message.content or "").strip()) == ("tool_calls", before)
    assert (call.function.name, json.loads(call.function.arguments)) == ("calculator", {"expression": "17 + 25"})
    messages = [user(SUM), first.message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
    assert ask(client, messages, tools=[TOOL], extra_body=more).choices[0].message.content.strip() == answer


def test_a_stream_has_the_same_reasoning_text_and_calls(client):
    def deltas(*question, **options):
        return [chunk.choices[0].delta for chunk in ask(client, *question, stream=True, **options) if chunk.choices]

    assert "".join(each.content or "" for each in deltas([user(GREETING)])) == "Hello, wörld. Bye."
    found = deltas([user(SUM)], tools=[TOOL], extra_body=THINKING)
    assert "".join(map(reasoning_of, found)).strip() == "I add."
    assert not "".join(each.content or "" for each in found).strip()
    arguments = "".join(call.function.arguments or "" for each in found for call in each.tool_calls or [])
    assert json.loads(arguments) == {"expression": "17 + 25"}


def test_limits_stops_and_the_temperature_are_heeded(client):
    cut = ask(client, [user(GREETING)], max_completion_tokens=2)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (2, "length")
    assert ask(client, [user(GREETING)], stop=[". B"]).choices[0].message.content == "Hello, wörld"
    hot = [ask(client, [user("?")], temperature=2, max_tokens=12, seed=seed).choices[0].message for seed in (1, 2, 1)]
    assert hot[0].content == hot[2].content != hot[1].content
    for stop, text in {"örld": "Hello, w", "世界": "Hello, wörld. Bye."}.items():
        assert ask(client, [user(GREETING)], stop=stop).choices[0].message.content == text
    likeliest = ask(client, [user(GREETING)], temperature=2, stop=[], logit_bias={"5": -100}, extra_body={"top_k": 1})
    assert likeliest.choices[0].message.content == "Hello, wörld. Bye."


def test_only_loopback_and_only_the_key_reach_the_model(client):
    assert client.base_url.host == "127.0.0.1" and [model.id for model in client.models.list()] == ["small"]
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"), [user(GREETING)])
    for path in ("/v1/chat/completions", "/invocations", "/load_model", "/tokenize"):
        assert httpx.post(str(client.base_url.copy_with(path=path)), json={}, trust_env=False).status_code == 401
    with pytest.raises(openai.BadRequestError):
        ask(client, [user("long " * 5000)])
