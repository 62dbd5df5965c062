"""This module holds an update on Megatron to the gradient of transformers' plain model, on a job's own devices."""

import torch
from torch import Tensor

from posttrain.chat.render import TokenSequence
from posttrain.distributed.mesh import device
from posttrain.model.load import Model
from posttrain.train.context import TrainContext
from posttrain.train.experience import ScoredBatch
from posttrain.train.megatron.learner import MegatronLearner
from posttrain.train.policy_loss import PolicyBatch, Sample
from posttrain.utils.errors import StepError

# In bf16, a token may go to another expert, and a small gradient may change its sign.
MAX_GAP, MAX_NORM_ERROR, MIN_AGREEMENT = 0.05, 0.1, 0.8


def reply_logps(model: Model, sequence: TokenSequence, temperature: float) -> Tensor:
    ids, mask = (torch.tensor(each, device=device()) for each in (sequence.ids, sequence.mask))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1] / temperature
    return torch.log_softmax(logits, -1).gather(1, ids[1:, None])[mask[1:], 0]


def plain_gradient(model: Model, sequences: list[TokenSequence], temperature: float) -> ScoredBatch:
    """Leave GRPO's gradient in the model, whose router is frozen. Return the batch, as if the model had sampled it."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("mlp.gate.weight"))
    samples, divisor = [], sum(sum(sequence.mask) for sequence in sequences)
    for index, sequence in enumerate(sequences):
        logps, advantage = reply_logps(model, sequence, temperature), (1, -0.7, 0.4)[index % 3]
        (-advantage * logps.sum() / divisor).backward()
        samples.append(Sample.of(sequence, advantage, logps.tolist()))
    return ScoredBatch(PolicyBatch([samples], divisor), {}, [])


def check_update(context: TrainContext, plain: Model, sequences: list[TokenSequence]) -> str:
    """Take an update, save it and restore it. `plain` is the context's model in fp32. Every rank must call this."""
    learner = MegatronLearner(context)
    batch = plain_gradient(plain, sequences, learner.stage.temperature)
    before = dict(learner.parts.gather())
    totals, norm, rate, *_ = learner.update(batch, 0, lambda: None)
    learner.save(1, good=True, files={})
    learner.read_model(context.parent)
    learner.restore(context.scratch / "checkpoint-1")
    after = dict(learner.parts.gather())
    gradients = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    exact = torch.nn.utils.get_total_norm(gradients.values()).item()
    if not (gap := totals["gap"] / totals["tokens"]) < MAX_GAP:
        raise StepError(f"Megatron's log-probabilities are off by {gap:.3f} on average.")
    if not abs(norm / exact - 1) < MAX_NORM_ERROR:
        raise StepError(f"Megatron's gradient has the norm {norm:.4g}, and should have {exact:.4g}.")
    # Adam's first update moves each weight by the rate, against its gradient.
    agreement, name = min(
        ((((before[name] - after[name]) * each).sum() / (rate * each.abs().sum())).nan_to_num().item(), name)
        for name, each in gradients.items()
    )
    if agreement < MIN_AGREEMENT:
        raise StepError(f"Only {agreement:.0%} of Megatron's saved and restored update of {name} follows its gradient.")
    return f"at least {agreement:.0%} of each tensor's update follows transformers' gradient"
