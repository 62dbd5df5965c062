"""Distillation moves a model towards a teacher's distribution over the next token, at every token of a reply.

On the model's own replies the loss is the reverse KL divergence, so it learns to recover from its own mistakes. On
stored replies it is the forward one, which is SFT's loss with the teacher's distribution in place of the one token.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from trl import SFTConfig

from posttrain.data.examples import Example
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.recipe.stages.distill import REWARD_METRICS, Distill, teacher_input
from posttrain.train.algorithms.base import Algorithm, OfflineAlgorithm
from posttrain.train.algorithms.grpo import GrpoAlgorithm
from posttrain.train.context import TrainContext
from posttrain.train.experience import ScoredBatch, ScoredGroup
from posttrain.train.metrics import Metrics
from posttrain.train.policy_loss import PolicyBatch, policy_parts
from posttrain.train.teachers import Teachers, divergence_sums, teacher_metrics, without_sums


def _teachers(context: TrainContext, stage: Distill) -> Teachers:
    runners = [context.frozen_models[teacher_input(place)] for place in range(len(stage.teacher))]
    return Teachers(runners, stage.teacher_weight)


def stored_parts(forward: ModelRunner, batch: list[Example], teachers: list[ModelRunner]) -> Iterator[MicroBatchOutput]:
    routed = [(tree, example.teacher) for example in batch for tree in forward.trees(example.sequences)]
    trees, labels = [tree for tree, _ in routed], [teacher for _, teacher in routed]
    tokens = sum(len(tree.targets) for tree in trees) or 1
    for group, weight in forward.micro_batches(trees, labels):
        place = labels[group[0]]
        scores = forward.compare([trees[index] for index in group], teachers[place], reverse=False)
        assert scores.divergences is not None
        yield divergence_sums(scores.divergences, place, weight) | {
            "loss": weight / tokens * scores.divergences.sum(),
            "accuracy": weight / tokens * scores.likeliest.sum(),
            "tokens": weight * len(scores.logps),
        }


class StoredDistillation(OfflineAlgorithm[Distill, list[Example]]):
    trl_config = SFTConfig

    def load_batch(self, examples: list[int]) -> list[Example]:
        return [self.context.data[index] for index in examples]

    def loss(
        self, forward: ModelRunner, batch: list[Example], update: Callable[[], object]
    ) -> Iterator[MicroBatchOutput]:
        return stored_parts(forward, batch, _teachers(self.context, self.stage).runners)

    def metrics(self, batch: list[Example], totals: Metrics) -> Metrics:
        return without_sums(totals) | teacher_metrics(totals, self.stage.teacher)

    def validate(self, done: int, evaluate: Callable[[list[Example]], Metrics]) -> Metrics:
        return super().validate(done, lambda batch: self.metrics(batch, evaluate(batch)))


class SampledDistillation(GrpoAlgorithm):
    stage: Distill

    def loss(
        self, forward: ModelRunner, batch: ScoredBatch, update: Callable[[], object]
    ) -> Iterator[MicroBatchOutput]:
        reference, teachers = self.context.frozen_models.get("reference"), _teachers(self.context, self.stage)
        return policy_parts(forward, batch.policy, self.stage, reference, update, teachers)

    def metrics(self, batch: ScoredBatch, totals: Metrics) -> Metrics:
        return self._meaningful(teacher_metrics(totals, self.stage.teacher) | super().metrics(batch, totals))

    def measure(self, groups: list[ScoredGroup], evaluate: Callable[[ScoredBatch], Metrics]) -> Metrics:
        found = super().measure(groups, evaluate)
        # Every reply counts, also one that was sampled at another temperature or whose group would be dropped.
        samples = [[replace(each.sample(0), given=True) for each in group if each.reply] for group in groups]
        totals = evaluate(ScoredBatch(PolicyBatch(samples, 1), {}, []))
        taught = teacher_metrics(totals, self.stage.teacher)
        found["loss"] += self.stage.teacher_weight * taught["teacher_kl"]
        return self._meaningful(taught | found)

    def _meaningful(self, metrics: Metrics) -> Metrics:
        idle = () if self.stage.rewards else (*REWARD_METRICS, *(f"pass@{k}" for k in self.stage.pass_ks))
        return {name: value for name, value in metrics.items() if name not in idle}


def _by_replies(context: TrainContext) -> Algorithm[Any, Any]:
    return (SampledDistillation if context.stage.rollouts else StoredDistillation)(context)


ALGORITHM = _by_replies
