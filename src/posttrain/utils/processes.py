"""These helpers start child processes and make sure that they end. Each `PipeWorker` runs this file: keep it light."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from posttrain.utils.errors import StepError

W = TypeVar("W", bound=Any)
A = TypeVar("A")
B = TypeVar("B")
SERIAL_ITEMS = 256
MAX_CHUNK, CHUNK_SECONDS = 512, 0.2
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def cores() -> int:
    """Count the cores that this process may use, which in a Slurm job are not all of the node's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def call_within(seconds: float, function: Callable[[], A]) -> A:
    """Wait only so long for a call that a hung file system may hold. After that it goes on in the background."""
    outcome: Future[A] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"it took over {seconds:g} s")
    return outcome.result()


def end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def die_with_parent() -> None:
    """Make Linux send SIGTERM to this process when its parent ends. Call it between fork and exec."""
    _prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def adopt_orphans() -> None:
    """Keep what a killed step leaves, such as Ray's workers on their GPUs, among this process's descendants."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks of some megabytes. By default each goes back to Linux, and is faulted in anew."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 2**24)
        mallopt(M_TRIM_THRESHOLD, 2**26)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that leads its own session, together with the processes that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class PipeWorker:
    """This runs `serve` in a fresh interpreter, on the other end of `connection`. The options are those of `Popen`."""

    def __init__(self, serve: Callable[[Connection], None], **options: Any) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.connection.send(serve)
        command = [sys.executable, "-I" if sys.flags.isolated else "-P", "-m", __name__, str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **options)

    def close(self) -> None:
        kill_group(self.process)
        self.connection.close()


class WorkerPool(Generic[W]):
    """This lends each thread its own worker. Workers are started on demand, kept for reuse and ended by `close()`."""

    def __init__(self, start: Callable[[], W]) -> None:
        self.start, self.idle = start, list[W]()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self.idle.clear)  # A forked child must not talk to its parent's workers.

    @contextmanager
    def borrow(self) -> Iterator[W]:
        """Lend a worker. If its use raises an exception, end it, since it may still be busy."""
        try:
            worker = self.idle.pop()
        except IndexError:
            worker = self.start()
        try:
            yield worker
        except BaseException:
            worker.close()
            raise
        self.idle.append(worker)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()


_function: Callable[[Any], Any]


def _init_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    end_with_parent()


def _apply(chunk: list[Any]) -> tuple[list[Any], float]:
    started = time.process_time()
    return [_function(item) for item in chunk], time.process_time() - started


def parallel_map(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Map in order on all cores, a few chunks at a time. The workers are forks, so `function` may be a closure."""
    remaining, workers = iter(items), cores()
    # Small inputs need no workers. For large ones, this loads what the function needs before they copy it.
    yield from map(function, islice(remaining, SERIAL_ITEMS if workers > 1 else None))
    gc.freeze()  # A collection would visit every object of the libraries, and each worker would copy their pages.
    pending: deque[Future[tuple[list[B], float]]] = deque()
    pool, size = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _init_worker, (function,)), 8
    try:
        while (chunk := list(islice(remaining, size))) or pending:
            if chunk:
                pending.append(pool.submit(_apply, chunk))
            if len(pending) > 2 * workers or not chunk:
                results, seconds = pending.popleft().result()
                # Long rows come in small chunks, which bounds the memory in flight.
                size = max(1, min(MAX_CHUNK, int(len(results) * CHUNK_SECONDS / max(seconds, 1e-3))))
                yield from results
    except BrokenProcessPool:
        raise StepError("A process that prepares rows died, most likely for want of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)
        gc.unfreeze()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _connection = Connection(int(sys.argv[1]))
        _connection.recv()(_connection)
