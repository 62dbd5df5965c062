"""This module defines the interface of an algorithm, and the base of those that learn from stored examples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from transformers import TrainingArguments

from posttrain.distributed.mesh import mesh
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.recipe.stages import Stage
from posttrain.train.context import TrainContext
from posttrain.train.metrics import Metrics
from posttrain.train.rollouts import RolloutEngine, TrainerHooks
from posttrain.utils.errors import StepError

StageT = TypeVar("StageT", bound=Stage)
BatchT = TypeVar("BatchT")


class Algorithm(ABC, Generic[StageT, BatchT]):
    """An algorithm makes batches, gives their loss, and validates.

    On veRL, `loss` runs in other processes than the other methods do, so it may use only the batch and the context.
    """

    trl_config: ClassVar[type[TrainingArguments]]
    """This config class of TRL's reads the stage's `trl` options."""
    optimizer_steps = 1
    """The optimiser is applied this many times to each batch."""
    can_pause_in_loss = False
    """This says whether a job may pause between micro-batches. All ranks must then reach each of them together."""

    def __init__(self, context: TrainContext) -> None:
        self.context, self.stage, self.batches = context, cast(StageT, context.stage), context.batches

    def connect(self, hooks: TrainerHooks, engine: RolloutEngine | None) -> None:
        """Prepare to make batches. The trainer calls this once, with the stage's rollout engine if it has one."""

    def checkpoint_files(self, done: int) -> dict[str, bytes]:
        """Return what the checkpoint after `done` updates must hold for the next batch to be made, by file name."""
        return {}

    def restore(self, checkpoint: Path, done: int) -> None:
        """Read the files of `checkpoint_files`, to go on with the batch after `done` of this stage's updates."""

    @abstractmethod
    def next_batch(self, done: int) -> BatchT:
        """Seed torch, and make the batch that follows `done` finished updates."""

    @abstractmethod
    def loss(self, forward: ModelRunner, batch: BatchT, update: Callable[[], object]) -> Iterator[MicroBatchOutput]:
        """Yield each micro-batch's share of the loss and metrics. Over all ranks, the shares add up to the batch's.

        An algorithm that passes over its batch several times calls `update` between the passes.
        """

    @abstractmethod
    def validate(self, done: int, evaluate: Callable[[BatchT], Metrics]) -> Metrics:
        """Measure the model on the validation rows. `evaluate` sums `loss` over a batch without learning from it."""

    def metrics(self, batch: BatchT, totals: Metrics) -> Metrics:
        """Turn the sums of `loss` into the update's metrics."""
        return totals

    def transcripts(self, batch: BatchT) -> list[dict[str, Any]]:
        """Return the part of a batch that is kept for people to read."""
        return []

    def is_healthy(self, history: list[Metrics]) -> bool:
        """Return whether the latest update is fit to roll back to."""
        return True

    def diagnose(self, history: list[Metrics]) -> StepError | None:
        """Return the reason to stop after the latest update, if there is one."""
        return None

    def warnings(self, history: list[Metrics], weights_changed: int) -> Iterator[str]:
        """Yield what the user should know about a finished training."""
        if not weights_changed:
            yield "Rounded to the base's precision, no weight changed. Train longer or at a higher rate."


class OfflineAlgorithm(Algorithm[StageT, BatchT]):
    """An offline algorithm learns from stored examples, and validates with its own loss."""

    @abstractmethod
    def load_batch(self, examples: list[int]) -> BatchT: ...

    def next_batch(self, done: int) -> BatchT:
        # The ranks that split a row hold different tokens, so they too need dropout of their own.
        torch.manual_seed(self.context.seed_at(done + 1, mesh().rank))
        return self.load_batch(self.batches[done])

    def validate(self, done: int, evaluate: Callable[[BatchT], Metrics]) -> Metrics:
        torch.manual_seed(self.context.seed_at(0, mesh().rank))
        return evaluate(self.load_batch(self.context.data.validation))
