"""Runs from Python, another chat template, and what `status` and `compare` show."""

import json

import pytest

from posttrain import api
from posttrain.chat.render import Renderer
from posttrain.report.overview import status_overview
from posttrain.report.stages import StageRow
from support.files import read_rows, write_rows
from support.llama import write_llama
from support.messages import user
from support.project import SFT_ONLY, only
from support.serving import CALL, SUM, TOOL, said
from support.tensors import same_weights

PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


def test_a_closure_is_the_reward_of_training_and_of_evaluation(warm):
    offset = 10

    def length(completion):
        return offset + len(completion)

    changes = {"sft": None, "dpo": None, "grpo.rewards": [length], "gates.tolerance": 1}
    run = api.run(api.load("small.yaml", changes | {"eval.tasks.copy.reward": lambda completion: len(completion) % 2}))
    assert run.state == "done" and min(run.metrics("grpo").column("reward")) > offset
    assert all(row["score"] == len(row["reply"]) % 2 for row in run.replies("grpo"))
    assert run.model == (warm.run_folder / "export/model").resolve()
    with pytest.raises(api.InputError, match="Did you mean 'grpo'"):
        run.metrics("grop")


def test_status_has_a_row_for_each_stage_with_what_was_measured(trained):
    lines, (_, row, _) = trained("status").out.splitlines(), trained.status()["stages"]
    assert [line.split()[0] for line in lines[2:5]] == ["base", "sft", "export"] and "sft.train" not in "".join(lines)
    assert (row["data"], row["devices"], row["verdict"]) == (["sft.jsonl"], 1, "pass") and row["hours"] > 0
    metrics = read_rows(trained.run_folder / "sft/metrics.jsonl")
    assert (
        row["tokens"] > sum(line["tokens"] for line in metrics) and row["memory_gib"] == metrics[-1]["peak_memory_gib"]
    )
    assert all(step["name"] in trained("status", "--verbose").out for step in trained.status()["steps"][-3:])

    def verdicts(changes):
        return api.plan(api.load("small.yaml", changes)).stages.column("verdict")

    assert verdicts({"dpo": None, "grpo": None}) == ["reuse", "reuse: pass", "reuse"]
    # One more gate shares the chance of a false alarm, so the first is judged again.
    assert verdicts({"grpo": None}) == ["reuse", "evaluate", "run", "run"]


def test_the_status_of_a_long_pipeline_fits_one_screen_and_shows_what_fell(trained):
    status, stages = trained.status(), [f"stage-{number}" for number in range(8)]
    score = status["scores"]["sft"]["copy"]
    scores = {f"a-task-with-a-long-name-{number}@262144": score | {"mean": 0.5} for number in range(40)}
    status["scores"] = dict.fromkeys(["base", *stages], scores) | {stages[-1]: scores | {"fell": score | {"mean": 0}}}
    status["scores"]["base"] = scores | {"fell": score | {"mean": 0.9}}
    status["gates"] = dict.fromkeys(stages, status["gates"]["sft"])
    rows = [StageRow(name, ["d" * 200, "e"], 10**9, 16, 53.2, 104.5, "inconclusive") for name in ["base", *stages]]
    lines = status_overview(status, rows, ["Model: somewhere"]).splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) <= 24 and any(line.startswith("fell ") for line in lines)


def test_compare_shows_the_settings_that_differ_and_a_file_that_changed(trained):
    write_rows(trained.folder / "sft.jsonl", read_rows(trained.folder / "sft.jsonl")[1:])
    trained.run(*SFT_ONLY, "name=other", "sft.learning_rate=2e-3", "stages.fork={from: sft@1}", "gates.tolerance=1")

    def differing(*models):
        found = json.loads(trained("compare", *models, "--json").out)["settings"]
        return {row["key"]: [*row["values"].values()] for row in found}

    trained.run(*SFT_ONLY, "name=third", "sft.learning_rate=2e-3", "gates.tolerance=1")
    write_rows(trained.folder / "sft.jsonl", read_rows(trained.folder / "sft.jsonl")[1:])
    trained.run(*SFT_ONLY, "name=fourth", "gates.tolerance=1")
    found = differing("third", "fourth")
    assert found.keys() == {"sft.learning_rate", "sft.data.0.content"} and found["sft.learning_rate"] == [2e-3, 1e-3]
    assert differing("third", "other") == {"stages": ["sft", "sft, fork"]}
    assert "sft.learning_rate" in trained("compare", "third", "fourth").out


def test_a_stage_that_asks_for_thinking_is_refused_unless_the_template_opens_a_think_block(warm):
    template = write_llama(warm.folder / "plain", context=4096) / "chat_template.jinja"
    sets = [*only("grpo"), "model=./plain", "grpo.thinking=true"]
    template.write_text(PLAIN)
    assert "has no such mode" in warm.run(*sets, expect=2).err
    assert not (warm.run_folder / "grpo/model").exists()
    template.write_text(PLAIN + "{% if add_generation_prompt %}<think>\n{% endif %}")
    assert "grpo.train" in warm.run(*sets, "gates.tolerance=1").computed


def test_a_recipe_gives_a_template_with_tools_and_reasoning_to_a_model_that_lacks_them(warm):
    model = write_llama(warm.folder / "plain", context=4096)
    (model / "chat_template.jinja").write_text(PLAIN)
    rows = [[user(f"{SUM} {number}"), said("", reasoning_content="Hm.", tool_calls=[CALL])] for number in range(6)]
    write_rows(warm.folder / "sft.jsonl", [{"messages": messages, "tools": [TOOL]} for messages in rows])
    sets = [*SFT_ONLY, "model=./plain", "gates.tolerance=1", "sft={steps: 1, batch_size: 2}"]
    assert "chat_template: qwen3.5" in warm.run(*sets, expect=2).err
    warm.run(*sets, "chat_template=qwen3.5")
    exported = Renderer(warm.run_folder / "export/model")
    assert exported.can_think and exported.shows_tools and exported.turn_end == "</s>"
    assert same_weights(warm.run_folder / "base/model", model) and Renderer(model).template == PLAIN
    assert next(warm.folder.glob("work/store/fetch_model-*/model/chat_template.jinja")).read_text() == PLAIN

    # A file's template is keyed by its text, however that was saved.
    (own := warm.folder / "mine.jinja").write_text(exported.template)
    key = warm.plan(*sets, "chat_template=mine.jinja")["sft.train"]["key"]
    own.write_text(exported.template.replace("\n", "\r\n"), "utf-16")
    assert warm.plan(*sets, "chat_template=mine.jinja")["sft.train"]["key"] == key
    own.write_text("{% if %}")
    assert "not valid Jinja" in warm.run(*sets, "chat_template=mine.jinja", expect=2).err
