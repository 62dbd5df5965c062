"""Reading tool calls back from Qwen3.5's XML format, in which every value is bare text."""

import json
import re
from typing import Any

from posttrain.recipe.common import as_list

Call = dict[str, Any]
"""`name` and `arguments`."""

_CALL = re.compile(r"<tool_call>\s*<function=([^>\n]*)>(.*?)</function>\s*</tool_call>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
# The template writes these as Python does, and models also write them as JSON does.
_WORDS = {"True": True, "False": False, "None": None}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


def parse_calls(text: str, tools: list[dict[str, Any]] | None = None) -> list[Call]:
    """Each tool's schema says whether `00100` or `None` is text."""
    functions = [tool.get("function", tool) for tool in tools or []]
    schemas = {each.get("name"): (each.get("parameters") or {}).get("properties") or {} for each in functions}
    calls = []
    for name, body in _CALL.findall(text):
        arguments = {key: _typed(value, schemas.get(name, {}).get(key)) for key, value in _PARAMETER.findall(body)}
        calls.append({"name": name, "arguments": arguments})
    return calls


def reads_back(text: str, calls: list[Call]) -> bool:
    """Whether the text gives these calls again. It is taken on trust in any other format."""
    if "<function=" not in text:
        return True
    found = [(name, dict(_PARAMETER.findall(body))) for name, body in _CALL.findall(text)]
    return len(found) == len(calls) and all(
        name == call["name"]
        and read.keys() == call["arguments"].keys()
        and all(_intact(read[key], value) for key, value in call["arguments"].items())
        for (name, read), call in zip(found, calls, strict=True)
    )


def _intact(written: str, value: Any) -> bool:
    return written == value if isinstance(value, str) else not isinstance(_typed(written, None), str)


def _allowed(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    own = {"string" if kind == "str" else str(kind).lower() for kind in as_list(schema.get("type", []))}
    own |= {"null"} if own and schema.get("nullable") else set()
    own |= {_TYPES.get(type(value), "string") for value in schema.get("enum") or []}
    return own.union(*map(_allowed, [*schema.get("anyOf", []), *schema.get("oneOf", [])]))


def _typed(written: str, schema: Any) -> Any:
    try:
        value = _WORDS[written.strip()] if written.strip() in _WORDS else json.loads(written)
    except (ValueError, RecursionError):
        return written
    allowed = _allowed(schema)
    fits = _TYPES.get(type(value)) in allowed or (type(value) is int and "number" in allowed)
    return written if isinstance(value, str) or ("string" in allowed and not fits) else value
