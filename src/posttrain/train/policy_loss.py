"""This module computes GRPO's advantages and loss, the same on every backend. docs/rl.md has the formulas."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posttrain.chat.render import TokenSequence
from posttrain.distributed.mesh import mesh, to_device
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.model.packing import PrefixTree
from posttrain.recipe.stages import Grpo
from posttrain.train.metrics import Metrics
from posttrain.train.teachers import Teachers, divergence_sums

# One token that the sampler thought far less likely than the learner must not decide the update.
MAX_CORRECTION = 2.0
# Beyond this difference of log-probs, an exponential would only overflow.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Sample:
    """A sample is a reply to learn from. Both lists have one number for each token that carries loss."""

    sequence: TokenSequence
    advantages: list[float]
    logps: list[float]
    """These are the log-probs under the weights that sampled the reply."""
    given: bool = False
    """A given reply is a demonstration. It is learned as if the model had sampled it."""
    teacher: int = 0
    """This is the place of the row's teacher, in a stage that has any."""
    stale: int = 0
    """The reply's first tokens, this many, were sampled in earlier updates."""

    @classmethod
    def of(cls, sequence: TokenSequence, advantage: float, logps: list[float], *more: Any) -> "Sample":
        """Make a sample whose tokens all have the same advantage."""
        return cls(sequence, [advantage] * len(logps), logps, *more)


@dataclass(frozen=True)
class PolicyBatch:
    groups: list[list[Sample]]
    divisor: float
    """The sum of the tokens' losses is divided by this."""
    probe_samples: list[Sample] = field(default_factory=list)
    """If all advantages are zero, these samples' log-probs are checked, so that a broken engine is still detected."""

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]

    def loss_on_policy(self, stage: Grpo) -> float:
        """Return the loss with every ratio at 1 and no KL term, which needs no model."""
        factors = (each.logps if stage.algorithm == "cispo" else 1 for each in self.samples)
        terms = (
            _token_weights(stage, [each]) * each.advantages * own
            for each, own in zip(self.samples, factors, strict=True)
        )
        return sum(-math.fsum(own) / self.divisor for own in terms)


def loss_divisor(stage: Grpo, samples: list[Sample], replies: int) -> float:
    """Return what the sum of the tokens' losses is divided by. Of the batch's `replies`, `samples` are not masked."""
    if stage.algorithm == "dr_grpo":
        return replies * stage.max_new_tokens
    return len(samples) if stage.algorithm == "gspo" else sum(len(sample.logps) for sample in samples)


def _token_weights(stage: Grpo, samples: list[Sample]) -> np.ndarray:
    """Return each token's weight before the divisor. GSPO takes the mean over a reply's tokens."""
    counts = np.array([len(sample.logps) for sample in samples])
    return np.repeat(1 / counts if stage.algorithm == "gspo" else np.ones(len(counts)), counts)


def group_advantages(rewards: list[float | None], scaled: bool = True) -> list[float]:
    """Centre one group's rewards. A reply without a verdict is left out of the mean, and has no advantage."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(known), statistics.stdev(known) + 1e-4 if scaled else 1
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def token_losses(
    stage: Grpo,
    logps: Tensor,
    old: Tensor,
    advantages: Tensor,
    sampled: Tensor | None,
    reference: Tensor | None,
    counts: list[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's loss, whether the clip bound it, and its estimate of the KL divergence.

    `counts` has each reply's number of tokens. By default all are one reply's.
    """
    log_ratio = logps - old
    if stage.algorithm == "gspo":  # Each token has its reply's ratio, and passes on the gradient of its own log-prob.
        means = [own.mean().expand(len(own)) for own in log_ratio.detach().split(counts or len(logps))]
        log_ratio = logps - logps.detach() + torch.cat(means)
    ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    clipped, divergence = ratio.clamp(*stage.clip_range), torch.zeros_like(old)
    if stage.algorithm == "cispo":
        losses, is_bound = -advantages * clipped.detach() * logps, clipped != ratio
    else:
        is_bound = advantages * clipped < advantages * ratio
        losses = -advantages * torch.where(is_bound, clipped, ratio)
    if sampled is not None:
        losses = losses * (old - sampled).exp().clamp(max=MAX_CORRECTION)
    if reference is not None:
        gap = (reference - logps).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        divergence = gap.exp() - gap - 1
    return losses + stage.kl * divergence, is_bound, divergence.detach()


class PolicyLoss:
    """This computes one micro-batch's loss.

    It keeps the first pass's log-probs for the later passes. `share` is the micro-batch's weight on this rank.
    """

    def __init__(self, stage: Grpo, samples: list[Sample], share: float, divisor: float) -> None:
        self.stage, self.samples, self.share, self.divisor = stage, samples, share, divisor
        self.counts = [len(sample.logps) for sample in samples]
        self.advantages = np.concatenate([sample.advantages for sample in samples])
        self.weights = _token_weights(stage, samples)
        self.old: Tensor | None = None
        self.reference: Tensor | None = None

    def compare(self, logps: Tensor) -> MicroBatchOutput:
        """Mask the replies on which learner and sampler disagree. A NaN is not masked, so that it stops the stage."""
        self.old, given = logps.detach(), np.repeat([sample.given for sample in self.samples], self.counts)
        sampled = to_device([x for each in self.samples for x in each.logps], logps.device, logps.dtype)
        self.sampled = torch.where(to_device(given, logps.device), self.old, sampled)
        # Since stale tokens were sampled, the model has learned, which must not be taken for a fault of the engine.
        fresh = np.concatenate([np.arange(len(each.logps)) >= each.stale for each in self.samples])
        gaps = (self.old - self.sampled).abs() * to_device(fresh, logps.device)
        pairs = zip(gaps.split(self.counts), self.samples, strict=True)
        means = torch.stack([own.sum() / max(1, len(own) - each.stale) for own, each in pairs])
        kept = ~(means > math.log(self.stage.mask_error_above))
        self.kept = kept[to_device(np.repeat(np.arange(len(kept)), self.counts), logps.device)]  # For each token.
        found: MicroBatchOutput = {"gap": gaps.sum(), "tokens": len(gaps), "replies": len(kept), "kept": kept.sum()}
        found["uncompared_tokens"] = int((given | ~fresh).sum())
        return {name: self.share * value for name, value in found.items()}

    def on_policy(self, forward: ModelRunner, trees: list[PrefixTree]) -> MicroBatchOutput:
        """Compute the loss as a weighted sum of log-probs, which is faster. It is exact while every ratio is 1.

        It waits for the device, and makes a second pass if a reply is masked. Other ranks would not join that pass.
        """
        weights = -self.share * self.weights * self.advantages / self.divisor
        scores = forward.score(trees, self.stage.temperature, weights)
        found = self.compare(scores.logps)
        if not (kept := self.kept.cpu().numpy()).all():
            del scores
            weights = weights * kept
            scores = forward.score(trees, self.stage.temperature, weights)
        if self.stage.algorithm == "cispo":
            return found | {"loss": scores.total}
        return found | {"loss": scores.total - scores.total.detach() + float(weights.sum())}

    def clipped(self, logps: Tensor, added: Tensor | float = 0) -> MicroBatchOutput:
        """Compute the clipped loss, with the KL term if `reference` is set. Each token also has the loss `added`."""
        stage, found = self.stage, self.compare(logps) if self.old is None else {}
        assert self.old is not None
        advantages, kept = to_device(self.advantages, logps.device, logps.dtype), self.share * self.kept.to(logps.dtype)
        sampled = self.sampled if _needs_importance_weights(stage) else None
        losses, bound, divergence = token_losses(
            stage, logps, self.old, advantages, sampled, self.reference, self.counts
        )
        loss = (kept * (losses * to_device(self.weights / self.divisor, logps.device, logps.dtype) + added)).sum()
        # The metrics are means over the passes, and each pass gets its whole gradient.
        means = {"loss": loss.detach(), "clipped": (kept * bound).sum(), "kl": (kept * divergence).sum()}
        part: MicroBatchOutput = {name: value / stage.updates for name, value in means.items()}
        return found | part | {"loss": loss - loss.detach() + part["loss"]}


def _needs_importance_weights(stage: Grpo) -> bool:
    """Tell whether another copy or older weights sample, so that the loss must correct for their probabilities."""
    return stage.on_verl or stage.uses_vllm or stage.segments > 1


def _micro_batches(
    forward: ModelRunner, groups: list[list[Sample]], stage: Grpo, divisor: float
) -> list[tuple[list[PrefixTree], PolicyLoss]]:
    trees, samples = [], []
    for group in filter(None, groups):
        remaining = iter(group)
        for tree in forward.trees([sample.sequence for sample in group]):
            trees.append(tree)
            samples.append([next(remaining) for _ in tree.counts])
    return [
        ([trees[i] for i in own], PolicyLoss(stage, [each for i in own for each in samples[i]], share, divisor))
        for own, share in forward.micro_batches(trees, [own[0].teacher for own in samples])
    ]


def policy_parts(
    forward: ModelRunner,
    batch: PolicyBatch,
    stage: Grpo,
    reference: ModelRunner | None = None,
    update: Callable[[], object] = lambda: None,
    teachers: Teachers | None = None,
) -> Iterator[MicroBatchOutput]:
    """Yield the micro-batches of every pass. `update` is called between passes, and after the last by the caller."""
    # Without a KL term, a reply with no advantage has no gradient.
    useful = [[sample for sample in group if stage.kl or teachers or any(sample.advantages)] for group in batch.groups]
    micro_batches, frozen_logps = _micro_batches(forward, useful, stage, batch.divisor), torch.no_grad()(_logps)
    for trees, loss in [] if micro_batches else _micro_batches(forward, [batch.probe_samples], stage, 1):
        yield {"loss": 0.0, "clipped": 0.0, "kl": 0.0, **loss.compare(frozen_logps(forward, trees, stage))}
    tokens = sum(len(sample.logps) for sample in batch.samples)
    for passes in range(stage.updates):
        if passes:
            update()
        for trees, loss in micro_batches:
            if stage.updates == mesh().size == 1 and not (stage.kl or teachers or _needs_importance_weights(stage)):
                yield loss.on_policy(forward, trees)
                continue
            if reference and not passes:
                loss.reference = frozen_logps(reference, trees, stage)
            if not teachers:
                yield loss.clipped(_logps(forward, trees, stage))
                continue
            place = loss.samples[0].teacher
            scores = forward.compare(trees, teachers.runners[place], True, stage.temperature)
            assert scores.divergences is not None
            sums = {} if passes else divergence_sums(scores.divergences, place, loss.share)
            yield sums | loss.clipped(scores.logps, teachers.weight / tokens * scores.divergences)


def _logps(forward: ModelRunner, trees: list[PrefixTree], stage: Grpo) -> Tensor:
    return forward.score(trees, stage.temperature).logps


def policy_metrics(totals: Metrics, stage: Grpo) -> Metrics:
    """Turn the sums of `policy_parts` into means."""
    if not (tokens := totals.get("tokens")):
        return {"loss": totals["loss"]}
    return (
        {
            "loss": totals["loss"],
            "logprob_error": math.exp(min(totals["gap"] / max(1, tokens - totals["uncompared_tokens"]), MAX_LOG_RATIO)),
            "masked_by_error": 1 - totals["kept"] / totals["replies"],
        }
        | ({"clipped": totals["clipped"] / tokens} if stage.updates > 1 else {})
        | {name: value for name, value in totals.items() if name.startswith("expert")}
        | ({"kl": totals["kl"] / tokens} if stage.kl else {})
    )
