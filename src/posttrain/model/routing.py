"""This module measures the expert load of a mixture of experts, and adds the load-balancing loss.

Only scored tokens count, and the load is that of the whole batch, so neither depends on packing or ranks.
Where a row is split between ranks, each counts its own tokens. Nothing here waits for the device.
Shapes: L layers, E experts, N scored tokens, K experts for each token.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.distributed.mesh import mesh
from posttrain.model.dispatch import count_choices
from posttrain.model.experts import moe_blocks
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.model.head import Scores
from posttrain.model.load import Model
from posttrain.model.packing import PrefixTree
from posttrain.sizing.layout import Layout


class MoeModelRunner(ModelRunner):
    def __init__(self, model: Model, layout: Layout, pack: bool, balance: float) -> None:
        """Take `balance` as the weight of the load-balancing loss. If it is 0, freeze the routers."""
        super().__init__(model, layout, pack)
        self.routers, self.balance = [block.gate for block in moe_blocks(model)], balance
        for router in [] if balance else self.routers:
            router.requires_grad_(False)
        self._learning = self._counting = False
        # This says which micro-batches count towards the experts' load. Repeats with weight 0 do not.
        self._counted: list[bool] = []
        self._load_LE: Tensor | None = None
        # These are each layer's chosen experts [N, K] in the last pass, and its logits [N, E] if the routers learn.
        self._chosen: list[Tensor] = []
        self._logits: list[Tensor] = []

    def micro_batches(self, trees: list[PrefixTree], labels: Sequence[int] = ()) -> list[tuple[list[int], float]]:
        batches = super().micro_batches(trees, labels)
        self._counted = [weight > 0 for _, weight in batches]
        if self._learning and batches and torch.is_grad_enabled():
            self._load_LE = self._count_load([[trees[index] for index in group] for group, _ in batches])
        return batches

    @torch.no_grad()
    def _count_load(self, batches: list[list[PrefixTree]]) -> Tensor:
        """Count the load in an extra pass, since the first micro-batch's gradient depends on the last one's load."""
        work, counts, self._counting = self.work, [], True
        for trees, counted in zip(batches, self._counted, strict=True):
            self.score(trees)
            counts.append(counted * self._counts())
        self.work, self._counting = work, False
        return _sum_over_ranks(counts)

    def run(self, inputs: dict[str, object], places: Tensor, head: Callable[..., Any], *options: Any) -> Any:
        chosen: list[Tensor] = []
        logits: list[Tensor] = []

        def record(_: Any, __: Any, output: tuple[Tensor, ...]) -> None:
            chosen.append(output[2])
            if self._learning:
                logits.append(output[0])

        # The hooks only record, and are removed before gradient checkpointing recomputes a layer.
        with ExitStack() as hooks:
            for router in self.routers:
                hooks.enter_context(router.register_forward_hook(record))
            scores = (self._run_decoder if self._counting else super().run)(inputs, places, head, *options)
        self._chosen, self._logits = ([each.index_select(0, places) for each in own] for own in (chosen, logits))
        return scores

    def _run_decoder(self, inputs: dict[str, object], places: Tensor, head: Any, targets: Tensor, *rest: Any) -> Scores:
        """Give the head no token, and return zeros for the scores."""
        *by_token, total, _ = super().run(inputs, places[:0], head, targets[:0], *rest)
        logps, normalisers, likeliest = (each.new_zeros(len(places)) for each in by_token)
        return Scores(logps, normalisers, likeliest, total)

    def _counts(self) -> Tensor:
        return torch.stack([count_choices(chosen, self.routers[0].num_experts) for chosen in self._chosen])

    def _balancing_loss(self) -> Tensor:
        """Return this micro-batch's share of E * sum(load * mean probability), which is 1 for an even load."""
        assert self._load_LE is not None
        load, choices = self._load_LE, self._chosen[0].shape[1]
        tokens = (load[0].sum() / choices).clamp(min=1)
        probs_LE = torch.stack([logits.float().softmax(-1).sum(0) for logits in self._logits]) / tokens
        return load.shape[1] * (load / (tokens * choices) * probs_LE).sum(1).mean()

    def with_routing(self, parts: Iterable[MicroBatchOutput]) -> Iterator[MicroBatchOutput]:
        self._learning, counts = bool(self.balance) and torch.is_grad_enabled(), []
        for index, part in enumerate(parts):
            counted = self._counted[index % len(self._counted)]
            counts.append(counted * self._counts())
            if self._learning and isinstance(part["loss"], Tensor):
                extra = counted * self.balance * self._balancing_loss()
                part = part | {"loss": part["loss"] + (extra - extra.detach())}
            self._chosen, self._logits = [], []
            yield part
        self._learning = False
        if counts:
            metrics = _load_metrics(_sum_over_ranks(counts))
            yield {"loss": 0.0, **{name: value / mesh().size for name, value in metrics.items()}}


def _sum_over_ranks(counts: list[Tensor]) -> Tensor:
    total = torch.stack(counts).sum(0)
    if mesh().size > 1:
        dist.all_reduce(total)
    return total.float()


def _load_metrics(counts_LE: Tensor) -> dict[str, Tensor]:
    load = (counts_LE / counts_LE.mean(1, keepdim=True)).nan_to_num()  # A batch may score no token.
    return {
        "expert_load_max": load.max(),
        "expert_load_spread": load.std(1, correction=0).mean(),
        "experts_idle": (counts_LE == 0).float().mean(),
    }
