"""Engines sample rollouts, and the scheduler decides when they sample, on which rank and with which weights.

Weights change only while nothing is being sampled, so each request is answered by one version of them.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NoReturn, Protocol

import torch

from posttrain.distributed.mesh import mesh
from posttrain.distributed.uneven import Progress, gather_uneven
from posttrain.inference.rollout import Rollout, Sampling, Seeds
from posttrain.model.packing import batches_by_length
from posttrain.tools.episodes import EpisodeRunner, Question
from posttrain.utils.errors import StepError

TICK_SECONDS = 0.5


class TrainerHooks(Protocol):
    """Work that takes long or may fail calls these methods of the trainer."""

    def heartbeat(self) -> None: ...
    def pause_if_asked(self) -> None: ...
    def tick(self) -> None: ...
    def save_and_fail(self, reason: str) -> NoReturn: ...


class RolloutEngine(Protocol):
    remote: bool = False
    """A remote engine samples in other processes, and stamps each rollout with the version of its weights."""
    finished: int = 0
    """A remote engine has finished this many rollouts, which shows that it is alive."""

    def sync(self, version: int) -> None:
        """Take the learner's weights, and clear what was cached with the old ones."""

    def release(self) -> None:
        """Free what only sampling needs, until the next sync. A remote engine is never asked to."""
        return

    def generate(self, prompts: list[list[int]], sampling: Sampling, progress: Progress) -> list[Rollout]:
        """Return one reply to each prompt. A remote engine is called from a thread, and must not use `progress`."""


def _shares(questions: list[Question], order: list[int], ranks: int) -> list[list[int]]:
    """Deal out whole groups in this order, as indices into `questions`. A group's episodes start from one state."""
    groups = [list(group) for _, group in groupby(order, lambda index: id(questions[index].row))]
    return [[index for group in groups[rank::ranks] for index in group] for rank in range(ranks)]


class RolloutScheduler:
    """The scheduler syncs an engine before it samples, and runs the episodes of a stage with tools.

    Unless the engine is remote, each rank samples its share of the groups, and every rank gets all rollouts.
    A remote engine can also sample ahead, while the learner trains, so that those rollouts lag by one update.
    """

    def __init__(
        self,
        engine: RolloutEngine,
        hooks: TrainerHooks,
        episode_runner: EpisodeRunner | None = None,
        must_pause: Callable[[], bool] = lambda: False,
    ) -> None:
        self.engine, self.hooks, self.episode_runner, self.must_pause = engine, hooks, episode_runner, must_pause
        self.synced: int | None = None
        self.pending: Future[list[Rollout]] | None = None

    def sample_ahead(self, questions: list[Question], sampling: Sampling, done: int) -> None:
        """Have a remote engine begin to sample, with the weights after `done` updates."""
        self.pending = self._start(questions, sampling, done)

    def take_ahead(self, done: int) -> list[Rollout]:
        """Wait for the rollouts that were begun before the latest of `done` updates."""
        assert self.pending
        rollouts, self.pending = self._wait(self.pending), None
        self._check_versions(rollouts, range(done - 1, done + 1))
        return rollouts

    def sample_now(self, questions: list[Question], sampling: Sampling, done: int) -> list[Rollout]:
        """Sample with the newest weights. Rollouts in flight are finished first, and kept for their batch."""
        if not self.engine.remote:
            return self._sample_on_ranks(questions, sampling, done)
        if self.pending:
            self._wait(self.pending)
        rollouts = self._wait(self._start(questions, sampling, done))
        self._check_versions(rollouts, range(done, done + 1))
        return rollouts

    def _sample_on_ranks(self, questions: list[Question], sampling: Sampling, version: int) -> list[Rollout]:
        """A reply's random numbers follow from torch's seed and its place in the batch, and not from its rank."""
        runs = list(batches_by_length([len(each.ids) + sampling.max_new_tokens for each in questions], sys.maxsize))
        order = [index for run in runs for index in run]
        places, shares = {index: place for place, index in enumerate(order)}, _shares(questions, order, mesh().size)
        own = shares[mesh().rank]
        seeds = Seeds(torch.initial_seed(), tuple(places[index] for index in own), tuple(map(len, runs)))
        work = partial(self._sample, [questions[index] for index in own], replace(sampling, seeds=seeds))
        self.engine.sync(version)
        try:
            found = gather_uneven(work, self.hooks, self.must_pause)
        finally:
            self.engine.release()
        rollouts = {index: each for pair in zip(shares, found, strict=True) for index, each in zip(*pair, strict=True)}
        return [rollouts[index] for index in range(len(questions))]

    def _start(self, questions: list[Question], sampling: Sampling, version: int) -> Future[list[Rollout]]:
        if self.synced != version:
            self.engine.sync(version)
            self.synced = version
        future: Future[list[Rollout]] = Future()

        def run() -> None:
            try:
                future.set_result(self._sample(questions, sampling, self.hooks))
            except Exception as error:
                future.set_exception(error)

        # An executor's thread would keep a paused step from ending.
        threading.Thread(target=run, daemon=True).start()
        return future

    def _sample(self, questions: list[Question], sampling: Sampling, progress: Progress) -> list[Rollout]:
        def generate(prompts: list[list[int]], sampling: Sampling) -> list[Rollout]:
            return self.engine.generate(prompts, sampling, progress)

        if self.episode_runner:
            remote = self.engine.remote
            return self.episode_runner.run(
                questions, sampling, generate, progress.heartbeat if remote else progress.tick, remote
            )
        return generate([question.ids for question in questions], sampling)

    def _wait(self, future: Future[list[Rollout]]) -> list[Rollout]:
        seen = self.engine.finished
        while not wait([future], TICK_SECONDS).done:
            # An engine that finishes nothing must look like the hang that it is.
            if seen != (seen := self.engine.finished):
                self.hooks.heartbeat()
            self.hooks.pause_if_asked()
        return future.result()

    def _check_versions(self, rollouts: list[Rollout], allowed: range) -> None:
        """Fail if a sync did not reach one of a remote engine's servers."""
        wrong = [rollout.version for rollout in rollouts if not rollout.error and rollout.version not in allowed]
        if wrong:
            origin = "a server that never got the weights" if wrong[0] is None else f"the weights of update {wrong[0]}"
            raise StepError(f"{len(wrong)} rollouts came from {origin}, and the learner is at update {allowed[-1]}.")
