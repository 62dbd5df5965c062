"""This module runs one packed row on a group of ranks, with the result that one rank would give.

The row's tokens are dealt to the ranks in turn, so each scores an equal part wherever the scored tokens lie. Around
the operations that look back along the row, an all-to-all trades a rank's tokens of all heads for all tokens of its
heads. The installed kernels thus see a whole row, as they always do.

Shapes: T tokens of the row, S tokens of a rank, R ranks, H heads, D head size, W window width, N scored tokens.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.distributed.mesh import device, mesh, neighbours
from posttrain.model.head import Scores
from posttrain.model.packing import PackedBatch
from posttrain.utils.errors import InputError


def context_group(model: Any, ranks: int) -> dist.ProcessGroup:
    """Return the neighbours with which this rank splits the model's rows. Every rank must call this."""
    config = model.config.get_text_config()
    counts = {"devices": mesh().size, "attention heads": config.num_attention_heads}
    counts["value heads"] = getattr(config, "linear_num_value_heads", 0)
    for name, count in counts.items():
        if count % ranks:
            raise InputError(f"resources.context_parallel ({ranks}) must divide the number of {name} ({count}).")
    # RCCL allocates its buffers at the first exchange. That may come hours later, when torch holds all the memory.
    group = neighbours(ranks)
    _AllReduce.apply(_AllToAll.apply(torch.zeros(1, ranks, device=device()), group), group)
    return group


class _AllToAll(torch.autograd.Function):
    """This sends [:, r] of a tensor [S, R, ...] to rank r, and puts there what rank r sends. It is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = torch.empty_like(sent := x.transpose(0, 1).contiguous())
        dist.all_to_all_single(received, sent, group=group)
        return received.transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None


class _AllReduce(torch.autograd.Function):
    """This sums a tensor over the ranks. Every rank's loss depends on the sum, so the gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad, ctx.group), None


def _to_heads(x_1SH: Tensor, row: PackedBatch) -> Tensor:
    """Turn [1, S, H, ...] into [1, T, H / R, ...]."""
    traded: Tensor = _AllToAll.apply(x_1SH.squeeze(0).unflatten(1, (row.ranks, -1)), row.group)
    return traded.flatten(0, 1)[None]


def _to_tokens(x_1TH: Tensor, row: PackedBatch) -> Tensor:
    """Turn [1, T, H / R, ...] into [1, S, H, ...]."""
    traded: Tensor = _AllToAll.apply(x_1TH.squeeze(0).unflatten(0, (-1, row.ranks)), row.group)
    return traded.flatten(1, 2)[None]


def _repeat_heads(x: Tensor, heads: int, dim: int = 2) -> Tensor:
    return x if x.shape[dim] == heads else x.repeat_interleave(heads // x.shape[dim], dim)


def split_attention(
    attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, row: PackedBatch, scale: float
) -> Tensor:
    """Take q, k and v as [1, H, S, D], and return [1, S, H, D]. Key heads are repeated until the ranks divide them."""
    heads = math.lcm(k.shape[1], row.ranks)
    # The rotary embedding may leave q and k in fp32, which would double the bytes sent.
    q, k, v = (x.to(v.dtype).transpose(1, 2) for x in (q, k, v))
    whole = (_to_heads(x, row).transpose(1, 2) for x in (q, _repeat_heads(k, heads), _repeat_heads(v, heads)))
    return _to_tokens(attention(*whole, row, scale), row)


def split_linear_attention(
    convolution: Callable[[Tensor, Tensor], Tensor], delta_rule: Callable[..., Tensor], layer: Any, *inputs: Any
) -> Tensor:
    """Run the convolution and then the delta rule between one exchange each way.

    The inputs are the delta rule's, with S tokens, but q, k and v have not been convolved yet.
    """
    q, k, v, g, beta, row = inputs
    key_heads = math.lcm(layer.num_k_heads, row.ranks)
    weights = layer.conv1d.weight.squeeze(1).split([layer.key_dim, layer.key_dim, layer.value_dim])

    def convolved(x: Tensor, weight: Tensor, heads: int) -> Tensor:
        # transformers has repeated each key head for its value heads. Only as many as the ranks need are sent.
        x = _to_heads(x[:, :, :: x.shape[2] // heads], row)
        weight_HDW = _repeat_heads(weight.unflatten(0, (-1, x.shape[3])), heads, 0)
        own = weight_HDW.chunk(row.ranks)[row.rank].flatten(0, 1)
        return _repeat_heads(convolution(x.flatten(2), own).view_as(x), layer.num_v_heads // row.ranks)

    q, k, v = map(convolved, (q, k, v), weights, (key_heads, key_heads, layer.num_v_heads))
    decays, rates = _to_heads(torch.stack([g, beta.to(g.dtype)], -1), row).unbind(-1)
    return _to_tokens(delta_rule(q, k, v, decays.contiguous(), rates.to(beta.dtype).contiguous(), row), row)


def join_scores(own: Scores, places: Tensor, count: int, group: dist.ProcessGroup | None) -> Scores:
    """Return the scores of all `count` tokens on every rank, where this rank's `own` belong at `places`."""
    more = [] if own.divergences is None else [own.divergences]
    values = torch.stack([own.logps, own.normalisers, own.likeliest.float(), *more])
    spread = values.new_zeros(len(values), count).index_copy(1, places, values)
    joined: Tensor = _AllReduce.apply(torch.cat([spread.flatten(), own.total[None]]), group)
    logps, normalisers, likeliest, *more = joined[:-1].view(len(values), count)
    whole = (logps, normalisers, likeliest > 0, joined[-1], *more)
    parts = [part for part in own if part is not None]
    return Scores(*(x if part.requires_grad else x.detach() for x, part in zip(whole, parts, strict=True)))
