"""This module starts and ends a step's processes on every node of a Slurm job: its ranks under torchrun, or a helper.

The step runs on the first node, which holds its lock. It directs the other nodes through files in a shared folder.
"""

import faulthandler
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from posttrain.redaction.streams import FILTER
from posttrain.store.coordination import POLL_SECONDS, Notes, polls
from posttrain.store.spec import Spec
from posttrain.utils.errors import PausedError, StepError
from posttrain.worker.context import Context

DUMP = signal.SIGUSR2
LOST_AFTER_SECONDS = 180


def dump_stacks_on_request() -> None:
    """Print the stacks on a signal. The handler is written in C, so it works even while a library is stuck."""
    faulthandler.register(DUMP, file=2)


def is_filter(process: psutil.Process) -> bool:
    """Recognise a log's filter, which is left to end by itself once it has written the others' last output."""
    with suppress(psutil.Error):
        return FILTER in process.cmdline()
    return False


def end_children(dump_stacks: bool = False) -> None:
    """Kill every descendant. A process group would miss torchrun's ranks, which have sessions of their own."""
    family = [process for process in psutil.Process().children(recursive=True) if not is_filter(process)]
    # The youngest come first, since torchrun has no handler and would take its ranks with it.
    for process in reversed(family if dump_stacks else []):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(DUMP)
            time.sleep(0.2)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def end_leftovers() -> None:
    """Kill and reap the orphans that a finished step left to this process, so that they do not pile up."""
    family = psutil.Process().children(recursive=True)
    end_children()
    psutil.wait_procs(family, timeout=10)


def _rendezvous(spec: Spec) -> Notes:
    assert spec.allocation is not None
    return Notes(Path(spec.allocation.meeting))


def _start(spec: Spec, call: dict[str, Any], node: int) -> subprocess.Popen[bytes]:
    assert spec.allocation is not None
    python = [sys.executable, "-I" if sys.flags.isolated else "-P"]
    rank = [*python, "-u", "-m", "posttrain.steps", "rank", spec.allocation.meeting, spec.step.id]
    if "arguments" in call:
        return subprocess.Popen(rank)
    options = {
        "nnodes": spec.allocation.nodes,
        "node-rank": node,
        "nproc-per-node": call["devices"],
        "master-addr": call["host"],
        "master-port": call["port"],
    } | ({"numa-binding": spec.allocation.numa_binding} if spec.allocation.numa_binding and call["gpus"] else {})
    words = [f"--{name}={value}" for name, value in options.items()]
    return subprocess.Popen([*python, "-m", "torch.distributed.run", *words, "--no-python", *rank])


def launch_ranks(function: str, spec: Spec, devices: int, gpus: bool) -> int:
    """Run the function under torchrun on every node, and return the first node's exit status.

    A failure on any node ends the ranks at once, since they would only wait for it.
    """
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    call = {"function": function, "spec": spec.model_dump(), "devices": devices, "gpus": gpus}
    call |= {"host": socket.gethostname(), "port": port}
    _rendezvous(spec).write_note(spec.step.id, call)
    process, work, heartbeats = _start(spec, call, 0), Context.of(spec).work, Heartbeats(spec)
    while process.poll() is None and not (any(work.folder.glob("failure-*.json")) or heartbeats.any_lost()):
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
    status = process.poll()
    end_children()
    # Ranks notice a dead node long before Slurm does, and failing now would cancel the whole chain.
    if status != 0 and (lost := heartbeats.unresponsive()):
        raise PausedError(f"Node {lost[0]} of the job no longer answers.")
    return 1 if status is None else status


@contextmanager
def helper_on_other_nodes(spec: Spec | None, helper: Callable[..., int], **arguments: Any) -> Iterator[None]:
    """Run `helper` on every other node for as long as the block lasts. A step may do so several times."""
    if not (spec and spec.allocation and spec.allocation.nodes > 1):
        yield
        return
    call = {"function": f"{helper.__module__}:{helper.__name__}", "arguments": arguments}
    _rendezvous(spec).write_note(spec.step.id, call)
    try:
        yield
    except Exception as error:
        if not isinstance(error, PausedError) and (lost := Heartbeats(spec).unresponsive()):
            raise PausedError(f"Node {lost[0]} of the job no longer answers.") from error
        raise
    finally:
        # With `release_nodes`, srun would end this node a minute after the others, while it still publishes.
        _rendezvous(spec).write_note(spec.step.id, {})


class Heartbeats:
    """This records when each other node was last heard from, by this node's clock."""

    def __init__(self, spec: Spec) -> None:
        assert spec.allocation is not None
        self.rendezvous = _rendezvous(spec)
        self.heard = {node: (self._heartbeat(node), time.monotonic()) for node in range(1, spec.allocation.nodes)}

    def _heartbeat(self, node: int) -> object:
        return self.rendezvous.read_note(f"pulse-{node}")

    def any_lost(self) -> bool:
        for node, (last, _) in self.heard.items():
            if (beat := self._heartbeat(node)) != last:
                self.heard[node] = beat, time.monotonic()
        return any(time.monotonic() - since > LOST_AFTER_SECONDS for _, since in self.heard.values())

    def unresponsive(self) -> list[int]:
        """Wait for a new heartbeat from every other node, and list those that send none."""
        missing = {node: self._heartbeat(node) for node in self.heard}
        deadline = time.monotonic() + 4 * POLL_SECONDS
        while missing and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 2)
            missing = {node: beat for node, beat in missing.items() if self._heartbeat(node) == beat}
        return list(missing)


class NodeWatch:
    """This notices a helper that has failed or a node that is lost, for a step that would otherwise wait for it."""

    def __init__(self, spec: Spec) -> None:
        self.work, self.heartbeats, self.looked = Context.of(spec).work, Heartbeats(spec), time.monotonic()
        self.work.delete_notes("failure-*")

    def check(self) -> None:
        if time.monotonic() - self.looked < POLL_SECONDS:
            return
        self.looked = time.monotonic()
        if self.heartbeats.any_lost() or any(self.work.folder.glob("failure-*.json")):
            raise StepError("A process on another node has died. The job's log has what it said.")


def release_nodes(spec: Spec, dump_stacks: bool = False) -> None:
    """Tell the other nodes that the step is over, so that they end its processes."""
    name = f"{spec.step.id}-over"
    if spec.allocation and spec.allocation.nodes > 1 and _rendezvous(spec).read_note(name) is None:
        _rendezvous(spec).write_note(name, {"dump_stacks": dump_stacks})


def serve_first_node(spec: Spec, node: int) -> None:
    """Start what the first node asks for, and stay until it is done, since srun would otherwise end it early."""
    rendezvous, process, started = _rendezvous(spec), None, None
    for beat, _ in enumerate(polls()):
        if (over := rendezvous.read_note(f"{spec.step.id}-over")) is not None:
            end_children(over["dump_stacks"])
            return
        rendezvous.write_note(f"pulse-{node}", {"step": spec.step.id, "beat": beat})
        if (call := rendezvous.read_note(spec.step.id)) not in (None, started):  # An empty call ends the last one.
            end_children()
            process, started = _start(spec, call, node) if call else None, call
        elif process and process.poll():
            message = f"A rank died, as seen on {socket.gethostname()}. That mostly means running out of memory."
            failure = {"status": 1, "message": message, "time": time.time()}
            Context.of(spec).work.write_note(f"failure-node-{node}", failure)
            process = None
