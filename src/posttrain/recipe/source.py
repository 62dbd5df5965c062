"""Define a data source, which says where rows come from and which of them to use."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from posttrain.recipe.common import HUB_ID, Count, LanguageCode, Pattern, Positive, Settings, Share, Text, as_list
from posttrain.recipe.paths import DocumentsPath, FilePath, Shorthand
from posttrain.utils.errors import suggest

ToyTrainingSet = Literal["sft", "dpo", "grpo", "tool-sft", "tools", "safety", "copies", "zeros", "replay"]
ToyTestSet = Literal["copy-test", "last-test", "largest-test", "pairs-test", "sums-test", "safety-test"]
ToyShellSet = Literal["shell-sft", "shell", "shell-test"]
ToySet = Literal[
    ToyTrainingSet, ToyTestSet, ToyShellSet, "copy-more", "last-more", "largest-more", "sums-more", "safety-more"
]
Lengths = Annotated[list[Count], BeforeValidator(as_list), Field(min_length=1)]
ConditionValues = Annotated[list[str | bool | int | float], BeforeValidator(as_list)]

# Rows are read from these columns. In the first two groups, the first column that has a value is used.
PROMPT_COLUMNS = ("messages", "conversations", "source_prompt", "instruction", "question", "problem", "prompt", "query")
REPLY_COLUMNS = ("output", "completion", "response", "solution", "answer", "target")
CONTENT_COLUMNS = (*PROMPT_COLUMNS, *REPLY_COLUMNS, "input", "text", "chosen", "rejected")
FIELDS = (
    *CONTENT_COLUMNS,
    *("context", "history", "system", "system_prompt", "tools", "functions", "choices", "options"),
    *("final_answer", "expected_answer", "correct_answer"),
    *("ground_truth", "reward_model", "instruction_id_list", "kwargs", "reward", "dataset"),
    *("language", "lang", "locale", "id", "prefix", "demonstrations", "label", "kto_tag"),
)
DOCUMENT_ROWS = 256
"""This many examples are made from `documents` if there is no `limit`."""


class Condition(Settings):
    """A condition tests one column. Every part that is given must hold."""

    among: ConditionValues | None = Field(default=None, alias="in")
    """A row is kept only if the column has one of these values."""
    not_among: ConditionValues | None = Field(default=None, alias="not")
    """A row is left out if the column has one of these values."""
    matches: Pattern | None = None
    """A row is kept only if this regular expression is found in the column."""
    not_matches: Pattern | None = None
    """A row is left out if this regular expression is found in the column."""
    min: float | None = None
    """The lowest number to keep."""
    max: float | None = None
    """The highest number to keep."""

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError(f"give values, or any of {', '.join(self.written_keys())}")
        return self


def _values_mean_in(value: Any) -> Any:
    return value if isinstance(value, dict | Condition) else {"in": value}


def _known_fields(columns: dict[str, Any]) -> dict[str, Any]:
    for field, column in columns.items():
        if column is not None and field not in FIELDS:
            hint = f"Write {{{column}: {field}}}." if column in FIELDS else suggest(field, FIELDS)
            raise ValueError(f"'{field}' is not a field that posttrain reads, and your own column goes second. {hint}")
    return columns


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not an encoding such as windows-1252, mac-roman or shift-jis") from None
    return name


Where = dict[Text, Annotated[Condition, BeforeValidator(_values_mean_in)]]


class Source(Settings):
    path: FilePath | None = None
    """A local file, folder or glob. Give exactly one of `path`, `hub`, `generated`, `documents` and `stage`."""
    hub: str | None = None
    """The id of a data set on the Hugging Face Hub."""
    generated: ToySet | None = None
    """The name of one of the `tiny` recipe's generated data sets."""
    documents: DocumentsPath | None = None
    """A file, folder or glob of texts, from which long SFT examples are made."""
    stage: Text | None = None
    """The name of an earlier `generate` stage, whose rows are read."""
    lengths: Lengths | None = None
    """With `documents`, the examples' token counts. By default they are a quarter, half and all of `max_length`."""
    file: Text | None = None
    """One file of a Hub data set to read, in place of a config and split."""
    config: Text | None = None
    """The config to read from a Hub data set."""
    split: Text = "train"
    """The split to read from a Hub data set, or from a folder whose file names mention several splits."""
    revision: Text | None = None
    """The branch, tag or commit of a Hub data set."""
    sheet: Text | None = None
    """The sheet to read from an Excel workbook that has several."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The encoding of text files that are not Unicode, such as `windows-1250`. By default it is detected."""
    columns: Annotated[dict[str, Text | None], AfterValidator(_known_fields)] = Field(default_factory=dict)
    """This maps fields to your columns, as in `{prompt: frage, answer: best.text}`. `null` ignores a column."""
    language: LanguageCode | None = None
    """The language of the rows that have no `language`, `lang` or `locale` column."""
    where: Where = Field(default_factory=dict)
    """A row is kept only if it meets the condition on each column named here."""
    limit: Count | None = None
    """Only this many rows are read, after `where`. With `documents`, this many examples are made, or else 256."""
    every: Count = 1
    """One row in this many is read, before `where`. Use it for a sample that spans a sorted data set."""
    reasoning: bool = True
    """`false` removes the reasoning from the replies, which then train with thinking off."""
    prefixes: FilePath | None = None
    """The folder that holds the files of embedding vectors that rows name in `prefix`."""
    inject: Literal["embeddings", "residual"] | None = None
    """How the model reads `prefixes`. By default they are `embeddings` before the prompt. With `residual`, their
    directions are added to placeholders in the prompt, after layer 1."""
    held_out: FilePath | list[Text] | None = None
    """Rows whose `id` is listed here are never used to train or validate, nor are the stage's other rows with the same
    prompt. Give a list, or a file with one id on each line."""
    weight: Positive | None = None
    """This source's share of the stage's rows. Give a weight to every source or to none."""
    token_share: Annotated[Share, Field(gt=0, lt=1)] | None = None
    """This source's share of the stage's tokens, in place of a weight. It is added to the mix of the other sources."""
    teacher: Text | None = None
    """In a `distill` stage with several teachers, the name of the one that teaches this source's rows."""
    license: Text | None = None
    """The data's licence for the model card, such as `cc-by-4.0`. By default it is taken from a Hub data set's card.
    Changing it repeats no training."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if [self.path, self.hub, self.generated, self.documents, self.stage].count(None) != 4:
            raise ValueError("give exactly one of path, hub, documents, stage and generated")
        if self.hub is None and (self.config or self.revision or self.file):
            raise ValueError("config, revision and file apply to a hub data set only")
        if self.file and (self.config or self.split != "train"):
            raise ValueError("a file has no config or split")
        if self.file and (self.file.startswith("/") or ".." in self.file.split("/")):
            raise ValueError("file is a path within the data set")
        if self.weight and self.token_share:
            raise ValueError("give weight or token_share, not both")
        if self.inject and not self.prefixes:
            raise ValueError("inject says how `prefixes` are read, and there are none")
        if self.lengths and not self.documents:
            raise ValueError("lengths are those of the examples that are made from `documents`")
        row_keys = {"where", "columns", "held_out", "every", "split", "prefixes"}
        if self.documents and (selecting := self.dump(exclude_defaults=True, include=row_keys)):
            raise ValueError(f"documents are read whole, so they take no {min(selecting)}")
        if self.hub is not None and ("@" in self.hub or not HUB_ID.fullmatch(self.hub)):
            raise ValueError(f"{self.hub!r} is not a Hub id such as owner/name (a revision has its own key)")
        return self

    def example_lengths(self, limit: int) -> list[int]:
        """Return the lengths of the examples that are made from `documents`, where none may exceed `limit`."""
        return self.lengths or [limit // 4, limit // 2, limit]

    @property
    def label(self) -> str:
        if self.stage:
            return f"stage {self.stage}"
        return self.path or self.documents or self.hub or f"generated {self.generated}"


def _all_weights_or_none(sources: list[Source]) -> list[Source]:
    shares = [source.token_share for source in sources if source.token_share]
    if len({source.weight is None for source in sources if not source.token_share}) > 1:
        raise ValueError("give every source a weight, also one that `data+` adds, or none (then each row counts once)")
    if len(shares) == len(sources) or sum(shares) >= 1:
        raise ValueError("the token shares must leave some of the tokens to a source that has no token_share")
    return sources


def _bare_paths(sources: Any) -> list[Any]:
    return [{"path": source} if isinstance(source, str) else source for source in as_list(sources)]


Sources = Annotated[list[Source], Field(min_length=1), AfterValidator(_all_weights_or_none), Shorthand(_bare_paths)]
