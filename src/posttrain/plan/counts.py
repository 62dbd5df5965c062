"""Estimate the size of each source before it is fetched, and refuse a mix that repeats rows too often."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from posttrain.data import toy
from posttrain.data.formats.json_rows import SUFFIXES as JSON
from posttrain.data.formats.text_tables import SUFFIXES as TABLES
from posttrain.data.read import find_files, read_local
from posttrain.data.row_filter import RowFilter, matches_where
from posttrain.recipe.common import RowKind
from posttrain.recipe.source import DOCUMENT_ROWS, Source
from posttrain.recipe.stages import Stage
from posttrain.utils.errors import InputError

# A plan answers within a second, so it counts the rows of small files only.
COUNT_BELOW = 8 * 2**20
BYTES_PER_TOKEN = 4
# A source that an epoch repeats less often than this is exempt: its rows repeat only as the stage's length asks.
MIN_REPEATS = 2
PUBLISHED_ROWS = {
    ("allenai/Dolci-Instruct-SFT", None): 2_152_112,
    ("allenai/Dolci-Instruct-SFT-Tool-Use", None): 227_579,
    ("allenai/Dolci-Think-SFT-7B", None): 2_270_000,
    ("allenai/Dolci-Instruct-DPO", None): 259_922,
    ("allenai/coconot", "original"): 11_477,
    ("allenai/coconot", "pref"): 927,
    ("zai-org/LongAlign-10k", None): 9_900,
}


def count_rows(source: Source, kind: RowKind) -> int | None:
    """Return an upper bound on a source's rows, if that is quick to find. Data of the wrong kind is refused."""
    if source.documents:
        return source.limit or DOCUMENT_ROWS
    if source.stage:
        return None
    if source.generated:
        return min(-(-toy.SETS[source.generated][0] // source.every), source.limit or 2**32)
    if not (paths := _text_files(source)) or _size(paths) > COUNT_BELOW:
        return source.limit
    rows, row_filter = list(read_local(source)), RowFilter(source, kind, lambda row, columns: True)
    if not any(row_filter.kept(rows)):
        row_filter.stats.check(max_dropped=1)
    return min(sum(matches_where(source.where, row.value) for row in rows), source.limit or 2**32)


def published_rows(source: Source) -> int:
    """Return the rows, before `where`, of a Hub data set that a shipped recipe uses, and otherwise 0."""
    return PUBLISHED_ROWS.get((source.hub or "", source.config), 0) // source.every


def is_uncounted(source: Source) -> bool:
    """Return whether a source's size is unknown, as for Parquet, a workbook or most Hub data sets."""
    return bool(source.path or source.hub or source.stage) and not (
        source.limit or published_rows(source) or _text_files(source)
    )


def _estimate_rows(source: Source, counted: int | None) -> int:
    """Return the likely number of rows, or 0 if it is unknown. `counted` is the result of `count_rows`."""
    whole = published_rows(source) or _estimate_lines(source) // source.every
    return min(filter(None, [counted, 0 if _selects(source) else whole]), default=0)


def _estimate_tokens(source: Source, rows: int, per_row: int) -> float:
    """Estimate tokens from the files' size if all rows are used. Examples made from documents count as 0."""
    if (paths := _text_files(source)) and not (source.where or source.limit):
        return _size(paths) / source.every / BYTES_PER_TOKEN
    return 0 if source.documents else rows * per_row


def _selects(source: Source) -> bool:
    """Return whether `where` may keep few rows. A condition that only excludes usually keeps most."""
    return any(each.dump(exclude_none=True).keys() - {"not", "not_matches"} for each in source.where.values())


def _text_files(source: Source) -> list[Path]:
    paths = find_files(source.path, source.split) if source.path else []
    return paths if all(path.suffix.lower() in (*JSON, *TABLES) for path in paths) else []


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _estimate_lines(source: Source) -> int:
    """Estimate the lines of JSON Lines files that are too large to count, from the start of the first."""
    paths = _text_files(source)
    if _size(paths) <= COUNT_BELOW or any(path.suffix.lower() != ".jsonl" for path in paths):
        return 0
    with paths[0].open("rb") as file:
        start = file.read(COUNT_BELOW)
    return _size(paths) * start.count(b"\n") // max(1, len(start))


def check_planned_repeats(name: str, stage: Stage, counts: list[int | None]) -> None:
    """Check the repeats from `count_rows`. A source of unknown size counts as empty, which understates them."""
    if not any(source.weight or source.token_share for source in stage.data):
        return
    rows = [_estimate_rows(source, count) for source, count in zip(stage.data, counts, strict=True)]
    drawn = list(_rows_per_epoch(stage.data, rows, stage.row_tokens))
    for source, own, used in zip(stage.data, rows, drawn, strict=True):
        if own:
            _check_repeats(name, stage, source, own, used, sum(drawn))


def check_prepared_repeats(name: str, stage: Stage, prepared: dict[str, Any]) -> None:
    for source, counted in zip(stage.data, prepared["sources"], strict=True):
        _check_repeats(name, stage, source, counted["kept"], counted["examples"], prepared["train"])


def _rows_per_epoch(data: list[Source], rows: list[int], per_row: int) -> Iterator[float]:
    """Yield the rows that an epoch takes from each source, as `prepare` mixes them."""
    tokens = [_estimate_tokens(source, count, per_row) for source, count in zip(data, rows, strict=True)]
    mixed = [place for place, source in enumerate(data) if not source.token_share]
    total, weights = sum(rows[place] for place in mixed), sum(source.weight or 0 for source in data)
    whole = sum(tokens[place] for place in mixed) / (1 - sum(source.token_share or 0 for source in data))
    for source, count, size in zip(data, rows, tokens, strict=True):
        if source.token_share:
            yield count * whole * source.token_share / size if size else 0
        else:
            yield total * source.weight / weights if source.weight else count


def _check_repeats(name: str, stage: Stage, source: Source, rows: int, drawn: float, epoch: float) -> None:
    """Limit the repeats over the whole stage, since a smaller mix in as many updates repeats a row as often."""
    if (repeats := drawn / rows) < MIN_REPEATS:
        return
    in_all = repeats * (stage.steps * stage.batch_size / epoch if stage.steps else stage.epochs or 1)
    if round(in_all) > stage.max_repeats:
        key = "token_share" if source.token_share else "weight"
        length = f"{stage.steps:,} updates" if stage.steps else f"{stage.epochs or 1:g} epochs"
        whole = "" if (stage.steps or stage.epochs or 1) == 1 else f", and {in_all:,.0f} times in the stage's {length}"
        fewer = "lower `steps`" if stage.steps else "take fewer of the other rows with `every`"
        raise InputError(
            f"stages.{name}: by its {key}, each of the {rows:,} rows of {source.label} would train about "
            f"{repeats:,.0f} times an epoch{whole}. The model would learn them by heart. Lower its {key}, {fewer}, "
            f"or raise max_repeats from {stage.max_repeats} if you mean it."
        )
