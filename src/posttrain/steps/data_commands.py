"""These functions try a data file outside a run, for `posttrain data` and `posttrain score`."""

import json
import sys
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import TypeAdapter

from posttrain.chat.parsing import Reply
from posttrain.data.decontamination import fingerprint, read_ids
from posttrain.data.drops import DropStats
from posttrain.data.examples import group_shares
from posttrain.data.language import language_of
from posttrain.data.layouts import reward_fields, stated_language
from posttrain.data.normalise import Conventions, Row, all_messages, kind_of, normalise
from posttrain.data.raw import TOO_DEEP, RawRow
from posttrain.data.read import read_local
from posttrain.data.row_filter import (
    MISSING,
    Columns,
    RowFilter,
    RowOutcome,
    cell,
    map_columns,
    matches_where,
    with_conventions,
)
from posttrain.data.values import LINE_BREAKS, as_fields, as_text, maybe_messages
from posttrain.recipe.common import RowKind, as_list
from posttrain.recipe.rewards import Rewards
from posttrain.recipe.source import PROMPT_COLUMNS, Source
from posttrain.redaction.secrets import MASK, redactor
from posttrain.rewards.base import Group
from posttrain.rewards.scorer import Scorer
from posttrain.utils.errors import InputError, RowError
from posttrain.utils.processes import parallel_map

if TYPE_CHECKING:
    from posttrain.chat.render import Renderer

SHOWN_CHARACTERS = 1200
# A user's own reward is tried with lazy replies on this many rows.
AUDITED = 32
REPLY_COLUMNS = ("completion", "response", "output", "reply")
NO_REPLY = "no `completion`"
GROUPS_AT_ONCE = 256
RowAndReply = tuple[Row, Reply]


class Measured(NamedTuple):
    row: Row
    length: int = 0
    learned: int = 0
    language: str = ""


def show_data(
    source: dict[str, Any],
    kind: RowKind | None,
    dump: bool,
    model: str | None,
    max_length: int | None,
    max_dropped: float,
    rewards: list[Any],
) -> None:
    """Print what a stage would make of a source."""
    origin = Source.model_validate(source)
    scorer = Scorer(TypeAdapter(Rewards).validate_python(rewards)) if rewards else None
    renderer = _renderer(model) if model or not dump else None
    rows = read_local(origin)
    first = list(islice(rows, 1))
    kind = kind or ("preference" if origin.columns.get("chosen") else kind_of(first[0].value if first else None))

    def measure(row: Row, columns: Columns) -> Measured:
        row.pop("solution", None)
        row = scorer.route(row, columns) if scorer else row
        if renderer is None:
            return Measured(row)
        from posttrain.data.examples import tokenise

        example = tokenise(row, renderer, max_length)
        learned = sum(sum(sequence.mask) for sequence in example.sequences)
        return Measured(row, example.length, learned, stated_language(columns) or language_of(row) or "unknown")

    held = origin.held_out
    ids = read_ids(Path(held), held) if isinstance(held, str) else set(held or [])
    row_filter = RowFilter(origin, kind, measure, ids)
    kept = row_filter.kept_outcomes(chain(first, rows), parallel_map if renderer else map)
    audited = list(islice(kept, AUDITED if scorer else 0))
    kept = chain(audited, kept)
    if dump or renderer is None:
        _dump(kept)
    else:
        _summarise(kept, row_filter, renderer, "tokens" if model else "bytes, since no --model is given")
    sys.stdout.flush()
    notes = sys.stderr if dump else sys.stdout
    # An ignored column may be the very reason why the check fails.
    warnings = scorer.warnings([each.value.row for each in audited]) if scorer else []
    for line in row_filter.stats.ignored_lines() + warnings:
        print(line, file=notes, flush=True)
    row_filter.stats.check(max_dropped)
    for line in row_filter.stats.left_out_lines() + row_filter.stats.dropped_lines():
        print(line, file=notes)


def _dump(kept: Iterator[RowOutcome]) -> None:
    hidden, changed = redactor(results=True), []
    for outcome in kept:
        line = json.dumps(outcome.value.row, ensure_ascii=False).translate(LINE_BREAKS)
        changed += [outcome.place] if (shown := hidden(line)) != line else []
        sys.stdout.buffer.write(shown.encode() + b"\n")
    if changed:
        what = f"{len(changed)} rows hold a secret of your environment, which is written as {MASK}"
        print(f"{what}. The first: {changed[0]}", file=sys.stderr)


def _renderer(model: str | None) -> "Renderer":
    from huggingface_hub import snapshot_download
    from transformers import logging

    from posttrain.chat.render import Renderer
    from posttrain.model.tiny import make_tokenizer
    from posttrain.sizing.dims import SIDE_FILES

    logging.set_verbosity_error()
    if model is None:
        return Renderer(Path(__file__).parent, make_tokenizer([]))
    if model.startswith("/"):
        return Renderer(Path(model))
    hub, _, revision = model.partition("@")
    try:
        return Renderer(Path(snapshot_download(hub, revision=revision or None, allow_patterns=list(SIDE_FILES))))
    except (OSError, ValueError) as error:
        raise InputError(f"--model: the Hub did not give {model}: {str(error).strip().splitlines()[0]}") from None


def _summarise(kept: Iterator[RowOutcome], row_filter: RowFilter[Measured], renderer: "Renderer", unit: str) -> None:
    lengths, languages, seen, repeats, sample = [], [], set(), [], None
    learned = calling = reasoning = 0
    for place, (row, length, own, language), _ in kept:
        sample = sample or (place, row)
        lengths.append(length)
        languages.append(sys.intern(language))
        learned += own
        calling += any("tool_calls" in message for message in all_messages(row))
        reasoning += any("reasoning_content" in message for message in all_messages(row))
        repeats += [place] if (key := fingerprint(row)) in seen else []
        seen.add(key)
    if sample is None:
        return
    print(f"{row_filter.source.label}: {len(lengths)} of {row_filter.stats.read} rows are usable as {row_filter.kind}.")
    print(f"{calling} hold tool calls, and {reasoning} reasoning.")
    if repeats:
        print(f"{len(repeats)} are duplicates, which a stage removes. The first: {repeats[0]}")
    by_language = list(group_shares(zip(languages, lengths, strict=True)).items())[:8]
    print("Languages:", ", ".join(f"{code} {entry['row_share']:.1%}" for code, entry in by_language))
    lengths.sort()
    marks = {"shortest": 0, "median": 0.5, "99th percentile": 0.99, "longest": 1}
    quantiles = ", ".join(f"{name} {lengths[round(at * (len(lengths) - 1))]}" for name, at in marks.items())
    print(f"Lengths in {unit}: {quantiles}")
    print(f"In all {sum(lengths)}, and loss falls on {learned}.\n\n{sample[0]}, with loss on what is between ⟦ and ⟧:")
    _show(sample[1], renderer)


def _show(row: Row, renderer: "Renderer") -> None:
    from posttrain.data.examples import tokenise

    for sequence in tokenise(row, renderer, None).sequences[:4]:
        for learned, run in groupby(zip(sequence.ids, sequence.mask, strict=True), lambda pair: pair[1]):
            ids, end, half = [id for id, _ in run], 2 * SHOWN_CHARACTERS, SHOWN_CHARACTERS // 2
            # Only the ends are shown, and decoding all of a long row takes much memory.
            text = renderer.encoder.decode(ids if len(ids) <= 2 * end else ids[:end] + ids[-end:])
            text = f"{text[:half]} … {text[-half:]}" if len(text) > SHOWN_CHARACTERS else text
            text = "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)
            print(f"⟦{text}⟧" if learned else text, end="")
        print("\n")
    rendered = ("messages", "text", "prompt", "completion", "chosen", "rejected", "tools")
    if extras := {key: value for key, value in row.items() if key not in rendered}:
        print(json.dumps(extras)[:SHOWN_CHARACTERS])


def score(source: dict[str, Any], rewards: list[Any]) -> None:
    """Print the scores that training's rewards give to a file's replies."""
    origin, scorer = Source.model_validate(source), Scorer(TypeAdapter(Rewards).validate_python(rewards))
    scorer.connect()
    drops, unscored = DropStats(origin.label), 0
    # Neighbours that answer one prompt are a group, which a ranking judge compares.
    runs = (list(run) for _, run in groupby(_pairs(origin, scorer, drops), lambda pair: pair and pair[0]))
    while batch := list(islice(runs, GROUPS_AT_ONCE)):
        groups = [Group(run[0][0], [pair[1] for pair in run if pair]) for run in batch if run[0]]
        scored = iter(scorer.score(groups))
        for run in batch:
            totals = [verdict.total for verdict in next(scored)] if run[0] else [None] * len(run)
            unscored += totals.count(None)
            print(*(json.dumps({"score": total}) for total in totals), sep="\n", flush=True)
    if not drops.kept and all(reason.startswith("no ") or "JSON" in reason for reason in drops.counts):
        drops.check(max_dropped=1)
    if unscored:
        print(f"{unscored} of {drops.read} rows got no verdict. {scorer.reasons()}", file=sys.stderr)
        for reason, count in drops.counts.most_common(10):
            print(f"  {count} cannot be scored: {reason}. The first: {drops.first[reason]}", file=sys.stderr)


def _pairs(source: Source, scorer: Scorer, drops: DropStats) -> Iterator[RowAndReply | None]:
    """Yield each row with its reply, or None if it cannot be scored, so that the output has a line for every row."""
    rows = (row for row in read_local(source) if row.fault or matches_where(source.where, row.value))
    for row, conventions in islice(with_conventions(rows, source, heed_labels=False), source.limit):
        drops.read += 1
        try:
            yield _pair(row, conventions, source, scorer)
        except (RowError, RecursionError) as error:
            drops.drop(str(error) if isinstance(error, RowError) else TOO_DEEP, row.place)
            yield None


def _pair(raw: RawRow, conventions: Conventions, source: Source, scorer: Scorer) -> RowAndReply:
    if raw.fault:
        raise RowError(raw.fault)
    # Unlike in training data, a row may have both a reply and an answer.
    mapped = next((column for field in REPLY_COLUMNS if (column := source.columns.get(field))), None)
    given = as_fields(raw.value, "the row")
    name = mapped or next((key for key in REPLY_COLUMNS if key in map(str.lower, map(str.strip, raw.value))), None)
    if name is None:
        raise RowError(NO_REPLY)
    others = {field: column for field, column in source.columns.items() if field not in REPLY_COLUMNS}
    columns = map_columns(given, source.model_copy(update={"columns": others})).without({*REPLY_COLUMNS, name.lower()})
    return scorer.route(_row(columns, conventions), columns, audit=False), _reply(cell(given, name))


def _row(columns: Columns, conventions: Conventions) -> Row:
    """Normalise a row. It may lack a prompt, since most rewards need none."""
    if any(columns.get(key) for key in PROMPT_COLUMNS):
        return normalise(columns, "prompts", conventions)
    return {"prompt": []} | reward_fields(columns)


def _reply(written: Any) -> Reply:
    last = as_list(maybe_messages(written) or "")[-1] if written != 0 else written
    said = as_fields(last, "the completion").get("content", "") if isinstance(last, dict) else last
    return Reply.of("" if said is MISSING else as_text(said))
