"""What `plan` refuses or warns of, because it would spend an allocation on the wrong thing."""

import json
import re

import pytest

from posttrain.data import toy
from posttrain.plan import counts
from support.commands import set_options
from support.files import ROOT, write_rows

DOLCI = "hub: allenai/Dolci-Instruct-SFT"


def plan(project, recipe, *sets, expect=0, options=()):
    outcome = project("plan", recipe, "--site", "lumi", "--workdir", "work", "--json", *options, *set_options(*sets))
    assert outcome.status == expect, outcome.err
    return outcome.err if expect else " ".join(json.loads(outcome.out)["warnings"])


@pytest.mark.parametrize(
    ("stage", "left_out"),
    [
        ("{kind: sft, from: dpo, data: sft.jsonl}", "grpo, tool-sft, tools, safety, merge."),
        ("{from: grpo@10}", "tool-sft, tools, safety, merge."),
        ("{of: [sft, tools]}", "safety, merge."),
    ],
)
def test_a_side_stage_is_exported_only_if_the_recipe_says_so(project, stage, left_out):
    side = f"stages.support={stage}"
    assert f"support, which leaves out {left_out}" in plan(project, "9b", side, expect=2)
    for choice in ("export.stage=merge", "export.stage=support", "export=false"):
        assert "leaves out" not in plan(project, "9b", side, choice)
    plan(project, "9b", side, options=["--until", "support"])


def test_of_forks_of_one_stage_the_last_is_exported_with_a_warning(project):
    forks = ["stages.lower={from: grpo@1, learning_rate: 1e-4}", "stages.higher={from: grpo@1, learning_rate: 1e-2}"]
    assert "higher, and leaves out lower." in plan(project, "small.yaml", *forks)


@pytest.mark.parametrize(
    ("data", "steps", "message"),
    [
        (f"[{{{DOLCI}, weight: 0.85}}, {{path: own.jsonl, weight: 0.15}}]", "null", "about 16,141 times an epoch."),
        (f"[{{{DOLCI}, weight: 85}}, {{path: own.jsonl, weight: 15}}]", "200", "192 times in the stage's 200 updates"),
        (f"[{{{DOLCI}}}, {{path: own.jsonl, token_share: 0.01}}]", "null", "by its token_share, each of the 20 rows"),
        ("[{hub: a/b, limit: 99980, weight: 1}, {path: own.jsonl, weight: 1}]", "null", "about 2,500 times"),
        (f"[{{{DOLCI}, weight: 0.85}}, {{path: own.jsonl, weight: 0.15}}]", "20", None),
        (f"[{{{DOLCI}, every: 1000, weight: 0.85}}, {{path: own.jsonl, weight: 0.15}}]", "null", None),
        (f"[{{{DOLCI}, every: 1000, weight: 0.85}}, {{path: own.jsonl, weight: 0.15}}]", "200", "and 192 times in"),
        (f"[{{{DOLCI}, where: {{domain: Safety}}, weight: 9}}, {{path: own.jsonl, weight: 1}}]", "null", None),
    ],
)
def test_plan_refuses_a_mix_that_repeats_a_small_source_unless_that_is_meant(project, data, steps, message):
    write_rows(project.folder / "own.jsonl", toy.rows("sft")[:20])
    sets = [f"sft.data={data}", f"sft.steps={steps}"]
    if message:
        assert message in plan(project, "9b", *sets, expect=2)
        sets.append("sft.max_repeats=1000000")
    plan(project, "9b", *sets)


@pytest.mark.parametrize("place", [0, 1])
def test_the_manual_s_mixes_are_planned_with_few_rows_of_one_s_own(project, place):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    (project.folder / "example.yaml").write_text([text for text in examples if DOLCI in text][place])
    write_rows(project.folder / "chats.jsonl", toy.rows("sft")[:20])
    write_rows(project.folder / "sums.jsonl", toy.rows("grpo")[:20])
    plan(project, "example.yaml")


def test_the_rows_of_a_file_that_is_too_large_to_count_are_estimated(project, monkeypatch):
    monkeypatch.setattr(counts, "COUNT_BELOW", 10_000)
    write_rows(project.folder / "large.jsonl", [{"prompt": "Q" * 15, "completion": "A"}] * 9976)
    data = "sft.data=[{path: large.jsonl, weight: 1}, {path: sft.jsonl, weight: 1}]"
    assert "about 208 times" in plan(project, "small.yaml", data, "sft.epochs=1", expect=2)


def test_plan_says_that_a_mix_of_unknown_size_is_unchecked(project):
    write_rows(project.folder / "own.jsonl", toy.rows("sft")[:20])
    mix = "sft.data=[{hub: lab/chats, weight: 0.85}, {path: own.jsonl, weight: 0.15}]"
    assert "since the size of lab/chats is not known" in plan(project, "9b", mix)


def test_plan_says_that_an_unknown_model_s_fit_is_unchecked(project):
    assert "The fit of lab/large in memory is unchecked" in plan(project, "9b", "model=lab/large")
    assert "unchecked" not in plan(project, "9b", "model=Qwen/Qwen3.5-9B")


def test_plan_warns_of_weeks_and_of_more_hours_than_the_cap(project):
    assert "would take" not in plan(project, "9b", "site.max_gpu_hours=1600")
    warnings = plan(project, "9b", "grpo={backend: trl, steps: 240}", "site.max_gpu_hours=1600")
    assert "grpo would take about 39 days on 16 devices. `engine: vllm` samples faster" in warnings
    assert "GPU-hours, and max_gpu_hours is 1600" in warnings


def test_plan_warns_of_devices_that_get_no_prompt(project):
    few = ["9b", "grpo={backend: trl, batch_size: 8}"]
    assert "grpo samples on 16 devices, and its batch_size is 8" in plan(project, *few)
    assert "samples on" not in plan(project, *few, options=["--smoke"])
