"""A recipe says what to compute."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from posttrain.errors import suggest
from posttrain.recipe.common import HUB_ID, Name, Settings, Whole, by_kind
from posttrain.recipe.evaluation import AnswersTask, Eval, Gates
from posttrain.recipe.rewards import Judge
from posttrain.recipe.stages import STAGE_KINDS, Grpo, Stage

BASE = "base"
# Folders of a run, targets of --until and first words of --set.
RESERVED = (BASE, "fetch", "jobs", "export", "eval", "release", "gates", "model", "name", "seed", "site", "stages")


class TinyBase(Settings):
    """A small model of Qwen3.5's architecture, made and pretrained on the spot."""

    context: ClassVar[int] = 4096

    generated: Literal["tiny"]
    steps: Whole = 500


def _with_kinds(stages: Any) -> Any:
    if not isinstance(stages, dict):
        return stages
    return {name: {"kind": name, **stage} if isinstance(stage, dict) else stage for name, stage in stages.items()}


Stages = Annotated[dict[Name, Annotated[SerializeAsAny[Stage], by_kind(STAGE_KINDS)]], BeforeValidator(_with_kinds)]


class Recipe(Settings):
    name: Name
    model: str | TinyBase
    """A Hub id, `id@revision`, a folder (made absolute by loading), or `{generated: tiny}`."""
    seed: Whole = 0
    stages: Annotated[Stages, Field(min_length=1)]
    eval: Eval = Field(default_factory=Eval)
    gates: Gates = Field(default_factory=Gates)

    @field_validator("model", mode="before")
    @classmethod
    def _known_form(cls, model: Any) -> Any:
        if isinstance(model, dict):
            return TinyBase.model_validate(model)
        if not isinstance(model, str) or not (model.startswith("/") or HUB_ID.fullmatch(model)):
            raise ValueError(f"{model!r} is neither an existing folder nor a Hub id such as Qwen/Qwen3.5-2B-Base")
        return model

    @model_validator(mode="after")
    def _linked_stages(self) -> Self:
        earlier = [BASE]
        for name, stage in self.stages.items():
            if name in RESERVED or "." in name:
                raise ValueError(f"a stage cannot be named '{name}': avoid dots and the words {', '.join(RESERVED)}")
            if stage.parent is not None and stage.parent not in earlier:
                raise ValueError(
                    f"stages.{name}.from: '{stage.parent}' is not an earlier stage. {suggest(stage.parent, earlier)}"
                )
            earlier.append(name)
        return self

    @model_validator(mode="after")
    def _known_tasks(self) -> Self:
        tasks = [*self.eval.tasks, *self.eval.release]
        for name, stage in self.stages.items():
            for task in stage.decontaminate if isinstance(stage.decontaminate, list) else []:
                if task not in tasks:
                    raise ValueError(f"stages.{name}.decontaminate: there is no task '{task}'. {suggest(task, tasks)}")
        return self

    @property
    def judges(self) -> list[Judge]:
        places = [(name, "grpo") for name in self.stages] + [(BASE, "eval"), ("export", "eval")]
        return [judge for place in places for judge in self.judges_of(*place)]

    def judges_of(self, name: str, kind: str) -> list[Judge]:
        """Those that a stage's step of this kind calls."""
        stage, tasks = self.stages.get(name), self.eval.release if name == "export" else self.eval.tasks
        rewards = stage.rewards if kind == "grpo" and isinstance(stage, Grpo) else []
        graders = [task.reward for task in tasks.values() if kind == "eval" and isinstance(task, AnswersTask)]
        return [reward for reward in rewards + graders if isinstance(reward, Judge)]

    def parent(self, name: str) -> str:
        order = [BASE, *self.stages]
        return self.stages[name].parent or order[order.index(name) - 1]

    def lineage(self, name: str) -> list[str]:
        """The base, then every stage that leads to this one, then itself."""
        return [BASE] if name == BASE else [*self.lineage(self.parent(name)), name]
