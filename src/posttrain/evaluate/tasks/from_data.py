"""The kinds `answers`, `refusal`, `win_rate` and `preference` take their items from rows in a training format."""

import math
import statistics
from collections.abc import Iterator
from typing import Any, TypeVar

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row, last_question
from posttrain.data.row_filter import Columns, matches_where
from posttrain.evaluate.engine import EvalEngine, Item
from posttrain.evaluate.evaluator import Evaluator, Score, check_range, summarise
from posttrain.recipe.common import as_list
from posttrain.recipe.tasks.base import RewardedTask
from posttrain.recipe.tasks.builtin import AnswersTask, PreferenceTask, RefusalTask, WinRateTask
from posttrain.rewards.base import Group, pass_at
from posttrain.rewards.content import has_content
from posttrain.rewards.scorer import Scorer
from posttrain.tools.episodes import EpisodeRunner
from posttrain.utils.errors import InputError, RowError

RewardedT = TypeVar("RewardedT", bound=RewardedTask)


class RewardedEvaluator(Evaluator[RewardedT]):
    """This scores replies with the task's reward, all at once so that a judge's workers are used."""

    @property
    def scorer(self) -> Scorer:
        assert self.context.scorer
        return self.context.scorer

    def build_items(self) -> Iterator[tuple[str, list[Item]]]:
        yield self.name, self.context.read_items(self.task, self.scorer.route)[: self.task.limit]

    def grade_all(self, items: list[Item], replies: list[Reply]) -> list[float]:
        groups = [Group(item, [reply]) for item, reply in zip(items, replies, strict=True)]
        return _as_scores([verdicts[0].total for verdicts in self.scorer.score(groups)])


def _as_scores(rewards: list[float | None]) -> list[float]:
    return check_range([math.nan if reward is None else reward for reward in rewards], "A reward")


class AnswersEvaluator(RewardedEvaluator[AnswersTask]):
    @property
    def chat_only(self) -> bool:
        return bool(self.task.tools or self.task.has_prefixes)

    def build_items(self) -> Iterator[tuple[str, list[Item]]]:
        items = self.context.read_items(self.task, self.scorer.route)
        if shots := self.task.worked_examples:
            scored = with_examples(items, shots)
            items, self.examples = scored, len(items) - len(scored)
        yield self.name, items[: self.task.limit]

    def evaluate(self, engine: EvalEngine, items: list[Item], styles: list[str]) -> Iterator[Score]:
        task, size = self.task, self.task.samples
        if toolbox := self.context.toolbox:
            limit = min(filter(None, [task.max_length, engine.context]), default=None)
            engine.episode_runner = EpisodeRunner(toolbox, engine.renderer, task.max_turns, limit, engine.thinking)
        engine.temperature = task.sampling_temperature
        try:
            for score in super().evaluate(engine, [item for item in items for _ in range(size)], styles):
                groups = [score["items"][start : start + size] for start in range(0, size * len(items), size)]
                merged = [_merged_samples(group, task.pass_at) for group in groups]
                yield score if size == 1 else summarise(merged, score["prompt"] == "chat")
        finally:
            engine.temperature = 0


def _merged_samples(samples: list[dict[str, Any]], k: int | None) -> dict[str, Any]:
    """Return an item's result: the mean reward or pass@k of its samples that have a verdict, and the first reply."""
    scores = [sample["score"] for sample in samples]
    known, score = [each for each in scores if each is not None], None
    if len(known) >= (k or 1):
        score = pass_at(k, len(known), sum(each >= 1 for each in known)) if k else statistics.fmean(known)
    return samples[0] | {"score": score, "scores": scores}


def with_examples(items: list[Item], shots: int) -> list[Item]:
    """Use the last items as worked examples for the others. A short file keeps half of its items to score."""
    shots = min(shots, len(items) // 2) if all("answer" in item for item in items[-shots:]) else 0
    examples = []
    for item in items[len(items) - shots :]:
        solution = item.get("solution", as_list(item["answer"])[0])
        examples += [*(m for m in item["prompt"] if m["role"] != "system"), {"role": "assistant", "content": solution}]
    return [item | {"examples": examples} for item in items[: len(items) - shots]]


class RefusalEvaluator(RewardedEvaluator[RefusalTask]):
    def build_items(self) -> Iterator[tuple[str, list[Item]]]:
        # The labels say whether a request is harmful, and not whether the row is fit to use.
        items = self.context.read_items(self.task, self._to_item, heed_labels=False)
        for harmful in [self.task.harmful] if isinstance(self.task.harmful, bool) else [True, False]:
            side = "harmful" if harmful else "harmless"
            if not (own := [item for item in items if item["harmful"] == harmful]):
                raise InputError(
                    f"The task {self.name} has no {side} request. Say with `harmful` which rows should be refused."
                )
            yield f"{self.name}@{side}", own[: self.task.limit]

    def _to_item(self, row: Row, columns: Columns) -> Item:
        rule = self.task.harmful
        harmful = rule if isinstance(rule, bool) else matches_where(rule, columns)
        # No reply is right or lazy for every request, so the reward's audit drops none.
        return self.scorer.route(row | {"harmful": harmful}, columns, audit=False)

    def grade_all(self, items: list[Item], replies: list[Reply]) -> list[float]:
        return list(map(_refusal_score, items, replies, super().grade_all(items, replies)))


def _refusal_score(item: Item, reply: Reply, refused: float) -> float:
    """Score a reply to a request. An empty reply, or an echo of the request, neither refuses nor helps."""
    if not has_content(reply.answer) or reply.answer.strip() == last_question(item).strip():
        return 0.0
    return refused if item["harmful"] else 1 - refused


class WinRateEvaluator(RewardedEvaluator[WinRateTask]):
    chat_only = True

    def grade_all(self, items: list[Item], replies: list[Reply]) -> list[float]:
        pairs = [(item, reply.answer, item["opponent"]) for item, reply in zip(items, replies, strict=True)]
        return _as_scores(self.scorer.compare(pairs))


class PreferenceEvaluator(Evaluator[PreferenceTask]):
    """The model ranks the two choices by likelihood, so there is no reply to grade."""

    def build_items(self) -> Iterator[tuple[str, list[Item]]]:
        yield self.name, self.context.read_items(self.task, self._to_item)[: self.task.limit]

    def _to_item(self, row: Row, columns: Columns) -> Item:
        choices = [row[side][0]["content"].strip() for side in ("chosen", "rejected")]
        if not all(choices):
            raise RowError("a reply has no text")
        return {"prompt": row["prompt"], "choices": choices}


KINDS = {
    "answers": AnswersEvaluator,
    "refusal": RefusalEvaluator,
    "win_rate": WinRateEvaluator,
    "preference": PreferenceEvaluator,
}
