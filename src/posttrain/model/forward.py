"""This module has the forward pass that all training and scoring use, from token ids to the scored tokens' log-probs.

Shapes: T tokens, N scored tokens, H hidden size.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.utils.rnn import pad_sequence

from posttrain.chat.render import TokenSequence
from posttrain.distributed.mesh import mesh, to_device
from posttrain.model.batching import padded_batches, split_batches
from posttrain.model.context_parallel import context_group, join_scores
from posttrain.model.divergence import TeacherLogits, compare_whole, teacher_projection
from posttrain.model.head import Scores, call_gathered, score_whole
from posttrain.model.kernels.hooks import packing_kwargs, why_not_packed
from posttrain.model.load import Model, mixed_precision
from posttrain.model.packing import PackedBatch, PrefixTree, split_into_trees
from posttrain.sizing.dims import TokenCounts
from posttrain.sizing.layout import Layout
from posttrain.utils.errors import DivergedError, InputError

MicroBatchOutput = dict[str, Tensor | float]
"""This is one micro-batch's share of the batch's `loss` and other metrics. The shares add up."""
# Sequences stay in a tree that must be split, if smaller trees would repeat enough to have this many times its tokens.
MAX_REPETITION = 1.1


class ModelRunner:
    """This scores sequences in micro-batches. Its layout and packing affect results only by rounding."""

    def __init__(self, model: Model, layout: Layout = Layout(), pack: bool = True) -> None:
        self.model, self.layout = model, layout
        self.packed = pack and why_not_packed(model) is None
        self.context = layout.context if self.packed else 1
        self.work = TokenCounts()  # What this rank has computed, apart from repeats with weight 0.
        self._group = context_group(model, self.context) if self.context > 1 else None

    def trees(self, sequences: list[TokenSequence]) -> list[PrefixTree]:
        """Return trees for sequences that share a prefix and need not be in the same micro-batch."""
        if not self.packed:
            return [PrefixTree([each]) for each in sequences]
        trees = split_into_trees(sequences, self.layout.budget)
        if self.context == 1 or len(trees) == 1:
            return trees
        larger = split_into_trees(sequences, self.context * self.layout.budget)
        return larger if sum(map(len, trees)) > MAX_REPETITION * sum(map(len, larger)) else trees

    def micro_batches(self, trees: list[PrefixTree], labels: Sequence[int] = ()) -> list[tuple[list[int], float]]:
        """Return this rank's micro-batches, each as indices into `trees` and a weight for its loss and metrics.

        The weight is 1 for a row of the rank's own. The ranks that split a long row all get it, and share that weight.
        Sharded ranks must make the same number of passes, so one that has run out repeats a tree with weight 0.
        With a label for each tree, all ranks' trees in a pass have the same label, so all can run that label's teacher.
        """
        labels = labels or len(trees) * [0]
        parts = ([index for index, own in enumerate(labels) if own == label] for label in sorted({*labels}))
        return [
            ([part[place] for place in row], weight)
            for part in parts
            for row, weight in self._divide([trees[index] for index in part])
        ]

    def _divide(self, trees: list[PrefixTree]) -> list[tuple[list[int], float]]:
        sizes, budget = list(map(len, trees)), self.layout.budget
        if self.packed:
            shares = split_batches(sizes, budget, mesh().size, self.context)
        else:
            lengths, widths = [tree.longest + 1 for tree in trees], [len(tree.sequences) for tree in trees]
            shares = padded_batches(lengths, widths, budget, mesh().size)
        own, smallest = shares[mesh().rank], sorted(range(len(trees)), key=sizes.__getitem__)[:1]
        own = own + [[]] * (max(map(len, shares)) - len(own))
        passes = Counter(index for row in own for index in row or smallest)
        for index in passes:
            trees[index].work_share = 0
        batches: list[tuple[list[int], float]] = []
        for row in own:
            split = self.context > 1 and sum(sizes[index] for index in row or smallest) > budget
            weight = 0 if not row else 1 / self.context if split else 1
            for index in row or smallest:
                trees[index].in_split_row |= split
                trees[index].work_share += weight / passes[index]
            batches.append((row or smallest, weight))
        return batches

    def score(
        self, trees: list[PrefixTree], temperature: float = 1, weights: ArrayLike | None = None, z_weight: float = 0
    ) -> Scores:
        """Score every token that a mask selects, in the order of the sequences.

        Where a loss is a weighted sum of log-probs, it is faster to pass `weights` [N] and use the total. The ranks
        that split a row must give the same arguments, and each gets the scores of the whole row.
        """
        inputs, group = self._inputs(trees)
        each = None if weights is None else to_device(np.asarray(weights)[inputs.own], self.model.device, torch.float32)
        return self._score(trees, inputs, group, score_whole, temperature, each, z_weight)

    def compare(self, trees: list[PrefixTree], teacher: "ModelRunner", reverse: bool, temperature: float = 1) -> Scores:
        """Score as `score` does, and also give each token's KL divergence between this model and a frozen teacher."""
        (theirs, _), vocabulary = teacher._inputs(trees), self.model.config.get_text_config().vocab_size
        with torch.no_grad():
            projection = teacher.run(theirs.arguments, theirs.places, teacher_projection, temperature, vocabulary)
        return self._score(trees, *self._inputs(trees), compare_whole, TeacherLogits(projection, reverse))

    def run(self, inputs: dict[str, object], places: Tensor, head: Callable[..., Any], *options: Any) -> Any:
        """Run the decoder, and call `head` with the model's head, the hidden states at `places` and the options."""
        return call_gathered(self.model, _run_model, inputs, places, head, *options)

    def _inputs(self, trees: list[PrefixTree]) -> tuple["_Inputs", ProcessGroup | None]:
        # Trees that `micro_batches` did not hand out may differ between the ranks, so those are never split.
        split = all(tree.in_split_row for tree in trees) and sum(map(len, trees)) > self.layout.budget
        device, group = self.model.device, self._group if split else None
        return _packed_inputs(trees, device, group) if self.packed else _padded_inputs(trees, device), group

    def _score(
        self,
        trees: list[PrefixTree],
        inputs: "_Inputs",
        group: ProcessGroup | None,
        head: Callable[..., Scores],
        *options: Any,
    ) -> Scores:
        self.work, device = sum(map(self._token_counts, trees), self.work), self.model.device
        targets = np.concatenate([tree.targets for tree in trees])
        scores = Scores(
            *self.run(inputs.arguments, inputs.places, head, to_device(targets[inputs.own], device), *options)
        )
        return join_scores(scores, to_device(inputs.own, device), len(targets), group) if group else scores

    def with_routing(self, parts: Iterable[MicroBatchOutput]) -> Iterable[MicroBatchOutput]:
        """Return the outputs unchanged. A mixture of experts adds its balancing loss and load metrics here."""
        return parts

    def _token_counts(self, tree: PrefixTree) -> TokenCounts:
        runs = [(segment.position, segment.end - segment.start) for segment in tree.segments]
        runs = runs if self.packed else [(0, len(sequence.ids) - 1) for sequence in tree.sequences]
        pairs = sum(length * (before + (length + 1) / 2) for before, length in runs)
        tokens, share = sum(length for _, length in runs), tree.work_share
        return TokenCounts(round(share * tokens), round(share * len(tree.targets)), share * pairs)


class _Inputs(NamedTuple):
    arguments: dict[str, object]  # The decoder's, for the tokens that this rank holds.
    places: Tensor  # The scored tokens among those.
    own: np.ndarray  # The same tokens, as indices into all N.


def _packed_inputs(trees: list[PrefixTree], device: torch.device, group: ProcessGroup | None) -> _Inputs:
    row = PackedBatch.of(trees, device, group)
    starts = accumulate(map(len, trees), initial=0)
    places = np.concatenate([tree.scored + start for tree, start in zip(trees, starts, strict=False)])
    own = np.flatnonzero(places % row.ranks == row.rank)
    arguments = {"input_ids": row.tensor(row.ids[row.held])[None], **packing_kwargs(row)}
    return _Inputs(arguments, row.tensor(places[own] // row.ranks), own)


def _padded_inputs(trees: list[PrefixTree], device: torch.device) -> _Inputs:
    """Pad on the right, where no causal layer can see it, so no attention mask is needed."""
    sequences = [sequence for tree in trees for sequence in tree.sequences]
    ids = pad_sequence([torch.from_numpy(own) for tree in trees for own in tree.inputs], batch_first=True)
    mask = pad_sequence([torch.tensor(sequence.mask[1:]).bool() for sequence in sequences], batch_first=True)
    places = mask.flatten().nonzero()[:, 0]
    return _Inputs({"input_ids": to_device(ids, device)}, to_device(places, device), np.arange(len(places)))


def _run_model(model: Model, inputs: dict[str, object], places: Tensor, head: Callable[..., Any], *options: Any) -> Any:
    return call_gathered(model.get_output_embeddings(), head, _hidden_at(model, inputs, places), *options)


def _hidden_at(model: Model, inputs: dict[str, object], places: Tensor) -> Tensor:
    with mixed_precision(keep_casts=False):
        hidden: Tensor = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
    return hidden.flatten(0, 1).index_select(0, places)


def scored_hidden(model: Model, tree: PrefixTree) -> Tensor:
    """Return the hidden states [N, H] that predict a tree's scored tokens."""
    device = model.device
    inputs, places, _ = (
        _padded_inputs([tree], device) if why_not_packed(model) else _packed_inputs([tree], device, None)
    )
    return _hidden_at(model, inputs, places)


def token_logps(model: Model, sequences: list[TokenSequence], temperature: float = 1) -> list[Tensor]:
    """Return, for each sequence, the fp32 log-probs of the tokens that its mask selects, from one pass."""
    tree = PrefixTree(sequences)
    return list(ModelRunner(model).score([tree], temperature).logps.split(tree.counts))


@torch.no_grad()
def check_forward(model: Model) -> None:
    """Raise if the model's own forward pass does more than decoder and head, such as scaling its logits."""
    rows = [[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 9, 10, 11, 12, 13, 14], [15, 16, 17, 18, 19, 20, 21, 22]]
    ids = torch.tensor(rows, device=model.device)
    with mixed_precision():
        own = model(input_ids=ids[:, :-1], use_cache=False).logits.float().log_softmax(-1)
    if not own.isfinite().all():
        raise DivergedError("The model gives log-probs that are not finite.")
    ours = torch.stack(token_logps(model, [TokenSequence.of(row[:1], row[1:]) for row in rows]))
    # The log-prob of an unlikely token is good to about 0.1 in bf16. In fp32 a real model's can be off by 0.003.
    gaps = (ours - own.gather(2, ids[:, 1:, None])[..., 0]).abs()
    if gaps.mean() > (5e-3 if gaps.is_cpu else 0.2):
        raise InputError(f"{type(model).__name__} transforms its logits, which posttrain does not support.")
