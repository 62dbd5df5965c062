import json
import shutil

import pytest

from posttrain.plan.plan import make_plan
from posttrain.recipe.load import load_recipe
from support.plan_cases import planned

LUMI = ["--site", "lumi", "--account", "p"]


def words(*sets):
    return [f"--set={text}" for text in sets]


def test_9b_takes_its_full_context_on_its_two_nodes(project):
    asked = ["9b", *LUMI, "--until", "sft", *words("sft.max_length=262144")]
    sft = planned(project, *asked)["sft"]
    assert sft["devices"] == 16 and sft["peak_memory_gib"] < 58 and not sft["layout"]["offload"]
    assert 0 < sft["communication_seconds"] < sft["seconds_per_step"]
    assert (
        "Layout of sft: weights sharded over 8 devices, long rows split over 8"
        in project("plan", *asked, "--verbose").out
    )


def test_rows_are_not_split_across_nodes_to_save_a_communicator(project):
    grpo = planned(project, "9b", *LUMI, *words("grpo.max_length=262144", "grpo.backend=trl"))["grpo"]
    assert grpo["layout"]["context"] <= 8 and 0.85 * 64 < grpo["peak_memory_gib"] <= 64


@pytest.mark.parametrize(
    ("recipe", "sets", "message"),
    [
        ("9b", ["sft.resources.context_parallel=3"], "stages.sft: resources.context_parallel is 3, and the model's"),
        ("9b", ["sft.resources={nodes: 1, context_parallel: 16}"], "the number of devices that train, 8"),
        ("9b", ["sft.resources.expert_parallel=2"], "the model has no experts"),
        ("9b", ["sft={pack: false, resources: {context_parallel: 2}}"], "needs `pack: true`"),
        ("9b", ["sft.micro_batch_tokens=600000"], "32-bit offsets"),
        ("9b", ["grpo.verl.megatron={}", "grpo.resources.context_parallel=2"], "Megatron takes its parallel sizes"),
        ("70b-nf4", ["grpo.resources.context_parallel=2"], "every device trains on its own"),
        ("35b-a3b", ["sft.resources.expert_parallel=6"], "the 256 experts allow only 1, 2, 4, 8"),
        ("35b-a3b", ["sft.resources={nodes: 3, expert_parallel: 8}"], "stages.sft needs about"),
        ("35b-a3b", ["grpo={backend: trl, verl: null}"], "samples with a whole copy of the model"),
        ("9b", ["sft.offload_activations=true", "site.slurm.node.memory=100"], "for offloaded activations, and"),
        ("9b-long", [], "--set long.data.0.documents=PATH"),
    ],
)
def test_plan_refuses_a_layout_that_could_not_run(project, recipe, sets, message):
    outcome = project("plan", recipe, *LUMI, *words(*sets))
    assert outcome.status == 2 and message in outcome.err


def test_a_machine_without_a_scheduler_refuses_more_ranks_than_it_starts(project):
    assert "devices that train, 1" in project.run("sft.resources.context_parallel=2", command="plan", expect=2).err
    assert project.plan("sft.resources={devices: 2, context_parallel: 2}")


def test_a_base_that_is_stored_quantised_is_refused_before_any_job(project, base):
    config = shutil.copytree(base, project.folder / "fp8") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    assert "holds quantised weights" in project.run(f"model={config.parent}", command="plan", expect=2).err


def test_the_layout_s_keys_are_in_no_step_s_key(tmp_path):
    def keys(*sets):
        return [step.key for step in make_plan(load_recipe("35b-a3b", sets), tmp_path).steps]

    assert keys() == keys("sft={offload_activations: true, resources: {context_parallel: 2, expert_parallel: 4}}")


def test_9b_long_adds_one_gated_stage_to_the_steps_of_9b(project):
    (project.folder / "report.txt").write_text("Rivers run under quiet stones.")
    long, short = (
        json.loads(project("plan", *asked, *LUMI, "--json").out)
        for asked in (["9b-long", *words("long.data.0.documents=report.txt")], ["9b"])
    )
    trained = {step["id"] for step in short["steps"] if step["name"].endswith(".train")}
    assert trained < {step["id"] for step in long["steps"]}
    assert "long.gate" in {step["name"] for step in long["steps"]}
    assert long["recipe"]["eval"]["tasks"] == short["recipe"]["eval"]["tasks"]
    estimate = long["estimates"][-1]
    assert estimate["layout"]["context"] > 1 and "93,175 tokens a row" in estimate["basis"]
