"""A toolbox offers a stage's or a task's tools to its rows, and opens their sessions for an episode."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posttrain.chat.parsing import ToolCall
from posttrain.data.normalise import Row
from posttrain.data.row_filter import matches_where
from posttrain.recipe.tools import McpTool, OpenEnvTool, SandboxTool, Tool
from posttrain.store.sandboxes import TASK_IMAGES
from posttrain.tools.functions import FunctionProvider
from posttrain.tools.session import Provider, Session, ToolResult, error_result
from posttrain.utils.errors import InputError, RowError
from posttrain.utils.files import read_json


def _provider(tool: Tool, path: Path | None, evaluating: bool) -> Provider:
    """Each kind's libraries load only where it is used."""
    if isinstance(tool, SandboxTool):
        from posttrain.tools.sandbox.episode import SandboxProvider

        assert path
        return SandboxProvider(tool, read_json(path / TASK_IMAGES))
    if isinstance(tool, McpTool):
        from posttrain.tools.mcp import McpProvider

        return McpProvider(tool)
    if isinstance(tool, OpenEnvTool):
        from posttrain.tools.openenv import OpenEnvProvider

        return OpenEnvProvider(tool, evaluating)
    return FunctionProvider(tool, path)


class Toolbox:
    def __init__(self, tools: Sequence[Tool], files: dict[int, Path], evaluating: bool = False) -> None:
        """`files` has the stored copy of what each tool names, by the tool's index."""
        self.tools, self.files = tools, files
        self.providers = [_provider(tool, files.get(index), evaluating) for index, tool in enumerate(tools)]
        self.owners: dict[str, int] = {}
        for index, provider in enumerate(self.providers):
            for schema in provider.schemas:
                if self.owners.setdefault(schema["name"], index) != index:
                    raise InputError(f"Two tools are named '{schema['name']}'. Rename one.")

    @property
    def has_reward(self) -> bool:
        return any(provider.has_reward for provider in self.providers)

    def offer(self, row: Row, columns: dict[str, Any]) -> Row:
        """Return the row with its tools' schemas and the columns that they read, or raise `RowError`."""
        declared = {str(tool.get("function", tool).get("name")) for tool in row.get("tools", [])}
        if lacking := declared - self.owners.keys():
            raise RowError(f"it declares the tool '{min(lacking)[:40]}', which is not among `tools`")
        schemas = [
            schema
            for tool, provider in zip(self.tools, self.providers, strict=True)
            for schema in provider.schemas
            if matches_where(tool.where, columns) and (not declared or schema["name"] in declared)
        ]
        offered = {key: value for key, value in row.items() if key != "tools"} | ({"tools": schemas} if schemas else {})
        providers = self._offered(offered).values()
        if read := {name: value for provider in providers for name, value in provider.read(row, columns).items()}:
            offered["given"] = json.loads(json.dumps(read, default=str))
        if (rewarding := sum(provider.has_reward for provider in providers)) > 1:
            raise RowError("two tools with a reward are offered. Tell them apart with `where`")
        for provider in providers:
            provider.check(offered)
        return offered | ({"environment": True} if rewarding else {})

    def begin(self, row: Row) -> dict[int, Any]:
        """Return what a group's episodes start from, by the tool's index, or raise `RowError`."""
        return {index: provider.begin(row) for index, provider in self._offered(row).items()}

    def open(self, row: Row, starts: dict[int, Any]) -> dict[int, Session]:
        return {index: self.providers[index].open(row, start) for index, start in starts.items()}

    def call(self, call: ToolCall | str, row: Row, sessions: dict[int, Session]) -> ToolResult:
        """Whatever the model got wrong becomes the result, for it to read."""
        if isinstance(call, str):  # The call could not be parsed, and this says why.
            return error_result(call)
        if call["name"] not in (names := [schema["name"] for schema in row["tools"]]):
            return error_result(f"there is no tool '{call['name'][:60]}'. There are: {', '.join(names)}.")
        return sessions[self.owners[call["name"]]].call(call["name"], call["arguments"])

    def _offered(self, row: Row) -> dict[int, Provider]:
        indices = sorted({self.owners[schema["name"]] for schema in row.get("tools", [])})
        return {index: self.providers[index] for index in indices}
