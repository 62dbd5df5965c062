"""This runs `posttrain serve` with vLLM's server or transformers'."""

import json
import math
import os
import shlex
import socket
import subprocess
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from posttrain.chat.parsing import CLOSE, OPEN
from posttrain.chat.render import Renderer
from posttrain.chat.streaming import CALL
from posttrain.inference.api_key import KEY_VARIABLE, RequireKey
from posttrain.inference.vllm import VARIABLES, server_command
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.processes import die_with_parent, kill_group
from posttrain.utils.servers import LOOPBACK, became_healthy, free_port

EVERY_ADDRESS = ("0.0.0.0", "::")


def serve_model(folder: str, name: str, host: str, port: int, key_file: str, engine: str, **options: Any) -> None:
    os.environ[KEY_VARIABLE] = Path(key_file).read_text("utf-8-sig").strip()
    try:
        port = free_port(host, port)
    except OSError as error:
        raise InputError(f"Nothing can listen on {host}, port {port}: {error.strerror}. Try --port 0.") from None

    def announce() -> None:
        address = _url(socket.gethostname() if host in EVERY_ADDRESS else host, port)
        print(f"Serving the model '{name}' with {engine} on {socket.gethostname()}. Ctrl-C stops it. For a client:")
        print(f"export OPENAI_BASE_URL={address}/v1\nexport OPENAI_API_KEY=$(cat {shlex.quote(key_file)})", flush=True)

    (_with_vllm if engine == "vllm" else _with_transformers)(Path(folder), name, host, port, announce, **options)


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _with_transformers(
    folder: Path, name: str, host: str, port: int, announce: Callable[[], None], thinking: bool, max_length: int | None
) -> None:
    import uvicorn
    from transformers import logging

    from posttrain.inference.server import build_app

    logging.set_verbosity_error()
    config = uvicorn.Config(
        build_app(folder, name, thinking, max_length), log_level="warning", timeout_graceful_shutdown=1
    )
    with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        announce()
        uvicorn.Server(config).run([listener])


def reply_parsers(renderer: Renderer) -> dict[str, Any]:
    """Choose vLLM's parsers by the template. That of reasoning needs its tags to be tokens."""
    found: dict[str, Any] = {}
    if renderer.can_think and {OPEN, CLOSE} <= renderer.encoder.control.keys():
        found["reasoning_parser"] = "qwen3"
    if renderer.shows_tools and CALL in renderer.template:
        parser = "qwen3_xml" if "<function=" in renderer.template else "hermes"
        found |= {"enable_auto_tool_choice": True, "tool_call_parser": parser}
    return found


def _with_vllm(
    folder: Path,
    name: str,
    host: str,
    port: int,
    announce: Callable[[], None],
    thinking: bool,
    max_length: int | None,
    devices: int = 1,
) -> None:
    if not find_spec("vllm"):
        raise InputError("This image or install lacks vLLM. Use `--engine transformers`, or build the eval image.")
    options = {"host": host, "port": port, "served_model_name": name, "max_model_len": max_length or "auto"}
    options |= {"tensor_parallel_size": devices, "middleware": f"{RequireKey.__module__}.{RequireKey.__name__}"}
    options |= {"default_chat_template_kwargs": json.dumps({"enable_thinking": thinking})}
    renderer = Renderer(folder)
    options |= reply_parsers(renderer) | (
        {} if renderer.tokenizer.chat_template else {"chat_template": renderer.template}
    )
    env = {"VLLM_HOST_IP": LOOPBACK} | VARIABLES | dict(os.environ)
    server = subprocess.Popen(
        server_command(folder, options), env=env, start_new_session=True, preexec_fn=die_with_parent
    )
    try:
        if became_healthy(server, _url({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port), math.inf):
            announce()
        raise StepError(f"vLLM ended with status {server.wait()}. If memory ran out, raise --devices.")
    finally:
        kill_group(server)
