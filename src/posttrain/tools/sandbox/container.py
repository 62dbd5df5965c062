"""Ask the node's sandbox server for containers, and talk to the shell in each.

The server runs outside the training image, since LUMI cannot nest containers. See `launch/sandbox_server.py`.
"""

import os
import secrets
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, NamedTuple

from posttrain.store.sandboxes import SERVER_VARIABLE, ContainerSpec
from posttrain.tools.session import SessionError
from posttrain.utils.errors import InputError

START_SECONDS, ENDED = 300, "the shell ended"
# A command that prints more is stopped, since reading it would take the time of other episodes.
MAX_PRINTED = 2**26


class Output(NamedTuple):
    text: str
    status: int | None
    """This is None if the command did not return, and the shell is then of no further use."""
    why: str = ""


class Sandbox:
    """A sandbox is a folder on this node, with one container at a time. Both go when the connection closes."""

    def __init__(self) -> None:
        if not (address := os.environ.get(SERVER_VARIABLE)):
            raise InputError("No sandbox server runs beside this step. Start the run with a posttrain that has one.")
        with self._talking():
            self.connection = Client(address, "AF_UNIX")
            self.folder = Path(self.connection.recv())  # This waits while the node has its most sandboxes open.

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            raise SessionError(f"the sandbox server is gone ({type(error).__name__})") from None

    def ask(self, action: str, *arguments: Any) -> Any:
        with self._talking():
            self.connection.send((action, *arguments))
            succeeded, answer = self.connection.recv()
        if not succeeded:
            raise SessionError(answer)
        return answer

    def start(self, spec: ContainerSpec) -> "Shell":
        with self._talking():
            ours, theirs = socket.socketpair()
            with theirs:
                self.connection.send(("start", spec.model_dump()))
                send_handle(self.connection, theirs.fileno(), 0)
        shell = Shell(self, ours)
        # Where a site forbids PID namespaces, Singularity goes on without one.
        ready = shell.run(f'[ "$PPID" = 1 ] && cd {shlex.quote(spec.workdir)}', START_SECONDS, 1000)
        if ready.status != 0:
            with suppress(SessionError):
                shell.stop()
            cause = ready.text.strip() or ready.why or "it has no PID namespace of its own"
            raise SessionError(f"the container did not start: {cause}")
        return shell

    def close(self) -> None:
        self.connection.close()


class Shell:
    """This is bash, which keeps its folder, variables and background jobs from one command to the next."""

    def __init__(self, sandbox: Sandbox, stream: socket.socket) -> None:
        self.sandbox, self.stream, self.unread = sandbox, stream, b""
        with suppress(OSError):
            stream.sendall(b"exec 19>&1\n")  # A command may redirect its own output for good.

    def run(self, command: str, seconds: float, keep: int) -> Output:
        """Run a command. Of a longer output, the first and the last `keep` bytes are kept."""
        mark, deadline = secrets.token_hex(16), time.monotonic() + seconds
        quoted = shlex.quote(command.replace("\0", ""))
        # After `set -x` or `set -v` the shell prints this line too, so the mark is not in it whole.
        ending = f"builtin printf '{mark[:16]}%s%03d' {mark[16:]} $? >&19"
        line = f"{{ builtin eval {quoted} </dev/null >&19 2>&19; {ending}; }} 2>/dev/null\n"
        head, tail, size, end = b"", self.unread, 0, mark.encode()
        try:
            self.stream.settimeout(seconds)
            self.stream.sendall(line.encode(errors="replace"))
            while (place := tail.find(end)) < 0 or len(tail) < place + len(end) + 3:
                if len(tail) > 2 * keep + 64:
                    head, tail = head or tail[:keep], tail[-keep - 64 :]
                if size > MAX_PRINTED:
                    return Output(_text(head, tail), None, f"it printed more than {MAX_PRINTED // 2**20} MiB")
                self.stream.settimeout(max(1e-3, deadline - time.monotonic()))
                if not (received := self.stream.recv(2**16)):
                    raise ConnectionResetError
                if time.monotonic() > deadline:
                    raise TimeoutError
                tail, size = tail + received, size + len(received)
        except OSError as error:
            why = f"it took over {seconds:.3g} s" if isinstance(error, TimeoutError) else ENDED
            return Output(_text(head, tail), None, why)
        status, self.unread = tail[place + len(end) :][:3], tail[place + len(end) + 3 :]
        return Output(_text(head, tail[:place]), int(status) if status.isdigit() else 1)

    def stop(self) -> str | None:
        """End every process of the container, and say which limit it exceeded, if any."""
        with self.stream:
            exceeded: str | None = self.sandbox.ask("stop")
        return exceeded


def _text(head: bytes, tail: bytes) -> str:
    return (head + b"\n[...]\n" + tail if head else tail).decode(errors="replace")
