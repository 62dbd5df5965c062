"""The experience maker turns rollouts into a batch to learn from, with rewards, dropped groups, masks and metrics."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from posttrain.chat.parsing import Reply
from posttrain.chat.render import TokenSequence
from posttrain.data.examples import Example
from posttrain.inference.rollout import NOT_FINITE, Rollout
from posttrain.recipe.stages import Grpo
from posttrain.rewards.base import Group, pass_at
from posttrain.rewards.scorer import Scorer, Verdict
from posttrain.tools.episodes import Episode
from posttrain.train.context import TrainContext
from posttrain.train.metrics import Metrics
from posttrain.train.policy_loss import PolicyBatch, Sample, group_advantages, loss_divisor
from posttrain.utils.errors import DivergedError, StepError

MAX_UNSCORED_BATCHES = 3


@dataclass(frozen=True)
class ScoredRollout:
    question: Example
    rollout: Rollout
    reply: Reply | None
    """This is None if the rollout failed."""
    verdict: Verdict

    def sample(self, advantage: float) -> Sample:
        rollout = self.rollout
        return Sample.of(self.sequence, advantage, rollout.logps, rollout.given, self.question.teacher, rollout.stale)

    @property
    def prompt(self) -> list[int]:
        return self.question.sequences[0].ids

    @property
    def sequence(self) -> TokenSequence:
        rollout = self.rollout
        return rollout.sequence if isinstance(rollout, Episode) else TokenSequence.of(self.prompt, rollout.ids)


ScoredGroup = list[ScoredRollout]


@dataclass(frozen=True)
class ScoredBatch:
    policy: PolicyBatch
    metrics: Metrics
    transcripts: list[dict[str, Any]]
    """These few groups are kept for people to read."""


def length_penalty(stage: Grpo, tokens: int) -> float:
    """Return DAPO's soft penalty, which rises from 0 to its full size over the last tokens before the limit."""
    if not stage.overlong:
        return 0
    span = stage.overlong.tokens or max(1, stage.max_new_tokens // 5)
    return stage.overlong.penalty * min(1, max(0, tokens - stage.max_new_tokens + span) / span)


def _rewards_differ(group: ScoredGroup) -> bool:
    return len({each.verdict.total for each in group} - {None}) > 1


def _demonstrations(question: Example, count: int, rng: random.Random) -> list[Rollout]:
    drawn = rng.sample((question.row or {})["demonstrations"], count) if count else []
    return [Rollout(ids, [0.0] * len(ids), given=True) for ids in drawn]


def _lost(rollout: Rollout) -> str | None:
    return rollout.lost if isinstance(rollout, Episode) else None


def _tool_metrics(rollouts: list[Rollout], timed: bool) -> Metrics:
    if not (episodes := [each for each in rollouts if isinstance(each, Episode)]):
        return {}
    calls, failed = sum(each.calls for each in episodes), sum(each.failed_calls for each in episodes)
    found = {"tool_calls": calls / len(episodes), "failed_calls": failed / max(1, calls)}
    times = {f"{part}_seconds": statistics.fmean(x.seconds[part] for x in episodes) for part in episodes[0].seconds}
    times["slowest_seconds"] = max(sum(each.seconds.values()) for each in episodes)
    return found | (times | {"lost_episodes": sum(bool(each.lost) for each in episodes)} if timed else {})


class ExperienceMaker:
    def __init__(
        self, context: TrainContext, stage: Grpo, scorer: Scorer, save_and_fail: Callable[[str], NoReturn]
    ) -> None:
        self.context, self.stage, self.scorer, self.save_and_fail = context, stage, scorer, save_and_fail
        self.losses: Counter[str] = Counter()
        """This counts the episodes that were lost, by the cause."""
        self.unscored_batches: Counter[str] = Counter()
        """This counts, for each reward, the batches in a row in which it gave no verdict at all."""

    def score(self, examples: list[int], sampled: list[list[Rollout]], seed: int | None = None) -> list[ScoredGroup]:
        """Score each example's rollouts. With a `seed`, the stage's demonstrations are drawn and join the groups."""
        self.check_rollouts([rollout for own in sampled for rollout in own])
        questions = [self.context.data[index] for index in examples]
        rng, count = random.Random(seed), 0 if seed is None else self.stage.demonstrations
        groups = [
            [self._unscored(question, rollout) for rollout in own + _demonstrations(question, count, rng)]
            for question, own in zip(questions, sampled, strict=True)
        ]
        asked = [Group(own[0].question.row or {}, [each.reply for each in own if each.reply]) for own in groups]
        verdicts = (verdict for group in self.scorer.score(asked) for verdict in group)
        scored = [[replace(each, verdict=next(verdicts)) if each.reply else each for each in own] for own in groups]
        # Whichever rewards the stage has, none can judge an episode whose tools failed under it.
        return [
            [replace(each, verdict=Verdict({}, None)) if _lost(each.rollout) else each for each in own]
            for own in scored
        ]

    def check_rollouts(self, rollouts: list[Rollout]) -> None:
        if self.stage.failed_rollouts == "stop":
            self._fail_on_rollouts(rollouts)

    def with_verdicts(self, example: int, rollouts: Sequence[Rollout], verdicts: list[Verdict]) -> ScoredGroup:
        """Rebuild a group that was scored before a checkpoint."""
        question, pairs = self.context.data[example], zip(rollouts, verdicts, strict=True)
        return [replace(self._unscored(question, rollout), verdict=verdict) for rollout, verdict in pairs]

    def is_useful(self, group: ScoredGroup) -> bool:
        """Return whether the group is kept, and its rewards differ by more than their penalties for length."""
        return self._is_kept(group) and _rewards_differ(group)

    def pass_rate(self, group: ScoredGroup) -> float:
        """Return the share of the sampled replies that pass. One without a verdict does not."""
        return statistics.fmean(self._passes(each) for each in group if not each.rollout.given)

    def make_batch(self, groups: list[ScoredGroup], replaced: Sequence[ScoredGroup] = ()) -> ScoredBatch:
        """Make a batch of the groups. The metrics also count those that were `replaced`, or they would be biased."""
        everything = [*groups, *replaced]
        kept = [*map(self._is_kept, groups), *(False for _ in replaced)]
        advantages = list(map(self._advantages, everything))
        useful = list(map(self.is_useful, everything))
        metrics = self._metrics(everything) | {
            "varied_groups": statistics.fmean(useful),
            "dropped_groups": 1 - statistics.fmean(kept),
            "masked": statistics.fmean(bool(self._why_masked(each)) for group in everything for each in group),
        }
        shown = sorted(range(len(groups)), key=lambda place: not useful[place])[: self.stage.sample_groups]
        transcripts = [self._transcript(groups[place], advantages[place], kept[place]) for place in shown]
        return ScoredBatch(self.policy_batch(groups), metrics, transcripts)

    def validate(self, groups: list[ScoredGroup]) -> Metrics:
        passes = [[self._passes(each) for each in group if each.verdict.total is not None] for group in groups]
        metrics = self._metrics(groups) | {"varied_groups": statistics.fmean(map(_rewards_differ, groups))}
        for k in self.stage.pass_ks:
            if chances := [pass_at(k, len(own), sum(own)) for own in passes if len(own) >= k]:
                metrics[f"pass@{k}"] = statistics.fmean(chances)
        return {"loss": self.policy_batch(groups).loss_on_policy(self.stage)} | metrics

    def _fail_on_rollouts(self, rollouts: list[Rollout]) -> None:
        if not (faults := [fault for rollout in rollouts if (fault := rollout.fault)]):
            return
        fix = "" if len(faults) == len(rollouts) else " With `failed_rollouts: zero` they would score 0."
        try:
            self.save_and_fail(f"{len(faults)} of {len(rollouts)} rollouts failed, the first because {faults[0]}.{fix}")
        except StepError as error:
            if set(faults) == {NOT_FINITE}:
                raise DivergedError(str(error)) from None
            raise

    def _unscored(self, question: Example, rollout: Rollout) -> ScoredRollout:
        """Read the reply, and give it the reward of a rollout that has failed."""
        if rollout.fault or isinstance(rollout, Episode):
            reply = rollout.reply if isinstance(rollout, Episode) and not rollout.fault else None
        else:
            reply = self.context.renderer.reply(question.sequences[0].ids, rollout.ids)
        return ScoredRollout(question, rollout, reply, Verdict({}, 0.0))

    def _reward(self, each: ScoredRollout) -> float | None:
        total = each.verdict.total
        return None if total is None else total - length_penalty(self.stage, each.rollout.longest_turn)

    def _advantages(self, group: ScoredGroup) -> list[float]:
        return group_advantages(list(map(self._reward, group)), scaled=self.stage.algorithm != "dr_grpo")

    def policy_batch(self, groups: list[ScoredGroup]) -> PolicyBatch:
        kept = list(filter(self._is_kept, groups))
        learned = [
            [
                each.sample(advantage)
                for each, advantage in zip(own, self._advantages(own), strict=True)
                if not self._why_masked(each)
            ]
            for own in kept
        ]
        divisor = loss_divisor(self.stage, [sample for group in learned for sample in group], sum(map(len, kept)))
        sampled = ([each.sample(0) for each in own if each.reply and not each.rollout.given] for own in groups)
        return PolicyBatch(learned, divisor, probe_samples=next(filter(None, sampled), []))

    def _is_kept(self, group: ScoredGroup) -> bool:
        known, stage = [each.verdict.total for each in group if each.verdict.total is not None], self.stage
        if stage.min_spread and not (known and max(known) - min(known) >= stage.min_spread - 1e-9):
            return False
        return stage.min_best is None or max(known, default=-math.inf) >= stage.min_best - 1e-9

    def _why_masked(self, each: ScoredRollout) -> str | None:
        """Say why a reply carries no loss, if it does not. Its reward still counts in its group's mean."""
        if each.reply is None:
            return f"failed: {each.rollout.fault}"
        if lost := _lost(each.rollout):
            return f"lost: {lost}"
        if self.stage.mask_truncated and not each.reply.stopped:
            return "truncated"
        return "by its reward" if each.verdict.masked and self.stage.environment_masks else None

    def _passes(self, each: ScoredRollout) -> bool:
        parts = each.verdict.parts
        deciding = [score for name, score in parts.items() if self.scorer.graders[name].decides] or [*parts.values()]
        return bool(parts) and all((score or 0) >= self.stage.validation_sampling.pass_score for score in deciding)

    def _metrics(self, groups: list[ScoredGroup]) -> Metrics:
        everything = [each for group in groups for each in group if not each.rollout.given]
        given = [each.verdict.total for group in groups for each in group if each.rollout.given]
        given_known = [total for total in given if total is not None]
        whole = [(each.rollout, each.reply) for each in everything if each.reply]
        if not whole:
            self._fail_on_rollouts([each.rollout for each in everything])
        penalties = [length_penalty(self.stage, rollout.longest_turn) for rollout, _ in whole]
        self.losses.update(filter(None, (_lost(rollout) for rollout, _ in whole)))
        if all(_lost(rollout) for rollout, _ in whole):
            self.save_and_fail(f"All {len(whole)} episodes were lost, the first because {_lost(whole[0][0])}.")
        by_reward = self._checked_means([each.verdict for each in everything if each.reply])
        known = [each.verdict.total for each in everything if each.verdict.total is not None]
        return (
            _tool_metrics([rollout for rollout, _ in whole], self.stage.times_episodes)
            | {
                "reward": statistics.fmean(known),
                "no_verdict": len(everything) - len(known),
                "failed_rollouts": len(everything) - len(whole),
                "stopped": statistics.fmean(reply.stopped for _, reply in whole),
                "reply_tokens": statistics.fmean(len(rollout.ids) for rollout, _ in whole),
                # The mean surprise at its own samples estimates a policy's entropy, and needs no further pass.
                "entropy": abs(statistics.fmean(logp for rollout, _ in whole for logp in rollout.logps)),
            }
            | ({"demonstration_reward": statistics.fmean(given_known)} if given_known else {})
            | ({"length_penalty": statistics.fmean(penalties)} if self.stage.overlong else {})
            | (by_reward if len(self.stage.rewards) > 1 else {})
        )

    def _checked_means(self, verdicts: list[Verdict]) -> Metrics:
        """Return each reward's mean. Fail if a reward stops scoring, since the objective would change."""
        means = {}
        for name in self.scorer.graders:
            scores = [verdict.parts[name] for verdict in verdicts if name in verdict.parts]
            if known := [score for score in scores if score is not None]:
                means[f"reward/{name}"], self.unscored_batches[name] = statistics.fmean(known), 0
            elif scores:
                self.unscored_batches[name] += 1
        if self.scorer.exhausted:
            self.save_and_fail(f"{self.scorer.exhausted}. Raise its max_calls to go on.")
        if all(verdict.total is None for verdict in verdicts):
            self.save_and_fail(f"None of {len(verdicts)} replies got a verdict: {self.scorer.reasons()}.")
        if stuck := [name for name, batches in self.unscored_batches.items() if batches >= MAX_UNSCORED_BATCHES]:
            self.save_and_fail(
                f"'{stuck[0]}' gave no verdict in {MAX_UNSCORED_BATCHES} batches: {self.scorer.reasons()}."
            )
        return means

    def _transcript(self, group: ScoredGroup, advantages: list[float], kept: bool) -> dict[str, Any]:
        replies = [
            {"text": self._text(each), "reward": self._reward(each), "advantage": advantage}
            | ({"masked": why} if (why := self._why_masked(each)) else {})
            | ({"demonstration": True} if each.rollout.given else {})
            for each, advantage in zip(group, advantages, strict=True)
        ]
        row = group[0].question.row or {}
        question = {key: row[key] for key in ("prefix", "prompt", "answer") if key in row}
        return question | {"dropped": not kept, "replies": replies}

    def _text(self, each: ScoredRollout) -> str | None:
        if isinstance(each.rollout, Episode):
            return self.context.renderer.encoder.decode(each.sequence.ids[each.sequence.mask.index(True) :])
        return each.reply.text if each.reply else None
