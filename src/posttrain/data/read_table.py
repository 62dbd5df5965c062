"""CSV and TSV, as people and spreadsheets save them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from posttrain.data.raw import MAX_CHARACTERS, TOO_LARGE, RawRow, lines
from posttrain.errors import InputError
from posttrain.recipe.source import FIELDS

HEADER_WITHIN = 30
Record = tuple[int, list[str]]
"""The line on which a record begins, and its cells."""


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]
    first_line: int
    """Where the data begins."""
    spaced: bool = False
    """Whether a space follows each delimiter."""


def column_name(cell: str) -> str:
    return re.sub(r"\s+", "_", cell.strip().lower())


def read_table_rows(reopen: Callable[[], TextIO], label: str, tabs: bool, mapped: Collection[str]) -> Iterator[RawRow]:
    """`mapped` are the columns that the source names, which help to find the header."""
    csv.field_size_limit(MAX_CHARACTERS)
    with reopen() as file:
        start = list(islice(_lines(file, label), 200))
    if (layout := _layout(start, "\t,;|" if tabs else ",;\t|", {column_name(name) for name in mapped})) is None:
        return
    if twice := [name for name, count in Counter(layout.names).items() if name and count > 1]:
        raise InputError(f"{label}, line {layout.first_line - 1}: two columns are named '{twice[0]}'. Rename one.")
    with reopen() as file:
        body = islice(_lines(file, label), layout.first_line - 1, None)
        for number, cells in _records(body, layout.delimiter, label, layout.spaced):
            place = f"{label}, line {number}"
            if any(cell.strip() for cell in cells[len(layout.names) :]):
                yield RawRow(place, None, f"more cells than columns: quote any text that holds {layout.delimiter!r}")
            elif not _repeats(cells, layout.names):
                pairs = zip(layout.names, cells, strict=False)
                yield RawRow(place, {name: cell if cell.strip() else None for name, cell in pairs if name})


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Files joined with `cat` keep their headers."""
    return all(len(cell) < 200 and column_name(cell) == name for cell, name in zip(cells, names, strict=False))


def _lines(file: TextIO, label: str) -> Iterator[tuple[int, str]]:
    for number, line in lines(file, label):
        if line is None:
            raise InputError(f"{label}, line {number} is {TOO_LARGE}, the limit for a row.")
        yield number, line


def _records(numbered: Iterator[tuple[int, str]], delimiter: str, label: str, spaced: bool = False) -> Iterator[Record]:
    """Empty ones are left out."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def next_line() -> str | None:
        if line := again.popleft() if again else next(numbered, None):
            taken.append(line)
        return line[1] if line else None

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=spaced, strict=True))
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t":
                cause = f"a cell is {TOO_LARGE}" if "limit" in str(error) else "a quote is not closed or not doubled"
                raise InputError(f"{label}, line {taken[0][0]}: {cause}.") from None
            # Many programs write tab-separated text without quoting, so there a quote is text.
            cells = taken[0][1].rstrip("\n").split("\t")
            again.extendleft(reversed(taken[1:]))
        if any(cell.strip() for cell in cells):
            yield taken[0][0], cells


def _layout(start: list[tuple[int, str]], delimiters: str, mapped: set[str]) -> Layout | None:
    """The header is the row that names most of the columns that we look for. A title may stand above it."""
    start = [(number, "\n" if re.fullmatch(r"\"?sep=.\"?\n", line) else line) for number, line in start]
    tables = {delimiter: _opening(start, delimiter) for delimiter in delimiters}
    wanted = {*FIELDS, *(name.partition(".")[0] for name in mapped)}
    headers = [
        (len(wanted & set(map(column_name, cells))), -number, delimiter, cells)
        for delimiter, records in tables.items()
        for index, (number, cells) in enumerate(records)
        if _could_be_header(cells, [above for _, above in records[:index]])
    ]
    named, line, delimiter, cells = max(headers, key=lambda header: header[:2], default=(0, 0, "", []))
    if not named or (mapped and all(name.isdecimal() for name in mapped) and not mapped <= set(cells)):
        delimiter = max(tables, key=lambda each: _regularity(tables[each]))
        if not (records := tables[delimiter]):
            return Layout(delimiter, [], 1) if any(line.strip() for _, line in start) else None
        width = Counter(len(cells) for _, cells in records).most_common(1)[0][0]
        first, cells = next((record for record in records if _filled(record[1]) == width), records[0])
        if not named and _is_data(cells, mapped):
            numbers = [str(number) for number in range(1, width + 1)]
            return Layout(delimiter, ["question", "answer"] if width == 2 and not mapped else numbers, first)
        line = -first
        if named:
            return Layout(delimiter, [str(number) for number in range(1, width + 1)], first + 1)
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    names = [column_name(cell.strip().strip('"')) for cell in cells]
    return Layout(delimiter, names, 1 - line + sum(cell.count("\n") for cell in cells), spaced)


def _opening(start: list[tuple[int, str]], delimiter: str) -> list[Record]:
    records: list[Record] = []
    with suppress(InputError):
        records.extend(islice(_records(iter(start), delimiter, ""), HEADER_WITHIN))
    return records


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _could_be_header(cells: list[str], above: list[list[str]]) -> bool:
    """A row of data may hold the word "text" too, but then it has rows as full as itself above it."""
    return _filled(cells) > 2 or sum(_filled(row) >= _filled(cells) for row in above) <= (_filled(cells) > 1) * 3


def _regularity(records: list[Record]) -> int:
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    return max(widths.values(), default=0)


def _is_data(cells: list[str], mapped: set[str]) -> bool:
    if mapped:
        return all(name.isdecimal() for name in mapped)
    return any(len(cell) > 40 or re.fullmatch(r"\s*-?[\d.,]+\s*", cell) for cell in cells)
