"""Each entry of `tools` is a provider, which opens a session for each episode that is offered its tools."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row

_TRUNCATED = "\n[The rest was cut.]"


class SessionError(Exception):
    """What holds an episode's state has failed, through no fault of the model's. The episode is masked."""


class ToolResult(NamedTuple):
    text: str
    failed: bool = False
    done: bool = False
    """The environment has ended the episode."""


def error_result(message: str, done: bool = False) -> ToolResult:
    return ToolResult(f"Error: {message}", True, done)


def shortened(text: str, limit: int) -> str:
    return text[:limit].encode(errors="replace").decode() + _TRUNCATED * (len(text) > limit)


class Session:
    """One thread uses a session. Any method but `close` may raise `SessionError`."""

    def observe(self) -> str:
        """Return what the model is to see before its first turn, beside the prompt."""
        return ""

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        raise NotImplementedError

    def reward(self, reply: Reply) -> float | str:
        """Return the episode's score, or why there is none."""
        raise NotImplementedError

    def close(self) -> None:
        return


@dataclass
class Provider:
    schemas: list[dict[str, Any]]
    has_reward: bool = False

    def read(self, row: Row, columns: dict[str, Any]) -> dict[str, Any]:
        """Return what a session needs of a row's columns, which it finds under `given`, or raise `RowError`."""
        return {}

    def check(self, row: Row) -> None:
        """Raise `RowError` if no episode could start from this row."""

    def begin(self, row: Row) -> Any:
        """Return what all episodes of a group start from, so that they can be compared."""

    def open(self, row: Row, start: Any) -> Session:
        """Return a session that has not yet done anything that could fail."""
        raise NotImplementedError
