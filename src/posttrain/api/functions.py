"""A function that is given in a recipe's place becomes a file, since steps run in other processes and images.

A pickle would not do: an image may have another Python, and a step's key must hash the same text every time.
"""

import ast
import dis
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from posttrain.rewards.user_code import imported_files
from posttrain.utils.errors import InputError
from posttrain.utils.files import hash_json, write_text

FOLDER = Path(".posttrain", "functions")
MAX_VALUE_CHARACTERS = 1_000_000
ADVICE = "Make it inside the function, or move both into a .py file and import the function from there."


def as_file(function: Callable[..., Any]) -> str:
    """Return `file.py:name`. A function that no file of its own holds is written out with all that it names."""
    if not isinstance(function, FunctionType | type):
        raise InputError(f"{function!r:.80} is no plain function. Write one that calls it.")
    name, file = function.__name__, _own_file(function.__module__)
    if file and getattr(sys.modules[function.__module__], name, None) is function and "." not in function.__module__:
        return f"{file}:{name}"
    name, script = "reward" if name == "<lambda>" else name, _Script()
    script.define(name, function)
    for own, value in script.annotated:  # A tool's are read, and it is refused later if one is lacking.
        with suppress(InputError):
            script.define(own, value)
    files = script.files | {"function.py": "\n".join(["from __future__ import annotations", *script.parts, ""])}
    for place, text in files.items():
        write_text((folder := FOLDER.absolute() / hash_json(files)[:16]) / place, text)
    return f"{folder / 'function.py'}:{name}"


def _own_file(module: str) -> Path | None:
    """Return the file of a user's own module. A script is none, since importing it would run it again."""
    top = module.partition(".")[0]
    spec = None if top in ("__main__", "posttrain", *sys.stdlib_module_names) else importlib.util.find_spec(top)
    file = Path(spec.origin).absolute() if spec and spec.origin and spec.origin.endswith(".py") else None
    return None if not file or {"site-packages", "dist-packages"} & {*file.parts} else file


_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def _definition(function: FunctionType) -> _Definition:
    """Find the function's syntax tree in the script or the notebook's cell that defined it."""
    code, label = function.__code__, function.__name__
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        raise InputError(f"Python does not have the source of {label}. Define it in a script or a notebook.") from None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, _Definition)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) == code.co_firstlineno
    ]
    if len(found) != 1:
        raise InputError(f"The source of {label} is not clear. Give it a `def` of its own, and run that again.")
    return found[0]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _global_names(inner)


def _literal(value: Any) -> str:
    """Write a value as Python, in the same way in every process. Raise TypeError if that is not possible."""
    kind = type(value)
    if kind in (str, bytes, int, bool, type(None)):
        return repr(value)
    if kind is float:
        return f"float({str(value)!r})"
    if kind is dict:
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if kind in (list, tuple, set, frozenset):
        items = [*map(_literal, value)]
        return f"{kind.__name__}([{', '.join(items if kind in (list, tuple) else sorted(items))}])"
    if kind is re.Pattern:
        return f"__import__('re').compile({value.pattern!r}, {value.flags})"
    raise TypeError(kind.__name__)


class _Script:
    """This collects the text that defines a function, with its values as they are now."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.files: dict[str, str] = {}
        self.defined: dict[str, Any] = {}
        self.annotated: list[tuple[str, Any]] = []

    def define(self, name: str, value: Any) -> None:
        if name in self.defined:
            if self.defined[name] is not value:
                raise InputError(f"The function and its helpers use the name {name} for two things. Rename one.")
            return
        self.defined[name] = value
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        own = getattr(value, "__name__", "")
        if isinstance(value, ModuleType):
            self._copy(value.__name__)
            self.parts.append(f"import {value.__name__} as {name}")
        elif module and module.__name__ != "__main__" and value is not None and getattr(module, own, None) is value:
            self._copy(module.__name__)
            self.parts.append(f"from {module.__name__} import {own} as {name}")
        elif isinstance(value, FunctionType):
            self._function(name, value)
        else:
            self.parts.append(f"{name} = {self._value(name, value)}")

    def _value(self, name: str, value: Any) -> str:
        try:
            text = _literal(value)
        except (TypeError, RecursionError):
            raise InputError(f"{name} is a {type(value).__name__} that cannot be written as text. {ADVICE}") from None
        if len(text) > MAX_VALUE_CHARACTERS:
            raise InputError(f"{name} takes over {MAX_VALUE_CHARACTERS:,} characters. Make it a column of the data.")
        return text

    def _copy(self, module: str) -> None:
        """Take along a user's own module, and those that it imports."""
        if file := _own_file(module):
            if file.stem == "__init__":
                raise InputError(f"{module} is a package that is not installed, so no step could import it.")
            for place, path in ({file.name: file} | imported_files(file)).items():
                self.files[place] = importlib.util.decode_source(path.read_bytes())

    def _imports(self, definition: _Definition, used: dict[str, Any]) -> None:
        """Provide for the imports inside a function, and for the submodules that it reaches, as in `urllib.parse`."""
        for node in ast.walk(definition):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for module in [each.name for each in node.names] if isinstance(node, ast.Import) else [node.module]:
                    self._copy(module or "__main__")
            elif isinstance(node, ast.Attribute):
                root, _, rest = ast.unparse(node).partition(".")
                if isinstance(used.get(root), ModuleType) and (inner := f"{used[root].__name__}.{rest}") in sys.modules:
                    self.parts.append(f"__import__({inner!r})")

    def _function(self, name: str, function: FunctionType) -> None:
        """Write the function itself. Its decorators have been applied already."""
        if hasattr(function, "__wrapped__"):
            raise InputError(f"{name} has a decorator. Move it into a .py file, and import it from there.")
        code, node = function.__code__, _definition(function)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        used = {own: function.__globals__[own] for own in _global_names(code) if own in function.__globals__}
        used |= {own: cell.cell_contents for own, cell in cells}
        for own, value in used.items():
            self.define(own, value)
        self._imports(node, used)
        hints = [each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg) and each.annotation]
        names = [
            each.id
            for hint in [*hints, getattr(node, "returns", None)]
            if hint
            for each in ast.walk(hint)
            if isinstance(each, ast.Name)
        ]
        self.annotated += [(own, function.__globals__[own]) for own in names if own in function.__globals__]
        arguments, keywords = node.args, function.__kwdefaults__ or {}

        def default(value: Any) -> ast.expr:
            return ast.parse(self._value(f"A default value of {name}", value), mode="eval").body

        arguments.defaults = [*map(default, function.__defaults__ or ())]
        arguments.kw_defaults = [
            default(keywords[each.arg]) if each.arg in keywords else None for each in arguments.kwonlyargs
        ]
        if isinstance(node, ast.Lambda):
            self.parts.append(f"{name} = {ast.unparse(node)}")
            return
        node.name, node.decorator_list = name, []
        self.parts.append(ast.unparse(node))
