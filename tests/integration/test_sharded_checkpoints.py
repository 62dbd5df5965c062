"""A training that moves to another mesh after every update, against one that stays in one process."""

import errno
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_leaves

from posttrain.data import toy
from posttrain.distributed.mesh import mesh
from posttrain.merge.merge import merge
from posttrain.merge.selection import select_checkpoints
from posttrain.model.forward import ModelRunner
from posttrain.model.load import load_model
from posttrain.model.read import own_part
from posttrain.recipe.merge import MergeOptions
from posttrain.sizing.layout import Layout
from posttrain.store.checkpoints import checkpoints_in
from posttrain.train import checkpoints, metrics
from posttrain.train.algorithms import algorithm_for
from posttrain.train.checkpoint_writer import CheckpointWriter, stage
from posttrain.train.learner import TorchLearner
from posttrain.train.trainer import Trainer
from support.families import make_model
from support.ranks import on_ranks
from support.tensors import same_weights
from support.training import make_job

ON_FOUR = [Layout(), Layout(shard=2), Layout(expert=2), Layout(shard=2, expert=2), Layout(shard=1)]
ON_FOUR += [Layout(budget=8, context=2)]  # Every row exceeds this budget, and is split.
UPDATES = len(ON_FOUR) + 3


def open_trainer(job, layout):
    forward, algorithm = ModelRunner(load_model(job.parent, training=True), layout), algorithm_for(job)
    return Trainer(algorithm, TorchLearner(forward, algorithm))


def tensors_of(learner):
    return checkpoints.state_tensors(learner.model, learner.optimizer)


def own_bytes(state):
    return sum(own_part(each)[0].nbytes for each in tree_leaves(state) if isinstance(each, torch.Tensor))


def one_update_in_each(job, layouts):
    """Resume, save again what was loaded, update and save. Return each update's loss and the bytes staged here."""
    found = []
    for layout in layouts:
        trainer = open_trainer(job, layout)
        done, learner = trainer.resume(), trainer.learner
        if done:
            (again := CheckpointWriter(job.scratch / f"loaded-{done}", learner.state)).start(done, True)
            again.wait()
        with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            line, _ = trainer.update()
        assert exchange.called or layout.context == 1
        learner.save(done + 1, True, {})
        learner.finish_save()
        found.append((line["loss"], own_bytes(stage(tensors_of(learner)))))
        if mesh().rank == 0:
            metrics.append(job.metrics_file, line)
            shutil.copytree(job.scratch / f"checkpoint-{done + 1}", job.scratch / f"saved-{done + 1}")
    return found


@pytest.fixture
def job(base, tmp_path):
    job = make_job(tmp_path, base, toy.rows("sft")[:4], batch_size=4, steps=UPDATES, learning_rate=1e-2)
    model = make_model("qwen3_moe")
    del model.model.layers[1:]
    model.config.num_hidden_layers = 1
    model.resize_token_embeddings(len(job.renderer.tokenizer), mean_resizing=False)
    model.save_pretrained(tmp_path / "mixture")
    return replace(job, parent=tmp_path / "mixture")


def test_a_checkpoint_resumes_on_every_other_mesh(job):
    first = one_update_in_each(job, [Layout()])
    four = on_ranks(4, one_update_in_each, job, ON_FOUR)
    two = on_ranks(2, one_update_in_each, job, [Layout()])
    moved = first + four[0] + two[0] + one_update_in_each(job, [Layout()])

    unbroken, losses = open_trainer(job, Layout()), []
    for unbroken.done in range(UPDATES):
        losses.append(unbroken.update()[0]["loss"])
    assert [loss for loss, _ in moved] == pytest.approx(losses, rel=1e-4) and losses[-1] < 0.9 * losses[0]

    def state_in(checkpoint):
        unbroken.learner.restore(checkpoint)
        state = tensors_of(unbroken.learner)
        return [each.clone() for each in tree_leaves([state["model"], state["optimizer"]["state"]])]

    for done in range(1, UPDATES):
        loaded = state_in(job.scratch / f"loaded-{done}/checkpoint-{done}")
        torch.testing.assert_close(loaded, state_in(job.scratch / f"saved-{done}"), atol=0, rtol=0)
    # The merge package reads checkpoints on its own. This one has experts that are sharded along two dimensions.
    unbroken.learner.restore(split := job.scratch / f"saved-{2 + ON_FOUR.index(Layout(expert=2))}")
    unbroken.learner.write_model(job.scratch / "exported")
    merge(select_checkpoints([split], MergeOptions()), MergeOptions(), job.scratch / "merged", like=job.parent)
    assert same_weights(job.scratch / "merged", job.scratch / "exported")
    # Whatever the replicas, each number is staged once, and the ranks share the work.
    for ranks in zip(*four, strict=True):
        staged = [size for _, size in ranks]
        assert sum(staged) == first[0][1] and max(staged) < 0.3 * sum(staged)


def fail_on_the_second_rank(job):
    """Return what this rank raised when the second could not write, and when it could not hash."""

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    learner, found = open_trainer(job, Layout()).learner, []
    learner.save(1, True, {})
    learner.finish_save()
    for owner, name in ((dcp.FileSystemWriter, "write_data"), (checkpoints, "hash_files")):
        with pytest.MonkeyPatch.context() as failing, pytest.raises(OSError) as raised:
            if mesh().rank == 1:
                failing.setattr(owner, name, no_room)
            learner.save(2, True, {})
            learner.finish_save()
        found.append(raised.value.errno)
    return found


def test_one_rank_s_full_disk_fails_every_rank_and_costs_no_checkpoint(job):
    assert on_ranks(2, fail_on_the_second_rank, job) == 2 * [2 * [errno.ENOSPC]]
    assert checkpoints.latest(job.scratch).name == "checkpoint-1" and list(checkpoints_in(job.scratch)) == [1]
