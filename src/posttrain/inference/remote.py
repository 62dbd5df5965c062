"""Engines on a job's other nodes connect to the first node's pool, and prove with a secret that they are ours."""

import secrets
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from pathlib import Path

from posttrain.inference.engine import gpu_groups, serve_engine, start_workers
from posttrain.inference.rollout import Tick
from posttrain.utils.errors import StepError
from posttrain.utils.files import write_secret

CONNECT_SECONDS = 600


class EngineListener:
    def __init__(self, key_file: Path) -> None:
        write_secret(key_file, key := secrets.token_hex(32))
        self.key, self.socket = key.encode(), socket.create_server(("", 0))
        self.address = {"host": socket.gethostname(), "port": self.socket.getsockname()[1], "key_file": str(key_file)}
        self.connections: list[Connection] = []

    def accept(self, count: int, watch: Tick) -> list[Connection]:
        """Wait for so many engines, and then stop listening. A stranger that says nothing holds up no engine."""
        deadline = time.monotonic() + CONNECT_SECONDS
        self.socket.settimeout(1)
        with self.socket:
            while len(self.connections) < count:
                if time.monotonic() > deadline:
                    raise StepError(f"The job's other nodes did not connect in {CONNECT_SECONDS} s. Try `make doctor`.")
                with suppress(TimeoutError):
                    connection = Connection(self.socket.accept()[0].detach())
                    threading.Thread(target=self._admit, args=[connection], daemon=True).start()
                watch()
        return self.connections

    def _admit(self, connection: Connection) -> None:
        with suppress(AuthenticationError, AssertionError, EOFError, OSError):
            deliver_challenge(connection, self.key)
            answer_challenge(connection, self.key)
            self.connections.append(connection)


def run_engines(host: str, port: int, key_file: str, gpus: int, width: int) -> int:
    """Run this node's engines until the first node has done with them. Without GPUs there is one."""
    serve = partial(_connect, (host, port), Path(key_file).read_bytes())
    workers = list(start_workers(serve, gpu_groups(gpus, width) if gpus else [None]))
    return max(abs(worker.process.wait()) for worker in workers)


def _connect(address: tuple[str, int], key: bytes, _parent: Connection) -> None:
    serve_engine(Client(address, authkey=key))
