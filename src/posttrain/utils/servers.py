"""These helpers start servers on this machine."""

import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

LOOPBACK = "127.0.0.1"


def free_port(host: str = LOOPBACK, port: int = 0) -> int:
    """Return the port, or with 0 any free one. Raise OSError if it is taken."""
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])


def became_healthy(
    server: subprocess.Popen[bytes], url: str, seconds: float, tick: Callable[[], None] = lambda: None
) -> bool:
    """Wait for the server's `/health` to answer, and return False if it ends first or takes too long."""
    import httpx

    deadline = time.monotonic() + seconds
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return True
        tick()
        time.sleep(0.5)
    return False


def option_words(options: Mapping[str, object]) -> list[str]:
    """Write options for a command line. True is a flag, and None and False are left out."""
    given = ((name, value) for name, value in options.items() if value is not None and value is not False)
    return [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in given]
