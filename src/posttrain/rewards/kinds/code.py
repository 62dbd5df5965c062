"""The `code` reward is 1 if the Python in a reply passes the row's tests, as in HumanEval, MBPP and Dolci."""

import ast
import builtins
import keyword
import re
import sys
import warnings
from collections.abc import Iterator
from textwrap import dedent, indent
from typing import Any

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row, last_question, questions
from posttrain.data.values import as_fields, from_json
from posttrain.recipe.common import as_list
from posttrain.recipe.rewards import Reward
from posttrain.rewards import stdio
from posttrain.rewards.base import Grader
from posttrain.rewards.confined import client
from posttrain.rewards.confined.execution import CodeTask, Parts
from posttrain.utils.errors import RowError

_ARGUMENT = "its argument"
_USUAL_VALUES = ("None", "True", "0", "[]")
"""The audit tries returning these if the tests do not show which values they expect."""
_TRIVIAL_VALUES = (*_USUAL_VALUES, "False", "0.0", "''", "()", "{}")
SOLUTION_COLUMNS = ("canonical_solution", "reference_solution", "solution", "code")
_EQUALITIES = ("assertEqual", "assertIs")
_FENCED = re.compile(r"```[ \t]*(\w*)[^\n`]*\n(.*?)(?:```[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
_DEFINED = re.compile(r"^(?:(?:async )?def |class |(?=\w+ *=))(\w+)", re.MULTILINE)
_MAY_DEFINE = re.compile(r"\b(?:def|class|import)\b|(?<![=!<>])=(?!=)")
_LISTED_TESTS = re.compile(r"""\[\s*(\{\s*["'](input|output)["']|["'].*\bassert\b)""", re.DOTALL)
_AFTER_BODY = re.compile(r"\n[^\s#]")


def _trivial_solutions(tests: ast.Module, names: list[str]) -> list[tuple[str, str]]:
    """Return do-nothing solutions for the audit. Each costs a run, so those that plainly fail are left out."""
    expected = list(_expectations(tests))
    values = {ast.unparse(value) for _, value in expected}
    candidates = _TRIVIAL_VALUES if values else _USUAL_VALUES
    returned = [value for value in candidates if all(_equal(value, each) for each in values)]
    if all(call.args and ast.dump(call.args[0]) == ast.dump(value) for call, value in expected):
        returned.append(_ARGUMENT)
    names = [name for name in names if name.isidentifier() and not keyword.iskeyword(name)]
    # MBPP has functions with a capital too.
    methods = {getattr(node, "attr", "") for node in ast.walk(tests)}.intersection(names)
    has_methods = any(not name.startswith(("assert", "TestCase")) for name in methods)
    classes = {name for name in names if has_methods and name[0].isupper()}
    return [(f"a function that only returns {value}", _trivial_solution(names, classes, value)) for value in returned]


def _equal(trivial: str, value: str) -> bool:
    return value in _TRIVIAL_VALUES and bool(ast.literal_eval(trivial) == ast.literal_eval(value))


def _expectations(tests: ast.Module) -> Iterator[tuple[ast.Call, ast.expr]]:
    """Yield each call that the tests compare with a literal, and that literal."""
    for node in ast.walk(tests):
        match node:
            case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right])):
                pass
            case ast.Call(func=ast.Attribute(attr=method), args=[left, right, *_]) if method in _EQUALITIES:
                pass
            case _:
                continue
        for call, value in ((left, right), (right, left)):
            written_out = not any(isinstance(each, ast.Name) for each in ast.walk(value))
            if isinstance(call, ast.Call) and written_out and getattr(call.func, "id", "") not in vars(builtins):
                yield call, value


def _trivial_solution(names: list[str], classes: set[str], value: str) -> str:
    """Define each of `names` as a function that returns `value`, and as a method of each of `classes`."""
    body = "next(iter(given), None)" if value == _ARGUMENT else value
    functions = "".join(f"def {name}(*given, **named): return {body}\n" for name in names)
    methods = "".join(f"    {name} = staticmethod({name})\n" for name in names)
    types = "".join(f"class {name}:\n{methods}    def __init__(*given, **named): pass\n" for name in sorted(classes))
    return f"```python\n{functions}{types}```"


def _code_blocks(text: str) -> list[str]:
    """Return the fenced Python blocks. A reply that was cut off may leave the last one open."""
    return [code for language, code in _FENCED.findall(text) if re.fullmatch(r"(py(thon)?3?)?", language.lower())]


def _extract_program(answer: str) -> str:
    """Return the last block that prints. One of example output may follow it, and one of usage."""
    printing = [code for code in _code_blocks(answer) if re.search(r"\b(print|write|writelines)\b", code)]
    return dedent([answer, *printing][-1])


def _extract_solution(answer: str, stub: str, names: set[str]) -> Parts:
    """Return the last block that defines one of `names`, as drafts come before it, or else a body for the stub."""
    bare, blocks = answer.partition("```")[0], _code_blocks(answer)
    continues = bool(stub and bare.strip()) and bare.lstrip("\r\n").startswith(("  ", "\t"))
    pieces = [] if continues else [bare.strip(), *map(dedent, blocks)]
    if whole := [code for code in pieces if names.intersection(_DEFINED.findall(code))]:
        return [[stub, f"{stub}\n    pass", ""], whole[-1:]]  # A prompt in prose is left out.
    body = bare if continues or not (blocks and blocks[0].strip()) else blocks[0]
    if not stub:
        return [[body.strip()]]
    # It may be indented as the prompt is, or not at all, or have lost only its first line's indent.
    bodies = [body] if continues else [indent(dedent(body), "    "), "    " + body.lstrip()]
    return [[f"{stub}\n{_AFTER_BODY.split(each)[0]}" for each in bodies]]


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _read_code(given: dict[str, Any], column: str) -> str:
    """Return a column's code, given as text or lines. Raise `RowError` for tests that no reply could pass."""
    value = given.get(column, "")
    listed = from_json(value, f"the lines of `{column}`") if str(value).lstrip().startswith("[") else value
    try:
        source = "\n".join(as_list(listed))
        nodes = list(ast.walk(_parse(source)))
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise RowError(f"`{column}` is not Python code") from None
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    if foreign := {name.partition(".")[0] for name in imported} - sys.stdlib_module_names:
        raise RowError(f"`{column}` imports {min(foreign)[:40]}, and tests have only the standard library")
    return source if len(nodes) > 1 else ""


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _can_fail(tests: str) -> bool:
    """Return whether the tests reach an assertion. One in a function or class that nothing names is not reached."""
    body = [node for node in _parse(tests).body if not _is_main_guard(node)]
    unused = {
        node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    }
    reached = [node for node in body if node not in unused.values() or getattr(node, "decorator_list", [])]
    for node in (each for statement in reached for each in ast.walk(statement)):
        name = getattr(node, "id", "") or getattr(node, "attr", "")
        if isinstance(node, ast.Assert | ast.Raise) or re.match("assert|(exit|globals)$", name):
            return True
        if name in unused:
            reached.append(unused.pop(name))
    return False


def _tests_in_answer(row: Row) -> list[Any]:
    """Return the assertions or the cases of input and output that AllenAI's sets hold as a row's answer, if any."""
    answer = row.get("answer")
    if isinstance(answer, str) and _LISTED_TESTS.match(answer):
        return as_list(from_json(answer, "the tests"))
    return as_list(answer) if any(re.search(r"^assert\b", each, re.MULTILINE) for each in as_list(answer or "")) else []


def _read_tests(row: Row, given: dict[str, Any]) -> dict[str, Any]:
    if (name := str(given.get("entry_point", "")).strip()) and (test := _read_code(given, "test")):
        if not name.isidentifier() or "check" not in _DEFINED.findall(test):
            raise RowError("`entry_point` must be a function's name, and `test` must define check()")
        prompt = given["prompt"] if isinstance(given.get("prompt"), str) else last_question(row)
        stub = next((code for code in [*_code_blocks(prompt), prompt] if name in _DEFINED.findall(code)), "")
        return {"stub": stub, "imports": "", "tests": f"{test}\ncheck({name})", "names": [name]}
    listed = [] if "test_list" in given else _tests_in_answer(row)
    if listed and all(isinstance(case, dict) for case in listed):
        return {
            "stub": "",
            "imports": "",
            "tests": stdio.as_tests(listed, last_question(row)),
            "names": [],
            "stdio": True,
        }
    if not (
        asserts := _read_code({"ground_truth": listed}, "ground_truth") if listed else _read_code(given, "test_list")
    ):
        raise RowError("no tests: the reward `code` reads `test` with `entry_point`, `test_list`, or `ground_truth`")
    # The setup comes after the reply, whose classes it may use.
    tests, imports = f"{_read_code(given, 'test_setup_code')}\n{asserts}", _read_code(given, "test_imports")
    names = sorted(set(re.findall(r"(\w+) *\(", asserts)))
    return {"stub": "", "imports": imports, "tests": tests, "names": names}


class Implementation(Grader[Reward]):
    audit = "drop"

    def columns(self, row: Row, columns: dict[str, Any]) -> dict[str, Any]:
        tests = _read_tests(row, as_fields(columns, "the row"))
        if not _can_fail(tests["tests"]):
            raise RowError("the tests assert nothing when they are run, so any code would pass")
        client.check()  # Rows are read before the queue, and an audit that could run nothing would blame them.
        return {"code_tests": tests}

    def reference(self, row: Row, columns: dict[str, Any]) -> str | None:
        """Return the row's own solution as a reply, skipping columns of prose and code that the prompt shows."""
        given = as_fields(columns, "the row")
        tests, prompt = _read_tests(row, given), "\n".join(questions(row))
        for code in (given[name] for name in SOLUTION_COLUMNS if isinstance(given.get(name), str)):
            if code.strip() in prompt:
                continue
            if (tests.get("stdio") and "print" in code) or set(tests["names"]).intersection(_DEFINED.findall(code)):
                return code if _code_blocks(code) else f"```python\n{code}\n```"
            if tests["stub"] and code.lstrip("\r\n")[0] in " \t":
                return f"```python\n{tests['stub']}\n{code}\n```"
        return None

    def lazy_replies(self, row: Row) -> list[tuple[str, str]]:
        stored = row["columns"]["code_tests"]
        return [] if stored.get("stdio") else _trivial_solutions(_parse(stored["tests"]), stored["names"])

    def connect(self) -> None:
        client.check()

    def score(self, reply: Reply, row: Row) -> float:
        stored = row["columns"]["code_tests"]
        if stored.get("stdio"):
            program = stdio.as_function(_extract_program(reply.answer))
            return client.passes(CodeTask([[program]], stored["tests"]), self.settings.timeout)
        solution = _extract_solution(reply.answer, stored["stub"], set(stored["names"]))
        if not any(map(_MAY_DEFINE.search, solution[-1])):
            return 0  # Prose takes no processes, which halves the time of most audits.
        entry_point = next((name for name in stored["names"] if stored["tests"].endswith(f"\ncheck({name})")), "")
        tests = stored["tests"].removesuffix(f"\ncheck({entry_point})") if entry_point else stored["tests"]
        task = CodeTask(solution, tests, stored["imports"], stored["stub"], entry_point, "\n".join(questions(row)))
        return client.passes(task, self.settings.timeout)
