"""This module marks the settings that name a local path, and finds them in a recipe.

A field is marked once, by its type. Loading then resolves it against the folder of the file that names it, and
`reproduce` binds it into the image. For a reward or a tool, `plan` also fetches it and keys it by its content.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator

from posttrain.recipe.common import APPEND, ByKind, Settings, validate_model_name
from posttrain.utils.files import expand_home


@dataclass(frozen=True)
class PathMark:
    """This marks text that may be a local path."""

    content: Literal["file", "code", "documents", "model", "image"]
    """This says what the path holds. A model may be a Hub id instead."""
    applies: Callable[[str, dict[str, Any]], bool] = lambda text, settings: True
    """This tells from the text and the settings beside it whether the mark holds."""


@dataclass(frozen=True)
class Shorthand:
    """This marks a short form, such as one source in place of a list, which is expanded before layers are merged."""

    expand: Callable[[Any], Any]


FilePath = Annotated[str, PathMark("file")]
CodePath = Annotated[str, PathMark("code")]
DocumentsPath = Annotated[str, PathMark("documents")]
ModelPath = Annotated[str, PathMark("model"), AfterValidator(validate_model_name)]
NAMED_OR_MODEL = PathMark("model", lambda text, settings: "/" in text)
"""A word without a slash names one of the recipe's own models, whatever folders there are."""

Change = Callable[[str, PathMark], Any]


def map_paths(value: Any, annotation: Any, change: Change, beside: dict[str, Any] | None = None) -> Any:
    """Return `value`, which need not be valid yet, with `change` applied to each path that its type marks."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if value is None:
        return None
    if origin is Annotated:
        return _map_marked(value, arguments[0], arguments[1:], change, beside or {})
    if origin in (Union, UnionType):
        for option in arguments:
            value = map_paths(value, option, change, beside)
    elif origin is list and isinstance(value, list):
        return [map_paths(item, arguments[0], change, beside) for item in value]
    elif origin is dict and isinstance(value, dict):
        return {key: map_paths(item, arguments[1], change, beside) for key, item in value.items()}
    elif isinstance(value, dict) and not origin and isinstance(annotation, type) and issubclass(annotation, Settings):
        return value | {
            key: _map_marked(value[key], field.annotation, field.metadata, change, value)
            for name, field in annotation.model_fields.items()
            for key in (field.alias or name, (field.alias or name) + APPEND)
            if value.get(key) is not None
        }
    return value


def _map_marked(value: Any, annotation: Any, marks: Any, change: Change, beside: dict[str, Any]) -> Any:
    for mark in marks:
        value = mark.expand(value) if isinstance(mark, Shorthand) else value
    for mark in marks:
        if isinstance(mark, PathMark) and isinstance(value, str) and mark.applies(value, beside):
            return change(value, mark)
        if isinstance(mark, ByKind) and isinstance(value, dict):
            for schema in mark.candidates(value):
                value = map_paths(value, schema, change)
            return value
    return map_paths(value, annotation, change, beside)


def marked_paths(value: Any, annotation: Any) -> list[tuple[str, PathMark]]:
    """List the marked paths in `value`, in the order of the schema's fields."""
    found = []

    def note(text: str, mark: PathMark) -> str:
        found.append((text, mark))
        return text

    map_paths(value, annotation, note)
    return found


def paths_of(settings: Settings) -> list[tuple[str, PathMark]]:
    return marked_paths(settings.dump(), type(settings))


def numbered_name(name: str, number: int) -> str:
    """Name the step or input that holds one of the paths of a reward or tool. Most have only one."""
    return f"{name}+{number}" if number else name


def resolve_paths(values: dict[str, Any], folder: Path, schema: type[Settings]) -> None:
    """Make the relative paths of one layer absolute, in place. `folder` holds the file that names them."""

    def absolute(text: str, mark: PathMark) -> str:
        local = text.startswith((".", "/", "~")) or (text and os.path.exists(folder / text))  # noqa: PTH110
        return os.path.normpath(folder.resolve() / expand_home(text)) if local or mark.content != "model" else text

    values.update(map_paths(values, schema, absolute))
