"""These methods need a statistic of the whole tensor. They read it in slices for that first, and then merge it."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from posttrain.merge import arithmetic
from posttrain.merge.arithmetic import WeightedSum, read_slice, run_in_order
from posttrain.merge.tensors import Box, slices
from posttrain.recipe.merge import MergeOptions

T = TypeVar("T")
DENSITY = 0.5
# These three limits are mergekit's.
NEARLY_PARALLEL, TINY_NORM, TINY_SUM = 0.9995, 1e-8, 1e-7
HALF = 16  # A magnitude's 32 bits are counted in two halves.


@dataclass
class _TwoPass(WeightedSum):
    options: MergeOptions = field(kw_only=True)
    parts = 2

    @property
    def merges(self) -> bool:
        """Return whether there is anything to combine. An adapter may have replaced the tensor."""
        return self.layout.is_float and len(self.terms) > 1 and all(self.shape)

    @property
    def boxes(self) -> Iterator[Box]:
        """These methods hold several copies of a slice, so theirs are smaller."""
        return slices(self.shape, arithmetic.SLICE // self.parts)

    def read(self, term: int, box: Box) -> Tensor:
        return read_slice(self.terms[term].stored, box).to(self.wide)

    def each_slice(self, function: Callable[..., T], *arguments: Any) -> Iterator[T]:
        return run_in_order(partial(function, *arguments, box) for box in self.boxes)


@dataclass
class Slerp(_TwoPass):
    """This interpolates along the arc between two tensors, or along the line if they are nearly parallel."""

    arc: tuple[float, float] | None = None

    def prepare(self) -> None:
        if not self.merges:
            return
        first, second, product = map(math.fsum, zip(*self.each_slice(self._products), strict=True))
        norms = (norm if (norm := math.sqrt(square)) > TINY_NORM else 1 for square in (first, second))
        if abs(cosine := product / math.prod(norms)) <= NEARLY_PARALLEL:
            angle, scale = math.acos(cosine), self.terms[1].factor
            self.arc = math.sin((1 - scale) * angle) / math.sin(angle), math.sin(scale * angle) / math.sin(angle)

    def _products(self, box: Box) -> list[float]:
        first, second = self.read(0, box).view(-1), self.read(1, box).view(-1)
        products = [float(a @ b) for a, b in ((first, first), (second, second), (first, second))]
        return [each if math.isfinite(each) else math.nan for each in products]

    def start_and_change(self, box: Box) -> tuple[Tensor, Tensor]:
        if not self.arc:
            return super().start_and_change(box)
        return self.read(0, box).mul_(self.arc[0]), self.read(1, box).mul_(-self.arc[1])


@dataclass
class _SignElection(_TwoPass):
    """This adds to the anchor those of the thinned differences that have the sign of their weighted sum."""

    normalised, parts = False, 4

    @property
    def density(self) -> float:
        return self.options.density or DENSITY

    def difference(self, term: int, box: Box) -> Tensor:
        return self.read(term, box).sub_(self.read(0, box))

    def thinned(self, term: int, box: Box, difference: Tensor) -> Tensor:
        raise NotImplementedError

    def start_and_change(self, box: Box) -> tuple[Tensor, Tensor]:
        if not self.merges:
            return super().start_and_change(box)
        anchor = self.read(0, box)
        total, positive, negative = (torch.zeros_like(anchor) for _ in range(3))
        weights = [torch.zeros_like(anchor) for _ in range(2 * self.normalised)]
        for term, each in enumerate(self.terms[1:], 1):
            change = self.read(term, box).sub_(anchor)
            change = (self.thinned(term, box, change) if self.density < 1 else change).mul_(each.factor)
            total.add_(change)
            for side, (sums, part) in enumerate([(positive, change.clamp(min=0)), (negative, change.clamp_(max=0))]):
                sums.add_(part)
                if self.normalised:
                    weights[side].add_(part.ne_(0), alpha=each.factor)
        for sums, weight in zip((positive, negative), weights, strict=False):
            sums.div_(weight.add_(weight.clone().eq_(0)))
        # Masks are floats here, since torch's operations on booleans are several times slower on a CPU.
        rises = total.ge_(0)
        elected = positive.mul_(rises).add_(negative.mul_(rises.eq_(0)))
        return anchor, rises.zero_().sub_(elected.mul_(self.options.scale_or_default))


@dataclass
class Ties(_SignElection):
    """This keeps each difference's largest entries, and of equal ones the first. It counts them and sorts nothing."""

    normalised = True
    cuts: dict[int, tuple[float, dict[Box, int]]] = field(default_factory=dict)
    """For each term, this has the least magnitude that is kept, and how often each slice may keep just that."""

    def prepare(self) -> None:
        if self.merges and self.density < 1:
            self.cuts = {term: self._cut(term) for term in range(1, len(self.terms))}

    def _cut(self, term: int) -> tuple[float, dict[Box, int]]:
        """Find the least kept magnitude by its bits, which for positive floats are in the order of the numbers."""
        wanted = max(1, int(self.density * math.prod(self.shape)))
        high, wanted = _bucket(sum(self.each_slice(self._count_bits, term, None)), wanted)
        low, wanted = _bucket(sum(self.each_slice(self._count_bits, term, high)), wanted)
        least, quotas = float(np.int32(high << HALF | low).view(np.float32)), {}
        for box, count in zip(self.boxes, self.each_slice(self._count_equal, term, least), strict=True):
            if wanted <= 0 or not least:
                break
            quotas[box], wanted = (wanted if wanted < count else math.prod(box.sizes)), wanted - count
        return least, quotas

    def _count_bits(self, term: int, high: int | None, box: Box) -> Any:
        """Count the magnitudes by their high half, or those with the given high half by their low one."""
        bits = self.difference(term, box).float().abs_().view(-1).view(torch.int32).numpy()
        return np.bincount(bits >> HALF if high is None else bits[bits >> HALF == high] & 0xFFFF, minlength=1 << HALF)

    def _count_equal(self, term: int, least: float, box: Box) -> int:
        return int(self.difference(term, box).float().abs_().eq_(least).sum())

    def thinned(self, term: int, box: Box, difference: Tensor) -> Tensor:
        (least, quotas), size = self.cuts[term], difference.float().abs()
        if (quota := quotas.get(box, 0)) in (0, size.numel()):
            return difference.mul_(size.ge_(least) if quota else size.gt_(least))
        equal = size == least
        return difference.mul_((size > least) | (equal & (equal.view(-1).cumsum(0) <= quota).view_as(equal)))


def _bucket(counts: Any, wanted: int) -> tuple[int, int]:
    """Return the bucket in which the largest `wanted` entries end, and how many of them it holds."""
    from_top = np.cumsum(counts[::-1])
    bucket = len(counts) - 1 - (place := int(np.searchsorted(from_top, wanted)))
    return bucket, wanted - int(from_top[place] - counts[bucket])


@dataclass
class DareTies(_SignElection):
    """This keeps random entries of each difference, and scales them up to its whole L1 norm."""

    gains: dict[int, float] = field(default_factory=dict)

    def prepare(self) -> None:
        for term in range(1, len(self.terms)) if self.merges and self.density < 1 else []:
            whole, kept = map(sum, zip(*self.each_slice(self._norms, term), strict=True))
            self.gains[term] = whole / kept if kept >= TINY_SUM and math.isfinite(whole) else 1

    def mask(self, term: int, box: Box) -> Tensor:
        """Draw a slice's mask from its place, so that both passes and any number of threads get the same."""
        seed, count = [self.options.seed or 0, zlib.crc32(self.name.encode()), term, *box.offsets], math.prod(box.sizes)
        draws = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.int16)[:count]
        return torch.from_numpy(draws).to(self.wide).lt_(2**16 * self.density - 2**15).view(box.sizes)

    def _norms(self, term: int, box: Box) -> tuple[float, float]:
        size = self.difference(term, box).abs_()
        return float(size.sum()), float(size.mul_(self.mask(term, box)).sum())

    def thinned(self, term: int, box: Box, difference: Tensor) -> Tensor:
        return difference.mul_(self.mask(term, box)).mul_(self.gains[term])


METHODS: dict[str, type[_TwoPass]] = {"slerp": Slerp, "ties": Ties, "dare_ties": DareTies}


def describe(options: MergeOptions) -> str:
    """Name a method with its settings, since factors alone would make it look like a weighted sum."""
    density = "" if options.method == "slerp" else f" and density {options.density or DENSITY:g}"
    return f"{options.method} at scale {options.scale_or_default:g}{density}"
