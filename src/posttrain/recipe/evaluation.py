"""Define the settings of evaluation and gates, and expand `eval.suites` into tasks.

A shipped suite has a quick size for the gates and a full size for the release.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from posttrain.recipe import layers
from posttrain.recipe.common import Count, Duration, Name, Settings, Share, as_list
from posttrain.recipe.layers import Keys, RawConfig
from posttrain.recipe.paths import ModelPath
from posttrain.recipe.tasks import GATING, SECOND_LOOK, Task, Tasks
from posttrain.utils import shipped
from posttrain.utils.errors import InputError, suggest


class EvalResources(Settings):
    devices: Annotated[Count, Field(le=64)] | None = None
    """The number of devices, each of which holds a copy of the model. By default all GPUs of the job are used."""
    tensor_parallel: Annotated[Count, Field(le=8)] | None = None
    """With `engine: vllm`, this many GPUs share one copy. `plan` refuses weights that take over 65% of a GPU."""
    time: Duration | None = None
    """The time limit of an evaluation's Slurm job. By default it shares the job of the training beside it."""


class Eval(Settings):
    tasks: Annotated[Tasks, Field(min_length=1)] = Field(default={"needle": {}, "stop": {}}, validate_default=True)
    """These tasks are scored on the base and after every stage, and are gated."""
    release: Tasks = Field(default_factory=dict)
    """These tasks are scored once, on the exported model, and are not gated."""
    validation: Tasks = Field(default_factory=dict)
    """Sweeps choose a trial by these tasks, which are never reported."""
    references: dict[Name, ModelPath] = Field(default_factory=dict)
    """Other models by name, each a Hub id or a folder. They are scored on the same `release` items, whose lengths are
    counted in the base's tokens."""
    base_prompt: Literal["best", "plain", "chat"] = "best"
    """This sets how the base is prompted, and any merge that no stage of the recipe trained. `best` tries both ways and
    keeps the higher score of each task."""
    engine: Literal["vllm", "transformers"] | None = None
    """The inference engine. By default it is vLLM in a ROCm `eval` image or in a local install that has vLLM and a GPU,
    and otherwise transformers. Changing it, as by building that image, repeats the evaluations but no training."""
    batch_tokens: Count = 16384
    """The number of tokens in one batch. Lower it to save memory."""
    resources: EvalResources = Field(default_factory=EvalResources)
    """The devices and time that an evaluation gets."""

    @classmethod
    def written_keys(cls) -> list[str]:
        """Return the keys that a recipe may hold, including `suites`, which loading replaces with their tasks."""
        return [*super().written_keys(), "suites"]

    @model_validator(mode="after")
    def _check_gating_and_engine(self) -> Self:
        for group, tasks in {"release": self.release, "validation": self.validation}.items():
            for name, task in tasks.items():
                if given := task.dump(exclude_none=True, include=GATING | SECOND_LOOK):
                    raise ValueError(f"no gate reads {group}.{name}, so it takes no {min(given)}. Move it to tasks")
        if self.engine == "vllm" and self.has_prefixes:
            raise ValueError("a task with `prefixes` is scored with transformers, so the engine cannot be vllm")
        if (width := self.resources.tensor_parallel or 1) > 1 and self.engine != "vllm":
            raise ValueError("resources.tensor_parallel needs `engine: vllm`")
        if width > 1 and (texts := [name for name, task in self.every_task if task.own_engine and not task.generates]):
            raise ValueError(f"{texts[0]} needs the whole model on one GPU, so it cannot go with tensor_parallel")
        if (self.resources.devices or width) % width:
            raise ValueError(f"resources.tensor_parallel ({width}) does not divide resources.devices")
        return self

    @property
    def has_prefixes(self) -> bool:
        return any(task.has_prefixes for _, task in self.every_task)

    @property
    def every_task(self) -> list[tuple[str, Task]]:
        return [*self.tasks.items(), *self.release.items(), *self.validation.items()]


class Gates(Settings):
    tolerance: Share = 0.02
    """The largest drop in a score that passes a gate. 0.02 is two points."""
    alpha: Annotated[Share, Field(gt=0, le=0.5)] = 0.05
    """The highest chance that noise alone stops a run. It covers both looks of every gate, but not a task's `min`,
    so set that well below the score you expect."""
    strict: bool = False
    """If true, a drop that is still inconclusive after the second look also stops the run."""


SUITES = shipped.RECIPES / "suites"
SUITE_NAMES = sorted(path.stem for path in SUITES.glob("*.yaml"))
SIZES = {"quick": "tasks", "full": "release"}


def _read_suite(name: str) -> dict[str, Any]:
    return layers.read(SUITES / f"{name}.yaml").values


def mapping_at(document: RawConfig, *keys: str) -> dict[str, Any]:
    """Return the mapping at these keys, or an empty one. The recipe has not been validated yet."""
    node: Any = document.values
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def suites_of(document: RawConfig) -> list[Any]:
    return as_list(mapping_at(document, "eval").get("suites") or [])


def _tasks_of(names: list[Any]) -> set[Keys]:
    suites = [_read_suite(name) for name in SUITE_NAMES if name in names]
    return {("eval", group, task) for suite in suites for size, group in SIZES.items() for task in suite[size]}


def drop_other_suites(document: RawConfig, names: list[Any]) -> None:
    """Drop the settings of the other suites' tasks. Without its suite, such an entry would name an lm-eval task."""
    gone = [name for name in suites_of(document) if name not in names]
    dropped = _tasks_of(gone) - _tasks_of(names) if gone else set()
    for keys in dropped:
        remove_task(document, keys)
    document.origins = {keys: origin for keys, origin in document.origins.items() if keys[:3] not in dropped}
    document.dropped |= dropped


def remove_task(document: RawConfig, keys: Keys) -> None:
    top, group, task = keys
    if task in (tasks := mapping_at(document, top, group)):
        rest = {name: settings for name, settings in tasks.items() if name != task}
        others = {key: value for key, value in document.values[top].items() if key != group}
        document.values = document.values | {top: others | ({group: rest} if rest else {})}


def _is_wanted(document: RawConfig, group: str, task: str, on_request: list[str]) -> bool:
    """Return whether a suite's task is used. A null that removed an inherited change has left only its origin."""
    omitted = task in on_request or ("eval", group, task) in document.origins
    return task in mapping_at(document, "eval", group) or not omitted


def with_suites(document: RawConfig, sizes: dict[str, str] = SIZES) -> RawConfig:
    """Merge the recipe over its suites' tasks, so that it can change or remove each of them."""
    for keys in document.dropped - _tasks_of(suites_of(document)) if document.dropped else []:
        if mapping_at(document, *keys[:2]).get(keys[2]) is None:  # It removes a task that has gone with its suite.
            remove_task(document, keys)
    names, merged = suites_of(document), RawConfig()
    mapping_at(document, "eval").pop("suites", None)
    for name in names:
        if name not in SUITE_NAMES:
            hint = suggest(str(name), SUITE_NAMES)
            raise InputError(f"{document.origin(('eval', 'suites'))}: eval.suites: there is no suite '{name}'. {hint}")
        suite = _read_suite(name)
        for size, group in sizes.items():
            wanted = (task for task in suite[size] if _is_wanted(document, group, task, suite.get("on_request", [])))
            merged.overlay(RawConfig({"eval": {group: {task: suite[size][task] for task in wanted}}}))
    merged.overlay(document)
    merged.notices = document.notices
    return merged
