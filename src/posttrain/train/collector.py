"""The collector fills each update's batch with groups, in as many rounds of sampling as that takes.

A round begins new groups, and takes every unfinished reply one segment further. Without `max_lag` a segment is a whole
reply, and without `refill` as well, an update has one round. Each update has at least one, which bounds the lag.
"""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from posttrain.inference.rollout import Rollout, Sampling
from posttrain.tools.episodes import Question
from posttrain.train.experience import ExperienceMaker, ScoredBatch, ScoredGroup
from posttrain.train.metrics import Metrics
from posttrain.train.rollouts import RolloutScheduler
from posttrain.train.sampling_state import SAMPLING_FILE, OpenGroup, SamplingState, read_state, state_bytes

MIN_USEFUL_SHARE = 0.01
ALL_RETIRED = "Less than a batch of prompts was unsolved, so the retired ones were taken up again. Add harder ones."


@dataclass
class _Draft:
    """This is an update's batch while it is being filled. A pause discards it, and the state before it stays."""

    done: int
    position: int
    retired: set[int]
    unfinished: list[OpenGroup]
    ready: list[OpenGroup]
    earlier_share: float
    replaced: list[ScoredGroup] = field(default_factory=list)
    useful: list[bool] = field(default_factory=list)
    rounds: int = 0
    tokens: int = 0
    seconds: float = 0

    @classmethod
    def after(cls, done: int, state: SamplingState) -> "_Draft":
        groups = [group.outdated() for group in state.groups]
        unfinished, ready = ([each for each in groups if bool(each.scored) == side] for side in (False, True))
        return cls(done, state.position, set(state.retired), unfinished, ready, state.useful_share)

    @property
    def useful_share(self) -> float:
        return max(MIN_USEFUL_SHARE, (sum(self.useful) + self.earlier_share) / (len(self.useful) + 1))


class GroupCollector:
    def __init__(self, experience: ExperienceMaker, scheduler: RolloutScheduler, sampling: Sampling) -> None:
        self.experience, self.scheduler = experience, scheduler
        self.context, self.stage, self.batches = experience.context, experience.stage, experience.context.batches
        self.sampling = replace(sampling, max_new_tokens=math.ceil(sampling.max_new_tokens / self.stage.segments))
        self.max_replaced = math.ceil(self.stage.refill * self.stage.batch_size)
        self._states: dict[int, SamplingState] = {}
        """These are the states before and after the update under way, since a checkpoint may be of either."""
        self.ahead: _Draft | None = None
        """This is the next update's batch, while a remote engine samples its first round."""

    def state(self, done: int) -> SamplingState:
        return self._states.get(done) or SamplingState(self.batches.position(done))

    def checkpoint_files(self, done: int) -> dict[str, bytes]:
        return {SAMPLING_FILE: state_bytes(self.state(done), self.stage)}

    def restore(self, checkpoint: Path, done: int) -> None:
        if (path := checkpoint / SAMPLING_FILE).exists():  # An earlier version's position follows from `done`.
            self._states = {done: read_state(path, self.experience)}

    def take(self, done: int) -> ScoredBatch:
        """Return the batch that follows `done` finished updates."""
        draft, self.ahead = self.ahead or _Draft.after(done, self.state(done)), None
        if self.scheduler.pending:
            self._finish_round(draft, partial(self.scheduler.take_ahead, done))
        while not draft.rounds or len(draft.ready) < self.stage.batch_size:
            torch.manual_seed(self._seed(draft))
            questions = self._begin_round(draft)
            self._finish_round(
                draft, partial(self.scheduler.sample_now, questions, self.sampling, done) if questions else list
            )
        taken, left = self._divide(draft)
        batch = self.experience.make_batch([group.scored or [] for group in taken], draft.replaced)
        carried = tuple(replace(group, lag=group.lag + 1) for group in (*left, *draft.unfinished))
        after = SamplingState(draft.position, frozenset(draft.retired), carried, draft.useful_share)
        self._states = {done: self.state(done), done + 1: after}
        if self._depends_on_replies:
            self._sample_ahead(_Draft.after(done + 1, after))
        return replace(batch, metrics=batch.metrics | self._metrics(draft, taken))

    def _seed(self, draft: _Draft) -> int:
        seed = self.context.seed_at(draft.done + 1)
        return random.Random(f"{seed} round {draft.rounds}").getrandbits(62) if draft.rounds else seed

    @property
    def _depends_on_replies(self) -> bool:
        """Tell whether an update's questions are known only once the replies of the one before are scored."""
        return bool(self.stage.refill or self.stage.retire_at or self.stage.segments > 1)

    def _finish_round(self, draft: _Draft, wait: Callable[[], list[Rollout]]) -> None:
        started, segments = time.monotonic(), wait()
        draft.seconds += time.monotonic() - started
        # A failed segment must not reach a checkpoint, where it would stop the stage again after every resume.
        self.experience.check_rollouts(segments)
        if not self._depends_on_replies:
            self._sample_ahead(_Draft.after(draft.done + 1, SamplingState(draft.position)))
        self._add_segments(draft, segments)

    def _sample_ahead(self, draft: _Draft) -> None:
        wanted = self.stage.asynchronous and draft.done < len(self.batches)
        if wanted and (questions := self._begin_round(draft, lag=1)):
            self.scheduler.sample_ahead(questions, self.sampling, draft.done - 1)
            self.ahead = draft

    def _begin_round(self, draft: _Draft, lag: int = 0) -> list[Question]:
        """Begin new groups, and return a question for every reply that is to go on."""
        new = (OpenGroup.of(self._next_example(draft), self.stage) for _ in range(self._groups_to_begin(draft)))
        draft.unfinished += [replace(group, lag=lag) for group in new]
        questions = []
        for group in draft.unfinished:
            example = self.context.data[group.example]
            prompt, row = example.sequences[0].ids, example.row or {}
            questions += [Question(prompt + each.ids, row) for each in group.rollouts if not self._has_ended(each)]
        return questions

    def _groups_to_begin(self, draft: _Draft) -> int:
        """Begin as many as should fill the batch, but no more than the cap allows or the stage will learn from."""
        size, ready, share = self.stage.batch_size, len(draft.ready), draft.useful_share if self.stage.refill else 1
        # A first round begins nearly a whole batch, since its groups may end only in later updates. If it made up for
        # all that are waiting at once, the samplers would swing between idling and overload.
        missing = size - (ready if draft.rounds else ready // (2 * self.stage.segments))
        in_all = size * (len(self.batches) - draft.done) - ready - share * len(draft.unfinished)
        if (wanted := min(missing, math.ceil(in_all))) <= 0:
            return 0
        return min(math.ceil(wanted / share), wanted + self.max_replaced - len(draft.replaced))

    def _next_example(self, draft: _Draft) -> int:
        # A batch would otherwise hold the same few prompts again and again, and the model would learn them by heart.
        if draft.retired and self._prompts - len(draft.retired) < self.stage.batch_size:
            self.context.warn(ALL_RETIRED)
            draft.retired.clear()
        while (example := self.batches.example_at(draft.position)) in draft.retired:
            draft.position += 1
        draft.position += 1
        return example

    @cached_property
    def _prompts(self) -> int:
        return len(set(self.batches.examples))

    def _has_ended(self, rollout: Rollout) -> bool:
        length = len(rollout.ids)
        if not length or rollout.fault:
            return bool(length or rollout.error)
        # Only a reply that filled its last segment without a stop token was interrupted.
        interrupted = length % self.sampling.max_new_tokens == 0 and rollout.ids[-1] not in self.sampling.stop_ids
        return not (self.stage.segments > 1 and interrupted and length < self.stage.max_new_tokens)

    def _extended(self, rollout: Rollout, segment: Rollout) -> Rollout:
        if not (segment.ids or segment.error):
            return replace(segment, error=segment.fault)
        if segment.fault or not rollout.ids:
            return segment
        limit = self.stage.max_new_tokens
        return replace(rollout, ids=(rollout.ids + segment.ids)[:limit], logps=(rollout.logps + segment.logps)[:limit])

    def _add_segments(self, draft: _Draft, segments: list[Rollout]) -> None:
        """Add the segments to their replies, and score the groups that have ended."""
        following, groups = iter(segments), []
        for group in draft.unfinished:
            own = (each if self._has_ended(each) else self._extended(each, next(following)) for each in group.rollouts)
            groups.append(replace(group, rollouts=tuple(own)))
        ended = [group for group in groups if all(map(self._has_ended, group.rollouts))]
        draft.unfinished = [group for group in groups if not all(map(self._has_ended, group.rollouts))]
        examples, rollouts = [group.example for group in ended], [list(group.rollouts) for group in ended]
        for group, scored in zip(ended, self.experience.score(examples, rollouts, self._seed(draft)), strict=True):
            self._sort(draft, replace(group, scored=scored), scored)
        draft.rounds += 1
        draft.tokens += sum(len(segment.ids) for segment in segments)

    def _sort(self, draft: _Draft, group: OpenGroup, scored: ScoredGroup) -> None:
        if self.stage.retire_at and self.experience.pass_rate(scored) >= self.stage.retire_at - 1e-9:
            draft.retired.add(group.example)
        draft.useful.append(useful := self.experience.is_useful(scored))
        if useful or len(draft.replaced) >= self.max_replaced:
            draft.ready.append(group)
        else:
            draft.replaced.append(scored)

    def _divide(self, draft: _Draft) -> tuple[list[OpenGroup], list[OpenGroup]]:
        """Take the oldest `batch_size` groups, and any others that could not wait for the next update."""
        oldest_first, stage = sorted(draft.ready, key=lambda group: -group.lag), self.stage
        may_wait = stage.segments > 1 and draft.done + 1 < len(self.batches)
        due = sum(not may_wait or group.lag >= (stage.max_lag or 0) for group in oldest_first)
        return oldest_first[: max(due, stage.batch_size)], oldest_first[max(due, stage.batch_size) :]

    def _metrics(self, draft: _Draft, taken: list[OpenGroup]) -> Metrics:
        found = {"sampled_tokens": draft.tokens, "groups": len(taken), "lag": max(group.lag for group in taken)}
        found |= {"replaced_groups": len(draft.replaced), "retired": len(draft.retired)}
        timed = {"rollout_seconds": round(draft.seconds, 4)} if self.scheduler.engine.remote else {}
        return {name: value for name, value in found.items() if name in self.stage.metrics} | timed
