"""Define which checkpoints a merge takes and how it combines them, for the command and the stage alike."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from posttrain.recipe.common import (
    Count,
    Duration,
    OneOrMany,
    Settings,
    Share,
    Text,
    Whole,
    as_list,
    validate_model_name,
)
from posttrain.recipe.paths import FilePath, PathMark, Shorthand
from posttrain.recipe.stages import BaseStage
from posttrain.utils.errors import suggest

CURVES = ("uniform", "linear", "cosine", "1-sqrt")
SPARSE = ("ties", "dare_ties")
MAX_CHECKPOINTS = 1000


def update_range(text: str) -> range:
    """Parse `FIRST:LAST:EVERY` into a range that includes both ends."""
    if not (found := re.fullmatch(r"(\d{1,10}):(\d{1,10}):(\d{1,10})", text)):
        raise ValueError(f"{text!r} is not FIRST:LAST:EVERY, as in 74000:82000:2000")
    first, last, every = map(int, found.groups())
    if not every or last < first or (last - first) % every:
        raise ValueError(f"{text}: intervals of {every} do not lead from {first} to {last}")
    if len(updates := range(first, last + 1, every)) > MAX_CHECKPOINTS:
        raise ValueError(f"{text} names more than {MAX_CHECKPOINTS:,} checkpoints")
    return updates


def _curve_or_numbers(value: Any) -> Any:
    if isinstance(value, str) and value not in CURVES:
        raise ValueError(f"should be a list of numbers or the name of a curve. {suggest(value, CURVES)}")
    if not isinstance(value, str) and not (isinstance(value, list) and {*map(type, value)} <= {int, float}):
        raise ValueError("should be a list with a number for each checkpoint, or the name of a curve")
    return value


class MergeOptions(Settings):
    steps: Text | None = None
    """`FIRST:LAST:EVERY` selects the checkpoints of these updates, both ends included."""
    last: Annotated[Count, Field(le=MAX_CHECKPOINTS)] | None = None
    """The number of checkpoints to merge, counted back from the newest."""
    every: Count | None = None
    """With `last`, the number of updates between the selected checkpoints."""
    method: Literal["average", "interpolate", "slerp", "task_arithmetic", "ties", "dare_ties"] = "average"
    """`average` takes the weighted mean. `interpolate` moves from the anchor towards that mean, and `slerp` along an
    arc to one model. `task_arithmetic` adds each model's difference from the anchor. `ties` and `dare_ties` first
    thin out those differences and resolve their signs."""
    weights: Annotated[str | list[float], BeforeValidator(_curve_or_numbers)] = "uniform"
    """The checkpoints' weights: a number for each, or the curve `uniform`, `linear`, `cosine` or `1-sqrt`."""
    scale: float | None = None
    """This sets how far the result moves from the anchor. The default is 0.5 for `interpolate` and `slerp`, and
    otherwise 1."""
    density: Annotated[Share, Field(gt=0)] | None = None
    """The share of each difference that `ties` and `dare_ties` keep. The default is 0.5."""
    seed: Whole | None = None
    """The seed with which `dare_ties` draws what it keeps. The default is 0."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None:
            update_range(self.steps)
        if self.steps and self.last:
            raise ValueError("give steps or last, not both")
        if self.every and not self.last:
            raise ValueError("every goes with last")
        if self.scale is not None and self.method == "average":
            raise ValueError("scale is for every method but average")
        if self.density is not None and self.method not in SPARSE:
            raise ValueError("density is for the methods ties and dare_ties")
        if self.seed is not None and self.method != "dare_ties":
            raise ValueError("seed is for the method dare_ties")
        if self.method == "slerp" and self.weights != "uniform":
            raise ValueError("slerp takes no weights. `scale` says how far it goes")
        return self

    @property
    def by_step(self) -> bool:
        """Return whether the inputs are selected by update from a run's checkpoints."""
        return bool(self.steps or self.last)

    @property
    def scale_or_default(self) -> float:
        return (0.5 if self.method in ("interpolate", "slerp") else 1) if self.scale is None else self.scale

    def takes_anchor(self, count: int) -> bool:
        """Return whether a merge of so many checkpoints needs an anchor. `slerp` goes from the first of two."""
        return self.method != "average" and (self.method, count) != ("slerp", 2)

    def count(self, named: int) -> int:
        """Return the number of checkpoints that are merged, given how many models are named."""
        return len(update_range(self.steps)) if self.steps else self.last or named


def is_external(model: str) -> bool:
    """Return whether a name is a folder or a Hub id, and not a stage of the recipe."""
    return "/" in model


def _known_form(model: str) -> str:
    return validate_model_name(model) if is_external(model) else model


def _split_command(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


def _split_if_valid(command: Any) -> Any:
    try:
        return as_list(_split_command(command))
    except ValueError:  # Validation says what is wrong with it.
        return command


def _check_placeholders(words: list[str]) -> list[str]:
    for place in ("{checkpoint}", "{out}"):
        if not any(place in word for word in words):
            raise ValueError(f"the command lacks {place}, as in: python convert.py {{checkpoint}} {{out}}")
    return words


# A bare word is a stage or a program, whatever folders there are.
MAYBE_PATH = PathMark("model", lambda word, settings: "{" not in word and ("/" in word or "." in word))
ConvertCommand = Annotated[
    list[Annotated[Text, MAYBE_PATH]],
    BeforeValidator(_split_command),
    AfterValidator(_check_placeholders),
    Shorthand(_split_if_valid),
]
ModelName = Annotated[Text, AfterValidator(_known_form), MAYBE_PATH]
"""A merge names `base`, a stage, `STAGE@N`, a folder (made absolute by loading) or a Hub id."""
ModelList = Annotated[list[ModelName], OneOrMany, Shorthand(as_list), Field(min_length=1, max_length=MAX_CHECKPOINTS)]


class MergeResources(Settings):
    time: Duration | None = None
    """The time limit of the merge's Slurm job."""
    memory: Count | None = None
    """The job's memory in GiB. Raise it for a converter that loads the whole model."""


class Merge(BaseStage, MergeOptions):
    of: ModelList | None = None
    """The models to merge: stages, `STAGE@N`, `base`, folders such as `./other`, or Hub ids. With `steps` or `last`,
    give one stage or the folders of one run's checkpoints. By default it is the previous stage."""
    anchor: ModelName | None = None
    """The model that every method but `average` starts from, written as in `of`. By default it is the base."""
    adapter: FilePath | None = None
    """The folder of a LoRA adapter to merge into the result."""
    convert: ConvertCommand | None = None
    """The command that converts averaged Megatron checkpoints to a transformers model. No shell reads it.
    `{checkpoint}` is the average's `iter_N`, `{out}` the folder to write, and `{base}` the recipe's model."""
    resources: MergeResources = Field(default_factory=MergeResources)
    """The time and memory that the merge gets."""

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        if self.anchor and self.method == "average":
            raise ValueError("anchor is for every method but average")
        if self.anchor and not self.takes_anchor(self.count(len(self.of or []))):
            raise ValueError("slerp goes between two models, so give one under `of`, or two and no anchor")
        if self.convert and self.method in ("slerp", *SPARSE):
            raise ValueError(f"{self.method} works on one layer at a time, and Megatron stacks them. Convert first")
        trees = all(model.startswith("/") for model in self.of or [])
        if self.by_step and self.of and not trees and (len(self.of) > 1 or is_external(self.of[0])):
            raise ValueError("with steps or last, `of` is one stage, or folders that hold one run's checkpoints")
        return self
