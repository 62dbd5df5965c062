"""Define the settings of every kind of stage that can learn from its own replies to prompts."""

from typing import Self

from pydantic import model_validator

from posttrain.recipe.common import Count, Positive, RowKind
from posttrain.recipe.rewards import Reward, Rewards
from posttrain.recipe.stages.base import Stage


class SamplingStage(Stage):
    metric_keys = Stage.metric_keys | {"temperature"}

    rewards: Rewards | None = None
    """A reply's reward is the weighted sum of those that apply to its row."""
    group_size: Count = 8
    """The number of replies that are sampled for each prompt. With rewards it must be at least 2."""
    max_new_tokens: Count = 256
    """The most tokens in a reply, or with tools in each turn. They count towards `max_length`."""
    temperature: Positive = 1
    """The temperature at which replies are sampled."""
    thinking: bool = False
    """If true, the prompt ends in an open think block."""
    min_spread: Positive | None = None
    """A group is dropped if its best and worst rewards are closer than this."""

    @model_validator(mode="after")
    def _comparable_group(self) -> Self:
        if self.group_size < 2 and (self.rewards or not self.teachers):
            raise ValueError("group_size must be at least 2: the stage learns by comparing the replies to one prompt")
        return self

    @property
    def rows(self) -> RowKind:
        return "prompts" if self.rewards else "preference"

    @property
    def graders(self) -> list[Reward]:
        return self.rewards or []

    @property
    def opens_thinking(self) -> bool:
        return self.thinking

    @property
    def reserved_tokens(self) -> int:
        return self.max_new_tokens if self.rewards else 0


SAMPLING_KEYS = SamplingStage.model_fields.keys() - Stage.model_fields.keys()
