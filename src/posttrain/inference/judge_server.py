"""This module serves a judge model inside the job, with vLLM on loopback."""

import json
import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from posttrain.distributed.visible import env_with_devices
from posttrain.inference.rollout import Tick
from posttrain.inference.vllm import VARIABLES, server_command
from posttrain.recipe.rewards import Judge
from posttrain.sizing.dims import context_length
from posttrain.utils.errors import StepError
from posttrain.utils.processes import die_with_parent, kill_group
from posttrain.utils.servers import became_healthy, free_port

NAME = "judge"
STARTING_SECONDS = 1800


def _command(judge: Judge, folder: Path, port: int, gpus: int) -> list[str]:
    assert judge.serve is not None
    options = {
        "host": "127.0.0.1",
        "port": port,
        "served_model_name": NAME,
        "max_model_len": min(judge.serve.max_length, context_length(folder) or judge.serve.max_length),
        "max_num_seqs": judge.workers,
        "tensor_parallel_size": gpus or 1,
        # Reasoning would use up max_tokens before the verdict.
        "default_chat_template_kwargs": json.dumps({"enable_thinking": False}),
    }
    return server_command(folder, options)


@contextmanager
def serve_judge(judge: Judge, folder: Path, devices: list[str], heartbeat: Tick) -> Iterator[Judge]:
    """Yield the judge with the server's address. A random API key keeps the node's other users out."""
    port = free_port()
    variable, url = f"POSTTRAIN_JUDGE_KEY_{port}", f"http://127.0.0.1:{port}"
    os.environ[variable] = secrets.token_hex(16)
    env = {"VLLM_HOST_IP": "127.0.0.1"} | VARIABLES | env_with_devices(os.environ, devices)
    env |= {"VLLM_API_KEY": os.environ[variable]}
    # Started from one of torchrun's ranks, the server would wait for torchrun to open the store of its process group.
    env.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    command = _command(judge, folder, port, len(devices))
    server = subprocess.Popen(command, env=env, start_new_session=True, preexec_fn=die_with_parent)
    try:
        _wait_until_ready(server, url, judge.label, heartbeat)
        yield judge.model_copy(update={"model": NAME, "serve": None, "base_url": f"{url}/v1", "key_env": variable})
    finally:
        kill_group(server)


def _wait_until_ready(server: subprocess.Popen[bytes], url: str, label: str, heartbeat: Tick) -> None:
    if became_healthy(server, url, STARTING_SECONDS, heartbeat):
        return
    what = f"did not start in {STARTING_SECONDS} s" if server.poll() is None else "ended as it started"
    raise StepError(f"The server of the judge '{label}' {what}. If memory ran out, raise serve.devices.")
