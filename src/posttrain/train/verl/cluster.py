"""Ray runs for the length of one step. The first node starts it, and the others join."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from posttrain.distributed.visible import DEVICE_LISTS, visible_devices
from posttrain.inference import vllm
from posttrain.utils.errors import StepError
from posttrain.utils.files import write_secret

LOOPBACK = "127.0.0.1"
JOINING_SECONDS = 300
RAY_NAME_VARIABLE = "POSTTRAIN_RAY_NAME"
# Only token ids and a sampler's weights pass through it. Ray's default would take a third of the node.
OBJECT_STORE = 2**30
VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # By default its workers, which feed the GPUs, would yield the CPU to every other process.
    "RAY_worker_niceness": "0",
    # Its monitor reads the whole node's memory, and Slurm already holds the job to its own.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # Whoever can reach an open Ray can run code in it, and a cluster's network is shared.
    "RAY_AUTH_MODE": "token",
    "VERL_USE_EXTERNAL_MODULES": "posttrain.train.verl.plugin",
    "VERL_USE_EXTERNAL_PLUGINS": "none",
    "VERL_ENGINE_VENDOR": "posttrain",
}


def map_devices(env: MutableMapping[str, str], rocm: bool, count: int) -> None:
    """Leave one list of devices. Ray and veRL refuse ROCm's own, which Slurm sets, and any two that differ."""
    devices = visible_devices(env, count)
    for name in DEVICE_LISTS:
        env.pop(name, None)
    if devices != [str(index) for index in range(count)]:
        env["HIP_VISIBLE_DEVICES" if rocm else "CUDA_VISIBLE_DEVICES"] = ",".join(devices)


def _own_address() -> str:
    """Return this node's address, but not 127.0.0.1, which Ray would swap for the one that reaches the internet."""
    address = socket.gethostbyname(socket.gethostname())
    return "127.0.0.2" if address == LOOPBACK else address


def _set_environment(address: str, token: Path) -> None:
    """Set the variables that Ray and veRL read as they load. Both must be imported after this."""
    gpus, alone = torch.cuda.device_count(), address == LOOPBACK
    map_devices(os.environ, bool(torch.version.hip), gpus)
    os.environ.update(vllm.VARIABLES | {"VLLM_HOST_IP": address} | dict(os.environ) | VARIABLES)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"} if alone else {}  # A site's interface is for jobs on several nodes.
    os.environ.pop("RAY_ADDRESS", None)
    os.environ |= {"RAY_AUTH_TOKEN": token.read_text(), "VLLM_API_KEY": secrets.token_hex(16)}
    os.environ[RAY_NAME_VARIABLE] = secrets.token_hex(8)
    # At 0, Ray keeps to loopback and takes no other nodes.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0" if alone else "1"
    if gpus:
        os.environ["VERL_PLATFORM"] = "amd" if torch.version.hip else "nvidia"


def _cpus(devices: int) -> int:
    """Return the CPUs to declare to Ray, which only counts them. veRL books three for each device."""
    return 3 * devices + 4


@contextmanager
def head(token: Path, devices: int, nodes: int) -> Iterator[str]:
    """Start Ray, and yield the address to join. On a CPU, the devices exist only by name."""
    write_secret(token, secrets.token_hex(32))
    _set_environment(address := LOOPBACK if nodes == 1 else _own_address(), token)
    import ray
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    # Not TMPDIR: Ray's sockets lie here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        sizes = {"num_cpus": _cpus(devices), "num_gpus": devices, "object_store_memory": OBJECT_STORE}
        where: dict[str, Any] = {"_node_ip_address": address, "_temp_dir": folder}
        try:
            started = ray.init(
                "local", include_dashboard=False, runtime_env=get_ppo_ray_runtime_env(), **sizes, **where
            )
            yield str(started.address_info["gcs_address"])
        finally:
            ray.shutdown()
            token.unlink(missing_ok=True)


def await_nodes(nodes: int, one_failed: Callable[[], bool]) -> None:
    import ray

    deadline = time.monotonic() + JOINING_SECONDS
    while (alive := sum(node["Alive"] for node in ray.nodes())) < nodes:
        if one_failed() or time.monotonic() > deadline:
            raise StepError(f"Only {alive} of {nodes} nodes joined Ray. The job's log has what the others said.")
        time.sleep(2)


def join(address: str, token: str, devices: int) -> int:
    """Join Ray from another node, and stay until this process is ended."""
    _set_environment(own := _own_address(), Path(token))
    options = {"address": address, "node-ip-address": own, "num-cpus": _cpus(devices), "num-gpus": devices}
    options |= {"object-store-memory": OBJECT_STORE, "dashboard-agent-listen-port": 0}
    options |= {"min-worker-port": 0, "max-worker-port": 0}
    words = [f"--{name}={value}" for name, value in options.items()]
    ray = [sys.executable, "-P", "-m", "ray.scripts.scripts"]
    return subprocess.run([*ray, "start", "--block", "--disable-usage-stats", *words], check=False).returncode
