"""Episodes run in threads of their own, and ask for each of their turns here.

An engine in this process gets the turns that are waiting as one batch, on the thread that owns it. A server gets each
turn at once, and makes its own batches.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field, replace
from uuid import uuid4

from posttrain.inference.rollout import Rollout, Sampling, Tick

Sampler = Callable[[list[list[int]], Sampling], list[Rollout]]
TICK_SECONDS, PATIENCE_SECONDS = 0.5, 3600
# A batch waits this long for further turns, since quick calls end at nearly the same time.
GATHER_SECONDS = 0.02


@dataclass(order=True)
class _Request:
    episode: int
    turn: int
    ids: list[int]
    reply: Future[Rollout] = field(default_factory=Future, compare=False)


class TurnQueue:
    def __init__(self, sample: Sampler, sampling: Sampling, episodes: int, remote: bool, in_step: bool) -> None:
        """With `in_step`, each batch waits for every episode, so that the batches are the same in every run."""
        self.sample, self.sampling, self.remote, self.in_step = sample, sampling, remote, in_step
        self.running, self.sampling_remotely, self.cancelled, self.name = episodes, 0, False, uuid4().hex
        self.waiting: list[_Request] = []
        self.changed, self.last_event = threading.Condition(), time.monotonic()

    def take_turn(self, episode: int, turn: int, ids: list[int], group: int) -> Rollout:
        """Return an episode's next turn. The turns of a `group` go to one server, which caches their start."""
        request = _Request(episode, turn, ids)
        with self.changed:
            if self.cancelled:
                raise CancelledError
            self.waiting += [] if self.remote else [request]
            self.sampling_remotely, self.last_event = self.sampling_remotely + self.remote, time.monotonic()
            self.changed.notify()
        if self.remote:
            try:
                return self.sample([ids], replace(self.sampling, route=f"{self.name}-{group}"))[0]
            finally:
                with self.changed:
                    self.sampling_remotely -= 1
        return request.reply.result()

    def end_episode(self) -> None:
        with self.changed:
            self.running, self.last_event = self.running - 1, time.monotonic()
            self.changed.notify()

    def serve(self, tick: Tick) -> None:
        """Sample until every episode has ended. `tick` is called meanwhile, and may raise to stop them all."""
        batch: list[_Request] = []
        try:
            while self.running:
                if batch := self._next_batch():
                    for request, reply in zip(batch, self._sampled(batch), strict=True):
                        request.reply.set_result(reply)
                # A sampler or a sandbox server that answers nothing must look like the hang that it is.
                elif self.running > self.sampling_remotely and time.monotonic() < self.last_event + PATIENCE_SECONDS:
                    tick()
        finally:
            with self.changed:
                self.cancelled = True
                for request in (*batch, *self.waiting):
                    request.reply.cancel()

    def _next_batch(self) -> list[_Request]:
        def all_wait() -> bool:
            return len(self.waiting) == self.running

        with self.changed:
            if not self.changed.wait_for(lambda: all_wait() or (self.waiting and not self.in_step), TICK_SECONDS):
                return []
            self.changed.wait_for(all_wait, GATHER_SECONDS)
            batch, self.waiting = sorted(self.waiting), []
        return batch

    def _sampled(self, batch: list[_Request]) -> list[Rollout]:
        episodes, turns = [request.episode for request in batch], [request.turn for request in batch]
        sampling = (
            self.sampling.for_prompts(episodes, turns[0]) if self.in_step else self.sampling.for_turns(episodes, turns)
        )
        return self.sample([request.ids for request in batch], sampling)
