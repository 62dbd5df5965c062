"""Merge YAML files by `extends` and `--set`, and remember where each key was written."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent
from ruamel.yaml.scalarbool import ScalarBoolean

from posttrain.recipe.common import APPEND, as_list
from posttrain.utils.errors import InputError, suggest
from posttrain.utils.files import expand_home, open_text

MAX_BYTES = 100_000
MAX_VALUES = 20_000
VALUE_BYTES = 100  # A longer text counts as several values.
MAX_DEPTH = 20
MAX_FILES = 50
# A layer that sets one of these keys removes the other.
EXCLUSIVE_KEYS = {"steps": "epochs", "epochs": "steps"}

Keys = tuple[str, ...]
PathResolver = Callable[[dict[str, Any], Path], None]
"""A resolver makes one layer's relative paths absolute, in place."""


@dataclass
class RawConfig:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Keys, str] = field(default_factory=dict)
    dropped: set[Keys] = field(default_factory=set)
    """These keys were removed with something that a layer replaced, so a later null for one is no mistake."""
    removed: dict[str, "RawConfig"] = field(default_factory=dict)
    """This maps each stage that a layer removed to the recipe as it was before that layer."""
    notices: list[str] = field(default_factory=list)

    def origin(self, keys: Keys) -> str:
        """Return the file and line of a key, or of the nearest key above it."""
        return self.origins.get(keys) or self.origin(keys[:-1])

    def overlay(self, other: "RawConfig") -> None:
        self.values = _merge(self.values, other.values)
        self.origins |= other.origins
        self.dropped |= other.dropped
        self.removed |= other.removed
        self.append_lists()

    def append_lists(self) -> None:
        """Add the items of each `key+` to the list under `key`. Without such a list, it waits for a lower layer."""
        self.values = self._appended(self.values, ())

    def _appended(self, node: Any, keys: Keys) -> Any:
        if isinstance(node, list):
            return [self._appended(item, (*keys, str(place))) for place, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        found = {key: self._appended(value, (*keys, key)) for key, value in node.items()}
        for key in [key for key in found if isinstance(found[key], list) and found.get(key + APPEND) is not None]:
            self.origins[(*keys, key)] = origin = self.origin((*keys, key + APPEND))
            for item in as_list(found.pop(key + APPEND)):
                self.origins[(*keys, key, str(len(found[key])))] = origin
                found[key].append(item)
        return found

    def set(self, keys: Keys, text: str, origin: str) -> None:
        self.values = assign(self.values, keys, _parse(text, origin)[0], origin)
        self.origins = {known: where for known, where in self.origins.items() if known[: len(keys)] != keys}
        for depth in range(1, len(keys)):
            self.origins.setdefault(keys[:depth], origin)
        self.origins[keys] = origin


Overlay = Callable[[RawConfig, RawConfig], None]


def find(name: str, shipped: Path, beside: Path, by: Path | None = None) -> Path:
    path = beside / expand_home(name)
    if path.is_file() and path.resolve() != by:
        return path.absolute()
    names = sorted(file.stem for file in shipped.glob("*.yaml"))
    if name in names:
        return shipped / f"{name}.yaml"
    asked = f"{by}: extends: " if by else ""
    raise InputError(f"{asked}'{name}' is neither a file nor one of the shipped {shipped.name}. {suggest(name, names)}")


def load(
    path: Path,
    shipped: Path,
    resolve_paths: PathResolver,
    overlay: Overlay = RawConfig.overlay,
    top: RawConfig | None = None,
) -> RawConfig:
    """Return a file merged over everything that it extends. `top` stands for the file's content."""
    files = count(1)

    def visit(path: Path, seen: tuple[Path, ...]) -> RawConfig:
        if next(files) > MAX_FILES:
            raise InputError(f"{seen[0]} extends more than {MAX_FILES} files, counting each as often as it is named.")
        if path.resolve() in seen:
            raise InputError(f"{path} extends itself, through {seen[-1]}. Remove one `extends`.")
        own, merged = top if top and not seen else read(path), RawConfig()
        resolve_paths(own.values, path.parent)
        for name in as_list(own.values.pop("extends", None) or []):
            overlay(merged, visit(find(str(name), shipped, path.parent, by=path.resolve()), (*seen, path.resolve())))
        merged.values.pop("name", None)  # An inherited name would put two recipes in one run folder.
        overlay(merged, own)
        merged.values.setdefault("name", re.sub(r"[^\w.+-]+", "-", path.stem).strip(".+-")[:80])
        return merged

    return visit(path, ())


def read(path: Path) -> RawConfig:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes, so it is no recipe or site. Is it a data file?")
    try:
        with open_text(path) as file:
            values, origins = _parse(file.read(), str(path))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold `key: value` lines. `posttrain init` writes an example.")
    return RawConfig(values, origins)


def _parse(text: str, source: str) -> tuple[Any, dict[Keys, str]]:
    """Parse YAML 1.2, in which 1e-5 is a number and `no` is a word. Return the values and each key's origin."""
    origins: dict[Keys, str] = {(): source}
    try:
        if "&" in text and "*" in text:
            _check_aliases(text, source)
        return _plain(YAML().load(text), (), origins), origins
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". It holds no-break spaces: replace them with plain ones." if "\xa0" in text else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}{hint}") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep.") from None


def _check_aliases(text: str, source: str) -> None:
    """Limit the expanded size before loading, which itself expands merge keys and keys that are lists."""
    anchored: dict[str | None, int] = {}
    started: list[tuple[str | None, int]] = []
    size = 0
    for event in YAML().parse(text):
        if isinstance(event, AliasEvent):
            size += anchored.get(event.anchor, 1)
        elif isinstance(event, ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value) // VALUE_BYTES
            size += anchored[event.anchor]
        elif isinstance(event, CollectionStartEvent):
            started.append((event.anchor, size))
            size += 1
        elif isinstance(event, CollectionEndEvent):
            name, before = started.pop()
            anchored[name] = size - before
        if size > MAX_VALUES:
            raise InputError(f"{source} expands to more than {MAX_VALUES:,} values. Check its aliases.")
        if len(started) > MAX_DEPTH + 1:
            raise RecursionError


def _plain(node: Any, keys: Keys, origins: dict[Keys, str]) -> Any:
    if len(keys) > MAX_DEPTH:
        raise RecursionError
    if not isinstance(node, dict | list):
        return _scalar(node)
    lines = getattr(getattr(node, "lc", None), "data", None) or {}
    children = {}
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if key in lines:
            origins[(*keys, str(key))] = f"{origins[()]}:{lines[key][0] + 1}"
        children[str(key)] = _plain(child, (*keys, str(key)), origins)
    return children if isinstance(node, dict) else list(children.values())


def all_keys(node: Any, keys: Keys = ()) -> Iterator[Keys]:
    yield keys
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else []:
        yield from all_keys(child, (*keys, str(key)))


def _scalar(node: Any) -> Any:
    if isinstance(node, bool | ScalarBoolean):
        return bool(node)
    for kind in (int, float):
        if isinstance(node, kind):
            return kind(node)
    return None if node is None else str(node)


def _merge(under: Any, over: Any) -> Any:
    """Merge mappings and replace anything else. A null removes its key, or stays if there is none to remove."""
    if not (isinstance(over, dict) and isinstance(under, dict)):
        return over
    replaced = {EXCLUSIVE_KEYS[key] for key in over if key in EXCLUSIVE_KEYS and over[key] is not None}
    merged = {key: value for key, value in under.items() if key not in replaced}
    for key, value in over.items():
        waiting = key.endswith(APPEND) and isinstance(under.get(key), list) and value is not None
        merged[key] = under[key] + as_list(value) if waiting else _merge(under.get(key), value)
    return {key: value for key, value in merged.items() if value is not None or under.get(key) is None}


def assign(node: Any, keys: Keys, value: Any, origin: str) -> Any:
    if not keys:
        return _merge(node, value)
    key, rest = keys[0], keys[1:]
    if isinstance(node, list):
        if not key.isdecimal() or int(key) >= len(node):
            raise InputError(f"{origin}: '{key}' is not a position in a list of {len(node)}. The first is 0.")
        return [assign(item, rest, value, origin) if i == int(key) else item for i, item in enumerate(node)]
    node = node if isinstance(node, dict) else {}
    return node | {key: assign(node.get(key), rest, value, origin)} if rest else _merge(node, {key: value})
