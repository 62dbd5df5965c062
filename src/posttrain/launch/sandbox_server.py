"""`python -m posttrain.launch.sandbox_server SITE COMMAND...` runs a command, and serves it sandboxes meanwhile.

It runs on each node, outside the training image. Each connection is one episode's, and gets a folder and one container
at a time. Both are removed when the connection closes, so a step that is killed leaves nothing behind.
"""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Listener
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

from posttrain.images.apptainer import ContainerCli
from posttrain.images.tasks import TaskImages
from posttrain.launch.sandbox_container import Container, remove_sandbox
from posttrain.recipe.site import Site
from posttrain.store.sandboxes import SERVER_VARIABLE, ContainerSpec
from posttrain.utils.errors import PosttrainError
from posttrain.utils.processes import die_with_parent

# Every image can see /tmp, and a socket's path must be short.
TOP, PREFIX = Path("/tmp"), "posttrain-sandboxes-"
WATCH_SECONDS = 0.1


class Server:
    def __init__(self, site: Site, folder: Path) -> None:
        self.site, self.folder, self.slots = site, folder, threading.Semaphore(site.sandboxes.max_open)
        allowed = sorted(os.sched_getaffinity(0))
        shared = allowed[-max(1, int(len(allowed) * site.sandboxes.core_share)) :]
        self.load, self.lock = Counter(dict.fromkeys(shared, 0)), threading.Lock()
        self.program, self.images = ContainerCli.of(site), TaskImages(site)
        self.containers: set[Container] = set()

    def accept(self, listener: Listener) -> None:
        """Take a connection only when there is room for its sandbox. The others wait in the socket's queue."""
        while self.slots.acquire():
            try:
                threading.Thread(target=self._serve, args=[listener.accept()], daemon=True).start()
            except (OSError, RuntimeError):
                self.slots.release()
                time.sleep(1)

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError), ExitStack() as cleanup:
            cleanup.callback(self.slots.release)
            folder, allowed = Path(tempfile.mkdtemp(dir=self.folder)), 0
            cleanup.callback(remove_sandbox, folder)
            connection.send(str(folder))
            while True:
                action, *arguments = connection.recv()
                try:
                    if action == "start":
                        answer, allowed = self._run(connection, folder, ContainerSpec(**arguments[0]), allowed)
                    else:
                        answer = self.images.provide(folder, *arguments)
                    connection.send((True, answer))
                except PosttrainError as error:
                    connection.send((False, str(error)))

    def _run(self, connection: Connection, folder: Path, spec: ContainerSpec, allowed: int) -> tuple[Any, int]:
        """Watch a container until the client stops it. Return the limit that it exceeded, and its allowance of disk."""
        stream = recv_handle(connection)
        with self.lock:
            cores = sorted(self.load, key=self.load.__getitem__)[: spec.limits.cores if spec.limits else 1]
            self.load.update(cores)
        container = Container(spec, folder, cores, allowed if spec.restarted else None)
        self.containers.add(container)
        try:
            container.start(self.program, self.images.path(spec.image), stream)
            while not connection.poll(WATCH_SECONDS) and not container.exceeds():
                pass
        finally:
            container.kill()
            self.containers.discard(container)
            with self.lock:
                self.load.subtract(cores)
        connection.recv()
        return container.verdict(), container.allowed


def _remove_abandoned() -> None:
    """Remove the folders of this user's servers that were killed. A server that lives holds the lock on its own."""
    for lock in TOP.glob(f"{PREFIX}*/lock"):
        with suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not lock.parent.is_symlink() and lock.parent.stat().st_uid == os.getuid():
                remove_sandbox(lock.parent)


def main(site: Site, command: list[str]) -> int:
    _remove_abandoned()
    # Every episode that waits for a sandbox holds a connection, in the command's process too.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=TOP))
    server = Server(site, folder)
    with (folder / "new").open("w") as lock, Listener(str(folder / "socket"), "AF_UNIX", backlog=4096) as listener:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "new").rename(folder / "lock")
        names = [SERVER_VARIABLE, f"{server.program.prefix}ENV_{SERVER_VARIABLE}"]
        env = os.environ | dict.fromkeys(names, listener.address)
        child = subprocess.Popen(command, env=env, preexec_fn=die_with_parent)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, frame: child.send_signal(number))
        threading.Thread(target=server.accept, args=[listener], daemon=True).start()
        status = child.wait()
        for container in list(server.containers):
            container.kill()
    remove_sandbox(folder)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    try:
        sys.exit(main(Site.model_validate_json(sys.argv[1]), sys.argv[2:]))
    except PosttrainError as failure:
        print(f"Error: {failure}", file=sys.stderr)
        sys.exit(failure.status)
