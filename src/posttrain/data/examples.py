"""Tokenise rows into training examples, split and mix them, and store them in a `prepare` step's Parquet files."""

import json
import random
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from posttrain.chat.parsing import split_reasoning
from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data.normalise import Row
from posttrain.data.row_filter import Columns
from posttrain.data.values import as_text, from_json
from posttrain.recipe.common import as_list
from posttrain.recipe.stages.base import MAX_ROW_FACTOR, Rollouts
from posttrain.utils.errors import RowError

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
MAX_DEMONSTRATIONS = 64


class CompactExample(NamedTuple):
    """This holds an example in few objects, so that it passes quickly between processes."""

    lengths: list[int]
    ids: bytes
    mask: bytes
    chosen: int
    row: str


@dataclass(frozen=True)
class Example:
    """This holds one tokenised row. A conversation can take several sequences, and a pair takes at least two."""

    sequences: list[TokenSequence]
    chosen: int = 0
    """In a preference pair, this many of the sequences belong to the chosen side."""
    row: Row | None = None
    """A prompt keeps its row, which the rewards read. Any other example keeps only its label or its teacher."""

    @property
    def teacher(self) -> int:
        """Return the place of the example's teacher among the stage's."""
        return int((self.row or {}).get("teacher", 0))

    @property
    def length(self) -> int:
        return max(len(sequence.ids) for sequence in self.sequences)

    def compact(self) -> CompactExample:
        ids = b"".join(array("i", sequence.ids) for sequence in self.sequences)
        mask = b"".join(bytes(sequence.mask) for sequence in self.sequences)
        lengths = [len(sequence.ids) for sequence in self.sequences]
        return CompactExample(lengths, ids, mask, self.chosen, json.dumps(self.row))


def tokenise(row: Row, renderer: Renderer, max_length: int | None, thinking: bool = False) -> Example:
    """Raise `RowError` for a long row, since truncating it would lose its stop token or a whole side of a pair."""
    tools = row.get("tools")
    if "text" in row:
        return Example([renderer.document(row["text"], max_length)])
    if "desirable" in row:
        sequences = renderer.sequences(row["prompt"] + row["completion"], tools, len(row["prompt"]), max_length)
        return Example(sequences, row={"desirable": row["desirable"]})
    if "prompt" not in row:
        return Example(renderer.sequences(row["messages"], tools, limit=max_length))
    if "chosen" not in row:
        return Example([TokenSequence.of(renderer.prompt(row["prompt"], tools, thinking, max_length), [])], row=row)
    chosen, rejected = (
        renderer.sequences(row["prompt"] + row[side], tools, len(row["prompt"]), max_length)
        for side in ("chosen", "rejected")
    )
    return Example(chosen + rejected, chosen=len(chosen))


def write_examples(folder: Path, examples: Iterable[CompactExample]) -> None:
    with pq.ParquetWriter(folder / EXAMPLES, SCHEMA, compression="zstd", use_dictionary=False) as writer:
        for batch in _batches(examples):
            writer.write_table(_table(batch))


def _batches(examples: Iterable[CompactExample]) -> Iterator[list[CompactExample]]:
    batch, tokens = [], 0
    for example in examples:
        batch.append(example)
        if (tokens := tokens + len(example.mask)) >= TOKENS_PER_WRITE:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _table(batch: list[CompactExample]) -> pa.Table:
    lengths, ids, masks, chosen, rows = zip(*batch, strict=True)
    inner = np.cumsum([0, *(length for each in lengths for length in each)], dtype=np.int32)
    outer = np.cumsum([0, *map(len, lengths)], dtype=np.int32)
    flat = np.frombuffer(b"".join(ids), np.int32), np.frombuffer(b"".join(masks), np.bool_)
    nested = [pa.ListArray.from_arrays(outer, pa.ListArray.from_arrays(inner, values)) for values in flat]
    return pa.table([*nested, chosen, rows], schema=SCHEMA)


def write_split(folder: Path, train: list[int], validation: list[int]) -> None:
    """Store which examples train, each as often as its source's weight asks, and which validate."""
    held_out = [False] * len(train) + [True] * len(validation)
    pq.write_table(pa.table({"example": train + validation, "validation": held_out}), folder / SPLIT)


def _unpack(parquet: Path, arrow: Path) -> None:
    partial = arrow.with_suffix(".partial")
    with pa.ipc.new_stream(str(partial), SCHEMA) as writer:
        for batch in pq.ParquetFile(parquet).iter_batches(1024):
            writer.write_batch(batch.cast(SCHEMA))
    partial.replace(arrow)


class Prepared:
    """This reads the examples of a `prepare` step, memory-mapped through a cache file."""

    def __init__(self, folder: Path, cache: Path) -> None:
        import datasets  # It is slow to load, and `prepare` itself has no use for it.

        if not cache.exists():
            _unpack(folder / EXAMPLES, cache)
        self.dataset = datasets.Dataset.from_file(str(cache))
        split = pq.read_table(folder / SPLIT).to_pydict()
        rows = list(zip(split["example"], split["validation"], strict=True))
        self.train: list[int] = [index for index, held_out in rows if not held_out]
        self.validation: list[int] = [index for index, held_out in rows if held_out]

    def rows(self) -> list[Any]:
        """Return every example's row, without reading any tokens."""
        return [json.loads(row) for row in self.dataset.data.column("row").to_pylist()]

    def __getitem__(self, index: int) -> Example:
        stored = self.dataset[index]
        sequences = [TokenSequence(ids, mask) for ids, mask in zip(stored["ids"], stored["mask"], strict=True)]
        return Example(sequences, stored["chosen"], json.loads(stored["row"]))


def stretch_to(example: Example, length: int) -> Example:
    """Repeat an example's tokens up to `length`, so that a smoke run meets the stage's peak memory.

    The tokens go into the reply where there is one, since logits cost the most.
    """
    sides = [example.sequences[0], *([example.sequences[example.chosen]] if example.chosen else [])]
    longer = []
    for sequence in sides:
        more = list(islice(cycle(sequence.ids), length - len(sequence.ids)))
        if any(sequence.mask):
            longer.append(TokenSequence(sequence.ids + more, sequence.mask + [True] * len(more)))
        else:
            longer.append(TokenSequence.of(more + sequence.ids, []))
    if len(longer) == 1 and any(longer[0].mask):
        longer.append(_branch(longer[0]))
    return replace(example, sequences=longer, chosen=min(1, example.chosen))


def _branch(sequence: TokenSequence) -> TokenSequence:
    """Return a diverging sequence that makes the example as large as a multi-turn conversation can be."""
    shared = len(sequence.ids) - int((MAX_ROW_FACTOR - 1) * (len(sequence.ids) - 1))
    others = [max(0, id - 1) or 1 for id in sequence.ids[shared:]]
    return TokenSequence.of(sequence.ids[:shared], others)


def demonstration_ids(row: Row, columns: Columns, rollouts: Rollouts, renderer: Renderer) -> list[list[int]]:
    """Return the given replies that GRPO puts into a row's group, as the tokens that the model would sample."""
    given = columns.get("demonstrations") or []
    if isinstance(given, str) and given.lstrip().startswith("["):
        with suppress(RowError):  # One reply may begin with a bracket too.
            listed = from_json(given, "the demonstrations")
            given = listed if isinstance(listed, list) and all(isinstance(each, str) for each in listed) else given
    replies = [reply for each in as_list(given)[:MAX_DEMONSTRATIONS] if (reply := as_text(each).strip())]
    prompt, found = renderer.prompt(row["prompt"], row.get("tools"), rollouts.thinking, None), []
    for reply in replies:
        turn = {"role": "assistant", "content": reply}
        if rollouts.thinking:
            turn["reasoning_content"], turn["content"] = split_reasoning(reply)
        (whole,) = renderer.sequences([*row["prompt"], turn], row.get("tools"), len(row["prompt"]))
        if whole.ids[: len(prompt)] != prompt:
            raise RowError("a demonstration does not follow the prompt's thinking mode")
        found += [whole.ids[len(prompt) :]] * (len(whole.ids) - len(prompt) <= rollouts.max_new_tokens)
    if len(found) < rollouts.demonstrations:
        raise RowError(f"it has fewer than {rollouts.demonstrations} `demonstrations` within max_new_tokens")
    return found


def hold_out(prompts: Sequence[Hashable], count: int, rng: random.Random) -> list[int]:
    """Pick up to `count` examples. Those that share a prompt stay together, so no prompt is in both splits."""
    sizes = Counter(prompts)
    order, held = list(sizes), set()
    rng.shuffle(order)
    for prompt in order:
        if sizes[prompt] <= count:
            held.add(prompt)
            count -= sizes[prompt]
    return [index for index, prompt in enumerate(prompts) if prompt in held]


def mix(sources: list[list[int]], weights: list[float], rng: random.Random) -> list[list[int]]:
    """Share the total number of examples among the sources by weight. None repeats before its source is used up."""
    total = sum(map(len, sources))
    mixed = []
    for examples, weight in zip(sources, weights, strict=True):
        passes, rest = divmod(max(1, round(total * weight / sum(weights))), len(examples))
        mixed.append(examples * passes + sorted(rng.sample(examples, rest)))
    return mixed


def fill_budget(examples: list[int], tokens: Sequence[int], wanted: float, rng: random.Random) -> list[int]:
    """Take examples, at least one, to come nearest to the wanted tokens. None repeats before all are taken."""
    passes, rest = divmod(wanted, sum(tokens[example] for example in examples))
    taken = examples * int(passes)
    for example in rng.sample(examples, len(examples)):
        if taken and tokens[example] > 2 * rest:
            break
        taken.append(example)
        rest -= tokens[example]
    return taken


def group_shares(examples: Iterable[tuple[Hashable, int]]) -> dict[Any, dict[str, float]]:
    """Return each group's share of the rows and tokens, given each example's group and tokens."""
    rows: Counter[Hashable] = Counter()
    tokens: Counter[Hashable] = Counter()
    for group, size in examples:
        rows[group] += 1
        tokens[group] += size
    return {
        group: {
            "examples": count,
            "tokens": tokens[group],
            "row_share": round(count / rows.total(), 4),
            "token_share": round(tokens[group] / tokens.total(), 4),
        }
        for group, count in rows.most_common()
    }
