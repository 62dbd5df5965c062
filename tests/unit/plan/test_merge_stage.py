"""Merges as stages of a recipe, and the choice between branches."""

import shutil

import pytest

from support.merge_stage_cases import branches

__all__ = ["branches"]  # These are fixtures, which pytest finds by name.


@pytest.mark.parametrize("stage", ["{of: [sft, OTHER]}", "{method: interpolate, anchor: OTHER}", "{adapter: OTHER}"])
def test_a_folder_that_does_not_suit_the_base_is_refused_before_any_training(project, llama, stage):
    error = project.run(f"stages.merge={stage.replace('OTHER', str(llama))}", command="plan", expect=2).err
    assert "hold different tensors" in error or "is not a LoRA adapter" in error


def test_a_missing_step_is_refused_by_plan(branches):
    shutil.rmtree(branches.folder / "resumed/iter_0080000")
    assert "stages.middle: Checkpoint 80000 is missing" in branches.run(command="plan", expect=2).err


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ("{}", "grpo alone is nothing to merge"),
        ("{last: 2}", "`last` needs `every`"),
        ("{last: 3, every: 1}", "grpo makes updates 1 to 2"),
        ("{of: sft, steps: '1:3:1'}", "update 3, and sft makes updates 1 to 2"),
        ("{of: [sft, dop]}", "Did you mean 'dpo'?"),
        ("{of: [sft, dpo], weights: [1, 2, 3]}", "3 weights for 2 checkpoints"),
        ("{of: [sft, dpo], last: 2}", "`of` is one stage"),
        ("{of: [sft, dpo], anchor: base}", "anchor is for every method but average"),
        ("{of: [sft, ./nowhere]}", "nowhere"),
        ("{of: [sft, dpo], convert: 'x {checkpoint} {out}'}", "these are none"),
        ("{of: [sft, dpo], convert: 'x {out}'}", "the command lacks {checkpoint}"),
    ],
)
def test_a_merge_that_cannot_work_is_refused_by_plan(project, stage, message):
    assert message in project.run(f"stages.merge={stage}", command="plan", expect=2).err
