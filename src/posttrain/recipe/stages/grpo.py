"""Define the settings of GRPO, which is reinforcement learning from groups of the model's own replies."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from posttrain.recipe.common import Count, Number, OrFlag, Positive, Share, Whole
from posttrain.recipe.rewards import Rewards
from posttrain.recipe.stages.base import DECODING_MFU, Rollouts, Schedule
from posttrain.recipe.stages.options import (
    VLLM_TUNING,
    Factor,
    GrpoTrlOptions,
    Health,
    Overlong,
    ValidationSampling,
    VerlOptions,
)
from posttrain.recipe.stages.sampling import SamplingStage
from posttrain.recipe.tools import MAX_TURNS, Tool, ToolList, Turns

REPLY_METRICS = {"reward", "no_verdict", "failed_rollouts", "stopped", "reply_tokens", "entropy", "varied_groups"}
EPISODE_METRICS = {"lost_episodes", "sampling_seconds", "tool_seconds", "reward_seconds", "slowest_seconds"}
POLICY_METRICS = {"loss", "logprob_error", "masked_by_error", "masked", "dropped_groups", "sampled_tokens"}
# These are the defaults of clip_low and clip_high. GSPO's are its paper's, and CISPO's cap of 5 is ScaleRL's.
CLIPS = {"grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}


class Grpo(SamplingStage):
    """Each update samples a group of replies to each prompt, and moves towards those that beat their group."""

    revision = 3
    correction: ClassVar[str | None] = "rewards paid for some wrong replies, and not for some right ones"
    default_rate = 1e-6
    chosen_by = "val_reward"
    metric_keys = SamplingStage.metric_keys | {"validation_sampling", "max_turns", "verl"}
    curves: ClassVar[tuple[str, ...]] = ("reward", "reply_tokens", "entropy", "learning_rate")
    row_tokens = 200
    max_validation_rows = 16  # Each costs a whole group of generated replies.

    backend: Literal["trl", "verl"] = "trl"
    """With `trl`, every device learns and samples, without Ray. `verl` can also set devices apart for sampling."""
    engine: Literal["vllm", "transformers"] | None = None
    """The engine that samples. By default it is transformers on TRL, and vLLM on veRL except on a CPU without vLLM."""
    asynchronous: bool = False
    """If true, veRL samples the next batch's replies while it trains on the current batch."""
    rewards: Rewards
    tools: ToolList = Field(default_factory=list)
    """The tools that the model may call. With any, a reply is an episode, and `rewards` defaults to `environment`."""
    max_turns: Turns = MAX_TURNS
    """The most turns that the model takes in an episode, its answer included."""
    schedule: Schedule = "constant"
    trl: GrpoTrlOptions = Field(default_factory=GrpoTrlOptions)
    verl: VerlOptions = Field(default_factory=VerlOptions)
    """The options for `backend: verl`. Any other is refused. Changing those for vLLM repeats no training."""

    algorithm: Literal["grpo", "dr_grpo", "gspo", "cispo"] = "grpo"
    """`grpo` divides a reply's advantage by its group's standard deviation, and the loss by the batch's tokens.
    `dr_grpo` does not divide the advantage, and divides the loss by a constant. `gspo` has one ratio for a whole reply,
    and weighs all replies alike. `cispo` clips a token's weight, and keeps its gradient."""
    updates: Annotated[Count, Field(le=64)] = 1
    """The number of optimiser passes over each batch of rollouts. Together they count as one update in `steps`."""
    clip_low: Annotated[Positive, Field(le=1)] | None = None
    """The ratio is clipped at 1 minus this, from the second pass over a batch. By default it is 0.2, or 0.0003 for
    `gspo` and 1 for `cispo`."""
    clip_high: Positive | None = None
    """The ratio is clipped at 1 plus this. By default it is 0.2, or 0.0004 for `gspo` and 4 for `cispo`."""
    kl: Number = 0
    """The weight of the KL penalty against the parent model. Above 0, the stage keeps a frozen copy of the parent."""
    demonstrations: Whole = 0
    """This many of a row's given replies take the place of sampled ones in its group."""
    min_best: float | None = None
    """A group is dropped if its best reward is lower than this."""
    refill: Annotated[Number, Field(le=64)] = 0
    """A group that is dropped, or whose rewards are all equal, is replaced by one of a new prompt. An update replaces
    at most this many times `batch_size` groups."""
    retire_at: Annotated[Share, Field(gt=0)] | None = None
    """A prompt is not sampled again once this share of a group's replies has passed, as in pass@k."""
    max_lag: Annotated[Whole, Field(le=64)] | None = None
    """A reply may begin this many updates before the one that learns from it, so that a long one holds up no batch.
    By default it is 0, or 1 with `asynchronous`."""
    overlong: Annotated[Overlong | None, OrFlag] = None
    """If set, a reply that comes near `max_new_tokens` loses some of its reward."""
    mask_truncated: bool = False
    """If true, a reply that did not stop by itself is left out of the loss."""
    environment_masks: bool = True
    """If true, a reply is left out of the loss when a reward asks for that."""
    mask_error_above: Factor = 1.5
    """A reply is left out of the loss if its `logprob_error` is higher than this. That is the factor between the
    sampler's and the learner's probabilities."""
    validation_sampling: ValidationSampling = Field(default_factory=ValidationSampling)
    """The settings for sampling replies to the validation prompts."""

    # These keys can be changed to resume a stage that has stopped itself.
    failed_rollouts: Literal["stop", "zero"] = "stop"
    """With `stop`, a rollout that fails, is empty or has a non-finite log-prob saves the last update and ends the
    stage. `zero` gives it reward 0 and no loss, and counts it. A batch in which all fail always stops the stage."""
    health: Health = Field(default_factory=Health)
    """The limits at which the stage stops by itself."""
    sample_groups: Whole = 1
    """The number of groups from each update that are saved in `rollouts.jsonl`."""

    @model_validator(mode="before")
    @classmethod
    def _default_reward_for_tools(cls, value: Any) -> Any:
        needs_one = isinstance(value, dict) and value.get("tools") and cls.model_fields["rewards"].is_required()
        return {"rewards": ["environment"]} | value if needs_one else value

    @model_validator(mode="before")
    @classmethod
    def _omit_default_clips(cls, value: Any) -> Any:
        """Treat a clip that is written as its default like one that is left out, so that both have the same key."""
        if not isinstance(value, dict) or (isinstance(sweep := value.get("sweep"), dict) and "algorithm" in sweep):
            return value
        defaults = dict(
            zip(("clip_low", "clip_high"), CLIPS.get(str(value.get("algorithm") or "grpo"), ()), strict=False)
        )
        return {key: item for key, item in value.items() if key not in defaults or item != defaults[key]}

    @model_validator(mode="after")
    def _check_lag_and_penalty(self) -> Self:
        if self.asynchronous and self.max_lag == 0:
            raise ValueError("asynchronous rollouts lag by an update, so max_lag must be at least 1")
        if self.segments > 1 and self.tools:
            raise ValueError("an episode with tools is sampled within one update, so it takes no max_lag")
        if self.segments > self.max_new_tokens:
            raise ValueError("max_lag must be below max_new_tokens")
        if self.overlong and (self.overlong.tokens or 0) > self.max_new_tokens:
            raise ValueError("overlong.tokens is above max_new_tokens")
        return self

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.max_turns != MAX_TURNS and not self.tools:
            raise ValueError("max_turns is for a stage with `tools`")
        own = "`quantize`" if self.quantize else "`prefixes`"
        if self.samples_by_group and (self.on_verl or self.uses_vllm or self.tools):
            raise ValueError(f"with {own}, GRPO runs on `backend: trl`, samples with transformers, and has no tools")
        if self.samples_by_group and self.segments > 1:
            raise ValueError(f"with {own}, a group is sampled over one copy of its prompt, so it takes no max_lag")
        if self.has_prefixes and "repetition_penalty" in self.sampling_params:
            raise ValueError("repetition_penalty reads the prompt's tokens, and a prefix has none")
        if self.quantize and self.judge_devices:
            raise ValueError("with `quantize` every GPU holds the model, so a judge needs a base_url in place of serve")
        unsupported = {
            "lora": self.lora,
            "kl": self.kl,
            "updates": self.updates > 1,
            "router": self.router == "balanced",
        }
        if self.verl.megatron and (used := [key for key, value in unsupported.items() if value]):
            raise ValueError(f"verl.megatron does not support this `{used[0]}`")
        if self.demonstrations and (self.tools or self.demonstrations >= self.group_size):
            raise ValueError("demonstrations must be fewer than group_size, and cannot be episodes with tools")
        return self

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        other = "trl" if self.on_verl else "verl"
        if getattr(self, other).dump(exclude_none=True):
            raise ValueError(f"`{other}:` is for `backend: {other}`. Use that backend, or `{self.backend}:`")
        if self.asynchronous and not self.on_verl:
            raise ValueError("asynchronous rollouts need `backend: verl`")
        if self.engine == "transformers" and (tuned := self.verl.dump(exclude_none=True, include=VLLM_TUNING)):
            raise ValueError(f"verl.{next(iter(tuned))} is vLLM's, and the engine is transformers")
        if self.uses_vllm and self.sampling_params and self.temperature != 1:
            raise ValueError(
                "vLLM gives log-probs either before temperature or after top_p and the like, and neither is the "
                f"learner's. With {next(iter(self.sampling_params))}, use temperature 1 or `engine: transformers`"
            )
        return self

    @property
    def frozen_models(self) -> dict[str, str | None]:
        return {"reference": None} if self.kl else {}

    @property
    def rollouts(self) -> Rollouts:
        return Rollouts(
            group_size=self.group_size,
            max_new_tokens=self.max_new_tokens,
            thinking=self.thinking,
            demonstrations=self.demonstrations,
            engine=self.engine,
            uses_vllm=self.uses_vllm,
            by_group=self.samples_by_group,
            asynchronous=self.asynchronous,
            segments=self.segments,
            verl=self.verl,
        )

    @property
    def offered_tools(self) -> list[Tool]:
        return self.tools

    @property
    def sharded(self) -> bool:
        return not self.on_verl

    @property
    def assumed_mfu(self) -> float:
        return DECODING_MFU["vllm" if self.uses_vllm else "transformers"]

    @property
    def warnings(self) -> list[str]:
        idle = self.updates == 1 and (self.clip_low or self.clip_high or self.algorithm == "cispo")
        advice = "with one update for each batch every ratio is 1, so the clip never binds. Raise `updates`."
        return super().warnings + ([advice] if idle else [])

    @property
    def on_verl(self) -> bool:
        return self.backend == "verl"

    @property
    def clip_range(self) -> tuple[float, float]:
        """Return the least and the greatest ratio."""
        low, high = CLIPS[self.algorithm]
        return 1 - (self.clip_low or low), 1 + (self.clip_high or high)

    @property
    def segments(self) -> int:
        """Return the number of pieces in which a reply of `max_new_tokens` is sampled, at least one in each update."""
        return 1 if self.max_lag is None else self.max_lag + 1 - self.asynchronous

    @property
    def samples_by_group(self) -> bool:
        """Return whether one group is sampled at a time, as suits a large model with long prompts."""
        return bool(self.quantize or self.has_prefixes)

    @property
    def sampled(self) -> int:
        """Return the number of replies in each group that are sampled, and are not demonstrations."""
        return self.group_size - self.demonstrations

    @property
    def uses_vllm(self) -> bool:
        return self.engine == "vllm" or (self.on_verl and self.engine is None)

    @property
    def sampling_params(self) -> dict[str, Any]:
        """Return the options that make sampling depart from the model's own distribution."""
        neutral = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
        given = (self.verl if self.on_verl else self.trl).dump(exclude_none=True, include=set(neutral))
        return {name: value for name, value in given.items() if value != neutral[name]}

    @property
    def validation_samples(self) -> int:
        sampling = self.validation_sampling
        return sampling.samples or (1 if sampling.temperature == 0 else self.group_size)

    @property
    def pass_ks(self) -> list[int]:
        samples = self.validation_samples
        return sorted({samples, *(2**power for power in range(samples.bit_length()))})

    @property
    def cpu_processes(self) -> int:
        separate = self.resources.rollout_devices
        return 1 + (self.asynchronous if separate is None else separate)

    @property
    def reserved_tokens(self) -> int:
        """Reserve room for a reply or, with tools, for a call and an answer."""
        return self.max_new_tokens * (2 if self.tools else 1)

    @property
    def times_episodes(self) -> bool:
        return not all(tool.built_in for tool in self.tools)

    @property
    def _reply_metrics(self) -> set[str]:
        each = {f"reward/{reward.label}" for reward in self.rewards if len(self.rewards) > 1}
        each |= {"length_penalty"} if self.overlong else set()
        each |= EPISODE_METRICS if self.times_episodes else set()
        return REPLY_METRICS | each | ({"tool_calls", "failed_calls"} if self.tools else set())

    @property
    def metrics(self) -> set[str]:
        optional = {
            "clipped": self.updates > 1,
            "kl": self.kl,
            "demonstration_reward": self.demonstrations,
            "lag": self.on_verl or self.max_lag,
            "groups": self.refill or self.segments > 1,
            "replaced_groups": self.refill,
            "retired": self.retire_at,
            "rollout_seconds": self.on_verl,
        }
        return self._reply_metrics | POLICY_METRICS | {name for name, written in optional.items() if written}

    @property
    def validation_metrics(self) -> set[str]:
        return self._reply_metrics | {"loss"} | {f"pass@{k}" for k in self.pass_ks}

    @property
    def card_settings(self) -> dict[str, Any]:
        return self.dump(include={"backend", "algorithm", "group_size", "max_new_tokens", "kl"})


KIND = Grpo
