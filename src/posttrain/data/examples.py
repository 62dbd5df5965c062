"""Tokenised examples, and the Parquet files in which `prepare` stores them."""

import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from posttrain.chat.render import Renderer, Sequence
from posttrain.data.normalise import Row

EXAMPLES = "examples.parquet"
SPLIT = "split.parquet"
SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "mask": pa.list_(pa.list_(pa.bool_())),
        "chosen": pa.int32(),
        "row": pa.string(),
    }
)
TOKENS_PER_WRITE = 2**21


class Compact(NamedTuple):
    """An example in few objects, which pass quickly between processes."""

    lengths: list[int]
    ids: bytes
    mask: bytes
    chosen: int
    row: str


@dataclass(frozen=True)
class Example:
    """One row of data. A conversation can take several sequences, and a pair takes at least two."""

    sequences: list[Sequence]
    chosen: int = 0
    """In a pair, how many of the sequences belong to the chosen side."""
    row: Row | None = None
    """Beside a prompt, what its rewards read."""

    @property
    def length(self) -> int:
        return max(len(sequence.ids) for sequence in self.sequences)

    def compact(self) -> Compact:
        ids = b"".join(array("i", sequence.ids) for sequence in self.sequences)
        mask = b"".join(bytes(sequence.mask) for sequence in self.sequences)
        lengths = [len(sequence.ids) for sequence in self.sequences]
        return Compact(lengths, ids, mask, self.chosen, json.dumps(self.row))


def tokenise(row: Row, renderer: Renderer, max_length: int | None, thinking: bool = False) -> Example:
    """A long row is dropped whole. Cutting it would lose its stop token, or a whole side of a pair."""
    tools = row.get("tools")
    if "text" in row:
        return Example([renderer.document(row["text"], max_length)])
    if "prompt" not in row:
        return Example(renderer.sequences(row["messages"], tools, limit=max_length))
    if "chosen" not in row:
        return Example([Sequence.of(renderer.prompt(row["prompt"], tools, thinking, max_length), [])], row=row)
    chosen, rejected = (
        renderer.sequences(row["prompt"] + row[side], tools, len(row["prompt"]), max_length)
        for side in ("chosen", "rejected")
    )
    return Example(chosen + rejected, chosen=len(chosen))


def write_examples(folder: Path, examples: Iterable[Compact]) -> None:
    with pq.ParquetWriter(folder / EXAMPLES, SCHEMA, compression="zstd", use_dictionary=False) as writer:
        for batch in _batches(examples):
            writer.write_table(_table(batch))


def _batches(examples: Iterable[Compact]) -> Iterator[list[Compact]]:
    batch, tokens = [], 0
    for example in examples:
        batch.append(example)
        if (tokens := tokens + len(example.mask)) >= TOKENS_PER_WRITE:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _table(batch: list[Compact]) -> pa.Table:
    lengths, ids, masks, chosen, rows = zip(*batch, strict=True)
    inner = np.cumsum([0, *(length for each in lengths for length in each)], dtype=np.int32)
    outer = np.cumsum([0, *map(len, lengths)], dtype=np.int32)
    flat = np.frombuffer(b"".join(ids), np.int32), np.frombuffer(b"".join(masks), np.bool_)
    nested = [pa.ListArray.from_arrays(outer, pa.ListArray.from_arrays(inner, values)) for values in flat]
    return pa.table([*nested, chosen, rows], schema=SCHEMA)


def write_split(folder: Path, train: list[int], validation: list[int]) -> None:
    """Which examples train, as often as their source's weight asks, and which validate."""
    held_out = [False] * len(train) + [True] * len(validation)
    pq.write_table(pa.table({"example": train + validation, "validation": held_out}), folder / SPLIT)


def _unpack(parquet: Path, arrow: Path) -> None:
    partial = arrow.with_suffix(".partial")
    with pa.ipc.new_stream(str(partial), SCHEMA) as writer:
        for batch in pq.ParquetFile(parquet).iter_batches(1024):
            writer.write_batch(batch.cast(SCHEMA))
    partial.replace(arrow)


class Prepared:
    """A `prepare` result, memory-mapped through a cache file."""

    def __init__(self, folder: Path, cache: Path) -> None:
        import datasets  # Slow to load, and `prepare` itself has no use for it.

        if not cache.exists():
            _unpack(folder / EXAMPLES, cache)
        self.dataset = datasets.Dataset.from_file(str(cache))
        split = pq.read_table(folder / SPLIT).to_pydict()
        rows = list(zip(split["example"], split["validation"], strict=True))
        self.train: list[int] = [index for index, held_out in rows if not held_out]
        self.validation: list[int] = [index for index, held_out in rows if held_out]

    def __getitem__(self, index: int) -> Example:
        stored = self.dataset[index]
        sequences = [Sequence(ids, mask) for ids, mask in zip(stored["ids"], stored["mask"], strict=True)]
        return Example(sequences, stored["chosen"], json.loads(stored["row"]))
