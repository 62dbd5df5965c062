"""Run multi-turn episodes, in which the model calls tools. Each goes at its own pace.

An episode only ever grows by tokens: what was sampled is never decoded and encoded again, and no turn is re-rendered.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from posttrain.chat.parsing import Reply, ToolCall, read_calls
from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data.normalise import Row
from posttrain.inference.rollout import Rollout, Sampling, Tick
from posttrain.redaction.secrets import redact
from posttrain.tools.session import Session, SessionError, ToolResult
from posttrain.tools.toolbox import Toolbox
from posttrain.tools.turns import Sampler, TurnQueue
from posttrain.utils.errors import RowError

MAX_CALLS_PER_TURN = 16
MAX_EPISODES = 2048
"""More episodes than this run one part after another, since each takes a thread."""
Opener = Callable[[int, Row, dict[int, Any]], dict[int, Session]]
"""This opens the sessions of the episode with this number, from its row and its group's start."""


class Question(NamedTuple):
    ids: list[int]
    row: Row


@dataclass(frozen=True, kw_only=True)
class Episode(Rollout):
    """An episode is a rollout whose `ids` and `logps` are those of all its turns."""

    sequence: TokenSequence
    """This also holds the prompt and the tools' results, which carry no loss."""
    reply: Reply
    """This is the last turn. It has no answer if the episode was cut off."""
    calls: int
    failed_calls: int
    turn_tokens: tuple[int, ...] = ()
    lost: str | None = None
    """This says how the episode's sandbox or other state failed. It then has no verdict, and carries no loss."""
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """The episode waited this long for `sampling`, for its `tool` calls and for its `reward`."""

    @property
    def longest_turn(self) -> int:
        return max(self.turn_tokens, default=0)


class _Group:
    """The replies to one question are compared, so they start from one state, even if it is drawn at random."""

    def __init__(self, number: int, begin: Callable[[], dict[int, Any]]) -> None:
        self.number, self.begin, self.lock = number, cache(begin), threading.Lock()

    def start(self) -> dict[int, Any]:
        with self.lock:
            return self.begin()


@dataclass(frozen=True)
class EpisodeRunner:
    toolbox: Toolbox
    renderer: Renderer
    max_turns: int
    max_length: int | None
    thinking: bool
    open_sessions: Opener | None = None
    """By default the toolbox opens them, on this node."""

    @property
    def in_step(self) -> bool:
        return all(tool.built_in for tool in self.toolbox.tools)

    def run(
        self,
        questions: list[Question],
        sampling: Sampling,
        sample: Sampler,
        tick: Tick = lambda: None,
        remote: bool = False,
    ) -> list[Rollout]:
        """Run the episodes. One that cannot start or be sampled gives a failed rollout.

        `sample` is called on this thread, unless it is `remote`.
        """
        if len(questions) > MAX_EPISODES:
            parts = (range(len(questions))[at : at + MAX_EPISODES] for at in range(0, len(questions), MAX_EPISODES))
            asked = (([questions[index] for index in part], sampling.for_prompts(part)) for part in parts)
            return [episode for pair in asked for episode in self.run(*pair, sample, tick, remote)]
        queue, groups = TurnQueue(sample, sampling, len(questions), remote, self.in_step), dict[int, _Group]()
        rendering, outcomes = threading.Lock(), [Future[Rollout]() for _ in questions]

        def play(number: int, question: Question, group: _Group) -> None:
            try:
                turns = partial(queue.take_turn, number, group=group.number)
                sessions = self._open(number, question.row, group.start())
                outcomes[number].set_result(
                    _Player(self, question, sessions, rendering).play(turns, sampling.max_new_tokens)
                )
            except RowError as error:
                outcomes[number].set_result(Rollout([], [], str(error)))
            except BaseException as error:
                outcomes[number].set_exception(error)
            finally:
                queue.end_episode()

        for number, question in enumerate(questions):
            group = groups.setdefault(id(question.row), _Group(number, partial(self.toolbox.begin, question.row)))
            # An executor's threads would keep a paused step from ending.
            threading.Thread(target=play, args=[number, question, group], daemon=True).start()
        queue.serve(tick)
        return [outcome.result() for outcome in outcomes]

    def _open(self, number: int, row: Row, start: dict[int, Any]) -> dict[int, Session]:
        return self.open_sessions(number, row, start) if self.open_sessions else self.toolbox.open(row, start)


class _Player:
    """This plays one episode. The tokenizer is shared, so it is used under the lock `rendering`."""

    def __init__(
        self, runner: EpisodeRunner, question: Question, sessions: dict[int, Session], rendering: threading.Lock
    ) -> None:
        self.runner, self.row, self.sessions, self.rendering = runner, question.row, sessions, rendering
        self.ids, self.mask = list(question.ids), [False] * len(question.ids)
        self.turns: list[Rollout] = []
        self.results: list[ToolResult] = []
        self.seconds = dict.fromkeys(("sampling", "tool", "reward"), 0.0)
        self.lost: str | None = None

    @contextmanager
    def _spending(self, part: str) -> Iterator[None]:
        """Time a part of the episode, and note a fault of its sessions."""
        started = time.monotonic()
        try:
            yield
        except SessionError as error:
            self.lost = redact(str(error))
        self.seconds[part] += time.monotonic() - started

    def play(self, take_turn: Callable[[int, list[int]], Rollout], room: int) -> Rollout:
        try:
            with self._spending("tool"):
                self._observe(room)
            while True:
                with self._spending("sampling"):
                    self.turns.append(turn := take_turn(len(self.turns), list(self.ids)))
                if turn.fault:
                    return turn
                if reply := self._respond(turn, room):
                    return self._finish(reply)
        finally:
            for session in self.sessions.values():
                session.close()

    def _observe(self, room: int) -> None:
        if seen := "\n\n".join(filter(None, (session.observe() for session in self.sessions.values()))):
            *earlier, last = self.row["prompt"]
            messages = [*earlier, last | {"content": f"{last['content']}\n\n{seen}"}]
            with self.rendering:
                ids = self.runner.renderer.prompt(messages, self.row["tools"], self.runner.thinking)
            if not self._fits(len(ids), room):
                raise SessionError("the environment's first observation does not fit in max_length")
            self.ids, self.mask = ids, [False] * len(ids)

    def _fits(self, tokens: int, room: int) -> bool:
        return not self.runner.max_length or tokens + room <= self.runner.max_length

    def _respond(self, turn: Rollout, room: int) -> Reply | None:
        """Run a turn's calls and add their results, or return the episode's last reply if it has ended."""
        with self.rendering:
            reply = self.runner.renderer.reply(self.ids, turn.ids)
        self.ids, self.mask = self.ids + turn.ids, self.mask + [True] * len(turn.ids)
        if not (calls := read_calls(reply.answer, self.row["tools"]) if self.row.get("tools") else []):
            return reply
        cut_off = replace(reply, answer="", stopped=False)  # A number among a call's arguments is no answer.
        if self.lost or not reply.stopped or len(self.turns) == self.runner.max_turns:
            return cut_off
        results = self._run(calls)
        if self.lost:
            return cut_off
        with self.rendering:
            ids = self.runner.renderer.after_calls([result.text for result in results], self.runner.thinking)
        if fits := self._fits(len(self.ids) + len(ids), room):
            self.ids, self.mask = self.ids + ids, self.mask + [False] * len(ids)
        if results[-1].done:  # It counts as stopped, or `mask_truncated` would spare an episode that broke a limit.
            return replace(cut_off, stopped=True)
        return None if fits else cut_off

    def _run(self, calls: list[ToolCall | str]) -> list[ToolResult]:
        if len(calls) > MAX_CALLS_PER_TURN:
            calls = [f"Make at most {MAX_CALLS_PER_TURN} calls at once. None was run."]
        before = len(self.results)
        with self._spending("tool"):
            for call in calls:
                self.results.append(result := self.runner.toolbox.call(call, self.row, self.sessions))
                if result.done:
                    break
        return self.results[before:]

    def _finish(self, reply: Reply) -> Episode:
        earned, providers = None, self.runner.toolbox.providers
        with self._spending("reward"):
            for session in (each for index, each in self.sessions.items() if providers[index].has_reward):
                earned = None if self.lost else session.reward(reply)
        return Episode(
            ids=[id for turn in self.turns for id in turn.ids],
            logps=[logp for turn in self.turns for logp in turn.logps],
            version=min((turn.version for turn in self.turns), key=lambda each: -1 if each is None else each),
            sequence=TokenSequence(self.ids, self.mask),
            reply=replace(reply, earned=self.lost or earned),
            calls=len(self.results),
            failed_calls=sum(result.failed for result in self.results),
            turn_tokens=tuple(len(turn.ids) for turn in self.turns),
            lost=self.lost,
            seconds={part: round(seconds, 3) for part, seconds in self.seconds.items()},
        )
