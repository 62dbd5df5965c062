"""Failures that end a command with one message and a fixed exit status."""

import signal
from collections.abc import Iterable
from difflib import get_close_matches


class PosttrainError(Exception):
    status = 1


class StepError(PosttrainError):
    """A step started and could not finish."""


class InputError(PosttrainError):
    """A recipe, file or option cannot be used as given."""

    status = 2


class RowError(InputError):
    """One row of data cannot be used. The message is the reason under which it is counted."""


TOO_LONG = "longer than max_length"


class GateError(PosttrainError):
    """A gate stopped the run."""

    status = 3


class PausedError(PosttrainError):
    """A job's time is nearly up, and its step can be resumed."""

    status = 75


def sudden_end(status: int) -> str:
    """Why a step's process ended without a message."""
    if status == -signal.SIGKILL:
        return "The step was killed, most likely for want of memory. Lower micro_batch_tokens or eval.batch_tokens."
    return f"The step ended with {f'signal {-status}' if status < 0 else f'status {status}'}."


def as_failure(error: Exception) -> PosttrainError:
    return error if isinstance(error, PosttrainError) else StepError(f"{type(error).__name__}: {error}")


def error_for(status: int, message: str) -> PosttrainError:
    """The error that another process reported by its exit status."""
    kinds: tuple[type[PosttrainError], ...] = (InputError, GateError, PausedError)
    return next((kind for kind in kinds if kind.status == status), StepError)(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    choices = list(choices)
    if near := get_close_matches(word.lower(), choices, n=1, cutoff=0.6):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
