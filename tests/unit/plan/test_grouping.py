"""Which steps share a Slurm job, and a plan that fits one screen."""

import json
import time

import pytest

from posttrain import api
from posttrain.store import coordination


def jobs_of(plan):
    return {step: job for job in plan.jobs for step in job["steps"]}


def planned(name, changes=None):
    return api.plan(api.load(name, changes), site="lumi", account="p")


def used_nodes(plan):
    return {spec.step.name: part.nodes for job in plan._jobs for part in job.segments for spec in part.specs}


def test_9b_is_a_few_jobs_whose_gpus_are_rarely_idle():
    plan = planned("9b")
    jobs, totals = jobs_of(plan), plan.totals
    assert totals["jobs"] == len(plan.jobs) <= 8 and 0 < totals["idle_gpu_hours"] < 0.03 * totals["gpu_hours"]
    for stage in ("sft", "reasoning", "dpo", "grpo", "tool-sft", "tools", "safety"):
        assert jobs[f"{stage}.train"] == jobs[f"{stage}.eval"] == jobs[f"{stage}.gate"] == jobs["base.eval"]
    assert used_nodes(plan)["sft.eval"] == used_nodes(plan)["sft.gate"] == 2
    # Averaging five 9B checkpoints takes too long to keep GPUs waiting, and copying one does not.
    assert not jobs["merge.merge"]["gpus"] and not jobs["sft.prepare"]["gpus"] and jobs["export"] == jobs["merge.eval"]
    details = plan.to_dict()
    work = [each for each in details["estimates"] + details["evaluation"] if "second" not in each.get("name", "")]
    assert totals["gpu_hours"] - totals["idle_gpu_hours"] == pytest.approx(sum(each["gpu_hours"] for each in work))
    assert totals["queue_waits"] >= sum(each["hours"] for each in work) / 24


def test_a_short_evaluation_stays_on_one_node_and_the_other_counts_as_idle():
    short = {"eval.suites": [], "eval.references": None, "eval.tasks": {"stop": {"limit": 8}}}
    plan = planned("9b", short)
    assert jobs_of(plan)["sft.eval"]["nodes"] == 2 and used_nodes(plan)["sft.eval"] == 1
    longer = planned("9b", short | {"eval.tasks.stop.limit": 64})
    assert longer.totals["idle_gpu_hours"] > plan.totals["idle_gpu_hours"]


@pytest.mark.parametrize(
    ("changes", "step", "size"),
    [
        ({"eval.resources.devices": 2}, "sft.eval", (1, 2, 24)),
        ({"eval.resources.time": "5h"}, "sft.eval", (1, 8, 5)),
        ({"dpo.resources.time": "6h"}, "dpo.eval", (1, 8, 6)),
        ({"safety.resources.devices": 4}, "safety.eval", (1, 4, 24)),
        ({"merge.resources.memory": 64}, "merge.merge", (1, 0, 12)),
    ],
)
def test_resources_that_a_recipe_asks_for_are_kept(changes, step, size):
    job = jobs_of(planned("2b", changes))[step]
    assert (job["nodes"], job["gpus"], job["seconds"] / 3600) == size


def test_an_evaluation_joins_no_job_with_too_few_gpus_for_its_model():
    split = {"eval.engine": "vllm", "eval.resources.tensor_parallel": 4, "eval.suites": ["maths"]}
    jobs = jobs_of(planned("2b", split | {"safety.resources.devices": 2}))
    assert jobs["safety.train"]["gpus"] == 2 and jobs["safety.eval"]["gpus"] == 8


@pytest.mark.parametrize(("prompts", "shared"), [(100, True), (10**6, False)])
def test_generated_rows_are_prepared_inside_the_job_unless_they_are_many(prompts, shared):
    source = {"hub": "lab/prompts", "limit": prompts}
    stages = {"made": {"kind": "generate", "data": source}, "sft": {"data": {"stage": "made"}}}
    jobs = jobs_of(planned({"model": "Qwen/Qwen3.5-2B", "stages": stages}))
    assert (jobs["made.generate"] == jobs["sft.prepare"] == jobs["sft.train"]) == shared
    assert not jobs["made.prepare"]["gpus"]


@pytest.mark.parametrize("name", ["2b", "9b", "2b-eu", "9b-distill", "35b-a3b", "tiny"])
def test_a_plan_fits_one_screen_and_verbose_keeps_every_step(project, name):
    words = ["plan", name, "--site", "lumi", "--account", "project_465000000"]
    lines, details = project(*words).out.splitlines(), json.loads(project(*words, "--json").out)
    assert max(map(len, lines)) <= 100 and len(lines) <= 25
    stages = [row["stage"] for row in details["stages"]]
    assert stages == ["base", *details["recipe"]["stages"], "export"]
    assert [line.split()[0] for line in lines[2 : 2 + len(stages)]] == stages
    # The free disk space may change between the two commands.
    assert all(" ".join(each.split()[:8]) in " ".join(lines) for each in details["warnings"])
    verbose = project(*words, "--verbose").out
    assert all(step["key"][:12] in verbose for step in details["steps"])


def test_a_stage_s_row_has_its_estimates():
    plan = planned("9b")
    (row,) = [row for row in plan.stages if row["stage"] == "sft"]
    estimate = plan.to_dict()["estimates"][0]
    assert row["data"] == ["Dolci-Instruct-SFT", "LongAlign-10k"] and row["tokens"] == estimate["steps"] * 128 * 1000
    assert (row["devices"], row["memory_gib"], row["verdict"]) == (16, estimate["peak_memory_gib"], "run")
    assert row["hours"] > estimate["hours"] and sum(plan.stages.column("hours")) == pytest.approx(plan.totals["hours"])


def test_a_process_that_waits_for_a_lock_asks_every_few_seconds(tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(coordination, "_acquire", lambda *_: sum(pauses) >= 600)
    with coordination.hold(tmp_path / "lock"):
        assert len(pauses) < 600 / 4
