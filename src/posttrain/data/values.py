"""Convert the values of a row, however its file spells them, and track which columns were read."""

import ast
import json
import math
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from posttrain.utils.errors import RowError

COLUMN, FIELD = "column", "message field"
# Some programs take these for the end of a line, so JSON Lines are written with them escaped.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_JSON_WORDS = {"true": True, "false": False, "null": None}
# A spreadsheet writes booleans in its own language.
BOOLEANS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar", "sant", "tosi", "prawda"), True),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar", "falskt", "epätosi", "fałsz"), False),
}
_FLAGS = {
    **BOOLEANS,
    **dict.fromkeys(("t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("f", "no", "n", "off", "0", "0.0"), False),
}
# Python's parser takes far more memory than the text.
MAX_LITERAL = 1_000_000
# This matches a whole cell that holds messages, as JSON or as pandas writes it.
_MESSAGES = re.compile(
    r"""\s*+\[?\s*+\{\s*+(["'])(role|content|from|value|parts)\1\s*:.*[}\]]\s*""", re.DOTALL | re.IGNORECASE
)
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"}, {"role", "parts"})
_AMOUNT = re.compile(r"([-+]?)[$€£¥]? ?(\d[\d.,'’ ]{0,60}?)([eE][-+]?\d+)? ?([$€£¥%]?)")
# One notation has a decimal point and one a decimal comma. Either may group its digits, also in the Indian way.
_NOTATIONS = [
    re.compile(rf"(?P<whole>\d+|[1-9]\d{{0,2}}(?:[{apart}'’ ]\d\d\d?)*[{apart}'’ ]\d{{3}})(?:[{point}](?P<part>\d+))?")
    for point, apart in (".,", ",.")
]


class TrackedColumns(dict[str, Any]):
    """This records each name that a reader, reward or tool looks up, so that the others can be reported as ignored."""

    def __init__(self, filled: dict[str, Any], origin: "TrackedColumns | None" = None) -> None:
        super().__init__(filled)
        self.asked: set[str] = set() if origin is None else origin.asked
        self.mapped: set[str] = set() if origin is None else origin.mapped
        """The source's `columns` gives these a purpose, so nothing more is inferred from their names."""
        self.ignored: set[tuple[str, str]] = set() if origin is None else origin.ignored
        """This holds what else was skipped, each as `COLUMN` or `FIELD` with its name."""

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return super().get(name, default)

    def __contains__(self, name: object) -> bool:
        self.asked.add(str(name))
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        # Where this is defined, `dict(columns)` looks up each name instead of copying the table.
        return super().__iter__()

    def __or__(self, more: dict[str, Any]) -> "TrackedColumns":  # type: ignore[override]
        return TrackedColumns(dict(self.items()) | more, self)

    def peek(self, name: str) -> Any:
        """Return a column's value without marking it as read."""
        return super().get(name)

    def filled(self, names: Collection[str]) -> list[str]:
        """Return those of the names that have a value, in their order, without marking them as read."""
        return [name for name in names if not is_empty(dict.get(self, name))]

    def without(self, names: Collection[str]) -> "TrackedColumns":
        return TrackedColumns({name: value for name, value in self.items() if name not in names}, self)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


class Written(float):
    """This keeps the spelling of a number that Python would print differently, such as 2.50."""

    spelling: str


def written_float(spelling: str) -> float:
    """Serve as `parse_float` for a JSON decoder."""
    if repr(number := float(spelling)) == spelling:
        return number
    written = Written(number)
    written.spelling = spelling
    return written


def as_fields(value: Any, what: str) -> dict[str, Any]:
    """Return an object's fields under lower-case names, without None and NaN, which pandas writes for empty."""
    if isinstance(value, TrackedColumns):
        return value
    if not isinstance(value, dict):
        raise RowError(f"{what} is not an object")
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None and item == item}


def as_columns(raw: Any) -> TrackedColumns:
    """Return a raw row's filled columns. A row that is a bare list holds messages."""
    filled = as_fields({"messages": raw} if isinstance(raw, list) else raw, "the row")
    return filled if isinstance(filled, TrackedColumns) else TrackedColumns(filled)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Written):
        return value.spelling
    if type(value) not in (int, float, Decimal) or (isinstance(value, float) and not math.isfinite(value)):
        raise RowError("a text field is missing or holds something else")
    # Spreadsheets and pandas write 12 as 12.0.
    if value == int(value) and abs(value) < 1e15:
        return str(int(value))
    # Python writes 0.00001 as 1e-05, which few people do.
    return format(Decimal(str(value)), "f") if 1e-10 <= abs(value) < 1e21 else str(value)


def as_word(value: Any) -> str:
    """Return a text, number or boolean as a short lower-case key to look up. Any other value gives an empty one."""
    return str(value)[:100].strip().lower() if isinstance(value, str | int | float | Decimal) else ""


def as_flag(value: Any) -> bool | None:
    """Return the boolean that the value spells, or None."""
    return _FLAGS.get(as_word(value))


def parse_literal(written: str) -> Any:
    """Parse JSON, a Python literal or a mixture of the two, evaluating nothing. Raise ValueError if that fails."""
    try:
        return json.loads(written, strict=False, parse_float=written_float)
    except ValueError:
        if len(written) > MAX_LITERAL:
            raise
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal_value(ast.parse(written.strip(), mode="eval").body)
    except (SyntaxError, MemoryError, TypeError) as error:
        raise ValueError(error) from None


def _literal_value(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Name) and node.id in _JSON_WORDS:
        return _JSON_WORDS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(_literal_value(key)): _literal_value(item) for key, item in pairs}
    value = ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp) else ...
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as two halves.
    if value is not None and not isinstance(value, int | float):
        raise ValueError("not a literal")
    return value


def from_json(value: Any, what: str) -> Any:
    """Parse a list or object that the file holds as a string. Any other value is returned as it is."""
    try:
        return parse_literal(value.strip() or "null") if isinstance(value, str) else value
    except ValueError:
        raise RowError(f"{what} are not valid JSON") from None


def maybe_messages(value: Any) -> Any:
    """Parse a table's cell if it holds messages, and otherwise returns it as it is."""
    if isinstance(value, str) and _MESSAGES.fullmatch(value):
        try:
            found = parse_literal(value)
        except ValueError:
            return value
        items = found if isinstance(found, list) else [found]
        keys = [{key.lower() for key in item} if isinstance(item, dict) else set() for item in items]
        if all(any(pair <= each for pair in _MESSAGE_KEYS) for each in keys):
            return found
    return value


def depth_exceeds(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def possible_numbers(cell: Any) -> list[float]:
    """Return the numbers that a cell may stand for: two for `1,250` or `45%`. A lone point is a decimal point."""
    if not isinstance(cell, str):
        return [float(cell) if isinstance(cell, Decimal) else cell] if isinstance(cell, int | float | Decimal) else []
    written = " ".join(cell.split()).replace("−", "-")
    with suppress(ValueError):
        return [int(written) if written.lstrip("-").isdecimal() else float(written)]
    if not (amount := _AMOUNT.fullmatch(written)):
        return []
    sign, digits, exponent, unit = amount.groups("")
    parsed = [found for notation in _NOTATIONS if (found := notation.fullmatch(digits))]
    plain = ["".join(filter(str.isdecimal, found["whole"])) + "." + (found["part"] or "0") for found in parsed]
    numbers = [float(sign + each + exponent) for each in plain]
    return sorted({*numbers, *(number / 100 for number in numbers if unit == "%")})
