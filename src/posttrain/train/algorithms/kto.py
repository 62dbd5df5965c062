"""KTO gives each reply a saturating gain for moving away from the parent: up if it is good, and down if it is bad.

The move is measured from a baseline, which is how far the batch's prompts have moved towards other rows' replies.
"""

import random
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from posttrain.chat.render import TokenSequence
from posttrain.data.examples import Example
from posttrain.distributed.mesh import all_gather, to_device
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.model.packing import PrefixTree
from posttrain.recipe.stages.kto import Kto
from posttrain.sizing.dims import context_length
from posttrain.train.algorithms.dpo import PairAlgorithm


def mismatched(own: Example, other: Example, limit: int) -> TokenSequence:
    """Put the other row's reply after this row's prompt, as far as `limit` tokens allow."""
    first, last = own.sequences[0], other.sequences[-1]
    end, start = first.mask.index(True), last.mask.index(True)
    return TokenSequence((first.ids[:end] + last.ids[start:])[:limit], (first.mask[:end] + last.mask[start:])[:limit])


def _summed_logps(
    forward: ModelRunner, replies: list[list[TokenSequence]]
) -> Iterator[tuple[list[int], float, Tensor]]:
    trees = [PrefixTree(sequences) for sequences in replies]
    for group, weight in forward.micro_batches(trees):
        logps = forward.score([trees[index] for index in group]).logps
        yield group, weight, torch.stack([own.sum() for own in logps.split([len(trees[i].targets) for i in group])])


@torch.no_grad()
def _baseline(forward: ModelRunner, pairs: list[Example], reference: list[tuple[float, float]]) -> float:
    """Estimate the KL divergence from the parent over the whole batch, so that no layout changes it."""
    work, replies = forward.work, [pair.sequences[pair.chosen :] for pair in pairs]
    own = sum(weight * logps.double().sum() for _, weight, logps in _summed_logps(forward, replies))
    forward.work = work  # The speed counts only what is learned from.
    return max(0, (sum(all_gather(float(own))) - sum(other for _, other in reference)) / len(pairs))


def kto_parts(
    forward: ModelRunner,
    pairs: list[Example],
    reference: list[tuple[float, float]],
    beta: float,
    label_weights: dict[bool, float],
) -> Iterator[MicroBatchOutput]:
    """In each pair, the chosen side is the row's own reply, whatever its label, and the other is mismatched."""
    baseline = _baseline(forward, pairs, reference)
    for group, weight, logps in _summed_logps(forward, [pair.sequences[: pair.chosen] for pair in pairs]):
        labels = [(pairs[index].row or {})["desirable"] for index in group]
        given = [
            (reference[i][0], 1 if good else -1, label_weights[good]) for i, good in zip(group, labels, strict=True)
        ]
        before, signs, weights = to_device(given, logps.device, logps.dtype).T
        margins = signs * beta * (logps - before - baseline)
        sums = {
            "loss": (weights * (-margins).sigmoid()).sum(),
            "accuracy": (margins > 0).sum(),
            "margin": margins.sum(),
        }
        yield {name: weight * value / len(pairs) for name, value in sums.items()} | {
            "kl": weight * len(group) / len(pairs) * baseline
        }


class KtoAlgorithm(PairAlgorithm[Kto]):
    @cached_property
    def _partners(self) -> dict[int, int]:
        """Give each example another whose reply it borrows. Neighbours in a file often answer the same prompt."""
        order = sorted(set(self.context.data.train))
        random.Random(self.context.seed).shuffle(order)
        held_out = {example: order[place % len(order)] for place, example in enumerate(self.context.data.validation)}
        return held_out | dict(zip(order, order[1:] + order[:1], strict=True))

    @cached_property
    def _limit(self) -> int:
        return self.stage.length_limit(context_length(self.context.parent))

    @cached_property
    def label_weights(self) -> dict[bool, float]:
        rows, train = self.context.data.rows(), self.context.data.train
        good = sum(rows[example]["desirable"] for example in train)
        return self.stage.label_weights(good, len(train) - good)

    def pair(self, example: int) -> Example:
        own, other = self.context.data[example], self.context.data[self._partners[example]]
        return Example([*own.sequences, mismatched(own, other, self._limit)], len(own.sequences), own.row)

    def loss(self, forward: ModelRunner, batch: list[int], update: Callable[[], object]) -> Iterator[MicroBatchOutput]:
        pairs, reference = list(map(self.pair, batch)), [self.reference[index] for index in batch]
        return kto_parts(forward, pairs, reference, self.stage.beta, self.label_weights)


ALGORITHM = KtoAlgorithm
