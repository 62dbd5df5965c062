"""Define the groups of settings that nest within a stage, such as `lora`, `resources` and `health`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from posttrain.recipe.common import (
    Count,
    Duration,
    Name,
    Number,
    OneOrMany,
    OrFlag,
    Positive,
    Settings,
    Share,
    Text,
    Whole,
    one_of,
    validate_model_name,
)
from posttrain.recipe.paths import NAMED_OR_MODEL
from posttrain.recipe.source import Where
from posttrain.utils.errors import suggest

TopP = Annotated[Share, Field(gt=0)]
Factor = Annotated[Number, Field(ge=1)]
BelowOne = Annotated[Share, Field(lt=1)]
HEALTH_CHECKS = ("drift", "masked", "no_variance", "entropy", "no_verdict")
HealthCheck = Annotated[str, one_of("health check", HEALTH_CHECKS)]


class Lora(Settings):
    rank: Count = 16
    """The rank of the two matrices that are added to each adapted layer."""
    alpha: Positive = 32
    """The adapter is scaled by `alpha` / `rank`."""
    dropout: BelowOne = 0
    """The dropout rate on the adapter's input."""


class Teacher(Settings):
    model: Annotated[Text, NAMED_OR_MODEL]
    """A Hub id, a folder, an earlier stage or `base`. It must have the base's tokenizer."""
    name: Name | None = None
    """The name in a source's `teacher` and in the metric `teacher_kl/NAME`. By default it is the last part of
    `model`."""
    where: Where = Field(default_factory=dict)
    """The conditions on the rows that it teaches. A row gets the first teacher whose conditions it meets."""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if "/" in self.model:
            validate_model_name(self.model)
        return self

    @property
    def label(self) -> str:
        return self.name or self.model.partition("@")[0].rpartition("/")[2]


class Overlong(Settings):
    tokens: Count | None = None
    """The penalty begins this many tokens before `max_new_tokens`. By default that is a fifth of the limit."""
    penalty: Positive = 1
    """The penalty rises linearly to this value at `max_new_tokens`, and is taken off the reply's reward."""


class Resources(Settings):
    devices: Annotated[Count, Field(le=64)] | None = None
    """The number of processes that share the model on each node. By default there is one for each GPU."""
    rollout_devices: Annotated[Whole, Field(le=64)] | None = None
    """With veRL, this many of `devices` only sample. With 0, every device both samples and trains."""
    context_parallel: Annotated[Count, Field(le=64)] | None = None
    """This many devices split each long row between them. By default it is the fewest that `max_length` needs.
    It must divide the model's heads and the devices that train."""
    expert_parallel: Annotated[Count, Field(le=64)] | None = None
    """A mixture's experts are divided between this many devices. By default they are those of one node.
    It must divide the experts and the devices that train."""
    nodes: Count | None = None
    """The number of nodes in the stage's Slurm job. By default it is one."""
    time: Duration | None = None
    """The time limit of the stage's Slurm job, such as `24h`. By default the site sets it."""

    @property
    def parallel_keys(self) -> list[str]:
        """Return the keys that ask for more than one device to share a row or a mixture's experts."""
        return [key for key in ("context_parallel", "expert_parallel") if (getattr(self, key) or 1) > 1]


class _LibraryOptions(Settings):
    library: ClassVar[str]

    @classmethod
    def unknown(cls, key: str) -> str:
        reason = "posttrain bypasses it: batches, losses, schedules and saving follow the stage's own keys"
        return f"{cls.library} has no such option, or {reason}. {suggest(key, cls.written_keys())}"


class TrlOptions(_LibraryOptions):
    """These options of TRL's config classes take effect under our batching and losses."""

    library = "TRL"

    optim: Literal["adamw_torch", "adamw_torch_fused", "adafactor", "sgd"] | None = None
    """The optimiser. By default it is AdamW."""
    adam_beta1: BelowOne | None = None
    """The decay rate of Adam's mean gradient."""
    adam_beta2: BelowOne | None = None
    """The decay rate of Adam's mean squared gradient."""
    adam_epsilon: Positive | None = None
    """The constant that is added to Adam's denominator."""
    full_determinism: bool | None = None
    """If true, torch uses only deterministic algorithms."""


class GrpoTrlOptions(TrlOptions):
    top_p: TopP | None = None
    """Sampling keeps only the likeliest tokens that together have this probability."""
    top_k: Whole | None = None
    """Sampling keeps only this many of the likeliest tokens. 0 keeps all."""
    min_p: Share | None = None
    """Sampling leaves out tokens with less than this share of the likeliest token's probability."""
    repetition_penalty: Positive | None = None
    """A value above 1 makes tokens that have already occurred less likely."""


class ValidationSampling(Settings):
    temperature: Number | None = None
    """The temperature in validation, where 0 is greedy. By default it is the same as in training."""
    top_p: TopP = 1
    """Validation samples only among the likeliest tokens that together have this probability."""
    samples: Count | None = None
    """The number of replies to each prompt. By default it is `group_size`, or one at temperature 0."""
    pass_score: float = 1
    """For pass@k, a reply passes if every reward that tells right from wrong gives at least this."""

    @model_validator(mode="after")
    def _greedy_is_one_reply(self) -> Self:
        if self.temperature == 0 and ((self.samples or 1) > 1 or self.top_p < 1):
            raise ValueError("at temperature 0 every reply is the same, so it takes no top_p and only one sample")
        return self


class Health(Settings):
    patience: Count = 10
    """The stage stops once a limit has been passed in this many updates in a row."""
    max_logprob_error: Factor = 1.1
    """The check `drift` fails if `logprob_error` is higher than this."""
    max_masked: Share = 0.5
    """The check `masked` fails if a larger share of the replies is masked."""
    max_masked_rise: Share = 0.3
    """The check `masked` also fails if that share rises this far above its mean in the first `patience` updates."""
    min_entropy: Number = 0.01
    """The check `entropy` fails if the policy's entropy is lower than this."""
    max_no_verdict: Share = 0.25
    """The check `no_verdict` fails if a larger share of the replies gets no verdict."""
    ignore: Annotated[list[HealthCheck], OneOrMany] = Field(default_factory=list)
    """The checks to turn off, out of `drift`, `masked`, `no_variance`, `entropy` and `no_verdict`."""


class Megatron(Settings):
    tensor_model_parallel_size: Count = 1
    """The number of devices that share each layer."""
    pipeline_model_parallel_size: Count = 1
    """The number of pipeline parts into which the layers are divided."""
    expert_model_parallel_size: Count = 1
    """The number of devices over which the experts are spread."""


class VerlOptions(_LibraryOptions):
    """These options of veRL's rollout and optimiser configs take effect under our learner."""

    library = "veRL"

    top_p: TopP | None = None
    """Sampling keeps only the likeliest tokens that together have this probability."""
    top_k: Whole | None = None
    """Sampling keeps only this many of the likeliest tokens. 0 keeps all."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """The decay rates of Adam's mean gradient and mean squared gradient."""
    megatron: Annotated[Megatron | None, OrFlag] = None
    """If set, Megatron-Core trains the model in place of posttrain's learner."""

    tensor_model_parallel_size: Count | None = None
    """The number of devices that share one vLLM server's model."""
    gpu_memory_utilization: Annotated[Positive, Field(lt=1)] | None = None
    """The share of a device's memory that vLLM may use."""
    max_num_seqs: Count | None = None
    """The most sequences that vLLM samples at a time."""
    max_num_batched_tokens: Count | None = None
    """The most tokens in one of vLLM's forward passes."""
    enforce_eager: bool | None = None
    """If true, vLLM's compilation and graph capture are off."""
    enable_prefix_caching: bool | None = None
    """If true, vLLM reuses the cache of a prefix that prompts share."""


# These options change how fast vLLM samples, and not the distribution.
VLLM_TUNING = {
    *("tensor_model_parallel_size", "gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"),
    *("enforce_eager", "enable_prefix_caching"),
}
