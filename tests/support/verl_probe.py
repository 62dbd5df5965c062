"""Starts real veRL for a run's GRPO stage, and in place of training provokes its safeguards.

Usage: verl_probe.py RUN-FOLDER. It needs no pytest, so it also runs in the vllm image.
"""

import asyncio
import json
import math
import sys
from dataclasses import fields, replace
from pathlib import Path

from posttrain.inference.rollout import Sampling
from posttrain.recipe.stages.options import HEALTH_CHECKS, VerlOptions
from posttrain.steps import train
from posttrain.store.runs import read_lock
from posttrain.store.spec import Spec
from posttrain.tools.episodes import Question
from posttrain.train.trainer import Trainer
from posttrain.utils.errors import StepError
from posttrain.utils.files import remove
from posttrain.worker.context import Context

LONG_PROMPT = [index % 100 for index in range(400)]
FIT = Trainer.fit


def refusal(action, *arguments):
    try:
        action(*arguments)
    except StepError as error:
        return str(error)
    return None


def cached_tokens(servers, sampling):
    asked = servers.client.generate("probe", prompt_ids=LONG_PROMPT, sampling_params=sampling.for_vllm())
    return asyncio.run_coroutine_threadsafe(asked, servers.loop).result().extra_fields["num_cached_tokens"]


def fit_until_nan(trainer, out):
    next_batch = trainer.algorithm.next_batch

    def spoiled(done):
        batch = next_batch(done)
        if done < 2:
            return batch
        group = [replace(sample, advantages=[math.nan] * len(sample.logps)) for sample in batch.policy.probe_samples]
        return replace(batch, policy=replace(batch.policy, groups=[group]))

    trainer.algorithm.next_batch = spoiled
    FIT(trainer, out)


def probe(trainer, out):
    import ray
    from verl.workers.config import FSDPOptimizerConfig, RolloutConfig

    scheduler, algorithm, found = trainer.algorithm.scheduler, trainer.algorithm, {}
    theirs = {field.name for config in (RolloutConfig, FSDPOptimizerConfig) for field in fields(config)}
    # `megatron` is not passed on, since our learner drives Megatron itself.
    assert VerlOptions.model_fields.keys() - theirs == {"megatron"}
    servers, brief = scheduler.engine, Sampling([0], 2, 1)
    scheduler.synced = 0
    found["unsynced"] = refusal(algorithm.collector.take, 0)
    scheduler.synced = None
    found["versions"] = [done - algorithm.collector.take(done).metrics["lag"] for done in (0, 1)]
    ahead = scheduler.pending
    found["validated_at"] = scheduler.sample_now([Question([1, 2], {})], brief, 2)[0].version
    found["drained"] = ahead.done() and ahead.result()[0].version
    if servers.name == "vllm":
        found["cached"] = [cached_tokens(servers, brief) for _ in range(2)]
        servers.sync(2)
        found["cached"].append(cached_tokens(servers, brief))
    scheduler.pending = scheduler.synced = algorithm.collector.ahead = None
    found["not_finite"] = refusal(fit_until_nan, trainer, out)
    found["last_good"] = any(trainer.context.scratch.glob("last-good/*.safetensors"))
    ray.kill(servers.servers.server_handles[0])
    found["killed"] = refusal(
        algorithm.experience.score, [0], [scheduler.sample_now(2 * [Question([1], {})], brief, 2)]
    )
    (Path(sys.argv[1]) / "probe.json").write_text(json.dumps(found))
    sys.exit()


if __name__ == "__main__":
    run = Path(sys.argv[1])
    (step,) = [step for step in read_lock(run / "run.lock").steps if step.kind == "grpo"]
    step.settings["stage"] |= {"backend": "verl", "asynchronous": True, "steps": 9, "save_every": 1}
    # Nothing but the NaN may count against a checkpoint.
    step.settings["stage"]["health"] = {"ignore": list(HEALTH_CHECKS)}
    context = Context.of(Spec(step=step, workdir=str(run.parents[1]), run=run.name))
    remove(context.work.folder)
    context.work.begin({})
    Trainer.fit = probe
    train.train_stage(context)
