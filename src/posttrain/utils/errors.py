"""Each of these errors ends a command with one message and a fixed exit status."""

import errno
import os
import signal
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from posttrain.redaction.secrets import redact, without_logins

# Lustre returns these while a client that it has evicted reconnects.
TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ESHUTDOWN)
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
TOO_LONG = "longer than max_length"


class PosttrainError(Exception):
    status = 1

    def __str__(self) -> str:
        return redact(super().__str__())


class StepError(PosttrainError):
    """A step started and could not finish."""


class TransientError(StepError):
    """The file system failed in a way that is usually temporary, so the step is worth another try."""

    status = 74


class DivergedError(StepError):
    """Training has diverged. Only ranks exit with this status: a sweep drops the trial, and a stage fails."""

    status = 76


class InputError(PosttrainError):
    """A recipe, file or option cannot be used as given."""

    status = 2


class RowError(InputError):
    """One row of data cannot be used. The message is the reason under which it is counted."""

    def __str__(self) -> str:
        return without_logins(redact(Exception.__str__(self), results=True))


class GateError(PosttrainError):
    """A gate stopped the run."""

    status = 3
    folder: Path | None = None
    """This is the folder of the run."""


class PausedError(PosttrainError):
    """A job's time is nearly up, and its step can be resumed."""

    status = 75


def crash_error(status: int, log_tail: str = "") -> StepError:
    """Return the error for a step whose process ended without reporting one."""
    if status == TransientError.status:
        return TransientError("The file system failed.")
    why = f"The step ended with {f'signal {-status}' if status < 0 else f'status {status}'}."
    if status == -signal.SIGKILL:
        why = "The step was killed, most likely for want of memory. Lower micro_batch_tokens or eval.batch_tokens."
    return StepError(f"{why} {log_tail}".strip())


def disk_full_error(folder: object, cause: str | None) -> StepError:
    return StepError(
        f"There is no room for {folder} ({cause}). What was saved is kept. "
        "Free some space, perhaps with `posttrain clean`, and run again."
    )


def as_failure(error: Exception) -> PosttrainError:
    if isinstance(error, PosttrainError):
        return error
    # The message is searched, since libraries in Rust and C++ raise no OSError.
    text = "".join(traceback.format_exception(error, limit=0))
    if cause := next((words for words in map(os.strerror, TRANSIENT_ERRNOS) if words in text), None):
        return TransientError(f"The file system failed ({cause}).")
    return StepError(f"{type(error).__name__}: {error}")


def error_for(status: int, message: str) -> PosttrainError:
    """Rebuild the error that another process reported by its exit status."""
    kinds: tuple[type[PosttrainError], ...] = (InputError, GateError, PausedError, TransientError, DivergedError)
    return next((kind for kind in kinds if kind.status == status), StepError)(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or all of them when none is near."""
    choices = list(choices)
    if near := get_close_matches(word.lower(), choices, n=1, cutoff=0.6):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
