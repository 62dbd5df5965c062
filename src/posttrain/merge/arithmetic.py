"""This module reads and sums the tensors of a merge in slices, on several threads, with few slices in memory.

Files are never mapped, since mapped pages count towards a process's memory.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import add, sub
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from posttrain.merge.distributed import locate_data
from posttrain.merge.tensors import Box, Shape, StoredTensor, damaged_error, flat_index, slices, strides_of
from posttrain.model.save import round_stochastically
from posttrain.utils.errors import InputError
from posttrain.utils.processes import cores

T = TypeVar("T")
Progress = Callable[[int, int, str], Any]

SLICE = 1 << 20  # The numbers in a slice.
MAX_SPAN = 1 << 22  # The numbers that one strided read may span.
MAX_THREADS = 8
# Neighbouring slices mostly lie in one piece. A merge clears this as it starts.
locate_cached = lru_cache(maxsize=8192)(locate_data)


def read_slice(stored: StoredTensor, box: Box) -> Tensor:
    dtype, sizes = getattr(torch, stored.dtype), box.sizes
    if stored.origin:
        more = len(stored.origin) - len(sizes)
        box = Box(tuple(map(add, stored.origin, (0,) * more + box.offsets)), (1,) * more + sizes)
    values, filled = torch.empty(box.sizes, dtype=dtype), 0
    for piece in stored.pieces_near(box):
        if shared := box.overlap(piece.box):
            start, strides = piece.start, strides_of(piece.box.sizes)
            if piece.archived:
                start, strides = locate_cached(piece, stored.itemsize)
            start += flat_index(tuple(map(sub, shared.offsets, piece.box.offsets)), strides) * stored.itemsize
            within = flat_index(tuple(map(sub, shared.offsets, box.offsets)), values.stride())
            _fill(values.as_strided(shared.sizes, values.stride(), within), piece.path, start, strides)
            filled += math.prod(shared.sizes)
    if filled != values.numel():
        raise damaged_error(stored.pieces[0].path.parent, "the parts of a tensor overlap or leave a gap")
    return values.view(sizes)


def _fill(values: Tensor, path: Path, start: int, strides: Shape) -> None:
    shape = tuple(values.shape)
    span = flat_index(tuple(size - 1 for size in shape), strides) + 1
    if values.is_contiguous() and strides == strides_of(shape):
        _read_into(values, path, start)
    elif span <= max(MAX_SPAN, values.numel()):
        values.copy_(_read_into(torch.empty(span, dtype=values.dtype), path, start).as_strided(shape, strides))
    else:
        # The piece is stored transposed, so the slice is spread over all of it and is read in halves.
        axis = max(range(len(shape)), key=lambda axis: (shape[axis] - 1) * strides[axis])
        first, second = values.chunk(2, axis)
        _fill(first, path, start, strides)
        _fill(second, path, start + first.shape[axis] * strides[axis] * values.itemsize, strides)


def _read_into(values: Tensor, path: Path, start: int) -> Tensor:
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(as_bytes(values)) != values.nbytes:
            raise damaged_error(path.parent, f"{path.name} is cut short")
    return values


def as_bytes(values: Tensor) -> memoryview:
    return values.view(-1).view(torch.uint8).numpy().data


class Term(NamedTuple):
    folder: Path
    stored: StoredTensor
    factor: float


class LoraDelta(NamedTuple):
    """This is an adapter's change to one matrix: `scale * up @ down`, with up [out, rank] and down [rank, in]."""

    folder: Path
    up: StoredTensor
    down: StoredTensor
    scale: float
    transposed: bool

    def at(self, box: Box, dtype: torch.dtype) -> Tensor:
        (row, column), (rows, columns) = (each[::-1] if self.transposed else each for each in box)
        rank = self.down.shape[0]
        up = read_slice(self.up, Box((row, 0), (rows, rank)))
        down = read_slice(self.down, Box((0, column), (rank, columns)))
        change = up.to(dtype) @ down.to(dtype) * self.scale
        return change.T if self.transposed else change


class TrainedRows(NamedTuple):
    """These are the rows that an adapter trained in full, such as the embeddings of new tokens."""

    folder: Path
    stored: StoredTensor
    indices: list[int]

    def put(self, values: Tensor, box: Box) -> None:
        (row, column), (rows, columns) = box
        for at, index in enumerate(self.indices):
            if row <= index < row + rows:
                values[index - row] = read_slice(self.stored, Box((at, column), (1, columns)))[0]


@dataclass
class WeightedSum:
    """This describes one tensor of the result, and computes it a slice at a time."""

    name: str
    dtype: str
    terms: list[Term]  # Any anchor is the first, and the last is the newest.
    adapter: LoraDelta | TrainedRows | None = None
    adapted: bool = False  # An adapter changes the tensor, or replaces it whole.
    read_base: Callable[[Box], Tensor] | None = None  # It takes the place of a sum's only term, as in NF4.

    @property
    def shape(self) -> Shape:
        return self.terms[-1].stored.shape

    @property
    def layout(self) -> StoredTensor:
        return StoredTensor(self.dtype, self.shape, [])

    @property
    def wide(self) -> torch.dtype:
        return torch.float64 if self.dtype == "float64" else torch.float32

    @property
    def boxes(self) -> Iterator[Box]:
        return slices(self.shape, SLICE)

    def prepare(self) -> None:
        """Read what `at` needs to know of the whole tensor. A weighted sum needs nothing."""

    def start_and_change(self, box: Box) -> tuple[Tensor, Tensor]:
        """Return one term and what to subtract from it, so that a tensor on which all agree comes back bit for bit."""
        *others, heaviest = sorted(self.terms, key=lambda term: term.factor)
        start = (self.read_base(box) if self.read_base else read_slice(heaviest.stored, box)).to(self.wide)
        # Subtracting +0 keeps the sign of a zero, which adding would not.
        less, widened = torch.zeros_like(start), torch.empty_like(start)
        parts = _denominator(tuple(term.factor for term in others))
        for term in others:
            less.sub_(widened.copy_(read_slice(term.stored, box)).sub_(start), alpha=term.factor * parts)
        return start, less.div_(parts)

    def at(self, box: Box) -> Tensor:
        if not self.layout.is_float or not all(box.sizes):
            return read_slice(self.terms[-1].stored, box).to(getattr(torch, self.dtype))
        start, less = self.start_and_change(box)
        if isinstance(self.adapter, LoraDelta):
            less.sub_(self.adapter.at(box, self.wide))
        values = start.sub_(less)
        if isinstance(self.adapter, TrainedRows):
            self.adapter.put(values, box)
        values = self._rounded(values, box)
        # Whatever its factor, a term that is not finite leaves the sum so.
        if not _is_finite(less.copy_(values)):
            raise InputError(self._why_not_finite(box))
        return values

    def _rounded(self, values: Tensor, box: Box) -> Tensor:
        """Round an adapted tensor stochastically, as training does, and others to the nearest, as mergekit does."""
        dtype = getattr(torch, self.dtype)
        if not self.adapted:
            return values.to(dtype)
        return round_stochastically(values, dtype, self.name, flat_index(box.offsets, strides_of(self.shape)))

    def _why_not_finite(self, box: Box) -> str:
        for term in self.terms:
            if not _is_finite(read_slice(term.stored, box).double()):
                return f"{self.name} in {term.folder} holds non-finite values (NaN or infinity)."
        if self.adapter:
            return f"The adapter {self.adapter.folder} makes {self.name} non-finite (NaN or infinity)."
        return f"The merged {self.name} is too large for {self.dtype}, and would be non-finite."


@cache
def _denominator(factors: tuple[float, ...]) -> int:
    """Return the factors' common denominator, or 1. A fifth is inexact, and would tip a mean that lies on a tie."""
    whole = (parts for parts in range(1, 1001) if all(abs(math.remainder(each * parts, 1)) < 1e-9 for each in factors))
    return next(whole, 1)


def _is_finite(values: Tensor) -> bool:
    # The sum is much the quicker, but can overflow.
    return math.isfinite(values.sum()) or bool(values.isfinite().all())


def run_in_order(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Run the jobs on a thread pool, only a few ahead of the consumer, and yield their results in order."""
    threads, before = min(MAX_THREADS, cores()), torch.get_num_threads()
    pending: deque[Future[T]] = deque()
    # Each thread has a slice of its own, so that one reads while another adds.
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads) as pool:
            for job in jobs:
                pending.append(pool.submit(job))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        torch.set_num_threads(before)


class ProgressMeter:
    """This reports progress once a second, and at the end."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self.progress, self.total, self.done, self.reported = progress, total, 0, 0.0

    def add(self, count: int) -> None:
        self.done += count
        if self.progress and (time.monotonic() - self.reported > 1 or self.done == self.total):
            self.reported = time.monotonic()
            self.progress(self.done, self.total, "bytes")
