"""The gated norm that follows the delta rule."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _GatedNorm(torch.autograd.Function):
    """It keeps only its inputs, where autograd would keep five tensors of their size in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
        scale = (squares / x.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(x, gate, weight, scale)
        return functional.silu(gate.float()).mul_(x).mul_(scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight, scale = ctx.saved_tensors
        normed, opened = x * scale, functional.silu(gate.float()).mul_(grad)
        d_gate = torch.ops.aten.silu_backward((normed * weight).mul_(grad), gate.float())
        product = opened * normed
        along = (product @ weight.float())[:, None] / x.shape[-1]
        return opened.mul_(weight).addcmul_(normed, along, value=-1).mul_(scale), d_gate, product.sum(0), None


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _GatedNorm.apply(x, gate, weight, epsilon)
