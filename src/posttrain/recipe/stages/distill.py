"""Define the settings of distillation, in which a model learns a frozen teacher's distribution over each next token."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from posttrain.recipe.common import Count, Positive, RowKind, as_list
from posttrain.recipe.paths import NAMED_OR_MODEL, Shorthand
from posttrain.recipe.rewards import OptionalRewards
from posttrain.recipe.stages.base import TRAINING_MFU, Rollouts, Stage
from posttrain.recipe.stages.grpo import Grpo
from posttrain.recipe.stages.options import Teacher, TrlOptions

# These keys and metrics mean nothing without rewards.
REWARD_KEYS = {"algorithm", "clip_low", "clip_high", "min_spread", "min_best", "refill", "retire_at", "overlong"}
REWARD_KEYS |= {"demonstrations", "teacher_weight"}
REWARD_METRICS = {"reward", "no_verdict", "varied_groups", "dropped_groups", "clipped"}


def _bare_models(teachers: Any) -> list[Any]:
    return [{"model": each} if isinstance(each, str | int) else each for each in as_list(teachers)]


def _listed_models(teachers: Any) -> Any:
    """Leave a single name as it is while layers are merged, since another kind's `teacher` may be plain text."""
    return teachers if isinstance(teachers, str) else _bare_models(teachers)


class Distill(Grpo):
    """The student samples replies, and moves towards the teacher at each of their tokens. Or it reads stored ones."""

    revision = 1
    correction = None
    default_rate = 1e-5
    chosen_by = "val_teacher_kl"
    metric_keys = Grpo.metric_keys | {"teacher", "teacher_weight"}
    curves = ("teacher_kl", "reward", "reply_tokens", "entropy", "learning_rate")
    row_tokens = Stage.row_tokens
    max_validation_rows = 64

    teacher: Annotated[list[Teacher], Field(min_length=1, max_length=8), Shorthand(_listed_models), NAMED_OR_MODEL]
    """The teacher, or a list of several. A bare string is a `model`."""
    replies: Literal["sampled", "stored"] = "sampled"
    """With `sampled`, the data are prompts, and the loss is the reverse KL divergence on the student's own replies.
    With `stored`, the data are conversations, and the loss is the forward KL divergence on their replies."""
    rewards: OptionalRewards = Field(default_factory=list)
    """With any rewards, the loss is GRPO's plus the divergence."""
    teacher_weight: Positive = 1
    """The weight of the divergence beside the rewards' loss."""
    group_size: Count = 4

    @model_validator(mode="before")
    @classmethod
    def _expand_teachers(cls, value: Any) -> Any:
        given = isinstance(value, dict) and value.get("teacher") is not None
        return value | {"teacher": _bare_models(value["teacher"])} if given else value

    @model_validator(mode="after")
    def _check_unused_keys(self) -> Self:
        sampling = Grpo.model_fields.keys() - Stage.model_fields.keys()
        given = self.dump(exclude_defaults=True)
        given |= {f"trl.{key}": None for key in given.get("trl", {}) if key not in TrlOptions.model_fields}
        if self.replies == "stored" and (unused := [key for key in given if key in sampling or "." in key]):
            raise ValueError(f"{unused[0]} is for replies that the stage samples, and `replies` is stored")
        if not self.rewards and (unused := [key for key in given if key in REWARD_KEYS]):
            raise ValueError(f"{unused[0]} is for a stage with `rewards`")
        if self.has_prefixes or self.verl.megatron:
            raise ValueError("a teacher takes neither `prefixes` nor verl.megatron")
        return self

    @model_validator(mode="after")
    def _check_routes(self) -> Self:
        names, named = [teacher.label for teacher in self.teacher], {source.teacher for source in self.data}
        if len(set(names)) < len(names):
            raise ValueError("teacher: give each a `name` of its own")
        reachable = None in named
        for teacher in self.teacher:
            if not reachable and teacher.label not in named:
                raise ValueError(
                    f"teacher: no row would reach '{teacher.label}'. Name it in a source's `teacher`, or give the "
                    "teachers before it a `where`"
                )
            reachable = reachable and bool(teacher.where)
        return self

    @property
    def teachers(self) -> list[Teacher]:
        return self.teacher

    @property
    def frozen_models(self) -> dict[str, str | None]:
        return super().frozen_models | {teacher_input(place): each.model for place, each in enumerate(self.teacher)}

    @property
    def rows(self) -> RowKind:
        return "prompts" if self.rollouts else "sft"

    @property
    def rollouts(self) -> Rollouts | None:  # type: ignore[override]
        return super().rollouts if self.replies == "sampled" else None

    @property
    def assumed_mfu(self) -> float:
        return super().assumed_mfu if self.rollouts else TRAINING_MFU

    @property
    def reserved_tokens(self) -> int:
        return super().reserved_tokens if self.rollouts else 0

    @property
    def _teacher_metrics(self) -> set[str]:
        return {"loss", "teacher_kl"} | {f"teacher_kl/{each.label}" for each in self.teacher if len(self.teacher) > 1}

    @property
    def metrics(self) -> set[str]:
        sampled = super().metrics - (set() if self.rewards else REWARD_METRICS)
        return self._teacher_metrics | (sampled if self.rollouts else {"accuracy", "tokens"})

    @property
    def validation_metrics(self) -> set[str]:
        sampled = super().validation_metrics if self.rewards else self._reply_metrics - REWARD_METRICS
        return self._teacher_metrics | sampled if self.rollouts else self.metrics

    @property
    def card_settings(self) -> dict[str, Any]:
        # A folder's path stays off the card, which is public.
        names = [each.model.rpartition("/")[2] if each.model.startswith("/") else each.model for each in self.teacher]
        sampling = {key: value for key, value in super().card_settings.items() if self.rewards or key != "algorithm"}
        return {"teacher": names, "replies": self.replies} | (sampling if self.rollouts else {})


def teacher_input(place: int) -> str:
    """Return the name of a teacher among the stage's frozen models."""
    return f"teacher-{place}" if place else "teacher"


KIND = Distill
