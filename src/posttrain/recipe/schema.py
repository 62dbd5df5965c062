"""Define a recipe, which says what to compute, and how its stages depend on each other."""

from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from posttrain.recipe import branching
from posttrain.recipe.common import Name, Settings, Text, Whole, by_kind, validate_model_name
from posttrain.recipe.evaluation import Eval, Gates
from posttrain.recipe.generate import GENERATE, Generate
from posttrain.recipe.merge import Merge, is_external
from posttrain.recipe.paths import FilePath, ModelPath, PathMark
from posttrain.recipe.rewards import Judge
from posttrain.recipe.stages import CONTINUED, STAGE_KINDS, BaseStage, DataStage, Stage
from posttrain.recipe.tasks import FIRST, Task
from posttrain.recipe.tools import McpTool
from posttrain.utils.errors import suggest


class Export(Settings):
    stage: Name | None = None
    """The stage whose model is exported. By default it is the last, provided that all other stages lead to it or are
    forks of the same stage as it."""
    license: Text | None = None
    """The licence on the model's card. By default it is the base's. The base's `LICENSE` file is always copied."""


BASE, VALIDATION = "base", "validation"
QWEN_TEMPLATE = "qwen3.5"
# No stage may have these names, which are folders of a run, targets of --until or first words of --set.
RESERVED = (
    *(BASE, "fetch", "jobs", "export", "eval", "release", "gates"),
    *("model", "name", "seed", "site", "stages", "quantize", "adapter", "compare"),
)
KINDS: dict[str, type[BaseStage]] = {**STAGE_KINDS, "merge": Merge, GENERATE: Generate}


class TinyBase(Settings):
    context: ClassVar[int] = 4096

    generated: Literal["tiny"]
    """`tiny` generates and pretrains a small model of Qwen3.5's architecture, in place of a real base."""
    steps: Whole = 500
    """The number of updates for which the tiny base is pretrained."""
    tool: Literal["calculator", "bash"] = "calculator"
    """The tiny tokenizer has single tokens for the description and the calls of this tool."""


def _with_kind(name: str, stage: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Infer a stage's `kind`, and let a fork inherit. `tools` and `safety` name a purpose, not a kind."""
    other, update = branching.split_checkpoint(str(stage.get("from")))
    origin = earlier[other] if update and isinstance(earlier.get(other), dict) else {}
    kind = stage.get("kind") or name
    if kind in ("tools", "safety"):
        kind = "grpo" if stage.get("rewards") or stage.get("tools") else "sft"
    if not stage.get("kind") and kind not in KINDS:
        kind = "merge" if "of" in stage else "distill" if "teacher" in stage else origin.get("kind", kind)
    if update and kind == origin.get("kind") and kind in STAGE_KINDS:
        stage = branching.inherit_settings(stage, origin, update)
    return stage | {"kind": kind}


def _with_kinds(stages: Any) -> Any:
    if not isinstance(stages, dict):
        return stages
    done: dict[str, Any] = {}
    for name, stage in stages.items():
        done[name] = _with_kind(name, stage, done) if isinstance(stage, dict) else stage
    return done


Stages = Annotated[dict[Name, Annotated[SerializeAsAny[BaseStage], by_kind(KINDS)]], BeforeValidator(_with_kinds)]


def _own_frozen_models(stage: BaseStage) -> list[str]:
    """Return the recipe's own models among those that a stage's loss runs."""
    frozen = stage.frozen_models.values() if isinstance(stage, Stage) else []
    return [model for model in frozen if model and not is_external(model)]


class Recipe(Settings):
    name: Name
    """The name of the run's folder. By default it is the file's stem. It is never inherited."""
    model: ModelPath | TinyBase
    """The base model: a Hub id, `id@revision`, a folder, or `{generated: tiny}`."""
    chat_template: Annotated[str, PathMark("file", lambda text, settings: text != QWEN_TEMPLATE)] | None = None
    """`qwen3.5` or a Jinja file replaces the base's chat template in every step and in the export."""
    quantize: Literal["nf4"] | None = None
    """`nf4` loads the base in four bits in every step. The stages then train one LoRA adapter."""
    adapter: FilePath | None = None
    """With `quantize`, the folder of a LoRA adapter for the base, which the stages continue to train."""
    seed: Whole = 0
    """The seed for the data's order, the validation split, sampling and the tiny base."""
    stages: Stages
    """The stages by name. They run in the order written."""
    eval: Eval = Field(default_factory=Eval)
    """The tasks on which every model is scored."""
    gates: Gates = Field(default_factory=Gates)
    """The rules by which a drop in a score stops the run."""
    compare: Annotated[list[Name], Field(min_length=2)] | None = None
    """Two or more stages, or `base`, whose scores are compared at the end of the run."""
    export: Export | Literal[False] = Field(default_factory=Export)
    """The settings of the export. `false` exports nothing."""

    @model_validator(mode="before")
    @classmethod
    def _propagate_quantize(cls, recipe: Any) -> Any:
        """Copy `quantize` into each stage, since a stage's memory and devices depend on it."""
        if not (isinstance(recipe, dict) and isinstance(recipe.get("stages"), dict)):
            return recipe
        way, stages = recipe.get("quantize"), dict(recipe["stages"])
        for name, stage in [item for item in stages.items() if isinstance(item[1], dict)]:
            if stage.get("quantize", way) != way:
                raise ValueError(
                    f"stages.{name}.quantize: it holds for every step, so write it at the top of the recipe"
                )
            if way and ("of" in stage or (stage.get("kind") or name) == "merge"):
                raise ValueError(f"stages.{name}: with `quantize` the stages give adapters, which cannot be merged")
            if way == "nf4" and (stage.get("kind") or name) != GENERATE:
                stages[name] = ({} if "@" in str(stage.get("from")) else {"lora": True}) | stage | {"quantize": way}
        return recipe | {"stages": stages}

    @model_validator(mode="after")
    def _check_quantize(self) -> Self:
        if self.adapter and not self.quantize:
            raise ValueError("adapter is for a recipe with `quantize`. Otherwise fold it in with a merge stage")
        scales = {branching.lora_scale(stage) for stage in self.trained_trials.values()} if self.quantize else set()
        if self.quantize and self.eval.engine == "vllm":
            raise ValueError("a quantised model is evaluated with transformers, so eval.engine cannot be vllm")
        if len(scales) > 1:
            raise ValueError("with `quantize` the stages share one adapter, so `lora` must have one rank and alpha")
        return self

    @field_validator("export", mode="before")
    @classmethod
    def _export_or_none(cls, export: Any) -> Any:
        return export is not False and Export.model_validate({} if export is True else export)

    @field_validator("model", mode="before")
    @classmethod
    def _known_form(cls, model: Any) -> Any:
        return TinyBase.model_validate(model) if isinstance(model, dict) else validate_model_name(model)

    @model_validator(mode="after")
    def _linked_stages(self) -> Self:
        earlier = [BASE]
        for name, stage in self.stages.items():
            if name in RESERVED or "." in name or (name == VALIDATION and self.eval.validation):
                raise ValueError(f"a stage cannot be named '{name}': avoid dots and the words {', '.join(RESERVED)}")
            named = {"from": [stage.parent]}
            named |= {"of": [*(stage.of or [])], "anchor": [stage.anchor]} if isinstance(stage, Merge) else {}
            for key, models in named.items():
                for model in (each for each in models if each and (key == "from" or not is_external(each))):
                    self._check_named(f"stages.{name}.{key}", model, earlier)
            for trial in self.trials_of(name).values():
                if problem := self._input_error(name, trial.stage, earlier) or self._link_error(name, trial.stage):
                    raise ValueError(f"stages.{name}: {problem}")
            earlier += [] if isinstance(stage, Generate) else [name]
        for name in self.compare or []:
            if name not in earlier or (self.compare or []).count(name) > 1:
                raise ValueError(f"compare: '{name}' is no stage, or is named twice. {suggest(name, earlier)}")
        if self.export and self.export.stage and self.export.stage not in earlier[1:]:
            raise ValueError(f"export.stage: there is no such stage. {suggest(self.export.stage, earlier[1:])}")
        return self

    def _check_named(self, place: str, model: str, earlier: list[str]) -> None:
        name, update = branching.split_checkpoint(model)
        if name in self.generating:
            raise ValueError(f"{place}: {name} makes data, and no model. Read it with `data: {{stage: {name}}}`")
        if name not in earlier:
            folder = "" if place.endswith(".from") else f" For a folder, write ./{name}."
            raise ValueError(f"{place}: '{name}' is not an earlier stage. {suggest(name, earlier)}{folder}")
        if update and name not in self.trained:
            raise ValueError(f"{place}: {name} does not train, so it has no update {update}")

    def _input_error(self, name: str, stage: BaseStage, earlier: list[str]) -> str | None:
        """Check the stages that teach this one or make its data."""
        for model in _own_frozen_models(stage):
            if model not in earlier:
                return (
                    f"its teacher '{model}' is no earlier stage. {suggest(model, earlier)} For a folder, write ./NAME"
                )
        if isinstance(stage, Generate) and stage.model in earlier:
            return f"`model` is for a Hub id or a folder. Write `from: {stage.model}`"
        made = [each for each in takewhile(name.__ne__, self.stages) if each in self.generating]
        for source in stage.data if isinstance(stage, DataStage) else []:
            if source.stage and source.stage not in made:
                return f"data: '{source.stage}' is no earlier generate stage. {suggest(source.stage, made)}".strip()
            if source.path and (word := Path(source.path).name) in made and not Path(source.path).exists():
                return f"data: a bare word is a path. For the rows of that stage, write {{stage: {word}}}"
            if source.stage and isinstance(stage, DataStage):
                written, wanted = self.generating[source.stage].write, stage.rows
                if wanted != "prompts" and (wanted, written) != ("sft", "replies"):
                    return f"data: {source.stage} writes {written}, and this stage needs {wanted} rows"
        return None

    def _link_error(self, name: str, stage: BaseStage) -> str | None:
        if isinstance(stage, Generate):
            return None
        if isinstance(stage, Merge):
            first, *others = self.merged(name)
            origin = self.trained.get(first)
            if stage.by_step and not is_external(first) and origin is None:
                return f"steps and last choose among the checkpoints of a stage that trains, and {first} is none"
            if stage.last and origin and not (stage.every or origin.keep_every):
                return f"`last` needs `every`, or keep_every in {first}"
            if not (others or stage.by_step or is_external(first) or stage.adapter or stage.method != "average"):
                fix = "Give more under `of`, or steps, last, a method or an adapter"
                return f"{first} alone is nothing to merge. {fix}"
            return None
        assert isinstance(stage, Stage)
        parent, update = self.start(name)
        if not (update and self.continues(name)):
            return "`schedule: continued` is for a fork, `from: STAGE@N`" if stage.schedule == CONTINUED else None
        origins = [trial.stage for trial in self.trials_of(parent).values()]
        problems = (branching.fork_error(stage, origin) for origin in origins if isinstance(origin, Stage))
        return next((f"it forks from {parent}, and {problem}" for problem in problems if problem), None)

    @model_validator(mode="after")
    def _check_task_and_model_names(self) -> Self:
        tasks = [name for name, _ in self.eval.every_task]
        for name, stage in self.reading.items():
            for each in stage.decontaminate if isinstance(stage.decontaminate, list) else []:
                if each not in tasks:
                    raise ValueError(f"stages.{name}.decontaminate: there is no task '{each}'. {suggest(each, tasks)}")
        for name in self.eval.references:
            if name in (*RESERVED, *self.stages) or "." in name:
                raise ValueError(f"eval.references: '{name}' holds a dot, or is the name of a stage or reserved")
        if self.eval.references and self.exported and not self.eval.release:
            raise ValueError("eval.references are scored on the tasks of eval.release, and there are none")
        for name, task in self.eval.every_task:
            if self.stages and task.since not in (None, FIRST, *self.modelling):
                raise ValueError(f"eval.tasks.{name}.since: {suggest(str(task.since), [FIRST, *self.modelling])}")
            for source in (
                each for own in (task, *task.second_sets.values()) for every in own.sources.values() for each in every
            ):
                if source.stage or source.teacher:
                    raise ValueError(
                        f"{name}: a task's data is fixed before any training, so it takes no stage or teacher"
                    )
            named = [BASE, *self.eval.references]
            if task.opponent and task.opponent not in named and "/" not in task.opponent:
                raise ValueError(f"{name}.against: '{task.opponent}' is no model. {suggest(task.opponent, named)}")
        return self

    @property
    def scoring_steps(self) -> list[tuple[str, str]]:
        """Return the name and kind of every step that could call a judge."""
        own = [(name, kind) for name, stage in self.stages.items() for kind in (stage.kind, "sample")]
        validated = [(label, "eval") for label in self.trials if label not in self.stages]
        return [*own, (BASE, "eval"), ("export", "eval"), *validated[:1]]

    @property
    def judges(self) -> list[Judge]:
        return [judge for place in self.scoring_steps for judge in self.judges_of(*place)]

    @property
    def secret_variables(self) -> list[str]:
        """Return the environment variables that hold the keys of judges and of tools' servers."""
        owners: list[DataStage | Task] = [*self.reading.values(), *(task for _, task in self.eval.every_task)]
        servers = [tool for owner in owners for tool in owner.offered_tools if isinstance(tool, McpTool)]
        tokens = [name for server in servers for name in (server.token_env, *server.pass_env) if name]
        return [*(judge.key_variable for judge in self.judges), *tokens]

    def judges_of(self, name: str, kind: str) -> list[Judge]:
        """Return the judges that the step of this kind calls, for the stage or model of this name."""
        return [
            reward for owner in self.scorers_of(name, kind) for reward in owner.graders if isinstance(reward, Judge)
        ]

    def scorers_of(self, name: str, kind: str) -> list[DataStage | Task]:
        """Return the stage or the tasks whose replies the step of this kind samples and scores."""
        released = self.exported and name in ("export", *self.eval.references)
        stage = self.reading.get(branching.stage_of_trial(name))
        owners: list[DataStage | Task] = []
        if kind == "eval" and branching.TRIAL_SEPARATOR in name:
            owners += self.eval.validation.values()
        elif kind in ("eval", "gate"):
            owners += (self.eval.release if released else self.eval.tasks).values()
        elif stage and kind == (stage.kind if stage.rollouts or isinstance(stage, Generate) else "sample"):
            owners.append(stage)
        return owners

    def with_eval_engine(self, engine: str) -> "Recipe":
        """Return a copy that evaluates with `engine`, unless the recipe names one or needs transformers."""
        engine = "transformers" if self.quantize or self.eval.has_prefixes else engine
        return self.model_copy(update={"eval": self.eval.model_copy(update={"engine": self.eval.engine or engine})})

    @property
    def trained(self) -> dict[str, Stage]:
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, Stage)}

    @property
    def generating(self) -> dict[str, Generate]:
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, Generate)}

    @property
    def reading(self) -> dict[str, DataStage]:
        """Return the stages that read rows."""
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, DataStage)}

    @property
    def modelling(self) -> list[str]:
        """Return the stages that give a model, and so are evaluated and have a gate."""
        return [name for name, stage in self.stages.items() if not isinstance(stage, Generate)]

    def trials_of(self, name: str) -> dict[str, branching.Trial]:
        return branching.trials(name, self.stages[name])

    @property
    def trials(self) -> dict[str, branching.Trial]:
        return {label: trial for name in self.stages for label, trial in self.trials_of(name).items()}

    @property
    def trained_trials(self) -> dict[str, Stage]:
        return {label: stage for label, (_, stage) in self.trials.items() if isinstance(stage, Stage)}

    @property
    def exported(self) -> str | None:
        return (self.export.stage or self.modelling[-1]) if self.export and self.modelling else None

    @property
    def left_out(self) -> list[str]:
        """Return the stages that do not lead to the export, or none if `export.stage` is given."""
        if not self.export or self.export.stage or not self.exported:
            return []
        return [name for name in self.modelling if name not in self.lineage(self.exported)]

    def _written_start(self, name: str) -> str:
        before = [each for each in takewhile(name.__ne__, self.stages) if each not in self.generating]
        return self.stages[name].parent or [BASE, *before][-1]

    def merged(self, name: str) -> list[str]:
        """Return the models that a merge stage combines, apart from its anchor."""
        stage = self.stages[name]
        return (stage.of or [self._written_start(name)]) if isinstance(stage, Merge) else []

    def start(self, name: str) -> tuple[str, int | None]:
        """Return the parent and the update at which the stage leaves it. A merge's parent is its last stage."""
        if self.stages[name].parent or name in self.reading:
            return branching.split_checkpoint(self._written_start(name))
        named = [branching.split_checkpoint(model)[0] for model in self.merged(name) if not is_external(model)]
        return next((each for each in reversed(named) if each != BASE), BASE), None

    def parent(self, name: str) -> str:
        return self.start(name)[0]

    def continues(self, name: str) -> bool:
        """Return whether the stage takes over its parent's optimiser and data, and not only the weights."""
        parent, update = self.start(name)
        return bool(update) and name in self.trained and self.stages[parent].kind == self.stages[name].kind

    def uses(self, name: str) -> list[str]:
        """Return the stage's parent, and the stages whose weights are merged into it."""
        stage = self.stages[name]
        named = [*self.merged(name), *filter(None, [stage.anchor])] if isinstance(stage, Merge) else []
        stages = [branching.split_checkpoint(model)[0] for model in named if not is_external(model)]
        return [*dict.fromkeys([self.parent(name), *stages])]

    def ancestry(self, name: str) -> list[str]:
        """Return the base, the stage, and every stage whose weights lead to it, in the recipe's order."""
        return self._leading_to(name, self.uses)

    def lineage(self, name: str) -> list[str]:
        """Return the ancestry, and also the stages that taught any of those or made their data."""
        return self._leading_to(name, self._learns_from)

    def outside_teachers(self, name: str) -> dict[int, str]:
        """Return the Hub ids and folders that teach any trial of a stage, or write its rows, each with a number."""
        if isinstance(stage := self.stages[name], Generate):
            return dict(enumerate(filter(None, [stage.model])))
        trials = [trial.stage for trial in self.trials_of(name).values() if isinstance(trial.stage, Stage)]
        named = dict.fromkeys(teacher.model for trial in trials for teacher in trial.teachers)
        return dict(enumerate(filter(is_external, named)))

    def _learns_from(self, name: str) -> list[str]:
        stage, trials = self.stages[name], self.trials_of(name).values()
        made = [source.stage for source in stage.data if source.stage] if isinstance(stage, DataStage) else []
        own = [] if isinstance(stage, Generate) and stage.model else self.uses(name)
        return [*own, *made, *(model for trial in trials for model in _own_frozen_models(trial.stage))]

    def _leading_to(self, name: str, inputs: Callable[[str], list[str]]) -> list[str]:
        found = {BASE, name}
        for each in reversed(self.stages):
            found |= {*inputs(each)} if each in found else set()
        return [each for each in [BASE, *self.stages] if each in found]
