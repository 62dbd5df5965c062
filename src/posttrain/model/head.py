"""The head turns hidden states into the log-probs of their targets.

It computes the logits for a chunk of tokens at a time, since Qwen3.5 has 248,320 for each token.
Shapes: N scored tokens, H hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from posttrain.distributed.mesh import to_device
from posttrain.model.fusion import Region
from posttrain.model.precision import compute_dtype
from posttrain.sizing.memory import HEAD_CHUNK

# The softmax takes this many of a chunk's tokens at a time. That bounds any fp32 copy that a compiler makes.
SOFTMAX_TOKENS = 512
# A bf16 product for the matrix's gradient is made for this many of its rows at a time.
PRODUCT_ROWS = 2**15
T = TypeVar("T")


class Scores(NamedTuple):
    logps: Tensor  # [N]
    normalisers: Tensor  # [N], the log of each softmax's denominator, for the z-loss.
    likeliest: Tensor  # [N], whether the target is the greedy choice.
    total: Tensor  # The weighted sum. If weights were given, only this carries a gradient.
    divergences: Tensor | None = None  # [N], the KL divergence between the model and a teacher, if one was given.


class Projection:
    """This computes logits and their gradients. The `rows` that LoRA trains replace those of the [V, H] matrix."""

    def __init__(self, hidden: Tensor, weights: list[Any], rows: Tensor | None, temperature: float) -> None:
        self.dtype = compute_dtype()
        self.hidden, self.rows, self.temperature = (hidden / temperature).to(self.dtype), rows, temperature
        cast: list[Any] = [x if x is None else x.to(self.dtype) for x in weights]
        self.matrix, self.bias, self.trained = cast

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        size = HEAD_CHUNK[self.dtype != torch.float32]
        space = self.hidden.new_empty(min(size, len(self.hidden)), len(self.matrix))
        for start in range(0, len(self.hidden), size):
            hidden = self.hidden[start : start + size]
            logits = torch.mm(hidden, self.matrix.T, out=space[: len(hidden)])
            if self.rows is not None:
                logits[:, self.rows] = hidden @ self.trained.T
            if self.bias is not None:
                logits += self.bias / self.temperature
            yield slice(start, start + size), logits

    def zero_gradients(self, needed: tuple[bool, ...]) -> None:
        tensors = (self.hidden, self.matrix, self.bias, self.trained)
        self.gradients: list[Any] = [
            torch.zeros_like(x, dtype=torch.float32) if wanted else None
            for x, wanted in zip(tensors, needed, strict=False)
        ]

    def add_gradients(self, span: slice, d_logits: Tensor) -> None:
        (d_hidden, d_matrix, d_bias, d_trained), hidden = self.gradients, self.hidden[span]
        if d_bias is not None:
            d_bias += d_logits.sum(0) / self.temperature
        through: Any = 0
        if self.rows is not None:
            through = d_logits[:, self.rows] @ self.trained
            if d_trained is not None:
                d_trained += d_logits[:, self.rows].T @ hidden
            d_logits[:, self.rows] = 0
        if d_hidden is not None:
            d_hidden[span] = (d_logits @ self.matrix + through) / self.temperature
        if d_matrix is not None and self.dtype == torch.float32:
            d_matrix.addmm_(d_logits.T, hidden)
        elif d_matrix is not None:
            for total, d_part in zip(d_matrix.split(PRODUCT_ROWS), d_logits.split(PRODUCT_ROWS, 1), strict=True):
                total += d_part.T @ hidden


def _exponentiate(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """Return the exponentials, which overwrite fp32 logits, their sums, and the first three fields of `Scores`."""
    exps = logits.float()
    chosen, top = exps.gather(1, targets[:, None])[:, 0], exps.amax(1)
    sums = exps.sub_(top[:, None]).exp_().sum(1)
    return exps, sums, chosen - top - sums.log(), top + sums.log(), chosen == top


@partial(Region, tokens=SOFTMAX_TOKENS)
def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    return _exponentiate(logits, targets)[2:]


@partial(Region, tokens=SOFTMAX_TOKENS)
def _softmax_gradient(
    logits: Tensor, targets: Tensor, d_logps: Tensor, d_normalisers: Tensor, z_weights: Tensor
) -> tuple[Tensor, ...]:
    """Also overwrite the logits with their gradient, except that of the targets, which is returned last."""
    exps, sums, logps, normalisers, likeliest = _exponentiate(logits, targets)
    scale = d_normalisers + 2 * z_weights * normalisers - d_logps
    logits.copy_(exps.mul_((scale / sums)[:, None]))
    # For a likely target the two terms nearly cancel, so they are added before any rounding.
    return logps, normalisers, likeliest, logps.exp() * scale + d_logps


def _score_chunk(logits: Tensor, targets: Tensor, *gradients: Tensor) -> list[Tensor]:
    """Return the first three fields of `Scores`. With `gradients`, overwrite the logits with their own."""
    pieces = zip(*(each.split(SOFTMAX_TOKENS) for each in (logits, targets, *gradients)), strict=True)
    found = [(_softmax_gradient if gradients else _softmax)(*piece) for piece in pieces]
    scores = [torch.cat(parts) for parts in zip(*found, strict=True)]
    if gradients:
        logits.scatter_(1, targets[:, None], scores.pop()[:, None].to(logits.dtype))
    return scores


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """Score the tokens. With weights, compute the gradient too, so the backward pass recomputes no logits."""
        *parameters, rows, targets, temperature, weights, z_weight, learning = rest
        projection = Projection(hidden, parameters, rows, temperature)
        logps, normalisers = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        likeliest = torch.empty_like(logps, dtype=torch.bool)
        ctx.fused = weights is not None and learning
        projection.zero_gradients(ctx.needs_input_grad if ctx.fused else 4 * (False,))
        given = [weights, torch.zeros_like(logps), torch.full_like(logps, z_weight)] if ctx.fused else []
        for span, logits in projection.chunks():
            logps[span], normalisers[span], likeliest[span] = _score_chunk(
                logits, *(x[span] for x in (targets, *given))
            )
            if ctx.fused:
                projection.add_gradients(span, logits)
        total = logps.new_zeros(()) if weights is None else weights @ logps + z_weight * normalisers.square().sum()
        ctx.gradients, ctx.options = projection.gradients, (rows, targets, temperature)
        ctx.save_for_backward(*([] if ctx.fused else [hidden, *parameters]))
        logps, normalisers = logps.clone(), normalisers.clone()
        ctx.mark_non_differentiable(likeliest, *([total] if weights is None else [logps, normalisers]))
        return logps, normalisers, likeliest, total

    @staticmethod
    def backward(ctx: Any, d_logps: Tensor, d_normalisers: Tensor, _: Tensor, d_total: Tensor) -> tuple[Any, ...]:
        if ctx.fused:
            gradients = [each if each is None else each.mul_(d_total) for each in vars(ctx).pop("gradients")]
            return *gradients, *6 * [None]
        (hidden, *parameters), (rows, targets, temperature) = ctx.saved_tensors, ctx.options
        projection = Projection(hidden, parameters, rows, temperature)
        projection.zero_gradients(ctx.needs_input_grad)
        given = [targets, d_logps, d_normalisers, torch.zeros_like(d_logps)]
        for span, logits in projection.chunks():
            _score_chunk(logits, *(x[span] for x in given))
            projection.add_gradients(span, logits)
        return *projection.gradients, *6 * [None]


def call_gathered(module: Any, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function(module, *arguments)`, with the module's own weights gathered if they are sharded."""
    sharded: Callable[..., T] | None = getattr(module, "call_sharded", None)
    return sharded(function, *arguments) if sharded else function(module, *arguments)


def head_parameters(head: Any, device: torch.device) -> tuple[list[Any], Tensor | None]:
    """Return the matrix, the bias and the rows that LoRA trains, and those rows' indices."""
    if not (adapter := getattr(head, "token_adapter", None)):
        return [head.weight, head.bias, None], None
    (name,), base = adapter.active_adapters, adapter.get_base_layer()
    return [base.weight, base.bias, adapter.trainable_tokens_delta[name]], to_device(
        adapter.token_indices[name], device
    )


def score_whole(
    head: Any, hidden_NH: Tensor, targets: Tensor, temperature: float, weights: Tensor | None, z_weight: float
) -> Scores:
    """With `weights` [N], the total is `weights @ logps` plus `z_weight` times the sum of the squared normalisers."""
    parameters, rows = head_parameters(head, targets.device)
    options = (rows, targets, temperature, weights, z_weight, torch.is_grad_enabled())
    with torch.autocast(hidden_NH.device.type, enabled=False):
        return Scores(*_Head.apply(hidden_NH, *parameters, *options))
