import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.data import toy
from posttrain.data.decontamination import BenchmarkIndex
from posttrain.data.examples import hold_out, mix, tokenise
from posttrain.data.messages import parse_calls
from posttrain.data.normalise import normalise
from posttrain.recipe.load import load_recipe
from posttrain.recipe.source import FIELDS
from posttrain.utils.errors import InputError, RowError
from support.conversations import ARGUMENTS, CALL, CALLING, EXCHANGE, SYSTEM, TOOL, sift
from support.messages import JSON_VALUES, assistant, user


@pytest.mark.parametrize(
    ("raw", "messages"),
    [
        ({"messages": EXCHANGE, "id": 7}, EXCHANGE),
        ({"messages": [user("Q") | {"country": "FI", "functions": None}, assistant("A")]}, EXCHANGE),
        ({"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "Q"}]}, assistant("A")]}, EXCHANGE),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
            [SYSTEM, *EXCHANGE],
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, EXCHANGE),
        ({"instruction": "Q", "input": "I", "output": "A"}, [user("Q\n\nI"), assistant("A")]),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]], "system": "S"}, [SYSTEM, *EXCHANGE, *EXCHANGE]),
        (
            {"instruction": "Q", "context": "I", "response": "A", "system_prompt": "S"},
            [SYSTEM, user("Q\n\nI"), assistant("A")],
        ),
        ({"question": "Q", "answer": 12.0}, [user("Q"), assistant("12")]),
        ({"question": "Q", "answer": 0}, [user("Q"), assistant("0")]),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, EXCHANGE),
        ({"input": "Q", "output": "A", "system": float("nan")}, EXCHANGE),
        ({"problem": "Q", "solution": "A", "answer": "4"}, EXCHANGE),
        ({"messages": repr(EXCHANGE)}, EXCHANGE),
        ({"prompt": json.dumps([user("Q")]), "completion": "A"}, EXCHANGE),
        ({"prompt": "Q", "completion": '{"value": 1}'}, [user("Q"), assistant('{"value": 1}')]),
        (EXCHANGE, EXCHANGE),
        (
            {"instruction": "Q", "input": "I", "context": "C", "output": "A", "text": "Q: A"},
            [user("Q\n\nI\n\nC"), assistant("A")],
        ),
        ({"question": "Q", "answer": "Use </think> to close."}, [user("Q"), assistant("Use </think> to close.")]),
        (
            {"messages": [user("Q"), assistant([{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}])]},
            [user("Q"), assistant("A", reasoning_content="R")],
        ),
    ],
)
def test_sft_shapes(raw, messages):
    assert normalise(raw, "sft") == {"messages": messages}


@pytest.mark.parametrize(
    "raw",
    [
        {"messages": CALLING, "tools": [TOOL]},
        {
            "tools": json.dumps([TOOL]),
            "messages": [
                user("Q"),
                assistant(None, tool_calls=[{"id": "c", "function": CALL | {"arguments": json.dumps(ARGUMENTS)}}]),
                {"role": "tool", "tool_call_id": "c", "content": "R"},
                assistant("A"),
            ],
        },
        {
            "functions": [TOOL],
            "messages": [
                user("Q"),
                assistant(None, function_call=CALL),
                {"role": "function", "content": "R"},
                assistant("A"),
            ],
        },
        {
            "tools": [json.dumps(TOOL)],
            "conversations": [
                {"from": speaker, "value": value}
                for speaker, value in [
                    ("human", "Q"),
                    ("function_call", json.dumps(CALL)),
                    ("observation", "R"),
                    ("gpt", "A"),
                ]
            ],
        },
        {
            "tools": [TOOL],
            "messages": [user("Q"), assistant([{"type": "tool_call", "value": json.dumps(CALL)}]), *CALLING[2:]],
        },
        {
            "tools": [TOOL],
            "messages": [
                user("Q"),
                assistant([{"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS}]),
                user([{"type": "tool_result", "tool_use_id": "c", "content": "R"}]),
                assistant("A"),
            ],
        },
        {
            "id": "dolci",
            "messages": [
                {"role": "system", "content": None, "functions": json.dumps([TOOL]), "function_calls": None},
                user("Q") | {"hashed_ip": "ab", "country": "FI"},
                assistant(None, function_calls="weather(city='Oulu', days=[1, 2], metric=true, note=None)"),
                {"role": "environment", "content": "R"},
                assistant("A", function_calls="null"),
            ],
        },
    ],
)
def test_tool_shapes_keep_schemas_and_arguments(raw):
    assert normalise(raw, "sft") == {"messages": CALLING, "tools": [TOOL]}


def test_results_follow_the_order_of_their_calls():
    calls = [{"id": id, "function": {"name": id, "arguments": ""}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": {"of": id}} for id in "ba"]
    row = normalise({"messages": [user("Q"), assistant(None, tool_calls=calls), *results, assistant("A")]}, "sft")
    assert [message["content"] for message in row["messages"][2:4]] == ['{"of": "a"}', '{"of": "b"}']


def test_a_system_prompt_no_longer_asks_for_another_call_notation():
    asking = "Be brief. Write calls within <function_calls></function_calls> XML tags. Never guess."
    row = normalise({"messages": [{"role": "system", "content": asking, "functions": "[]"}, *EXCHANGE]}, "sft")
    assert row["messages"][0]["content"] == "Be brief. Never guess."


@given(
    st.lists(st.dictionaries(st.sampled_from(["from", "a-b", "x"]), JSON_VALUES), min_size=1, max_size=3), st.booleans()
)
def test_python_calls_are_read_back(calls, as_json):
    write = json.dumps if as_json else repr
    lines = [f"my-api.get({', '.join(f'{key}={write(value)}' for key, value in call.items())})" for call in calls]
    assert parse_calls("\n".join(lines)) == [{"name": "my-api.get", "arguments": call} for call in calls]


@pytest.mark.parametrize(
    "written", ["f(x=open('made', 'w'))", "f(x=1+1)", "f(1)", "f(x='a)", "f(x=1", "f(x=1) and so on"]
)
def test_python_calls_are_never_evaluated_or_guessed(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RowError, match="function_calls"):
        parse_calls(written)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "raw",
    [
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "A", "rejected": "B"},
        {"chosen": [user("Q") | {"hashed_ip": "1"}, assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"messages": EXCHANGE, "chosen": "A", "rejected": "B"},
        {"chosen": EXCHANGE, "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "chosen": EXCHANGE, "rejected": [user("Q"), assistant("B")]},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"},
    ],
)
def test_preference_shapes(raw):
    assert normalise(raw, "preference") == {
        "prompt": [user("Q")],
        "chosen": [assistant("A")],
        "rejected": [assistant("B")],
    }


@pytest.mark.parametrize(
    "raw",
    [
        {"question": "Q", "answer": "2 + 2 = 4\n#### 4"},
        {"prompt": "Q", "ground_truth": ["4"]},
        {"messages": [user("Q")], "answer": 4},
        {"messages": [user("Q"), assistant("4")]},
        {"prompt": "user: Q", "ground_truth": ["4"], "dataset": ["math"], "solution": None},
        {"prompt": "flattened", "source_prompt": [user("Q")], "ground_truth": ["4"]},
        {"prompt": [user("Q")], "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"answer": "5"}},
    ],
)
def test_prompt_shapes(raw):
    row = normalise(raw, "prompts")
    assert (row["prompt"], row["answer"]) == ([user("Q")], "4")


@pytest.mark.parametrize(
    ("raw", "kind", "reason"),
    [
        ({"messages": EXCHANGE, "chosen": "B", "rejected": "C"}, "preference", "already ends in a reply"),
        ({"question": "Q", "choices": ["x", "y"], "answer": "C"}, "prompts", "exactly one option"),
        ({"question": "Q", "answer": float("inf")}, "prompts", "holds something else"),
        ({"instruction": "Help", "question": "Q", "answer": "A"}, "sft", "both `instruction` and `question`"),
        ({"frage": "x"}, "sft", "the columns are frage"),
        ({"messages": [user([{"type": "image_url"}]), assistant("A")]}, "sft", "image_url"),
        ({"messages": 501 * EXCHANGE}, "sft", "more than 1,000 messages"),
        ({"messages": EXCHANGE, "tools": '[{"a":' + 70 * "[" + 70 * "]" + "}]"}, "sft", "64 levels"),
        ({"text": "x" * 16_000_001}, "sft", "larger than"),
        ({"messages": [user("Q")]}, "sft", "no reply"),
        ({"question": "Q", "answer": " "}, "sft", "empty"),
        ({"question": "\ud83d", "answer": "A"}, "sft", "surrogate"),
        ({"messages": [user("Q"), assistant("<think>hm")]}, "sft", "never closed"),
        ({"messages": [user("Q"), assistant(None, function_calls="f(x=y)")]}, "sft", "function_calls"),
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "preference", "the same"),
        ({"chosen": EXCHANGE, "rejected": [user("other"), assistant("B")]}, "preference", "one prompt"),
    ],
)
def test_an_unusable_row_has_a_reason(raw, kind, reason):
    with pytest.raises(RowError, match=reason):
        normalise(raw, kind)


KEYS = st.sampled_from([*FIELDS, "role", "content", "type", "tool_calls", "function_calls", "name", "arguments"])
WORDS = ["", "user", "assistant", "tool", "text", "tool_use", "{}", "[]", "[{}]", "x", "f(a=1)", "{'func_name': 1}"]
LEAVES = st.none() | st.booleans() | st.floats() | st.sampled_from(WORDS)
ANY_JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4))
MESSAGES = st.builds(dict.__or__, st.sampled_from(CALLING), st.dictionaries(KEYS, ANY_JSON, max_size=1))
NEARLY_ROWS = st.builds(
    dict.__or__,
    st.fixed_dictionaries({"messages": st.lists(MESSAGES, max_size=3).map(lambda rest: [user("Q"), *rest])}),
    st.dictionaries(KEYS, ANY_JSON, max_size=2),
)


@given(st.lists(ANY_JSON | NEARLY_ROWS, max_size=8), st.sampled_from(["sft", "preference", "prompts"]))
def test_every_row_is_either_used_or_counted(values, kind):
    used, stats = sift(values, kind)
    assert len(used) + stats.counts.total() + stats.left_out.total() == len(values)


def test_a_pair_with_one_long_side_is_dropped_and_counted(renderer):
    rows = [{"prompt": "12345678", "chosen": "123", "rejected": "4" * n} for n in (5, 100)]
    (kept,), stats = sift(rows, "preference", lambda row, columns: tokenise(row, renderer, 64))
    assert [sum(sequence.mask) for sequence in kept.sequences] == [4, 6]
    assert stats.warnings() == ["1 of 2 rows dropped: longer than max_length. The first: line 2"]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"set": "b"}, "12"),
        ({"SET": {"not": ["a", "b"]}}, "3"),
        ({"meta.score": {"min": 2, "max": 3}}, "12"),
        ({"meta.score": 2}, "1"),
        ({"ok": True}, "01"),
        ({"messages.content": {"not_matches": "(?i)olmo"}}, "023"),
        ({"set": {"matches": "^[ab]$"}, "ok": {"not": True}}, "2"),
    ],
)
def test_where(where, kept):
    rows = [
        {"set": "a", "meta": {"score": 1}, "ok": True},
        {"set": ["c", "b"], "meta": '{"score": "2"}', "ok": "TRUE"},
        {"set": "b", "meta": {"score": 2.5}, "ok": False},
        {"set": None},
    ]
    rows = [row | {"messages": [user(str(i)), assistant("I am OLMo" if i == 1 else "A")]} for i, row in enumerate(rows)]
    found, stats = sift(rows, where=where)
    assert "".join(row["messages"][0]["content"] for row in found) == kept
    assert stats.left_out.total() == 4 - len(kept) and not stats.counts


def test_limit_counts_what_where_keeps():
    rows = [{"text": str(number), "odd": number % 2} for number in range(9)]
    assert sift(rows, where={"odd": 1}, limit=2)[0] == [{"text": "1"}, {"text": "3"}]


@pytest.mark.parametrize("source", [{"where": {"domian": {"not": "x"}}}, {"columns": {"system": "domian"}}])
def test_a_column_that_no_row_has_is_a_typo(source):
    with pytest.raises(InputError, match=r"no column 'domian'.*domain"):
        sift([{"question": "Q", "answer": "A", "domain": "x"}], **source)


def test_columns_replace_the_usual_ones():
    raw = {"instruction": "unused", "output": "unused", "input": "Q", "Best": {"texts": ["A", "B"]}}
    assert sift([raw], columns={"prompt": "input", "answer": "best.texts.0"})[0] == [{"messages": EXCHANGE}]


def test_the_shipped_filters_drop_other_names_and_what_no_reward_can_score():
    stages = load_recipe("2b").stages
    named = ["I am OLMo, a model.", "I'm **ChatGPT**.", "As an AI language model developed by OpenAI, I cannot."]
    ordinary = ["Claude Monet painted, as Claude Debussy composed.", "GPT-4 was developed by OpenAI.", "A llama."]
    rows = [{"messages": [user("Q"), assistant(reply)]} for reply in named + ordinary]
    kept, _ = sift(rows, where=stages["sft"].data[0].where)
    assert [row["messages"][1]["content"] for row in kept] == ordinary
    sets = ["math", "general-quality", "ifeval", "code", "code_stdio", "general-quality_ref"]
    rows = [{"prompt": f"user: {name}", "dataset": [name], "ground_truth": ["4"]} for name in sets]
    kept, _ = sift(rows, "prompts", where=stages["grpo"].data[0].where)
    assert [row["prompt"] for row in kept] == [[user(name)] for name in ("math", "ifeval", "code", "code_stdio")]


TEMPLATE = "Solve the following problem step by step and put the final answer in a box at the end. "
QUESTION = "A baker sells twelve loaves every morning and nine every evening. How many loaves is that in a week?"


@pytest.mark.parametrize(
    ("text", "task"),
    [
        (QUESTION, "maths"),
        (f"Please help!\n{QUESTION.upper().replace('.', ',')} Thanks.", "maths"),
        (QUESTION.replace("week", "year"), "maths"),
        ("what is  2+3?", "short"),
        ("请问一个农场里有十二只鸡和五只兔子一共有多少条腿呢", "short"),
        ("What is 2-3?", None),
        (TEMPLATE + "Why is the sky blue?", None),
        ("A baker sells twelve loaves every morning and nine cakes. What do cakes cost?", None),
    ],
)
def test_decontamination_finds_questions_and_not_their_template(text, task):
    maths = [TEMPLATE + question for question in (QUESTION, "Why?", "Add 1 and 2.", "Name a prime.")]
    benchmarks = BenchmarkIndex(
        {"maths": maths, "short": ["What is 2+3?", "一个农场里有十二只鸡和五只兔子一共有多少条腿"]}
    )
    assert benchmarks.task_in({"messages": [user(text), assistant("A")]}) == task


def test_weights_set_each_source_s_share():
    small, large = mix([list(range(10)), list(range(10, 100))], [3, 1], random.Random(0))
    assert (len(small), len(large)) == (75, 25)
    assert {small.count(row) for row in range(10)} == {7, 8} and len(set(large)) == 25


@given(st.lists(st.integers(0, 9), max_size=40), st.integers(0, 20))
def test_no_prompt_is_both_trained_and_validated_on(prompts, count):
    held = hold_out(prompts, count, random.Random(0))
    assert len(held) <= count
    assert not {prompts[i] for i in held} & {prompt for i, prompt in enumerate(prompts) if i not in held}


def test_the_generated_test_items_are_never_trained_on():
    def numbers(texts):
        return {word.strip(".") for text in texts for word in text.split() if word.strip(".").isdigit()}

    rng = random.Random(0)
    trained = [row["question"] for name in ("sft", "dpo", "grpo", "shell") for row in toy.rows(name)]
    trained += [toy.pretraining_item(rng)[0] for _ in range(5000)]
    tested = numbers(row["question"] for name in toy.SETS if name.endswith("-test") for row in toy.rows(name))
    assert len(tested) > 300 and not tested & numbers(trained)
