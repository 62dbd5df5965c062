"""Call a function in a worker process, which is killed if it takes too long.

A signal could not do that: it works only in the main thread, and does not interrupt arithmetic on huge numbers. This
guards against hangs and crashes. It does not confine the function.
"""

import signal
import subprocess
from collections.abc import Callable
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

from posttrain.rewards.base import NoVerdictError, describe_error
from posttrain.utils.processes import PipeWorker, WorkerPool

# Loading libraries from an image on a busy file system can take long, and must not count against a reply.
LOADING_SECONDS = 300

workers = WorkerPool(lambda: PipeWorker(_serve, stdin=subprocess.DEVNULL, stdout=2))


def _receive(worker: PipeWorker, seconds: float, what: str) -> tuple[bool, Any]:
    if not worker.connection.poll(seconds):
        raise NoVerdictError(f"{what} took over {seconds:g} s")
    succeeded, value = worker.connection.recv()
    return succeeded, value


def call(
    factory: str, factory_args: tuple[Any, ...], arguments: tuple[Any, ...], seconds: float, what: str = "scoring"
) -> Any:
    """Call `factory(*factory_args)(*arguments)` in a worker, or raise `NoVerdictError`.

    `factory` is written as `module:name`, and each worker caches its result. Only the second call has the time limit.
    """
    with workers.borrow() as worker:
        succeeded, value = call_in(worker, factory, factory_args, arguments, seconds, what)
    if not succeeded:
        raise NoVerdictError(value)
    return value


def call_in(
    worker: PipeWorker,
    factory: str,
    factory_args: tuple[Any, ...],
    arguments: tuple[Any, ...],
    seconds: float,
    what: str,
) -> tuple[bool, Any]:
    """Return whether the call returned, and its value or its error. After `NoVerdictError` the worker is of no use."""
    try:
        worker.connection.send((factory, factory_args, arguments, seconds))
        succeeded, value = _receive(worker, LOADING_SECONDS, "loading")
        return _receive(worker, seconds, what) if succeeded else (False, value)
    except (EOFError, ConnectionError):
        raise NoVerdictError(f"the process for {what} died") from None


def _serve(connection: Connection) -> None:
    functions: dict[tuple[Any, ...], Callable[..., Any]] = {}
    while True:
        factory, factory_args, arguments, seconds = connection.recv()
        try:
            if (key := (factory, *factory_args)) not in functions:
                functions[key] = resolve_name(factory)(*factory_args)
            connection.send((True, None))
            signal.alarm(int(seconds) + 5)  # Ends this process if its parent is gone and cannot.
            connection.send((True, functions[key](*arguments)))
        except (Exception, SystemExit) as error:
            connection.send((False, describe_error(error)))
        signal.alarm(0)
