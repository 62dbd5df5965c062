"""The learner owns the model, its optimiser and its schedule. It turns a loss into updates."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor
from torch.optim import Optimizer

from posttrain.distributed.mesh import all_gather, mesh
from posttrain.inference.rollout import Tick
from posttrain.inference.weights import current_weights
from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.model.fusion import take_faults
from posttrain.model.gradients import clip_gradients, reduce_gradients
from posttrain.model.load import Model, add_adapter
from posttrain.model.quantized import init_adapter
from posttrain.model.save import tensor_specs
from posttrain.model.shard import reshard, shard
from posttrain.sizing.dims import ModelDims, TokenCounts
from posttrain.train import checkpoints
from posttrain.train.algorithms.base import Algorithm
from posttrain.train.checkpoint_writer import CheckpointWriter
from posttrain.train.checkpoints import lora_config
from posttrain.train.context import TrainContext
from posttrain.train.export import read_model, write_model
from posttrain.train.metrics import Metrics
from posttrain.train.optimizer import optimizer_settings, parameter_groups
from posttrain.train.speed import SpeedMeter, peak_flops, peak_memory
from posttrain.utils.errors import StepError

Loss = Callable[[Callable[[], object]], Iterable[MicroBatchOutput]]
"""This yields a batch's parts. Between passes over the batch it calls its argument, which applies the optimiser."""

SQUARED_NORM = "squared gradient norm"


class NotFiniteError(StepError):
    """The loss or the gradient is not finite. It has not reached the weights."""

    subject = "loss"


class GradientNotFiniteError(NotFiniteError):
    """The gradient is not finite, although the loss was."""

    subject = "gradient"


class UpdateResult(NamedTuple):
    totals: Metrics
    """These are the sums of the algorithm's loss and metrics, over micro-batches and ranks."""
    grad_norm: float
    """This is the gradient's norm before clipping."""
    learning_rate: float
    usage: list[tuple[TokenCounts, int]]
    """This holds the tokens that each rank computed, and its peak memory in bytes."""
    warnings: tuple[str, ...] = ()
    """These come from any rank. All wait for one that has had to take a slower path."""


class Learner(Protocol):
    """The trainer calls these methods. Among several ranks, each makes every call, with the whole batch."""

    speed: SpeedMeter

    def update(self, batch: Any, done: int, tick: Tick) -> UpdateResult: ...
    def evaluate(self, batch: Any, tick: Tick) -> Metrics: ...
    def save(self, done: int, good: bool, files: dict[str, bytes]) -> None: ...
    def finish_save(self) -> None: ...
    def restore(self, checkpoint: Path) -> None: ...
    def fork(self, state: Path) -> None: ...
    def write_model(self, out: Path) -> int: ...
    def read_model(self, folder: Path) -> None: ...


def require_finite(value: Any, error: type[NotFiniteError] = NotFiniteError) -> float:
    if not math.isfinite(number := float(value)):
        raise error(f"The {error.subject} is {number}")
    return number


def _add_parts(sums: MicroBatchOutput, parts: Iterable[MicroBatchOutput], tick: Tick) -> None:
    """Run the backward pass of each part that has one, and add the part to the sums without waiting for the device."""
    for part in parts:
        if isinstance(part["loss"], Tensor) and part["loss"].requires_grad:
            (part["loss"] * mesh().size).backward()  # Gradients are averaged over all ranks, and shares must add up.
        for name, value in part.items():
            number = value.detach().double().reshape(()) if isinstance(value, Tensor) else value
            sums[name] = sums.get(name, 0) + number
        tick()


def _read(sums: MicroBatchOutput) -> Metrics:
    """Wait for the device, once for all the sums."""
    waiting = {name: value for name, value in sums.items() if isinstance(value, Tensor) and not value.is_cpu}
    numbers = dict(zip(waiting, torch.stack([*waiting.values()]).tolist(), strict=True)) if waiting else {}
    return {name: value.item() if isinstance(value, Tensor) else value for name, value in (sums | numbers).items()}


def _sum_shares(shares: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for share in shares for name in share)
    return {name: sum(share.get(name, 0) for share in shares) for name in names}


def accumulate(parts: Iterable[MicroBatchOutput], tick: Tick = lambda: None) -> Metrics:
    """Sum a batch's metrics over micro-batches and ranks. Where gradients are on, accumulate the loss's as well."""
    sums: MicroBatchOutput = {"loss": 0}
    _add_parts(sums, parts, tick)
    return _sum_shares(all_gather(_read(sums)))


def apply_update(
    forward: ModelRunner, optimizer: Optimizer, loss: Loss, max_grad_norm: float, tick: Tick = lambda: None
) -> UpdateResult:
    """Learn from a batch. The host waits for the device only before the optimiser, to see that all is finite."""
    model, forward.work = forward.model, TokenCounts()
    sums: MicroBatchOutput = {"loss": 0}
    warnings: set[str] = set()

    def step() -> UpdateResult:
        reshard(model)
        own = _read(sums | {SQUARED_NORM: reduce_gradients(model)})
        shares, usage, faults = zip(*all_gather((own, (forward.work, peak_memory()), take_faults())), strict=True)
        warnings.update(*faults)
        totals = _sum_shares(shares)
        require_finite(totals["loss"])
        norm = require_finite(math.sqrt(totals.pop(SQUARED_NORM)), GradientNotFiniteError)
        clip_gradients(model, norm, max_grad_norm)
        optimizer.step()
        model.zero_grad()
        return UpdateResult(totals, norm, float(optimizer.param_groups[0]["lr"]), list(usage), (*sorted(warnings),))

    _add_parts(sums, forward.with_routing(loss(step)), tick)
    return step()


def _make_trainable(model: Model, context: TrainContext) -> Model:
    transformers.set_seed(context.seed)  # PEFT draws the adapter at random.
    if config := lora_config(model, context):
        model = add_adapter(model, config)
    if context.stage.quantize:
        # A new adapter starts from numbers that bf16 holds, as it does in TRL.
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.data = parameter.data.bfloat16()
        init_adapter(model, context.adapter)
    if context.stage.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


class TorchLearner:
    """This learner runs in the trainer's process. Several ranks shard the model, unless it is quantised."""

    def __init__(self, forward: ModelRunner, algorithm: Algorithm[Any, Any]) -> None:
        self.forward, self.algorithm, self.context = forward, algorithm, algorithm.context
        context, stage = self.context, self.context.stage
        self.speed = SpeedMeter(ModelDims.of(forward.model.config.to_dict()), stage.lora is not None, peak_flops())
        kind, arguments = optimizer_settings(algorithm)
        self.model = forward.model = _make_trainable(forward.model, context)
        for each in (forward, *context.frozen_models.values()):
            shard(each.model, each.layout)
        self.optimizer = kind(parameter_groups(self.model, stage.weight_decay), **arguments)
        self.scheduler = context.schedule.scheduler(self.optimizer)
        self.state = checkpoints.TrainState(self.model, self.optimizer, self.scheduler)
        self.writer = CheckpointWriter(context.scratch, self.state)
        # Give back what loading and the kernel checks left, since RCCL and vLLM cannot use torch's cached memory.
        gc.collect()
        torch.cuda.empty_cache()

    def update(self, batch: Any, done: int, tick: Tick) -> UpdateResult:
        self.writer.raise_if_failed()
        self.model.train()
        loss = partial(self.algorithm.loss, self.forward, batch)
        result = apply_update(self.forward, self.optimizer, loss, self.context.stage.max_grad_norm, tick)
        self.scheduler.step()
        return result

    @torch.no_grad()
    def evaluate(self, batch: Any, tick: Tick) -> Metrics:
        self.model.eval()
        return accumulate(self.forward.with_routing(self.algorithm.loss(self.forward, batch, lambda: None)), tick)

    @cached_property
    def _stored_names(self) -> list[str]:
        """Read the parent's tensor names once, since every sync needs them and the disk may be slow."""
        return list(tensor_specs(self.context.parent))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the current weights for a rollout engine, under the names that the parent stores them by."""
        return current_weights(self.model, self._stored_names)

    def save(self, done: int, good: bool, files: dict[str, bytes]) -> None:
        """Begin a checkpoint. It is written while training goes on, and exists by the end of `finish_save`."""
        self.writer.start(done, good, files)

    def finish_save(self) -> None:
        self.writer.wait()

    def restore(self, checkpoint: Path) -> None:
        checkpoints.load(checkpoint, self.state)

    def fork(self, state: Path) -> None:
        checkpoints.load_fork(state, self.model, self.optimizer)

    def write_model(self, out: Path) -> int:
        return write_model(self.model, self.context, out)

    def read_model(self, folder: Path) -> None:
        read_model(self.model, self.context, folder)
