"""Tool calls written as `name(argument=value, ...)`, as in the Dolci data. They are parsed, never evaluated.

Python's own parser would refuse many: names hold hyphens, and arguments are called `from` or `class`.
"""

import re
from typing import Any

from posttrain.data.values import literal
from posttrain.errors import RowError

MALFORMED = "a call in `function_calls` is not name(argument=literal, ...)"
_OPENING = re.compile(r"[\s,;]*+([^\W\d][\w.:/ -]*+)\(")
_ARGUMENT = re.compile(r"\s*+([^\s=,()'\"]++)\s*+=(?!=)")
_PIECE = re.compile(
    r"'''(?:\\.|(?!''').)*+'''|\"\"\"(?:\\.|(?!\"\"\").)*+\"\"\"|'(?:\\.|[^'\\])*+'|\"(?:\\.|[^\"\\])*+\""
    r"|[^\"'()\[\]{},]++|.",
    re.DOTALL,
)
_CLOSING = re.compile(r"\s*+\)")


def parse_calls(written: str) -> list[dict[str, Any]]:
    written = written.strip()
    if written.startswith("[") and written.endswith("]"):
        written = written[1:-1]
    written, at, calls = written.rstrip(" \n,;"), 0, []
    while at < len(written):
        if not (opening := _OPENING.match(written, at)):
            raise RowError(MALFORMED)
        arguments, at = _arguments(written, opening.end())
        calls.append({"name": opening[1].strip(), "arguments": arguments})
    return calls


def _arguments(written: str, at: int) -> tuple[dict[str, Any], int]:
    arguments: dict[str, Any] = {}
    while not (closing := _CLOSING.match(written, at)):
        if not (named := _ARGUMENT.match(written, at)) or named[1] in arguments:
            raise RowError(MALFORMED)
        end = _value_end(written, named.end())
        try:
            arguments[named[1]] = literal(written[named.end() : end])
        except ValueError:
            raise RowError(MALFORMED) from None
        at = end + (written[end] == ",")
    return arguments, closing.end()


def _value_end(written: str, at: int) -> int:
    depth = 0
    for piece in _PIECE.finditer(written, at):
        if depth == 0 and piece[0] in (",", ")"):
            return piece.start()
        if piece[0] in ("'", '"'):
            break
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
    raise RowError(MALFORMED)
