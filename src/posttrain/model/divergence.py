"""This module computes the KL divergence between a model's and a teacher's distributions over the next token.

It sums over the whole vocabulary, where an estimate from the sampled token alone would be far noisier. Like the head,
it holds the logits of only one chunk of tokens. Shapes: N scored tokens, H hidden size, V vocabulary.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from posttrain.distributed.mesh import mesh
from posttrain.model.fusion import Region
from posttrain.model.head import Projection, Scores, head_parameters
from posttrain.sizing.memory import DIVERGENCE_TOKENS


@dataclass(frozen=True)
class TeacherLogits:
    """This holds what a teacher's logits are computed from: its last hidden states, and its head."""

    projection: Projection
    reverse: bool
    """The reverse divergence is KL(model || teacher), and the forward one is KL(teacher || model)."""


def teacher_projection(head: Any, hidden_NH: Tensor, temperature: float, vocabulary: int) -> Projection:
    """Keep the head's first `vocabulary` rows, since a larger model of a family may pad its own further."""
    (matrix, bias, trained), rows = head_parameters(head, hidden_NH.device)
    parameters = [matrix[:vocabulary], None if bias is None else bias[:vocabulary], trained]
    if mesh().size > 1:  # FSDP frees the gathered weights when this returns.
        parameters = [each if each is None else each.clone() for each in parameters]
    return Projection(hidden_NH, parameters, rows, temperature)


@partial(Region, tokens=DIVERGENCE_TOKENS)
def _divergence(logits: Tensor, taught: Tensor, targets: Tensor, reverse: bool) -> tuple[Tensor, ...]:
    """Return the first three fields of `Scores`, and the divergences."""
    own, theirs = logits.float().log_softmax(1), taught.float().log_softmax(1)
    first, second = (own, theirs) if reverse else (theirs, own)
    logps = own.gather(1, targets[:, None])[:, 0]
    normalisers = logits.gather(1, targets[:, None])[:, 0].float() - logps
    return logps, normalisers, logps == own.amax(1), (first - second).mul_(first.exp()).sum(1)


@partial(Region, tokens=DIVERGENCE_TOKENS)
def _divergence_gradient(
    logits: Tensor, taught: Tensor, targets: Tensor, d_logps: Tensor, d_divergences: Tensor, reverse: bool
) -> Tensor:
    """Overwrite the logits with their gradient, and return the targets' part of it."""
    own, theirs = logits.float().log_softmax(1), taught.float().log_softmax(1)
    probabilities = own.exp()
    if reverse:
        terms = own.sub_(theirs).mul_(probabilities)
        gradient = terms - probabilities * terms.sum(1, keepdim=True)
    else:
        gradient = probabilities - theirs.exp_()
    gradient = gradient.mul_(d_divergences[:, None]).sub_(probabilities.mul_(d_logps[:, None]))
    logits.copy_(gradient)
    # For a likely target the two terms nearly cancel, so they are added before any rounding.
    return gradient.gather(1, targets[:, None])[:, 0] + d_logps


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *parameters, rows, targets, teacher = rest
        projection = Projection(hidden, parameters, rows, teacher.projection.temperature)
        logps, normalisers, divergences = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        likeliest = torch.empty_like(logps, dtype=torch.bool)
        for (span, logits), (_, taught) in zip(projection.chunks(), teacher.projection.chunks(), strict=True):
            found = _divergence(logits, taught, targets[span], reverse=teacher.reverse)
            logps[span], normalisers[span], likeliest[span], divergences[span] = found
        ctx.options = rows, targets, teacher
        ctx.save_for_backward(hidden, *parameters)
        ctx.mark_non_differentiable(normalisers, likeliest)
        return logps, normalisers, likeliest, divergences

    @staticmethod
    def backward(ctx: Any, d_logps: Tensor, _: Tensor, __: Tensor, d_divergences: Tensor) -> tuple[Any, ...]:
        # The teacher's matrix is let go here, before the layers' backward passes need the memory.
        (hidden, *parameters), (rows, targets, teacher) = ctx.saved_tensors, vars(ctx).pop("options")
        projection = Projection(hidden, parameters, rows, teacher.projection.temperature)
        projection.zero_gradients(ctx.needs_input_grad)
        for (span, logits), (_span, taught) in zip(projection.chunks(), teacher.projection.chunks(), strict=True):
            given = targets[span], d_logps[span], d_divergences[span]
            at_targets = _divergence_gradient(logits, taught, *given, reverse=teacher.reverse)
            projection.add_gradients(
                span, logits.scatter_(1, targets[span, None], at_targets[:, None].to(logits.dtype))
            )
        return *projection.gradients, None, None, None


def compare_whole(head: Any, hidden_NH: Tensor, targets: Tensor, teacher: TeacherLogits) -> Scores:
    """Score the targets, and compare the whole distributions with the teacher's, at the teacher's temperature."""
    parameters, rows = head_parameters(head, targets.device)
    with torch.autocast(hidden_NH.device.type, enabled=False):
        logps, normalisers, likeliest, divergences = _Divergence.apply(hidden_NH, *parameters, rows, targets, teacher)
    return Scores(logps, normalisers, likeliest, logps.new_zeros(()), divergences)
