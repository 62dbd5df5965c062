"""Where rows come from, and which of them are wanted."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from posttrain.errors import suggest
from posttrain.recipe.common import HUB_ID, Count, Pattern, Positive, Settings, Text, as_list
from posttrain.recipe.languages import Language

ToySet = Literal["sft", "dpo", "grpo", "copy-test", "last-test", "largest-test", "pairs-test"]
Values = Annotated[list[str | bool | int | float], BeforeValidator(as_list)]

# The columns that rows are read from. In the first two groups, the first that is filled counts.
PROMPT_COLUMNS = ("messages", "conversations", "source_prompt", "instruction", "question", "problem", "prompt", "query")
REPLY_COLUMNS = ("output", "completion", "response", "solution", "answer", "target")
CONTENT_COLUMNS = (*PROMPT_COLUMNS, *REPLY_COLUMNS, "input", "text", "chosen", "rejected")
FIELDS = (
    *CONTENT_COLUMNS,
    *("context", "history", "system", "system_prompt", "tools", "functions", "choices", "options"),
    *("ground_truth", "reward_model", "instruction_id_list", "kwargs", "reward", "dataset"),
    *("language", "lang", "locale", "id"),
)


class Condition(Settings):
    """On one column. All that is given must hold."""

    among: Values | None = Field(default=None, alias="in")
    not_among: Values | None = Field(default=None, alias="not")
    matches: Pattern | None = None
    not_matches: Pattern | None = None
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError(f"give values, or any of {', '.join(self.written_keys())}")
        return self


def _values_mean_in(value: Any) -> Any:
    return value if isinstance(value, dict | Condition) else {"in": value}


def _known_fields(columns: dict[str, Any]) -> dict[str, Any]:
    for field, column in columns.items():
        if field not in FIELDS:
            hint = f"Write {{{column}: {field}}}." if column in FIELDS else suggest(field, FIELDS)
            raise ValueError(f"'{field}' is not a field that posttrain reads, and your own column goes second. {hint}")
    return columns


Where = dict[Text, Annotated[Condition, BeforeValidator(_values_mean_in)]]


class Source(Settings):
    path: str | None = None
    """A local file, folder or glob."""
    hub: str | None = None
    """A data set on the Hugging Face Hub."""
    generated: ToySet | None = None
    """One of the `tiny` recipe's generated sets."""
    config: Text | None = None
    split: Text = "train"
    revision: Text | None = None
    columns: Annotated[dict[str, Text | None], AfterValidator(_known_fields)] = Field(default_factory=dict)
    """For each field, the column that holds it."""
    language: Language | None = None
    """Of the rows that name none."""
    where: Where = Field(default_factory=dict)
    limit: Count | None = None
    """Reads only the first rows that `where` keeps."""
    held_out: str | list[Text] | None = None
    """The ids of rows that must never be trained on, or a file of them."""
    weight: Positive | None = None
    """This source's share of the stage's examples."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [self.path, self.hub, self.generated].count(None) != 2:
            raise ValueError("give exactly one of path, hub and generated")
        if self.hub is None and (self.config or self.revision):
            raise ValueError("config and revision apply to a hub data set only")
        if self.hub is not None and ("@" in self.hub or not HUB_ID.fullmatch(self.hub)):
            raise ValueError(f"{self.hub!r} is not a Hub id such as owner/name (a revision has its own key)")
        return self

    @property
    def label(self) -> str:
        return self.path or self.hub or f"generated {self.generated}"


def _all_weights_or_none(sources: list[Source]) -> list[Source]:
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("give every source a weight, or none (then each row counts once)")
    return sources


Sources = Annotated[list[Source], Field(min_length=1), AfterValidator(_all_weights_or_none)]
