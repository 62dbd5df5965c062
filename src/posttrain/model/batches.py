"""Splitting a batch into micro-batches: filled to a budget of tokens, and even across the ranks."""

import heapq
from collections.abc import Iterator


def batches_by_length(lengths: list[int], budget: int, widths: list[int] | None = None) -> Iterator[list[int]]:
    """Indices in groups of similar length that fit the budget once padded. An item may be several rows wide."""
    group: list[int] = []
    rows = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = widths[index] if widths else 1
        if group and ((rows + width) * lengths[group[0]] > budget or 2 * lengths[index] < lengths[group[0]]):
            yield group
            group, rows = [], 0
        group.append(index)
        rows += width
    if group:
        yield group


def padded_batches(lengths: list[int], widths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """For each rank, its groups of indices."""
    by_length = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = []
    for dealt in (by_length[first::ranks] for first in range(ranks)):
        groups = batches_by_length([lengths[i] for i in dealt], budget, [widths[i] for i in dealt])
        shares.append([[dealt[position] for position in group] for group in groups])
    return shares


def packed_batches(sizes: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """The same, in rows of even size. Ranks wait for each other at every layer, so like rows run side by side."""
    rounds = max(1, -(-sum(min(size, budget) for size in sizes) // (budget * ranks)))
    while (rows := _spread(sizes, budget, rounds * ranks)) is None:
        rounds += 1 + rounds // 32
    return [rows[first::ranks] for first in range(ranks)]


def _spread(sizes: list[int], budget: int, count: int) -> list[list[int]] | None:
    """Each item, from the largest, goes into the emptiest row. One above the budget gets a row to itself."""
    rows: list[tuple[int, int, list[int]]] = [(0, place, []) for place in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, place, items = rows[0]
        if items and load + sizes[index] > budget:
            return None
        items.append(index)
        heapq.heapreplace(rows, (load + sizes[index], place, items))
    return [items for _, _, items in sorted(rows, reverse=True) if items]
