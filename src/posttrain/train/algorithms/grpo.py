"""GRPO samples a group of replies to each prompt, and moves towards those that beat their group.

Its health checks stop a stage whose metrics show that going on would only spend hours.
"""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from trl import GRPOConfig

from posttrain.distributed.mesh import mesh
from posttrain.inference.rollout import Sampling
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.recipe.stages import Grpo
from posttrain.tools.episodes import Question
from posttrain.train.algorithms.base import Algorithm
from posttrain.train.collector import GroupCollector
from posttrain.train.context import TrainContext
from posttrain.train.experience import ExperienceMaker, ScoredBatch, ScoredGroup
from posttrain.train.metrics import Metrics
from posttrain.train.policy_loss import policy_metrics, policy_parts
from posttrain.train.rollouts import RolloutEngine, RolloutScheduler, TrainerHooks
from posttrain.utils.errors import DivergedError, StepError

# With this share of a batch masked for its log-probs, the sampler has other weights, so stop at once.
FATAL_MASKED_SHARE = 0.9
ADVICE = {
    "drift": "The sampler and the learner disagree. Try `make doctor`, a lower learning rate, or no `asynchronous`",
    "masked": "Too few replies carry loss. If they are truncated, raise max_new_tokens",
    "no_variance": "Nothing is being learned. The prompts are too hard or too easy, or the reward cannot tell",
    "entropy": "The model has stopped exploring. Lower the learning rate, or raise temperature, clip_high or kl",
    "no_verdict": "Check the reward, and its timeout or limits",
}


class GrpoAlgorithm(Algorithm[Grpo, ScoredBatch]):
    trl_config = GRPOConfig

    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        stage, stop_ids = self.stage, context.renderer.stop_ids
        self.optimizer_steps = stage.updates
        whole = bool(stage.quantize) or mesh().size == 1
        # A large model's update can outlast the time that is left. Until it is applied, the last one can be saved.
        self.can_pause_in_loss = stage.samples_by_group and stage.updates == 1 and whole
        self.sampling = Sampling(stop_ids, stage.max_new_tokens, stage.temperature, stage.sampling_params)
        own = stage.validation_sampling
        temperature = stage.temperature if own.temperature is None else own.temperature
        self.validation_sampling = Sampling(stop_ids, stage.max_new_tokens, temperature, {"top_p": own.top_p})

    def connect(self, hooks: TrainerHooks, engine: RolloutEngine | None) -> None:
        context, stage = self.context, self.stage
        assert engine and context.scorer
        context.scorer.connect(hooks.heartbeat)
        self.experience = ExperienceMaker(context, stage, context.scorer, hooks.save_and_fail)
        self.scheduler = RolloutScheduler(engine, hooks, context.episode_runner, context.must_pause)
        self.collector = GroupCollector(self.experience, self.scheduler, self.sampling)

    def checkpoint_files(self, done: int) -> dict[str, bytes]:
        return self.collector.checkpoint_files(done)

    def restore(self, checkpoint: Path, done: int) -> None:
        self.collector.restore(checkpoint, done)

    def next_batch(self, done: int) -> ScoredBatch:
        scored = self.collector.take(done)
        if mesh().size > 1:  # Each rank needs dropout masks of its own.
            torch.manual_seed(self.context.seed_at(done + 1, mesh().rank))
        return scored

    def loss(
        self, forward: ModelRunner, batch: ScoredBatch, update: Callable[[], object]
    ) -> Iterator[MicroBatchOutput]:
        return policy_parts(forward, batch.policy, self.stage, self.context.frozen_models.get("reference"), update)

    def validate(self, done: int, evaluate: Callable[[ScoredBatch], Metrics]) -> Metrics:
        torch.manual_seed(self.context.seed_at(0))
        examples, size = self.context.data.validation, self.stage.validation_samples
        stored = [self.context.data[index] for index in examples]
        questions = [
            question for each in stored for question in size * [Question(each.sequences[0].ids, each.row or {})]
        ]
        rollouts = self.scheduler.sample_now(questions, self.validation_sampling, done)
        groups = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
        return self.measure(self.experience.score(examples, groups), evaluate)

    def measure(self, groups: list[ScoredGroup], evaluate: Callable[[ScoredBatch], Metrics]) -> Metrics:
        """Return the metrics of the replies to the validation prompts."""
        return self.experience.validate(groups)

    def metrics(self, batch: ScoredBatch, totals: Metrics) -> Metrics:
        learned = policy_metrics(totals, self.stage)
        # Only replies with an advantage were compared with the sampler, and their masked share stands for all.
        masked = 1 - (1 - batch.metrics["masked"]) * (1 - learned.get("masked_by_error", 0))
        return learned | batch.metrics | {"masked": masked}

    def transcripts(self, batch: ScoredBatch) -> list[dict[str, Any]]:
        return batch.transcripts

    def is_healthy(self, history: list[Metrics]) -> bool:
        return not failed_checks(self.stage, history[-1], history)

    def diagnose(self, history: list[Metrics]) -> StepError | None:
        if not (reason := _reason_to_stop(self.stage, history, len(self.batches))):
            return None
        # Missing verdicts are the reward's fault, and do not speak against the stage's settings in a sweep.
        return (StepError if "no_verdict" in failed_checks(self.stage, history[-1], history) else DivergedError)(reason)

    def warnings(self, history: list[Metrics], weights_changed: int) -> Iterator[str]:
        if lost := sum(line.get("lost_episodes", 0) for line in history):
            causes = "".join(f" {count} because {why}." for why, count in self.experience.losses.most_common(3))
            yield f"{lost:.0f} episodes were lost to a fault of their tools, and were masked.{causes}"
        if unscored := sum(line.get("no_verdict", 0) for line in history) - lost:
            reasons = self.experience.scorer.reasons()
            yield f"{unscored:.0f} replies got no verdict, and were left out of their groups. {reasons}".strip()
        if self.stage.tools and not any(line["tool_calls"] for line in history):
            yield "The model never called a tool. Train it on tool conversations first."
        if failed := sum(line.get("failed_rollouts", 0) for line in history):
            yield f"{failed:.0f} rollouts failed, and were given a reward of 0."
        if self.stage.teachers or any(line["varied_groups"] for line in history):
            yield from super().warnings(history, weights_changed)
        else:
            yield "The replies to each prompt always got the same reward, so this stage learned nothing."


def failed_checks(stage: Grpo, line: Metrics, history: list[Metrics]) -> dict[str, str]:
    """Return a description of each health check that one update of `history` fails."""
    limits, found = stage.health, {}
    masked, error, entropy = line.get("masked", 0), line.get("logprob_error", 1), line.get("entropy")
    at_first = statistics.fmean(each.get("masked", 0) for each in history[: limits.patience])
    groups = line.get("groups", stage.batch_size) + line.get("replaced_groups", 0)
    unscored = line.get("no_verdict", 0) / (groups * stage.group_size)
    if error > limits.max_logprob_error:
        found["drift"] = f"logprob_error is {error:.3g}, above health.max_logprob_error"
    if masked > limits.max_masked:
        found["masked"] = f"{masked:.0%} of the replies are masked, above health.max_masked"
    elif masked - at_first > limits.max_masked_rise:
        found["masked"] = f"the masked share rose from {at_first:.0%} to {masked:.0%}, above health.max_masked_rise"
    if not (stage.teachers or line["varied_groups"]):
        found["no_variance"] = f"no group that is kept has differing rewards, and their mean is {line['reward']:.3g}"
    if entropy is not None and entropy < limits.min_entropy:
        found["entropy"] = f"entropy is {entropy:.2g}, below health.min_entropy"
    if unscored > limits.max_no_verdict:
        found["no_verdict"] = f"{unscored:.0%} of the replies got no verdict, above health.max_no_verdict"
    return {name: text for name, text in found.items() if name not in limits.ignore}


def _reason_to_stop(stage: Grpo, lines: list[Metrics], updates: int) -> str | None:
    patience, last = stage.health.patience, lines[-1]
    if last.get("masked_by_error", 0) >= FATAL_MASKED_SHARE and "drift" not in stage.health.ignore:
        what = f"{last['masked_by_error']:.0%} of the replies are masked, with a logprob_error of"
        return _failure_message("drift", f"{what} {last['logprob_error']:.3g}", f"at update {len(lines)}")
    recent = [failed_checks(stage, line, lines) for line in lines[-patience:]]
    # After the last update there is nothing left to save, and the gate will judge the result.
    for name, text in recent[-1].items() if patience <= len(lines) < updates else []:
        if all(name in each for each in recent):
            return _failure_message(
                name, text, f"at update {len(lines)}, as it has since update {len(lines) - patience + 1}"
            )
    return None


def _failure_message(name: str, text: str, when: str) -> str:
    override = f"To go on from here regardless, add {name} to health.ignore."
    return f"The health check '{name}' failed {when}: {text}. {ADVICE[name]}. {override}"


ALGORITHM = GrpoAlgorithm
