"""This module runs a step's function in one process for each device, started here or by torchrun in a Slurm job."""

import faulthandler
import multiprocessing
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist

from posttrain.distributed.mesh import COLLECTIVE_TIMEOUT, barrier, device, is_first_rank, mesh
from posttrain.store.coordination import Notes
from posttrain.store.spec import read_spec
from posttrain.utils.errors import InputError, PausedError, PosttrainError, StepError, as_failure, error_for
from posttrain.utils.imports import resolve_heavy
from posttrain.utils.processes import end_with_parent
from posttrain.worker.context import Context, Result
from posttrain.worker.nodes import launch_ranks

RENDEZVOUS_SECONDS = 300
LOST_PEER = re.compile("Connection (closed|reset)|remote process exited|DistNetworkError")
# With these set, accelerate would take over the ranks.
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")

StepFunction = Callable[[Context], Result]


def run_sharded(work: StepFunction, context: Context, devices: int | None) -> Result:
    """Run `work` on every rank, and return the first rank's result. If any rank fails, the others are ended."""
    gpus, spec = torch.cuda.device_count(), context.spec
    allocation = spec.allocation if spec else None
    count = devices or (min(gpus, allocation.gpus) if allocation else gpus) or 1
    if gpus and count > gpus:
        raise InputError(f"resources.devices is {count}, and this machine shows {gpus}.")
    if count * (allocation.nodes if allocation else 1) == 1:
        return work(context)
    context.work.delete_notes("failure-*")
    context.work.delete_notes("outcome")
    if spec is None or allocation is None:
        # A fork cannot use a GPU that its parent has opened, as transformers does when it imports fla.
        # On a CPU, it saves each rank the imports.
        _run_here(work, context, count, multiprocessing.get_context("spawn" if gpus else "fork"))
    elif status := launch_ranks(f"{work.__module__}:{work.__name__}", spec, count, bool(gpus)):
        raise _cause_of_end(context, status)
    outcome = context.work.read_note("outcome") or {}
    context.warnings += outcome["warnings"]
    return dict(outcome["result"])


def _cause_of_end(context: Context, status: int) -> PosttrainError:
    """Explain why torchrun failed. A killed rank leaves no note, so at most its peers' complaints are found."""
    failure, died = _first_failure(context), f"A rank died ({status=}), mostly a sign of running out of memory."
    if failure is None:
        return StepError(died)
    return StepError(f"{died} Another rank reported: {failure}") if LOST_PEER.search(str(failure)) else failure


def _first_failure(context: Context) -> PosttrainError | None:
    """Find the failure that caused the others. A rank that only lost its peer is never taken for the cause."""
    noted = [context.work.read_note(path.stem) for path in context.work.folder.glob("failure-*.json")]

    def order(failure: dict[str, Any]) -> tuple[bool, bool, float]:
        return failure["status"] != PausedError.status, bool(LOST_PEER.search(failure["message"])), failure["time"]

    first = min(filter(None, noted), key=order, default=None)
    return error_for(first["status"], first["message"]) if first else None


def _run_here(work: StepFunction, context: Context, count: int, starter: Any) -> None:
    rendezvous = str(context.work.folder / f"meeting-{uuid4().hex}")
    processes = [starter.Process(target=_local_rank, args=(work, context, rendezvous, i, count)) for i in range(count)]
    try:
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            wait(running, timeout=1)
            _raise_failure(processes, context)
        _raise_failure(processes, context)
    finally:
        for process in filter(BaseProcess.is_alive, processes):
            process.kill()
            process.join()


def _raise_failure(processes: list[BaseProcess], context: Context) -> None:
    # A rank that a signal ended sorts first. The others then fail only for want of it.
    for status, index in sorted((p.exitcode, index) for index, p in enumerate(processes) if p.exitcode):
        failure = _first_failure(context) if status > 0 else None
        raise failure or StepError(f"Rank {index} ended with status {status}. Status -9 mostly means out of memory.")


def _local_rank(work: StepFunction, context: Context, rendezvous: str, index: int, count: int) -> None:
    end_with_parent()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    _as_rank(work, context, index, count, index, store=dist.FileStore(rendezvous, count))


def run_rank(rendezvous: str, step_id: str) -> int:
    """Run what the first node of a Slurm job has asked for, as one of torchrun's ranks or as a node's helper."""
    if not (call := Notes(Path(rendezvous)).read_note(step_id)):
        return 0
    if "arguments" in call:
        return int(resolve_heavy(call["function"])(**call["arguments"]))
    index, local, count = (int(os.environ[name]) for name in LAUNCHER_VARIABLES[:3])
    unset_launcher_variables()
    work, context = resolve_heavy(call["function"]), Context.of(read_spec(call["spec"]))
    _as_rank(work, context, index, count, local, init_method="env://")
    return 0


def unset_launcher_variables() -> None:
    for variable in LAUNCHER_VARIABLES:
        os.environ.pop(variable, None)


def _as_rank(work: StepFunction, context: Context, index: int, count: int, local: int, **rendezvous: Any) -> None:
    """Join the process group and run `work`. The first rank leaves its result in the work folder."""
    try:
        gpu = torch.device("cuda", local) if torch.cuda.is_available() else None
        if gpu:
            torch.cuda.set_device(gpu)
        timer = threading.Timer(RENDEZVOUS_SECONDS, _time_out, (context, index))
        timer.start()
        rendezvous |= {"rank": index, "world_size": count, "timeout": COLLECTIVE_TIMEOUT, "device_id": gpu}
        dist.init_process_group("nccl" if gpu else "gloo", **rendezvous)
        check_all_reduce(2**20)
        timer.cancel()
        context.silent = not is_first_rank()
        result = work(context)
        if is_first_rank():
            context.work.write_note("outcome", {"result": result, "warnings": context.warnings})
        barrier()
        dist.destroy_process_group()
    except Exception as error:
        if not isinstance(error, PausedError):
            traceback.print_exc()
        _fail(context, index, as_failure(error))


def check_all_reduce(size: int) -> None:
    numbers, count = torch.full((size,), mesh().rank + 1.0, device=device()), mesh().size
    dist.all_reduce(numbers)
    if not (numbers == count * (count + 1) / 2).all():
        raise StepError(f"An all-reduce over {count} ranks gave a wrong sum.")


def _time_out(context: Context, index: int) -> None:
    faulthandler.dump_traceback()
    message = f"The ranks did not finish an all-reduce within {RENDEZVOUS_SECONDS} s. Try `make doctor`."
    _fail(context, index, StepError(message))


def _fail(context: Context, index: int, failure: PosttrainError) -> None:
    try:
        note = {"status": failure.status, "message": str(failure), "time": time.time()}
        context.work.write_note(f"failure-{index}", note)
        sys.stdout.flush()
    finally:
        os._exit(failure.status)  # A normal exit could wait for ever on the other ranks.
