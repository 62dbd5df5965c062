"""`map` on all cores, in order, holding only a few chunks at a time."""

import gc
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any, TypeVar

from posttrain.errors import StepError
from posttrain.processes import cores, end_with_parent

A = TypeVar("A")
B = TypeVar("B")
SERIAL = 256
MAX_CHUNK, CHUNK_SECONDS = 512, 0.2

_function: Callable[[Any], Any]


def _adopt(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    end_with_parent()


def _apply(chunk: list[Any]) -> tuple[list[Any], float]:
    started = time.process_time()
    return [_function(item) for item in chunk], time.process_time() - started


def parallel_map(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """The workers are forks, so `function` may be any closure."""
    remaining, workers = iter(items), cores()
    # Small inputs need no workers. For large ones, this loads what the function needs before they copy it.
    yield from map(function, islice(remaining, SERIAL if workers > 1 else None))
    gc.freeze()  # A collection would visit every object of the libraries, and each worker would copy their pages.
    pending: deque[Future[tuple[list[B], float]]] = deque()
    pool, size = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (function,)), 8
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
