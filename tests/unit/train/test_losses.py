"""Our losses, computed over micro-batches, against TRL's own trainers on one padded batch."""

from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch
from trl import DPOConfig, GRPOConfig, SFTConfig

from posttrain.data.examples import Example
from posttrain.model import forward as forward_module
from posttrain.model.forward import ModelRunner
from posttrain.model.load import load_model
from posttrain.recipe.stages import Dpo, Grpo
from posttrain.recipe.stages.options import GrpoTrlOptions, TrlOptions
from posttrain.sizing.layout import Layout
from posttrain.train.algorithms.dpo import dpo_parts, pair_logps
from posttrain.train.algorithms.sft import sft_parts
from posttrain.train.policy_loss import policy_parts
from posttrain.train.trl_parity import (
    PAIRS,
    REFERENCE_LOGPS,
    SEQUENCES,
    TrlGradients,
    check_gradients,
    padded_batch,
    policy_batch,
)
from posttrain.utils.errors import StepError
from support.tensors import assert_same_gradient, gradient

DATA = [{"path": "unused"}]
BUDGETS = pytest.mark.parametrize(
    "budget", [(Layout(1), True), (Layout(4096), True), (Layout(4096), False)], ids=["apart", "packed", "padded"]
)


@pytest.fixture
def model(base):
    return load_model(base, training=True)


@pytest.fixture
def stock(model, base, tmp_path):
    return TrlGradients(model, base, tmp_path)


@BUDGETS
def test_sft_equals_trl_however_the_batch_is_split(model, stock, budget):
    ours = gradient(model, sft_parts(ModelRunner(model, *budget), [SEQUENCES[:1], SEQUENCES[1:]]))
    assert_same_gradient(ours, stock.sft())


@BUDGETS
@pytest.mark.parametrize(("loss", "sft_weight"), [("sigmoid", 0), ("sigmoid_norm", 0), ("sigmoid", 0.3)])
def test_dpo_equals_trl_however_the_batch_is_split(model, stock, budget, loss, sft_weight):
    stage = Dpo(kind="dpo", data=DATA, loss=loss, sft_weight=sft_weight)
    ours = gradient(model, dpo_parts(ModelRunner(model, *budget), PAIRS, REFERENCE_LOGPS, stage))
    assert_same_gradient(ours, stock.dpo(stage))


def test_doctor_s_comparison_with_trl_fails_where_examples_leak_into_each_other(model, base, tmp_path, monkeypatch):
    assert "equal those of TRL" in check_gradients(ModelRunner(model), base, tmp_path)
    monkeypatch.setattr(forward_module, "packing_kwargs", lambda row: {})
    with pytest.raises(StepError, match=r"SFT by .*%, DPO by .*%, GRPO by .*%"):
        check_gradients(ModelRunner(model), base, tmp_path)


@BUDGETS
def test_simpo_equals_trl_however_the_batch_is_split(model, budget, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental.cpo import CPOTrainer

    stage = Dpo(kind="dpo", data=DATA, loss="simpo", beta=2.5, margin=0.7)
    ours = gradient(model, dpo_parts(ModelRunner(model, *budget), PAIRS, [], stage))
    ids, attention, mask = padded_batch()
    logits = model(ids, attention_mask=attention).logits
    means = CPOTrainer.get_batch_logps(logits, ids.masked_fill(mask == 0, -100), average_log_prob=True)
    options = {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 0.7, "label_smoothing": 0, "alpha": 0.0}
    trainer = SimpleNamespace(accelerator=SimpleNamespace(device="cpu"), **options)
    assert_same_gradient(ours, gradient(model, [{"loss": CPOTrainer.cpo_loss(trainer, *means.chunk(2))[0].mean()}]))


@BUDGETS
@pytest.mark.parametrize("algorithm", ["grpo", "dr_grpo", "gspo", "cispo"])
@pytest.mark.parametrize("later", [False, True], ids=["first update", "clipped, with KL"])
def test_grpo_equals_trl_however_the_batch_is_split(model, base, stock, budget, algorithm, later):
    settings = {"updates": 2, "clip_low": 0.1, "clip_high": 0.28, "kl": 0.3} if later else {}
    # TRL's CISPO has no lower clip, and a whole reply's ratio moves less than a token's.
    settings |= {"cispo": {"clip_low": 1}, "gspo": {"clip_low": 0.01, "clip_high": 0.01}}.get(algorithm, {})
    settings |= {"algorithm": algorithm, "temperature": 0.7, "max_new_tokens": 16}
    stage = Grpo(kind="grpo", data=DATA, rewards=["math"], **settings)
    batch = policy_batch(model, stage)
    parts = []

    def update():
        parts.clear()
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data = parameter.data + 0.004 * torch.randn_like(parameter)

    reference = ModelRunner(load_model(base), *budget) if later else None
    for part in policy_parts(ModelRunner(model, *budget), batch, stage, reference, update):
        parts.append(part)
    loss, direction = gradient(model, parts)
    assert not later or 0 < sum(part["clipped"] for part in parts) < padded_batch()[2].sum() / 2
    assert_same_gradient((loss * stage.updates, direction), stock.grpo(stage, batch))


@BUDGETS
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_z_loss_is_the_mean_squared_normaliser(model, kind, budget):
    def loss(z_loss):
        forward, stage = ModelRunner(model, *budget), Dpo(kind="dpo", data=DATA, z_loss=z_loss)
        parts = (
            sft_parts(forward, [SEQUENCES], z_loss)
            if kind == "sft"
            else dpo_parts(forward, PAIRS, REFERENCE_LOGPS, stage)
        )
        return gradient(model, parts)

    ids, attention, mask = padded_batch()
    normalisers = model(ids, attention_mask=attention).logits[:, :-1].logsumexp(-1)[mask[:, 1:].bool()]
    added, plain = gradient(model, [{"loss": 0.1 * normalisers.square().mean()}]), loss(0)
    assert_same_gradient(loss(0.1), (plain[0] + added[0], plain[1] + added[1]))


def test_a_side_with_several_turns_sums_them(model):
    ((_, _, apart, _, _),) = pair_logps(ModelRunner(model), [Example(SEQUENCES[1:3], chosen=1)])
    ((_, _, joined, lengths, _),) = pair_logps(ModelRunner(model), [Example(SEQUENCES[1:], chosen=2)])
    assert joined[0, 0].item() == pytest.approx(apart.sum().item(), rel=1e-5)
    assert lengths.tolist() == [[37, 12]]


def test_every_allowed_trl_option_exists_in_trl():
    for options, config in [(TrlOptions, SFTConfig), (TrlOptions, DPOConfig), (GrpoTrlOptions, GRPOConfig)]:
        assert set(options.model_fields) <= {field.name for field in fields(config)}
