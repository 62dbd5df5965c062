"""The settings of evaluation tasks and gates."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from posttrain.recipe.common import Count, Name, Settings, Share, Whole, as_list, by_kind
from posttrain.recipe.rewards import AnyReward, Judge, Reward
from posttrain.recipe.source import Sources


class Task(Settings):
    kind: str
    data: Sources | None = None
    limit: Count | None = None
    """Scores only the first items."""
    max_new_tokens: Count = 256
    thinking: bool = False

    # Read by gates only, so changing them repeats no evaluation.
    tolerance: Share | None = None
    min: Share | None = None
    """The lowest score that a trained stage may have, whatever its parent and the base scored."""

    @model_validator(mode="after")
    def _unweighted(self) -> Self:
        if any(source.weight or source.held_out for source in self.data or []):
            raise ValueError("evaluation counts each item once, so its data takes no weight or held_out")
        return self


class StockTask(Task):
    """One of lm-eval's own tasks. `data` stands in for its data set."""

    task: str
    metric: str | None = None
    """`metric` or `metric,filter`. By default, the task's first."""
    shots: Whole | None = None
    max_new_tokens: Count | None = None  # type: ignore[assignment]
    """By default, the task's own."""


class AnswersTask(Task):
    """The share of questions answered correctly."""

    data: Sources
    reward: AnyReward = Reward(kind="math")
    shots: Whole = 3
    """Worked examples for a base that is prompted as plain text. They are the last rows, and are not scored."""

    @model_validator(mode="after")
    def _scores_each_item_alone(self) -> Self:
        if self.reward.weight != 1 or (isinstance(self.reward, Judge) and self.reward.mode == "rank"):
            raise ValueError("each item gets a score from 0 to 1, so the reward takes no weight and cannot rank")
        return self


class PreferenceTask(Task):
    """The share of pairs whose chosen reply is the more likely."""

    data: Sources


class NeedleTask(Task):
    """The share of numbers found in generated filler text, at each length."""

    data: None = None
    lengths: Annotated[list[Count], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """Tokens of prompt and reply together. By default 1,024, or the model's context if that is shorter."""
    limit: Count = 32
    max_new_tokens: Count = 24

    @model_validator(mode="after")
    def _room_for_a_prompt(self) -> Self:
        if self.lengths and min(self.lengths) <= self.max_new_tokens:
            raise ValueError(f"each length must exceed max_new_tokens ({self.max_new_tokens}), which it includes")
        return self


class StopTask(Task):
    """The share of chat replies that end by themselves."""

    limit: Count = 32
    max_new_tokens: Count = 128


TASK_KINDS: dict[str, type[Task]] = {
    "lm_eval": StockTask,
    "answers": AnswersTask,
    "preference": PreferenceTask,
    "needle": NeedleTask,
    "stop": StopTask,
}


def _with_kind(name: str, task: Any) -> Any:
    if not isinstance(task, dict):
        return task
    implied = "answers" if "data" in task else "lm_eval"
    kind = task.get("kind") or ("lm_eval" if "task" in task else name if name in TASK_KINDS else implied)
    return {**({"task": name} if kind == "lm_eval" else {}), **task, "kind": kind}


def _with_kinds(tasks: Any) -> Any:
    return {name: _with_kind(name, task) for name, task in tasks.items()} if isinstance(tasks, dict) else tasks


Tasks = Annotated[dict[Name, Annotated[SerializeAsAny[Task], by_kind(TASK_KINDS)]], BeforeValidator(_with_kinds)]


class Eval(Settings):
    tasks: Annotated[Tasks, Field(min_length=1)] = Field(default={"needle": {}, "stop": {}}, validate_default=True)
    """Scored on the base and after every stage, and gated."""
    release: Tasks = Field(default_factory=dict)
    """Scored once, on the exported model."""
    base_prompt: Literal["best", "plain", "chat"] = "best"
    """How the base is prompted. `best` tries both ways and keeps the higher score of each task."""
    batch_tokens: Count = 16384

    @model_validator(mode="after")
    def _release_is_not_gated(self) -> Self:
        for name, task in self.release.items():
            if task.min is not None or task.tolerance is not None:
                raise ValueError(f"no gate reads release.{name}, so it takes no min or tolerance. Move it to tasks")
        return self


class Gates(Settings):
    tolerance: Share = 0.02
    alpha: Annotated[Share, Field(gt=0, le=0.5)] = 0.05
    """The chance that noise alone stops a run."""
    strict: bool = False
    """Also stops at an inconclusive drop."""
