"""What our trainers share: TRL's loop, fed one whole optimiser batch of our own token ids at a time.

This is the one place that overrides the internals of transformers' Trainer.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from peft import LoraConfig
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer

from posttrain.chat.render import Renderer
from posttrain.data.examples import Prepared
from posttrain.errors import PausedError, StepError
from posttrain.model import ranks
from posttrain.model.forward import Forward
from posttrain.model.load import Model, device
from posttrain.model.shape import Work
from posttrain.model.shard import shard
from posttrain.recipe.stages import Stage
from posttrain.train import checkpoints, metrics
from posttrain.train.order import Order
from posttrain.train.speed import Speed

Part = dict[str, Tensor | float]
"""One micro-batch's share of the batch's `loss` and other metrics. The shares add up."""


@dataclass(frozen=True)
class Job:
    stage: Stage
    seed: int
    data: Prepared
    renderer: Renderer
    scratch: Path
    progress: Callable[[int, int, str], None]
    must_pause: Callable[[], bool] = lambda: False

    @property
    def metrics(self) -> Path:
        return self.scratch / "metrics.jsonl"


class WholeBatchTrainer(Trainer):
    """Goes before one of TRL's trainers in a class's bases."""

    config_class: ClassVar[type]

    def __init__(self, forward: Forward, job: Job, options: dict[str, Any], **arguments: Any) -> None:
        self.forward, self.job, model = forward, job, forward.model
        self.speed = Speed(model, frozen=job.stage.lora is not None)
        self.order = Order(job.data.train, job.stage, job.seed)
        self.step_metrics: dict[str, float] = {}
        self.shown = ""
        torch.manual_seed(job.seed)  # PEFT draws the adapters before the Trainer seeds anything.
        super().__init__(
            model=model,
            args=self.config_class(**_config(job, len(self.order)) | options | job.stage.trl.dump(exclude_none=True)),
            train_dataset=job.data.dataset,
            processing_class=job.renderer.tokenizer,
            peft_config=lora_config(model, job),
            **arguments,
        )
        self.remove_callback(PrinterCallback)
        # Each rank's Trainer believes itself alone, so accelerate neither wraps nor moves the sharded model.
        self.accelerator.device_placement = False
        shard(self.model)
        forward.model = self.model  # PEFT may have wrapped it.

    def parts(self, examples: list[int]) -> Iterator[Part]:
        """Split a batch into micro-batches, each normalised by the whole batch."""
        raise NotImplementedError

    def show_life(self) -> None:
        """A job that reports no progress for long is taken to hang, and one step can be long."""
        self.job.progress(self.state.global_step, len(self.order), self.shown)

    def run_batch(self, examples: list[int], seed: int) -> dict[str, float]:
        """A batch's metrics, and its gradient where gradients are on."""
        # Sampling and dropout depend on the step alone, so a checkpoint needs no random state.
        torch.manual_seed(self.job.seed * 1_000_003 + seed + 2**20 * ranks.rank())
        totals: dict[str, float] = defaultdict(float)
        for part in self.parts(examples):
            if isinstance(part["loss"], Tensor) and part["loss"].requires_grad:
                (part["loss"] * ranks.world_size()).backward()  # FSDP averages over ranks, and shares add up.
            for name, value in part.items():
                totals[name] += value.item() if isinstance(value, Tensor) else value
            self.show_life()
        shares = ranks.gather(totals)
        return {name: sum(share[name] for share in shares) for name in totals}

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        if not self.job.data.validation:
            return {}
        self.model.eval()
        return {f"val_{name}": value for name, value in self.run_batch(self.job.data.validation, 0).items()}

    def get_train_dataloader(self) -> DataLoader[Any]:
        # To the Trainer, the whole stage is one epoch with one item for each step.
        return DataLoader(range(len(self.order)), collate_fn=lambda steps: {"step": steps[0]})  # type: ignore[arg-type]

    def training_step(self, model: Model, inputs: dict[str, int], num_items_in_batch: Any = None) -> Tensor:
        self.speed.start()
        self.forward.work = Work()
        self.model.train()
        self.step_metrics = self.run_batch(self.order[inputs["step"]], inputs["step"] + 1)
        self._require_finite("loss", self.step_metrics["loss"])
        for parameter in self.model.parameters():
            # Without a gradient the optimiser would skip its step, and hold no state to save.
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return torch.tensor(self.step_metrics["loss"], device=self.args.device)

    def _get_grad_norm(self, model: Model, grad_norm: Any = None) -> float:
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        norm = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        self._require_finite("gradient", norm)
        return norm

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise StepError(f"The {what} is {value} at step {self.state.global_step + 1}. Lower the learning rate.")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" not in logs:
            return
        step, steps = self.state.global_step, len(self.order)
        line = {"step": step, **logs, **self.step_metrics, **self.speed.figures(self.forward.work)}
        if ranks.is_first():
            metrics.append(self.job.metrics, line)
            _show(line)
            figure = "reward" if "reward" in line else "loss"
            self.shown = f"{figure} {line[figure]:.3f}"
            self.show_life()
        self._add_validation(step)
        if step < steps and ranks.gather(ranks.is_first() and self.job.must_pause())[0]:
            self.pause()

    def _add_validation(self, step: int) -> None:
        """It comes after the step's own line, so that a pause in the middle of it can still save the step."""
        if step % self.job.stage.validate_every and step != len(self.order):
            return
        if (figures := self.validate()) and ranks.is_first():
            metrics.amend(self.job.metrics, figures)
            _show({"step": step} | figures)

    def pause(self) -> NoReturn:
        self._keep_last_step()
        raise PausedError(f"Saved after step {self.state.global_step}, to go on in the next job.")

    def give_up(self, reason: str) -> NoReturn:
        """For a fault that can be mended without changing what was learned so far."""
        self._keep_last_step()
        raise StepError(reason)

    def _keep_last_step(self) -> None:
        step = self.state.global_step
        if step and not ranks.gather((self.job.scratch / f"checkpoint-{step}").exists())[0]:
            self._save_checkpoint(self.model, None)
        ranks.barrier()

    def _save_checkpoint(self, model: Model, trial: Any) -> None:
        metrics.sync(self.job.metrics)
        checkpoints.save(self.job.scratch, self)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        checkpoints.load(Path(checkpoint), self)
        if not ranks.gather(ranks.is_first() and "val_loss" in metrics.read(self.job.metrics)[-1])[0]:
            self._add_validation(checkpoints.step_of(Path(checkpoint)))

    def _load_from_checkpoint(self, *_: Any) -> None:
        """The weights load with the optimiser."""

    def _load_rng_state(self, *_: Any) -> None:
        """Each step seeds itself."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """`prepare` has tokenised it."""
        return dataset


def _show(figures: Mapping[str, float]) -> None:
    print(" ".join(f"{name}={value:.5g}" for name, value in figures.items()), flush=True)


def _config(job: Job, steps: int) -> dict[str, Any]:
    stage = job.stage
    return {
        "output_dir": str(job.scratch),
        "seed": job.seed,
        "max_steps": steps,
        "learning_rate": stage.rate,
        "lr_scheduler_type": "constant_with_warmup" if stage.schedule == "constant" else stage.schedule,
        # Warm-up starts from a rate of zero, so a single step of it would only waste a batch.
        "warmup_steps": warmup if (warmup := int(stage.warmup * steps)) > 1 else 0,
        "weight_decay": stage.weight_decay,
        "max_grad_norm": stage.max_grad_norm,
        "gradient_checkpointing": stage.gradient_checkpointing,
        "save_steps": stage.save_every,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": device().type == "cpu" or ranks.world_size() > 1,  # Else it would move every rank to GPU 0.
        "bf16": False,  # The forward pass has its own autocast.
    }


def lora_config(model: Model, job: Job) -> LoraConfig | None:
    if (lora := job.stage.lora) is None:
        return None
    # With the stop token's rows frozen, a base cannot learn to end its turn.
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    rows = {name: job.renderer.template_ids for name, module in model.named_modules() if module in layers}
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear",
        trainable_token_indices=rows,
        task_type="CAUSAL_LM",
    )
