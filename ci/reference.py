"""Write docs/keys.md from the schema. The meaning of a key is the docstring under its field."""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from posttrain.plan.training import MONITORING_KEYS, SPEED_KEYS
from posttrain.recipe.common import Duration, OrFlag, Settings
from posttrain.recipe.evaluation import Eval, Gates
from posttrain.recipe.rewards import REWARD_KINDS, Reward
from posttrain.recipe.schema import KINDS, Export, Recipe
from posttrain.recipe.site import CpuJobClass, JobClass, Site, Slurm
from posttrain.recipe.source import Condition, Source
from posttrain.recipe.stages import STAGE_KINDS, BaseStage, DataStage, Grpo, Stage
from posttrain.recipe.stages.sampling import SamplingStage
from posttrain.recipe.tasks import TASK_KINDS, Task
from posttrain.recipe.tools import TOOL_KINDS, Tool

PAGE = Path(__file__).parents[1] / "docs" / "keys.md"
INTRODUCTION = """<!-- `make docs` writes this page from the schema. Edit the docstrings under the fields. -->

# Key reference

This page lists every key of a [recipe](recipes.md) and of a [site](sites.md).

A dotted key lies inside a mapping, so `lora.rank` is written `lora: {rank: 16}`. Where a key takes a boolean or a \
mapping, `true` gives the mapping's defaults. A length of time is written like `2d`, `24h` or `1h30m`.

Keys such as `steps`, `save_every` and `validate_every` count [updates](concepts.md#update) of the model's weights."""

Schema = type[Settings]
TableRow = tuple[str, ...]
COLUMNS = ("Key", "Type", "Default", "Meaning")
WORDS = {str: "text", int: "integer", float: "number", bool: "boolean", Any: "any"}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
# These classes have a section of their own. The keys of any other are listed under the key that holds it.
SECTIONS: dict[Schema, str] = {
    BaseStage: "[stage](#every-stage)",
    Source: "[source](#sources)",
    Condition: "[condition](#conditions)",
    Reward: "[reward](#rewards)",
    Tool: "[tool](#tools)",
    Task: "[task](#tasks)",
    Eval: "[evaluation](#evaluation)",
    Gates: "[gates](#gates)",
    Export: "[export](#export)",
    Slurm: "[cluster](#slurm)",
    JobClass: "[job class](#job-classes)",
    CpuJobClass: "[CPU job class](#job-classes)",
}
FAMILIES: dict[Schema, Mapping[str, Schema]] = {
    BaseStage: KINDS,
    Reward: REWARD_KINDS,
    Tool: TOOL_KINDS,
    Task: TASK_KINDS,
}


@cache
def _docstrings(schema: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(schema)).body
    return {
        field.target.id: " ".join(below.value.value.split())
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def meaning(schema: Schema, name: str) -> str:
    """Return the docstring under a field. A field that only changes its type or default inherits its parent's."""
    for parent in schema.__mro__:
        if issubclass(parent, Settings) and name in _docstrings(parent):
            return _docstrings(parent)[name]
    raise ValueError(f"{schema.__name__}.{name} needs a docstring that says what it means.")


def _bounds(metadata: Iterable[Any]) -> str:
    """Describe the tightest lower and upper bound. The limit of 32 bits that every integer has is left out."""
    rules = [rule for each in metadata for rule in getattr(each, "metadata", [each])]
    found = [(getattr(rule, name), name) for rule in rules for name in BOUNDS if hasattr(rule, name)]
    low = max((each for each in found if each[1] in ("ge", "gt")), default=None)
    high = [each for each in found if each[1] in ("le", "lt") and each[0] < 2**32]
    sides = filter(None, [low, min(high, key=lambda each: (each[0], each[1] == "le"), default=None)])
    return " and ".join(f"{BOUNDS[name]} {limit:g}" for limit, name in sides)


def type_words(annotation: Any, metadata: Iterable[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if get_args(Duration)[1] in metadata:
        return "length of time"
    if origin is Annotated:
        return type_words(arguments[0], [*arguments[1:], *metadata])
    if origin in (Union, UnionType):
        flag = ["boolean"] if OrFlag in metadata else []
        return " or ".join(flag + [type_words(each) for each in arguments if each is not NoneType])
    if origin is Literal:
        return ", ".join(map(_written, arguments))
    if origin in (list, tuple):
        return f"list of {type_words(arguments[0])}"
    if origin is dict:
        return f"mapping to {type_words(arguments[1])}"
    if annotation in WORDS:
        return f"{WORDS[annotation]} {_bounds(metadata)}".strip()
    return "refused" if annotation is NoneType else SECTIONS.get(annotation, "mapping")


def _written(value: Any) -> str:
    text = json.dumps(value, default=lambda settings: settings.dump(exclude_defaults=True))
    return "`" + text.replace('"', "") + "`"


def _default(field: FieldInfo) -> str:
    """Describe a field's default. The text is empty if there is none, or if the meaning gives it."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, Reward):
        return _written(value.kind)
    return "" if value in (None, [], {}) or isinstance(value, Settings) else _written(value)


def _group(annotation: Any) -> Schema | None:
    """Return the class of the settings that nest in a field, unless it has a section of its own."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Settings):
        return None if annotation in SECTIONS else annotation
    return next(filter(None, map(_group, get_args(annotation))), None)


def rows(schema: Schema, names: Iterable[str] | None = None, prefix: str = "") -> Iterator[TableRow]:
    for name in schema.model_fields if names is None else names:
        field = schema.model_fields[name]
        key, words, default = field.alias or name, type_words(field.annotation, field.metadata), _default(field)
        text = meaning(schema, name)
        if name == "kind":
            family = next(kinds for parent, kinds in FAMILIES.items() if issubclass(schema, parent))
            words = ", ".join(map(_written, family))
        # Loading fills in some required keys, such as `kind`, and then the meaning gives the default.
        explained = "By default" in text and (default == "required" or isinstance(field.get_default(), NoneType))
        yield f"`{prefix}{key}`", words, "" if explained else default, text
        if group := _group(field.annotation):
            yield from rows(group, prefix=f"{prefix}{key}.{'NAME.' * (get_origin(field.annotation) is dict)}")


def own_rows(schema: Schema, parent: Schema) -> list[TableRow]:
    """Return the rows of the keys that a class adds or changes."""
    inherited = set(rows(parent))
    said = {(row[0], row[-1]) for row in inherited}
    own = [row for row in rows(schema) if row not in inherited]
    return [(*row[:-1], "It means the same as for other kinds.") if (row[0], row[-1]) in said else row for row in own]


def table(body: Iterable[TableRow], columns: TableRow = COLUMNS) -> str:
    head = ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]
    return "\n".join(head + ["|" + "|".join(f" {cell} " if cell else " " for cell in row) + "|" for row in body])


def _family(parent: Schema) -> list[str]:
    """Return a table of the keys that all kinds have, and a table of those that only some have."""
    kinds: dict[TableRow, list[str]] = {}
    for kind, schema in FAMILIES[parent].items():
        for row in own_rows(schema, parent):
            kinds.setdefault(row, []).append(_written(kind))
    some = [(", ".join(names), *row) for row, names in kinds.items()]
    return [table(rows(parent)), table(some, ("Kind", *COLUMNS))]


def _stages() -> Iterator[str]:
    names = [name for name in Stage.model_fields if name not in DataStage.model_fields]
    free = [name for name in names if name in SPEED_KEYS | MONITORING_KEYS]
    after = "The stage, or `base`, that this one [is put after](recipes.md#inserting-and-removing-stages)."
    yield from ["## Every stage", table([*rows(BaseStage), ("`after`", "text", "", after)])]
    yield from ["## Every stage that reads data", table(own_rows(DataStage, BaseStage)), "## Every stage that trains"]
    yield table(rows(Stage, [name for name in names if name not in free]))
    yield from ["Changing one of these keys never causes a stage to be trained again:", table(rows(Stage, free))]
    yield table(
        [
            (_written(kind), f"{each.default_rate:g}", str(each.max_validation_rows), _written(each.chosen_by))
            for kind, each in STAGE_KINDS.items()
        ],
        ("Kind", "Default learning rate", "Most validation rows, by default", "A sweep chooses by"),
    )
    yield from ["## Every stage that samples", "These keys apply to GRPO and distillation, and to DPO with `rewards`."]
    yield table(own_rows(SamplingStage, Stage))
    for kind, schema in KINDS.items():
        parent = next(each for each in (Grpo, SamplingStage, Stage, DataStage, BaseStage) if each in schema.__mro__[1:])
        yield from [f"## `{kind}`", *filter(None, [schema.__doc__]), table(own_rows(schema, parent))]


def reference() -> str:
    extends = "The shipped names or files that this one [builds on](recipes.md#layers)."
    suites = "The [shipped sets of tasks](evaluation.md#suites) to use. Your own tasks are merged over them."
    # Loading resolves these two, so no schema holds them.
    extends_row, suites_row = ("`extends`", "list of text", "", extends), ("`suites`", "list of text", "", suites)
    parts = [INTRODUCTION, "## The recipe", table([extends_row, *rows(Recipe)]), *_stages()]
    parts += ["## Sources", "A source is one entry of `data`. See [data](data.md).", table(rows(Source))]
    parts += ["## Conditions", "A bare value or list means `in`. A row must meet every part of a condition."]
    parts += [table(rows(Condition))]
    parts += [
        "## Rewards",
        "A bare word names a [kind](rewards.md#kinds-of-reward), and `file.py:name` your own function.",
    ]
    parts += _family(Reward)
    parts += ["## Tools", "A bare word names a [kind](tools.md), and `file.py:name` your own tool.", *_family(Tool)]
    parts += ["## Evaluation", "These keys go under `eval`. See [evaluation](evaluation.md)."]
    parts += [table([suites_row, *rows(Eval)])]
    parts += ["## Tasks", "See [what each kind of task scores](evaluation.md#tasks).", *_family(Task)]
    parts += ["## Gates", "These keys go under `gates`. See [gates](gates.md).", table(rows(Gates))]
    parts += ["## Export", "These keys go under `export`.", table(rows(Export))]
    parts += ["## Sites", "A [site](sites.md) is a file of its own.", table([extends_row, *rows(Site)])]
    parts += ["## Slurm", "These keys go under a site's `slurm`.", table(rows(Slurm))]
    parts += ["## Job classes", table(rows(JobClass)), "A CPU job class also has these keys:"]
    return "\n\n".join([*parts, table(own_rows(CpuJobClass, JobClass))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
