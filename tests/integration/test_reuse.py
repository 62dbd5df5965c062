"""A stage is trained again for a new evaluation set only if that removes some of its rows."""

import json

from posttrain.launch import submit
from posttrain.launch.lookup import open_site
from posttrain.launch.runtime import Runtime
from posttrain.launch.start import plan_on
from posttrain.recipe.load import load_recipe
from posttrain.store.results import Store
from posttrain.store.runs import Run
from support.files import read_rows, write_rows
from support.tensors import same_weights

ADDED = "eval.release.more={data: more.jsonl, max_new_tokens: 2}"
ON_SLURM = ["--site", "lumi", "--workdir", "work", "--set", "site.container=never"]
QUESTION = "Which of these eleven rather long and unusual words would a careful reader of old books copy first of all?"


def add_task(project, question="Copy 1"):
    write_rows(project.folder / "more.jsonl", [{"question": question, "answer": "1"}])


def jobs(project, *sets):
    planned = json.loads(project.run(*sets, options=["--json", *ON_SLURM], command="plan").out)["jobs"]
    return {name: job["gpus"] for job in planned for name in job["steps"]}


def test_a_task_that_removes_no_row_trains_nothing_again(warm):
    stages = ["grpo=null", "stages.merge={of: [sft, dpo]}", "gates.tolerance=1"]
    warm.run(*stages)
    model = (warm.run_folder / "export/model").resolve()
    add_task(warm)
    plan = warm.plan(*stages, ADDED)
    assert plan["sft.train"]["reused_unless_changed"] == ["sft.prepare"] and not plan["sft.train"]["reused"]
    assert plan["export"]["reused_unless_changed"] == ["dpo.prepare", "sft.prepare"]
    assert not any(step["correction"] for step in plan.values())
    on_gpus = [name for name, gpus in jobs(warm, *stages, ADDED).items() if gpus]
    assert on_gpus == ["export.eval", "export.release-card"]

    to_run = [name for name, step in plan.items() if not (step["reused"] or step["reused_unless_changed"])]
    assert warm.run(*stages, ADDED).computed == to_run
    assert {name.partition(".")[0] for name in to_run if not name.endswith(".prepare")} == {"release", "export"}
    assert same_weights(model, warm.run_folder / "export/model")

    earlier = next(path for path in warm.folder.glob("work/store/sft-*") if path.name != plan["sft.train"]["id"])
    assert warm("clean", "small.1", "--yes").status == 0 and not earlier.exists()
    assert warm.run(*stages, ADDED).computed == []
    assert warm.plan(*stages)["dpo.train"]["reused_unless_changed"] == ["dpo.prepare", "sft.prepare"]
    for change in ("sft.max_length=999", "sft.learning_rate=2e-3", "seed=1"):
        assert not warm.plan(*stages, change)["dpo.train"]["reused_unless_changed"]
    again = warm.plan(*stages, options=["--rerun", "sft"])
    assert not again["sft.train"]["reused_unless_changed"] and not again["dpo.train"]["reused_unless_changed"]


def test_a_task_that_removes_a_row_trains_that_stage_again_but_not_unasked_on_slurm(warm, warm_worker):
    pairs = [*read_rows(warm.folder / "dpo.jsonl"), {"prompt": QUESTION, "chosen": "a", "rejected": "b"}]
    write_rows(warm.folder / "dpo.jsonl", pairs)
    sets = ["grpo=null", "export=false", "gates.tolerance=1"]
    warm.run(*sets)
    add_task(warm, QUESTION)
    sets.append(ADDED)
    warm.run(*sets, options=["--until", "fetch"])
    run = Run(Store(warm.folder / "work"), "small")
    runtime = Runtime(open_site("lumi", run.store.workdir, [], "project_1"))
    plan = plan_on(runtime, load_recipe("small.yaml", sets), None, None, smoke=False)
    (job,) = submit.jobs_for(submit.outstanding_steps(plan), plan, runtime, run)
    assert not job.gpus
    for spec in (spec for segment in job.segments for spec in segment.specs):
        (warm.folder / "spec.json").write_text(spec.model_dump_json())
        if warm_worker.run(warm.folder / "spec.json", lambda: None):
            break
    assert spec.step.name == "dpo.reference" and "running again submits" in str(run.store.work(spec.step.id).failure())
    again = ["dpo.reference", "dpo.train", "dpo.eval", "dpo.gate"]
    assert [name for name, gpus in jobs(warm, *sets).items() if gpus] == again == warm.run(*sets).computed
    assert warm.stored("dpo/data/manifest.json")["result"]["sources"][0]["kept"] == len(pairs) - 1


def test_a_validation_task_trains_nothing_again_if_the_sweep_keeps_its_trial(warm):
    sets = ["grpo=null", "export=false", "gates.tolerance=1", "sft.sweep.learning_rate=[1e-9, 2e-9]"]
    sets.append("eval.validation.more={data: more.jsonl, max_new_tokens: 2}")
    add_task(warm)
    warm.run(*sets)
    add_task(warm, "Copy 2")
    computed = warm.run(*sets).computed
    assert "sft.choose" in computed and not [name for name in computed if name.endswith((".train", ".reference"))]


def test_a_fork_of_an_adopted_stage_goes_on_at_its_place_in_the_rows(warm):
    sets = ["dpo=null", "grpo=null", "sft.steps=4", "stages.fork={from: sft@2}", "export=false", "gates.tolerance=1"]
    warm.run(*sets)
    model = (warm.run_folder / "fork/model").resolve()
    add_task(warm)
    computed = warm.run(*sets, ADDED, options=["--rerun", "fork"]).computed
    assert [name for name in computed if name.endswith(".train")] == ["fork.train"]
    assert same_weights(model, warm.run_folder / "fork/model")
    add_task(warm, "Copy 2")
    assert warm.plan(*sets, ADDED)["sft.train"]["reused_unless_changed"]
    assert not warm.plan(*sets, ADDED, "fork.from=sft@3")["sft.train"]["reused_unless_changed"]
