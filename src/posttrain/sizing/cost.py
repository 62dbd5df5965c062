"""Count the arithmetic and the communication of an update, and turn them into time.

`benchmarks/cluster.py` checks the counts against the real update on fake tensors. The rates are assumed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from posttrain.recipe.stages import Stage
from posttrain.recipe.stages.base import TRAINING_MFU
from posttrain.sizing.activations import expert_copies, keeps_attention
from posttrain.sizing.dims import ModelDims, TokenCounts
from posttrain.sizing.layout import Layout
from posttrain.sizing.memory import Devices, frozen_dims, shard_size

GPU_TFLOPS = 200
# The bytes a second that a device sends to the others of its node, and that a node sends to other nodes.
WITHIN_NODE, BETWEEN_NODES = 100e9, 100e9


class Traffic(NamedTuple):
    bytes: float = 0
    """This sums the sizes of the whole tensors in one rank's calls."""
    sent: float = 0
    """One rank sends this much."""
    between_nodes: float = 0
    """One node sends this much to other nodes."""

    @property
    def seconds(self) -> float:
        return max(self.sent / WITHIN_NODE, self.between_nodes / BETWEEN_NODES)


@dataclass(frozen=True)
class UpdateCost:
    """This is one rank's part of an update."""

    passes: int
    flops: float
    """These are the trained model's forward and backward passes, by which MFU is measured."""
    recomputed: float
    """This is the trained model's further arithmetic, which MFU leaves out."""
    frozen: float
    """These are the forward passes of the frozen models."""
    collectives: dict[str, Traffic]

    @property
    def communication_seconds(self) -> float:
        """Add the collectives up as if none overlapped with arithmetic or with another."""
        return sum(traffic.seconds for traffic in self.collectives.values())


def update_cost(
    dims: ModelDims, stage: Stage, devices: Devices, layout: Layout, rows: Mapping[int, float]
) -> UpdateCost:
    """Count an update whose tokens are all scored. `rows` maps each length to the number of such rows."""
    share = {length: count / devices.count for length, count in rows.items()}
    tokens = round(sum(length * count for length, count in share.items()))
    work = TokenCounts(tokens, tokens, sum(count * length * (length + 1) / 2 for length, count in share.items()))
    split = sum(length * count for length, count in share.items() if _is_split(length, layout))
    passes, frozen = _passes(share, layout), _run_on_each_row(dims, stage, devices)
    again, counting = 1 - layout.kept_layers / dims.layers, _counting_passes(stage)
    collectives = _weight_traffic(dims, stage, devices, layout, passes)
    # An exchange is made forward, backward, and where a layer is recomputed. That leaves out the experts' return.
    exchanges = ("context", _context_numbers, split, 2 + again), ("expert", _expert_numbers, tokens, 2 + again / 2)
    for name, size, count, times in exchanges:
        each = (times + counting) * size(dims, layout) + sum(size(model, layout) for model in frozen)
        collectives[name] = _all_to_all(devices.width * each * count, getattr(layout, name), devices)
    flops, forward = dims.flops(work, frozen=stage.lora is not None), sum(model.flops(work) / 3 for model in frozen)
    return UpdateCost(passes, flops, _recomputed_flops(dims, stage, devices, layout, work), forward, collectives)


def seconds_per_token(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout) -> float:
    """Estimate the time of a full micro-batch of short rows, to compare layouts by."""
    cost = update_cost(dims, stage, devices, layout, {1: layout.budget * devices.count})
    arithmetic = (cost.flops + cost.recomputed) / (TRAINING_MFU * GPU_TFLOPS * 1e12)
    return (arithmetic + cost.communication_seconds - cost.collectives["all_reduce"].seconds) / layout.budget


def sync_seconds(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout) -> float:
    """Estimate the time in which the whole model is gathered for the samplers."""
    return _ring(devices.width * dims.parameters, shard_size(stage, devices, layout), 1, devices).seconds


def _run_on_each_row(dims: ModelDims, stage: Stage, devices: Devices) -> list[ModelDims]:
    """Return the frozen models that score a row. Of several teachers only one does, taken to be the largest."""
    by_size = sorted(frozen_dims(dims, stage, devices), key=lambda model: -model.parameters)
    return by_size[: len(stage.frozen_models) - max(0, len(stage.teachers) - 1)]


def _is_split(length: int, layout: Layout) -> bool:
    return layout.context > 1 and length > layout.budget


def _passes(share: Mapping[int, float], layout: Layout) -> int:
    """Count the micro-batches of a rank that has this share of the rows of each length."""
    split = short = 0.0
    for length, count in share.items():
        if _is_split(length, layout):
            split += count * layout.context / max(1, layout.context * layout.budget // length)
        else:
            short += count / max(1, layout.budget // length)
    return math.ceil(split) + math.ceil(short)


def _counting_passes(stage: Stage) -> int:
    """Return the forward passes that only count the experts' load, which balancing needs before any gradient."""
    return int(stage.router == "balanced")


def _recomputed_flops(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout, work: TokenCounts) -> float:
    """Count the arithmetic that is done more than once."""
    forward = dims.flops(TokenCounts(work.tokens, 0, work.pairs)) / 3
    # Attention has two such products. Its backward pass makes the first of them again.
    scores = 2 * work.pairs * dims.full_layers * dims.heads * dims.head_size
    # A dense layer's recomputation stops before its last product, whose result no gradient needs.
    spared: float = 0 if dims.experts else 2 * work.tokens * dims.layers * dims.hidden * dims.mlp
    spared += 2 * scores if keeps_attention(layout, devices.compiled) else 0
    return (1 - layout.kept_layers / dims.layers) * (forward - spared) + scores + _counting_passes(stage) * forward


def _weight_traffic(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout, passes: int) -> dict[str, Traffic]:
    """Count the gathers and the reductions of each pass, and the one reduction between replicas."""
    shard, expert = shard_size(stage, devices, layout), layout.expert
    adapters = dims.adapters(stage.lora.rank) if stage.lora else 0
    routed = dims.routed if expert > 1 else 0
    # A layer is gathered for the forward and again for the backward pass, and the embedding and the head once.
    times = 2 + _counting_passes(stage)
    gathered = times * (dims.body + adapters - routed) + (times - 1) * (dims.parameters - dims.body)
    gathered += sum(model.parameters for model in _run_on_each_row(dims, stage, devices))
    reduced, reduced_experts = (adapters, 0) if stage.lora else (dims.parameters - routed, routed)

    def over_shards(whole: float, experts: float) -> Traffic:
        parts = (
            _ring(passes * whole, shard, 1, devices),
            _ring(passes * experts / expert, shard // expert, expert, devices),
        )
        return Traffic(*map(sum, zip(*parts, strict=True)))

    once = _ring(4 * (reduced + reduced_experts) / shard, devices.count // shard, shard, devices)
    return {
        "gather": over_shards(devices.width * gathered, devices.width * times * routed),
        "reduce_scatter": over_shards(4 * reduced, 4 * reduced_experts),
        "all_reduce": Traffic(once.bytes, 2 * once.sent, 2 * once.between_nodes),
    }


def _context_numbers(dims: ModelDims, layout: Layout) -> float:
    """Count the numbers that a token sends in a forward pass, into the layers' heads and out of them."""
    full = 2 * dims.head_size * (dims.heads + math.lcm(dims.kv_heads, layout.context))
    linear = 2 * math.lcm(dims.key_heads, layout.context) * dims.key_size + dims.value_heads * (2 * dims.value_size + 4)
    return dims.full_layers * full + dims.linear_layers * linear


def _expert_numbers(dims: ModelDims, layout: Layout) -> float:
    """Count the numbers that a token sends in a forward pass, to the ranks of its experts and back."""
    return 2 * dims.layers * dims.hidden * expert_copies(dims, layout.expert) if dims.experts else 0


def _ring(size: float, ranks: int, stride: int, devices: Devices) -> Traffic:
    """Count a gather or a reduce-scatter among ranks that lie `stride` apart. A ring leaves each of its nodes once."""
    if ranks <= 1:
        return Traffic()
    sent, rings = size * (ranks - 1) / ranks, min(stride, devices.per_node)
    return Traffic(size, sent, sent * rings if ranks * stride > devices.per_node else 0)


def _all_to_all(size: float, ranks: int, devices: Devices) -> Traffic:
    if ranks == 1:
        return Traffic()
    return Traffic(size, size * (ranks - 1) / ranks, size * devices.per_node * max(0, 1 - devices.per_node / ranks))
