"""Define the settings that all kinds of training stage have, and what a kind declares about itself.

Keys hash only the settings that differ from these defaults, so that a new setting discards no stored result.
A changed default therefore needs a new revision of the steps that read it (`store/kinds.py`).
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from posttrain.recipe.common import (
    Count,
    Number,
    OneOrMany,
    OrFlag,
    Positive,
    RowKind,
    Settings,
    Share,
    Text,
    Whole,
    one_of,
)
from posttrain.recipe.metric_checks import validate_check
from posttrain.recipe.paths import CodePath
from posttrain.recipe.rewards import FUNCTION, Reward, judge_devices
from posttrain.recipe.source import Sources
from posttrain.recipe.stages.options import Lora, Megatron, Resources, Teacher, TrlOptions, VerlOptions
from posttrain.recipe.tools import Tool, has_sandbox
from posttrain.utils.errors import suggest

DEFAULT_MAX_LENGTH = 4096
ROUTER_LOSS = 0.001
# A prefix tree may exceed the token budget up to this multiple of its longest sequence, so long prompts are shared.
MAX_ROW_FACTOR = 1.5
# Until a run has been measured, estimates assume that passes reach this share of a GPU's peak. Recomputation and
# communication are counted on top.
TRAINING_MFU = 0.4
DECODING_MFU = {"vllm": 0.08, "transformers": 0.01}
FROZEN = "frozen/"
"""The name of the input that holds a frozen model starts with this."""
FROZEN_ADAPTER = "frozen-adapter/"
CONTINUED = "continued"
"""A fork has this schedule unless it names another."""
Schedule = Literal["linear", "cosine", "constant", "continued"]
Tracker = Annotated[str, one_of("tracker", ("tensorboard", "wandb"))]


def _plausible_rate(rate: float) -> float:
    if not 1e-9 <= rate <= 1:
        raise ValueError(f"{rate:g} is probably a typo: a learning rate lies between 1e-9 and 1, such as 1e-5")
    return rate


def _names_a_function(path: str) -> str:
    if not FUNCTION.fullmatch(path):
        raise ValueError("should name a Python file, as in watch.py or watch.py:on_metrics")
    return path


@dataclass(frozen=True)
class Rollouts:
    """This describes the replies that a stage samples as it trains, for planning its data, devices, memory and time."""

    group_size: int
    max_new_tokens: int
    thinking: bool
    demonstrations: int
    engine: str | None
    """This is the engine that the recipe names, if it names one."""
    uses_vllm: bool
    by_group: bool
    """This says whether a group's replies are sampled over one copy of the prompt's keys and values."""
    asynchronous: bool
    segments: int
    """A reply is sampled in up to this many pieces, so as many batches of replies can be under way."""
    verl: VerlOptions


class BaseStage(Settings):
    kind: str
    """The kind of stage. By default it is the stage's name, `merge` if there is an `of`, or `distill` if there is a
    `teacher`. A stage named `tools` or `safety` is `grpo` if it has `rewards` or `tools`, and otherwise `sft`."""
    parent: Text | None = Field(default=None, alias="from")
    """The starting model: an earlier stage, `base`, or `STAGE@N` for a fork. By default it is the stage before."""
    sweep: dict[Text, Annotated[list[Any], Field(min_length=2)]] = Field(default_factory=dict)
    """This maps keys of the stage to the values to try. Each combination is one trial."""

    @classmethod
    def written_keys(cls) -> list[str]:
        """Return the keys that a stage may hold, including `after`, which loading turns into the stages' order."""
        return [*super().written_keys(), "after"]


class DataStage(BaseStage):
    """A stage of this kind reads rows, which its `prepare` step checks and tokenises."""

    row_tokens: ClassVar[int] = 1000
    """Estimates assume this many tokens in a row until the data is prepared. Dolci's conversations have about 850."""

    data: Sources
    """The training data, as one source or a list. A bare string is a `path`."""
    max_length: Count | None = None
    """The most tokens in a prompt and its reply. By default it is 4,096, or the model's context if that is shorter."""
    max_too_long: Share = 0.5
    """The run stops if a larger share of a source's rows is dropped as too long."""
    max_removed: Share = 0.9
    """The run stops if a larger share of a source's rows is removed as duplicates, or as overlaps with evaluation or
    held-out rows."""
    max_dropped: Share = 0.1
    """The run stops if a larger share of a source's rows is dropped for any other reason."""
    deduplicate: bool = True
    """If true, a row is removed if it equals an earlier row of the stage after normalisation."""
    decontaminate: bool | list[Text] = True
    """Rows that hold a question of an evaluation task are removed. A list limits this to the tasks named."""

    @model_validator(mode="after")
    def _names_known_teachers(self) -> Self:
        names = [teacher.label for teacher in self.teachers]
        for named in (source.teacher for source in self.data if source.teacher not in (None, *names)):
            hint = suggest(str(named), names) if names else "Only a `distill` stage has any."
            raise ValueError(f"data: there is no teacher '{named}'. {hint}")
        return self

    @model_validator(mode="after")
    def _documents_are_for_sft(self) -> Self:
        if self.rows != "sft" and any(source.documents for source in self.data):
            raise ValueError("`documents` give examples for SFT only")
        for length in (length for source in self.data for length in source.lengths or []):
            if length > self.length_limit(None):
                raise ValueError(f"documents: a length of {length} is above max_length ({self.length_limit(None)})")
        return self

    @property
    def has_prefixes(self) -> bool:
        return any(source.prefixes for source in self.data)

    @property
    def rows(self) -> RowKind:
        return "sft"

    @property
    def graders(self) -> list[Reward]:
        """Return the rewards that score the replies that the stage samples."""
        return []

    @property
    def judge_devices(self) -> int:
        return judge_devices(self.graders)

    @property
    def offered_tools(self) -> list[Tool]:
        """Return the tools that the model may call in the replies that the stage samples."""
        return []

    @property
    def opens_thinking(self) -> bool:
        """Return whether the stage's prompts end in an open think block."""
        return False

    @property
    def teachers(self) -> list[Teacher]:
        """Return the frozen models whose whole distributions the stage learns. Each row has one of them."""
        return []

    @property
    def rollouts(self) -> Rollouts | None:
        """Return the replies that the stage samples while it trains, or None if it learns from stored rows."""
        return None

    @property
    def reserved_tokens(self) -> int:
        """Return the tokens of `max_length` that the data must leave free for a sampled reply."""
        return 0

    @property
    def assumed_reply_tokens(self) -> int:
        """Return the tokens that estimates assume a sampled reply or episode to have."""
        return self.length_limit(None) // 2 if has_sandbox(self.offered_tools) else self.reserved_tokens

    def length_limit(self, context: int | None) -> int:
        return self.max_length or min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH)

    def length_error(self, context: int | None) -> str | None:
        """Return why no example could fit a model with this context length, or None."""
        limit = self.length_limit(context)
        if context and limit > context:
            return f"max_length is {limit}, but the model's context is {context} tokens. Lower max_length."
        if self.reserved_tokens >= limit:
            return f"max_new_tokens ({self.reserved_tokens}) leaves no room for a prompt within max_length ({limit})."
        return None

    def validation_rows(self, total: int) -> int:
        return 0


class Stage(DataStage):
    """A stage holds its training settings, and declares how it is planned, run and reported."""

    revision: ClassVar[int]
    """The revision is part of the training's key. Raise it when a fix changes what the kind computes."""
    default_rate: ClassVar[float]
    max_validation_rows: ClassVar[int] = 256
    chosen_by: ClassVar[str]
    """A sweep chooses by this metric, unless the recipe has validation tasks."""
    metric_keys: ClassVar[set[str]] = {"trl"}
    """These keys change what `chosen_by` measures, so a sweep over them needs validation tasks."""
    curves: ClassVar[tuple[str, ...]]
    """The report draws these metrics."""
    correction: ClassVar[str | None] = None
    """`plan` quotes this to say what was wrong before the present revision."""
    max_row_factor: ClassVar[float] = MAX_ROW_FACTOR
    """One row of a forward pass may hold this many times `max_length` tokens."""

    inherit: bool = True
    """If true, a fork inherits the settings that it leaves out from the stage that it continues, apart from `sweep`,
    `checks` and the keys that keep checkpoints."""
    validation: Whole | None = None
    """The number of rows set aside for validation. By default it is one in twenty, up to the kind's limit. Rows with
    the same question stay on one side, whatever their system prompt, spacing and letter case."""
    batch_size: Count = 8
    """The number of rows in each update, however they are split into micro-batches."""
    steps: Count | None = None
    """The number of updates, in place of `epochs`. A fork counts them from its checkpoint, and by default ends where
    its origin does, if that has `steps`."""
    epochs: Positive | None = None
    """The number of passes over the data. By default it is 1. The last batch is filled from the next epoch."""
    learning_rate: Annotated[Number, AfterValidator(_plausible_rate)] | None = None
    """The peak learning rate. By default it is the kind's, and ten times that with LoRA. A rate below 1e-9 or above 1
    is refused as a typo."""
    schedule: Schedule = "linear"
    """The learning rate's schedule after the warm-up. `constant` suits a later merge. A fork's default is `continued`,
    which follows its origin's schedule from the checkpoint on, scaled to the fork's `learning_rate`."""
    warmup: Annotated[Share, Field(lt=1)] = 0.03
    """The share of the updates over which the rate warms up. There is no warm-up if that is under two updates."""
    weight_decay: Number = 0
    """The weight decay, which applies to all weights but biases and norms."""
    max_grad_norm: Number = 1
    """The gradient is clipped to this norm. 0 turns clipping off."""
    lora: Annotated[Lora | None, OrFlag] = None
    """If set, the stage trains a LoRA adapter in place of all weights."""
    quantize: Literal["nf4"] | None = None
    """This is copied from the recipe's `quantize`. Set it there."""
    router: Literal["frozen", "balanced"] = "frozen"
    """In a mixture of experts, `balanced` trains the router with a load-balancing loss. LoRA does not allow it."""
    router_loss: Positive = ROUTER_LOSS
    """The weight of the load-balancing loss of `router: balanced`."""
    validate_every: Count = 100
    """The number of updates between validations. Validation also runs after the last update."""
    validate_from: Whole = 0
    """The first update after which validation runs. 0 means before training."""
    keep_every: Count | None = None
    """A model folder `checkpoints/checkpoint-N` is kept after every this many updates."""
    trl: TrlOptions = Field(default_factory=TrlOptions)
    """The options that are passed to TRL. Any other is refused, since our batching, losses and saving bypass it."""

    # These keys only monitor the stage, so changing them does not train it again.
    max_repeats: Count = 50
    """A mix is refused if `weight` or `token_share` would train on each row of a source more often than this in all."""
    evaluate_checkpoints: bool | list[Count] = False
    """`true` scores every checkpoint of `keep_every` on the recipe's tasks, and a list scores those of the listed
    updates. Each is a step `STAGE@N.eval` that no gate reads. It needs `steps`."""
    checks: Annotated[list[Annotated[str, AfterValidator(validate_check)]], OneOrMany] = Field(default_factory=list)
    """These sentences about the stage's metrics must all hold, or its gate fails."""
    report_to: Annotated[list[Tracker], OneOrMany] = Field(default_factory=list)
    """The trackers to log to: `tensorboard`, `wandb` or both. They write to `runs/NAME/STAGE/` while the stage runs.
    W&B is offline, so upload it with `wandb sync`."""
    callback: Annotated[CodePath, AfterValidator(_names_a_function)] | None = None
    """A function, written as `file.py` or `file.py:name` and read when the stage starts. It is called with a mapping of
    `step` and the metrics after each update and each validation. An error in a call is only a warning."""

    # These keys change speed and memory, never the result.
    save_every: Count = 100
    """The number of updates between the checkpoints from which the stage can resume."""
    micro_batch_tokens: Count | None = None
    """The most tokens in one forward pass on a device, counting shared ones once. A longer row has a pass of its own,
    or is split. By default it is chosen to fit the device."""
    gradient_checkpointing: bool = True
    """If true, a layer whose activations do not fit keeps only its input, and is recomputed in the backward pass.
    `false` recomputes none."""
    offload_activations: bool | None = None
    """If true, the inputs of recomputed layers are moved to the node's main memory. By default that happens only if
    the stage fits in no other way."""
    pack: bool = True
    """`true` packs sequences into one row, and `false` pads them."""
    resources: Resources = Field(default_factory=Resources)
    """The devices, nodes and time that the stage gets."""

    @model_validator(mode="after")
    def _check_compatible_keys(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.offload_activations and not self.gradient_checkpointing:
            raise ValueError("offload_activations moves what gradient_checkpointing keeps, so it needs that on")
        if self.resources.rollout_devices is not None and not self.on_verl:
            raise ValueError("resources.rollout_devices is for GRPO with `backend: verl`")
        if self.quantize and not self.lora:
            raise ValueError("a quantised base cannot be trained itself, so the stage needs `lora`")
        if self.router == "balanced" and self.lora:
            raise ValueError("LoRA leaves the router as it is, so it cannot be balanced")
        if self.router == "frozen" and self.router_loss != ROUTER_LOSS:
            raise ValueError("router_loss is for `router: balanced`")
        return self

    @model_validator(mode="after")
    def _check_parallelism(self) -> Self:
        for key in self.resources.parallel_keys:
            if self.quantize:
                raise ValueError(f"with `quantize` every device trains on its own, so there is no resources.{key}")
            if self.megatron:
                raise ValueError(f"Megatron takes its parallel sizes from verl.megatron, and not from resources.{key}")
            if key == "context_parallel" and not self.pack:
                raise ValueError("resources.context_parallel splits packed rows, so it needs `pack: true`")
        return self

    @model_validator(mode="after")
    def _evaluates_what_is_kept(self) -> Self:
        if self.evaluate_checkpoints and not (self.keep_every and self.steps):
            raise ValueError("evaluate_checkpoints needs keep_every, and steps in place of epochs")
        if self.keep_every and self.steps and self.keep_every >= self.steps:
            raise ValueError(f"keep_every is {self.keep_every}, so {self.steps} updates would leave no checkpoint")
        for update in self.evaluated_updates:
            if not self.keeps_checkpoint(update, self.steps or 0):
                raise ValueError(f"evaluate_checkpoints: update {update} is not one that keep_every keeps")
        return self

    @property
    def frozen_models(self) -> dict[str, str | None]:
        """Return the models that the loss runs but does not train, by name.

        Each is a Hub id, a folder, an earlier stage, or None for the parent. `plan` fetches each, keys the training by
        its content and counts its memory and time. The algorithm is given each under the same name.
        """
        return {}

    @property
    def preliminary_steps(self) -> dict[str, set[str]]:
        """Return the kinds of step that run between `prepare` and training, each with the settings in its key.

        The result of `sample` takes the place of the prepared data. Any other is an input that is named by its kind.
        """
        return {}

    @property
    def sharded(self) -> bool:
        """Return whether training runs as one process on each of its job's devices, without Ray."""
        return True

    @property
    def megatron(self) -> Megatron | None:
        return self.rollouts.verl.megatron if self.rollouts else None

    @property
    def cpu_processes(self) -> int:
        """Return how many processes stand in for devices on a machine without GPUs, unless `resources` says."""
        return 1

    @property
    def assumed_mfu(self) -> float:
        """Return the share of a GPU's peak that the stage is assumed to reach, until a run has been measured."""
        return TRAINING_MFU

    @property
    def warnings(self) -> list[str]:
        """Return the warnings about these settings that `plan` prints."""
        return [f"a learning rate of {self.rate:g} will probably wreck the model."] if self.rate > 1e-2 else []

    @property
    def metrics(self) -> set[str]:
        """Return the names of the metrics that training logs for each update."""
        raise NotImplementedError

    @property
    def validation_metrics(self) -> set[str]:
        return self.metrics

    @property
    def card_settings(self) -> dict[str, Any]:
        """Return the kind's own settings that appear on the model card."""
        return {}

    def update_count(self, rows: int) -> int:
        return self.steps or math.ceil(round((self.epochs or 1) * rows / self.batch_size, 9))

    def keeps_checkpoint(self, update: int, total: int) -> bool:
        """Return whether `keep_every` keeps this update. The last is not kept, since it is the stage's model."""
        return bool(self.keep_every and update % self.keep_every == 0 and update < total)

    @property
    def evaluated_updates(self) -> list[int]:
        if self.evaluate_checkpoints is True and self.keep_every and self.steps:
            return list(range(self.keep_every, self.steps, self.keep_every))
        return sorted(set(self.evaluate_checkpoints)) if isinstance(self.evaluate_checkpoints, list) else []

    def validates_at(self, update: int, total: int | None) -> bool:
        return update == total or update in range(self.validate_from, update + 1, self.validate_every)

    @property
    def on_verl(self) -> bool:
        return False

    @property
    def rate(self) -> float:
        return self.learning_rate or self.default_rate * (10 if self.lora else 1)

    def validation_rows(self, total: int) -> int:
        return min(self.max_validation_rows, total // 20) if self.validation is None else self.validation
