"""Processes coordinate through file locks, which the kernel releases however their holder ends, and through notes."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from posttrain.utils.errors import InputError
from posttrain.utils.files import read_json, retry_io, write_json

POLL_SECONDS = 5
"""A process that waits asks the shared file system this often, since all users share its metadata servers."""


def polls() -> Iterator[None]:
    """Yield at once, and then after pauses that double up to `POLL_SECONDS`, so that a short wait stays short."""
    pause = 0.25
    while True:
        yield
        time.sleep(pause)
        pause = min(POLL_SECONDS, 2 * pause)


@retry_io
def _acquire(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@retry_io
def _open(path: Path) -> IO[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a")


@contextmanager
def hold(path: Path, busy: str | None = None) -> Iterator[None]:
    """Wait for the lock and hold it. Given a `busy` message, raise InputError instead of waiting."""
    # `is_held` takes the lock for an instant, so one refusal proves nothing.
    deadline = time.monotonic() + 1
    with _open(path) as file:
        for _ in polls():
            if _acquire(file, fcntl.LOCK_EX):
                break
            if busy and time.monotonic() > deadline:
                raise InputError(busy)
        yield


@retry_io
def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open() as file:
        return not _acquire(file, fcntl.LOCK_SH)


@dataclass(frozen=True)
class Notes:
    """Notes are small JSON files through which processes share their state, also between nodes."""

    folder: Path

    def write_note(self, name: str, value: dict[str, Any]) -> None:
        write_json(self.folder / f"{name}.json", value)

    def read_note(self, name: str) -> dict[str, Any] | None:
        try:
            return dict(read_json(self.folder / f"{name}.json"))
        except (FileNotFoundError, ValueError):
            return None

    @retry_io
    def delete_notes(self, pattern: str) -> None:
        for path in self.folder.glob(f"{pattern}.json"):
            path.unlink(missing_ok=True)
