"""The settings of each kind of training stage.

Keys hash only the settings that differ from these defaults, so that a new setting discards no stored result.
A changed default therefore needs a new revision of the steps that read it (`store/spec.py`).
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from posttrain.errors import suggest
from posttrain.recipe.common import (
    Count,
    Duration,
    Number,
    Positive,
    RowKind,
    Settings,
    Share,
    Text,
    Whole,
)
from posttrain.recipe.rewards import Rewards
from posttrain.recipe.source import Sources

DEFAULT_MAX_LENGTH = 4096


def _plausible_rate(rate: float) -> float:
    if not 1e-9 <= rate <= 1:
        raise ValueError(f"{rate:g} is probably a typo: a learning rate lies between 1e-9 and 1, such as 1e-5")
    return rate


def _flag_means_defaults(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Lora(Settings):
    rank: Count = 16
    alpha: Positive = 32
    dropout: Annotated[Share, Field(lt=1)] = 0


class Resources(Settings):
    devices: Annotated[Count, Field(le=64)] | None = None
    """Processes that share the model on each node. By default one for each GPU."""
    nodes: Count | None = None
    time: Duration | None = None


class TrlOptions(Settings):
    """The options of TRL's config classes that take effect under our batching and losses."""

    optim: Literal["adamw_torch", "adamw_torch_fused", "adafactor", "sgd"] | None = None
    adam_beta1: Annotated[Share, Field(lt=1)] | None = None
    adam_beta2: Annotated[Share, Field(lt=1)] | None = None
    adam_epsilon: Positive | None = None
    full_determinism: bool | None = None

    @classmethod
    def unknown(cls, key: str) -> str:
        return (
            "TRL has no such option, or posttrain bypasses it: batches, losses, schedules and saving follow the "
            f"stage's own keys. {suggest(key, cls.written_keys())}"
        )


class GrpoTrlOptions(TrlOptions):
    top_p: Annotated[Share, Field(gt=0)] | None = None
    top_k: Whole | None = None
    min_p: Share | None = None
    repetition_penalty: Positive | None = None


class Stage(Settings):
    rows: ClassVar[RowKind]
    default_rate: ClassVar[float]
    most_validation: ClassVar[int] = 256

    kind: str
    parent: Text | None = Field(default=None, alias="from")
    """An earlier stage, or `base`. By default, the stage before."""
    data: Sources
    max_length: Count | None = None
    """Tokens of prompt and reply together. By default 4,096, or the model's context if that is shorter."""
    max_too_long: Share = 0.5
    """The share of a source's rows that may be dropped for their length."""
    max_removed: Share = 0.9
    """The share that may be removed as duplicates, or for overlapping with evaluation or held-out rows."""
    max_dropped: Share = 0.1
    """The share that may be dropped for any other reason."""
    deduplicate: bool = True
    decontaminate: bool | list[Text] = True
    """Removes rows that hold a question of the recipe's evaluation tasks, or of those named."""
    validation: Whole | None = None
    """Rows kept out of training. By default one in twenty, up to `most_validation`."""
    batch_size: Count = 8
    steps: Count | None = None
    epochs: Positive | None = None
    learning_rate: Annotated[Number, AfterValidator(_plausible_rate)] | None = None
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: Annotated[Share, Field(lt=1)] = 0.03
    """The share of steps that warm up."""
    weight_decay: Number = 0
    max_grad_norm: Number = 1
    lora: Annotated[Lora | None, BeforeValidator(_flag_means_defaults)] = None
    validate_every: Count = 100
    trl: TrlOptions = Field(default_factory=TrlOptions)

    # These change speed and memory, never the result.
    save_every: Count = 100
    micro_batch_tokens: Count | None = None
    """By default, chosen to fit the device."""
    gradient_checkpointing: bool = True
    offload_activations: bool = False
    pack: bool = True
    resources: Resources = Field(default_factory=Resources)

    @model_validator(mode="after")
    def _one_duration(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.offload_activations and not self.gradient_checkpointing:
            raise ValueError("offload_activations moves what gradient_checkpointing keeps, so it needs that on")
        return self

    @property
    def rate(self) -> float:
        return self.learning_rate or self.default_rate * (10 if self.lora else 1)

    @property
    def reply_room(self) -> int:
        """Tokens of `max_length` that the data must leave free."""
        return 0

    def length_limit(self, context: int | None) -> int:
        return self.max_length or min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH)

    def length_fault(self, context: int | None) -> str | None:
        """Why no example could fit, on a model with this many positions."""
        limit = self.length_limit(context)
        if context and limit > context:
            return f"max_length is {limit}, but the model's context is {context} tokens. Lower max_length."
        if self.reply_room >= limit:
            return f"max_new_tokens ({self.reply_room}) leaves no room for a prompt within max_length ({limit})."
        return None

    def validation_rows(self, total: int) -> int:
        return min(self.most_validation, total // 20) if self.validation is None else self.validation


class Sft(Stage):
    rows = "sft"
    default_rate = 1e-5

    z_loss: Number = 0
    """Adds this much of the mean squared log-normaliser, which keeps the logits from drifting."""


class Dpo(Stage):
    rows = "preference"
    default_rate = 5e-7

    loss: Literal["sigmoid", "sigmoid_norm", "simpo"] = "sigmoid"
    beta: Positive | None = None
    """By default 0.1, 5 and 2 for the three losses: summed and averaged log-probs differ in scale."""
    margin: Number = 0.5
    """SimPO's target margin."""
    sft_weight: Number = 0
    """Adds SFT's loss on the chosen replies, which keeps them from becoming less likely too."""
    z_loss: Number = 0

    @model_validator(mode="after")
    def _margin_is_for_simpo(self) -> Self:
        if self.loss != "simpo" and self.margin != Dpo.model_fields["margin"].default:
            raise ValueError("margin applies to `loss: simpo` only")
        return self

    @property
    def scale(self) -> float:
        return self.beta or {"sigmoid": 0.1, "sigmoid_norm": 5.0, "simpo": 2.0}[self.loss]


class Grpo(Stage):
    rows = "prompts"
    default_rate = 1e-6
    most_validation = 16  # Each costs a whole group of generated replies.

    backend: Literal["trl"] = "trl"
    rewards: Rewards
    group_size: Count = 8
    max_new_tokens: Count = 256
    temperature: Positive = 1
    thinking: bool = False
    schedule: Literal["linear", "cosine", "constant"] = "constant"
    trl: GrpoTrlOptions = Field(default_factory=GrpoTrlOptions)

    @model_validator(mode="after")
    def _comparable_group(self) -> Self:
        if self.group_size < 2:
            raise ValueError("group_size must be at least 2: GRPO learns by comparing the replies to one prompt")
        if (self.resources.devices or 1) * (self.resources.nodes or 1) > 1:
            raise ValueError("GRPO trains on one device, so resources.devices and nodes cannot be more")
        return self

    @property
    def reply_room(self) -> int:
        return self.max_new_tokens


STAGE_KINDS: dict[str, type[Stage]] = {"sft": Sft, "dpo": Dpo, "grpo": Grpo}
