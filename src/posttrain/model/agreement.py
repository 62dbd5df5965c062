"""Whether vLLM computes what transformers does, before and after a weight sync.

On an MI250X, vLLM has given garbage for Qwen3.5 with no error.
"""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from posttrain.chat.render import Renderer, Sequence
from posttrain.errors import StepError
from posttrain.model.forward import Forward
from posttrain.model.load import Model, load_model
from posttrain.model.rollout import Sampling
from posttrain.model.tree import Tree
from posttrain.model.vllm import Vllm

# vLLM computes in bf16, in which a near tie may go either way.
MAX_ERROR, MIN_SAME = 1.05, 0.85
TEMPERATURE, TOKENS = 0.7, 16


class Agreement(NamedTuple):
    same: float
    """Of vLLM's greedy tokens, the share that transformers chooses too."""
    error: float
    """The mean factor between their probabilities for sampled tokens."""

    @property
    def holds(self) -> bool:
        return self.same >= MIN_SAME and self.error <= MAX_ERROR

    def __str__(self) -> str:
        return f"{self.same:.0%} of greedy tokens alike, probabilities within a factor of {self.error:.3f}"


@torch.no_grad()
def agreement(vllm: Vllm, model: Model, prompts: list[list[int]], stop_ids: list[int]) -> Agreement:
    def compared(temperature: float) -> tuple[float, float]:
        rollouts = vllm.sample(prompts, Sampling(stop_ids, TOKENS, temperature))
        trees = [Tree([Sequence.of(prompt, each.ids)]) for prompt, each in zip(prompts, rollouts, strict=True)]
        ours = Forward(model).score(trees, temperature or 1)
        theirs = ours.logps.new_tensor([logp for each in rollouts for logp in each.logps])
        return ours.likeliest.float().mean().item(), (ours.logps - theirs).abs().mean().item()

    return Agreement(compared(0)[0], math.exp(min(compared(TEMPERATURE)[1], 20)))


def check_vllm(folder: Path, other: Path) -> str:
    """`other` is a model of the same shape, whose weights are synced in. Each prompt is asked again after that."""
    renderer, generator = Renderer(folder), torch.Generator().manual_seed(0)
    lengths = (3, 9, 30, 70, 130, 300, 700, 1200)
    prompts = [torch.randint(100, (length,), generator=generator).tolist() for length in lengths]
    vllm = Vllm(folder, 2048, gpu_memory_utilization=0.2, max_num_seqs=len(prompts), enable_prefix_caching=True)
    if not (loaded := agreement(vllm, load_model(folder), prompts, renderer.stop_ids)).holds:
        raise StepError(f"vLLM disagrees with transformers: {loaded}.")
    vllm.sync(changed := load_model(other))
    if not (synced := agreement(vllm, changed, prompts, renderer.stop_ids)).holds:
        raise StepError(f"After a weight sync, vLLM disagrees with transformers: {synced}.")
    return f"{loaded}; after a weight sync, {synced}"
