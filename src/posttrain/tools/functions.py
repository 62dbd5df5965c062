"""Provide the tools that are Python: the built-in ones, and a user's function or class. Worker processes run them."""

import os
import random
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row, last_question
from posttrain.recipe.tools import FunctionTool, Search, Tool
from posttrain.rewards import sandbox
from posttrain.rewards.base import NoVerdictError
from posttrain.rewards.user_code import ANY_KEYWORD, read_columns
from posttrain.tools.host import ToolDescription
from posttrain.tools.session import Provider, Session, SessionError, ToolResult, error_result
from posttrain.utils.errors import InputError, RowError
from posttrain.utils.processes import PipeWorker, cores

HOST = "posttrain.tools.host:ToolHost"
FROM_THE_EPISODE = ("prompt", "messages", "completion", "stopped")
CALLS, LIVE_EPISODES = 8, 64


def _hook_arguments(row: Row) -> dict[str, Any]:
    return dict(row.get("given", {})) | {"prompt": last_question(row), "messages": row["prompt"]}


class FunctionProvider(Provider):
    def __init__(self, settings: Tool, file: Path | None) -> None:
        own = settings if isinstance(settings, FunctionTool) else None
        self.settings, self.live = settings, bool(own and own.live)
        results = isinstance(settings, Search) and settings.results
        self.host = (settings.kind, str(file), own and own.function, results, self.live)
        share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        usual = LIVE_EPISODES if self.live else max(share, CALLS) if own else min(cores(), CALLS)
        self.calls = threading.Semaphore((own and own.workers) or usual)
        self.instances = threading.Semaphore((own and own.workers) or usual)
        try:
            self.description: ToolDescription = self.ask("describe")
        except NoVerdictError as error:
            label = Path(own.path).name if own else settings.kind
            raise InputError(f"The tool {label} cannot be loaded: {error}") from None
        super().__init__(self.description.schemas, self.description.has_reward)

    def ask(self, *arguments: Any) -> Any:
        with self.calls:
            return sandbox.call(HOST, self.host, arguments, self.settings.timeout, "the tool")

    def read(self, row: Row, columns: dict[str, Any]) -> dict[str, Any]:
        reads = self.description.reads
        wanted = {name: reads[name] for name in reads if name not in (ANY_KEYWORD, *FROM_THE_EPISODE)}
        return (dict(columns) if ANY_KEYWORD in reads else {}) | read_columns(wanted, row, columns, "the environment")

    def check(self, row: Row) -> None:
        self._started(row, "check")

    def _started(self, row: Row, action: str) -> bytes | None:
        try:
            state: bytes | None = self.ask(action, _hook_arguments(row)) if self.description.stateful else None
        except NoVerdictError as error:
            raise RowError(f"its environment cannot start: {error}") from None
        return state

    def begin(self, row: Row) -> bytes | int | None:
        """Return the pickled state, or for a live class the seed with which each episode makes its own."""
        return random.getrandbits(32) if self.live else self._started(row, "begin")

    def open(self, row: Row, start: Any) -> Session:
        return (_LiveSession if self.live else _PickledSession)(self, row, start)


class _PickledSession(Session):
    """The state travels with every call, so any worker can serve it, and a call that is killed leaves it as it was."""

    def __init__(self, provider: FunctionProvider, row: Row, state: Any) -> None:
        self.provider, self.row, self.state = provider, row, state

    def _ask(self, action: str, *arguments: Any) -> Any:
        return self.provider.ask(action, self.state, *arguments)

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            result, self.state = self._ask("run", name, arguments, self.provider.settings.max_output)
        except NoVerdictError as error:
            return error_result(f"{error}.")
        return ToolResult(*result)

    def reward(self, reply: Reply) -> float | str:
        known = _hook_arguments(self.row) | {"completion": reply.answer, "stopped": reply.stopped}
        try:
            score: float | None = self._ask("reward", known)
        except NoVerdictError as error:
            return str(error)
        return "it returned None" if score is None else score


class _LiveSession(_PickledSession):
    """The instance stays in a process of the episode's own, and is lost if that has to be killed."""

    worker: PipeWorker | None = None
    timed_out = False

    def _ask(self, action: str, *arguments: Any) -> Any:
        if self.worker is None:
            self.provider.instances.acquire()
            self.worker = sandbox.workers.start()
            self._in_worker("begin", _hook_arguments(self.row), self.state)
        return self._in_worker(action, None, *arguments)

    def _in_worker(self, action: str, *arguments: Any) -> Any:
        assert self.worker
        host, seconds = self.provider.host, self.provider.settings.timeout
        try:
            succeeded, value = sandbox.call_in(self.worker, HOST, host, (action, *arguments), seconds, "the tool")
        except NoVerdictError as error:
            self.timed_out = action == "run" and "took over" in str(error)
            self._end_worker()
            raise (error if self.timed_out else SessionError(str(error))) from None
        if not succeeded:
            raise (SessionError if action == "begin" else NoVerdictError)(value)
        return value

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return super().call(name, arguments)._replace(done=self.timed_out)

    def reward(self, reply: Reply) -> float | str:
        """The model's own call may have taken too long, and it must not escape a bad reward that way."""
        return 0.0 if self.timed_out else super().reward(reply)

    def _end_worker(self) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.close()
            self.provider.instances.release()

    def close(self) -> None:
        with suppress(SessionError, NoVerdictError):
            if self.worker:
                self._in_worker("close")
        self._end_worker()
