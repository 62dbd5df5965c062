"""A recipe in Python is a file or a mapping, with changes that work as `--set` does."""

import json
from collections.abc import Mapping, Sequence
from io import StringIO
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from posttrain.api.functions import as_file
from posttrain.recipe.layers import RawConfig
from posttrain.recipe.load import checked_recipe, read_layers, with_changes
from posttrain.utils.errors import InputError


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if isinstance(value, PathLike):
        return fspath(value)
    if callable(value):
        return as_file(value)
    if hasattr(value, "tolist"):  # It is one of NumPy's or torch's.
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise InputError(f"A recipe cannot hold a {type(value).__name__}. Write data to a file, and give its path.")
    return value


def _assignments(changes: Mapping[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(_plain(value), ensure_ascii=False)}" for key, value in changes.items()]


class Recipe:
    """A recipe is checked as it is made, and never changes. `load` makes one."""

    def __init__(self, source: "str | dict[str, Any] | Recipe", sets: Sequence[str] = ()) -> None:
        lower, earlier = (source._layers, source.sets) if isinstance(source, Recipe) else (read_layers(source), [])
        self._layers: RawConfig = with_changes(lower, sets)
        self.sets: list[str] = [*earlier, *sets]
        """The site takes its own changes from these."""
        self.checked, self.notices = checked_recipe(self._layers)

    @property
    def name(self) -> str:
        return self.checked.name

    @property
    def settings(self) -> dict[str, Any]:
        """Return all settings, with their defaults and absolute paths."""
        return self.checked.dump(exclude_none=True)

    def change(self, changes: Mapping[str, Any]) -> "Recipe":
        """Return a copy with these changes, whose keys are those of `--set`, as in {"sft.learning_rate": 1e-5}."""
        return Recipe(self, _assignments(changes))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole recipe to a new YAML file, which the commands can run."""
        YAML().dump(self.settings, text := StringIO())
        try:
            with Path(path).open("x", encoding="utf-8") as file:
                file.write(text.getvalue())
        except FileExistsError:
            raise InputError(f"{fspath(path)} exists already. Name another file.") from None

    def __repr__(self) -> str:
        return f"<Recipe {self.name}: {', '.join(self.checked.stages)}>"


def load(recipe: str | PathLike[str] | Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> Recipe:
    """Load a shipped recipe, a file, or a mapping that holds what a file would. `changes` are as in `Recipe.change`."""
    return Recipe(_plain(recipe), _assignments(changes or {}))
