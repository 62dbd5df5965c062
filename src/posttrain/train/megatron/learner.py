"""This learner runs GRPO on Megatron-Core, in each of veRL's workers."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.optimizer.optimizer_config import ParamKey, ParamWithNamePredicate
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from posttrain.distributed.mesh import COLLECTIVE_TIMEOUT, all_gather, device, is_first_rank
from posttrain.inference.rollout import Tick
from posttrain.model.forward import MicroBatchOutput
from posttrain.model.load import empty_model
from posttrain.model.save import stored_names, tensor_specs, with_expert_views
from posttrain.recipe.stages import Grpo
from posttrain.sizing.dims import TokenCounts
from posttrain.train import checkpoints
from posttrain.train.context import TrainContext
from posttrain.train.experience import ScoredBatch
from posttrain.train.export import write_weights
from posttrain.train.learner import GradientNotFiniteError, UpdateResult, accumulate, require_finite
from posttrain.train.megatron.cpu import on_any_device
from posttrain.train.megatron.model import build_model
from posttrain.train.megatron.state import load_state, save_state
from posttrain.train.megatron.weights import Weights
from posttrain.train.policy_loss import PolicyLoss, Sample
from posttrain.train.speed import peak_memory

# Megatron would exempt every vector from weight decay. The default learner exempts biases and norms, but not `A_log`.
UNDECAYED = ParamWithNamePredicate("undecayed", lambda each, name: each.dim() == 1 and not name.endswith("A_log"))


class MegatronLearner:
    """Every rank makes each call, with the whole batch. Each reply is a micro-batch, so none can leak into another."""

    @on_any_device()
    def __init__(self, context: TrainContext) -> None:
        self.context, self.stage = context, cast(Grpo, context.stage)
        sizes = self.stage.verl.megatron
        assert sizes is not None
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            **sizes.dump(),
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,
            distributed_timeout_minutes=COLLECTIVE_TIMEOUT.total_seconds() // 60,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(context.seed % 2**31)
        self.whole = empty_model(context.parent)
        self.model, kernels, warnings = build_model(self.whole, sizes, self.stage.gradient_checkpointing)
        self.facts = {"learner": "megatron", "kernels": kernels, "warnings": warnings}
        self.parts, config = Weights(self.whole, self.model), self.model.config
        self.parts.read(context.parent)
        sharing = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.wrapped = DistributedDataParallel(config, sharing, self.model)
        overrides = {ParamKey(with_name_predicate=UNDECAYED): {"wd_mult": 0.0}}
        self.optimizer = get_megatron_optimizer(
            self._optimizer_config(), [self.wrapped], overrides, use_gloo_process_groups=False
        )
        config.finalize_model_grads_func = finalize_model_grads

    def _optimizer_config(self) -> OptimizerConfig:
        stage, config = self.stage, self.model.config
        first, second = stage.verl.betas or (0.9, 0.999)
        return OptimizerConfig(
            lr=stage.rate,
            adam_beta1=first,
            adam_beta2=second,
            weight_decay=stage.weight_decay,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=True,
        )

    @on_any_device()
    def update(self, scored: ScoredBatch, done: int, tick: Tick) -> UpdateResult:
        batch, rate = scored.policy, self.stage.rate * self.context.schedule.factor(done)
        useful = [sample for sample in batch.samples if any(sample.advantages)] or batch.probe_samples
        size, parts = parallel_state.get_data_parallel_world_size(), list[MicroBatchOutput]()
        own = [(sample, 1) for sample in useful[parallel_state.get_data_parallel_rank() :: size]]
        # Ranks must make the same number of passes.
        own += [(useful[0], 0)] * (math.ceil(len(useful) / size) - len(own))
        reports = self.model.post_process and parallel_state.get_tensor_model_parallel_rank() == 0

        def loss(sample: Sample, share: int, logits: Tensor) -> tuple[Tensor, dict[str, Any]]:
            part = PolicyLoss(self.stage, [sample], share, batch.divisor or 1).clipped(self._logps(sample, logits[0]))
            if reports:
                parts.append(part | {"loss": cast(Tensor, part["loss"]).detach()})
            # Megatron averages over micro-batches and data-parallel ranks, and the shares must add up.
            return cast(Tensor, part["loss"]) * size * len(own), {}

        def forward(samples: Iterator[tuple[Sample, int]], model: Any) -> tuple[Tensor, Any]:
            sample, share = next(samples)
            ids = sample.sequence.ids[:-1]
            padding = [0] * (-len(ids) % parallel_state.get_tensor_model_parallel_world_size())
            tick()
            return model(torch.tensor([[*ids, *padding]], device=device()), None, None), partial(loss, sample, share)

        self.wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        passes = {"num_microbatches": len(own), "seq_length": 1, "micro_batch_size": 1}
        get_forward_backward_func()(forward_step_func=forward, data_iterator=iter(own), model=self.wrapped, **passes)
        totals = accumulate(parts)
        require_finite(totals["loss"])
        norm = self._apply_gradient(rate)
        lengths = [len(sample.sequence.ids) for sample, _ in own] if reports else []
        work = TokenCounts(sum(lengths), sum(lengths), sum(length**2 / 2 for length in lengths))
        return UpdateResult(totals, norm, rate, all_gather((work, peak_memory())))

    @torch.no_grad()
    def _apply_gradient(self, rate: float) -> float:
        """Return the gradient's norm. Megatron's own `step` would let one that is not finite reach the weights."""
        self.optimizer.prepare_grads()
        norm = require_finite(self.optimizer.get_grad_norm(), GradientNotFiniteError)
        for group in self.optimizer.param_groups:
            if self.stage.max_grad_norm:
                clip_grad_by_total_norm_fp32(group["params"], self.stage.max_grad_norm, norm)
            # With `foreach`, which is its default on a GPU, AdamW makes a copy of all its second moments at once.
            group.update(lr=rate, weight_decay=self.stage.weight_decay * group["wd_mult"], foreach=False)
        self.optimizer.step_with_ready_grads()
        return norm

    def _logps(self, sample: Sample, logits: Tensor) -> Tensor:
        """Return the log-probabilities of the reply, from this tensor rank's share of the vocabulary."""
        places = torch.tensor(sample.sequence.mask[1:]).nonzero()[:, 0]
        targets = torch.tensor(sample.sequence.ids[1:])[places].to(device())
        scaled = logits[places.to(device())].float() / self.stage.temperature
        first = parallel_state.get_tensor_model_parallel_rank() * logits.shape[1]
        scaled[:, self.whole.config.vocab_size - first :] = -torch.inf
        return cast(Tensor, -tensor_parallel.vocab_parallel_cross_entropy(scaled, targets))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the current weights for a rollout engine, under the names that the parent stores them by."""
        stored = list(tensor_specs(self.context.parent))
        for name, weight in self.parts.gather():
            views = with_expert_views({name: weight})
            names = stored_names(stored, views, self.whole.base_model_prefix)
            yield from ((own, views[view].contiguous()) for own, view in names.items())

    def save(self, done: int, good: bool, files: dict[str, bytes]) -> None:
        with checkpoints.writing(self.context.scratch, done, good) as folder:
            save_state(self.model, self.optimizer, folder)
            checkpoints.add_files(folder, files if is_first_rank() else {})

    def finish_save(self) -> None:
        """Do nothing, since `save` returns once the checkpoint is whole."""

    @on_any_device()
    def restore(self, checkpoint: Path) -> None:
        load_state(self.model, self.optimizer, checkpoint)

    def write_model(self, out: Path) -> int:
        return write_weights(self.parts.gather(), self.whole.base_model_prefix, self.context, out)

    def read_model(self, folder: Path) -> None:
        self.parts.read(folder)
