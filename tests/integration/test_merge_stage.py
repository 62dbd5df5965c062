"""Merges as stages of a recipe, and the choice between branches."""

import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from posttrain.merge.merge import merge
from posttrain.merge.selection import Selected
from posttrain.recipe.merge import MergeOptions
from support.merge_stage_cases import STEPS, branches, write_checkpoint
from support.project import SFT_ONLY
from support.tensors import same_weights, weights

__all__ = ["branches"]  # These are fixtures, which pytest finds by name.


SFT = ["dpo=null", "grpo=null", "sft.steps=6", "sft.learning_rate=1e-2", "gates.tolerance=1"]


def assert_combines(merged, factors):
    parts = {folder: weights(folder) for folder in factors}
    for name, tensor in weights(merged).items():
        exact = sum(factor * parts[folder][name].double() for folder, factor in factors.items())
        torch.testing.assert_close(tensor.double(), exact, rtol=torch.finfo(tensor.dtype).eps, atol=1e-7)
    assert not any(same_weights(merged, folder) for folder in factors)


def test_training_keeps_what_a_merge_names_and_the_average_is_exported(warm):
    warm.run(*SFT, "stages.merge={last: 3, every: 2}")
    sft = warm.run_folder / "sft"
    kept = sorted((sft / "checkpoints").iterdir())
    assert [path.name for path in kept] == ["checkpoint-2", "checkpoint-4"]
    assert_combines(warm.run_folder / "merge/model", dict.fromkeys([*kept, sft / "model"], 1 / 3))
    assert warm.stored("merge/manifest.json")["result"]["sources"] == ["sft@2", "sft@4", "sft@6"]
    assert same_weights(warm.run_folder / "export/model", warm.run_folder / "merge/model")
    assert list(warm.status()["gates"]) == ["sft", "merge"]


FACTORS = {
    "{method: interpolate, scale: 0.25}": {"base": 0.75, "dpo": 0.25},
    "{method: interpolate, anchor: sft}": {"sft": 0.5, "dpo": 0.5},
    "{of: [sft, dpo], weights: [1, 3]}": {"sft": 0.25, "dpo": 0.75},
    "{of: [sft, dpo], method: task_arithmetic, weights: [1, -0.5]}": {"base": 0.5, "sft": 1, "dpo": -0.5},
}


def test_stages_are_combined_by_their_factors(trained):
    merged = trained.run_folder / "merge/model"
    for stage, factors in FACTORS.items():  # In one work folder, so that the stages are trained once.
        trained.run("grpo=null", "gates.tolerance=1", f"stages.merge={stage}", options=["--until", "merge"])
        assert_combines(merged, {trained.run_folder / name / "model": factor for name, factor in factors.items()})
        assert (merged / "chat_template.jinja").is_file()


def test_a_merge_that_names_the_base_last_still_ends_its_turns_as_trained(warm):
    warm.run(*SFT, "stages.merge={of: [sft, base]}")
    assert warm.stored("export/model/generation_config.json") == warm.stored("sft/model/generation_config.json")
    assert warm.stored("export/manifest.json")["warnings"] == []


def test_the_last_checkpoints_are_not_those_that_another_stage_names(warm):
    merges = ["stages.other={of: [sft@5, sft]}", "stages.merge={of: sft, last: 3}"]
    warm.run(*SFT, "sft.keep_every=2", *merges, "export=false")
    assert warm.stored("merge/manifest.json")["result"]["sources"] == ["sft@2", "sft@4", "sft@6"]


def test_a_merge_waits_for_the_gate_of_every_stage_that_it_takes(warm):
    sets = ["grpo=null", "dpo.from=base", "gates.tolerance=1", "stages.merge={of: [sft, dpo]}"]
    error = warm.run(*sets, "sft.checks=[loss below 0]", options=["--until", "merge"], expect=3).err
    assert "The gate after sft stopped the run" in error and not (warm.run_folder / "merge/model").exists()


def test_branches_in_overlapping_trees_are_averaged_and_compared(branches):
    outcome = branches.run()
    trees = {step: "middle" if step < 78_000 else "resumed" for step in STEPS}
    folders = [branches.folder / tree / f"iter_{step:07}" for step, tree in trees.items()]
    assert_combines(branches.run_folder / "middle/model", dict.fromkeys(folders, 0.2))
    assert "Overall, it is too close to call between" in outcome.out
    assert "Overall, it is too close to call between" in (branches.run_folder / "report.html").read_text()
    assert not (branches.run_folder / "export").exists() and branches.run().computed == []


def test_copies_of_a_step_that_differ_stop_the_merge_and_a_mended_copy_repeats_only_that_branch(branches, base):
    copy = branches.folder / "resumed/iter_0078000"
    shutil.rmtree(copy)
    write_checkpoint(copy, base, 1)
    error = branches.run(expect=2).err
    assert "middle/iter_0078000" in error and "resumed/iter_0078000" in error
    assert not (branches.run_folder / "middle/model").exists()
    shutil.rmtree(copy)
    shutil.copytree(branches.folder / "middle/iter_0078000", copy)
    assert branches.run().computed == ["middle.merge", "middle.eval", "middle.gate"]


CONVERTER = """
import sys, pathlib, torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
checkpoint, out, base = (pathlib.Path(word) for word in sys.argv[1:4])
state = {f"decoder.{k}": v for path in base.glob("*.safetensors") for k, v in load_file(path).items()}
dcp.load(state, checkpoint_id=checkpoint)
out.mkdir()
save_file({k.removeprefix("decoder."): v for k, v in list(state.items())[int(sys.argv[4]):]}, out / "model.safetensors")
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_megatron_average_is_converted_by_the_recipe_s_command_whose_mistakes_cost_no_merge(branches):
    for step in STEPS:
        folder, name = branches.folder / "megatron $x" / f"iter_{step:07}", f"iter_{step:07}"
        dcp.save({f"decoder.{k}": v for k, v in weights(branches.folder / "low" / name).items()}, checkpoint_id=folder)
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (branches.folder / "convert.py").write_text(CONVERTER)
    trees, command = "middle.of=['./megatron $x']", f"middle.convert={sys.executable} convert.py {{checkpoint}} {{out}}"
    assert "need `convert`" in branches.run(trees, command="plan", expect=2).err
    assert "The converter ended with status 1. The average is kept." in branches.run(trees, command, expect=1).err
    assert "differs from the base in 1 tensors" in branches.run(trees, f"{command} {{base}} 1", expect=1).err
    assert branches.run(trees, f"{command} {{base}} 0").computed == ["middle.convert", "middle.eval", "middle.gate"]
    assert same_weights(branches.run_folder / "middle/model", branches.run_folder / "low/model")
    assert (branches.run_folder / "middle/megatron/iter_0082000/.metadata").is_file()


def test_the_tiny_branches_are_trained_averaged_and_compared(warm, base):
    short = ["trunk.steps=4", "low={from: trunk@4, steps: 5}", "high={from: trunk@4, steps: 5}"]
    short += [f"{name}-mean.every=1" for name in ("low", "high")] + ["eval.tasks={last: null, largest: null}"]
    sets = [word for text in [f"model={base}", "eval.tasks.copy.limit=8", *short] for word in ("--set", text)]
    outcome = warm("run", "branches-tiny", *sets)
    assert outcome.status == 0, outcome.err
    run = warm.folder / "work/runs/branches-tiny"
    five = [*(run / "high/checkpoints").iterdir(), run / "high/model"]
    assert_combines(run / "high-mean/model", dict.fromkeys(five, 0.2))
    assert not same_weights(run / "low-mean/model", run / "high-mean/model") and "Overall, " in outcome.out


def test_ties_and_slerp_are_stages_that_give_the_command_s_result_and_name_their_settings(trained):
    stages = ["stages.thin={of: [sft], method: ties, density: 0.2}", "stages.arc={of: [sft, thin], method: slerp}"]
    trained.run(*SFT_ONLY, *stages, "gates.tolerance=1")
    folder = trained.run_folder
    options = MergeOptions(method="ties", density=0.2)
    merge([Selected(None, [folder / "sft/model"])], options, trained.folder / "out", folder / "base/model")
    assert same_weights(folder / "thin/model", trained.folder / "out")
    assert not any(same_weights(folder / "arc/model", folder / name / "model") for name in ("sft", "thin"))
    report = (folder / "report.html").read_text()
    assert "ties at scale 1 and density 0.2" in report and "slerp at scale 0.5" in report and "(anchor)" not in report
