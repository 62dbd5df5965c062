"""The short causal convolution of a linear-attention layer.

Shapes: B batch, T tokens, C channels, W width of the window.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from posttrain.model.row import Row

Plain = Callable[[Tensor, Tensor], Tensor]
"""From x_BTC and weight_CW to an output like x, with no activation and no regard for boundaries."""


def plain_convolution(x_BTC: Tensor, weight_CW: Tensor) -> Tensor:
    # As an image with its channels last, the input needs no copy.
    image, kernel = x_BTC[:, None].permute(0, 3, 1, 2), weight_CW[:, None, None].to(x_BTC.dtype)
    padded = functional.conv2d(image, kernel, padding=(0, weight_CW.shape[1] - 1), groups=len(weight_CW))
    return padded.permute(0, 2, 3, 1)[:, 0, : x_BTC.shape[1]]


def _windows(row: Row, width: int) -> tuple[Tensor, Tensor]:
    """The tokens whose window reaches back past their segment's start, and what that window really holds."""
    tokens = np.concatenate([np.arange(s.start, min(s.end, s.start + width - 1)) for s in row.segments])
    window = [tokens]
    for _ in range(width - 1):
        window.insert(0, np.where(window[0] >= 0, row.previous[window[0]], -1))
    return row.tensor(tokens), row.tensor(np.stack(window, 1))


def packed_convolution(plain: Plain, x_BTC: Tensor, weight_CW: Tensor, row: Row) -> Tensor:
    """Convolves the row as one text, then mends the first tokens of each segment."""
    tokens, windows = row.plan(_windows, weight_CW.shape[1])
    held = x_BTC[0].index_select(0, windows.clamp(min=0).flatten()).unflatten(0, windows.shape)
    mended = (held * (windows >= 0)[..., None] * weight_CW.T).sum(1)
    whole = plain(x_BTC, weight_CW)
    return torch.index_copy(whole, 1, tokens, mended[None].to(whole.dtype))
