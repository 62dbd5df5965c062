"""Distillation's losses against TRL's and against plain logits, and what training with them does."""

from dataclasses import replace

import pytest
import torch
from trl.trainer.distillation_trainer import _chunk

from posttrain.data import toy
from posttrain.data.examples import Example
from posttrain.model import fusion
from posttrain.model.forward import ModelRunner
from posttrain.model.load import load_model
from posttrain.model.packing import PrefixTree
from posttrain.model.precision import computing_in
from posttrain.recipe.stages.distill import Distill
from posttrain.sizing.layout import Layout
from posttrain.train.algorithms.distill import stored_parts
from posttrain.train.learner import accumulate
from posttrain.train.policy_loss import policy_parts
from posttrain.train.teachers import Teachers, teacher_metrics
from posttrain.train.trl_parity import SEQUENCES, TrlGradients, padded_batch, policy_batch
from support.families import make_model
from support.tensors import assert_same_gradient, gradient, same_weights
from support.training import Killed, curve, killed_at, make_job, make_trainer, train

BUDGETS = pytest.mark.parametrize(
    "budget", [(Layout(1), True), (Layout(4096), True), (Layout(4096), False)], ids=["apart", "packed", "padded"]
)


def stage_with(**settings):
    return Distill.model_validate({"kind": "distill", "data": [{"path": "unused"}], "teacher": "base"} | settings)


def trl_divergence(model, teacher, reverse, temperature=1.0, rows=slice(None)):
    """Return TRL's divergence, summed over the replies' tokens and divided by the whole batch's."""
    (ids, attention, mask), sides = padded_batch(), []
    for each in (model, teacher):
        hidden = each.get_decoder()(ids[rows], attention_mask=attention[rows]).last_hidden_state
        sides += [hidden[:, :-1][mask[rows, 1:].bool()], each.get_output_embeddings().weight, None, 1.0, None]
    return _chunk(*sides, float(reverse), temperature, 1)[0] / mask.sum()


@pytest.fixture
def models(base, teacher):
    return load_model(base, training=True), load_model(teacher).requires_grad_(False)


@BUDGETS
def test_on_stored_replies_the_loss_is_trl_s_forward_divergence(models, budget):
    model, teacher = models
    parts = stored_parts(ModelRunner(model, *budget), [Example(SEQUENCES)], [ModelRunner(teacher, *budget)])
    assert_same_gradient(gradient(model, parts), gradient(model, [{"loss": trl_divergence(model, teacher, False)}]))


@BUDGETS
def test_on_sampled_replies_trl_s_reverse_divergence_is_added_to_the_rewards_loss(models, base, tmp_path, budget):
    (model, teacher), stage = models, stage_with(rewards=["math"], temperature=0.7, max_new_tokens=16)
    batch, teachers = policy_batch(model, stage), Teachers([ModelRunner(teacher, *budget)], 0.3)
    ours = gradient(model, policy_parts(ModelRunner(model, *budget), batch, stage, teachers=teachers))
    taught = gradient(model, [{"loss": 0.3 * trl_divergence(model, teacher, True, 0.7)}])
    rewarded = TrlGradients(model, base, tmp_path).grpo(stage, batch)
    assert_same_gradient(ours, (taught[0] + rewarded.loss, taught[1] + rewarded.vector))


def test_each_row_learns_from_its_own_teacher_and_each_teacher_has_a_metric(models, base):
    (model, teacher), other = models, load_model(base).requires_grad_(False)
    other.get_decoder().norm.weight += 1
    batch = [Example(SEQUENCES[:1], row={"teacher": 1}), Example(SEQUENCES[1:], row={"teacher": 0})]
    forward, teachers = ModelRunner(model), [ModelRunner(teacher), ModelRunner(other)]
    first, second = (trl_divergence(model, own, False, 1, rows) for own, rows in [(teacher, slice(1, 4)), (other, [0])])
    expected = {"teacher_kl": first + second, "teacher_kl/a": first * 51 / 49, "teacher_kl/b": second * 51 / 2}
    assert_same_gradient(
        gradient(model, stored_parts(forward, batch, teachers)), gradient(model, [{"loss": first + second}])
    )
    named = stage_with(teacher=[{"model": "a", "where": {"x": 1}}, "b"]).teachers
    found = teacher_metrics(accumulate(stored_parts(forward, batch, teachers)), named)
    assert found == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)


def test_a_teacher_s_further_rows_of_padding_are_left_out():
    model, teacher, trees = make_model("llama"), make_model("llama"), [PrefixTree(SEQUENCES[:1])]
    teacher.resize_token_embeddings(64, mean_resizing=False)
    assert ModelRunner(model).compare(trees, ModelRunner(teacher), reverse=True).divergences.abs().max() < 1e-6


@pytest.mark.parametrize("reverse", [False, True])
def test_a_gpu_s_types_and_compiled_regions_give_nearly_the_same_gradient(models, reverse):
    def compared():
        scores = ModelRunner(models[0]).compare([PrefixTree(SEQUENCES)], ModelRunner(models[1]), reverse)
        return gradient(models[0], [{"loss": scores.divergences.mean() - 0.1 * scores.logps.mean()}])

    exact = compared()
    with computing_in(torch.bfloat16), fusion.compiled_by(lambda f: torch.compile(f, fullgraph=True, backend="eager")):
        rounded = compared()
        assert not fusion.take_faults()
    assert rounded[0] == pytest.approx(exact[0], rel=0.02) and (rounded[1] - exact[1]).norm() < 0.05 * exact[1].norm()


WAYS = {
    "sampled": {"max_new_tokens": 4, "group_size": 1},
    "with rewards and lag": {"max_new_tokens": 4, "group_size": 2, "rewards": ["math"], "max_lag": 1, "lora": True},
    "stored": {"replies": "stored"},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_divergence_falls_and_resumed_equals_unbroken(base, teacher, tmp_path, even_length_reward, way):
    settings = {"batch_size": 4, "steps": 6, "save_every": 2, "learning_rate": 1e-3, "teacher_weight": 30} | WAYS[way]
    settings = {key: value for key, value in settings.items() if key != "teacher_weight" or "rewards" in settings}

    def attempt(name, progress=lambda *_: None):
        job = make_job(tmp_path / name, base, toy.rows("grpo")[:8], "distill", progress, **settings)
        job.data.validation = [0, 1, 2, 3]
        return job.stage, make_trainer(replace(job), base, teacher).fit(tmp_path / name / "out")

    stage, result = attempt("unbroken")
    assert result["last"]["val_teacher_kl"] < 0.97 * result["before"]["val_teacher_kl"]
    assert curve(tmp_path / "unbroken")[-1].keys() - {"step", "grad_norm", "learning_rate"} == stage.metrics | {
        f"val_{name}" for name in stage.validation_metrics
    }
    with pytest.raises(Killed):
        attempt("broken", killed_at(5))
    assert attempt("broken")[1]["resumed_after"] == 4
    assert curve(tmp_path / "broken") == curve(tmp_path / "unbroken")
    assert same_weights(tmp_path / "broken/out/model", tmp_path / "unbroken/out/model")


def test_a_model_learns_nothing_from_itself(base, tmp_path):
    train(tmp_path, base, "distill", toy.rows("grpo")[:4], base, steps=1, batch_size=4, max_new_tokens=4)
    assert curve(tmp_path)[0]["teacher_kl"] == pytest.approx(0, abs=1e-6) and curve(tmp_path)[0]["grad_norm"] < 1e-4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"replies": "stored", "temperature": 0.5}, "temperature is for replies that the stage samples"),
        ({"replies": "stored", "trl": {"top_p": 0.5}}, "trl.top_p is for replies"),
        ({"refill": 1}, "refill is for a stage with `rewards`"),
        ({"rewards": ["math"], "group_size": 1}, "at least 2"),
        ({"teacher": ["sft", "grpo"]}, "no row would reach 'grpo'"),
        ({"teacher": ["a/model", "b/model"]}, "a `name` of its own"),
        ({"data": [{"path": "a", "teacher": "bse"}]}, "no teacher 'bse'"),
        ({"backend": "verl", "verl": {"megatron": True}}, "megatron"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        stage_with(**settings)
