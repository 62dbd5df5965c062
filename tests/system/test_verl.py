"""Real veRL and Ray in the CPU image, where transformers samples."""

import json
import os
import shutil
import subprocess

import psutil
import pytest

from posttrain.images.apptainer import ContainerCli
from posttrain.model.save import check_same_tensors
from posttrain.recipe.load import load_site
from support.commands import COMMAND, make, wait_for
from support.families import write_mixture
from support.faults import Hold
from support.files import ROOT, read_rows
from support.metrics import assert_safeguards, gain
from support.tensors import same_weights, weights

# The tests compare the scores themselves. With no other change, the steps are those of the demo.
TINY = "gates.tolerance=1"
SMALL = ["sft=null", "dpo=null", "grpo={rewards: [odd.py], group_size: 4}"]


def ray_processes(folder):
    """List the Ray processes that a step in this folder started: their environment leads back to it."""
    facts = (process.info for process in psutil.process_iter(["name", "environ"]))
    return [each for each in facts if each["name"].startswith(("ray", "gcs")) and str(folder) in str(each["environ"])]


@pytest.fixture
def demo_results(warm):
    """Return the run `tiny` up to `tool-sft`. It is trained here unless the demo's test has left it in TINY_WORKDIR."""
    if kept := os.environ.get("TINY_WORKDIR"):
        shutil.copytree(kept, warm.folder / "work", symlinks=True)
    assert warm("run", "tiny", "--sets", TINY, "--until", "tool-sft").status == 0


@pytest.mark.drill
def test_tiny_is_interrupted_on_two_nodes_and_its_reward_rises_on_both_backends(warm, site, demo_results):
    hold = Hold(warm, "grpo", 3)
    (hold.work / "watched").touch()
    watching = f"grpo.report_to=[tensorboard,wandb] {hold.setting}"
    on_verl = "name=verl grpo.backend=verl grpo.resources.nodes=2 grpo.validation=8"
    words = ["MODEL=tiny", f"SITE={site}", f"SET={TINY} {watching} {on_verl}"]
    make("grpo", *words)
    hold.wait(3)
    assert ray_processes(warm.folder)
    hold.warn_of_wall_time(3)
    make("grpo", *words, "WAIT=1")

    runs = warm.folder / "work/runs"
    trained = json.loads((runs / "verl/grpo/manifest.json").read_text())
    assert trained["environment"]["image"]["name"] == "vllm" and trained["environment"]["versions"]["verl"] == "0.9.1"
    assert trained["result"]["learners"] == 2 and trained["result"]["resumed_after"] == 3
    trl, verl = (read_rows(runs / name / "grpo/metrics.jsonl") for name in ("tiny", "verl"))
    assert gain(trl) > 0.1 and gain(verl) > 0.1
    assert [line["step"] for line in verl] == list(range(1, 61))
    assert [line["learning_rate"] for line in verl] == pytest.approx([line["learning_rate"] for line in trl])
    assert max(line.get("logprob_error", 1) for line in verl) < 1.001 and {line["lag"] for line in verl} == {0}
    scores = json.loads(warm("status", "verl", "--json").out)["scores"]
    assert scores["grpo"]["largest"]["mean"] > scores["dpo"]["largest"]["mean"] + 0.1
    assert (hold.work / "watched").read_text() == "60" and not trained["warnings"]
    assert len(list(runs.glob("verl/grpo/wandb/offline-*"))) == len(list(runs.glob("verl/grpo/tensorboard/*"))) == 2
    assert not ray_processes(warm.folder)


@pytest.mark.drill
def test_tiny_learns_to_call_a_tool_asynchronously(warm, site, demo_results):
    boxed = f"{TINY} name=tools tools.backend=verl tools.asynchronous=true site.scheduler=local"
    make("tools", "MODEL=tiny", f"SITE={site}", f"SET={boxed}")
    scores = json.loads(warm("status", "tools", "--json").out)["scores"]
    assert scores["tools"]["sums"]["mean"] > scores["tool-sft"]["sums"]["mean"] + 0.2
    lines = read_rows(warm.folder / "work/runs/tools/tools/metrics.jsonl")
    # Were a tool's result out of place, the learner would not find the sampler's log-probs.
    assert lines[0]["logprob_error"] < 1.001 and lines[-1]["tool_calls"] > 0 and lines[-1]["lag"] == 1


@pytest.mark.drill
def test_an_asynchronous_run_with_its_own_sampler_trains_and_its_safeguards_hold(project, site):
    boxed = ["--site", site, "--set", "site.scheduler=local"]
    split = "grpo={backend: verl, asynchronous: true, resources: {devices: 3}, lora: true, kl: 0.01, steps: 6}"
    project.run(*SMALL, split, "grpo.validate_every=3", options=boxed)
    lines, model = read_rows(project.run_folder / "grpo/metrics.jsonl"), project.run_folder / "grpo/model"
    assert [line["lag"] for line in lines] == [0, 1, 1, 1, 1, 1]
    assert [line["step"] for line in lines if "val_pass@4" in line] == [3, 6]
    # Only a lag sets the sampler apart from the learner, so the weights do arrive, with the adapter in them.
    assert lines[0]["logprob_error"] < 1.0001 < min(line["logprob_error"] for line in lines[1:])
    assert project.stored("grpo/manifest.json")["result"]["learners"] == 2
    check_same_tensors(model, project.run_folder / "base/model")
    assert not same_weights(model, project.run_folder / "base/model")

    program = ContainerCli.of(load_site(str(site)))
    inside = [program.path, "exec", "--cleanenv", "--bind", f"{ROOT / 'tests'},{project.folder}"]
    probe = ["python", ROOT / "tests/support/verl_probe.py", project.run_folder]
    subprocess.run([*inside, ROOT / "images/vllm-cpu.sif", *probe], check=True, env=os.environ | program.variables)
    assert_safeguards(project.run_folder)


def test_a_teacher_and_replies_that_span_updates(project, site, teacher):
    lagging = {"backend": "verl", "asynchronous": True, "max_lag": 2, "refill": 1, "resources": {"devices": 2}}
    lagging |= {"kind": "distill", "teacher": str(teacher), "steps": 6, "max_new_tokens": 8}
    project.run(*SMALL, f"grpo={json.dumps(lagging)}", options=["--site", site, "--set", "site.scheduler=local"])
    lines = read_rows(project.run_folder / "grpo/metrics.jsonl")
    assert max(line["lag"] for line in lines) == 2 and lines[0]["logprob_error"] < 1.0001
    before = project.stored("grpo/manifest.json")["result"]["before"]
    assert lines[-1]["val_teacher_kl"] < before["val_teacher_kl"] and lines[-1]["teacher_kl"] < lines[0]["teacher_kl"]


@pytest.mark.parametrize(
    ("family", "fused", "more"),
    [
        ("qwen3_next", False, "devices: 1"),
        pytest.param("qwen3_5_moe", True, "devices: 3, rollout_devices: 1", marks=pytest.mark.drill),
    ],
)
def test_a_mixture_s_experts_reach_the_sampler_and_the_export_as_the_base_names_them(
    project, base, site, family, fused, more
):
    model = write_mixture(project.folder / "experts", base, family, fused)
    stage = f"grpo={{backend: verl, steps: 3, learning_rate: 1e-2, validation: 0, resources: {{{more}}}}}"
    project.run(
        f"model={model}", *SMALL, stage, "gates.tolerance=1", options=["--site", site, "--set", "site.scheduler=local"]
    )
    lines = read_rows(project.run_folder / "grpo/metrics.jsonl")
    assert max(line["logprob_error"] for line in lines) < 1.001 and all(line["expert_load_max"] >= 1 for line in lines)
    check_same_tensors(project.run_folder / "export/model", model)
    before, after = weights(model), weights(project.run_folder / "export/model")
    assert max((before[name] - after[name]).abs().max() for name in before if ".experts." in name) > 0.01


def test_no_process_of_ray_outlives_a_killed_run(project, site):
    sets = [*SMALL, "grpo.backend=verl", "site.scheduler=local"]
    with subprocess.Popen(
        [*COMMAND, "run", "small.yaml", f"--site={site}", *(f"--set={text}" for text in sets)]
    ) as run:
        wait_for(lambda: any("Worker" in each["name"] for each in ray_processes(project.folder)), 600, 0.5)
        run.kill()
    wait_for(lambda: not ray_processes(project.folder), 60, 0.5)
