"""This module runs vLLM in this process, on the device of the model that it samples for, and checks its results."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.distributed.mesh import device, mesh
from posttrain.inference.rollout import Likelihood, Questions, Rollout, Sampling, Tick
from posttrain.inference.weights import current_weights
from posttrain.model.forward import ModelRunner
from posttrain.model.load import Model, load_model
from posttrain.model.packing import PrefixTree
from posttrain.model.save import tensor_specs
from posttrain.sizing.dims import read_config
from posttrain.utils.errors import StepError
from posttrain.utils.servers import option_words

# AITER's kernels are for MI300 and later.
VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_ROCM_USE_AITER": "0"}
# The compile cache would lie on the shared file system, where servers that start together corrupt it.
VARIABLES["VLLM_DISABLE_COMPILE_CACHE"] = "1"
COMPILE = "POSTTRAIN_VLLM_COMPILE"
TICK_SECONDS = 1
# These are the parity check's. vLLM computes in bf16, in which a near tie may go either way.
MAX_ERROR, MIN_SAME = 1.05, 0.85
TEMPERATURE, TOKENS = 0.7, 16


def engine_options(folder: Path) -> dict[str, Any]:
    """Return the options for every vLLM engine and server. A model's own sampling defaults would otherwise apply."""
    multimodal = {"language_model_only": True} if "vision_config" in read_config(folder) else {}
    # The learner's recurrent state is fp32, and vLLM's is only if the model's config says so.
    common = {"generation_config": "vllm", "mamba_ssm_cache_dtype": "float32"}
    return common | multimodal | ({} if torch.cuda.device_count() else {"enforce_eager": True})


def compile_options() -> dict[str, Any]:
    """Turn compilation and graph capture off unless a site asks for them. If they failed, so would every gate."""
    return {} if os.environ.get(COMPILE) == "1" else {"enforce_eager": True}


def server_command(folder: Path, options: dict[str, Any]) -> list[str]:
    """Return the command line of vLLM's OpenAI-compatible server, with these options beside our usual ones."""
    usual = engine_options(folder) | compile_options() | {"dtype": "bfloat16", "disable_uvicorn_access_log": True}
    return [
        sys.executable,
        "-P",
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        str(folder),
        *option_words(usual | options),
    ]


def logprobs_mode(has_sampling_params: bool) -> str:
    """Return raw log-probs, right at temperature 1, if top-p or the like is set, as processed ones reflect it."""
    return "raw_logprobs" if has_sampling_params else "processed_logprobs"


@contextmanager
def _executor() -> Iterator[str]:
    """Name vLLM's executor, and prepare what it needs as it starts. Among several ranks, all must start together.

    `external_launcher` joins the process group that exists. With a tensor-parallel size of 1, each rank then has an
    engine of its own, which communicates with no other once it has started.
    """
    if mesh().size == 1:
        yield "uni"
        return
    world: Any = dist.group.WORLD
    place, bound = {"RANK": str(mesh().rank), "LOCAL_RANK": str(device().index or 0)}, world.bound_device_id
    os.environ.update(place)
    # vLLM makes several groups for each rank, and uses none. With a bound device, torch would connect them all at once.
    world.bound_device_id = None
    try:
        yield "external_launcher"
    finally:
        world.bound_device_id = bound
        for name in place:  # With these set, accelerate would take over the ranks.
            del os.environ[name]


class Vllm:
    """This engine never sleeps. An MI250X cannot, and waking has been seen to restore the weights on disk."""

    def __init__(self, folder: Path, max_length: int, has_sampling_params: bool = False, **options: Any) -> None:
        os.environ.update({"VLLM_HOST_IP": "127.0.0.1"} | VARIABLES | dict(os.environ))
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights pass without a copy.
        from vllm import LLM

        self.stored, self.requests = list(tensor_specs(folder)), 0
        own = {"dtype": "bfloat16", "max_model_len": max_length, "logprobs_mode": logprobs_mode(has_sampling_params)}
        own |= engine_options(folder) | compile_options()
        with _executor() as executor:
            self.llm = LLM(str(folder), **own | {"distributed_executor_backend": executor} | options)

    def sync(self, model: Model) -> None:
        """Take the model's weights one tensor at a time. If it is sharded, every rank must call this."""
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        def load(served: Any) -> None:
            _restore_loaders(served)
            served.load_weights(current_weights(model, self.stored))
            process_weights_after_loading(served, self.llm.llm_engine.model_config, model.device)

        self.llm.apply_model(load)
        if not self.llm.reset_prefix_cache():
            raise StepError("vLLM kept its prefix cache, which the old weights computed.")

    def sample(self, prompts: list[list[int]], sampling: Sampling, tick: Tick = lambda: None) -> list[Rollout]:
        options, seeds = {"logprobs": 0} | sampling.for_vllm(), sampling.seeds
        own = [seeds.derived(f"reply {place}") for place in seeds.places] if seeds else [None] * len(prompts)
        outputs = self._run([(ids, options | {"seed": seed}) for ids, seed in zip(prompts, own, strict=True)], tick)
        return [_rollout(output.outputs[0]) for output in outputs]

    def score(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[Likelihood]]:
        options = {"prompt_logprobs": 0, "max_tokens": 1, "temperature": 0, "detokenize": False}
        outputs = iter(self._run([(each.ids, options) for group in groups for each in group], tick))
        return [[_likelihood(each, next(outputs).prompt_logprobs) for each in group] for group in groups]

    def ask(self, documents: list[Questions], sampling: Sampling, tick: Tick) -> list[list[Rollout]]:
        """Read the document again for every question. vLLM's prefix cache often misses on a hybrid model."""
        return [self.sample([each.document + own for own in each.questions], sampling, tick) for each in documents]

    def calibrated_losses(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[float]]:
        raise StepError("vLLM does not return the logits that a calibrated loss needs.")

    def _run(self, requests: list[tuple[list[int], dict[str, Any]]], tick: Tick) -> list[Any]:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        engine, first, ticked = self.llm.llm_engine, self.requests, time.monotonic()
        done: dict[int, Any] = {}
        for prompt, options in requests:
            settings = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **options)
            engine.add_request(str(self.requests), {"prompt_token_ids": prompt}, settings)
            self.requests += 1
        while engine.has_unfinished_requests():
            done |= {int(output.request_id): output for output in engine.step() if output.finished}
            if time.monotonic() - ticked > TICK_SECONDS:
                tick()
                ticked = time.monotonic()
        return [done[number] for number in range(first, self.requests)]


def _restore_loaders(served: Any) -> None:
    """Restore `weight_loader` on a mixture's experts, whose parameters lose it when vLLM repacks them."""
    for experts in (each for each in served.modules() if hasattr(each, "w13_weight")):
        for parameter in (experts.w13_weight, experts.w2_weight):
            vars(parameter).setdefault("weight_loader", experts.weight_loader)


def _likelihood(sequence: TokenSequence, logprobs: list[Any]) -> Likelihood:
    scored = [top[id] for id, top, counts in zip(sequence.ids, logprobs, sequence.mask, strict=True) if counts]
    return sum(each.logprob for each in scored), all(each.rank == 1 for each in scored)


def _rollout(output: Any) -> Rollout:
    ids = list(output.token_ids)
    logps = [top[id].logprob for id, top in zip(ids, output.logprobs or [], strict=False)]
    return Rollout(ids, logps, None if output.finish_reason in ("stop", "length") else f"it was {output.finish_reason}")


class Parity(NamedTuple):
    same: float  # The share of vLLM's greedy tokens that transformers chooses too.
    error: float  # The mean factor between the two probabilities of a sampled token.

    @property
    def holds(self) -> bool:
        return self.same >= MIN_SAME and self.error <= MAX_ERROR

    def __str__(self) -> str:
        return f"{self.same:.0%} of greedy tokens alike, probabilities within a factor of {self.error:.3f}"


@torch.no_grad()
def measure_parity(vllm: Vllm, model: Model, prompts: list[list[int]], stop_ids: list[int]) -> Parity:
    """Compare vLLM with transformers. On an MI250X, vLLM has given garbage for Qwen3.5 with no error."""

    def compared(temperature: float) -> tuple[float, float]:
        rollouts = vllm.sample(prompts, Sampling(stop_ids, TOKENS, temperature))
        trees = [PrefixTree([TokenSequence.of(ids, each.ids)]) for ids, each in zip(prompts, rollouts, strict=True)]
        ours = ModelRunner(model).score(trees, temperature or 1)
        theirs = ours.logps.new_tensor([logp for each in rollouts for logp in each.logps])
        return ours.likeliest.float().mean().item(), (ours.logps - theirs).abs().mean().item()

    return Parity(compared(0)[0], math.exp(min(compared(TEMPERATURE)[1], 20)))


def check_vllm(folder: Path, other: Path) -> str:
    """Check parity before and after syncing in the weights of `other`, a model of the same shape."""
    renderer, generator = Renderer(folder), torch.Generator().manual_seed(0)
    lengths = (3, 9, 30, 70, 130, 300, 700, 1200)
    prompts = [torch.randint(100, (length,), generator=generator).tolist() for length in lengths]
    vllm = Vllm(folder, 2048, gpu_memory_utilization=0.2, max_num_seqs=len(prompts), enable_prefix_caching=True)
    if not (loaded := measure_parity(vllm, load_model(folder), prompts, renderer.stop_ids)).holds:
        raise StepError(f"vLLM disagrees with transformers: {loaded}.")
    vllm.sync(changed := load_model(other))
    if not (synced := measure_parity(vllm, changed, prompts, renderer.stop_ids)).holds:
        raise StepError(f"After a weight sync, vLLM disagrees with transformers: {synced}.")
    return f"{loaded}; after a weight sync, {synced}"
