"""One packed row: trees side by side, and what each token continues from."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from posttrain.model.tree import Segment, Tree

T = TypeVar("T")


class Row:
    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self.segments, self.device = segments, device
        self.length = segments[-1].end
        self._plans: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, trees: list[Tree], device: torch.device) -> "Row":
        segments: list[Segment] = []
        for tree in trees:
            shift, before = segments[-1].end if segments else 0, len(segments)
            segments += [
                Segment(start + shift, end + shift, parent + before if parent >= 0 else -1, position)
                for start, end, parent, position in tree.segments
            ]
        return cls(segments, device)

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def plan(self, make: Callable[..., T], *sizes: int) -> T:
        """What a kernel works out from the row's shape, once for all layers."""
        if (key := (make, *sizes)) not in self._plans:
            self._plans[key] = make(self, *sizes)
        return self._plans[key]

    @cached_property
    def positions(self) -> np.ndarray:
        return np.concatenate([np.arange(s.position, s.position + s.end - s.start) for s in self.segments])

    @cached_property
    def previous(self) -> np.ndarray:
        """The token before each, or -1."""
        previous = np.arange(-1, self.length - 1)
        for segment in self.segments:
            previous[segment.start] = self.segments[segment.parent].end - 1 if segment.parent >= 0 else -1
        return previous

    @cached_property
    def reaches(self) -> list[int]:
        """For each segment, where its descendants end. They follow it without a gap."""
        ends = [segment.end for segment in self.segments]
        for index, segment in reversed(list(enumerate(self.segments))):
            if segment.parent >= 0:
                ends[segment.parent] = max(ends[segment.parent], ends[index])
        return ends

    def path(self, index: int) -> np.ndarray:
        """The tokens of the sequence that ends with this segment."""
        pieces = []
        while index >= 0:
            start, end, index, _ = self.segments[index]
            pieces.append(np.arange(start, end))
        return np.concatenate(pieces[::-1])
