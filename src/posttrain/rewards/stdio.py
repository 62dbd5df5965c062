"""Turn a program that reads its input and prints its output, and its test cases, into a function and its tests."""

from typing import Any

from posttrain.utils.errors import RowError

RUN = "run_program"
# This runs on the reply's side, which thus sees each input, and no expected output.
_RUNNER = """
import io, sys
def {run}(text):
    given, printed = io.TextIOWrapper(io.BytesIO(text.encode())), io.TextIOWrapper(io.BytesIO(), write_through=True)
    def reopen(file, mode="r", *_, **__):
        stream = {{0: given, 1: printed, "/dev/stdin": given, "/dev/stdout": printed}}[file]
        return stream.buffer if "b" in mode else stream
    sys.stdin, sys.stdout = given, printed
    printed.buffer.close = given.buffer.close = lambda: None
    try:
        exec({source!r}, {{"__name__": "__main__", "exit": sys.exit, "quit": sys.exit, "open": reopen}})
    except SystemExit as end:
        if end.code:
            raise RuntimeError from None
    for thread in sys.modules["threading"].enumerate()[1:]:
        thread.daemon or thread.join()
    return printed.buffer.getvalue().decode()
"""
_TESTS = """
from decimal import Decimal
def same(one, other):
    try:
        if one == other or "." not in one + other:
            return one == other
        rounded = len(other.partition(".")[2]) >= 6
        return abs(Decimal(one) - Decimal(other)) <= rounded * Decimal("1e-6") * max(1, abs(Decimal(other)))
    except ArithmeticError:
        return False
for given, expected in {cases!r}:
    printed, wanted = ([line.split() for line in text.strip().splitlines()] for text in (str({run}(given)), expected))
    assert list(map(len, printed)) == list(map(len, wanted))
    assert all(same(one, other) for pair in zip(printed, wanted) for one, other in zip(*pair))
"""


def as_function(program: str) -> str:
    return _RUNNER.format(run=RUN, source=program)


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise RowError("a test case needs an `input` and an `output`, both as text")
    return "\n".join(lines)


def _spaced(text: str) -> str:
    return f" {' '.join(text.replace('`', ' ').split())} "


def as_tests(cases: list[dict[str, Any]], prompt: str) -> str:
    pairs = [(_text(case.get("input")), _text(case.get("output"))) for case in cases]
    if len(pairs) > 1 and len({tuple(output.split()) for _, output in pairs}) == 1:
        raise RowError("all test cases expect the same output, so a program that only prints it would pass")
    if not any(output.strip() for _, output in pairs):
        raise RowError("the test case expects no output, so any program would pass")
    shown = _spaced(prompt)
    if all(_spaced(text) in shown for pair in pairs for text in pair if text.strip()):
        raise RowError("the prompt shows every test case, so a program that only prints their outputs would pass")
    return _TESTS.format(run=RUN, cases=pairs)
