"""What a generate stage keeps, and that a later stage reads it as it was meant."""

import json
from contextlib import contextmanager
from itertools import compress
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from posttrain.chat.parsing import Reply
from posttrain.data.examples import tokenise, write_examples, write_split
from posttrain.data.generated import columns_to_pass_on, prompt_row, reply_row
from posttrain.data.normalise import normalise
from posttrain.data.values import TrackedColumns
from posttrain.inference.rollout import Rollout
from posttrain.recipe.generate import DATA_FILE, Generate
from posttrain.rewards.scorer import Scorer
from posttrain.steps import generate
from posttrain.utils.errors import PausedError, StepError
from posttrain.worker.context import Context
from support.files import read_rows
from support.messages import user
from support.scoring import scorer_for

CUT = " and so on"
"""A scripted reply that ends in this is cut off."""


def settings(**keys):
    return {"kind": "generate", "data": [{"path": "unused"}], "rewards": ["math"]} | keys


@pytest.fixture
def step(tmp_path, base, renderer, monkeypatch):
    """Run the step on prompts whose answer is 7, with a model that gives each prompt its listed replies."""
    folders = {name: tmp_path / name for name in ("data", "model", "out", "scratch")}
    for folder in folders.values():
        folder.mkdir()
    (folders["model"] / "model").symlink_to(base)
    asked = []

    def run(*script, **keys):
        stage = settings(group_size=len(script[0]), **keys)
        scorer, raw = Scorer(Generate.model_validate(stage).rewards), {"answer": "7"}
        rows = [normalise(raw | {"question": f"Copy {n}"}, "prompts") | {"passed_on": {}} for n in range(len(script))]
        routed = [scorer.route(row, raw) for row in rows] if stage["rewards"] else rows
        examples = [tokenise(row, renderer, 64, stage.get("thinking", False)) for row in routed]
        write_examples(folders["data"], [each.compact() for each in examples])
        write_split(folders["data"], list(range(len(rows))), [])
        turns = {tuple(each.sequences[0].ids): list(own) for each, own in zip(examples, script, strict=True)}

        def reply(prompt):
            asked.append(prompt)
            text = turns[tuple(prompt)].pop(0)
            ids = renderer.encoder.encode(text) + ([] if text.endswith(CUT) else renderer.stop_ids[:1])
            return Rollout(ids, [0.0] * len(ids))

        @contextmanager
        def engine(*_):
            yield SimpleNamespace(sample=lambda prompts, *_: list(map(reply, prompts))), {}

        monkeypatch.setattr(generate, "open_inference", engine)
        work = SimpleNamespace(out=folders["out"], scratch=folders["scratch"], write_note=lambda *_: None)
        result = generate.generate_data(Context({"stage": stage, "seed": 0, "smoke": False}, folders, work, None))
        return read_rows(folders["out"] / DATA_FILE), result

    return SimpleNamespace(run=run, asked=asked, scratch=folders["scratch"])


def texts(rows):
    return [tuple(turn["content"] for turn in row["messages"]) for row in rows]


def test_only_whole_replies_that_pass_are_written_and_each_once(step):
    rows, result = step.run(["7", "8", "7"], [f"7{CUT}", "8", ""], ["It is 7", "7", "9"])
    assert texts(rows) == [("Copy 0", "7"), ("Copy 2", "It is 7"), ("Copy 2", "7")]
    assert (result["kept_prompts"], result["passed"], result["replies"]) == (2, 4, 9)
    failed = {"failed the reward 'math'": 3, "were cut off at max_new_tokens": 1, "had no answer": 1}
    assert result["failed"] == failed


ENGLISH, GERMAN = "The answer to this question is the number 7.", "Die Antwort auf diese Frage ist die Zahl 7."


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        ({}, [ENGLISH, GERMAN]),
        ({"max_replies": 1}, [ENGLISH]),
        ({"matches": "Zahl"}, [GERMAN]),
        ({"not_matches": "Zahl"}, [ENGLISH]),
        ({"rewards": ["math", {"kind": "language", "language": "de"}]}, [GERMAN]),
        ({"rewards": [{"kind": "math", "weight": -1}]}, ["It is 8."]),
        ({"rewards": []}, [ENGLISH, GERMAN, "It is 8."]),
    ],
)
def test_every_filter_must_pass(step, keys, kept):
    assert [reply for _, reply in texts(step.run([ENGLISH, GERMAN, "It is 8."], **keys)[0])] == kept


def test_prompts_of_the_right_difficulty_are_kept_with_their_answers(step):
    rows, _ = step.run("7777", "7878", "8888", "8887", write="prompts", pass_rate={"min": 0.25, "max": 0.75})
    assert rows == [
        {"prompt": [user(f"Copy {number}")], "answer": "7", "pass_rate": rate} for number, rate in [(1, 0.5), (3, 0.25)]
    ]


def test_a_trace_keeps_its_reasoning_and_one_that_never_answers_is_left_out(step):
    (row,), _ = step.run(["Maybe 8.\n</think>\n\n7", "It is 7"], thinking=True)
    assert row["messages"][1] == {"role": "assistant", "content": "7", "reasoning_content": "Maybe 8."}


def test_a_stage_that_keeps_too_little_stops_early_and_goes_on_if_told_to(step, monkeypatch):
    monkeypatch.setattr(generate, "FIRST_CHECK", 4)
    script = ["7", *11 * "8"]
    with pytest.raises(StepError, match=r"of 4 prompts gave a row.*failed the reward 'math'.*lower min_kept"):
        step.run(*script, min_kept=0.5, save_every=2)
    assert len(step.asked) == 4
    assert len(step.run(*script, min_kept=0)[0]) == 1 and len(step.asked) == 12


def test_no_row_at_all_is_an_error(step):
    with pytest.raises(StepError, match="Only 0 of 2 prompts"):
        step.run("8", "9", min_kept=0)


def test_a_stopped_step_answers_no_prompt_twice_and_drops_half_a_line(step, monkeypatch):
    monkeypatch.setattr(Context, "must_pause", lambda self: len(step.asked) == 4)
    with pytest.raises(PausedError):
        step.run(*"777777", save_every=2)
    with (step.scratch / "answers.jsonl").open("a") as file:
        file.write('[5, [{"messa')
    monkeypatch.setattr(Context, "must_pause", lambda self: False)
    rows, _ = step.run(*"777777", save_every=2)
    assert texts(rows) == [(f"Copy {number}", "7") for number in range(6)] and len(step.asked) == 6


@pytest.mark.parametrize(
    "raw",
    [
        {"question": "Q", "answer": "Add them.\n#### 1,250"},
        {"question": "Q", "answer": 1.125, "language": "de"},
        {"prompt": "Q", "instruction_id_list": ["keywords:word_once"], "kwargs": [{"keyword": "dog"}]},
        {"prompt": "Q", "ground_truth": json.dumps({"func_name": "validate_lowercase"})},
        {"prompt": "user: Q", "dataset": ["code"], "ground_truth": [json.dumps(["assert f(1) == 2"])]},
        {"prompt": "Q", "test_list": ["assert f(1) == 2"], "level": 3},
        {"system": "Be brief.", "problem": "Q", "solution": r"So $\boxed{4}$."},
    ],
)
def test_a_written_prompt_is_scored_as_it_was(raw):
    scorer, columns = scorer_for("math", "ifeval", "code"), TrackedColumns(raw)
    # Only an evaluation's examples read the normalised row's solution.
    row = {name: value for name, value in normalise(columns, "prompts").items() if name != "solution"}
    written = json.loads(json.dumps(prompt_row(row | {"passed_on": columns_to_pass_on(columns)}, 0.5)))
    assert scorer.route(normalise(written, "prompts"), written) == scorer.route(row, raw)


def test_columns_that_a_later_reward_may_read_are_passed_on():
    more = {"label": "B", "demonstrations": ["It is 4."], "solution": "Two and two.", "level": 3}
    assert columns_to_pass_on({"question": "Q", "answer": "4"} | more) == more
    assert not columns_to_pass_on({"prompt": "Q", "completion": "5", "label": False, "ground_truth": "4"})


def test_the_default_lengths_leave_room_for_reasoning_and_for_the_prompt():
    thinking, long = (
        Generate.model_validate(settings(**keys)) for keys in ({"thinking": True}, {"max_new_tokens": 8192})
    )
    assert (thinking.max_new_tokens, thinking.length_limit(None), long.length_limit(10_000)) == (16384, 20480, 10_000)


def test_only_the_new_reply_is_learned(renderer):
    history = [user("Copy 1"), {"role": "assistant", "content": "1"}, user("Copy 2")]
    row = normalise(reply_row({"prompt": history}, Reply.of("2")), "sft")
    learned = [id for each in tokenise(row, renderer, 64).sequences for id in compress(each.ids, each.mask)]
    assert learned == [*renderer.plain("2"), renderer.stop_ids[0]]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"temperature": 0, "group_size": 2}, "every reply is the same"),
        ({"write": "prompts", "rewards": []}, "needs `rewards`"),
        ({"pass_rate": {"max": 0.5}}, "no prompt could be within"),
        ({"model": "some/model", "from": "sft"}, "not both"),
        ({"data": [{"path": "unused", "weight": 2}]}, "takes no weight"),
    ],
)
def test_settings_that_could_not_work_are_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        Generate.model_validate(settings(**keys))
