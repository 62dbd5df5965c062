"""The context gives training the stage and its data, the order of the batches, and the learning rate's schedule.

The order and the schedule depend only on the seed and the number of the update, so a resume or a fork is exact.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_scheduler

from posttrain.chat.render import Renderer
from posttrain.data.examples import Prepared
from posttrain.model.forward import ModelRunner
from posttrain.recipe.stages import CONTINUED, Stage
from posttrain.rewards.scorer import Scorer
from posttrain.store.checkpoints import KeptCheckpoints
from posttrain.store.spec import Record
from posttrain.tools.episodes import EpisodeRunner
from posttrain.train.metrics import Metrics

PROGRESS_FILE = "place.json"


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that this generator's stream never changes.
    return np.random.RandomState([seed, epoch]).permutation(size)


class BatchSampler:
    """The sampler chooses the examples of each update.

    Epochs follow each other without a gap, so every batch is full. A fork begins after `start` rows.
    """

    def __init__(self, examples: list[int], stage: Stage, seed: int, start: int = 0) -> None:
        self.examples, self.batch_size, self.seed = examples, stage.batch_size, seed
        self.updates, self.start = stage.update_count(len(examples)), start

    def __len__(self) -> int:
        return self.updates

    def __getitem__(self, done: int) -> list[int]:
        if done >= self.updates:
            raise IndexError(done)
        return [self.example_at(self.position(done) + place) for place in range(self.batch_size)]

    def position(self, done: int) -> int:
        return self.start + done * self.batch_size

    def example_at(self, position: int) -> int:
        epoch, place = divmod(position, len(self.examples))
        return self.examples[int(_shuffled(len(self.examples), self.seed, epoch)[place])]


def _shifted(factor: Callable[[int], float], earlier: int, done: int) -> float:
    return factor(earlier + done)


class LrSchedule(Record):
    """This schedules the learning rate over `steps` updates, of which earlier stages have taken `done`."""

    kind: str
    warmup: int
    steps: int
    done: int = 0

    def scheduler(self, optimizer: Optimizer) -> LambdaLR:
        name = "constant_with_warmup" if self.kind == "constant" else self.kind
        factors = get_scheduler(name, optimizer, self.warmup, self.steps).lr_lambdas
        return LambdaLR(optimizer, [partial(_shifted, factor, self.done) for factor in factors])

    def factor(self, done: int) -> float:
        """Return the share of the peak rate after `done` updates, for an optimiser that is not torch's."""
        return float(self.scheduler(SGD([torch.zeros(1)])).lr_lambdas[0](done))


class TrainProgress(Record):
    """This records how far training has come, over all the stages that continue each other."""

    steps: int = 0
    data: str = ""
    """This is the id of the step that made the rows."""
    rows: int = 0
    curve: LrSchedule | None = None


@dataclass(frozen=True)
class TrainContext:
    stage: Stage
    seed: int
    parent: Path
    """Training starts from the model in this folder."""
    data: Prepared
    renderer: Renderer
    scratch: Path
    """This folder holds checkpoints and metrics, and outlasts a job."""
    progress: Callable[[int, int, str], None] = lambda done, total, note: None
    must_pause: Callable[[], bool] = lambda: False
    warn: Callable[[str], None] = print
    report: Callable[[Metrics], None] = lambda metrics: None
    """This is called with the metrics of each update and of each validation."""
    inputs: Mapping[str, Path] = field(default_factory=dict)
    """These are the results of the steps that this one reads, such as DPO's `reference`."""
    frozen_models: Mapping[str, ModelRunner] = field(default_factory=dict)
    """These are the models that the stage declares, by name. Only a process that computes the loss holds them."""
    scorer: Scorer | None = None
    """This scores the rollouts of a stage that samples them. Only a process that makes batches holds it."""
    episode_runner: EpisodeRunner | None = None
    """This runs the episodes of a stage with tools."""
    keep: KeptCheckpoints = field(default_factory=KeptCheckpoints)
    fork: Path | None = None
    """A fork continues from this saved state."""
    start: TrainProgress = field(default_factory=TrainProgress)
    adapter: Path | None = None
    """A quantised stage continues to train this adapter."""

    @property
    def batches(self) -> BatchSampler:
        return BatchSampler(self.data.train, self.stage, self.seed, self.start.rows)

    @property
    def schedule(self) -> LrSchedule:
        if self.stage.schedule == CONTINUED:
            assert self.start.curve is not None
            return self.start.curve
        updates = len(self.batches)
        # Warm-up starts from a rate of zero, so a single update of it would only waste a batch.
        warmup = count if (count := int(self.stage.warmup * updates)) > 1 else 0
        return LrSchedule(kind=self.stage.schedule, warmup=warmup, steps=updates)

    @property
    def metrics_file(self) -> Path:
        return self.scratch / "metrics.jsonl"

    @property
    def rollouts_file(self) -> Path:
        return self.scratch / "rollouts.jsonl"

    def progress_after(self, done: int) -> TrainProgress:
        """Return the place in the data and the schedule from which a fork at this update continues."""
        start, schedule = self.start, self.schedule
        further = schedule.model_copy(update={"done": schedule.done + done})
        rows = start.rows + done * self.stage.batch_size
        return TrainProgress(steps=start.steps + done, data=start.data, rows=rows, curve=further)

    def seed_at(self, update: int, rank: int = 0) -> int:
        """Return the seed of an update's sampling and dropout, so that a checkpoint needs no random state.

        Updates count from 1, and validation uses 0.
        """
        return self.seed * 1_000_003 + (update and update + self.start.steps) + 2**20 * rank
