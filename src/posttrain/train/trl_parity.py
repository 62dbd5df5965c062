"""TRL's own trainers are the reference for our losses. The tests and `doctor` compare gradients with theirs.

We compute a loss over packed micro-batches, and TRL computes it on one padded batch of the same sequences.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import trl
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data.examples import Example
from posttrain.distributed.mesh import device
from posttrain.model.forward import MicroBatchOutput, ModelRunner, token_logps
from posttrain.model.load import Model, load_model, mixed_precision
from posttrain.recipe.stages import Dpo, Grpo
from posttrain.train.algorithms.dpo import dpo_parts
from posttrain.train.algorithms.sft import sft_parts
from posttrain.train.policy_loss import PolicyBatch, Sample, loss_divisor, policy_parts
from posttrain.utils.errors import StepError

PROMPT = [5, 6, 7, 8]
SEQUENCES = [TokenSequence.of(PROMPT, list(range(*span))) for span in [(9, 11), (40, 70), (80, 87), (99, 111)]]
PAIRS = [Example([SEQUENCES[0], SEQUENCES[2]], chosen=1), Example([SEQUENCES[1], SEQUENCES[3]], chosen=1)]
REFERENCE_LOGPS = [(-11.0, -42.0), (-179.0, -70.0)]
ADVANTAGES = [1.2, -0.7, 0.0, -0.5]
# The largest relative difference between two gradients. A GPU computes both in bf16.
TOLERANCE = {"cpu": 1e-4, "cuda": 0.05}


class Gradient(NamedTuple):
    loss: float
    vector: Tensor


def gradient(model: Model, parts: Iterable[MicroBatchOutput]) -> Gradient:
    """Return the summed loss of some micro-batches, and its gradient as one vector."""
    model.zero_grad()
    loss: Any = sum(part["loss"] for part in parts)
    loss.backward()
    return Gradient(loss.item(), torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))


def padded_batch() -> tuple[Tensor, ...]:
    """Return the sequences' ids, attention mask and loss mask, each padded on the right."""
    columns: Any = zip(*((each.ids, [1] * len(each.ids), each.mask) for each in SEQUENCES), strict=True)
    return tuple(pad_sequence([torch.tensor(row).long() for row in rows], True).to(device()) for rows in columns)


@torch.no_grad()
def policy_batch(model: Model, stage: Grpo) -> PolicyBatch:
    """Return the sequences as one group that this model has sampled."""
    logps = [each.tolist() for each in token_logps(model, SEQUENCES, stage.temperature)]
    samples = list(map(Sample.of, SEQUENCES, ADVANTAGES, logps))
    return PolicyBatch([samples], loss_divisor(stage, samples, len(samples)))


class TrlGradients:
    """Each method returns the gradient that one of TRL's trainers computes for the model from `folder`."""

    def __init__(self, model: Model, folder: Path, scratch: Path) -> None:
        self.model, self.folder, self.scratch = model, folder, scratch

    def _trainer(self, kind: Any, config: Any, row: dict[str, str], options: dict[str, Any], **more: Any) -> Any:
        plain = {"use_cpu": device().type == "cpu", "bf16": False, "report_to": "none", "gradient_checkpointing": False}
        args, data = config(str(self.scratch), **plain, **options), Dataset.from_list([row] * 8)
        return kind(self.model, args=args, train_dataset=data, processing_class=Renderer(self.folder).tokenizer, **more)

    def _gradient(self, trainer: Any, inputs: dict[str, Tensor]) -> Gradient:
        with mixed_precision():
            loss = trainer.compute_loss(self.model, {name: each.to(device()) for name, each in inputs.items()})
        return gradient(self.model, [{"loss": loss}])

    def sft(self) -> Gradient:
        ids, attention, mask = padded_batch()
        trainer = self._trainer(trl.SFTTrainer, trl.SFTConfig, {"text": "a"}, {"loss_type": "nll"})
        inputs = {"input_ids": ids, "attention_mask": attention, "labels": ids.masked_fill(mask == 0, -100)}
        return self._gradient(trainer, inputs)

    def dpo(self, stage: Dpo) -> Gradient:
        row = {"prompt": "a", "chosen": " b", "rejected": " c"}
        options = {"loss_type": [stage.loss, "sft"], "loss_weights": [1, stage.sft_weight], "beta": stage.scale}
        trainer = self._trainer(trl.DPOTrainer, trl.DPOConfig, row, options, ref_model=load_model(self.folder))
        trainer.precompute_ref_logps = True
        inputs = dict(zip(("input_ids", "attention_mask", "completion_mask"), padded_batch(), strict=True))
        inputs |= dict(zip(("ref_chosen_logps", "ref_rejected_logps"), torch.tensor(REFERENCE_LOGPS).T, strict=True))
        return self._gradient(trainer, inputs)

    def grpo(self, stage: Grpo, batch: PolicyBatch) -> Gradient:
        """Return GRPO's gradient, with the batch's log-probs as those of the old policy and of the reference."""
        options: dict[str, Any] = {"loss_type": {"grpo": "dapo", "gspo": "grpo"}.get(stage.algorithm, stage.algorithm)}
        options |= {"importance_sampling_level": "sequence" if stage.algorithm == "gspo" else "token"}
        options |= {"max_completion_length": stage.max_new_tokens, "temperature": stage.temperature}
        low, high = stage.clip_range
        options |= {"epsilon": 1 - low, "epsilon_high": high if stage.algorithm == "cispo" else high - 1}
        trainer = self._trainer(trl.GRPOTrainer, trl.GRPOConfig, {"prompt": "a"}, options, reward_funcs=len)
        trainer.current_gradient_accumulation_steps, trainer.beta = 1, stage.kl
        trainer.args.use_bias_correction_kl = False
        (ids, attention, mask), cut = padded_batch(), len(PROMPT)
        old = pad_sequence([torch.tensor(sample.logps) for sample in batch.groups[0]], batch_first=True)
        inputs = {"advantages": torch.tensor(ADVANTAGES), "num_items_in_batch": mask.sum()}
        inputs |= {"prompt_ids": ids[:, :cut], "prompt_mask": attention[:, :cut]}
        inputs |= {"completion_ids": ids[:, cut:], "completion_mask": attention[:, cut:]}
        return self._gradient(trainer, inputs | {"old_per_token_logps": old, "ref_per_token_logps": old})


def check_gradients(forward: ModelRunner, folder: Path, scratch: Path) -> str:
    """Fail unless the gradients of SFT, DPO and GRPO equal TRL's on this process's device. Say how close they are."""
    model, theirs, data = forward.model, TrlGradients(forward.model, folder, scratch), [{"path": "unused"}]
    dpo = Dpo.model_validate({"kind": "dpo", "data": data})
    grpo = Grpo.model_validate({"kind": "grpo", "data": data, "rewards": ["math"]})
    batch = policy_batch(model, grpo)
    pairs = {
        "SFT": (gradient(model, sft_parts(forward, [SEQUENCES])), theirs.sft()),
        "DPO": (gradient(model, dpo_parts(forward, PAIRS, REFERENCE_LOGPS, dpo)), theirs.dpo(dpo)),
        "GRPO": (gradient(model, policy_parts(forward, batch, grpo)), theirs.grpo(grpo, batch)),
    }
    gaps = {name: float((a.vector - b.vector).norm() / b.vector.norm()) for name, (a, b) in pairs.items()}
    if wrong := [f"{name} by {gap:.2%}" for name, gap in gaps.items() if not gap < TOLERANCE[device().type]]:
        raise StepError(f"Our gradients differ from those of TRL's trainers: {', '.join(wrong)}.")
    return f"SFT's, DPO's and GRPO's equal those of TRL {trl.__version__} within {max(gaps.values()):.0e}"
