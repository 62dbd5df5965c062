"""Define the settings of a stage that makes data: it samples replies from a model, and keeps those that pass."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from posttrain.recipe.common import Count, Number, Pattern, RowKind, Settings, Share
from posttrain.recipe.evaluation import EvalResources
from posttrain.recipe.paths import ModelPath
from posttrain.recipe.rewards import OptionalRewards, Reward
from posttrain.recipe.stages import DataStage, read_stage
from posttrain.recipe.stages.base import DEFAULT_MAX_LENGTH
from posttrain.recipe.stages.options import TopP

GENERATE = "generate"
THINKING_TOKENS = 16384
DATA_FILE = "part-00000.jsonl"
"""The rows have the name of a fetched file, so that a later stage reads them as it reads any source."""


class PassRate(Settings):
    min: Share = 0
    """A prompt is left out if a smaller share of its replies passes."""
    max: Share = 1
    """A prompt is left out if a larger share of its replies passes."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self


class Generate(DataStage):
    """This stage trains nothing. A later one reads its rows as the source `{stage: NAME}`."""

    row_tokens = 200

    model: ModelPath | None = None
    """A Hub id or a folder to sample from, with any tokenizer. By default it is the model that `from` names."""
    rewards: OptionalRewards = Field(default_factory=list)
    """A reply passes only if it ends by itself, and passes each of these rewards that applies to its row."""
    pass_score: float = 1
    """A reply passes a reward that gives it at least this. With a negative weight, 1 minus the score is compared."""
    matches: Pattern | None = None
    """A reply passes only if this regular expression is found in its answer."""
    not_matches: Pattern | None = None
    """A reply fails if this regular expression is found in its answer or its reasoning."""
    group_size: Count = 1
    """The number of replies that are sampled for each prompt."""
    max_new_tokens: Count = 1024
    """The most tokens in a reply, and 16,384 by default with `thinking`. They count towards `max_length`, whose default
    here leaves 4,096 tokens for the prompt."""
    temperature: Number = 1
    """The temperature at which replies are sampled, where 0 is greedy."""
    top_p: TopP = 1
    """Sampling keeps only the likeliest tokens that together have this probability."""
    thinking: bool = False
    """If true, the prompt ends in an open think block."""
    write: Literal["replies", "prompts"] = "replies"
    """`replies` writes a conversation for each reply that passes. `prompts` writes each prompt with its `pass_rate`."""
    max_replies: Count | None = None
    """The most replies that are written for one prompt, the best first. By default all that pass and differ are."""
    pass_rate: PassRate = Field(default_factory=PassRate)
    """The range of difficulty of the prompts that are kept."""

    # These keys are in no key of a step, so changing them samples nothing again.
    min_kept: Share = 0.01
    """The stage stops if a smaller share of the prompts gives a row. That is checked from 256 random prompts on."""
    save_every: Count = 256
    """The most prompts between the points from which the stage can resume."""
    resources: EvalResources | None = None
    """The devices and time that the stage gets. By default they are those of `eval.resources`."""

    @model_validator(mode="before")
    @classmethod
    def _leave_room_for_reasoning(cls, value: Any) -> Any:
        """A short limit would silently keep only the traces of easy prompts."""
        unlimited = isinstance(value, dict) and value.get("thinking") is True and value.get("max_new_tokens") is None
        return value | {"max_new_tokens": THINKING_TOKENS} if unlimited else value

    @model_validator(mode="after")
    def _check_compatible_keys(self) -> Self:
        if self.sweep or self.has_prefixes:
            raise ValueError("a generate stage takes neither `sweep` nor `prefixes`")
        if any(source.weight or source.token_share for source in self.data):
            raise ValueError("each prompt is answered once, so a source takes no weight. Use `limit` or `every`")
        if self.model and self.parent:
            raise ValueError("give `model` or `from`, not both")
        if self.temperature == 0 and (self.group_size > 1 or self.top_p < 1):
            raise ValueError("at temperature 0 every reply is the same, so it takes no top_p and a group_size of 1")
        if self.write == "prompts" and self.max_replies:
            raise ValueError("max_replies is for `write: replies`")
        if self.write == "prompts" and not (self.rewards or self.matches or self.not_matches):
            raise ValueError("`write: prompts` measures difficulty, so it needs `rewards`")
        rates = (passed / self.group_size for passed in range(self.write == "replies", self.group_size + 1))
        if not any(map(self.keeps_rate, rates)):
            raise ValueError(f"with a group_size of {self.group_size}, no prompt could be within pass_rate")
        return self

    def length_limit(self, context: int | None) -> int:
        default = DEFAULT_MAX_LENGTH + self.max_new_tokens
        return self.max_length or min(default, context or default)

    def keeps_rate(self, rate: float) -> bool:
        return self.pass_rate.min - 1e-9 <= rate <= self.pass_rate.max + 1e-9

    @property
    def rows(self) -> RowKind:
        return "prompts"

    @property
    def graders(self) -> list[Reward]:
        return self.rewards

    @property
    def opens_thinking(self) -> bool:
        return self.thinking

    @property
    def reserved_tokens(self) -> int:
        return self.max_new_tokens


def read_data_stage(settings: dict[str, Any]) -> DataStage:
    """Validate the settings of any stage that reads rows, as a step stores them."""
    return Generate.model_validate(settings) if settings["kind"] == GENERATE else read_stage(settings)
