"""This step normalises, checks, tokenises, splits and mixes a stage's data."""

import json
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from posttrain.chat.render import Renderer
from posttrain.data import drops
from posttrain.data.decontamination import (
    QUESTIONS,
    BenchmarkIndex,
    Decontaminator,
    find_held_out,
    fingerprint,
    prefixes_in,
    prompt_key,
    questions_in,
    read_ids,
)
from posttrain.data.examples import (
    CompactExample,
    demonstration_ids,
    fill_budget,
    group_shares,
    hold_out,
    mix,
    stretch_to,
    tokenise,
    write_examples,
    write_split,
)
from posttrain.data.generated import columns_to_pass_on
from posttrain.data.language import language_of
from posttrain.data.layouts import stated_language
from posttrain.data.long_examples import long_rows
from posttrain.data.normalise import Row
from posttrain.data.prefixes import PrefixIndex, prefix_ids, prefix_path, with_prefix
from posttrain.data.raw import RawRow
from posttrain.data.read import read_documents, read_source
from posttrain.data.row_filter import Columns, RowFilter, matches_where
from posttrain.recipe.generate import Generate
from posttrain.recipe.source import DOCUMENT_ROWS, Source
from posttrain.recipe.stages import DataStage
from posttrain.recipe.stages.options import Teacher
from posttrain.rewards.scorer import Scorer
from posttrain.sizing.dims import context_length
from posttrain.steps.scoring import open_scorer, open_toolbox
from posttrain.utils.errors import TOO_LONG, InputError, RowError
from posttrain.utils.files import read_json
from posttrain.utils.processes import parallel_map
from posttrain.worker.context import Context, Result

MANY_REPEATS = 4
SMOKE_ROWS = 32
# Before a submission, this many usable rows are tried, and this many are searched for them.
SAMPLE, SAMPLE_SEARCH = 200, 100_000
GENERATED_SAMPLE = 8
# Each of a user's own rewards is given lazy replies on this many rows of each source.
AUDITED = 8
FEEDBACK_LABELS: dict[Any, str] = {True: "good", False: "bad"}


class Converted(NamedTuple):
    example: CompactExample
    fingerprint: bytes
    prompt: bytes
    language: str
    rewards: list[str]
    label: str | None
    """This names the row's teacher, or says whether its reply is good, in a stage that has either."""


@dataclass
class ExampleIndex:
    """This holds what is remembered of the examples once they are written. Each list has an entry for each example."""

    origins: list[int] = field(default_factory=list)
    prompts: list[bytes] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    languages: list[str] = field(default_factory=list)
    rewarded: Counter[str] = field(default_factory=Counter)
    labelled: Counter[str] = field(default_factory=Counter)

    def add(self, origin: int, row: Converted) -> None:
        self.origins.append(origin)
        self.prompts.append(row.prompt)
        self.tokens.append(len(row.example.mask))
        self.languages.append(sys.intern(row.language))
        self.rewarded.update(row.rewards)
        self.labelled.update(filter(None, [row.label]))


class RewardAudit:
    """This tries a user's own rewards on lazy replies. The built-in rewards are tried on every row as it is routed."""

    def __init__(self, scorer: Scorer | None) -> None:
        self.scorer = scorer
        self.rows: list[Row] = []
        self.taken: Counter[tuple[int, str]] = Counter()

    def offer(self, origin: int, row: Converted) -> None:
        if any(self.taken[origin, name] < AUDITED for name in row.rewards):
            self.taken.update((origin, name) for name in row.rewards)
            self.rows.append(json.loads(row.example.row))

    def warnings(self) -> list[str]:
        return self.scorer.warnings(self.rows) if self.scorer else []


def teacher_of(teachers: list[Teacher], source: Source, columns: Columns) -> int:
    for place, teacher in enumerate(teachers):
        if teacher.label == source.teacher if source.teacher else matches_where(teacher.where, columns):
            return place
    raise RowError("it meets no teacher's `where`")


class Converter:
    """This tokenises a normalised row, or raises a `RowError` that says why it cannot be used."""

    def __init__(self, context: Context, decontaminator: Decontaminator) -> None:
        self.stage, self.decontaminator, self.smoke = context.data_stage, decontaminator, context.settings.get("smoke")
        self.renderer, positions = Renderer(context.model), context_length(context.model)
        if fault := self.stage.length_error(positions):
            raise InputError(fault)
        if self.stage.opens_thinking:
            self.renderer.check_thinking()
        self.limit = self.stage.length_limit(positions) - self.stage.reserved_tokens
        rewards, tools = self.stage.graders, self.stage.offered_tools
        self.scorer = open_scorer(context, rewards) if rewards else None
        self.toolbox = open_toolbox(context, tools, rewards, self.renderer) if tools else None
        self.prefixes = PrefixIndex(context.loading.prefixes, context.model)

    def __call__(self, source: Source, row: Row, columns: Columns) -> Converted:
        prefix = prefix_ids(self.prefixes.of(columns, source), self.renderer)
        if (limit := self.limit - len(prefix)) < 1:
            raise RowError(TOO_LONG)
        if isinstance(self.stage, Generate) and self.stage.write == "prompts":
            row = row | {"passed_on": columns_to_pass_on(columns)}
        if self.toolbox:
            row = self.toolbox.offer(row, columns)
        if self.scorer:
            row = self.scorer.route({key: value for key, value in row.items() if key != "solution"}, columns)
        if (rollouts := self.stage.rollouts) and rollouts.demonstrations:
            row = row | {"demonstrations": demonstration_ids(row, columns, rollouts, self.renderer)}
        example = tokenise(row, self.renderer, limit, self.stage.opens_thinking)
        label = FEEDBACK_LABELS.get(row.get("desirable"))
        if teachers := self.stage.teachers:
            place = teacher_of(teachers, source, columns)
            example, label = replace(example, row=(example.row or {}) | {"teacher": place}), teachers[place].label
        if reason := self.decontaminator.overlap(row, prefix_path(columns, source)):
            raise RowError(reason)
        return Converted(
            with_prefix(stretch_to(example, limit) if self.smoke else example, prefix, self.renderer).compact(),
            fingerprint([row, min(prefix)] if prefix else [row, example.teacher] if example.teacher else row),
            # SFT learns every turn, so there a conversation and its continuation belong together.
            prompt_key(row, first_only="prompt" not in row),
            stated_language(columns) or language_of(row) or "unknown",
            row.get("rewards", []),
            label,
        )


def _open_decontaminator(context: Context) -> Decontaminator:
    tasks: dict[str, list[str]] = defaultdict(list)
    prefixes: dict[Path, str] = {}
    for name, entry in context.settings["unseen"].items():
        folder, source = context.inputs[name], entry["source"] and Source.model_validate(entry["source"])
        tasks[entry["task"]] += questions_in(source, folder) if source else read_json(folder / QUESTIONS)
        prefixes |= dict.fromkeys(prefixes_in(source, folder), entry["task"]) if source and source.prefixes else {}
    decontaminator, stage = Decontaminator(BenchmarkIndex(tasks), prefixes=prefixes), context.data_stage
    for number, source in enumerate(stage.data):
        named = source.held_out
        ids = read_ids(context.file(f"held_out/{number}"), named) if isinstance(named, str) else set(named or [])
        decontaminator.ids.append(ids)
        if ids:
            rows = read_source(source.model_copy(update={"every": 1}), context.inputs[f"data/{number}"])
            prompts, missing = find_held_out(rows, source, stage.rows, ids)
            decontaminator.prompts.update(prompts)
            if missing:
                context.warn(f"{len(missing)} held_out ids are not in {source.label}, such as '{min(missing)[:80]}'.")
    return decontaminator


def _rows(context: Context, number: int, convert: Converter, most: int | None) -> Iterator[RawRow]:
    """Return a source's rows. `most` limits only those that are generated from documents."""
    source, folder = context.data_stage.data[number], context.inputs[f"data/{number}"]
    if not source.documents:
        return read_source(source, folder)
    lengths = source.example_lengths(convert.limit)
    count = min(filter(None, [source.limit or DOCUMENT_ROWS, most]))
    documents, seed = read_documents(folder, source.encoding, source.sheet), context.settings["seed"]
    made = long_rows(documents, lengths, count, seed, lambda row: tokenise(row, convert.renderer, None).length)
    return (RawRow(f"{source.label}, example {place}", row) for place, row in enumerate(made, 1))


def check_data_sample(context: Context) -> Iterator[str]:
    """Try each source's first rows. They need not be typical, so drops count only if it was read to its end."""
    stage = context.data_stage
    # A generated base has no tokenizer yet.
    convert = Converter(context, Decontaminator()) if context.model.exists() else None
    audit = RewardAudit(convert.scorer if convert else None)
    for number, source in enumerate(stage.data):
        folder = context.inputs[f"data/{number}"]
        if (source.documents and not convert) or (source.stage and not folder.exists()):
            continue
        rows = _rows(context, number, convert, GENERATED_SAMPLE) if convert else read_source(source, folder)
        to_example = partial(convert, source) if convert else lambda row, columns: row
        row_filter = RowFilter[Any](source, stage.rows, to_example)
        kept = list(islice(row_filter.kept(islice(rows, SAMPLE_SEARCH)), SAMPLE))
        if len(kept) < SAMPLE and (row_filter.stats.read == source.limit or next(rows, None) is None):
            row_filter.stats.check(stage.max_dropped, stage.max_too_long)
        elif row_filter.stats.read:  # What `where` keeps may all come later.
            row_filter.stats.check(1)
        yield from (f"In a sample: {line}" for line in row_filter.stats.warnings())
        for row in kept if convert else []:
            audit.offer(number, row)
    yield from audit.warnings()


def _examples(
    context: Context, convert: Converter, filters: list[RowFilter[Converted]], index: ExampleIndex, audit: RewardAudit
) -> Iterator[CompactExample]:
    stage, smoke, seen = context.data_stage, context.settings.get("smoke"), set()
    for number, row_filter in enumerate(filters):
        rows = _rows(context, number, convert, GENERATED_SAMPLE if smoke else None)
        for place, row, _ in islice(row_filter.kept_outcomes(rows, parallel_map), SMOKE_ROWS if smoke else None):
            if row.fingerprint in seen:
                row_filter.stats.drop(drops.DUPLICATE, place)
                continue
            if stage.deduplicate:
                seen.add(row.fingerprint)
            index.add(number, row)
            audit.offer(number, row)
            context.progress(len(index.origins), None, "rows")
            yield row.example
        row_filter.stats.check(stage.max_dropped, stage.max_too_long, stage.max_removed)


def _mixed(data: list[Source], sources: list[list[int]], tokens: list[int], rng: random.Random) -> list[list[int]]:
    """Mix the sources by weight, and then add those that have a `token_share`."""
    others = [number for number, source in enumerate(data) if not source.token_share]
    weights = [data[number].weight or len(sources[number]) for number in others]
    mixed = dict(zip(others, mix([sources[number] for number in others], weights, rng), strict=True))
    total = sum(tokens[example] for rows in mixed.values() for example in rows)
    whole = total / (1 - sum(source.token_share or 0 for source in data))
    return [
        fill_budget(sources[number], tokens, whole * source.token_share, rng) if source.token_share else mixed[number]
        for number, source in enumerate(data)
    ]


def _split(context: Context, index: ExampleIndex) -> tuple[list[list[int]], list[int]]:
    """Return each source's training examples, repeated as often as they train, and the validation examples."""
    stage, rng, total = context.data_stage, random.Random(context.settings["seed"]), len(index.origins)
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
    mixed = _mixed(stage.data, sources, index.tokens, rng)
    for source, rows, used in zip(stage.data, sources, mixed, strict=True):
        if len(used) > MANY_REPEATS * len(rows):
            context.warn(f"By its share, each row of {source.label} trains {len(used) / len(rows):.0f} times an epoch.")
    return mixed, validation


def _check_routes(stage: DataStage, index: ExampleIndex) -> None:
    """Refuse a stage in which a reward, a teacher or a label has no row, since it would train something else."""
    for reward in (reward for reward in stage.graders if not index.rewarded[reward.label]):
        raise InputError(
            f"The reward '{reward.label}' applies to no row. Check its `where` and the fields that it reads."
        )
    for teacher in (teacher for teacher in stage.teachers if not index.labelled[teacher.label]):
        raise InputError(f"The teacher '{teacher.label}' gets no row. Check its `where`, and those before it.")
    if stage.rows == "feedback" and len(index.labelled) < 2:
        raise InputError(f"Every reply is marked as {min(index.labelled)}, and KTO needs both kinds. Check `label`.")


def prepare_data(context: Context) -> Result:
    stage, decontaminator, index = context.data_stage, _open_decontaminator(context), ExampleIndex()
    convert = Converter(context, decontaminator)
    audit = RewardAudit(convert.scorer)
    filters = [
        RowFilter(source, stage.rows, partial(convert, source), ids)
        for source, ids in zip(stage.data, decontaminator.ids, strict=True)
    ]
    write_examples(context.out, _examples(context, convert, filters, index, audit))
    for row_filter in filters:
        for line in row_filter.stats.left_out_lines():
            print(line)
        for line in row_filter.stats.warnings():
            context.warn(line)
    if not context.settings.get("smoke"):
        _check_routes(stage, index)
    for line in audit.warnings():
        context.warn(line)
    mixed, validation = _split(context, index)
    train = [example for rows in mixed for example in rows]
    write_split(context.out, train, validation)
    by_source = group_shares((index.origins[example], index.tokens[example]) for example in train)
    for number, source in enumerate(stage.data):
        got = by_source[number]["token_share"]
        if source.token_share and abs(got / source.token_share - 1) > 0.2:
            context.warn(f"The rows of {source.label} are too long to make up its token_share. They make up {got:.0%}.")
    counts = {"rewards": index.rewarded, "labels" if stage.rows == "feedback" else "teachers": index.labelled}
    return {name: dict(counted) for name, counted in counts.items() if counted} | {
        "train": len(train),
        "validation": len(validation),
        "sources": [row_filter.stats.summary() | by_source[number] for number, row_filter in enumerate(filters)],
        "languages": group_shares((index.languages[example], index.tokens[example]) for example in train),
    }
