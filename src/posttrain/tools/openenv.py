"""Provide an environment that an OpenEnv server holds. Each episode is one WebSocket session.

This speaks the protocol itself, since OpenEnv's package needs an older `mcp` than vLLM allows.
"""

import json
import random
import re
import secrets
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

import httpx
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row
from posttrain.data.values import from_json
from posttrain.recipe.tools import OpenEnvTool
from posttrain.redaction.secrets import redact
from posttrain.tools.session import Provider, Session, SessionError, ToolResult, error_result, shortened
from posttrain.utils.errors import InputError, RowError
from posttrain.utils.files import hash_json

STEP = "step"
"""An environment that has no tools of its own is offered as one of this name, whose arguments are its action."""
WAIT_SECONDS = 1800


def _shown(value: Any) -> str:
    """Give an observation as text. Its reward and metadata are for the trainer, and not for the model."""
    if not isinstance(value, dict):
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    own = {name: each for name, each in value.items() if name not in ("reward", "done", "metadata")}
    filled = {name: each for name, each in own.items() if each not in (None, "", [], {})}
    return _shown(*filled.values()) if len(filled) == 1 else json.dumps(filled, ensure_ascii=False) * bool(filled)


class OpenEnvSession(Session):
    def __init__(self, provider: "OpenEnvProvider", reset: dict[str, Any]) -> None:
        self.provider, self.settings, self.has_tools = provider, provider.settings, provider.has_tools
        self.reset, self.earned = reset, 0.0
        self.stack = ExitStack()
        self.socket: ClientConnection | None = None

    def exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        try:
            address = re.sub("^http", "ws", self.settings.url.rstrip("/")) + "/ws"
            options: dict[str, Any] = {"open_timeout": 60, "max_size": 2**26, "ping_interval": None}
            self.socket = self.socket or self.stack.enter_context(connect(address, **options))
            with suppress(WebSocketException):  # A full server answers and closes without waiting for a request.
                self.socket.send(json.dumps({"type": kind, "data": data}))
            return dict(json.loads(self.socket.recv(self.settings.timeout)))
        except (OSError, WebSocketException, ValueError) as error:
            if isinstance(error, TimeoutError) and kind == "step" and data.get("type") != "list_tools":
                return {"type": "timeout", "data": {}}
            raise SessionError(f"the OpenEnv server failed: {str(error) or type(error).__name__}") from None

    def observe(self) -> str:
        """Reset the environment, once the server has a session free."""
        started = time.monotonic()
        while (answer := self.exchange("reset", self.reset))["type"] == "error":
            self.close()
            waited = time.monotonic() - max(started, self.provider.last_reset)
            if answer["data"].get("code") != "CAPACITY_REACHED" or waited > WAIT_SECONDS:
                raise SessionError(f"the environment could not be reset: {answer['data'].get('message')}")
            time.sleep(random.uniform(0.1, 1) * min(10, 1 + (time.monotonic() - started) / 10))
        self.provider.last_reset = time.monotonic()
        return self._cleaned(_shown(answer["data"]["observation"]))

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self.has_tools else arguments
        kind, data = (answer := self.exchange("step", action))["type"], answer["data"]
        if kind == "timeout":  # The action may be the cause, so the episode keeps what it has earned.
            return error_result(f"the step took over {self.settings.timeout:g} s.", done=True)
        if kind == "error" and data.get("code") not in ("VALIDATION_ERROR", "EXECUTION_ERROR"):
            raise SessionError(f"the environment failed: {data.get('message')}")
        if kind == "error":
            return error_result(self._cleaned(f"{data.get('message')} {_shown(data.get('errors') or '')}".strip()))
        self.earned += float(data.get("reward") or 0)
        seen, done = data["observation"], bool(data.get("done"))
        if self.has_tools and seen.get("error"):
            return error_result(self._cleaned(seen["error"].get("message", "")), done)
        if self.has_tools and isinstance(seen := seen.get("result"), dict) and "content" in seen:
            seen = "\n".join(part.get("text", "") for part in seen["content"])
        return ToolResult(self._cleaned(_shown(seen)), done=done)

    def _cleaned(self, text: str) -> str:
        return shortened(redact(text, results=True), self.settings.max_output)

    def reward(self, reply: Reply) -> float:
        if not (self.settings.reward_range or self.provider.evaluating):
            return self.earned
        low, high = self.settings.reward_range or (0, 1)
        return min(1.0, max(0.0, (self.earned - low) / (high - low)))

    def close(self) -> None:
        socket, self.socket = self.socket, None
        if socket:
            with suppress(WebSocketException, OSError), self.stack:
                socket.send(json.dumps({"type": "close"}))


class OpenEnvProvider(Provider):
    def __init__(self, settings: OpenEnvTool, evaluating: bool) -> None:
        self.settings, self.evaluating, self.last_reset = settings, evaluating, 0.0
        try:
            action = httpx.get(f"{settings.url.rstrip('/')}/schema", timeout=60).raise_for_status().json()["action"]
            self.has_tools = "tool_name" in action.get("properties", {})
            schemas = self._tools() if self.has_tools else [_step_schema(action)]
        except (httpx.HTTPError, SessionError, ValueError, KeyError) as error:
            raise InputError(f"{settings.url} does not answer as an OpenEnv server: {error}") from None
        super().__init__(schemas, has_reward=True)

    def _tools(self) -> list[dict[str, Any]]:
        with closing(OpenEnvSession(self, {})) as session:
            session.observe()
            tools = session.exchange("step", {"type": "list_tools"})["data"]["observation"]["tools"]
        return [{"name": x["name"], "description": x["description"], "parameters": x["input_schema"]} for x in tools]

    def read(self, row: Row, columns: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(reset := from_json(columns.get("reset") or {}, "the arguments of `reset`"), dict):
            raise RowError("its `reset` is no object of arguments")
        return {"reset": {name: value for name, value in reset.items() if value is not None}}

    def begin(self, row: Row) -> dict[str, Any]:
        """A row without a seed gets a new one for each group, but every model is evaluated on the same episodes."""
        fixed = int(hash_json([row["prompt"], row["given"]])[:7], 16)
        return {"seed": fixed if self.evaluating else secrets.randbits(28), **row["given"]["reset"]}

    def open(self, row: Row, start: Any) -> Session:
        return OpenEnvSession(self, start)


def _step_schema(action: dict[str, Any]) -> dict[str, Any]:
    fields = {name: each for name, each in action.get("properties", {}).items() if name != "metadata"}
    parameters = {key: action[key] for key in ("type", "required", "$defs") if key in action} | {"properties": fields}
    return {
        "name": STEP,
        "description": action.get("description") or "Act in the environment.",
        "parameters": parameters,
    }
