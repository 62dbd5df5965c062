"""Making data, distillation and KTO through the command line, on one rank and on two."""

import json
import shutil
import subprocess

import pytest

from posttrain.data import toy
from posttrain.launch.runtime import Runtime
from posttrain.launch.start import plan_on
from posttrain.launch.submit import _adopting_first, outstanding_steps
from posttrain.recipe.load import load_recipe, load_site
from posttrain.store import coordination
from support.commands import COMMAND, set_options, wait_for
from support.files import read_rows, write_rows
from support.metrics import TIMINGS
from support.plan_cases import planned

SAMPLING = {"data": "grpo.jsonl", "group_size": 2, "max_new_tokens": 6}
# Plain SGD shows any error in a gradient's scale, and an odd batch leaves the ranks with unequal shares.
TRAINING = {"batch_size": 5, "steps": 3, "validation": 2, "learning_rate": 0.02, "trl": {"optim": "sgd"}}
TRAINED = ("distill", "recall", "kto")


def write_recipe(project, stages):
    recipe = project.recipe | {"stages": stages, "gates": {"tolerance": 1}}
    (project.folder / "small.yaml").write_text(json.dumps(recipe))


@pytest.fixture
def all_three(warm, teacher):
    """Return a project whose recipe makes data, learns from two teachers in both ways, and then from feedback."""
    prompts = [row | {"part": "ab"[place % 2]} for place, row in enumerate(toy.rows("grpo")[:24])]
    write_rows(warm.folder / "grpo.jsonl", prompts)
    feedback = [{"prompt": f"Say {n}", "completion": str(n + n % 3), "label": not n % 3} for n in range(24)]
    write_rows(warm.folder / "feedback.jsonl", feedback)
    teachers = [{"model": "sft", "where": {"part": "a"}}, {"model": str(teacher), "name": "wide"}]
    stages = {
        "sft": {"data": "sft.jsonl", "batch_size": 4, "steps": 12, "learning_rate": 3e-3},
        "traces": {"kind": "generate", **SAMPLING, "max_new_tokens": 12},
        "distill": {"teacher": teachers, **SAMPLING, **TRAINING, "rewards": ["odd.py"]},
        "recall": {"teacher": "sft", "replies": "stored", "data": [{"stage": "traces"}], **TRAINING},
        "kto": {"data": "feedback.jsonl", **TRAINING},
    }
    write_recipe(warm, stages)
    return warm


def test_each_stage_is_the_same_on_two_ranks_is_gated_and_is_reported(all_three):
    project, work = all_three, all_three.folder / "work"
    project.run("name=one")
    one = {name: read_rows(work / f"runs/one/{name}/metrics.jsonl") for name in TRAINED}
    rows = read_rows(work / "runs/one/traces/data.jsonl")
    on_two = [f"{name}.resources.devices=2" for name in ("traces", *TRAINED)]
    project.run(*on_two, options=["--rerun", "traces", *(word for name in TRAINED for word in ("--rerun", name))])

    assert rows and read_rows(project.run_folder / "traces/data.jsonl") == rows
    assert project.stored("traces/manifest.json")["result"]["devices"] == 2
    assert project.stored("distill/manifest.json")["result"]["devices"] == 2
    for name in TRAINED:
        two = read_rows(project.run_folder / name / "metrics.jsonl")
        # Before the first update a reply's gain is rounding, whose sign decides its accuracy.
        unsteady = dict.fromkeys([*TIMINGS, "accuracy"], 0)
        for ours, theirs in zip(two, one[name], strict=True):
            assert ours | unsteady == pytest.approx(theirs | unsteady, rel=1e-3, abs=1e-3)
    # The student starts as `sft`, so at first only the other teacher has anything to teach.
    assert one["distill"][0]["teacher_kl/sft"] < 1e-5 < 0.1 < one["distill"][0]["teacher_kl/wide"]

    steps = {step["name"]: step["state"] for step in project.status()["steps"]}
    assert {steps[f"{name}.gate"] for name in TRAINED} == {"done"}
    project("report", "small")
    page, card = ((project.run_folder / name).read_text() for name in ("report.html", "export/model/README.md"))
    assert all(word in page for word in ("traces", *TRAINED, "teacher_kl", "replies passed"))
    assert "teacher" in card and "traces" in card and str(project.folder.parent) not in card

    # A new task prepares the data again. On Slurm, the steps that can adopt their results then go first.
    write_rows(project.folder / "more.jsonl", toy.rows("last-test")[:8])
    runtime = Runtime(load_site("local", [], {"workdir": str(work)}))
    plan = plan_on(runtime, load_recipe("small.yaml", ["eval.tasks.more.data=more.jsonl"]), None, None, False, False)
    steps = _adopting_first(outstanding_steps(plan), plan.reuse)
    assert {"traces.generate", "recall.train"} <= {step.name for step in steps if step.adopt_only}
    for place, step in enumerate(steps):
        assert not {later.id for later in steps[place:]} & set(step.inputs.values()), step.name


def test_what_is_made_again_after_a_change(all_three):
    def changed(*sets):
        before, after = all_three.plan(), all_three.plan(*sets)
        return {name for name in before if name.endswith((".train", ".generate")) and before[name] != after[name]}

    assert changed("traces.temperature=0.5") == {"traces.generate", "recall.train", "kto.train"}
    assert changed("recall.teacher=base") == {"recall.train", "kto.train"}
    assert not changed("traces={min_kept: 0.5, save_every: 3}")


def test_a_smoke_run_passes_though_no_reply_would(all_three):
    sets = ["traces.rewards=[math]", *(f"{name}.max_length=64" for name in ("sft", "traces", *TRAINED))]
    assert "kto.train" in all_three.run(*sets, options=["--smoke"]).computed


def test_a_teacher_with_another_tokenizer_is_refused_by_plan(project, llama):
    write_recipe(project, {"distill": {"teacher": str(llama), **SAMPLING}})
    for command in ("plan", "run"):
        outcome = project.run(command=command, expect=2)
        assert "has another tokenizer than the base" in outcome.err and not outcome.computed


def test_a_teacher_is_judged_by_the_tokenizer_that_loads_and_by_its_logits(project, base):
    shutil.copytree(base, teacher := project.folder / "teacher")
    write_recipe(project, {"distill": {"teacher": str(teacher), **SAMPLING}})

    def change(name, how):
        (teacher / name).write_text(json.dumps(how(json.loads((teacher / name).read_text()))))

    added = json.loads((base / "tokenizer.json").read_text())["added_tokens"]
    listed = {str(each["id"]): {"content": each["content"], "special": each["special"]} for each in added}
    change("tokenizer.json", lambda record: record | {"added_tokens": []})
    change("tokenizer_config.json", lambda record: record | {"added_tokens_decoder": listed})
    assert "distill.train" in project.plan()
    change("config.json", lambda record: record | {"text_config": record["text_config"] | {"logits_scaling": 8}})
    assert "transforms its logits" in project.run(command="plan", expect=2).err


def test_plan_counts_the_teacher(project):
    own_size, larger = (
        planned(project, "2b-distill", "--site", "lumi", "--set", f"distill.teacher=Qwen/Qwen3.5-{size}")["distill"]
        for size in ("2B", "9B")
    )
    assert larger["peak_memory_gib"] > own_size["peak_memory_gib"] and larger["gpu_hours"] > own_size["gpu_hours"]


def test_the_command_resumes_after_a_kill_and_replaces_no_file(trained):
    model, out = trained.run_folder / "sft/model", trained.folder / "made/rows.jsonl"
    write_rows(trained.folder / "many.jsonl", toy.rows("grpo")[:60])
    (trained.folder / "any.py").write_text("def reward(completion): return len(completion) % 2")
    words = ["generate", str(model), "many.jsonl", "--reward", "any.py", "--group-size", "16"]
    words += ["--max-new-tokens", "16", *set_options("save_every=2")]
    assert trained(*words, "--out", "whole.jsonl", "--workdir", "other").status == 0

    with subprocess.Popen([*COMMAND, *words, "--out", out], stderr=subprocess.DEVNULL) as launcher:
        (answers,) = wait_for(lambda: list(trained.folder.glob("work/work/generate-*/scratch/answers.jsonl")))
        launcher.kill()
    wait_for(lambda: not any(map(coordination.is_held, trained.folder.glob("work/locks/*"))))
    assert answers.exists() and not out.exists()
    assert trained(*words, "--out", out).status == 0
    assert out.read_bytes() == (trained.folder / "whole.jsonl").read_bytes()
    assert all(len(row["messages"]) == 2 for row in read_rows(out))

    assert not trained(*words, "--out", out).computed
    refused = trained(*words, "--out", out, "--temperature", "0.5")
    assert refused.status == 2 and "exists" in refused.err and not refused.computed
