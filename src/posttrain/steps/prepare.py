"""A stage's data: normalised, checked, tokenised once, split and mixed."""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from posttrain.chat.render import Renderer
from posttrain.data import drops
from posttrain.data.answers import stated_language
from posttrain.data.examples import Compact, tokenise, write_examples, write_split
from posttrain.data.language import language_of
from posttrain.data.mix import hold_out, mix, shares
from posttrain.data.normalise import Row
from posttrain.data.overlap import fingerprint, prompt_key
from posttrain.data.parallel import parallel_map
from posttrain.data.read import read_source
from posttrain.data.sift import Columns, Sieve
from posttrain.data.stretch import stretched
from posttrain.errors import InputError, RowError
from posttrain.model.folder import context_length
from posttrain.recipe.stages import Grpo
from posttrain.steps.context import Context, Result
from posttrain.steps.scoring import open_scorer
from posttrain.steps.unseen import Unseen, read_unseen

MANY_REPEATS = 4
SMOKE_ROWS = 32
# Usable rows to try before a submission, and how many rows to search for them.
SAMPLE, SAMPLE_SEARCH = 200, 100_000


class Converted(NamedTuple):
    example: Compact
    fingerprint: bytes
    prompt: bytes
    language: str
    rewards: list[str]


@dataclass
class Index:
    """All that is remembered of the examples once they are written. Each list has an entry for each."""

    origins: list[int] = field(default_factory=list)
    prompts: list[bytes] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    languages: list[str] = field(default_factory=list)
    rewarded: Counter[str] = field(default_factory=Counter)

    def add(self, origin: int, row: Converted) -> None:
        self.origins.append(origin)
        self.prompts.append(row.prompt)
        self.tokens.append(len(row.example.mask))
        self.languages.append(sys.intern(row.language))
        self.rewarded.update(row.rewards)


class Converter:
    """From a normalised row to its tokens, or to the reason why it cannot be used."""

    def __init__(self, context: Context, unseen: Unseen) -> None:
        self.stage, self.unseen, self.smoke = context.stage, unseen, context.settings.get("smoke")
        self.renderer, positions = Renderer(context.model), context_length(context.model)
        if fault := self.stage.length_fault(positions):
            raise InputError(fault)
        self.limit = self.stage.length_limit(positions) - self.stage.reply_room
        self.scorer = open_scorer(context, self.stage.rewards) if isinstance(self.stage, Grpo) else None

    def __call__(self, row: Row, columns: Columns) -> Converted:
        if self.scorer:
            row = self.scorer.route({key: value for key, value in row.items() if key != "solution"}, columns)
        example = tokenise(row, self.renderer, self.limit, isinstance(self.stage, Grpo) and self.stage.thinking)
        if reason := self.unseen.overlap(row):
            raise RowError(reason)
        return Converted(
            (stretched(example, self.limit) if self.smoke else example).compact(),
            fingerprint(row),
            # SFT learns every turn, so there a conversation and its continuation belong together.
            prompt_key(row, first_only="prompt" not in row),
            stated_language(columns) or language_of(row) or "unknown",
            row.get("rewards", []),
        )


def try_sample(context: Context) -> None:
    """A source's first rows need not be typical, so its share of drops counts only if it was read to its end."""
    stage = context.stage
    # A generated base has no tokenizer yet.
    convert = Converter(context, Unseen()) if context.model.exists() else lambda row, columns: row
    for number, source in enumerate(stage.data):
        sieve, rows = Sieve(source, stage.rows, convert), read_source(source, context.inputs[f"data/{number}"])
        kept = list(islice(sieve.kept(islice(rows, SAMPLE_SEARCH)), SAMPLE))
        if len(kept) < SAMPLE and (sieve.tally.read == source.limit or next(rows, None) is None):
            sieve.tally.check(stage.max_dropped, stage.max_too_long)
        elif sieve.tally.read:  # What `where` keeps may all come later.
            sieve.tally.check(1)


def _examples(context: Context, sieves: list[Sieve[Converted]], index: Index) -> Iterator[Compact]:
    stage, smoke, seen = context.stage, context.settings.get("smoke"), set()
    for number, sieve in enumerate(sieves):
        rows = read_source(sieve.source, context.inputs[f"data/{number}"])
        for place, row, _ in islice(sieve.sift(rows, parallel_map), SMOKE_ROWS if smoke else None):
            if row.fingerprint in seen:
                sieve.tally.drop(drops.DUPLICATE, place)
                continue
            if stage.deduplicate:
                seen.add(row.fingerprint)
            index.add(number, row)
            context.progress(len(index.origins), None, "rows")
            yield row.example
        sieve.tally.check(stage.max_dropped, stage.max_too_long, stage.max_removed)


def _split(context: Context, index: Index) -> tuple[list[list[int]], list[int]]:
    """Each source's training examples, as often as they train, and the validation examples."""
    stage, rng, total = context.stage, random.Random(context.settings["seed"]), len(index.origins)
    wanted = min(stage.validation_rows(total), total - 1)
    validation = hold_out(index.prompts, wanted, rng)
    if 2 * len(validation) < wanted:
        context.warn(f"So many rows share a prompt that only {len(validation)} could be set aside for validation.")
    held, sources = set(validation), [list[int]() for _ in stage.data]
    for example, origin in enumerate(index.origins):
        if example not in held:
            sources[origin].append(example)
    if not all(sources):
        raise InputError(f"Validation takes every row of {stage.data[sources.index([])].label}. Lower `validation`.")
    mixed = mix(sources, [source.weight or len(rows) for source, rows in zip(stage.data, sources, strict=True)], rng)
    for source, rows, used in zip(stage.data, sources, mixed, strict=True):
        if len(used) > MANY_REPEATS * len(rows):
            context.warn(
                f"By its weight, each row of {source.label} trains {len(used) / len(rows):.0f} times an epoch."
            )
    return mixed, validation


def run(context: Context) -> Result:
    stage, unseen, index = context.stage, read_unseen(context), Index()
    convert = Converter(context, unseen)
    sieves = [Sieve(source, stage.rows, convert, ids) for source, ids in zip(stage.data, unseen.ids, strict=True)]
    write_examples(context.out, _examples(context, sieves, index))
    for sieve in sieves:
        for line in sieve.tally.left_out_lines():
            print(line)
        for line in sieve.tally.lines():
            context.warn(line)
    rewards = [reward.label for reward in stage.rewards] if isinstance(stage, Grpo) else []
    if (idle := [name for name in rewards if not index.rewarded[name]]) and not context.settings.get("smoke"):
        raise InputError(f"The reward '{idle[0]}' applies to no row. Check its `where` and the fields that it reads.")
    mixed, validation = _split(context, index)
    train = [example for rows in mixed for example in rows]
    write_split(context.out, train, validation)
    by_source = shares((index.origins[example], index.tokens[example]) for example in train)
    return {
        "train": len(train),
        "validation": len(validation),
        "sources": [sieve.tally.summary() | by_source[number] for number, sieve in enumerate(sieves)],
        "languages": shares((index.languages[example], index.tokens[example]) for example in train),
    } | ({"rewards": dict(index.rewarded)} if rewards else {})
