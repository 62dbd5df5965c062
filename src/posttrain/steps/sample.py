"""This step makes DPO's pairs from the parent's own replies: the best and the worst of a group for each prompt."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data.examples import Example, Prepared, stretch_to, write_examples, write_split
from posttrain.inference.engine import InferenceEngine
from posttrain.inference.rollout import Sampling, Seeds, Tick
from posttrain.recipe.stages.sampling import SamplingStage
from posttrain.rewards.base import Group
from posttrain.rewards.scorer import Scorer, Verdict
from posttrain.steps.models import open_inference, scorer_with_judges
from posttrain.utils.errors import InputError, PausedError, StepError
from posttrain.utils.files import read_json, write_json
from posttrain.worker.context import Context, Result

PROMPTS_PER_SAVE = 512
MAX_NO_VERDICT = 0.25
TIED, UNFINISHED = "the rewards of the replies were too close", "no reply both ended and got a verdict"
ADVICE = {
    TIED: "Use prompts that the parent gets right only at times, raise group_size, or lower min_spread.",
    UNFINISHED: "Raise max_new_tokens, or train the parent by SFT so that its replies end.",
}


def best_and_worst(verdicts: list[Verdict], stopped: list[bool], min_spread: float) -> tuple[int, int] | str:
    """Return a pair's indices, or why there is none. A reply that was cut off may be rejected, but never chosen."""
    totals = {place: each.total for place, each in enumerate(verdicts) if each.total is not None and not each.masked}
    if not (whole := [place for place in totals if stopped[place]]):
        return UNFINISHED
    best, worst = max(whole, key=totals.__getitem__), min(totals, key=totals.__getitem__)
    spread = totals[best] - totals[worst]
    return (best, worst) if spread > 0 and spread >= min_spread - 1e-9 else TIED


def sample_groups(
    engine: InferenceEngine, renderer: Renderer, batch: list[Example], size: int, sampling: Sampling, tick: Tick
) -> tuple[list[list[list[int]]], list[Group]]:
    """Sample `size` replies to each prompt. Return their tokens, and the groups for a scorer."""
    prompts = [question.sequences[0].ids for question in batch]
    rollouts = engine.sample([prompt for prompt in prompts for _ in range(size)], sampling, tick)
    if fault := next(filter(None, (rollout.fault for rollout in rollouts)), None):
        raise StepError(f"A reply could not be sampled, because {fault}.")
    sampled = [[each.ids for each in rollouts[start : start + size]] for start in range(0, len(rollouts), size)]
    return sampled, [
        Group(question.row or {}, [renderer.reply(prompt, ids) for ids in own])
        for question, prompt, own in zip(batch, prompts, sampled, strict=True)
    ]


def checked_verdicts(scorer: Scorer, groups: list[Group]) -> list[list[Verdict]]:
    scored = scorer.score(groups)
    missing, total = sum(verdict.total is None for own in scored for verdict in own), sum(map(len, scored))
    if scorer.exhausted or missing > MAX_NO_VERDICT * total:
        raise StepError(f"{missing} of {total} replies got no verdict: {scorer.exhausted or scorer.reasons()}.")
    return scored


def _pairs(
    context: Context, batch: list[Example], seeds: Seeds, engine: InferenceEngine, scorer: Scorer, tick: Tick
) -> Iterator[dict[str, Any] | str]:
    stage, renderer = context.stage, Renderer(context.model)
    assert isinstance(stage, SamplingStage)
    prompts = [question.sequences[0].ids for question in batch]
    sampling = Sampling(renderer.stop_ids, stage.max_new_tokens, stage.temperature, seeds=seeds)
    sampled, groups = sample_groups(engine, renderer, batch, stage.group_size, sampling, tick)
    scored = checked_verdicts(scorer, groups)
    for prompt, own, group, verdicts in zip(prompts, sampled, groups, scored, strict=True):
        found = best_and_worst(verdicts, [reply.stopped for reply in group.replies], stage.min_spread or 0)
        # A smoke run's two updates leave no model that earns a reward.
        found = (0, 1) if context.settings["smoke"] else found
        if isinstance(found, str):
            yield found
            continue
        chosen, rejected = (group.replies[place].text for place in found)
        rewards, ids = [verdicts[place].total for place in found], [prompt, *(own[place] for place in found)]
        yield {"prompt": group.row["prompt"], "chosen": chosen, "rejected": rejected, "rewards": rewards, "ids": ids}


def sample_pairs(context: Context) -> Result:
    stage, data = context.stage, Prepared(context.inputs["data"], context.work.scratch / "prompts.arrow")
    assert isinstance(stage, SamplingStage)
    order = data.train + data.validation
    # Parts are of one size, because in a small last part a few missing verdicts would be too large a share.
    size = math.ceil(len(order) / math.ceil(len(order) / PROMPTS_PER_SAVE))
    parts = {start: context.work.scratch / f"from-{start}.json" for start in range(0, len(order), size)}
    left = [start for start, path in parts.items() if not path.exists()]
    seed, replies = context.settings["seed"] % 2**31, stage.group_size
    with scorer_with_judges(context, stage.graders) as scorer:
        scorer.connect(partial(context.progress, 0, len(order), "scoring"))
        with open_inference(context, seed) as (engine, how):
            for start in left:
                if context.must_pause():
                    raise PausedError(f"{start} prompts are answered, and the next job goes on from there.")
                questions = [data[example] for example in order[start : start + size]]
                tick = partial(context.progress, start, len(order), "prompts")
                # The pairs then depend neither on a requeue nor on the size of the job that the step has joined.
                places = range(start * replies, (start + len(questions)) * replies)
                seeds = Seeds(seed, tuple(places), (len(order) * replies,))
                write_json(parts[start], list(_pairs(context, questions, seeds, engine, scorer, tick)))
    if scorer.failures:
        context.warn(f"{scorer.failures.total()} replies got no verdict: {scorer.reasons()}.")
    return how | _publish(context, stage, list(parts.values()), len(data.train))


def _publish(context: Context, stage: SamplingStage, parts: list[Path], training: int) -> Result:
    """Write the pairs as examples. Those of the first `training` prompts train, and the others validate."""
    lost, validates, tokens = Counter[str](), list[bool](), 0

    def examples() -> Iterator[Example]:
        nonlocal tokens
        with (context.out / "pairs.jsonl").open("w") as readable:
            for place, pair in enumerate(pair for path in parts for pair in read_json(path)):
                if isinstance(pair, str):
                    lost[pair] += 1
                    continue
                prompt, *replies = pair.pop("ids")
                readable.write(json.dumps(pair) + "\n")
                validates.append(place >= training)
                tokens += sum(len(prompt) + len(reply) for reply in replies) if place < training else 0
                example = Example([TokenSequence.of(prompt, reply) for reply in replies], chosen=1)
                yield stretch_to(example, len(prompt) + stage.max_new_tokens) if context.settings["smoke"] else example

    write_examples(context.out, (example.compact() for example in examples()))
    train, validation = ([index for index, flag in enumerate(validates) if flag == side] for side in (False, True))
    if not train:
        reason, count = lost.most_common(1)[0]
        raise InputError(f"No training prompt gave a pair. For {count} of the prompts, {reason}. {ADVICE[reason]}")
    write_split(context.out, train, validation)
    for reason, count in lost.items():
        context.warn(f"{count} of {len(validates) + lost.total()} prompts gave no pair: {reason}.")
    return {"train": len(train), "validation": len(validation), "no_pair": dict(lost), "sources": [{"tokens": tokens}]}
