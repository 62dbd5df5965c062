"""Comparing expressions through math-verify. This may take any time, so it runs in the sandbox."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

# It warns that its own time limits, which are signals, are off.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its list of units would take the variables from 3ab.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))
_PYTHON = {
    r"^(-?[\d.]+)[eE]([-+]?\d+)$": r"\1\\times10^{\2}",
    r"(?<!\\)sqrt\(([^()]*)\)": r"\\sqrt{\1}",
    r"√\(?([\w.]+)\)?": r"\\sqrt{\1}",
    r"(?<![\\a-z])pi\b|π": r"\\pi ",
}


def _parsed(written: str) -> Any:
    for pattern, latex in _PYTHON.items():
        written = re.sub(pattern, latex, written)
    written = re.sub(r"(?:\^|\*\*)(-?\d+)", r"^{\1}", written)
    written = re.sub(r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", written)
    written = re.sub(r"(?<=[^\s,=])\s*\\(?:text|mbox|mathrm)\{\s[^{}]*\}(?:\^\{?\d\}?)?$", "", written)  # A unit
    options = {"fallback_mode": "no_fallback", "parsing_timeout": None, "raise_on_error": True}
    found = parse(f"\\boxed{{{written}}}", [_LATEX], **options)
    return found[0] if found else None


def _is_huge(expression: Any) -> bool:
    """Whether it has a power or factorial of millions of digits. The innermost is looked at first."""
    for part in sympy.postorder_traversal(expression):
        size = part.exp if isinstance(part, sympy.Pow) else part.args[0] if isinstance(part, sympy.factorial) else None
        if size is not None and size.is_number and size.is_finite and abs(size.evalf(5)) > 1e6:
            return True
    return False


def _close(expected: Any, given: Any) -> bool:
    """math-verify rounds, and so takes any two tiny numbers for equal."""
    if not all(isinstance(each, sympy.Expr) and each.is_number and each.is_finite for each in (expected, given)):
        return True
    if expected.has(sympy.UnevaluatedExpr) or given.has(sympy.UnevaluatedExpr):
        return True  # A percentage, which it also lets stand for the bare number.
    one, other = expected.doit().evalf(30), given.doit().evalf(30)
    return bool(
        abs(one - other) <= 1e-5 * max(abs(one), abs(other))
        or (0 in (expected.doit(), given.doit()) and abs(one - other) < 1e-100)
    )


def _equal(expected: Any, given: Any) -> bool:
    if expected is None or given is None:
        return False
    if _is_huge(expected) or _is_huge(given):
        return bool(expected == given)
    return bool(verify(expected, given, timeout_seconds=None, raise_on_error=True)) and _close(expected, given)


def comparer() -> Callable[[list[str], list[str]], bool]:
    _equal(_parsed(r"\sqrt{4}"), _parsed("x"))  # The parser is built at its first use.
    return lambda answers, given: any(_equal(_parsed(one), _parsed(other)) for one in answers for other in given)


def reader() -> Callable[[list[str]], bool]:
    _parsed(r"\sqrt{4}")
    return lambda answers: any(_parsed(answer) is not None for answer in answers)
