"""Define the settings that all kinds of evaluation task share, and what a kind declares about itself."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from posttrain.recipe.common import Count, Name, RowKind, Settings, Share, Whole
from posttrain.recipe.rewards import AnyReward, Judge, Reward
from posttrain.recipe.source import Source, Sources
from posttrain.recipe.tools import Tool
from posttrain.utils.errors import InputError

GATING = {"tolerance", "min", "since"}
SECOND_LOOK = {"second_data", "second_limit", "second_harmful", "second_harmless", "second_answers"}
"""Only a gate's second look reads these keys, so they are in no evaluation's key."""
SECOND_LOOK_FACTOR = 3
FIRST = "first"
REST = "rest"


def task_of(score: str) -> str:
    """Return the task that a score belongs to. For example, `needle@4096` is a score of the task `needle`."""
    return score.partition("@")[0]


class Task(Settings):
    """Every kind of task has these settings. The planner and the report ask a task only what is defined here."""

    generates: ClassVar[bool] = True
    """The model writes a reply. Otherwise it ranks an item's two `choices`, of which the first is right."""
    row_kind: ClassVar[RowKind | None] = "prompts"
    """The rows of `data` are read as this kind. None means that the task has a format of its own."""
    source_fields: ClassVar[tuple[str, ...]] = ("data",)
    """These fields hold sources. Each source is fetched, and its content is in the key."""
    keyed_by_content: ClassVar[set[str]] = set()
    """The key hashes what these other fields refer to, and not their spelling."""
    decontaminate: ClassVar[bool] = True
    """Training rows that hold one of the task's questions are removed."""
    items_depend_on_model: ClassVar[bool] = False
    """The items are sized in the base's tokens or hold its replies, so compared models must share one set."""
    items_hold_prompts: ClassVar[bool] = True
    """The report can show an item's `prompt` beside the replies to it."""
    takes_prefixes: ClassVar[bool] = False
    """The rows may come with embedding prefixes, unless the task offers tools."""
    has_heat_map: ClassVar[bool] = False
    """The scores are named `NAME@LENGTH`, and the report draws them by length and depth."""
    reads_documents: ClassVar[bool] = False
    """A source in `data` may be `documents`."""
    own_engine: ClassVar[bool] = False
    """The task needs our own forward pass, so vLLM scores it only where a model is split over several GPUs."""
    measures_stopping: ClassVar[bool] = False
    """A gate also compares how many of the other tasks' replies end by themselves."""
    built_in_items: ClassVar[int] = 0
    """The kind has this many questions of its own, which it asks if there is no `data`."""
    revision: ClassVar[int] = 1
    """Raise this when the kind's items change, so that stored scores of the earlier items are not reused."""

    kind: str
    """The kind of task. By default it is `lm_eval` if there is a `task`, else the task's name if that is a kind, else
    `answers` if there is `data`, and otherwise `lm_eval`."""
    data: Sources | None = None
    """The task's items. They replace an lm-eval task's data set, or the built-in questions of `stop` and `identity`."""
    limit: Count | None = None
    """Each score uses this many items, from the first. In an lm-eval group, the limit applies to each task."""
    max_new_tokens: Count = 256
    """The most tokens in a reply. With tools, the limit applies to each turn."""
    thinking: bool | Literal["both"] = False
    """If true, the model reasons first, and only the text after the reasoning is scored, so unfinished reasoning is no
    answer. `both` gives the scores `@thinking` and `@direct`."""

    # Only gates read these three, so changing them repeats no evaluation.
    tolerance: Share | None = None
    """The largest drop in this task's score that passes a gate. By default it is `gates.tolerance`, or a quarter of
    that for `long_text`."""
    min: Share | None = None
    """A stage that scores less fails, whatever others scored. Use it for `stop`, on which a base scores near zero."""
    since: Name | None = None
    """The task is gated from this stage on, or from the `first`. That stage's score replaces the base's, and earlier
    stages are only scored. Use it where a base wins by default, as by never refusing, or a later stage teaches the
    skill."""

    second_data: Sources | None = None
    """More items, in the format of `data`. A gate asks them only if a score looks worse, after those beyond `limit`."""
    second_limit: Whole | None = None
    """The most items that a gate's second look takes from each set. By default it is three times `limit`. With 0, the
    task gets no second look."""

    @model_validator(mode="after")
    def _check_data_and_thinking(self) -> Self:
        sources = [source for task in [self, *self.second_sets.values()] for source in task.data or []]
        if any(each.weight or each.token_share or each.held_out or each.lengths for each in sources):
            raise ValueError("evaluation counts each item once, so its data takes no weight, held_out or lengths")
        if any(each.documents for each in sources) and not self.reads_documents:
            raise ValueError("`documents` are for a task of the kind `long_text`")
        if self.has_prefixes and (self.offered_tools or not self.takes_prefixes):
            raise ValueError("`prefixes` are for a task of the kind `answers`, without tools")
        if self.thinking and not self.generates:
            raise ValueError("this task ranks given replies, so the model has no turn in which to think")
        return self

    @property
    def has_prefixes(self) -> bool:
        return any(source.prefixes for source in [*(self.data or []), *(self.second_data or [])])

    @property
    def second_items(self) -> int | None:
        """Return the most items that a second look takes from one set, or None for all of them."""
        return (self.limit and SECOND_LOOK_FACTOR * self.limit) if self.second_limit is None else self.second_limit

    @property
    def second_sets(self) -> dict[str, Self]:
        """Return the tasks whose items a second look asks, by name. Items of the first look are later left out."""
        return (
            {}
            if self.second_limit == 0
            else {name: self._variant(own) for name, own in self.second_set_changes().items()}
        )

    def second_set_changes(self) -> dict[str, dict[str, Any]]:
        """Return, for each further set of items, the settings that differ from the task's own."""
        rest = {REST: {"limit": self.limit + (self.second_items or 0)}} if self.limit else {}
        return rest | ({"second_data": {"data": self.second_data}} if self.second_data else {})

    def _variant(self, changes: dict[str, Any]) -> Self:
        cleared = dict.fromkeys(SECOND_LOOK.intersection(type(self).model_fields))
        return self.model_copy(update=cleared | {"limit": self.second_items} | changes)

    @property
    def sources(self) -> dict[str, list[Source]]:
        """Return the sources to fetch, by field."""
        return {field: getattr(self, field) or [] for field in self.source_fields}

    @property
    def indirect_fields(self) -> set[str]:
        """Return the fields whose written values do not decide a score."""
        return {*self.source_fields, *self.keyed_by_content, *GATING, *SECOND_LOOK}

    @property
    def graders(self) -> list[Reward]:
        """Return the rewards that score replies. Their files and judges are fetched and are in the key."""
        return []

    @property
    def offered_tools(self) -> list[Tool]:
        """Return the tools that the model may call. Their files are fetched and are in the key."""
        return []

    @property
    def turns_per_item(self) -> float:
        """Return how many replies or turns `plan` assumes for an item."""
        return 1

    @property
    def worked_examples(self) -> int:
        """Return how many of the last rows are not scored, and are shown to a base as worked examples."""
        return 0

    @property
    def lm_eval_download(self) -> str | None:
        """Return the name of the lm-eval task whose data sets must be downloaded, if there is one."""
        return None

    @property
    def opponent(self) -> str | None:
        """Return the model whose replies are generated first and added to the items as `opponent`, if there is one."""
        return None

    def lengths_within(self, context: int | None) -> list[int]:
        """Return the prompt lengths that each get a score on a model with this context length."""
        return []

    def questions_at(self, length: int) -> int:
        """Return the number of questions that share one prompt of this length."""
        return 1

    def default_tolerance(self, of_gates: float) -> float:
        """Return the tolerance that holds if the task sets none."""
        return of_gates

    def check_context(self, name: str, context: int | None) -> None:
        """Refuse a task that is too long for a model with this context length."""
        if context and (longest := max(self.lengths_within(context), default=0)) > context:
            raise InputError(f"The task {name} has a length of {longest}, and the model's context is {context}.")

    def score_warning(self, name: str, score: dict[str, Any]) -> str | None:
        """Return a warning about a score of any model but the base, or None."""
        return None


class RewardedTask(Task):
    """A reward scores this task's replies."""

    keyed_by_content = Task.keyed_by_content | {"reward"}

    data: Sources
    reward: AnyReward
    """The reward that scores each reply from 0 to 1. It takes no weight."""

    @model_validator(mode="after")
    def _scores_each_item_alone(self) -> Self:
        ranks = isinstance(self.reward, Judge) and self.reward.mode == "rank"
        if self.reward.weight != 1 or (ranks and not self.opponent):
            raise ValueError("each item gets a score from 0 to 1, so the reward takes no weight and cannot rank")
        return self

    @property
    def graders(self) -> list[Reward]:
        return [self.reward]
