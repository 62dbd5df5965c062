"""Make a tool's JSON schema from a Python function, and check the model's arguments against it."""

import inspect
import re
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

_SECTION = re.compile(r"^(?:Args|Arguments|Parameters|Returns|Raises):\s*$", re.MULTILINE)


class _Untitled(GenerateJsonSchema):
    """This generator leaves out titles, which would only repeat each parameter's name in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _inlined(schema: Any, choices: dict[str, Any]) -> Any:
    """Inline each enum's values at its parameter, where they show the parser of a call whether `1` is text."""
    if isinstance(schema, list):
        return [_inlined(each, choices) for each in schema]
    if not isinstance(schema, dict):
        return schema
    own = {key: _inlined(value, choices) for key, value in schema.items()}
    return choices[own.pop("$ref")] | own if own.get("$ref") in choices else own


class ToolSignature:
    def __init__(self, name: str, function: Callable[..., Any], method: bool = False) -> None:
        hints, documentation = get_type_hints(function, include_extras=True), inspect.getdoc(function) or ""
        fields: dict[str, Any] = {}
        for key, parameter in list(inspect.signature(function).parameters.items())[method:]:
            if key not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"'{key}' of {name}() needs a type annotation, and cannot be *args or **kwargs")
            documented = re.search(rf"^\s+{key}(?: \(.*?\))?: (.+)", documentation, re.MULTILINE)
            options: dict[str, Any] = {"description": documented[1]} if documented else {}
            default = ... if parameter.default is parameter.empty else parameter.default
            # Fields go by alias, since a parameter may have the name of one of pydantic's own attributes.
            fields[f"p{len(fields)}"] = hints[key], Field(default, alias=key, **options)
        self.name, self.summary = name, _SECTION.split(documentation)[0].strip()
        self.model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)

    def schema(self) -> dict[str, Any]:
        whole = self.model.model_json_schema(schema_generator=_Untitled)
        named = whole.pop("$defs", {})
        choices = {f"#/$defs/{key}": each for key, each in named.items() if "enum" in each}
        parameters = {key: whole[key] for key in ("type", "properties", "required") if key in whole}
        if others := {key: each for key, each in named.items() if "enum" not in each}:
            parameters["$defs"] = others
        return {"name": self.name, "description": self.summary, "parameters": _inlined(parameters, choices)}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            given = self.model.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise TypeError("; ".join(faults)) from None
        return {field.alias: getattr(given, key) for key, field in self.model.model_fields.items()}
