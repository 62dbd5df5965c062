"""Starting a step's processes on every node of a Slurm job: its ranks under torchrun, or a helper.

The first node's step holds the lock and calls the others through a file. They do nothing else.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from posttrain.errors import PausedError
from posttrain.steps.children import dump_stacks_on_request, end_children
from posttrain.steps.context import Context
from posttrain.steps.runner import read_spec
from posttrain.store.notes import Notes
from posttrain.store.spec import Spec

PULSE, LOST_AFTER = 2, 180
# Every node reads the shared file system this often, for as long as a step runs.
FOLLOWING = 1
# With these set, accelerate would take over the ranks.
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def _meeting(spec: Spec) -> Notes:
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


def lead(function: str, spec: Spec, devices: int, gpus: bool) -> int:
    """The first node's torchrun status. A failure on any node ends it at once, since its ranks would only wait."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    call = {"function": function, "spec": spec.model_dump(), "devices": devices, "gpus": gpus}
    call |= {"host": socket.gethostname(), "port": port}
    _meeting(spec).note(spec.step.id, call)
    process, work, pulses = _start(spec, call, 0), Context.of(spec).work, Pulses(spec)
    while process.poll() is None and not any(work.folder.glob("failure-*.json")) and not pulses.silent(LOST_AFTER):
        time.sleep(0.2)
    status = process.poll()
    end_children()
    # Ranks notice a dead node long before Slurm does, and failing now would cancel the whole chain.
    if status != 0 and (lost := pulses.roll_call()):
        raise PausedError(f"Node {lost[0]} of the job no longer answers.")
    return 1 if status is None else status


@contextmanager
def helping(spec: Spec | None, helper: Callable[..., int], arguments: dict[str, Any]) -> Iterator[None]:
    """Every other node runs `helper` meanwhile."""
    if not (spec and spec.allocation and spec.allocation.nodes > 1):
        yield
        return
    _meeting(spec).note(spec.step.id, {"function": f"{helper.__module__}:{helper.__name__}", "arguments": arguments})
    try:
        yield
    except Exception as error:
        if not isinstance(error, PausedError) and (lost := Pulses(spec).roll_call()):
            raise PausedError(f"Node {lost[0]} of the job no longer answers.") from error
        raise
    finally:
        # Not `dismiss`: srun would end this node a minute after the others, while it still publishes.
        _meeting(spec).note(f"{spec.step.id}-helped", {})


class Pulses:
    """When each other node was last heard of, by this node's clock."""

    def __init__(self, spec: Spec) -> None:
        assert spec.allocation is not None
        self.meeting = _meeting(spec)
        self.heard = {node: (self._pulse(node), time.monotonic()) for node in range(1, spec.allocation.nodes)}

    def _pulse(self, node: int) -> object:
        return self.meeting.noted(f"pulse-{node}")

    def silent(self, seconds: float) -> list[int]:
        for node, (last, since) in self.heard.items():
            if time.monotonic() - since > PULSE and (pulse := self._pulse(node)) != last:
                self.heard[node] = pulse, time.monotonic()
        return [node for node, (_, since) in self.heard.items() if time.monotonic() - since > seconds]

    def roll_call(self) -> list[int]:
        missing = {node: self._pulse(node) for node in self.heard}
        deadline = time.monotonic() + 10 * PULSE
        while missing and time.monotonic() < deadline:
            time.sleep(0.2)
            missing = {node: pulse for node, pulse in missing.items() if self._pulse(node) == pulse}
        return list(missing)


def dismiss(spec: Spec, dump_stacks: bool = False) -> None:
    name = f"{spec.step.id}-over"
    if spec.allocation and spec.allocation.nodes > 1 and _meeting(spec).noted(name) is None:
        _meeting(spec).note(name, {"dump_stacks": dump_stacks})


def follow(spec: Spec, node: int) -> None:
    """Stays until the first node is through with the step, as srun would otherwise end that one early."""
    meeting, process, reported, beaten = _meeting(spec), None, False, 0.0
    while (over := meeting.noted(f"{spec.step.id}-over")) is None:
        if time.time() - beaten > PULSE:
            meeting.note(f"pulse-{node}", {"time": (beaten := time.time())})
        if process is None and (call := meeting.noted(spec.step.id)):
            process = _start(spec, call, node)
        elif process and not reported and meeting.noted(f"{spec.step.id}-helped") is not None:
            end_children()
            reported = True
        elif process and process.poll() and not reported:
            message = f"A rank died, as seen on {socket.gethostname()}. That mostly means running out of memory."
            Context.of(spec).work.note(f"failure-node-{node}", {"status": 1, "message": message, "time": time.time()})
            reported = True
        time.sleep(FOLLOWING)
    end_children(over["dump_stacks"])


def run_rank(meeting: str, step_id: str) -> int | None:
    dump_stacks_on_request()
    from posttrain.steps.sharded import as_rank

    call = Notes(Path(meeting)).noted(step_id)
    assert call is not None
    module, _, name = call["function"].partition(":")
    if "arguments" in call:
        return int(getattr(import_module(module), name)(**call["arguments"]))
    place = {name: int(os.environ[name]) for name in LAUNCHER_VARIABLES[:3]}
    for variable in LAUNCHER_VARIABLES:
        os.environ.pop(variable, None)
    context, work = Context.of(read_spec(call["spec"])), getattr(import_module(module), name)
    as_rank(work, context, place["RANK"], place["WORLD_SIZE"], place["LOCAL_RANK"], init_method="env://")
    return None
