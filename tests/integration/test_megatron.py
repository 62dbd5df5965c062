"""Megatron-Core trains on the CPU, and however it divides a model, it makes the updates of transformers' plain one."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from posttrain.chat.render import TokenSequence
from posttrain.data import toy
from posttrain.model.kernels.hooks import linear_layers
from posttrain.model.precision import computing_in
from posttrain.recipe.stages.options import Megatron
from posttrain.steps.doctor_megatron import check_in
from posttrain.train.learner import GradientNotFiniteError
from posttrain.train.optimizer import parameter_groups
from posttrain.utils.errors import StepError
from support import families
from support.ranks import on_ranks
from support.training import make_job

pytestmark = pytest.mark.xdist_group("megatron")

# The vocabulary and most lengths are odd, so two tensor ranks need padding. There are fewer replies than four ranks.
SIZES = families.SIZES | {"vocab_size": 51, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
SEQUENCES = [TokenSequence.of([3, 4, 5 + index], list(range(44, 47 + 2 * index))[: 7 - index]) for index in range(3)]
SETTINGS = {"learning_rate": 1e-3, "schedule": "constant", "warmup": 0, "temperature": 0.8, "weight_decay": 5}
SETTINGS |= {"backend": "verl", "steps": 3, "max_grad_norm": 0.5}
BETAS = (0.5, 0.6)


@pytest.fixture(autouse=True)
def megatron():
    """Import it before the ranks are forked, and not where tests are only collected."""
    return import_module("posttrain.train.megatron.check")


def write_case(folder, base, family, fused=True):
    """Write a model, and return its job."""
    own = families.OWN.get(family, {})
    sizes = own | SIZES | (LINEAR if "layer_types" in own else {}) | {"bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1 or not parameter.any())
    for layer in linear_layers(model):
        layer.A_log.data -= 4
    model.save_pretrained(folder / "model", save_original_format=not fused)
    job = make_job(folder, base, toy.rows("grpo")[:1], "grpo", **SETTINGS, verl={"betas": BETAS})
    return replace(job, parent=folder / "model")


def learner_for(job, tensor=1, pipeline=1, expert=1, recompute=False):
    sizes = Megatron(
        tensor_model_parallel_size=tensor, pipeline_model_parallel_size=pipeline, expert_model_parallel_size=expert
    )
    changes = {"verl": job.stage.verl.model_copy(update={"megatron": sizes}), "gradient_checkpointing": recompute}
    learner = import_module("posttrain.train.megatron.learner").MegatronLearner
    return learner(replace(job, stage=job.stage.model_copy(update=changes)))


def plain_updates(job, count):
    """Return the batches, their gradients' norms, and the weights at the start and at the end."""
    model, batches, norms = AutoModelForCausalLM.from_pretrained(job.parent), [], []
    start = {name: each.clone() for name, each in model.state_dict().items()}
    optimizer = torch.optim.AdamW(parameter_groups(model, job.stage.weight_decay), 1e-3, BETAS)
    for _ in range(count):
        batches.append(import_module("posttrain.train.megatron.check").plain_gradient(model, SEQUENCES, 0.8))
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    return batches, norms, start, model.state_dict()


def assert_same_change(weights, start, end):
    assert weights.keys() == end.keys()
    for name, found in weights.items():
        assert (found - end[name]).norm() <= 0.02 * (end[name] - start[name]).norm(), name


def learn(learner, batches, norms, first=0):
    for done, (batch, norm) in enumerate(zip(batches, norms, strict=True), first):
        result = learner.update(batch, done, lambda: None)
        assert result.totals["gap"] < 1e-3 and result.totals["loss"] == pytest.approx(
            batch.policy.loss_on_policy(learner.stage), 1e-3
        )
        assert result.grad_norm == pytest.approx(norm, 1e-3)


def run_cases(cases):
    for job, sizes, (batches, norms, start, end) in cases:
        learn(learner := learner_for(job, **sizes), batches, norms)
        assert_same_change(dict(learner.parts.gather()), start, end)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (
            2,
            [
                ("qwen3_5_text", {"pipeline": 2}),
                ("qwen3_5_text", {"tensor": 2, "recompute": True}),
                ("qwen3_next", {"tensor": 2}),
                ("qwen3_moe", {"expert": 2}),
                *((family, {"tensor": 2}) for family in ("llama", "mistral", "qwen2", "qwen3")),
            ],
        ),
        (4, [("qwen3_5_moe_text", {"tensor": 2, "pipeline": 2, "expert": 2, "recompute": True})]),
    ],
)
def test_every_division_makes_the_updates_of_the_plain_model(tmp_path, base, ranks, cases):
    jobs = [write_case(tmp_path / str(i), base, family, fused=ranks == 4) for i, (family, _) in enumerate(cases)]
    on_ranks(ranks, run_cases, [(job, case[1], plain_updates(job, 2)) for job, case in zip(jobs, cases, strict=True)])


def begin(job, batches, norms):
    learn(learner := learner_for(job, expert=2), batches, norms)
    # After such a gradient the trainer saves the weights as sound, so it must leave them and Adam's state alone.
    if dist.get_rank() == 1:
        learner.model.decoder.final_layernorm.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(GradientNotFiniteError):
        learner.update(batches[0], 1, lambda: None)
    learner.save(1, good=True, files={})


def resume(job, batches, norms, start, end):
    (learner := learner_for(job, expert=2)).restore(job.scratch / "checkpoint-1")
    learn(learner, batches, norms, first=1)
    assert_same_change(dict(learner.parts.gather()), start, end)
    learner.write_model(job.scratch / "out")
    dist.barrier()
    sent, written = dict(learner.weights()), load_file(job.scratch / "out/model.safetensors")
    assert sent.keys() == written.keys() and all(sent[name].equal(written[name]) for name in sent)


def test_a_checkpoint_resumes_on_fewer_ranks_and_samplers_get_what_is_written(tmp_path, base):
    job = write_case(tmp_path, base, "qwen3_5_moe_text", fused=False)
    batches, norms, start, end = plain_updates(job, 3)
    on_ranks(4, begin, job, batches[:1], norms[:1])
    on_ranks(2, resume, job, batches[1:], norms[1:], start, end)


def check_in_bf16_and_then_with_a_fault(folder):
    with computing_in(torch.bfloat16):
        found = check_in(folder / "right")
    module = import_module("posttrain.train.megatron.learner")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StepError, match="Megatron's"):
        patch.setattr(module, "load_state", lambda *_: None)
        check_in(folder / "wrong")
    return found


def test_doctor_passes_in_a_gpu_s_precision_and_notices_a_lost_update(tmp_path):
    assert "tensor 2, pipeline 1, expert 2" in on_ranks(2, check_in_bf16_and_then_with_a_fault, tmp_path)[0]
