"""The loss of preference training is the mean over the batch's pairs, against stored reference log-probs."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import enable_full_determinism
from trl import DPOConfig

from posttrain.data.examples import Example
from posttrain.distributed.mesh import all_gather, from_first_rank, is_first_rank, mesh, to_device
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.model.fusion import take_faults
from posttrain.model.packing import PrefixTree
from posttrain.recipe.stages import Dpo
from posttrain.train.algorithms.base import OfflineAlgorithm, StageT
from posttrain.utils.errors import StepError
from posttrain.utils.files import read_json, write_json

REFERENCE_FILE = "reference.parquet"
PAIRS_PER_SAVE = 4096

ReferenceLogps = dict[int, tuple[float, float]]
"""This holds the parent model's summed log-probs of each example's chosen and rejected side."""


class PairLogps(NamedTuple):
    """This holds the log-probs of one micro-batch of pairs."""

    group: list[int]
    weight: float
    logps: Tensor
    """These are the sums over each side's tokens, with the shape [pairs, 2]."""
    lengths: Tensor
    normalisers: Tensor


def pair_logps(forward: ModelRunner, pairs: list[Example]) -> Iterator[PairLogps]:
    trees = [PrefixTree(pair.sequences) for pair in pairs]
    for group, weight in forward.micro_batches(trees):
        scores = forward.score([trees[index] for index in group])
        cuts = [(trees[index].counts, pairs[index].chosen) for index in group]
        lengths = [sum(side) for counts, chosen in cuts for side in (counts[:chosen], counts[chosen:])]
        sums = torch.stack([side.sum() for side in scores.logps.split(lengths)]).view(-1, 2)
        yield PairLogps(group, weight, sums, to_device(lengths, sums.device).view(-1, 2), scores.normalisers)


def dpo_parts(
    forward: ModelRunner, pairs: list[Example], reference: list[tuple[float, float]], stage: Dpo
) -> Iterator[MicroBatchOutput]:
    chosen_tokens = sum(sum(sequence.mask) for pair in pairs for sequence in pair.sequences[: pair.chosen])
    tokens = sum(sum(sequence.mask) for pair in pairs for sequence in pair.sequences) if stage.z_loss else 1
    for group, weight, logps, lengths, normalisers in pair_logps(forward, pairs):
        scores = logps if stage.loss == "simpo" else logps - to_device([reference[i] for i in group], logps.device)
        rewards = stage.scale * (scores if stage.loss == "sigmoid" else scores / lengths)
        margins = rewards[:, 0] - rewards[:, 1]
        losses = -logsigmoid(margins - (stage.margin if stage.loss == "simpo" else 0))
        sums = {
            "loss": losses.sum() - stage.sft_weight * len(pairs) * logps[:, 0].sum() / chosen_tokens,
            "accuracy": (margins > 0).sum(),
            "margin": margins.sum(),
            "chosen_logp": logps[:, 0].sum(),
            "rejected_logp": logps[:, 1].sum(),
        }
        if stage.z_loss:
            sums["z_loss"] = stage.z_loss * len(pairs) * normalisers.square().sum() / tokens
            sums["loss"] = sums["loss"] + sums["z_loss"]
        yield {name: weight * value / len(pairs) for name, value in sums.items()}


class PairAlgorithm(OfflineAlgorithm[StageT, list[int]]):
    """Such an algorithm compares two replies for each example with their log-probs under the parent."""

    trl_config = DPOConfig

    @cached_property
    def reference(self) -> ReferenceLogps:
        return read_reference(self.context.inputs["reference"])

    def load_batch(self, examples: list[int]) -> list[int]:
        return examples

    def pair(self, example: int) -> Example:
        return self.context.data[example]


class DpoAlgorithm(PairAlgorithm[Dpo]):
    def loss(self, forward: ModelRunner, batch: list[int], update: Callable[[], object]) -> Iterator[MicroBatchOutput]:
        reference = [] if self.stage.loss == "simpo" else [self.reference[index] for index in batch]
        return dpo_parts(forward, list(map(self.pair, batch)), reference, self.stage)


@torch.no_grad()
def write_reference(forward: ModelRunner, algorithm: PairAlgorithm[Any], out: Path) -> int:
    """Score the pairs that the stage will visit, saving as it goes so that a kill loses little. Return their number."""
    context, data, batches = algorithm.context, algorithm.context.data, algorithm.batches
    if context.stage.trl.full_determinism:  # The training can be repeated exactly only if its reference can.
        enable_full_determinism(context.seed)
    needed = sorted({example for done in range(len(batches)) for example in batches[done]} | set(data.validation))
    parts = {start: context.scratch / f"from-{start}.json" for start in range(0, len(needed), PAIRS_PER_SAVE)}
    for start in from_first_rank([start for start, path in parts.items() if not path.exists()]):
        pairs = [algorithm.pair(example) for example in needed[start : start + PAIRS_PER_SAVE]]
        own: list[tuple[list[int], Tensor]] = []
        done = 0.0
        for group, weight, logps, *_ in pair_logps(forward, pairs):
            own += [(group, logps)] if weight else []
            done += weight * len(group) * mesh().size
            context.progress(start + min(len(pairs), int(done)), len(needed), "pairs")
        shares = all_gather([pair for group, logps in own for pair in zip(group, logps.tolist(), strict=True)])
        found = dict(chain.from_iterable(shares))
        for fault in sorted(set().union(*all_gather(take_faults()))):
            context.warn(fault)
        if not all(map(math.isfinite, chain.from_iterable(found.values()))):
            raise StepError("The parent model gives log-probs that are not finite.")
        if is_first_rank():
            write_json(parts[start], [found[index] for index in range(len(pairs))])
    if is_first_rank():
        chosen, rejected = zip(*(row for path in parts.values() for row in read_json(path)), strict=True)
        pq.write_table(pa.table({"example": needed, "chosen": chosen, "rejected": rejected}), out / REFERENCE_FILE)
    return len(needed)


def read_reference(folder: Path) -> ReferenceLogps:
    rows = pq.ParquetFile(folder / REFERENCE_FILE).read().to_pylist()
    return {row["example"]: (row["chosen"], row["rejected"]) for row in rows}


ALGORITHM = DpoAlgorithm
