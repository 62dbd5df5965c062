"""This step samples replies to a stage's prompts, and writes those that pass, or the prompts, as a file of data.

Prompts are answered in a random order, so that the first ones show whether the rest is worth its hours. A reply's
random numbers follow from its place in that order, so neither a kill nor the number of devices changes it.
"""

import json
import math
import random
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from posttrain.chat.parsing import Reply
from posttrain.chat.render import Renderer
from posttrain.data.examples import Example, Prepared
from posttrain.data.generated import prompt_row, reply_row
from posttrain.data.normalise import Row
from posttrain.data.values import LINE_BREAKS
from posttrain.inference.engine import InferenceEngine
from posttrain.inference.rollout import Sampling, Seeds, Tick
from posttrain.recipe.generate import DATA_FILE, Generate
from posttrain.rewards.base import Group
from posttrain.rewards.content import has_content
from posttrain.rewards.scorer import Scorer, Verdict
from posttrain.steps.models import open_inference, scorer_with_judges
from posttrain.steps.sample import checked_verdicts, sample_groups
from posttrain.store.coordination import Notes
from posttrain.train import metrics
from posttrain.utils.errors import PausedError, StepError
from posttrain.utils.patterns import found_in
from posttrain.worker.context import Context, Result

FIRST_CHECK = 256
NO_VERDICT = "got no verdict"


class _Saved(NamedTuple):
    """This says how far the file of answers is sound. A kill may have left more after it."""

    prompts: int = 0
    size: int = 0
    kept: int = 0
    failed: dict[str, int] = {}  # noqa: RUF012 - it is never changed


def why_failed(stage: Generate, reply: Reply, verdict: Verdict) -> str | None:
    """Say why a reply does not pass, in words that follow a count, or return None if it does."""
    if not reply.stopped:
        return "were cut off at max_new_tokens"
    if not has_content(reply.answer):
        return "had no answer"
    if verdict.total is None or verdict.masked:
        return NO_VERDICT
    for reward in stage.rewards:
        score = verdict.parts.get(reward.label)
        if score is not None and reward.weight and (score if reward.weight > 0 else 1 - score) < stage.pass_score:
            return f"failed the reward '{reward.label}'"
    if stage.matches and not found_in(stage.matches, reply.answer):
        return "failed `matches`"
    return "failed `not_matches`" if stage.not_matches and found_in(stage.not_matches, reply.text) else None


def rows_of(stage: Generate, group: Group, verdicts: list[Verdict], faults: list[str | None]) -> list[Row]:
    """Return the rows that one prompt gives. A reply without a verdict says nothing of the prompt's difficulty."""
    judged = [fault for fault in faults if fault != NO_VERDICT]
    if not judged or not stage.keeps_rate(rate := judged.count(None) / len(judged)):
        return []
    if stage.write == "prompts":
        return [prompt_row(group.row, rate)]
    passed = (place for place, fault in enumerate(faults) if fault is None)
    best_first = sorted(passed, key=lambda place: -(verdicts[place].total or 0))
    distinct = {group.replies[place].text.strip(): group.replies[place] for place in best_first}
    return [reply_row(group.row, reply) for reply in distinct.values()][: stage.max_replies]


def _smoke_rows(stage: Generate, group: Group) -> list[Row]:
    """Give every prompt a short row. After a smoke run's two updates, no model's reply would pass."""
    reply = Reply.of(f"A reply of {len(group.replies[0].text)} characters.")
    return [prompt_row(group.row, 0) if stage.write == "prompts" else reply_row(group.row, reply)]


class _Generation:
    def __init__(self, context: Context, stage: Generate) -> None:
        self.context, self.stage, self.notes = context, stage, Notes(context.work.scratch)
        self.data = Prepared(context.inputs["data"], context.work.scratch / "prompts.arrow")
        self.order = random.Random(context.settings["seed"]).sample(self.data.train, len(self.data.train))
        self.answers = context.work.scratch / "answers.jsonl"
        self.saved = _Saved(**self.notes.read_note("saved") or {})
        self.renderer = Renderer(context.model)

    def answer_rest(self, engine: InferenceEngine, scorer: Scorer) -> None:
        # Parts are of one size, because in a small last part a few missing verdicts would be too large a share.
        size = math.ceil(len(self.order) / math.ceil(len(self.order) / self.stage.save_every))
        while (start := self.saved.prompts) < len(self.order):
            self._tick()
            examples = self.order[start : start + size]
            groups = self._sample(engine, [self.data[example] for example in examples], self._tick)
            self._save(examples, groups, checked_verdicts(scorer, groups))
            self.check_yield()

    def _tick(self) -> None:
        self.context.progress(self.saved.prompts, len(self.order), "prompts")
        if self.context.must_pause():
            raise PausedError(f"{self.saved.prompts} prompts are answered, and the next job goes on from there.")

    def _sample(self, engine: InferenceEngine, questions: list[Example], tick: Tick) -> list[Group]:
        stage, size = self.stage, self.stage.group_size
        places = range(self.saved.prompts * size, (self.saved.prompts + len(questions)) * size)
        seeds = Seeds(self.context.settings["seed"], tuple(places), (len(self.order) * size,))
        limits = {"top_p": stage.top_p} if stage.top_p < 1 else {}
        sampling = Sampling(self.renderer.stop_ids, stage.max_new_tokens, stage.temperature, limits, seeds=seeds)
        return sample_groups(engine, self.renderer, questions, size, sampling, tick)[1]

    def _save(self, examples: list[int], groups: list[Group], scored: list[list[Verdict]]) -> None:
        failed, kept, smoke = Counter(self.saved.failed), self.saved.kept, self.context.settings["smoke"]
        with self.answers.open("ab") as file:
            file.truncate(self.saved.size)
            for example, group, verdicts in zip(examples, groups, scored, strict=True):
                faults = [why_failed(self.stage, *pair) for pair in zip(group.replies, verdicts, strict=True)]
                rows = _smoke_rows(self.stage, group) if smoke else rows_of(self.stage, group, verdicts, faults)
                failed.update(filter(None, faults))
                kept += bool(rows)
                file.write(json.dumps([example, rows]).encode() + b"\n" if rows else b"")
        metrics.sync(self.answers)
        self.saved = _Saved(self.saved.prompts + len(examples), self.answers.stat().st_size, kept, dict(failed))
        self.notes.write_note("saved", self.saved._asdict())

    def check_yield(self) -> None:
        saved, total = self.saved, len(self.order)
        too_few = saved.kept < self.stage.min_kept * saved.prompts or (saved.prompts == total and not saved.kept)
        if saved.prompts >= min(FIRST_CHECK, total) and too_few:
            causes = "".join(f" {count} {why}." for why, count in Counter(saved.failed).most_common())
            replies = saved.prompts * self.stage.group_size
            way = " To go on regardless, lower min_kept." if saved.kept or saved.prompts < total else ""
            raise StepError(
                f"Only {saved.kept} of {saved.prompts} prompts gave a row. {replies - sum(saved.failed.values())} of "
                f"their {replies} replies passed.{causes} Change the model, the rewards or pass_rate.{way}"
            )

    def publish(self) -> Result:
        rows = 0
        with (self.context.out / DATA_FILE).open("w", encoding="utf-8") as out:
            for own in _in_order(self.answers):
                out.writelines(json.dumps(row, ensure_ascii=False).translate(LINE_BREAKS) + "\n" for row in own)
                rows += len(own)
                self.context.progress(rows, None, "rows written")
        replies, failed = len(self.order) * self.stage.group_size, dict(Counter(self.saved.failed).most_common())
        counts = {"prompts": len(self.order), "kept_prompts": self.saved.kept, "rows": rows, "replies": replies}
        return counts | {"passed": replies - sum(failed.values()), "failed": failed}


def _in_order(answers: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield each prompt's rows in the order of the data, holding only their places in memory."""
    with answers.open("rb") as file:
        places, size = {}, 0
        for line in file:
            places[int(line[1 : line.index(b",")])], size = size, size + len(line)
        for example in sorted(places):
            file.seek(places[example])
            yield json.loads(file.readline())[1]


def generate_data(context: Context) -> Result:
    stage, how = context.data_stage, Result()
    assert isinstance(stage, Generate)
    generation = _Generation(context, stage)
    generation.check_yield()
    if generation.saved.prompts < len(generation.order):
        with scorer_with_judges(context, stage.rewards) as scorer:
            scorer.connect(partial(context.progress, generation.saved.prompts, len(generation.order), "scoring"))
            with open_inference(context, context.settings["seed"] % 2**31) as (engine, how):
                generation.answer_rest(engine, scorer)
        if scorer.failures:
            context.warn(f"{scorer.failures.total()} replies got no verdict: {scorer.reasons()}.")
    return how | generation.publish()
