"""Provide the tools of an MCP server, through the protocol's own client."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

from posttrain.data.normalise import Row
from posttrain.recipe.tools import McpTool
from posttrain.redaction.secrets import redact
from posttrain.rewards.base import describe_error
from posttrain.tools.session import Provider, Session, SessionError, ToolResult, error_result, shortened
from posttrain.utils.errors import InputError, suggest

START_SECONDS = 300
_servers = threading.Semaphore(64)
"""A process has at most this many servers running."""


@contextmanager
def _as_session_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise SessionError(f"the MCP server failed: {describe_error(cause)}") from None


class McpSession(Session):
    """It connects at its first call. A server that is a command thus starts once for each episode that uses it."""

    def __init__(self, settings: McpTool) -> None:
        self.settings, self.stack, self.is_down = settings, ExitStack(), False
        self.client: Client | None = None

    def _target(self) -> Any:
        if command := self.settings.command:
            self.stack.enter_context(_servers)
            env = {name: os.environ[name] for name in self.settings.pass_env if name in os.environ}
            return StdioServerParameters(command=command[0], args=command[1:], env=env)
        token = os.environ.get(self.settings.token_env or "", "").strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        http = self.portal.wrap_async_context_manager(
            httpx2.AsyncClient(headers=headers, timeout=3600, event_hooks={"response": [self._note_status]})
        )
        return streamable_http_client(str(self.settings.url), http_client=self.stack.enter_context(http))

    async def _note_status(self, response: httpx2.Response) -> None:
        """The client reports an outage or an expired token as it would a mistake in a call."""
        if response.request.method == "POST":
            self.is_down = response.is_error and response.status_code != httpx2.codes.BAD_REQUEST

    def _connected(self) -> Client:
        if self.client is None:
            self.portal = self.stack.enter_context(start_blocking_portal())
            client = Client(self._target(), read_timeout_seconds=START_SECONDS)
            self.client = self.stack.enter_context(self.portal.wrap_async_context_manager(client))
        return self.client

    def schemas(self) -> list[dict[str, Any]]:
        with _as_session_error():
            client = self._connected()
            pages = [self.portal.call(client.list_tools)]
            while cursor := pages[-1].next_cursor:
                pages.append(self.portal.call(partial(client.list_tools, cursor=cursor)))
        tools = [tool for page in pages for tool in page.tools]
        return [{"name": x.name, "description": x.description or "", "parameters": x.input_schema} for x in tools]

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        seconds = self.settings.timeout
        with _as_session_error():
            client = self._connected()
            try:
                result = self.portal.call(lambda: client.call_tool(name, arguments, read_timeout_seconds=seconds))
            except MCPError as error:
                if error.code == CONNECTION_CLOSED or self.is_down:
                    raise
                why = f"the tool took over {seconds:g} s." if error.code == REQUEST_TIMEOUT else error.message
                return error_result(redact(why, results=True)[: self.settings.max_output])
        parts = [getattr(getattr(each, "resource", each), "text", f"[{each.type}]") for each in result.content]
        text = "\n".join(parts) or json.dumps(result.structured_content, ensure_ascii=False)
        return ToolResult(shortened(redact(text, results=True), self.settings.max_output), bool(result.is_error))

    def close(self) -> None:
        with suppress(Exception):  # The session's fault, if any, has been reported by the call that met it.
            self.stack.close()


class McpProvider(Provider):
    def __init__(self, settings: McpTool) -> None:
        if settings.token_env and not os.environ.get(settings.token_env, "").strip():
            raise InputError(f"The MCP server needs a token. Export {settings.token_env}.")
        self.settings, session = settings, McpSession(settings)
        try:
            schemas = session.schemas()
        except SessionError as error:
            raise InputError(f"The tools of {settings.url or settings.command} cannot be listed: {error}") from None
        finally:
            session.close()
        names = [schema["name"] for schema in schemas]
        for name in (name for name in settings.only or names or ["at all"] if name not in names):
            raise InputError(f"The MCP server has no tool {name}. {suggest(name, names)}")
        super().__init__([schema for schema in schemas if not settings.only or schema["name"] in settings.only])

    def open(self, row: Row, start: Any) -> Session:
        return McpSession(self.settings)
