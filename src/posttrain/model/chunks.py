"""A row's segments cut into chunks of one size, in waves: each chunk continues from one in the wave before."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from posttrain.model.row import Row

SIZES = (8, 16, 32, 64)


@dataclass(frozen=True)
class Chunks:
    size: int
    tokens: Tensor
    """The token in each slot. An empty slot holds any."""
    filled: Tensor
    slots: Tensor
    """The slot of each token."""
    waves: list[slice]
    sources: list[Tensor | slice]
    """For each wave but the first, which chunks of the wave before it continues."""


def _best_size(lengths: np.ndarray, head_size: int) -> int:
    """Large chunks waste slots on short segments, and small ones need more states."""

    def cost(size: int) -> int:
        return int((-(-lengths // size)).sum()) * (size * (size + 2 * head_size) + head_size**2)

    return min(SIZES, key=cost)


def cut_into_chunks(row: Row, head_size: int) -> Chunks:
    size = _best_size(np.array([segment.end - segment.start for segment in row.segments]), head_size)
    found: list[tuple[int, int, int, int]] = []
    last: list[int] = []
    for segment in row.segments:
        source = last[segment.parent] if segment.parent >= 0 else -1
        for start in range(segment.start, segment.end, size):
            found.append((found[source][0] + 1 if source >= 0 else 0, start, segment.end, source))
            source = len(found) - 1
        last.append(source)
    order = np.argsort([chunk[0] for chunk in found], kind="stable")
    wave, starts, ends, sources = np.array(found)[order].T
    tokens = starts[:, None] + np.arange(size)
    filled = tokens < ends[:, None]
    slots = np.empty(row.length, np.int64)
    slots[tokens[filled]] = np.flatnonzero(filled)
    waves = [slice(*bounds) for bounds in pairwise(np.searchsorted(wave, np.arange(wave[-1] + 2)).tolist())]
    sources = np.argsort(order)[sources]
    within = [_index(row, sources[later] - earlier.start) for earlier, later in pairwise(waves)]
    held = row.tensor(np.where(filled, tokens, 0).flatten())
    return Chunks(size, held, row.tensor(filled).bool(), row.tensor(slots), waves, within)


def _index(row: Row, places: np.ndarray) -> Tensor | slice:
    """A slice needs no copy."""
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else row.tensor(places)
