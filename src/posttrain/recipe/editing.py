"""A layer can put a stage after another, or remove one together with the inherited settings that name it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from posttrain.recipe.common import as_list
from posttrain.recipe.evaluation import drop_other_suites, mapping_at, remove_task, suites_of
from posttrain.recipe.layers import Keys, RawConfig
from posttrain.recipe.schema import BASE
from posttrain.utils.errors import InputError, suggest

AFTER = "after"


@contextmanager
def editing(document: RawConfig) -> Iterator[None]:
    """Note the stages that the block removes, and then move those to their places that say `after`."""
    before = RawConfig(deepcopy(document.values), dict(document.origins))
    yield
    document.removed |= dict.fromkeys(mapping_at(before, "stages").keys() - mapping_at(document, "stages"), before)
    _place_stages(document)


def overlay_recipe(under: RawConfig, over: RawConfig) -> None:
    """Merge one recipe over another. The upper one's `suites` replace the lower one's."""
    if "suites" in mapping_at(over, "eval"):
        drop_other_suites(under, suites_of(over))
    with editing(under):
        under.overlay(over)


def _unplaced(document: RawConfig) -> dict[str, str]:
    stages = mapping_at(document, "stages").items()
    return {name: str(stage[AFTER]) for name, stage in stages if isinstance(stage, dict) and stage.get(AFTER)}


def _place_stages(document: RawConfig) -> None:
    """Stages that follow the same one keep their written order. One that names no stage waits for a lower layer."""
    stages = mapping_at(document, "stages")
    moved, known = _unplaced(document), {BASE, *stages}
    while waiting := {name for name, after in moved.items() if after not in known}:
        moved, known = {name: after for name, after in moved.items() if name not in waiting}, known - waiting

    def followers(name: str) -> list[str]:
        return [each for own in moved if moved[own] == name for each in (own, *followers(own))]

    if moved and BASE not in stages:
        order = followers(BASE) + [each for name in stages if name not in moved for each in (name, *followers(name))]
        if circle := [name for name in moved if name not in order]:
            raise _error(document, circle[0], "it would come after itself.")
        placed = {name: {key: value for key, value in stages[name].items() if key != AFTER} for name in moved}
        document.values = document.values | {"stages": {name: placed.get(name, stages[name]) for name in order}}


def _error(document: RawConfig, name: str, problem: str) -> InputError:
    return InputError(f"{document.origin(('stages', name, AFTER))}: stages.{name}.{AFTER}: {problem}")


def finish_editing(document: RawConfig) -> None:
    """Apply what must wait for the last layer, since any layer may bring a stage back or name another in its place."""
    stages = mapping_at(document, "stages")
    for name, after in _unplaced(document).items():
        if after not in (BASE, *stages):
            others = [BASE, *(each for each in stages if each != name)]
            raise _error(document, name, f"there is no stage '{after}'. {suggest(after, others)}")
    for name, before in document.removed.items():
        if name not in stages and (gone := list(_Removal(document, before).of(name))):
            document.notices.append(f"Removing the stage {name} also removed {', '.join(gone)}.")


class _Removal:
    """What the removing layer or a later one says is left alone, so a mistake there is still refused."""

    def __init__(self, document: RawConfig, before: RawConfig) -> None:
        self.document, self.before = document, before

    def _names(self, stage: str, keys: Keys, value: Any) -> bool:
        """Return whether the value is inherited, and names the stage or one of its checkpoints."""
        named = (each.get("model", each.get("stage")) if isinstance(each, dict) else each for each in as_list(value))
        inherited = self.document.origin(keys) == self.before.origin(keys)
        return inherited and any(str(each).partition("@")[0] == stage for each in named if each is not None)

    def of(self, stage: str) -> Iterator[str]:
        """Remove what names the stage, and yield a description of each part."""
        values = self.document.values
        for name, task in list(mapping_at(self.document, "eval", "tasks").items()):
            keys = ("eval", "tasks", name)
            if isinstance(task, dict) and self._names(stage, (*keys, "since"), task.get("since")):
                remove_task(self.document, keys)
                values = self.document.values
                yield f"the gated task {name}"
        if self._names(stage, ("compare",), values.get("compare")):
            rest = [each for each in as_list(values["compare"]) if str(each) != stage]
            values["compare"] = rest if len(rest) > 1 else None
            yield "its place in compare"
        if self._names(stage, ("export", "stage"), mapping_at(self.document, "export").get("stage")):
            del values["export"]["stage"]
            yield "export.stage"
        yield from self._from_stages(stage)

    def _from_stages(self, stage: str) -> Iterator[str]:
        stages = mapping_at(self.document, "stages")
        for name in list(stages):
            if not isinstance(own := stages.get(name), dict):
                continue
            data = as_list(own.get("data") or [])
            kept = [
                each for at, each in enumerate(data) if not self._names(stage, ("stages", name, "data", str(at)), each)
            ]
            needs = any(
                self._names(stage, ("stages", name, key), own.get(key)) for key in ("from", "of", "anchor", "teacher")
            )
            if needs or (data and not kept):
                del stages[name]
                yield f"the stage {name}"
                yield from self.of(name)
            elif kept != data:
                own["data"] = kept
                yield f"a source of {name}"
